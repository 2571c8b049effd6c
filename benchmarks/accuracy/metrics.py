"""The metrics of one run, computed from its detections. Fractions are in percent."""

import math
from collections.abc import Collection, Mapping
from statistics import fmean, median

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks.accuracy.results import Result
from benchmarks.accuracy.tasks import Task, split_distractors
from benchmarks.evaluation import ONSET_PROTOCOL, evaluate_events
from keras_sed import EventTable
from keras_sed.evaluation.metrics import (
    find_candidate_pairs,
    find_false_alarms,
    group_spans_by_class,
    match_events,
)
from keras_sed.report import Protocol

MAX_FIRING_SHARE = 0.05
_BIN_COUNT = 10


def compute_metrics(task: Task, result: Result) -> dict[str, float]:
    """Return every metric that the detections of `result` allow."""
    tables = {name: detections.to_table() for name, detections in result.detections.items()}
    references, detections = task.references, tables["test"]
    report = evaluate_events(references, detections, collar_seconds=task.collar_seconds)
    onset_report = evaluate_events(references, detections, ONSET_PROTOCOL)
    f1 = 100 * (report.event.macro.f1 or 0)
    metrics = {
        "f1": f1,
        "segment_f1": 100 * (report.segment.macro.f1 or 0),
        "onset_f1": 100 * (onset_report.event.macro.f1 or 0),
    }
    onset_errors = compute_onset_errors(references, detections, report.protocol)
    is_matched = np.isfinite(onset_errors)
    if is_matched.any():
        metrics["onset_error_ms"] = 1000 * median(np.abs(onset_errors[is_matched]))
    if detections and all(event.score is not None for event in detections):
        metrics |= measure_reliability(references, detections)
    if "float" in tables:
        metrics["int8_loss"] = task.compute_f1(tables["float"]) - f1
    if "8khz" in tables and f1:
        metrics["8khz_share"] = 100 * task.compute_f1(tables["8khz"]) / f1
    if result.file_scores:
        metrics["file_map"] = compute_mean_average_precision(references, result.file_scores)
    if "distractors" in tables and task.distractor_directory:
        distractors = tables["distractors"]
        _, held_out_names = split_distractors(task.distractor_directory)
        metrics["held_out_firing"] = compute_firing_share(distractors, held_out_names)
        if len(distractors.filenames) > len(held_out_names):
            metrics["firing"] = compute_firing_share(distractors, distractors.filenames)
            threshold = find_threshold(distractors, MAX_FIRING_SHARE)
            events = [event for event in detections if (event.score or 0) > threshold]
            metrics["limited_f1"] = task.compute_f1(EventTable(events, detections.filenames))
    return metrics


def compute_onset_errors(
    references: EventTable, detections: EventTable, protocol: Protocol
) -> np.ndarray:
    """Return each detection's onset minus its matched reference's, in seconds, or NaN."""
    references_by_file = references.by_file()
    file_indices = {name: index for index, name in enumerate(references_by_file)}
    spans = np.array([(file_indices[e.filename], e.onset, e.offset) for e in detections])
    labels = np.array([event.label for event in detections], str)
    errors = np.full(len(detections), np.nan)
    for label, reference_spans in group_spans_by_class([*references_by_file.values()]).items():
        indices = np.flatnonzero(labels == label)
        if len(indices):
            for pairs in find_candidate_pairs(reference_spans, spans[indices], protocol):
                rows, columns = match_events(*pairs)
                errors[indices[columns]] = spans[indices[columns], 1] - reference_spans[rows, 1]
    return errors


def measure_reliability(references: EventTable, detections: EventTable) -> dict[str, float]:
    """Return the mean score, the precision, and the expected calibration error over ten bins.

    A detection is correct if it overlaps a reference of its class, which is what a score predicts.
    """
    references_by_file, detections_by_file = references.by_file(), detections.by_file()
    file_references = [references_by_file[filename] for filename in detections_by_file]
    false_alarms = set(find_false_alarms(file_references, [*detections_by_file.values()]))
    is_correct = np.array([event not in false_alarms for event in detections])
    scores = np.array([event.score for event in detections])
    bin_indices = np.minimum(scores * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    bin_errors = np.bincount(bin_indices, scores - is_correct)
    return {
        "mean_score": 100 * scores.mean(),
        "precision": 100 * is_correct.mean(),
        "calibration_error": 100 * np.abs(bin_errors).sum() / len(scores),
    }


def compute_mean_average_precision(
    references: EventTable, file_scores: Mapping[str, Mapping[str, float]]
) -> float:
    """Rank the files by each class's score, and return the mean over the classes that occur."""
    labels_by_file = {
        filename: {event.label for event in events}
        for filename, events in references.by_file().items()
    }
    return 100 * fmean(
        average_precision_score(
            [label in labels for labels in labels_by_file.values()],
            [file_scores.get(filename, {}).get(label, 0) for filename in labels_by_file],
        )
        for label in {event.label for event in references}
    )


def compute_firing_share(detections: EventTable, filenames: Collection[str]) -> float:
    """Return the percentage of `filenames` that have any detection."""
    return 100 * len({event.filename for event in detections} & {*filenames}) / len(filenames)


def find_threshold(detections: EventTable, max_share: float) -> float:
    """Return the lowest score that detections exceed in at most `max_share` of the files."""
    max_scores = [
        max((event.score or 0 for event in events), default=0)
        for events in detections.by_file().values()
    ]
    return sorted(max_scores, reverse=True)[math.floor(max_share * len(max_scores))]
