import numpy as np
import pytest

import keras_sed
from keras_sed import recipes
from keras_sed.data.clips import ClipSampler
from keras_sed.data.discovery import load_corpus
from keras_sed.data.reviews import add_implied_negatives, list_training_only_reviews
from keras_sed.labels.partial import compute_annotation_mask
from keras_sed.recipes.config import CLIP_KINDS

HEADER = "filename", "onset", "offset", "event_label", "status"


@pytest.fixture
def write_review(write_audio, write_table):
    def write_directory(*rows):
        for name in {row[0] for row in rows}:
            write_audio(f"site/{name}", 4.0)
        return write_table(*rows, header=HEADER, name="site/review.tsv").parent

    return write_directory


def test_a_confirmed_event_is_negative_in_its_margins_and_for_other_reviewed_classes(write_review):
    directory = write_review(
        ("a.wav", 1, 1.8, "owl", "confirmed"),
        ("a.wav", 3, 3.5, "dog", "rejected"),
        ("a.wav", 0, 0.5, "hum", "rejected"),
    )
    corpus = load_corpus([directory], known_classes=["owl", "dog", "hum", "cat"])
    (recording,) = add_implied_negatives(corpus, 0.1, sustained_classes=["hum"]).recordings
    mask = compute_annotation_mask(
        recording.checked, corpus.classes, frame_count=40, hop_seconds=0.1
    )
    frames = {
        label: np.flatnonzero(row).tolist()
        for label, row in zip(corpus.classes, mask.T, strict=True)
    }
    assert frames == {
        "owl": [*range(8, 20)],
        "dog": [*range(8, 20), *range(30, 35)],
        "hum": [*range(5)],
        "cat": [],
    }


def test_marks_validate_only_classes_without_other_labels(write_review):
    directory = write_review(
        ("a.wav", 1, 2, "owl", "confirmed"), ("b.wav", 1, 2, "dog", "confirmed")
    )
    recordings = list_training_only_reviews(load_corpus([directory]), base_classes=["dog"])
    assert [recording.path.name for recording in recordings] == ["b.wav"]


def test_with_a_soundbank_marks_only_train_and_rejections_are_not_upweighted(
    write_review, soundbank
):
    statuses = ["confirmed", "rejected"] * 5
    directory = write_review(
        *((f"{index}.wav", 1, 2, "beep", status) for index, status in enumerate(statuses))
    )
    recipe = recipes.load("compact", {"mixtures_per_epoch": 300})
    data = keras_sed.data.load([soundbank, directory], recipe=recipe)
    assert (len(data.training_files.recordings), data.validation_files.recordings) == (10, ())
    sampler = ClipSampler(data.training_files, data.recipe, training=True)
    assert set(sampler.kinds) == {CLIP_KINDS.index("strong")}
    assert len(sampler) == pytest.approx(400, abs=15)
