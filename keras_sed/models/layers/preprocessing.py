"""The front end: audio samples to log-mels.

Each `compress_*` function converts mel power `(batch, frames, mels)` to one of the styles that
`LogMel` describes. Means exclude frames of digital silence, so padding a clip does not change its
other frames.
"""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import keras
import librosa
import numpy as np
import tensorflow as tf

from keras_sed.errors import InputError
from keras_sed.recipes import Features

DYNAMIC_RANGE_DB = 80.0
# The value of a silent frame in the styles `standard` and `level`.
SILENCE_VALUE = -3.0
# The time constant of the moving average in the style `running`.
TIME_CONSTANT_FRAMES = 256
# Its cumulative sum grows by a factor of e per time constant, and must stay within float32.
_MAX_RUNNING_FRAMES = 32 * TIME_CONSTANT_FRAMES
# Far below one quantization step of 24-bit audio, and far above the smallest float32.
_SILENT_POWER = 1e-20
# Below the noise of 16-bit audio, and above the FFT's rounding error on a DC offset, which would
# look like a loud pattern in a frame that is normalized by its own level.
_SILENT_FRAME_POWER = 1e-9
# These give most real clips about unit variance, and do not amplify stationary noise.
_LEVEL_SCALE, _BAND_SCALE = 0.4, 0.65
# The RMS of YAMNet's bands in a recording of typical loudness.
_YAMNET_MAGNITUDE = 1.0


@keras.saving.register_keras_serializable("keras_sed")
class LogMel(keras.layers.Layer):
    """Convert clips `(batch, samples)` to log-mels `(batch, frames, features.bands)`.

    One clip `(samples,)` gives `(frames, features.bands)`. A clip may have any length.

    Frame `t` is centred on the hop that starts at sample `t * hop_samples`. `features.style`
    selects the filterbank and the normalization. Every style is invariant to a clip's gain:

    - `standard`: librosa's bands in decibels, at zero mean and unit variance, as in the papers.
    - `level`: two normalizations of each band, side by side. One subtracts the clip's mean level,
      which preserves stationary sounds. The other subtracts the band's own mean, which removes the
      background's spectrum.
    - `running`: a causal `level`, which subtracts the frame's mean level and the band's exponential
      moving average.
    - `yamnet`: YAMNet's bands and `log(magnitude + 0.001)`, with the clip at a fixed level.

    Args:
        features: The front end's settings. Default: `Features()`.
        **kwargs: Passed to `keras.layers.Layer`.

    Example:
        ```python
        features = keras_sed.recipes.load("adamd").features
        log_mels = keras_sed.models.LogMel(features)(clips)  # clips: (count, features.clip_samples)
        ```
    """

    def __init__(self, features: Features | None = None, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.features = features = features or Features()
        self.window = librosa.filters.get_window("hann", features.frame_samples).astype(np.float32)
        self.filterbank = _create_filterbank(features)

    def call(self, samples: tf.Tensor) -> tf.Tensor:
        samples = tf.cast(samples, tf.float32)
        if samples.shape.rank == 1:
            return self.compress_power(self.compute_mel_power(samples[None]))[0]
        if samples.shape.rank != 2:
            raise InputError(
                f"LogMel takes audio shaped (samples,) or (batch, samples); got {samples.shape}"
            )
        return self.compress_power(self.compute_mel_power(samples))

    def compute_mel_power(self, samples: tf.Tensor) -> tf.Tensor:
        """Return the mel power spectrogram of `samples`, shaped `(batch, frames, mels)`."""
        padded_samples = tf.pad(samples, [(0, 0), self.features.padding_samples])
        return self.compute_mel_power_from_padded(padded_samples)

    def compute_mel_power_from_padded(self, samples: tf.Tensor) -> tf.Tensor:
        """Return the mel power of `samples` that already include `features.padding_samples`."""
        features = self.features
        frame_samples, hop_samples = features.frame_samples, features.hop_samples
        # `tf.signal.frame` gathers whole hops if the frame is a multiple of the hop, and otherwise
        # single samples, which is slower.
        extra_samples = -frame_samples % hop_samples
        samples = tf.pad(samples, [(0, 0), (0, extra_samples)])
        frames = tf.signal.frame(samples, frame_samples + extra_samples, hop_samples)
        spectrum = tf.signal.rfft(frames[..., :frame_samples] * self.window, [features.fft_size])
        power = tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))
        if features.uses_power_spectrum:
            return tf.matmul(power, self.filterbank)
        return tf.square(tf.matmul(tf.sqrt(power), self.filterbank))

    def compress_power(self, power: tf.Tensor) -> tf.Tensor:
        """Convert mel `power` to log-mels in the style `features.style`."""
        return COMPRESSION_BY_STYLE[self.features.style](power)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "features": asdict(self.features)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LogMel":
        return cls(**{**config, "features": Features(**config["features"])})


def compress_standard(power: tf.Tensor) -> tf.Tensor:
    """Standardize each clip's log power (Eq. 4 of the AdaMD paper)."""
    mask, log_power = _compute_non_silent_mask(power), _compute_log_power(power)
    deviations = log_power - _compute_clip_mean(log_power, mask)
    log_mels = deviations * tf.math.rsqrt(_compute_clip_mean(tf.square(deviations), mask) + 1e-6)
    return log_mels * mask + SILENCE_VALUE * (1 - mask)


def compress_level(power: tf.Tensor) -> tf.Tensor:
    """Return log power relative to the clip's mean, and relative to each band's mean."""
    mask, log_power = _compute_non_silent_mask(power), _compute_log_power(power)
    band_means = _compute_band_means(log_power, mask)
    clip_mean = tf.reduce_mean(band_means, 2, keepdims=True)
    log_mels = _concatenate_views(log_power - clip_mean, log_power - band_means)
    return log_mels * mask + SILENCE_VALUE * (1 - mask)


def compress_running(
    power: tf.Tensor, sums: tf.Tensor | float = 0.0
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return causal log-mels, in which silence is 0, and the `sums` for the frames that follow.

    `sums` is `(batch, 1, mels + 1)`: the exponentially decaying sums of each band's log power and
    of the number of non-silent frames.
    """
    frame_count = power.shape[1]
    if frame_count is None or frame_count > _MAX_RUNNING_FRAMES:
        raise InputError(
            f"style 'running' needs a fixed length of at most {_MAX_RUNNING_FRAMES} frames; "
            f"got {frame_count}"
        )
    mask = _compute_non_silent_mask(power, _SILENT_FRAME_POWER)
    floor = 10 ** (-DYNAMIC_RANGE_DB / 10) * tf.reduce_max(power, 2, keepdims=True)
    log_power = tf.math.log(power + floor + _SILENT_POWER / 1e6)
    decay = np.exp(-np.arange(1, frame_count + 1, dtype=np.float32) / TIME_CONSTANT_FRAMES)[:, None]
    sums = (sums + tf.cumsum(tf.concat([log_power * mask, mask], 2) / decay, 1)) * decay
    band_means = sums[..., :-1] / tf.maximum(sums[..., -1:], 1.0)
    frame_means = tf.reduce_mean(log_power, 2, keepdims=True)
    log_mels = _concatenate_views(log_power - frame_means, log_power - band_means)
    return log_mels * mask, sums[:, -1:]


def compress_yamnet(power: tf.Tensor) -> tf.Tensor:
    """Scale the clip to a fixed level, and apply YAMNet's `log(magnitude + 0.001)`."""
    mean_power = _compute_clip_mean(power, _compute_non_silent_mask(power))
    relative_power = power / tf.maximum(mean_power, _SILENT_POWER)
    return tf.math.log(_YAMNET_MAGNITUDE * tf.sqrt(relative_power) + 0.001)


COMPRESSION_BY_STYLE: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "standard": compress_standard,
    "level": compress_level,
    "running": lambda power: compress_running(power)[0],
    "yamnet": compress_yamnet,
}


def _compute_non_silent_mask(power: tf.Tensor, min_power: float = _SILENT_POWER) -> tf.Tensor:
    """Return `(batch, frames, 1)`, 1 where a frame has a band above `min_power`."""
    return tf.cast(tf.reduce_max(power, 2, keepdims=True) > min_power, power.dtype)


def _compute_log_power(power: tf.Tensor) -> tf.Tensor:
    """Return the natural log of `power` relative to the clip's peak, within `DYNAMIC_RANGE_DB`."""
    peak = tf.maximum(tf.reduce_max(power, (1, 2), keepdims=True), _SILENT_POWER)
    return tf.math.log(tf.maximum(power / peak, 10 ** (-DYNAMIC_RANGE_DB / 10)))


def _compute_band_means(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    weights = mask / tf.maximum(tf.reduce_sum(mask, 1, keepdims=True), 1.0)
    return tf.matmul(weights, values, transpose_a=True)


def _compute_clip_mean(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(_compute_band_means(values, mask), 2, keepdims=True)


def _concatenate_views(level_normalized: tf.Tensor, band_normalized: tf.Tensor) -> tf.Tensor:
    return tf.concat([_LEVEL_SCALE * level_normalized, _BAND_SCALE * band_normalized], 2)


def _create_filterbank(features: Features) -> np.ndarray:
    """Return the mel filterbank of `features.style`, shaped `(bins, mels)`."""
    sample_rate, fft_size, mels = features.sample_rate, features.fft_size, features.mels
    if features.style == "yamnet":
        bin_count = fft_size // 2 + 1
        return tf.signal.linear_to_mel_weight_matrix(
            mels, bin_count, sample_rate, 125, 7500
        ).numpy()
    if features.has_two_views:
        # The mel scale of 16 kHz audio, scaled with the sample rate.
        low_hz, high_hz = (hz * 16_000 / sample_rate for hz in features.frequency_range_hz)
        return librosa.filters.mel(
            sr=16_000, n_fft=fft_size, n_mels=mels, fmin=low_hz, fmax=high_hz
        ).T
    return librosa.filters.mel(sr=sample_rate, n_fft=fft_size, n_mels=mels).T
