"""`summarize`: event counts, durations and recorded time, as a table or an HTML report."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from keras_sed.analysis.counting import (
    GROUPINGS,
    VALUE_COLUMNS,
    AudioFiles,
    CountOptions,
    Counts,
    Row,
    count_events,
)
from keras_sed.analysis.event_store import open_events
from keras_sed.analysis.html_report import render_report
from keras_sed.analysis.timeline import parse_output_zone
from keras_sed.audio import find_audio_files
from keras_sed.audio.metadata import parse_zone
from keras_sed.errors import InputError, explain_missing_extra
from keras_sed.events import EventTable
from keras_sed.file_utils import check_output_path, write_atomically
from keras_sed.labels.writers import FORMATS, Cell, escape_text, format_delimited_rows
from keras_sed.types import PathLike

if TYPE_CHECKING:
    import pandas

_HTML_SUFFIXES = (".html", ".htm")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".json", ".jsonl", ".pdf", ".png")


def summarize(
    events: EventTable | PathLike,
    audio: PathLike | Sequence[PathLike] | None = None,
    by: str | Sequence[str] = (),
    out: PathLike | TextIO | None = None,
    *,
    depth: int | None = None,
    classes: Sequence[str] | None = None,
    threshold: float | None = None,
    label_column: str = "",
    zone: str | None = None,
    output_zone: str | None = None,
    all_files: bool = False,
    keep_overlaps: bool = False,
    overwrite: bool = False,
) -> "pandas.DataFrame":
    """Count each class's events, their duration and the recorded time, in groups of recordings.

    Every group that was recorded has a row for every class, with zeros if it has no events. Only
    the recordings that `events` lists count as recorded time; a warning names the others.

    Args:
        events: An event table, any label file or directory of them, or a log of `listen`.
        audio: The files or directories that `detect` was given. Without them, `recorded_seconds`
            is empty, and start times come only from file names.
        by: Any of `file`, `directory`, `day` and `hour`. Default: one group for everything.
        out: An open file or a path to write: CSV for `.csv`, a report with plots for `.html`,
            and otherwise tab-separated text.
        depth: The number of levels below `audio` that make a `directory`. Default: all.
        classes: The classes to count. Default: those of `events`.
        threshold: The lowest score that counts, from 0 to 1.
        label_column: The column of class names in `events`. Default: inferred from the header.
        zone: The UTC offset, such as `+02:00`, of recordings whose start time has no zone.
        output_zone: The zone of `day` and `hour`: a name such as `Europe/Berlin`, or a UTC offset.
            Default: each recorder's own clock.
        all_files: Count the recordings that `events` does not list, as time without events.
        keep_overlaps: Count time that two files of one recorder cover twice, instead of once.
        overwrite: Replace `out` if it exists.

    Returns:
        A data frame with the columns of `by`, `event_label`, `event_count`, `event_seconds`,
        `recorded_seconds` and `present` (1 or 0). Its `attrs["notes"]` lists the warnings.

    Raises:
        InputError: If an argument or a row is invalid, `events` names none of the recordings, or
            `out` exists.
        ImportError: If pandas is not installed.

    Example:
        ```python
        table = keras_sed.summarize("events.tsv", "cards", ["directory", "hour"], depth=1)
        table["per_hour"] = 3600 * table.event_count / table.recorded_seconds
        ```
    """
    with explain_missing_extra():
        import pandas
    options = create_options(by, depth, zone, output_zone, all_files, keep_overlaps, out)
    counts = write_summary(events, audio, out, options, classes, threshold, label_column, overwrite)
    columns = [*options.by, *VALUE_COLUMNS]
    frame = pandas.DataFrame(counts.iterate_rows(options.by), columns=columns)
    types = dict.fromkeys(("event_seconds", "recorded_seconds"), "float64")
    frame = frame.astype(types | ({"hour": "Int64"} if "hour" in options.by else {}))
    if "day" in options.by:
        frame["day"] = pandas.to_datetime(frame["day"])
    frame.attrs["notes"] = counts.notes
    return frame


def create_options(
    by: str | Sequence[str],
    depth: int | None,
    zone: str | None,
    output_zone: str | None,
    all_files: bool,
    keep_overlaps: bool,
    out: PathLike | TextIO | None,
) -> CountOptions:
    """Check and parse these arguments of `summarize`."""
    if depth is not None and depth < 1:
        raise InputError(f"depth must be at least 1; got {depth}")
    return CountOptions(
        by=parse_groupings(by),
        depth=depth,
        zone=None if zone is None else parse_zone(zone),
        output_zone=None if output_zone is None else parse_output_zone(output_zone),
        all_files=all_files,
        keep_overlaps=keep_overlaps,
        needs_hours=_get_suffix(out) in _HTML_SUFFIXES,
    )


def parse_groupings(by: str | Sequence[str]) -> tuple[str, ...]:
    """Split `by` at commas, and check its names.

    >>> parse_groupings(["directory, day", "hour"])
    ('directory', 'day', 'hour')
    """
    text = by if isinstance(by, str) else ",".join(by)
    names = tuple(dict.fromkeys(text.lower().replace(",", " ").split()))
    if not set(names) <= set(GROUPINGS):
        raise InputError(
            f"by must be among {', '.join(GROUPINGS)}, where a site is a directory; got {text!r}"
        )
    return names


def write_summary(
    events: EventTable | PathLike,
    audio: PathLike | Sequence[PathLike] | None,
    out: PathLike | TextIO | None,
    options: CountOptions,
    classes: Sequence[str] | None,
    threshold: float | None,
    label_column: str,
    overwrite: bool,
) -> Counts:
    """Do what `summarize` does, without pandas, which a device does not have."""
    suffix = _get_suffix(out)
    if isinstance(out, str | os.PathLike):
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise InputError(f"out (--out) must end in .tsv, .csv or .html; got {out}")
        if isinstance(events, str | os.PathLike) and Path(events).resolve() == Path(out).resolve():
            raise InputError(f"out (--out) is the table of events, {out}: choose another path")
        check_output_path(Path(out), is_directory=False, overwrite=overwrite)
    audio_files = _find_audio(audio) if audio else None
    with open_events(events, classes, threshold, label_column) as store:
        counts = count_events(store, audio_files, options)

    if isinstance(out, str | os.PathLike):
        is_csv = suffix == ".csv"
        with (
            write_atomically(Path(out), is_directory=False, overwrite=overwrite) as path,
            path.open(
                "w", encoding=FORMATS["csv" if is_csv else "tsv"].encoding, newline=""
            ) as file,
        ):
            if suffix in _HTML_SUFFIXES:
                file.writelines(render_report(counts, options))
            else:
                _write_rows(file, options.by, counts.iterate_rows(options.by), is_csv)
    elif out is not None:
        _write_rows(out, options.by, counts.iterate_rows(options.by), is_csv=False)
    return counts


def _find_audio(audio: PathLike | Sequence[PathLike]) -> AudioFiles:
    """Find the recordings. Several directories stay distinct, as they would below their parent."""
    paths = [Path(audio)] if isinstance(audio, str | os.PathLike) else list(map(Path, audio))
    directories = [path if path.is_dir() else path.parent for path in paths]
    root = None
    with suppress(ValueError):  # They are on different drives.
        root = Path(os.path.commonpath(list(map(os.path.abspath, directories))))
    return AudioFiles(find_audio_files(paths), root)


def _get_suffix(out: PathLike | TextIO | None) -> str:
    return Path(out).suffix.lower() if isinstance(out, str | os.PathLike) else ""


def _write_rows(file: TextIO, by: Sequence[str], rows: Iterable[Row], is_csv: bool) -> None:
    separator = "," if is_csv else "\t"
    file.write(format_delimited_rows([[*by, *VALUE_COLUMNS]], separator))
    for row in rows:
        cells: list[Cell] = [
            value if value is None or isinstance(value, float) else escape_text(str(value))
            for value in row
        ]
        file.write(format_delimited_rows([cells], separator))
