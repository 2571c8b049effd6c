import logging

import numpy as np
import pytest
from scipy.signal import lfilter

from keras_sed import InputError, evaluate, recipes
from keras_sed.data import discovery
from keras_sed.data.auto_config import configure_from_data
from keras_sed.evaluation import protocols
from keras_sed.models import LogMel

RNG = np.random.default_rng(0)


def synthesize_tone(frequency_hz, seconds, sample_rate):
    times = np.arange(round(seconds * sample_rate)) / sample_rate
    return np.sin(2 * np.pi * frequency_hz * times) * np.hanning(len(times)) ** 0.2


def choose_recipe(directory, name="compact", **settings):
    return configure_from_data(recipes.load(name, settings), discovery.load_corpus([directory]))[0]


@pytest.fixture
def bat_directory(tmp_path, write_audio, write_table):
    """Calls of 6 ms at 45 kHz, under wind that is far louder."""
    sample_rate, onsets = 192_000, np.arange(1, 10) / 5
    samples = lfilter([0.01], [1, -0.995], RNG.normal(size=2 * sample_rate))
    for onset in onsets:
        call = synthesize_tone(45_000, 0.006, sample_rate) / 20
        samples[round(onset * sample_rate) :][: len(call)] += call
    write_audio("a.wav", samples, sample_rate)
    write_table(*(("a.wav", onset, onset + 0.006, "bat") for onset in onsets))
    return tmp_path


def test_ultrasonic_calls_select_and_log_a_high_sample_rate_and_short_hop(bat_directory, caplog):
    caplog.set_level(logging.INFO)
    recipe = choose_recipe(bat_directory)
    assert 2 * 45_000 < recipe.features.sample_rate <= 192_000
    assert recipe.features.hop_seconds <= 0.001
    assert recipe.calibration.collar_seconds < 0.006
    assert f"sample_rate={recipe.features.sample_rate}" in caplog.text
    assert choose_recipe(bat_directory, sample_rate=48_000).features.sample_rate == 48_000


@pytest.mark.parametrize(
    ("name", "settings"), [("compact", {}), ("live", {"hop_seconds": 0.02}), ("transfer", {})]
)
def test_training_and_evaluate_choose_the_same_protocol(bat_directory, name, settings):
    calibration = choose_recipe(bat_directory, name, **settings).calibration
    assert (
        protocols.get_calibration_protocol(calibration)
        == evaluate(bat_directory, bat_directory).protocol
    )


@pytest.mark.parametrize(
    ("frequency_hz", "sample_rate"),
    [(200, 8_000), (900, 44_100), (6_000, 44_100), (60_000, 250_000)],
)
def test_bands_span_the_class_and_none_is_empty(
    tmp_path, write_audio, write_table, frequency_hz, sample_rate
):
    samples, onsets = RNG.normal(0, 1e-3, 2 * sample_rate), np.arange(1, 10) / 5
    for onset in onsets:
        call = synthesize_tone(frequency_hz, 0.08, sample_rate) / 4
        samples[round(onset * sample_rate) :][: len(call)] += call
    write_audio("a.wav", samples, sample_rate)
    write_table(*(("a.wav", onset, onset + 0.08, "call") for onset in onsets))
    features = choose_recipe(tmp_path).features
    low_hz, high_hz = features.frequency_range_hz
    assert frequency_hz / 4 < low_hz < frequency_hz / 2
    assert 1.5 * frequency_hz < high_hz < 6 * frequency_hz

    filterbank = LogMel(features).filterbank
    assert filterbank.any(axis=0).all()
    bins_hz = np.fft.rfftfreq(features.fft_size, 1 / features.sample_rate)
    used_hz = bins_hz[filterbank.any(axis=1)]
    np.testing.assert_allclose(used_hz[[0, -1]], (low_hz, high_hz), atol=bins_hz[1])

    explicit_features = choose_recipe(tmp_path, sample_rate=16_000).features
    assert explicit_features.frequency_range_hz == (50, 7600)


def test_one_short_class_gets_four_frames_and_not_ten(tmp_path, write_audio):
    for name, seconds in (("click", 0.045), ("horn", 1), ("siren", 2)):
        write_audio(f"events/{name}/0.wav", synthesize_tone(1000, seconds, 16_000) / 2)
    assert choose_recipe(tmp_path).features.hop_seconds == 0.01


def test_transfer_keeps_its_features_and_recommends_compact(bat_directory, caplog):
    assert choose_recipe(bat_directory, "transfer").features == recipes.load("transfer").features
    assert "compact suits it better" in caplog.text


def test_long_low_sounds_select_16_khz_and_a_clip_that_contains_them(tmp_path, write_audio):
    for index in range(3):
        envelope = 1 + np.sin(np.arange(11 * 44_100) / 20_000)
        write_audio(
            f"events/horn/{index}.wav", synthesize_tone(300, 11, 44_100) * envelope / 3, 44_100
        )
    recipe = choose_recipe(tmp_path)
    assert (recipe.features.sample_rate, recipe.features.hop_seconds) == (16_000, 0.02)
    assert 11 <= recipe.features.clip_seconds < 13
    assert not recipe.mixing.sustained


def test_classes_that_differ_only_in_pitch_limit_speed_augmentation(tmp_path, write_audio):
    for name, frequency_hz in (("low", 1000), ("high", 1120)):
        for index in range(3):
            write_audio(
                f"events/{name}/{index}.wav", synthesize_tone(frequency_hz + index, 0.5, 16_000) / 2
            )
    mixing = choose_recipe(tmp_path).mixing
    assert mixing.speed_octaves < 0.03
    assert round(mixing.shift_bands) == 0
    assert mixing.tempo_octaves < 0.05


def test_unlabelled_audio_enables_the_mean_teacher(tmp_path, write_audio, write_table):
    write_audio("a.wav")
    write_table(("a.wav", 0.2, 0.6, "dog"))
    assert not choose_recipe(tmp_path).teacher.mean_teacher
    write_audio("b.wav")
    assert choose_recipe(tmp_path).teacher.mean_teacher


def test_tag_becomes_a_strong_label_only_if_its_sound_is_stationary(tmp_path, write_audio):
    for index in range(3):
        noise = RNG.normal(0, 0.01, 80_000)
        write_audio(f"fault/{index}.wav", noise)
        write_audio(f"knock/{index}.wav", noise * (1 + 20 * (np.arange(80_000) // 800 == 50)))
    weak_corpus = discovery.load_corpus(discovery.collect_sources((), weak=[tmp_path]))
    recipe, corpus = configure_from_data(recipes.load(), weak_corpus)
    assert recipe.mixing.sustained == ("fault",)
    assert (corpus.strongly_labelled.count_events(), len(corpus.weak)) == ({"fault": 3}, 3)
    recipe, _ = configure_from_data(recipes.load(None, {"sustained": "KNOCK"}), weak_corpus)
    assert recipe.mixing.sustained == ("knock",)
    with pytest.raises(InputError, match="sustained must name some of fault, knock"):
        configure_from_data(recipes.load(None, {"sustained": "hum"}), weak_corpus)


def test_resolution_of_the_finch_and_soundbank_data_sets(real_data):
    finch_recipe, soundbank_recipe = (
        choose_recipe(real_data / name) for name in ("finch/train", "soundbank")
    )
    assert finch_recipe.features.hop_seconds == 0.005
    untuned_recipe = choose_recipe(real_data / "finch/train", validation_share=0)
    assert untuned_recipe.calibration.smoothing_frames == 1
    assert finch_recipe.mixing.noise_floor_db == 0
    assert choose_recipe(real_data / "mouse/train").mixing.noise_floor_db == 15
    assert (soundbank_recipe.features.hop_seconds, soundbank_recipe.features.sample_rate) == (
        0.02,
        16_000,
    )
