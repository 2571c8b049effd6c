"""Praat: TextGrids in the long, short and chronological formats, and tables (`Down to Table`)."""

import re
from collections.abc import Iterator

from keras_sed.errors import InputError
from keras_sed.labels.formats.documents import read_document
from keras_sed.labels.formats.tiers import Interval, add_intervals
from keras_sed.labels.tables import LabelFile, ParseOptions, TextFile, create_record

_SIGNATURE = re.compile(r'\s*File type\s*=\s*"ooTextFile[^"]*"\s*(Object class\s*=\s*)?"TextGrid"')
_CHRONOLOGICAL_SIGNATURE = '"Praat chronological TextGrid text file"'
# All formats are one sequence of strings and free-standing numbers. All other text is comment.
_TOKEN = re.compile(r'"((?:[^"]++|"")*+)"|(?<![^\s=])([-+]?\.?\d[-+.\deE]*+)(?!\S)|![^\r\n]*')


class _TokenReader:
    """Reads the strings and numbers of a TextGrid in order. `row` is that of the last one."""

    def __init__(self, text: str, location: str) -> None:
        self._text, self._location = text, location
        self._matches = (match for match in _TOKEN.finditer(text) if match.lastindex)
        self._next_match = next(self._matches, None)
        self._position, self.row = 0, 1

    def has_next(self) -> bool:
        return self._next_match is not None

    def read_string(self) -> str:
        return self._read_token(1, "a quoted string").replace('""', '"').strip()

    def read_number(self) -> float:
        token = self._read_token(2, "a number")
        try:
            return float(token)
        except ValueError:
            raise self._create_error("a number", repr(token)) from None

    def read_count(self) -> int:
        count = self.read_number()
        if not count.is_integer():
            raise self._create_error("a count", str(count))
        return int(count)

    def read_index(self, count: int) -> int:
        """Read a number from 1 to `count`, and return it as an index from 0."""
        number = self.read_count()
        if not 1 <= number <= count:
            raise self._create_error(f"a number from 1 to {count}", str(number))
        return number - 1

    def check_end(self) -> None:
        if match := self._next_match:
            raise self._create_error("the end of the file", repr(match[0]))

    def _read_token(self, group: int, expected: str) -> str:
        match, self._next_match = self._next_match, next(self._matches, None)
        if match is None:
            raise self._create_error(expected, "the end of the file")
        self.row += self._text.count("\n", self._position, match.start())
        self._position = match.start()
        if match.lastindex != group:
            raise self._create_error(expected, repr(match[0]))
        return match[group]

    def _create_error(self, expected: str, actual: str) -> InputError:
        return InputError(
            f"{self._location}, row {self.row}: invalid TextGrid: expected {expected}; "
            f"got {actual:.40}"
        )


def read_textgrid(text_file: TextFile, options: ParseOptions, label_file: LabelFile) -> bool:
    """Read a TextGrid. An interval without text is background."""
    is_chronological = text_file.head.lstrip().startswith(_CHRONOLOGICAL_SIGNATURE)
    if not (is_chronological or _SIGNATURE.match(text_file.head)):
        return False
    tokens = _TokenReader(read_document(text_file, b"\n"), text_file.location)
    parse_intervals = _parse_chronological_intervals if is_chronological else _parse_intervals
    _add_annotations(label_file, list(parse_intervals(tokens)), options)
    return True


def read_praat_table(text_file: TextFile, options: ParseOptions, label_file: LabelFile) -> bool:
    """Read a table with the columns `tmin`, `tmax` and `text`."""
    header = text_file.find_header(lambda names: {"tmin", "tmax", "text"} <= set(names))
    if header is None:
        return False
    intervals = []
    for row, cells in text_file.iterate_rows(header):
        with label_file.collect_row_errors(row):
            record = create_record(header, cells)
            onset = label_file.parse_seconds(record["tmin"], "tmin")
            offset = label_file.parse_seconds(record["tmax"], "tmax")
            filename = record.get("filename", record.get("file"))
            label_file.add_recording(filename)
            text = "" if record["text"] == "?" else record["text"]  # Praat's empty cell.
            intervals.append(Interval(row, record.get("tier", ""), onset, offset, text, filename))
    _add_annotations(label_file, intervals, options)
    return True


def _parse_intervals(tokens: _TokenReader) -> Iterator[Interval]:
    """Yield every interval, and each point of a point tier as an interval of zero length."""
    _file_type, _object_class = tokens.read_string(), tokens.read_string()
    _grid_start, _grid_end = tokens.read_number(), tokens.read_number()
    for _ in range(tokens.read_count()):
        tier_class, tier = tokens.read_string(), tokens.read_string()
        _tier_start, _tier_end = tokens.read_number(), tokens.read_number()
        for _ in range(tokens.read_count()):
            yield _read_interval(tokens, tier_class, tier)
    tokens.check_end()


def _parse_chronological_intervals(tokens: _TokenReader) -> Iterator[Interval]:
    """Yield every interval. The tiers are declared first, and intervals refer to their numbers."""
    _file_type = tokens.read_string()
    _grid_start, _grid_end = tokens.read_number(), tokens.read_number()
    tiers = []
    for _ in range(tokens.read_count()):
        tiers.append((tokens.read_string(), tokens.read_string()))
        _tier_start, _tier_end = tokens.read_number(), tokens.read_number()
    while tokens.has_next():
        yield _read_interval(tokens, *tiers[tokens.read_index(len(tiers))])


def _read_interval(tokens: _TokenReader, tier_class: str, tier: str) -> Interval:
    onset = tokens.read_number()
    offset = tokens.read_number() if tier_class == "IntervalTier" else onset
    return Interval(tokens.row, tier, onset, offset, tokens.read_string())


def _add_annotations(
    label_file: LabelFile, intervals: list[Interval], options: ParseOptions
) -> None:
    """Add the `intervals` that have text."""
    spans = [interval for interval in intervals if interval.text]
    requested_tier = options.label_column.lower()
    empty_tiers = {interval.tier.lower() for interval in intervals} - {
        span.tier.lower() for span in spans
    }
    if not (requested_tier and requested_tier in empty_tiers):
        add_intervals(label_file, spans, options)
