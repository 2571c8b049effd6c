from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_sed.evaluation import metrics
from keras_sed.evaluation.metrics import find_false_alarms, limit_false_alarms, score_events
from keras_sed.evaluation.protocols import PROTOCOLS
from keras_sed.events import Event
from keras_sed.inference.decoding import Bounds, Decoding

CLASSES = ["c0", "c1", "c2"]
DECISECOND_EVENTS = st.lists(
    st.builds(
        lambda onset, duration, label: Event(onset / 10, (onset + duration) / 10, label),
        st.integers(0, 25),
        st.integers(0, 12),
        st.sampled_from(CLASSES),
    ),
    max_size=12,
)
FILE_PAIRS = st.lists(st.tuples(DECISECOND_EVENTS, DECISECOND_EVENTS), min_size=1, max_size=3)
WHOLE_SECOND_EVENTS = st.lists(
    st.builds(
        lambda onset, duration, label: Event(onset, onset + duration, label),
        st.integers(0, 20),
        st.integers(1, 9),
        st.sampled_from("ab"),
    ),
    max_size=6,
)


def to_rows(events):
    return [(event.onset, event.offset, event.label) for event in events]


def extend_boundary_point(event, segment_seconds):
    """Extend a point on a segment boundary, which sed_eval would put in no segment."""
    if event.is_point and (event.onset / segment_seconds).is_integer():
        return replace(event, offset=event.onset + segment_seconds / 2)
    return event


@given(FILE_PAIRS, st.sampled_from([1.0, 0.3]))
def test_point_references_equal_sed_eval_without_offsets(
    call_reference_scorer, pairs, segment_seconds
):
    pairs = [
        ([replace(event, offset=event.onset) for event in references], estimates)
        for references, estimates in pairs
    ]
    expected = call_reference_scorer(
        "score_events",
        files=[
            [
                to_rows(extend_boundary_point(event, segment_seconds) for event in events)
                for events in pair
            ]
            for pair in pairs
        ],
        classes=CLASSES,
        collar_seconds=0.2,
        offset_share=None,
        segment_seconds=segment_seconds,
    )
    protocol = replace(PROTOCOLS["dcase2019"], segment_seconds=segment_seconds)
    assert_equals_sed_eval(score_events(*zip(*pairs, strict=True), CLASSES, protocol), expected)


@settings(max_examples=300)
@given(FILE_PAIRS, st.sampled_from(list(PROTOCOLS.values())), st.sampled_from([1.0, 0.3, 0.1]))
def test_counts_and_error_rates_equal_sed_eval(
    call_reference_scorer, pairs, protocol, segment_seconds
):
    pairs = [
        [[event for event in events if not event.is_point] for events in pair] for pair in pairs
    ]
    expected = call_reference_scorer(
        "score_events",
        files=[[to_rows(references), to_rows(estimates)] for references, estimates in pairs],
        classes=CLASSES,
        collar_seconds=protocol.collar_seconds,
        offset_share=protocol.offset_share,
        segment_seconds=segment_seconds,
    )
    report = score_events(
        *zip(*pairs, strict=True), CLASSES, replace(protocol, segment_seconds=segment_seconds)
    )
    assert_equals_sed_eval(report, expected)


def assert_equals_sed_eval(report, expected):
    for kind, breakdown in (("event", report.event), ("segment", report.segment)):
        for name, actual in breakdown.classes.items():
            counts = [actual.references, actual.detections, actual.matches]
            assert counts == expected[kind]["counts"][name]
            if actual.matches:
                assert actual.f1 == pytest.approx(expected[kind]["f1"][name])
        if breakdown.micro.references:
            assert breakdown.micro.error_rate == pytest.approx(expected[kind]["error_rate"])


@given(FILE_PAIRS)
def test_batching_of_pairs_does_not_change_the_matches(pairs):
    arguments = (*zip(*pairs, strict=True), CLASSES, PROTOCOLS["dcase2019"])
    expected = score_events(*arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "BATCH_PAIR_COUNT", 2)
        assert score_events(*arguments) == expected


@given(WHOLE_SECOND_EVENTS, WHOLE_SECOND_EVENTS)
def test_false_alarm_overlaps_no_reference_of_its_class(references, detections):
    def has_overlap(detection):
        return any(
            event.label == detection.label
            and event.onset < detection.offset
            and detection.onset < event.offset
            for event in references
        )

    expected = [detection for detection in detections if not has_overlap(detection)]
    assert find_false_alarms([references], [detections]) == expected


def test_false_alarm_limit_raises_thresholds_minimally_and_keeps_bounds():
    rows = ("a", 0.9), ("a", 0.6), ("b", 0.8), ("b", 0.7)
    false_alarms = [Event(0, 1, label, score) for label, score in rows]
    decoding = Decoding((0.5, 0.5, 0.4))
    assert limit_false_alarms(decoding, false_alarms, "abc", 4) == decoding
    assert limit_false_alarms(decoding, false_alarms, "abc", 2.9).thresholds == (0.6, 0.7, 0.4)
    strict_decoding = limit_false_alarms(decoding, false_alarms, "abc", 0)
    assert strict_decoding.thresholds == (0.9, 0.8, 0.4)
    assert strict_decoding.bounds == (Bounds(0.5), Bounds(0.5), Bounds(0.4))
