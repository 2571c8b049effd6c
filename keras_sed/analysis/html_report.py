"""Renders counts as one HTML file, with inline SVG plots and no scripts or external resources."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from html import escape
from itertools import islice, pairwise
from typing import TypeAlias

from keras_sed.analysis.counting import VALUE_COLUMNS, CountOptions, Counts, GroupValue, Totals
from keras_sed.analysis.timeline import MICROSECONDS
from keras_sed.labels.writers import escape_text
from keras_sed.report import format_html_table

MAX_PLOTTED_CLASSES = 24
MAX_PLOTTED_DIRECTORIES = 100
MAX_TABLE_ROWS = 5000

_Groups: TypeAlias = Mapping[tuple[GroupValue, ...], Totals]

_HOUR_MICROSECONDS = 3600 * MICROSECONDS
# White for no events, then ColorBrewer's YlGnBu without its lightest step.
_COLOURS = ("#fff", "#edf8b1", "#c7e9b4", "#7fcdbb", "#41b6c4", "#1d91c0", "#225ea8", "#0c2c84")
_UNRECORDED_COLOUR = "#e0e0e0"
_LEFT, _TOP, _HOUR_WIDTH, _WIDTH = 110, 10, 16, 510
_BAR_HEIGHT, _ROW_HEIGHT, _MAX_HEAT_MAP_HEIGHT = 140, 16, 380
_MAX_LABEL_CHARACTERS, _MAX_LISTED_GAP_DAYS = 17, 60
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Sound event summary</title><style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b1b; background: #fff; max-width: 1100px;
  margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.6em; border-bottom: 1px solid #ccc }
.plots { display: flex; flex-wrap: wrap; gap: 1em 2em }
figure { margin: 0; flex: 0 1 510px; break-inside: avoid }
figcaption { font-weight: 600 }
svg { width: 100%; font-size: 11px }
.note { white-space: pre-wrap; border-left: 4px solid #e69f00; background: #fff8e8; padding: .5em }
.table { overflow-x: auto; overflow-wrap: normal }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .8em; text-align: right; border-bottom: 1px solid #e4e4e4 }
th:first-child, td:first-child { text-align: left }
</style><h1>Sound event summary</h1>
"""


def render_report(counts: Counts, options: CountOptions) -> Iterator[str]:
    """Yield the parts of the report: notes, totals, each class's plots, and the table."""
    overall = counts.group_by(()).get((), Totals())
    by_hour, by_day = counts.group_by(["hour"]), counts.group_by(["day", "hour"])
    by_directory = counts.group_by(["directory", "hour"])
    days = sorted({day for day, _ in by_day if isinstance(day, date)})
    directories = sorted({str(directory) for directory, _ in by_directory})
    classes = sorted(counts.classes, key=lambda label: -overall.event_counts[label])
    unit = "Events per recorded hour" if counts.has_recorded_time else "Events"

    yield _HEAD
    if days:
        clock = f"in {options.output_zone}" if options.output_zone else "by the recorders' clocks"
        yield f"<p>From {days[0]} to {days[-1]}. Days and hours are {_escape(clock)}.</p>"
    yield from (f'<p class="note">{_escape(note)}</p>' for note in counts.notes)
    yield _render_totals(counts, overall, classes)
    if not days:
        yield "<p>The recordings have no start times, so there are no plots by day or hour.</p>"
    elif len(classes) > MAX_PLOTTED_CLASSES or len(directories) > MAX_PLOTTED_DIRECTORIES:
        yield (
            f"<p>Plots show at most the {MAX_PLOTTED_CLASSES} most frequent classes and the first "
            f"{MAX_PLOTTED_DIRECTORIES} directories.</p>"
        )
    for label in classes[:MAX_PLOTTED_CLASSES] if days else ():
        yield f'<h2>{_escape(label)}</h2><div class="plots">'
        yield _render_bars(f"{unit}, by hour of the day", _compute_rates(by_hour, label, counts))
        if len(directories) > 1:
            rates = _compute_rates(by_directory, label, counts)
            rows = directories[:MAX_PLOTTED_DIRECTORIES]
            yield _render_heat_map(f"{unit}, by directory", rates, rows, _ROW_HEIGHT)
        day_rows = _list_day_rows(days)
        row_height = max(min(_MAX_HEAT_MAP_HEIGHT // len(day_rows), _ROW_HEIGHT), 1)
        rates = _compute_rates(by_day, label, counts)
        yield _render_heat_map(f"{unit}, by day", rates, day_rows, row_height)
        yield "</div>"
    if options.by:
        yield _render_rows(counts, options.by)
    yield "</html>\n"


def _escape(text: str) -> str:
    return escape(escape_text(text))


def _format_value(value: GroupValue | float) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}"
    return "" if value is None else escape_text(str(value))


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _render_totals(counts: Counts, overall: Totals, classes: Sequence[str]) -> str:
    hours = overall.recorded_microseconds / _HOUR_MICROSECONDS
    rows = [["Class", "Events", "Seconds of events", "Events per recorded hour"]]
    for label in classes:
        count = overall.event_counts[label]
        seconds = overall.event_microseconds[label] / MICROSECONDS
        values = seconds if counts.has_event_times else None, count / hours if hours else None
        rows.append([_format_value(label), f"{count:,}", *map(_format_value, values)])
    caption = f"{sum(overall.event_counts[label] for label in classes):,} events"
    if counts.has_recorded_time:
        caption += f" in {hours:,.2f} recorded hours"
    return f'<div class="table">{format_html_table(rows, caption + ".")}</div>'


def _render_rows(counts: Counts, by: Sequence[str]) -> str:
    rows = [
        list(map(_format_value, row)) for row in islice(counts.iterate_rows(by), MAX_TABLE_ROWS + 1)
    ]
    caption = "Only groups that were recorded have rows."
    if len(rows) > MAX_TABLE_ROWS:
        caption += f" These are the first {MAX_TABLE_ROWS:,}; write a .csv file for all of them."
    table = format_html_table([[*by, *VALUE_COLUMNS], *rows[:MAX_TABLE_ROWS]], caption)
    return f'<h2>By {", ".join(by)}</h2><div class="table">{table}</div>'


def _list_day_rows(days: Sequence[date]) -> list[GroupValue]:
    """List every day from the first to the last. A long gap, as after a clock reset, is one row."""
    rows: list[GroupValue] = [days[0]]
    for previous_day, day in pairwise(days):
        gap_days = (day - previous_day).days
        if gap_days > _MAX_LISTED_GAP_DAYS:
            rows += ["…", day]
        else:
            rows += (previous_day + timedelta(index + 1) for index in range(gap_days))
    return rows


def _compute_rates(
    groups: _Groups, label: str, counts: Counts
) -> dict[tuple[GroupValue, ...], float]:
    """Return the events per recorded hour of each group, or without recorded time their number."""
    if not counts.has_recorded_time:
        return {key: totals.event_counts[label] for key, totals in groups.items()}
    return {
        key: totals.event_counts[label] * _HOUR_MICROSECONDS / totals.recorded_microseconds
        for key, totals in groups.items()
        if totals.recorded_microseconds
    }


def _render_bars(title: str, rates: Mapping[tuple[GroupValue, ...], float]) -> str:
    max_rate = max(rates.get((hour,), 0) for hour in range(24)) or 1
    shapes = []
    for hour in range(24):
        rate = rates.get((hour,))
        height = _BAR_HEIGHT * (1 if rate is None else rate / max_rate)
        colour = _UNRECORDED_COLOUR if rate is None else _COLOURS[-2]
        description = "not recorded" if rate is None else _format_rate(rate)
        shapes.append(
            f'<rect x="{_LEFT + hour * _HOUR_WIDTH + 1}" y="{_TOP + _BAR_HEIGHT - height:.1f}" '
            f'width="{_HOUR_WIDTH - 2}" height="{height:.1f}" fill="{colour}">'
            f"<title>{hour:02}:00, {description}</title></rect>"
        )
    for share in (0, 0.5, 1):
        y = _TOP + _BAR_HEIGHT * (1 - share)
        shapes.append(_render_row_label(_format_rate(share * max_rate), y))
    return _render_figure(title, shapes, _BAR_HEIGHT, [])


def _render_heat_map(
    title: str,
    rates: Mapping[tuple[GroupValue, ...], float],
    rows: Sequence[GroupValue],
    row_height: int,
) -> str:
    """Draw `rates`, keyed by row and hour. The cells of one colour are one path, to save space."""
    cells = [
        (row_index, hour, rates[row, hour])
        for row_index, row in enumerate(rows)
        for hour in range(24)
        if (row, hour) in rates
    ]
    max_rate, level_count = max((rate for *_, rate in cells), default=0) or 1, len(_COLOURS) - 1
    paths = defaultdict(list)
    for row_index, hour, rate in cells:
        # A square-root scale keeps low rates visible beside a chorus.
        colour = _COLOURS[math.ceil(level_count * math.sqrt(rate / max_rate))]
        x, y = _LEFT + hour * _HOUR_WIDTH, _TOP + row_index * row_height
        paths[colour].append(f"M{x} {y}h{_HOUR_WIDTH}v{row_height}H{x}z")
    height = len(rows) * row_height
    shapes = [_render_rectangle(_LEFT, _TOP, 24 * _HOUR_WIDTH, height, _UNRECORDED_COLOUR)]
    shapes += (f'<path fill="{colour}" d="{"".join(path)}"/>' for colour, path in paths.items())
    for row_index in range(0, len(rows), math.ceil(_ROW_HEIGHT / row_height)):
        centre = _TOP + (row_index + 0.5) * row_height
        shapes.append(_render_row_label(str(rows[row_index]), centre))
    legend = [(_COLOURS[0], "0")] + [
        (colour, "≤" + _format_rate(max_rate * (level / level_count) ** 2))
        for level, colour in enumerate(_COLOURS[1:], 1)
    ]
    return _render_figure(title, shapes, height, legend)


def _render_rectangle(x: int, y: int, width: int, height: int, colour: str) -> str:
    return (
        f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}" stroke="#999"/>'
    )


def _render_row_label(text: str, y: float) -> str:
    is_long = len(text) > _MAX_LABEL_CHARACTERS
    short_text = f"{text[:7]}…{text[-9:]}" if is_long else text
    return (
        f'<text x="{_LEFT - 5}" y="{y + 4:.1f}" text-anchor="end">{_escape(short_text)}'
        f"<title>{_escape(text)}</title></text>"
    )


def _render_figure(
    title: str, shapes: list[str], height: int, legend: Sequence[tuple[str, str]]
) -> str:
    """Add the axis of hours and the `legend`, pairs of a colour and a text, below `shapes`."""
    bottom = _TOP + height
    shapes = [*shapes, _render_rectangle(_LEFT, _TOP, 24 * _HOUR_WIDTH, height, "none")]
    for hour in range(0, 25, 3):
        x = _LEFT + hour * _HOUR_WIDTH
        shapes.append(f'<text x="{x}" y="{bottom + 14}" text-anchor="middle">{hour:02}:00</text>')
    for index, (colour, text) in enumerate([(_UNRECORDED_COLOUR, "no audio"), *legend]):
        x = _LEFT + index * 43
        shapes.append(_render_rectangle(x, bottom + 24, 40, 9, colour))
        shapes.append(f'<text x="{x + 20}" y="{bottom + 45}" text-anchor="middle">{text}</text>')
    return (
        f'<figure><figcaption>{title}</figcaption><svg role="img" aria-label="{title}" '
        f'viewBox="0 0 {_WIDTH} {bottom + 52}">{"".join(shapes)}</svg></figure>'
    )
