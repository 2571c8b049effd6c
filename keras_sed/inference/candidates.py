"""Candidate events: the runs of high frame scores of one class, with their times and statistics.

Streaming decoding and the search for its parameters both call these functions, so they agree.
"""

from collections.abc import Iterator
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from keras_sed.recipes.config import MAX_FILTER_FRAMES, STRICT_CONFIG, UnitInterval
from keras_sed.types import FloatArray

IndexArray: TypeAlias = NDArray[np.intp]
# The frames that exceed a class's `edge`, shaped `(rows, frames)`, with the rows named below.
ActiveFrames: TypeAlias = NDArray[np.float64]
_FrameCount: TypeAlias = Annotated[int, Field(ge=0, le=MAX_FILTER_FRAMES)]
_FrameShift: TypeAlias = Annotated[float, Field(ge=-MAX_FILTER_FRAMES, le=MAX_FILTER_FRAMES)]

# A neighbour's score is NaN outside the recording. Each pair of sums is cumulative, up to and then
# including the frame: first of the class's own scores, and then of the scores of all classes.
FRAME, SCORE, PREVIOUS_SCORE, NEXT_SCORE = range(4)
_SUMS_BEFORE, _SUMS_AFTER = slice(4, 6), slice(6, 8)
ROW_COUNT = 8

# Sums of multiples of this are exact, so they do not depend on where blocks start.
_SUM_RESOLUTION = 2.0**-20
_MIN_EVENT_FRAMES = 0.5


@dataclass(frozen=True, config=STRICT_CONFIG)
class Bounds:
    """The parameters that set the onsets and offsets of one class's candidate events.

    Attributes:
        edge: A candidate is a run of frames whose scores exceed this value.
        gap_frames: Runs that are separated by at most this many frames are merged.
        peak_share: A candidate is trimmed to the first and last frames whose scores reach this
            fraction of its peak score.
        smoothing_frames: A shorter moving average than `Decoding.smoothing_frames`, or 0 for that.
        interpolate: Whether onsets and offsets are interpolated between frames.
        onset_shift_frames: Added to each onset, to correct the network's bias.
        offset_shift_frames: Added to each offset.
    """

    edge: UnitInterval
    gap_frames: _FrameCount = 0
    peak_share: UnitInterval = 0.0
    smoothing_frames: _FrameCount = 0
    interpolate: bool = False
    onset_shift_frames: _FrameShift = 0.0
    offset_shift_frames: _FrameShift = 0.0


class Candidates(NamedTuple):
    """Each candidate's peak score, and the `ActiveFrames` of its first and last frame."""

    peaks: NDArray[np.float64]
    first: ActiveFrames
    last: ActiveFrames

    def compute_spans(self, bounds: Bounds, is_point: bool | np.ndarray) -> NDArray[np.float64]:
        """Return the onsets and the offsets in frames, shaped `(2, candidates)`."""
        frame_edges = np.array([self.first[FRAME], self.last[FRAME] + 1])
        shifts = np.array([[bounds.onset_shift_frames], [bounds.offset_shift_frames]])
        if not (bounds.interpolate or shifts.any() or np.any(is_point)):
            return frame_edges
        inner_scores = np.array([self.first[SCORE], self.last[SCORE]])
        outer_scores = np.array([self.first[PREVIOUS_SCORE], self.last[NEXT_SCORE]])
        levels = np.maximum(bounds.edge, bounds.peak_share * self.peaks)
        extensions = (inner_scores - levels) / (inner_scores - outer_scores) - 0.5
        extensions *= np.logical_or(bounds.interpolate, is_point)
        crossings = frame_edges + np.nan_to_num(extensions) * [[-1], [1]]
        points = crossings.mean(axis=0) + bounds.onset_shift_frames
        onsets, offsets = np.where(np.isnan(outer_scores), frame_edges, crossings + shifts)
        spans = np.array([onsets, np.maximum(offsets, onsets.clip(0) + _MIN_EVENT_FRAMES)])
        return np.where(is_point, points, spans).clip(0)

    def compute_means(self) -> NDArray[np.float64]:
        """Return the mean of the class's scores, and of the sum over all classes, as two rows."""
        frame_counts = self.last[FRAME] + 1 - self.first[FRAME]
        return (self.last[_SUMS_AFTER] - self.first[_SUMS_BEFORE]) / frame_counts


def select_active_frames(
    scores: FloatArray,
    total_scores: FloatArray,
    edge: float,
    start_frame: int = 0,
    previous_score: float = np.nan,
    sums: NDArray[np.float64] | None = None,
) -> ActiveFrames:
    """Return the frames whose `scores` exceed `edge`.

    Args:
        scores: One class's smoothed scores. NaN separates recordings.
        total_scores: The sum of the smoothed scores of all classes.
        edge: The class's `Bounds.edge`.
        start_frame: The index of the first frame in its stream.
        previous_score: The score before that frame.
        sums: The stream's two cumulative sums so far, which are updated in place.
    """
    indices = (scores > np.float64(edge)).nonzero()[0]
    padded_scores = np.concatenate([[previous_score], scores, [np.nan]])
    cumulative_sums = np.empty((2, len(scores) + 1))
    cumulative_sums[:, 0] = 0 if sums is None else sums
    terms = np.fmax([scores, total_scores], 0)
    cumulative_sums[:, 1:] = np.rint(terms / _SUM_RESOLUTION) * _SUM_RESOLUTION
    cumulative_sums.cumsum(axis=1, out=cumulative_sums)
    if sums is not None:
        sums[:] = cumulative_sums[:, -1]
    active = np.empty((ROW_COUNT, len(indices)))
    active[FRAME], active[SCORE] = indices + start_frame, scores[indices]
    active[PREVIOUS_SCORE], active[NEXT_SCORE] = padded_scores[indices], padded_scores[indices + 2]
    active[_SUMS_BEFORE] = cumulative_sums[:, indices]
    active[_SUMS_AFTER] = cumulative_sums[:, indices + 1]
    return active


def find_candidate_starts(
    active: ActiveFrames, gap_frames: int, previous_frame: float = -np.inf
) -> IndexArray:
    """Return the indices into `active` at which a candidate starts.

    `previous_frame` is the last active frame before these.
    """
    previous_frames = np.concatenate([[previous_frame], active[FRAME, :-1]])
    return (active[FRAME] - previous_frames > gap_frames + 1).nonzero()[0]


def trim_candidates(
    active: ActiveFrames, start_indices: IndexArray, peak_share: float
) -> Candidates:
    """Return the candidates that begin at `start_indices`, trimmed to `peak_share` of their peaks.

    >>> scores = np.array([0.3, 0.9, 0.1, 0.6, 0, 0, 0.4])
    >>> active = select_active_frames(scores, scores, edge=0.2)
    >>> candidates = trim_candidates(active, find_candidate_starts(active, 1), 0.5)
    >>> candidates.compute_spans(Bounds(0.2), is_point=False).tolist()
    [[1.0, 6.0], [4.0, 7.0]]
    """
    scores = active[SCORE]
    peaks = np.maximum.reduceat(scores, start_indices)
    stop_indices = np.append(start_indices, len(scores))[1:]
    levels = np.repeat(peak_share * peaks, stop_indices - start_indices)
    near_peak_indices = (scores >= levels).nonzero()[0]
    first_indices = near_peak_indices[near_peak_indices.searchsorted(start_indices)]
    last_indices = near_peak_indices[near_peak_indices.searchsorted(stop_indices) - 1]
    return Candidates(peaks, active[:, first_indices], active[:, last_indices])


def find_long_candidates(
    active: ActiveFrames, start_indices: IndexArray, interval_frames: int
) -> dict[int, ActiveFrames]:
    """Return the frames of each candidate that reaches its first checkpoint, by candidate index."""
    stop_indices = np.append(start_indices, active.shape[1])[1:]
    is_long = active[FRAME, stop_indices - 1] - active[FRAME, start_indices] >= interval_frames
    return {
        index: active[:, start_indices[index] : stop_indices[index]]
        for index in is_long.nonzero()[0].tolist()
    }


def trim_at_checkpoints(
    active: ActiveFrames, interval_frames: int, peak_share: float, previous_frame: float = -np.inf
) -> Iterator[Candidates]:
    """Yield one candidate as it is before each multiple of `interval_frames` from its start.

    Only checkpoints after `previous_frame`, up to the last of the candidate's `active` frames, are
    used. One is skipped if the trimmed candidate has not changed since the checkpoint before it.
    """
    frames = active[FRAME]
    passed_count = max(previous_frame - frames[0], 0) // interval_frames
    first_checkpoint = frames[0] + (passed_count + 1) * interval_frames
    prefix, start_index = active[:, :0], 0
    for checkpoint in np.arange(first_checkpoint, frames[-1] + 1, interval_frames):
        stop_index = int(frames.searchsorted(checkpoint))
        prefix = select_boundary_frames(np.hstack([prefix, active[:, start_index:stop_index]]))
        candidate, start_index = trim_candidates(prefix, np.array([0]), peak_share), stop_index
        if candidate.last[FRAME, 0] >= checkpoint - interval_frames:
            yield candidate


def select_boundary_frames(active: ActiveFrames) -> ActiveFrames:
    """Return the frames of one candidate that can become its onset or offset as it grows.

    Those are the running maxima, counted from either end of the candidate.
    """
    scores = active[SCORE]
    return active[:, _find_running_maxima(scores) | _find_running_maxima(scores[::-1])[::-1]]


def _find_running_maxima(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return a mask of the scores that exceed all earlier scores."""
    return np.diff(np.maximum.accumulate(scores), prepend=-np.inf) > 0
