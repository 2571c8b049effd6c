"""The descriptor of a segment: its frequencies, duration, level and spectro-temporal shape.

The features are scaled so that Euclidean distance compares sounds. The squared distance between
two unrelated sounds is about 2.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from keras_sed.types import FloatArray

BAND_COUNT = 64
DESCRIPTOR_SIZE = 183
# `window` is the row of the segment's embedding, if a pretrained model is used. `log_floor` is the
# natural logarithm of each band's noise power.
SEGMENT_DTYPE = np.dtype(
    [
        ("onset", "<f8"),
        ("offset", "<f8"),
        ("snr_db", "<f4"),
        ("window", "<i4"),
        ("descriptor", "<f4", DESCRIPTOR_SIZE),
        ("log_floor", "<f2", BAND_COUNT),
    ]
)

NOISE_MARGIN_DB, MARGIN_FRAMES = 2.0, 2
_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9], np.float32)
_PEAK_RADIUS_BANDS = 8
_GROUP_COUNT = 16
# The (frames, bands) steps of the directional differences: for fast, then for slow modulation.
_DIRECTIONS = ((2, 0), (0, 2), (2, 2), (2, -2), (4, 0), (0, 1), (4, 1), (4, -1))
# The (frames, bands) lags of the slope correlations.
_SLOPES = ((2, 4), (4, 4), (8, 4), (2, 2), (4, 2), (8, 2), (16, 2))
_SHIFT_RADIUS = 9  # More than half of the longest lag.
_TILE_FRAMES = 256  # A tile's intermediate arrays fit the processor's cache.
_FEATURE_SCALES = {
    "quantiles": 0.008,
    "spectrum": 0.33,
    "patch": 0.6,
    "peak_shape": 0.4,
    "modulation": 0.3,
    "modulation_by_half": 0.2,
    "slopes": 0.9,
    "duration": 0.3,
    "level": 0.05,
}
_REPEAT_RADIUS_SECONDS = 5.0
_REPEAT_SHARPNESS, _REPEAT_WEIGHT, _MAX_REPEAT_WEIGHT = 3.0, 6.5, 1.5
# Noise hardly changes the descriptor of a segment that exceeds the noise margin by this much.
_RELIABLE_EXCESS_DB = 13.5


def describe_spans(snr: FloatArray, spans: NDArray[np.intp]) -> tuple[FloatArray, FloatArray]:
    """Return the descriptors of `spans`, and the RMS decibels of each one's strongest band.

    Args:
        snr: Decibels above the noise floor, shaped `(frames, BAND_COUNT)`.
        spans: `(start, stop)` frames, shaped `(spans, 2)`.
    """
    features = compute_features(snr, spans)
    descriptors = np.hstack([features[name] * scale for name, scale in _FEATURE_SCALES.items()])
    snr_db = np.exp(features["level"][:, 0] / 2) + NOISE_MARGIN_DB
    return descriptors.astype(np.float32), snr_db.astype(np.float32)


def compute_features(snr: FloatArray, spans: NDArray[np.intp]) -> dict[str, FloatArray]:
    """Return the unscaled parts of the descriptors, each shaped `(spans, size)`."""
    starts, stops = np.clip(spans + np.array([-MARGIN_FRAMES, MARGIN_FRAMES]), 0, len(snr)).T
    count, frame_counts = len(spans), (stops - starts)[:, None]
    edges = np.round(starts[:, None] + frame_counts * np.linspace(0, 1, 7)).astype(np.intp)
    excess = np.maximum(snr - np.float32(NOISE_MARGIN_DB), 0)
    thirds = _sum_between(excess**2, edges[:, ::2])
    spectrum = thirds.sum(1) + np.float32(1e-3)

    # Weighting bands by the span's own spectrum suppresses noise and fainter sounds.
    weights = spectrum
    for _ in range(4):
        weights = smooth(weights, axis=1)
    weights = weights / weights.max(1, keepdims=True)
    patch = thirds * weights[:, None]

    shares = spectrum**2 / (spectrum**2).sum(1, keepdims=True)
    shares_below = shares.cumsum(1) - shares
    band_parts = (_QUANTILES[:, None] - shares_below[:, None]) / shares[:, None]
    quantiles = np.clip(band_parts, 0, 1).sum(2)
    peak_bands = np.minimum(quantiles[:, 2:3].astype(np.intp), BAND_COUNT - 1)
    peak_shape = np.take_along_axis(
        np.pad(patch.sum(1), ((0, 0), (_PEAK_RADIUS_BANDS, _PEAK_RADIUS_BANDS))),
        peak_bands + np.arange(2 * _PEAK_RADIUS_BANDS + 1),
        axis=1,
    )

    halves = _sum_between(_compute_frame_statistics(excess), edges[:, ::3])
    group_weights = weights.reshape(count, _GROUP_COUNT, -1).mean(2)
    halves = (halves.reshape(count, -1, _GROUP_COUNT) @ group_weights[:, :, None]).reshape(
        count, 2, -1
    )
    energies, correlations = halves[..., : len(_DIRECTIONS)], halves[..., len(_DIRECTIONS) :].sum(1)
    total_energy = (spectrum * weights).sum(1, keepdims=True) + np.float32(0.01)
    energies = energies.reshape(count, 2, 2, 4) + np.float32(0.01)  # Halves, speeds, directions.
    return {
        "quantiles": quantiles,
        "spectrum": normalize_rows(np.sqrt(spectrum[:, ::2] + spectrum[:, 1::2])),
        "patch": normalize_rows(np.sqrt(patch[..., ::2] + patch[..., 1::2]).reshape(count, -1)),
        "peak_shape": normalize_rows(np.sqrt(peak_shape)),
        "modulation": _compute_log_ratios(energies.sum(1)),
        "modulation_by_half": _compute_log_ratios(energies),
        "slopes": np.clip(correlations / total_energy, -1, 1),
        "duration": np.log(frame_counts),
        "level": np.log(0.1 + spectrum.max(1, keepdims=True) / frame_counts),
    }


def average_repeats(segments: NDArray[np.void]) -> FloatArray:
    """Return each descriptor averaged with the similar ones nearby, which reduces its noise.

    A sound's repetitions have independent noise. Overlapping segments do not, and are excluded.
    The kernel narrows as the level rises, which leaves loud segments as they are.
    """
    descriptors = np.ascontiguousarray(segments["descriptor"])
    onsets, offsets = segments["onset"], segments["offset"]
    relative_levels = (segments["snr_db"] - NOISE_MARGIN_DB) / _RELIABLE_EXCESS_DB
    sharpness = _REPEAT_SHARPNESS * (1 + relative_levels[:, None] ** 4)
    gaps = np.maximum(onsets[:, None] - offsets, onsets - offsets[:, None])
    # The bound avoids subnormal numbers, whose arithmetic is slow.
    exponents = np.minimum(sharpness * compute_squared_distances(descriptors, descriptors), 50)
    is_near = (gaps >= 0) & (gaps < _REPEAT_RADIUS_SECONDS)
    weights = np.where(is_near, _REPEAT_WEIGHT * np.exp(-exponents), 0)
    weights /= 1 + weights.sum(1, keepdims=True) / _MAX_REPEAT_WEIGHT
    return np.asarray((descriptors + weights @ descriptors) / (1 + weights.sum(1, keepdims=True)))


def smooth(values: FloatArray, axis: int = 0) -> FloatArray:
    """Filter `values` with `[1, 2, 1] / 4` along `axis`, repeating the edges.

    >>> smooth(np.array([4.0, 0.0, 0.0, 8.0, 0.0])).tolist()
    [3.0, 1.0, 2.0, 4.0, 2.0]
    """
    result = values + values
    source, target = values.swapaxes(0, axis), result.swapaxes(0, axis)
    target[1:] += source[:-1]
    target[:-1] += source[1:]
    target[0] += source[0]
    target[-1] += source[-1]
    result *= 0.25
    return result


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Scale the last axis of `vectors` to unit length. Zero vectors stay zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, np.float32(1e-9)), np.float32)


def compute_squared_distances(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the squared Euclidean distance from each row of `first` to each row of `second`."""
    first_norms, second_norms = (np.einsum("ij,ij->i", rows, rows) for rows in (first, second))
    return np.maximum(first_norms[:, None] + second_norms - 2 * (first @ second.T), 0)


def _sum_between(frames: FloatArray, edges: NDArray[np.intp]) -> FloatArray:
    """Sum `frames` between consecutive `edges` of each row, to `(rows, parts, columns)`."""
    # reduceat sums each frame once, and leaves few rows for a cumulative sum in float64.
    boundaries, indices = np.unique(np.append(edges, (0, len(frames))), return_inverse=True)
    totals = np.zeros((len(boundaries), frames.shape[1]))
    np.cumsum(np.add.reduceat(frames, boundaries[:-1]), axis=0, dtype=np.float64, out=totals[1:])
    return np.diff(totals[indices[:-2].reshape(edges.shape)], axis=1).astype(np.float32)


def _compute_frame_statistics(image: FloatArray) -> FloatArray:
    """Return each frame's directional energies, then its slope correlations, by group of bands.

    A slope correlation is the autocorrelation at a rising lag, less that at the falling one.
    """
    padded, width = np.pad(image, _SHIFT_RADIUS).ravel(), BAND_COUNT + 2 * _SHIFT_RADIUS
    grouping = np.eye(_GROUP_COUNT, dtype=np.float32).repeat(BAND_COUNT // _GROUP_COUNT, axis=0)
    # Columns of padding get no group, so that a shift is a contiguous slice, which is faster.
    grouping = np.pad(grouping, ((0, 2 * _SHIFT_RADIUS), (0, 0)))

    def compute_products(first_frame: int, frame_count: int) -> Iterator[FloatArray]:
        def shift_tile(frames: int, bands: int) -> FloatArray:
            start = (first_frame + _SHIFT_RADIUS + frames) * width + _SHIFT_RADIUS + bands
            return padded[start : start + frame_count * width]

        for frames, bands in _DIRECTIONS:
            later = shift_tile(frames // 2, bands - bands // 2)
            yield np.square(later - shift_tile(-(frames // 2), -(bands // 2)))
        for frames, bands in _SLOPES:
            gradient = shift_tile(frames // 2, bands) - shift_tile(frames // 2, -bands)
            yield gradient * shift_tile(-(frames // 2), 0)

    statistics = np.empty((len(image), len(_DIRECTIONS) + len(_SLOPES), _GROUP_COUNT), np.float32)
    for first_frame in range(0, len(image), _TILE_FRAMES):
        tile = statistics[first_frame : first_frame + _TILE_FRAMES]
        for index, products in enumerate(compute_products(first_frame, len(tile))):
            np.matmul(products.reshape(-1, width), grouping, out=tile[:, index])
    return statistics.reshape(len(image), -1)


def _compute_log_ratios(energies: FloatArray) -> FloatArray:
    """Return the logarithm of each direction's energy over the directions' geometric mean."""
    ratios: FloatArray = np.log(energies)
    ratios -= ratios.mean(-1, keepdims=True)
    return ratios.reshape(len(energies), -1)
