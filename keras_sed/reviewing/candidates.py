"""Finding the events from which a review page selects: detections, candidates and misses."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path

from keras_sed.batch.executors import execute_tasks
from keras_sed.batch.job import DetectionJob, plan_tasks
from keras_sed.errors import InputError, format_list
from keras_sed.evaluation.error_analysis import analyze_errors
from keras_sed.events import Event, EventTable
from keras_sed.inference.class_selection import OTHER_CLASSES, ClassIndex, Threshold
from keras_sed.inference.detector import Detector
from keras_sed.labels.names import FileIndex, normalize_name
from keras_sed.reviewing.selection import ReviewEvent

logger = logging.getLogger(__name__)

# A class with too few candidates is decoded again with the next of these values of `Bounds.edge`.
_FALLBACK_EDGES = (0.05, 0.002)
_MIN_CANDIDATE_COUNT = 10


def detect_events(
    detector: Detector, files: Mapping[str, Path], failures: dict[str, str]
) -> list[Event]:
    """Detect the events in `files`, and add the unreadable ones to `failures`."""
    readable_files = {name: path for name, path in files.items() if name not in failures}
    events_by_name: dict[str, list[Event]] = {name: [] for name in readable_files}
    for result in execute_tasks(DetectionJob(detector), plan_tasks(readable_files)):
        name = result.task.name
        events_by_name[name] = [event.with_names(filename=name) for event in result.events]
        if result.error:
            logger.error("Skipped %s", failures.setdefault(name, result.error))
    return [event for events in events_by_name.values() for event in events]


def detect_candidates(
    detector: Detector,
    files: Mapping[str, Path],
    failures: dict[str, str],
    marks: Sequence[Event],
    limit: int,
) -> list[Event]:
    """Return the detections and the candidates under the thresholds, except those under `marks`.

    A lower edge merges neighbouring events, so it applies only to the classes that still have too
    few candidates for their share of `limit`.
    """
    min_count = min(max(limit // len(detector.selected_classes), 1), _MIN_CANDIDATE_COUNT)
    events: list[Event] = []
    labels = list(detector.selected_classes)
    for max_edge in (1.0, *_FALLBACK_EDGES):
        if max_edge < 1:
            logger.info("Searching again for weaker candidates of %s", ", ".join(labels))
        candidates = detect_events(_lower_thresholds(detector, labels, max_edge), files, failures)
        previous_events = [*marks, *events]
        events += exclude_overlapping_events(candidates, previous_events)
        counts = Counter(event.label for event in events)
        labels = [label for label in labels if counts[label] < min_count]
        if not labels:
            break
    return events


def exclude_overlapping_events(events: Sequence[Event], spans: Sequence[Event]) -> list[Event]:
    """Drop the events that overlap one of `spans` of their class and recording."""
    if not (events and spans):
        return list(events)
    filenames = dict.fromkeys(event.filename for event in events)
    # With a status, the spans would be partial labels, which mask the other events.
    same_file_spans = (replace(span, status="") for span in spans if span.filename in filenames)
    analysis = analyze_errors(EventTable(same_file_spans, filenames), EventTable(events))
    remaining_keys = set(map(_get_key, analysis.false_alarms))
    return [event for event in events if _get_key(event) in remaining_keys]


def filter_events(
    detections: Sequence[Event],
    references: EventTable | None,
    detector: Detector | None,
    classes: str | Sequence[str],
    threshold: Threshold | None,
) -> tuple[list[Event], EventTable | None]:
    """Keep the events of `classes`, and of those the detections that reach their `threshold`.

    The names may be those of `detector`, or of either table.
    """
    labels = [*(detector.classes if detector else ())]
    labels += (event.label for event in (*detections, *(references or ())) if event.label)
    is_trained = detector is not None and detector.description.runtime != "pretrained"
    index = ClassIndex(labels, has_aliases=not is_trained)
    if detector and not classes:
        classes = detector.description.selected_classes
    if classes:
        selected_labels = index.resolve_classes(classes)
        detections = [event for event in detections if event.label in selected_labels]
        if references is not None:
            events = (event for event in references if event.label in (*selected_labels, ""))
            references = EventTable(events, references.filenames, references.rejected)
    if detector and isinstance(threshold, Mapping):  # It has rejected any unknown name.
        threshold = {
            name: value
            for name, value in threshold.items()
            if name == OTHER_CLASSES or index.find_classes(name)
        }
    thresholds = index.resolve_thresholds(0 if threshold is None else threshold)
    detections = [
        event
        for event in detections
        if event.score is None or event.score >= thresholds.get(event.label, 0)
    ]
    return detections, references


def resolve_recordings(table: EventTable, files: Mapping[str, Path], parameter: str) -> EventTable:
    """Keep the rows of `table` that refer to `files`, under the names in `files`.

    `parameter` is the name by which messages refer to `table`.
    """
    names = FileIndex(files).match(table.filenames, allow_lone_track=True)
    if table.filenames and not names:
        raise InputError(
            f"none of the recordings in {parameter} (--{parameter}) is among the audio:"
            + format_list(table.filenames, max_count=5)
        )
    if unmatched_names := [name for name in table.filenames if name not in names]:
        logger.warning(
            "%d recordings in --%s are not among the audio, so their rows are omitted:%s",
            len(unmatched_names),
            parameter,
            format_list(unmatched_names),
        )

    def resolve_events(events: Iterable[Event]) -> list[Event]:
        return [
            event.with_names(filename=names[event.filename])
            for event in events
            if event.filename in names
        ]

    return EventTable(resolve_events(table), names.values(), resolve_events(table.rejected))


def classify_events(
    events: Sequence[Event], references: EventTable | None, thresholds: Mapping[str, float]
) -> list[ReviewEvent]:
    """Return `events`, each with its kind, followed by the missed reference events.

    An event is a `candidate` if its class is in `thresholds`, and it scores no higher.
    """
    detections, candidates = [], []
    for event in events:
        if event.score is not None and event.score <= thresholds.get(event.label, -1):
            candidates.append(ReviewEvent(event, "candidate"))
        else:
            detections.append(event)
    if references is None:
        return [ReviewEvent(event) for event in detections] + candidates
    analysis = analyze_errors(references, EventTable(detections, references.filenames))
    false_alarm_keys = set(map(_get_key, analysis.false_alarms))
    classified_detections = [
        ReviewEvent(event, "unmatched" if _get_key(event) in false_alarm_keys else "detected")
        for event in detections
    ]
    misses = [ReviewEvent(event, "missed") for event, _ in analysis.misses]
    return classified_detections + candidates + misses


def _get_key(event: Event) -> tuple[str, float, str]:
    return event.filename, event.onset, normalize_name(event.label)


def _lower_thresholds(detector: Detector, labels: Collection[str], max_edge: float) -> Detector:
    """Return a detector that emits every candidate of `labels`, and nothing of other classes."""
    decoding = detector.description.decoding.with_bounds()
    decoding = replace(
        decoding,
        thresholds=tuple(0.0 if label in labels else 1.0 for label in detector.classes),
        bounds=tuple(
            replace(bounds, edge=min(bounds.edge, max_edge)) for bounds in decoding.bounds
        ),
    )
    candidate_detector = copy(detector)
    candidate_detector.description = replace(detector.description, decoding=decoding)
    return candidate_detector
