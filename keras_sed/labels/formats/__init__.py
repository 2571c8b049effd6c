"""The label formats, and the registry from which a file's contents select a reader.

To add a format:

1. Write a module in this package with one reader function. `das.py` and `batdetect2.py` are short
   examples, for a table and for JSON.

       def read_my_format(
           text_file: TextFile, options: ParseOptions, label_file: LabelFile
       ) -> bool:
           header = text_file.find_header(lambda names: names[:3] == ["t0", "t1", "call"])
           if header is None:
               return False  # Another format. `label_file` must still be empty.
           for row, cells in text_file.iterate_rows(header):
               with label_file.collect_row_errors(row):
                   onset = label_file.parse_seconds(cells[0], "t0")
                   offset = label_file.parse_seconds(cells[1], "t1")
                   label_file.add_event(None, onset, offset, cells[2])
           return True

2. Add it to `READERS`, before any more general reader that would accept the same files.
3. If its suffix is new, add that to `LABEL_SUFFIXES`.
4. Add a sample to `TABLES` or `DOCUMENTS` in `tests/labels/formats/test_programs.py`, and a row to
   `docs/labels.md`.

`keras_sed.labels.tables` has the three argument types, which handle encodings, separators, decimal
marks and validation. `delimited` infers the roles of columns, `documents` loads JSON and XML, and
`tiers` selects among tiers. Output formats are in `keras_sed.labels.writers`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from keras_sed.errors import InputError
from keras_sed.labels.formats.batdetect2 import read_batdetect2
from keras_sed.labels.formats.das import read_das
from keras_sed.labels.formats.delimited import read_timed_table
from keras_sed.labels.formats.elan import read_eaf, read_elan_table, read_elan_text
from keras_sed.labels.formats.headerless import read_headerless, read_with_columns
from keras_sed.labels.formats.json_lines import read_json_array, read_json_lines
from keras_sed.labels.formats.kaleidoscope import read_kaleidoscope
from keras_sed.labels.formats.label_studio import read_label_studio_csv, read_label_studio_json
from keras_sed.labels.formats.points import read_point_list, read_point_table
from keras_sed.labels.formats.praat import read_praat_table, read_textgrid
from keras_sed.labels.formats.raven import read_raven
from keras_sed.labels.formats.sonic_visualiser import read_sonic_visualiser_text, read_svl
from keras_sed.labels.formats.wav_cues import read_embedded_labels
from keras_sed.labels.formats.weak import read_weak_table
from keras_sed.labels.formats.workbook import WORKBOOK_SUFFIXES, read_workbook
from keras_sed.labels.tables import (
    LabelFile,
    ParseOptions,
    TextFile,
    UnknownFormatError,
    load_text_file,
)

__all__ = [
    "LABEL_SUFFIXES",
    "LabelFile",
    "ParseOptions",
    "UnknownFormatError",
    "parse_text",
    "read_embedded_labels",
    "read_label_file",
]

# Fills the `LabelFile` and returns True, or returns False if the text is not in its format.
Reader: TypeAlias = Callable[[TextFile, ParseOptions, LabelFile], bool]

# The suffixes, in lower case, of the files that a directory scan parses.
LABEL_SUFFIXES = (
    *(".tsv", ".csv", ".txt", ".ann", ".jsonl", ".json", ".textgrid", ".table", ".eaf", ".svl"),
    *WORKBOOK_SUFFIXES,
)

# In order of precedence: documents, tables with a header, then tables without one.
READERS: tuple[Reader, ...] = (
    read_label_studio_json,
    read_batdetect2,
    read_json_lines,
    read_json_array,
    read_textgrid,
    read_eaf,
    read_svl,
    read_raven,
    read_kaleidoscope,
    read_praat_table,
    read_elan_table,
    read_das,
    read_timed_table,
    read_point_table,
    read_label_studio_csv,
    read_weak_table,
    read_with_columns,
    read_elan_text,
    read_sonic_visualiser_text,
    read_headerless,
    read_point_list,
)


def read_label_file(path: Path, options: ParseOptions | None = None) -> LabelFile:
    """Parse a label file of any format. Invalid rows are collected in the result's `errors`.

    Raises:
        UnknownFormatError: The file is not a label file.
        InputError: It is a label file, but is ambiguous, malformed or over a limit.
    """
    options = options or ParseOptions()
    if path.name.startswith("~$") and path.suffix.lower() != ".txt":
        raise UnknownFormatError(f"{path}: is the lock file of a document that is open in Excel")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return read_workbook(path, lambda text_file: parse_text(text_file, options))
    return parse_text(load_text_file(path), options)


def parse_text(text_file: TextFile, options: ParseOptions) -> LabelFile:
    """Parse `text_file` with the first of `READERS` that recognizes it."""
    label_file = LabelFile(text_file.path, text_file.location)
    try:
        is_recognized = any(reader(text_file, options, label_file) for reader in READERS)
    except UnicodeDecodeError as error:
        raise InputError(f"{text_file.location}: mixes encodings. Save it as UTF-8") from error
    if not is_recognized:
        _require_empty_text(text_file)
    label_file.check_name_encoding(text_file.encoding)
    if not label_file.filenames and not label_file.has_filenames:
        if label_file.kind == "weak":
            label_file.add_tags(None, [])
        elif label_file.kind == "strong":
            label_file.add_recording(None)
    # BirdNET writes an empty Audacity track, with no scores, for a recording without detections.
    label_file.is_detector_output |= not is_recognized and ".BirdNET." in text_file.path.name
    return label_file


def _require_empty_text(text_file: TextFile) -> None:
    """Raise `UnknownFormatError` unless the text is empty, which marks a negative recording."""
    first_line = next((line.strip() for line in text_file.head_lines if line.strip()), "")
    if first_line.startswith(("{", "[", "<")):
        raise UnknownFormatError(
            f"{text_file.location}: is not JSON or XML of a known label format. "
            f"It begins {first_line!r:.80}"
        )
    if text_file.head.strip("\t,; \r\n"):
        raise UnknownFormatError(
            f"{text_file.location}: found no header with columns such as onset, offset and "
            "event_label, nor only rows of an onset, an offset and a label. "
            f"It begins {first_line!r:.80}. If it holds labels, name its columns with --columns"
        )
