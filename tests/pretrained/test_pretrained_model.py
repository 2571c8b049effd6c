import os
import pickle
import subprocess

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from scipy.special import expit

from keras_sed import InputError
from keras_sed.audio import read_audio
from keras_sed.pretrained import is_pretrained, load_pretrained
from tests.tflite_models import CLASS_COUNT, compute_reference_outputs, create_waveform_model

WINDOWS = np.random.default_rng(0).normal(0, 0.3, (3, 4096)).astype(np.float32)
REAL_MODELS = {
    "yamnet/yamnet.tflite": (16_000, 15_600, 521, "Speech"),
    "birdnet/birdnet_v2.4_fp16.tflite": (48_000, 144_000, 6522, "Abroscopus albogularis"),
}


@pytest.fixture
def model_path(tmp_path):
    (tmp_path / "model.tflite").write_bytes(create_waveform_model())
    return tmp_path / "model.tflite"


@pytest.mark.parametrize("input_shape", [(4096,), (1, 4096), (1, 4096, 1)])
@pytest.mark.parametrize("last_operator", ["LOGISTIC", "FULLY_CONNECTED", "MEAN"])
def test_outputs_match_numpy_after_pickling(model_path, input_shape, last_operator):
    model_path.write_bytes(create_waveform_model(input_shape, last_operator))
    model = pickle.loads(pickle.dumps(load_pretrained(f"{model_path}@8000")))
    outputs = model.run_windows(iter(WINDOWS))
    embeddings, logits = map(np.array, zip(*map(compute_reference_outputs, WINDOWS), strict=True))
    class_count = 0 if last_operator == "MEAN" else CLASS_COUNT
    assert (model.sample_rate, model.window_seconds, model.class_count) == (
        8000,
        0.512,
        class_count,
    )
    np.testing.assert_allclose(outputs.embeddings, embeddings, atol=1e-4)
    np.testing.assert_allclose(outputs.logits, logits[:, :class_count], atol=1e-4)
    np.testing.assert_allclose(outputs.scores, expit(logits[:, :class_count]), atol=1e-4)


def test_class_names_come_from_the_label_file_with_one_line_per_class(model_path):
    assert load_pretrained(f"{model_path}@8000").class_names == ()
    names = tuple(f"espèce {index}" for index in range(CLASS_COUNT))
    model_path.with_name("model_Labels.txt").write_text("other\nmodel\n")
    model_path.with_name("labels.txt").write_bytes("\r\n".join([*names, ""]).encode("utf-8-sig"))
    assert load_pretrained(f"{model_path}@8000").class_names == names


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (create_waveform_model(), "", r"does not state its sample rate.*model\.tflite@16000"),
        (create_waveform_model(), "@16", "must be 1000 to 1000000 Hz; got 16"),
        (create_waveform_model(), ".gone", "does not exist"),
        (create_waveform_model((1, 64, 64)), "@8000", r"waveform.*got float32 \[1, 64, 64\]"),
        (create_waveform_model()[:3000], "@8000", "is damaged"),
        (b"", "", "is not a TFLite model"),
    ],
    ids=["no rate", "rate in kHz", "missing", "spectrogram input", "truncated", "empty"],
)
def test_unsuitable_file_is_explained(model_path, content, suffix, message):
    model_path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_pretrained(f"{model_path}{suffix}")


def test_birdnet_is_never_downloaded():
    with pytest.raises(InputError, match="non-commercial"):
        load_pretrained("BirdNET")


def test_window_of_another_length_is_refused(model_path):
    with pytest.raises(InputError, match=r"shaped \(4096,\); got \(100,\)"):
        load_pretrained(f"{model_path}@8000").run_windows(WINDOWS[:, :100])


def test_model_directory_is_not_a_pretrained_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(map(is_pretrained, ["yamnet", "a.tflite", "a.tflite@8000"]))
    (tmp_path / "yamnet").mkdir()
    assert not any(map(is_pretrained, ["yamnet", "model"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_model_matches_the_unedited_file_on_both_runtimes(real_data, name, caplog, tmp_path):
    path, (sample_rate, window_samples, class_count, first_name) = (
        real_data / name,
        REAL_MODELS[name],
    )
    model = load_pretrained(path)
    assert (model.sample_rate, model.window_samples) == (sample_rate, window_samples)
    assert len(model.class_names) == class_count
    assert model.class_names[0].startswith(first_name)
    assert ("non-commercial" in caplog.text) == ("birdnet" in name)

    sound_path = min((real_data / "soundbank/events/rooster").iterdir())
    window = np.resize(read_audio(sound_path, sample_rate), window_samples)
    interpreter = Interpreter(
        str(path),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, window.reshape(interpreter.get_input_details()[0]["shape"]))
    interpreter.invoke()
    index = [op for op in interpreter._get_ops_details() if op["op_name"] == "MEAN"][-1]["outputs"][
        0
    ]
    scale, zero_point = interpreter.get_tensor_details()[index]["quantization"]
    expected = (interpreter.get_tensor(index).ravel() - np.float32(zero_point)) * (scale or 1)

    embeddings = [model.run_windows([window]).embeddings[0]]
    if device_python := os.environ.get("KERAS_SED_DEVICE_PYTHON"):
        np.save(tmp_path / "array.npy", window[None])
        script = (
            "import sys, numpy as np; from keras_sed.pretrained import load_pretrained; "
            "outputs = load_pretrained(sys.argv[1]).run_windows(np.load(sys.argv[2])); "
            "np.save(sys.argv[2], outputs.embeddings)"
        )
        subprocess.run([device_python, "-c", script, path, tmp_path / "array.npy"], check=True)
        embeddings.append(np.load(tmp_path / "array.npy")[0])
    for embedding in embeddings:
        assert np.linalg.norm(embedding - expected) < 0.1 * np.linalg.norm(expected)
