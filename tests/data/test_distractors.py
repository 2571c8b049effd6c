import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_sed import recipes
from keras_sed.data import discovery
from keras_sed.data.clips import ClipSampler
from keras_sed.data.distractors import SAMPLE_RATE, generate_distractor

PLAIN_SETTINGS = {"clip_frames": 128, "distractors_per_clip": 0, "low_pass_share": 0}


def create_clips(directory, *, training=True, **overrides):
    recipe = recipes.load("compact", PLAIN_SETTINGS | overrides)
    sampler = ClipSampler(discovery.load_corpus([directory]), recipe, training=training)
    return [sampler.get_example(len(sampler) - 1 - index, 0) for index in range(20)]


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_distractor_is_finite_and_normalized(seed):
    samples = generate_distractor(np.random.default_rng(seed))
    assert 0.5 <= len(samples) / SAMPLE_RATE <= 5.2
    assert np.abs(samples).max() == 1


def test_distractors_add_power_between_events_and_no_label(soundbank):
    clips, changed_count = create_clips(soundbank, distractors_per_clip=8), 0
    for plain, clip in zip(create_clips(soundbank), clips, strict=True):
        np.testing.assert_array_equal(clip.targets.strong, plain.targets.strong)
        is_event = clip.targets.strong.max(1) == 1
        np.testing.assert_array_equal(clip.signal[is_event], plain.signal[is_event])
        assert (clip.signal >= plain.signal).all()
        changed_count += (clip.signal > plain.signal).any()
    assert changed_count >= 18


@pytest.mark.parametrize(("frequency_hz", "is_filtered"), [(500, True), (7400, False)])
def test_low_pass_removes_the_upper_bands_unless_they_hold_an_event(
    tmp_path, write_audio, frequency_hz, is_filtered
):
    tone = np.sin(2 * np.pi * frequency_hz * np.arange(8000) / 16_000) * np.hanning(8000)
    write_audio("events/tone/a.wav", tone / 2, 16_000)
    write_audio("backgrounds/a.wav", np.random.default_rng(0).normal(0, 0.1, 64_000), 16_000)
    overrides = {"speed_octaves": 0, "synthetic_share": 0}
    pairs = zip(
        create_clips(tmp_path, **overrides),
        create_clips(tmp_path, low_pass_share=1, **overrides),
        strict=True,
    )
    signals = np.array([(a.signal, b.signal) for a, b in pairs if a.targets.weak.any()])
    np.testing.assert_array_equal(signals[:, 1, :, :38], signals[:, 0, :, :38])
    top_band_ratios = signals[:, 1, :, -1].sum(1) / signals[:, 0, :, -1].sum(1)
    np.testing.assert_allclose(top_band_ratios, 0 if is_filtered else 1, atol=1e-6)


def test_validation_mixtures_are_not_augmented(soundbank):
    plain_clips = create_clips(soundbank, training=False)
    clips = create_clips(soundbank, training=False, distractors_per_clip=8, low_pass_share=1)
    for plain, clip in zip(plain_clips, clips, strict=True):
        np.testing.assert_array_equal(clip.signal, plain.signal)
