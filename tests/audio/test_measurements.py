"""Measurements of synthetic tones and sweeps in noise, whose true values are known."""

import numpy as np
import pytest
import soundfile
from scipy.signal import butter, chirp, sosfilt

from keras_sed import Event
from keras_sed.audio import spans
from keras_sed.audio.io import count_samples
from keras_sed.audio.measurements import measure_events, select_fft_size
from keras_sed.audio.spans import SpanReader

NOISE_RMS = 0.003


def create_noise(seconds, rate, seed=0):
    return np.random.default_rng(seed).normal(0, NOISE_RMS, round(seconds * rate))


def add_sweep(samples, rate, onset, seconds, start_hz, end_hz, snr_db=20):
    """Add an abruptly gated linear sweep, with `snr_db` over the whole spectrum."""
    times = np.arange(round(seconds * rate)) / rate
    amplitude = NOISE_RMS * 2**0.5 * 10 ** (snr_db / 20)
    start = round(onset * rate)
    samples[start : start + len(times)] += amplitude * chirp(times, start_hz, seconds, end_hz)
    return Event(onset, onset + seconds, "call")


def measure_samples(directory, samples, rate, *events, channel=0):
    soundfile.write(directory / "a.wav", samples, rate, "FLOAT")
    return measure_events(directory / "a.wav", events, channel)


def draw_sweep(seed):
    """Return a rate, a length, the frequencies as shares of the rate, and an SNR."""
    rng = np.random.default_rng(seed)
    start_share, end_share = rng.uniform(0.02, 0.47, 2).round(3).tolist()
    rate, sample_count = (8000, 44_100, 250_000)[seed % 3], int(rng.integers(1500, 30_000))
    return rate, sample_count, start_share, end_share if seed % 2 else None, rng.uniform(3, 40)


@pytest.mark.parametrize(
    ("rate", "sample_count", "start_share", "end_share", "snr_db"),
    [(8000, 2139, 0.25, None, 4), (8000, 4558, 0.25, None, 5), *map(draw_sweep, range(60))],
)
def test_tones_and_sweeps_are_within_one_bin(
    tmp_path, rate, sample_count, start_share, end_share, snr_db
):
    start_hz, end_hz = start_share * rate, (end_share or start_share) * rate
    samples = create_noise(90_000 / rate, rate, seed=sample_count)
    event = add_sweep(samples, rate, 30_000 / rate, sample_count / rate, start_hz, end_hz, snr_db)
    (event,) = measure_samples(tmp_path, samples, rate, event)

    low_hz, high_hz = sorted([start_hz, end_hz])
    bin_hz = rate / select_fft_size(sample_count, 2 * (high_hz + rate / 128) / rate)
    assert (event.low_hz, event.high_hz) == pytest.approx((low_hz, high_hz), abs=bin_hz)
    assert low_hz - bin_hz < event.peak_hz < high_hz + bin_hz


@pytest.mark.parametrize("snr_db", [0, 10, 30])
def test_snr_is_the_ratio_of_powers_between_the_bounds(tmp_path, snr_db):
    samples = create_noise(4, 16_000)
    event = add_sweep(samples, 16_000, 1.5, 1, 2000, 6000, snr_db)
    (event,) = measure_samples(tmp_path, samples, 16_000, event)
    assert event.snr_db == pytest.approx(snr_db + 10 * np.log10(8000 / 4000), abs=1)


def test_hum_dc_and_adjacent_events_do_not_change_the_bounds(tmp_path):
    samples = create_noise(6, 16_000) + 0.2
    add_sweep(samples, 16_000, 0, 6, 300, 300, snr_db=35)
    events = [add_sweep(samples, 16_000, 1 + 0.4 * index, 0.3, 3000, 3000) for index in range(9)]
    for event in measure_samples(tmp_path, samples, 16_000, *events):
        assert (event.low_hz, event.peak_hz, event.high_hz) == pytest.approx([3000] * 3, abs=62)
        assert event.snr_db > 30


@pytest.mark.parametrize("rumble_hz", [0, 1.5])
def test_dc_step_or_rumble_is_not_the_peak(tmp_path, rumble_hz):
    samples = create_noise(3, 16_000)
    event = add_sweep(samples, 16_000, 1.4, 0.2, 3000, 3000)
    times = np.arange(-4000, 4000) / 16_000
    samples[20_000:28_000] += 0.5 * np.cos(2 * np.pi * rumble_hz * times) * np.sign(times)
    (event,) = measure_samples(tmp_path, samples, 16_000, event)
    assert event.peak_hz > 0


def test_drifting_offset_leaves_the_peak_of_the_call(tmp_path):
    samples = create_noise(3, 16_000)
    event = add_sweep(samples, 16_000, 1.4, 0.2, 3000, 3000)
    samples[20_000:28_000] += 0.8 * np.hanning(8000)
    (event,) = measure_samples(tmp_path, samples, 16_000, event)
    assert (event.low_hz, event.peak_hz, event.high_hz) == pytest.approx([3000] * 3, abs=62)


def test_low_tone_under_a_weaker_high_one_is_the_peak(tmp_path):
    samples = create_noise(3, 48_000)
    event = add_sweep(samples, 48_000, 1.4, 0.2, 40, 40, snr_db=30)
    add_sweep(samples, 48_000, 1.4, 0.2, 15_000, 15_000, snr_db=25)
    (event,) = measure_samples(tmp_path, samples, 48_000, event)
    assert (event.peak_hz, event.high_hz) == (pytest.approx(40, abs=5), pytest.approx(15e3, abs=99))


def test_noise_burst_gives_its_band(tmp_path):
    samples = create_noise(3, 16_000)
    band_pass = butter(16, [2000, 4000], "bandpass", fs=16_000, output="sos")
    samples[16_000:32_000] += 30 * sosfilt(band_pass, create_noise(1, 16_000, seed=1))
    (event,) = measure_samples(tmp_path, samples, 16_000, Event(1, 2, "hiss"))
    assert (event.low_hz, event.high_hz) == pytest.approx((2000, 4000), abs=250)


def test_points_edges_noise_and_silence(tmp_path):
    samples = create_noise(4, 16_000)
    first, last = (add_sweep(samples, 16_000, onset, 0.2, 900, 900) for onset in (0, 3.8))
    add_sweep(samples, 16_000, 1.99, 0.02, 5000, 5000)
    events = last, Event(2, 2, "click"), first, Event(2.7, 3.2, "noise")
    peaks = [event.peak_hz for event in measure_samples(tmp_path, samples, 16_000, *events)]
    assert peaks == pytest.approx([900, 5000, 900, None], abs=30)

    (whole,) = measure_samples(tmp_path, samples[:3200], 16_000, first)
    assert (whole.peak_hz, whole.snr_db) == (pytest.approx(900, abs=10), None)
    assert measure_samples(tmp_path, 0 * samples, 16_000, first)[0].peak_hz is None


def test_channels_are_selected_and_do_not_cancel(tmp_path):
    left, right = create_noise(3, 8000), create_noise(3, 8000, seed=1)
    event = add_sweep(left, 8000, 1, 0.5, 1000, 1000)
    add_sweep(right, 8000, 1, 0.5, 3000, 3000)
    for channels, channel, expected_hz in (([left, -left], 0, 1000), ([left, right], 2, 3000)):
        (result,) = measure_samples(tmp_path, np.stack(channels, 1), 8000, event, channel=channel)
        assert result.peak_hz == pytest.approx(expected_hz, abs=5)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
def test_spans_in_any_order_equal_slices_of_the_whole_file(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(spans, "_MAX_BUFFERED_VALUES", 150_000)
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, 30 * create_noise(50, 16_000), 16_000)
    expected = soundfile.read(path, dtype="float32", always_2d=True)[0]
    with SpanReader(path) as reader:
        assert reader.sample_count == len(expected)
        for start, end in (0, 9), (600_000, 900_000), (5, 300_000), (299_000, 299_001):
            actual = np.concatenate(list(reader.read_blocks(start, end)))
            np.testing.assert_allclose(actual, expected[start:end], atol=1e-6)


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_length_of_a_truncated_file_is_what_remains(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, create_noise(10, 8000), 8000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert count_samples(path)[0] == pytest.approx(40_000, abs=4096)
