"""Counts events and recorded time by file, directory, day and hour."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timezone, tzinfo
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

from keras_sed.analysis.event_store import STREAM_NAME, EventStore
from keras_sed.analysis.timeline import (
    EPOCH,
    MICROSECONDS,
    LocalClock,
    Recording,
    mark_overlaps,
    read_recording,
)
from keras_sed.errors import InputError, format_list

logger = logging.getLogger(__name__)

GROUPINGS = ("file", "directory", "day", "hour")
VALUE_COLUMNS = ("event_label", "event_count", "event_seconds", "recorded_seconds", "present")
# Start times have a resolution of one second, so consecutive files can seem to overlap by less.
_MAX_APPARENT_OVERLAP_MICROSECONDS = MICROSECONDS

GroupValue: TypeAlias = str | date | int | None
Row: TypeAlias = tuple[GroupValue | float, ...]


@dataclass(frozen=True)
class CountOptions:
    """The arguments of `summarize` that determine the counts.

    `needs_hours` keeps the days and hours of the recordings even if `by` has neither.
    """

    by: tuple[str, ...]
    depth: int | None = None
    zone: timezone | None = None
    output_zone: tzinfo | None = None
    all_files: bool = False
    keep_overlaps: bool = False
    needs_hours: bool = False


@dataclass(slots=True)
class Totals:
    """The recorded time of one group, and the number and duration of its events by class."""

    recorded_microseconds: int = 0
    event_counts: Counter[str] = field(default_factory=Counter)
    event_microseconds: Counter[str] = field(default_factory=Counter)


class AudioFiles(NamedTuple):
    """The recordings by name, and the directory that contains all inputs, if there is one."""

    files: Mapping[str, Path]
    root: Path | None


class GroupKey(NamedTuple):
    """The values of `GROUPINGS`. One that is unknown or not needed is None."""

    file: str | None
    directory: str
    day: date | None
    hour: int | None


@dataclass
class Counts:
    """Totals for the finest groups that are needed, and notes on what they leave out."""

    classes: list[str]
    has_recorded_time: bool
    has_event_times: bool
    totals: defaultdict[GroupKey, Totals] = field(default_factory=lambda: defaultdict(Totals))
    notes: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def add_note(self, message: str, entries: Sequence[str] | None = None) -> None:
        """Log and keep `message`. With `entries`, do so only if there are any, and list them."""
        if entries is None or entries:
            if entries:
                message = message.format(count=len(entries)) + format_list(entries, max_count=5)
            logger.warning("%s", message)
            self.notes.append(message)

    def group_by(self, by: Sequence[str]) -> dict[tuple[GroupValue, ...], Totals]:
        """Sum the totals for each combination of `by`, sorted, with unknown values last."""
        groups: dict[tuple[GroupValue, ...], Totals] = defaultdict(Totals)
        for key, totals in self.totals.items():
            group = groups[tuple(getattr(key, name) for name in by)]
            group.recorded_microseconds += totals.recorded_microseconds
            group.event_counts.update(totals.event_counts)
            group.event_microseconds.update(totals.event_microseconds)
        keys = sorted(groups, key=lambda key: [(value is None, value) for value in key])
        return {key: groups[key] for key in keys}

    def iterate_rows(self, by: Sequence[str]) -> Iterator[Row]:
        """Yield the values of `by` and `VALUE_COLUMNS`, for every class in every group."""
        for key, totals in self.group_by(by).items():
            recorded_seconds = totals.recorded_microseconds / MICROSECONDS
            for label in self.classes or [""]:
                count, microseconds = totals.event_counts[label], totals.event_microseconds[label]
                yield (
                    *key,
                    label or None,
                    count,
                    microseconds / MICROSECONDS if self.has_event_times else None,
                    recorded_seconds if self.has_recorded_time else None,
                    int(count > 0 or microseconds > 0),
                )


def count_events(store: EventStore, audio: AudioFiles | None, options: CountOptions) -> Counts:
    """Count the events of `store`, and the recorded time of the part of `audio` that it covers."""
    counts = Counts(sorted(store.classes.values()), audio is not None, store.kind != "tags")
    if store.is_review:
        counts.add_note("The table is a review, so only its confirmed events are counted")
    if store.kind == "tags" and {"day", "hour"} & set(options.by):
        counts.add_note("Tags have no times, so each counts at the start of its recording")
    names, recordings = _read_recordings(store, audio, options, counts)
    if options.needs_hours or {"day", "hour"} & set(options.by):
        _check_start_times(list(recordings.values()), options, counts)
    if not options.keep_overlaps and "file" not in options.by:
        _resolve_overlaps(list(recordings.values()), counts)

    counters = {
        name: _RecordingCounter(recording, options, counts.totals)
        for name, recording in recordings.items()
    }
    if store.kind != "stream":
        for counter in counters.values():
            counter.add_recorded_time()
    counter_by_filename = {
        filename: counters[name] for filename, name in names.items() if name in counters
    }
    for chunk in store.iterate_chunks():
        for event in chunk:
            if event_counter := counter_by_filename.get(event.filename):
                event_counter.add_event(event.onset, event.offset, event.label)
    counts.add_note(
        "{count} recordings end before some of their events start, so the table may be of other "
        "audio. Those events are not counted:",
        [name for name, counter in counters.items() if counter.has_late_events],
    )
    return counts


class _RecordingCounter:
    """Adds one recording's duration and events to the `totals` of the groups that they fall in."""

    def __init__(
        self, recording: Recording, options: CountOptions, totals: defaultdict[GroupKey, Totals]
    ) -> None:
        self.has_late_events = False
        self._recording, self._totals = recording, totals
        self._file = recording.name if "file" in options.by else None
        self._directory = PurePosixPath(*recording.directory.parts[: options.depth]).as_posix()
        self._clock = None
        if recording.start and (options.needs_hours or {"day", "hour"} & set(options.by)):
            self._clock = LocalClock(recording.start, options.output_zone)

    def add_recorded_time(self) -> None:
        start = self._recording.overlap_microseconds
        end = self._recording.duration_microseconds or 0
        if end > start or not start:
            for totals, microseconds in self._split_span(start, end):
                totals.recorded_microseconds += microseconds

    def add_event(self, onset: float, offset: float, label: str) -> None:
        """Count an event where it starts, and divide its duration among the hours that it spans."""
        recording = self._recording
        start, end = recording.to_microseconds(onset), recording.to_microseconds(offset)
        if (duration := recording.duration_microseconds) is not None:
            if start > duration:
                self.has_late_events = True
                return
            start, end = min(start, max(duration - 1, 0)), min(end, duration)
            end = start if onset == offset else end
        is_counted = start >= recording.overlap_microseconds
        if not is_counted and end <= recording.overlap_microseconds:
            return
        for totals, length in self._split_span(max(start, recording.overlap_microseconds), end):
            if is_counted:
                totals.event_counts[label] += 1
                is_counted = False
            totals.event_microseconds[label] += length

    def _split_span(self, start: int, end: int) -> Iterator[tuple[Totals, int]]:
        parts = self._clock.split_span(start, end) if self._clock else [(None, None, end - start)]
        for day, hour, length in parts:
            yield self._totals[GroupKey(self._file, self._directory, day, hour)], length


def _read_recordings(
    store: EventStore, audio: AudioFiles | None, options: CountOptions, counts: Counts
) -> tuple[dict[str, str], dict[str, Recording]]:
    """Return the recording of each name in the table, and the recordings that count."""
    if store.kind == "stream":
        if audio is not None:
            raise InputError("`events` is a log of listen, which has no audio: omit --audio")
        counts.add_note("A log of listen has no recorded time, so recorded_seconds is empty")
        return {STREAM_NAME: STREAM_NAME}, {
            STREAM_NAME: Recording(STREAM_NAME, PurePosixPath(), EPOCH)
        }
    if audio is None:
        counts.add_note(
            "Without audio (--audio), recorded_seconds is empty, and start times come only from "
            "file names"
        )
        recordings = {name: read_recording(name, None, options.zone) for name in store.filenames}
        return {name: name for name in recordings}, recordings

    files = audio.files
    names = store.match_recordings(files)
    counts.add_note(
        "{count} recordings of the table are not in the audio, so their events are not counted:",
        [filename for filename in store.filenames if filename not in names],
    )
    listed_names = set(names.values())
    counts.add_note(
        "{count} recordings are not in the table, and count as recorded time without events:"
        if options.all_files
        else "{count} recordings are not in the table, so detect failed on them or never saw "
        "them. They do not count as recorded time:",
        [name for name in files if name not in listed_names],
    )
    recordings = {}
    for name in files if options.all_files else sorted(listed_names):
        try:
            recordings[name] = read_recording(name, files[name], options.zone, audio.root)
        except InputError as error:
            counts.failures[name] = str(error)
    counts.add_note(
        "{count} recordings cannot be read, so neither their time nor their events are counted:",
        list(counts.failures.values()),
    )
    return names, recordings


def _check_start_times(recordings: list[Recording], options: CountOptions, counts: Counts) -> None:
    """Note the start times that are missing or doubtful. Raise if they make the hours unusable."""
    undated_names = [recording.name for recording in recordings if not recording.start]
    if undated_names and len(undated_names) == len(recordings):
        if {"day", "hour"} & set(options.by):
            raise InputError(
                "no recording has a start time in its header or name, so `by` cannot have day or "
                f"hour:{format_list(undated_names, max_count=5)}"
            )
        return
    counts.add_note(
        "{count} recordings have no start time in their header or name, so their day and hour are "
        "empty:",
        undated_names,
    )
    counts.add_note(
        "The name and the header of {count} recordings disagree on the start time:",
        [f"{item.name}: {item.conflict}" for item in recordings if item.conflict],
    )
    name_by_zone = {item.start.tzinfo: item.name for item in reversed(recordings) if item.start}
    if options.output_zone and None in name_by_zone:
        raise InputError(
            f"{name_by_zone[None]} has a time but no zone, so it cannot be converted to "
            "output_zone (--output-zone). Set zone to the recorder's offset, as in --zone +02:00"
        )
    if not options.output_zone and len(name_by_zone) > 1:
        counts.add_note(
            "Days and hours follow each recorder's clock, and there are {count} zones. To use one, "
            "set output_zone, as in --output-zone Europe/Berlin:",
            [f"{zone or 'no zone'}, as in {name}" for zone, name in name_by_zone.items()],
        )
    elif not options.output_zone and name_by_zone and None not in name_by_zone:
        counts.add_note(
            f"Days and hours are in {next(iter(name_by_zone))}, by the recorders' clocks. For "
            "another zone, set output_zone, as in --output-zone Europe/Berlin"
        )


def _resolve_overlaps(recordings: list[Recording], counts: Counts) -> None:
    mark_overlaps(recordings)
    overlaps = []
    for recording in recordings:
        overlap, duration = recording.overlap_microseconds, recording.duration_microseconds or 0
        if overlap < min(_MAX_APPARENT_OVERLAP_MICROSECONDS, duration):
            recording.overlap_microseconds = 0
        elif overlap:
            overlaps.append(f"{recording.name}: {overlap / MICROSECONDS:g} s")
    counts.add_note(
        "{count} recordings overlap an earlier one of the same recorder. That time and its events "
        "count once, in the earlier recording; to count both, set keep_overlaps (--keep-overlaps):",
        overlaps,
    )
