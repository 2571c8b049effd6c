"""Reassignment of frame scores, behind a scorer that gives every loud sound to the wrong class."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_sed import Detector, Event, recipes
from keras_sed.inference import saving
from keras_sed.inference.decoding import Bounds, Decoding
from keras_sed.inference.event_scores import ScoreModel
from keras_sed.inference.reassignment import reassign_scores
from keras_sed.inference.verifier import SpanEncoder, Verifier, create_array_reader
from keras_sed.pretrained import PretrainedModel
from keras_sed.training.verifier_examples import Example, ExampleSet
from keras_sed.training.verifier_head import fit_head
from tests.inference.test_verifier import (
    RATE,
    STORED_MODEL,
    LoudnessScorer,
    list_spans,
    synthesize_tones,
)
from tests.tflite_models import create_waveform_model

HZ_BY_CLASS = {"low": 620, "high": 2900}
SAMPLES = synthesize_tones([(1, 2, 620), (11, 12, 2900), (20.5, 21, 2900)], 21)


class BiasedScorer(LoudnessScorer):
    """Gives 95% of each frame's score to the first of two classes."""

    def __call__(self, windows):
        return super().__call__(windows) * np.float32([0.95, 0.05])


@pytest.fixture(scope="module")
def verifier():
    model, examples = PretrainedModel(create_waveform_model((24_000,)), 8000), []
    for seed in range(8):
        for label, hz in HZ_BY_CLASS.items():
            samples = synthesize_tones([(1, 1.5 + seed / 10, hz + 5 * seed)], 3, seed)
            features = SpanEncoder(model, create_array_reader(samples), RATE).encode_span(1, 2)
            examples.append(Example(features, frozenset({label}), str(seed)))
    head = fit_head(ExampleSet.from_examples(examples, list(HZ_BY_CLASS), model)).head
    return Verifier(model, head, reassigns_scores=True)


def create_detector(verifier, evidence_weight):
    config, _ = saving.read_model(STORED_MODEL)
    score_models = (ScoreModel(evidence_weight=evidence_weight),) * 2
    config = replace(
        config,
        front_end=recipes.load("compact", {"sample_rate": RATE}).features,
        classes=tuple(HZ_BY_CLASS),
        decoding=Decoding((0.4, 0.4), 1, bounds=(Bounds(0.4),) * 2, score_models=score_models),
        tag_thresholds=(0.5, 0.5),
        validation=None,
    ).with_weak_classes([])
    files = saving.ModelFiles(verifier.to_files() | {"encoder.tflite": b""})
    return Detector(config, files, BiasedScorer(config.front_end))


@pytest.mark.parametrize("evidence_weight", [0, 0.1])
def test_misclassified_events_are_relabelled_on_every_path(verifier, evidence_weight):
    detector = create_detector(verifier, evidence_weight)
    events = list(detector.detect(SAMPLES, RATE))
    assert [event.label for event in events] == ["low", "high", "high"]
    assert list_spans(events) == [(1, 2), (11, 12), (20.5, 21)]
    scores = detector.scores(SAMPLES, RATE)
    assert detector.decode(scores, audio=SAMPLES, sample_rate=RATE) == events
    detections = detector.follow(np.array_split(SAMPLES, 37))
    assert [detection for detection in detections if isinstance(detection, Event)] == events


def test_labels_are_the_networks_without_reassignment(verifier):
    detector = create_detector(replace(verifier, reassigns_scores=False), 0)
    assert [event.label for event in detector.detect(SAMPLES, RATE)] == ["low"] * 3


def test_low_scores_never_run_the_pretrained_model(verifier, monkeypatch):
    detector = create_detector(verifier, 1)
    monkeypatch.setattr(PretrainedModel, "run_windows", None)
    assert not list(detector.detect(synthesize_tones([], 12), RATE))


@settings(max_examples=5)
@given(block_count=st.integers(2, 120))
def test_total_score_is_preserved_for_any_block_size(verifier, block_count):
    # The last 4 s of frames are padding, beyond the audio.
    scores = np.random.default_rng(0).uniform(0, 0.5, (100, 2)).astype(np.float32)
    encoder = SpanEncoder(verifier.model, create_array_reader(SAMPLES), RATE)
    (expected,) = reassign_scores([scores], verifier.head, encoder, 0.25)
    blocks = reassign_scores(np.array_split(scores, block_count), verifier.head, encoder, 0.25)
    np.testing.assert_array_equal(np.concatenate(list(blocks)), expected)
    np.testing.assert_allclose(expected.sum(axis=1), scores.sum(axis=1), rtol=1e-5)
