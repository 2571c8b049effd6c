"""Styling shared by the plots: axes, legends and spectrograms."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from numpy.lib.stride_tricks import sliding_window_view

from keras_sed.audio.spectrum import compute_power_spectrogram
from keras_sed.types import FloatArray

_DYNAMIC_RANGE_DB = 70
_MIN_PEAK_DB = -80  # Keeps near-silence from being scaled to full brightness.
_FFT_BATCH_FRAMES = 2048


def prepare_axes(ax: Axes | None, size_inches: tuple[float, float] = (7, 4)) -> Axes:
    """Style `ax`, or the axes of a new figure of `size_inches`, and return it."""
    if ax is None:
        from matplotlib import pyplot  # It chooses a backend, which only a new figure needs.

        _, ax = pyplot.subplots(figsize=size_inches, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, between which matplotlib would parse `text` as mathematics."""
    return text.replace("$", r"\$")


def add_legend(ax: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
    """Add a legend to the right of `ax`, where it hides no data."""
    ax.legend(
        [handle for handle, _ in entries],
        [escape_mathtext(name) for _, name in entries],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        ncols=1 + len(entries) // 16,
    )


def compute_spectrogram_image(samples: FloatArray, fft_size: int, column_count: int) -> FloatArray:
    """Return levels from 0 to 1, shaped `(fft_size // 2, column_count)`, lowest frequency first.

    Each column is the maximum over its frames, so that a short sound shows in a long recording.
    """
    frames = sliding_window_view(np.pad(samples, fft_size // 2), fft_size)
    frames_per_column = math.ceil(2 * len(frames) / (fft_size * column_count))
    positions = np.linspace(0, len(frames) - 1, column_count * frames_per_column)
    frame_indices = positions.astype(int).reshape(column_count, frames_per_column)
    batch_count = min(math.ceil(frame_indices.size / _FFT_BATCH_FRAMES), column_count)
    window = np.hanning(fft_size).astype(np.float32)
    peak_power = []
    for batch in np.array_split(frame_indices, batch_count):
        # The hop is fractional, so the frames are gathered first, and laid end to end.
        power = compute_power_spectrogram(frames[batch].ravel(), window, fft_size)
        peak_power.append(power.reshape(*batch.shape, -1)[..., 1:].max(1))
    decibels = 20 * np.log10(np.sqrt(np.concatenate(peak_power).T) + 1e-8)
    return np.clip(1 + (decibels - max(decibels.max(), _MIN_PEAK_DB)) / _DYNAMIC_RANGE_DB, 0, 1)
