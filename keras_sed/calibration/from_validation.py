"""Calibration of a trained network on validation clips, and the assembly of its detector.

`calibrate_network` fits the fusion weights, tunes decoding and computes the validation scores.
`assemble_detector` is the only function that builds a `Detector` from a trained network.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_sed import recipes
from keras_sed.calibration import search
from keras_sed.calibration.clip_evaluation import (
    BATCH_SIZE,
    MAX_STORED_CLIPS,
    collect_tags,
    predict_clips,
    score_events,
)
from keras_sed.calibration.refit_transfer import transfer_decoding
from keras_sed.data.class_statistics import estimate_corpus_bandwidth_hz
from keras_sed.data.pipeline import Data
from keras_sed.data.provenance import TrainingRecord
from keras_sed.errors import InputError
from keras_sed.inference import saving
from keras_sed.inference.backends.keras import KerasScorer
from keras_sed.inference.calibration_set import CALIBRATION_SET_FILE, CalibrationSet, TargetArrays
from keras_sed.inference.decoding import Decoding
from keras_sed.inference.detector import Detector
from keras_sed.inference.event_scores import EvidenceFunction
from keras_sed.inference.saving import DetectorConfig
from keras_sed.models import Compact, Network, from_keras
from keras_sed.recipes import Features, Recipe
from keras_sed.report import Report
from keras_sed.types import FloatArray, PathLike

logger = logging.getLogger(__name__)

# A model stores this many training clips for quantization, and this many validation clips.
RANGING_CLIP_COUNT = 32
# Consecutive windows overlap by `clip_frames` divided by this.
_OVERLAP_DIVISOR = 8
# The number of window lengths that short recordings are padded to. Each needs its own interpreter.
_WINDOW_LENGTH_COUNT = 8
_TRANSFER_CLIP_COUNT = 128


class InheritedThresholds(NamedTuple):
    """Fallback settings of the first classes, used for those without validation examples."""

    decoding: Decoding
    tag_thresholds: tuple[float, ...]


@dataclass(frozen=True)
class CalibratedNetwork:
    """A network with its post-processing, validation scores and stored clips."""

    scorer: KerasScorer
    recipe: Recipe
    classes: tuple[str, ...]
    decoding: Decoding
    tag_thresholds: tuple[float, ...]
    report: Report | None
    tag_f1: dict[str, float]
    calibration_set: CalibrationSet

    def with_refitted_network(
        self, model: Network, train_batches: tf.data.Dataset
    ) -> "CalibratedNetwork":
        """Return this calibration, transferred to a copy of `model`.

        Both networks must have trained on the audio of `train_batches`.
        """
        scorer, decoding = KerasScorer(self.recipe.features, model.copy()), self.decoding
        if decoding.score_models:
            log_mels = _take_log_mels(train_batches, _TRANSFER_CLIP_COUNT)
            decoding = transfer_decoding(
                decoding,
                self.scorer.score_log_mels(log_mels),
                scorer.score_log_mels(log_mels),
                self.recipe.features.exact_hop_seconds,
            )
        network = replace(self, scorer=scorer, decoding=decoding)
        return network.with_calibration_set(self.calibration_set)

    def with_calibration_set(self, calibration_set: CalibrationSet) -> "CalibratedNetwork":
        """Return this calibration with `calibration_set`, rescored by its network."""
        scores = self.scorer.score_log_mels(calibration_set.log_mels)
        return replace(self, calibration_set=replace(calibration_set, scores=scores))


def calibrate(
    model: keras.Model,
    data: Data | tf.data.Dataset | tuple[Any, Any],
    *,
    classes: Sequence[str] | None = None,
    recipe: Recipe | PathLike | None = None,
    event_seconds: Mapping[str, float] | None = None,
    **settings: Any,
) -> Detector:
    """Build a detector from a trained network, with fusion and decoding tuned on validation clips.

    Args:
        model: A trained network or ensemble, whose fusion weights are updated in place; or a
            plain Keras model that `models.from_keras` accepts.
        data: The result of `keras_sed.data.load`; or your own validation clips, as a finite,
            batched dataset or a pair of arrays `(log_mels, targets)`.
        classes: The class names. Required for your own clips.
        recipe: For your own clips, the recipe whose features `models.LogMel` computed. It is
            required unless `model` is the default recipe's network.
        event_seconds: Each class's median event duration in seconds, which sizes its median
            filter. Defaults to the durations in the training set, or to 0.45 for your own clips.
        settings: Overrides of the recipe's settings, such as `thresholds="default"`.

    Returns:
        A detector that holds a copy of `model`.

    Raises:
        InputError: If `classes`, the recipe's features or the clips' shape do not match `model`.

    Example:
        ```python
        model.fit(data.train, validation_data=data.validation, epochs=10)
        detector = keras_sed.calibrate(model, data)
        ```
    """
    model = from_keras(model)
    seconds_by_class: Mapping[str, float] = {}
    if isinstance(data, Data):
        recipe = recipes.load(recipe or data.recipe, settings)
        if recipe.features != data.recipe.features:
            raise InputError(
                "`recipe` and `settings` cannot change the features that `data` was loaded with"
            )
        classes = classes or data.classes
        train_batches, validation_batches = data.train, data.validation
        seconds_by_class = data.training_files.compute_median_event_seconds()
    elif classes is None:
        raise InputError(
            "`classes` is required for your own clips: calibrate(model, data, classes=[...])"
        )
    elif recipe is None and not isinstance(model, Compact):
        # The default features can have the right shape, but other values.
        raise InputError(
            "`recipe` is required for your own clips, as the detector computes its features. Use "
            f"the recipe that the network was built for{model.format_built_in_recipes()}"
        )
    else:
        recipe = recipes.load(recipe, settings)
        if not isinstance(data, tf.data.Dataset):
            data = tf.data.Dataset.from_tensor_slices(tuple(data)).batch(BATCH_SIZE)
        train_batches = validation_batches = data
    if not len(set(classes)) == len(classes) == model.num_classes:
        raise InputError(
            f"`model` has {model.num_classes} classes, so `classes` needs that many distinct "
            f"names; got {classes}"
        )

    network = calibrate_network(
        model,
        recipe,
        classes,
        event_seconds=search.get_event_seconds(classes, event_seconds or seconds_by_class),
        train_batches=train_batches,
        validation_batches=validation_batches,
        groups=data.validation_groups if isinstance(data, Data) else None,
    )
    if not isinstance(data, Data):
        return assemble_detector(network, TrainingRecord(is_complete=False))
    return assemble_detector(
        network,
        data.record,
        bandwidth_hz=measure_bandwidth(data),
        weak_classes=[classes[data.classes.index(label)] for label in find_weak_classes(data)],
    )


def calibrate_network(
    model: Network,
    recipe: Recipe,
    classes: Sequence[str],
    *,
    event_seconds: Sequence[float],
    train_batches: tf.data.Dataset,
    validation_batches: tf.data.Dataset | None,
    inherited_thresholds: InheritedThresholds | None = None,
    groups: Sequence[Sequence[str]] | None = None,
    evidence_functions: Sequence[EvidenceFunction] | None = None,
    prefers_evidence: bool = False,
    adjust_scores: Callable[[FloatArray, TargetArrays], FloatArray] | None = None,
) -> CalibratedNetwork:
    """Fit the fusion weights of `model`, and tune and score its decoding, on validation batches.

    Without `validation_batches`, the decoding is inherited or the default, and is not scored.
    `groups` has each validation clip's source for each class, and `evidence_functions` a verifier's
    evidence in each validation clip. See `search.tune_decoding` for `prefers_evidence`.
    `adjust_scores` maps the clips' frame scores and targets to the scores that are decoded.
    """
    model.check_features(recipe.features, recipe.name)
    scorer = KerasScorer(recipe.features, model.copy())
    has_validation = validation_batches is not None
    # Without validation, one training batch is stored to check that exports agree with the model.
    predictions = predict_clips(
        scorer, validation_batches if has_validation else train_batches.take(1)
    )
    targets = TargetArrays.from_arrays(predictions.targets.to_dict())
    logits = predictions.outputs["logits"]
    if has_validation:
        _fit_fusion_on_logits(scorer.model, logits, targets)
        model.fusion.set_weights(scorer.model.fusion.get_weights())
    scores = scorer.model.fusion(logits).numpy()
    predictions.outputs["strong"] = scores

    validation_count = len(targets) if has_validation else 0
    decoded_scores = adjust_scores(scores, targets) if adjust_scores and has_validation else scores
    decoding, report = _tune_and_score_decoding(
        decoded_scores[:validation_count],
        targets[:validation_count],
        recipe,
        classes,
        event_seconds,
        inherited_thresholds,
        groups=groups and list(compress(groups, targets.is_timed)),
        evidence_functions=(
            evidence_functions and list(compress(evidence_functions, targets.is_timed))
        ),
        prefers_evidence=prefers_evidence,
    )
    tag_thresholds = dict.fromkeys(classes, search.DEFAULT_THRESHOLD)
    if inherited_thresholds:
        tag_thresholds.update(zip(classes, inherited_thresholds.tag_thresholds, strict=False))
    tag_f1 = {}
    if has_validation:
        tags_by_class = collect_tags(predictions.outputs, predictions.targets, classes)
        for label, (tag_scores, is_tagged) in tags_by_class.items():
            tag_thresholds[label], tag_f1[label] = search.tune_tag_threshold(
                tag_scores, is_tagged, recipe.calibration
            )

    calibration_set = CalibrationSet(
        ranging=_take_log_mels(train_batches, RANGING_CLIP_COUNT),
        log_mels=predictions.log_mels,
        scores=scores[:MAX_STORED_CLIPS],
        event_seconds=np.array(event_seconds),
        targets=targets[:MAX_STORED_CLIPS],
    )
    return CalibratedNetwork(
        scorer=scorer,
        recipe=recipe,
        classes=tuple(classes),
        decoding=decoding,
        tag_thresholds=tuple(tag_thresholds.values()),
        report=report,
        tag_f1=tag_f1,
        calibration_set=calibration_set,
    )


def assemble_detector(
    network: CalibratedNetwork,
    record: TrainingRecord,
    *,
    bandwidth_hz: float = 0.0,
    weak_classes: Sequence[str] | None = None,
    is_refitted: bool = False,
    stores_trained_clips: bool = False,
    history: Mapping[str, Sequence[float]] | None = None,
    extra_files: Mapping[str, bytes] | None = None,
) -> Detector:
    """Build the detector of a calibrated network, with all of its model directory's files.

    Args:
        network: The network with its decoding, scores and stored clips.
        record: The audio that the network was trained and validated on.
        bandwidth_hz: The bandwidth of the training audio, or 0 if it is unknown.
        weak_classes: The classes without timed labels, or None if they are unknown.
        is_refitted: Whether the network trained on its validation clips after they were scored.
        stores_trained_clips: Whether it may have trained on other clips of its calibration set.
        history: Each logged metric, by epoch.
        extra_files: Additional files of the model directory, by name.
    """
    scorer, features = network.scorer, network.recipe.features
    files = scorer.to_files()
    files[saving.SELF_TEST_FILE] = saving.record_self_test(scorer, features)
    files[CALIBRATION_SET_FILE] = network.calibration_set.to_bytes()
    files.update(record.to_files())
    files.update(extra_files or {})
    architecture: dict[str, Any] = {
        "network": type(scorer.model).__name__,
        "model": scorer.model.get_config(),
    }
    config = DetectorConfig(
        runtime="keras",
        classes=network.classes,
        front_end=features,
        overlap_frames=features.clip_frames // _OVERLAP_DIVISOR,
        short_window_frames=_choose_short_window_frames(scorer.model, features),
        decoding=network.decoding,
        recipe=recipes.to_table(network.recipe) | architecture,
        validation=network.report,
        versions=saving.get_library_versions() | {"tensorflow": tf.__version__},
        tag_thresholds=network.tag_thresholds,
        tag_f1=network.tag_f1,
        refitted=is_refitted or stores_trained_clips,
        bandwidth_hz=bandwidth_hz,
        history={
            name: tuple(value if np.isfinite(value) else None for value in values)
            for name, values in (history or {}).items()
        },
    )
    if not is_refitted:
        config = config.with_held_out_validation()
    if weak_classes is not None:
        config = config.with_weak_classes(weak_classes)
    return Detector(config, files, scorer)


def _choose_short_window_frames(model: Network, features: Features) -> int:
    if features.causal or not model.supports_short_windows:
        return 0
    multiple_count = math.ceil(features.clip_frames / model.frame_multiple / _WINDOW_LENGTH_COUNT)
    return multiple_count * model.frame_multiple


def measure_bandwidth(data: Data) -> float:
    """Return the bandwidth of the training audio, in Hz."""
    return estimate_corpus_bandwidth_hz(data.training_files, data.recipe.features.sample_rate)


def find_weak_classes(data: Data, base_config: DetectorConfig | None = None) -> list[str]:
    """Return the classes with no timed events in `data.training_files`, nor for a base model."""
    timed_labels = set(data.training_files.strongly_labelled.count_events())
    if base_config:
        timed_labels |= set(base_config.classes) - set(base_config.weak_classes)
    return [label for label in data.classes if label not in timed_labels]


def fit_fusion(model: Network, data: Data) -> None:
    """Fit only the fusion weights of `model` on `data.validation`, as ensemble members need."""
    if data.validation is not None and model.fusion.method != "average":
        predictions = predict_clips(KerasScorer(data.recipe.features, model), data.validation)
        targets = TargetArrays.from_arrays(predictions.targets.to_dict())
        _fit_fusion_on_logits(model, predictions.outputs["logits"], targets)


def _take_log_mels(batches: tf.data.Dataset, clip_count: int) -> np.ndarray:
    """Return the log-mels of the first `clip_count` clips of `batches`, as float16."""
    clips = islice(batches.unbatch().as_numpy_iterator(), clip_count)
    return np.array([log_mels for log_mels, _ in clips], np.float16)


def _fit_fusion_on_logits(model: Network, logits: FloatArray, targets: TargetArrays) -> None:
    """Fit the fusion weights on the frames of the timed clips, if those contain any event."""
    is_timed = targets.is_timed

    def concatenate_frames(array: np.ndarray) -> FloatArray:
        return np.concatenate(array[is_timed], dtype=np.float32)

    if targets.strong[is_timed].any():
        model.fusion.fit(
            concatenate_frames(logits),
            concatenate_frames(targets.strong),
            concatenate_frames(targets.mask),
        )


def _tune_and_score_decoding(
    scores: FloatArray,
    targets: TargetArrays,
    recipe: Recipe,
    classes: Sequence[str],
    event_seconds: Sequence[float],
    inherited_thresholds: InheritedThresholds | None,
    *,
    groups: Sequence[Sequence[str]] | None,
    evidence_functions: Sequence[EvidenceFunction] | None,
    prefers_evidence: bool,
) -> tuple[Decoding, Report | None]:
    """Tune the decoding of each class that has timed events in `targets`, and score the result."""
    config, hop_seconds = recipe.calibration, recipe.features.exact_hop_seconds
    event_frames = [seconds / hop_seconds for seconds in event_seconds]
    decoding = search.create_default_decoding(config, event_frames)
    references = targets.decode_references(classes, hop_seconds, decoding.is_point)
    reference_labels = {event.label for events in references for event in events}
    default_indices = {
        index for index, label in enumerate(classes) if label not in reference_labels
    }

    # A threshold on event peaks is not comparable to one on frames, so the decoders must match.
    if inherited_thresholds and bool(inherited_thresholds.decoding.bounds) == bool(decoding.bounds):
        base_decoding = inherited_thresholds.decoding
        inherited_indices = default_indices & set(range(len(base_decoding.thresholds)))
        decoding = search.copy_class_settings(base_decoding, decoding, inherited_indices)
        default_indices -= inherited_indices
    if default_indices:
        logger.warning(
            "No timed validation events for %s: using the %s threshold and post-processing",
            ", ".join(classes[index] for index in sorted(default_indices)),
            "other classes' shared" if reference_labels and decoding.bounds else "default",
        )
    if not reference_labels:
        return decoding, None
    decoding = search.tune_decoding(
        targets.mask_scores(scores),
        references,
        decoding,
        classes,
        hop_seconds,
        config,
        groups=groups,
        is_causal=recipe.features.causal,
        untuned_indices=default_indices,
        evidence_functions=evidence_functions,
        prefers_evidence=prefers_evidence,
    )
    report = score_events(scores, targets, decoding, recipe, classes, groups, evidence_functions)
    return decoding, report
