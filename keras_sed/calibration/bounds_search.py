"""The search for each class's `Bounds`: smoothing, edge, gap and trimming, and then fine timing."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from operator import attrgetter

import numpy as np
from scipy.ndimage import correlate1d

from keras_sed.calibration.concatenation import (
    MAX_SEARCHED_GAP_FRAMES,
    ConcatenatedScores,
    match_spans,
)
from keras_sed.calibration.labelled_scores import LabelledScores
from keras_sed.inference.candidates import Bounds
from keras_sed.inference.decoding import Decoding
from keras_sed.inference.event_scores import compute_features

# Ties go to the earlier entry.
EDGES = (0.35, 0.2, 0.5, 0.1)
GAPS_FRAMES = (6, 2, 12, 0, 20, MAX_SEARCHED_GAP_FRAMES)
PEAK_SHARES = (0.5, 0.3, 0.7)
SMOOTHING_WIDTHS = (15, 7, 3, 1)
# The thresholds on the logit of the peak at which bounds are compared.
PEAK_LOGITS = np.arange(-3, 11) / 2
# Changing a parameter must gain this F1, divided by the number of independent examples. On a few
# sources, the best of several hundred options suits only those sources.
_CHANGE_PENALTY = 0.7

# Timing errors are measured on the matches within this multiple of the protocol's collar.
_TIMING_COLLAR_SCALE = 2.0
_MIN_TIMING_MATCHES = 20
_MAX_SHIFT_FRAMES = 3.0
_FULL_SHIFT_SOURCE_COUNT = 3


def tune_bounds(data: LabelledScores, decoding: Decoding, peak_logits: np.ndarray) -> list[Bounds]:
    """Return the bounds with the best F1 for each class, at any threshold in `peak_logits`.

    A class without references gets those that are best for all classes together. With few sources,
    only a large gain moves a parameter away from `decoding.bounds`.
    """
    class_count, max_width = len(data.classes), decoding.smoothing_frames
    grid, f1_curves = [], []
    for width in [max_width, *(width for width in SMOOTHING_WIDTHS if width < max_width)]:
        smoothing = replace(decoding, smoothing_frames=width, bounds=(), score_models=())
        scores = ConcatenatedScores(data.scores, smoothing, data.hop_seconds)
        for edge in EDGES:
            active = np.hstack([scores.select_frames(i, edge) for i in data.labelled_indices])
            for gap_frames, peak_share in product(GAPS_FRAMES, PEAK_SHARES):
                bounds = Bounds(edge, gap_frames, peak_share, smoothing_frames=width)
                spans, candidates = scores.find_candidates(active, bounds)
                logits = compute_features(candidates)[0]
                is_plausible = logits > peak_logits[0]
                spans, logits = spans[is_plausible], logits[is_plausible]
                grid.append(bounds)
                f1_curves.append(
                    data.compute_f1(spans, data.compute_credits(spans), logits, peak_logits)
                )
    # A broad maximum over the thresholds generalizes better than a narrow one.
    f1 = correlate1d(np.stack(f1_curves, axis=1), [1, 2, 3, 2, 1], mode="nearest") / 9
    objective = data.shrink_to_macro(f1.reshape(class_count, -1)).reshape(f1.shape).max(axis=2)
    change_counts = [_count_changes(grid, bounds) for bounds in decoding.bounds]
    objective -= _CHANGE_PENALTY * np.array(change_counts) / data.example_counts.sum()
    best_bounds = [grid[index] for index in objective.round(9).argmax(axis=1)]
    return _tune_timing(data, replace(decoding, bounds=tuple(best_bounds)))


def _count_changes(grid: Sequence[Bounds], initial_bounds: Bounds) -> np.ndarray:
    """Count the parameters of each of `grid` that are not the value nearest to the initial one."""
    get_parameters = attrgetter("edge", "gap_frames", "peak_share", "smoothing_frames")
    # Smoothing merges events as a gap does, so the gap sets its initial width.
    width = initial_bounds.smoothing_frames or initial_bounds.gap_frames
    initial_parameters = get_parameters(replace(initial_bounds, smoothing_frames=width))
    distances = np.abs(np.array([get_parameters(bounds) for bounds in grid]) - initial_parameters)
    return np.asarray((distances > distances.min(axis=0)).sum(axis=1))


def _tune_timing(data: LabelledScores, decoding: Decoding) -> list[Bounds]:
    """Return `decoding.bounds` with shifts, and interpolation if that reduces timing errors."""
    scores = ConcatenatedScores(data.scores, decoding, data.hop_seconds)
    best_bounds, min_error = list(decoding.bounds), np.inf
    for interpolate in (False, True):
        class_bounds = [replace(bounds, interpolate=interpolate) for bounds in decoding.bounds]
        spans = np.concatenate(
            [
                scores.find_candidates(scores.select_frames(index, bounds.edge), bounds)[0]
                for index, bounds in enumerate(class_bounds)
            ]
        )
        rows, columns = match_spans(
            data.reference_spans, spans, data.protocol, _TIMING_COLLAR_SCALE
        )
        if len(rows) < _MIN_TIMING_MATCHES:
            continue
        errors = (data.reference_spans[rows, 1:] - spans[columns, 1:]) / data.hop_seconds
        class_indices = data.get_class_indices(spans[columns])
        # The errors on a few sources may be particular to those.
        shared_weight = min(sum(data.source_counts) / _FULL_SHIFT_SOURCE_COUNT, 1)
        shifts = np.tile(shared_weight * np.median(errors, axis=0), (len(class_bounds), 1))
        for index in np.unique(class_indices):
            class_median = np.median(errors[class_indices == index], axis=0)
            shifts[index] += data.class_weights[index] * (class_median - shifts[index])
        shifts = shifts.clip(-_MAX_SHIFT_FRAMES, _MAX_SHIFT_FRAMES).round(2) + 0.0  # Not -0.0.
        error = np.minimum(np.abs(errors - shifts[class_indices]), _MAX_SHIFT_FRAMES).mean()
        if error < min_error:
            min_error = error
            best_bounds = [
                replace(bounds, onset_shift_frames=onset_shift, offset_shift_frames=offset_shift)
                for bounds, (onset_shift, offset_shift) in zip(
                    class_bounds, shifts.tolist(), strict=True
                )
            ]
    return best_bounds
