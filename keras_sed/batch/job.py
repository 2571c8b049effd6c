"""The unit of batch inference: a `Task` identifies one input, and a `Job` processes it.

Journals and saved scores identify a recording by two strings. A *stamp* hashes four small samples
of the file, so it is cheap enough to compute in every run. A *checksum* covers every byte. Both
read bytes and do not decode them, which would double the run time for compressed audio.
"""

import hashlib
import logging
import os
import re
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO, NamedTuple

from keras_sed.audio import formats
from keras_sed.audio.discovery import LONG_NAME_MARKER, SCORES_SUFFIX
from keras_sed.audio.measurements import measure_events
from keras_sed.audio.metadata import RecordingMetadata, read_metadata
from keras_sed.errors import InputError
from keras_sed.events import Event
from keras_sed.file_utils import MAX_NAME_BYTES, check_output_path
from keras_sed.inference import saving, score_files
from keras_sed.inference.detector import Detector
from keras_sed.inference.loading import (
    add_scoring_threads,
    create_detector,
    pickle_custom_objects,
    register_custom_objects,
)
from keras_sed.inference.score_files import Provenance
from keras_sed.labels.writers import check_distinct_paths, make_relative_path
from keras_sed.types import FloatArray

_STAMP_SAMPLE_BYTES = 4096
_READ_BYTES = 1 << 20
# Containers other than WAV keep the sizes that change with growth within this many bytes.
_HEADER_BYTES = 4096
_MAX_FLAC_FRAME_BYTES = 1 << 16
_FLAC_FRAME_HEADER = re.compile(rb"\xff[\xf8\xf9]")


class Task(NamedTuple):
    """One input file. `stamp` is empty if it is a pipe or cannot be read.

    `scores_path` is where to save its scores. `provenance` is set if the file is saved scores.
    `thread_count` is the number of cores that this task may use.
    """

    name: str
    path: Path
    size: int = 0
    stamp: str = ""
    mtime_ns: int = 0
    ctime_ns: int = 0
    metadata: RecordingMetadata = RecordingMetadata()
    scores_path: Path | None = None
    provenance: Provenance | None = None
    thread_count: int = 1


class Change(Enum):
    """How a file relates to the audio of an earlier result."""

    NONE = auto()
    UPDATED = auto()  # The same recording: it grew, or only its metadata changed.
    REPLACED = auto()
    UNREADABLE = auto()


class LoggedWarning(NamedTuple):
    """A worker's warning. Of those that share a `once_key`, a run logs only the first."""

    message: str
    once_key: str | None


class TaskResult(NamedTuple):
    """A recording's `events` (tags are events of zero length) and `checksum`, or an `error`."""

    task: Task
    events: Sequence[Event] = ()
    checksum: str = ""
    error: str = ""
    warnings: Sequence[LoggedWarning] = ()


class Pool(NamedTuple):
    """A worker pool. The future of a batch whose worker died raises `worker_died_error`."""

    submit: Callable[[list[Task]], Future[list[TaskResult]]]
    get_worker_count: Callable[[], int]
    worker_died_error: type[Exception]


class Job(ABC):
    """The work to do on each recording. It is pickled once for each worker."""

    @property
    def is_single_threaded(self) -> bool:
        """Whether a large job gains from one process per core."""
        return True

    @abstractmethod
    def run_task(
        self, task: Task, report_position: Callable[[float], None] = lambda seconds: None
    ) -> TaskResult:
        """Process `task`. `report_position` receives the seconds of audio processed so far."""

    def run_batch(self, tasks: Sequence[Task]) -> list[TaskResult]:
        """Run `tasks` in a worker. Warnings are returned, because a worker's log is not shown."""
        results, logger = [], logging.getLogger("keras_sed")
        for task in tasks:
            collector = _WarningCollector()
            logger.addHandler(collector)
            try:
                results.append(self.run_task(task)._replace(warnings=collector.warnings))
            finally:
                logger.removeHandler(collector)
        return results


class DetectionJob(Job):
    """Runs a detector, for events or for `tags`. After unpickling, each thread loads its own."""

    def __init__(self, detector: Detector, tags: bool = False, measure: bool = False) -> None:
        self.description, self.files = detector.description, detector.files
        self.channel, self.tags, self.measure = detector.channel, tags, measure
        self.network_id = score_files.compute_network_id(self.description, self.files)
        model_json = saving.serialize_config(self.description, self.files)
        self.model_digest = hashlib.sha256(model_json.encode()).hexdigest()
        self._custom_objects = b""
        self._thread_local = threading.local()
        self._thread_local.detector = detector

    def __getstate__(self) -> dict[str, object]:
        state = {name: value for name, value in vars(self).items() if name != "_thread_local"}
        return state | {"_custom_objects": pickle_custom_objects(self.description, self.files)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _thread_local=threading.local())

    @property
    def cache_key(self) -> str:
        """The result type, and every input that determines it except the audio. It is stored."""
        key = f"{'tags' if self.tags else 'events'} {self.channel} {self.model_digest}"
        key += " measured" if self.measure else ""
        has_strong_classes = len(self.description.weak_classes) < len(self.description.classes)
        # The tags in a format 1 journal have no suffix, and did not follow from events.
        return f"{key} from-events" if self.tags and has_strong_classes else key

    @property
    def is_single_threaded(self) -> bool:
        """TensorFlow already runs a Keras model on all cores."""
        return self.description.runtime in ("tflite", "pretrained")

    def get_detector(self) -> Detector:
        """Return this thread's detector, which is created on first use."""
        if not hasattr(self._thread_local, "detector"):
            register_custom_objects(self._custom_objects)
            detector = create_detector(self.description, self.files)
            self._thread_local.detector = detector.with_channel(self.channel)
        return self._thread_local.detector

    def run_task(
        self, task: Task, report_position: Callable[[float], None] = lambda seconds: None
    ) -> TaskResult:
        """Process `task`. `report_position` receives the seconds of audio scored so far."""
        detector = add_scoring_threads(self.get_detector(), task.thread_count)
        try:
            get_checksum = _start_checksum(task)
            if self.tags:
                tag_scores = detector.tags(task.path)
                events = [Event(0, 0, label, score) for label, score in tag_scores.items()]
                return TaskResult(task, events, get_checksum())

            def wrap_scores(blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
                blocks = _track_position(blocks, detector.hop_seconds, report_position)
                if not task.scores_path:
                    return blocks
                provenance = task.provenance or Provenance(
                    task.stamp, get_checksum(), self.channel, self.network_id, task.metadata
                )
                return score_files.write_blocks(
                    blocks, task.scores_path, self.description, provenance
                )

            events = detector.detect_file(task.path, "", wrap_scores=wrap_scores)
            if self.measure:
                events = measure_events(task.path, events, self.channel)
            return TaskResult(task, events, get_checksum())
        except InputError as error:
            return TaskResult(task, error=str(error))


class _WarningCollector(logging.Handler):
    """Collects the warnings of one task, and not those of a Dask worker's other threads."""

    _current: ContextVar["_WarningCollector"] = ContextVar("warning_collector")

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.warnings: list[LoggedWarning] = []
        self._current.set(self)

    def emit(self, record: logging.LogRecord) -> None:
        if self._current.get(None) is self:
            once_key = getattr(record, "once_key", None)
            self.warnings.append(LoggedWarning(record.getMessage(), once_key))


def plan_tasks(files: Mapping[str, Path], scores_directory: Path | None = None) -> list[Task]:
    """Create a task for each of `files`. Only headers and stamps are read."""
    scores_paths: dict[str, Path] = {}
    if scores_directory:
        check_output_path(scores_directory / SCORES_SUFFIX, is_directory=False, overwrite=True)
        scores_paths = {
            name: scores_directory.absolute() / _get_score_file_name(name) for name in files
        }
        check_distinct_paths(scores_paths)
    return [
        _plan_task(name, path.absolute(), scores_paths.get(name)) for name, path in files.items()
    ]


def compute_stamp(path: Path) -> str:
    """Hash samples of `path`. Recorders on one schedule repeat names, sizes and times."""
    with path.open("rb", buffering=0) as file:
        return _compute_prefix_stamp(file, file.seek(0, os.SEEK_END))


def compute_checksum(path: Path) -> str:
    """Hash all of `path`, in a form that `compare_audio` can test a longer file against."""
    with path.open("rb") as file:
        file_size = file.seek(0, os.SEEK_END)
        wav_layout = _find_wav_samples(file, file_size)
        sample_format, start, end = wav_layout or (b"", *_find_body(file, file_size))
        body_crc = _compute_crc(file, start, end, zlib.crc32(sample_format))
        remainder_crc = _compute_crc(file, end, file_size, _compute_crc(file, 0, start))
    return " ".join(map(str, _Checksum(file_size, start, end - start, body_crc, remainder_crc)))


def compare_audio(path: Path, stamp: str, checksum: str) -> Change:
    """Compare `path` with the audio that had `stamp` and `checksum`.

    `checksum` is empty in format 1 journals and score files, which allows only a test by samples.
    """
    if not stamp:  # The earlier audio came from a pipe.
        return Change.REPLACED
    try:
        if checksum and compute_stamp(path) == stamp and compute_checksum(path) == checksum:
            return Change.NONE
        with path.open("rb") as file:
            is_extension = (
                _is_extension_by_checksum(file, checksum)
                if checksum
                else _is_extension_by_stamp(file, stamp)
            )
    except OSError:
        return Change.UNREADABLE
    return Change.UPDATED if is_extension else Change.REPLACED


def _get_score_file_name(name: str) -> str:
    """Return the relative path of the score file of recording `name`, split if it is too long."""
    path = make_relative_path(name)
    if len(os.fsencode(path.name + SCORES_SUFFIX)) <= MAX_NAME_BYTES:
        return f"{path}{SCORES_SUFFIX}"
    path_text = str(path)
    return f"{path_text[:-8]}{LONG_NAME_MARKER}{path_text[-8:]}{SCORES_SUFFIX}"


def _plan_task(name: str, path: Path, scores_path: Path | None) -> Task:
    with suppress(OSError, InputError):
        if path.is_file():
            status = path.stat()
            provenance = (
                score_files.read_provenance(path) if path.name.endswith(SCORES_SUFFIX) else None
            )
            return Task(
                name,
                path,
                size=status.st_size,
                stamp=compute_stamp(path),
                mtime_ns=status.st_mtime_ns,
                ctime_ns=status.st_ctime_ns,
                metadata=provenance.metadata if provenance else read_metadata(path),
                scores_path=scores_path,
                provenance=provenance,
            )
    return Task(name, path, scores_path=scores_path)  # Running it reports the cause.


def _start_checksum(task: Task) -> Callable[[], str]:
    """Start on the checksum of `task` before its audio is decoded, and return its getter.

    A task with several threads computes it during detection. If the file grows meanwhile, the next
    run still finds that `task.stamp` differs.
    """
    future: Future[str] = Future()

    def set_checksum() -> None:
        try:
            future.set_result(_compute_task_checksum(task))
        except Exception as error:
            future.set_exception(error)

    if task.thread_count > 1:  # A daemon, so that Ctrl-C does not wait for the whole file.
        threading.Thread(target=set_checksum, daemon=True).start()
    else:
        future.set_result(_compute_task_checksum(task))
    return future.result


def _compute_task_checksum(task: Task) -> str:
    """Return the checksum of the audio, which saved scores store. It is empty for a pipe."""
    if task.provenance and task.provenance.checksum:
        return task.provenance.checksum
    try:
        return compute_checksum(task.path) if task.stamp else ""
    except OSError as error:
        raise InputError(f"{task.path}: cannot be read. {error.strerror}") from error


def _track_position(
    blocks: Iterable[FloatArray], hop_seconds: float, report_position: Callable[[float], None]
) -> Iterator[FloatArray]:
    frame_count = 0
    for block in blocks:
        frame_count += len(block)
        report_position(frame_count * hop_seconds)
        yield block


class _Checksum(NamedTuple):
    """The body is the byte range that stays unchanged when the recording grows."""

    file_size: int
    body_start: int
    body_size: int
    body_crc: int
    remainder_crc: int


def _is_extension_by_checksum(file: BinaryIO, checksum: str) -> bool:
    """Return whether `file` contains the whole body of the file that had `checksum`."""
    previous = _Checksum(*map(int, checksum.split()))
    file_size = file.seek(0, os.SEEK_END)
    if wav_layout := _find_wav_samples(file, file_size):
        sample_format, start, end = wav_layout
    elif file_size > previous.file_size:
        sample_format, start, end = b"", previous.body_start, file_size
    else:
        return False
    body_end = start + previous.body_size
    if body_end > end:
        return False
    return _compute_crc(file, start, body_end, zlib.crc32(sample_format)) == previous.body_crc


def _is_extension_by_stamp(file: BinaryIO, stamp: str) -> bool:
    """Test the earlier file's samples, with the header as it is and as it was at that size."""
    previous_size = int(stamp.split()[0])
    if previous_size > file.seek(0, os.SEEK_END):
        return False
    size_fields: list[dict[int, int]] = [{}]
    for name, start, _ in formats.iter_chunks(file):
        if name == b"data" and start <= min(previous_size, _STAMP_SAMPLE_BYTES):
            size_fields.append({4: previous_size - 8, start - 4: previous_size - start})
    return any(
        _compute_prefix_stamp(file, previous_size, fields) == stamp for fields in size_fields
    )


def _compute_prefix_stamp(
    file: BinaryIO, size: int, size_fields: dict[int, int] | None = None
) -> str:
    """Stamp the first `size` bytes, with the 32-bit `size_fields` replaced at their offsets."""

    def read_sample(start: int) -> bytes:
        file.seek(start)
        return file.read(min(size, _STAMP_SAMPLE_BYTES))

    header = bytearray(read_sample(0))
    for offset, value in (size_fields or {}).items():
        header[offset : offset + 4] = (value % 2**32).to_bytes(4, "little")
    digest = hashlib.sha256()
    for sample_index in range(4):
        start = max(size - _STAMP_SAMPLE_BYTES, 0) * sample_index // 3
        sample = header[start:] + read_sample(start)[len(header[start:]) :]
        digest.update(sample)
    return f"{size} {digest.hexdigest()[:16]}"


def _find_wav_samples(file: BinaryIO, file_size: int) -> tuple[bytes, int, int] | None:
    """Return the `fmt ` chunk and the byte range of the samples, or `None` if it is not WAV."""
    sample_format, chunks = b"", formats.iter_chunks(file)
    for name, start, size in chunks:
        if name == b"fmt ":
            sample_format = file.read(min(size, 16))
        elif name == b"data":
            # A header that is still being written understates the size. No chunk follows then.
            end = start + size
            next_name, next_start, next_size = next(chunks, (b"", end, 0))
            is_chunk = next_name.isascii() and next_name.decode().isprintable()
            is_complete = is_chunk and next_start + next_size <= file_size
            return sample_format, start, end if is_complete else file_size
    return None


def _find_body(file: BinaryIO, file_size: int) -> tuple[int, int]:
    """Return the byte range without the header, and without a FLAC file's last frame.

    That frame is re-encoded once it is full.
    """
    start = min(_HEADER_BYTES, file_size // 2)
    file.seek(0)
    if file.read(4) != b"fLaC":
        return start, file_size
    tail_start = file.seek(max(start, file_size - _MAX_FLAC_FRAME_BYTES))
    tail, end = file.read(file_size - tail_start), file_size
    for match in _FLAC_FRAME_HEADER.finditer(tail):
        if _has_flac_header_crc(tail[match.start() : match.start() + 16]):
            end = tail_start + match.start()
    return start, end


def _has_flac_header_crc(header: bytes) -> bool:
    """Return whether `header` starts with a 6 to 16 byte frame header that ends in its CRC-8."""
    crc = 0
    for length, byte in enumerate(header, 1):
        crc ^= byte
        for _ in range(8):
            crc = (crc << 1) ^ (0x107 if crc & 0x80 else 0)
        if length >= 6 and not crc:
            return True
    return False


def _compute_crc(file: BinaryIO, start: int, end: int, crc: int = 0) -> int:
    file.seek(start)
    for position in range(start, end, _READ_BYTES):
        crc = zlib.crc32(file.read(min(_READ_BYTES, end - position)), crc)
    return crc
