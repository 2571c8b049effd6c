"""Data written by a release opens in every later release. The fixtures are never regenerated.

`format-1/model` and `edge` were trained on the demo's synthetic sounds, and the other models on the
tones in `recordings/`. `transfer` has random weights in place of YAMNet's. `results/` holds the
outputs of `detect` for `sound.flac`, and `interrupted.checkpoint` a run killed after seven steps.
`format-2/edge` is `format-1/edge`, calibrated on other synthetic sounds.
"""

import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_sed
from keras_sed.inference import saving
from keras_sed.inference.calibration_set import CalibrationSet

FORMAT_1 = Path(__file__).with_name("format-1")
FORMAT_2 = Path(__file__).with_name("format-2")
KERAS_MODELS = ["adamd", "crnn", "glu_crnn", "live", "transfer", "ensemble"]
RECORDING_NAME, RECORDING_MTIME = "20240501_210000.flac", 1714590000


def assert_events_equal(actual_events, expected_events, tolerance):
    assert [e.label for e in actual_events] == [e.label for e in expected_events] != []
    for actual, expected in zip(actual_events, expected_events, strict=True):
        assert (actual.onset, actual.offset, actual.score) == pytest.approx(
            (expected.onset, expected.offset, expected.score), abs=tolerance
        )


def test_every_format_version_has_fixtures():
    names = sorted(path.name for path in FORMAT_1.parent.glob("format-*"))
    assert names == [f"format-{version}" for version in range(1, saving.FORMAT + 1)]


@pytest.mark.parametrize("name", ["model", "edge"])
def test_compact_model_gives_stored_events(name):
    events = keras_sed.load(FORMAT_1 / name).detect(FORMAT_1 / "sound.flac")
    tolerance = 1e-3 if name == "model" else 0.041  # int8 moves a boundary by a frame or two.
    assert_events_equal(events, keras_sed.labels.read(FORMAT_1 / "events.tsv"), tolerance)


@pytest.mark.parametrize("name", [*KERAS_MODELS, "live-edge", "serving"])
def test_model_gives_stored_scores_and_events(name):
    detector, recording = keras_sed.load(FORMAT_1 / name), FORMAT_1 / "recordings/0.flac"
    tolerance = 0.021 if name == "live-edge" else 1e-3  # int8 kernels differ between processors.
    expected_scores = np.load(FORMAT_1 / "expected/scores.npz")[name]
    np.testing.assert_allclose(detector.scores(recording), expected_scores, atol=tolerance)
    expected_events = keras_sed.labels.read(FORMAT_1 / f"expected/{name}.tsv")
    assert_events_equal(detector.detect(recording), expected_events, tolerance)


@pytest.mark.parametrize("name", ["model", *KERAS_MODELS])
def test_stored_recipe_and_calibration_clips_load(name):
    description, files = saving.read_model(FORMAT_1 / name)
    assert keras_sed.recipes.from_table(description.recipe).features == description.front_end
    clips = CalibrationSet.from_files(files)
    expected_count = len(np.load(FORMAT_1 / name / "examples.npz")["log_mels"])
    assert len(clips.log_mels) == len(clips.scores) == len(clips.targets) == expected_count > 0


@pytest.mark.slow
def test_stored_checkpoint_resumes(tmp_path):
    checkpoint_path = shutil.copy(FORMAT_1 / "interrupted.checkpoint", tmp_path / "m.checkpoint")
    arrays = [array for key, array in np.load(checkpoint_path).items() if "variables" in key]
    stored_weights = [array for array in arrays if array.dtype == np.float32]  # Not the seeds.
    states = []

    class RecordState(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            states.append((int(self.model.optimizer.iterations), self.model.get_weights()))

    features = {"sample_rate": 8000, "mels": 16, "hop_seconds": 0.02, "clip_frames": 64}
    network = {"filters": [4, 4], "width": 4, "gru_units": 4}
    training = {"batch_size": 4, "learning_rate": 0.02, "clip_step": 0.25, "mixtures_per_epoch": 60}
    keras_sed.train(
        FORMAT_1 / "recordings",
        out=tmp_path / "m",
        epochs=1,
        callbacks=[RecordState()],
        verbose=False,
        **features | network | training,
    )
    first_step, first_weights = states[0]
    assert first_step == 7
    for actual, expected in zip(first_weights, stored_weights[: len(first_weights)], strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert keras_sed.load(tmp_path / "m").classes == ("high", "low")


@pytest.fixture
def card(tmp_path):
    """The directory from which `results/` was computed, with a copy of `results/` beside it."""
    shutil.copytree(FORMAT_1 / "results", tmp_path / "results")
    (tmp_path / "card").mkdir()
    recording = shutil.copy(FORMAT_1 / "sound.flac", tmp_path / "card" / RECORDING_NAME)
    os.utime(recording, (RECORDING_MTIME, RECORDING_MTIME))
    return tmp_path / "card"


@pytest.mark.parametrize(("name", "output_format"), [("events.tsv", "tsv"), ("raven", "raven")])
def test_stored_journal_is_reused(card, name, output_format):
    output = card.parent / "results" / name
    summary = keras_sed.detect(FORMAT_1 / "edge", card, output, format=output_format, zone="+02:00")
    assert (summary.recordings, summary.reused, summary.events) == (1, 1, 2)
    assert keras_sed.labels.read(output) == keras_sed.labels.read(FORMAT_1 / "results" / name)


@pytest.mark.parametrize(("name", "output_format"), [("events.tsv", "tsv"), ("raven", "raven")])
def test_stored_journal_protects_its_results(card, name, output_format):
    shutil.copy(FORMAT_1 / "recordings/0.flac", card / RECORDING_NAME)
    output = card.parent / "results" / name
    with pytest.raises(keras_sed.InputError, match="--overwrite"):
        keras_sed.detect(FORMAT_1 / "edge", card, output, format=output_format)
    assert keras_sed.labels.read(output) == keras_sed.labels.read(FORMAT_1 / "results" / name)


def test_stored_scores_decode_to_stored_table(tmp_path):
    output = tmp_path / "events.tsv"
    keras_sed.detect(FORMAT_1 / "edge", FORMAT_1 / "results/scores", output, zone="+02:00")
    assert output.read_bytes() == (FORMAT_1 / "results/events.tsv").read_bytes()


def test_format_2_model_decodes_stored_scores_to_stored_events():
    detector = keras_sed.load(FORMAT_2 / "edge")
    events = detector.detect(FORMAT_1 / "results/scores")
    assert_events_equal(events, keras_sed.labels.read(FORMAT_2 / "events.tsv"), 1e-4)
    expected_text = (FORMAT_2 / "edge" / saving.CONFIG_FILE).read_text()
    assert saving.serialize_config(detector.description, detector.files) == expected_text


def test_stored_review_marks_are_read():
    review = keras_sed.labels.read(FORMAT_1 / "review.tsv")
    assert [(e.onset, e.offset, e.label) for e in review] == [
        (1.36, 1.8, "beep"),
        (2.96, 4, "-chirp"),
    ]
    assert [(e.onset, e.offset, e.label) for e in review.rejected] == [(2.94, 4, "buzz")]
