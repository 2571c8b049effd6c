"""`detect --measure` in each format, and one Raven table for many recordings."""

import numpy as np
import pandas as pd
import pytest
import soundfile

import keras_sed
from keras_sed import InputError, labels
from keras_sed.audio.measurements import measure_events


@pytest.fixture
def short_recordings(tmp_path, concatenated_scenes, write_audio):
    """Two recordings of one name, with a silent one between them."""
    write_audio("audio/a/0.wav", concatenated_scenes[:100_001])
    write_audio("audio/a/quiet.wav", np.zeros(8000))
    write_audio("audio/b/0.wav", concatenated_scenes[100_001:260_000])
    return tmp_path / "audio"


@pytest.mark.parametrize("format", ["tsv", "jsonl", "audacity", "raven"])
def test_frequency_boxes_read_back(detector, short_recordings, tmp_path, format):
    path = short_recordings / "b/0.wav"
    expected = measure_events(path, detector.detect(path))
    keras_sed.detect(detector, path, tmp_path / "out", format=format, measure=True)
    boxes = [(event.low_hz, event.high_hz) for event in labels.read(tmp_path / "out")]
    assert boxes == [(event.low_hz, event.high_hz) for event in expected]
    assert boxes and all(0 <= low_hz < high_hz <= 8000 for low_hz, high_hz in boxes)


def test_measurements_are_journaled_and_added_on_a_rerun(
    model, short_recordings, tmp_path, run_cli
):
    out = tmp_path / "events.tsv"
    keras_sed.detect(model, short_recordings, out)
    plain = pd.read_csv(out, sep="\t")
    assert run_cli("detect", model, short_recordings, "--out", out, "--measure")[0] == 0
    measured = pd.read_csv(out, sep="\t")
    assert list(measured)[5:] == ["low_hz", "high_hz", "peak_hz", "snr_db"]
    assert measured[list(plain)].equals(plain) and measured.snr_db.min() > -10
    assert keras_sed.detect(model, short_recordings, out, measure=True).reused == 3
    assert pd.read_csv(out, sep="\t").equals(measured)


def test_one_raven_table_lays_recordings_end_to_end(detector, short_recordings, tmp_path):
    raven_path, table_path = tmp_path / "all.txt", tmp_path / "events.tsv"
    keras_sed.detect(detector, short_recordings, raven_path, format="raven", measure=True)
    keras_sed.detect(detector, short_recordings, table_path)
    raven = pd.read_csv(raven_path, sep="\t")
    paths = sorted(short_recordings.glob("*/*"))
    starts = np.cumsum([0] + [soundfile.info(path).duration for path in paths])
    expected_starts = raven["Begin Path"].map(dict(zip(map(str, paths), starts, strict=False)))
    actual_starts = raven["Begin Time (s)"] - raven["File Offset (s)"]
    np.testing.assert_allclose(actual_starts, expected_starts, atol=2e-6)
    assert raven.Selection.tolist() == list(range(1, len(raven) + 1))
    assert {"Peak Freq (Hz)", "SNR (dB)"} < set(raven)

    actual, expected = (
        keras_sed.summarize(path, short_recordings, "file") for path in (raven_path, table_path)
    )
    pd.testing.assert_frame_equal(actual, expected)
    assert set(actual.file) == {"a/0.wav", "a/quiet.wav", "b/0.wav"}


def test_measure_needs_audio_and_event_times(detector, short_recordings, tmp_path):
    keras_sed.detect(detector, short_recordings, tmp_path / "a.tsv", scores=tmp_path / "scores")
    with pytest.raises(InputError, match="needs audio files"):
        keras_sed.detect(detector, tmp_path / "scores", tmp_path / "b.tsv", measure=True)
    with pytest.raises(InputError, match="needs the times"):
        keras_sed.detect(detector, short_recordings, tmp_path / "b.tsv", measure=True, tags=True)
