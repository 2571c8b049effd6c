"""The data model of a training set: `Recording`s with their labels, grouped in a `Corpus`."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_sed.errors import InputError, format_list
from keras_sed.events import Event
from keras_sed.labels.names import normalize_name
from keras_sed.labels.partial import AnnotatedRegions, is_exhaustive

# The fields of `Corpus` that hold recordings, from the most to the least informative labels.
CORPUS_PARTS = ("recordings", "sounds", "backgrounds", "weak", "unlabelled")

_EXHAUSTIVE_RULE = "Labelled recordings are taken as complete: unannotated audio is background"
_PARTIAL_RULE = "In partly labelled or reviewed recordings, unannotated audio is ignored"


class AudioSpan(NamedTuple):
    """The audio from `start` to `end` seconds of any file that has `fingerprint`.

    A mixture's source also has the `group_id` of its group, unless it was split by time.
    """

    fingerprint: str
    start: float
    end: float
    group_id: str = ""


@dataclass(frozen=True, eq=False)
class Recording:
    """An audio file, or a span of one, with its labels. Recordings compare by identity.

    Attributes:
        path: The audio file.
        group: Recordings of one group stay on the same side of a split.
        start: The start of the span, in seconds from the start of the file.
        end: The end of the span, in seconds from the start of the file.
        events: The labelled events, also timed from the start of the file.
        checked: The annotated regions (see `keras_sed.labels.partial`), outside which the targets
            are unknown. `None` if the whole recording is annotated for every class.
        channel: The audio channel, from 1; or 0 for the mean of all channels.
        fingerprint: A hash of the whole file's samples. Empty for digital silence.
        sources: The sounds and backgrounds in a file that `mix` wrote.
        is_silent: Whether the file's peak is no higher than dither.
    """

    path: Path
    group: str
    start: float = 0.0
    end: float = 0.0
    events: tuple[Event, ...] = ()
    checked: AnnotatedRegions = None
    channel: int = 0
    fingerprint: str = ""
    sources: tuple[AudioSpan, ...] = ()
    is_silent: bool = False

    @property
    def audio_spans(self) -> tuple[AudioSpan, ...]:
        """All the audio that it contains: its own span and, for a mixture, its `sources`."""
        if not self.fingerprint:
            return self.sources
        return (AudioSpan(self.fingerprint, self.start, self.end), *self.sources)

    @property
    def is_negative(self) -> bool:
        """Whether a labelled recording is known to contain no event of any class."""
        return not self.events and self.checked is None

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def crop(self, start: float, end: float) -> "Recording":
        """Return the span from `start` to `end` seconds, with the labels that overlap it."""
        events = self._event_index.find_overlapping(start, end)
        regions = None if self.checked is None else self._region_index.find_overlapping(start, end)
        return replace(self, start=start, end=end, events=events, checked=regions)

    @cached_property
    def _event_index(self) -> "_IntervalIndex":
        return _IntervalIndex(self.events)

    @cached_property
    def _region_index(self) -> "_IntervalIndex":
        return _IntervalIndex(self.checked or ())


class _IntervalIndex:
    """Finds the events in a clip by binary search, as a long recording can have many thousands."""

    def __init__(self, events: Sequence[Event]) -> None:
        times = np.array([(event.onset, event.offset) for event in events]).reshape(-1, 2)
        onsets, offsets = times.T
        self._events = events
        self._order = onsets.argsort()
        self._onsets = onsets[self._order]
        self._offsets = offsets[self._order]
        self._max_offsets = np.maximum.accumulate(self._offsets)

    def find_overlapping(self, start: float, end: float) -> tuple[Event, ...]:
        """Return the events that overlap `start` to `end` seconds, in their original order."""
        window = slice(self._max_offsets.searchsorted(start), self._onsets.searchsorted(end))
        # The second condition keeps a point event at `start`.
        is_overlapping = (self._offsets[window] > start) | (self._onsets[window] == start)
        indices = self._order[window][is_overlapping].tolist()
        return tuple(self._events[index] for index in sorted(indices))


@dataclass(frozen=True)
class Corpus:
    """The recordings of a data set, by type of label. Iteration yields all of them.

    Attributes:
        classes: The class names, in the order of the model's outputs.
        recordings: Strongly labelled and negative recordings.
        sounds: A soundbank's isolated sounds. Each has one event, which spans it.
        backgrounds: A soundbank's backgrounds.
        weak: Weakly labelled recordings. Each tag is an event that spans the recording.
        unlabelled: Recordings without labels.
    """

    classes: tuple[str, ...] = ()
    recordings: tuple[Recording, ...] = ()
    sounds: tuple[Recording, ...] = ()
    backgrounds: tuple[Recording, ...] = ()
    weak: tuple[Recording, ...] = ()
    unlabelled: tuple[Recording, ...] = ()

    def __iter__(self) -> Iterator[Recording]:
        for part in CORPUS_PARTS:
            yield from getattr(self, part)

    def __str__(self) -> str:
        recordings_by_kind = self.group_by_kind()
        if not recordings_by_kind:
            return "nothing"
        counts = self.count_events()
        files = ", ".join(f"{len(group)} {kind}" for kind, group in recordings_by_kind.items())
        events = ", ".join(f"{name} {counts[name]}" for name in self.classes)
        return f"{files}; {self.seconds / 60:.1f} min; examples: {events}"

    @property
    def seconds(self) -> float:
        """The total duration of all recordings."""
        return sum(recording.seconds for recording in self)

    @property
    def strongly_labelled(self) -> "Corpus":
        """The corpus without its weakly labelled and unlabelled recordings."""
        return replace(self, weak=(), unlabelled=())

    def map(self, transform: Callable[[Recording], Recording | None]) -> "Corpus":
        """Apply `transform` to each recording, and drop those for which it returns `None`."""

        def transform_part(recordings: Iterable[Recording]) -> tuple[Recording, ...]:
            return tuple(result for result in map(transform, recordings) if result is not None)

        parts = {part: transform_part(getattr(self, part)) for part in CORPUS_PARTS}
        return Corpus(self.classes, **parts)

    def with_classes(self, classes: Sequence[str]) -> "Corpus":
        """Return the corpus with only `classes`, in that spelling.

        Events of other classes become background, and isolated sounds of them are dropped.
        """
        spellings = {normalize_name(name): name for name in classes}
        if len(spellings) < len(classes):
            raise InputError(f"classes must be distinct; got {', '.join(classes)}")
        region_spellings = spellings | {"": ""}  # An unlabelled region applies to every class.

        def relabel_recording(recording: Recording) -> Recording:
            events = tuple(dict.fromkeys(_relabel_events(recording.events, spellings)))
            if recording.checked is None:
                return replace(recording, events=events)
            regions = tuple(_relabel_events(recording.checked, region_spellings))
            return replace(recording, events=events, checked=regions)

        corpus = self.map(relabel_recording)
        negatives = tuple(recording for recording in corpus.weak if not recording.events)
        return replace(
            corpus,
            classes=tuple(classes),
            recordings=corpus.recordings + negatives,
            sounds=tuple(sound for sound in corpus.sounds if sound.events),
            weak=tuple(recording for recording in corpus.weak if recording.events),
        )

    def group_by_kind(self) -> dict[str, Sequence[Recording]]:
        """Group the recordings under the names that reports show. Empty groups are omitted."""
        with_events, partly_labelled, negatives = [], [], []
        for recording in self.recordings:
            if not is_exhaustive(recording.checked):
                partly_labelled.append(recording)
            elif recording.events:
                with_events.append(recording)
            else:
                negatives.append(recording)
        groups: dict[str, Sequence[Recording]] = {
            "recordings with events": with_events,
            "partly labelled recordings": partly_labelled,
            "negative recordings": negatives,
            "isolated sounds": self.sounds,
            "backgrounds": self.backgrounds,
            "weakly labelled recordings": self.weak,
            "unlabelled recordings": self.unlabelled,
        }
        return {kind: recordings for kind, recordings in groups.items() if recordings}

    def count_events(self) -> Counter[str]:
        """Count the events and tags of each class."""
        return Counter(event.label for recording in self for event in recording.events)

    def list_event_seconds(self) -> dict[str, list[float]]:
        """List the event durations of each class that has strong labels."""
        durations_by_class = defaultdict(list)
        for recording in self.strongly_labelled:
            for event in recording.events:
                durations_by_class[event.label].append(event.offset - event.onset)
        return dict(durations_by_class)

    def compute_median_event_seconds(self) -> dict[str, float]:
        """Compute the median event duration of each class with strong labels: 0 for points."""
        return {
            label: statistics.median(durations)
            for label, durations in self.list_event_seconds().items()
        }

    def find_point_classes(self) -> list[str]:
        """Find the classes whose strong labels are all points."""
        durations_by_class = self.list_event_seconds()
        return sorted(name for name, durations in durations_by_class.items() if not any(durations))

    def find_always_present_classes(self) -> list[str]:
        """Find the classes that tag every labelled file, and so can have no false positives."""
        if not self.weak or self.recordings or self.sounds:
            return []
        counts = self.count_events()
        return [name for name in self.classes if counts[name] == len(self.weak)]

    def find_unchecked_classes(self) -> list[str]:
        """Find the classes that partial labels nowhere annotate as absent."""
        has_full_labels = any(recording.checked is None for recording in self.recordings)
        if self.sounds or self.weak or has_full_labels:
            return []
        region_labels = {
            region.label for recording in self.recordings for region in recording.checked or ()
        }
        return [name for name in self.classes if not region_labels & {"", name}]

    def describe_annotation_rules(self) -> list[str]:
        """Return a sentence on the point classes, and on each treatment of unannotated audio."""
        descriptions = set()
        if point_classes := self.find_point_classes():
            descriptions.add(f"Point classes, which have onsets only: {', '.join(point_classes)}")
        for recording in self.recordings:
            if not is_exhaustive(recording.checked):
                descriptions.add(_PARTIAL_RULE)
            elif recording.events:
                descriptions.add(_EXHAUSTIVE_RULE)
        return sorted(descriptions)

    def require_examples(self, known_classes: Sequence[str] = ()) -> None:
        """Raise `InputError` unless every class has positive and negative examples.

        `known_classes`, which a base model has already learned, are exempt.
        """
        counts = self.count_events()
        new_classes = [name for name in self.classes if name not in known_classes]
        if empty_classes := [name for name in new_classes if not counts[name]]:
            raise InputError(
                f"these classes have no examples in the data:{format_list(empty_classes)}"
            )
        if not (counts or (known_classes and self.recordings)):
            raise InputError("the data has no labelled events")
        self._require_non_silent_audio()
        if always_present_classes := self.find_always_present_classes():
            raise InputError(
                f"every weakly labelled recording has {', '.join(always_present_classes)}, so "
                "there are no negative examples. Add a label table, other classes or negative "
                "audio (--negative)"
            )
        unchecked_classes = [name for name in self.find_unchecked_classes() if name in new_classes]
        if unchecked_classes:
            raise InputError(
                "with partial labels, there are no negative examples of "
                f"{', '.join(unchecked_classes)}. Label the spans that you checked as background, "
                "or add negative audio (--negative)"
            )

    def _require_non_silent_audio(self) -> None:
        """Raise `InputError` if all labelled audio, or every example of a class, is silent."""
        labelled_recordings = list(replace(self, unlabelled=()))
        audible_recordings = [
            recording for recording in labelled_recordings if not recording.is_silent
        ]
        audible_classes = {
            event.label for recording in audible_recordings for event in recording.events
        }
        silent_classes = sorted(self.count_events().keys() - audible_classes)
        if audible_recordings and not silent_classes:
            return
        subject = (
            f"every example of {', '.join(silent_classes)}"
            if audible_recordings
            else "all the audio"
        )
        paths = (recording.path for recording in labelled_recordings if recording.is_silent)
        raise InputError(
            f"{subject} is silent, so nothing can be learned from it. Check the recorder's gain "
            f"and channel (--channel). These files are silent:{format_list(paths)}"
        )


def create_tag(label: str) -> Event:
    """Create the event of a whole file. `measure_recordings` sets its onset and offset."""
    return Event(0.0, 0.0, label)


def _relabel_events(events: Iterable[Event], spellings: dict[str, str]) -> Iterator[Event]:
    """Yield the events whose normalised label is a key of `spellings`, labelled with its value."""
    for event in events:
        label = spellings.get(normalize_name(event.label))
        if label is not None:
            yield event.with_names(label=label)
