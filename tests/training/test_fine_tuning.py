"""Fine-tuning on review marks, new classes and negative audio."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import keras_sed
from keras_sed import Event, EventTable, InputError, models, recipes
from keras_sed.data import discovery
from keras_sed.data.clips import ClipSampler
from keras_sed.data.provenance import TrainingRecord
from keras_sed.inference.calibration_set import CalibrationSet, TargetArrays
from keras_sed.models.distillation import Distillation
from keras_sed.training import fine_tuning

HEADER = ("filename", "onset", "offset", "event_label", "score", "Status")


def test_rejection_is_negative_only_for_its_class_and_span(tmp_path, write_audio, write_table):
    write_audio("a.wav", 10.0)
    write_audio("b.wav")
    marks = [(1, 2, "owl", "confirmed"), (3, 4, "owl", "Rejected"), (5, 6, "fox", "confirmed")]
    rows = [("a.wav", *mark[:3], 0.9, mark[3]) for mark in (*marks, (7, 8, "fox", ""))]
    path = write_table(*rows, ("b.wav", 0, 1, "owl", 0.9, "unreviewed"), header=HEADER)
    corpus = discovery.load_corpus([tmp_path])
    assert [len(part) for part in (corpus.recordings, corpus.unlabelled)] == [1, 1]
    recipe = recipes.load("crnn", {"sample_rate": 16_000, "clip_frames": 500})
    clip = ClipSampler(corpus, recipe, training=False).get_example(0, 0)
    frame_seconds = np.arange(500) // 50
    np.testing.assert_array_equal(
        clip.targets.mask.T, [frame_seconds == 5, np.isin(frame_seconds, [1, 3])]
    )
    np.testing.assert_array_equal(clip.targets.strong.T, [frame_seconds == 5, frame_seconds == 1])

    assert [event.onset for event in keras_sed.labels.read(path)] == [1, 5]
    detections = [
        Event(onset, onset + 1, name, filename="a.wav")
        for onset in (1, 3, 7)
        for name in ("owl", "fox")
    ]
    for reference in (path, keras_sed.labels.read(path)):
        scores = keras_sed.evaluate(reference, EventTable(detections)).event.micro
        assert (scores.references, scores.detections, scores.matches) == (2, 2, 1)


def test_review_merges_with_other_labels_and_reports_conflicts(tmp_path, write_audio, write_table):
    write_audio("a.wav", 10.0)
    write_audio("b.wav", 10.0)
    write_table(("a.wav", 1, 2, "owl"))
    write_table(("b.wav", "fox"), header=("filename", "event_labels"), name="w.tsv")
    rows = [("a.wav", 1.1, 2.1, "owl", "", "confirmed"), ("b.wav", 1, 2, "bat", "", "confirmed")]
    write_table(*rows, header=HEADER, name="review.tsv")
    assert discovery.load_corpus([tmp_path]).count_events() == {"owl": 1, "fox": 1, "bat": 1}
    inherited_corpus = discovery.load_corpus(
        [tmp_path], recipes.Reading(classes=("owl",)), known_classes=["owl"]
    )
    assert inherited_corpus.classes == ("owl", "bat")
    write_table(("a.wav", 1, 2, "owl", "", "rejected"), header=HEADER, name="review.tsv")
    with pytest.raises(InputError, match=r"labels\.tsv, row 2: a review rejects this owl"):
        discovery.load_corpus([tmp_path])


def test_status_column_needs_a_review_value_to_count_as_a_review(write_table):
    rows = [("a.wav", 1, 2, "owl", "", "endangered")]
    assert len(keras_sed.labels.read(write_table(*rows, header=HEADER))) == 1
    with pytest.raises(InputError, match="row 2: status 'endangered' is neither"):
        keras_sed.labels.read(
            write_table(*rows, ("a.wav", 3, 4, "owl", "", "wrong"), header=HEADER)
        )


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("compact", "adamd")],
)
def test_new_classes_do_not_change_base_class_scores(get_model, name):
    base_model = fine_tuning.load_base_model(get_model(name))
    recipe = fine_tuning.derive_recipe(base_model, {})
    model = models.build(recipe, [*base_model.classes, "owl", "fox"])
    fine_tuning.copy_base_weights(model, base_model)
    log_mels = np.random.default_rng(0).normal(size=(1, 16, recipe.features.bands)).astype("f")
    base_scores, new_scores = (
        network(log_mels)["strong"] for network in (base_model.scorer.model, model)
    )
    np.testing.assert_allclose(new_scores[..., :3], base_scores, atol=1e-6)


@pytest.mark.slow
@pytest.mark.xdist_group("compact")
def test_rejections_alone_suppress_false_alarms_and_keep_other_classes(
    get_model, scenes, write_audio, write_table, tmp_path
):
    times = np.arange(40 * 16_000) / 16_000
    whine = np.sin(2 * np.pi * 1200 * times + 4 * np.sin(2 * np.pi * 30 * times)) * (times % 4 > 3)
    path = write_audio(
        "site/a.wav", 0.1 * whine + np.random.default_rng(0).normal(0, 0.01, len(times))
    )
    base_model = keras_sed.load(get_model("compact"))
    false_alarms = base_model.detect(path)
    assert len(false_alarms) >= 8
    rows = [(*row, "rejected") for row in false_alarms.rows()]
    write_table(*rows, header=HEADER, name="site/review.tsv")
    options = {"epochs": 1, "mixtures_per_epoch": 640, "verbose": False}
    fine_tuned = keras_sed.train(tmp_path / "site", from_model=base_model, **options)
    rejected_labels = {event.label for event in false_alarms}
    assert (
        sum(event.label in rejected_labels for event in fine_tuned.detect(path))
        <= len(false_alarms) / 4
    )
    base_targets, new_targets = (
        detector.files.load_arrays("examples.npz")["strong"]
        for detector in (base_model, fine_tuned)
    )
    np.testing.assert_array_equal(new_targets[: len(base_targets)], base_targets)
    assert fine_tuned.description.decoding == base_model.description.decoding
    assert (
        keras_sed.evaluate(scenes / "labels.tsv", fine_tuned, audio=scenes).segment.micro.f1 > 0.8
    )


def test_distillation_fills_only_the_unknown_frames_of_untagged_base_classes():
    base_scores = np.float32([[[0.2, 0.9], [0.7, 0.4]]])
    distillation = Distillation(lambda *_, **__: {"strong": tf.constant(base_scores)})
    batch_targets = {
        "strong": np.zeros((1, 2, 3)),
        "mask": np.float32([[[1, 0, 0], [0, 0, 0]]]),
        "weak": np.float32([[0, 1, 0]]),
        "present": np.ones((1, 2)),
        "distill": np.float32([[1, 1, 0]]),
    }
    targets = distillation.add_soft_targets(None, batch_targets, tf.zeros((1, 2, 3)))
    np.testing.assert_allclose(targets["strong"], [[[0, 0, 0], [0.7, 0, 0]]])
    np.testing.assert_array_equal(targets["mask"], [[[1, 0, 0], [1, 0, 0]]])
    np.testing.assert_array_equal(targets["weak"], [[1, 1, 0]])


def test_replay_shifts_both_views_alike_and_keeps_them_apart():
    mel_count = 16
    view = np.arange(mel_count, dtype=np.float32)
    log_mels = tf.constant(np.tile(np.r_[view, view + 100], (3, 8, 1)))
    tf.random.set_seed(0)
    clips = fine_tuning._sample_replay(log_mels, tf.constant(64), mel_count).numpy()
    first_views, second_views = np.split(clips, 2, axis=2)
    np.testing.assert_array_equal(second_views, first_views + 100)
    assert set(first_views[..., 8].ravel()) == {4, 6, 8, 10, 12}


def test_stored_clips_keep_every_class_through_repeated_fine_tuning():
    def make_calibration_set(class_count):
        weak = np.tile(np.arange(class_count) == class_count - 1, (320, 1))
        targets = TargetArrays(
            strong=weak[:, None], mask=weak[:, None], weak=weak, present=np.ones((320, 1), bool)
        )
        log_mels = np.zeros((320, 1, 1))
        return CalibrationSet(
            ranging=log_mels[:32],
            log_mels=log_mels,
            scores=weak[:, None],
            event_seconds=np.ones(class_count),
            targets=targets,
        )

    calibration_set = make_calibration_set(1)
    for class_count in (2, 3, 4):
        base_model = SimpleNamespace(calibration_set=calibration_set)
        calibration_set = fine_tuning.merge_calibration_sets(
            base_model, make_calibration_set(class_count)
        )
    assert calibration_set.targets.weak.sum(0).tolist() == [80, 80, 80, 80]


@pytest.mark.xdist_group("compact")
def test_channel_is_inherited_unless_given(get_model):
    base_model = fine_tuning.load_base_model(get_model("compact"))
    record = base_model.description.recipe | {"reading": {"channel": 2}}
    base_model = replace(base_model, description=replace(base_model.description, recipe=record))
    assert fine_tuning.derive_recipe(base_model, {}).reading.channel == 2
    assert fine_tuning.derive_recipe(base_model, {"channel": 1}).reading.channel == 1


@pytest.mark.slow
@pytest.mark.xdist_group("compact")
def test_new_class_is_learnt_and_base_classes_are_kept_and_measured(
    get_model, scenes, soundbank, write_audio, tmp_path, capsys
):
    rng = np.random.default_rng(0)
    for index in range(10):
        samples = rng.normal(0, 0.1, rng.integers(5000, 9000))
        write_audio(
            f"new/events/rattle/{index}.wav", samples * (np.arange(len(samples)) % 640 < 320)
        )
    shutil.copytree(soundbank / "backgrounds", tmp_path / "new/backgrounds")
    base_model = keras_sed.load(get_model("compact"))
    fine_tuned = keras_sed.train(
        tmp_path / "new", from_model=base_model, epochs=1, mixtures_per_epoch=960
    )

    assert fine_tuned.validation.segment.classes["rattle"].f1 > 0.8
    base_metrics, new_metrics = (
        keras_sed.evaluate(scenes / "labels.tsv", detector, audio=scenes).segment.classes
        for detector in (base_model, fine_tuned)
    )
    assert all(new_metrics[label].f1 > base_metrics[label].f1 - 0.1 for label in base_model.classes)
    assert (
        fine_tuned.description.decoding.thresholds[:3] == base_model.description.decoding.thresholds
    )

    rows = json.loads(fine_tuned.files["retention.json"])
    assert [(row["label"], row["source"]) for row in rows] == [
        (label, "stored clips") for label in base_model.classes
    ]
    assert all(row["reference_count"] > 0 and row["f1_after"] > 0.5 for row in rows)
    stdout = capsys.readouterr().out
    assert "F1 before" in stdout
    assert "before refitting" not in stdout
    assert fine_tuned.description.refitted  # It trained on the stored clips of the base model.
    assert "before refitting" not in fine_tuned.description.format_validation()
    assert recipes.from_table(fine_tuned.description.recipe).name == "compact"

    base_record, record = (
        TrainingRecord.from_files(detector.files) for detector in (base_model, fine_tuned)
    )
    assert record.trained == record.trained | base_record.trained | base_record.validated


@pytest.mark.slow
@pytest.mark.xdist_group("compact")
def test_negative_audio_alone_fine_tunes(run_cli, get_model, write_audio, tmp_path):
    write_audio("quiet/a.wav", 20.0)
    options = "--negative", tmp_path / "quiet", "--epochs", 1, "--set", "mixtures_per_epoch=64"
    status, stdout, stderr = run_cli(
        "train", "--from", get_model("compact"), "--out", tmp_path / "m", *options
    )
    assert status == 0, stderr
    assert [line.split()[0] for line in stdout.splitlines()[2:5]] == ["beep", "buzz", "chirp"]
    base_model, fine_tuned = keras_sed.load(get_model("compact")), keras_sed.load(tmp_path / "m")
    assert (fine_tuned.validation, fine_tuned.description.decoding) == (
        None,
        base_model.description.decoding,
    )


@pytest.mark.xdist_group("compact")
@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("edge", "", "already an export"),
        ("model", "--recipe live", "--from or --recipe"),
        ("model", "--set width=8", "cannot change the base model's features or network"),
    ],
)
def test_invalid_fine_tuning_arguments_are_rejected(
    run_cli, get_model, soundbank, tmp_path, kind, options, message
):
    arguments = (
        soundbank,
        "--from",
        get_model("compact", kind),
        "--out",
        tmp_path / "m",
        *options.split(),
    )
    status, _, stderr = run_cli("train", *arguments)
    assert (status, message in stderr) == (1, True)
