"""Reads a table of any length in bounded memory, and matches its recordings to audio files.

The package's own tables are parsed a chunk at a time by the ordinary label readers. Their events
are spooled to a temporary file, because callers need the list of recordings before the first event.
"""

import json
import logging
import os
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import IO, Literal, NamedTuple

from keras_sed.errors import InputError, format_list
from keras_sed.events import Event, EventTable, Status
from keras_sed.labels.formats import ParseOptions, parse_text
from keras_sed.labels.names import FileIndex, normalize_name
from keras_sed.labels.partial import is_event, is_reviewed
from keras_sed.labels.readers import read_annotations
from keras_sed.labels.tables import TextFile, detect_encoding
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

# The name of the one recording of a `listen` log, whose times are seconds since the Unix epoch.
STREAM_NAME = "stream"
_CHUNK_BYTES = 1 << 20
_CHUNK_ROWS = 10_000
_TABLE_HEADER = re.compile(
    rb"(\xef\xbb\xbf)?filename([\t,;])onset\2offset\2event_label(?!.*status)"
)
_RAVEN_HEADER = re.compile(rb"Selection\t.*\tBegin File\tAnnotation\t.*Path\tFile Offset \(s\)")
_JSON_LINE = re.compile(rb'\{"filename": ')
_STREAM_LINE = re.compile(rb'\{(?!"filename").*"(onset_)?utc": ')
_BIRDNET_CLASS = re.compile(r"[A-Z][a-z]+ [a-z]+_[^_]+")


class StoredEvent(NamedTuple):
    """An event, with the recording's name as the table has it."""

    filename: str
    onset: float
    offset: float
    label: str
    score: float | None


@dataclass
class EventStore:
    """The events of a table that pass a filter.

    Attributes:
        kind: `tags` have no times. A `stream` is a log of `listen`, in which a message that is not
            an event has an empty label.
        filenames: The recordings that the table lists, with or without events.
        classes: The selected classes, or else all of the table's, by their normalized names.
        has_selected_events: False if classes were selected and the table has none of them.
        is_review: Whether the table holds review marks, of which only the confirmed are events.
    """

    _file: IO[bytes]
    kind: Literal["events", "tags", "stream"] = "events"
    filenames: dict[str, None] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)
    has_selected_events: bool = True
    is_review: bool = False
    _chunk_count: int = 0

    def add_chunk(self, rows: list[tuple[str, float, float, str, float | None]]) -> None:
        pickle.dump(rows, self._file)
        self._chunk_count += 1

    def iterate_chunks(self) -> Iterator[list[StoredEvent]]:
        """Yield the events in the order of the table, some thousands at a time."""
        self._file.seek(0)
        labels = {"", *self.classes.values()}
        for _ in range(self._chunk_count):
            events = map(StoredEvent._make, pickle.load(self._file))
            yield [event for event in events if event.label in labels]

    def select_classes(self, names: Sequence[str]) -> None:
        """Keep only the classes `names`, as `detect` spells them. Warn of those without events."""
        from keras_sed.inference.class_selection import ClassIndex

        labels = list(self.classes.values())
        class_index = ClassIndex(labels, has_aliases=any(map(_BIRDNET_CLASS.fullmatch, labels)))
        matches = {name: class_index.find_classes(name) for name in class_index.join_names(names)}
        if absent_names := [name for name, found_labels in matches.items() if not found_labels]:
            listing = f"\nIts classes are:{format_list(sorted(labels))}" if labels else ""
            logger.warning("The table has no events of:%s%s", format_list(absent_names), listing)
        self.has_selected_events = any(matches.values())
        self.classes = {
            normalize_name(label): label
            for name, found_labels in matches.items()
            for label in found_labels or [name]
        }

    def match_recordings(self, files: Mapping[str, Path]) -> dict[str, str]:
        """Map the table's recording names to those of `files`. Raise if none of them matches."""
        names = FileIndex(files).match(self.filenames, allow_lone_track=True)
        if self.filenames and not names:
            raise InputError(
                "none of the recordings in `events` is in `audio`. Give the directory that detect "
                f"was given:{format_list(self.filenames, max_count=5)}"
            )
        return names


@contextmanager
def open_events(
    events: EventTable | PathLike,
    classes: Sequence[str] | None = None,
    threshold: float | None = None,
    label_column: str = "",
) -> Iterator[EventStore]:
    """Read `events`, and keep those of `classes` whose score, if any, is at least `threshold`."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"threshold must be from 0 to 1; got {threshold}")
    with tempfile.TemporaryFile() as file:
        store = EventStore(file)
        for chunk in _read_chunks(events, store, label_column):
            spellings = {
                label: store.classes.setdefault(normalize_name(label), label) if label else ""
                for label in dict.fromkeys(event.label for event in chunk)
            }
            store.add_chunk(
                [
                    (event.filename, event.onset, event.offset, spellings[event.label], event.score)
                    for event in chunk
                    if event.score is None or threshold is None or event.score >= threshold
                ]
            )
        if classes:
            store.select_classes([classes] if isinstance(classes, str) else classes)
        yield store


def _read_chunks(
    events: EventTable | PathLike, store: EventStore, label_column: str
) -> Iterator[Sequence[Event]]:
    """Yield the events, and set the `kind`, `filenames` and `is_review` of `store`."""
    if isinstance(events, str | os.PathLike):
        path, first_line = Path(events), b""
        if path.is_file():
            with path.open("rb") as file:
                first_line = file.readline(_CHUNK_BYTES)
        if _STREAM_LINE.match(first_line):
            store.kind, store.filenames = "stream", {STREAM_NAME: None}
            yield from _split_chunks(_read_stream_log(path))
            return
        has_header = bool(_TABLE_HEADER.match(first_line) or _RAVEN_HEADER.match(first_line))
        has_line_feeds = b"\r" not in first_line.rstrip()  # Chunks end at line feeds.
        if has_line_feeds and (has_header or _JSON_LINE.match(first_line)):
            yield from _read_table_chunks(path, has_header, store, ParseOptions(label_column))
            return
        events = read_annotations(
            path, label_column=label_column, trust_detections=True, allow_tags=True
        )
    statuses = {event.status for event in events}
    store.kind = "tags" if Status.TAG in statuses else "events"
    store.is_review = bool(events.rejected or statuses & {Status.CONFIRMED, Status.REJECTED})
    store.filenames = dict.fromkeys(events.filenames)
    yield from _split_chunks(events if store.kind == "tags" else filter(is_event, events))


def _split_chunks(events: Iterable[Event]) -> Iterator[list[Event]]:
    iterator = iter(events)
    while chunk := list(islice(iterator, _CHUNK_ROWS)):
        yield chunk


def _read_table_chunks(
    path: Path, has_header: bool, store: EventStore, options: ParseOptions
) -> Iterator[list[Event]]:
    with path.open("rb") as file:
        header = file.readline() if has_header else b""
        has_quoting, row_offset = bool(_TABLE_HEADER.match(header)), 0
        while content := file.read(_CHUNK_BYTES) + file.readline():
            if has_quoting and content.count(b'"') % 2:  # The chunk ends inside a quoted cell.
                for line in islice(file, _CHUNK_ROWS):
                    content += line
                    if line.count(b'"') % 2:
                        break
            text = header + content
            encoding = "utf_8" if text.isascii() else detect_encoding(text, path)
            location = f"{path}, counting from row {row_offset + 1}" if row_offset else str(path)
            label_file = parse_text(TextFile(path, text, encoding, location), options)
            if label_file.errors:
                raise InputError(label_file.errors[0] + format_list(label_file.errors[1:]))
            store.is_review |= any(map(is_reviewed, label_file.events))
            full_paths = label_file.full_paths
            names = {name: full_paths.get(name, name) for name in label_file.filenames}
            store.filenames |= dict.fromkeys(names.values())
            yield [
                event.with_names(filename=names[event.filename])
                for event in label_file.events
                if is_event(event)
            ]
            row_offset += content.count(b"\n")


def _read_stream_log(path: Path) -> Iterator[Event]:
    """Yield each finished event of a `listen` log, and an unnamed point for each heartbeat."""
    with path.open("rb") as file:
        for row, line in enumerate(file, 1):
            try:
                message = json.loads(line.strip() or "{}")
                if message.get("offset_utc"):
                    onset, offset = (
                        datetime.fromisoformat(message[key]).timestamp()
                        for key in ("onset_utc", "offset_utc")
                    )
                    label, score = str(message["event_label"]), float(message["score"])
                    yield Event(onset, offset, label, score, STREAM_NAME)
                elif message.get("input", "stalled") != "stalled":
                    time = datetime.fromisoformat(message["utc"]).timestamp()
                    yield Event(time, time, "", None, STREAM_NAME)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                # A listener that is killed, or still running, can leave its last line unfinished.
                if line.endswith(b"\n"):
                    raise InputError(f"{path}, row {row}: is not a message of listen") from error
