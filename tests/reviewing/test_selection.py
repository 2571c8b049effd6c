from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from keras_sed import Event
from keras_sed.reviewing.selection import ReviewEvent, sample_events, select_uncertain_events


def make_candidates(*rows):
    """Create events that are a minute apart, from rows of label, score and optional file name."""
    return [ReviewEvent(Event(60 * index, 60 * index + 1, *row)) for index, row in enumerate(rows)]


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 1)), max_size=60), st.integers(6, 30)
)
def test_sample_reaches_the_limit_and_includes_extreme_scores(rows, limit):
    candidates = [
        ReviewEvent(Event(index, index + 1, label, score))
        for index, (label, score) in enumerate(rows)
    ]
    selection = sample_events(candidates, limit)
    assert len(set(selection)) == len(selection) == min(limit, len(candidates))
    for label in {label for label, _ in rows}:
        selected_scores = [event.score for event, _ in selection if event.label == label]
        all_scores = [event.score for event, _ in candidates if event.label == label]
        assert (min(selected_scores), max(selected_scores)) == (min(all_scores), max(all_scores))


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 1) | st.none()), max_size=60),
    st.integers(1, 30),
)
def test_uncertain_selection_reaches_the_limit_and_balances_classes(rows, limit):
    selection = select_uncertain_events(make_candidates(*rows), limit, {"a": 0, "b": 1})
    assert len(set(selection)) == len(selection) == min(limit, len(rows))
    counts = Counter(event.label for event, _ in selection)
    for label, total in Counter(label for label, _ in rows).items():
        assert counts[label] >= min(total, max(counts.values()) - 1)


def test_uncertain_selection_takes_two_near_the_threshold_then_the_highest():
    scores = 0.1, 0.5, 0.78, 0.81, 0.95, 0.99
    candidates = make_candidates(*(("a", score, str(score)) for score in scores))
    selection = select_uncertain_events(candidates, 3, {"a": 0.8})
    assert [event.score for event, _ in selection] == [0.81, 0.78, 0.99]


def test_uncertain_selection_spreads_over_recordings():
    rows = [("a", 0.5, "busy.wav")] * 50 + [("a", 0.4, f"{index}.wav") for index in range(5)]
    selection = select_uncertain_events(make_candidates(*rows), 6, {"a": 0.5})
    assert len({event.filename for event, _ in selection}) >= 5


def test_a_sound_that_two_classes_claim_is_repeated_last():
    events = [Event(1, 2, "a", 0.5), Event(1.1, 2, "b", 0.5), Event(30, 31, "b", 0.1)]
    selection = select_uncertain_events([ReviewEvent(event) for event in events], 3, {})
    assert [event for event, _ in selection] == [events[0], events[2], events[1]]


def test_a_mostly_rejected_class_gets_high_scores_near_confirmed_events():
    rows = ("a", 0.5, "margin"), ("a", 0.9, "new"), ("a", 0.92, "false"), ("a", 0.8, "true")
    candidates = [ReviewEvent(Event(1, 2, *row)) for row in rows]
    confirmation = Event(3, 4, "A", filename="true", status="confirmed")
    rejections = [Event(onset, 9, "a", filename="false", status="rejected") for onset in (3, 5)]

    def list_filenames(marks):
        selection = select_uncertain_events(candidates, 4, {"a": 0.5}, marks)
        return [event.filename for event, _ in selection]

    assert list_filenames([confirmation, *rejections]) == ["true", "new", "false", "margin"]
    assert list_filenames([confirmation, rejections[0]]) == list_filenames([])
