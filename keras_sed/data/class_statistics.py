"""Statistics of each class's examples: their durations, frequencies and stationarity."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.fft

from keras_sed.audio import read_audio, read_sample_rate
from keras_sed.audio.spectrum import compute_power_spectrogram, estimate_bandwidth_hz
from keras_sed.data.corpus import Corpus, Recording
from keras_sed.events import Event

# A class is sustained if its events exceed this duration, or are stationary for the next one.
LONG_EVENT_SECONDS = 12.0
MIN_STATIONARY_SECONDS = 4.0

_MAX_MEASURED_EXAMPLES = 16
_MAX_EXCERPTS_PER_EVENT = 10
_MAX_STATIONARY_DEVIATION_DB = 3.0
_FFT_SAMPLES = 512

_Element = TypeVar("_Element")


@dataclass(frozen=True)
class ClassStatistics:
    """The statistics of one class. Its spectrum is measured on a subsample of its examples.

    Attributes:
        median_seconds: The median event duration, or `None` without strong labels.
        short_gap_seconds: The 10th percentile of the gaps between consecutive events.
        low_hz: The frequency below which 10% of the median example's energy lies.
        rolloff_hz: The frequency below which 80% of the median example's energy lies.
        pitch_std_octaves: The standard deviation of the examples' spectral centroids.
        is_stationary: Whether at least 80% of the examples have a constant spectrum.
        max_sample_rate: The highest native sample rate among the examples.
    """

    median_seconds: float | None
    short_gap_seconds: float
    low_hz: float
    rolloff_hz: float
    pitch_std_octaves: float
    is_stationary: bool
    max_sample_rate: int

    @property
    def is_sustained(self) -> bool:
        return self.is_stationary or (self.median_seconds or 0) > LONG_EVENT_SECONDS


class _Example(NamedTuple):
    recording: Recording
    event: Event


class _ExampleStatistics(NamedTuple):
    low_hz: float
    rolloff_hz: float
    centroid_octaves: float
    is_stationary: bool


def compute_class_statistics(corpus: Corpus) -> dict[str, ClassStatistics]:
    """Measure each class on its strongly labelled examples, or without any, on its weak ones."""
    strong_examples = _group_examples_by_class(corpus.strongly_labelled)
    weak_examples = _group_examples_by_class(corpus.weak)
    negatives = (recording for recording in corpus.recordings if recording.is_negative)
    backgrounds = _subsample_evenly([*corpus.backgrounds, *negatives])
    median_seconds = corpus.compute_median_event_seconds()

    statistics_by_class = {}
    for name in corpus.classes:
        examples = _subsample_evenly(strong_examples[name] or weak_examples[name])
        sample_rate = max(read_sample_rate(example.recording.path) for example in examples)
        measurements = [
            _measure_example(example, sample_rate, backgrounds, is_strong=name in median_seconds)
            for example in examples
        ]
        statistics_by_class[name] = ClassStatistics(
            median_seconds=median_seconds.get(name),
            short_gap_seconds=_compute_short_gap_seconds(strong_examples[name]),
            low_hz=median(result.low_hz for result in measurements),
            rolloff_hz=median(result.rolloff_hz for result in measurements),
            pitch_std_octaves=np.std([result.centroid_octaves for result in measurements]).item(),
            is_stationary=fmean(result.is_stationary for result in measurements) >= 0.8,
            max_sample_rate=sample_rate,
        )
    return statistics_by_class


def estimate_corpus_bandwidth_hz(corpus: Corpus, sample_rate: int) -> float:
    """Estimate the median bandwidth, at `sample_rate`, of the files with events; or 0 if none."""
    bandwidths_hz = []
    for recording in _subsample_evenly([recording for recording in corpus if recording.events]):
        start = recording.events[0].onset
        samples = read_audio(
            recording.path, sample_rate, start=start, end=start + 3, channel=recording.channel
        )
        bandwidths_hz.append(estimate_bandwidth_hz(samples, sample_rate))
    return median(bandwidths_hz) if bandwidths_hz else 0.0


def _group_examples_by_class(recordings: Iterable[Recording]) -> defaultdict[str, list[_Example]]:
    examples_by_class = defaultdict(list)
    for recording in recordings:
        for event in recording.events:
            examples_by_class[event.label].append(_Example(recording, event))
    return examples_by_class


def _subsample_evenly(elements: Sequence[_Element]) -> Sequence[_Element]:
    return elements[:: max(math.ceil(len(elements) / _MAX_MEASURED_EXAMPLES), 1)]


def _compute_short_gap_seconds(examples: Sequence[_Example]) -> float:
    examples = sorted(examples, key=lambda example: (example.recording.path, example.event.onset))
    gaps = sorted(
        current.event.onset - previous.event.offset
        for previous, current in pairwise(examples)
        if previous.recording is current.recording and current.event.onset > previous.event.offset
    )
    return gaps[len(gaps) // 10] if gaps else math.inf


def _measure_example(
    example: _Example, sample_rate: int, backgrounds: Sequence[Recording], *, is_strong: bool
) -> _ExampleStatistics:
    """Measure the spectral roll-off, spectral centroid and stationarity of `example`'s event."""

    def read_power(recording: Recording, start: float, end: float) -> np.ndarray:
        """Read a power spectrogram of at least one frame, limited to the span of `recording`."""
        end = min(end, recording.end)
        samples = read_audio(
            recording.path, sample_rate, start=start, end=end, channel=recording.channel
        )
        samples = np.pad(samples, (0, max(_FFT_SAMPLES - len(samples), 0)))
        window = np.hanning(_FFT_SAMPLES).astype(np.float32)
        return compute_power_spectrogram(samples, window, _FFT_SAMPLES // 2)

    recording = example.recording
    onset, offset = example.event.onset, min(example.event.offset, recording.end)
    excerpt_count = min(math.ceil((offset - onset) / LONG_EVENT_SECONDS), _MAX_EXCERPTS_PER_EVENT)
    starts = np.linspace(onset, max(offset - LONG_EVENT_SECONDS, onset), max(excerpt_count, 1))
    power = np.concatenate(
        [read_power(recording, start, min(start + LONG_EVENT_SECONDS, offset)) for start in starts]
    )
    # A strongly labelled sound may contain a transient. With a tag, the transient may be the event.
    is_stationary = _is_stationary(power, sample_rate, percentile=90 if is_strong else 100)

    # Only the bins well above the background count, so that wind does not hide a bat's call.
    if is_stationary and backgrounds:
        background_spectra = [
            read_power(background, background.start, background.start + 2).mean(0)
            for background in backgrounds[:4]
        ]
        spectrum = power.mean(0)
        salient_mask = spectrum > 4 * np.median(background_spectra, 0)
    else:
        context_start = max(onset - 0.5, recording.start)
        context_power = read_power(recording, context_start, min(onset + 2, offset + 0.5))
        spectrum = power.max(0)
        salient_mask = spectrum > 30 * np.median(context_power, 0)
    salient_mask &= spectrum > 1e-4 * spectrum.max()
    if salient_mask.any():
        spectrum = np.where(salient_mask, spectrum, 0)

    # Every recording has low-frequency noise, so drop the DC bin and attenuate below 1 kHz.
    frequencies_hz = scipy.fft.rfftfreq(_FFT_SAMPLES, 1 / sample_rate)[1:]
    energy = spectrum[1:] * np.minimum(frequencies_hz / 1000, 1) ** 2 + 1e-30
    energy_fractions = energy / energy.sum()
    return _ExampleStatistics(
        low_hz=frequencies_hz[(energy_fractions.cumsum() >= 0.1).argmax()].item(),
        rolloff_hz=frequencies_hz[(energy_fractions.cumsum() >= 0.8).argmax()].item(),
        centroid_octaves=(energy_fractions @ np.log2(frequencies_hz)).item(),
        is_stationary=is_stationary,
    )


def _is_stationary(power: np.ndarray, sample_rate: int, percentile: float) -> bool:
    """Return whether `percentile` percent of the 0.5 s blocks are near the median in 16 bands."""
    block_frames = max(sample_rate // _FFT_SAMPLES, 1)
    block_count = len(power) // block_frames
    if block_count < 2 * MIN_STATIONARY_SECONDS - 1:
        return False
    blocks = power[: block_count * block_frames, 1:].reshape(block_count, block_frames, 16, -1)
    band_power = blocks.mean((1, 3))
    # The floor at -60 dB keeps the fluctuation of faint bands from counting.
    levels_db = 10 * np.log10(band_power + 1e-6 * band_power.max() + 1e-30)
    deviations_db = np.abs(levels_db - np.median(levels_db, 0)).max(1)
    return bool(np.percentile(deviations_db, percentile) < _MAX_STATIONARY_DEVIATION_DB)
