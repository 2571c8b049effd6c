"""Refitting on the training and validation sets after calibration."""

import itertools
import os
import signal
from dataclasses import astuple, replace
from types import SimpleNamespace

import numpy as np
import pytest

import keras_sed
from keras_sed.calibration import from_validation
from keras_sed.data.clips import ClipSampler
from keras_sed.data.provenance import TrainingRecord
from keras_sed.training import budgets, fitting, trainer

SMALL_SETTINGS = {"clip_frames": 128, "validation_mixtures": 16, "filters": [8, 8], "gru_units": 8}


@pytest.fixture
def train_detector(soundbank, monkeypatch):
    """A function that trains on a fake clock. It returns the detectors after and before a refit."""
    clock = SimpleNamespace(monotonic=itertools.count(0, 0.5).__next__)
    for module in (budgets, fitting, trainer):
        monkeypatch.setattr(module, "time", clock)

    calibrate, calibrated_networks = trainer._calibrate_on_validation, []

    def record_calibration(*arguments):
        calibrated_networks.append(calibrate(*arguments))
        return calibrated_networks[-1]

    monkeypatch.setattr(trainer, "_calibrate_on_validation", record_calibration)

    def run_training(**options):
        final_detector = keras_sed.train(
            soundbank, minutes=2, **{"verbose": False} | SMALL_SETTINGS | options
        )
        return final_detector, from_validation.assemble_detector(
            calibrated_networks[-1], TrainingRecord()
        )

    return run_training


@pytest.mark.slow
def test_refit_uses_every_file_and_keeps_the_validation_scores(train_detector, monkeypatch, capsys):
    sampled_corpora = []

    def create_sampler(corpus, *arguments, **options):
        sampled_corpora.append(corpus)
        return ClipSampler(corpus, *arguments, **options)

    monkeypatch.setattr(fitting, "ClipSampler", create_sampler)
    final_detector, validated_detector = train_detector(verbose=True)
    assert sampled_corpora[0].count_events() == {"beep": 20, "buzz": 20, "chirp": 20}
    assert final_detector.validation == validated_detector.validation
    final_decoding, validated_decoding = (
        detector.description.decoding for detector in (final_detector, validated_detector)
    )
    shift = final_decoding.score_models[0].bias - validated_decoding.score_models[0].bias
    shifted_models = tuple(
        replace(model, bias=model.bias + shift) for model in validated_decoding.score_models
    )
    assert replace(final_decoding, score_models=()) == replace(validated_decoding, score_models=())
    np.testing.assert_allclose(
        [astuple(model) for model in final_decoding.score_models],
        [astuple(model) for model in shifted_models],
        atol=1e-3,
    )
    assert "before refitting on them" in final_detector.description.format_validation()
    assert not np.allclose(
        *(
            detector.scorer.model.get_weights()[0]
            for detector in (final_detector, validated_detector)
        )
    )

    assert "have not been scored" in capsys.readouterr().out
    record = TrainingRecord.from_files(final_detector.files)
    assert list(record.validated)
    assert record.trained == record.trained | record.validated


@pytest.mark.slow
def test_explicit_validation_set_is_not_refitted_on(train_detector, scenes):
    final_detector, _ = train_detector(validation=scenes)
    assert not final_detector.description.refitted


@pytest.mark.slow
def test_interrupted_refit_keeps_the_validated_weights(train_detector, monkeypatch, tmp_path):
    def interrupt_refit(*arguments, **options):
        monkeypatch.setattr(fitting.StopOnNaN, "on_train_batch_end", send_interrupt)
        return ClipSampler(*arguments, **options)

    def send_interrupt(callback, batch, logs=None):
        if batch == 0:
            os.kill(os.getpid(), signal.SIGINT)

    original_hook = fitting.StopOnNaN.on_train_batch_end
    monkeypatch.setattr(fitting, "ClipSampler", interrupt_refit)
    final_detector, validated_detector = train_detector(out=tmp_path / "model")
    assert not final_detector.description.refitted
    assert final_detector.scorer is validated_detector.scorer
    monkeypatch.setattr(fitting, "ClipSampler", ClipSampler)
    monkeypatch.setattr(fitting.StopOnNaN, "on_train_batch_end", original_hook)
    assert train_detector(out=tmp_path / "model", overwrite=True)[0].description.refitted
    assert keras_sed.load(tmp_path / "model").description.refitted
