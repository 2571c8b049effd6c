"""`search`: ranking the sounds of an archive by their similarity to examples."""

import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TextIO

from keras_sed.audio import find_audio_files
from keras_sed.audio.metadata import parse_zone
from keras_sed.batch.job import Task, plan_tasks
from keras_sed.batch.runner import resolve_start_times
from keras_sed.errors import InputError
from keras_sed.events import Event, EventTable
from keras_sed.file_utils import check_output_path, write_atomically
from keras_sed.labels.writers import OutputFormat, OutputOptions, RecordingEvents, select_format
from keras_sed.searching.examples import (
    check_examples,
    create_queries,
    find_examples,
    select_examples,
)
from keras_sed.searching.index import open_index
from keras_sed.searching.noise import fit_floor_prior
from keras_sed.searching.ranking import rank_segments, sample_cohort
from keras_sed.types import PathLike


class SearchResult(NamedTuple):
    """The result of `search`.

    Attributes:
        events: The events, from the highest score to the lowest.
        recordings: The number of input recordings.
        reused: How many of them were already in the index.
        failures: The error message of each skipped recording, by name.
    """

    events: EventTable
    recordings: int
    reused: int
    failures: dict[str, str]


def search(
    examples: PathLike,
    audio: PathLike | Sequence[PathLike],
    out: PathLike | TextIO | None = None,
    *,
    pretrained: PathLike | None = None,
    limit: int = 1000,
    threshold: float | None = None,
    classes: Sequence[str] = (),
    index: PathLike | None = None,
    sample_rate: int | None = None,
    channel: int | None = None,
    zone: str | None = None,
    label_column: str = "",
    columns: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    trust_detections: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
    overwrite: bool = False,
) -> SearchResult:
    """Rank the sounds in recordings by their similarity to examples. No model is needed.

    Recordings are indexed once, so a later search reads only those that are new or have changed.
    An unreadable recording is logged and skipped.

    Args:
        examples: One clip; a directory of clips, with a subdirectory for each class if there are
            several; a directory of labelled recordings; or a label file, such as a review.
        audio: The audio files and directories to search.
        out: A path or an open file for the table: `csv` or `jsonl` by its suffix, else `tsv`.
        pretrained: `yamnet`, or a `.tflite` file whose embeddings improve the ranking.
        limit: The maximum number of events of each class.
        threshold: The minimum score, from 0 to 1. A score is a similarity, not a probability.
        classes: The classes of `examples` to search for. Default: all.
        index: The directory of the index. Default: `keras-sed/index` in the user's cache.
        sample_rate: The rate of the analysis, in Hz. Default: the recordings' own, up to 32,000
            unless it is over 96,000.
        channel: Audio channel to use, from 1. Default: the mean of all channels.
        zone: The UTC offset, such as `+02:00`, of recordings whose start time has no zone.
        label_column: The column of class names in `examples`. Default: inferred from the header.
        columns: The column names of `examples`, if it has no header.
        rename: A mapping from old to new class names, applied to the labels of `examples`.
        trust_detections: Accept `examples` that a detector wrote.
        workers: The number of indexing processes. By default, a large job gets one for each core.
        cluster: The address of a Dask scheduler, whose workers index the recordings.
        overwrite: Replace `out` if it exists.

    Returns:
        A `SearchResult`: the ranked `events`, the counts `recordings` and `reused`, and the
        `failures`, which map unreadable recordings to error messages.

    Raises:
        InputError: If an example is silent, `pretrained` is missing, or `out` exists.

    Example:
        ```python
        result = keras_sed.search("call.wav", "recordings/", "hits.tsv")
        print(result.events[0])
        ```
    """
    if limit < 1:
        raise InputError(f"limit (--limit) must be at least 1; got {limit}")
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"threshold (--threshold) must be 0 to 1; got {threshold}")
    destination = Path(out) if isinstance(out, str | os.PathLike) else out
    if isinstance(destination, Path):
        if destination.suffix.lower() in (".html", ".htm"):
            raise InputError(
                f"out (--out) is a table, such as hits.tsv; got {destination}. For a page, pass "
                "that table to review --events"
            )
        check_output_path(destination, is_directory=False, overwrite=overwrite)
    default_zone = None if zone is None else parse_zone(zone)
    files = find_audio_files(audio)
    label_options = {
        "label_column": label_column,
        "columns": columns,
        "rename": rename,
        "trust_detections": trust_detections,
    }
    all_examples = find_examples(Path(examples), files, label_options)
    selection = select_examples(all_examples, [classes] if isinstance(classes, str) else classes)

    tasks = plan_tasks(files)
    audio_index = open_index(index, tasks, sample_rate, channel, pretrained)
    if not audio_index.is_complete(tasks):  # Fail before indexing, which can take hours.
        check_examples(selection, audio_index)
    reused_count, failures = audio_index.update(tasks, workers, cluster)
    tasks = [task for task in tasks if task.name not in failures]
    events = []
    if cohort := sample_cohort(audio_index, tasks):
        prior = fit_floor_prior(cohort.segments["log_floor"][cohort.context_starts])
        queries = create_queries(selection, audio_index, prior)
        events = rank_segments(audio_index, tasks, cohort, queries, limit, threshold or 0)
    else:
        check_examples(selection, audio_index)

    if destination is not None:
        output_format = select_format(destination, None)
        lines = _format_table(
            events, tasks, resolve_start_times(tasks, default_zone), output_format
        )
        if isinstance(destination, Path):
            with write_atomically(destination, is_directory=False, overwrite=overwrite) as path:
                path.write_bytes("".join(lines).encode(output_format.encoding))
        else:
            destination.write("".join(lines))
    table = EventTable(events, (task.name for task in tasks))
    return SearchResult(table, len(files), reused_count, failures)


def _format_table(
    events: Sequence[Event],
    tasks: Sequence[Task],
    start_times: Mapping[str, datetime],
    output_format: OutputFormat,
) -> Iterator[str]:
    """Yield the header, a row for each of `events` in order, and one for each other recording."""
    options = OutputOptions(has_clock_times=bool(start_times))
    expansions = {task.name: task.metadata.time_expansion for task in tasks}
    yield output_format.format_header(options)
    for name, group in groupby(events, lambda event: event.filename):
        recording = RecordingEvents(name, list(group), start_times.get(name), expansions[name])
        yield output_format.format_rows(recording, options)
    matched_names = {event.filename for event in events}
    for task in tasks:
        if task.name not in matched_names:
            yield output_format.format_rows(RecordingEvents(task.name, []), options)
