import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_sed.events import Event, decode_frame_targets, encode_frame_targets

HOP_SECONDS = 0.01


def encode(events, *, fractional=True, frame_count=300):
    return encode_frame_targets(
        events, "a", frame_count=frame_count, hop_seconds=HOP_SECONDS, fractional=fractional
    )


def test_fractional_target_is_the_covered_fraction_of_the_frame():
    targets = encode([Event(0.013, 0.042, "a")], frame_count=6)
    np.testing.assert_allclose(targets[:, 0], [0, 0.7, 1, 1, 0.2, 0], atol=1e-6)


def test_point_target_is_centred_and_leaves_a_gap_before_a_near_point():
    points = [Event(time, time, "a") for time in (0.06, 0.22, 0.30)]
    targets = encode(points, frame_count=34)[:, 0]
    assert "".join(f"{value:.0f}" for value in targets) == "0011111111000000000011110000111100"


@given(st.lists(st.tuples(st.floats(-0.1, 3.1), st.floats(0, 0.3)), max_size=12))
def test_fractional_targets_round_to_plain_targets(spans):
    events = [Event(onset, onset + seconds, "a") for onset, seconds in spans]
    np.testing.assert_array_equal(encode(events).round(), encode(events, fractional=False))


@given(st.lists(st.floats(0.05, 0.25), min_size=2, max_size=10), st.booleans())
def test_decoding_recovers_times_below_the_hop(steps, is_point):
    times = np.cumsum(steps).tolist()
    expected = list(zip(times[::2], times[1::2], strict=False))
    if is_point:
        expected = [(time, time) for time in times]
    targets = encode([Event(onset, offset, "a") for onset, offset in expected])
    events = decode_frame_targets(targets, "a", HOP_SECONDS, {"a"} if is_point else ())
    actual = [(event.onset, event.offset) for event in events]
    assert np.array(actual) == pytest.approx(np.array(expected), abs=HOP_SECONDS / 40)
    assert all(event.is_point == is_point for event in events)
