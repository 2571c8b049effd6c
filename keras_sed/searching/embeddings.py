"""Embeddings of segments and examples, from a pretrained model."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from keras_sed.audio import read_audio
from keras_sed.audio.spectrum import compute_power_spectrogram
from keras_sed.searching.descriptors import normalize_rows, smooth
from keras_sed.types import FloatArray, PathLike

if TYPE_CHECKING:
    from keras_sed.pretrained import PretrainedModel

_PEAK_AMPLITUDE = 0.5
_FADE_SECONDS, _MIN_GAP_SECONDS = 0.005, 0.3
_MAX_EXAMPLE_WINDOWS = 8
_NOISE_FFT_SIZE, _NOISE_QUANTILE, _PEAK_RADIUS_BINS = 512, 0.4, 15


class Embedder:
    """Computes unit-length embeddings of `size` values. `key` identifies the model."""

    def __init__(self, model: "PretrainedModel") -> None:
        self._model = model
        self.sample_rate, self.size = model.sample_rate, model.embedding_size
        self.key = f"{model.digest} {model.sample_rate}"

    def embed_segments(
        self, path: Path, channel: int, segments: NDArray[np.void], end: float
    ) -> tuple[FloatArray, NDArray[np.intp]]:
        """Return the embeddings of the windows that hold `segments`, and each segment's row.

        Windows overlap by half, and end by `end` seconds. Those without a segment are not run.
        """
        seconds, size = self._model.window_seconds, self._model.window_samples
        centres = (segments["onset"] + segments["offset"]) / 2
        starts = np.round(2 * centres / seconds - 1) * seconds / 2
        starts, rows = np.unique(starts.clip(0, max(end - seconds, 0)), return_inverse=True)
        samples = read_audio(
            path, self.sample_rate, start=starts[0], end=starts[-1] + seconds, channel=channel
        )
        offsets = np.round((starts - starts[0]) * self.sample_rate).astype(int)
        return self._embed_windows([samples[offset : offset + size] for offset in offsets]), rows

    def embed_example(self, samples: FloatArray) -> FloatArray:
        """Return the embedding of a clip. A long one gives the mean of its windows."""
        size = self._model.window_samples
        if len(samples) >= size:
            window_count = min(-(-len(samples) // size), _MAX_EXAMPLE_WINDOWS)
            starts = np.linspace(0, len(samples) - size, window_count).astype(int)
            windows = [samples[start : start + size] for start in starts]
            return normalize_rows(self._embed_windows(windows).sum(0))
        return self._embed_windows([self._fill_window(samples)])[0]

    def _fill_window(self, samples: FloatArray) -> FloatArray:
        """Repeat `samples`, with gaps of their own noise. Silent gaps resemble no recording."""
        size, indices = self._model.window_samples, np.arange(len(samples))
        gains = np.minimum(np.minimum(indices, indices[::-1]) / _FADE_SECONDS / self.sample_rate, 1)
        padding = 0, max(len(samples), round(_MIN_GAP_SECONDS * self.sample_rate))
        sound = np.resize(np.pad(samples * gains, padding), size)
        noise_gains = np.resize(np.pad(1 - gains**2, padding, constant_values=1), size) ** 0.5
        return (sound + noise_gains * _synthesize_noise(samples, size)).astype(np.float32)

    def _embed_windows(self, windows: list[FloatArray]) -> FloatArray:
        def prepare_window(window: FloatArray) -> FloatArray:
            gain = _PEAK_AMPLITUDE / max(float(np.abs(window).max(initial=0)), 1e-6)
            return np.resize(window * gain, self._model.window_samples).astype(np.float32)

        return normalize_rows(self._model.run_windows(map(prepare_window, windows)).embeddings)


def load_embedder(pretrained: PathLike) -> Embedder:
    """Open the model `pretrained`. The TFLite runtime is imported only now."""
    from keras_sed.pretrained import load_pretrained

    return Embedder(load_pretrained(pretrained))


def _remove_peaks(levels: FloatArray, radius: int) -> FloatArray:
    """Remove the peaks of `levels` that are up to `2 * radius` wide: a morphological opening.

    >>> _remove_peaks(np.array([1, 9, 1, 5, 5, 5, 1]), 1).tolist()
    [1, 1, 1, 5, 5, 5, 1]
    """
    eroded = sliding_window_view(np.pad(levels, radius, "edge"), 2 * radius + 1).min(1)
    return sliding_window_view(np.pad(eroded, radius, "edge"), 2 * radius + 1).max(1)


def _synthesize_noise(samples: FloatArray, sample_count: int) -> FloatArray:
    """Return Gaussian noise with the spectrum of the background of `samples`."""
    window = np.hanning(_NOISE_FFT_SIZE).astype(np.float32)
    samples = np.resize(samples, max(len(samples), len(window)))
    power = compute_power_spectrogram(samples, window / np.linalg.norm(window), len(window) // 4)
    # The power of noise is exponentially distributed, which relates its quantile to its mean.
    mean_power = np.quantile(power, _NOISE_QUANTILE, axis=0) / -np.log(1 - _NOISE_QUANTILE)
    levels = np.log(mean_power + 1e-16)
    for _ in range(8):
        levels = smooth(levels)
    amplitudes = np.exp(_remove_peaks(levels, _PEAK_RADIUS_BINS) / 2)
    spectrum = np.fft.rfft(np.random.default_rng(0).standard_normal(sample_count))
    bins = np.linspace(0, len(levels) - 1, len(spectrum))
    spectrum *= np.interp(bins, np.arange(len(levels)), amplitudes)
    return np.fft.irfft(spectrum, sample_count).astype(np.float32)
