"""Point classes in a corpus: making each class all points or all intervals, and sizing points."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import compress
from statistics import median

from keras_sed.data.corpus import Corpus, Recording
from keras_sed.errors import InputError, format_list
from keras_sed.events import Event
from keras_sed.inference.saving import DetectorConfig
from keras_sed.labels.partial import exclude_spans
from keras_sed.labels.points import compute_nominal_seconds, find_point_classes

logger = logging.getLogger(__name__)


def resolve_point_labels(corpus: Corpus) -> Corpus:
    """Return `corpus` with each class either all points or all intervals, and warn of changes.

    A class is a point class if most of its timed labels are points and it has no isolated sounds.
    An interval in a point class becomes a point at its onset. A point in an interval class shows
    that an event is near but not its extent, so the audio around it becomes unannotated.
    """
    events = [event for recording in corpus.recordings for event in recording.events]
    if not any(event.is_point for event in events):
        return corpus
    point_classes = find_point_classes(events) - {sound.events[0].label for sound in corpus.sounds}
    stray_intervals = [
        event.location for event in events if event.label in point_classes and not event.is_point
    ]
    stray_points = [
        event.location for event in events if event.label not in point_classes and event.is_point
    ]
    if stray_intervals:
        logger.warning(
            "These labels have a duration, but most labels of their class are points, so only "
            "their onsets are used:%s",
            format_list(stray_intervals),
        )
    if stray_points:
        logger.warning(
            "These labels are points, but their class has intervals, so the audio within one "
            "median event duration of them is ignored. Give them an offset, or delete them:%s",
            format_list(stray_points),
        )
    interval_seconds = {
        label: median(filter(None, durations))
        for label, durations in corpus.list_event_seconds().items()
        if label not in point_classes
    }

    def resolve_recording(recording: Recording) -> Recording:
        resolved_events, unknown_spans = [], []
        for event in recording.events:
            if event.label in point_classes:
                resolved_events.append(replace(event, offset=event.onset))
            elif event.is_point:
                radius = interval_seconds[event.label]
                unknown_spans.append((event.onset - radius, event.onset + radius))
            else:
                resolved_events.append(event)
        regions = exclude_spans(recording.checked, unknown_spans)
        return replace(recording, events=tuple(resolved_events), checked=regions)

    return replace(corpus, recordings=tuple(map(resolve_recording, corpus.recordings)))


def check_point_classes(
    corpus: Corpus, classes: Iterable[str], point_classes: Collection[str], source: str
) -> None:
    """Raise `InputError` unless, of `classes`, `corpus` has points of `point_classes` only.

    `source` names the origin of the two, such as "the model". A class without strong labels in
    `corpus` passes.
    """
    median_seconds = corpus.compute_median_event_seconds()
    conflicts = [
        f"{name} has {'intervals' if median_seconds[name] else 'points'}"
        for name in classes
        if name in median_seconds and (median_seconds[name] == 0) != (name in point_classes)
    ]
    if conflicts:
        raise InputError(
            f"a class must have the same kind of label, points or intervals, as in {source}. "
            f"Convert these labels, or train a new model on them:{format_list(conflicts)}"
        )


def check_model_point_classes(corpus: Corpus, config: DetectorConfig) -> None:
    """Apply `check_point_classes` to the classes that a model learned from strong labels."""
    timed_classes = (name for name in config.classes if name not in config.weak_classes)
    point_classes = set(compress(config.classes, config.decoding.is_point))
    check_point_classes(corpus, timed_classes, point_classes, "the model's training data")


def convert_points_to_spans(corpus: Corpus) -> Corpus:
    """Return `corpus` with each point replaced by a span of its class's nominal duration.

    This is for code that measures events, such as the choice of settings. A span is centred on its
    point, unless it would start before the recording.
    """
    nominal_seconds = compute_nominal_seconds(recording.events for recording in corpus.recordings)
    if not nominal_seconds:
        return corpus

    def convert_event(event: Event, recording: Recording) -> Event:
        if not event.is_point:
            return event
        onset = max(event.onset - nominal_seconds[event.label] / 2, recording.start)
        return replace(event, onset=onset, offset=onset + nominal_seconds[event.label])

    def convert_recording(recording: Recording) -> Recording:
        events = tuple(convert_event(event, recording) for event in recording.events)
        return replace(recording, events=events)

    return replace(corpus, recordings=tuple(map(convert_recording, corpus.recordings)))
