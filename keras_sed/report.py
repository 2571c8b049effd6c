"""Evaluation results, and the formatting of tables as text and HTML."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

_AVERAGES_LEGEND = "(macro): mean over classes; (micro): all classes pooled"
_EVENT_LEGEND = (
    "events: in the reference; found: detections; F1, precision and recall: in %",
    "ER: error rate, in errors per reference event; seg: by segment instead of by event",
    _AVERAGES_LEGEND,
)
_TAG_LEGEND = (
    "files: with the class in the reference; found: tagged with it; F1, precision and recall: in %",
    _AVERAGES_LEGEND,
)
# A confusion table with more classes than this numbers its columns, to fit a terminal.
_MAX_NAMED_COLUMNS = 6
_CURVE_PRECISIONS = (0.5, 0.8, 0.9, 0.95)
_CURVE_CAPTION = (
    "Precision-recall curves, matched by overlap, in %. AP: average precision; "
    "R@P90: the highest recall at a precision of 90% or more"
)
_CONFUSION_CAPTION = "Confusion table, matched by overlap. Rows: true class; columns: detected as"
_PRECISION_LEGEND = (
    "checked: candidates with a label or a mark; found: those over the threshold",
    "true: those found that overlap a true event of their class",
    "precision and its 95% confidence interval: in %, weighted by how a review was sampled",
)
_REVIEW_CAPTION = (
    "Precision among reviewed detections, in %: one is right if it overlaps a confirmed mark. "
    "Marks cover only a sample of the detections, so missed events are not measured"
)


@dataclass(frozen=True)
class Protocol:
    """The tolerances within which a detection matches a reference event.

    Attributes:
        name: The protocol's name, as reports show it.
        collar_seconds: The maximum difference between the onsets.
        offset_share: The offsets may differ by this fraction of the reference event's duration, or
            by `collar_seconds` if that is more. `None` ignores offsets.
        segment_seconds: The segment length of the segment-based metrics.
    """

    name: str
    collar_seconds: float
    offset_share: float | None
    segment_seconds: float = 1.0

    def __str__(self) -> str:
        collar = f"{self.collar_seconds:g} s"
        offset_rule = (
            "ignored"
            if self.offset_share is None
            else f"within {collar} or {100 * self.offset_share:g}% of the length"
        )
        return (
            f"{self.name}: onset within {collar}, offset {offset_rule}; "
            f"segments of {self.segment_seconds:g} s"
        )


@dataclass(frozen=True)
class Metrics:
    """Ratios, each `None` if it is undefined, and the counts from which they are computed.

    `f1`, `precision` and `recall` are from 0 to 1. `error_rate` is errors per reference, and may
    exceed 1. The counts are of events, of segments or of files, depending on the metric.
    """

    f1: float | None
    precision: float | None
    recall: float | None
    error_rate: float | None
    references: int
    detections: int
    matches: int


@dataclass(frozen=True)
class Breakdown:
    """Metrics averaged over the classes with references (`macro`), pooled (`micro`), by class."""

    macro: Metrics
    micro: Metrics
    classes: dict[str, Metrics]


@dataclass(frozen=True)
class FalseAlarms:
    """The `count` of detections that overlap no reference event of their class, in `hours`."""

    count: int
    hours: float

    def __str__(self) -> str:
        rate = self.count / self.hours if self.hours else 0
        return f"False alarms per hour: {rate:.1f} ({self.count} in {self.hours:.3g} hours)"


@dataclass(frozen=True)
class Interval:
    """The 95% confidence interval of a macro F1, from 0 to 1, over `sources` recordings."""

    low: float
    high: float
    sources: int

    def __str__(self) -> str:
        return (
            f"Macro F1, 95% confidence interval: {100 * self.low:.0f} to {100 * self.high:.0f} "
            f"(over {self.sources} source recordings)"
        )


@dataclass(frozen=True)
class Curve:
    """A precision-recall curve. Its lists have one entry per distinct score, highest first.

    Attributes:
        references: The number of reference events.
        average_precision: The sum of each gain in recall times its precision, or `None` without
            references.
        scores: The lowest score of the detections that each entry counts.
        detections: The number of those detections.
        precision: The fraction of them that overlap a reference event of their class.
        recall: The fraction of the reference events that they overlap.
    """

    references: int
    average_precision: float | None
    scores: list[float]
    detections: list[int]
    precision: list[float]
    recall: list[float]

    def compute_max_recall(self, min_precision: float) -> float | None:
        """Return the highest recall at `min_precision` or more, or `None` without references."""
        points = zip(self.precision, self.recall, strict=True)
        recalls = (recall for precision, recall in points if precision >= min_precision)
        return max(recalls, default=0.0) if self.references else None


@dataclass(frozen=True)
class Curves:
    """Precision-recall curves by class and pooled (`micro`), and the mean average precision."""

    mean_average_precision: float | None
    micro: Curve
    classes: dict[str, Curve]

    def format_rows(self) -> Sequence[Sequence[str]]:
        """Return the cells of the printed table, with its header."""
        rows = [["class", "events", "AP", *(f"R@P{100 * value:g}" for value in _CURVE_PRECISIONS)]]
        for name, curve in [*self.classes.items(), ("(micro)", self.micro)]:
            ratios = curve.average_precision, *map(curve.compute_max_recall, _CURVE_PRECISIONS)
            rows.append([name, str(curve.references), *map(format_percent, ratios)])
        macro_cells = ["(macro)", rows[-1][1], format_percent(self.mean_average_precision)]
        rows.insert(-1, macro_cells + [""] * len(_CURVE_PRECISIONS))
        return rows


@dataclass(frozen=True)
class Confusion:
    """Event `counts` by true class (rows) and detected class (columns), in the order of `classes`.

    An extra last column counts missed events, and an extra last row false positives.
    """

    classes: list[str]
    counts: list[list[int]]

    def format_rows(self) -> Sequence[Sequence[str]]:
        """Return the cells of the printed table, with its header."""
        row_names = column_names = self.classes
        if len(self.classes) > _MAX_NAMED_COLUMNS:
            column_names = [str(number) for number in range(1, len(self.classes) + 1)]
            row_names = list(map(" ".join, zip(column_names, self.classes, strict=True)))
        rows = zip([*row_names, "(false positive)"], self.counts, strict=True)
        header = ["class", *column_names, "(missed)"]
        return [header, *([name, *map(str, counts)] for name, counts in rows)]


@dataclass(frozen=True)
class PrecisionEstimate:
    """The precision above a threshold, on the data that chose that threshold.

    Attributes:
        threshold: The class's threshold, which is 1 if it is disabled; `None` for pooled classes.
        candidates: The number of candidate events with a label or a review mark.
        detections: The number of those that score over the threshold.
        true_positives: The number of detections that overlap a true event of their class.
        precision: Their weighted fraction, or `None` without detections.
        low: The lower end of its 95% confidence interval.
        high: The upper end of that interval.
    """

    threshold: float | None
    candidates: int
    detections: int
    true_positives: int
    precision: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class PrecisionReport:
    """The thresholds for `min_precision`, by class and pooled (`micro`). Print it for a table."""

    min_precision: float
    classes: dict[str, PrecisionEstimate]
    micro: PrecisionEstimate

    @property
    def disabled_classes(self) -> list[str]:
        """The classes that cannot reach `min_precision`, and are never detected."""
        return [name for name, estimate in self.classes.items() if estimate.threshold == 1]

    def __str__(self) -> str:
        table = format_table(self._format_rows())
        return "\n".join([self._format_caption(), table, *_PRECISION_LEGEND])

    def _repr_html_(self) -> str:
        caption = ". ".join([self._format_caption(), *_PRECISION_LEGEND])
        return format_html_table(self._format_rows(), caption)

    def _format_caption(self) -> str:
        return f"Thresholds for a precision of {self.min_precision:g}"

    def _format_rows(self) -> Sequence[Sequence[str]]:
        rows = [["class", "threshold", "checked", "found", "true", "precision", "interval"]]
        for name, estimate in [*self.classes.items(), ("(micro)", self.micro)]:
            threshold = "" if estimate.threshold is None else f"{estimate.threshold:.6f}"
            counts = estimate.candidates, estimate.detections, estimate.true_positives
            interval = "n/a"
            if estimate.low is not None and estimate.high is not None:
                interval = f"{100 * estimate.low:.0f} to {100 * estimate.high:.0f}"
            cells = [name, "disabled" if estimate.threshold == 1 else threshold, *map(str, counts)]
            rows.append([*cells, format_percent(estimate.precision), interval])
        return rows


@dataclass(frozen=True)
class Report:
    """Event-based and segment-based metrics. Print it for a table.

    Attributes:
        protocol: The tolerances that were applied.
        files: The number of recordings scored.
        event: The event-based metrics.
        segment: The segment-based metrics.
        psds: `psds1` and `psds2`, if they were requested.
        false_alarms: Their count and the audio's duration. Only training and calibration set it.
        f1_interval: The uncertainty of `event.macro.f1`, if two or more recordings have events.
        curves: Precision-recall curves and average precision, if they were requested.
        confusion: The confusion table, if it was requested.
    """

    protocol: Protocol
    files: int
    event: Breakdown
    segment: Breakdown
    psds: dict[str, float] | None = None
    false_alarms: FalseAlarms | None = None
    f1_interval: Interval | None = None
    curves: Curves | None = None
    confusion: Confusion | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as nested dictionaries, as `evaluate --json` prints them."""
        return asdict(self)

    def __str__(self) -> str:
        table = format_table(self._format_rows())
        lines = [str(self.protocol), table, *_EVENT_LEGEND, *self._format_notes()]
        for rows, caption in self._list_extra_tables():
            lines += "", caption, format_table(rows)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        caption = ". ".join([str(self.protocol), *_EVENT_LEGEND, *self._format_notes()])
        tables = [(self._format_rows(), caption), *self._list_extra_tables()]
        return "".join(format_html_table(*table) for table in tables)

    def _list_extra_tables(self) -> list[tuple[Sequence[Sequence[str]], str]]:
        tables = (self.curves, _CURVE_CAPTION), (self.confusion, _CONFUSION_CAPTION)
        return [(table.format_rows(), caption) for table, caption in tables if table]

    def _format_notes(self) -> list[str]:
        notes = [f"{name.upper()} {value:.3f}" for name, value in (self.psds or {}).items()]
        return notes + [str(note) for note in (self.f1_interval, self.false_alarms) if note]

    def _format_rows(self) -> Sequence[Sequence[str]]:
        def format_row(name: str, by_event: Metrics, by_segment: Metrics) -> list[str]:
            return [
                name,
                str(by_event.references),
                str(by_event.detections),
                format_percent(by_event.f1),
                format_percent(by_event.precision),
                format_percent(by_event.recall),
                _format_error_rate(by_event.error_rate),
                format_percent(by_segment.f1),
                _format_error_rate(by_segment.error_rate),
            ]

        event, segment = self.event, self.segment
        return [
            ["class", "events", "found", "F1", "precision", "recall", "ER", "seg F1", "seg ER"],
            *(
                format_row(name, event.classes[name], segment.classes[name])
                for name in event.classes
            ),
            format_row("(macro)", event.macro, segment.macro),
            format_row("(micro)", event.micro, segment.micro),
        ]


@dataclass(frozen=True)
class ReviewReport(Report):
    """Scores against review marks, which cover a sample of some detector's output.

    Missed events were never reviewed, so only precision is defined. In `event`, `references` counts
    the confirmed marks, `detections` the detections that overlap a mark, and `matches` those that
    overlap a confirmed one. The ratios in `segment` are all `None`.
    """

    def __str__(self) -> str:
        return "\n".join([_REVIEW_CAPTION, format_table(self._format_rows())])

    def _repr_html_(self) -> str:
        return format_html_table(self._format_rows(), _REVIEW_CAPTION)

    def _format_rows(self) -> Sequence[Sequence[str]]:
        rows = [["class", "confirmed marks", "reviewed detections", "right", "wrong", "precision"]]
        for name, metrics in [*self.event.classes.items(), ("(micro)", self.event.micro)]:
            right_count, wrong_count = metrics.matches, metrics.detections - metrics.matches
            counts = metrics.references, metrics.detections, right_count, wrong_count
            rows.append([name, *map(str, counts), format_percent(metrics.precision)])
        return rows


@dataclass(frozen=True)
class TagReport:
    """Audio tagging metrics: which classes each file contains. The counts are of files."""

    files: int
    tags: Breakdown

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as nested dictionaries, as `evaluate --json` prints them."""
        return asdict(self)

    def __str__(self) -> str:
        return "\n".join([self._format_caption(), format_table(self._format_rows()), *_TAG_LEGEND])

    def _repr_html_(self) -> str:
        caption = ". ".join([self._format_caption(), *_TAG_LEGEND])
        return format_html_table(self._format_rows(), caption)

    def _format_caption(self) -> str:
        return f"Tags of {self.files} files. Times are not scored"

    def _format_rows(self) -> Sequence[Sequence[str]]:
        rows = [["class", "files", "found", "F1", "precision", "recall"]]
        averages = [("(macro)", self.tags.macro), ("(micro)", self.tags.micro)]
        for name, metrics in [*self.tags.classes.items(), *averages]:
            ratios = map(format_percent, (metrics.f1, metrics.precision, metrics.recall))
            rows.append([name, str(metrics.references), str(metrics.detections), *ratios])
        return rows


def format_percent(ratio: float | None) -> str:
    """Format `ratio` as a percentage with two decimals and no sign, or `None` as `n/a`."""
    return "n/a" if ratio is None else f"{100 * ratio:.2f}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as plain text, with the first column left-aligned and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def format_html_table(rows: Sequence[Sequence[str]], caption: str) -> str:
    """Format `rows` as HTML for a notebook. The first row is the header."""

    def format_row(row: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"

    head, body = format_row(rows[0], "th"), "".join(format_row(row, "td") for row in rows[1:])
    return f"<p>{escape(caption)}</p><table><thead>{head}</thead><tbody>{body}</tbody></table>"


def _format_error_rate(rate: float | None) -> str:
    return "n/a" if rate is None else f"{rate:.2f}"
