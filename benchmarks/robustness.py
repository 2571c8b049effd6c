"""The robustness suite: a model on perturbed copies of a test set, and on negative audio."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import soundfile
import soxr
from scipy.signal import lfilter

import keras_sed
from benchmarks.accuracy.tasks import Task
from benchmarks.tables import print_table
from keras_sed import Detector, Event, EventTable
from keras_sed.audio import find_audio_files

# Maps samples and their sample rate to new samples and their sample rate.
Perturbation: TypeAlias = Callable[[np.ndarray, int], tuple[np.ndarray, int]]

SAMPLE_RATE = 44_100
NEGATIVE_SECONDS = 600
# Changes to the audio that should not affect the detections.
PERTURBATIONS: dict[str, Perturbation] = {
    "-30 dB, in 16 bits": lambda samples, sample_rate: _encode_and_decode(
        samples * 10**-1.5, sample_rate, "WAV", "PCM_16"
    ),
    "+6 dB": lambda samples, sample_rate: (2 * samples, sample_rate),
    "22.05 kHz": lambda samples, sample_rate: (soxr.resample(samples, sample_rate, 22_050), 22_050),
    "MP3": lambda samples, sample_rate: _encode_and_decode(
        samples, sample_rate, "MP3", "MPEG_LAYER_III"
    ),
}
# Signals without events, so that every detection is a false positive.
NEGATIVE_SIGNALS: dict[str, Callable[[], np.ndarray]] = {
    "silence": lambda: np.zeros(NEGATIVE_SECONDS * SAMPLE_RATE),
    "white noise": lambda: 0.05 * _generate_noise(pole=0),
    "rumble": lambda: 0.05 * _generate_noise(pole=0.99),
    "50 Hz hum": lambda: 0.05 * _generate_hum(50),
    "60 Hz hum in hiss": lambda: 0.05 * _generate_hum(60) + 0.002 * _generate_noise(pole=0.5),
    "DC offset": lambda: np.full(NEGATIVE_SECONDS * SAMPLE_RATE, 0.2),
}


def run_suite(model_directory: Path, task: Task) -> None:
    detector = keras_sed.load(model_directory)
    rows = [(name, f"{change:+.1f}") for name, change in _measure_f1_changes(detector, task)]
    print_table("Change in event F1 on perturbed test audio", ("Audio", "Points"), rows)
    rows = [
        (name, str(len(detector.detect(generate_signal(), SAMPLE_RATE))))
        for name, generate_signal in NEGATIVE_SIGNALS.items()
    ]
    print_table("Detections in 10 minutes of negative audio", ("Audio", "Events"), rows)


def _measure_f1_changes(detector: Detector, task: Task) -> Iterator[tuple[str, float]]:
    """Yield the change in event F1 that each of `PERTURBATIONS` causes, in points."""
    audio_paths = find_audio_files([task.test_directory / "audio"])

    def compute_f1(perturb_audio: Perturbation) -> float:
        events: list[Event] = []
        for filename, path in audio_paths.items():
            audio = perturb_audio(*soundfile.read(path, dtype="float32"))
            events += detector.detect(*audio, name=filename)
        return task.compute_f1(EventTable(events, audio_paths))

    original_f1 = compute_f1(lambda samples, sample_rate: (samples, sample_rate))
    for name, perturb_audio in PERTURBATIONS.items():
        yield name, compute_f1(perturb_audio) - original_f1


def _encode_and_decode(
    samples: np.ndarray, sample_rate: int, audio_format: str, subtype: str
) -> tuple[np.ndarray, int]:
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, sample_rate, subtype, format=audio_format)
    buffer.seek(0)
    return soundfile.read(buffer, dtype="float32")


def _generate_noise(pole: float) -> np.ndarray:
    """Generate white noise through a one-pole low-pass filter, with a standard deviation of 1."""
    white_noise = np.random.default_rng(1).normal(size=NEGATIVE_SECONDS * SAMPLE_RATE)
    samples = lfilter([1], [1, -pole], white_noise)
    return samples / samples.std()


def _generate_hum(fundamental_hz: int) -> np.ndarray:
    phase = 2 * np.pi * fundamental_hz * np.arange(SAMPLE_RATE) / SAMPLE_RATE
    one_second = sum(np.sin(harmonic * phase) / harmonic for harmonic in (1, 2, 3, 5, 7))
    return np.tile(one_second, NEGATIVE_SECONDS)
