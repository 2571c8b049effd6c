"""The confidence interval of the macro event F1."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from keras_sed.evaluation.metrics import score_events
from keras_sed.evaluation.protocols import DEFAULT_PROTOCOL
from keras_sed.events import Event


def create_recordings(seed, file_count):
    """Return references and detections of three classes, with a different recall in each file."""
    rng, references, detections = np.random.default_rng(seed), [], []
    for _ in range(file_count):
        events = [Event(2 * index, 2 * index + 1, rng.choice(list("abc"))) for index in range(6)]
        recall = rng.random()
        references.append(events[: rng.integers(1, 6)])
        detections.append([event for event in events if rng.random() < recall])
    return references, detections


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(2, 12))
def test_interval_equals_that_of_rescoring_without_each_file(seed, file_count):
    references, detections = create_recordings(seed, file_count)
    f1_values = [
        score_events(
            references[:index] + references[index + 1 :],
            detections[:index] + detections[index + 1 :],
            "abc",
            DEFAULT_PROTOCOL,
        ).event.macro.f1
        for index in range(file_count)
    ]
    radius = stats.t.ppf(0.975, file_count - 1) * np.std(f1_values) * np.sqrt(file_count - 1)
    report = score_events(references, detections, "abc", DEFAULT_PROTOCOL)
    f1, interval = report.event.macro.f1, report.f1_interval
    assert (interval.low, interval.high, interval.sources) == pytest.approx(
        (max(f1 - radius, 0), min(f1 + radius, 1), file_count), abs=1e-4
    )
    assert f"{100 * interval.low:.0f} to {100 * interval.high:.0f}" in str(report)


def test_copies_in_one_group_do_not_narrow_the_interval():
    references, detections = create_recordings(0, 20)
    expected = score_events(references, detections, "abc", DEFAULT_PROTOCOL).f1_interval
    arguments = 4 * references, 4 * detections, "abc", DEFAULT_PROTOCOL
    groups = 4 * [str(index) for index in range(20)]
    assert score_events(*arguments, groups).f1_interval == expected
    assert score_events(*arguments, [[group] * 3 for group in groups]).f1_interval == expected
    assert score_events(*arguments).f1_interval.low > expected.low


def test_one_recording_has_no_interval():
    assert score_events(*create_recordings(0, 1), "abc", DEFAULT_PROTOCOL).f1_interval is None
