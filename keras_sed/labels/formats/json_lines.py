"""JSON lines, as `detect` and `listen` write them, or the same objects in one array."""

import json

from keras_sed.labels.formats.documents import load_json
from keras_sed.labels.tables import (
    LabelFile,
    ParseOptions,
    RowError,
    TextFile,
    parse_number,
    parse_score,
)

_REQUIRED_KEYS = ("onset", "offset", "event_label")
_SCORE_KEYS = ("score", "confidence", "probability")


def read_json_lines(text_file: TextFile, options: ParseOptions, label_file: LabelFile) -> bool:
    """Read JSON lines. One without an offset, such as an `Onset`, only lists its recording."""
    first_line = text_file.head.lstrip().partition("\n")[0]
    is_expected = '"onset"' in first_line or text_file.path.suffix.lower() == ".jsonl"
    if not (first_line.startswith("{") and is_expected):
        return False
    label_file.has_posix_paths = True
    for row, line in enumerate(text_file.iterate_lines(), 1):
        if line.strip():
            with label_file.collect_row_errors(row):
                _add_line(label_file, line)
    return True


def read_json_array(text_file: TextFile, options: ParseOptions, label_file: LabelFile) -> bool:
    """Read an array of objects with the keys of JSON lines."""
    first_object = text_file.head.lstrip().partition("}")[0]
    if not (first_object[:1] == "[" and all(f'"{key}"' in first_object for key in _REQUIRED_KEYS)):
        return False
    for row, record in enumerate(load_json(text_file), 1):
        with label_file.collect_row_errors(row):
            _add_line(label_file, json.dumps(record))
    return True


def _add_line(label_file: LabelFile, line: str) -> None:
    try:
        record = json.loads(line, parse_float=str, parse_int=str, parse_constant=str)
    except (ValueError, RecursionError) as error:
        raise RowError(f"is not JSON: {error}") from error
    if not isinstance(record, dict) or not record.keys() >= set(_REQUIRED_KEYS):
        raise RowError(f"needs the keys {', '.join(_REQUIRED_KEYS)}")
    score_key = next((key for key in _SCORE_KEYS if key in record), "score")
    values = [record.get(key) for key in (*_REQUIRED_KEYS, score_key, "filename")]
    if not all(isinstance(value, str | None) for value in values):
        raise RowError("has a value that is neither text nor a number")
    onset_text, offset_text, label, score_text, filename = values
    if offset_text is None:
        label_file.add_recording(filename)
        label_file.is_detector_output |= score_key in record
        return
    onset = label_file.parse_seconds(onset_text or "", "onset")
    offset = label_file.parse_seconds(offset_text, "offset")
    low_hz, high_hz = (parse_number(str(record.get(key))) for key in ("low_hz", "high_hz"))
    score = parse_score(score_text or "")
    label_file.add_event(
        filename, onset, offset, label or "", score=score, low_hz=low_hz, high_hz=high_hz
    )
