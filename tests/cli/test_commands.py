import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import keras_sed
from keras_sed.cli.commands import COMMANDS, app


@pytest.mark.slow
def test_mix_train_export_detect_and_evaluate(run_cli, soundbank, tmp_path):
    (tmp_path / "tiny.toml").write_text(
        'base = "crnn"\n[features]\nsample_rate = 16000\nmels = 32\nclip_frames = 100\n'
        "[model]\nchannels = 8\nfrequency_pooling = [2, 2]\ngru_units = 16\ngru_layers = 1\n"
    )
    for part, count in (("train", 40), ("validation", 6)):
        options = f"--count {count} --seconds 10 --part {part} --set events_per_minute=30".split()
        assert run_cli("mix", soundbank, "--out", tmp_path / part, *options)[0] == 0

    options = ["--epochs", 8, "--set", "batch_size=8", "--set", "learning_rate=0.01"]
    model, edge_model, events = tmp_path / "model", tmp_path / "edge", tmp_path / "events.tsv"
    status, stdout, stderr = run_cli(
        "train", tmp_path / "train", "--recipe", tmp_path / "tiny.toml", "--out", model, *options
    )
    assert status == 0
    assert all(word in stdout for word in ("beep", "buzz", "chirp", "(macro)", "dcase2017"))
    assert all(
        word in stderr for word in ("Training on the", "Epoch 8", "left", "taken as complete")
    )

    status, stdout, _ = run_cli("export", model, "--to", "tflite", "--out", edge_model)
    assert status == 0
    assert all(word in stdout for word in ("encoder.tflite", "kB", "Keras F1", "int8 F1"))

    assert run_cli("detect", edge_model, tmp_path / "validation", "--out", events)[:2] == (0, "")
    _, stdout, _ = run_cli("evaluate", tmp_path / "validation" / "labels.tsv", events, "--json")
    report = json.loads(stdout)
    assert report["segment"]["micro"]["f1"] > 0.8
    for scores in (report["event"], report["segment"]):
        for metrics in (scores["macro"], scores["micro"], *scores["classes"].values()):
            assert {"f1", "precision", "recall", "error_rate"} <= metrics.keys()


@pytest.mark.parametrize("model", ["model_directory", "export_directory"])
def test_detect_prints_only_its_table_and_skips_an_unreadable_file(
    model, request, scenes, tmp_path, write_audio
):
    shutil.copy(scenes / "audio" / "mixture_1.wav", tmp_path / "c.wav")
    write_audio("a/quiet.wav", [0.0] * 100)
    (tmp_path / "b.wav").write_text("not audio")
    model_directory = request.getfixturevalue(model)
    arguments = [sys.executable, "-m", "keras_sed", "detect", model_directory, tmp_path]
    result = subprocess.run(arguments, capture_output=True, text=True)

    assert result.returncode == 1
    skip_message, summary = result.stderr.splitlines()
    assert "b.wav: cannot be read as audio" in skip_message
    assert summary == "Error: 1 of 3 files could not be read"
    header, empty_row, *rows = result.stdout.splitlines()
    assert (header, empty_row) == (
        "filename\tonset\toffset\tevent_label\tscore",
        "a/quiet.wav\t\t\t\t",
    )
    assert len(rows) == len(keras_sed.load(model_directory).detect(tmp_path / "c.wav")) > 0


@pytest.mark.parametrize(
    ("arguments", "expected_status", "message"),
    [
        ("train nowhere --out new", 1, "nowhere: no such directory"),
        ("check labels.tsv", 1, "labels.tsv is a file, and must be a directory"),
        ("train . --out existing", 1, "existing already exists"),
        ("train . --out existing --overwrite", 1, "more than a model"),
        ("train . --out new", 1, "row 2: offset 1.0 is before onset 2.0"),
        ("train . --out new --recipe adamd --set alfa=1", 1, "Did you mean alpha"),
        (
            "train . --out new --recipe adamd --set alpha=high",
            1,
            "alpha: Input should be a valid number",
        ),
        ("train . --out new --set alpha", 2, "KEY=VALUE"),
        ("train . --out new --recipe best", 1, "unknown recipe"),
        ("train . --out new --minutes 1 --epochs 1", 2, "not both"),
        ("train --out new", 2, "give DATA"),
        ("train --table labels.tsv --out new", 2, "TABLE=DIR"),
        ("train --table gone.tsv=. --out new", 1, "gone.tsv: no such table"),
        ("train --table labels.tsv=existing --out new", 1, "row 2: offset 1.0"),
        ("train . --out new --pretrained gone.tflite", 1, "gone.tflite does not exist"),
        ("train . --out new --pretrained a.wav", 1, "a.wav is not a TFLite model"),
        ("train . --out new --pretrained a.wav --recipe transfer", 1, "is not the yamnet.tflite"),
        ("train . --out new --set pretrained=a.wav", 1, "a.wav is not the yamnet.tflite"),
        ("train . --out new --set pretrained=a.wav --recipe live", 1, "no setting"),
        ("calibrate existing --out new", 2, "give DATA"),
        ("calibrate existing . --out new", 1, "not a model directory"),
        ("detect existing a.wav --threshold 2", 2, "threshold"),
        ("ensemble existing existing --out new", 1, "not a model directory"),
        ("detect existing a.wav", 1, "not a model directory"),
        ("detect existing b.wav", 1, "no such file"),
        ("detect existing a.wav --out labels.tsv", 1, "already exists"),
        ("export existing --to tflite --out new", 1, "not a model directory"),
        ("export http://me:secret@host/a --to tflite --out new", 1, "the model is a URL. Only"),
        ("export existing --to onnx --out new", 2, "tflite"),
        ("evaluate gone.tsv labels.tsv", 1, "gone.tsv: No such file"),
        ("evaluate labels.tsv labels.tsv --collar 0", 1, "collar_seconds"),
        ("mix . --out existing --count 1", 1, "already exists"),
        ("demo --out existing", 1, "already exists"),
    ],
)
def test_invalid_arguments_give_an_error_and_change_no_files(
    run_cli, write_audio, write_table, tmp_path, monkeypatch, arguments, expected_status, message
):
    write_audio("a.wav")
    write_audio("existing/mine.wav")
    write_table(("a.wav", 2, 1, "dog"))
    monkeypatch.chdir(tmp_path)

    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    files_before = read_files()
    status, stdout, stderr = run_cli(*arguments.split())
    assert (status, stdout) == (expected_status, "")
    assert message in stderr
    assert "secret" not in stderr
    assert read_files() == files_before


def test_wrong_directory_or_argument_order_is_explained(run_cli, soundbank, scenes, tmp_path):
    model = Path(__file__).parents[1] / "stored/format-1/edge"
    limit_options = "--max-false-alarms-per-hour", 1, "--out", tmp_path / "strict"
    swapped_arguments = "evaluate", tmp_path / "events.tsv", scenes / "labels.tsv"
    for arguments, expected_status, message in (
        (("calibrate", model, scenes / "audio", *limit_options), 1, "seem to be"),
        (("check", scenes / "audio"), 1, "labels.tsv. Give"),
        (("check", soundbank / "events"), 1, "is a part of a soundbank"),
        (("detect", scenes, model), 2, "the model comes first"),
        (("detect", model, scenes / "audio", "--out", tmp_path / "events.tsv"), 0, "Wrote"),
        (swapped_arguments, 1, "--trust-detections"),
        ((*swapped_arguments, "--trust-detections"), 0, "reference and estimate swapped"),
        (("train", soundbank, "--out", model), 1, "or pass --overwrite"),
        (("train", soundbank, "--out", "x", "--set", "gru_layers=1"), 1, "These have it: adamd"),
        (("train", soundbank, "--out", "x", "--epochs", 1, "--set", "minutes=1"), 2, "not both"),
    ):
        status, stdout, stderr = run_cli(*arguments)
        assert status == expected_status, stderr
        assert message in stdout + stderr


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_shows_no_python_types(run_cli, name):
    status, stdout, _ = run_cli(*name.split(), "--help")
    assert status == 0
    assert "Usage" in stdout
    assert not re.findall(r"<[a-z][^>]*>|\b(?:str|int|float|bool|Path|None)\b(?<!--float)", stdout)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_parameter_has_help_and_every_value_a_metavar(name):
    for parameter in typer.main.get_command(app).commands[name].params:
        assert parameter.help.endswith("."), parameter.name
        assert parameter.metavar or parameter.is_flag, parameter.name
