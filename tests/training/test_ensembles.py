"""Ensembles of trained detectors."""

from copy import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import keras_sed
from keras_sed import InputError, models
from keras_sed.data.provenance import TrainingRecord

pytestmark = pytest.mark.xdist_group("glu_crnn")


@pytest.fixture(scope="module")
def members(get_model):
    return [get_model("glu_crnn"), get_model("glu_crnn_mean_teacher")]


@pytest.mark.slow
def test_ensemble_of_seeds_calibrates_saves_and_detects(members, scenes, run_cli, tmp_path):
    status, stdout, _ = run_cli("ensemble", *members, "--out", tmp_path / "both")
    assert (status, stdout.splitlines()[0]) == (0, "Scores on 32 validation clips")
    ensemble, path = keras_sed.load(tmp_path / "both"), scenes / "audio" / "mixture_1.wav"
    first_scores, second_scores = (keras_sed.load(member).scores(path) for member in members)
    assert np.abs(first_scores - second_scores).max() > 0.1
    np.testing.assert_allclose(ensemble.scores(path), (first_scores + second_scores) / 2, atol=1e-5)
    report = keras_sed.evaluate(scenes / "labels.tsv", ensemble, audio=scenes, psds=True)
    assert report.event == keras_sed.evaluate(scenes / "labels.tsv", ensemble.detect(scenes)).event
    assert min(report.event.micro.f1, report.psds["psds2"]) > 0.5


def make_refitted_member(threshold, channel=0):
    """Return the stored compact model, marked as refitted, with one threshold for every class."""
    member = keras_sed.load(Path(__file__).parents[1] / "stored/format-1/model")
    member = member.with_threshold(threshold)
    recipe = member.description.recipe | {"reading": {"channel": channel}}
    member.description = replace(member.description, refitted=True, recipe=recipe)
    return member


@pytest.mark.slow
def test_ensemble_of_refitted_models_averages_thresholds_and_nests():
    first_member, second_member, third_member = (
        make_refitted_member(threshold, 2) for threshold in (0.5, 0.7, 0.9)
    )
    pair_ensemble = keras_sed.ensemble([first_member, second_member])
    assert pair_ensemble.description.decoding.thresholds == pytest.approx((0.6,) * 3)
    nested_ensemble = keras_sed.ensemble([third_member, pair_ensemble])
    assert nested_ensemble.description.decoding.thresholds == pytest.approx((0.7,) * 3)
    assert nested_ensemble.description.tag_thresholds == pytest.approx((0.7,) * 3)
    assert (nested_ensemble.validation, nested_ensemble.description.refitted) == (None, True)
    assert nested_ensemble.description.recipe["reading"]["channel"] == 2
    assert not TrainingRecord.from_files(nested_ensemble.files).is_complete


def test_members_with_different_point_classes_are_rejected():
    member = make_refitted_member(0.5)
    decoding = replace(member.description.decoding, is_point=(True, False, False))
    member.description = replace(member.description, decoding=decoding)
    with pytest.raises(InputError, match="differ in which classes are point events"):
        keras_sed.ensemble([make_refitted_member(0.5), member])


def test_members_with_different_channels_are_rejected():
    with pytest.raises(InputError, match=r"channel=2 .* channel=1"):
        keras_sed.ensemble([make_refitted_member(0.5, 1), make_refitted_member(0.5, 2)])


def test_incompatible_members_are_rejected(members, soundbank, small_glu):
    other_split = keras_sed.data.load(soundbank, recipe=small_glu, split_seed=1, gru_layers=0)
    other_split_detector = keras_sed.calibrate(
        models.build(other_split.recipe, other_split.classes), other_split
    )
    renamed_detector = keras_sed.calibrate(
        other_split_detector.scorer.model, other_split, classes=["a", "b", "c"]
    )
    exported_detector = copy(other_split_detector)
    exported_detector.description = replace(other_split_detector.description, runtime="tflite")
    for model, message in (
        (other_split_detector, "different validation clips"),
        (renamed_detector, "differ in their classes"),
        (exported_detector, "already an export"),
    ):
        with pytest.raises(InputError, match=message):
            keras_sed.ensemble([members[0], model])
    with pytest.raises(InputError, match="at least two"):
        keras_sed.ensemble(members[:1])
