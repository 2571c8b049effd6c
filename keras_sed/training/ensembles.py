"""`ensemble`: combine trained detectors into one that averages their scores."""

import logging
import operator
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import reduce
from pathlib import Path
from statistics import median_low

import numpy as np

from keras_sed import recipes
from keras_sed.calibration.clip_evaluation import create_clip_dataset
from keras_sed.calibration.from_validation import (
    CalibratedNetwork,
    InheritedThresholds,
    assemble_detector,
    calibrate_network,
)
from keras_sed.data.provenance import TrainingRecord
from keras_sed.errors import InputError
from keras_sed.inference.backends.keras import KerasScorer
from keras_sed.inference.calibration_set import CalibrationSet
from keras_sed.inference.decoding import Bounds
from keras_sed.inference.detector import Detector
from keras_sed.inference.event_scores import ScoreModel
from keras_sed.inference.loading import read_trained_model
from keras_sed.inference.saving import DetectorConfig, ModelFiles, check_destination
from keras_sed.inference.verifier import VERIFIER_FILE, select_verifier_files
from keras_sed.models import Ensemble, Network
from keras_sed.training.verifier_examples import EXAMPLES_FILE
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

# Stored clips are the same if their log-mels differ by no more than this.
_LOG_MEL_TOLERANCE = 0.05


@dataclass(frozen=True)
class _Member:
    """One of the detectors to combine. `name` identifies it in error messages."""

    name: str
    config: DetectorConfig
    files: ModelFiles

    @property
    def channel(self) -> int:
        return recipes.from_table(self.config.recipe).reading.channel


def ensemble(
    models: Sequence[Detector | PathLike], *, out: PathLike | None = None, overwrite: bool = False
) -> Detector:
    """Build a detector that averages the scores of `models`.

    Decoding is tuned on the members' stored validation clips, with the first member's recipe. If
    a member trained on those clips, as a refitted model has, each class gets the mean of the
    members' thresholds instead, and the ensemble has no validation scores. The same holds if a
    member has a verifier, and the ensemble then uses the first one.

    Args:
        models: Two or more trained detectors, or their directories. Any may be an ensemble itself.
        out: The model directory to write.
        overwrite: Whether to replace an existing model at `out`.

    Returns:
        The ensemble's detector.

    Raises:
        InputError: If the members differ in their classes, features, channel or validation clips.

    Example:
        ```python
        detector = keras_sed.ensemble(["a/", "b/"], out="both/")
        ```
    """
    if isinstance(models, str) or len(models) < 2:
        raise InputError(f"`models` must list at least two models for an ensemble; got {models!r}")
    if out is not None:
        check_destination(Path(out), overwrite=overwrite, runtime="keras")
    members = []
    for model in models:
        config, files = read_trained_model(model)
        members.append(_Member(str(model), config, files))
    _check_compatible(members)

    record = reduce(operator.or_, (TrainingRecord.from_files(member.files) for member in members))
    verified_members = [member for member in members if VERIFIER_FILE in member.files]
    # The stored clips are log-mels, on which a verifier cannot run.
    can_validate = not verified_members and all(
        member.config.is_validated and not member.config.refitted for member in members
    )
    if can_validate:
        _check_same_validation(members)
        can_validate = not _has_trained_on_validation(record)
    if not can_validate:
        logger.info(
            "%s, so the ensemble uses the mean of their thresholds and has no validation scores. "
            "To tune it, run `keras-sed calibrate` on other recordings",
            "The members store no audio for their verifier"
            if verified_members
            else "No stored clips are held out from every member",
        )

    first_config = members[0].config
    detector = assemble_detector(
        _calibrate_ensemble(members, can_validate=can_validate),
        record,
        bandwidth_hz=first_config.bandwidth_hz,
        weak_classes=[
            label
            for label in first_config.classes
            if all(label in member.config.weak_classes for member in members)
        ],
        stores_trained_clips=not can_validate,
        extra_files=_copy_verifier(verified_members[0].files) if verified_members else None,
    )
    if out is not None:
        detector.save(out, overwrite=overwrite)
    return detector


def _copy_verifier(files: ModelFiles) -> dict[str, bytes]:
    return select_verifier_files(files) | {EXAMPLES_FILE: files[EXAMPLES_FILE]}


def _check_compatible(members: Sequence[_Member]) -> None:
    """Raise `InputError` unless all `members` have the same classes, features and channel."""
    first_member = members[0]
    for member in members[1:]:
        if (
            member.config.classes != first_member.config.classes
            or member.config.front_end != first_member.config.front_end
        ):
            raise InputError(
                f"{member.name} and {first_member.name} differ in their classes or their features, "
                "which the members of an ensemble must share"
            )
        if member.config.decoding.is_point != first_member.config.decoding.is_point:
            raise InputError(
                f"{member.name} and {first_member.name} differ in which classes are point events. "
                "Train the members of an ensemble on the same kind of labels"
            )
        if member.channel != first_member.channel:
            raise InputError(
                f"{member.name} was trained with channel={member.channel} and {first_member.name} "
                f"with channel={first_member.channel} (0 is the mean of all). An ensemble reads "
                "one channel: train its members with the same `channel` (--channel)"
            )


def _check_same_validation(members: Sequence[_Member]) -> None:
    """Raise `InputError` unless all `members` store the same validation clips."""
    expected = CalibrationSet.from_files(members[0].files).log_mels
    for member in members[1:]:
        log_mels = CalibrationSet.from_files(member.files).log_mels
        has_same_shape = log_mels.shape == expected.shape
        if not (has_same_shape and np.allclose(log_mels, expected, atol=_LOG_MEL_TOLERANCE)):
            raise InputError(
                f"{member.name} and {members[0].name} have different validation clips, so one may "
                "have trained on the other's. Train both with the same data and split_seed, or "
                "with the same `validation` (--validation)"
            )


def _has_trained_on_validation(record: TrainingRecord) -> bool:
    """Return whether any span of `record.validated` overlaps one of `record.trained`."""
    return any(
        start < span.end and span.start < end
        for span in record.validated
        for start, end in record.trained.get_intervals(span.fingerprint)
    )


def _calibrate_ensemble(members: Sequence[_Member], *, can_validate: bool) -> CalibratedNetwork:
    """Combine the members' networks, and calibrate on the first member's stored clips."""
    first_config = members[0].config
    networks = [
        KerasScorer.from_files(first_config.front_end, member.files).model for member in members
    ]
    mean_thresholds = _average_thresholds(
        [member.config for member in members], [_count_networks(network) for network in networks]
    )
    calibration_set = CalibrationSet.from_files(members[0].files)
    batches = create_clip_dataset(calibration_set)
    calibrated_network = calibrate_network(
        Ensemble(networks, copy=False),
        recipes.from_table(first_config.recipe),
        first_config.classes,
        event_seconds=calibration_set.event_seconds.tolist(),
        train_batches=batches,
        validation_batches=batches if can_validate else None,
        inherited_thresholds=mean_thresholds,
    )
    if not can_validate:
        return calibrated_network.with_calibration_set(calibration_set)
    # `batches` holds validation clips, but quantization ranges come from training clips.
    rescored_set = replace(calibrated_network.calibration_set, ranging=calibration_set.ranging)
    return replace(calibrated_network, calibration_set=rescored_set)


def _count_networks(network: Network) -> int:
    """Return the weight of `network` in an ensemble's mean: 1, or its own member count."""
    return network.output["logits"].shape[2] if isinstance(network, Ensemble) else 1


def _average_thresholds(
    configs: Sequence[DetectorConfig], network_counts: Sequence[int]
) -> InheritedThresholds:
    """Average the members' settings for each class, weighted as their scores are.

    When every member scores an event at its own threshold, their mean score is at the mean
    threshold. Decodings with a different decoder than the first member's are left out.
    """
    network_configs = [
        config
        for config, network_count in zip(configs, network_counts, strict=True)
        for _ in range(network_count)
    ]
    first_decoding = configs[0].decoding
    decodings = [
        config.decoding
        for config in network_configs
        if bool(config.decoding.bounds) == bool(first_decoding.bounds)
    ]
    mean_thresholds = np.mean([decoding.thresholds for decoding in decodings], axis=0)
    widths = [decoding.median_frames for decoding in decodings if decoding.median_frames]
    mean_widths: list[float] = np.mean(widths, axis=0).tolist() if widths else []
    bounds_by_class = zip(*(decoding.bounds for decoding in decodings), strict=True)
    mean_models: tuple[ScoreModel, ...] = ()
    if any(decoding.score_models for decoding in decodings):
        weights = [
            [astuple(model) for model in decoding.with_score_models().score_models]
            for decoding in decodings
        ]
        mean_models = tuple(ScoreModel(*row) for row in np.mean(weights, axis=0).tolist())
    mean_decoding = replace(
        first_decoding,
        thresholds=tuple(mean_thresholds.tolist()),
        median_frames=tuple(int(width) | 1 for width in mean_widths),  # Widths must be odd.
        bounds=tuple(_average_bounds(class_bounds) for class_bounds in bounds_by_class),
        score_models=mean_models,
    )
    tag_thresholds = np.mean([config.tag_thresholds for config in network_configs], axis=0)
    return InheritedThresholds(mean_decoding, tuple(tag_thresholds.tolist()))


def _average_bounds(class_bounds: Sequence[Bounds]) -> Bounds:
    edge, gap_frames, peak_share, _, interpolate, onset_shift, offset_shift = np.mean(
        [astuple(bounds) for bounds in class_bounds], axis=0
    ).tolist()
    return Bounds(
        edge=edge,
        gap_frames=round(gap_frames),
        peak_share=peak_share,
        smoothing_frames=median_low(bounds.smoothing_frames for bounds in class_bounds),
        interpolate=interpolate >= 0.5,
        onset_shift_frames=onset_shift,
        offset_shift_frames=offset_shift,
    )
