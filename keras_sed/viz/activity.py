"""The activity plot: event counts by hour of the day and by date."""

import logging
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, time, timezone

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.dates import AutoDateLocator, DateFormatter
from matplotlib.ticker import MaxNLocator

from keras_sed import labels
from keras_sed.analysis.timeline import LocalClock, read_recording
from keras_sed.audio import find_audio_files
from keras_sed.audio.metadata import parse_zone
from keras_sed.errors import InputError, format_list
from keras_sed.events import Event, EventTable
from keras_sed.labels.colours import colours
from keras_sed.labels.names import FileIndex, normalize_name
from keras_sed.types import PathLike
from keras_sed.viz import style

logger = logging.getLogger(__name__)


def activity(
    events: EventTable | PathLike,
    audio: PathLike | None = None,
    *,
    label: str | None = None,
    zone: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the number of events in each hour of each day. Hours without a recording are grey.

    Args:
        events: An event table or a label file. Start times are parsed from its file names.
        audio: The directory of the recordings, whose headers give start times and durations.
        label: The class to count. Default: all classes.
        zone: A UTC offset, such as `"+02:00"`, to which start times with a time zone are
            converted. Other times stay in the recorder's local time.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If a recording's start time is unknown, or there are no events of `label`.

    Example:
        ```python
        keras_sed.viz.activity("events.tsv", "recordings", label="owl")
        ```
    """
    table = events if isinstance(events, EventTable) else labels.read(events)
    selected_events = [
        event
        for event in table
        if not label or normalize_name(event.label) == normalize_name(label)
    ]
    if label and not selected_events:
        raise InputError(f"there are no events with label {label!r}")
    counts = _count_by_hour(table, selected_events, audio, parse_zone(zone) if zone else None)

    first_day = min(counts).replace(hour=0)
    grid = np.full(((max(counts) - first_day).days + 1, 24), np.nan)
    for hour, count in counts.items():
        grid[(hour - first_day).days, hour.hour] = count
    colour = colours([label])[label] if label else "#1b1b3a"
    colour_map = LinearSegmentedColormap.from_list("", ["white", colour]).with_extremes(bad="0.85")
    days = np.datetime64(first_day) + np.arange(len(grid) + 1) * np.timedelta64(24, "h")
    ax = style.prepare_axes(ax, (8, 4))
    mesh = ax.pcolormesh(
        days, np.arange(25), grid.T, cmap=colour_map, vmin=0, vmax=max(*counts.values(), 1)
    )
    ax.figure.colorbar(mesh, ax=ax, label="Events per hour", ticks=MaxNLocator(integer=True))
    if len(grid) > 6:
        ax.xaxis.set_major_locator(AutoDateLocator(minticks=3, maxticks=7))
    else:
        ax.set_xticks(days[:-1] + np.timedelta64(12, "h"))
    ax.xaxis.set_major_formatter(DateFormatter("%d %b\n%Y"))
    ax.set(xlabel="Day (grey: not recorded)", ylabel="Hour of the day", yticks=range(0, 25, 3))
    ax.set_title(style.escape_mathtext(label or "All classes"))
    return ax


def _count_by_hour(
    table: EventTable, events: Iterable[Event], audio: PathLike | None, zone: timezone | None
) -> Counter[datetime]:
    """Count `events` in each hour that the recordings of `table` cover."""
    files = find_audio_files([audio]) if audio else {}
    paths = {name: files[file] for name, file in FileIndex(files).match(table.filenames).items()}
    recordings = {name: read_recording(name, paths.get(name), zone) for name in table.filenames}
    clocks = {name: LocalClock(item.start, zone) for name, item in recordings.items() if item.start}
    undated_names = [name for name in recordings if name not in clocks]
    if undated_names or not recordings:
        raise InputError(
            "these recordings have no start time in their name or header:"
            + format_list(undated_names, max_count=5)
        )
    counts: Counter[datetime] = Counter()
    for name, recording in recordings.items():
        if recording.conflict:
            logger.warning("%s: %s", name, recording.conflict)
        for day, hour, _ in clocks[name].split_span(0, recording.duration_microseconds or 0):
            counts[datetime.combine(day, time(hour))] = 0
    for event in events:
        onset = recordings[event.filename].to_microseconds(event.onset)
        day, hour, _ = next(clocks[event.filename].split_span(onset, onset))
        counts[datetime.combine(day, time(hour))] += 1
    return counts
