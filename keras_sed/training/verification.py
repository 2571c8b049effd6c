"""The verifier's part of a `train` call: choosing the pretrained model, fitting and keeping it."""

import logging
import math
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import cache, lru_cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score

from keras_sed import recipes
from keras_sed.calibration.from_validation import CalibratedNetwork
from keras_sed.data import pipeline
from keras_sed.data.clips import ClipSampler
from keras_sed.data.pipeline import Data
from keras_sed.errors import InputError
from keras_sed.events import Event
from keras_sed.inference.calibration_set import TargetArrays
from keras_sed.inference.event_scores import EvidenceFunction, ScoreModel
from keras_sed.inference.reassignment import reassign_scores
from keras_sed.inference.verifier import (
    PRETRAINED_FILE,
    VERIFIER_FILE,
    SpanEncoder,
    Verifier,
    create_array_reader,
    shares_windows,
    uses_verifier,
)
from keras_sed.pretrained import PretrainedModel, load_pretrained, yamnet
from keras_sed.recipes import Recipe
from keras_sed.training.fine_tuning import BaseModel
from keras_sed.training.verifier_examples import EXAMPLES_FILE, ExampleEncoder, ExampleSet
from keras_sed.training.verifier_head import MIN_AUC, fit_head, refit_head
from keras_sed.types import FloatArray, PathLike

logger = logging.getLogger(__name__)

# The limits on training examples, and the windows that calibration is expected to add, for a model
# with short windows and for one that shares its long windows.
_MAX_EXAMPLE_COUNTS = {False: 1600, True: 900}
_CALIBRATION_WINDOW_COUNTS = {False: 3000, True: 200}
_TRAINING_PER_VALIDATION_EXAMPLE = 4
_MAX_BASE_EXAMPLE_COUNT = 2400
# Of the time budget: the limits for encoding examples, and for verifying validation candidates.
_MAX_ENCODING_SHARE, _MAX_CALIBRATION_SHARE = 0.4, 0.1
_HEAD_FIT_SECONDS = 2.0
_MAX_CACHED_CLIPS = 128
# Reassignment runs the pretrained model more often, so it must add this much average precision.
_MIN_REASSIGNMENT_GAIN = 0.01
# Used without timed validation events. The bias offsets the evidence of a typical true event.
_DEFAULT_EVIDENCE_WEIGHT, _DEFAULT_BIAS_INCREASE = 0.7, 1.0
# Advice is given for classes whose median duration and sample rate suit YAMNet.
_MIN_YAMNET_EVENT_SECONDS, _YAMNET_SAMPLE_RATE = 0.25, 16_000


def resolve_pretrained(
    pretrained: PathLike | PretrainedModel | None,
    recipe: Recipe,
    settings: Mapping[str, Any],
    base_model: BaseModel | None,
) -> tuple[Recipe, PretrainedModel | None]:
    """Return the recipe to train, and the verifier's model: `pretrained`, or else the base's."""
    if pretrained is None:
        if base_model is None or VERIFIER_FILE not in base_model.files:
            return recipe, None
        if recipe.calibration.decoder != "events":
            logger.warning("The base model's verifier is dropped: it needs decoder='events'")
            return recipe, None
        return recipe, Verifier.from_files(base_model.files).model
    # A recipe with a pretrained backbone takes the file for that, unless a setting names one.
    if base_model is None and "pretrained" in recipe.model and "model.pretrained" not in settings:
        return recipes.load(recipe, {"model.pretrained": pretrained}), None
    if recipe.calibration.decoder != "events":
        if settings.keys() & {"decoder", "calibration.decoder"}:
            raise InputError(
                "a verifier (`pretrained`, --pretrained) rescores whole events, so it needs "
                f"decoder='events'; got {recipe.calibration.decoder!r}"
            )
        logger.info("Using decoder='events', because a verifier rescores whole events")
        recipe = recipes.load(recipe, {"decoder": "events"})
    return recipe, load_pretrained(pretrained)


def create_backbone_recipe(
    model: PretrainedModel | None, default_recipe: Recipe, settings: Mapping[str, Any]
) -> Recipe | None:
    """Return the recipe `transfer` with `settings`, if `model` is YAMNet's file.

    Return `None` if `settings` configure the features or the network of `default_recipe`.
    """
    if model is None or model.path is None or model.digest != yamnet.SHA256:
        return None
    feature_names = {field.name for field in fields(default_recipe.features)}
    sets_features = any(name.rpartition(".")[2] in feature_names for name in settings)
    if sets_features or default_recipe.model != recipes.load().model:
        return None
    return recipes.load("transfer", {**settings, "model.pretrained": str(model.path)})


def recommend_pretrained(data: Data) -> None:
    """Log advice to add YAMNet if the sounds have the duration and bandwidth of everyday ones."""
    durations = list(data.training_files.compute_median_event_seconds().values())
    is_long_enough = not durations or np.median(durations) >= _MIN_YAMNET_EVENT_SECONDS
    recipe = data.recipe
    has_backbone = recipe.network == "Transfer"
    if is_long_enough and recipe.features.sample_rate == _YAMNET_SAMPLE_RATE and not has_backbone:
        logger.info(
            "For everyday sounds, add --pretrained yamnet (pretrained='yamnet'). Its verifier "
            "rejects most sounds that are none of your classes"
        )


class VerifierTrainer:
    """Fits a verifier while the network trains. Call `close` to end its background thread.

    Args:
        model: The pretrained model.
        data: The data of the run.
        base_model: The model that is fine-tuned. Its verifier's examples are used again.
        minutes: The time budget of the run, or `None`.

    Attributes:
        data: `data`, with validation clips that are mixed as waveforms for the verifier to read.
        reserved_seconds: The time that the verifier needs after the network has trained.
    """

    def __init__(
        self,
        model: PretrainedModel,
        data: Data,
        base_model: BaseModel | None,
        minutes: float | None,
    ) -> None:
        self._model, self._base_model = model, base_model
        self._verifier: Verifier | None = None
        recipe = data.recipe
        waveform_recipe = replace(recipe, mixing=replace(recipe.mixing, spectral=False))
        self._clips = ClipSampler(data.validation_files, waveform_recipe, training=False)
        self.data = data
        if data.validation is not None:
            batches = pipeline.create_validation_dataset(self._clips, recipe, len(data.classes))
            groups = pipeline.list_validation_groups(self._clips, recipe)
            self.data = replace(data, validation=batches, validation_groups=groups)
        self._get_clip_encoder = lru_cache(_MAX_CACHED_CLIPS)(self._create_clip_encoder)
        self._clip_indices = list(chain(*pipeline.order_validation_clips(self._clips, recipe)))
        budget_seconds = 60 * minutes if minutes else math.inf
        self.reserved_seconds = _HEAD_FIT_SECONDS + min(
            _CALIBRATION_WINDOW_COUNTS[shares_windows(model)] * _measure_window_seconds(model),
            _MAX_CALIBRATION_SHARE * budget_seconds,
        )
        self._deadline = time.monotonic() + _MAX_ENCODING_SHARE * budget_seconds
        self._validation_encoder = ExampleEncoder(data.validation_files, recipe, model)
        # Training leaves part of a core idle, and the TFLite runtime releases the GIL.
        self._executor = ThreadPoolExecutor(1)
        max_count = _MAX_EXAMPLE_COUNTS[shares_windows(model)]
        self._training_examples = self._executor.submit(
            self._encode_examples, ExampleEncoder(data.training_files, recipe, model), max_count
        )
        self._validation_examples = self._executor.submit(
            self._encode_examples,
            self._validation_encoder,
            0 if data.all_files is None else max_count // _TRAINING_PER_VALIDATION_EXAMPLE,
        )

    @property
    def rejects_unknown_sounds(self) -> bool:
        """Whether `fit_evidence_functions` has found the similarity to be reliable."""
        return self._verifier is not None and self._verifier.head.rejects_unknown_sounds

    def close(self) -> None:
        """Stop encoding examples."""
        self._deadline = -math.inf
        self._executor.shutdown()

    def fit_evidence_functions(self) -> list[EvidenceFunction] | None:
        """Fit the verifier on the training set, and return its function for each validation clip.

        Return `None` if the pretrained model does not separate the classes.
        """
        self._validation_examples.result()
        examples = self._collect_examples(include_validation=False)
        head_fit = fit_head(examples)
        if head_fit is None or head_fit.auc <= MIN_AUC:
            cause = "there are too few separate recordings to cross-validate it"
            if head_fit:
                cause = f"it does not separate these classes (held-out AUC {head_fit.auc:.2f})"
            logger.warning("%s is not used, because %s", self._model.name, cause)
            return None
        logger.info(
            "Verifier: %s on %d examples, with a held-out AUC of %.2f",
            self._model.name,
            len(examples),
            head_fit.auc,
        )
        verifier = Verifier(self._model, head_fit.head)
        # Until `select_scores` decides, the choice is that on which a base's thresholds were tuned.
        inherits_reassignment = self._can_reassign(verifier) and _has_reassignment(self._base_model)
        self._verifier = replace(verifier, reassigns_scores=inherits_reassignment)

        @cache
        def compute_span_evidence(index: int, onset: float, offset: float, label: str) -> float:
            encoder, start = self._get_clip_encoder(index)
            features = encoder.encode_span(start + onset, start + offset)
            return verifier.head.compute_evidence(features, self.data.classes.index(label))

        def compute_evidence(index: int, candidate: Event) -> float:
            return compute_span_evidence(index, candidate.onset, candidate.offset, candidate.label)

        return [partial(compute_evidence, index) for index in self._clip_indices]

    def select_scores(self, scores: FloatArray, targets: TargetArrays) -> FloatArray:
        """Return the validation clips' `scores`, reassigned if that raises their average precision.

        The verifier keeps that choice. Call `fit_evidence_functions` first.
        """
        verifier = self._verifier
        if verifier is None or not self._can_reassign(verifier):
            return scores
        is_known = targets.mask & targets.is_timed[:, None, None]
        is_active = targets.strong[is_known] > 0.5
        if not is_active.any():
            return scores
        hop_seconds, reassigned = self.data.recipe.features.exact_hop_seconds, scores.copy()
        for row in np.flatnonzero(targets.is_timed).tolist():
            encoder, start = self._get_clip_encoder(self._clip_indices[row])
            (reassigned[row],) = reassign_scores(
                [scores[row]], verifier.head, encoder, hop_seconds, start
            )
        before, after = (
            average_precision_score(is_active, values[is_known]) for values in (scores, reassigned)
        )
        is_better = bool(after > before + _MIN_REASSIGNMENT_GAIN)
        logger.info(
            "Reassigning frame scores between classes changes their average precision from %.2f "
            "to %.2f, so it is %s",
            before,
            after,
            "used" if is_better else "not used",
        )
        self._verifier = replace(verifier, reassigns_scores=is_better)
        return reassigned if is_better else scores

    def finalize(
        self, network: CalibratedNetwork, *, is_refitted: bool
    ) -> tuple[CalibratedNetwork, dict[str, bytes]]:
        """Return the network, and the verifier's files unless validation rejected it."""
        decoding, verifier = network.decoding, self._verifier
        if verifier is None:  # A base model's classes may have inherited a weight.
            score_models = [replace(model, evidence_weight=0) for model in decoding.score_models]
            decoding = replace(decoding, score_models=tuple(score_models))
            return replace(network, decoding=decoding), {}
        if network.report is None and not uses_verifier(decoding):
            score_models = [
                replace(
                    model,
                    bias=model.bias + _DEFAULT_BIAS_INCREASE,
                    evidence_weight=_DEFAULT_EVIDENCE_WEIGHT,
                )
                for model in decoding.score_models or [ScoreModel()] * len(network.classes)
            ]
            decoding = replace(decoding, score_models=tuple(score_models))
        if not (uses_verifier(decoding) or verifier.reassigns_scores):
            logger.warning(
                "%s is not used, because it does not help on the validation set", self._model.name
            )
            return network, {}
        examples = self._collect_examples(include_validation=is_refitted)
        if is_refitted:
            verifier = replace(verifier, head=refit_head(verifier.head, examples))
        max_weight = max((model.evidence_weight for model in decoding.score_models), default=0)
        logger.info("The verifier's evidence has a weight of %.2g", max_weight)
        files = verifier.to_files() | {EXAMPLES_FILE: examples.to_bytes()}
        return replace(network, decoding=decoding), files

    def _encode_examples(self, encoder: ExampleEncoder, max_count: int) -> ExampleSet:
        examples = []
        for example in islice(encoder.generate_examples(), max_count):
            examples.append(example)
            if time.monotonic() > self._deadline:
                break
        return ExampleSet.from_examples(examples, self.data.classes, self._model)

    def _collect_examples(self, *, include_validation: bool) -> ExampleSet:
        examples = self._training_examples.result()
        if include_validation:
            examples = examples.concatenate(self._validation_examples.result())
        base_files = self._base_model.files if self._base_model else None
        if not base_files or base_files.get(PRETRAINED_FILE) != self._model.content:
            return examples
        base_examples = ExampleSet.from_files(base_files, len(self.data.classes))
        count = min(len(base_examples), _MAX_BASE_EXAMPLE_COUNT)
        indices = np.linspace(0, len(base_examples) - 1, count).round().astype(np.intp)
        return base_examples[indices].concatenate(examples)

    def _can_reassign(self, verifier: Verifier) -> bool:
        """Return whether `verifier` can compare the classes over seconds of context."""
        has_examples = verifier.head.prototypes.any(axis=1)
        can_compare = len(has_examples) > 1 and bool(has_examples.all())
        return can_compare and shares_windows(self._model) and not self.data.recipe.features.causal

    def _create_clip_encoder(self, clip_index: int) -> tuple[SpanEncoder, float]:
        """Return the encoder of a validation clip's source, and the clip's start in seconds."""
        if source := self._clips.get_source(clip_index):
            recording, start_seconds = source
            return self._validation_encoder.get_span_encoder(recording), start_seconds
        read_samples = create_array_reader(self._clips.get_example(clip_index, 0).signal)
        return SpanEncoder(self._model, read_samples, self.data.recipe.features.sample_rate), 0.0


def _has_reassignment(base_model: BaseModel | None) -> bool:
    if base_model is None or VERIFIER_FILE not in base_model.files:
        return False
    return Verifier.from_files(base_model.files).reassigns_scores


def _measure_window_seconds(model: PretrainedModel) -> float:
    start_time = time.monotonic()
    model.run_windows(np.zeros((3, model.window_samples), np.float32))
    return (time.monotonic() - start_time) / 3
