"""Transfer learning from a pretrained backbone."""

import pytest

import keras_sed


@pytest.mark.slow
def test_trained_model_does_not_depend_on_the_pretrained_file(
    real_data, soundbank, scenes, run_cli, tmp_path
):
    (tmp_path / "y.tflite").write_bytes((real_data / "yamnet" / "yamnet.tflite").read_bytes())
    settings = "clip_frames=256 mixtures_per_epoch=800 validation_mixtures=32 taps=[13]"
    options = [argument for setting in settings.split() for argument in ("--set", setting)]
    options += ["--recipe", "transfer", "--pretrained", tmp_path / "y.tflite", "--epochs", 1]
    assert run_cli("train", soundbank, "--out", tmp_path / "model", *options)[0] == 0
    (tmp_path / "y.tflite").unlink()
    assert "y.tflite" not in (tmp_path / "model" / "detector.json").read_text()

    detections = keras_sed.load(tmp_path / "model").detect(scenes / "audio")
    assert keras_sed.evaluate(scenes / "labels.tsv", detections).event.macro.f1 > 0.7
