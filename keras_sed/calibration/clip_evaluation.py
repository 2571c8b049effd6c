"""Runs a network on labelled clips, and scores its events and tags."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from keras_sed.calibration import search
from keras_sed.errors import InputError
from keras_sed.evaluation.metrics import score_with_false_alarms
from keras_sed.evaluation.protocols import get_calibration_protocol
from keras_sed.inference.backends.keras import KerasScorer
from keras_sed.inference.calibration_set import CalibrationSet, TargetArrays, decode_clips
from keras_sed.inference.decoding import Decoding
from keras_sed.inference.event_scores import EvidenceFunction
from keras_sed.models.layers.pooling import compute_tags
from keras_sed.models.losses import Targets
from keras_sed.recipes import Recipe
from keras_sed.report import Report
from keras_sed.types import FloatArray

MAX_STORED_CLIPS = 320
BATCH_SIZE = 8


class ClassScore(NamedTuple):
    """One class's F1 on `reference_count` events, or on tags if none of its events is timed."""

    unit: Literal["events", "tags"]
    reference_count: int
    f1: float | None


class Predictions(NamedTuple):
    """The log-mels of the first `MAX_STORED_CLIPS` clips, and the outputs and targets of all."""

    log_mels: np.ndarray
    outputs: dict[str, FloatArray]
    targets: Targets


def create_clip_dataset(calibration_set: CalibrationSet) -> tf.data.Dataset:
    """Return the labelled clips of `calibration_set` as batches of `(log_mels, targets)`."""
    arrays = (calibration_set.log_mels, calibration_set.targets.to_dict())
    return tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH_SIZE)


def score_calibration_set(
    scorer: KerasScorer,
    calibration_set: CalibrationSet,
    *,
    classes: Sequence[str],
    decoding: Decoding,
    tag_thresholds: Sequence[float],
    recipe: Recipe,
) -> list[ClassScore]:
    """Return the F1 of each of `classes` on `calibration_set`, without tuning anything."""
    scores_by_class = dict.fromkeys(classes, ClassScore("events", reference_count=0, f1=None))
    calibration_set = calibration_set.with_class_count(len(classes))
    targets = calibration_set.targets
    if len(targets) == 0:
        return list(scores_by_class.values())

    predictions = predict_clips(scorer, create_clip_dataset(calibration_set))
    tags_by_class = collect_tags(predictions.outputs, predictions.targets, classes)
    for label, (tag_scores, is_tagged) in tags_by_class.items():
        f1 = search.compute_tag_f1(tag_scores > tag_thresholds[classes.index(label)], is_tagged)
        scores_by_class[label] = ClassScore("tags", int(is_tagged.sum()), float(f1))
    if targets.is_timed.any():
        report = score_events(predictions.outputs["strong"], targets, decoding, recipe, classes)
        for label, metrics in report.event.classes.items():
            if metrics.references:
                scores_by_class[label] = ClassScore("events", metrics.references, metrics.f1)
    return list(scores_by_class.values())


def score_events(
    scores: FloatArray,
    targets: TargetArrays,
    decoding: Decoding,
    recipe: Recipe,
    classes: Sequence[str],
    groups: Sequence[Sequence[str]] | None = None,
    evidence_functions: Sequence[EvidenceFunction] | None = None,
) -> Report:
    """Decode the `scores` of the timed clips, and score the events against `targets`."""
    hop_seconds = recipe.features.exact_hop_seconds
    references = targets.decode_references(classes, hop_seconds, decoding.is_point)
    detections = decode_clips(
        targets.mask_scores(scores), decoding, classes, hop_seconds, evidence_functions
    )
    protocol = get_calibration_protocol(recipe.calibration)
    labelled_seconds = targets.timed_frame_count * hop_seconds
    return score_with_false_alarms(
        references, detections, classes, protocol, labelled_seconds, groups
    )


def collect_tags(
    outputs: Mapping[str, FloatArray], targets: Targets, classes: Sequence[str]
) -> dict[str, tuple[FloatArray, np.ndarray]]:
    """Return the tag scores and reference tags of each class that occurs, where its tag is known.

    There is one row for each clip, except that the clips of a long weak recording share one.
    """
    tag_mask = np.asarray(targets.tag_mask) > 0.5
    row_ids = np.arange(len(tag_mask))
    if targets.recording_id is not None:  # Negated, so that they differ from all clip indices.
        row_ids = np.where(targets.recording_id > 0, -targets.recording_id, row_ids)
    unique_ids, row_indices = np.unique(row_ids, return_inverse=True)

    def pool_rows(clip_values: np.ndarray) -> np.ndarray:
        row_maxima = np.zeros((len(unique_ids), len(classes)), clip_values.dtype)
        np.maximum.at(row_maxima, row_indices, clip_values)
        return row_maxima

    scores = pool_rows(compute_tags(outputs, tag_mask.astype(np.float32)).numpy())
    is_tagged = pool_rows(np.asarray(targets.tags) > 0.5)
    is_known = pool_rows(tag_mask.any(axis=1))
    return {
        label: (scores[is_known[:, index], index], is_tagged[is_known[:, index], index])
        for index, label in enumerate(classes)
        if is_tagged[:, index].any()
    }


def predict_clips(scorer: KerasScorer, batches: tf.data.Dataset) -> Predictions:
    """Run the network on all `batches`, and concatenate the results."""
    if batches.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("`data` must be a finite dataset, but it repeats indefinitely")
    features = scorer.front_end.features
    expected_shape = (features.clip_frames, features.bands)
    stored_log_mels: list[np.ndarray] = []
    batch_results = []
    for log_mels, batch_targets in batches.as_numpy_iterator():
        if log_mels.shape[1:] != expected_shape:
            raise InputError(
                f"the recipe needs batches of log-mels with (frames, bands) = {expected_shape}; "
                f"got {log_mels.shape[1:]}"
            )
        free_count = MAX_STORED_CLIPS - len(stored_log_mels)
        stored_log_mels.extend(log_mels[:free_count].astype(np.float16))
        outputs = scorer.compute_outputs(log_mels.astype(np.float32))
        targets = Targets.from_batch(batch_targets, outputs["strong"]).to_dict()
        batch_results.append((outputs, targets))
    if not batch_results:
        raise InputError("`data` has no validation clips")
    outputs, targets = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batch_results)
    return Predictions(np.array(stored_log_mels), outputs, Targets(**targets))
