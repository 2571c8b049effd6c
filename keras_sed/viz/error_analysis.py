"""Error analysis plots: error counts, onset errors, and the confusion matrix."""

from collections import Counter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from keras_sed.evaluation.error_analysis import analyze_errors
from keras_sed.evaluation.pairing import EventSource
from keras_sed.evaluation.protocols import choose_collar_seconds
from keras_sed.labels.colours import colours
from keras_sed.viz import style

_BAR_HEIGHT = 0.28
_BIN_COUNT = 24


def errors(
    reference: EventSource,
    estimate: EventSource,
    *,
    collar_seconds: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each class's counts of misses, false alarms, and detections with a wrong onset.

    Args:
        reference: The reference events, or a label file, or a directory of label files.
        estimate: The detections, in any of those forms.
        collar_seconds: The onset tolerance, in seconds. Default: as in `evaluate`.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Example:
        ```python
        keras_sed.viz.errors("labels.tsv", "events.tsv").figure.savefig("errors.png")
        ```
    """
    analysis = analyze_errors(reference, estimate)
    if collar_seconds is None:
        collar_seconds = choose_collar_seconds(analysis.references)
    shifted_events = [
        event
        for event, detection in analysis.matches
        if abs(detection.onset - event.onset) > collar_seconds
    ]
    series = (
        ("missed", [event for event, _ in analysis.misses], ""),
        ("false alarm", analysis.false_alarms, "////"),
        (f"onset off by over {collar_seconds:g} s", shifted_events, "..."),
    )
    classes, entries = analysis.classes, []
    ax = style.prepare_axes(ax, (7, 1.5 + 0.6 * len(classes)))
    class_colours = list(colours(classes).values())
    for index, (error_type, events, hatch) in enumerate(series):
        counts = Counter(event.label for event in events)
        bars = ax.barh(
            np.arange(len(classes)) + _BAR_HEIGHT * (index - 1),
            [counts[name] for name in classes],
            _BAR_HEIGHT,
            color=class_colours,
            hatch=hatch,
            edgecolor="white",
        )
        ax.bar_label(bars, padding=3)
        entries.append((Patch(facecolor="0.4", hatch=hatch, edgecolor="white"), error_type))
    ax.set_yticks(range(len(classes)), map(style.escape_mathtext, classes))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(
        xlabel="Events", xlim=(0, max(1.1 * ax.get_xlim()[1], 1)), ylim=(len(classes) - 0.4, -0.6)
    )
    style.add_legend(ax, entries)
    return ax


def onset_shifts(reference: EventSource, estimate: EventSource, *, ax: Axes | None = None) -> Axes:
    """Plot a histogram of onset errors in seconds, stacked by class. Positive errors are late.

    The outermost bins also count the 5% of errors that are beyond the axis.

    Args:
        reference: The reference events, or a label file, or a directory of label files.
        estimate: The detections, in any of those forms.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Example:
        ```python
        keras_sed.viz.onset_shifts("labels.tsv", "events.tsv")
        ```
    """
    analysis = analyze_errors(reference, estimate)
    shifts = np.array([detection.onset - event.onset for event, detection in analysis.matches])
    labels = np.array([event.label for event, _ in analysis.matches], str)
    max_shift = max(np.quantile(np.abs(shifts), 0.95) if len(shifts) else 1, 0.01)
    edges = np.linspace(-max_shift, max_shift, _BIN_COUNT + 1)
    ax, totals, entries = style.prepare_axes(ax), np.zeros(_BIN_COUNT), []
    for name, colour in colours(analysis.classes).items():
        counts, _ = np.histogram(shifts[labels == name].clip(-max_shift, max_shift), edges)
        ax.bar(
            edges[:-1], counts, np.diff(edges), totals, align="edge", color=colour, edgecolor="w"
        )
        entries.append((Patch(facecolor=colour), name))
        totals = totals + counts
    ax.axvline(0, color="0.2", linewidth=0.8)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(
        xlabel="Detected onset minus reference onset (s)",
        ylabel="Events",
        ylim=(0, 1.05 * max(totals.max(), 1)),
    )
    style.add_legend(ax, entries)
    return ax


def confusions(reference: EventSource, estimate: EventSource, *, ax: Axes | None = None) -> Axes:
    """Plot the confusion matrix of events, shaded by each cell's fraction of its row.

    The last column counts missed events, and the last row false alarms.

    Args:
        reference: The reference events, or a label file, or a directory of label files.
        estimate: The detections, in any of those forms.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Example:
        ```python
        keras_sed.viz.confusions("labels.tsv", "events.tsv")
        ```
    """
    confusion = analyze_errors(reference, estimate).count_confusions()
    counts = np.array(confusion.counts)
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    side_inches = min(2.8 + 0.45 * len(counts), 16)
    ax = style.prepare_axes(ax, (side_inches, side_inches))
    ax.imshow(fractions, "Greys", vmin=0, vmax=1.1)
    for row, column in np.argwhere(counts):
        colour = "white" if fractions[row, column] > 0.55 else "black"
        ax.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    names = [*map(style.escape_mathtext, confusion.classes), "(nothing)"]
    ax.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel="Detected as", ylabel="True class", title="Events")
    return ax
