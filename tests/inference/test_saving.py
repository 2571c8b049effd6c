import json
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_sed
from keras_sed.errors import InputError


@pytest.fixture
def export_copy(export_directory, tmp_path):
    return shutil.copytree(export_directory, tmp_path / "model")


def edit_config(export_copy, modify):
    config = json.loads((export_copy / "detector.json").read_text())
    modify(config)
    (export_copy / "detector.json").write_text(json.dumps(config))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_load_and_save_round_trip_is_byte_identical(model_directory, tmp_path):
    keras_sed.load(model_directory).save(tmp_path / "copy")
    assert read_files(tmp_path / "copy") == read_files(model_directory)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda config: config.update(format=3), "format 3.*Upgrade keras-sed"),
        (lambda config: config.pop("classes"), "classes: Field required"),
        (lambda config: config["classes"].pop(), "one threshold each"),
        (lambda config: config["files"].pop("head.tflite"), "does not list head.tflite"),
        (lambda config: config["files"].update({"../secret": ""}), "damaged"),
        (lambda config: config.update(overlap_frames=128), "overlap_frames"),
        (lambda config: config["front_end"].update(hop_seconds=0.01), "front_end"),
        (lambda config: config["front_end"].update(mels=16), "front_end"),
    ],
)
def test_invalid_config_is_rejected(export_copy, modify, message):
    edit_config(export_copy, modify)
    with pytest.raises(InputError, match=message):
        keras_sed.load(export_copy)


REPLACEMENT_VALUES = [
    None,
    True,
    "",
    "x",
    [],
    {},
    [[]],
    -1,
    0,
    1,
    3,
    0.5,
    1e-300,
    1e308,
    10**9,
    10**30,
]


@settings(max_examples=300)
@given(st.data())
def test_mutated_config_loads_or_raises_input_error_in_bounded_memory(
    export_directory, export_copy, data
):
    config = parent = json.loads((export_directory / "detector.json").read_text())
    key = data.draw(st.sampled_from([*config, *["front_end", "decoding"] * 8]))
    while isinstance(child := parent[key], dict | list) and child and data.draw(st.integers(0, 9)):
        keys = list(child) if isinstance(child, dict) else range(len(child))
        parent, key = child, data.draw(st.sampled_from(keys))
    parent[key] = data.draw(st.sampled_from(REPLACEMENT_VALUES))
    (export_copy / "detector.json").write_text(json.dumps(config))
    tracemalloc.start()
    try:
        events = keras_sed.load(export_copy).detect(np.ones(8000), 16_000)
        assert all(0 <= event.onset < event.offset <= 0.5 for event in events)
    except InputError as error:
        assert "detector.json" in str(error) or "model" in str(error)
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 1e8


def test_errors_name_damaged_and_missing_files(export_copy):
    (export_copy / "head.tflite").write_bytes((export_copy / "head.tflite").read_bytes()[:-1])
    with pytest.raises(InputError, match=r"head\.tflite has changed"):
        keras_sed.load(export_copy)
    (export_copy / "head.tflite").unlink()
    with pytest.raises(InputError, match=r"head\.tflite is missing"):
        keras_sed.load(export_copy)
    (export_copy / "detector.json").write_text("[" * 100_000)
    with pytest.raises(InputError, match="damaged"):
        keras_sed.load(export_copy)


def test_incorrect_runtime_fails_the_self_test(export_copy, monkeypatch):
    monkeypatch.setattr("scipy.fft.rfft", lambda frames, size, axis: frames[: size // 2 + 1] + 0j)
    with pytest.raises(InputError, match="self-test"):
        keras_sed.load(export_copy)


def test_edited_thresholds_take_effect(export_copy, scenes):
    edit_config(export_copy, lambda config: config["decoding"].update(thresholds=[1, 0.5, 1]))
    assert {event.label for event in keras_sed.load(export_copy).detect(scenes / "audio")} == {
        "buzz"
    }


def test_save_replaces_only_a_model_and_only_with_overwrite(export_copy, model_directory, tmp_path):
    detector = keras_sed.load(export_copy)
    with pytest.raises(InputError, match="already exists"):
        detector.save(export_copy)
    detector.save(export_copy, overwrite=True)
    (export_copy / "notes.txt").write_text("mine")
    original_files = read_files(export_copy)
    with pytest.raises(InputError, match=r"notes\.txt"):
        detector.save(export_copy, overwrite=True)
    assert read_files(export_copy) == original_files
    with pytest.raises(InputError, match="trained model"):
        detector.save(shutil.copytree(model_directory, tmp_path / "trained"), overwrite=True)
