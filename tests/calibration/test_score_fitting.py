"""Tuning of the `events` decoder, on simulated frame scores whose probabilities are known."""

from functools import partial

import numpy as np
import pytest
from scipy.special import expit

from keras_sed.calibration import search
from keras_sed.events import Event
from keras_sed.inference.calibration_set import decode_clips
from keras_sed.inference.event_scores import ScoreModel
from keras_sed.recipes import Calibration

HOP_SECONDS, EVENT_FRAMES, SPACING_FRAMES = 0.05, 20, 100
CONFIG = Calibration(decoder="events", protocol="dcase2019", smoothing_frames=1)
CLASSES = ("common", "absent")


def simulate_recordings(seed, recording_count=40, delay_frames=0):
    """Return scores and references. A burst with logit x is true with probability expit(x - 3)."""
    rng, references = np.random.default_rng(seed), []
    scores = np.zeros((recording_count, 10 * SPACING_FRAMES, 2), np.float32)
    for recording_scores in scores:
        references.append([])
        for start in range(10, len(recording_scores), SPACING_FRAMES):
            peak_logit = rng.uniform(0.5, 7)
            recording_scores[start + delay_frames :][:EVENT_FRAMES, 0] = expit(peak_logit)
            if rng.random() < expit(peak_logit - 3):
                onset, offset = start * HOP_SECONDS, (start + EVENT_FRAMES) * HOP_SECONDS
                references[-1].append(Event(onset, offset, "common"))
    return scores, references


def tune_decoding(scores, references, config=CONFIG, **options):
    decoding = search.create_default_decoding(config, [EVENT_FRAMES] * 2)
    return search.tune_decoding(
        scores, references, decoding, CLASSES, HOP_SECONDS, config, **options
    )


def test_score_is_the_probability_of_a_true_event():
    decoding = tune_decoding(*simulate_recordings(0))
    peak_logits = np.array([4.0, 5.0, 6.5])
    scores = np.zeros((3, 60, 2), np.float32)
    scores[:, 10:30, 0] = expit(peak_logits)[:, None]
    actual = [event.score for (event,) in decode_clips(scores, decoding, CLASSES, HOP_SECONDS)]
    assert actual == pytest.approx(expit(peak_logits - 3), abs=0.05)
    # For calibrated scores, the best threshold is half of the best F1. A higher one is preferred.
    assert 0.4 < decoding.thresholds[0] < 0.65


@pytest.mark.parametrize(("recording_count", "expected_threshold"), [(2, 0.5), (40, 0.9)])
def test_flat_f1_gives_a_strict_threshold_only_with_enough_sources(
    recording_count, expected_threshold
):
    scores = np.zeros((recording_count, 10 * SPACING_FRAMES, 2), np.float32)
    starts = range(10, 10 * SPACING_FRAMES, SPACING_FRAMES)
    for start in starts:
        scores[:, start : start + EVENT_FRAMES, 0] = 0.999
    events = [
        Event(start * HOP_SECONDS, (start + EVENT_FRAMES) * HOP_SECONDS, "common")
        for start in starts
    ]
    assert tune_decoding(scores, [events] * recording_count).thresholds[0] == expected_threshold


def test_class_without_references_keeps_its_settings_or_takes_the_shared_ones():
    data = simulate_recordings(0, 10)
    kept, shared = tune_decoding(*data), tune_decoding(*data, untuned_indices=[1], is_causal=True)
    assert (kept.thresholds[1], kept.score_models[1]) == (0.881, ScoreModel())
    assert shared.bounds[1] == shared.bounds[0]
    assert shared.thresholds[1] == pytest.approx(shared.thresholds[0], abs=0.1)
    assert (shared.score_models[1].mean_weight, shared.score_models[1].share_weight) == (0, 0)


def test_delay_of_the_network_is_corrected():
    scores, references = simulate_recordings(0, 10, delay_frames=2)
    detections = decode_clips(scores, tune_decoding(scores, references), CLASSES, HOP_SECONDS)
    phases = [
        event.onset / HOP_SECONDS % SPACING_FRAMES for events in detections for event in events
    ]
    assert np.median(phases) == pytest.approx(10, abs=0.05)


def test_smoothing_is_chosen_per_class():
    scores, references = np.zeros((40, 200, 2), np.float32), []
    scores[:, 20:120:50, 0] = 0.9  # True events of one frame, which smoothing would erase.
    scores[:, 20:60, 1] = scores[:, 120:200:40, 1] = 0.9  # False ones, which it removes.
    references = 40 * [
        [Event(1, 1.05, "common"), Event(3.5, 3.55, "common"), Event(1, 3, "absent")]
    ]
    config = Calibration(decoder="events", protocol="dcase2019", smoothing_frames=15)
    decoding = tune_decoding(scores, references, config)
    detections = decode_clips(scores[:1], decoding, CLASSES, HOP_SECONDS)[0]
    assert sorted(event.label for event in detections) == ["absent", "common", "common"]
    assert decoding.bounds[0].smoothing_frames < 15


@pytest.mark.parametrize("is_informative", [True, False])
def test_evidence_is_used_only_if_it_predicts_true_events(is_informative):
    scores, references = simulate_recordings(0, 20)
    rng = np.random.default_rng(0)

    def compute_evidence(events, candidate):
        is_true = any(abs(event.onset - candidate.onset) < 0.5 for event in events)
        return -rng.random() - (4 if is_informative and not is_true else 0)

    functions = [partial(compute_evidence, events) for events in references]
    decoding = tune_decoding(scores, references, evidence_functions=functions)
    assert (decoding.score_models[0].evidence_weight > 0) == is_informative
    if is_informative:
        detections = decode_clips(scores, decoding, CLASSES, HOP_SECONDS, functions)
        assert sum(map(len, detections)) == pytest.approx(sum(map(len, references)), rel=0.05)


@pytest.mark.parametrize("score", [0, 1])
def test_constant_scores_give_a_valid_decoding(score):
    decoding = tune_decoding(np.full((1, 50, 2), score, np.float32), [[Event(1, 2, "common")]])
    assert 0 < decoding.thresholds[0] <= 0.9


@pytest.mark.parametrize("shares_bias", [False, True])
def test_class_without_false_alarms_scores_higher_only_with_its_own_bias(shares_bias):
    scores = np.zeros((40, 60, 2), np.float32)
    scores[:, 10:30] = 0.9
    events = [Event(10 * HOP_SECONDS, 30 * HOP_SECONDS, label) for label in CLASSES]
    references = [events] * 10 + [events[:1]] * 30
    models = tune_decoding(scores, references, shares_bias=shares_bias).score_models
    difference = models[0].bias - models[1].bias
    assert difference < 0.05 if shares_bias else difference > 1
