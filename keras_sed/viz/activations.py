"""Plots of a network's activations on one clip: branch scores, heat maps and attention."""

from typing import TYPE_CHECKING, cast

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy.ndimage import uniform_filter1d
from scipy.special import expit, softmax

from keras_sed.errors import InputError
from keras_sed.inference.detector import Detector
from keras_sed.inference.windowing import pad_to_window
from keras_sed.labels.colours import colours
from keras_sed.types import FloatArray, PathLike
from keras_sed.viz import style
from keras_sed.viz.timeline import Timeline

if TYPE_CHECKING:
    from keras_sed.inference.backends.keras import KerasScorer


class _ClipTimeline(Timeline):
    """The timeline of one clip from `start` seconds, with the network's input for it."""

    def __init__(self, detector: Detector, recording: PathLike, start: float) -> None:
        if detector.description.runtime != "keras":
            raise InputError(
                "detector must have runtime 'keras' to plot activations; got an export with "
                f"{detector.description.runtime!r}. Load the directory that train wrote"
            )
        features = detector.description.front_end
        super().__init__(detector, recording, start, start + features.clip_seconds)
        self.scorer = cast("KerasScorer", detector.scorer)
        samples = self.samples[: features.clip_samples]
        self._frame_count = len(samples) // features.hop_samples
        self._window = pad_to_window(samples, features, detector.description.short_window_frames)
        self.log_mels = self.scorer.front_end(
            np.pad(samples, (0, features.clip_samples - len(samples)))[None]
        )

    def compute_outputs(self) -> dict[str, FloatArray]:
        """Return the network's outputs, without the batch axis and the padding frames."""
        outputs = self.scorer.run_windows(self._window[None])
        return {name: output.numpy()[0, : self._frame_count] for name, output in outputs.items()}


def branches(
    detector: Detector,
    recording: PathLike,
    label: str | None = None,
    *,
    start: float = 0.0,
    ax: Axes | None = None,
) -> Axes:
    """Plot the frame scores of each branch of a network, and their fusion, for one clip.

    Args:
        detector: A trained detector, not an export.
        recording: An audio file.
        label: The class to plot. Default: all classes.
        start: The start of the clip, in seconds.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `detector` is an export, or has no class `label`.

    Example:
        ```python
        keras_sed.viz.branches(keras_sed.load("model"), "night.flac", "dog", start=30)
        ```
    """
    if label not in (None, *detector.classes):
        raise InputError(f"label must be one of {', '.join(detector.classes)}; got {label!r}")
    timeline = _ClipTimeline(detector, recording, start)
    outputs, colour_by_class = timeline.compute_outputs(), colours(detector.classes)
    branch_scores = expit(outputs["logits"]).transpose(1, 0, 2)
    ax = timeline.draw(ax, [*_get_branch_names(detector, len(branch_scores)), "fused"])
    handles: dict[str, Artist] = {}
    for row, scores in enumerate([*branch_scores, outputs["strong"]]):
        for name in [label] if label else detector.classes:
            line = timeline.plot_scores(
                row, scores[:, detector.classes.index(name)], colour_by_class[name]
            )
            handles[style.escape_mathtext(name)] = line
    timeline.add_legend(handles)
    return ax


def heat_maps(
    detector: Detector, recording: PathLike, *, start: float = 0.0, ax: Axes | None = None
) -> Axes:
    """Plot the feature map that each of AdaMD's branches receives, for one clip.

    Args:
        detector: A trained AdaMD detector, not an export.
        recording: An audio file.
        start: The start of the clip, in seconds.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `detector` is an export, or has another network.

    Example:
        ```python
        keras_sed.viz.heat_maps(keras_sed.load("adamd"), "night.flac", start=30)
        ```
    """
    network = detector.description.recipe.get("network")
    if network != "AdaMD":
        raise InputError(f"only AdaMD has heat maps; got a detector with the network {network}")
    timeline = _ClipTimeline(detector, recording, start)
    feature_maps = timeline.scorer.model.encoder(timeline.log_mels[..., None], training=False)
    if not isinstance(feature_maps, list):
        feature_maps = [feature_maps]
    ax = timeline.draw(ax, _get_branch_names(detector, len(feature_maps)), has_score_axis=False)
    end = start + detector.description.front_end.clip_seconds
    for row, feature_map in enumerate(feature_maps):
        baseline = timeline.get_baseline(row)
        extent = start, end, baseline - 0.15, baseline + 1.25
        image = np.asarray(feature_map)[0, :, :, 0].T
        ax.imshow(image, "cividis", aspect="auto", origin="lower", extent=extent)
    return ax


def attention(
    detector: Detector, recording: PathLike, *, start: float = 0.0, ax: Axes | None = None
) -> Axes:
    """Plot each class's frame scores, and the attention weights that pool them, for one clip.

    Args:
        detector: A trained detector whose network has attention pooling, not an export.
        recording: An audio file.
        start: The start of the clip, in seconds.
        ax: The axes to draw on. Default: those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `detector` is an export, or its network has no attention.

    Example:
        ```python
        keras_sed.viz.attention(keras_sed.load("glu_crnn"), "night.flac", start=30)
        ```
    """
    timeline = _ClipTimeline(detector, recording, start)
    outputs = timeline.compute_outputs()
    if "attention" not in outputs:
        raise InputError("detector's network has no attention: its tags are its peak frame scores")
    weights, colour_by_class = softmax(outputs["attention"], 0).mean(1), colours(detector.classes)
    # Training pools a step's frames as one, so the distribution within a step is arbitrary.
    weights = uniform_filter1d(weights, timeline.scorer.model.stride, axis=0)
    times = timeline.compute_frame_times(len(weights))
    ax = timeline.draw(ax, list(detector.classes))
    for row, name in enumerate(detector.classes):
        timeline.plot_scores(row, outputs["strong"][:, row], colour_by_class[name])
        baseline = timeline.get_baseline(row)
        heights = baseline + weights[:, row] / weights[:, row].max()
        ax.fill_between(times, baseline, heights, facecolor=colour_by_class[name], alpha=0.3)
    timeline.add_legend(
        {
            "frame score": Line2D([], [], color="0.3"),
            "attention, relative to its peak": Patch(facecolor="0.3", alpha=0.3),
        }
    )
    return ax


def _get_branch_names(detector: Detector, branch_count: int) -> list[str]:
    model_config = cast(dict[str, list[int]], detector.description.recipe["model"])
    if scales := model_config.get("scales"):
        return [f"scale {scale}" for scale in scales]
    return [f"branch {index + 1}" for index in range(branch_count)]
