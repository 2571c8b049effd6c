"""Estimating the noise floor of band power, in a recording and in a clip that its sound fills."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_sed.searching.descriptors import BAND_COUNT, smooth
from keras_sed.types import FloatArray

FLOOR_POOL_FRAMES, _FLOOR_WINDOW_FRAMES, _FLOOR_QUANTILE = 8, 2048, 0.3
_FLOOR_GAIN = 1.25  # The mean power of noise, over that quantile.
_MAX_FLOOR_DEPTH = 1e-7  # Of a clip's peak power.
_CLIP_QUANTILE, _CLIP_GAIN = 0.25, 1.45
# In natural logarithms of power: a band's measurement error, and the residual below which a band
# counts as filtered out.
_MEASUREMENT_ERROR, _MAX_DEFICIT = 0.25, 1.0
# Variances by correlation length in bands: a clip's gain, tilt and ripple, against the archive.
_VARIANCES_BY_LENGTH = {np.inf: 4.0, 20: 0.1, 4: 0.01}
_FIT_ITERATIONS = 5


class FloorPrior(NamedTuple):
    """A Gaussian distribution of the natural logarithms of the bands' noise power."""

    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]


def fit_floor_prior(log_floors: FloatArray) -> FloorPrior:
    """Return the distribution of an archive's `(count, BAND_COUNT)` floors, at any gain."""
    shapes = log_floors.astype(np.float64)
    shapes -= shapes.mean(1, keepdims=True)
    covariance = np.cov(shapes.T, bias=True)
    band_distances = np.subtract.outer(np.arange(BAND_COUNT), np.arange(BAND_COUNT))
    for length, variance in _VARIANCES_BY_LENGTH.items():
        covariance += variance * np.exp(-0.5 * (band_distances / length) ** 2)
    return FloorPrior(shapes.mean(0), covariance)


def estimate_floor(power: FloatArray) -> FloatArray:
    """Return each band's mean noise power at each frame, from overlapping windows."""
    pooled = pool_frames(power, FLOOR_POOL_FRAMES)
    size = _FLOOR_WINDOW_FRAMES // FLOOR_POOL_FRAMES
    if len(pooled) <= size:
        return compute_quantile(pooled, _FLOOR_QUANTILE) * np.float32(_FLOOR_GAIN)
    starts = np.linspace(0, len(pooled) - size, 2 * len(pooled) // size).astype(int)
    floors = [compute_quantile(pooled[start : start + size], _FLOOR_QUANTILE) for start in starts]
    centres, frames = (starts + size / 2) * FLOOR_POOL_FRAMES, np.arange(len(power))
    weights = np.stack([np.interp(frames, centres, row) for row in np.eye(len(starts))], 1)
    return (weights * _FLOOR_GAIN).astype(np.float32) @ np.stack(floors)


def estimate_clip_floor(power: FloatArray, prior: FloorPrior) -> FloatArray:
    """Estimate the noise of a clip, also in the bands that its sound fills throughout.

    This is a robust Gaussian process regression on `prior`, in which those bands are outliers. So
    are bands that a filter or a lower sample rate has emptied.
    """
    levels = np.log(_CLIP_GAIN * compute_quantile(smooth(smooth(power)), _CLIP_QUANTILE))
    deviations = levels - prior.mean - np.median(levels - prior.mean)
    residuals = np.minimum(deviations, 0)
    for _ in range(_FIT_ITERATIONS):
        scales = np.where(residuals > 0, _MEASUREMENT_ERROR, _MAX_DEFICIT)
        variances = (_MEASUREMENT_ERROR * (1 + (residuals / scales) ** 2)) ** 2
        residuals = variances * np.linalg.solve(prior.covariance + np.diag(variances), deviations)
    floor = np.exp(levels - residuals).astype(np.float32)
    return np.maximum(floor, _MAX_FLOOR_DEPTH * power.max())


def pool_frames(frames: FloatArray, size: int) -> FloatArray:
    """Average each `size` frames. The last frame is repeated to fill the last group."""
    if remainder := -len(frames) % size:
        frames = np.concatenate([frames, np.repeat(frames[-1:], remainder, 0)])
    return np.full(size, 1 / size, np.float32) @ frames.reshape(-1, size, frames.shape[1])


def compute_quantile(values: FloatArray, share: float) -> FloatArray:
    """Return a quantile along the first axis, several times faster than `np.quantile`."""
    return np.sort(values, axis=0)[round(share * (len(values) - 1))]
