"""The signal representations in which a `Mixer` works, each with its augmentation.

`WaveformDomain` mixes samples. `MelDomain` mixes mel power spectrograms at a fraction of the cost:
the powers of uncorrelated sounds add, so each recording is transformed once at each speed, and a
mixture needs no FFT of its own.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import soxr
from numpy.random import Generator
from scipy.signal import lfilter

from keras_sed.audio.spectrum import MelPower
from keras_sed.data.audio_cache import AudioCache
from keras_sed.data.corpus import Recording
from keras_sed.data.distractors import generate_distractor
from keras_sed.data.synthesis import NoiseGenerator, compute_rms
from keras_sed.recipes import Features, Mixing
from keras_sed.types import FloatArray

MEL_CACHE_BYTES = 896 << 20
_MAX_PEAK = 0.99
# `MelDomain` draws from finite sets of speeds and sounds, so that it can cache their spectra.
_SPEED_COUNT = 7
_NOISE_CLIP_COUNT = 128
_DISTRACTOR_COUNT = 1024
_EQUALISER_KNOT_COUNT = 6
# The range of a random low-pass filter's cutoff, as a share of the bands. At 16 kHz, this is from
# 2.3 to 6.5 kHz.
_MIN_CUTOFF_SHARE, _MAX_CUTOFF_SHARE = 0.6, 0.95
_LOW_PASS_SLOPE_DB_PER_BAND = 30.0
# A frame is hidden if it keeps less than the first fraction of its power. A sound is hidden if more
# than the second fraction of its frames are.
_MIN_KEPT_POWER, _MAX_HIDDEN_FRAMES = 0.1, 0.1
_CONTRAST_RANGE_OCTAVES = (-1.0, 0.5)
# Contrast changes above this multiple of the noise floor, and above this share of the peak power.
_CONTRAST_KNEE_RATIO, _MIN_CONTRAST_KNEE_SHARE = 3.0, 1e-8


class MixingDomain(Protocol):
    """A representation of audio in which two signals mix by addition.

    Time is the first axis of a signal. A *step* along it is a sample or a frame.
    """

    steps_per_second: float

    def compute_gain(self, decibels: float) -> float:
        """Return the factor that raises a signal's level by `decibels`."""

    def compute_level(self, signal: FloatArray) -> float:
        """Compute the mean level of `signal`, which is proportional to its gain."""

    def sample_sound(self, recording: Recording, step_count: int, rng: Generator) -> FloatArray:
        """Return up to `step_count` steps of an isolated sound, augmented."""

    def sample_background(
        self, recording: Recording, step_count: int, rng: Generator
    ) -> FloatArray:
        """Return up to `step_count` steps from a random position in `recording`, augmented."""

    def sample_noise(self, step_count: int, rng: Generator) -> FloatArray:
        """Return `step_count` steps of synthetic background noise."""

    def augment_mixture(
        self,
        mixture: FloatArray,
        sounds: Sequence[FloatArray],
        spans: Sequence[slice],
        background_level: float,
        rng: Generator,
    ) -> None:
        """Augment, in place, a `mixture` that has `sounds` at the steps in `spans`."""

    def finalize_mixture(self, mixture: FloatArray, rng: Generator) -> FloatArray:
        """Add white noise at `Mixing.noise_gain`, and limit `mixture` to its range, in place."""


class WaveformDomain:
    """A `MixingDomain` of mono samples."""

    def __init__(
        self, audio_cache: AudioCache, config: Mixing, noise_generator: NoiseGenerator
    ) -> None:
        self.steps_per_second: float = audio_cache.sample_rate
        self._audio_cache = audio_cache
        self._config = config
        self._noise_generator = noise_generator

    def compute_gain(self, decibels: float) -> float:
        return 10 ** (decibels / 20)

    def compute_level(self, signal: FloatArray) -> float:
        return compute_rms(signal)

    def sample_sound(self, recording: Recording, step_count: int, rng: Generator) -> FloatArray:
        return self.sample_background(recording, step_count, rng)[:step_count]

    def sample_background(
        self, recording: Recording, step_count: int, rng: Generator
    ) -> FloatArray:
        max_start_sample = max(self._audio_cache.get_sample_count(recording) - step_count, 0)
        start_sample = int(rng.integers(max_start_sample + 1))
        samples = self._audio_cache.read_samples(recording, start_sample, step_count)
        if octaves := self._config.speed_octaves:
            samples = change_speed(samples, 2 ** rng.uniform(-octaves, octaves))
        return self._apply_random_equaliser(samples, rng)

    def sample_noise(self, step_count: int, rng: Generator) -> FloatArray:
        return self._noise_generator.generate_samples(step_count, rng)

    def augment_mixture(
        self,
        mixture: FloatArray,
        sounds: Sequence[FloatArray],
        spans: Sequence[slice],
        background_level: float,
        rng: Generator,
    ) -> None:
        """Do nothing: distractors and the low-pass filter need `Mixing.spectral`."""

    def finalize_mixture(self, mixture: FloatArray, rng: Generator) -> FloatArray:
        if gain := self._config.noise_gain:
            mixture += gain * compute_rms(mixture) * rng.standard_normal(len(mixture), np.float32)
        peak = float(np.abs(mixture).max())
        if peak > _MAX_PEAK:
            mixture *= _MAX_PEAK / peak
        return mixture

    def _apply_random_equaliser(self, samples: FloatArray, rng: Generator) -> FloatArray:
        """Apply two peaking filters at random frequencies, with gains within `equaliser_db`."""
        max_gain_db, sample_rate = self._config.equaliser_db, self._audio_cache.sample_rate
        if not max_gain_db or not len(samples):
            return samples
        numerator = denominator = np.ones(1)
        for _ in range(2):
            centre_hz = np.exp(rng.uniform(np.log(sample_rate / 400), np.log(sample_rate / 4)))
            angle = 2 * np.pi * centre_hz / sample_rate
            gain = 10 ** (rng.uniform(-max_gain_db, max_gain_db) / 40)
            width = np.sin(angle) * rng.uniform(0.5, 1.5)
            middle_tap = -2 * np.cos(angle)
            numerator = np.convolve(numerator, [1 + width * gain, middle_tap, 1 - width * gain])
            denominator = np.convolve(denominator, [1 + width / gain, middle_tap, 1 - width / gain])
        return lfilter(numerator, denominator, samples).astype(np.float32)


class MelSegment(NamedTuple):
    """The mel `power` of a recording from `start_seconds` into it, played at `speed`."""

    power: FloatArray
    start_seconds: float
    speed: float


class MelDomain:
    """A `MixingDomain` of mel power spectrograms, shaped `(frames, mels)`."""

    def __init__(
        self,
        audio_cache: AudioCache,
        config: Mixing,
        noise_generator: NoiseGenerator,
        features: Features,
        mel_power: MelPower,
    ) -> None:
        self.steps_per_second = 1 / features.exact_hop_seconds
        self._audio_cache = audio_cache
        self._config = config
        self._noise_generator = noise_generator
        self._features = features
        self._mel_power = mel_power
        self._speeds = 2 ** (config.speed_octaves * np.linspace(-1, 1, _SPEED_COUNT))
        # Linear interpolation from the equaliser's knots to the bands, shaped `(knots, mels)`.
        band_positions = np.linspace(0, _EQUALISER_KNOT_COUNT - 1, features.mels)
        knot_positions = np.arange(_EQUALISER_KNOT_COUNT)[:, None]
        self._knot_weights = np.maximum(1 - np.abs(band_positions - knot_positions), 0)
        # Decorated methods would share one cache, which would outlive the instance.
        max_chunk_count = MEL_CACHE_BYTES // (4 * features.clip_frames * features.mels)
        self._get_chunk = lru_cache(max_chunk_count)(self._compute_chunk)
        self._get_noise_clip = cache(self._generate_noise_clip)
        self._get_distractor = cache(self._generate_distractor)

    def compute_gain(self, decibels: float) -> float:
        return 10 ** (decibels / 10)

    def compute_level(self, signal: FloatArray) -> float:
        return float((signal @ self._mel_power.band_weights).sum()) / max(len(signal), 1)

    def sample_sound(self, recording: Recording, step_count: int, rng: Generator) -> FloatArray:
        power = self._sample_excerpt(recording, step_count, self._sample_speed(rng), rng)
        tempo = 2 ** (rng.uniform(-1, 1) * self._config.stretch_octaves)
        return power[np.arange(0, len(power), tempo)[:step_count].astype(int)]

    def sample_background(
        self, recording: Recording, step_count: int, rng: Generator
    ) -> FloatArray:
        speed = self._sample_speed(rng) ** 2  # Unseen backgrounds vary more than unseen sounds.
        return self._sample_excerpt(recording, step_count, speed, rng)

    def sample_noise(self, step_count: int, rng: Generator) -> FloatArray:
        return self._get_noise_clip(int(rng.integers(_NOISE_CLIP_COUNT)))[:step_count].copy()

    def finalize_mixture(self, mixture: FloatArray, rng: Generator) -> FloatArray:
        if gain := self._config.noise_gain:
            noise = self._mel_power(rng.standard_normal(self._features.clip_samples, np.float32))
            power_gain = gain**2 * self.compute_level(mixture) / self.compute_level(noise)
            mixture += noise[: len(mixture)] * power_gain
        return np.maximum(mixture, 0, out=mixture)

    def augment_mixture(
        self,
        mixture: FloatArray,
        sounds: Sequence[FloatArray],
        spans: Sequence[slice],
        background_level: float,
        rng: Generator,
    ) -> None:
        self._add_distractors(mixture, spans, background_level, rng)
        self._apply_random_low_pass(mixture, sounds, rng)

    def _apply_random_low_pass(
        self, mixture: FloatArray, sounds: Iterable[FloatArray], rng: Generator
    ) -> None:
        """Remove the upper bands of `mixture` at random, in place, unless that hides `sounds`."""
        if not self._config.low_pass_share or rng.random() >= self._config.low_pass_share:
            return
        band_count, band_weights = self._features.mels, self._mel_power.band_weights
        cutoff_band = rng.uniform(_MIN_CUTOFF_SHARE, _MAX_CUTOFF_SHARE) * band_count
        stop_bands = np.clip(np.arange(band_count) - cutoff_band, 0, 4)
        gains = 10 ** (-_LOW_PASS_SLOPE_DB_PER_BAND * stop_bands / 10)
        for sound in sounds:
            is_hidden = sound @ (gains * band_weights) < _MIN_KEPT_POWER * (sound @ band_weights)
            if is_hidden.mean() > _MAX_HIDDEN_FRAMES:
                return
        mixture *= gains

    def _add_distractors(
        self, mixture: FloatArray, spans: Sequence[slice], background_level: float, rng: Generator
    ) -> None:
        """Add synthetic sounds of no class between `spans`, in place and at the events' levels.

        A distractor that masked part of an event would teach the network to guess boundaries.
        """
        ratios_db = self._config.event_to_background_db
        is_free = np.ones(len(mixture), bool)
        for span in spans:
            is_free[span] = False
        gaps = np.flatnonzero(np.diff(is_free, prepend=False, append=False)).reshape(-1, 2)
        lengths = gaps[:, 1] - gaps[:, 0]
        for _ in range(rng.poisson(self._config.distractors_per_clip) if len(gaps) else 0):
            gap_start, gap_end = gaps[rng.choice(len(gaps), p=lengths / lengths.sum())].tolist()
            sound = self._get_distractor(int(rng.integers(_DISTRACTOR_COUNT)))
            sound = self._apply_random_equaliser(sound[: gap_end - gap_start], rng)
            start = rng.integers(gap_start, gap_end - len(sound) + 1)
            ratio_db = rng.uniform(min(ratios_db), max(ratios_db))
            level = self.compute_gain(ratio_db) * background_level
            mixture[start : start + len(sound)] += sound * (
                level / (self.compute_level(sound) or 1.0)
            )

    def sample_segment(
        self, recording: Recording, start_sample: int, rng: Generator, *, keep_whole: bool
    ) -> MelSegment:
        """Return an augmented clip that starts within a quarter of a clip of `start_sample`.

        With `keep_whole`, which weak labels need, the recording is slowed only if it still fits.
        """
        features, sample_count = self._features, self._audio_cache.get_sample_count(recording)
        speed = self._sample_speed(rng)
        if keep_whole and sample_count > speed * features.clip_samples:
            speed = max(speed, 1.0)
        tempo = 1.0
        if self._config.tempo_octaves and not keep_whole:
            tempo = 2 ** (rng.uniform(-1, 1) * self._config.tempo_octaves)
        frame_count = math.ceil(features.clip_frames * tempo)
        hop_samples = features.hop_samples * speed
        max_start_frame = max(int(sample_count / hop_samples) - frame_count, 0)
        shift_frames = rng.uniform(-0.25, 0.25) * frame_count
        start_frame = min(max(round(start_sample / hop_samples + shift_frames), 0), max_start_frame)
        power = self._read_frames(recording, speed, start_frame, start_frame + frame_count)
        if tempo != 1:
            power = power[
                np.arange(tempo / 2, len(power), tempo)[: features.clip_frames].astype(int)
            ]
        power = self._apply_random_equaliser(self._apply_random_shift(power, rng), rng)
        contrast_share = self._config.contrast_share
        if len(power) and contrast_share and rng.random() < contrast_share:
            power = scale_contrast(power, 2 ** rng.uniform(*_CONTRAST_RANGE_OCTAVES))
        if len(power) and self._config.noise_floor_db and rng.random() < 0.5:
            power += self._sample_floor_noise(power, rng)
        if len(power) and rng.random() < self._config.second_background_share:
            noise = self.sample_noise(len(power), rng)
            noise_level = self.compute_gain(rng.uniform(-45, -15)) * self.compute_level(power)
            power += noise * (noise_level / (self.compute_level(noise) or 1.0))
        return MelSegment(power, start_frame * hop_samples / features.sample_rate, speed * tempo)

    def _sample_speed(self, rng: Generator) -> float:
        return self._speeds[rng.integers(_SPEED_COUNT)].item()

    def _sample_excerpt(
        self, recording: Recording, frame_count: int, speed: float, rng: Generator
    ) -> FloatArray:
        """Return up to `frame_count` equalised frames from a random position in `recording`."""
        sample_count = self._audio_cache.get_sample_count(recording)
        total_frames = max(round(sample_count / self._features.hop_samples / speed), 1)
        start_frame = int(rng.integers(max(total_frames - frame_count, 0) + 1))
        end_frame = min(total_frames, start_frame + frame_count)
        power = self._read_frames(recording, speed, start_frame, end_frame)
        return self._apply_random_equaliser(power, rng)

    def _apply_random_equaliser(self, power: FloatArray, rng: Generator) -> FloatArray:
        """Return a copy of `power` with a random gain that varies smoothly over the bands."""
        knot_gains_db = rng.uniform(-1, 1, _EQUALISER_KNOT_COUNT) * self._config.equaliser_db
        return power * (10 ** (knot_gains_db @ self._knot_weights / 10)).astype(np.float32)

    def _apply_random_shift(self, power: FloatArray, rng: Generator) -> FloatArray:
        """Shift `power` by a random number of bands, repeating the band at the edge."""
        if not (max_bands := self._config.shift_bands):
            return power
        shift = round(rng.uniform(-max_bands, max_bands))
        return power.take(np.arange(self._features.mels) + shift, axis=1, mode="clip")

    def _sample_floor_noise(self, power: FloatArray, rng: Generator) -> FloatArray:
        """Return noise with about the spectrum of the noise floor of `power`, at a random gain."""
        floor = _estimate_noise_floor(power)
        gain = self.compute_gain(rng.uniform(-5, self._config.noise_floor_db))
        start = rng.integers(len(self._unit_noise) - len(power) + 1)
        noise = self._unit_noise[start : start + len(power)]
        return self._apply_random_equaliser((noise * (gain * floor)).astype(np.float32), rng)

    @cached_property
    def _unit_noise(self) -> FloatArray:
        """Several clips of white noise, with a mean power of 1 in each band."""
        rng, sample_count = np.random.default_rng(0), self._features.clip_samples
        clips = [self._mel_power(rng.standard_normal(sample_count, np.float32)) for _ in range(8)]
        power = np.concatenate(clips)
        power /= np.maximum(power.mean(0), np.finfo(np.float32).tiny)
        return power

    def _read_frames(
        self, recording: Recording, speed: float, start_frame: int, end_frame: int
    ) -> FloatArray:
        """Read frames of `recording` at `speed`. The result can be a view of the chunk cache."""
        chunk_frames, parts = self._features.clip_frames, []
        for chunk_index in range(start_frame // chunk_frames, (end_frame - 1) // chunk_frames + 1):
            chunk = self._get_chunk(recording, speed, chunk_index)
            offset = chunk_index * chunk_frames
            parts.append(chunk[max(start_frame - offset, 0) : end_frame - offset])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _compute_chunk(self, recording: Recording, speed: float, chunk_index: int) -> FloatArray:
        """Compute `clip_frames` frames, with context on each side so that chunks join exactly."""
        chunk_frames, hop_samples = self._features.clip_frames, self._features.hop_samples
        right_context = self._features.frame_samples // hop_samples + 1
        left_context = right_context if chunk_index else 0
        start_sample = round((chunk_index * chunk_frames - left_context) * hop_samples * speed)
        sample_count = round((left_context + chunk_frames + right_context) * hop_samples * speed)
        samples = self._audio_cache.read_samples(recording, start_sample, sample_count)
        if len(samples):
            samples = change_speed(samples, speed)
        padding = -len(samples) % hop_samples if len(samples) else hop_samples
        power = self._mel_power(np.pad(samples, (0, padding)))
        return power[left_context : left_context + chunk_frames]

    def _generate_noise_clip(self, seed: int) -> FloatArray:
        rng = np.random.default_rng(seed)
        samples = self._noise_generator.generate_samples(self._features.clip_samples, rng)
        return self._mel_power(samples)

    def _generate_distractor(self, seed: int) -> FloatArray:
        # The samples are taken to be at the model's rate, so their frequencies scale with it.
        samples = generate_distractor(np.random.default_rng(seed))
        return self._mel_power(np.pad(samples, (0, -len(samples) % self._features.hop_samples)))


def scale_contrast(power: FloatArray, exponent: float) -> FloatArray:
    """Multiply by `exponent` the decibels by which mel `power` exceeds its background noise."""
    min_knee = max(_MIN_CONTRAST_KNEE_SHARE * power.max(), np.finfo(np.float32).tiny)
    knee = np.maximum(_CONTRAST_KNEE_RATIO * _estimate_noise_floor(power), min_knee)
    return np.asarray(power * np.maximum(power / knee, 1) ** (exponent - 1), np.float32)


def _estimate_noise_floor(power: FloatArray) -> FloatArray:
    """Return the geometric mean of each band, which sparse events hardly raise."""
    return np.asarray(np.exp(np.log(power + np.finfo(np.float32).tiny).mean(0)))


def change_speed(samples: FloatArray, speed: float) -> FloatArray:
    """Resample `samples` to play `speed` times as fast, which also scales their pitch."""
    return samples if speed == 1 else soxr.resample(samples, speed, 1, quality="LQ")
