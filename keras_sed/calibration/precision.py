"""Per-class thresholds for a minimum precision, from detections that are known to be true or false.

A class's precision above a threshold is shrunk towards that of all classes above the same
threshold. A threshold that is chosen on a class's own few detections overfits severely.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from keras_sed.evaluation.uncertainty import CONFIDENCE
from keras_sed.report import PrecisionEstimate, PrecisionReport

# A class with this many independent detections relies equally on itself and on all classes.
_PRIOR_DETECTION_COUNT = 20
# The estimate must exceed the target by this many standard errors. This offsets the bias from
# choosing the lowest of many thresholds.
_MARGIN_STANDARD_ERRORS = 0.5
# The assumed correlation between the outcomes of two detections in one cluster.
_CLUSTER_CORRELATION = 0.3
# With fewer independent detections than this, a class cannot show by itself that it is precise.
_MIN_SUPPORT_COUNT = 5
_MAX_GRID_SIZE = 1000


class Outcome(NamedTuple):
    """A detection's score, and whether it is a true positive.

    Attributes:
        score: The detection's score.
        is_true: Whether it overlaps a true event of its class.
        cluster: Detections with equal values are correlated, as are those in one recording.
        weight: The number of detections that it represents: 1, unless it was sampled.
    """

    score: float
    is_true: bool
    cluster: Hashable
    weight: float = 1.0


class ClassOutcomes(NamedTuple):
    """One class's `outcomes`, which represent its detections that score over `min_threshold`."""

    outcomes: Sequence[Outcome] = ()
    min_threshold: float = 0.0


def choose_thresholds(
    outcomes_by_class: Mapping[str, ClassOutcomes],
    current_thresholds: Mapping[str, float],
    min_precision: float,
) -> dict[str, float]:
    """Return each class's lowest threshold for `min_precision`, or 1 if there is none.

    A class without outcomes gets the threshold of all classes, unless its current one is higher.
    """
    classes = {name: value for name, value in outcomes_by_class.items() if value.outcomes}
    if not classes:
        return dict(current_thresholds)
    grid = _create_grid(list(classes.values()))
    sums = np.array(
        [
            _sum_outcomes(outcomes, grid) * (grid >= min_threshold)
            for outcomes, min_threshold in classes.values()
        ]
    )
    precisions, counts = _compute_precision(sums.swapaxes(0, 1))

    def compute_margin(relative_variance: np.ndarray) -> np.ndarray:
        variance = min_precision * (1 - min_precision) * relative_variance
        return np.asarray(_MARGIN_STANDARD_ERRORS * np.sqrt(variance))

    def find_shared_index(class_mask: np.ndarray) -> int | None:
        precision, count = _compute_precision(sums[class_mask].sum(axis=0))
        is_precise = precision - compute_margin(1 / np.maximum(count, 1)) >= min_precision
        return int(is_precise.argmax()) if is_precise.any() else None

    # A class that is clearly imprecise where others are precise must not lower their estimates.
    # That needs many detections: dropping the unlucky classes would bias the others upwards.
    is_supported = ((precisions >= min_precision) & (counts >= _MIN_SUPPORT_COUNT)).any(axis=1)
    is_pooled = np.ones(len(classes), bool)
    if (index := find_shared_index(is_supported if is_supported.any() else is_pooled)) is not None:
        for row, (outcomes, _) in enumerate(classes.values()):
            precision, count = _compute_precision(_sum_outcomes(outcomes, grid[[index]])[:, 0])
            high = _compute_interval(float(precision), float(count))[1]
            is_imprecise = count >= _PRIOR_DETECTION_COUNT and high < min_precision
            is_pooled[row] = is_supported[row] or not is_imprecise

    pooled_precision, pooled_count = _compute_precision(sums[is_pooled].sum(axis=0))
    own_weights = counts / (counts + _PRIOR_DETECTION_COUNT)
    estimates = own_weights * precisions + (1 - own_weights) * pooled_precision
    margins = compute_margin(
        own_weights / (counts + _PRIOR_DETECTION_COUNT)
        + (1 - own_weights**2) / np.maximum(pooled_count, 1)
    )
    shared_index = find_shared_index(is_pooled)
    shared_threshold = 0.0 if shared_index is None else float(grid[shared_index])
    thresholds = {name: max(value, shared_threshold) for name, value in current_thresholds.items()}
    for row, (name, (_, min_threshold)) in enumerate(classes.items()):
        is_precise = (estimates[row] - margins[row] >= min_precision) & (grid >= min_threshold)
        is_reachable = is_pooled[row] and is_precise.any()
        thresholds[name] = float(grid[is_precise.argmax()]) if is_reachable else 1.0
    return thresholds


def report_precision(
    outcomes_by_class: Mapping[str, ClassOutcomes],
    thresholds: Mapping[str, float],
    min_precision: float,
) -> PrecisionReport:
    """Measure the precision above `thresholds`, of each class and of all classes pooled."""

    def measure_precision(names: Sequence[str], threshold: float | None) -> PrecisionEstimate:
        outcomes = [outcome for name in names for outcome in outcomes_by_class[name].outcomes]
        detections = [
            outcome._replace(cluster=(name, outcome.cluster))
            for name in names
            for outcome in outcomes_by_class[name].outcomes
            if outcome.score > thresholds[name]
        ]
        true_count = sum(outcome.is_true for outcome in detections)
        counts = len(outcomes), len(detections), true_count
        if not detections:
            return PrecisionEstimate(threshold, *counts, None, None, None)
        sums = _sum_outcomes(detections, np.array([-np.inf]))[:, 0]
        precision, count = map(float, _compute_precision(sums))
        low, high = _compute_interval(precision, count)
        return PrecisionEstimate(threshold, *counts, precision, low, high)

    classes = {name: measure_precision([name], value) for name, value in thresholds.items()}
    return PrecisionReport(min_precision, classes, measure_precision(list(thresholds), None))


def _create_grid(classes: Sequence[ClassOutcomes]) -> np.ndarray:
    """Return ascending thresholds, each just under a score. Of many scores, the top are densest."""
    scores = np.unique([outcome.score for outcomes, _ in classes for outcome in outcomes])
    if len(scores) > _MAX_GRID_SIZE:
        ranks = np.geomspace(1, len(scores), _MAX_GRID_SIZE).round().astype(int)
        class_extremes = [
            select(outcome.score for outcome in outcomes)
            for outcomes, _ in classes
            for select in (min, max)
        ]
        scores = np.union1d(scores[-ranks], class_extremes)
    return np.asarray(np.nextafter(scores.clip(max=1), 0))


def _sum_outcomes(outcomes: Sequence[Outcome], grid: np.ndarray) -> np.ndarray:
    """Return three rows of sums over the outcomes that score above each threshold in `grid`.

    They are the weights, the weights of true positives, and the variance of the latter relative to
    that of one outcome.
    """
    ranked_outcomes = sorted(outcomes, key=lambda outcome: -outcome.score)
    weight_by_cluster: dict[Hashable, float] = defaultdict(float)
    terms = [(0.0, 0.0, 0.0)]
    for _, is_true, cluster, weight in ranked_outcomes:
        covariance = 2 * _CLUSTER_CORRELATION * weight * weight_by_cluster[cluster]
        terms.append((weight, weight if is_true else 0.0, weight**2 + covariance))
        weight_by_cluster[cluster] += weight
    stop_indices = np.searchsorted([-outcome.score for outcome in ranked_outcomes], -grid)
    return np.asarray(np.cumsum(terms, axis=0)[stop_indices].T)


def _compute_precision(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision and the effective sample size from `_sum_outcomes`, or zeros."""
    weights, true_weights, variances = sums
    epsilon = np.finfo(float).tiny
    return true_weights / np.maximum(weights, epsilon), weights**2 / np.maximum(variances, epsilon)


def _compute_interval(precision: float, count: float) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of `precision` in `count` independent detections."""
    true_count, false_count, tail = precision * count, (1 - precision) * count, (1 - CONFIDENCE) / 2
    low = betaincinv(true_count, false_count + 1, tail) if true_count else 0.0
    high = betaincinv(true_count + 1, false_count, 1 - tail) if false_count else 1.0
    return float(low), float(high)
