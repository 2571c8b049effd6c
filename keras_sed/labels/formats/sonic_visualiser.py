"""Sonic Visualiser: region, box and time instant layers, as `.svl` documents or delimited text.

regions:  time  value  duration  label
boxes:    start  end  low_hz  high_hz  label

Time instants as text are a plain table of points, which `points.py` reads.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from keras_sed.errors import InputError
from keras_sed.labels.formats.delimited import TimedTable
from keras_sed.labels.formats.documents import load_xml
from keras_sed.labels.formats.headerless import (
    FREQUENCY_ROW_MARKER,
    create_ambiguity_error,
    find_layout,
    iterate_cells,
)
from keras_sed.labels.tables import (
    LabelFile,
    ParseOptions,
    TextFile,
    create_header,
    parse_number,
)

_REGION_COLUMNS = ("onset", "", "duration", "label")
_BOX_COLUMNS = ("onset", "offset", "low_hz", "high_hz", "label")
_NANOSECONDS = re.compile(r"\d+\.\d{9}")
_FIXED_DECIMALS = re.compile(r"\d+[.,]\d{4,}")
_SAMPLE_ROW_COUNT = 1000


def read_svl(text_file: TextFile, options: ParseOptions, label_file: LabelFile) -> bool:
    """Read one row per point of a region, box or time instant layer, whose times are in samples."""
    if not (text_file.head.lstrip()[:1] == "<" and "<sv>" in text_file.head):
        return False
    root = load_xml(text_file)
    models = {model.get("dataset"): model for model in root.iter("model")}
    for dataset in root.iter("dataset"):
        model = models.get(dataset.get("id"), dataset)
        sample_rate = parse_number(model.get("sampleRate", ""))
        has_instants = model.get("type") == "sparse" and model.get("dimensions") == "1"
        if not sample_rate or not (has_instants or model.get("subtype") in ("region", "box")):
            raise InputError(
                f"{text_file.location}: is not a region, box or instant layer with a sampleRate"
            )
        for row, point in enumerate(dataset.iter("point"), 1):
            with label_file.collect_row_errors(row):
                start_sample = label_file.parse_seconds(point.get("frame", ""), "frame")
                duration_text = "0" if has_instants else point.get("duration", "")
                sample_count = label_file.parse_seconds(duration_text, "duration")
                low_hz = high_hz = None
                if model.get("subtype") == "box":
                    low_hz = parse_number(point.get("value", ""))
                    extent_hz = parse_number(point.get("extent", ""))
                    high_hz = None if low_hz is None or extent_hz is None else low_hz + extent_hz
                onset = start_sample / sample_rate
                offset = (start_sample + sample_count) / sample_rate
                label = point.get("label", "").strip()
                label_file.add_event(None, onset, offset, label, low_hz=low_hz, high_hz=high_hz)
    return True


def read_sonic_visualiser_text(
    text_file: TextFile, options: ParseOptions, label_file: LabelFile
) -> bool:
    """Read a region layer with its header, or either layer without one."""
    header = text_file.find_header(lambda names: {"time", "value", "duration"} <= set(names))
    if header:
        names = [{"time": "onset", "value": ""}.get(name, name) for name in header.names]
        header = create_header(header.row, header.separator, names)
    else:
        layout = find_layout(text_file)
        if layout is None or layout.onset_index or layout.separator == " ":
            return False
        rows = []
        for _, cells in islice(iterate_cells(text_file, layout), _SAMPLE_ROW_COUNT):
            if len(cells) < 3 or parse_number(cells[2]) is None:
                return False
            if cells[0] != FREQUENCY_ROW_MARKER:
                rows.append([*cells, "", ""])
        columns = _infer_columns(text_file, rows)
        if columns is None:
            return False
        header = create_header(layout.title_row_count, layout.separator, columns)
    table = TimedTable(text_file, header, replace(options, label_column=""))
    table.requires_label = False
    table.add_rows(label_file, text_file.iterate_rows(header))
    return True


def _infer_columns(text_file: TextFile, rows: list[list[str]]) -> Sequence[str] | None:
    """Name the columns of rows that start with three numbers.

    Return None for an Audacity track whose labels are numbers.
    """
    numbers = [[parse_number(cell) or 0.0 for cell in cells[:4]] for cells in rows]
    has_text_in_column_4 = any(cells[3] and parse_number(cells[3]) is None for cells in rows)
    if any(cells[4] for cells in rows) and not has_text_in_column_4:
        if all(low_hz <= high_hz and high_hz > 1 for _, _, low_hz, high_hz in numbers):
            return _BOX_COLUMNS
        raise create_ambiguity_error(text_file, "columns 3 and 4 are not frequency bounds")
    if all(_NANOSECONDS.fullmatch(cells[0]) and _NANOSECONDS.fullmatch(cells[2]) for cells in rows):
        return _REGION_COLUMNS
    if all(low_hz < high_hz and high_hz > 100 for _, _, low_hz, high_hz in numbers):
        return _BOX_COLUMNS
    if not has_text_in_column_4:
        is_audacity = all(_FIXED_DECIMALS.fullmatch(cell) for cells in rows for cell in cells[:2])
        if all(row[2].is_integer() for row in numbers) or is_audacity:
            return None
        raise create_ambiguity_error(text_file, "column 3 may be a label, a duration or a score")
    if all(
        abs(column_2 - column_1 - column_3) < 2e-3 for column_1, column_2, column_3, _ in numbers
    ):
        return "onset", "offset", "duration", "label"
    # A region's value identifies its class, so it is a small integer that repeats.
    onsets, column_2_numbers = [row[0] for row in numbers], [row[1] for row in numbers]
    has_value_column = (
        any(column_2 <= onset for onset, column_2 in zip(onsets, column_2_numbers, strict=True))
        or 2 * len(set(column_2_numbers)) <= len(set(onsets))
        or (all(map(float.is_integer, column_2_numbers)) and not all(map(float.is_integer, onsets)))
    )
    if has_value_column and all(column_2.is_integer() for column_2 in column_2_numbers):
        return _REGION_COLUMNS
    raise create_ambiguity_error(text_file, "column 2 may be an offset, a duration or a value")
