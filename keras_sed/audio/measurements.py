"""Acoustic measurements of events: frequency bounds, peak frequency and signal-to-noise ratio.

The bounds enclose the spectral peaks of an event's frames, not their skirts, so that neither the
window's leakage nor an abrupt onset widens them.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_sed.audio.spans import SpanReader
from keras_sed.audio.spectrum import compute_power_spectrogram
from keras_sed.events import Event
from keras_sed.types import FloatArray

POINT_SECONDS = 0.05
_MIN_FFT_SIZE, _MAX_FFT_SIZE = 32, 4096
_DYNAMIC_RANGE = 100  # 20 dB.
_BACKGROUND_WINDOWS_PER_SIDE, _MIN_BACKGROUND_FRAMES = 32, 16
# Gaussian noise exceeds the threshold anywhere in an event with a probability of exp(-8), if its
# power is underestimated by no more than `_NOISE_ERROR_FACTOR`.
_THRESHOLD_MARGIN_NATS, _NOISE_ERROR_FACTOR = 8, 1.4
# A peak is the maximum within this many bins. Others are ripples on the skirt of a stronger one.
_PEAK_RADIUS_BINS = 4
_MEAN_THRESHOLD_DEVIATIONS = 5
_MIN_NOISE_RATIO = 1e-10  # Limits the SNR over digital silence to 100 dB.
_MAIN_LOBE_BINS = 2
# That of a peak in a frame that is half outside its event. Noise can make a peak seem sharper.
_EDGE_CURVATURE = 0.6
_MARGIN_BINS = 0.25  # Gives a pure tone's box a height.
_CHUNK_VALUES = 1 << 18


class Measurement(NamedTuple):
    """The measured fields of an `Event`. `snr_db` is None if the recording has no background."""

    low_hz: float
    high_hz: float
    peak_hz: float
    snr_db: float | None


def measure_events(path: Path, events: Sequence[Event], channel: int = 0) -> list[Event]:
    """Return `events` with their measurements. Those that do not exceed the background have none.

    `channel` counts from 1. With 0, the power of all channels is summed, so none can cancel.
    """
    measured_events = list(events)
    if not events:
        return measured_events
    with SpanReader(path) as reader:
        spans = [get_sample_span(event, reader.sample_rate) for event in events]
        analyzer = _Analyzer(reader, channel, spans)
        for index in sorted(range(len(spans)), key=spans.__getitem__):
            if measurement := analyzer.measure_span(*spans[index]):
                measured_events[index] = replace(events[index], **measurement._asdict())
    return measured_events


def select_fft_size(sample_count: int, band_share: float = 1.0) -> int:
    """Return the longest window that resolves a sweep over `band_share` of the spectrum.

    A sweep that lasts `sample_count` samples then moves by at most 4.5 bins within a window.

    >>> select_fft_size(48_000), select_fft_size(48_000, band_share=1 / 24)
    (512, 2048)
    """
    size = min(3 * math.sqrt(sample_count / band_share), sample_count / 2, _MAX_FFT_SIZE)
    return 1 << int(math.log2(max(size, _MIN_FFT_SIZE)))


def get_sample_span(event: Event, sample_rate: int, padding_seconds: float = 0) -> tuple[int, int]:
    """Return the first sample and the end of `event`. A point gets at least `POINT_SECONDS`."""
    margin_seconds = max(padding_seconds, POINT_SECONDS / 2 if event.is_point else 0)
    start = max(round((event.onset - margin_seconds) * sample_rate), 0)
    return start, max(round((event.offset + margin_seconds) * sample_rate), start + 1)


class _Analyzer:
    """Measures spans of one recording, against the background outside all of `event_spans`."""

    def __init__(
        self, reader: SpanReader, channel: int, event_spans: Sequence[tuple[int, int]]
    ) -> None:
        self._reader, self._channel = reader, channel
        self._event_starts = sorted(start for start, _ in event_spans)
        self._event_ends = sorted(end for _, end in event_spans)

    def measure_span(self, start: int, end: int) -> Measurement | None:
        """Measure the samples from `start` to `end`. `peak_hz` is never 0."""
        measurement = self._measure_coarse_to_fine(start, end, min_bin=0)
        if measurement is None or measurement.peak_hz:
            return measurement
        # The longest window separates a low sound from a step in the DC offset, or slow rumble.
        longest_size = select_fft_size(end - start, band_share=1 / _MAX_FFT_SIZE**2)
        resolved = self._measure_with_size(start, end, longest_size, min_bin=0)
        if resolved and resolved.peak_hz:
            high_hz = max(measurement.high_hz, resolved.high_hz)
            return measurement._replace(high_hz=high_hz, peak_hz=resolved.peak_hz)
        return self._measure_coarse_to_fine(start, end, min_bin=_MAIN_LOBE_BINS)

    def _measure_coarse_to_fine(self, start: int, end: int, min_bin: int) -> Measurement | None:
        """Measure over the whole spectrum, then again with a longer window if the sound is low."""
        fft_size = select_fft_size(end - start)
        coarse = self._measure_with_size(start, end, fft_size, min_bin)
        if coarse is None:
            return None
        fine_size = select_fft_size(end - start, 2 * coarse.high_hz / self._reader.sample_rate)
        if fine_size <= fft_size:
            return coarse
        return self._measure_with_size(start, end, fine_size, min_bin) or coarse

    def _measure_with_size(
        self, start: int, end: int, fft_size: int, min_bin: int
    ) -> Measurement | None:
        """Measure with windows of `fft_size` samples, ignoring the peaks below `min_bin`."""
        background = self._read_background(start, end, fft_size)
        # The power of Gaussian noise is exponential, so its median is ln 2 times its mean.
        noise = np.zeros(fft_size // 2 + 1, np.float32)
        if len(background):
            noise = np.sort(background, axis=0)[len(background) // 2] / math.log(2)
        # The maximum over adjacent bins allows for the error of that estimate.
        noise_bound = np.maximum.reduce(_get_neighbours(noise))
        noise_bound[[0, -1]] *= 2  # These bins are real, so their power varies twice as much.
        noise_bound[:min_bin] = np.inf

        # The frames' centres cover the span, and exceed it equally at both ends.
        hop = fft_size // 4
        frame_count = math.ceil((end - start) / hop) + 1
        first_sample = (start + end - (frame_count - 1) * hop - fft_size) // 2
        threshold_nats = math.log(frame_count * len(noise)) + _THRESHOLD_MARGIN_NATS
        threshold = noise_bound * _NOISE_ERROR_FACTOR * threshold_nats
        mean_power, peaks = np.zeros(len(noise), np.float32), _PeakHold(noise)
        chunk_frames = _CHUNK_VALUES // fft_size
        for first_frame in range(0, frame_count, chunk_frames):
            position = first_sample + first_frame * hop
            count = min(chunk_frames, frame_count - first_frame)
            power = self._compute_power(position, count, fft_size, hop)
            mean_power += power.sum(0) / frame_count
            peaks.update(power, threshold)
        if not peaks.power.any():  # A weak, steady sound may still stand out in the mean spectrum.
            deviation = math.sqrt(2 / frame_count + 3 / max(len(background), 1))
            peaks.update(
                mean_power[None], noise_bound * (1 + _MEAN_THRESHOLD_DEVIATIONS * deviation)
            )
        if not peaks.power.any():
            return None

        is_strong = peaks.power * _DYNAMIC_RANGE >= peaks.power.max()
        low_bin = peaks.low[is_strong].min(initial=peaks.strongest_bin)
        high_bin = peaks.high[is_strong].max(initial=peaks.strongest_bin)
        band = slice(
            max(round(low_bin) - _MAIN_LOBE_BINS, 0), round(high_bin) + _MAIN_LOBE_BINS + 1
        )
        snr_db = _compute_snr_db(float(mean_power[band].sum()), float(noise[band].sum()))
        bin_hz = self._reader.sample_rate / fft_size
        return Measurement(
            low_hz=round(float(max(low_bin - _MARGIN_BINS, 0) * bin_hz), 1),
            high_hz=round(float(min(high_bin + _MARGIN_BINS, fft_size / 2) * bin_hz), 1),
            peak_hz=round(peaks.strongest_bin * bin_hz, 1),
            snr_db=snr_db if len(background) else None,
        )

    def _read_background(self, start: int, end: int, fft_size: int) -> FloatArray:
        """Return the spectra on both sides of a span: those outside other events, if enough are."""
        hop, side_samples = fft_size // 2, _BACKGROUND_WINDOWS_PER_SIDE * fft_size
        spectra, is_event_free = [], []
        for side_start, side_end in (
            (max(start - side_samples, 0), start),
            (end, min(end + side_samples, self._reader.sample_count)),
        ):
            starts = range(side_start, side_end - fft_size + 1, hop)
            spectra.append(self._compute_power(side_start, len(starts), fft_size, hop))
            is_event_free += [
                bisect_right(self._event_ends, frame_start)
                == bisect_left(self._event_starts, frame_start + fft_size)
                for frame_start in starts
            ]
        background = np.concatenate(spectra)
        if sum(is_event_free) >= _MIN_BACKGROUND_FRAMES:
            return background[is_event_free]
        return background

    def _compute_power(self, start: int, frame_count: int, fft_size: int, hop: int) -> FloatArray:
        """Return `frame_count` spectra from sample `start`. Outside the recording is silence."""
        sample_count = (frame_count - 1) * hop + fft_size
        power = np.zeros((frame_count, fft_size // 2 + 1), np.float32)
        blocks = list(self._reader.read_blocks(start, start + sample_count)) if frame_count else []
        if not blocks:
            return power
        channels = np.concatenate(blocks).T
        if self._channel:  # A mono file stands for any channel, as it does in detection.
            channels = channels[min(self._channel, len(channels)) - 1][None]
        for samples in channels:
            padded = np.zeros(sample_count, np.float32)
            padded[max(-start, 0) :][: len(samples)] = samples - samples.mean()  # Without DC.
            power += compute_power_spectrogram(padded, _get_hann_window(fft_size), hop)
        return power


class _PeakHold:
    """For each bin, the `power` of its strongest peak, and its peaks' `low` and `high` positions.

    Positions are in bins, interpolated by a parabola through the logarithm of the power. A peak
    is moved inwards by two standard errors, or the weakest and flattest would set the bounds.
    """

    def __init__(self, noise: FloatArray) -> None:
        self._noise, bin_count = noise, len(noise)
        self.power = np.zeros(bin_count, np.float32)
        self.low, self.high = np.full(bin_count, np.inf), np.full(bin_count, -np.inf)
        self.strongest_bin = 0.0

    def update(self, power: FloatArray, threshold: FloatArray) -> None:
        """Add the local maxima of the spectra `power` that exceed `threshold`."""
        below, _, above = _get_neighbours(power)
        is_peak = (power > threshold) & (power > below) & (power >= above)
        flat_indices = np.flatnonzero(is_peak)  # Many times faster than `nonzero` in two axes.
        peak_power = power.take(flat_indices)
        is_strong = peak_power * _DYNAMIC_RANGE >= peak_power.max(initial=self.power.max())
        indices = np.unravel_index(flat_indices[is_strong], power.shape)
        nearby_bins = indices[1] + np.arange(-_PEAK_RADIUS_BINS, _PEAK_RADIUS_BINS + 1)[:, None]
        nearby_power = power[indices[0], nearby_bins.clip(0, power.shape[1] - 1)]
        indices = tuple(axis[power[indices] >= nearby_power.max(0)] for axis in indices)
        bins, peak_power = indices[1], power[indices]
        if not len(bins):
            return
        left, right = (
            np.log(np.maximum(side[indices] / peak_power.astype(float), 1e-12))
            for side in (below, above)
        )
        positions = bins + (left - right) / (2 * (left + right))
        if peak_power.max() > self.power.max():
            self.strongest_bin = float(positions[peak_power.argmax()])
        np.maximum.at(self.power, bins, peak_power)
        curvatures = np.minimum(-(left + right), _EDGE_CURVATURE)
        errors = np.minimum(2 * np.sqrt(self._noise[bins] / peak_power) / curvatures, 1)
        np.minimum.at(self.low, bins, positions + errors)
        np.maximum.at(self.high, bins, positions - errors)


@cache
def _get_hann_window(fft_size: int) -> FloatArray:
    return np.hanning(fft_size + 1)[:-1].astype(np.float32)


def _get_neighbours(power: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the bins below, at and above each bin. A real signal's spectrum is mirrored."""
    padded = np.concatenate([power[..., 1:2], power, power[..., -2:-1]], -1)
    return padded[..., :-2], power, padded[..., 2:]


def _compute_snr_db(total_power: float, noise_power: float) -> float | None:
    if total_power <= noise_power:
        return None
    noise_power = max(noise_power, total_power * _MIN_NOISE_RATIO)
    return round(10 * math.log10((total_power - noise_power) / noise_power), 1)
