"""Decoding with score models, sub-frame timing, per-class smoothing and point classes."""

import math
from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

from keras_sed.events import Event
from keras_sed.inference.decoding import Bounds, Decoding, Onset, decode_events, stream_events
from keras_sed.inference.event_scores import ScoreModel

BOUNDS = st.builds(
    Bounds,
    edge=st.sampled_from([0.1, 0.35]),
    gap_frames=st.integers(0, 4),
    peak_share=st.sampled_from([0, 0.5, 0.9]),
    smoothing_frames=st.sampled_from([0, 1, 3]),
    interpolate=st.booleans(),
    onset_shift_frames=st.sampled_from([0, -1.25, 2]),
    offset_shift_frames=st.sampled_from([0, -1.5, 0.75]),
)
MODELS = st.sampled_from([ScoreModel(), ScoreModel(1, 0.5), ScoreModel(1, 0.3, 0.6, 0.4)])


def decode_as_documented(scores, decoding, index):
    """Follow the steps of `docs/other-languages.md` for one class, one frame at a time."""
    columns = []
    for column, class_bounds in zip(scores.T, decoding.bounds, strict=True):
        width = class_bounds.smoothing_frames or decoding.smoothing_frames
        padded = np.pad(column, (width // 2, width), mode="edge")
        columns.append([padded[frame : frame + width].mean() for frame in range(len(column))])
    smoothed, totals = np.array(columns[index]), np.sum(columns, axis=0)
    bounds, model = decoding.bounds[index], decoding.score_models[index]
    is_point, frames = decoding.is_point[index], np.flatnonzero(smoothed > bounds.edge)
    runs = np.split(frames, np.flatnonzero(np.diff(frames) > bounds.gap_frames + 1) + 1)

    def score_run(run):
        peak = smoothed[run].max()
        level = max(bounds.edge, bounds.peak_share * peak)
        first, last = run[smoothed[run] >= level][[0, -1]]
        mean, total = smoothed[first : last + 1].mean(), totals[first : last + 1].mean()
        score = expit(
            model.bias
            + model.peak_weight * logit(peak)
            + model.mean_weight * logit(mean)
            + model.share_weight * math.log(mean / total)
        )
        return score, level, first, last

    for run in filter(len, runs):
        score, level, first, last = score_run(run)
        for checkpoint in () if is_point else range(run[0] + 3, run[-1] + 1, 3):
            score = max(score, score_run(run[run < checkpoint])[0])
        onset, offset = first, last + 1
        has_previous, has_next = first > 0, last + 1 < len(smoothed)
        if (bounds.interpolate or is_point) and has_previous:
            onset += 0.5 - (smoothed[first] - level) / (smoothed[first] - smoothed[first - 1])
        if (bounds.interpolate or is_point) and has_next:
            offset += (smoothed[last] - level) / (smoothed[last] - smoothed[last + 1]) - 0.5
        if is_point:
            onset = offset = max((onset + offset) / 2 + bounds.onset_shift_frames, 0)
        else:
            onset = max(onset + (bounds.onset_shift_frames if has_previous else 0), 0)
            offset = max(offset + (bounds.offset_shift_frames if has_next else 0), onset + 0.5)
        if score > decoding.thresholds[index]:
            yield onset, offset, score


@given(
    st.integers(0, 999),
    st.lists(st.integers(0, 80)),
    st.tuples(BOUNDS, BOUNDS),
    st.tuples(MODELS, MODELS),
    st.tuples(st.booleans(), st.just(False)),
)
def test_any_block_sizes_give_the_documented_events(seed, split_indices, bounds, models, is_point):
    scores = np.random.default_rng(seed).uniform(0.1, 0.99, (80, 2)).astype(np.float32) ** 3
    decoding = Decoding((0.45, 0.55), 4, bounds=bounds, score_models=models, is_point=is_point)
    detections = list(stream_events(np.split(scores, sorted(split_indices)), decoding, "ab", 1))
    events = [detection for detection in detections if isinstance(detection, Event)]
    assert set(events) == set(decode_events([scores], decoding, "ab", 1))
    for index, label in enumerate("ab"):
        expected = list(decode_as_documented(scores, decoding, index))
        actual = [
            (event.onset, event.offset, event.score) for event in events if event.label == label
        ]
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        types = [type(detection) for detection in detections if detection.label == label]
        assert types == [Onset, Event] * len(expected)


def test_onset_of_a_peak_model_is_emitted_before_the_event_ends():
    frames = iter(np.array([0, 0.3, 0.6, 0.9, 0.7, 0.1, 0], np.float32).reshape(-1, 1, 1))
    decoding = Decoding((0.7,), 1, bounds=(Bounds(0.2),), score_models=(ScoreModel(0, 0.5),))
    assert next(stream_events(frames, decoding, "a", 1)) == (1, "a", pytest.approx(0.75))
    assert next(frames).item() == pytest.approx(0.7)


@pytest.mark.parametrize("model", [ScoreModel(0, 0.1, 1), ScoreModel(evidence_weight=1)])
def test_long_event_has_an_early_onset_and_an_event_although_its_score_falls(model):
    scores = np.array([0] * 10 + [0.9] * 40 + [0.25] * 550 + [0], np.float32)
    frames, verified_offsets = deque(scores.reshape(-1, 1, 1)), []

    def compute_evidence(candidate):
        verified_offsets.append(candidate.offset)
        return -1 if candidate.offset <= 4 else -9

    decoding = Decoding((0.7,), 1, bounds=(Bounds(0.2),), score_models=(model,))
    blocks = (frames.popleft() for _ in scores)
    detections = stream_events(blocks, decoding, "a", 0.1, compute_evidence)
    onset = next(detections)
    assert (type(onset), onset.onset) == (Onset, 1)
    assert len(scores) - len(frames) == 41
    assert list(detections) == [Event(1, 60, "a", onset.score)]
    assert verified_offsets == ([*range(4, 60, 3), 60] if model.evidence_weight else [])


def test_score_of_a_long_verified_event_is_independent_of_the_threshold():
    scores = np.full((100, 1), 0.9, np.float32)
    evidence_by_offset = {3: -3, 6: -1, 9: -2, 10: -4}
    for threshold in (0.1, 0.7):
        decoding = Decoding(
            (threshold,), 1, bounds=(Bounds(0.2),), score_models=(ScoreModel(evidence_weight=1),)
        )
        (event,) = decode_events(
            [scores], decoding, "a", 0.1, lambda candidate: evidence_by_offset[candidate.offset]
        )
        assert event.score == pytest.approx(expit(logit(0.9) - 1))


def test_evidence_is_computed_only_for_candidates_that_could_pass():
    scores = np.array([[0.3], [0], [0.9], [0], [0.9]], np.float32)
    model, verified_onsets = ScoreModel(evidence_weight=0.5), []

    def compute_evidence(candidate):
        verified_onsets.append(candidate.onset)
        return 2 * math.log({2: 1 / 3, 4: 0.01}[candidate.onset])

    decoding = Decoding((0.5,), 1, bounds=(Bounds(0.2),), score_models=(model,))
    (event,) = decode_events([scores], decoding, "a", 1, compute_evidence)
    assert (event.onset, event.score, verified_onsets) == (2, pytest.approx(0.75), [2, 4])


def test_score_models_need_bounds_and_one_entry_per_class():
    with pytest.raises(ValueError, match="score_models needs bounds"):
        Decoding((0.5,), score_models=(ScoreModel(),))
    with pytest.raises(ValueError, match="score_models needs one entry per class; got 1"):
        Decoding((0.5, 0.5), bounds=(Bounds(0.2),) * 2, score_models=(ScoreModel(),))
