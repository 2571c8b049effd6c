"""The grid search for decoding settings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_sed.calibration import search
from keras_sed.calibration.search import tune_decoding, tune_tag_threshold
from keras_sed.evaluation import metrics
from keras_sed.evaluation.metrics import group_spans_by_class
from keras_sed.evaluation.protocols import PROTOCOLS
from keras_sed.events import Event
from keras_sed.inference.decoding import Bounds, Decoding, decode_events
from keras_sed.inference.event_scores import ScoreModel
from keras_sed.recipes import Calibration

BOUNDS = [
    Bounds(0.35, 12, 0.5),
    Bounds(0.2, 0, 0.7, smoothing_frames=1),
    Bounds(0.1, 32, 0.3, interpolate=True, onset_shift_frames=-1.5, offset_shift_frames=0.7),
]


def test_threshold_separates_false_alarms_from_events():
    scores = np.zeros((1, 100, 3), np.float32)
    scores[0, 10:20] = 0.32, 0.99, 0.9
    scores[0, 60:70] = 0.12, 0.72, 0.9
    references = [[Event(1.0, 2.0, "quiet"), Event(1.0, 2.0, "loud")]]
    classes = ["quiet", "loud", "absent"]
    tuned_decoding = tune_decoding(
        scores, references, Decoding((0.5,) * 3, 1), classes, 0.1, Calibration()
    )
    quiet_threshold, loud_threshold, absent_threshold = tuned_decoding.thresholds
    assert 0.12 < quiet_threshold < 0.32
    assert 0.72 < loud_threshold < 0.99
    assert absent_threshold == 0.5


@pytest.mark.parametrize(("filters", "widths"), [("tuned", (21, 11)), ("durations", (21, 21))])
def test_median_filter_is_narrowed_only_if_it_erases_events(filters, widths):
    scores = np.zeros((2, 100, 2), np.float32)
    scores[0, 10:30] = scores[1, 40:47, 1] = 0.9
    scores[1, 80:83] = 0.9  # A false alarm, which a width of 5 would keep.
    references = [[Event(1.0, 3.0, "long"), Event(1.0, 3.0, "mixed")], [Event(4.0, 4.7, "mixed")]]
    initial_decoding = Decoding((0.5, 0.5), 1, median_frames=(21, 21))
    config = Calibration(thresholds="default", median_filters=filters)
    tuned_decoding = tune_decoding(
        scores, references, initial_decoding, ["long", "mixed"], 0.1, config
    )
    assert (tuned_decoding.median_frames, tuned_decoding.thresholds) == (widths, (0.5, 0.5))


def test_tag_threshold_separates_positive_from_negative_clips():
    scores, references = np.array([0.02, 0.12, 0.42, 0.9]), np.array([False, False, True, True])
    assert tune_tag_threshold(scores, references, Calibration()) == (0.3, 1)
    assert tune_tag_threshold(scores, references, Calibration(thresholds="default")) == (0.5, 2 / 3)


def test_one_source_changes_bounds_only_for_a_large_gain():
    def tune_gap_frames(split_event_count):
        scores = np.zeros((1, 2500, 1), np.float32)
        for index in range(25):
            scores[0, 100 * index + 10 : 100 * index + 50] = 0.95
            if index < split_event_count:
                scores[0, 100 * index + 25 : 100 * index + 35] = 0
        references = [[Event(10 * index + 1, 10 * index + 5, "call") for index in range(25)]]
        config = Calibration(decoder="events", protocol="dcase2019", smoothing_frames=1)
        decoding = search.create_default_decoding(config, [8])
        tuned_decoding = tune_decoding(scores, references, decoding, ["call"], 0.1, config)
        return tuned_decoding.bounds[0].gap_frames

    assert tune_gap_frames(split_event_count=1) == 2
    assert tune_gap_frames(split_event_count=20) == 12


def test_gap_frames_are_tuned_per_class():
    scores = np.zeros((10, 200, 2), np.float32)
    scores[:, 10:40] = scores[:, 44:80] = 0.95
    references = [[Event(1.0, 8.0, "whole"), Event(1.0, 4.0, "parts"), Event(4.4, 8.0, "parts")]]
    config = Calibration(decoder="events", protocol="dcase2019", smoothing_frames=1)
    tuned_decoding = tune_decoding(
        scores,
        references * len(scores),
        search.create_default_decoding(config, [4, 99]),
        ["whole", "parts"],
        0.1,
        config,
    )
    assert tuned_decoding.bounds[0].gap_frames >= 4 > tuned_decoding.bounds[1].gap_frames


@given(st.integers(0, 999), st.sampled_from([None, *BOUNDS]), st.booleans())
def test_tuning_objective_equals_f1_of_decoded_events(seed, bounds, monophonic):
    rng = np.random.default_rng(seed)
    scores = [
        rng.random((segment_count, 1), np.float32).repeat(9, 0) ** 3
        for segment_count in rng.integers(5, 30, 3)
    ]
    reference_decoding = Decoding((0.05,), 1)
    references = [
        list(decode_events([recording_scores], reference_decoding, "a", 0.02))
        for recording_scores in scores
    ]
    decoding = Decoding((0.6,), 3, monophonic, bounds=(bounds,) if bounds else ())
    detections = [
        list(decode_events([recording_scores], decoding, "a", 0.02)) for recording_scores in scores
    ]
    protocol, spans = PROTOCOLS["dcase2019"], group_spans_by_class(references)["a"]
    concatenated_scores = search.ConcatenatedScores(scores, decoding, 0.02)
    matches, detection_counts = concatenated_scores.count_matches(
        0, bounds, np.array([0.3, 0.6]), spans, protocol
    )
    f1 = 2 * matches / (len(spans) + detection_counts)
    assert f1[1] == pytest.approx(
        metrics.score_events(references, detections, "a", protocol).event.macro.f1
    )


def test_search_counts_the_long_events_that_pass_only_at_a_checkpoint():
    scores = np.array([0.9] * 40 + [0.25] * 500 + [0] * 9 + [0.25] * 90, np.float32)[:, None]
    bounds, thresholds = Bounds(0.2), np.array([0.1, 0.5, 0.95])
    decoding = Decoding((0.5,), 1, bounds=(bounds,), score_models=(ScoreModel(0, 0, 1),))
    assert len(list(decode_events([scores], decoding, "a", 0.1))) == 1
    counts = search.ConcatenatedScores([scores], decoding, 0.1).count_matches(
        0, bounds, thresholds, np.array([[0, 0, 54.0]]), PROTOCOLS["dcase2019"]
    )
    assert (counts.matches.tolist(), counts.detections.tolist()) == ([1, 1, 0], [2, 1, 0])
