"""The clock times of recordings: their start, duration, overlaps, and local days and hours.

Clock times are integer microseconds since 1970, so that sums are exact and an event on an hour's
boundary belongs to one hour only. A start without a zone is taken as it reads, as if it were UTC.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from pathlib import Path, PurePosixPath
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from keras_sed.audio.io import count_samples
from keras_sed.audio.metadata import (
    RecordingMetadata,
    parse_name_timestamp,
    parse_zone,
    read_metadata,
    remove_name_timestamp,
)
from keras_sed.errors import InputError

MICROSECONDS = 10**6
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# A named zone's offsets, and the times at which they change, are multiples of a quarter of an hour.
_STEP_MICROSECONDS = 900 * MICROSECONDS


@dataclass(slots=True)
class Recording:
    """A recording's position on the clock.

    Attributes:
        directory: Its parent, relative to the directory that holds all the audio.
        start: The clock time of its first sample, if known. It is naive if its zone is unknown.
        duration_microseconds: Its duration in real time, or None without its audio.
        time_expansion: Seconds in the file per second of real time.
        conflict: Empty, or how its name and its header disagree on `start`.
        overlap_microseconds: The length of its beginning that an earlier recording covers too.
    """

    name: str
    directory: PurePosixPath
    start: datetime | None = None
    duration_microseconds: int | None = None
    time_expansion: int = 1
    conflict: str = ""
    overlap_microseconds: int = 0

    def to_microseconds(self, file_seconds: float) -> int:
        """Convert a position in the file to real time since its start."""
        return round(file_seconds * MICROSECONDS / self.time_expansion)


class LocalClock:
    """Gives the days and hours of a recording, in `output_zone` or else by its own clock."""

    def __init__(self, start: datetime, output_zone: tzinfo | None) -> None:
        self._zone: tzinfo = output_zone or start.tzinfo or UTC
        if isinstance(self._zone, timezone):  # Its offset can be any number of minutes.
            start, self._zone = start.astimezone(self._zone) if start.tzinfo else start, UTC
            start = start.replace(tzinfo=None)
        self._start_microseconds = _to_epoch_microseconds(start)

    def split_span(self, start: int, end: int) -> Iterator[tuple[date, int, int]]:
        """Yield the day, hour and length of each part of a span, at least one.

        `start`, `end` and the lengths are microseconds, from the start of the recording.
        """
        position, end = start + self._start_microseconds, end + self._start_microseconds
        while True:
            step_index = position // _STEP_MICROSECONDS
            step_end = min((step_index + 1) * _STEP_MICROSECONDS, end)
            yield *_get_local_hour(step_index, self._zone), step_end - position
            if step_end == end:
                return
            position = step_end


def read_recording(
    name: str, path: Path | None, default_zone: timezone | None, root: Path | None = None
) -> Recording:
    """Read the header of `path`, or without one use only `name`. Raise if it is unreadable.

    Its directory is relative to `root`, or else is that of `name`.
    """
    name_path = PurePosixPath(name)
    directory = name_path.parent
    if path and root:
        directory = PurePosixPath(Path(os.path.relpath(path.parent, root)).as_posix())
    metadata = (
        read_metadata(path) if path else RecordingMetadata(parse_name_timestamp(name_path.stem))
    )
    start = metadata.start and metadata.start.replace(tzinfo=metadata.start.tzinfo or default_zone)
    recording = Recording(name, directory, start, None, metadata.time_expansion, metadata.conflict)
    if path:
        sample_count, sample_rate = count_samples(path)
        recording.duration_microseconds = recording.to_microseconds(sample_count / sample_rate)
    return recording


def mark_overlaps(recordings: Iterable[Recording]) -> None:
    """Set the `overlap_microseconds` of recordings that repeat time of the same recorder.

    Files are of one recorder if their paths differ only in the timestamp and the suffix.
    """
    spans_by_recorder = defaultdict(list)
    for recording in recordings:
        if recording.start and recording.duration_microseconds:
            name = remove_name_timestamp(PurePosixPath(recording.name).stem)
            recorder = recording.directory, name, bool(recording.start.tzinfo)
            start = _to_epoch_microseconds(recording.start)
            spans_by_recorder[recorder].append((start, recording.duration_microseconds, recording))
    for spans in spans_by_recorder.values():
        spans.sort(key=lambda span: (span[0], -span[1], span[2].name))
        covered_until = spans[0][0]
        for start, duration, recording in spans:
            recording.overlap_microseconds = min(max(covered_until - start, 0), duration)
            covered_until = max(covered_until, start + duration)


def parse_output_zone(text: str) -> tzinfo:
    """Parse an offset from UTC, or the IANA name of a zone, which follows daylight saving time."""
    try:
        return parse_zone(text)
    except InputError:
        try:
            return ZoneInfo(text)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise InputError(
                "output_zone (--output-zone) must be a zone's name, such as Europe/Berlin, or an "
                f"offset from UTC, such as +02:00; got {text!r}"
            ) from None


def _to_epoch_microseconds(time: datetime) -> int:
    return (time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)


@lru_cache(maxsize=4096)
def _get_local_hour(step_index: int, zone: tzinfo) -> tuple[date, int]:
    time = (EPOCH + timedelta(microseconds=step_index * _STEP_MICROSECONDS)).astimezone(zone)
    return time.date(), time.hour
