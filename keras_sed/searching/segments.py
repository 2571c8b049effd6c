"""Finding the salient segments of audio, and describing each with a short vector.

Audio becomes band power, and then decibels above each band's noise floor, so that a sound has a
similar descriptor on any background. Segments are found at several time scales and may overlap.
Changing a result for recordings requires a new `keras_sed.searching.index.FORMAT`.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from keras_sed.audio.spectrum import compute_power_spectrogram
from keras_sed.searching.descriptors import (
    BAND_COUNT,
    SEGMENT_DTYPE,
    average_repeats,
    describe_spans,
    smooth,
)
from keras_sed.searching.noise import (
    FLOOR_POOL_FRAMES,
    FloorPrior,
    compute_quantile,
    estimate_clip_floor,
    estimate_floor,
    pool_frames,
)
from keras_sed.types import FloatArray

# Digital silence gets the power of 16-bit quantisation noise, less 20 dB.
_MIN_POWER = 1e-12
_FFT_BATCH_FRAMES = 256
_CHUNK_FRAMES, _CONTEXT_FRAMES = 12 * 1024, 1024
# The frames per cell of each time scale, and the cells of its shortest segment. The coarse scales
# would otherwise repeat each short sound, with wider bounds.
_MIN_CELLS_BY_SCALE = {1: 4, 4: 4, 16: 7, 64: 7}
_RADIUS_CELLS = 32
# The second range finds high sounds that coincide with louder low ones, such as wind.
_FIRST_BANDS = (0, 24)
_MIN_PEAK_DB, _MAX_BASELINE_DB = 3.0, 3.0
_EDGE_SHARE, _MAX_EDGE_DEPTH_DB = 0.4, 24.0


class Chunk(NamedTuple):
    """The `segments` of about a minute of audio, which ends at `end` seconds."""

    segments: NDArray[np.void]
    end: float


class Segmenter:
    """Finds and describes the segments of audio at `sample_rate`, which sets the resolution."""

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        fft_size = 256 if sample_rate < 16_000 else 512 if sample_rate <= 128_000 else 1024
        hop_seconds = 0.01 if sample_rate < 16_000 else 0.005 if sample_rate <= 64_000 else 0.002
        self._hop_samples = round(hop_seconds * sample_rate)
        self.hop_seconds = self._hop_samples / sample_rate
        self._window = np.hanning(fft_size).astype(np.float32)
        self._window /= np.linalg.norm(self._window)
        self._filterbank = _create_filterbank(fft_size)

    def find_segments(self, blocks: Iterable[FloatArray]) -> Iterator[Chunk]:
        """Yield the segments of mono `blocks`, in order of time and in constant memory."""
        pending: list[FloatArray] = []
        first_frame = context_frames = frame_count = 0
        for power in self._compute_power(blocks):
            pending.append(power)
            frame_count += len(power)
            end_frame = context_frames + _CHUNK_FRAMES
            if frame_count >= end_frame + _CONTEXT_FRAMES:
                power = np.concatenate(pending)
                window = power[: end_frame + _CONTEXT_FRAMES]
                yield self._process_chunk(window, first_frame, context_frames, end_frame)
                pending = [power[end_frame - _CONTEXT_FRAMES :]]
                first_frame += end_frame - _CONTEXT_FRAMES
                context_frames, frame_count = _CONTEXT_FRAMES, len(pending[0])
        if pending:
            power = np.concatenate(pending)
            yield self._process_chunk(power, first_frame, context_frames, frame_count)

    def describe_event(
        self, samples: FloatArray, onset: float, offset: float, prior: FloorPrior
    ) -> NDArray[np.void]:
        """Describe `onset` to `offset` seconds of `samples`, whose remainder gives the noise."""
        power = np.concatenate(list(self._compute_power([samples])))
        start = min(int(onset / self.hop_seconds), len(power) - 1)
        stop = min(max(round(offset / self.hop_seconds), start + 1), len(power))
        has_context = len(power) >= 2 * (stop - start) + FLOOR_POOL_FRAMES
        floor = estimate_floor(power) if has_context else estimate_clip_floor(power, prior)
        return self._describe(_compute_snr(power, floor), np.array([[start, stop]]))

    def describe_clip(self, samples: FloatArray, prior: FloorPrior) -> NDArray[np.void]:
        """Describe the main sound of a clip, without the silence or background around it."""
        power = np.concatenate(list(self._compute_power([samples])))
        snr = _compute_snr(power, estimate_clip_floor(power, prior))
        envelope = smooth(smooth(snr)).max(1)
        envelope -= min(float(envelope.min()), _MAX_BASELINE_DB)
        frames = np.flatnonzero(envelope >= _compute_edge_level(envelope.max(keepdims=True)))
        return self._describe(snr, np.array([[frames[0], frames[-1] + 1]]))

    def _compute_power(self, blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
        """Yield `(frames, bands)` power. Frame `n` is centred `n + 0.5` hops into the audio."""
        hop, size = self._hop_samples, len(self._window)
        batch_samples = _FFT_BATCH_FRAMES * hop
        for samples in _pad_blocks(blocks, size, hop):
            for start in range(0, len(samples) - size + 1, batch_samples):
                batch = samples[start : start + batch_samples - hop + size]
                power = compute_power_spectrogram(batch, self._window, hop) @ self._filterbank
                yield power + np.float32(_MIN_POWER)

    def _process_chunk(self, power: FloatArray, first_frame: int, start: int, stop: int) -> Chunk:
        """Keep the segments that are centred from frame `start` to `stop` of `power`."""
        floor = estimate_floor(power)
        snr = _compute_snr(power, floor)
        spans = _find_spans(snr)
        centres = spans.mean(1)
        spans = spans[(start <= centres) & (centres < stop)]
        segments = self._describe(snr, spans, first_frame)
        segments["descriptor"] = average_repeats(segments)
        segments["log_floor"] = np.log(np.broadcast_to(floor, power.shape)[spans[:, 0]])
        return Chunk(segments, (first_frame + stop) * self.hop_seconds)

    def _describe(
        self, snr: FloatArray, spans: NDArray[np.intp], first_frame: int = 0
    ) -> NDArray[np.void]:
        segments = np.zeros(len(spans), SEGMENT_DTYPE)
        segments["onset"], segments["offset"] = (spans.T + first_frame) * self.hop_seconds
        if len(spans):
            segments["descriptor"], segments["snr_db"] = describe_spans(snr, spans)
        return segments


def _create_filterbank(fft_size: int) -> FloatArray:
    """Return `(bins, bands)` triangles, on a mel-like scale that is relative to the sample rate."""
    corner_bin, max_bin = fft_size / 32, 0.47 * fft_size
    edges = np.geomspace(corner_bin + 0.5, corner_bin + max_bin, BAND_COUNT + 2) - corner_bin
    widths = np.maximum(np.gradient(edges)[1:-1], 1)
    weights = np.maximum(1 - abs(np.arange(fft_size // 2 + 1)[:, None] - edges[1:-1]) / widths, 0)
    return (weights / weights.sum(0)).astype(np.float32)


def _pad_blocks(blocks: Iterable[FloatArray], size: int, hop: int) -> Iterator[FloatArray]:
    """Yield overlapping runs of samples that hold each frame once. The ends are reflected."""
    margin = max(size - hop, 0) // 2
    samples, is_started = np.zeros(0, np.float32), False
    for block in blocks:
        samples = np.concatenate([samples, block])
        if len(samples) < 4 * size:
            continue
        if not is_started:
            samples, is_started = np.pad(samples, (margin, 0), "reflect"), True
        # The last `size` samples stay, to be reflected if the audio ends here.
        frame_count = (len(samples) - size) // hop
        yield samples[: (frame_count - 1) * hop + size]
        samples = samples[frame_count * hop :]
    if len(samples):
        padding = 0 if is_started else margin
        yield np.pad(samples, (padding, max(margin, size - padding - len(samples))), "reflect")


def _compute_snr(power: FloatArray, floor: FloatArray) -> FloatArray:
    """Return the smoothed decibels of `power` above `floor`, from 0."""
    ratio = smooth(smooth(power / floor), axis=1)
    return 10 * np.log10(np.maximum(ratio, 1, out=ratio), out=ratio)


def _compute_edge_level(peak_db: FloatArray) -> FloatArray:
    """Return the level under which a sound that peaks at `peak_db` has ended."""
    return np.maximum(_EDGE_SHARE * peak_db, peak_db - _MAX_EDGE_DEPTH_DB)


def _find_spans(snr: FloatArray) -> NDArray[np.intp]:
    """Return the `(start, stop)` frames of the salient sounds, in order of their centres."""
    span_arrays, cells, previous_scale = [], snr, 1
    for scale, min_cells in _MIN_CELLS_BY_SCALE.items():
        if scale > 1:
            cells, previous_scale = pool_frames(cells, scale // previous_scale), scale
        bands = np.ascontiguousarray(smooth(smooth(cells)).T)
        for first_band in _FIRST_BANDS:
            # Longer cells average more noise away, so they can show fainter sounds.
            spans = _find_peak_spans(bands[first_band:].max(0), _MIN_PEAK_DB * scale**-0.3)
            spans = spans[spans[:, 1] - spans[:, 0] >= min_cells]
            span_arrays.append(np.minimum(spans * scale, len(snr)))
    spans = np.concatenate(span_arrays)
    # Spans with about the same duration and centre are duplicates.
    half_octaves = np.round(2 * np.log2(spans[:, 1] - spans[:, 0]))
    positions = np.round(3 * spans.mean(1) / 2 ** (half_octaves / 2))
    spans = spans[np.unique(positions * 64 + half_octaves, return_index=True)[1]]
    return spans[np.argsort(spans.sum(1), kind="stable")]


def _find_peak_spans(envelope: FloatArray, min_peak_db: float) -> NDArray[np.intp]:
    """Return the span around each peak of `envelope` that is the highest point of that span."""
    envelope = envelope - min(float(compute_quantile(envelope, 0.2)), _MAX_BASELINE_DB)
    radius = _RADIUS_CELLS
    windows = sliding_window_view(np.pad(envelope, radius), 2 * radius + 1)
    is_peak = (envelope > windows[:, radius - 1]) & (envelope >= windows[:, radius + 1])
    peaks = np.flatnonzero(is_peak & (envelope > min_peak_db))
    windows, peak_db = windows[peaks], envelope[peaks, None]
    is_outside = windows < _compute_edge_level(peak_db)
    is_boundary = is_outside | (windows > peak_db)
    starts = radius - is_boundary[:, radius - 1 :: -1].argmax(1)
    stops = radius + 1 + is_boundary[:, radius + 1 :].argmax(1)
    rows = np.arange(len(peaks))
    is_valid = is_outside[rows, starts - 1] & is_outside[rows, stops]
    return (np.stack([starts, stops], 1) + peaks[:, None] - radius)[is_valid]
