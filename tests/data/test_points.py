import numpy as np
import pytest

import keras_sed
from keras_sed import recipes
from keras_sed.data import discovery
from keras_sed.data.auto_config import configure_from_data
from keras_sed.data.clips import ClipSampler
from keras_sed.inference.calibration_set import TargetArrays


def make_rows(times, label="pulse"):
    return [("a.wav", time, time, label) for time in times]


def test_check_accepts_point_classes_beside_interval_classes(tmp_path, write_audio, write_table):
    write_audio("a.wav", 5.0)
    write_table(*make_rows([0, 1, 2]), ("a.wav", 3, 4, "song"))
    report = keras_sed.check(tmp_path)
    assert (report.errors, report.warnings) == ([], [])
    assert "Point classes, which have onsets only: pulse\n" in str(report)
    assert len(report.corpus.recordings[0].crop(0, 2).events) == 2


def test_stray_point_is_masked_and_stray_interval_becomes_its_onset(
    tmp_path, write_audio, write_table
):
    write_audio("a.wav", 10.0)
    songs = ("a.wav", 3, 3.5, "song"), ("a.wav", 4, 4.5, "song"), ("a.wav", 7, 7, "song")
    write_table(*make_rows([1, 2]), ("a.wav", 2.5, 2.6, "pulse"), *songs)
    report = keras_sed.check(tmp_path)
    interval_warning, point_warning = report.warnings
    assert "only their onsets are used" in interval_warning and "row 4" in interval_warning
    assert "is ignored" in point_warning and "row 7" in point_warning
    (recording,) = report.corpus.recordings
    spans = [(event.onset, event.offset) for event in recording.events]
    assert spans == [(1, 1), (2, 2), (2.5, 2.5), (3, 3.5), (4, 4.5)]
    assert (recording.checked[0].offset, recording.checked[1].onset) == (6.5, 7.5)


@pytest.mark.parametrize(
    ("spacing_seconds", "hop_seconds", "collar_seconds"), [(0.036, 0.00125, 0.009), (1, 0.02, 0.2)]
)
def test_hop_and_collar_follow_the_spacing_of_points(
    tmp_path, write_audio, write_table, spacing_seconds, hop_seconds, collar_seconds
):
    write_audio("a.wav", 5.0)
    write_table(*make_rows(spacing_seconds * np.arange(5)))
    recipe, _ = configure_from_data(recipes.load("compact"), discovery.load_corpus([tmp_path]))
    assert recipe.features.hop_seconds == hop_seconds
    assert recipe.calibration.collar_seconds == collar_seconds


def test_reviewed_points_give_known_frames_around_each_mark(tmp_path, write_audio, write_table):
    write_audio("a.wav", 2.0)
    marks = ("a.wav", 0.5, 0.5, "pulse", "confirmed"), ("a.wav", 1, 1, "pulse", "rejected")
    write_table(*marks, header=("filename", "onset", "offset", "event_label", "status"))
    sampler = ClipSampler(
        discovery.load_corpus([tmp_path]), recipes.load("compact"), training=False
    )
    targets = sampler.get_example(0, 0).targets
    assert np.flatnonzero(targets.strong).tolist() == [*range(21, 29)]
    assert np.flatnonzero(targets.mask).tolist() == [*range(21, 29), *range(46, 54)]


@pytest.mark.parametrize(
    ("recipe_name", "expected"),
    [
        ("compact", [(0.507, 0.507), (1.013, 1.295)]),
        ("adamd", [(0.5, 0.5), (1.02, 1.3)]),  # A paper's targets are whole frames.
    ],
)
def test_validation_targets_keep_times_below_the_hop(
    tmp_path, write_audio, write_table, recipe_name, expected
):
    write_audio("a.wav", 2.0)
    write_table(*make_rows([0.507]), ("a.wav", 1.013, 1.295, "song"))
    corpus = discovery.load_corpus([tmp_path])
    clip = ClipSampler(corpus, recipes.load(recipe_name), training=False).get_example(0, 0)
    assert clip.targets.weak.tolist() == [1, 1]
    arrays = {name: array[None] for name, array in clip.targets.to_dict().items()}
    (events,) = TargetArrays.from_arrays(arrays).decode_references(
        corpus.classes, 0.02, is_point=(True, False)
    )
    np.testing.assert_allclose(
        [(event.onset, event.offset) for event in events], expected, atol=5e-5
    )


def test_validation_data_must_have_the_same_kind_of_labels(tmp_path, write_audio, write_table):
    for directory, offset in (("train", 1), ("validation", 1.5)):
        write_audio(f"{directory}/a.wav", 2.0)
        write_table(("a.wav", 1, offset, "pulse"), name=f"{directory}/labels.tsv")
    with pytest.raises(keras_sed.InputError, match=r"(?s)the training data.*pulse has intervals"):
        keras_sed.data.load(tmp_path / "train", validation=tmp_path / "validation")
