"""Post-processing: smooths frame scores and decodes them into events.

Scores arrive in blocks shaped `(frames, classes)`. The block sizes do not change the events.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic.dataclasses import dataclass
from scipy.ndimage import correlate1d, median_filter
from scipy.special import expit

from keras_sed.events import Event
from keras_sed.inference.candidates import (
    FRAME,
    NEXT_SCORE,
    ROW_COUNT,
    SCORE,
    ActiveFrames,
    Candidates,
    IndexArray,
    find_candidate_starts,
    find_long_candidates,
    select_active_frames,
    select_boundary_frames,
    trim_at_checkpoints,
    trim_candidates,
)
from keras_sed.inference.candidates import Bounds as Bounds
from keras_sed.inference.event_scores import EvidenceFunction, ScoreModel, compute_features
from keras_sed.recipes.config import MAX_FILTER_FRAMES, STRICT_CONFIG, SmoothingFrames, UnitInterval
from keras_sed.types import FloatArray

# An open candidate's buffer is pruned when it reaches this many frames.
_MAX_BUFFERED_FRAMES = 1024
# A candidate whose score can fall while it lasts is also scored at multiples of this time.
_CHECKPOINT_SECONDS = 3.0
# Decoding has a fixed cost for each block, so blocks are merged up to these sizes.
_MAX_MERGED_SCORES, _MAX_MERGED_BLOCKS = 1 << 16, 256


@dataclass(frozen=True, config=STRICT_CONFIG)
class Decoding:
    """The post-processing parameters of a detector.

    Attributes:
        thresholds: One per class. A candidate is an event if its score exceeds the threshold.
        smoothing_frames: The width of the moving average that is applied first.
        monophonic: Keep only the first event of each class in a recording.
        median_frames: The odd width of each class's median filter, or empty for no median filter.
        bounds: One per class, so that a higher threshold drops events without shortening the rest.
            If empty, as in the papers, an event lasts while its scores exceed the threshold.
        score_models: One per class, which gives a candidate's score. If empty, that is its peak.
        is_point: Whether each class has point events, or empty if none has.
    """

    thresholds: tuple[UnitInterval, ...]
    smoothing_frames: SmoothingFrames = 3
    monophonic: bool = False
    median_frames: tuple[SmoothingFrames, ...] = ()
    bounds: tuple[Bounds, ...] = ()
    score_models: tuple[ScoreModel, ...] = ()
    is_point: tuple[bool, ...] = ()

    def __post_init__(self) -> None:
        widths, class_count = self.median_frames, len(self.thresholds)
        if widths and (len(widths) != class_count or any(width % 2 == 0 for width in widths)):
            raise ValueError(f"median_frames needs one odd width per class; got {widths}")
        for name in ("bounds", "score_models", "is_point"):
            if (entry_count := len(getattr(self, name))) not in (0, class_count):
                raise ValueError(f"{name} needs one entry per class; got {entry_count}")
        if self.score_models and not self.bounds:
            raise ValueError("score_models needs bounds")

    def with_bounds(self) -> "Decoding":
        """Return an equivalent decoding with explicit `bounds`, which new thresholds preserve."""
        return self if self.bounds else replace(self, bounds=tuple(map(Bounds, self.thresholds)))

    def with_score_models(self) -> "Decoding":
        """Return an equivalent decoding with explicit `bounds` and `score_models`."""
        peak_models = (ScoreModel(),) * len(self.thresholds)
        return replace(self.with_bounds(), score_models=self.score_models or peak_models)

    def compute_checkpoint_frames(self, class_index: int, hop_seconds: float) -> int | None:
        """Return the interval at which a class's open candidates are scored.

        It is `None` for a point class, and for a score that depends only on the peak.
        """
        model = self.score_models[class_index] if self.score_models else ScoreModel()
        is_point = bool(self.is_point) and self.is_point[class_index]
        if is_point or not (model.mean_weight or model.share_weight or model.evidence_weight):
            return None
        return max(round(_CHECKPOINT_SECONDS / hop_seconds), 1)


class Onset(NamedTuple):
    """The start of an event that has not ended yet.

    Attributes:
        onset: Seconds from the start of the stream. The final `Event` may start slightly later.
        label: The class name.
        score: The score so far.
    """

    onset: float
    label: str
    score: float


def decode_events(
    blocks: Iterable[FloatArray],
    decoding: Decoding,
    classes: Sequence[str],
    hop_seconds: float,
    compute_evidence: EvidenceFunction | None = None,
) -> Iterator[Event]:
    """Yield the events in one recording's score `blocks`. For low latency, use `stream_events`."""
    # A stream's verifier keeps only the audio near the last block.
    low_latency = compute_evidence is not None
    detections = stream_events(
        blocks, decoding, classes, hop_seconds, compute_evidence, low_latency=low_latency
    )
    return (detection for detection in detections if isinstance(detection, Event))


def stream_events(
    blocks: Iterable[FloatArray],
    decoding: Decoding,
    classes: Sequence[str],
    hop_seconds: float,
    compute_evidence: EvidenceFunction | None = None,
    *,
    low_latency: bool = True,
) -> Iterator[Onset | Event]:
    """Yield an `Onset` when an event's score exceeds its threshold, and an `Event` when it ends.

    A score that depends on more than the peak is computed every `_CHECKPOINT_SECONDS` from the
    start of a candidate, and at its end. The event has the highest of those scores, so an `Onset`
    is never withdrawn. A point's `Onset` comes just before its `Event`. Without `compute_evidence`,
    the verifier's term is left out of the scores. Without `low_latency`, blocks are merged, which
    is faster and gives the same events.
    """
    decoding = decoding.with_bounds()
    edges = np.array([bounds.edge for bounds in decoding.bounds])

    @cache
    def get_decoder(index: int) -> _ClassDecoder:
        return _ClassDecoder(classes[index], index, decoding, hop_seconds, compute_evidence)

    blocks = (
        _merge_inactive_blocks(blocks, decoding, edges) if low_latency else _merge_blocks(blocks)
    )
    # These frames are below every edge, so they close the candidates that are open at the end.
    padding_frames = max(bounds.gap_frames for bounds in decoding.bounds) + 1
    padding = np.full((padding_frames, len(classes)), np.nan, np.float32)
    smoothed_blocks = chain(smooth_scores(blocks, decoding), [padding])

    open_indices: list[int] = []  # The classes that have an open candidate.
    start_frame, previous_scores = 0, np.full(len(classes), np.nan)
    for block in smoothed_blocks if low_latency else _merge_blocks(smoothed_blocks):
        indices = sorted({*open_indices, *(block > edges).any(0).nonzero()[0].tolist()})
        total_scores = block.sum(1)
        for index in indices:
            yield from get_decoder(index).process(
                block[:, index], total_scores, start_frame, previous_scores[index]
            )
        open_indices = [index for index in indices if get_decoder(index).has_open_candidate]
        start_frame, previous_scores = start_frame + len(block), block[-1]


def smooth_scores(blocks: Iterable[FloatArray], decoding: Decoding) -> Iterator[FloatArray]:
    """Apply the mean and median filters of `decoding` to one recording's score `blocks`."""
    max_width = decoding.smoothing_frames
    widths = [min(bounds.smoothing_frames or max_width, max_width) for bounds in decoding.bounds]
    means = apply_mean_filter(blocks, widths or [max_width])
    return apply_median_filter(means, decoding.median_frames) if decoding.median_frames else means


def apply_mean_filter(blocks: Iterable[FloatArray], widths: Sequence[int]) -> Iterator[FloatArray]:
    """Yield the moving average, with one width or one per class. The end frames are repeated."""
    max_width = max(widths)
    shorter_columns = {width: np.equal(widths, width) for width in set(widths) - {max_width}}

    def filter_columns(scores: FloatArray, width: int) -> FloatArray:
        return correlate1d(scores, np.full(width, 1 / width), axis=0, mode="nearest")

    def compute_means(scores: FloatArray) -> FloatArray:
        means = filter_columns(scores, max_width)
        for width, columns in shorter_columns.items():
            means[:, columns] = filter_columns(scores[:, columns], width)
        return means

    return _filter_blocks(blocks, compute_means, max_width)


def apply_median_filter(
    blocks: Iterable[FloatArray], widths: Sequence[int]
) -> Iterator[FloatArray]:
    """Yield the moving median, with one width per class. The scores are mirrored at both ends."""
    return _filter_blocks(blocks, partial(_compute_medians, widths=widths), max(widths))


def round_median_width(frames: float) -> int:
    """Round `frames` to the nearest valid width of a median filter, which is odd.

    >>> [round_median_width(frames) for frames in (0.2, 3.9, 4.1)]
    [1, 3, 5]
    """
    return min(int(frames) | 1, MAX_FILTER_FRAMES)


class _ClassDecoder:
    """Decodes one class's scores. Buffers the last candidate while the next block may extend it."""

    def __init__(
        self,
        label: str,
        class_index: int,
        decoding: Decoding,
        hop_seconds: float,
        compute_evidence: EvidenceFunction | None,
    ) -> None:
        model = decoding.score_models[class_index] if decoding.score_models else None
        self._label = label
        self._threshold = decoding.thresholds[class_index]
        self._bounds = decoding.bounds[class_index]
        self._score_model = model
        self._is_point = bool(decoding.is_point) and decoding.is_point[class_index]
        self._monophonic = decoding.monophonic
        self._hop_seconds = hop_seconds
        self._evidence_weight = model.evidence_weight if model else 0.0
        self._compute_evidence = compute_evidence if self._evidence_weight else None
        self._checkpoint_frames = decoding.compute_checkpoint_frames(class_index, hop_seconds)
        self._tracks_peak = not (self._checkpoint_frames or self._is_point)
        self._buffer = np.zeros((ROW_COUNT, 0))
        self._sums = np.zeros(2)
        self._accepted_score: float | None = None  # The highest so far, once there is an `Onset`.
        self._rejected_peak = -np.inf  # The open candidate's peak when it was last scored.

    @property
    def has_open_candidate(self) -> bool:
        return self._buffer.size > 0

    def process(
        self, block: FloatArray, total_scores: FloatArray, start_frame: int, previous_score: float
    ) -> Iterator[Onset | Event]:
        """Decode the scores in `block`, whose first frame is frame `start_frame` of the stream."""
        bounds, buffered_count = self._bounds, self._buffer.shape[1]
        new_frames = select_active_frames(
            block, total_scores, bounds.edge, start_frame, previous_score, self._sums
        )
        previous_frame = self._buffer[FRAME, -1] if buffered_count else -np.inf
        if previous_frame == start_frame - 1:
            self._buffer[NEXT_SCORE, -1] = block[0]
        start_indices = buffered_count + find_candidate_starts(
            new_frames, bounds.gap_frames, previous_frame
        )
        active = np.concatenate([self._buffer, new_frames], axis=1)
        is_last_open = start_frame + len(block) - active[FRAME, -1] <= bounds.gap_frames + 1

        # The fast path: most blocks of a stream only extend the open candidate, and emit nothing.
        only_extends = (
            is_last_open and not len(start_indices) and active.shape[1] < _MAX_BUFFERED_FRAMES
        )
        if only_extends and not self._needs_scoring(active, previous_frame):
            self._buffer = active
            return

        if buffered_count:
            start_indices = np.concatenate([[0], start_indices])
        yield from self._emit_events(active, start_indices, previous_frame, is_last_open)
        self._buffer = np.zeros((ROW_COUNT, 0))
        if is_last_open:
            self._buffer = select_boundary_frames(active[:, start_indices[-1] :])

    def _needs_scoring(self, active: ActiveFrames, previous_frame: float) -> bool:
        """Return whether the open candidate's frames after `previous_frame` can give an `Onset`."""
        if interval := self._checkpoint_frames:
            start, end = active[FRAME, 0], active[FRAME, -1]
            return bool((end - start) // interval > (previous_frame - start) // interval)
        awaits_onset = self._tracks_peak and self._accepted_score is None
        return awaits_onset and active[SCORE].max() > self._rejected_peak

    def _emit_events(
        self,
        active: ActiveFrames,
        start_indices: IndexArray,
        previous_frame: float,
        is_last_open: bool,
    ) -> Iterator[Onset | Event]:
        peak_share, interval = self._bounds.peak_share, self._checkpoint_frames or 0
        candidates = trim_candidates(active, start_indices, peak_share)
        self._rejected_peak = candidates.peaks[-1]
        logits, scores = self._compute_scores(candidates)
        long_frames = find_long_candidates(active, start_indices, interval) if interval else {}
        indices = sorted({*(scores > self._threshold).nonzero()[0].tolist(), *long_frames})
        if not indices:
            return
        spans = self._compute_spans(candidates)
        for index in indices:
            if (frames := long_frames.get(index)) is not None:
                for prefix in trim_at_checkpoints(frames, interval, peak_share, previous_frame):
                    (logit,), (score,) = self._compute_scores(prefix)
                    yield from self._update_score(self._compute_spans(prefix)[:, 0], logit, score)
            is_open = is_last_open and index == len(scores) - 1
            if self._tracks_peak or not is_open:
                yield from self._update_score(spans[:, index], logits[index], scores[index])
            if not is_open and self._accepted_score is not None:
                onset, offset = spans[:, index].tolist()
                yield Event(onset, offset, self._label, self._accepted_score)
                self._accepted_score = None
                if self._monophonic:
                    self._threshold = np.inf
                    return

    def _update_score(
        self, span: NDArray[np.float64], logit: float, score: float
    ) -> Iterator[Onset]:
        """Verify the current candidate. Yield its `Onset` if this is its first passing score."""
        is_first = self._accepted_score is None
        min_score = self._threshold if self._accepted_score is None else self._accepted_score
        (onset, offset), score = span.tolist(), float(score)
        if self._compute_evidence and score > min_score:
            evidence = min(self._compute_evidence(Event(onset, offset, self._label, score)), 0)
            score = float(expit(logit + self._evidence_weight * evidence))
        if score > min_score:
            self._accepted_score = score
            if is_first:
                yield Onset(onset, self._label, score)

    def _compute_scores(
        self, candidates: Candidates
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the logits and the scores, without evidence; or the peaks, without a model."""
        if not self._score_model:
            return candidates.peaks, candidates.peaks
        logits = self._score_model.compute_logits(compute_features(candidates))
        return logits, expit(logits)

    def _compute_spans(self, candidates: Candidates) -> NDArray[np.float64]:
        return (candidates.compute_spans(self._bounds, self._is_point) * self._hop_seconds).round(6)


def _merge_inactive_blocks(
    blocks: Iterable[FloatArray], decoding: Decoding, edges: NDArray[np.float64]
) -> Iterator[FloatArray]:
    """Merge the blocks in which no candidate can start or end, which delays no detection."""
    # A score above its edge affects the decoder's output for at most this many frames.
    max_delay_frames = (
        decoding.smoothing_frames
        + max(decoding.median_frames, default=0)
        + max(bounds.gap_frames for bounds in decoding.bounds)
    )
    active_frames = 0

    def is_inactive(block: FloatArray) -> bool:
        nonlocal active_frames
        if np.count_nonzero(block > edges):
            active_frames = max_delay_frames
            return False
        was_active, active_frames = active_frames > 0, active_frames - len(block)
        return not was_active

    return _merge_blocks(blocks, can_defer=is_inactive)


def _merge_blocks(
    blocks: Iterable[FloatArray], can_defer: Callable[[FloatArray], bool] = lambda block: True
) -> Iterator[FloatArray]:
    """Concatenate each block for which `can_defer` is true with the next, in bounded memory."""
    deferred_blocks, score_count = [], 0
    for block in blocks:
        deferred_blocks.append(block)
        score_count += block.size
        is_full = score_count >= _MAX_MERGED_SCORES or len(deferred_blocks) >= _MAX_MERGED_BLOCKS
        if not can_defer(block) or is_full:
            yield np.concatenate(deferred_blocks) if len(deferred_blocks) > 1 else block
            deferred_blocks, score_count = [], 0
    if deferred_blocks:
        yield np.concatenate(deferred_blocks)


def _filter_blocks(
    blocks: Iterable[FloatArray], apply_filter: Callable[[FloatArray], FloatArray], width: int
) -> Iterator[FloatArray]:
    """Apply a centred filter of `width` frames to `blocks`, as if they were concatenated."""
    left_context, right_context = width // 2, (width - 1) // 2
    buffer = None
    emitted_count = 0  # The frames at the start of `buffer` that are only context.
    for block in blocks:
        buffer = block if buffer is None else np.concatenate([buffer, block])
        ready_count = len(buffer) - right_context
        if ready_count > emitted_count:
            yield apply_filter(buffer)[emitted_count:ready_count]
            emitted_count = min(ready_count, left_context)
            buffer = buffer[ready_count - emitted_count :]
    if buffer is not None and len(buffer) > emitted_count:
        yield apply_filter(buffer)[emitted_count:]


def _compute_medians(scores: FloatArray, widths: Sequence[int]) -> FloatArray:
    padding = max(widths) // 2
    # SciPy's "reflect" mode is incorrect for a window that is much longer than the scores.
    padded_scores = np.pad(scores, ((padding, padding), (0, 0)), mode="symmetric")
    medians = [
        median_filter(class_scores, width)
        for class_scores, width in zip(padded_scores.T, widths, strict=True)
    ]
    return np.stack(medians, 1)[padding : padding + len(scores)]
