"""Tables without a header: Audacity label tracks, TUT annotations, and any with `--columns`.

onset  offset  label  [score]
filename  onset  offset  label
filename  scene  onset  offset  label  [more]
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from keras_sed.errors import InputError
from keras_sed.labels.formats.delimited import (
    ONSET_NAME,
    POINT_TIME_NAME,
    TimedTable,
    has_time_columns,
)
from keras_sed.labels.names import is_audio
from keras_sed.labels.tables import (
    FOOTER_CELLS,
    SEPARATORS,
    LabelFile,
    ParseOptions,
    RowError,
    TextFile,
    create_footer_error,
    create_header,
    is_time,
    parse_number,
    parse_score,
    split_line,
    unescape_formula,
)

# The first cell of the row in which Audacity gives the frequency bounds of the label above.
FREQUENCY_ROW_MARKER = "\\"
# Audacity and `detect` write times with fixed decimals; spreadsheets drop trailing zeros.
_AUDACITY_TIMES = re.compile(r"\d+[.,]\d{4,}\t\d+[.,]\d{4,}\t")
_NECESSARILY_QUOTED_CELL = re.compile(r'\t"[^"]*(""|\t)([^"]|"")*"(\t|$)')
# If column 2 were a duration, an event with a later onset would have to last over this long.
_MAX_AMBIGUOUS_ONSET_SECONDS = 60


class Layout(NamedTuple):
    """The number of rows above the data, the cell separator, and the onset's column."""

    title_row_count: int
    separator: str
    onset_index: int


def read_with_columns(text_file: TextFile, options: ParseOptions, label_file: LabelFile) -> bool:
    """Read a table whose columns are named by `options.columns`."""
    if not options.columns:
        return False
    header = create_header(0, "\t", options.columns)
    onset_indices = header.find_columns(ONSET_NAME) or header.find_columns(POINT_TIME_NAME)
    if not onset_indices:
        raise InputError(
            "columns must include onset, and unless the events are points, offset or duration; "
            f"got {','.join(options.columns)}"
        )
    onset_index, time_count = onset_indices[0], 2 if has_time_columns(header.names) else 1
    lines = text_file.head_lines
    for line_index, line in enumerate(lines):
        for separator in SEPARATORS + " ":
            cells = split_line(line, separator)
            has_times = sum(map(is_time, cells)) >= time_count
            is_split = len(cells) > 1 or len(header.names) == 1
            if has_times and is_split and is_time("".join(cells[onset_index:][:1])):
                title_row_count = _count_title_rows(lines[:line_index], separator)
                header = header._replace(row=title_row_count, separator=separator)
                rows = (
                    (row, row_cells)
                    for row, row_cells in text_file.iterate_rows(header)
                    if row_cells[0] != FREQUENCY_ROW_MARKER
                )
                TimedTable(text_file, header, replace(options, label_column="")).add_rows(
                    label_file, rows
                )
                return True
    return False


def read_headerless(text_file: TextFile, options: ParseOptions, label_file: LabelFile) -> bool:
    """Read a table in one of the layouts that the module's docstring lists."""
    layout = find_layout(text_file)
    if layout is None:
        return False
    previous_event_count = 0
    for row, cells in iterate_cells(text_file, layout):
        if cells[0] != FREQUENCY_ROW_MARKER:
            previous_event_count = len(label_file.events)
            with label_file.collect_row_errors(row):
                _add_row(label_file, layout, cells)
        elif len(label_file.events) > previous_event_count:
            _set_frequencies(label_file, cells)
    is_program_export = layout.separator in "\t " and text_file.path.suffix.lower() != ".csv"
    max_onset = max((event.onset for event in label_file.events), default=0)
    is_ambiguous = not is_program_export and 0 < max_onset < _MAX_AMBIGUOUS_ONSET_SECONDS
    if is_ambiguous and not label_file.errors:
        label_file.add_warning(
            f"has no header, so column {layout.onset_index + 2} is read as the offset. Confirm "
            "with --columns onset,offset,label; for a duration, use --columns onset,duration,label"
        )
    return True


def find_layout(text_file: TextFile) -> Layout | None:
    """Infer the layout from the first row that has two times.

    Return None if a full row of words is above it, because that header may name other units.
    """
    lines = text_file.head_lines
    for line_index, line in enumerate(lines):
        for separator in [character for character in SEPARATORS + " " if character in line]:
            cells = split_line(line, separator)
            for onset_index in (1, 2) if cells and is_audio(cells[0]) else (0,):
                times = cells[onset_index : onset_index + 2]
                if len(times) == 2 and all(map(is_time, times)):
                    title_row_count = _count_title_rows(lines[:line_index], separator)
                    titles = (split_line(title, separator) for title in lines[:title_row_count])
                    title_width = max((sum(map(bool, title)) for title in titles), default=0)
                    has_header = title_width >= max(sum(map(bool, cells)), 2)
                    return None if has_header else Layout(title_row_count, separator, onset_index)
    return None


def iterate_cells(text_file: TextFile, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and cells of each non-empty row. Audacity's quotes are part of the label."""
    lines = text_file.iterate_lines(layout.title_row_count)
    for row, line in enumerate(lines, layout.title_row_count + 1):
        line = line.rstrip("\r\n")
        if (
            '"' in line
            and _AUDACITY_TIMES.match(line)
            and not _NECESSARILY_QUOTED_CELL.search(line)
        ):
            cells = [unescape_formula(cell.strip()) for cell in line.split("\t")]
        else:
            cells = split_line(line, layout.separator)
        if any(cells):
            if cells[0] in FOOTER_CELLS:
                raise create_footer_error(text_file.location, row)
            yield row, cells


def create_ambiguity_error(text_file: TextFile, cause: str) -> InputError:
    return InputError(
        f"{text_file.location}: has no header, and {cause}. Name its columns with --columns, "
        "as in --columns onset,offset,score,label"
    )


def _add_row(label_file: LabelFile, layout: Layout, cells: list[str]) -> None:
    onset_index = layout.onset_index
    filename = cells[0] if onset_index else None
    if onset_index and not any(cells[onset_index:]):
        if not is_audio(cells[0]):
            raise RowError(f"{cells[0]!r:.80} does not use the other rows' separator")
        label_file.add_recording(filename)
        return
    onset_text, offset_text, label, *extra_cells = [*cells[onset_index:], "", "", ""]
    if layout.separator == " ":
        label, extra_cells = " ".join([label, *extra_cells]).strip(), [""]
    onset = label_file.parse_seconds(onset_text, "onset")
    offset = label_file.parse_seconds(offset_text, "offset")
    if offset < onset:
        raise RowError(
            f"offset {offset} is before onset {onset}. "
            "If it is a duration, use --columns onset,duration,label"
        )
    has_scene = onset_index == 2
    if not has_scene and any(extra_cells[1:]):
        raise RowError("has more cells than the times, a label and a score. Use --columns")
    score = None if has_scene else parse_score(extra_cells[0])
    label_file.add_event(filename, onset, offset, label, score=score)


def _set_frequencies(label_file: LabelFile, cells: list[str]) -> None:
    """Apply Audacity's frequency row to the last event. A bound of -1 is undefined."""
    bounds = map(parse_number, [*cells, "", ""][1:3])
    low_hz, high_hz = (None if hz is None or hz < 0 else hz for hz in bounds)
    label_file.events[-1] = replace(label_file.events[-1], low_hz=low_hz, high_hz=high_hz)


def _count_title_rows(lines: Sequence[str], separator: str) -> int:
    """Count the lines before the first that resembles data: a malformed row is not a title."""
    for index, line in enumerate(lines):
        cells = split_line(line, separator)
        has_number = any(re.match(r"[^\w\s]?\d", cell) for cell in cells[:2])
        is_complete = len(cells) >= 3 and sum(map(bool, cells[:3])) > 1
        if cells and (is_audio(cells[0]) or (has_number and is_complete)):
            return index
    return len(lines)
