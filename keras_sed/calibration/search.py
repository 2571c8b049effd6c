"""Tunes each class's post-processing and tag threshold, by F1."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.ndimage import correlate1d
from scipy.special import logit

from keras_sed.calibration.bounds_search import PEAK_LOGITS, tune_bounds
from keras_sed.calibration.concatenation import ConcatenatedScores
from keras_sed.calibration.labelled_scores import LabelledScores
from keras_sed.calibration.score_fitting import fit_score_models
from keras_sed.errors import InputError
from keras_sed.evaluation.metrics import FileGroups, group_spans_by_class
from keras_sed.evaluation.pairing import EventSource, read_table, resolve_audio
from keras_sed.evaluation.protocols import choose_protocol, get_calibration_protocol
from keras_sed.events import Event
from keras_sed.inference.decoding import Bounds, Decoding, round_median_width
from keras_sed.inference.detector import Detector
from keras_sed.inference.event_scores import EvidenceFunction
from keras_sed.inference.verifier import uses_verifier
from keras_sed.labels.names import normalize_name
from keras_sed.labels.partial import split_annotations
from keras_sed.recipes import Calibration
from keras_sed.report import Protocol
from keras_sed.types import FloatArray, PathLike

# The default threshold on frame scores and on tag scores, and the one on an event's peak score.
DEFAULT_THRESHOLD = 0.5
DEFAULT_EVENT_THRESHOLD = 0.881
DEFAULT_BOUNDS = Bounds(edge=0.35, gap_frames=12, peak_share=0.5)
# The length of the DCASE baseline's median filter, for a class with no known event durations.
DEFAULT_EVENT_SECONDS = 0.45

# Bounds are tuned without a verifier. It removes false candidates, so lower edges are tried too.
_VERIFIED_EDGE_SCALE = 0.6

# Search grids. That of thresholds is keyed by the setting `thresholds`.
FRAME_THRESHOLDS = {"balanced": np.arange(1, 20) / 20, "default": np.array([DEFAULT_THRESHOLD])}
MEDIAN_WIDTH_SCALES = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)


def get_event_seconds(classes: Sequence[str], seconds_by_class: Mapping[str, float]) -> list[float]:
    """Return each class's median event duration, or the default for a class without one."""
    return [seconds_by_class.get(label, DEFAULT_EVENT_SECONDS) for label in classes]


def create_default_decoding(config: Calibration, event_frames: Sequence[float]) -> Decoding:
    """Return the decoding to start from, for classes with median event lengths `event_frames`.

    A class whose length is 0 has point events.
    """
    threshold, bounds = DEFAULT_THRESHOLD, []
    if config.decoder == "events":
        threshold = DEFAULT_EVENT_THRESHOLD
        # A bridged gap must be shorter than the pauses between a class's events.
        bounds = [
            replace(DEFAULT_BOUNDS, gap_frames=min(int(length / 4), DEFAULT_BOUNDS.gap_frames))
            for length in event_frames
        ]
    has_median_filters = config.median_filters != "none"
    return Decoding(
        thresholds=(threshold,) * len(event_frames),
        smoothing_frames=config.smoothing_frames,
        monophonic=config.monophonic,
        median_frames=tuple(map(round_median_width, event_frames)) if has_median_filters else (),
        bounds=tuple(bounds),
        is_point=() if all(event_frames) else tuple(not length for length in event_frames),
    )


def tune_decoding(
    scores: Sequence[FloatArray] | FloatArray,
    references: Sequence[Sequence[Event]],
    decoding: Decoding,
    classes: Sequence[str],
    hop_seconds: float,
    config: Calibration,
    *,
    groups: FileGroups | None = None,
    is_causal: bool = False,
    untuned_indices: Collection[int] = (),
    evidence_functions: Sequence[EvidenceFunction] | None = None,
    prefers_evidence: bool = False,
    shares_bias: bool = False,
) -> Decoding:
    """Return `decoding` with the settings that maximize each class's event F1.

    A class without `references` keeps its settings, unless it is in `untuned_indices`.

    Args:
        scores: Each recording's scores, shaped `(frames, classes)`.
        references: Each recording's reference events.
        decoding: The settings to start from.
        classes: The class names, in the order of `scores`.
        hop_seconds: The time from one frame to the next.
        config: Which settings are searched, and the protocol that matches events.
        groups: Each recording's source. By default, the recordings are independent.
        is_causal: Whether onsets must be reported as soon as their events start.
        untuned_indices: The classes that have default settings. With the decoder `events`, they
            take the settings that are best for all classes together.
        evidence_functions: A verifier's evidence in each recording. It must not have been fitted
            on these recordings.
        prefers_evidence: Whether the verifier is known to reject unknown sounds, and so is kept
            even if these recordings have no false positives for it to remove.
        shares_bias: Whether the classes' score models share their bias. Biases of their own raise
            the scores of the classes that are right on these recordings, so the precision above a
            score is then higher here than on other recordings.
    """
    protocol = get_calibration_protocol(config)
    data = LabelledScores(
        scores, references, classes, hop_seconds, protocol, groups, decoding.monophonic
    )
    if not data.labelled_indices:
        return decoding
    if not decoding.bounds:
        return _tune_thresholds_and_medians(data, decoding, config)

    tuned = decoding
    if config.median_filters == "tuned":
        peak_decoding = _tune_thresholds_and_medians(data, replace(tuned, score_models=()), config)
        tuned = replace(tuned, median_frames=peak_decoding.median_frames)
    is_balanced = config.thresholds == "balanced"
    peak_logits = PEAK_LOGITS if is_balanced else logit([DEFAULT_EVENT_THRESHOLD])
    tuned = replace(
        tuned,
        bounds=tuple(tune_bounds(data, tuned, peak_logits)),
        thresholds=(DEFAULT_EVENT_THRESHOLD,) * len(classes),
        score_models=(),
    )
    if is_balanced:
        fit_decoding = partial(
            fit_score_models,
            data,
            is_causal=is_causal,
            evidence_functions=evidence_functions,
            prefers_evidence=prefers_evidence,
            shares_bias=shares_bias,
        )
        tuned, f1 = fit_decoding(tuned)
        if uses_verifier(tuned):
            bounds = [replace(row, edge=_VERIFIED_EDGE_SCALE * row.edge) for row in tuned.bounds]
            permissive, permissive_f1 = fit_decoding(replace(tuned, bounds=tuple(bounds)))
            if uses_verifier(permissive) and permissive_f1 > f1:
                tuned = permissive
    return copy_class_settings(tuned, decoding, {*data.labelled_indices, *untuned_indices})


def copy_class_settings(
    source: Decoding, target: Decoding, class_indices: Collection[int]
) -> Decoding:
    """Return `target` with the per-class settings that `source` has at `class_indices`."""
    if source.score_models or target.score_models:
        source, target = source.with_score_models(), target.with_score_models()
    changes: dict[str, Any] = {}
    for field_name in ("thresholds", "median_frames", "bounds", "score_models"):
        values, source_values = list(getattr(target, field_name)), getattr(source, field_name)
        for index in class_indices if values and source_values else ():
            values[index] = source_values[index]
        changes[field_name] = tuple(values)
    return replace(target, **changes)


def _tune_thresholds_and_medians(
    data: LabelledScores, decoding: Decoding, config: Calibration
) -> Decoding:
    """Search each class's threshold and median filter on a grid, as the papers do.

    A class keeps its settings if no point of the grid matches any of its references.
    """
    spans_by_class = group_spans_by_class(data.references)
    threshold_grid = FRAME_THRESHOLDS[config.thresholds]
    # A median filter erases events shorter than half of its width, so narrower ones are tried.
    width_grid = [
        tuple(round_median_width(width * scale) for width in decoding.median_frames)
        for scale in (MEDIAN_WIDTH_SCALES if config.median_filters == "tuned" else (1,))
    ]
    f1 = np.zeros((len(data.classes), len(width_grid), len(threshold_grid)))
    for width_index, widths in enumerate(width_grid):
        all_scores = ConcatenatedScores(
            data.scores, replace(decoding, median_frames=widths), data.hop_seconds
        )
        for index in data.labelled_indices:
            bounds = decoding.bounds[index] if decoding.bounds else None
            spans = spans_by_class[data.classes[index]]
            counts = all_scores.count_matches(index, bounds, threshold_grid, spans, data.protocol)
            f1[index, width_index] = 2 * counts.matches / (len(spans) + counts.detections)

    best_thresholds, best_widths = list(decoding.thresholds), list(decoding.median_frames)
    for index in np.flatnonzero(f1.any(axis=(1, 2))).tolist():
        curves = _smooth_over_thresholds(f1[index])
        width_index = int(curves.max(axis=1).argmax())
        best_thresholds[index] = _select_threshold(curves[width_index], threshold_grid)
        if best_widths:
            best_widths[index] = width_grid[width_index][index]
    return replace(decoding, thresholds=tuple(best_thresholds), median_frames=tuple(best_widths))


def tune_tag_threshold(
    scores: FloatArray, is_tagged: np.ndarray, config: Calibration
) -> tuple[float, float]:
    """Return the best threshold on one class's clip-level `scores`, and the tag F1 at it."""
    thresholds = FRAME_THRESHOLDS[config.thresholds]
    f1 = compute_tag_f1(scores > thresholds[:, None], is_tagged)
    best_threshold = DEFAULT_THRESHOLD
    if not is_tagged.all():  # Without negative clips, the lowest threshold would always win.
        best_threshold = _select_threshold(_smooth_over_thresholds(f1), thresholds)
    return best_threshold, f1[thresholds == best_threshold].item()


def compute_tag_f1(is_detected: np.ndarray, is_tagged: np.ndarray) -> np.ndarray:
    """Return the F1 of `is_detected` against `is_tagged` along the last axis, that of the clips."""
    match_count = (is_detected & is_tagged).sum(axis=-1)
    return np.asarray(2 * match_count / np.maximum(is_detected.sum(axis=-1) + is_tagged.sum(), 1))


def compute_error_curves(
    detector: Detector,
    reference: EventSource,
    audio: PathLike,
    thresholds: np.ndarray,
    protocol_name: str | None,
) -> tuple[dict[str, list[float]], Protocol]:
    """Return the error rates at `thresholds` of each class with references, and their protocol."""
    table, audio_paths = resolve_audio(read_table(reference), audio, skip_missing=False)
    references = []
    for annotations in table.by_file().values():
        events, annotated_regions = split_annotations(annotations, partial=False)
        if annotated_regions is not None:
            raise InputError(
                "error rates by threshold need complete labels, but `reference` has partial labels "
                "or review marks"
            )
        references.append([event.with_names(label=normalize_name(event.label)) for event in events])
    protocol = choose_protocol(protocol_name, (event for events in references for event in events))
    spans_by_class, decoding = group_spans_by_class(references), detector.description.decoding
    scores = [detector.scores(audio_paths[filename]) for filename in table.filenames]
    all_scores = ConcatenatedScores(scores, decoding, detector.hop_seconds)

    error_rates_by_class = {}
    for class_index, label in enumerate(detector.classes):
        spans = spans_by_class.get(normalize_name(label))
        if spans is not None:
            bounds = decoding.bounds[class_index] if decoding.bounds else None
            counts = all_scores.count_matches(class_index, bounds, thresholds, spans, protocol)
            error_counts = len(spans) + counts.detections - 2 * counts.matches
            error_rates_by_class[label] = (error_counts / len(spans)).tolist()
    if not error_rates_by_class:
        raise InputError(f"the reference has no events of {', '.join(detector.classes)}")
    return error_rates_by_class, protocol


def _smooth_over_thresholds(f1: np.ndarray) -> np.ndarray:
    """Smooth `f1` along its last axis, since a broad peak generalizes better than a narrow one."""
    return correlate1d(f1, [1, 2, 3, 2, 1], mode="constant")


def _select_threshold(curve: np.ndarray, thresholds: np.ndarray) -> float:
    """Return the threshold at which `curve` peaks. A tie goes to the one nearest the default."""
    best_thresholds = thresholds[np.isclose(curve, curve.max())]
    return best_thresholds[np.abs(best_thresholds - DEFAULT_THRESHOLD).argmin()].item()
