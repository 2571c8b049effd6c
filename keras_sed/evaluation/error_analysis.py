"""Error analysis: reference events and detections paired by overlap, without any tolerance."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from keras_sed.evaluation.pairing import EventSource, RecordingPair, pair_recordings, read_table
from keras_sed.events import Event
from keras_sed.labels.names import normalize_name
from keras_sed.labels.points import widen_points
from keras_sed.report import Confusion


@dataclass
class ErrorAnalysis:
    """The outcome of each reference event and each detection.

    Attributes:
        matches: Reference events, each with the overlapping detection of its class whose onset is
            nearest.
        misses: The other reference events, each with an overlapping false alarm of another class,
            or `None`.
        false_alarms: The detections that overlap no reference event of their class.
    """

    matches: list[tuple[Event, Event]] = field(default_factory=list)
    misses: list[tuple[Event, Event | None]] = field(default_factory=list)
    false_alarms: list[Event] = field(default_factory=list)

    @property
    def references(self) -> list[Event]:
        """All reference events, matched or missed."""
        return [reference for reference, _ in (*self.matches, *self.misses)]

    @property
    def classes(self) -> list[str]:
        """The sorted labels of the reference events and the false alarms."""
        return sorted({event.label for event in (*self.references, *self.false_alarms)})

    def count_confusions(self) -> Confusion:
        """Count each reference event once, and each false alarm that explains no miss."""
        indices = {name: index for index, name in enumerate(self.classes)}
        counts = np.zeros((len(indices) + 1, len(indices) + 1), int)
        for event, detection in (*self.matches, *self.misses):
            counts[indices[event.label], indices[detection.label] if detection else -1] += 1
        substitution_ids = {id(detection) for _, detection in self.misses}
        for false_alarm in self.false_alarms:
            if id(false_alarm) not in substitution_ids:
                counts[-1, indices[false_alarm.label]] += 1
        return Confusion(list(indices), counts.tolist())


def analyze_errors(reference: EventSource, estimate: EventSource) -> ErrorAnalysis:
    """Find the matches, misses and false alarms in the recordings that `reference` lists."""
    pairs = pair_recordings(read_table(reference), read_table(estimate), files="reference")
    return analyze_pairs(pairs)


def analyze_pairs(pairs: Iterable[RecordingPair]) -> ErrorAnalysis:
    """Find the matches, misses and false alarms in recordings that are already paired."""
    analysis = ErrorAnalysis()
    for recording in pairs:
        references, detections = recording.references, recording.detections
        false_alarms = [
            detection
            for detection, overlapping_event in pair_within_classes(detections, references)
            if overlapping_event is None
        ]
        missed_events = []
        for event, detection in pair_within_classes(references, detections):
            if detection is None:
                missed_events.append(event)
            else:
                analysis.matches.append((event, detection))
        analysis.misses += _pair_by_overlap(missed_events, false_alarms)
        analysis.false_alarms += false_alarms
    return analysis


def pair_within_classes(
    events: Sequence[Event], candidates: Sequence[Event]
) -> Iterator[tuple[Event, Event | None]]:
    """Apply `_pair_by_overlap` to each class separately."""
    candidates_by_class = _group_by_class(candidates)
    for name, class_events in _group_by_class(events).items():
        yield from _pair_by_overlap(class_events, candidates_by_class.get(name, []))


def _group_by_class(events: Sequence[Event]) -> dict[str, list[Event]]:
    events_by_class = defaultdict(list)
    for event in events:
        events_by_class[normalize_name(event.label)].append(event)
    return events_by_class


def _pair_by_overlap(
    events: Sequence[Event], candidates: Sequence[Event]
) -> Iterator[tuple[Event, Event | None]]:
    """Yield each event with the overlapping candidate whose onset is nearest, or with `None`."""
    candidates = sorted(candidates, key=lambda candidate: candidate.onset)
    event_spans, spans = widen_points(events, candidates)
    for event, indices in zip(events, find_overlapping_indices(event_spans, spans), strict=True):
        overlaps = (candidates[index] for index in indices)
        yield event, min(overlaps, key=lambda other: abs(other.onset - event.onset), default=None)


def find_overlapping_indices(
    events: Sequence[Event], spans: Sequence[Event]
) -> Iterator[list[int]]:
    """Yield the indices of the `spans` that overlap each event. Sorted `spans` are fastest."""
    # A widened point may start before an interval that precedes it.
    min_onsets = np.minimum.accumulate([span.onset for span in reversed(spans)])[::-1].copy()
    max_offsets = np.maximum.accumulate([span.offset for span in spans])
    for event in events:
        start = max_offsets.searchsorted(event.onset, "right")
        stop = min_onsets.searchsorted(event.offset)
        yield [
            index
            for index in range(start, stop)
            if spans[index].offset > event.onset and spans[index].onset < event.offset
        ]
