"""Event-based, segment-based and tagging metrics, and false alarm counts.

The metrics are those of Mesaros et al., "Metrics for Polyphonic Sound Event Detection". The tests
compare the counts with those of sed_eval, which is too slow for an archive's events.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from keras_sed.errors import InputError
from keras_sed.evaluation.uncertainty import compute_f1_interval
from keras_sed.events import Event
from keras_sed.inference.decoding import Decoding
from keras_sed.labels.points import widen_points
from keras_sed.report import Breakdown, FalseAlarms, Metrics, Protocol, Report, TagReport

MAX_PAIR_COUNT = 10**8
MAX_CLUSTER_PAIR_COUNT = 4 * 10**6
BATCH_PAIR_COUNT = 10**6

EventsByFile: TypeAlias = Sequence[Sequence[Event]]
# The name of each file's source recording. A mixture has one for each class.
FileGroups: TypeAlias = Sequence[str] | Sequence[Sequence[str]]


class _EventArrays(NamedTuple):
    """Events as `spans`, rows of file index, onset and offset, with each class's row indices."""

    spans: np.ndarray
    class_indices: np.ndarray
    rows_by_class: list[np.ndarray]


class _Counts(NamedTuple):
    references: int
    detections: int
    matches: int


def score_events(
    references: EventsByFile,
    estimates: EventsByFile,
    classes: Sequence[str],
    protocol: Protocol,
    groups: FileGroups | None = None,
) -> Report:
    """Score each file's estimated events against its reference events.

    A reference that is a point is matched by its onset alone. A point is active in one segment.
    The confidence interval is over `groups`, or by default over the files.
    """
    reference_arrays = _to_arrays(references, classes)
    if any(references) and all(event.is_point for events in references for event in events):
        protocol = replace(protocol, offset_share=None)
    detection_arrays = _to_arrays(estimates, classes)
    event_counts, event_substitutions, is_match = _count_events(
        reference_arrays, detection_arrays, protocol
    )
    segment_counts, segment_substitutions = _count_segments(
        reference_arrays, detection_arrays, protocol.segment_seconds
    )
    group_ids = np.r_[reference_arrays.spans[:, 0], detection_arrays.spans[:, 0]].astype(int)
    class_indices = np.r_[reference_arrays.class_indices, detection_arrays.class_indices]
    if groups:
        file_group_ids = np.unique(groups, return_inverse=True)[1].reshape(len(groups), -1)
        group_ids = file_group_ids[group_ids, class_indices % file_group_ids.shape[1]]
    is_reference = np.arange(len(is_match)) < len(reference_arrays.spans)
    return Report(
        protocol,
        files=len(references),
        event=_compute_breakdown(classes, event_counts, event_substitutions),
        segment=_compute_breakdown(classes, segment_counts, segment_substitutions),
        f1_interval=compute_f1_interval(group_ids, class_indices, is_reference, is_match),
    )


def score_with_false_alarms(
    references: EventsByFile,
    estimates: EventsByFile,
    classes: Sequence[str],
    protocol: Protocol,
    seconds: float,
    groups: FileGroups | None = None,
) -> Report:
    """Return the report of `score_events`, with the false alarms in `seconds` of audio."""
    false_alarms = FalseAlarms(len(find_false_alarms(references, estimates)), seconds / 3600)
    report = score_events(references, estimates, classes, protocol, groups)
    return replace(report, false_alarms=false_alarms)


def score_tags(
    references: Sequence[Set[str]], estimates: Sequence[Set[str]], classes: Sequence[str]
) -> TagReport:
    """Score each file's estimated classes against its reference classes."""
    matches = [expected & actual for expected, actual in zip(references, estimates, strict=True)]
    reference_counts, detection_counts, match_counts = (
        Counter(tag for tags in files for tag in tags) for files in (references, estimates, matches)
    )
    counts = [
        _Counts(reference_counts[name], detection_counts[name], match_counts[name])
        for name in classes
    ]
    return TagReport(len(references), _compute_breakdown(classes, counts, substitution_count=0))


def find_false_alarms(references: EventsByFile, estimates: EventsByFile) -> list[Event]:
    """Return the detections that overlap no reference event of their class.

    A detection with inaccurate bounds is an insertion in the event-based F1, but no false alarm.
    """
    false_alarms = []
    for file_references, detections in zip(references, estimates, strict=True):
        reference_spans, detection_spans = widen_points(file_references, detections)
        spans_by_class = group_spans_by_class([reference_spans])
        max_offsets = {
            name: np.maximum.accumulate(spans[:, 2]) for name, spans in spans_by_class.items()
        }
        for detection, event in zip(detections, detection_spans, strict=True):
            spans = spans_by_class.get(event.label)
            started_count = 0 if spans is None else spans[:, 1].searchsorted(event.offset)
            if not started_count or max_offsets[event.label][started_count - 1] <= event.onset:
                false_alarms.append(detection)
    return false_alarms


def limit_false_alarms(
    decoding: Decoding, false_alarms: Sequence[Event], classes: Sequence[str], max_count: float
) -> Decoding:
    """Return `decoding` with the lowest thresholds that leave `max_count` of `false_alarms`.

    Those with the highest scores remain, since removing them would cost the most true events.
    """
    threshold_by_class = dict(zip(classes, decoding.thresholds, strict=True))
    ranked_alarms = sorted(false_alarms, key=lambda event: -(event.score or 0))
    for event in ranked_alarms[math.floor(max_count) :]:
        score = min(event.score or 0, 1)
        threshold_by_class[event.label] = max(threshold_by_class[event.label], score)
    thresholds = tuple(threshold_by_class.values())
    if thresholds == decoding.thresholds:
        return decoding
    return replace(decoding.with_bounds(), thresholds=thresholds)


def group_spans_by_class(files: EventsByFile) -> dict[str, np.ndarray]:
    """Return each class's events as sorted rows of file index, onset and offset."""
    spans = defaultdict(list)
    for file_index, events in enumerate(files):
        for event in events:
            spans[event.label].append((file_index, event.onset, event.offset))
    return {name: np.array(sorted(rows)) for name, rows in spans.items()}


def find_candidate_pairs(
    references: np.ndarray, detections: np.ndarray, protocol: Protocol
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of the reference and the detection of each pair that could match.

    `references` and `detections` have rows of file index, onset and offset in seconds. No event is
    in two batches, so each batch can be matched alone, in bounded memory.
    """
    radius = 1.1 * protocol.collar_seconds  # With a margin for rounding.
    file_seconds = (
        max(references[:, 1].max(initial=0), detections[:, 1].max(initial=0)) + 2 * radius
    )
    reference_onsets = references[:, 0] * file_seconds + references[:, 1]
    detection_onsets = detections[:, 0] * file_seconds + detections[:, 1]
    order = detection_onsets.argsort(kind="stable")
    starts, stops = detection_onsets[order].searchsorted(
        [reference_onsets - radius, reference_onsets + radius]
    )
    for batch in _split_into_batches(starts, stops):
        counts = stops[batch] - starts[batch]
        rows = np.repeat(batch, counts)
        columns = order[np.arange(len(rows)) + np.repeat(stops[batch] - counts.cumsum(), counts)]
        is_near = np.abs(references[rows, 1] - detections[columns, 1]) <= protocol.collar_seconds
        if protocol.offset_share is not None:
            durations = references[batch, 2] - references[batch, 1]
            tolerances = np.maximum(protocol.collar_seconds, protocol.offset_share * durations)
            tolerances[durations == 0] = np.inf  # A point says nothing about the offset.
            offset_errors = np.abs(references[rows, 2] - detections[columns, 2])
            is_near &= offset_errors <= np.repeat(tolerances, counts)
        rows, columns = rows[is_near], columns[is_near]
        yield rows, columns


def _split_into_batches(starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
    """Split the references' indices, whose candidate detections are `starts` to `stops`.

    A cluster is a chain of references that share candidates, and is never split.
    """
    pair_count = int((stops - starts).sum())
    if pair_count <= BATCH_PAIR_COUNT:
        return [np.arange(len(starts))]
    order = np.lexsort((stops, starts))
    starts, stops = starts[order], stops[order]
    cluster_starts = np.flatnonzero(np.r_[True, starts[1:] >= stops[:-1]])
    cluster_sizes = np.add.reduceat(stops - starts, cluster_starts)
    for count, limit, scope in (
        (pair_count, MAX_PAIR_COUNT, "in all"),
        (cluster_sizes.max(), MAX_CLUSTER_PAIR_COUNT, "without a gap"),
    ):
        if count > limit:
            raise InputError(
                f"{count:,} pairs of events begin within a collar of each other {scope}, and the "
                f"limit is {limit:,}. Remove duplicate rows, or use a shorter --collar"
            )
    batch_indices = (cluster_sizes.cumsum() - cluster_sizes) // BATCH_PAIR_COUNT
    batch_starts = cluster_starts[1:][np.diff(batch_indices) > 0]
    return [np.sort(batch) for batch in np.split(order, batch_starts)]


def match_events(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a maximum bipartite matching among candidate pairs.

    `rows` are indices of references, and `columns` of detections. The result has the same form.
    """
    if (np.diff(rows) > 0).all() and (np.diff(columns) > 0).all():
        return rows, columns
    # The matching may not be unique. As in sed_eval, the detections of earlier rows choose first.
    order = np.lexsort((columns, rows))
    _, first_indices, inverse = np.unique(columns[order], return_index=True, return_inverse=True)
    edges = first_indices[inverse].astype(np.int32), rows[order].astype(np.int32)
    matched_rows = maximum_bipartite_matching(csr_array((np.ones(len(rows)), edges)), "column")
    (matched_indices,) = np.nonzero(matched_rows >= 0)
    return matched_rows[matched_indices], columns[order][matched_indices]


def _count_substitutions(rows: np.ndarray, columns: np.ndarray) -> int:
    """Count the pairs formed greedily: each reference takes its first unused detection."""
    order = np.lexsort((columns, rows))
    last_paired_row, used_columns = -1, set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row != last_paired_row and column not in used_columns:
            last_paired_row = row
            used_columns.add(column)
    return len(used_columns)


def _to_arrays(files: EventsByFile, classes: Sequence[str]) -> _EventArrays:
    events = [event for file_events in files for event in file_events]
    file_indices = np.repeat(np.arange(len(files)), [len(file_events) for file_events in files])
    onsets, offsets = [event.onset for event in events], [event.offset for event in events]
    index_by_class = {name: index for index, name in enumerate(classes)}
    class_indices = np.array([index_by_class[event.label] for event in events], int)
    class_stops = np.bincount(class_indices, minlength=len(classes)).cumsum()
    return _EventArrays(
        spans=np.column_stack([file_indices, onsets, offsets]),
        class_indices=class_indices,
        rows_by_class=np.split(class_indices.argsort(kind="stable"), class_stops)[:-1],
    )


def _count_events(
    references: _EventArrays, detections: _EventArrays, protocol: Protocol
) -> tuple[list[_Counts], int, np.ndarray]:
    """Return each class's event counts, the number of substitutions, and a mask of the matches.

    The mask covers the references and then the detections.
    A substitution is a deletion and an insertion that match in time, and count as one error.
    """
    is_deletion = np.ones(len(references.spans), bool)
    is_insertion = np.ones(len(detections.spans), bool)
    counts = []
    for reference_rows, detection_rows in zip(
        references.rows_by_class, detections.rows_by_class, strict=True
    ):
        for batch in find_candidate_pairs(
            references.spans[reference_rows], detections.spans[detection_rows], protocol
        ):
            rows, columns = match_events(*batch)
            is_deletion[reference_rows[rows]] = False
            is_insertion[detection_rows[columns]] = False
        match_count = len(reference_rows) - int(is_deletion[reference_rows].sum())
        counts.append(_Counts(len(reference_rows), len(detection_rows), match_count))
    unmatched_batches = find_candidate_pairs(
        references.spans[is_deletion], detections.spans[is_insertion], protocol
    )
    substitution_count = sum(_count_substitutions(*batch) for batch in unmatched_batches)
    return counts, substitution_count, ~np.r_[is_deletion, is_insertion]


def _count_segments(
    references: _EventArrays, detections: _EventArrays, segment_seconds: float
) -> tuple[list[_Counts], int]:
    """Return each class's counts of active segments, and the number of substitutions.

    Segments are counted in runs of constant activity, so the cost is independent of the duration.
    """
    max_offset = max(references.spans[:, 2].max(initial=0), detections.spans[:, 2].max(initial=0))
    segments_per_file = int(max_offset / segment_seconds) + 1

    def to_segment_ranges(spans: np.ndarray) -> np.ndarray:
        starts = np.floor(spans[:, 1] / segment_seconds)
        stops = np.maximum(np.ceil(spans[:, 2] / segment_seconds), starts + 1)
        file_starts = segments_per_file * spans[:, :1].astype(np.int64)
        return np.column_stack([starts, stops]).astype(np.int64) + file_starts

    no_runs = np.zeros((0, 2), np.int64)
    counts, deletions, insertions = [], [no_runs], [no_runs]
    for reference_rows, detection_rows in zip(
        references.rows_by_class, detections.rows_by_class, strict=True
    ):
        runs, coverage = _compute_coverage(
            to_segment_ranges(references.spans[reference_rows]),
            to_segment_ranges(detections.spans[detection_rows]),
        )
        run_lengths = np.diff(runs)[:, 0]
        is_reference, is_detected = coverage > 0
        counts.append(
            _Counts(
                references=int(run_lengths @ is_reference),
                detections=int(run_lengths @ is_detected),
                matches=int(run_lengths @ (is_reference & is_detected)),
            )
        )
        deletions.append(runs[is_reference & ~is_detected])
        insertions.append(runs[is_detected & ~is_reference])
    runs, coverage = _compute_coverage(np.concatenate(deletions), np.concatenate(insertions))
    return counts, int(np.diff(runs)[:, 0] @ coverage.min(0))


def _compute_coverage(*range_sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split the axis into runs at every start and stop in `range_sets`, each shaped `(n, 2)`.

    Return the runs, shaped `(runs, 2)`, and how many ranges cover each, shaped `(sets, runs)`.
    """
    boundaries = np.sort(np.concatenate(range_sets), axis=None)
    run_starts, run_stops = boundaries[:-1], boundaries[1:]
    coverage = [
        np.sort(ranges[:, 0]).searchsorted(run_starts, "right")
        - np.sort(ranges[:, 1]).searchsorted(run_starts, "right")
        for ranges in range_sets
    ]
    return np.column_stack([run_starts, run_stops]), np.array(coverage)


def _compute_breakdown(
    classes: Sequence[str], counts: Sequence[_Counts], substitution_count: int
) -> Breakdown:
    metrics_by_class = dict(zip(classes, map(_compute_metrics, counts), strict=True))
    totals = _Counts(
        references=sum(class_counts.references for class_counts in counts),
        detections=sum(class_counts.detections for class_counts in counts),
        matches=sum(class_counts.matches for class_counts in counts),
    )
    micro = _compute_metrics(totals, substitution_count)
    defined_metrics = [metrics for metrics in metrics_by_class.values() if metrics.references]

    def compute_mean(ratio_name: str) -> float | None:
        ratios = [getattr(metrics, ratio_name) for metrics in defined_metrics]
        return fmean(ratios) if ratios else None

    macro = replace(
        micro,
        f1=compute_mean("f1"),
        precision=compute_mean("precision"),
        recall=compute_mean("recall"),
        error_rate=compute_mean("error_rate"),
    )
    return Breakdown(macro, micro, metrics_by_class)


def _compute_metrics(counts: _Counts, substitution_count: int = 0) -> Metrics:
    references, detections, matches = counts
    if not references:
        return Metrics(
            f1=None,
            precision=0.0 if detections else None,
            recall=None,
            error_rate=None,
            references=0,
            detections=detections,
            matches=0,
        )
    return Metrics(
        f1=2 * matches / (references + detections),
        precision=matches / max(detections, 1),
        recall=matches / references,
        error_rate=(references + detections - 2 * matches - substitution_count) / references,
        references=references,
        detections=detections,
        matches=matches,
    )
