import tracemalloc
from itertools import groupby, repeat
from operator import length_hint
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from keras_sed.events import Event
from keras_sed.inference.decoding import (
    Bounds,
    Decoding,
    Onset,
    decode_events,
    smooth_scores,
    stream_events,
)


def decode_spans(blocks, decoding):
    return sorted(
        (event.label, event.onset, event.offset, event.score)
        for event in stream_events(blocks, decoding, "ab", 1)
        if not isinstance(event, Onset)
    )


def test_smoothing_and_thresholds_match_a_worked_example():
    # The three-frame moving averages are 0.3, 0.6, 0.6, 0.6, 0.3, 0.3, 0.3, 0.6 and 0.9.
    scores = np.array([[0, 0.9, 0.9, 0, 0.9, 0, 0, 0.9, 0.9]] * 2, np.float32).T
    assert decode_spans([scores], Decoding((0.5, 0.8))) == [
        ("a", 1, 4, pytest.approx(0.6)),
        ("a", 7, 9, pytest.approx(0.9)),
        ("b", 8, 9, pytest.approx(0.9)),
    ]
    monophonic_spans = decode_spans([scores], Decoding((0.5, 0.8), monophonic=True))
    assert [span[:3] for span in monophonic_spans] == [("a", 1, 4), ("b", 8, 9)]


@given(
    arrays(np.float32, st.tuples(st.integers(0, 60), st.just(2)), elements=st.integers(0, 1)),
    st.lists(st.integers(0, 60)),
    st.integers(1, 9),
)
def test_any_block_sizes_match_a_reference_implementation(scores, split_indices, width):
    expected = []
    for name, column in zip("ab", scores.T, strict=True):
        windows = [np.arange(width) + frame - width // 2 for frame in range(len(column))]
        means = [column.take(frames, mode="clip").mean() for frames in windows]
        for is_active, group in groupby(
            enumerate(means), lambda frame_and_mean: frame_and_mean[1] > 0.45
        ):
            frames, values = zip(*group, strict=True)
            if is_active:
                expected.append((name, frames[0], frames[-1] + 1, pytest.approx(max(values))))
    assert (
        decode_spans(np.split(scores, sorted(split_indices)), Decoding((0.45, 0.45), width))
        == expected
    )


@given(
    arrays(np.float32, st.tuples(st.integers(1, 40), st.just(2)), elements=st.integers(0, 9)),
    st.lists(st.integers(0, 40)),
    st.tuples(*[st.sampled_from([1, 3, 9, 31, 201])] * 2),
)
def test_median_filter_uses_a_separate_width_for_each_class(scores, split_indices, widths):
    mirrored_scores = np.concatenate([scores, scores[::-1]])
    expected = [
        [
            np.median(column.take(np.arange(width) + frame - width // 2, mode="wrap"))
            for column, width in zip(mirrored_scores.T, widths, strict=True)
        ]
        for frame in range(len(scores))
    ]
    decoding = Decoding((0.5, 0.5), 1, median_frames=widths)
    actual = np.concatenate(list(smooth_scores(np.split(scores, sorted(split_indices)), decoding)))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("widths", [(3,), (3, 4)])
def test_median_widths_are_odd_and_one_per_class(widths):
    with pytest.raises(ValueError, match="one odd width per class"):
        Decoding((0.5, 0.5), median_frames=widths)


SCORE_VALUES = st.sampled_from([0, 0.125, 0.25, 0.5, 0.75, 1])
SCORES = arrays(
    np.float32, st.tuples(st.integers(0, 50), st.just(2)), elements=SCORE_VALUES, fill=st.nothing()
)
BOUNDS = st.builds(Bounds, SCORE_VALUES, st.integers(0, 4), SCORE_VALUES)


@given(SCORES, st.lists(st.integers(0, 50)), BOUNDS, SCORE_VALUES)
def test_blockwise_decoding_with_bounds_matches_a_reference_implementation(
    scores, split_indices, bounds, threshold
):
    expected = []
    for name, column in zip("ab", scores.T, strict=True):
        groups = []
        for frame in np.flatnonzero(column > bounds.edge):
            if not groups or frame - groups[-1][-1] - 1 > bounds.gap_frames:
                groups.append([])
            groups[-1].append(frame)
        for group in groups:
            peak = column[group].max()
            near_peak_frames = [
                frame for frame in group if column[frame] >= bounds.peak_share * peak
            ]
            if peak > threshold:
                expected.append((name, near_peak_frames[0], near_peak_frames[-1] + 1, peak))
    decoding = Decoding((threshold,) * 2, 1, bounds=(bounds,) * 2)
    assert decode_spans(np.split(scores, sorted(split_indices)), decoding) == expected

    detections = list(stream_events(np.split(scores, sorted(split_indices)), decoding, "ab", 1))
    for name in "ab":
        detection_types = [type(detection) for detection in detections if detection.label == name]
        assert detection_types == [Onset, Event] * sum(span[0] == name for span in expected)


@given(SCORES, BOUNDS, SCORE_VALUES, SCORE_VALUES)
def test_higher_threshold_drops_events_without_changing_the_rest(scores, bounds, loose, strict):
    loose, strict = sorted((loose, strict))
    loose_spans, strict_spans = (
        decode_spans([scores], Decoding((threshold, threshold), bounds=(bounds,) * 2))
        for threshold in (loose, strict)
    )
    assert strict_spans == [span for span in loose_spans if span[3] > strict]


def test_onset_is_emitted_at_the_frame_that_exceeds_the_threshold():
    frames = iter(np.array([0, 0.3, 0.6, 0.9, 0.7, 0.1, 0, 0, 0], np.float32).reshape(-1, 1, 1))
    detections = stream_events(frames, Decoding((0.8,), 1, bounds=(Bounds(0.2, 1, 0.5),)), "a", 1)
    assert (next(detections), next(frames).item()) == (
        (2, "a", pytest.approx(0.9)),
        pytest.approx(0.7),
    )


def test_memory_does_not_grow_with_event_duration():
    block = np.random.default_rng(0).uniform(0.6, 1, (1000, 2)).astype(np.float32)
    tracemalloc.start()
    spans = decode_spans(
        repeat(block, 500), Decoding((0.5, 0.5), bounds=(Bounds(0.2, 2, 0.5),) * 2)
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [span[1:3] for span in spans] == [(0, 500_000)] * 2
    assert peak_bytes < 500_000


@given(st.integers(0, 999), st.integers(1, 6), st.integers(0, 4), st.sampled_from([0, 0.5, 0.9]))
def test_algorithm_documented_for_other_languages_gives_the_same_events(
    seed, width, gap_frames, peak_share
):
    scores = np.random.default_rng(seed).random(80).astype(np.float32) ** 2
    padded = np.pad(scores, (width // 2, width), mode="edge")
    means = np.array([padded[frame : frame + width].mean() for frame in range(80)])
    medians = np.median(
        [np.pad(means, 1, mode="symmetric")[offset : offset + 80] for offset in range(3)], 0
    )
    active_frames = np.flatnonzero(medians > 0.3)
    expected = []
    for candidate in np.split(
        active_frames, np.flatnonzero(np.diff(active_frames) > gap_frames + 1) + 1
    ):
        if (peak := medians[candidate].max(initial=0)) > 0.5:
            trimmed_frames = candidate[medians[candidate] >= peak_share * peak]
            expected.append((trimmed_frames[0], trimmed_frames[-1] + 1))
    decoding = Decoding(
        (0.5,), width, median_frames=(3,), bounds=(Bounds(0.3, gap_frames, peak_share),)
    )
    assert [
        (event.onset, event.offset)
        for event in decode_events([scores[:, None]], decoding, ["a"], 1)
    ] == expected


@given(st.integers(0, 999), BOUNDS, st.sampled_from([(), (5, 1)]))
def test_merging_inactive_blocks_delays_no_detection(seed, bounds, median_frames):
    rng = np.random.default_rng(seed)
    scores = (rng.random((40, 2)) * (rng.random((40, 1)) < 0.15)).repeat(3, 0).astype(np.float32)
    decoding = Decoding((0.5, 0.5), 3, median_frames=median_frames, bounds=(bounds, bounds))

    def record_detections():
        frames = iter(scores[:, None])
        return [
            (detection, length_hint(frames))
            for detection in stream_events(frames, decoding, "ab", 1)
        ]

    with patch("keras_sed.inference.decoding._MAX_MERGED_BLOCKS", 1):
        expected = record_detections()
    assert record_detections() == expected
