"""Time outside the annotated regions is excluded from scoring and from the loss."""

import numpy as np
import pytest

import keras_sed
from keras_sed import Event, EventTable, InputError, recipes
from keras_sed.data import discovery
from keras_sed.data.clips import ClipSampler
from keras_sed.recipes import Reading

ANNOTATIONS = [
    Event(1, 2, "owl"),
    Event(3, 4, "background"),
    Event(5, 6, "not owl"),
    Event(7, 8, "fox"),
]


def test_only_annotated_regions_are_scored():
    false_positives = [Event(3.1, 3.9, "fox"), Event(5.1, 5.9, "owl")]
    unannotated_detections = [Event(5.1, 5.9, "fox"), Event(9, 10, "owl"), Event(7, 8, "owl")]
    detections = EventTable([Event(1, 2, "owl"), *false_positives, *unannotated_detections])
    counts = keras_sed.evaluate(EventTable(ANNOTATIONS), detections, labels="partial").event.micro
    assert (counts.references, counts.detections, counts.matches) == (2, 3, 1)


@pytest.mark.parametrize(
    ("labels", "unnamed_spans", "annotated_seconds"),
    [
        ("partial", [], {"fox": [3, 7], "owl": [1, 3, 5]}),
        ("complete", [(8, 10)], {"fox": list(range(8)), "owl": list(range(8))}),
    ],
)
def test_loss_mask_covers_only_annotated_regions_and_events(
    tmp_path, write_audio, labels, unnamed_spans, annotated_seconds
):
    write_audio("a.wav", 10.0)
    rows = [f"{event.onset}\t{event.offset}\t{event.label}\n" for event in ANNOTATIONS]
    (tmp_path / "a.txt").write_text(
        "".join(rows + [f"{onset}\t{offset}\t\n" for onset, offset in unnamed_spans])
    )
    corpus = discovery.load_corpus([tmp_path], Reading(labels=labels, classes=("fox", "owl")))
    recipe = recipes.load("crnn", {"sample_rate": 16_000, "hop_seconds": 0.02, "clip_frames": 500})
    mask = ClipSampler(corpus, recipe, training=False).get_example(0, 0).targets.mask
    for index, seconds in enumerate(annotated_seconds.values()):
        np.testing.assert_array_equal(mask[:, index], np.isin(np.arange(500) // 50, seconds))


@pytest.mark.parametrize(
    ("rejected_span", "drawn_span", "expected_spans"),
    [((1, 5), (2, 3), [(1, 2), (3, 5)]), ((1, 2), (0.9, 2.1), []), ((1, 1), (1.01, 1.01), [])],
)
def test_drawn_event_overrides_a_rejection_of_its_class(
    rejected_span, drawn_span, expected_spans, tmp_path, write_audio, write_table
):
    def load_recording(confirmed_span):
        rows = [("a.wav", *rejected_span, label, "rejected") for label in ("owl", "fox")]
        rows += [("a.wav", *confirmed_span, "owl", "confirmed")]
        rows += [("a.wav", 8, 9, "fox", "confirmed")]
        write_table(*rows, header=("filename", "onset", "offset", "event_label", "status"))
        return discovery.load_corpus([tmp_path]).recordings[0]

    write_audio("a.wav", 10.0)
    recording = load_recording(drawn_span)
    spans = {"owl": [], "fox": []}
    for region in recording.checked:
        spans[region.label].append((region.onset, region.offset))
    assert spans == {"owl": expected_spans, "fox": [rejected_span]}
    assert (recording.events[0].onset, recording.events[0].offset) == drawn_span
    with pytest.raises(InputError, match="a review rejects this owl"):
        load_recording(rejected_span)
