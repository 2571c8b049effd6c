"""The polyphonic sound detection score (PSDS), exact over all thresholds.

The criteria and the curve are those of Bilen et al., "A Framework for the Robust Evaluation of
Sound Event Detection". As in Ebbers et al., "Threshold Independent Evaluation of Sound Event
Detection Scores", counts are accumulated from their changes at each distinct score.

All recordings lie on one timeline in integer microseconds, so that the criteria compare exactly.
"""

import logging
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_sed import labels
from keras_sed.errors import InputError, format_list
from keras_sed.events import EventTable
from keras_sed.labels.names import normalize_name
from keras_sed.types import FloatArray, PathLike

logger = logging.getLogger(__name__)

MAX_FALSE_POSITIVES_PER_HOUR = 100
_MICROSECONDS_PER_SECOND = 10**6
_MICROSECONDS_PER_HOUR = 3600 * _MICROSECONDS_PER_SECOND


class _Scenario(NamedTuple):
    """The paper's DTC, GTC and CTTC, and its alpha_CT. alpha_ST is 1 in both scenarios."""

    detection_tolerance: float
    reference_tolerance: float
    cross_trigger_tolerance: float = 1.0
    cross_trigger_weight: float = 0.0


SCENARIOS = {"psds1": _Scenario(0.7, 0.7), "psds2": _Scenario(0.1, 0.1, 0.3, 0.5)}


class _References:
    """One class's reference events, merged into sorted, disjoint intervals."""

    def __init__(self, intervals: Sequence[tuple[int, int]]) -> None:
        onsets, offsets = np.array(sorted(intervals)).T
        offsets = np.maximum.accumulate(offsets)
        is_gap = onsets[1:] > offsets[:-1]
        self.onsets, self.offsets = onsets[np.r_[True, is_gap]], offsets[np.r_[is_gap, True]]
        self.durations = self.offsets - self.onsets
        totals = self.durations.cumsum()
        self._times = np.column_stack([self.onsets, self.offsets]).ravel()
        self._totals = np.column_stack([totals - self.durations, totals]).ravel()

    def compute_overlaps(self, onsets: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the microseconds of each interval that reference events cover."""
        return np.interp(offsets, self._times, self._totals) - np.interp(
            onsets, self._times, self._totals
        )


class _Detections(NamedTuple):
    """Every interval that is a detection at some threshold.

    Thresholds are numbered from the highest. A detection exists from `start_levels` until just
    before `stop_levels`, where it becomes part of a longer one.
    """

    onsets: np.ndarray
    offsets: np.ndarray
    start_levels: np.ndarray
    stop_levels: np.ndarray

    def select(self, mask: np.ndarray) -> "_Detections":
        return _Detections(*(column[mask] for column in self))

    def sum_by_level(self, weights: np.ndarray, level_count: int) -> np.ndarray:
        """Return the total weight of the detections that exist at each level."""
        started_weights = np.bincount(self.start_levels, weights, level_count)
        return (started_weights - np.bincount(self.stop_levels, weights, level_count)).cumsum()


def psds(
    reference: EventTable | PathLike,
    scores: Mapping[str, FloatArray],
    classes: Sequence[str],
    hop_seconds: float,
) -> dict[str, float]:
    """Compute PSDS1 and PSDS2 as in DCASE task 4, over all thresholds.

    Args:
        reference: The reference events, or a label file. Its classes are the ones scored.
            Overlapping events of one class are merged. Points are left out, since the criteria are
            fractions of an event's duration.
        scores: For each file name in `reference`, its scores, shaped `(frames, classes)`.
        classes: The class name of each column of the scores.
        hop_seconds: The time between consecutive frames, in seconds.

    Returns:
        A dictionary with the keys `psds1` and `psds2`, each from 0 to 1.

    Raises:
        InputError: If a file has no scores, or scores that are not finite or have another shape;
            or if `reference` has no events other than points.

    Example:
        >>> from keras_sed import Event, EventTable
        >>> reference = EventTable([Event(10.0, 20.0, "dog", filename="a.wav")])
        >>> scores = np.zeros((60, 1))
        >>> scores[10:20] = 0.9
        >>> psds(reference, {"a.wav": scores}, ["dog"], hop_seconds=1.0)
        {'psds1': 1.0, 'psds2': 1.0}
    """
    table = reference if isinstance(reference, EventTable) else labels.read(reference)
    if missing_names := [name for name in table.filenames if name not in scores]:
        raise InputError(
            f"these files of the reference have no scores:{format_list(missing_names)}"
        )
    if not 0 < hop_seconds < np.inf:
        raise InputError(f"hop_seconds must be positive; got {hop_seconds}")
    file_scores = [np.asarray(scores[name]) for name in table.filenames]
    for name, frames in zip(table.filenames, file_scores, strict=True):
        if frames.shape[1:] != (len(classes),) or not np.isfinite(frames).all():
            raise InputError(f"{name}: scores must be finite, and shaped (frames, {len(classes)})")
    frame_counts = [len(frames) for frames in file_scores]
    if point_labels := ", ".join(sorted({event.label for event in table if event.is_point})):
        if all(event.is_point for event in table):
            raise InputError(
                "PSDS needs events with a duration, but the reference has only points. Use the "
                "event-based F1"
            )
        logger.warning("PSDS leaves out the points of %s, which have no duration", point_labels)
    if not (any(frame_counts) and table):
        raise InputError("PSDS needs a reference with events, and at least one frame of scores")
    frame_times, references = _build_timeline(table, frame_counts, hop_seconds)
    hours = sum(frame_counts) * hop_seconds / 3600

    columns = {normalize_name(name): index for index, name in enumerate(classes)}
    curves = defaultdict(list)
    for label, class_references in references.items():
        class_scores = [
            frames[:, columns[label]] if label in columns else np.zeros(len(frames))
            for frames in file_scores
        ]
        detections = _find_detections(class_scores, frame_times)
        other_references = [references[other] for other in references if other != label]
        for name, scenario in SCENARIOS.items():
            curves[name].append(
                _compute_roc(detections, class_references, other_references, hours, scenario)
            )
    return {name: _compute_area(curves[name]) for name in SCENARIOS}


def _build_timeline(
    table: EventTable, frame_counts: Sequence[int], hop_seconds: float
) -> tuple[np.ndarray, dict[str, _References]]:
    """Return each recording's frame boundaries, concatenated, and each class's references."""
    frame_times, intervals, start = [], defaultdict(list), 0
    for events, frame_count in zip(table.by_file().values(), frame_counts, strict=True):
        boundaries = np.arange(frame_count + 1) * hop_seconds * _MICROSECONDS_PER_SECOND
        frame_times.append(start + boundaries.round().astype(np.int64))
        end = int(frame_times[-1][-1])
        for event in events:
            onset = start + round(event.onset * _MICROSECONDS_PER_SECOND)
            offset = start + round(event.offset * _MICROSECONDS_PER_SECOND)
            if event.offset > event.onset:
                intervals[normalize_name(event.label)].append((onset, max(offset, onset + 1)))
                end = max(end, offset)
        start = end + _MICROSECONDS_PER_SECOND
    references = {label: _References(spans) for label, spans in intervals.items()}
    return np.concatenate(frame_times), references


def _find_detections(file_scores: Sequence[np.ndarray], frame_times: np.ndarray) -> _Detections:
    """Find every maximal run of frames over some threshold. There is at most one per frame."""
    # A score of -inf, at the last level, separates the recordings.
    separator = np.array([-np.inf])
    scores = np.concatenate([separator, *(np.append(row, separator) for row in file_scores)])
    times = np.r_[0, frame_times]
    is_change = np.r_[True, scores[1:] != scores[:-1]]
    levels = np.unique(-scores[is_change], return_inverse=True)[1]
    times = times[is_change]

    # The stack holds one frame of each open run, and its scores increase strictly.
    level_list, stack, runs = levels.tolist(), [0], array("q")
    for index, level in enumerate(level_list):
        while level > level_list[stack[-1]]:
            runs.extend((stack.pop(), stack[-1], index))
        if level == level_list[stack[-1]]:
            stack[-1] = index
        else:
            stack.append(index)
    lowest_indices, previous_indices, next_indices = np.frombuffer(runs, np.int64).reshape(-1, 3).T
    stop_levels = np.minimum(levels[previous_indices], levels[next_indices])
    return _Detections(
        times[previous_indices + 1], times[next_indices], levels[lowest_indices], stop_levels
    )


def _compute_roc(
    detections: _Detections,
    references: _References,
    other_references: Sequence[_References],
    hours: float,
    scenario: _Scenario,
) -> tuple[np.ndarray, np.ndarray]:
    """Return one class's effective false positive rates, and the best recall up to each."""
    level_count = int(detections.stop_levels.max()) + 1
    is_relevant = _meets_tolerance(detections, references, scenario.detection_tolerance)
    false_positives = detections.select(~is_relevant)
    costs = np.full(len(false_positives.onsets), 1 / hours)
    for other in other_references if scenario.cross_trigger_weight else ():
        is_cross_trigger = _meets_tolerance(
            false_positives, other, scenario.cross_trigger_tolerance
        )
        other_hours = other.durations.sum() / _MICROSECONDS_PER_HOUR
        costs[is_cross_trigger] += (
            scenario.cross_trigger_weight / len(other_references) / other_hours
        )
    # The last level has no detections, which gives the point (0, 0).
    rates = false_positives.sum_by_level(costs, level_count).round(6).clip(0)
    rates[-1] = 0
    true_positives = _count_true_positives(
        detections.select(is_relevant), references, scenario.reference_tolerance, level_count
    )
    (order,) = np.nonzero(rates < MAX_FALSE_POSITIVES_PER_HOUR)
    order = order[rates[order].argsort()]
    recalls = np.maximum.accumulate(true_positives[order]) / len(references.onsets)
    is_step = np.diff(recalls, prepend=-1) > 0
    return rates[order][is_step], recalls[is_step]


def _meets_tolerance(
    detections: _Detections, references: _References, tolerance: float
) -> np.ndarray:
    overlaps = references.compute_overlaps(detections.onsets, detections.offsets)
    return overlaps >= np.round(tolerance * (detections.offsets - detections.onsets))


def _count_true_positives(
    detections: _Detections, references: _References, tolerance: float, level_count: int
) -> np.ndarray:
    """Count, at each level, the references of which `detections` cover the share `tolerance`.

    A detection contains some references whole, and overlaps at most two others. Only those two
    can be shared with other detections, so the work is proportional to the detections.
    """
    first_contained = references.onsets.searchsorted(detections.onsets)
    after_contained = references.offsets.searchsorted(detections.offsets, "right")
    counts = detections.sum_by_level((after_contained - first_contained).clip(0), level_count)

    # Each row is a reference's index, a level, and the change in its coverage at that level.
    changes = []
    for indices, is_distinct in (
        (first_contained - 1, True),
        (after_contained, after_contained >= first_contained),
    ):
        is_valid = is_distinct & (indices >= 0) & (indices < len(references.onsets))
        indices, neighbours = indices[is_valid], detections.select(is_valid)
        ends = np.minimum(neighbours.offsets, references.offsets[indices])
        overlaps = (ends - np.maximum(neighbours.onsets, references.onsets[indices])).clip(0)
        changes.append(np.stack([indices, neighbours.start_levels, overlaps])[:, overlaps > 0])
        changes.append(np.stack([indices, neighbours.stop_levels, -overlaps])[:, overlaps > 0])
    table = np.hstack(changes)
    indices, levels, deltas = table[:, np.lexsort((table[1], table[0]))]
    # A reference's changes sum to zero, so one cumulative sum serves all references.
    is_covered = deltas.cumsum() >= np.round(tolerance * references.durations).clip(1)[indices]
    transitions = np.diff(is_covered.astype(int), prepend=0)
    return counts + np.bincount(levels, transitions, level_count).cumsum()


def _compute_area(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """Return the normalised area under the classes' mean recall less its standard deviation."""
    steps = np.unique(np.concatenate([rates for rates, _ in curves]))
    recalls = np.array([recall[rates.searchsorted(steps, "right") - 1] for rates, recall in curves])
    effective_recall = (recalls.mean(0) - recalls.std(0)).clip(0)
    widths = np.diff(steps, append=MAX_FALSE_POSITIVES_PER_HOUR)
    return float(effective_recall @ widths) / MAX_FALSE_POSITIVES_PER_HOUR
