"""Fine-tuning: starting from a base model, replaying its stored clips, and measuring forgetting."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from typing import Any, Literal, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from keras_sed import recipes
from keras_sed.calibration.clip_evaluation import MAX_STORED_CLIPS, score_calibration_set
from keras_sed.calibration.from_validation import CalibratedNetwork
from keras_sed.data.pipeline import Batch, Data
from keras_sed.data.provenance import AudioSet, TrainingRecord
from keras_sed.errors import InputError
from keras_sed.inference.backends.keras import KerasScorer
from keras_sed.inference.calibration_set import CalibrationSet
from keras_sed.inference.detector import Detector
from keras_sed.inference.loading import read_trained_model
from keras_sed.inference.saving import DetectorConfig, ModelFiles
from keras_sed.labels.partial import is_exhaustive
from keras_sed.models import Network
from keras_sed.report import format_percent, format_table
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

ClipSource: TypeAlias = Literal["validation", "stored clips", "replayed clips"]

RETENTION_FILE = "retention.json"
# Replay holds few sounds, so at the full rate the base classes still drift on other audio.
REPLAY_LEARNING_RATE_SCALE = 1 / 3
# Keys of a network's config that come from the data and the features, and not from the recipe.
_DERIVED_ARGUMENTS = {"num_classes", "mels", "look_ahead_frames", "name", "frozen"}
_HELD_OUT_SHARE = 0.25
_MIXED_REPLAY_SHARE = 0.5
_MAX_BAND_SHIFT = 4
_F1_DROP_TO_REPORT = 0.1


@dataclass(frozen=True)
class BaseModel:
    """The trained model that fine-tuning starts from."""

    description: DetectorConfig
    files: ModelFiles
    scorer: KerasScorer
    calibration_set: CalibrationSet
    record: TrainingRecord

    @property
    def classes(self) -> tuple[str, ...]:
        return self.description.classes


@dataclass(frozen=True)
class ClassRetention:
    """A base class's F1 before and after fine-tuning, on `reference_count` events or tags.

    The field names are keys in `RETENTION_FILE`.
    """

    label: str
    source: ClipSource
    unit: Literal["events", "tags"]
    reference_count: int
    f1_before: float | None
    f1_after: float | None


def load_base_model(model: Detector | PathLike) -> BaseModel:
    """Load a detector or model directory that holds one trained network."""
    config, files = read_trained_model(model)
    if config.recipe.get("network") == "Ensemble":
        raise InputError(
            f"`from_model` (--from) must be a single network, but {model} is an ensemble"
        )
    return BaseModel(
        description=config,
        files=files,
        scorer=KerasScorer.from_files(config.front_end, files),
        calibration_set=CalibrationSet.from_files(files),
        record=TrainingRecord.from_files(files),
    )


def derive_recipe(base_model: BaseModel, settings: Mapping[str, Any]) -> recipes.Recipe:
    """Return the recipe of `base_model` with `settings`, which must keep features and network."""
    stored_recipe = recipes.from_table(base_model.description.recipe)
    base_recipe = replace(
        stored_recipe,
        model={
            key: value
            for key, value in stored_recipe.model.items()
            if key not in _DERIVED_ARGUMENTS
        },
        # `columns` described the base model's own label files.
        reading=replace(stored_recipe.reading, columns=()),
        from_data=(),
    )
    recipe = recipes.load(base_recipe, settings)
    if recipe.features != base_recipe.features or recipe.model != base_recipe.model:
        raise InputError(
            "fine-tuning (`from_model`, --from) cannot change the base model's features or "
            f"network; got the settings {', '.join(settings)}"
        )
    return recipe


def copy_base_weights(model: Network, base_model: BaseModel) -> None:
    """Copy the weights of `base_model` into `model`. New classes, which come last, keep theirs."""
    base_class_count, weights = len(base_model.classes), model.get_weights()
    for weight, base_weight in zip(weights, base_model.scorer.model.get_weights(), strict=True):
        if weight.shape == base_weight.shape:
            weight[...] = base_weight
        else:
            class_columns = weight.reshape(-1, model.num_classes)  # A view of `weight`.
            class_columns[:, :base_class_count] = base_weight.reshape(-1, base_class_count)
    model.set_weights(weights)


def needs_replay(data: Data, base_model: BaseModel) -> bool:
    """Return whether `data` lacks complete labels of a base class, or most of the base's audio."""
    event_counts = data.training_files.map(
        lambda recording: recording if is_exhaustive(recording.checked) else None
    ).count_events()
    has_every_class = all(event_counts[label] for label in base_model.classes)
    base_fingerprints = {span.fingerprint for span in base_model.record.trained}
    new_fingerprints = {span.fingerprint for span in AudioSet.from_recordings(data.training_files)}
    has_base_audio = 2 * len(base_fingerprints & new_fingerprints) >= len(base_fingerprints)
    return not (has_base_audio and has_every_class)


def validates_on_stored_clips(data: Data, base_model: BaseModel) -> bool:
    """Return whether the validation set of `data` shares audio with the base's stored clips."""
    return any(map(base_model.record.validated.overlaps, data.validation_files))


def add_replay_examples(data: Data, base_model: BaseModel) -> tf.data.Dataset:
    """Return `data.train`, with each batch doubled by stored clips of `base_model`.

    The targets set `distill` for all base classes in the replayed clips. In the new clips, they
    omit the classes that have partial labels in `data`, because distilling a false positive would
    cancel the rejection of a similar one.
    """
    calibration_set = base_model.calibration_set
    replay_log_mels = calibration_set.ranging
    if not validates_on_stored_clips(data, base_model):
        is_held_out = _compute_held_out_mask(calibration_set)
        replay_log_mels = np.concatenate([replay_log_mels, calibration_set.log_mels[~is_held_out]])
    logger.info(
        "Replaying %d clips stored in the base model, so that its classes are not forgotten",
        len(replay_log_mels),
    )
    partially_labelled_classes = {
        span.label
        for recording in data.training_files
        if not is_exhaustive(recording.checked)
        for span in (*recording.events, *(recording.checked or ()))
    }
    base_classes = set(base_model.classes)
    distilled_classes = base_classes - partially_labelled_classes
    replay_clip_mask = np.array([label in base_classes for label in data.classes], np.float32)
    new_clip_mask = np.array([label in distilled_classes for label in data.classes], np.float32)
    replay_pool, mel_count = tf.constant(replay_log_mels), data.recipe.features.mels

    @tf.autograph.experimental.do_not_convert
    def append_replay(log_mels: tf.Tensor, targets: dict[str, tf.Tensor]) -> Batch:
        sampled_log_mels = _sample_replay(replay_pool, tf.shape(log_mels)[0], mel_count)
        ones = tf.ones_like(targets["weak"])
        replay_targets = {name: tf.zeros_like(target) for name, target in targets.items()}
        replay_targets["present"] = tf.ones_like(targets["present"])
        replay_targets["distill"] = ones * replay_clip_mask
        return tf.nest.map_structure(
            lambda *halves: tf.concat(halves, axis=0),
            (log_mels, targets | {"distill": ones * new_clip_mask}),
            (sampled_log_mels, replay_targets),
        )

    return data.train.map(append_replay)


def _sample_replay(log_mels: tf.Tensor, batch_size: tf.Tensor, mel_count: int) -> tf.Tensor:
    """Draw `batch_size` of the clips, shifted in time and frequency, and some overlaid in pairs.

    The base model labels the result, so the augmentation needs no targets of its own. It keeps
    the network from memorizing a few hundred clips. Each view of `mel_count` bands shifts alike.
    """
    clip_count, frame_count, band_count = log_mels.shape
    clip_indices = tf.random.uniform([2, batch_size], 0, clip_count, tf.int32)
    frame_shifts = tf.random.uniform([2, batch_size, 1], 0, frame_count, tf.int32)
    frame_indices = (tf.range(frame_count) + frame_shifts) % frame_count
    clip_pairs = tf.gather(tf.gather(log_mels, clip_indices), frame_indices, batch_dims=2)
    max_steps = _MAX_BAND_SHIFT // 2
    band_shifts = 2 * tf.random.uniform([2, batch_size, 1], -max_steps, max_steps + 1, tf.int32)
    view_indices, mel_indices = np.divmod(np.arange(band_count, dtype=np.int32), mel_count)
    shifted_indices = tf.clip_by_value(mel_indices + band_shifts, 0, mel_count - 1)
    band_indices = view_indices * mel_count + shifted_indices
    clip_pairs = tf.gather(clip_pairs, band_indices, axis=3, batch_dims=2)
    clips, overlays = tf.unstack(tf.cast(clip_pairs, tf.float32), 2)
    is_mixed = tf.random.uniform([batch_size, 1, 1]) < _MIXED_REPLAY_SHARE
    clips = tf.where(is_mixed, tf.maximum(clips, overlays), clips)
    return tf.ensure_shape(clips, (None, frame_count, band_count))


def _compute_strata(calibration_set: CalibrationSet) -> NDArray[np.bool_]:
    """Return `(clips, classes + 1)`: each clip's tags, and last whether it has none."""
    tags = calibration_set.targets.weak
    return np.column_stack([tags, ~tags.any(axis=1)])


def _compute_held_out_mask(calibration_set: CalibrationSet) -> NDArray[np.bool_]:
    """Return which stored clips are excluded from replay: about a quarter of each class's."""
    strata = _compute_strata(calibration_set)
    quotas = np.floor(_HELD_OUT_SHARE * strata.sum(axis=0) + 0.5)
    is_held_out = np.zeros(len(strata), bool)
    for clip_index, clip_strata in enumerate(strata):
        if quotas[clip_strata].all():
            is_held_out[clip_index] = True
            quotas -= clip_strata
    return is_held_out


def merge_calibration_sets(base_model: BaseModel, new_set: CalibrationSet) -> CalibrationSet:
    """Return at most `MAX_STORED_CLIPS` of the base's and the new clips, balanced across classes.

    Exports are checked on them, and a later fine-tuning replays them.
    """
    base_set, class_count = base_model.calibration_set, new_set.targets.weak.shape[1]
    merged_set = base_set.with_class_count(class_count).concatenate(new_set)
    indices_by_stratum = [
        np.flatnonzero(stratum).tolist() for stratum in _compute_strata(merged_set).T
    ]
    round_robin_indices = dict.fromkeys(
        index for row in zip_longest(*indices_by_stratum) for index in row if index is not None
    )
    return replace(
        merged_set.select_clips(sorted(list(round_robin_indices)[:MAX_STORED_CLIPS])),
        ranging=np.concatenate([base_set.ranging[::2], new_set.ranging[::2]]),
        event_seconds=new_set.event_seconds,
    )


def measure_retention(
    base_model: BaseModel, validated_network: CalibratedNetwork, final_network: CalibratedNetwork
) -> list[ClassRetention]:
    """Score each base class before and after fine-tuning, and warn of large drops.

    A class is scored on the validation clips with `validated_network`, which did not train on
    them. Without examples there, it is scored with `final_network` on the held-out stored clips,
    or as a last resort on all stored clips.
    """
    base_set = base_model.calibration_set
    comparisons: list[tuple[CalibratedNetwork, CalibrationSet, ClipSource]] = [
        (final_network, base_set.select_clips(_compute_held_out_mask(base_set)), "stored clips"),
        (final_network, base_set, "replayed clips"),
    ]
    if validated_network.tag_f1:
        comparisons.insert(0, (validated_network, validated_network.calibration_set, "validation"))

    rows_by_label: dict[str, ClassRetention] = {}
    for network, calibration_set, source in comparisons:
        for row in _compare_on_clips(base_model, network, calibration_set, source):
            if row.label not in rows_by_label or not rows_by_label[row.label].reference_count:
                rows_by_label[row.label] = row
        if all(row.reference_count for row in rows_by_label.values()):
            break

    for row in rows_by_label.values():
        if (row.f1_before or 0) - (row.f1_after or 0) > _F1_DROP_TO_REPORT:
            logger.warning(
                "Fine-tuning lowered the F1 of %s from %s to %s. Add the base model's training "
                "data, or lower the setting learning_rate",
                row.label,
                format_percent(row.f1_before),
                format_percent(row.f1_after),
            )
    return list(rows_by_label.values())


def _compare_on_clips(
    base_model: BaseModel,
    network: CalibratedNetwork,
    calibration_set: CalibrationSet,
    source: ClipSource,
) -> list[ClassRetention]:
    """Score the base classes on `calibration_set` with `base_model` and the fine-tuned network."""
    base_scores = score_calibration_set(
        base_model.scorer,
        calibration_set,
        classes=base_model.classes,
        decoding=base_model.description.decoding,
        tag_thresholds=base_model.description.tag_thresholds,
        recipe=network.recipe,
    )
    new_scores = score_calibration_set(
        network.scorer,
        calibration_set,
        classes=network.classes,
        decoding=network.decoding,
        tag_thresholds=network.tag_thresholds,
        recipe=network.recipe,
    )
    return [
        ClassRetention(
            label=label,
            source=source,
            unit=base_score.unit,
            reference_count=base_score.reference_count,
            f1_before=base_score.f1,
            f1_after=new_score.f1,
        )
        for label, base_score, new_score in zip(
            base_model.classes, base_scores, new_scores, strict=False
        )
    ]


def serialize_retention(rows: Sequence[ClassRetention]) -> dict[str, bytes]:
    """Return the entry for `RETENTION_FILE` in a detector's files."""
    return {RETENTION_FILE: json.dumps([asdict(row) for row in rows], indent=2).encode()}


def format_retention(rows: Sequence[ClassRetention]) -> str:
    """Return the table of F1 before and after fine-tuning, with a note on the clips behind it."""
    table = [("class", "examples", "F1 before", "F1 after", "measured on")]
    table += [
        (
            row.label,
            f"{row.reference_count} {row.unit}",
            format_percent(row.f1_before),
            format_percent(row.f1_after),
            row.source if row.reference_count else "nothing",
        )
        for row in rows
    ]
    lines = ["F1 (%) of the base classes, before and after fine-tuning", format_table(table)]
    if any(row.reference_count and row.source != "validation" for row in rows):
        lines.append(
            "Stored and replayed clips come from the base model's directory, and both models may "
            "have trained on their sounds.\nThey reveal forgetting, but overstate accuracy on new "
            "audio. Classes measured on them keep the base model's thresholds."
        )
    return "\n".join(lines)
