"""Rules for training on review marks, which are sparse and are a biased sample of the audio."""

from collections.abc import Collection
from dataclasses import replace

from keras_sed.data.corpus import Corpus, Recording
from keras_sed.events import POINT_FRAMES, Status
from keras_sed.labels.partial import Region, is_reviewed

# The margin on each side of a confirmed event, as a fraction of its duration. It must be shorter
# than the pauses between events, because a neighbouring event may be unmarked.
_MARGIN_SHARE = 0.25
_MIN_MARGIN_FRAMES = 2
_MAX_MARGIN_SECONDS = 0.3


def has_only_marks(recording: Recording) -> bool:
    """Return whether `recording` is annotated, and only by a review."""
    if recording.checked is None:
        return False
    annotations = (*recording.events, *recording.checked)
    return bool(annotations) and all(map(is_reviewed, annotations))


def list_training_only_reviews(corpus: Corpus, base_classes: Collection[str]) -> list[Recording]:
    """Return the reviewed recordings that must stay out of the validation set.

    Scores are masked outside the marks, so any bounds fit a confirmed event, and no new false
    positive is counted. Post-processing that is tuned on marks therefore fails on other audio.
    They validate only a class that has no other timed labels and is not one of `base_classes`.
    """
    other_labels = corpus.map(lambda recording: None if has_only_marks(recording) else recording)
    covered_classes = {*base_classes, *other_labels.strongly_labelled.count_events()}
    return [
        recording
        for recording in filter(has_only_marks, corpus.recordings)
        if all(event.label in covered_classes for event in recording.events)
    ]


def add_implied_negatives(
    corpus: Corpus, hop_seconds: float, sustained_classes: Collection[str]
) -> Corpus:
    """Annotate each confirmed event and its margins for all classes that the reviews name.

    A confirmed event alone has only positive targets, which a network fits by detecting its
    background. `sustained_classes` often overlap other events, so they stay unknown.
    """
    reviewed_recordings = set(filter(has_only_marks, corpus.recordings))
    reviewed_classes = {
        mark.label
        for recording in reviewed_recordings
        for mark in (*recording.events, *(recording.checked or ()))
    }
    exclusive_classes = reviewed_classes - set(sustained_classes)

    def add_regions(recording: Recording) -> Recording:
        if recording not in reviewed_recordings:
            return recording
        regions = list(recording.checked or ())
        for event in recording.events:
            margin = min(_MARGIN_SHARE * (event.offset - event.onset), _MAX_MARGIN_SECONDS)
            min_frames = _MIN_MARGIN_FRAMES + (POINT_FRAMES // 2 if event.is_point else 0)
            margin = max(margin, min_frames * hop_seconds)
            regions += (
                Region(event.onset - margin, event.offset + margin, label, status=Status.EXHAUSTIVE)
                for label in sorted(exclusive_classes | {event.label})
            )
        return replace(recording, checked=tuple(regions))

    return corpus.map(add_regions)
