"""The scores of many recordings as one array, so that a search decodes them in one pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from keras_sed.evaluation.metrics import find_candidate_pairs, match_events
from keras_sed.inference.candidates import (
    FRAME,
    ActiveFrames,
    Bounds,
    Candidates,
    find_candidate_starts,
    find_long_candidates,
    select_active_frames,
    trim_at_checkpoints,
    trim_candidates,
)
from keras_sed.inference.decoding import Decoding, smooth_scores
from keras_sed.inference.event_scores import compute_features
from keras_sed.report import Protocol
from keras_sed.types import FloatArray

MAX_SEARCHED_GAP_FRAMES = 32


class MatchCounts(NamedTuple):
    """One class's numbers of true positives and of all detections, at each threshold."""

    matches: np.ndarray
    detections: np.ndarray


class ConcatenatedScores:
    """The smoothed scores of several recordings, as a sequence of *tracks*.

    A track is one class in one recording, and has the index `class_index * recording_count +
    recording_index`. Tracks are separated by more NaNs than any `Bounds.gap_frames`, so that no
    event spans two of them.
    """

    def __init__(
        self, scores: Sequence[FloatArray] | FloatArray, decoding: Decoding, hop_seconds: float
    ) -> None:
        class_count = len(decoding.thresholds)
        gaps = [MAX_SEARCHED_GAP_FRAMES, *(bounds.gap_frames for bounds in decoding.bounds)]
        separator = np.full((max(gaps) + 1, class_count), np.nan, np.float32)
        padded_scores = [
            np.concatenate([*smooth_scores([recording_scores], decoding), separator])
            for recording_scores in scores
        ]
        lengths = np.tile([len(padded) for padded in padded_scores], class_count)
        all_scores = np.concatenate(padded_scores)
        self.recording_count = len(padded_scores)
        self._track_starts = lengths.cumsum() - lengths
        self._scores_by_class = all_scores.T.copy()
        self._total_scores = all_scores.sum(axis=1)
        self._is_point = np.array(decoding.is_point or [False] * class_count)
        self._decoding = decoding
        self._hop_seconds = hop_seconds

    def select_frames(self, class_index: int, edge: float) -> ActiveFrames:
        """Return the frames of one class that exceed `edge`."""
        scores = self._scores_by_class[class_index]
        return select_active_frames(scores, self._total_scores, edge, class_index * len(scores))

    def find_candidates(
        self, active: ActiveFrames, bounds: Bounds
    ) -> tuple[np.ndarray, Candidates]:
        """Return the candidates as rows of track index, onset and offset; and their frames."""
        start_indices = find_candidate_starts(active, bounds.gap_frames)
        candidates = trim_candidates(active, start_indices, bounds.peak_share)
        track_indices = self._track_starts.searchsorted(candidates.first[FRAME], "right") - 1
        candidates.first[FRAME] -= self._track_starts[track_indices]
        candidates.last[FRAME] -= self._track_starts[track_indices]
        is_point = self._is_point[track_indices // self.recording_count]
        onsets, offsets = (candidates.compute_spans(bounds, is_point) * self._hop_seconds).round(6)
        return np.column_stack([track_indices, onsets, offsets]), candidates

    def count_matches(
        self,
        class_index: int,
        bounds: Bounds | None,
        thresholds: np.ndarray,
        reference_spans: np.ndarray,
        protocol: Protocol,
    ) -> MatchCounts:
        """Decode one class at each of `thresholds`, and match its events to `reference_spans`.

        With `bounds`, all thresholds select among the same candidates. Without, each threshold
        also sets the edges of its candidates. A verifier's evidence is not applied.
        """
        match_counts, detection_counts = [], []
        for threshold_index, threshold in enumerate(thresholds):
            if bounds is None or threshold_index == 0:
                spans, scores = self._score_candidates(class_index, bounds or Bounds(threshold))
                pairs = np.hstack(list(find_candidate_pairs(reference_spans, spans, protocol)))
                reference_indices, candidate_indices = pairs
            is_detected = scores > threshold
            if self._decoding.monophonic:
                is_detected = select_first_detections(spans, is_detected)
            is_pair_detected = is_detected[candidate_indices]
            matched_references, _ = match_events(
                reference_indices[is_pair_detected], candidate_indices[is_pair_detected]
            )
            match_counts.append(len(matched_references))
            detection_counts.append(is_detected.sum())
        return MatchCounts(np.array(match_counts), np.array(detection_counts))

    def _score_candidates(self, class_index: int, bounds: Bounds) -> tuple[np.ndarray, np.ndarray]:
        """Return the candidates as rows of recording index, onset and offset; and their scores."""
        active = self.select_frames(class_index, bounds.edge)
        spans, candidates = self.find_candidates(active, bounds)
        spans[:, 0] %= self.recording_count
        if not self._decoding.score_models:
            return spans, candidates.peaks
        score_model = self._decoding.score_models[class_index]
        logits = score_model.compute_logits(compute_features(candidates))
        if interval := self._decoding.compute_checkpoint_frames(class_index, self._hop_seconds):
            start_indices = find_candidate_starts(active, bounds.gap_frames)
            for index, frames in find_long_candidates(active, start_indices, interval).items():
                for prefix in trim_at_checkpoints(frames, interval, bounds.peak_share):
                    (logit,) = score_model.compute_logits(compute_features(prefix))
                    logits[index] = max(logits[index], logit)
        return spans, expit(logits)


def select_first_detections(spans: np.ndarray, is_detected: np.ndarray) -> np.ndarray:
    """Return `is_detected` with only the first detection of each track of the sorted `spans`."""
    is_first = is_detected.copy()
    is_first[is_detected] = np.diff(spans[is_detected, 0], prepend=-1) > 0
    return is_first


def match_spans(
    references: np.ndarray, spans: np.ndarray, protocol: Protocol, collar_scale: float = 1.0
) -> np.ndarray:
    """Return the row indices of the matches in `references` and in `spans`, as two rows."""
    protocol = replace(protocol, collar_seconds=collar_scale * protocol.collar_seconds)
    batches = find_candidate_pairs(references, spans, protocol)
    return np.hstack([match_events(*batch) for batch in batches])
