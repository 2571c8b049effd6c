"""Delimited tables of any layout, read by inferring the role of each column.

`ColumnFinder` finds the recording, class, score, frequency and presence columns. `TimedTable` uses
it to read tables with times: DCASE, spreadsheets, and tables with one column per class.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Literal

from keras_sed.audio.discovery import SUFFIXES as AUDIO_SUFFIXES
from keras_sed.errors import InputError
from keras_sed.events import COLUMNS, Status
from keras_sed.labels.names import get_default_recording, is_audio
from keras_sed.labels.tables import (
    Header,
    LabelFile,
    ParseOptions,
    RowError,
    TextFile,
    check_row_width,
    normalize_column_name,
    parse_number,
    parse_score,
)

# Each `*_NAME` pattern matches a whole normalized column name.
_TIME_UNIT = r"(_?times?)?(_?[(\[]?(s|secs?|seconds|ms|msecs?|[hms:.f]{5,})[)\]]?)?"
ONSET_NAME = re.compile(rf"(event_|time_|t_?)?(onset|start|begin|from){_TIME_UNIT}")
OFFSET_NAME = re.compile(rf"(event_|time_|t_?)?(offset|end|stop|to){_TIME_UNIT}")
DURATION_NAME = re.compile(rf"(event_)?(duration|dur|length){_TIME_UNIT}")
POINT_TIME_NAME = re.compile(rf"((event|peak|pulse)_)?(times?|t|timestamp|seconds){_TIME_UNIT}")
RECORDING_NAME = re.compile(
    r"((audio|sound|wav)_?)?(file_?)?path"
    r"|(((audio|sound|wav)_?)?file|audio|recording|clip)(_?(name|id))?"
)
LABEL_NAME = re.compile(
    r"((event|sound)_)?(labels?|class(_name)?|type(?<=_type))|species(_code|_name)?|annotation"
    r"|event|sound|category|tags?|call_type|(common|scientific)_name"
)
SCORE_NAME = re.compile(
    r"((.*_)?(conf|logits?)|.*(scores?|confidence|prob|proba|probability|likelihood))"
    r"([_.(\[%\d].*)?"
)
VERDICT_NAME = re.compile(r"(is_)?(correct|verified|validated|confirmed|accepted)\??|verdict")
_PREDICTION_NAME = re.compile(rf"{SCORE_NAME.pattern}|pred(ictions?)?")
_SECONDARY_RECORDING_NAME = re.compile(
    r"(segment|video|youtube|yt|item|rec|wav|sound)_?(id|name)|fname|wav|sound[._]files"
)
_IDENTIFIER_NAME = re.compile(r"(.*_)?(u?u?id|name|key|source|rec|take|track|session)|.*file.*")
_GENERIC_STEM = re.compile(
    r"(.*[._ -])?(labels?|annotations?|events?|strong|ref(erence)?|est(imated?)?|truth|"
    r"pred(ictions?)?|detections?|train|test|eval|val(idation)?|metadata|all)"
)
_STRUCTURE_NAME = re.compile(
    r"|unnamed.*|#|index|row|n|no\.?|nr|number|selection|view|channels?|tier"
    r"|(.*_)?(duration|dur|length)(_?\(?(s|secs?|seconds|ms)\)?)?"
)
_MEASUREMENT_NAME = re.compile(
    r"(.*_)?(date|freq|frequency|hz|khz|db|snr|(onset|offset)_clock)|.*\((m?s|k?hz|db.*|m|%)\)"
)
_METADATA_NAME = re.compile(
    rf"{_STRUCTURE_NAME.pattern}|{_MEASUREMENT_NAME.pattern}|{VERDICT_NAME.pattern}"
    r"|count|status|sex|age|notes?|comments?|remarks?|description|annotator|observer|analyst"
    r"|quality|certainty|checked|reviewed|manually_verified|group|fold|split|test|valid"
)
_PRESENCE_NAME = re.compile(r"q|(is_)?(present|presence|positive|detected)")
_FREQUENCY_UNIT = r"(_?[(\[]?k?hz[)\]]?)?"
_FREQUENCY = r"f(req(uency)?)?"
_LOW_HZ_NAME = re.compile(
    rf"((low|min)[._]?({_FREQUENCY}|hz)|{_FREQUENCY}_?(low|min)|extent_start){_FREQUENCY_UNIT}"
)
_HIGH_HZ_NAME = re.compile(
    rf"((high|max)[._]?({_FREQUENCY}|hz)|{_FREQUENCY}_?(high|max)|extent_end){_FREQUENCY_UNIT}"
)
_POSITIVE_VALUES = {"1", "1.0", "1,0", "true", "yes", "y", "x", "pos", "present"}
_NEGATIVE_VALUES = {"0", "0.0", "0,0", "false", "no", "n", "neg", "absent", "not_present"}
_REJECTED_VALUES = _NEGATIVE_VALUES | {"rejected", "reject", "incorrect", "wrong", "false positive"}
_UNKNOWN_VALUES = {"unk", "unknown", "?", "na", "nan"}
_PRESENCE_VALUES = _POSITIVE_VALUES | _NEGATIVE_VALUES | _UNKNOWN_VALUES
_MAX_DISTINCT_VALUES = 100
_AUDIO_DIRECTORIES = (".", "..", "audio", "../audio", "../wav", "../wavs", "../recordings")
_MILLISECONDS_NAME = re.compile(r".*[_(\[]ms(ecs?)?[)\]]?")
_SAMPLE_FORMAT = re.compile(r"hz|fps|samples|bars|beats", re.IGNORECASE)
_THOUSANDS_SEPARATOR = re.compile(r"[1-9]\d{0,2},\d{3}")
_UNSPLIT_ROW = re.compile(r"\.[A-Za-z]\w{1,3}([\s,;|]+[\d.]+){2,}[\s,;|]+[^.]+$")
_REVIEW_VALUE = re.compile(
    r"(confirm|reject|accept|unreviewed|(in)?correct).*|right|wrong|y|yes|n|no|true|false"
)
_CONTEXT_NAME = re.compile(
    r"(site|location|station|habitat|weather|device|recorder)(_.*)?|.*time.*"
)
_OUTPUT_HEADERS = [[*COLUMNS[:4], last_column] for last_column in ("score", "status")]


class ColumnFinder:
    """Finds columns by name and, where a name is not enough, by their values."""

    def __init__(self, text_file: TextFile, header: Header) -> None:
        self.text_file, self.header = text_file, header
        self.location = f"{text_file.location}, row {header.row}"
        self.is_birdnet = {"common_name", "confidence"} <= set(header.names)

    @cached_property
    def values(self) -> list[set[str]]:
        """The first distinct non-empty values of each column. It costs one pass over the rows."""
        values: list[set[str]] = [set() for _ in self.header.names]
        for _, cells in self.text_file.iterate_rows(self.header):
            for column_values, cell in zip(values, cells, strict=False):
                if cell and len(column_values) < _MAX_DISTINCT_VALUES:
                    column_values.add(cell)
        return values

    def find_unique_column(self, role: str, pattern: re.Pattern[str]) -> int | None:
        """Return the index of the column that is named `role` or else matches `pattern`."""
        indices = self.header.find_columns(pattern)
        indices = [index for index in indices if self.header.names[index] == role] or indices
        if len(indices) > 1:
            choices = " or ".join(self.header.names[index] for index in indices)
            raise InputError(f"{self.location}: the {role} could be {choices}. Rename one")
        return indices[0] if indices else None

    def find_label(self, label_column: str, fallback_names: Iterable[str] = ()) -> int | None:
        """Return the index of the class column, or None. Empty columns are not candidates."""
        names, requested_name = self.header.names, normalize_column_name(label_column)
        if requested_name and requested_name not in names and "event_label" not in names:
            raise InputError(
                f"{self.location}: has no column {label_column!r}; got {', '.join(names)}"
            )
        preferred_names = [requested_name, "event_label", "common_name" if self.is_birdnet else ""]
        exact_names = [name for name in preferred_names if name and name in names][:1]
        conventional_names = [name for name in names if LABEL_NAME.fullmatch(name)]
        for candidates in (exact_names, conventional_names, list(fallback_names)):
            indices = [index for index, name in enumerate(names) if name in candidates]
            if not indices:
                continue
            if len(indices) > 1 or (candidates is not exact_names and self._is_empty(indices[0])):
                indices = [index for index in indices if not self._is_empty(index)]
            if len(indices) > 1:
                choices = " or ".join(names[index] for index in indices)
                raise InputError(
                    f"{self.location}: the class could be {choices}. Choose with --label-column"
                )
            return indices[0] if indices else None
        return None

    def find_score(self) -> int | None:
        """Return the index of a detector's scores. An annotator's rating, as 1 to 5, is not one."""
        names = self.header.names
        for name in ("score", "confidence" if self.is_birdnet else "score"):
            if name in names:
                return names.index(name)
        for index in self.header.find_columns(_PREDICTION_NAME):
            number_by_text = {
                text: parse_number(text.removesuffix("%").rstrip()) for text in self.values[index]
            }
            numeric_texts = {text for text, number in number_by_text.items() if number is not None}
            numbers = [number_by_text[text] for text in numeric_texts]
            is_rating = set(numbers) <= set(range(11)) and (
                all(map(str.isdecimal, numeric_texts)) or not set(numbers) <= {0, 1}
            )
            is_certain = numeric_texts == {"1"} and "conf" not in names[index]
            if is_certain or not is_rating:
                return index
        return None

    def find_frequencies(self) -> tuple[int, int] | None:
        """Return the indices of the lower and upper frequency bounds, if the table has both."""
        low_indices, high_indices = (
            self.header.find_columns(_LOW_HZ_NAME),
            self.header.find_columns(_HIGH_HZ_NAME),
        )
        return (low_indices[0], high_indices[0]) if low_indices and high_indices else None

    def parse_hz(self, cells: Sequence[str], index: int) -> float | None:
        value = parse_number(cells[index])
        return value * 1000 if value and "khz" in self.header.names[index] else value

    def find_recording(self, onset_index: int, used_indices: Collection[int | None]) -> int | None:
        """Return the index of the recording column, whatever its name.

        Raises:
            InputError: A column of unknown meaning may separate several recordings.
        """
        named_index = self.find_unique_column("filename", RECORDING_NAME)
        if named_index is not None:
            return named_index
        for _, cells in islice(self.text_file.iterate_rows(self.header), 20):
            for index, cell in enumerate(cells[: len(self.header.names)]):
                if is_audio(cell):
                    return index
        path = self.text_file.path
        candidates = self.list_unused_columns(used_indices)
        if not candidates or is_named_for_audio(path):
            return None
        for index in candidates:
            name, values = self.header.names[index], self.values[index]
            is_row_number = name.startswith("segment") and self._is_counter(index)
            is_named = _SECONDARY_RECORDING_NAME.fullmatch(name) and not is_row_number
            if (values and is_named) or self.has_audio_names(index):
                return index
        for index in candidates:
            if self._is_possible_recording_column(index, onset_index):
                raise InputError(
                    f"{self.location}: column {self.header.titles[index]!r} may name recordings; "
                    f"it has {', '.join(sorted(self.values[index])[:3]):.80}. If so, rename it to "
                    "filename. If all rows belong to one recording, rename it to notes"
                )
        return None

    def find_presence(self) -> int | None:
        """Return the index of a column that says whether the row's class is present."""
        indices = self.header.find_columns(_PRESENCE_NAME)
        return next((index for index in indices if self._has_presence_values(index)), None)

    def find_verdicts(self, pattern: re.Pattern[str], label_column: str) -> list[int]:
        """Return the indices of the columns that match `pattern` and reject at least one row."""
        return [
            index
            for index in self.header.find_columns(pattern)
            if self.header.names[index] != normalize_column_name(label_column)
            and _REJECTED_VALUES.intersection(map(str.lower, self.values[index]))
        ]

    def report_verdicts(self, label_file: LabelFile, indices: Iterable[int]) -> None:
        """Warn that the rows which the columns at `indices` reject are not read as events."""
        for index in indices:
            values = ", ".join(
                sorted(value for value in self.values[index] if value.lower() in _REJECTED_VALUES)
            )
            title = self.header.titles[index]
            label_file.add_warning(f"rows whose {title} is {values} are not events")

    def find_classes(self, used_indices: Collection[int | None]) -> list[int]:
        """Return the indices of the columns that each hold the presence of one class."""
        indices = [
            index
            for index in self.list_unused_columns(used_indices)
            if self._has_presence_values(index)
        ]
        for index in self._list_flag_columns({*used_indices, *indices}):
            name = self.header.names[index]
            # `Owl (m)` and `hum_50_hz` are named like measurements.
            is_binary = index in self._indices_with_negatives
            if name in ("sound", "event") or (is_binary and _MEASUREMENT_NAME.fullmatch(name)):
                indices.append(index)
        return sorted(indices)

    def report_flags(self, label_file: LabelFile, used_indices: Collection[int | None]) -> None:
        """Warn of the columns of 1 and 0 that are not classes because of their names."""
        if titles := [self.header.titles[index] for index in self._list_flag_columns(used_indices)]:
            label_file.add_warning(
                f"columns {', '.join(titles)} are read as metadata. Rename any that is a class"
            )

    def list_text_columns(self, used_indices: Collection[int | None]) -> list[int]:
        """Return the indices of the unused columns that have a non-numeric value."""
        indices = self.list_unused_columns(used_indices)
        return [index for index in indices if None in map(parse_number, self.values[index])]

    def has_audio_names(self, index: int) -> bool:
        """Return whether a sample of the column's values all name audio files."""
        values = sorted(self.values[index])[:3]
        return bool(values) and all(_has_audio(self.text_file.path, value) for value in values)

    def list_unused_columns(self, used_indices: Collection[int | None]) -> list[int]:
        """Return the indices of the columns that have no role and no known metadata name."""
        return [
            index
            for index, name in enumerate(self.header.names)
            if index not in used_indices
            and not (_METADATA_NAME.fullmatch(name) or SCORE_NAME.fullmatch(name))
            and not LABEL_NAME.fullmatch(name)
        ]

    def parse_presence(
        self, cells: Sequence[str], index: int
    ) -> Literal["positive", "negative", "unknown"]:
        """Parse a presence. An empty cell is negative, unless its column has negative values."""
        value = cells[index].lower()
        if value in _POSITIVE_VALUES:
            return "positive"
        if value in _NEGATIVE_VALUES or not (value or index in self._indices_with_negatives):
            return "negative"
        if value in _UNKNOWN_VALUES or not value:
            return "unknown"
        raise RowError(
            f"{self.header.titles[index]} is {cells[index]!r:.40}; expected 1, 0, POS, NEG or UNK"
        )

    @cached_property
    def _indices_with_negatives(self) -> set[int]:
        return {
            index
            for index, values in enumerate(self.values)
            if _NEGATIVE_VALUES.intersection(map(str.lower, values))
        }

    def _list_flag_columns(self, used_indices: Collection[int | None]) -> list[int]:
        """Return the indices of the unused columns that have only presences, some positive."""
        indices = []
        for index, name in enumerate(self.header.names):
            is_reserved = _STRUCTURE_NAME.fullmatch(name) or VERDICT_NAME.fullmatch(name)
            if index in used_indices or is_reserved:
                continue
            values = set(map(str.lower, self.values[index]))
            if values <= _PRESENCE_VALUES and values & _POSITIVE_VALUES:
                indices.append(index)
        return indices

    def _is_possible_recording_column(self, index: int, onset_index: int) -> bool:
        """Return whether the column's position, name or values suggest recording identifiers."""
        values = self.values[index]
        is_text = None in map(parse_number, values)
        is_integer = all(map(str.isdecimal, values))
        if len(values) < 2 or not (is_text or is_integer) or self._is_counter(index):
            return False
        if index < onset_index or _IDENTIFIER_NAME.fullmatch(self.header.names[index]):
            return True
        if is_text and _GENERIC_STEM.fullmatch(self.text_file.path.stem.lower()):
            return True
        # Times start again where the recording changes.
        rows = (cells for _, cells in islice(self.text_file.iterate_rows(self.header), 10_000))
        onsets = ((cells[index], parse_number(cells[onset_index]) or 0) for cells in rows)
        return is_text and any(
            value != next_value and next_onset < onset
            for (value, onset), (next_value, next_onset) in pairwise(onsets)
        )

    def _has_presence_values(self, index: int) -> bool:
        """Return whether most distinct values are presences. The others become row errors."""
        values = set(map(str.lower, self.values[index]))
        valid_count = len(values & _PRESENCE_VALUES)
        if valid_count == len(values):
            return bool(values)
        return valid_count >= max(2, len(values) / 2) and not self._is_counter(index)

    def _is_empty(self, index: int) -> bool:
        return not any(cells[index] for _, cells in self.text_file.iterate_rows(self.header))

    def _is_counter(self, index: int) -> bool:
        """Return whether the column numbers the rows consecutively."""
        cells = [row[index] for _, row in islice(self.text_file.iterate_rows(self.header), 100)]
        if not (cells and all(cell.isdecimal() and len(cell) < 10 for cell in cells)):
            return False
        numbers = sorted(map(int, cells))
        return len(set(numbers)) == len(numbers) and numbers[-1] < 10 * len(numbers) + 100


def is_rejected(cells: Sequence[str], verdict_indices: Iterable[int]) -> bool:
    """Return whether any verdict column rejects the row `cells`."""
    return any(cells[index].lower() in _REJECTED_VALUES for index in verdict_indices)


def is_named_for_audio(label_path: Path) -> bool:
    """Return whether the label file is named for a recording, as `a_labels.csv` for `a.wav`."""
    stem = get_default_recording(label_path)
    return any(
        _has_audio(label_path, name) for name in {stem, re.sub(r"[._ -][^._ -]*$", "", stem)}
    )


def _has_audio(label_path: Path, stem: str) -> bool:
    """Return whether a recording named `stem` is beside the label file or in a usual directory."""
    directories = (label_path.parent / name for name in _AUDIO_DIRECTORIES)
    names = [stem + case for suffix in AUDIO_SUFFIXES for case in (suffix, suffix.upper())]
    with suppress(OSError, ValueError):  # `stem` is any cell, and may be no valid file name.
        for directory in filter(Path.is_dir, directories):
            if any((directory / name).is_file() for name in names):
                return True
    return is_audio(stem)


def has_time_columns(names: Sequence[str]) -> bool:
    return any(map(ONSET_NAME.fullmatch, names)) and any(
        OFFSET_NAME.fullmatch(name) or DURATION_NAME.fullmatch(name) for name in names
    )


def check_milliseconds(*cells: str) -> None:
    """Raise `RowError` for a cell such as `1,250`, whose comma may separate thousands."""
    for cell in filter(_THOUSANDS_SEPARATOR.fullmatch, cells):
        raise RowError(f"{cell} ms is ambiguous. Write it without a thousands separator")


def read_timed_table(text_file: TextFile, options: ParseOptions, label_file: LabelFile) -> bool:
    """Read a table whose header has an onset, and an offset or a duration."""
    header = text_file.find_header(has_time_columns)
    if header:
        TimedTable(text_file, header, options).add_rows(label_file, text_file.iterate_rows(header))
    return header is not None


class TimedTable:
    """The column indices of a timed table, and the conversion of its rows to events.

    `end_index` is the offset, or with `has_duration` the duration. In a table of points, which has
    neither, it equals `onset_index`. A row's class is its cell at `label_index`, or else each of
    `class_indices` whose cell is positive.
    """

    def __init__(self, text_file: TextFile, header: Header, options: ParseOptions) -> None:
        self.header = header
        self.requires_label = True
        self.finder = finder = ColumnFinder(text_file, header)
        onset_index = finder.find_unique_column("onset", ONSET_NAME)
        if onset_index is None:
            onset_index = finder.find_unique_column("time", POINT_TIME_NAME)
        offset_index = finder.find_unique_column("offset", OFFSET_NAME)
        end_index = offset_index
        if end_index is None:
            end_index = finder.find_unique_column("duration", DURATION_NAME)
        assert onset_index is not None
        self.has_duration = offset_index is None and end_index is not None
        end_index = onset_index if end_index is None else end_index
        self.onset_index, self.end_index = onset_index, end_index
        self.onset_units_per_second, self.end_units_per_second = (
            1000 if _MILLISECONDS_NAME.fullmatch(header.names[index]) else 1
            for index in (onset_index, end_index)
        )
        self.presence_index = finder.find_presence()
        label_index = finder.find_label(options.label_column)
        self.label_index = None if label_index == self.presence_index else label_index
        if self.label_index is not None and self._is_class_column(self.label_index):
            self.label_index = None
        self.score_index = finder.find_score()
        self.status_index = self._find_status() if options.use_status else None
        self.verdict_indices = finder.find_verdicts(VERDICT_NAME, options.label_column)
        self.time_format_index = (
            header.names.index("time_format") if "time_format" in header.names else None
        )
        self.frequency_indices = finder.find_frequencies()
        used_indices = {
            onset_index,
            end_index,
            self.label_index,
            self.presence_index,
            *(self.frequency_indices or ()),
        }
        is_unlabelled = self.label_index is None and self.presence_index is None
        self.class_indices = finder.find_classes(used_indices) if is_unlabelled else []
        if self.label_index is None and not self.class_indices:
            self.label_index = self._find_name_column()
        used_indices.add(self.label_index)
        self.recording_index = finder.find_recording(
            onset_index, used_indices | set(self.class_indices)
        )
        if self.recording_index in self.class_indices:
            self.class_indices.remove(self.recording_index)
        self.used_indices = {*used_indices, *self.class_indices, self.recording_index}
        if self.class_indices and not options.label_column:
            self._reject_ambiguous_flags()
        if self.label_index is None and self.presence_index is None and self.score_index is None:
            self._reject_class_scores(self.used_indices)

    def add_rows(self, label_file: LabelFile, rows: Iterable[tuple[int, list[str]]]) -> None:
        """Add `rows`, which are pairs of a row number and cells, to `label_file`."""
        label_file.is_detector_output = self.score_index is not None and self.status_index is None
        label_file.has_posix_paths = self.header.titles[:5] in _OUTPUT_HEADERS
        label_file.classes = [self.header.titles[index] for index in self.class_indices]
        self.finder.report_verdicts(label_file, self.verdict_indices)
        if self.class_indices:
            self.finder.report_flags(label_file, self.used_indices)
        for row, cells in rows:
            with label_file.collect_row_errors(row):
                self._add_row(label_file, cells)

    def _add_row(self, label_file: LabelFile, cells: list[str]) -> None:
        """Add one row. A row with only a file name lists a recording without events."""
        check_row_width(self.header, cells)
        names = self.header.names
        status = "" if self.status_index is None else cells[self.status_index].lower()
        if self.status_index is not None and status not in (Status.CONFIRMED, Status.REJECTED):
            if status not in ("", "unreviewed"):
                raise RowError(f"status {status!r:.40} is neither confirmed nor rejected")
            return
        filename = None if self.recording_index is None else cells[self.recording_index]
        label = "" if self.label_index is None else cells[self.label_index]
        presences = {
            index: self.finder.parse_presence(cells, index) for index in self.class_indices
        }
        has_times = cells[self.onset_index] or cells[self.end_index]
        if not (has_times or label or "positive" in presences.values()):
            if filename and _UNSPLIT_ROW.search(filename):
                raise RowError(f"{filename!r:.200} does not use the header's separator")
            label_file.add_recording(filename)
            return
        if self.verdict_indices and not status and is_rejected(cells, self.verdict_indices):
            label_file.add_recording(filename)
            return
        onset, offset = self._parse_times(label_file, cells)

        if self.presence_index is not None:
            presences = {
                self.presence_index: self.finder.parse_presence(cells, self.presence_index)
            }
        labels = [label]
        if presences:
            label_file.add_recording(filename)
            if "unknown" in presences.values():
                label_file.add_unknown_span(filename, onset, offset)
            labels = [
                label if index == self.presence_index else self.header.titles[index]
                for index, presence in presences.items()
                if presence == "positive"
            ]
        if self.label_index is not None and self.requires_label and labels and not label:
            raise RowError(f"{names[self.label_index]} is empty")
        low_hz = high_hz = None
        if self.frequency_indices:
            low_hz, high_hz = (
                self.finder.parse_hz(cells, index) for index in self.frequency_indices
            )
        score = None if self.score_index is None else parse_score(cells[self.score_index])
        for name in labels:
            label_file.add_event(
                filename,
                onset,
                offset,
                name,
                score=score,
                status=status,
                low_hz=low_hz,
                high_hz=high_hz,
            )

    def _parse_times(self, label_file: LabelFile, cells: list[str]) -> tuple[float, float]:
        """Return the row's onset and offset in seconds."""
        if self.time_format_index is not None:
            time_format = cells[self.time_format_index]
            if _SAMPLE_FORMAT.search(time_format):
                raise RowError(f"times are in {time_format!r:.40}. Export them as decimal")
        onset_text, end_text = cells[self.onset_index], cells[self.end_index]
        if self.onset_units_per_second > 1 or self.end_units_per_second > 1:
            check_milliseconds(onset_text, end_text)
        names = self.header.names
        onset = label_file.parse_seconds(onset_text, names[self.onset_index])
        end = label_file.parse_seconds(end_text, names[self.end_index])
        onset, end = onset / self.onset_units_per_second, end / self.end_units_per_second
        return onset, round(onset + end, 9) if self.has_duration else end

    def _is_class_column(self, index: int) -> bool:
        """Return whether a requested label column holds the presence of the class that it names.

        Classes may themselves be named `0` and `1`, so such values need fixed windows as evidence.
        """
        name = self.header.names[index]
        if name in ("sound", "event"):
            classes = self.finder.find_classes({self.onset_index, self.end_index})
            return len(classes) > 1 and self.finder.values[index] <= {"0", "1"}
        if name == "name" or LABEL_NAME.fullmatch(name):
            return False
        if index not in self.finder.find_classes({self.onset_index, self.end_index}):
            return False
        values = {value.upper() for value in self.finder.values[index]}
        return bool(values & {"POS", "NEG", "UNK", "TRUE", "FALSE"}) or self._has_fixed_windows()

    def _find_name_column(self) -> int | None:
        """Return the index of `Name`, the class in Audition and Reaper, unless it is a file."""
        names = self.header.names
        if "name" not in names:
            return None
        index = names.index("name")
        if self.finder.has_audio_names(index):
            return None
        is_region_list = self.time_format_index is not None or names[:2] == ["#", "name"]
        has_recording = self.header.find_columns(RECORDING_NAME) or is_named_for_audio(
            self.finder.text_file.path
        )
        return index if self.finder.values[index] and (is_region_list or has_recording) else None

    def _reject_ambiguous_flags(self) -> None:
        """Raise if the presence columns may be flags, and a text column may hold the classes."""
        names, titles = self.header.names, self.header.titles
        text_indices = self.finder.list_text_columns(self.used_indices)
        candidates = [
            titles[index] for index in text_indices if not _CONTEXT_NAME.fullmatch(names[index])
        ]
        if candidates and not (len(self.class_indices) > 2 and self._has_fixed_windows()):
            class_titles = ", ".join(titles[index] for index in self.class_indices)
            raise InputError(
                f"{self.finder.location}: the class could be in column {' or '.join(candidates)}. "
                "If so, choose it with --label-column. If the classes are "
                f"{class_titles:.200}, rename that column to notes"
            )

    def _find_status(self) -> int | None:
        """Return the index of a review's `status`, but not of, say, a conservation status."""
        if "status" not in self.header.names:
            return None
        index = self.header.names.index("status")
        values = map(str.lower, self.finder.values[index])
        return index if any(map(_REVIEW_VALUE.fullmatch, values)) else None

    def _reject_class_scores(self, used_indices: set[int | None]) -> None:
        """Raise for a column of per-class scores or counts: not every row of it is an event."""
        for index in self.finder.list_unused_columns(used_indices):
            numbers = [parse_number(value) for value in self.finder.values[index]]
            if not numbers or None in numbers:
                continue
            is_probability = all(0 <= (number or 0) <= 1 for number in numbers)
            if is_probability or (not self.class_indices and self._has_fixed_windows()):
                raise InputError(
                    f"{self.finder.location}: column {self.header.titles[index]!r} holds scores "
                    "or counts, not labels. Convert them to 1 and 0, or add a column event_label"
                )

    def _has_fixed_windows(self) -> bool:
        """Return whether the first rows all have the same duration, as analysis windows do."""
        durations = []
        for _, cells in islice(self.finder.text_file.iterate_rows(self.header), 100):
            onset, end = (
                parse_number(cells[index]) or 0 for index in (self.onset_index, self.end_index)
            )
            durations.append(round(end if self.has_duration else end - onset, 6))
        return len(durations) > 1 and len(set(durations)) == 1 and durations[0] > 0
