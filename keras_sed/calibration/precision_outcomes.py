"""The outcomes from which `precision.py` chooses thresholds: candidates against labels and marks.

A review covers a sample of the candidates, so its outcomes are weighted by how they were sampled.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_sed.calibration.precision import ClassOutcomes, Outcome, choose_thresholds
from keras_sed.data.corpus import Recording
from keras_sed.errors import InputError
from keras_sed.evaluation.curves import match_by_overlap
from keras_sed.evaluation.error_analysis import pair_within_classes
from keras_sed.events import Event, Status
from keras_sed.inference.decoding import Decoding
from keras_sed.labels.formats.workbook import WORKBOOK_SUFFIXES
from keras_sed.labels.partial import is_reviewed
from keras_sed.labels.tables import load_text_file, parse_number
from keras_sed.report import PrecisionReport

logger = logging.getLogger(__name__)

# Detections of a class are one cluster if they start in the same window of one source recording.
_CLUSTER_SECONDS = 60
# Post-stratification puts about this many marks into each range of scores.
_MARKS_PER_STRATUM = 10
# The values of the column `origin` for spans that the model had not detected.
_UNDETECTED_ORIGINS = ("added", "relabelled", "missed")
_SAMPLING_COLUMNS = ("origin", "order", "stratum_size")
# Without `bounds`, a threshold can fall to this fraction of its value.
_MIN_EDGE_RATIO = 0.5
# Thresholds that rest on fewer detections than this, in all classes together, cause a warning.
_MIN_DETECTION_COUNT = 30


class LabelledCandidates(NamedTuple):
    """A recording's references and candidates. `groups` names the source of each class's events."""

    references: Sequence[Event]
    candidates: Sequence[Event]
    groups: Sequence[str]


class _Sampling(NamedTuple):
    """How a mark was sampled. The defaults mean that its table does not say."""

    table: Path | None = None
    origin: str = ""
    order: str = ""
    stratum_size: float = 0.0


class _SampledOutcome(NamedTuple):
    outcome: Outcome
    sampling: _Sampling


def fit_min_precision(
    decoding: Decoding,
    classes: Sequence[str],
    min_precision: float,
    collect: Callable[[Decoding], dict[str, ClassOutcomes]],
) -> tuple[Decoding, dict[str, ClassOutcomes]]:
    """Return `decoding` with thresholds for `min_precision`, and the outcomes that they rest on.

    `collect` returns the outcomes of the candidates of a decoding that has `bounds`.
    """
    current_thresholds = dict(zip(classes, decoding.thresholds, strict=True))
    has_bounds, decoding = bool(decoding.bounds), decoding.with_bounds()
    outcomes = collect(decoding)
    if not has_bounds:
        # No candidate scores under its edge, which is now the old threshold. A lower edge
        # lengthens events, so only a class whose threshold falls keeps it.
        lower_bounds = [
            replace(bounds, edge=_MIN_EDGE_RATIO * bounds.edge) for bounds in decoding.bounds
        ]
        lower_outcomes = collect(replace(decoding, bounds=tuple(lower_bounds)))
        thresholds = choose_thresholds(lower_outcomes, current_thresholds, min_precision)
        new_bounds = list(decoding.bounds)
        for index, name in enumerate(classes):
            if any(
                thresholds[name] < outcome.score <= current_thresholds[name]
                for outcome in lower_outcomes[name].outcomes
            ):
                new_bounds[index], outcomes[name] = lower_bounds[index], lower_outcomes[name]
        decoding = replace(decoding, bounds=tuple(new_bounds))
    if not any(class_outcomes.outcomes for class_outcomes in outcomes.values()):
        raise InputError(
            "`min_precision` (--min-precision) needs detections, but the model has no candidate "
            "events in the labelled audio or under the review marks"
        )
    thresholds = choose_thresholds(outcomes, current_thresholds, min_precision)
    return replace(decoding, thresholds=tuple(thresholds[name] for name in classes)), outcomes


def collect_outcomes(
    labelled: Iterable[LabelledCandidates],
    reviewed: Iterable[tuple[Recording, Sequence[Event]]],
    thresholds: Mapping[str, float],
) -> dict[str, ClassOutcomes]:
    """Return the outcomes of each class in `thresholds`, which are the model's current ones.

    `reviewed` has each recording with all of its candidates, whether or not they were marked.
    """
    outcomes: dict[str, list[Outcome]] = {name: [] for name in thresholds}
    for references, candidates, groups in labelled:
        group_by_class = dict(zip(thresholds, groups, strict=True))
        true_mask, _ = match_by_overlap(references, candidates)
        for event, is_true in zip(candidates, true_mask, strict=True):
            outcome = _create_outcome(event, is_true, group_by_class[event.label])
            outcomes[event.label].append(outcome)

    sampled_outcomes, candidate_scores = _match_marks(reviewed)
    min_thresholds = dict.fromkeys(thresholds, 0.0)
    for name, class_outcomes in sampled_outcomes.items():
        weighted_outcomes = _weight_outcomes(
            class_outcomes, candidate_scores[name], thresholds[name]
        )
        if weighted_outcomes:
            outcomes[name] += weighted_outcomes
            min_score = min(outcome.score for outcome in weighted_outcomes)
            min_thresholds[name] = float(np.nextafter(min(min_score, 1), 0))
    return {name: ClassOutcomes(outcomes[name], min_thresholds[name]) for name in thresholds}


def log_review_sampling(recordings: Iterable[Recording]) -> None:
    """Warn of the review tables whose marks may not represent the detections."""
    samplings = _read_samplings(mark for recording in recordings for mark in _list_marks(recording))
    problems = {
        sampling.table: "is in the order `uncertain`"
        if sampling.order == "uncertain"
        else "does not say how it was sampled"
        for sampling in samplings.values()
        if sampling.origin not in _UNDETECTED_ORIGINS and not _has_known_design(sampling)
    }
    for table, problem in problems.items():
        logger.warning(
            "%s %s, so its marks are weighted to the scores of the candidates in the recordings "
            "that it names. For exact weights, use `review --order sample`",
            table,
            problem,
        )


def check_precision_report(report: PrecisionReport, *, has_mixtures: bool) -> None:
    """Raise `InputError` if no class reaches the precision, and warn of doubtful thresholds."""
    remedy = "Lower --min-precision, check more detections, or fine-tune the model"
    if not report.micro.detections:
        raise InputError(
            f"no class reaches a `min_precision` of {report.min_precision:g} on the "
            f"{report.micro.candidates} candidate events that were checked. {remedy}"
        )
    if report.disabled_classes:
        logger.warning(
            "These classes cannot reach a precision of %g on this data, so their threshold is 1 "
            "and they are never detected: %s. %s. `detect --threshold CLASS=X` enables one again",
            report.min_precision,
            ", ".join(report.disabled_classes),
            remedy,
        )
    if unverified_classes := [
        name
        for name, estimate in report.classes.items()
        if not estimate.detections and name not in report.disabled_classes
    ]:
        logger.warning(
            "These classes have no checked detection over their threshold, so it rests on the "
            "other classes alone, and they may not reach the precision: %s",
            ", ".join(unverified_classes),
        )
    if report.micro.detections < _MIN_DETECTION_COUNT:
        logger.warning(
            "The thresholds rest on only %d detections. Check more before relying on them",
            report.micro.detections,
        )
    if has_mixtures:
        logger.warning(
            "Mixtures have more events than most real audio, where the precision will be lower"
        )


def _create_outcome(event: Event, is_true: bool, group: str) -> Outcome:
    return Outcome(event.score or 0, is_true, (group, event.onset // _CLUSTER_SECONDS))


def _list_marks(recording: Recording) -> list[Event]:
    return list(filter(is_reviewed, (*recording.events, *(recording.checked or ()))))


def _match_marks(
    reviewed: Iterable[tuple[Recording, Sequence[Event]]],
) -> tuple[dict[str, list[_SampledOutcome]], dict[str, list[float]]]:
    """Return each class's marked candidates, at most one per mark, and all candidates' scores."""
    matches: list[tuple[Event, Event, str]] = []
    candidate_scores = defaultdict(list)
    for recording, candidates in reviewed:
        for candidate in candidates:
            candidate_scores[candidate.label].append(candidate.score or 0)
        matches += (
            (mark, candidate, recording.group)
            for mark, candidate in pair_within_classes(_list_marks(recording), candidates)
            if candidate
        )
    samplings = _read_samplings(mark for mark, _, _ in matches)
    outcomes_by_class, used_ids = defaultdict(list), set()
    # Confirmed marks come first: a candidate that overlaps any of them is a true positive.
    matches.sort(key=lambda match: match[0].status != Status.CONFIRMED)
    for mark, candidate, group in matches:
        sampling = samplings.get(mark.origin, _Sampling())
        if sampling.origin not in _UNDETECTED_ORIGINS and id(candidate) not in used_ids:
            used_ids.add(id(candidate))
            outcome = _create_outcome(candidate, mark.status == Status.CONFIRMED, group)
            outcomes_by_class[candidate.label].append(_SampledOutcome(outcome, sampling))
    return outcomes_by_class, candidate_scores


def _read_samplings(marks: Iterable[Event]) -> dict[tuple[Path, int] | None, _Sampling]:
    """Read the sampling columns of the rows that `marks` came from, by `Event.origin`."""
    samplings: dict[tuple[Path, int] | None, _Sampling] = {
        mark.origin: _Sampling(mark.origin[0]) for mark in marks if mark.origin
    }
    for path in {sampling.table for sampling in samplings.values() if sampling.table}:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            continue
        text_file = load_text_file(path)
        if header := text_file.find_header(set(_SAMPLING_COLUMNS).issubset):
            indices = [header.names.index(name) for name in _SAMPLING_COLUMNS]
            for row, cells in text_file.iterate_rows(header):
                if (path, row) in samplings:
                    origin, order, size = (cells[index].lower() for index in indices)
                    samplings[path, row] = _Sampling(path, origin, order, parse_number(size) or 0)
    return samplings


def _has_known_design(sampling: _Sampling) -> bool:
    is_stratified = sampling.order == "sample" and 1 <= sampling.stratum_size < 2**53
    return is_stratified or sampling.order == "score"


def _weight_outcomes(
    sampled: Sequence[_SampledOutcome], candidate_scores: Sequence[float], threshold: float
) -> list[Outcome]:
    """Weight each of one class's marked candidates by the number of candidates it represents."""
    pages = {(sampling.table, sampling.order) for _, sampling in sampled}
    if len(pages) == 1 and all(_has_known_design(sampling) for _, sampling in sampled):
        mark_counts = Counter(sampling for _, sampling in sampled)
        return [
            outcome._replace(weight=sampling.stratum_size / mark_counts[sampling])
            if sampling.order == "sample"
            else outcome  # The order `score` lists every detection above its lowest.
            for outcome, sampling in sampled
        ]
    # Without `origin`, a confirmed span under the threshold may have been drawn by the reviewer.
    # Those are all true, so they count only above a score that the page is known to have shown.
    shown_scores = (
        outcome.score for outcome, sampling in sampled if sampling.origin or not outcome.is_true
    )
    min_score = min([threshold, *shown_scores])
    outcomes = [outcome for outcome, _ in sampled if outcome.score >= min_score]
    return _post_stratify(outcomes, candidate_scores) if outcomes else []


def _post_stratify(outcomes: Sequence[Outcome], candidate_scores: Sequence[float]) -> list[Outcome]:
    """Weight `outcomes` so that each range of scores has the weight of its candidates."""
    scores = np.array([outcome.score for outcome in outcomes])
    ranks = np.linspace(0, len(scores), len(scores) // _MARKS_PER_STRATUM + 1)[:-1].astype(int)
    edges = np.union1d(np.sort(scores)[ranks], [scores.min(), np.inf])
    weights = np.histogram(candidate_scores, edges)[0] / np.histogram(scores, edges)[0]
    stratum_indices = edges.searchsorted(scores, "right") - 1
    return [
        outcome._replace(weight=weight)
        for outcome, weight in zip(outcomes, weights[stratum_indices].tolist(), strict=True)
    ]
