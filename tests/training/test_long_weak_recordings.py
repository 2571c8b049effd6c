"""A weak label holds for its recording, and not for each of that recording's clips."""

import numpy as np
import pytest
import tensorflow as tf

import keras_sed
from keras_sed import recipes
from keras_sed.calibration import clip_evaluation
from keras_sed.data import clips, discovery
from keras_sed.models import losses
from keras_sed.models.losses import Targets

SAMPLE_RATE = 8000
FEATURES = {"sample_rate": SAMPLE_RATE, "hop_seconds": 0.02, "clip_frames": 64, "mels": 16}
TONE_HZ = {"high": 2500, "low": 600}


def make_recording(seconds, label, onset, seed=0):
    """Return noise with one tone of 0.3 s at `onset`."""
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    tone = np.sin(2 * np.pi * TONE_HZ[label] * times) * (times >= onset) * (times < onset + 0.3)
    return 0.2 * tone + np.random.default_rng(seed).normal(0, 0.01, len(times))


def write_tagged_recordings(write_audio, recording_count, seconds):
    for index in range(recording_count):
        label = list(TONE_HZ)[index % 2]
        onset = np.random.default_rng(index).uniform(0, seconds - 0.3)
        write_audio(
            f"weak/{label}/{index}.wav", make_recording(seconds, label, onset, index), SAMPLE_RATE
        )


@pytest.mark.parametrize("peak_logit", [0, 12])
def test_tag_loss_of_a_bag_is_that_of_its_maximum_once_a_clip_holds_the_tag(peak_logit):
    logits = np.random.default_rng(0).normal(size=(3, 4, 1, 2)).astype(np.float32)
    logits[1, 2, 0, 0] = peak_logit
    logits = tf.constant(logits)
    tags = np.float32([[1, 0]])
    bag = {
        "weak": np.zeros((3, 2)),
        "mask": np.broadcast_to(1 - tags, (3, 4, 2)),
        "untimed": np.ones(3),
        "recording_id": np.full(3, 7),
        "recording_tags": tags.repeat(3, 0),
    }
    loss = losses.compute_tag_loss({"logits": logits}, Targets.from_batch(bag, logits[:, :, 0]))
    clip_scores = tf.sigmoid(logits).numpy().max((1, 2))
    tagged_score, untagged_score = clip_scores.max(0)
    every_clip_term = -(1 - tagged_score) * np.log(clip_scores[:, 0]).mean()
    expected = (every_clip_term - np.log(tagged_score) - np.log(1 - untagged_score)) / 2
    assert np.mean(loss) == pytest.approx(expected, rel=1e-5)
    assert (every_clip_term < 1e-4) == (peak_logit == 12)


def test_validation_scores_one_row_for_each_long_recording():
    scores = np.float32([0.1, 0.9, 0.3, 0.2, 0.4])[:, None, None].repeat(2, 2)
    tags = np.float32([[1, 0], [1, 0], [0, 1], [0, 1], [0, 0]])
    targets = Targets(
        strong=0 * scores,
        mask=1 - tags[:, None],
        weak=0 * tags,
        present=np.ones((5, 1), "f"),
        untimed=tags.max(1),
        recording_id=np.float32([2, 2, 1, 1, 0]),
        recording_tags=tags,
    )
    tag_scores, is_tagged = clip_evaluation.collect_tags({"strong": scores}, targets, "ab")["a"]
    assert tag_scores.tolist() == pytest.approx([0.9, 0.3, 0.4])
    assert is_tagged.tolist() == [True, False, False]


def test_batches_hold_whole_bags_and_no_clip_gets_the_tags(write_audio, tmp_path):
    write_tagged_recordings(write_audio, recording_count=10, seconds=4)
    data = keras_sed.data.load(weak=tmp_path / "weak", mixtures_per_epoch=32, **FEATURES)
    for dataset in (data.train, data.validation):
        for _, targets in dataset.as_numpy_iterator():
            in_bag = targets["recording_id"] > 0
            # 4 s in clips of 1.28 s, every 0.96 s.
            assert set(np.unique(targets["recording_id"][in_bag], return_counts=True)[1]) == {4}
            assert not targets["weak"].any()
            assert not targets["strong"].any()
            known_classes = targets["mask"].max(1)
            np.testing.assert_array_equal(known_classes, 1 - targets["recording_tags"])


@pytest.mark.parametrize(("seconds", "onset"), [(4, 0), (4, 1.1), (4, 3.7), (60, 41)])
def test_every_augmented_bag_contains_the_event(write_audio, tmp_path, seconds, onset):
    write_audio("weak/high/a.wav", make_recording(seconds, "high", onset), SAMPLE_RATE)
    recipe = recipes.load("compact", FEATURES | {"synthetic_share": 0, "equaliser_db": 0})
    sampler = clips.ClipSampler(
        discovery.load_corpus(discovery.collect_sources(weak=tmp_path / "weak")),
        recipe,
        training=True,
    )
    bag = sampler.get_bag(0)
    assert 1 < len(bag) <= clips.MAX_BAG_CLIPS
    for draw_index in range(20):
        powers = np.stack([sampler.get_example(index, draw_index).signal.sum(1) for index in bag])
        loud_frame_counts = (powers > 20 * np.median(powers)).sum(1)
        assert loud_frame_counts.sum() >= 12  # Of the tone's 15 frames, at up to 1.23 times speed.


@pytest.mark.slow
def test_long_recordings_train_event_times(write_audio, tmp_path):
    write_tagged_recordings(write_audio, recording_count=16, seconds=8)
    network_settings = {"filters": [8, 8], "width": 16, "gru_units": 8, "mixtures_per_epoch": 4800}
    detector = keras_sed.train(
        weak=tmp_path / "weak", epochs=1, verbose=False, **FEATURES, **network_settings
    )
    assert detector.description.tag_f1 == {"high": 1, "low": 1}
    for index, label in enumerate(detector.classes):
        scores = detector.scores(make_recording(8, label, 5, seed=99), SAMPLE_RATE)[:, index]
        assert scores[245:270].max() > 0.8
        assert np.delete(scores, np.s_[220:300]).max() < 0.3
