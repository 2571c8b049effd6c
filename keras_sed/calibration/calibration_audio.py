"""Selects the audio that can calibrate a detector, and scores it."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_sed.data.corpus import Corpus, Recording
from keras_sed.data.mixing import create_plain_mixer, list_source_groups
from keras_sed.data.points import check_model_point_classes
from keras_sed.data.provenance import TrainingRecord, exclude_trained_audio
from keras_sed.errors import InputError
from keras_sed.evaluation import reviews
from keras_sed.events import Event, encode_frame_targets
from keras_sed.inference.detector import Detector
from keras_sed.inference.event_scores import EvidenceFunction
from keras_sed.labels.names import normalize_name
from keras_sed.labels.partial import compute_annotation_mask
from keras_sed.recipes import Recipe
from keras_sed.types import FloatArray

logger = logging.getLogger(__name__)

_MIN_KNOWN_SCORE = np.float32(1e-9)  # So that a score of zero means a masked frame.


class ScoredAudio(NamedTuple):
    """A recording's or mixture's scores, which are zero where unlabelled, and its events.

    `groups` names the source recording of each class's events.
    """

    scores: FloatArray
    references: list[Event]
    groups: list[str]
    compute_evidence: EvidenceFunction | None


def select_calibration_audio(
    corpus: Corpus, detector: Detector, *, has_rate_limit: bool
) -> tuple[Corpus, list[Recording]]:
    """Return the usable audio that has timed labels, and the recordings with only review marks."""
    model_labels = {normalize_name(label) for label in detector.classes}
    other_labels = [label for label in corpus.classes if normalize_name(label) not in model_labels]
    if other_labels:
        logger.warning(
            "These labels are not among the model's classes, so they count as background: %s",
            ", ".join(other_labels),
        )
    if corpus.weak:
        logger.warning(
            "Skipping %d weakly labelled recordings: calibration needs event times",
            len(corpus.weak),
        )
    # Marks of other classes are about to be dropped, so reviews are identified first.
    reviewed_paths = {
        recording.path
        for recording in corpus.recordings
        if recording.checked is not None and reviews.is_review(recording.events + recording.checked)
    }
    corpus = corpus.strongly_labelled.with_classes(detector.classes)
    check_model_point_classes(corpus, detector.description)
    if any(corpus):
        corpus = exclude_trained_audio(corpus, TrainingRecord.from_files(detector.files))
    reviewed_recordings = [
        recording for recording in corpus.recordings if recording.path in reviewed_paths
    ]
    labelled_corpus = corpus.map(
        lambda recording: None if recording.path in reviewed_paths else recording
    )
    _check_labels(
        labelled_corpus,
        detector.classes,
        has_reviews=bool(reviewed_recordings),
        has_rate_limit=has_rate_limit,
    )
    logger.info("Calibration data: %s", corpus)
    return labelled_corpus, reviewed_recordings


def _check_labels(
    corpus: Corpus, classes: Sequence[str], *, has_reviews: bool, has_rate_limit: bool
) -> None:
    """Raise `InputError` if `corpus` cannot calibrate, and warn of the `classes` that it omits."""
    event_counts = corpus.count_events()
    if not (event_counts or has_reviews or (has_rate_limit and any(corpus))):
        raise InputError(
            f"the data has no timed events of {', '.join(classes)}. To calibrate on audio without "
            "events, set `max_false_alarms_per_hour` (--max-false-alarms-per-hour)"
        )
    if has_rate_limit and not (corpus.recordings or corpus.backgrounds):
        raise InputError(
            "`max_false_alarms_per_hour` needs labelled recordings, backgrounds or `negative` "
            "(--negative) audio. A rate cannot be measured on isolated sounds or review marks"
        )
    unchecked_classes = corpus.find_unchecked_classes()
    if positive_only_classes := [label for label in unchecked_classes if event_counts[label]]:
        raise InputError(
            f"with partial labels, nothing shows the absence of {', '.join(positive_only_classes)}"
            ". Label the spans that you checked as background, or add `negative` (--negative) audio"
        )
    if has_rate_limit and unchecked_classes:
        logger.warning(
            "The partial labels never mention %s, so the false alarm limit does not cover it. Add "
            "`negative` (--negative) audio to include it",
            ", ".join(unchecked_classes),
        )
    unlabelled_classes = [label for label in classes if not event_counts[label]]
    if event_counts and unlabelled_classes:
        logger.warning(
            "These classes have no labelled events, so they are not tuned for F1: %s",
            ", ".join(unlabelled_classes),
        )


def score_recordings(detector: Detector, corpus: Corpus) -> Iterator[ScoredAudio]:
    """Score each background and recording once, with times relative to its `start`."""
    hop_seconds, classes = detector.hop_seconds, detector.classes
    unique_recordings = {
        (recording.path, recording.start): recording
        for recording in corpus.backgrounds + corpus.recordings
    }
    for recording in unique_recordings.values():
        scores = np.maximum(detector.scores(recording.path), _MIN_KNOWN_SCORE)
        if recording.checked is not None:
            annotation_mask = compute_annotation_mask(
                recording.checked, classes, frame_count=len(scores), hop_seconds=hop_seconds
            )
            event_mask = encode_frame_targets(
                recording.events, classes, frame_count=len(scores), hop_seconds=hop_seconds
            )
            scores *= np.maximum(annotation_mask, event_mask)
        start_frame = math.ceil(recording.start / hop_seconds)
        stop_frame = math.ceil(recording.end / hop_seconds)
        start_seconds = start_frame * hop_seconds
        references = [
            replace(
                event,
                onset=max(event.onset - start_seconds, 0),
                offset=min(event.offset, recording.end) - start_seconds,
            )
            for event in recording.events
            if event.offset >= start_seconds
        ]
        yield ScoredAudio(
            scores[start_frame:stop_frame],
            references,
            [recording.group] * len(classes),
            detector.create_evidence_function(recording.path, start=start_seconds),
        )


def score_mixtures(detector: Detector, corpus: Corpus, recipe: Recipe) -> Iterator[ScoredAudio]:
    """Mix the isolated sounds of `corpus`, if it has any, into validation clips and score them."""
    if not corpus.sounds:
        return
    training_config, features = recipe.training, detector.description.front_end
    mixing_config = replace(recipe.mixing, event_share=training_config.validation_event_share)
    corpus = corpus.map(lambda recording: replace(recording, channel=detector.channel))
    mixer = create_plain_mixer(corpus, mixing_config, features.sample_rate)
    mono_detector = detector.with_channel(0)
    for mixture_index in range(training_config.validation_mixtures):
        rng = np.random.default_rng([training_config.split_seed, mixture_index])
        samples, events = mixer.create_mixture(features.clip_samples, rng)
        yield ScoredAudio(
            mono_detector.scores(samples, features.sample_rate),
            events,
            list_source_groups(events, detector.classes),
            mono_detector.create_evidence_function(samples, features.sample_rate),
        )


def list_evidence_functions(scored_audio: Sequence[ScoredAudio]) -> list[EvidenceFunction]:
    """Return the verifier's function for each of `scored_audio`, or none without a verifier."""
    return [audio.compute_evidence for audio in scored_audio if audio.compute_evidence]


def count_known_frames(scores: Sequence[FloatArray]) -> int:
    """Count the frames in which at least one class is not masked."""
    return sum(int(np.sum(recording_scores.any(axis=1))) for recording_scores in scores)
