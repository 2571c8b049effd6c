"""Synthetic distractors: random sounds that belong to no class.

A network whose only foreground sounds are its classes learns to detect any foreground sound.
Distractors are added to training mixtures without a label. They come from a source-filter model
with random parameters: a train of tonal, noisy or percussive notes, shaped by resonances and
reverberation. Times and frequencies below are for `SAMPLE_RATE`.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import scipy.fft
from numpy.random import Generator

from keras_sed.types import FloatArray

SAMPLE_RATE = 16_000

_MIN_NOTE_SAMPLES = 400
_WAVETABLE_SAMPLES = 2048
_IMPULSE_RESPONSE_SAMPLES = SAMPLE_RATE // 2
_TAIL_SAMPLES = SAMPLE_RATE // 8

# Generates one note, at the given times in seconds.
_NoteGenerator: TypeAlias = Callable[[np.ndarray], np.ndarray]


def generate_distractor(rng: Generator) -> FloatArray:
    """Generate a sound of 0.5 to 5 seconds at `SAMPLE_RATE`, with a peak of 1."""
    sources = (_create_tonal_source, _create_noise_source, _create_impact_source)
    generate_note = sources[rng.choice(len(sources), p=(0.55, 0.25, 0.2))](rng)
    samples = _apply_random_filter(_generate_note_sequence(generate_note, rng), rng)
    return (samples / np.abs(samples).max()).astype(np.float32)


def _generate_note_sequence(generate_note: _NoteGenerator, rng: Generator) -> np.ndarray:
    """Generate one long note, or repeated notes whose timing and gain vary."""
    total_seconds = _sample_log_uniform(0.4, 5, rng)
    is_single_note = rng.random() < 0.4
    note_seconds = (
        total_seconds if is_single_note else _sample_log_uniform(0.05, total_seconds, rng)
    )
    gap_seconds = _sample_log_uniform(0.02, 0.8, rng)
    variation_octaves = rng.uniform(0, 0.7)

    def sample_length(seconds: float) -> int:
        return int(seconds * SAMPLE_RATE * 2 ** (variation_octaves * rng.uniform(-1, 1)))

    samples, start = np.zeros(int(total_seconds * SAMPLE_RATE)), 0
    while start < len(samples) - _MIN_NOTE_SAMPLES:
        length = min(max(sample_length(note_seconds), _MIN_NOTE_SAMPLES), len(samples) - start)
        gain = 10 ** rng.uniform(-variation_octaves / 2, 0)
        samples[start : start + length] = gain * generate_note(np.arange(length) / SAMPLE_RATE)
        start += length + sample_length(gap_seconds)
    return samples


def _create_tonal_source(rng: Generator) -> _NoteGenerator:
    """Create a harmonic source: steady like a horn, or gliding like a voice or a siren."""
    pitch_hz = _sample_log_uniform(70, 2500, rng)
    glide_octaves = jitter_octaves = vibrato_octaves = 0.0
    if rng.random() < 0.65:
        glide_octaves = _sample_log_uniform(0.05, 0.8, rng)
        jitter_octaves = _sample_log_uniform(0.001, 0.03, rng)
        vibrato_octaves = _sample_log_uniform(0.02, 0.4, rng) if rng.random() < 0.3 else 0.0
    glide_hz, vibrato_hz = _sample_log_uniform(0.5, 8, rng), _sample_log_uniform(0.5, 25, rng)
    tremolo_depth = rng.uniform(0.3, 1) if rng.random() < 0.25 else 0.0
    tremolo_hz = _sample_log_uniform(4, 60, rng)
    pitch_ratios = (1.0, rng.uniform(1.1, 1.6)) if rng.random() < 0.2 else (1.0,)
    noise_gain = _sample_log_uniform(0.003, 0.7, rng)
    wavetable = _generate_wavetable(int(0.45 * SAMPLE_RATE / pitch_hz), rng)

    def generate_note(times: np.ndarray) -> np.ndarray:
        octaves = glide_octaves * _generate_random_curve(times, glide_hz, rng)
        octaves += jitter_octaves * _generate_random_curve(times, 160, rng)
        octaves += vibrato_octaves * np.sin(2 * np.pi * vibrato_hz * times)
        phases = np.cumsum(np.exp2(octaves)) * (pitch_hz / SAMPLE_RATE * _WAVETABLE_SAMPLES)
        samples = noise_gain * rng.standard_normal(len(times))
        for ratio in pitch_ratios:
            samples += wavetable[(ratio * phases).astype(int) % _WAVETABLE_SAMPLES]
        tremolo = 1 + tremolo_depth * np.sin(2 * np.pi * tremolo_hz * times)
        return samples * tremolo * _generate_envelope(times, rng)

    return generate_note


def _create_noise_source(rng: Generator) -> _NoteGenerator:
    """Create a noise source: smooth like a hiss, or rough like a rustle."""
    roughness = rng.random() if rng.random() < 0.5 else 0.0
    roughness_hz = _sample_log_uniform(10, 300, rng)

    def generate_note(times: np.ndarray) -> np.ndarray:
        gains = 10 ** (roughness * _generate_random_curve(times, roughness_hz, rng))
        return rng.standard_normal(len(times)) * gains * _generate_envelope(times, rng)

    return generate_note


def _create_impact_source(rng: Generator) -> _NoteGenerator:
    """Create a percussive source: a click and decaying inharmonic modes."""
    mode_count = rng.integers(1, 7)
    modes_hz = np.array([[_sample_log_uniform(100, 7000, rng)] for _ in range(mode_count)])
    decays_seconds = _sample_log_uniform(0.005, 0.5, rng) * rng.uniform(0.3, 1, modes_hz.shape)
    click_seconds = _sample_log_uniform(0.002, 0.05, rng)
    click_gain = _sample_log_uniform(0.1, 5, rng)

    def generate_note(times: np.ndarray) -> np.ndarray:
        modes = np.sin(2 * np.pi * modes_hz * times) * np.exp(-times / decays_seconds)
        click = click_gain * rng.standard_normal(len(times)) * np.exp(-times / click_seconds)
        return modes.sum(0) + click

    return generate_note


def _generate_wavetable(harmonic_count: int, rng: Generator) -> np.ndarray:
    """Generate one period of a waveform with a random spectral slope, at unit variance."""
    harmonics = np.arange(1, harmonic_count + 1)
    amplitudes = harmonics ** -rng.uniform(0, 2) * 10 ** rng.uniform(-0.4, 0.4, harmonic_count)
    spectrum = amplitudes * np.exp(2j * np.pi * rng.random(harmonic_count))
    period = scipy.fft.irfft(np.append(0, spectrum), _WAVETABLE_SAMPLES)
    return period / period.std()


def _generate_envelope(times: np.ndarray, rng: Generator) -> np.ndarray:
    """Generate a note's gain: an attack, a release, fluctuation, and sometimes a decay."""
    seconds = times[-1]
    attack_seconds = min(_sample_log_uniform(0.002, 0.5, rng), 0.6 * seconds)
    release_seconds = min(_sample_log_uniform(0.005, 0.5, rng), 0.6 * seconds)
    ramps = np.minimum(times / attack_seconds, (seconds - times) / release_seconds).clip(max=1)
    fluctuation = _generate_random_curve(times, _sample_log_uniform(1, 20, rng), rng)
    log_gains = rng.uniform(0, 0.5) * fluctuation
    if rng.random() < 0.4:
        log_gains -= rng.uniform(0.5, 2.5) * times / seconds
    return ramps * 10**log_gains


def _apply_random_filter(samples: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply a spectral slope, one to four resonances and, in most cases, reverberation."""
    fft_size = scipy.fft.next_fast_len(len(samples) + _IMPULSE_RESPONSE_SAMPLES, real=True)
    grid_hz = np.geomspace(30, SAMPLE_RATE / 2, 256)
    gains_db = rng.uniform(-5, 1) * np.log2(grid_hz)
    for _ in range(rng.integers(1, 5)):
        distances_octaves = np.log2(grid_hz / _sample_log_uniform(200, 6000, rng))
        width_octaves = _sample_log_uniform(0.1, 1, rng)
        gains_db += rng.uniform(5, 25) * np.exp(-((distances_octaves / width_octaves) ** 2))
    gains = np.interp(scipy.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE), grid_hz, 10 ** (gains_db / 20))
    spectrum = scipy.fft.rfft(samples, fft_size) * gains
    if rng.random() < 0.6:
        times = np.arange(_IMPULSE_RESPONSE_SAMPLES) / SAMPLE_RATE
        reverberation_seconds = _sample_log_uniform(0.1, 1.2, rng)
        response = rng.standard_normal(len(times)) * 10 ** (-3 * times / reverberation_seconds)
        response *= _sample_log_uniform(0.1, 1, rng) / np.linalg.norm(response)
        response[0] = 1
        spectrum *= scipy.fft.rfft(response, fft_size)
    return scipy.fft.irfft(spectrum, fft_size)[: len(samples) + _TAIL_SAMPLES]


def _generate_random_curve(
    times: np.ndarray, knots_per_second: float, rng: Generator
) -> np.ndarray:
    """Generate a piecewise linear curve from -1 to 1, at `times`."""
    knot_times = np.linspace(0, times[-1], 2 + int(knots_per_second * times[-1]))
    return np.interp(times, knot_times, rng.uniform(-1, 1, len(knot_times)))


def _sample_log_uniform(low: float, high: float, rng: Generator) -> float:
    return low * (high / low) ** rng.random()
