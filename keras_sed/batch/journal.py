"""The journal of finished recordings and written outputs, and the plan for resuming from it.

The journal is a SQLite file, which is also the lock on its output.
"""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from keras_sed.batch.job import Change, DetectionJob, Task, TaskResult, compare_audio
from keras_sed.errors import InputError
from keras_sed.events import MEASUREMENT_COLUMNS, Event
from keras_sed.file_utils import create_directory
from keras_sed.inference import score_files
from keras_sed.inference.saving import hash_file

# An exclusive lock lasts until the process ends, however it ends, and needs no shared memory.
_PRAGMAS = "PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;"
# The script at index `n` migrates format `n` to format `n + 1`. An empty database has format 0.
_MIGRATIONS = (
    """
    CREATE TABLE finished (name PRIMARY KEY, path, stamp, changed, job, scores, events);
    CREATE TABLE written (name, sha256, PRIMARY KEY (name, sha256));
    """,
    """
    ALTER TABLE finished ADD COLUMN checksum DEFAULT '';
    ALTER TABLE finished ADD COLUMN ctime;
    """,
)
FORMAT = len(_MIGRATIONS)


class JournalEntry(NamedTuple):
    """The audio and job of a stored result. Format 1 has no `checksum` and no `ctime_ns`."""

    stamp: str
    checksum: str
    mtime_ns: int
    ctime_ns: int | None
    cache_key: str
    scores_path: str
    has_events: bool


class Journal:
    """Each recording's stored events, and the digest of each output file. See `open_journal`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def read_entries(self) -> dict[str, JournalEntry]:
        """Return the entry of each finished recording, by name."""
        rows = self._execute(
            "SELECT name, stamp, checksum, changed, ctime, job, scores, events != '[]' "
            "FROM finished"
        )
        entries = {}
        for name, stamp, checksum, mtime_ns, ctime_ns, cache_key, scores_path, has_events in rows:
            entries[os.fsdecode(name)] = JournalEntry(
                stamp, checksum, mtime_ns, ctime_ns, cache_key, os.fsdecode(scores_path), has_events
            )
        return entries

    def read_events(self, name: str) -> list[Event]:
        (events_json,) = self._execute(
            "SELECT events FROM finished WHERE name = ?", name
        ).fetchone()
        return [_decode_event(*row) for row in json.loads(events_json)]

    def store_result(self, result: TaskResult, cache_key: str) -> None:
        task = result.task
        rows = list(map(_encode_event, result.events))
        self._execute(
            "REPLACE INTO finished VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            task.name,
            str(task.path),
            task.stamp,
            task.mtime_ns,
            cache_key,
            str(task.scores_path),
            json.dumps(rows),
            result.checksum,
            task.ctime_ns,
        )

    def update_file_times(self, task: Task) -> None:
        """Record that the audio was verified at these times, so that it is not hashed again."""
        query = "UPDATE finished SET changed = ?, ctime = ? WHERE name = ?"
        self._execute(query, task.mtime_ns, task.ctime_ns, task.name)

    def delete_entries(self, names: Iterable[str]) -> None:
        for name in names:
            self._execute("DELETE FROM finished WHERE name = ?", name)

    def has_outputs(self) -> bool:
        return self._execute("SELECT 1 FROM written").fetchone() is not None

    def can_replace(self, path: Path, name: str) -> bool:
        """Return whether the output `name` at `path` is absent, or exactly as a run wrote it."""
        if not path.is_file():
            return not path.exists()
        query = "SELECT 1 FROM written WHERE name = ? AND sha256 = ?"
        return self._execute(query, name, hash_file(path)).fetchone() is not None

    def register_output(self, sha256: str, name: str) -> None:
        """Record the digest of what is about to become the output `name`."""
        self._execute("REPLACE INTO written VALUES (?, ?)", name, sha256)

    def sync_to_disk(self) -> None:
        """Make all writes survive a power cut. They already survive a killed process."""
        self._execute("PRAGMA wal_checkpoint")

    def _execute(self, query: str, *parameters: object) -> sqlite3.Cursor:
        return self._database.execute(query, [_encode_parameter(value) for value in parameters])


@contextmanager
def open_journal(path: Path | None) -> Iterator[Journal]:
    """Open, lock and migrate the journal at `path`. If it is `None`, the journal is temporary."""
    if path:
        create_directory(path.parent)
    try:
        with closing(sqlite3.connect(path or "", timeout=0, isolation_level=None)) as database:
            database.executescript(_PRAGMAS)
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise InputError(f"{path} is from a later release. Upgrade keras-sed")
            migration = "".join(_MIGRATIONS[version:])
            database.executescript(
                f"BEGIN EXCLUSIVE; {migration} PRAGMA user_version={FORMAT}; COMMIT;"
            )
            yield Journal(database)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            raise InputError(f"another run is writing this output, and holds {path}") from error
        raise OSError(f"cannot write {path or 'a temporary file'}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"{path} is damaged. Delete it to process every recording again: {error}"
        ) from error


class RerunPlan(NamedTuple):
    """The recordings whose results are `reusable`, and what a run would lose, each with a reason.

    `lost_results` is keyed by recording name, and `lost_scores` by the path of a score file.
    """

    reusable: set[str]
    lost_results: dict[str, str]
    lost_scores: dict[str, str]


def plan_rerun(
    journal: Journal, tasks: Sequence[Task], job: DetectionJob, *, is_table: bool
) -> RerunPlan:
    """Compare `tasks` with the journal's entries and with existing score files.

    A result may be replaced by one of the same kind (events or tags) for the same recording,
    whatever the model or options. Scores may be replaced only by those of the same network and
    channel. A table holds only the recordings of its last run.
    """
    entries, plan = journal.read_entries(), RerunPlan(set(), {}, {})
    for task in tasks:
        entry = entries.pop(task.name, None)
        change = _compare_with_entry(task, entry) if entry else Change.REPLACED
        if entry and (reason := _explain_result_loss(entry, change, job, is_table)):
            plan.lost_results[task.name] = reason
        if entry and change is Change.NONE and _is_reusable(task, entry, job):
            plan.reusable.add(task.name)
            if entry.checksum and not _has_same_times(task, entry):
                journal.update_file_times(task)
        elif reason := _explain_scores_loss(task, entry, change, job):
            plan.lost_scores[str(task.scores_path)] = reason
    if is_table:
        plan.lost_results.update(dict.fromkeys(entries, "is not among the inputs"))
    return plan


def _has_same_times(task: Task, entry: JournalEntry) -> bool:
    """Compare both file times, because a copy can preserve `mtime_ns` but not `ctime_ns`."""
    return entry.mtime_ns == task.mtime_ns and entry.ctime_ns in (None, task.ctime_ns)


def _compare_with_entry(task: Task, entry: JournalEntry) -> Change:
    if task.stamp and task.stamp == entry.stamp and _has_same_times(task, entry):
        return Change.NONE
    return _compare_task(task, entry.stamp, entry.checksum)


def _compare_task(task: Task, stamp: str, checksum: str) -> Change:
    """Compare the input of `task`, audio or saved scores, with the audio of an earlier result."""
    if not task.stamp:
        is_pipe = task.path.exists() and not task.path.is_file()
        return Change.REPLACED if is_pipe or not stamp else Change.UNREADABLE
    if provenance := task.provenance:
        has_checksums = provenance.checksum and checksum
        is_same_audio = (
            provenance.checksum == checksum if has_checksums else provenance.stamp == stamp
        )
        if is_same_audio:
            return Change.UPDATED
    return compare_audio(task.path, stamp, checksum)


def _explain_result_loss(
    entry: JournalEntry, change: Change, job: DetectionJob, is_table: bool
) -> str:
    """Return why this run would lose the result in `entry`, or "" if it would not."""
    if change is Change.REPLACED:
        return "now contains different audio"
    if change is Change.UNREADABLE and is_table:
        return "can no longer be read"
    stored_kind, kind = entry.cache_key.split()[0], job.cache_key.split()[0]
    return f"has {stored_kind}, and this run writes {kind}" if stored_kind != kind else ""


def _is_reusable(task: Task, entry: JournalEntry, job: DetectionJob) -> bool:
    """Return whether `job` would reproduce the stored result and scores of unchanged audio."""
    if entry.cache_key != job.cache_key or _is_cancellation_possible(task, entry, job):
        return False
    if task.scores_path is None:
        return True
    with suppress(InputError):
        provenance = score_files.read_provenance(task.scores_path)
        return (
            entry.scores_path == str(task.scores_path)
            and provenance.stamp == (task.provenance or task).stamp
            and provenance.checksum in ("", entry.checksum)
            and provenance.network in ("", job.network_id)
            and provenance.channel in (None, job.channel)
        )
    return False


def _is_cancellation_possible(task: Task, entry: JournalEntry, job: DetectionJob) -> bool:
    """Detect an empty format 1 result: it used the plain channel mean, which can cancel out."""
    if entry.checksum or entry.has_events or job.channel:
        return False
    return _count_channels(task.path) > 1


def _count_channels(path: Path) -> int:
    """Return the number of channels, or 0 if libsndfile cannot read the header."""
    with suppress(soundfile.LibsndfileError, OSError), path.open("rb") as file:
        return int(soundfile.info(file).channels)
    return 0


def _explain_scores_loss(
    task: Task, entry: JournalEntry | None, change: Change, job: DetectionJob
) -> str:
    """Return why this run would lose the scores at `task.scores_path`, or "" if it would not."""
    if not (task.scores_path and task.scores_path.exists()):
        return ""
    try:
        provenance = score_files.read_provenance(task.scores_path)
    except InputError:
        return "cannot be read as saved scores"
    if not entry or (provenance.stamp, provenance.checksum) != (entry.stamp, entry.checksum):
        change = _compare_task(task, provenance.stamp, provenance.checksum)
    if change is Change.UNREADABLE:  # The task fails before it writes scores.
        return ""
    if change is Change.REPLACED:
        return "holds the scores of other audio"
    is_journaled = entry is not None and entry.scores_path == str(task.scores_path)
    channel = provenance.channel
    if channel is None and entry and is_journaled:  # Format 1 has it only in the journal.
        channel = int(entry.cache_key.split()[1])
    source_channel = task.provenance.channel if task.provenance else None
    new_channel = job.channel if source_channel is None else source_channel
    if channel not in (None, new_channel) and _count_channels(task.path) != 1:
        return f"holds the scores of --channel {channel}"
    if provenance.network:
        is_same_network = provenance.network == job.network_id
    elif entry and is_journaled and job.model_digest in entry.cache_key:
        is_same_network = True
    else:
        is_same_network = _can_reproduce_scores(job, task.path, task.scores_path)
    return "" if is_same_network else "holds the scores of another model"


def _can_reproduce_scores(job: DetectionJob, audio_path: Path, scores_path: Path) -> bool:
    """Identify the network of a format 1 score file, by scoring the start of its audio again."""
    with suppress(InputError):
        empty_block = np.zeros((0, len(job.description.classes)), np.float32)
        saved_scores = next(
            score_files.read_blocks(scores_path, job.description, job.files), empty_block
        )
        new_scores = next(job.get_detector().score_blocks(audio_path), empty_block)
        frame_count = min(len(saved_scores), len(new_scores))
        return np.allclose(
            saved_scores[:frame_count], new_scores[:frame_count], rtol=1e-3, atol=1e-6
        )
    return False


def _encode_event(event: Event) -> list[object]:
    """Return the onset, offset, label and score, and then the measurements if there are any."""
    row: list[object] = [event.onset, event.offset, event.label, event.score]
    if event.peak_hz is not None:
        row.append({name: getattr(event, name) for name in MEASUREMENT_COLUMNS})
    return row


def _decode_event(
    onset: float, offset: float, label: str, score: float, measurements: Any = None
) -> Event:
    return Event(onset, offset, label, score, **(measurements or {}))


def _encode_parameter(value: object) -> object:
    """Encode a file name that is not valid UTF-8 as a blob, which SQLite text cannot hold."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            return os.fsencode(value)
    return value
