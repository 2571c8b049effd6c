"""Selecting the events of a review page, in one of three orders."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from keras_sed.events import Event, Status
from keras_sed.labels.names import normalize_name

Order: TypeAlias = Literal["sample", "score", "uncertain"]
Kind: TypeAlias = Literal["detected", "candidate", "unmatched", "missed"]

# For a class whose threshold is unknown.
_DEFAULT_THRESHOLD = 0.5
_MAX_LOGIT = 12.0
# In the order `uncertain`, one of this many events of a class is its highest remaining score.
_TOP_SCORE_PERIOD = 3
_WINDOW_SECONDS = 10.0
# In logits: the priority of a candidate in a window with a mark of its class, by the mark's status.
_CONFIRMED_PRIORITY, _REJECTED_PRIORITY = 1.5, -0.75


class ReviewEvent(NamedTuple):
    """An event to review.

    Its `kind` is `candidate` if it scores under its threshold, `unmatched` for a detection that
    overlaps no reference event of its class, `missed` for a reference event that no such detection
    overlaps, and otherwise `detected`.
    """

    event: Event
    kind: Kind = "detected"

    @property
    def stratum(self) -> tuple[str, Kind]:
        return self.event.label, self.kind


def select_events(
    candidates: Sequence[ReviewEvent],
    limit: int,
    order: Order,
    thresholds: Mapping[str, float],
    marks: Sequence[Event] = (),
) -> list[ReviewEvent]:
    """Select up to `limit` of `candidates`, in the order of the page.

    `thresholds` are by class, and `marks` are those of earlier reviews.
    """
    match order:
        case "sample":
            return sample_events(candidates, limit)
        case "score":
            return sorted(candidates, key=lambda other: -(other.event.score or 0))[:limit]
        case "uncertain":
            return select_uncertain_events(candidates, limit, thresholds, marks)


def sample_events(candidates: Sequence[ReviewEvent], limit: int) -> list[ReviewEvent]:
    """Select up to `limit` of `candidates`, stratified by class and kind, in order of time.

    Each stratum gets an equal quota, spread evenly from its lowest score to its highest. The quota
    that a small stratum leaves unused goes to the larger ones.
    """
    strata = defaultdict(list)
    for candidate in candidates:
        strata[candidate.stratum].append(candidate)
    selection: list[ReviewEvent] = []
    for stratum_index, stratum in enumerate(sorted(strata.values(), key=len)):
        quota = math.ceil((limit - len(selection)) / (len(strata) - stratum_index))
        stratum.sort(key=lambda candidate: candidate.event.score or 0)
        indices = np.linspace(0, len(stratum) - 1, min(quota, len(stratum))).round().astype(int)
        selection += [stratum[index] for index in indices]
    return sorted(selection, key=lambda selected: (selected.event.filename, selected.event.onset))


def select_uncertain_events(
    candidates: Sequence[ReviewEvent],
    limit: int,
    thresholds: Mapping[str, float],
    marks: Sequence[Event] = (),
) -> list[ReviewEvent]:
    """Select up to `limit` of `candidates` for active learning, round-robin over their classes.

    A sound that several classes claim is repeated only after all other candidates.
    """
    candidates_by_class = defaultdict(list)
    for candidate in candidates:
        candidates_by_class[candidate.event.label].append(candidate)
    marks_by_class = defaultdict(list)
    for mark in marks:
        marks_by_class[normalize_name(mark.label)].append(mark)
    queues = []
    for label, class_candidates in sorted(candidates_by_class.items()):
        threshold = thresholds.get(label, _DEFAULT_THRESHOLD)
        class_marks = marks_by_class[normalize_name(label)]
        queues.append(iter(_rank_class(class_candidates, threshold, class_marks)))
    selection: list[ReviewEvent] = []
    duplicates: list[ReviewEvent] = []
    events_by_filename: dict[str, list[Event]] = defaultdict(list)
    while queues and len(selection) < limit:
        queue = queues.pop(0)
        for candidate in queue:
            selected_events = events_by_filename[candidate.event.filename]
            if any(_is_same_sound(candidate.event, other) for other in selected_events):
                duplicates.append(candidate)
                continue
            selected_events.append(candidate.event)
            selection.append(candidate)
            queues.append(queue)
            break
    return (selection + duplicates)[:limit]


def _rank_class(
    candidates: Sequence[ReviewEvent], threshold: float, marks: Sequence[Event]
) -> list[ReviewEvent]:
    """Rank one class's candidates, by interleaving margin sampling with the highest scores.

    The latter yield true events of a rare class, and reveal confident errors on new backgrounds.
    If most of the class's `marks` are rejections, its threshold is too low for margin sampling to
    yield true events. It then gets only the highest scores, preferably near confirmed events.
    """
    scores = [candidate.event.score for candidate in candidates]
    logits = _compute_logits(threshold if score is None else score for score in scores)
    rejected_marks = [mark for mark in marks if mark.status == Status.REJECTED]
    if 2 * len(rejected_marks) > len(marks):
        priorities = dict.fromkeys(map(_get_window, rejected_marks), _REJECTED_PRIORITY)
        confirmed_marks = (mark for mark in marks if mark.status != Status.REJECTED)
        priorities |= dict.fromkeys(map(_get_window, confirmed_marks), _CONFIRMED_PRIORITY)
        logits += [priorities.get(_get_window(event), 0) for event, _ in candidates]
        return [candidates[index] for index in _rank_across_recordings(candidates, -logits)]
    by_margin = _rank_across_recordings(candidates, np.abs(logits - _compute_logits([threshold])))
    by_score = _rank_across_recordings(candidates, -logits)
    step = _TOP_SCORE_PERIOD - 1
    rounds = zip_longest(*(by_margin[start::step] for start in range(step)), by_score)
    indices = dict.fromkeys(index for row in rounds for index in row if index is not None)
    return [candidates[index] for index in indices]


def _rank_across_recordings(candidates: Sequence[ReviewEvent], costs: np.ndarray) -> list[int]:
    """Sort indices by `costs`, plus a penalty for better candidates in the same recording."""
    recording_counts: Counter[str] = Counter()
    window_counts: Counter[tuple[str, float]] = Counter()
    penalised_costs = costs.tolist()
    indices: list[int] = np.argsort(costs, kind="stable").tolist()
    for index in indices:
        event = candidates[index].event
        window = _get_window(event)
        penalised_costs[index] += math.log1p(recording_counts[event.filename])
        penalised_costs[index] += window_counts[window]
        recording_counts[event.filename] += 1
        window_counts[window] += 1
    return sorted(indices, key=penalised_costs.__getitem__)


def _get_window(event: Event) -> tuple[str, float]:
    return event.filename, event.onset // _WINDOW_SECONDS


def _compute_logits(scores: Iterable[float]) -> np.ndarray:
    probabilities = np.clip(list(scores), math.exp(-_MAX_LOGIT), 1 - math.exp(-_MAX_LOGIT))
    return np.asarray(np.log(probabilities / (1 - probabilities)))


def _is_same_sound(first: Event, second: Event) -> bool:
    """Return whether the intersection of two events is at least half of their union."""
    intersection = min(first.offset, second.offset) - max(first.onset, second.onset)
    return 2 * intersection >= max(first.offset, second.offset) - min(first.onset, second.onset)
