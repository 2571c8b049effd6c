"""Spectra computed with SciPy: power spectrograms, mel power and a recording's bandwidth."""

from functools import cached_property

import numpy as np
import scipy.fft
import scipy.sparse

from keras_sed.recipes import Features
from keras_sed.types import FloatArray

_BANDWIDTH_WINDOW = np.blackman(512).astype(np.float32)
_BANDWIDTH_FRAMES, _BAND_COUNT = 16, 64
_CUTOFF_POWER_RATIO = 10**3.5
# The spectra of this many samples fit in a CPU cache.
_FFT_BATCH_SAMPLES = 1 << 16


def compute_power_spectrogram(
    samples: FloatArray, window: FloatArray, hop_samples: int, fft_size: int | None = None
) -> FloatArray:
    """Return the STFT power of `samples`, shaped `(frames, bins)`, without padding."""
    fft_size, frames = fft_size or len(window), _get_frames(samples, len(window), hop_samples)
    power = np.empty((len(frames), fft_size // 2 + 1), np.result_type(samples, window))
    batch_frames = max(_FFT_BATCH_SAMPLES // fft_size, 1)
    for start in range(0, len(frames), batch_frames):
        batch = slice(start, start + batch_frames)
        squares = _square_components(scipy.fft.rfft(frames[batch] * window, fft_size))
        np.add(squares[:, ::2], squares[:, 1::2], out=power[batch])
    return power


def estimate_bandwidth_hz(samples: FloatArray, sample_rate: int) -> float:
    """Return the cutoff frequency that a lower rate or a codec left, or the Nyquist frequency.

    Every band in the octave below a cutoff is 35 dB stronger than every band above it.
    """
    window_samples = len(_BANDWIDTH_WINDOW)
    if not (frame_count := len(samples) // window_samples):
        return sample_rate / 2
    hop_samples = window_samples * -(-frame_count // _BANDWIDTH_FRAMES)
    power = compute_power_spectrogram(samples, _BANDWIDTH_WINDOW, hop_samples)[:, 1:]
    bands = power.reshape(len(power), _BAND_COUNT, -1).sum((0, 2))
    band_power, max_power_above = bands.tolist(), np.maximum.accumulate(bands[::-1])[::-1].tolist()
    for band in range(4, _BAND_COUNT - 6):
        min_power = _CUTOFF_POWER_RATIO * max_power_above[band + 4]
        if band_power[band - 1] > min_power and min(band_power[band // 2 : band]) > min_power:
            return (band + 3) / _BAND_COUNT * sample_rate / 2
    return sample_rate / 2


class MelPower:
    """Computes mel-band power, the first half of the front end, without TensorFlow.

    SciPy's FFT is several times faster than TFLite's and TensorFlow's. `window` and `filterbank`
    are those of the Keras layer. If the bands sum magnitudes, the power is the square of that sum.
    """

    def __init__(
        self,
        features: Features,
        window: FloatArray,
        filterbank: FloatArray | scipy.sparse.csr_array,
    ) -> None:
        self._features = features
        self._window = window
        self._filterbank = scipy.sparse.csr_array(filterbank.T)
        # glibc returns each window's arrays to the system, and page-faults them in again, until a
        # larger allocation has been freed. See M_MMAP_THRESHOLD in mallopt(3).
        np.empty(1 << 23, np.uint8)

    @cached_property
    def band_weights(self) -> FloatArray:
        """The weight of each band's power in the total power of a frame."""
        filter_sums = np.maximum(self._filterbank.sum(1), 1e-12)
        center_bins = self._filterbank @ np.arange(self._filterbank.shape[1]) / filter_sums
        band_widths = np.abs(np.gradient(center_bins)) if len(center_bins) > 1 else 1
        filter_gains = filter_sums if self._features.uses_power_spectrum else filter_sums**2
        return (band_widths / filter_gains).astype(np.float32)

    def __call__(self, samples: FloatArray) -> FloatArray:
        """Return the power of one clip's `samples`, shaped `(frames, mels)`."""
        return self.compute_from_padded(np.pad(samples, self._features.padding_samples))

    def compute_from_padded(self, samples: FloatArray) -> FloatArray:
        """Return the power of `samples` that already include `padding_samples` of context."""
        features = self._features
        frame_samples, hop_samples = features.frame_samples, features.hop_samples
        frames = _get_frames(samples, frame_samples, hop_samples)
        power = np.zeros((len(frames), features.mels), np.float32)
        batch_frames = _FFT_BATCH_SAMPLES // features.fft_size
        for start in range(0, len(frames), batch_frames):
            end = start + batch_frames
            batch_samples = samples[start * hop_samples : end * hop_samples + frame_samples]
            # Most of a short recording's window is zero padding, which needs no FFT.
            if not (batch_samples[0] or batch_samples.any()):
                continue
            power[start:end] = self._compute_band_power(frames[start:end]).T
        return power

    def _compute_band_power(self, frames: FloatArray) -> FloatArray:
        """Return the power of `frames`, shaped `(mels, frames)`."""
        # The FFT writes `(bins, frames)`, which the sparse product would otherwise copy to get.
        spectrum = scipy.fft.rfft((frames * self._window).T, self._features.fft_size, axis=0)
        if not self._features.uses_power_spectrum:
            return np.asarray(self._filterbank @ np.abs(spectrum)) ** 2
        # The two components are added after the filterbank, where there are far fewer of them.
        band_squares = self._filterbank @ _square_components(spectrum)
        return np.asarray(band_squares[:, ::2] + band_squares[:, 1::2])


def _get_frames(samples: FloatArray, frame_samples: int, hop_samples: int) -> FloatArray:
    """Return a view of the complete frames of `samples`, shaped `(frames, frame_samples)`."""
    samples = np.ascontiguousarray(samples)
    shape = max(1 + (len(samples) - frame_samples) // hop_samples, 0), frame_samples
    strides = hop_samples * samples.itemsize, samples.itemsize
    # Many times faster than `sliding_window_view`, which matters for a causal model's short steps.
    return np.ndarray(shape, samples.dtype, samples, strides=strides)


def _square_components(spectrum: np.ndarray) -> FloatArray:
    """Overwrite `spectrum` with its squared real and imaginary parts, which alternate in a row."""
    components: FloatArray = np.ascontiguousarray(spectrum).view(spectrum.real.dtype)
    components *= components
    return components
