import base64
import io
from collections import Counter
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import soundfile

import keras_sed
from keras_sed import Event, EventTable
from keras_sed.errors import InputError

pytestmark = pytest.mark.xdist_group("compact")


@pytest.fixture(scope="module")
def detector(get_model):
    return keras_sed.load(get_model("compact", "edge"))


@pytest.mark.parametrize(
    ("sample_rate", "frequency", "slowdown_factor", "context_seconds"),
    [(8000, 3000, 1, 2), (44_100, 19_000, 1, 2), (250_000, 110_000, 10, 0.5)],
)
def test_card_contains_the_audio_of_its_event(
    read_page_data, write_audio, tmp_path, sample_rate, frequency, slowdown_factor, context_seconds
):
    times = np.arange(6 * sample_rate) / sample_rate
    tone = 0.01 * np.sin(2 * np.pi * frequency * times) * ((times > 3) & (times < 3.5))
    events = EventTable([Event(3, 3.5, "beep", 0.9, "a.wav")])
    keras_sed.review(
        None, write_audio("a.wav", tone, sample_rate), tmp_path / "a.html", events=events
    )
    snippet = read_page_data(tmp_path / "a.html")["cards"][0]["snippet"]
    assert (snippet["start"], snippet["end"]) == (3 - context_seconds, 3.5 + context_seconds)
    samples, rate = soundfile.read(io.BytesIO(base64.b64decode(snippet["audio"])))
    rate *= slowdown_factor
    loud_times = snippet["start"] + np.flatnonzero(np.abs(samples) > 0.3) / rate
    assert (loud_times[0], loud_times[-1]) == pytest.approx((3, 3.5), abs=0.002)
    peak_hz = np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)
    assert peak_hz == pytest.approx(frequency, abs=2)


def test_uncertain_order_includes_classes_that_are_never_detected(
    detector, read_page_data, scenes, write_table, tmp_path
):
    path, audio = tmp_path / "a.html", scenes / "audio"
    silent_detector = detector.with_threshold(1)
    assert keras_sed.review(silent_detector, audio, path).total_count == 0
    options = {"order": "uncertain", "limit": 2 * len(detector.classes), "overwrite": True}
    keras_sed.review(silent_detector, audio, path, **options)
    cards = read_page_data(path)["cards"]
    assert Counter(card["label"] for card in cards) == dict.fromkeys(detector.classes, 2)
    assert {card["kind"] for card in cards} == {"candidate"}

    columns = "file", "onset", "offset", "label"
    rows = {tuple(card[name] for name in columns) for card in cards}
    header = "filename", "onset", "offset", "event_label", "status"
    statuses = cycle(["confirmed", "rejected"])
    table = write_table(*((*row, next(statuses)) for row in sorted(rows)), header=header)
    keras_sed.review(silent_detector, audio, path, reviewed=table, **options)
    next_rows = {tuple(card[name] for name in columns) for card in read_page_data(path)["cards"]}
    assert len(next_rows) == len(rows)
    assert not rows & next_rows


def test_uncertain_order_finds_candidates_under_the_edge(
    detector, read_page_data, scenes, tmp_path
):
    decoding = detector.description.decoding
    bounds = (replace(decoding.bounds[0], edge=1.0), *decoding.bounds[1:])
    detector = detector.with_threshold(1)
    detector.description = replace(detector.description, decoding=replace(decoding, bounds=bounds))
    label = detector.classes[0]
    assert label not in {event.label for event in detector.detect(scenes / "audio")}
    keras_sed.review(detector, scenes / "audio", tmp_path / "a.html", order="uncertain", limit=9)
    assert label in {card["label"] for card in read_page_data(tmp_path / "a.html")["cards"]}


def test_score_order_of_a_table_needs_no_model(
    run_cli, read_page_data, write_audio, write_table, tmp_path
):
    rows = [
        ("a.wav", onset, onset + 1, "owl", score) for onset, score in enumerate((0.2, 0.9, 0.5))
    ]
    table = write_table(*rows, header=("filename", "onset", "offset", "event_label", "score"))
    arguments = "review", write_audio("a.wav", 5.0), "--out", tmp_path / "a.html"
    assert run_cli(*arguments)[0] == 2
    assert run_cli(*arguments, "--events", table, "--order", "best")[0] == 2
    assert run_cli(*arguments, "--events", table, "--order", "score", "--limit", 2)[0] == 0
    assert [card["score"] for card in read_page_data(tmp_path / "a.html")["cards"]] == [0.9, 0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a `model`"),
        ({"order": "best"}, "order must be"),
        ({"limit": 0}, "limit must be"),
    ],
)
def test_invalid_arguments_are_named(write_audio, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        keras_sed.review(None, write_audio("a.wav"), tmp_path / "a.html", **options)


def test_reference_takes_the_label_options(
    run_cli, read_page_data, write_audio, write_table, tmp_path
):
    events = write_table(("a.wav", 1, 2, "beep"), name="events.tsv")
    arguments = (
        "review",
        write_audio("a.wav", 5.0),
        "--events",
        events,
    )
    arguments += "--out", tmp_path / "a.html", "--overwrite", "--reference"

    def list_cards(*options):
        status, _, stderr = run_cli(*arguments, *options)
        assert status == 0, stderr
        cards = read_page_data(tmp_path / "a.html")["cards"]
        return [(card["label"], card["offset"], card["kind"]) for card in cards]

    expected = [("beep", 2, "detected"), ("owl", 4, "missed")]
    (tmp_path / "a.csv").write_text("1,1,tone\n3,1,owl\n")
    options = "--columns", "onset,duration,label", "--rename", "tone=beep"
    assert list_cards(tmp_path / "a.csv", *options) == expected
    rows = ("a.wav", 1, 2, "x", "beep", 0.9), ("a.wav", 3, 4, "x", "owl", 0.9)
    scored_table = write_table(
        *rows, header=("filename", "onset", "offset", "label", "animal", "score")
    )
    options = scored_table, "--label-column", "animal"
    assert "--trust-detections" in run_cli(*arguments, *options)[2]
    assert list_cards(*options, "--trust-detections") == expected


@pytest.mark.parametrize("option", ["events", "reference"])
def test_rows_without_audio_are_reported(detector, tmp_path, write_audio, caplog, option):
    table = EventTable(Event(0.1, 0.5, "dog", filename=name) for name in ("a.wav", "gone.wav"))
    keras_sed.review(detector, write_audio("a.wav"), tmp_path / "page.html", **{option: table})
    assert f"in --{option} are not among the audio" in caplog.text
    assert "gone.wav" in caplog.text
