"""Tables of point events, which have one time in each row.

[filename]  time  label     with a header, in any order
time  label                 without one, as Sonic Visualiser exports time instants
"""

import re
from itertools import islice

from keras_sed.labels.formats.delimited import (
    LABEL_NAME,
    ONSET_NAME,
    POINT_TIME_NAME,
    ColumnFinder,
    TimedTable,
)
from keras_sed.labels.tables import (
    NUMBER,
    Header,
    LabelFile,
    ParseOptions,
    TextFile,
    create_header,
    is_time,
    list_separators,
    normalize_column_name,
    split_line,
)

# A column with such a name may hold the events' extent, or show that the times are times of day.
_OTHER_TIME_NAME = re.compile(
    r"(^|[_.])(end|stop|offset|finish|dur|duration|len|length|date)(time)?($|[_.(\[])"
)
_SAMPLE_ROW_COUNT = 100


def read_point_table(text_file: TextFile, options: ParseOptions, label_file: LabelFile) -> bool:
    """Read a table whose header has a time and a class, and no column that could be an offset."""
    requested_name = normalize_column_name(options.label_column)

    def has_point_columns(names: list[str]) -> bool:
        if "event_labels" in names:  # A list of tags.
            return False
        has_label = any(map(LABEL_NAME.fullmatch, names)) or requested_name in filter(None, names)
        has_time = any(
            ONSET_NAME.fullmatch(name) or POINT_TIME_NAME.fullmatch(name) for name in names
        )
        return has_label and has_time and not any(map(_OTHER_TIME_NAME.search, names))

    header = None if options.columns else text_file.find_header(has_point_columns)
    if header is None or not _has_only_elapsed_times(text_file, header, requested_name):
        return False
    TimedTable(text_file, header, options).add_rows(label_file, text_file.iterate_rows(header))
    return True


def read_point_list(text_file: TextFile, options: ParseOptions, label_file: LabelFile) -> bool:
    """Read rows of a time with decimals and a class that is no number, without a header."""
    lines = [line for line in text_file.head_lines if line.strip()]
    for separator in list_separators("".join(lines[:1])):
        rows = [split_line(line, separator) for line in lines]
        if all(
            len(cells) == 2 and is_time(cells[0]) and not is_time(cells[1]) for cells in rows
        ) and any(map(_has_decimals, (cells[0] for cells in rows))):
            header = create_header(0, separator, ("onset", "event_label"))
            table = TimedTable(text_file, header, ParseOptions())
            table.requires_label = False
            table.add_rows(label_file, text_file.iterate_rows(header))
            return True
    return False


def _has_only_elapsed_times(text_file: TextFile, header: Header, label_name: str) -> bool:
    """Return whether the time column is in seconds, and no unknown column could be an offset.

    A clock time without decimals, such as `05:30:00`, may be a time of day.
    """
    finder = ColumnFinder(text_file, header)
    time_index = (header.find_columns(ONSET_NAME) or header.find_columns(POINT_TIME_NAME))[0]
    rows = [
        cells
        for _, cells in islice(text_file.iterate_rows(header), _SAMPLE_ROW_COUNT)
        if cells[time_index]
    ]
    times = (cells[time_index] for cells in rows)
    if rows and not any(
        NUMBER.fullmatch(time) or (is_time(time) and _has_decimals(time)) for time in times
    ):
        return False
    known_indices = {time_index, *(finder.find_frequencies() or ())}
    return not rows or not any(
        header.names[index] != label_name and all(is_time(cells[index]) for cells in rows)
        for index in finder.list_unused_columns(known_indices)
    )


def _has_decimals(time: str) -> bool:
    return "." in time or "," in time
