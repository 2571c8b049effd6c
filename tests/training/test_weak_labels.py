"""Training on weak labels and unlabelled audio, from the files to the export."""

import json
import shutil

import numpy as np
import pytest
import soundfile
from ai_edge_litert.interpreter import Interpreter

import keras_sed
from keras_sed import Event, EventTable, labels
from keras_sed.labels.writers import format_delimited_rows

CLIP_SECONDS = 2.56


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory, soundbank, small_glu):
    """Short mixtures of two sets of sounds: `train` with tags alone, `validation` with times."""
    directory = tmp_path_factory.mktemp("weak")
    for part, count in (("train", 300), ("validation", 40)):
        keras_sed.data.mix(
            soundbank,
            directory / part,
            count=count,
            seconds=CLIP_SECONDS,
            part=part,
            recipe=small_glu,
        )
    table = directory / "train" / "labels.tsv"
    tags = [
        (filename, ",".join(event.label for event in events))
        for filename, events in labels.read(table).by_file().items()
    ]
    table.write_text(format_delimited_rows([("filename", "event_labels"), *tags]))
    return directory


@pytest.fixture(scope="module")
def detector(dataset_directory, small_glu):
    return keras_sed.train(dataset_directory / "train", recipe=small_glu, epochs=15, verbose=False)


def assert_f1_exceeds_whole_clip_baseline(detector, directory):
    references = labels.read(directory / "labels.tsv")
    events = (event for event in references if event.label in detector.classes)
    references = EventTable(events, references.filenames)
    whole_clip_events = EventTable(
        {Event(0, CLIP_SECONDS, event.label, None, event.filename) for event in references}
    )
    baseline_f1 = keras_sed.evaluate(
        references, whole_clip_events, protocol="dcase2019"
    ).event.macro.f1
    assert (
        keras_sed.evaluate(references, detector, audio=directory).event.macro.f1
        > baseline_f1 + 0.35
    )


@pytest.mark.slow
def test_default_recipe_learns_event_times_from_tags(dataset_directory):
    detector = keras_sed.train(dataset_directory / "train", epochs=1, verbose=False)
    assert detector.description.front_end.clip_frames == 128
    assert_f1_exceeds_whole_clip_baseline(detector, dataset_directory / "validation")


@pytest.mark.slow
def test_glu_crnn_learns_event_times_from_tags(detector, dataset_directory):
    assert_f1_exceeds_whole_clip_baseline(detector, dataset_directory / "validation")
    assert detector.validation is None
    assert min(detector.description.tag_f1.values()) > 0.8
    assert "Times were not scored" in detector.description.format_validation()


@pytest.mark.slow
def test_single_class_is_localized_by_attention_and_selected_by_tag_f1(
    dataset_directory, small_glu, capsys
):
    settings = {"classes": ["chirp"], "activity_detection": False, "thresholds": "default"}
    detector = keras_sed.train(dataset_directory / "train", recipe=small_glu, epochs=15, **settings)
    assert_f1_exceeds_whole_clip_baseline(detector, dataset_directory / "validation")
    lines = capsys.readouterr().err.split("val_tag_f1 ")[1:]
    best_f1 = max(float(line[:5]) for line in lines)
    assert detector.description.tag_f1["chirp"] == pytest.approx(best_f1, abs=1e-3)


@pytest.mark.slow
def test_keras_and_int8_tags_agree_and_exclude_padding(
    detector, dataset_directory, tmp_path, run_cli
):
    keras_sed.export.to_tflite(detector, tmp_path / "edge")
    int8_detector, directory = keras_sed.load(tmp_path / "edge"), dataset_directory / "validation"
    status, *_ = run_cli(
        "detect", tmp_path / "edge", directory / "audio", "--tags", "--out", tmp_path / "t"
    )
    detected_tags, references = (
        labels.read_weak(tmp_path / "t"),
        labels.read(directory / "labels.tsv").by_file(),
    )
    assert status == 0
    assert (
        np.mean(
            [
                set(detected_tags[filename]) == {event.label for event in events}
                for filename, events in references.items()
            ]
        )
        > 0.85
    )

    encoder = Interpreter(str(tmp_path / "edge" / "encoder.tflite"))
    assert {tensor["dtype"] for tensor in encoder.get_tensor_details()} == {np.int8, np.int32}
    ops = {op["op_name"] for op in encoder._get_ops_details()}
    assert ops == {"CONV_2D", "DEPTHWISE_CONV_2D", "LOGISTIC", "MUL", "RESHAPE"}

    samples, sample_rate = soundfile.read(
        directory / "audio" / next(iter(references)), 16_000, dtype="float32"
    )
    assert detector.description.short_window_frames == 16
    window = np.pad(samples, (0, 64 * 320 - len(samples)))[None]  # The next multiple of 16 frames.
    outputs = detector.scorer.model(detector.scorer.front_end(window))
    weights = np.exp(outputs["attention"][0, :50, 0])
    expected = np.average(outputs["strong"][0, :50], axis=0, weights=weights)
    for candidate, tolerance in ((detector, 1e-5), (int8_detector, 0.1)):
        np.testing.assert_allclose(
            candidate.tag_scores(samples, sample_rate), expected, atol=tolerance
        )
    assert int8_detector.tags(samples[:0], sample_rate) == {}


@pytest.mark.slow
def test_adamd_supports_spec_augment_mean_teacher_and_snapshots(
    dataset_directory, soundbank, small_recipe, capsys
):
    feature_settings = {"spec_augment": True, "mean_teacher": True, "median_filters": "tuned"}
    size_settings = {"scales": [1, 3], "gru_layers": 0, "mixtures_per_epoch": 800, "checkpoints": 2}
    size_settings |= {"unlabelled_parts": 2, "validation_mixtures": 48}
    detector = keras_sed.train(
        soundbank,
        unlabelled=dataset_directory / "train",
        recipe=small_recipe,
        epochs=3,
        **feature_settings,
        **size_settings,
    )
    assert "val_teacher_average_precision" in capsys.readouterr().err
    assert detector.validation.segment.micro.f1 > 0.7
    assert len(detector.description.recipe["model"]["members"]) == 2
    assert all(width > 1 for width in detector.description.decoding.median_frames)


@pytest.mark.slow
def test_desed_download_trains_and_evaluates_from_the_command_line(real_data, tmp_path, run_cli):
    root, table_directory = tmp_path / "dataset", real_data / "labels" / "desed"
    tables = {f"train/{path.stem}": path for path in table_directory.iterdir()}
    tables["validation/validation"] = real_data / "desed-scoring" / "validation.tsv"
    soundfile.write(tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, 10_200), 1000)
    for name, path in tables.items():
        (root / "metadata" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, root / "metadata" / f"{name}.tsv")
        audio = root / "audio" / name.replace("validation/", "")
        audio.mkdir(parents=True)
        files = dict.fromkeys(line.split("\t")[0] for line in path.read_text().splitlines()[1:])
        for file in list(files)[::8]:  # Downloads are always incomplete.
            (audio / file).hardlink_to(tmp_path / "a.wav")
    (tmp_path / "tiny.toml").write_text(
        'base = "glu_crnn_mean_teacher"\n'
        "[model]\nfilters = [2]\ntime_halvings = 1\ngru_layers = 0\n"
        "[features]\nsample_rate = 1000\nframe_seconds = 0.16\nhop_seconds = 0.16\n"
        "fft_samples = 256\nmels = 8\nclip_frames = 64\n"
    )
    options = "--recipe", tmp_path / "tiny.toml", "--epochs", 1, "--out", tmp_path / "model"
    status, _, stderr = run_cli("train", root, *options, "--skip-missing")
    assert status == 0
    assert "6 strong, 6 weak, 12 unlabelled" in stderr
    summaries = [line for line in stderr.splitlines() if " data: " in line]
    for kind, total in (("recordings with", 256), ("weakly", 198), ("unlabelled", 25)):
        counts = (line.split(f" {kind}")[0].split()[-1] for line in summaries if kind in line)
        assert sum(map(int, counts)) == total

    reference, audio = root / "metadata/validation/validation.tsv", root / "audio/validation"
    arguments = "evaluate", reference, tmp_path / "model", "--audio", audio, "--psds", "--json"
    assert "lacks 1022 of the reference's 1168 files" in run_cli(*arguments)[2]
    report = json.loads(run_cli(*arguments, "--skip-missing")[1])
    assert (report["files"], len(report["event"]["classes"])) == (146, 10)
    assert report["psds"].keys() == {"psds1", "psds2"}
