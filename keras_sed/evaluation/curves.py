"""Precision-recall curves and average precision, with events matched by overlap.

A detection is a true positive if it overlaps a reference event of its class, which is what a
calibrated event score is the probability of. A reference event is recalled if such a detection
overlaps it. Neither depends on the other detections, so one pass covers every threshold.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from keras_sed.errors import InputError
from keras_sed.evaluation.error_analysis import find_overlapping_indices
from keras_sed.evaluation.pairing import RecordingPair
from keras_sed.events import Event
from keras_sed.inference.decoding import Decoding
from keras_sed.labels.points import compute_nominal_seconds
from keras_sed.labels.writers import format_delimited_rows
from keras_sed.report import Curve, Curves

# Candidates under this score are ignored, so that a verifier does not run on all of them.
_MIN_CANDIDATE_SCORE = 0.01


def get_candidate_decoding(
    decoding: Decoding, max_threshold: float = _MIN_CANDIDATE_SCORE
) -> Decoding:
    """Return a decoding with the same bounds and scores, and no threshold over `max_threshold`."""
    thresholds = tuple(min(threshold, max_threshold) for threshold in decoding.thresholds)
    return replace(decoding.with_bounds(), thresholds=thresholds, monophonic=False)


def match_by_overlap(
    references: Sequence[Event], detections: Sequence[Event]
) -> tuple[list[bool], list[float]]:
    """Return whether each detection of one recording is true, and each reference's best score.

    The score of a reference that no detection overlaps is minus infinity. A reference point covers
    half of the shortest nominal duration in `references` on each side.
    """
    radius = min(compute_nominal_seconds([references]).values(), default=0) / 2
    spans = [
        replace(event, onset=event.onset - radius, offset=event.onset + radius)
        if event.is_point
        else event
        for event in references
    ]
    reference_indices, detection_indices = defaultdict(list), defaultdict(list)
    for index, event in enumerate(spans):
        reference_indices[event.label].append(index)
    for index in sorted(range(len(detections)), key=lambda index: detections[index].onset):
        detection_indices[detections[index].label].append(index)

    true_mask, best_scores = [False] * len(detections), [-math.inf] * len(references)
    for label, rows in reference_indices.items():
        columns = detection_indices[label]
        overlaps = find_overlapping_indices(
            [spans[row] for row in rows], [detections[column] for column in columns]
        )
        for row, indices in zip(rows, overlaps, strict=True):
            for column in (columns[index] for index in indices):
                true_mask[column] = True
                best_scores[row] = max(best_scores[row], detections[column].score or 0)
    return true_mask, best_scores


def compute_curves(pairs: Sequence[RecordingPair]) -> Curves:
    """Return the curve of each class that has references or detections, and of all classes."""
    outcomes: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    reference_scores: dict[str, list[float]] = defaultdict(list)
    for references, detections, _ in pairs:
        true_mask, best_scores = match_by_overlap(references, detections)
        for event, is_true in zip(detections, true_mask, strict=True):
            if event.score is None:
                raise InputError(
                    "curves (--curves) need a score for every detection, but "
                    f"{event.location or 'one'} has none. Give a model, or a table with scores"
                )
            outcomes[event.label].append((event.score, is_true))
        for event, score in zip(references, best_scores, strict=True):
            reference_scores[event.label].append(score)

    def compute_curve(names: Sequence[str]) -> Curve:
        return _compute_curve(
            np.reshape([outcome for name in names for outcome in outcomes[name]], (-1, 2)),
            np.array([score for name in names for score in reference_scores[name]]),
        )

    names = sorted(outcomes.keys() | reference_scores.keys())
    classes = {name: compute_curve([name]) for name in names}
    values = [curve.average_precision for curve in classes.values()]
    defined_values = [value for value in values if value is not None]
    return Curves(fmean(defined_values) if defined_values else None, compute_curve(names), classes)


def format_curve_table(curves: Curves) -> str:
    """Return a tab-separated row for each point. The pooled curve has an empty `event_label`."""
    rows = [["event_label", "score", "detections", "precision", "recall"]]
    for name, curve in [*curves.classes.items(), ("", curves.micro)]:
        points = zip(curve.scores, curve.detections, curve.precision, curve.recall, strict=True)
        rows += (
            [name, str(score), str(count), f"{precision:.6f}", f"{recall:.6f}"]
            for score, count, precision, recall in points
        )
    return format_delimited_rows(rows)


def _compute_curve(outcomes: np.ndarray, reference_scores: np.ndarray) -> Curve:
    """Compute a curve from rows of a detection's score and whether it is true."""
    scores = np.unique(outcomes[:, 0])[::-1]

    def count_from_scores(values: np.ndarray) -> np.ndarray:
        return np.asarray(len(values) - np.sort(values).searchsorted(scores))

    detection_counts = count_from_scores(outcomes[:, 0])
    precisions = count_from_scores(outcomes[outcomes[:, 1] > 0, 0]) / detection_counts
    recalls = count_from_scores(reference_scores) / max(len(reference_scores), 1)
    area = float(np.diff(recalls, prepend=0) @ precisions)
    return Curve(
        references=len(reference_scores),
        average_precision=area if len(reference_scores) else None,
        scores=scores.tolist(),
        detections=detection_counts.tolist(),
        precision=precisions.tolist(),
        recall=recalls.tolist(),
    )
