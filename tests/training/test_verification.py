"""Fitting a verifier, and `train --pretrained`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import keras_sed
from keras_sed import Event, InputError, recipes
from keras_sed.data.auto_config import suits_yamnet_features
from keras_sed.data.corpus import Corpus, Recording
from keras_sed.inference.calibration_set import TargetArrays
from keras_sed.inference.verifier import VERIFIER_FILE, SpanFeatures, uses_verifier
from keras_sed.pretrained import PretrainedModel, yamnet
from keras_sed.training.verification import (
    VerifierTrainer,
    create_backbone_recipe,
    resolve_pretrained,
)
from keras_sed.training.verifier_examples import EXAMPLES_FILE, ExampleEncoder, ExampleSet
from keras_sed.training.verifier_head import MIN_AUC, fit_head
from tests.inference.test_verifier import RATE, synthesize_tones
from tests.tflite_models import create_waveform_model


def create_examples(signal_scale, group_count=60):
    """Three classes and negatives, each of which raises its own four dimensions of 40."""
    rng, kinds = np.random.default_rng(0), np.arange(240) % 4
    signal = np.repeat(np.eye(4, 10), 4, axis=1)[kinds]
    features = (rng.uniform(0, 0.2, (240, 40)) + signal_scale * signal).astype(np.float32)
    return ExampleSet(
        features, features, kinds[:, None] == np.arange(3), np.arange(240) % group_count
    )


def test_evidence_is_low_for_other_classes_and_for_sounds_never_seen():
    head = fit_head(create_examples(1)).head
    sounds = np.repeat(np.eye(10, dtype=np.float32), 4, axis=1) + 0.1
    evidence = [head.compute_evidence(SpanFeatures(row, row, 0, 1), 0) for row in sounds]
    assert evidence[0] > -0.5
    assert max(evidence[1:]) < -5


def test_uninformative_features_get_no_weight():
    head, auc = fit_head(create_examples(0))
    assert auc < MIN_AUC
    assert head.cue_weights.tolist() == [0, 0]


def test_features_that_only_identify_the_recording_get_no_weight():
    examples = create_examples(0)
    features = examples.profiles[examples.groups]
    assert fit_head(replace(examples, profiles=features, embeddings=features)).auc < MIN_AUC


def test_one_group_cannot_be_cross_validated():
    assert fit_head(create_examples(1, group_count=1)) is None


def test_examples_are_labelled_from_events_tags_and_rejections(tmp_path):
    samples = np.random.default_rng(0).normal(0, 0.001, 160_000)
    for start, hz in (2, 500), (7, 3000):
        samples[16_000 * start :][:8000] += np.sin(2 * np.pi * hz * np.arange(8000) / 16_000) / hz
    samples[32_000:40_000] *= 200
    samples[112_000:120_000] *= 600
    soundfile.write(path := tmp_path / "a.wav", samples, 16_000)
    marks = {"events": (Event(2, 2.5, "low"),), "checked": (Event(7, 7.5, "low"),)}
    corpus = Corpus(
        ("low", "high"),
        recordings=(Recording(path, "a", 1, 10, **marks),),
        weak=(Recording(path, "b", 4, 10, events=(Event(4, 10, "high"),)),),
    )
    model = PretrainedModel(create_waveform_model(), 8000)
    examples = ExampleEncoder(corpus, recipes.load("compact"), model).generate_examples()
    peak_hz_by_labels = {
        tuple(example.labels): int(example.features.embedding.argmax()) // 2 * 125
        for example in examples
    }
    assert peak_hz_by_labels == {("low",): 500, ("high",): 3000, (): 3000}


def test_transfer_takes_the_file_as_its_backbone():
    recipe, model = resolve_pretrained(Path("a.tflite"), recipes.load("transfer"), {}, None)
    assert (Path(recipe.model["pretrained"]), model) == (Path("a.tflite"), None)


@pytest.mark.parametrize(
    ("digest", "settings", "has_backbone"),
    [
        (yamnet.SHA256, {"minutes": 2}, True),
        (yamnet.SHA256, {"minutes": 2, "features.hop_seconds": 0.02}, False),
        (yamnet.SHA256, {"minutes": 2, "gru_units": 8}, False),
        ("0" * 64, {"minutes": 2}, False),
    ],
)
def test_only_yamnet_with_default_features_and_network_adds_a_backbone(
    digest, settings, has_backbone
):
    model = SimpleNamespace(path=Path("a.tflite"), digest=digest)
    recipe = create_backbone_recipe(model, recipes.load(None, settings), settings)
    assert (recipe is not None) == has_backbone
    if recipe:
        assert (recipe.model["pretrained"], recipe.training.minutes) == ("a.tflite", 2)


@pytest.mark.parametrize(
    ("hz", "seconds", "expected"),
    [(2500, 0.5, True), (2500, 0.05, False), (10_000, 0.5, False), (300, 0.5, False)],
)
def test_yamnet_features_suit_only_long_wideband_classes(hz, seconds, expected, tmp_path):
    samples, sample_count = np.zeros(96_000), round(seconds * 32_000)
    samples[32_000:][:sample_count] = np.sin(2 * np.pi * hz * np.arange(sample_count) / 32_000) / 2
    soundfile.write(path := tmp_path / "a.wav", samples, 32_000)
    recording = Recording(path, "a", 0, 3, events=(Event(1, 1 + seconds, "tone"),))
    corpus = Corpus(("tone",), recordings=(recording,))
    assert suits_yamnet_features(corpus, recipes.load("compact")) == expected


@pytest.mark.slow
def test_validation_scores_are_reassigned_only_if_that_improves_them(tmp_path, write_table):
    rows = []
    for index in range(20):
        label, hz = [("high", 2900), ("low", 620)][index % 2]
        span = 0.5 + index / 20, 2 + index / 20
        samples = synthesize_tones([(*span, hz + index)], 4, index)
        soundfile.write(tmp_path / f"{index}.wav", samples, RATE)
        rows.append((f"{index}.wav", *span, label))
    write_table(*rows)
    model = PretrainedModel(create_waveform_model((24_000,)), 8000)
    data = keras_sed.data.load(tmp_path)
    with closing(VerifierTrainer(model, data, None, None)) as trainer:
        assert trainer.fit_evidence_functions()
    batches = [targets for _, targets in trainer.data.validation.as_numpy_iterator()]
    targets = TargetArrays.from_arrays(
        {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    )
    correct_scores = targets.strong.astype(np.float32)
    confused_scores = correct_scores.sum(axis=2, keepdims=True) * np.float32([0.8, 0.2])
    np.testing.assert_array_equal(
        trainer.select_scores(confused_scores, targets) > 0.5, correct_scores > 0.5
    )
    assert trainer.select_scores(correct_scores, targets) is correct_scores


def test_verifier_of_the_base_model_is_dropped_with_the_frame_decoder(caplog):
    recipe, base_model = recipes.load("adamd"), SimpleNamespace(files={VERIFIER_FILE: b""})
    assert resolve_pretrained(None, recipe, {}, base_model) == (recipe, None)
    assert "verifier is dropped" in caplog.text


def test_frame_decoder_is_replaced_unless_it_was_requested():
    model, recipe = PretrainedModel(create_waveform_model(), 8000), recipes.load("adamd")
    assert resolve_pretrained(model, recipe, {}, None)[0].calibration.decoder == "events"
    with pytest.raises(InputError, match="needs decoder='events'"):
        resolve_pretrained(model, recipe, {"decoder": recipe.calibration.decoder}, None)


@pytest.mark.slow
def test_verifier_survives_export_calibration_ensembling_and_fine_tuning(
    soundbank, scenes, run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("bands.tflite").write_bytes(create_waveform_model((1, 8192)))
    settings = {"clip_frames": 192, "mixtures_per_epoch": 320, "validation_mixtures": 64}
    options = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    options += ["--pretrained", "bands.tflite@16000", "--epochs", 1]
    assert run_cli("train", soundbank, "--out", "model", *options)[0] == 0
    Path("bands.tflite").unlink()
    detector = keras_sed.load("model")
    assert uses_verifier(detector.description.decoding)
    expected = list(detector.detect(scenes / "audio"))
    report = keras_sed.evaluate(scenes / "labels.tsv", detector, audio=scenes / "audio")
    assert report.event.macro.f1 > 0.5

    keras_sed.export.to_tflite(detector, "edge", int8=False)
    assert not Path("edge", EXAMPLES_FILE).exists()
    copies = keras_sed.load("edge"), keras_sed.load(keras_sed.export.to_serving(detector, "served"))
    for copy in (*copies, keras_sed.ensemble([detector, detector])):
        events = copy.detect(scenes / "audio")
        assert [event.score for event in events] == pytest.approx(
            [event.score for event in expected], abs=0.01
        )
    assert keras_sed.recalibrate(copies[0], scenes).verifier is not None

    Path("negative").mkdir()
    for index in range(4):
        samples = np.random.default_rng(index).normal(0, 0.1, 48_000)
        soundfile.write(f"negative/{index}.wav", samples, 16_000)
    fine_tuned = keras_sed.train(
        negative="negative", from_model="model", epochs=1, mixtures_per_epoch=16, verbose=False
    )
    assert uses_verifier(fine_tuned.description.decoding)
    example_sets = [ExampleSet.from_files(model.files, 3) for model in (detector, fine_tuned)]
    assert example_sets[1].targets.sum() == example_sets[0].targets.sum()
    assert len(example_sets[1]) > len(example_sets[0])
