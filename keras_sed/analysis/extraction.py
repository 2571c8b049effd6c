"""`extract`: a WAV clip for each event, in a directory for each class."""

import heapq
import logging
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count, groupby
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TextIO

import soundfile

from keras_sed.analysis.event_store import StoredEvent, open_events
from keras_sed.audio import find_audio_files
from keras_sed.audio.measurements import get_sample_span
from keras_sed.audio.spans import SpanReader
from keras_sed.errors import InputError, format_list
from keras_sed.events import COLUMNS, Event, EventTable
from keras_sed.file_utils import check_output_path, write_atomically
from keras_sed.labels.writers import Cell, escape_text, format_delimited_rows
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

INDEX_FILENAME = "clips.tsv"
_INDEX_COLUMNS = (*COLUMNS, "source", "source_onset")
_MAX_PART_BYTES, _MAX_HEADER_BYTES = 160, 4096
_MAX_WAV_VALUES = 10**9  # WAV holds 4 GB, and a value takes up to 4 bytes.
_WINDOWS_DEVICE_NAME = re.compile(r"con|prn|aux|nul|(com|lpt)[0-9¹²³]", re.IGNORECASE)
# The sample formats that hold these exactly. Any other, such as a lossy codec's, gives floats.
_OUTPUT_SUBTYPES = dict.fromkeys(("PCM_U8", "PCM_S8", "PCM_16", "ULAW", "ALAW"), "PCM_16")
_OUTPUT_SUBTYPES["PCM_24"] = "PCM_24"


class ExtractionSummary(NamedTuple):
    """The result of `extract`.

    Attributes:
        clip_count: The number of clips that were written.
        failures: The error message of each recording that is missing, is unreadable or ends before
            one of its events, by name.
    """

    clip_count: int
    failures: dict[str, str]


def extract(
    events: EventTable | PathLike,
    audio: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    padding: float = 0.5,
    best: int | None = None,
    classes: Sequence[str] | None = None,
    threshold: float | None = None,
    label_column: str = "",
    overwrite: bool = False,
) -> ExtractionSummary:
    """Write each event's audio as a WAV file, at the original rate and with all channels.

    Clips are named `CLASS/RECORDING_ONSETs.wav`, and `clips.tsv` lists their sources. A recording
    that cannot be read is logged and skipped.

    Args:
        events: An event table, or any label file or directory of them.
        audio: The files or directories that `detect` was given.
        out: The directory to write, which must be new or empty.
        padding: The audio to add before and after each event, in seconds.
        best: The number of events of each class to keep, by highest score. Default: all.
        classes: The classes to extract. Default: all.
        threshold: The lowest score to extract, from 0 to 1.
        label_column: The column of class names in `events`. Default: inferred from the header.
        overwrite: Replace `out` and everything in it, if it is an output of `extract`.

    Returns:
        An `ExtractionSummary`, with the `clip_count` and the `failures` by recording.

    Raises:
        InputError: If an argument or a row is invalid, `events` has no times or names none of the
            recordings, or `out` exists.

    Example:
        ```python
        keras_sed.extract("events.tsv", "recordings", "clips", best=20, padding=1)
        ```
    """
    if not 0 <= padding < math.inf:
        raise InputError(f"padding must be 0 or more seconds; got {padding}")
    if best is not None and best < 1:
        raise InputError(f"best must be at least 1; got {best}")
    files = find_audio_files(audio)
    _check_output_directory(Path(out), events, files, overwrite)
    with open_events(events, classes, threshold, label_column) as store:
        if store.kind != "events":
            contents = "tags" if store.kind == "tags" else "a log of listen, which saves --clips"
            raise InputError(f"`events` must have times within recordings; got {contents}")
        if not store.has_selected_events:
            raise InputError("`events` has none of `classes` (--classes), so there are no clips")
        names = store.match_recordings(files)
        missing_names: dict[str, None] = {}
        chunks = _resolve_names(store.iterate_chunks(), names, missing_names)
        if best:
            chunks = iter([_select_best(chain.from_iterable(chunks), best)])
        with (
            write_atomically(Path(out), is_directory=True, overwrite=overwrite) as directory,
            (directory / INDEX_FILENAME).open("w", encoding="utf-8", newline="") as index_file,
        ):
            writer = _ClipWriter(directory, index_file, padding)
            for chunk in chunks:
                chunk.sort(key=lambda event: event[:4])
                for name, group in groupby(chunk, lambda event: event.filename):
                    writer.write_recording(name, files[name], group)
    if missing_names:
        logger.error(
            "Skipped %d recordings that are not in the audio:%s",
            len(missing_names),
            format_list(missing_names, max_count=5),
        )
    missing_failures = {name: f"{name} is not in the audio" for name in missing_names}
    return ExtractionSummary(writer.clip_count, missing_failures | writer.failures)


def make_safe_name(text: str) -> str:
    """Reduce `text` to letters, digits, `_` and `-`, as a name that every file system accepts.

    >>> [make_safe_name(text) for text in ("Tawny owl / ♂", "../..", "NUL", "-Grünspecht")]
    ['Tawny_owl', '_', 'NUL_', 'Grünspecht']
    """
    characters = (
        character if unicodedata.category(character)[0] in "LMN" or character == "-" else "_"
        for character in unicodedata.normalize("NFC", text)
    )
    name = re.sub("_+", "_", "".join(characters))
    name = name.encode()[-_MAX_PART_BYTES:].decode(errors="ignore").strip("_-")
    return f"{name}_" if not name or _WINDOWS_DEVICE_NAME.fullmatch(name) else name


class _UniqueNames:
    """Gives each key a safe name that no other key has, even where case is ignored."""

    def __init__(self) -> None:
        self._name_by_key: dict[str, str] = {}
        self._use_counts: dict[str, int] = defaultdict(int)

    def get_name(self, key: str, text: str) -> str:
        if key not in self._name_by_key:
            name = make_safe_name(text)
            self._use_counts[name.casefold()] += 1
            number = self._use_counts[name.casefold()]
            # A safe name has no `~`, so a numbered one cannot equal it.
            self._name_by_key[key] = name if number == 1 else f"{name}~{number}"
        return self._name_by_key[key]


class _UnsyncedFile(soundfile.SoundFile):
    """Disables soundfile 0.14's fsync on closing. `write_atomically` syncs all clips together."""

    def flush(self) -> None:
        pass


class _ClipWriter:
    """Writes clips below `directory`, and a row for each to `index_file`."""

    def __init__(self, directory: Path, index_file: TextIO, padding_seconds: float) -> None:
        self.clip_count = 0
        self.failures: dict[str, str] = {}
        self._directory, self._index_file = directory, index_file
        self._padding_seconds = padding_seconds
        self._class_names, self._recording_names = _UniqueNames(), _UniqueNames()
        index_file.write(format_delimited_rows([_INDEX_COLUMNS]))

    def write_recording(self, name: str, path: Path, events: Iterable[StoredEvent]) -> None:
        """Write the clips of `events`, which are sorted by onset, or record why that fails."""
        try:
            with SpanReader(path) as reader:
                subtype = _select_subtype(path)
                for event in events:
                    if event.onset * reader.sample_rate > reader.sample_count:
                        raise InputError(f"{path} ends before its event at {event.onset:g} s")
                    self._write_clip(reader, subtype, event)
        except InputError as error:
            if name not in self.failures:
                logger.error("Skipped %s", self.failures.setdefault(name, str(error)))

    def _write_clip(self, reader: SpanReader, subtype: str, event: StoredEvent) -> None:
        sample_rate = reader.sample_rate
        start, end = get_sample_span(
            Event(event.onset, event.offset, event.label), sample_rate, self._padding_seconds
        )
        start, end = min(start, max(reader.sample_count - 1, 0)), min(end, reader.sample_count)
        blocks = reader.read_blocks(start, end)
        if (first_block := next(blocks, None)) is None:
            raise InputError(f"{event.filename} has no audio at {event.onset:g} s")
        channel_count = first_block.shape[1]
        container = "WAV" if (end - start) * channel_count < _MAX_WAV_VALUES else "RF64"
        clip_path = self._find_unused_path(event)
        try:
            # With a Python file, libsndfile's callbacks would swallow the error of a full disk.
            with (
                clip_path.open("xb") as file,
                _UnsyncedFile(
                    file.fileno(),
                    "w",
                    sample_rate,
                    channel_count,
                    subtype,
                    format=container,
                    closefd=False,
                ) as clip,
            ):
                for block in chain([first_block], blocks):
                    clip.write(block)
        except InputError:
            clip_path.unlink()
            raise
        except (soundfile.LibsndfileError, AssertionError) as error:
            raise OSError(f"cannot write {clip_path.name}. Is the disk full? {error}") from error
        self.clip_count += 1
        onset, offset = (
            min(max(seconds - start / sample_rate, 0), (end - start) / sample_rate)
            for seconds in (event.onset, event.offset)
        )
        row: list[Cell] = [
            clip_path.relative_to(self._directory).as_posix(),
            f"{onset:.6f}",
            f"{offset:.6f}",
            escape_text(event.label, quoted=False),
            event.score,
            escape_text(event.filename),
            f"{event.onset:.6f}",
        ]
        self._index_file.write(format_delimited_rows([row]))

    def _find_unused_path(self, event: StoredEvent) -> Path:
        directory = self._directory / self._class_names.get_name(event.label, event.label)
        directory.mkdir(exist_ok=True)
        source_path = PurePosixPath(event.filename)
        source_text = f"{source_path.parent}/{source_path.stem}"
        stem = f"{self._recording_names.get_name(event.filename, source_text)}_{event.onset:09.3f}s"
        names = chain([f"{stem}.wav"], (f"{stem}~{number}.wav" for number in count(2)))
        return next(directory / name for name in names if not (directory / name).exists())


def _check_output_directory(
    out: Path, events: EventTable | PathLike, files: Mapping[str, Path], overwrite: bool
) -> None:
    """Raise unless `out` is free, or with `overwrite` holds earlier clips and none of the input."""
    check_output_path(out, is_directory=True, overwrite=overwrite)
    if not (out.is_dir() and any(out.iterdir())):
        return
    if not _is_clip_index(out / INDEX_FILENAME):
        raise InputError(f"{out} is not an output of extract, so it is not replaced")
    table_paths = [Path(events)] if isinstance(events, str | os.PathLike) else []
    for path in (*table_paths, *files.values()):
        if path.resolve().is_relative_to(out.resolve()):
            raise InputError(f"{out} holds the input {path}, so it is not replaced")


def _is_clip_index(path: Path) -> bool:
    """Return whether `extract` wrote `path`. A user's own label table can have the same name."""
    with suppress(OSError), path.open("rb") as file:
        return _INDEX_COLUMNS[-1].encode() in file.readline(_MAX_HEADER_BYTES)
    return False


def _resolve_names(
    chunks: Iterable[list[StoredEvent]], names: Mapping[str, str], missing_names: dict[str, None]
) -> Iterator[list[StoredEvent]]:
    """Give events the `names` of their recordings. Add those without one to `missing_names`."""
    for chunk in chunks:
        missing_names |= {event.filename: None for event in chunk if event.filename not in names}
        yield [
            StoredEvent(names[event.filename], *event[1:])
            for event in chunk
            if event.filename in names
        ]


def _select_best(events: Iterable[StoredEvent], best: int) -> list[StoredEvent]:
    """Return the `best` highest-scoring events of each class. Ties go to the earlier row."""
    heaps: dict[str, list[tuple[float, int, StoredEvent]]] = defaultdict(list)
    for index, event in enumerate(events):
        if event.score is None:
            raise InputError(
                f"best (--best) needs scores, and the event at {event.onset:g} s of "
                f"{event.filename} has none"
            )
        push = heapq.heappush if len(heaps[event.label]) < best else heapq.heappushpop
        push(heaps[event.label], (event.score, -index, event))
    return [event for heap in heaps.values() for *_, event in heap]


def _select_subtype(path: Path) -> str:
    with suppress(soundfile.LibsndfileError, OSError), path.open("rb") as file:
        return _OUTPUT_SUBTYPES.get(soundfile.info(file).subtype, "FLOAT")
    return "FLOAT"
