"""The index of an archive: one file of segments, and optionally embeddings, for each recording.

An entry is a line that identifies its audio, a sequence of blocks, and an end marker. Workers write
entries directly and rename them into place, so an interrupted run resumes, and concurrent runs can
share a directory. An entry whose identity or end marker is wrong is stale, and is written again.
"""

import hashlib
import logging
import os
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_sed.audio import read_file_blocks, read_sample_rate
from keras_sed.audio.io import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from keras_sed.batch.executors import check_workers, execute_tasks
from keras_sed.batch.job import Job, Task, TaskResult
from keras_sed.errors import InputError
from keras_sed.file_utils import check_output_path, create_directory
from keras_sed.searching.descriptors import SEGMENT_DTYPE
from keras_sed.searching.embeddings import Embedder, load_embedder
from keras_sed.searching.segments import Segmenter
from keras_sed.types import FloatArray, PathLike

logger = logging.getLogger(__name__)

FORMAT = 2
_BLOCK_HEADER = struct.Struct("<qq")  # The numbers of segments and of embeddings.
_END_MARKER = _BLOCK_HEADER.pack(-1, -1)
_MAX_AUDIBLE_RATE, _MAX_AUDIBLE_FILE_RATE = 32_000, 96_000
_RATE_SAMPLE_COUNT = 9
# The default directory is pruned to this size. Entries used within this time are kept even so,
# because another run may be reading them.
_MAX_CACHE_BYTES = 2 * 10**9
_MIN_RETENTION_SECONDS = 24 * 3600


class Block(NamedTuple):
    """Consecutive `segments` of one recording, and the `embeddings` that they refer to."""

    segments: NDArray[np.void]
    embeddings: FloatArray


class Index(Job):
    """The entries in `directory` for one sample rate, channel and pretrained model.

    With `max_bytes`, `update` deletes the least recently used entries beyond that size.
    """

    def __init__(
        self,
        directory: Path,
        sample_rate: int,
        channel: int,
        embedder: Embedder | None,
        max_bytes: int | None = None,
    ) -> None:
        self.segmenter, self.channel, self.embedder = Segmenter(sample_rate), channel, embedder
        self.directory, self._max_bytes = directory, max_bytes
        self._settings = f"{FORMAT} {sample_rate} {channel} {embedder.key if embedder else ''}"

    def is_complete(self, tasks: Iterable[Task]) -> bool:
        """Return whether `update` would have nothing to index."""
        return all(map(self._is_current, tasks))

    def update(
        self, tasks: Sequence[Task], workers: int | None, cluster: str | None
    ) -> tuple[int, dict[str, str]]:
        """Index the new and changed `tasks`. Return the number reused, and the errors by name."""
        check_workers(self, workers, cluster)
        pending_tasks = [task for task in tasks if not self._is_current(task)]
        if pending_tasks:
            check_output_path(self.directory / "entry", is_directory=False, overwrite=True)
            create_directory(self.directory)
            logger.info(
                "Indexing %d of %d recordings in %s", len(pending_tasks), len(tasks), self.directory
            )
        if stale_count := sum(self._locate_entry(task).exists() for task in pending_tasks):
            logger.info("The index of %d recordings is stale, and is rebuilt", stale_count)
        failures: dict[str, str] = {}
        with closing(execute_tasks(self, pending_tasks, workers, cluster)) as results:
            for result in results:
                if result.error:
                    logger.error("Skipped %s", failures.setdefault(result.task.name, result.error))
        if self._max_bytes is not None:
            self._prune_entries(tasks, self._max_bytes)
        return len(tasks) - len(pending_tasks), failures

    def run_task(
        self, task: Task, report_position: Callable[[float], None] = lambda seconds: None
    ) -> TaskResult:
        """Write the entry of `task`. It is a cache, so it is not synced to disk."""
        path = self._locate_entry(task)
        partial_path = path.with_suffix(f".{os.urandom(4).hex()}.partial")
        try:
            if task.path.is_fifo():
                raise InputError(f"{task.path}: is a pipe, and only files can be indexed")
            with partial_path.open("wb") as file:
                file.write(_format_identity(task))
                for segments, embeddings in self._compute_blocks(task.path, report_position):
                    file.write(_BLOCK_HEADER.pack(len(segments), len(embeddings)))
                    file.write(segments.tobytes() + embeddings.astype("<f2").tobytes())
                file.write(_END_MARKER)
            partial_path.replace(path)
        except InputError as error:
            return TaskResult(task, error=str(error))
        finally:
            partial_path.unlink(missing_ok=True)
        return TaskResult(task)

    def read_blocks(self, task: Task) -> Iterator[Block]:
        """Yield the blocks of `task`, which `update` has indexed. None is empty."""
        path, width = self._locate_entry(task), self.embedder.size if self.embedder else 0
        try:
            with path.open("rb") as file:
                file.readline()
                while (header := file.read(_BLOCK_HEADER.size)) != _END_MARKER:
                    segment_count, window_count = _BLOCK_HEADER.unpack(header)
                    segment_bytes = file.read(segment_count * SEGMENT_DTYPE.itemsize)
                    embeddings = np.frombuffer(file.read(2 * window_count * width), "<f2")
                    yield Block(
                        np.frombuffer(segment_bytes, SEGMENT_DTYPE, segment_count),
                        embeddings.reshape(window_count, width).astype(np.float32),
                    )
        except (FileNotFoundError, ValueError, OverflowError, MemoryError, struct.error) as error:
            path.unlink(missing_ok=True)
            raise InputError(
                f"the index of {task.path} is damaged or missing: {path}. Repeat the command to "
                "rebuild it. With cluster (--cluster), all workers must share index (--index)"
            ) from error

    def _compute_blocks(
        self, path: Path, report_position: Callable[[float], None]
    ) -> Iterator[Block]:
        audio = read_file_blocks(path, self.segmenter.sample_rate, channel=self.channel)
        for segments, end in self.segmenter.find_segments(audio):
            report_position(end)
            if not len(segments):
                continue
            embeddings = np.zeros((0, 0), np.float32)
            if self.embedder:
                embeddings, segments["window"] = self.embedder.embed_segments(
                    path, self.channel, segments, end
                )
            yield Block(segments, embeddings)

    def _prune_entries(self, used_tasks: Sequence[Task], max_bytes: int) -> None:
        """Record the use of `used_tasks` as a modification time, and delete the oldest entries."""
        for task in used_tasks:
            with suppress(OSError):
                os.utime(self._locate_entry(task))
        entries = []
        for path in (*self.directory.glob("*.segments"), *self.directory.glob("*.partial")):
            with suppress(OSError):  # Another run may have deleted or renamed it.
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        total_bytes, max_mtime = 0, time.time() - _MIN_RETENTION_SECONDS
        for mtime, byte_count, path in sorted(entries, reverse=True):
            total_bytes += byte_count
            if total_bytes > max_bytes and mtime < max_mtime:
                with suppress(OSError):
                    path.unlink()

    def _locate_entry(self, task: Task) -> Path:
        key = self._settings.encode() + os.fsencode(os.path.normpath(task.path))
        return self.directory / f"{hashlib.sha256(key).hexdigest()[:32]}.segments"

    def _is_current(self, task: Task) -> bool:
        identity = _format_identity(task)
        with suppress(OSError), self._locate_entry(task).open("rb") as file:
            if task.stamp and file.read(len(identity)) == identity:
                file.seek(-len(_END_MARKER), os.SEEK_END)
                return file.read() == _END_MARKER
        return False


def open_index(
    directory: PathLike | None,
    tasks: Sequence[Task],
    sample_rate: int | None,
    channel: int | None,
    pretrained: PathLike | None,
) -> Index:
    """Resolve the defaults of the arguments that `search` and `discover` share."""
    if sample_rate is None:
        sample_rate = _choose_sample_rate(task.path for task in tasks if task.stamp)
    elif not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise InputError(
            f"sample_rate (--sample-rate) must be {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz; "
            f"got {sample_rate}"
        )
    max_bytes = _MAX_CACHE_BYTES if directory is None else None
    if directory is None:
        import platformdirs

        directory = platformdirs.user_cache_path("keras-sed") / "index"
    embedder = None if pretrained is None else load_embedder(pretrained)
    return Index(Path(directory).absolute(), sample_rate, channel or 0, embedder, max_bytes)


def _choose_sample_rate(paths: Iterable[Path]) -> int:
    """Return the commonest rate of a sample of `paths`. Only ultrasound keeps one over 32 kHz."""
    rates: Counter[int] = Counter()
    all_paths = list(paths)
    for path in all_paths[:: len(all_paths) // _RATE_SAMPLE_COUNT or 1]:
        with suppress(InputError):
            rate = min(max(read_sample_rate(path), MIN_SAMPLE_RATE), MAX_SAMPLE_RATE)
            rates[rate if rate > _MAX_AUDIBLE_FILE_RATE else min(rate, _MAX_AUDIBLE_RATE)] += 1
    return max(rates, key=rates.__getitem__, default=_MAX_AUDIBLE_RATE)


def _format_identity(task: Task) -> bytes:
    return f"{task.stamp} {task.mtime_ns} {task.ctime_ns}\n".encode()
