"""Synthetic audio: stationary background noise for mixtures, and the demo's soundbank."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from numpy.random import Generator
from scipy import signal

from keras_sed.data.audio_cache import AudioCache
from keras_sed.data.corpus import Corpus
from keras_sed.file_utils import check_output_path
from keras_sed.recipes import Mixing
from keras_sed.types import FloatArray, PathLike

# The sample rate of the synthetic soundbank.
SAMPLE_RATE = 16_000

_MAX_PROFILES_PER_CLASS = 8
_MAX_NOISE_ATTEMPTS = 8
# Two stationary sounds are similar if their octave levels differ by no more than this on average.
_MAX_SIMILAR_DB = 5.0
_PROFILE_FFT_SAMPLES = 1024
_PROFILE_OCTAVES = 9
_NOISE_RMS = 0.03


class NoiseGenerator:
    """Generates silence, hiss, mains hum and DC offsets: a microphone's output without events.

    Noise is a negative example, so it is rejected if it resembles one of `config.sustained`.
    """

    def __init__(self, corpus: Corpus, config: Mixing, audio_cache: AudioCache) -> None:
        self._sample_rate = sample_rate = audio_cache.sample_rate
        self._sustained_profiles = []
        for class_name in config.sustained:
            examples = [
                (recording, event)
                for recording in corpus
                for event in recording.events
                if event.label == class_name
            ]
            stride = max(math.ceil(len(examples) / _MAX_PROFILES_PER_CLASS), 1)
            for recording, event in examples[::stride]:
                start_sample = max(round((event.onset - recording.start) * sample_rate), 0)
                first_second = audio_cache.read_samples(recording, start_sample, sample_rate)
                self._sustained_profiles.append(_compute_octave_profile(first_second))

    def generate_samples(self, sample_count: int, rng: Generator) -> FloatArray:
        """Generate noise; or silence, if every attempt resembles a sustained class."""
        for _ in range(_MAX_NOISE_ATTEMPTS):
            samples = _generate_stationary_noise(sample_count, self._sample_rate, rng)
            if not self._sustained_profiles or not samples.any():
                return samples
            profile = _compute_octave_profile(samples[: self._sample_rate])
            if np.abs(self._sustained_profiles - profile).mean(1).min() > _MAX_SIMILAR_DB:
                return samples
        return np.zeros(sample_count, np.float32)


def compute_rms(samples: FloatArray) -> float:
    """Compute the root mean square of `samples`, which is 0 if there are none."""
    return float(np.sqrt(np.mean(np.square(samples)))) if len(samples) else 0.0


def _compute_octave_profile(samples: FloatArray) -> np.ndarray:
    """Compute the level of each octave band, in dB relative to the loudest."""
    padded_samples = np.pad(samples, (0, max(_PROFILE_FFT_SAMPLES - len(samples), 0)))
    _, power = signal.welch(padded_samples, nperseg=_PROFILE_FFT_SAMPLES)
    octave_power = np.add.reduceat(power, 2 ** np.arange(_PROFILE_OCTAVES)) + 1e-30
    return 10 * np.log10(octave_power / octave_power.max() + 1e-3)


def _generate_stationary_noise(sample_count: int, sample_rate: int, rng: Generator) -> FloatArray:
    """Generate silence, coloured noise, mains hum, or a DC offset with faint noise."""
    kind = rng.choice(["silence", "hiss", "hum", "offset"], p=[0.2, 0.4, 0.3, 0.1])
    if kind == "silence":
        return np.zeros(sample_count, np.float32)
    white_noise = rng.standard_normal(sample_count, np.float32)
    if kind == "hiss":
        # Half of the draws are nearly white, tilted either way. The rest range to a low rumble.
        pole = rng.uniform(-0.5, 0.5) if rng.random() < 0.5 else 1 - 10 ** rng.uniform(-2.5, -0.3)
        samples = signal.lfilter([1.0], [1.0, -pole], white_noise).astype(np.float32)
    else:
        period = _generate_hum_period(sample_rate, rng) if kind == "hum" else np.ones(1)
        noise_gain = 10 ** rng.uniform(-5, -1)
        periods = np.tile(period.astype(np.float32), math.ceil(sample_count / len(period)))
        samples = periods[:sample_count] + white_noise * noise_gain
    return samples * (_NOISE_RMS / max(compute_rms(samples), 1e-9))


def _generate_hum_period(sample_rate: int, rng: Generator) -> np.ndarray:
    """Generate 0.1 s of mains hum, which is a whole number of cycles at both 50 Hz and 60 Hz."""
    phase = 2 * np.pi * rng.choice([50, 60]) * np.arange(sample_rate // 10) / sample_rate
    harmonics = np.arange(1, rng.integers(2, 9))
    amplitudes = rng.uniform(0.2, 1, len(harmonics)) / harmonics
    return amplitudes @ np.sin(np.outer(harmonics, phase))


def _synthesize_beep(times: np.ndarray, rng: Generator) -> np.ndarray:
    return np.sin(2 * np.pi * rng.uniform(800, 1600) * times)


def _synthesize_buzz(times: np.ndarray, rng: Generator) -> np.ndarray:
    pitch_hz = rng.uniform(140, 260)
    partials = [
        np.sin(2 * np.pi * harmonic * pitch_hz * times) / harmonic**0.5 for harmonic in range(1, 14)
    ]
    return np.sum(partials, axis=0)


def _synthesize_chirp(times: np.ndarray, rng: Generator) -> np.ndarray:
    return signal.chirp(times, rng.uniform(2000, 3000), times[-1], rng.uniform(4500, 6500))


# Each takes the time of every sample, in seconds, and returns the samples.
SYNTHESIZERS: dict[str, Callable[[np.ndarray, Generator], np.ndarray]] = {
    "beep": _synthesize_beep,
    "buzz": _synthesize_buzz,
    "chirp": _synthesize_chirp,
}


def write_soundbank(out: PathLike, *, examples: int = 30, seed: int = 0) -> None:
    """Write a synthetic soundbank, to try training without a download.

    It has the classes `beep`, `buzz` and `chirp` in `out/events/`, and wind noise in
    `out/backgrounds/`, as 16 kHz WAV files.

    Args:
        out: The output directory, which must be new or empty.
        examples: The number of sounds of each class (0.3 to 1.2 s), and of backgrounds (5 s).
        seed: The random seed.

    Raises:
        InputError: If `out` cannot be used as an output directory.

    Example:
        ```python
        keras_sed.data.write_soundbank("sounds/", examples=10)
        ```
    """
    output_directory = Path(out)
    check_output_path(output_directory, is_directory=True)
    rng = np.random.default_rng(seed)

    def write_wav(relative_path: str, samples: np.ndarray) -> None:
        path = output_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, 0.3 * samples / np.abs(samples).max(), SAMPLE_RATE)

    for index in range(examples):
        for class_name, synthesize in SYNTHESIZERS.items():
            times = np.arange(rng.uniform(0.3, 1.2) * SAMPLE_RATE) / SAMPLE_RATE
            fade = signal.windows.tukey(len(times), 0.1)
            write_wav(f"events/{class_name}/{index}.wav", synthesize(times, rng) * fade)
        noise = rng.normal(size=5 * SAMPLE_RATE)
        wind = signal.lfilter([1], [1, -rng.uniform(0.5, 0.99)], noise)
        gusts = np.sin(np.linspace(0, 2 * np.pi * rng.integers(1, 4), len(wind)))
        write_wav(f"backgrounds/{index}.wav", wind * (1 + 0.4 * gusts))
