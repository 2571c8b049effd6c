from dataclasses import replace

import numpy as np
import pytest

from keras_sed import recipes
from keras_sed.audio import read_audio
from keras_sed.data import discovery
from keras_sed.data.clips import ClipSampler
from keras_sed.data.mixing_domains import scale_contrast
from keras_sed.events import Event, encode_frame_targets

SAMPLE_RATE = 16_000
CLEAN_BACKGROUND = {
    "synthetic_share": 0,
    "second_background_share": 0,
    "clutter_share": 0,
    "equaliser_db": 0,
}


def synthesize_tone(frequency_hz, seconds):
    return 0.3 * np.sin(
        2 * np.pi * frequency_hz * np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    )


def create_sampler(directory, name="compact", **settings):
    recipe = recipes.load(
        name, {"clip_frames": 128, "mixtures_per_epoch": 30} | CLEAN_BACKGROUND | settings
    )
    return ClipSampler(discovery.load_corpus([directory]), recipe, training=True)


def test_segments_cover_a_recording_with_their_targets_aligned(
    tmp_path, write_audio, write_table, small_recipe
):
    samples = np.zeros(6 * 16_000)
    samples[48_000:64_000] = 0.5
    write_audio("a.wav", samples)
    write_table(("a.wav", 3, 4, "on"), ("a.wav", 3.2, 3.5, "on"))
    sampler = ClipSampler(discovery.load_corpus([tmp_path]), small_recipe, training=True)
    segments = [sampler.get_example(index, 0) for index in range(len(sampler))]
    # 300 frames, in clips of 128 that start 64 apart.
    assert [clip.targets.mask.sum() for clip in segments] == [128, 128, 128, 108]
    assert [clip.targets.strong.sum() for clip in segments] == [0, 42, 50, 8]
    for clip in segments:
        np.testing.assert_array_equal(
            clip.signal.reshape(128, 320).mean(1) > 0.25, clip.targets.strong[:, 0]
        )


def test_subsampled_validation_keeps_rare_events(
    tmp_path, write_audio, write_table, small_recipe, monkeypatch
):
    write_audio("a.wav", 200.0)
    write_table(("a.wav", 100, 101, "rare"))
    monkeypatch.setattr("keras_sed.data.clips.MAX_VALIDATION_SEGMENTS", 4)
    sampler = ClipSampler(discovery.load_corpus([tmp_path]), small_recipe, training=False)
    assert len(sampler) == 4
    assert sum(sampler.get_example(index, 0).targets.strong.sum() for index in range(4)) == 50


@pytest.mark.parametrize("name", ["compact", "transfer"])
def test_mel_and_waveform_mixtures_have_the_same_event_level(tmp_path, write_audio, name):
    write_audio("events/beep/a.wav", np.pad(synthesize_tone(3000, 0.5), 4000))
    write_audio("backgrounds/a.wav", 5.0)
    no_speed_change = {"speed_octaves": 0, "stretch_octaves": 0, "event_to_background_db": 6}

    def compute_contrast_db(spectral):
        sampler = create_sampler(
            tmp_path, name, spectral=spectral, events_per_minute=60, **no_speed_change
        )
        clips = [sampler.get_example(index, 0) for index in range(30)]
        power = np.concatenate(
            [sampler.compute_mel_power(clip.signal)[clip.targets.present > 0] for clip in clips]
        )
        event_mask = (
            np.concatenate([clip.targets.strong[clip.targets.present > 0, 0] for clip in clips]) > 0
        )
        return 10 * np.log10((power[event_mask].mean(0) / np.median(power[~event_mask], 0)).max())

    assert compute_contrast_db(True) == pytest.approx(
        compute_contrast_db(False), abs=2.5 if name == "transfer" else 1
    )


def test_contrast_scales_only_the_decibels_above_the_noise():
    power = np.ones((100_000, 2), np.float32)
    power[0] = [3000, 2]
    scaled_power = scale_contrast(power, 0.5)
    np.testing.assert_allclose(scaled_power[0], [3 * 1000**0.5, 2], rtol=1e-3)
    np.testing.assert_array_equal(scaled_power[1:], 1)
    assert not scale_contrast(np.zeros((4, 2), np.float32), 1.4).any()


@pytest.mark.parametrize("setting", ["speed_octaves", "tempo_octaves"])
def test_targets_stay_aligned_under_speed_and_shift_augmentation(
    tmp_path, write_audio, write_table, setting
):
    samples = np.random.default_rng(0).normal(0, 1e-3, 12 * SAMPLE_RATE)
    for onset in (2.3, 5.0, 9.9):
        samples[round(onset * SAMPLE_RATE) :][: SAMPLE_RATE // 2] += synthesize_tone(2000, 0.5)
    write_audio("a.wav", samples)
    write_table(*(("a.wav", onset, onset + 0.5, "beep") for onset in (2.3, 5.0, 9.9)))
    sampler, event_frame_counts = create_sampler(tmp_path, **{setting: 0.5}), set()
    for index in range(len(sampler)):
        clip = sampler.get_example(index, index)
        loud_mask = clip.signal.max(1) > 30
        assert np.abs(loud_mask - clip.targets.strong[:, 0]).sum() <= 3
        event_frame_counts.add(clip.targets.strong.sum())
    assert len(sampler) >= 24
    assert len(event_frame_counts) > 5


def test_cached_chunks_concatenate_to_the_full_spectrogram(tmp_path, write_audio, write_table):
    write_audio("a.wav", 8.0)
    write_table(("a.wav", 1, 2, "dog"))
    (recording,) = discovery.load_corpus([tmp_path])
    sampler = create_sampler(tmp_path)
    expected_power = sampler._mel_power(
        sampler._audio_cache.read_samples(recording, 0, 8 * SAMPLE_RATE)
    )
    np.testing.assert_allclose(
        sampler._mel_domain._read_frames(recording, 1.0, 50, 400), expected_power[50:], 1e-4
    )


def test_sampler_reuses_caches_of_previous_sampler(tmp_path, write_audio, write_table, monkeypatch):
    write_audio("a.wav", 4.0)
    write_audio("b.wav", 3.0)
    write_table(("a.wav", 1, 2, "dog"), ("b.wav", 1, 2, "dog"))
    corpus = discovery.load_corpus([tmp_path])
    recipe = recipes.load("compact", {"clip_frames": 128, "mixtures_per_epoch": 30})

    def compute_signals(sampler):
        return [sampler.get_example(index, index).signal for index in range(len(sampler))]

    expected_signals = compute_signals(ClipSampler(corpus, recipe, training=True))
    previous = ClipSampler(replace(corpus, recordings=corpus.recordings[:1]), recipe, training=True)
    compute_signals(previous)
    decoded_paths = []

    def record_read(path, *arguments, **options):
        decoded_paths.append(path)
        return read_audio(path, *arguments, **options)

    monkeypatch.setattr("keras_sed.data.audio_cache.read_audio", record_read)
    sampler = ClipSampler(corpus, recipe, training=True, previous=previous)
    np.testing.assert_array_equal(compute_signals(sampler), expected_signals)
    assert decoded_paths == [corpus.recordings[1].path]


@pytest.mark.parametrize(("onset", "frames"), [(0.501, "11110011110"), (0.5, "11111111110")])
def test_gap_shorter_than_a_frame_separates_the_targets_of_two_events(onset, frames):
    events = [Event(onset, 1.0, "a"), Event(0, 0.5, "a")]
    assert encode_frame_targets(events, "a", frame_count=11, hop_seconds=0.1)[:, 0].tolist() == [
        *map(int, frames)
    ]
