"""Writes a run's events to a stream, to one table, or to one label file per recording."""

import hashlib
import logging
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TextIO, TypeAlias

from keras_sed.audio.io import count_samples
from keras_sed.batch.journal import Journal
from keras_sed.errors import InputError
from keras_sed.file_utils import (
    MAX_NAME_BYTES,
    SYNC_THREAD_COUNT,
    check_output_path,
    sync_path,
    write_atomically,
)
from keras_sed.inference.saving import hash_file
from keras_sed.labels.writers import (
    JOURNAL_FILENAME,
    RAVEN_SEQUENCE_FORMAT,
    OutputFormat,
    OutputOptions,
    RecordingEvents,
    SequencePosition,
    assign_label_paths,
)

logger = logging.getLogger(__name__)

Writer: TypeAlias = Callable[[RecordingEvents], None]
_TABLE_NAME = "table"


def locate_journal(
    out: Path | TextIO, output_format: OutputFormat, recording_count: int
) -> Path | None:
    """Return the path of the journal of `out`. Raise if `out` could not be written."""
    if not isinstance(out, Path):
        if not output_format.is_table and recording_count > 1:
            raise InputError(
                "this format has a file for each recording: out (--out) must be a directory"
            )
        return None
    if not output_format.is_table:
        check_output_path(out / JOURNAL_FILENAME, is_directory=False, overwrite=True)
        return out / JOURNAL_FILENAME
    table_path = out.resolve()
    journal_path = table_path.parent / f".{table_path.name}.journal"
    for path in (out, _get_partial_path(table_path)):
        check_output_path(path, is_directory=False, overwrite=journal_path.exists() or None)
    return journal_path


def is_table_removed(out: Path | TextIO, journal: Journal) -> bool:
    """Return whether a finished table was moved or deleted, and no later run was interrupted.

    The journal's entries are then only a cache. After an interrupted run, they are the only copy.
    """
    if not isinstance(out, Path) or out.exists():
        return False
    return journal.has_outputs() and not _get_partial_path(out.resolve()).exists()


def open_writer(
    out: Path | TextIO,
    output_format: OutputFormat,
    options: OutputOptions,
    files: Mapping[str, Path],
    journal: Journal,
) -> AbstractContextManager[Writer]:
    """Open `out` for the recordings `files`. A table is published only if the block succeeds."""
    if not isinstance(out, Path):
        return _open_stream(out, output_format, options)
    if output_format is RAVEN_SEQUENCE_FORMAT:
        return _add_positions(_open_table(out.resolve(), output_format, options, journal), files)
    if output_format.is_table:
        return _open_table(out.resolve(), output_format, options, journal)
    return _open_directory(out, output_format, options, files, journal)


@contextmanager
def _add_positions(
    table: AbstractContextManager[Writer], files: Mapping[str, Path]
) -> Iterator[Writer]:
    """Lay the recordings end to end, as Raven does with a sequence of files."""
    start_seconds, row_count = 0.0, 0

    def write_recording(recording: RecordingEvents) -> None:
        nonlocal start_seconds, row_count
        path = Path(os.path.abspath(files[recording.name]))  # noqa: PTH100 - keeps links' names.
        sample_count, sample_rate = count_samples(path)
        position = SequencePosition(path, start_seconds, sample_count / sample_rate, row_count + 1)
        write_rows(recording._replace(position=position))
        start_seconds = round(start_seconds + position.duration_seconds, 6)
        row_count += max(len(recording.events), 1)

    with table as write_rows:
        yield write_recording


@contextmanager
def _open_stream(
    file: TextIO, output_format: OutputFormat, options: OutputOptions
) -> Iterator[Writer]:
    def write_recording(recording: RecordingEvents) -> None:
        file.write(output_format.format_rows(recording, options))
        file.flush()

    file.write(output_format.format_header(options))
    yield write_recording
    file.flush()


@contextmanager
def _open_table(
    path: Path, output_format: OutputFormat, options: OutputOptions, journal: Journal
) -> Iterator[Writer]:
    """Write rows to a `.partial` file, so that the table at `path` is always complete."""

    def check_unedited() -> None:
        if not journal.can_replace(path, _TABLE_NAME):
            raise InputError(
                f"{path} was edited since detect wrote it, so it is not replaced. "
                "Move it away, or choose another out (--out)"
            )

    check_unedited()
    partial_path = _get_partial_path(path)
    with (
        partial_path.open("w", encoding=output_format.encoding, newline="") as file,
        _open_stream(file, output_format, options) as write_recording,
    ):
        yield write_recording
    sync_path(partial_path)
    check_unedited()
    journal.register_output(hash_file(partial_path), _TABLE_NAME)
    journal.sync_to_disk()  # A table that the journal does not list counts as edited.
    partial_path.replace(path)
    sync_path(path.parent)


@contextmanager
def _open_directory(
    directory: Path,
    output_format: OutputFormat,
    options: OutputOptions,
    recording_names: Collection[str],
    journal: Journal,
) -> Iterator[Writer]:
    """Write label files in threads, and sync all of them before the block exits."""
    pending_writes: deque[Future[None]] = deque()
    # Recordings of earlier runs are included, so that a new one never takes their label file.
    relative_paths = assign_label_paths({*recording_names, *journal.read_entries()}, output_format)

    def write_recording(recording: RecordingEvents) -> None:
        relative_path = relative_paths[recording.name]
        if len(os.fsencode(relative_path.name)) > MAX_NAME_BYTES:
            raise InputError(
                f"{recording.name}: the name of its label file would exceed {MAX_NAME_BYTES} "
                "bytes. Shorten it, or write a table"
            )
        path, output_name = directory / relative_path, relative_path.as_posix()
        text = output_format.format_header(options) + output_format.format_rows(recording, options)
        content = text.encode(output_format.encoding)
        if not journal.can_replace(path, output_name):
            logger.warning("%s is kept, as it was edited or detect did not write it", path)
        elif not path.exists() or path.read_bytes() != content:
            check_output_path(path, is_directory=False, overwrite=True)
            journal.register_output(hashlib.sha256(content).hexdigest(), output_name)
            pending_writes.append(executor.submit(_write_file, path, content))
            if len(pending_writes) > SYNC_THREAD_COUNT:
                pending_writes.popleft().result()

    with ThreadPoolExecutor(SYNC_THREAD_COUNT) as executor:
        yield write_recording
        for future in pending_writes:
            future.result()
    journal.sync_to_disk()


def _write_file(path: Path, content: bytes) -> None:
    with write_atomically(path, is_directory=False, overwrite=True) as temporary_path:
        temporary_path.write_bytes(content)


def _get_partial_path(table_path: Path) -> Path:
    return table_path.with_name(f"{table_path.name}.partial")
