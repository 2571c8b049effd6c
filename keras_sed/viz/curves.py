"""Line plots: training curves, error rate against threshold, and precision against recall."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from keras_sed.calibration.search import compute_error_curves
from keras_sed.errors import InputError
from keras_sed.evaluation.pairing import EventSource
from keras_sed.inference.detector import Detector
from keras_sed.labels.colours import PALETTE, colours
from keras_sed.report import Report, TagReport
from keras_sed.types import PathLike
from keras_sed.viz import style

# A metric's prefix in the logs, with its legend entry and its matplotlib format string.
_HISTORY_SERIES = (
    ("", "training", ".-"),
    ("val_", "validation", "x--"),
    ("val_teacher_", "teacher", "+:"),
)
# Line styles tell apart the classes whose colours repeat.
_LINE_STYLES = ("-", "--", ":", "-.")


def history(
    source: Detector | Mapping[str, Sequence[float]] | Any,
    figure: str = "loss",
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the training and validation curves of one metric, by epoch.

    Args:
        source: A detector from `train`, the `History` that `fit` returns, or its `history`.
        figure: The metric's name, without the prefix `val_`.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the history has no metric `figure`.

    Example:
        ```python
        keras_sed.viz.history(keras_sed.load("model"), "average_precision")
        ```
    """
    if isinstance(source, Detector):
        source = source.description
    logs: Any = getattr(source, "history", source)
    if not any(prefix + figure in logs for prefix, _, _ in _HISTORY_SERIES):
        raise InputError(f"the history has no {figure}; its metrics: {', '.join(logs) or 'none'}")
    ax, entries = style.prepare_axes(ax), []
    for prefix, name, line_format in _HISTORY_SERIES:
        if prefix + figure in logs:
            values = np.array(logs[prefix + figure], float)
            (line,) = ax.plot(1 + np.arange(len(values)), values, line_format, color="0.15")
            entries.append((line, name))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Epoch", ylabel=figure.replace("_", " ").capitalize(), ylim=(0, None))
    style.add_legend(ax, entries)
    return ax


def thresholds(
    detector: Detector,
    reference: EventSource,
    audio: PathLike,
    *,
    protocol: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each class's event-based error rate against its threshold, and mark the current one.

    Args:
        detector: The detector to run.
        reference: The reference events, or a label file, or a directory of label files.
        audio: The directory of the reference's recordings.
        protocol: `"dcase2019"` or `"dcase2017"`. Default: as in `evaluate`.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Example:
        ```python
        keras_sed.viz.thresholds(detector, "labels.tsv", "recordings")
        ```
    """
    grid = np.arange(1, 100) / 100
    curves, tolerances = compute_error_curves(detector, reference, audio, grid, protocol)
    ax, colour_by_class, entries = style.prepare_axes(ax), colours(detector.classes), []
    for name, error_rates in curves.items():
        (line,) = ax.plot(grid, error_rates, color=colour_by_class[name])
        entries.append((line, name))
        threshold = detector.description.decoding.thresholds[detector.classes.index(name)]
        ax.plot(
            threshold, np.interp(threshold, grid, error_rates), "o", color=colour_by_class[name]
        )
    entries.append((Line2D([], [], linestyle="", marker="o", color="0.3"), "current threshold"))
    # The y axis includes every curve's minimum, and otherwise ends at 2 or below.
    min_top = max([1.1, *(1.3 * min(error_rates) for error_rates in curves.values())])
    protocol_text = f"{tolerances.name}, collar {tolerances.collar_seconds:g} s"
    ax.set(xlabel="Threshold", ylabel=f"Errors per reference event\n{protocol_text}")
    ax.set(xlim=(0, 1), ylim=(-0.02, max(min_top, min(ax.get_ylim()[1], 2))))
    style.add_legend(ax, entries)
    return ax


def precision_recall(report: Report | TagReport, *, ax: Axes | None = None) -> Axes:
    """Plot the precision-recall curve of each class that has references, and of all classes.

    Args:
        report: The result of `evaluate` with `curves=True`.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `report` has no curves.

    Example:
        ```python
        keras_sed.viz.precision_recall(keras_sed.evaluate("labels.tsv", "events.tsv", curves=True))
        ```
    """
    if not (isinstance(report, Report) and report.curves):
        raise InputError("report has no curves: pass the result of evaluate(..., curves=True)")
    curves = {name: curve for name, curve in report.curves.classes.items() if curve.references}
    ax, entries = style.prepare_axes(ax, (8 + 3 * ((len(curves) + 1) // 16), 4.5)), []
    series = [
        (name, curves[name], colour, _LINE_STYLES[index // len(PALETTE) % 4], 1.2)
        for index, (name, colour) in enumerate(colours(curves).items())
    ]
    series.append(("all classes", report.curves.micro, "0.1", "-", 2.5))
    for name, curve, colour, line_style, width in series:
        recalls = [0.0, *curve.recall] if curve.recall else []
        (line,) = ax.step(
            recalls,
            curve.precision[:1] + curve.precision,
            color=colour,
            linestyle=line_style,
            linewidth=width,
        )
        entries.append((line, f"{name} (AP {100 * (curve.average_precision or 0):.1f}%)"))
    ax.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.01), ylim=(0, 1.02))
    ax.set_title("Events matched by overlap")
    style.add_legend(ax, entries)
    return ax
