import numpy as np
import pytest

from keras_sed import Event, EventTable, InputError, evaluate
from keras_sed.evaluation.error_analysis import analyze_errors
from keras_sed.evaluation.metrics import find_false_alarms
from keras_sed.evaluation.psds import psds
from keras_sed.events import Status


def make_points(times, label="pulse", filename="a.wav", status=""):
    return [Event(time, time, label, filename=filename, status=status) for time in times]


PULSES = make_points([1.0, 1.04, 1.08, 1.12])


def test_default_collar_is_a_quarter_of_the_spacing_within_each_recording():
    references = EventTable(PULSES + make_points([1.001, 1.041, 1.081], filename="b.wav"))
    report = evaluate(references, EventTable(make_points([1.009, 1.051])))
    assert (report.protocol.collar_seconds, report.event.micro.matches) == (0.01, 1)
    assert "offset ignored" in str(report)


def test_only_point_references_ignore_the_offset():
    references = EventTable([*make_points([1.0]), Event(5.0, 7.0, "song", filename="a.wav")])
    estimates = EventTable(
        [Event(1.0, 2.0, "pulse", filename="a.wav"), Event(5.0, 6.0, "song", filename="a.wav")]
    )
    classes = evaluate(references, estimates).event.classes
    assert (classes["pulse"].f1, classes["song"].f1) == (1, 0)


def test_point_estimates_of_intervals_get_a_warning(caplog):
    references = EventTable([Event(5.0, 7.0, "song", filename="a.wav")])
    assert evaluate(references, EventTable(make_points([5.0], "song"))).event.macro.f1 == 0
    assert "To score onsets only" in caplog.text


def test_point_near_a_reference_is_no_false_alarm():
    detections = make_points([1.005, 1.06, 1.115, 3.0])
    assert find_false_alarms([PULSES], [detections]) == [detections[1], detections[3]]
    analysis = analyze_errors(EventTable(PULSES), EventTable(detections))
    assert analysis.matches == [(PULSES[0], detections[0]), (PULSES[3], detections[2])]
    assert [event for event, _ in analysis.misses] == PULSES[1:3]


def test_review_scores_only_the_marked_points():
    marks = EventTable(
        make_points([1.0], status=Status.CONFIRMED),
        rejected=make_points([1.08], status=Status.REJECTED),
    )
    metrics = evaluate(marks, EventTable(PULSES)).event.micro
    assert (metrics.detections, metrics.precision) == (2, 0.5)


def test_psds_leaves_out_points(caplog):
    scores = np.zeros((60, 2))
    scores[10:20, 0] = 0.9
    arguments = {"a.wav": scores}, ["song", "pulse"], 1.0
    references = EventTable([Event(10.0, 20.0, "song", filename="a.wav"), *PULSES])
    assert psds(references, *arguments) == {"psds1": 1.0, "psds2": 1.0}
    assert "leaves out the points of pulse" in caplog.text
    with pytest.raises(InputError, match="only points"):
        psds(EventTable(PULSES), *arguments)
