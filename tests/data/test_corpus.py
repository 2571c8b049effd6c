from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from keras_sed.data.corpus import Recording
from keras_sed.events import Event


@given(st.lists(st.tuples(*[st.integers(0, 12)] * 2)), st.integers(0, 20), st.integers(1, 5))
def test_crop_keeps_the_overlapping_events(spans, start, length):
    events = tuple(Event(onset, onset + seconds, "a") for onset, seconds in spans)
    excerpt = Recording(Path("a.wav"), "", end=30, events=events).crop(start, start + length)
    assert excerpt.events == tuple(
        event
        for event in events
        if (event.offset > start or event.onset == start) and event.onset < start + length
    )
