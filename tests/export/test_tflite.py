import io
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import keras_sed
from keras_sed import InputError
from keras_sed.export import tflite
from keras_sed.inference import saving


def create_interpreter(path):
    resolver_type = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(str(path), experimental_op_resolver_type=resolver_type)


def assert_same_events(detections, expected, collar_frames, min_f1=1):
    assert len(expected) > 10
    report = keras_sed.evaluate(
        expected, detections, collar_seconds=0.02 * collar_frames + 1e-3, offset_share=0
    )
    assert report.event.micro.f1 >= min_f1


def test_encoder_is_fully_int8_with_builtin_ops(export_directory):
    encoder = create_interpreter(export_directory / "encoder.tflite")
    assert {tensor["dtype"] for tensor in encoder.get_tensor_details()} == {np.int8, np.int32}
    ops = {op["op_name"] for op in encoder._get_ops_details()}
    assert ops <= {"CONV_2D", "MUL", "ADD", "MAX_POOL_2D", "CONCATENATION", "RESHAPE"}


def test_float_model_file_gives_the_keras_scores(export_directory, model_directory, scenes):
    samples, sample_rate = soundfile.read(
        scenes / "audio" / "mixture_1.wav", 40_960, dtype="float32"
    )
    outputs = create_interpreter(export_directory / "model_float.tflite").get_signature_runner()(
        samples=samples[None]
    )
    expected = keras_sed.load(model_directory).scores(samples, sample_rate)
    np.testing.assert_allclose(outputs["scores"][0], expected, atol=1e-3)
    np.testing.assert_allclose(outputs["tags"][0], expected.max(0), atol=1e-3)


def test_int8_scores_are_close_to_the_float_scores(export_directory, model_directory, scenes):
    path = scenes / "audio" / "mixture_1.wav"
    difference = keras_sed.load(export_directory).scores(path) - keras_sed.load(
        model_directory
    ).scores(path)
    assert 0 < np.abs(difference).mean() < 0.01


def test_export_contains_no_user_audio(export_directory):
    assert not (export_directory / "examples.npz").exists()


@pytest.mark.slow
@pytest.mark.xdist_group("compact")
def test_excessive_int8_loss_is_rejected_and_float_export_succeeds(get_model, scenes, tmp_path):
    detector = keras_sed.load(get_model("compact"))
    arrays = dict(detector.files.load_arrays("examples.npz"))
    arrays["ranging"] *= 0.01  # Ranges far too narrow for real audio.
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    detector.files["examples.npz"] = buffer.getvalue()
    with pytest.raises(InputError, match=r"loses .* nothing was written.*--float"):
        keras_sed.export.to_tflite(detector, tmp_path / "edge")
    assert not list(tmp_path.iterdir())

    assert keras_sed.export.to_tflite(detector, tmp_path / "edge", int8=False).loss[0] < 0.01
    detections = keras_sed.load(tmp_path / "edge").detect(scenes / "audio")
    assert_same_events(detections, detector.detect(scenes / "audio"), collar_frames=0)


@pytest.mark.parametrize(("event_count", "expected_points"), [(199, 1), (200, 5)])
def test_loss_uses_f1_only_with_enough_events(export_directory, event_count, expected_points):
    report = keras_sed.load(export_directory).validation

    def create_report(f1):
        macro = replace(report.event.macro, f1=f1, references=event_count)
        return replace(report, event=replace(report.event, macro=macro))

    points, _ = tflite.Export("int8", {}, 0.99, create_report(0.8), create_report(0.75)).loss
    assert points == pytest.approx(expected_points)


def test_summary_says_when_its_f1_is_not_the_validation_f1(export_directory):
    report = keras_sed.load(export_directory).validation
    result = tflite.Export("int8", {"model_float.tflite": 1}, 1, report, report, False, report)
    assert f"On {report.files} validation clips, {report.protocol}" in str(result)
    assert "Validation F1" not in str(result)

    calibrated_macro = replace(report.event.macro, f1=0.125)
    calibrated = replace(report, event=replace(report.event, macro=calibrated_macro))
    assert "from train or calibrate: 12.5" in str(replace(result, validation=calibrated))
    assert "The model trained on these sounds" in str(replace(result, refitted=True))


def test_export_keeps_the_calibration_report(model_directory, export_directory, monkeypatch):
    config, files = saving.read_model(model_directory)
    calibrated = replace(config.validation, files=1234)
    monkeypatch.setattr(
        tflite, "_convert_in_subprocess", lambda *_: saving.read_model(export_directory)[1]
    )
    config = replace(config, validation=calibrated)
    result = tflite.convert_and_compare(config, files, int8=True, max_loss=tflite.MAX_LOSS)
    assert result[0].validation == calibrated


def test_failed_conversion_writes_nothing(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(InputError, match="conversion failed"):
        keras_sed.export.to_tflite(model_directory, tmp_path / "edge")
    assert not list(tmp_path.iterdir())


def test_export_cannot_be_exported_again(export_directory, tmp_path):
    with pytest.raises(InputError, match="already an export"):
        keras_sed.export.to_tflite(export_directory, tmp_path / "again")


def test_tflite_runtime_without_tensorflow_detects_the_same_events(
    run_on_device, export_directory, scenes, tmp_path
):
    versions = run_on_device(
        "-c",
        "import numpy, sys, tflite_runtime as t, tflite_runtime.interpreter as i;"
        "from importlib.util import find_spec;"
        "i.Interpreter(sys.argv[1]).get_signature_runner()(samples=numpy.ones((1, 40960), 'f'));"
        "print(t.__version__, numpy.__version__, *map(find_spec, sys.argv[2:]))",
        export_directory / "model_float.tflite",
        "tensorflow",
        "ai_edge_litert",
    )
    assert versions.stdout == "2.14.0 1.26.4 None None\n", versions.stderr
    result = run_on_device(
        "-m", "keras_sed", "detect", export_directory, scenes / "audio", "--out", tmp_path / "a.tsv"
    )
    assert (result.returncode, result.stderr[:5], result.stderr.count("\n")) == (0, "Wrote", 1)
    expected = keras_sed.load(export_directory).detect(scenes / "audio")
    # The runtimes round int8 differently, which can split an event that dips to its threshold.
    assert_same_events(tmp_path / "a.tsv", expected, collar_frames=2, min_f1=0.9)


def test_tflite_runtime_scores_short_windows(run_on_device, export_directory, scenes, tmp_path):
    samples = soundfile.read(scenes / "audio" / "mixture_1.wav", 12_000, dtype="float32")[0]
    np.save(tmp_path / "samples.npy", samples)
    result = run_on_device(
        "-c",
        "import keras_sed, numpy, sys; model, source, destination = sys.argv[1:];"
        "numpy.save(destination, keras_sed.load(model).scores(numpy.load(source), 16_000))",
        *(export_directory, tmp_path / "samples.npy", tmp_path / "scores.npy"),
    )
    assert result.returncode == 0, result.stderr
    expected = keras_sed.load(export_directory).scores(samples, 16_000)
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), expected, atol=0.05)


def test_commands_that_need_tensorflow_name_the_extra(
    run_on_device, model_directory, scenes, tmp_path
):
    output_option = "--out", tmp_path / "out"
    for arguments in (
        ["detect", model_directory, scenes],
        ["train", scenes, *output_option],
        ["export", model_directory, "--to", "tflite", *output_option],
        ["demo", *output_option],
    ):
        result = run_on_device("-m", "keras_sed", *arguments)
        assert result.returncode == 1
        assert result.stderr.startswith("Error: this needs")
        assert "keras-sed[train]" in result.stderr
