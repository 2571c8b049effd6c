"""Formatting events as text, in formats that `keras_sed.labels.read` reads back.

Each entry of `FORMATS` formats a header and one recording's rows, so that `detect` can write its
results as they arrive. The escaping of cells is here too; `keras_sed.labels.tables` inverts it.
"""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, TypeAlias

from keras_sed.errors import InputError
from keras_sed.events import COLUMNS, MEASUREMENT_COLUMNS, Event, EventTable
from keras_sed.file_utils import MAX_NAME_BYTES, write_atomically
from keras_sed.labels.names import get_default_recording, normalize_name
from keras_sed.types import PathLike

FormatName: TypeAlias = Literal["tsv", "csv", "audacity", "raven", "jsonl"]
Cell: TypeAlias = str | float | None

# The hidden file in a directory to which `detect` wrote one file per recording.
JOURNAL_FILENAME = ".keras-sed.journal"

_FORMAT_BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".json": "jsonl"}
# Excel decodes a CSV file as UTF-8 only if it starts with a byte order mark.
_CSV_ENCODING = "utf-8-sig"
_REQUIRED_COLUMNS = COLUMNS[:4]
_CLOCK_COLUMNS = "onset_clock", "offset_clock"
_RAVEN_COLUMNS = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
    *("Low Freq (Hz)", "High Freq (Hz)", "Begin File", "Annotation"),
)
_RAVEN_TITLES = {"peak_hz": "Peak Freq (Hz)", "snr_db": "SNR (dB)"}
# Python decodes a file name's non-UTF-8 bytes as surrogates. Readers strip outer whitespace.
_UNSAFE_IN_QUOTED_CELL = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f\x85\u2028\u2029\ufeff\ud800-\udfff]|\A\s|\s\Z|%(?=u[0-9A-F]{4})"
)
_UNSAFE_IN_UNQUOTED_CELL = re.compile(rf"{_UNSAFE_IN_QUOTED_CELL.pattern}|[\t\n]")
_FORMULA = re.compile(r"'*[=+\-@]")
# Text that a reader would mistake for a spreadsheet's quoting or formula escape.
_SPREADSHEET_PREFIX = re.compile(r"""\A(?:"|'(?='*[=+\-@]))""")
# Raven tables are often opened in spreadsheets. A plain `-ve` or `+song` calls no function there.
_RAVEN_FORMULA_PREFIX = re.compile(r"\A(?:[=@]|[+-](?=.*[(|!]))")


class OutputOptions(NamedTuple):
    """The settings that apply to all rows of one output.

    Attributes:
        has_scores: Whether rows have a `score` column.
        has_clock_times: Whether rows have `onset_clock` and `offset_clock` columns.
        default_high_hz: The top of a Raven selection, for an event without `high_hz`.
        has_measurements: Whether rows have the `MEASUREMENT_COLUMNS`.
    """

    has_scores: bool = True
    has_clock_times: bool = False
    default_high_hz: float = 8000
    has_measurements: bool = False


class SequencePosition(NamedTuple):
    """A recording's position in a Raven table whose recordings are laid end to end.

    Attributes:
        path: Its absolute path.
        start_seconds: The total duration of the recordings before it.
        duration_seconds: Its own duration.
        first_selection: The number of its first row.
    """

    path: Path
    start_seconds: float
    duration_seconds: float
    first_selection: int


class RecordingEvents(NamedTuple):
    """The events of the recording `name`.

    Attributes:
        start_time: The clock time at which the recording starts, if known.
        time_expansion: The seconds of the file that one second of real time takes.
        position: Set only for `RAVEN_SEQUENCE_FORMAT`.
    """

    name: str
    events: Sequence[Event]
    start_time: datetime | None = None
    time_expansion: float = 1.0
    position: SequencePosition | None = None


class OutputFormat(NamedTuple):
    """An output format.

    Attributes:
        suffix: The suffix of its files.
        is_table: Whether one file holds several recordings.
        format_header: Returns the text before the first row.
        format_rows: Returns the rows of one recording.
        encoding: The encoding of its files. It does not apply to streams.
    """

    suffix: str
    is_table: bool
    format_header: Callable[[OutputOptions], str]
    format_rows: Callable[[RecordingEvents, OutputOptions], str]
    encoding: str = "utf-8"


def to_text(table: EventTable, format: FormatName = "tsv") -> str:
    """Format events as text. It has a score column if any event has a score.

    Args:
        table: The events.
        format: `tsv`, `csv` or `jsonl`; or for a single recording, `audacity` or `raven`.

    Returns:
        The header, if the format has one, and the rows. Times are in seconds.

    Raises:
        InputError: `table` is a review, or has more recordings than `format` can hold.

    Example:
        >>> table = EventTable([Event(1.0, 2.5, "dog", filename="a.wav")])
        >>> print(to_text(table, "csv"), end="")
        filename,onset,offset,event_label
        a.wav,1.0000,2.5000,dog
    """
    output_format = select_format(None, format)
    if not output_format.is_table and len(table.filenames) > 1:
        raise InputError(
            f"format {format!r} holds one recording per file; got {len(table.filenames)} "
            "recordings. Write them to a directory with `labels.write`"
        )
    return _format_recordings(table.by_file(), output_format, _select_options(table))


def write(
    table: EventTable, path: PathLike, format: FormatName | None = None, *, overwrite: bool = False
) -> None:
    """Write events to a label file, or to a directory with one label file per recording.

    Args:
        table: The events. Each must have a `filename`.
        path: The output file; or for `audacity` and `raven`, a new or empty directory.
        format: `tsv`, `csv`, `jsonl`, `audacity` or `raven`. By default, `csv` or `jsonl` if the
            suffix of `path` implies it, and otherwise `tsv`.
        overwrite: Whether to replace an existing file. A directory is never replaced.

    Raises:
        InputError: `path` exists or is not writable, or `table` is a review.

    Example:
        ```python
        events = detector.detect("recordings")
        keras_sed.labels.write(events, "events.csv")
        keras_sed.labels.write(events, "selections", "raven")
        ```
    """
    if "" in table.filenames:
        raise InputError(
            "`table` has events without a filename. Set one with detect(array, rate, name=...)"
        )
    output_format = select_format(Path(path), format)
    events_by_name, options = table.by_file(), _select_options(table)

    def write_file(file_path: Path, names: Iterable[str]) -> None:
        file_events = {name: events_by_name[name] for name in names}
        text = _format_recordings(file_events, output_format, options)
        file_path.parent.mkdir(parents=True, exist_ok=True)
        file_path.write_bytes(text.encode(output_format.encoding))

    if output_format.is_table:
        with write_atomically(Path(path), is_directory=False, overwrite=overwrite) as file_path:
            write_file(file_path, events_by_name)
        return
    with write_atomically(Path(path), is_directory=True) as directory:
        for name, relative_path in assign_label_paths(events_by_name, output_format).items():
            write_file(directory / relative_path, [name])


def select_format(output: object, format_name: str | None) -> OutputFormat:
    """Return the format `format_name`, or else the one that the suffix of `output` implies."""
    suffix = output.suffix.lower() if isinstance(output, Path) else ""
    format_name = format_name or _FORMAT_BY_SUFFIX.get(suffix, "tsv")
    if format_name not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}; got {format_name!r}")
    return FORMATS[format_name]


def assign_label_paths(names: Iterable[str], output_format: OutputFormat) -> dict[str, Path]:
    """Map each recording's name to the relative path of its label file.

    The audio suffix is dropped, unless two stems are equal or the reader would shorten the stem,
    as in `a.Table.1`. If the format's suffix would make the file name too long, `.txt` is used.
    """
    relative_paths = {name: make_relative_path(name) for name in names}
    stem_counts = Counter(
        normalize_name(str(path.with_suffix(""))) for path in relative_paths.values()
    )
    label_paths = {}
    for name, path in relative_paths.items():
        stem = path.with_suffix("")
        is_stem_preserved = (
            get_default_recording(Path(stem.name + output_format.suffix)) == stem.name
        )
        base_path = (
            stem if is_stem_preserved and stem_counts[normalize_name(str(stem))] == 1 else path
        )
        is_within_limit = len(os.fsencode(base_path.name + output_format.suffix)) <= MAX_NAME_BYTES
        label_paths[name] = Path(
            f"{base_path}{output_format.suffix if is_within_limit else '.txt'}"
        )
    check_distinct_paths(label_paths)
    return label_paths


def make_relative_path(name: str) -> PurePosixPath:
    """Drop the root, drive colons and `..` of `name`, so that it stays inside any directory."""
    return PurePosixPath(*(part.replace(":", "") for part in name.split("/") if part.strip(".")))


def check_distinct_paths(paths_by_name: Mapping[str, Path]) -> None:
    """Raise `InputError` if two recordings' output paths are equal, ignoring letter case."""
    names_by_path: dict[str, str] = {}
    for name, path in paths_by_name.items():
        other_name = names_by_path.setdefault(normalize_name(str(path)), name)
        if other_name != name:
            raise InputError(
                f"the recordings {other_name!r} and {name!r} would share the output file {path}: "
                "rename one"
            )


def escape_text(text: str, *, quoted: bool = True) -> str:
    r"""Replace the characters that a cell cannot hold by `%uXXXX` escapes.

    Tabs and newlines are kept if the format has `quoted` cells.

    >>> escape_text("caf\udce9 100%.wav"), escape_text("a\tb", quoted=False)
    ('caf%uDCE9 100%.wav', 'a%u0009b')
    """
    pattern = _UNSAFE_IN_QUOTED_CELL if quoted else _UNSAFE_IN_UNQUOTED_CELL
    return pattern.sub(_escape_character, text)


def format_delimited_rows(rows: Iterable[Sequence[Cell]], separator: str = "\t") -> str:
    """Format `rows` as delimited text, quoted where necessary, that evaluates no formula."""
    lines: list[str] = []
    # The csv module of Python 3.11 quotes only the line breaks that are in `lineterminator`.
    writer = csv.writer(_LineCollector(lines.append), delimiter=separator, lineterminator="\r\n")
    writer.writerows(map(_format_spreadsheet_cell, row) for row in rows)
    return "".join(f"{line[:-2]}\n" for line in lines)


class _LineCollector(NamedTuple):
    write: Callable[[str], None]


def _escape_character(match: re.Match[str]) -> str:
    return f"%u{ord(match[0]):04X}"


def _escape_unquoted_cell(text: str) -> str:
    return _SPREADSHEET_PREFIX.sub(_escape_character, escape_text(text, quoted=False))


def _escape_raven_cell(text: str) -> str:
    return _RAVEN_FORMULA_PREFIX.sub(_escape_character, _escape_unquoted_cell(text))


def _format_cell(cell: Cell) -> str:
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else f"{cell:.4f}"


def _format_spreadsheet_cell(cell: Cell) -> str:
    """Format `cell`, with an apostrophe before text that a spreadsheet would evaluate."""
    if isinstance(cell, str):
        return f"'{cell}" if _FORMULA.match(cell) else cell
    return _format_cell(cell)


def _format_unquoted_row(cells: Iterable[Cell]) -> str:
    """Join `cells` with tabs. Audacity and Raven would show quotes and apostrophes as text."""
    return "\t".join(map(_format_cell, cells)) + "\n"


def _format_times(event: Event, start: float = 0.0) -> list[str]:
    """Format the onset and offset with four decimals, or six where the hop requires them."""
    return [f"{start + seconds:.6f}".removesuffix("00") for seconds in (event.onset, event.offset)]


def _format_clock_time(recording: RecordingEvents, file_seconds: float) -> str | None:
    if recording.start_time is None:
        return None
    elapsed_time = timedelta(seconds=file_seconds / recording.time_expansion)
    return (recording.start_time + elapsed_time).isoformat(timespec="milliseconds")


def _select_options(table: EventTable) -> OutputOptions:
    if table.rejected or any(event.status for event in table):
        raise InputError(
            "`table` is a review, and would be read back as complete labels because these formats "
            "have no status column. Keep the review's own file"
        )
    return OutputOptions(
        has_scores=any(event.score is not None for event in table),
        has_measurements=any(event.peak_hz is not None for event in table),
    )


def _get_optional_columns(options: OutputOptions, *, has_bounds: bool = False) -> list[str]:
    """List the columns after the label. A format that `has_bounds` has its own for frequencies."""
    columns = ["score"] if options.has_scores else []
    if options.has_clock_times:
        columns += _CLOCK_COLUMNS
    if options.has_measurements:
        columns += _RAVEN_TITLES if has_bounds else MEASUREMENT_COLUMNS
    return columns


def _get_optional_cells(
    event: Event, recording: RecordingEvents, options: OutputOptions, *, has_bounds: bool = False
) -> list[Cell]:
    cells: list[Cell] = [event.score] if options.has_scores else []
    if options.has_clock_times:
        cells += (_format_clock_time(recording, time) for time in (event.onset, event.offset))
    if options.has_measurements:
        cells += [] if has_bounds else [event.low_hz, event.high_hz]
        cells += [event.peak_hz, event.snr_db]
    return cells


def _format_recordings(
    events_by_name: Mapping[str, Sequence[Event]],
    output_format: OutputFormat,
    options: OutputOptions,
) -> str:
    recordings = (RecordingEvents(name, events) for name, events in events_by_name.items())
    rows = (output_format.format_rows(recording, options) for recording in recordings)
    return output_format.format_header(options) + "".join(rows)


def _format_empty_header(options: OutputOptions) -> str:
    return ""


def _create_event_format(suffix: str, separator: str, encoding: str = "utf-8") -> OutputFormat:
    """Create a table with one row per event, and an empty row for a recording without events."""

    def format_header(options: OutputOptions) -> str:
        columns = [*_REQUIRED_COLUMNS, *_get_optional_columns(options)]
        return format_delimited_rows([columns], separator)

    def format_rows(recording: RecordingEvents, options: OutputOptions) -> str:
        filename = escape_text(recording.name)
        rows: list[list[Cell]] = [
            [
                filename,
                *_format_times(event),
                escape_text(event.label, quoted=False),
                *_get_optional_cells(event, recording, options),
            ]
            for event in recording.events
        ]
        column_count = len(_REQUIRED_COLUMNS) + len(_get_optional_columns(options))
        return format_delimited_rows(rows or [_create_empty_row(filename, column_count)], separator)

    return OutputFormat(suffix, True, format_header, format_rows, encoding)


def _create_tag_format(suffix: str, separator: str, encoding: str = "utf-8") -> OutputFormat:
    """Create a table with one row per class of each recording, without times."""
    columns = "filename", "event_label", "score"

    def format_header(options: OutputOptions) -> str:
        return format_delimited_rows([columns], separator)

    def format_rows(recording: RecordingEvents, options: OutputOptions) -> str:
        filename = escape_text(recording.name)
        rows: list[list[Cell]] = [
            [filename, escape_text(tag.label, quoted=False), tag.score] for tag in recording.events
        ]
        return format_delimited_rows(rows or [_create_empty_row(filename, len(columns))], separator)

    return OutputFormat(suffix, True, format_header, format_rows, encoding)


def _create_empty_row(filename: str, column_count: int) -> list[Cell]:
    return [filename, *[None] * (column_count - 1)]


def _format_audacity_rows(recording: RecordingEvents, options: OutputOptions) -> str:
    """Format a label track. Audacity ignores the score, and omits it when a user exports it."""
    rows: list[list[Cell]] = []
    for event in recording.events:
        score_cells = [event.score] if options.has_scores else []
        rows.append([*_format_times(event), _escape_unquoted_cell(event.label), *score_cells])
        if event.low_hz is not None and event.high_hz is not None:
            rows.append(["\\", event.low_hz, event.high_hz])
    return "".join(map(_format_unquoted_row, rows))


def _format_raven_header(options: OutputOptions, last_titles: Sequence[str] = ()) -> str:
    optional_titles = (
        _RAVEN_TITLES.get(name, name.replace("_", " ").title())
        for name in _get_optional_columns(options, has_bounds=True)
    )
    return _format_unquoted_row([*_RAVEN_COLUMNS, *optional_titles, *last_titles])


def _format_raven_rows(recording: RecordingEvents, options: OutputOptions) -> str:
    # In Begin File, a literal backslash would be read as a Windows path separator.
    begin_file = _escape_raven_cell(PurePosixPath(recording.name).name).replace("\\", "%u005C")
    view, channel = "Spectrogram 1", "1"
    events, position = recording.events, recording.position
    if position and not events:  # BirdNET's convention, which keeps the file in the sequence.
        events = [Event(0, position.duration_seconds, "nocall")]
    rows: list[list[Cell]] = [
        [
            str(selection_number),
            view,
            channel,
            *_format_times(event, position.start_seconds if position else 0),
            "0" if event.low_hz is None else event.low_hz,
            f"{options.default_high_hz:.0f}" if event.high_hz is None else event.high_hz,
            begin_file,
            _escape_raven_cell(event.label),
            *_get_optional_cells(event, recording, options, has_bounds=True),
        ]
        for selection_number, event in enumerate(
            events, position.first_selection if position else 1
        )
    ]
    if position:
        begin_path = _escape_raven_cell(str(position.path))
        for row, event in zip(rows, events, strict=True):
            row += [begin_path, _format_times(event)[0]]
    return "".join(map(_format_unquoted_row, rows))


def _format_json_lines(recording: RecordingEvents, options: OutputOptions) -> str:
    keys = [*_REQUIRED_COLUMNS, *_get_optional_columns(options)]
    filename = escape_text(recording.name)
    rows: list[list[Cell]] = [
        [
            filename,
            event.onset,
            event.offset,
            escape_text(event.label, quoted=False),
            *_get_optional_cells(event, recording, options),
        ]
        for event in recording.events
    ]
    rows = rows or [_create_empty_row(filename, len(keys))]
    return "".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows)


FORMATS: dict[str, OutputFormat] = {
    "tsv": _create_event_format(".tsv", "\t"),
    "csv": _create_event_format(".csv", ",", _CSV_ENCODING),
    "audacity": OutputFormat(".txt", False, _format_empty_header, _format_audacity_rows),
    "raven": OutputFormat(
        ".Table.1.selections.txt", False, _format_raven_header, _format_raven_rows
    ),
    "jsonl": OutputFormat(".jsonl", True, _format_empty_header, _format_json_lines),
}
# One Raven table for many recordings. Each needs its `position`.
RAVEN_SEQUENCE_FORMAT = OutputFormat(
    ".txt",
    True,
    partial(_format_raven_header, last_titles=("Begin Path", "File Offset (s)")),
    _format_raven_rows,
)
# Tables of each recording's classes, by the suffix of the event format that they replace.
TAG_FORMATS = {
    ".tsv": _create_tag_format(".tsv", "\t"),
    ".csv": _create_tag_format(".csv", ",", _CSV_ENCODING),
}
