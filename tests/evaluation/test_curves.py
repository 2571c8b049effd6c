"""Precision-recall curves, average precision and the confusion table."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sklearn.metrics import average_precision_score, confusion_matrix, precision_recall_curve

import keras_sed
from keras_sed import Event, EventTable, InputError

EVENTS = st.lists(
    st.builds(
        lambda onset, seconds, label, score, name: Event(
            onset, onset + seconds, label, score, name
        ),
        st.integers(0, 20),
        st.integers(1, 6),
        st.sampled_from("ab"),
        st.sampled_from([0.1, 0.4, 0.6, 0.9]),
        st.sampled_from("xy"),
    ),
    min_size=1,
    max_size=15,
)
SCORED_HEADER = ("filename", "onset", "offset", "event_label", "score")


def create_slot_events(labels, scores=None):
    """Return one event in each 2 s slot whose label is not empty."""
    scores = [None] * len(labels) if scores is None else scores
    return EventTable(
        Event(2 * index, 2 * index + 1, str(label), score, "a.wav")
        for index, (label, score) in enumerate(zip(labels, scores, strict=True))
        if label
    )


def test_curve_and_average_precision_equal_scikit_learn():
    rng = np.random.default_rng(0)
    scores = rng.random(200).round(2)
    is_true = rng.random(200) < scores
    references = create_slot_events(np.where(is_true, "dog", ""))
    detections = create_slot_events(["dog"] * 200, scores.tolist())
    curves = keras_sed.evaluate(references, detections, curves=True).curves
    precisions, recalls, thresholds = precision_recall_curve(is_true, scores)
    assert curves.micro == curves.classes["dog"]
    assert curves.micro.scores == pytest.approx(thresholds[::-1])
    assert curves.micro.precision == pytest.approx(precisions[-2::-1])
    assert curves.micro.recall == pytest.approx(recalls[-2::-1])
    assert curves.mean_average_precision == pytest.approx(average_precision_score(is_true, scores))
    assert curves.micro.compute_max_recall(0.8) == pytest.approx(recalls[precisions >= 0.8].max())


@settings(max_examples=40, deadline=None, derandomize=True)
@given(EVENTS, EVENTS)
def test_overlapping_events_equal_brute_force(references, detections):
    def overlaps_any(event, others):
        return any(
            (event.filename, event.label) == (other.filename, other.label)
            and max(event.onset, other.onset) < min(event.offset, other.offset)
            for other in others
        )

    tables = EventTable(references, "xy"), EventTable(detections, "xy")
    curve = keras_sed.evaluate(*tables, curves=True).curves.micro
    assert curve.scores == sorted({event.score for event in detections}, reverse=True)
    for score, precision, recall in zip(curve.scores, curve.precision, curve.recall, strict=True):
        selected = [event for event in detections if event.score >= score]
        assert precision == np.mean([overlaps_any(event, references) for event in selected])
        assert recall == np.mean([overlaps_any(event, selected) for event in references])


def test_points_match_within_a_quarter_of_their_spacing():
    references = EventTable(Event(time, time, "click") for time in (1.0, 1.4, 1.8))
    detections = EventTable([Event(1.09, 1.09, "click", 0.9), Event(1.51, 1.51, "click", 0.8)])
    curve = keras_sed.evaluate(references, detections, curves=True).curves.micro
    assert (curve.precision, curve.recall) == ([1, 0.5], [1 / 3, 1 / 3])


def test_confusion_table_equals_scikit_learn():
    labels = ["cat", "dog", ""]
    true_labels, detected_labels = np.random.default_rng(0).choice(labels, (2, 100))
    expected = confusion_matrix(true_labels, detected_labels, labels=labels)
    expected[-1, -1] = 0  # True negatives are not events.
    tables = map(create_slot_events, (true_labels, detected_labels))
    confusion = keras_sed.evaluate(*tables, confusion=True).confusion
    assert (confusion.classes, confusion.counts) == (["cat", "dog"], expected.tolist())


def test_command_appends_tables_and_writes_curves(run_cli, write_table, tmp_path):
    reference = write_table(
        ("a.wav", 1, 2, "=dog"), ("a.wav", 5, 6, "=dog"), ("a.wav", 8, 9, "cat")
    )
    rows = ("a.wav", 1, 2, "=dog", 0.5), ("a.wav", 8, 9, "=dog", 0.9)
    arguments = "evaluate", reference, write_table(*rows, name="events.tsv", header=SCORED_HEADER)
    _, plain_output, _ = run_cli(*arguments)
    status, output, _ = run_cli(*arguments, "--confusion", "--curves-out", tmp_path / "pr.tsv")
    assert (status, output.startswith(plain_output)) == (0, True)
    cells = [line.split() for line in output.splitlines()]
    assert ["=dog", "2", "25.00", "50.00", "0.00", "0.00", "0.00"] in cells
    assert ["=dog", "1", "0", "1"] in cells
    assert ["cat", "1", "0", "0"] in cells
    with (tmp_path / "pr.tsv").open() as file:
        points = list(csv.DictReader(file, delimiter="\t"))
    assert [float(point["recall"]) for point in points] == [0, 0.5, 0, 0.333333]
    assert run_cli(*arguments, "--curves-out", tmp_path / "pr.tsv")[0] == 1
    assert run_cli(*arguments, "--curves-out", tmp_path / "pr.doc")[0] == 2
    assert run_cli(*arguments, "--curves-out", tmp_path / "pr.svg")[0] == 0
    assert "<svg" in (tmp_path / "pr.svg").read_text()
    curves = json.loads(run_cli(*arguments, "--curves", "--json")[1])["curves"]
    assert curves["mean_average_precision"] == 0.125


def test_plot_has_a_line_for_each_class_and_for_all():
    tables = create_slot_events(["dog", "cat"]), create_slot_events(["dog", "dog"], [0.9, 0.5])
    report = keras_sed.evaluate(*tables, curves=True)
    ax = keras_sed.viz.precision_recall(report, ax=Figure().subplots())
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [],
        [[0, 1], [1, 1], [1, 0.5]],
        [[0, 1], [0.5, 1], [0.5, 0.5]],
    ]
    with pytest.raises(InputError, match="curves=True"):
        keras_sed.viz.precision_recall(keras_sed.evaluate(*tables))


def test_curves_need_scores_and_timed_labels():
    events = create_slot_events(["dog"])
    with pytest.raises(InputError, match="need a score"):
        keras_sed.evaluate(events, events, curves=True)
    with pytest.raises(InputError, match="got tags"):
        keras_sed.evaluate(events, events, confusion=True, tags=True)
    marks = EventTable([Event(0, 1, "dog", filename="a.wav", status="confirmed")])
    with pytest.raises(InputError, match="got review marks"):
        keras_sed.evaluate(marks, events, curves=True)


def test_curves_of_a_model_extend_under_its_thresholds(export_directory, scenes):
    detector = keras_sed.recalibrate(keras_sed.load(export_directory), scenes, decoder="events")
    report = keras_sed.evaluate(scenes / "labels.tsv", detector.with_threshold(1), curves=True)
    detections = detector.with_threshold(0.01).detect(scenes / "audio")
    assert report.event.micro.detections == 0
    assert (
        report.curves == keras_sed.evaluate(scenes / "labels.tsv", detections, curves=True).curves
    )
    assert report.curves.mean_average_precision > 0.8


def test_wide_confusion_table_numbers_its_columns():
    events = create_slot_events(list("abcdefg"))
    rows = keras_sed.evaluate(events, events, confusion=True).confusion.format_rows()
    assert rows[0] == ["class", *"1234567", "(missed)"]
    assert rows[2] == ["2 b", *"01000000"]
