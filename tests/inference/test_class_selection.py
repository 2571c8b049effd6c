"""`classes` and per-class thresholds, on a stored model."""

import io
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_sed
from keras_sed import Event, EventTable, InputError
from keras_sed.inference.class_selection import ClassIndex

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/format-1"
MODEL, AUDIO = STORED_DIRECTORY / "live-edge", STORED_DIRECTORY / "recordings"
NAMES = (
    *("Dog", "Baby cry, infant cry", "Bee, wasp, etc.", "Boat", "Boat, Water vehicle"),
    *("Turdus merula_Eurasian Blackbird", *(f"Engine {number}" for number in range(20))),
)


@pytest.fixture(scope="module")
def detector():
    return keras_sed.load(MODEL)


@pytest.fixture(scope="module")
def all_events(detector):
    events = list(detector.detect(AUDIO))
    assert {event.label for event in events} == {"high", "low"}
    return events


@given(st.lists(st.sampled_from(NAMES), min_size=1, unique=True), st.sampled_from([",", " , "]))
def test_joined_names_resolve_in_any_case(names, separator):
    expected = tuple(name for name in NAMES if name in names)
    assert ClassIndex(NAMES).resolve_classes(separator.join(names).swapcase()) == expected


@pytest.mark.parametrize("name", ["turdus merula", "EURASIAN  blackbird"])
def test_birdnet_aliases_resolve_only_if_enabled(name):
    assert ClassIndex(NAMES, has_aliases=True).resolve_classes(name) == (NAMES[5],)
    with pytest.raises(InputError, match="unknown class"):
        ClassIndex(NAMES).resolve_classes(name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("dogs", "Dog"), ("baby_cry", NAMES[1]), ("babby cry", NAMES[1]), ("blackbird", NAMES[5])],
)
def test_near_miss_gets_a_suggestion(name, expected):
    with pytest.raises(InputError, match=f"{name}.*--list-classes.*closest are:\n  {expected}"):
        ClassIndex(NAMES, has_aliases=True).resolve_classes(["Dog", name])


def test_selected_class_keeps_its_events(detector, all_events, tmp_path):
    expected = [event for event in all_events if event.label == "low"]
    selected = detector.with_classes("LOW")
    assert list(selected.detect(AUDIO)) == expected
    assert {event.label for event in selected.with_threshold(0.1).detect(AUDIO)} == {"low"}
    path = AUDIO / expected[0].filename
    assert list(selected.tags(path)) == ["low"]
    samples = detector.read_audio(path, detector.description.front_end.sample_rate)
    assert {detection.label for detection in selected.follow([samples])} == {"low"}
    selected.save(tmp_path / "model")
    assert list(keras_sed.load(tmp_path / "model").detect(AUDIO)) == expected


def test_class_threshold_leaves_other_classes_unchanged(detector, all_events):
    expected = [event for event in all_events if event.label == "low"]
    assert list(detector.with_threshold({"High": 1}).detect(AUDIO)) == expected
    thresholds = detector.with_threshold({"low": 0.3, "*": 0.8}).description.decoding.thresholds
    assert dict(zip(detector.classes, thresholds, strict=True)) == {"high": 0.8, "low": 0.3}


def test_options_are_part_of_the_journal_identity(detector, tmp_path):
    def count_reused(**options):
        return keras_sed.detect(detector, AUDIO, tmp_path / "events.tsv", **options).reused

    file_count = keras_sed.detect(detector, AUDIO, io.StringIO()).recordings
    assert count_reused() == 0
    assert count_reused(classes=["low", "HIGH"]) == file_count
    assert count_reused(classes=["low"]) == 0
    assert count_reused(classes="Low") == file_count
    assert count_reused(classes="low", threshold={"low": 0.61}) == 0
    assert count_reused(classes="low", threshold={"low": 0.62}) == 0


@pytest.mark.parametrize("model", [None, MODEL])
def test_review_filters_a_table_and_its_reference(model, all_events, tmp_path):
    name = all_events[0].filename
    events = [Event(0, 0.1, "low", 0.4, name), Event(0.3, 0.4, "Low", 0.9, name)]
    events.append(Event(0.6, 0.7, "high", 0.9, name))
    options = {"classes": "low", "threshold": {"LOW": 0.5}, "events": EventTable(events)}
    reference = EventTable([Event(1, 1.2, "high", filename=name)])
    summary = keras_sed.review(model, AUDIO, tmp_path / "a.html", reference=reference, **options)
    assert summary.total_count == 1


def test_uncertain_review_has_only_selected_classes(detector, tmp_path):
    keras_sed.review(
        detector, AUDIO, tmp_path / "a.html", classes="low", order="uncertain", limit=4
    )
    labels = re.findall(r'"label": ?("\w+")', (tmp_path / "a.html").read_text("utf-8"))
    assert set(map(json.loads, labels)) == {"low"}


def test_command_line_combines_thresholds(run_cli):
    status, output, _ = run_cli("detect", MODEL, AUDIO, "--threshold", "low=0.3", "--threshold", 1)
    assert (status, "\tlow\t" in output, "\thigh\t" in output) == (0, True, False)


@pytest.mark.parametrize("command", ["detect", "listen"])
def test_list_classes_needs_no_audio(run_cli, command):
    assert run_cli(command, "--list-classes", MODEL)[:2] == (0, "high\nlow\n")


@pytest.mark.parametrize(
    ("option", "value", "expected_status", "message"),
    [
        ("--classes", "low,hihg", 1, "unknown class 'hihg'. The classes are:\n  high\n  low"),
        ("--classes", ",", 1, "at least one class"),
        ("--threshold", "cat=0.5", 1, "threshold (--threshold) has the unknown class 'cat'"),
        ("--threshold", "low=nan", 2, "CLASS=SCORE"),
        ("--threshold", "low", 2, "CLASS=SCORE"),
    ],
)
def test_invalid_option_is_named(run_cli, option, value, expected_status, message):
    status, _, stderr = run_cli("detect", MODEL, AUDIO, option, value)
    assert (status, message in stderr) == (expected_status, True), stderr
