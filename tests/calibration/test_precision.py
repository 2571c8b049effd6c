"""`calibrate --min-precision`: the choice of thresholds, and the weights of review marks."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

import keras_sed
from keras_sed import Event, InputError
from keras_sed.calibration.precision import (
    ClassOutcomes,
    Outcome,
    choose_thresholds,
    report_precision,
)
from keras_sed.calibration.precision_outcomes import check_precision_report, collect_outcomes
from keras_sed.data.corpus import Recording
from keras_sed.labels.partial import split_annotations
from keras_sed.labels.readers import read_annotations
from keras_sed.reviewing.selection import ReviewEvent, select_events

RELEASED_HEADER = ("filename", "onset", "offset", "event_label", "status")
HEADER = (*RELEASED_HEADER, "score", "origin", "order", "stratum_size", "sample_size")


def draw_outcomes(rng, count, compute_probability=lambda scores: scores):
    """Return independent outcomes. By default, the precision above `t` is `(1 + t) / 2`."""
    scores = rng.random(count)
    true_mask = rng.random(count) < compute_probability(scores)
    return ClassOutcomes(list(map(Outcome, scores.tolist(), true_mask.tolist(), range(count))))


def choose_for_classes(min_precision=0.9, **outcomes):
    return choose_thresholds(outcomes, dict.fromkeys(outcomes, 0.5), min_precision)


def test_large_classes_get_their_own_analytic_thresholds():
    rng = np.random.default_rng(0)
    thresholds = choose_for_classes(
        calibrated=draw_outcomes(rng, 5000),
        clean=draw_outcomes(rng, 5000, lambda scores: scores > 0.3),
        imprecise=draw_outcomes(rng, 20_000, lambda scores: 0.4),
        absent=ClassOutcomes(),
    )
    assert thresholds["calibrated"] == pytest.approx(0.8, abs=0.04)
    assert thresholds["clean"] == pytest.approx(1 - 0.7 / 0.9, abs=0.02)
    assert thresholds["imprecise"] == 1
    assert 0.5 <= thresholds["absent"] < thresholds["calibrated"]


def test_many_small_classes_keep_the_pooled_precision():
    rng, thresholds = np.random.default_rng(0), []
    for _ in range(20):
        outcomes = {f"class_{index}": draw_outcomes(rng, 8) for index in range(25)}
        thresholds += choose_for_classes(**outcomes).values()
    detection_shares = 1 - np.array(thresholds)
    assert 0.88 < np.average(1 - detection_shares / 2, weights=detection_shares) < 0.95
    assert detection_shares.mean() > 0.1  # The exact threshold gives 0.2.


def test_interval_equals_scipy_and_widens_within_one_cluster():
    def estimate_precision(clusters):
        outcomes = [Outcome(0.9, index < 36, cluster) for index, cluster in enumerate(clusters)]
        outcomes.append(Outcome(0.5, False, None))
        return report_precision({"dog": ClassOutcomes(outcomes)}, {"dog": 0.5}, 0.9).classes["dog"]

    estimate = estimate_precision(range(40))
    assert (estimate.candidates, estimate.detections, estimate.true_positives) == (41, 40, 36)
    assert (estimate.low, estimate.high) == pytest.approx(binomtest(36, 40).proportion_ci())
    assert estimate_precision([0] * 40).low < estimate.low - 0.2


def collect_review(table, candidates):
    events, regions = split_annotations(list(read_annotations(table)), partial=True)
    recording = Recording(table, "a", events=events, checked=regions)
    return collect_outcomes([], [(recording, candidates)], {"dog": 0.5})


@pytest.mark.parametrize("order", ["sample", "score", "uncertain", "released"])
def test_each_review_order_estimates_the_precision_of_all_detections(order, write_table):
    scores = (np.arange(2000) + 0.5) / 4000 + 0.5
    scores = np.random.default_rng(0).permutation(scores).tolist()
    candidates = [
        Event(60 * index, 60 * index + 1, "dog", score, "a.wav")
        for index, score in enumerate(scores)
    ]
    page_order = "sample" if order == "released" else order
    page = select_events(list(map(ReviewEvent, candidates)), 200, page_order, {"dog": 0.5})
    header = RELEASED_HEADER if order == "released" else HEADER
    rows = []
    for event, _ in page:
        status = "confirmed" if event.score > 0.53 else "rejected"
        row = "a.wav", event.onset, event.offset, "dog", status, event.score, "detected"
        rows.append((*row, order, 2000, 200)[: len(header)])
    outcomes = collect_review(write_table(*rows, header=header), candidates)
    precision = report_precision(outcomes, {"dog": 0.5}, 0.9).micro.precision
    assert precision == pytest.approx(1 if order == "score" else 0.94, abs=0.01)
    # Nothing is known of the scores under the lowest that was reviewed.
    expected_threshold = min(event.score for event, _ in page)
    assert choose_for_classes(0.8, **outcomes)["dog"] == pytest.approx(expected_threshold)


@pytest.mark.parametrize("seconds", [1, 0], ids=["intervals", "points"])
def test_strata_are_weighted_and_added_spans_are_ignored(seconds, write_table):
    marks = [
        ("confirmed", 0.9, "detected", "sample", 90, 5),
        ("rejected", 0.8, "unmatched", "sample", 10, 5),
        ("confirmed", "", "added", "", "", ""),
    ]
    rows = [("a.wav", 5 * i, 5 * i + seconds, "dog", *mark) for i, mark in enumerate(marks)]
    candidates = [Event(*row[1:4], score) for row, score in zip(rows, (0.9, 0.8, 0.1), strict=True)]
    for header, expected_precision in ((HEADER, 0.9), (RELEASED_HEADER, 0.5)):
        table = write_table(*(row[: len(header)] for row in rows), header=header)
        estimate = report_precision(collect_review(table, candidates), {"dog": 0}, 0.9).micro
        assert (estimate.candidates, estimate.precision) == (2, expected_precision)


@pytest.mark.parametrize("decoder", ["frames", "events"])
def test_reported_counts_are_those_of_the_saved_model(
    decoder, export_directory, scenes, run_cli, tmp_path
):
    options = "--min-precision", 0.8, "--set", f"decoder={decoder}", "--out", tmp_path / "model"
    status, stdout, stderr = run_cli("calibrate", export_directory, scenes, *options)
    assert status == 0, stderr
    detector = keras_sed.load(tmp_path / "model")
    report = detector.description.precision
    assert str(report) in stdout
    detections = detector.detect(scenes / "audio")
    curve = keras_sed.evaluate(scenes / "labels.tsv", detections, curves=True).curves.micro
    assert len(detections) == report.micro.detections
    assert curve.precision[-1] == pytest.approx(report.micro.precision)
    assert curve.precision[-1] >= 0.8 < curve.recall[-1]
    assert detector.with_threshold(0.5).description.precision is None


def write_review(write_table, detections, is_true):
    rows = [
        (e.filename, e.onset, e.offset, e.label, "confirmed" if is_true(e) else "rejected")
        for e in detections
    ]
    return write_table(*rows, name="review.tsv", header=RELEASED_HEADER)


def test_review_lowers_thresholds_or_fails_if_all_is_rejected(
    export_directory, scenes, write_table, caplog
):
    detector, audio = keras_sed.load(export_directory), scenes / "audio"
    decoding = detector.description.decoding.with_bounds()
    detector.description = replace(detector.description, decoding=decoding)
    detections = sorted(detector.detect(audio), key=lambda event: event.score)
    strict_detector = detector.with_threshold(detections[-3].score)
    first_events = {event.label: event for event in reversed(detections)}
    table = write_review(write_table, detections, lambda event: event not in first_events.values())
    calibrated = keras_sed.recalibrate(strict_detector, tables={table: audio}, min_precision=0.5)
    assert len(calibrated.detect(audio)) > len(detections) / 2
    assert "does not say how it was sampled" in caplog.text

    table = write_review(write_table, detections, lambda event: False)
    with pytest.raises(InputError, match="no class reaches"):
        keras_sed.recalibrate(detector, tables={table: audio}, min_precision=0.9)


@pytest.mark.parametrize("min_precision", [0, 1, 90, float("nan")])
def test_min_precision_must_be_a_fraction(min_precision, export_directory, scenes):
    with pytest.raises(InputError, match="above 0 and below 1"):
        keras_sed.recalibrate(keras_sed.load(export_directory), scenes, min_precision=min_precision)


def test_imprecise_class_is_reported_as_disabled(caplog):
    rng = np.random.default_rng(0)
    outcomes = {"dog": draw_outcomes(rng, 500), "cat": draw_outcomes(rng, 500, lambda scores: 0.2)}
    report = report_precision(outcomes, choose_for_classes(**outcomes), 0.9)
    check_precision_report(report, has_mixtures=False)
    assert report.disabled_classes == ["cat"]
    assert ["cat", "disabled", "500", "0", "0", "n/a", "n/a"] in map(
        str.split, str(report).split("\n")
    )
    assert "never detected: cat." in caplog.text
