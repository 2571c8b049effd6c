"""Fits each class's `ScoreModel` and threshold to the candidates in labelled audio.

One logistic regression ranks the candidates by how well they match a reference, and the thresholds
are chosen on its logits. A second one rescales those logits to the probability that a candidate
overlaps a reference of its class. Both share their weights between classes, and shrink each class's
bias towards a shared one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize
from scipy.special import expit, logit

from keras_sed.calibration.concatenation import ConcatenatedScores
from keras_sed.calibration.labelled_scores import LabelledScores
from keras_sed.evaluation.metrics import find_false_alarms
from keras_sed.events import Event
from keras_sed.inference.decoding import Decoding
from keras_sed.inference.event_scores import EvidenceFunction, ScoreModel, compute_features

# The thresholds on the ranking logit, and the width in steps of the filter on their F1 curve.
_LOGIT_GRID = np.arange(-40, 31) / 10
_CURVE_SIGMA_STEPS = 3.0
# The highest threshold within this fraction of the best F1 is chosen, to reject unknown sounds.
_F1_TOLERANCE = 0.01
# An event that is at least this likely to be true is always reported.
_MAX_THRESHOLD = 0.9
# Fewer sources may all be easy, so that F1 is flat up to a threshold that would miss the faint
# events of others. Of the thresholds near the best F1, that nearest to the neutral one is chosen.
_MIN_SOURCE_COUNT, _NEUTRAL_THRESHOLD = 5, 0.5
# Below this macro F1, whole recordings are missed, and the F1 curve alone sets thresholds too high.
_MIN_RELIABLE_F1 = 0.5


class _Prior(NamedTuple):
    """The means and standard deviations of the Gaussian priors of a bias and of its weights."""

    means: tuple[float, ...]
    stds: tuple[float, ...]
    class_bias_std: float = 0.5


# Of the bias, and of the weights of the peak, the mean, the share and the evidence.
_RANKING_PRIOR = _Prior((-1.5, 0.4, 0.2, 0.5, 0.0), (2.0, 0.2, 0.2, 0.5, 1.0))
_RESCALING_PRIOR = _Prior((0.5, 1.0), (2.0, 0.5))
_SHARED_BIAS_STD = 0.01
_MIN_SLOPE = 0.05

# The verifier runs on the candidates that rank highest without it: this many for each reference.
_VERIFIED_CANDIDATES_PER_REFERENCE = 3
# Evidence that improves the log-likelihood by less than this, in nats, is not used.
_MIN_EVIDENCE_GAIN = 3.0
# Validation has no unknown sounds, so likelihood underrates evidence. The largest of these weights
# is used whose F1 is within these margins of the F1 without evidence, and with the fitted weight.
_EVIDENCE_WEIGHTS = (1.0, 0.7, 0.5, 0.35, 0.25, 0.15, 0.1)
_MAX_F1_LOSS_TO_BASELINE, _MAX_F1_LOSS_TO_FITTED = 0.005, 0.03


class _Fit(NamedTuple):
    """A logistic regression, its logits for the candidates, and its negative log-posterior."""

    weights: np.ndarray
    biases: np.ndarray
    logits: np.ndarray
    loss: float


class _Ranking(NamedTuple):
    """Candidates, the regression that ranks them, and each class's smoothed F1 on `_LOGIT_GRID`."""

    spans: np.ndarray
    fit: _Fit
    f1_curves: np.ndarray


def fit_score_models(
    data: LabelledScores,
    decoding: Decoding,
    *,
    is_causal: bool,
    evidence_functions: Sequence[EvidenceFunction] | None,
    prefers_evidence: bool = False,
    shares_bias: bool = False,
) -> tuple[Decoding, float]:
    """Return `decoding` with score models and thresholds for its bounds, and its smoothed F1.

    With `is_causal`, the only frame statistic is the peak. It never falls while an event lasts, so
    an onset is reported at once. With `prefers_evidence`, evidence needs only to do no harm.
    With `shares_bias`, all classes get nearly the same bias.

    A long candidate is scored only at its end here, and not also at the decoder's checkpoints.
    """
    ranking_prior, rescaling_prior = (
        prior._replace(class_bias_std=_SHARED_BIAS_STD) if shares_bias else prior
        for prior in (_RANKING_PRIOR, _RESCALING_PRIOR)
    )
    spans, fit, f1_curves = _fit_ranking(
        data,
        decoding,
        ranking_prior,
        evidence_functions,
        is_causal=is_causal,
        prefers_evidence=prefers_evidence,
    )
    macro_f1 = float(data.compute_macro(f1_curves).max())
    objective = data.shrink_to_macro(f1_curves)
    is_near_best = objective >= (1 - _F1_TOLERANCE) * objective.max(axis=1, keepdims=True)
    logit_thresholds = np.where(is_near_best, _LOGIT_GRID, -np.inf).max(axis=1)
    if (evidence_functions or macro_f1 < _MIN_RELIABLE_F1) and not prefers_evidence:
        # A whole recording tends to be detected or missed, so the F1 curve of a few recordings is
        # noisy. On calibrated match probabilities, the optimal threshold is half of the best F1.
        max_logit = logit(macro_f1 / 2)
        logit_thresholds = np.minimum(logit_thresholds, max(max_logit, _LOGIT_GRID[0]))
    lowest_logit_thresholds = np.where(is_near_best, _LOGIT_GRID, np.inf).min(axis=1)
    score_models, (thresholds, lowest_thresholds) = _rescale_to_probabilities(
        data, spans, fit, np.stack([logit_thresholds, lowest_logit_thresholds]), rescaling_prior
    )
    if sum(data.source_counts) < _MIN_SOURCE_COUNT:
        thresholds = np.clip(_NEUTRAL_THRESHOLD, lowest_thresholds, thresholds).tolist()
    decoding = replace(decoding, score_models=tuple(score_models), thresholds=tuple(thresholds))
    return decoding, macro_f1


def _fit_ranking(
    data: LabelledScores,
    decoding: Decoding,
    prior: _Prior,
    evidence_functions: Sequence[EvidenceFunction] | None,
    *,
    is_causal: bool,
    prefers_evidence: bool,
) -> _Ranking:
    """Fit the regression that ranks candidates, and choose the weight of a verifier's evidence."""
    spans, features = _collect_candidates(data, decoding)
    features = np.vstack([features, np.zeros(len(spans))])
    match_credits = data.compute_credits(spans)
    weight_ranges = [(_MIN_SLOPE, np.inf), *[(0.0, 0.0 if is_causal else np.inf)] * 2]

    def rank_rows(rows: np.ndarray, evidence_weight_range: tuple[float, float]) -> _Ranking:
        ranges = [*weight_ranges, evidence_weight_range]
        fit = _fit_logistic(
            data, spans[rows], features[:, rows], match_credits[rows], prior, ranges
        )
        f1 = data.compute_f1(spans[rows], match_credits[rows], fit.logits, _LOGIT_GRID)
        return _Ranking(spans[rows], fit, gaussian_filter1d(f1, _CURVE_SIGMA_STEPS, mode="nearest"))

    def compute_best_f1(ranking: _Ranking) -> float:
        return float(data.compute_macro(ranking.f1_curves).max())

    unverified = rank_rows(np.arange(len(spans)), (0, 0))
    if not evidence_functions:
        return unverified
    verified_count = _VERIFIED_CANDIDATES_PER_REFERENCE * len(data.reference_spans)
    rows = np.sort(np.argsort(-unverified.fit.logits, kind="stable")[:verified_count])
    features[-1, rows] = [
        min(evidence_functions[recording_index](event), 0.0)
        for recording_index, event in _create_events(data, spans[rows])
    ]
    baseline, fitted = rank_rows(rows, (0, 0)), rank_rows(rows, (0, np.inf))
    if baseline.fit.loss - fitted.fit.loss < _MIN_EVIDENCE_GAIN and not prefers_evidence:
        return unverified
    min_f1 = max(
        compute_best_f1(baseline) - _MAX_F1_LOSS_TO_BASELINE,
        compute_best_f1(fitted) - _MAX_F1_LOSS_TO_FITTED,
    )
    larger_weights = [weight for weight in _EVIDENCE_WEIGHTS if weight > fitted.fit.weights[-1]]
    rankings = (rank_rows(rows, (weight, weight)) for weight in larger_weights)
    return next((ranking for ranking in rankings if compute_best_f1(ranking) >= min_f1), fitted)


def _collect_candidates(data: LabelledScores, decoding: Decoding) -> tuple[np.ndarray, np.ndarray]:
    """Return the spans and the features of the candidates of the classes that have references."""
    scores = ConcatenatedScores(data.scores, decoding, data.hop_seconds)
    spans, features = [], []
    for index in data.labelled_indices:
        bounds = decoding.bounds[index]
        active = scores.select_frames(index, bounds.edge)
        class_spans, candidates = scores.find_candidates(active, bounds)
        spans.append(class_spans)
        features.append(compute_features(candidates))
    return np.concatenate(spans), np.hstack(features)


def _create_events(data: LabelledScores, spans: np.ndarray) -> list[tuple[int, Event]]:
    """Return the recording index and the event of each row of `spans`."""
    events = []
    for track_index, onset, offset in spans.tolist():
        class_index, recording_index = divmod(int(track_index), len(data.references))
        events.append((recording_index, Event(onset, offset, data.classes[class_index])))
    return events


def _rescale_to_probabilities(
    data: LabelledScores,
    spans: np.ndarray,
    ranking: _Fit,
    logit_thresholds: np.ndarray,
    prior: _Prior,
) -> tuple[list[ScoreModel], list[list[float]]]:
    """Apply Platt scaling to the logits of `ranking`, and to each row of thresholds on them."""
    events = _create_events(data, spans)
    detections: list[list[Event]] = [[] for _ in data.references]
    for recording_index, event in events:
        detections[recording_index].append(event)
    false_alarm_ids = set(map(id, find_false_alarms(data.references, detections)))
    is_true = np.array([id(event) not in false_alarm_ids for _, event in events], float)
    rescaling = _fit_logistic(
        data, spans, ranking.logits[None], is_true, prior, [(_MIN_SLOPE, np.inf)]
    )
    slope = rescaling.weights[0]
    weights = (slope * ranking.weights).round(4).tolist()
    biases = (slope * ranking.biases + rescaling.biases).round(4).tolist()
    threshold_logits = np.minimum(
        slope * logit_thresholds + rescaling.biases, logit(_MAX_THRESHOLD)
    )
    thresholds = expit(threshold_logits).round(3).tolist()
    return [ScoreModel(bias, *weights) for bias in biases], thresholds


def _fit_logistic(
    data: LabelledScores,
    spans: np.ndarray,
    features: np.ndarray,
    targets: np.ndarray,
    prior: _Prior,
    weight_ranges: Sequence[tuple[float, float]],
) -> _Fit:
    """Fit shared weights within `weight_ranges` and a bias per class, to `targets` from 0 to 1."""
    class_indices, class_count = data.get_class_indices(spans), len(data.classes)
    means = np.r_[prior.means, np.zeros(class_count)]
    stds = np.r_[prior.stds, np.full(class_count, prior.class_bias_std)]

    def create_fit(parameters: np.ndarray) -> _Fit:
        weights, biases = parameters[1:-class_count], parameters[0] + parameters[-class_count:]
        logits = weights @ features + biases[class_indices]
        penalty = (((parameters - means) / stds) ** 2).sum() / 2
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + penalty
        return _Fit(weights, biases, logits, loss)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        fit = create_fit(parameters)
        residuals = expit(fit.logits) - targets
        class_residuals = np.bincount(class_indices, residuals, class_count)
        gradient = np.r_[residuals.sum(), features @ residuals, class_residuals]
        return fit.loss, gradient + (parameters - means) / stds**2

    ranges = np.tile([-np.inf, np.inf], (len(means), 1))
    ranges[1:-class_count] = weight_ranges
    result = minimize(
        compute_loss_and_gradient, means.clip(*ranges.T), jac=True, bounds=ranges, method="L-BFGS-B"
    )
    return create_fit(result.x)
