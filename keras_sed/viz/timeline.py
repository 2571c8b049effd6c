"""Timeline plots: a recording's spectrogram, above rows of scores and events."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from keras_sed import labels
from keras_sed.errors import InputError
from keras_sed.events import Event, EventTable
from keras_sed.inference.detector import Detector
from keras_sed.labels.colours import COLOUR_MAP, colours
from keras_sed.labels.names import FileIndex, normalize_name
from keras_sed.types import FloatArray, PathLike
from keras_sed.viz import style

# In data coordinates, in which a row is 1 high.
_SPECTROGRAM_HEIGHT, _ROW_SPACING = 3.2, 1.55
_MAX_ROW_COUNT = 10


class Timeline:
    """A plot of `recording` from `start` to `end` seconds, with rows below its spectrogram."""

    def __init__(
        self, detector: Detector, recording: PathLike, start: float, end: float | None
    ) -> None:
        if not 0 <= start < (np.inf if end is None else end):
            raise InputError(f"start must be at least 0, and before end; got {start} and {end}")
        features = detector.description.front_end
        self.sample_rate = features.sample_rate
        self.samples = detector.read_audio(Path(recording), self.sample_rate, start=start, end=end)
        if len(self.samples) < features.hop_samples:
            raise InputError(f"{recording} has no audio after start={start:g} s")
        self.start, self.end = start, start + len(self.samples) / self.sample_rate
        self._title = style.escape_mathtext(Path(recording).name)
        self._hop_seconds = detector.hop_seconds

    def draw(self, ax: Axes | None, row_names: list[str], *, has_score_axis: bool = True) -> Axes:
        """Draw the spectrogram and an empty row for each of `row_names`, and return the axes."""
        self._ax = ax = style.prepare_axes(ax, (10, 2.8 + 0.75 * len(row_names)))
        ax.imshow(
            style.compute_spectrogram_image(self.samples, fft_size=512, column_count=1200),
            COLOUR_MAP,
            aspect="auto",
            origin="lower",
            extent=(self.start, self.end, 0, _SPECTROGRAM_HEIGHT),
            vmin=0,
            vmax=1,
        )
        max_khz = self.sample_rate / 2000
        ticks_khz = [khz for khz in MaxNLocator(4).tick_values(0, max_khz) if khz <= max_khz]
        baselines = [self.get_baseline(row) for row in range(len(row_names))]
        ax.set_yticks(
            [*(khz / max_khz * _SPECTROGRAM_HEIGHT for khz in ticks_khz), *np.add(baselines, 0.5)],
            [*(f"{khz:g} kHz" for khz in ticks_khz), *map(style.escape_mathtext, row_names)],
        )
        bottom = baselines[-1]
        if has_score_axis:
            axis = ax.secondary_yaxis("right")
            axis.set_yticks(np.add.outer(baselines, [0, 1]).ravel(), ["0", "1"] * len(baselines))
            axis.set_ylabel("Score", y=0.5 * bottom / (bottom - _SPECTROGRAM_HEIGHT))
            ax.hlines(baselines, self.start, self.end, "0.85", linewidth=0.8, zorder=0)
        ax.set(title=self._title, xlabel="Time (s)")
        ax.set(xlim=(self.start, self.end), ylim=(bottom - 0.2, _SPECTROGRAM_HEIGHT))
        return ax

    def get_baseline(self, row: int) -> float:
        """Return the y coordinate of a score of 0 in `row`."""
        return -_ROW_SPACING * (row + 1)

    def compute_frame_times(self, frame_count: int) -> np.ndarray:
        """Return the centre of each frame, in seconds from the start of the recording."""
        return self.start + (np.arange(frame_count) + 0.5) * self._hop_seconds

    def plot_scores(self, row: int, scores: FloatArray, colour: str) -> Line2D:
        """Plot one score per frame in `row`."""
        times, heights = self.compute_frame_times(len(scores)), self.get_baseline(row) + scores
        return self._ax.plot(times, heights, color=colour, linewidth=1.2)[0]

    def add_legend(self, handles: dict[str, Artist]) -> None:
        """Add a horizontal legend above the axes, and move the title above it."""
        self._ax.legend(
            handles.values(),
            handles,
            ncols=6,
            frameon=False,
            fontsize="small",
            loc="lower right",
            bbox_to_anchor=(1, 1),
            borderaxespad=0.1,
        )
        self._ax.set_title("")
        self._ax.set_title(self._title, loc="left", pad=22)


def detections(
    detector: Detector,
    recording: PathLike,
    reference: Sequence[Event] | PathLike = (),
    *,
    start: float = 0.0,
    end: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a recording's spectrogram, with each class's scores, detections and reference events.

    At most ten classes are shown: first those with reference events, then by peak score.

    Args:
        detector: The detector to run.
        recording: An audio file.
        reference: The recording's reference events, or a table or label file that lists it.
        start: The start of the plotted range, in seconds.
        end: Its end, in seconds. Default: the end of the recording.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the range has no audio, or `reference` does not list `recording`.

    Example:
        ```python
        ax = keras_sed.viz.detections(detector, "night.flac", "labels.tsv", end=30)
        ax.figure.savefig("night.png")
        ```
    """
    timeline = Timeline(detector, recording, start, end)
    scores = detector.scores(timeline.samples, timeline.sample_rate)
    detected_events = detector.decode(
        scores, audio=timeline.samples, sample_rate=timeline.sample_rate
    )
    references = _select_references(reference, Path(recording))
    reference_classes = {
        normalize_name(event.label)
        for event in references
        if event.offset >= timeline.start and event.onset < timeline.end
    }
    has_references = [normalize_name(name) in reference_classes for name in detector.classes]
    priorities = scores.max(0) + np.where(has_references, 1, 0)
    class_indices = sorted((-priorities).argsort()[:_MAX_ROW_COUNT])

    ax = timeline.draw(ax, [detector.classes[index] for index in class_indices])
    colour_by_class = colours(detector.classes)
    has_event_scores = bool(detector.description.decoding.score_models)
    for row, index in enumerate(class_indices):
        name, baseline = detector.classes[index], timeline.get_baseline(row)
        timeline.plot_scores(row, scores[:, index], colour_by_class[name])
        threshold = detector.description.decoding.thresholds[index]
        ax.axhline(baseline + threshold, color="0.4", linestyle=":", linewidth=0.9)
        detection_bars = _to_bars(detected_events, name, shift_seconds=start)
        ax.broken_barh(detection_bars, (baseline, 1), facecolor=colour_by_class[name], alpha=0.25)
        if has_event_scores:  # The threshold applies to these, and not to the frame scores.
            heights = [
                baseline + (event.score or 0) for event in detected_events if event.label == name
            ]
            centres = [time + seconds / 2 for time, seconds in detection_bars]
            ax.scatter(centres, heights, s=12, color="0.15", zorder=3)
        ax.broken_barh(_to_bars(references, name), (baseline + 1.1, 0.12), facecolor="black")
        # The bar of a point event has no width.
        if times := [time for time, seconds in detection_bars if not seconds]:
            ax.vlines(
                times, baseline, baseline + 1, colour_by_class[name], alpha=0.45, linewidth=2.5
            )
        if times := [time for time, seconds in _to_bars(references, name) if not seconds]:
            ax.vlines(times, baseline + 1.06, baseline + 1.22, "black", linewidth=2.5)
    handles: dict[str, Artist] = {
        "frame score": Line2D([], [], color="0.3"),
        "threshold": Line2D([], [], color="0.4", linestyle=":"),
        "detected": Patch(facecolor="0.3", alpha=0.25),
    }
    if has_event_scores:
        handles["event score"] = Line2D(
            [], [], color="0.15", linestyle="", marker="o", markersize=3.5
        )
    if references:
        handles["reference"] = Line2D([], [], color="black", linewidth=4)
    timeline.add_legend(handles)
    return ax


def _select_references(reference: Sequence[Event] | PathLike, recording: Path) -> Sequence[Event]:
    """Return the events of `reference` that belong to `recording`."""
    if isinstance(reference, str | os.PathLike):
        reference = labels.read(reference)
    if not isinstance(reference, EventTable) or set(reference.filenames) <= {""}:
        return reference
    index, parts = FileIndex(reference.filenames), recording.absolute().parts
    for depth in reversed(range(1, len(parts))):  # The longest matching path suffix wins.
        name = "/".join(parts[-depth:])
        if matches := index.match([name], allow_lone_track=depth == 1):
            return reference.by_file()[matches[name]]
    raise InputError(f"the reference does not list {recording.name}")


def _to_bars(
    events: Sequence[Event], label: str, shift_seconds: float = 0
) -> list[tuple[float, float]]:
    """Return the start and the duration of each event of the class `label`."""
    return [
        (shift_seconds + event.onset, event.offset - event.onset)
        for event in events
        if normalize_name(event.label) == normalize_name(label)
    ]
