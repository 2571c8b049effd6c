"""`detect`: batch inference from recordings to an output, which reuses earlier runs' results."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple, TextIO

from keras_sed.audio import find_audio_files
from keras_sed.audio.metadata import parse_zone
from keras_sed.batch.executors import check_workers, execute_tasks
from keras_sed.batch.job import DetectionJob, Task, TaskResult, plan_tasks
from keras_sed.batch.journal import Journal, RerunPlan, open_journal, plan_rerun
from keras_sed.batch.writers import Writer, is_table_removed, locate_journal, open_writer
from keras_sed.errors import InputError, format_list
from keras_sed.inference import score_files
from keras_sed.inference.class_selection import Threshold
from keras_sed.inference.detector import Detector
from keras_sed.inference.loading import resolve_detector
from keras_sed.labels.writers import (
    RAVEN_SEQUENCE_FORMAT,
    TAG_FORMATS,
    FormatName,
    OutputFormat,
    OutputOptions,
    RecordingEvents,
    select_format,
)
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)


class Summary(NamedTuple):
    """The result of `detect`.

    Attributes:
        recordings: The number of input recordings.
        reused: How many of them had a result from an earlier run.
        events: The number of events, or tags, that were written.
        failures: The error message of each skipped recording, by name.
    """

    recordings: int
    reused: int
    events: int
    failures: dict[str, str]


def detect(
    model: PathLike | Detector,
    audio: PathLike | Sequence[PathLike],
    out: PathLike | TextIO,
    *,
    format: FormatName | None = None,
    classes: str | Sequence[str] = (),
    threshold: Threshold | None = None,
    channel: int | None = None,
    tags: bool = False,
    measure: bool = False,
    scores: PathLike | None = None,
    zone: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    overwrite: bool = False,
) -> Summary:
    """Run batch inference, and write the events. An unreadable recording is logged and skipped.

    Repeating the call resumes it: only recordings that are new, have grown or were not finished
    are processed.

    Args:
        model: A detector, its directory, a server's URL, `yamnet`, or a classifier's `.tflite`.
        audio: Files and directories of audio, or of saved scores.
        out: A path or an open file; for `audacity` and `raven`, a directory. For `raven`, a path
            that ends in `.txt` is one table for all recordings.
        format: `tsv`, `csv`, `jsonl`, `audacity` or `raven`. Default: `csv` or `jsonl` if `out` has
            that suffix, else `tsv`.
        classes: The classes to detect, in any letter case. Default: all.
        threshold: One threshold for every class, from 0 to 1, or a mapping as for
            `Detector.with_threshold`. Default: the calibrated ones.
        channel: Audio channel to use, from 1; 0 for the mean. Default: the training channel.
        tags: List each recording's classes, without their times.
        measure: Add each event's `low_hz`, `high_hz`, `peak_hz` and `snr_db`.
        scores: A directory in which to save the frame scores.
        zone: The UTC offset, such as `+02:00`, of recordings whose start time has no zone.
        workers: The number of cores to use. By default, a large job uses all of them.
        cluster: The address of a Dask scheduler, whose workers process the recordings.
        overwrite: Allow earlier results to be dropped or replaced by those of other audio, and
            saved scores to be replaced by those of another network or channel.

    Returns:
        A named tuple with the counts `recordings`, `reused` and `events`, and `failures`: the error
        message of each skipped recording, by name.

    Raises:
        InputError: If an argument is invalid, or earlier results would be lost without `overwrite`.
        OSError: If the output cannot be written or a server is lost. Finished recordings are kept.

    Example:
        ```python
        summary = keras_sed.detect("model/", "recordings/", "events.tsv")
        print(summary.events, summary.failures)
        ```
    """
    # Check the arguments before the model is loaded.
    destination = Path(out) if isinstance(out, str | os.PathLike) else out
    output_format = _select_output_format(destination, format, tags, scores)
    default_zone = None if zone is None else parse_zone(zone)
    files = find_audio_files(audio)
    journal_path = locate_journal(destination, output_format, len(files))

    # Plan one task for each recording.
    job = DetectionJob(resolve_detector(model, threshold, channel, classes), tags, measure)
    check_workers(job, workers, cluster)
    tasks = plan_tasks(files, Path(scores) if scores else None)
    _check_score_inputs(tasks, job, channel)
    _check_audio_inputs(tasks, job, output_format)
    start_times = resolve_start_times(tasks, default_zone)
    options = _create_output_options(job, start_times)

    with _explain_interruption(destination), open_journal(journal_path) as journal:
        # Compare with earlier runs.
        plan = plan_rerun(journal, tasks, job, is_table=output_format.is_table)
        protected_names = _protect_results(plan, journal, destination, overwrite)
        pending_tasks = _select_pending_tasks(tasks, plan, journal)

        # Detect, store and write, one recording at a time. Then publish the output.
        with (
            open_writer(destination, output_format, options, files, journal) as writer,
            closing(execute_tasks(job, pending_tasks, workers, cluster)) as results,
        ):
            finished_tasks = _store_results(tasks, plan, results, journal, job.cache_key)
            event_count, failures = _write_results(finished_tasks, journal, start_times, writer)
            dropped_names = _check_dropped_recordings(failures, protected_names, output_format)
        journal.delete_entries(dropped_names | (plan.lost_results.keys() - files.keys()))
    return Summary(len(tasks), len(plan.reusable), event_count, failures)


def _select_output_format(
    out: Path | TextIO, name: FormatName | None, tags: bool, scores: PathLike | None
) -> OutputFormat:
    output_format = select_format(out, name)
    if name == "raven" and isinstance(out, Path) and out.suffix == ".txt" and not out.is_dir():
        output_format = RAVEN_SEQUENCE_FORMAT
    if tags and (scores or output_format.suffix not in TAG_FORMATS):
        raise InputError("tags (--tags) writes a tsv or csv table, and saves no scores")
    return TAG_FORMATS[output_format.suffix] if tags else output_format


def _check_score_inputs(tasks: list[Task], job: DetectionJob, channel: int | None) -> None:
    """Check the tasks whose input is a score file against `job` and `channel`, before any runs.

    Raise `InputError` at the first mismatch. Warn about files that do not record their network.
    """
    provenances = {task.path: task.provenance for task in tasks if task.provenance}
    for path, provenance in provenances.items():
        if job.tags and job.description.weak_classes:
            raise InputError(
                f"{path} holds frame scores, and the tags of this model's weakly labelled classes "
                "do not follow from those. For tags (--tags), give the audio"
            )
        if channel and channel != provenance.channel:
            raise InputError(f"{path}: saved scores have no channels to choose from")
        score_files.check_network(path, provenance, job.network_id)
    unidentified_paths = [path for path in provenances if not provenances[path].network]
    if unidentified_paths:
        logger.warning(
            "%d score files, such as %s, do not record their network, so only their classes and "
            "hop were checked against this model",
            len(unidentified_paths),
            unidentified_paths[0],
        )


def _check_audio_inputs(tasks: list[Task], job: DetectionJob, output_format: OutputFormat) -> None:
    """Raise if the output needs to read the audio again, and an input is scores or a pipe."""
    if job.measure and job.tags:
        raise InputError("measure (--measure) needs the times of events, which tags (--tags) omits")
    if job.measure or output_format is RAVEN_SEQUENCE_FORMAT:
        option = "measure (--measure)" if job.measure else "one Raven table for all recordings"
        for task in tasks:
            if task.provenance or task.path.is_fifo():
                raise InputError(f"{option} needs audio files; got scores or a pipe: {task.path}")


def resolve_start_times(tasks: list[Task], default_zone: timezone | None) -> dict[str, datetime]:
    """Return the start times that have a zone, their own or `default_zone`. Report the others."""
    start_times: dict[str, datetime] = {}
    undated_names, zoneless_names, zone_overrides, conflicts = [], [], [], []
    for task in tasks:
        start = task.metadata.start
        if task.metadata.conflict:
            conflicts.append(f"{task.name}: {task.metadata.conflict}")
        if start is None:
            undated_names.append(task.name)
        elif start.tzinfo is None and default_zone is None:
            zoneless_names.append(task.name)
        else:
            start_times[task.name] = start.replace(tzinfo=start.tzinfo or default_zone)
            if default_zone and start_times[task.name].utcoffset() != default_zone.utcoffset(None):
                zone_overrides.append(f"{task.name}: {start.isoformat()}")

    _warn_about_recordings(
        "The name and the header of {count} recordings disagree on the start time:", conflicts
    )
    _warn_about_recordings(
        "{count} recordings state their own zone, which overrides zone (--zone):", zone_overrides
    )
    _warn_about_recordings(
        "{count} recordings have a time but no zone. For clock times, set zone to the "
        "recorder's offset from UTC, as in --zone +02:00:",
        zoneless_names,
    )
    if default_zone:
        _warn_about_recordings(
            "zone (--zone) was given, but no start time was found in the header or name of "
            "{count} recordings, so they have no clock times:",
            undated_names,
        )
    return start_times


def _warn_about_recordings(message: str, lines: list[str]) -> None:
    """Log `message`, with `{count}` filled in, and the first few of `lines`, if there are any."""
    if lines:
        logger.warning("%s%s", message.format(count=len(lines)), format_list(lines, max_count=5))


def _create_output_options(job: DetectionJob, start_times: Mapping[str, datetime]) -> OutputOptions:
    nyquist_hz = job.description.front_end.sample_rate / 2
    return OutputOptions(
        has_clock_times=bool(start_times), default_high_hz=nyquist_hz, has_measurements=job.measure
    )


def _protect_results(
    plan: RerunPlan, journal: Journal, out: Path | TextIO, overwrite: bool
) -> set[str]:
    """Raise if `plan` loses results. Return the recordings that the output must still hold."""
    if overwrite:
        return set()
    if is_table_removed(out, journal):
        _check_no_loss(plan.lost_scores)
        journal.delete_entries(plan.lost_results)
        return set()
    _check_no_loss(plan.lost_results | plan.lost_scores)
    return set(journal.read_entries())


def _check_dropped_recordings(
    failures: Mapping[str, str], protected_names: set[str], output_format: OutputFormat
) -> set[str]:
    """Return the failed recordings that the output no longer holds. Raise if one is protected."""
    dropped_names = set(failures) if output_format.is_table else set()
    _check_no_loss(dict.fromkeys(dropped_names & protected_names, "can no longer be read"))
    return dropped_names


def _check_no_loss(reasons: Mapping[str, str]) -> None:
    """Raise `InputError` unless `reasons`, which explains each result to be lost, is empty."""
    if reasons:
        lines = (f"{name} {reason}" for name, reason in reasons.items())
        raise InputError(
            "this run would drop or replace these earlier results. Choose another output, or "
            f"pass overwrite=True (--overwrite):{format_list(lines, max_count=5)}"
        )


def _select_pending_tasks(tasks: list[Task], plan: RerunPlan, journal: Journal) -> list[Task]:
    """Return the tasks that have no reusable result, and log how many are reused or repeated."""
    pending_tasks = [task for task in tasks if task.name not in plan.reusable]
    if plan.reusable:
        logger.info(
            "%d of %d recordings were finished in an earlier run", len(plan.reusable), len(tasks)
        )
    if stale_names := journal.read_entries().keys() & {task.name for task in pending_tasks}:
        logger.info(
            "%d recordings are processed again: their audio, the model or an option changed",
            len(stale_names),
        )
    return pending_tasks


def _store_results(
    tasks: list[Task],
    plan: RerunPlan,
    results: Iterator[TaskResult],
    journal: Journal,
    cache_key: str,
) -> Iterator[tuple[Task, str]]:
    """Store `results` as they arrive. Yield each of `tasks`, in order, with its error or ""."""
    errors = dict.fromkeys(plan.reusable, "")
    for task in tasks:
        while task.name not in errors:
            result = next(results)
            errors[result.task.name] = result.error
            if not result.error:
                journal.store_result(result, cache_key)
        yield task, errors.pop(task.name)


def _write_results(
    finished_tasks: Iterator[tuple[Task, str]],
    journal: Journal,
    start_times: Mapping[str, datetime],
    writer: Writer,
) -> tuple[int, dict[str, str]]:
    """Return the number of events written, and the error of each recording that failed."""
    event_count, failures = 0, {}
    for task, error in finished_tasks:
        try:
            if error:
                raise InputError(error)
            events = journal.read_events(task.name)
            writer(
                RecordingEvents(
                    task.name, events, start_times.get(task.name), task.metadata.time_expansion
                )
            )
            event_count += len(events)
        except InputError as failure:
            failures[task.name] = str(failure)
            logger.error("Skipped %s", failure)
    return event_count, failures


@contextmanager
def _explain_interruption(out: Path | TextIO) -> Iterator[None]:
    """Add to the error of a full disk or a lost server that the run can be resumed."""
    try:
        yield
    except OSError as error:
        if not isinstance(out, Path):
            raise
        raise OSError(
            f"{out} is not finished: {error}. Finished recordings are kept: repeat the command "
            "to resume"
        ) from error
