"""`extract` writes the original samples, under names that are safe and distinct."""

import re

import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import keras_sed
from keras_sed import Event, EventTable, InputError, labels
from keras_sed.analysis.extraction import make_safe_name


def read_index(directory):
    return pd.read_csv(directory / "clips.tsv", sep="\t", keep_default_na=False)


@pytest.mark.parametrize(
    ("name", "subtype"), [("a.wav", "PCM_16"), ("a.flac", "PCM_24"), ("a.wav", "FLOAT")]
)
def test_clips_are_exact_slices_at_the_original_rate(tmp_path, name, subtype):
    noise = np.random.default_rng(0).uniform(-1, 1, (4 * 96_000, 2))
    soundfile.write(tmp_path / name, noise, 96_000, subtype)
    original = soundfile.read(tmp_path / name)[0]
    expected_spans = {(0.1, 3): (0, 3.25), (1, 1.5): (0.75, 1.75), (2, 2): (1.75, 2.25)}
    expected_spans[4, 4] = 3.75, 4
    events = EventTable(Event(*span, "bat", None, name) for span in reversed(expected_spans))
    summary = keras_sed.extract(events, tmp_path / name, tmp_path / "clips", padding=0.25)
    assert summary == (4, {})

    clip_events = labels.read(tmp_path / "clips/clips.tsv")
    for event, ((onset, offset), (start, end)) in zip(
        clip_events, expected_spans.items(), strict=True
    ):
        path = tmp_path / "clips" / event.filename
        samples, rate = soundfile.read(path)
        assert (rate, soundfile.info(path).subtype) == (96_000, subtype)
        np.testing.assert_array_equal(samples, original[round(start * rate) : round(end * rate)])
        assert (event.onset, event.offset) == pytest.approx((onset - start, offset - start))


def test_best_matches_pandas(tmp_path, write_audio, run_cli):
    rng, names = np.random.default_rng(0), ["x/a.wav", "y/a.wav"]
    for name in names:
        write_audio(f"audio/{name}", 2.0)
    events = EventTable(
        Event(index / 50, index / 50, str(rng.choice([*"abc"])), score / 100, names[index % 2])
        for index, score in enumerate(rng.permutation(90))
    )
    labels.write(events, tmp_path / "events.tsv")
    options = "--best", 3, "--classes", "a,b", "--padding", 0, "--out", tmp_path / "clips"
    assert run_cli("extract", tmp_path / "events.tsv", tmp_path / "audio", *options)[0] == 0

    table = events.to_pandas().query("event_label != 'c'")
    expected = table.sort_values("score").groupby("event_label").tail(3)
    actual = read_index(tmp_path / "clips").sort_values("score")
    assert (
        actual[["source", "source_onset", "event_label"]].values.tolist()
        == expected[["filename", "onset", "event_label"]].values.tolist()
    )
    assert {soundfile.info(path).duration for path in tmp_path.glob("clips/*/*")} == {0.05}


def test_colliding_names_give_distinct_clips_inside_the_output(tmp_path, write_audio):
    names = ["a/b.wav", "a_b.wav", "A_b.flac", "é" * 120 + ".wav"]
    for name in names:
        write_audio(f"audio/{name}")
    classes = ["../../owl", "owl", "owl?", "NUL", "=1+1", "clips.tsv", "猫" * 200]
    events = [Event(0.1, 0.2, label, 0.5, name) for name in names for label in classes] * 2
    keras_sed.extract(EventTable(events), tmp_path / "audio", tmp_path / "clips")
    clip_paths = {str(path).casefold() for path in tmp_path.glob("clips/*/*.wav")}
    assert len(clip_paths) == len(events)
    assert {path.name for path in tmp_path.iterdir()} == {"audio", "clips"}
    assert {event.label for event in labels.read(tmp_path / "clips/clips.tsv")} == set(classes)


@given(st.text(st.characters(), max_size=300))
def test_safe_names_have_no_separators_or_shell_syntax(text):
    name = make_safe_name(text)
    assert 0 < len(name.encode()) <= 161 and not name.startswith("-")
    assert not re.search(r"""[\s\x00-\x1f./\\:*?"'<>|$`;&~]""", name)


def test_failed_recordings_are_skipped_and_reported(tmp_path, write_audio, write_table, run_cli):
    for name in ("good", "short"):
        write_audio(f"audio/{name}.wav")
    (tmp_path / "audio/damaged.wav").write_bytes(b"RIFF")
    rows = [(f"{name}.wav", 0, 1, "owl") for name in ("good", "damaged", "missing")]
    write_table(*rows, ("short.wav", 5, 6, "owl"))
    status, _, stderr = run_cli(
        "extract", tmp_path / "labels.tsv", tmp_path / "audio", "--out", tmp_path / "clips"
    )
    assert status == 1 and all(f"{name}.wav" in stderr for name in ("damaged", "missing", "short"))
    assert [path.name for path in tmp_path.glob("clips/*/*")] == ["good_00000.000s.wav"]


def test_only_earlier_clips_are_replaced_and_only_on_request(tmp_path, write_audio):
    write_audio("audio/a.wav")
    events, audio = EventTable([Event(0, 1, "owl", None, "a.wav")]), tmp_path / "audio"
    keras_sed.extract(events, audio, tmp_path / "clips")
    write_audio("own/b.wav")
    labels.write(EventTable([Event(0, 1, "owl", None, "b.wav")]), tmp_path / "own/clips.tsv")
    for arguments, options, message in (
        ((audio, tmp_path / "clips"), {}, "already exists"),
        ((audio, audio), {"overwrite": True}, "not an output of extract"),
        ((audio, tmp_path / "own"), {"overwrite": True}, "not an output of extract"),
        ((audio, tmp_path / "clips"), {"overwrite": True, "classes": ["owk"]}, "none of `classes`"),
        ((tmp_path, tmp_path / "clips"), {"overwrite": True}, "holds the input"),
        ((audio, tmp_path / "clips"), {"overwrite": True, "best": 1}, "needs scores"),
    ):
        with pytest.raises(InputError, match=message):
            keras_sed.extract(events, *arguments, **options)
    assert len(read_index(tmp_path / "clips")) == 1
    assert keras_sed.extract(events, audio, tmp_path / "clips", overwrite=True).clip_count == 1


def test_label_column_selects_the_classes_of_both_commands(tmp_path, write_audio, run_cli):
    audio, table = write_audio("audio/a.wav", 2.0), tmp_path / "labels.csv"
    table.write_text("filename,start,end,species,class\na.wav,0.5,1,owl,bird\n")
    status, _, stderr = run_cli("summarize", table)
    assert status == 1 and "--label-column" in stderr
    status, stdout, _ = run_cli("summarize", table, "--label-column", "species")
    assert status == 0 and stdout.splitlines()[1].startswith("owl\t1\t")
    assert list(keras_sed.summarize(table, label_column="class").event_label) == ["bird"]
    options = "--label-column", "class", "--out", tmp_path / "clips"
    assert run_cli("extract", table, audio, *options)[0] == 0
    assert list(read_index(tmp_path / "clips").event_label) == ["bird"]
