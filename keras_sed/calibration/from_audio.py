"""`recalibrate`: tune an existing detector's decoding on new audio, without TensorFlow."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from keras_sed import recipes
from keras_sed.calibration import search
from keras_sed.calibration.calibration_audio import (
    ScoredAudio,
    count_known_frames,
    list_evidence_functions,
    score_mixtures,
    score_recordings,
    select_calibration_audio,
)
from keras_sed.calibration.precision import ClassOutcomes, report_precision
from keras_sed.calibration.precision_outcomes import (
    LabelledCandidates,
    check_precision_report,
    collect_outcomes,
    fit_min_precision,
    log_review_sampling,
)
from keras_sed.data import discovery
from keras_sed.data.corpus import Corpus, Recording
from keras_sed.data.discovery import DataSource, Directories
from keras_sed.data.points import convert_points_to_spans
from keras_sed.errors import InputError
from keras_sed.evaluation import metrics, protocols, reviews
from keras_sed.evaluation.curves import get_candidate_decoding
from keras_sed.events import Event
from keras_sed.inference.backends.pretrained import format_unsupported_error
from keras_sed.inference.calibration_set import decode_clips
from keras_sed.inference.decoding import Decoding
from keras_sed.inference.detector import Detector
from keras_sed.inference.verifier import uses_verifier
from keras_sed.labels.partial import select_evaluable_detections
from keras_sed.recipes import Calibration, Reading, Recipe
from keras_sed.report import PrecisionReport, Report, ReviewReport
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

_MAX_USABLE_THRESHOLD = 0.9995
# With no false alarms in h hours, the true rate is below 3 / h at 95% confidence.
_RULE_OF_THREE_COUNT = 3
# The fields of `Decoding` that are reset to their defaults when a calibration setting changes.
_DECODING_FIELDS_BY_SETTING = {
    "decoder": ("thresholds", "bounds", "score_models"),
    "median_filters": ("median_frames",),
    "smoothing_frames": ("smoothing_frames",),
    "monophonic": ("monophonic",),
}


@dataclass(frozen=True)
class CalibrationResult:
    """A calibrated detector, with its scores on the labelled audio and on the review marks."""

    detector: Detector
    report: Report | None
    review_report: ReviewReport | None

    def __str__(self) -> str:
        lines = []
        if self.report and self.report.event.micro.references:
            lines.append(str(self.report))
        elif self.report:
            lines.append(str(self.report.false_alarms))
            lines.append("The audio has no complete labels of events, so misses were not measured")
        if precision_report := self.detector.description.precision:
            return "\n".join([*lines, str(precision_report)])
        if self.review_report:
            lines.append(str(self.review_report))
        decoding = self.detector.description.decoding
        thresholds = ", ".join(
            f"{label} {threshold:.4g}"
            for label, threshold in zip(self.detector.classes, decoding.thresholds, strict=True)
        )
        lines.append(f"Thresholds: {thresholds}")
        return "\n".join(lines)


def recalibrate(
    detector: Detector,
    data: Directories = (),
    *,
    negative: Directories = (),
    tables: Mapping[PathLike, PathLike] | None = None,
    max_false_alarms_per_hour: float | None = None,
    min_precision: float | None = None,
    skip_missing: bool = False,
    trust_detections: bool = False,
    **settings: Any,
) -> Detector:
    """Tune a detector's thresholds and post-processing on new audio, without training.

    Each class with labelled events gets the decoding with the best event F1. A class with only
    review marks gets the threshold that contradicts the fewest of them. Audio that the network
    trained on is excluded.

    Args:
        detector: A trained or exported detector.
        data: Directories of labelled recordings, or soundbanks.
        negative: Directories of audio that contains none of the classes.
        tables: Label tables, each mapped to the directory of its audio.
        max_false_alarms_per_hour: If set, thresholds are then raised until the false alarms of all
            classes together do not exceed this rate.
        min_precision: If set, each class instead gets the lowest threshold at which this fraction
            of its detections overlap a true event. A class that cannot reach it is disabled. The
            result's `description.precision` has the counts and confidence intervals.
        skip_missing: Whether to continue when a table names audio that does not exist.
        trust_detections: Whether to accept label tables that a detector wrote.
        settings: Overrides of the recipe's calibration settings, such as `decoder="events"`, or of
            its reading settings. `rename` and `channel` default to those of training.

    Returns:
        A detector with the same network and the new decoding.

    Raises:
        InputError: If the audio has no usable labels, no class reaches `min_precision`, or
            `settings` names another kind of setting.

    Example:
        ```python
        strict = keras_sed.recalibrate(detector, negative="quiet/", max_false_alarms_per_hour=1)
        ```
    """
    return calibrate_on_sources(
        detector,
        discovery.collect_sources(data, tables=tables, negative=negative),
        settings,
        max_false_alarms_per_hour=max_false_alarms_per_hour,
        min_precision=min_precision,
        skip_missing=skip_missing,
        trust_detections=trust_detections,
    ).detector


def calibrate_on_sources(
    detector: Detector,
    sources: Sequence[DataSource],
    settings: Mapping[str, Any],
    *,
    max_false_alarms_per_hour: float | None,
    skip_missing: bool,
    trust_detections: bool,
    min_precision: float | None = None,
) -> CalibrationResult:
    """Run `recalibrate` on `sources`, and return its scores too."""
    max_rate = max_false_alarms_per_hour
    if max_rate is not None and not 0 <= max_rate < math.inf:
        raise InputError(f"max_false_alarms_per_hour must be 0 or more, and finite; got {max_rate}")
    if min_precision is not None and not 0 < min_precision < 1:
        raise InputError(
            "min_precision (--min-precision) must be above 0 and below 1, such as 0.9; "
            f"got {min_precision:g}"
        )
    if detector.description.runtime == "pretrained":
        raise InputError(format_unsupported_error("calibrated"))
    recipe = _apply_settings(detector, settings)
    detector = detector.with_channel(recipe.reading.channel)
    corpus = discovery.load_corpus(
        sources,
        replace(recipe.reading, channel=0),  # The detector selects it, and accepts mono files too.
        skip_missing=skip_missing,
        trust_detections=trust_detections,
        use_unlabelled=False,
        known_classes=detector.classes,
    )
    labelled_corpus, reviewed_recordings = select_calibration_audio(
        corpus, detector, has_rate_limit=max_rate is not None
    )
    event_counts = labelled_corpus.count_events()
    if event_counts:
        config = _choose_collar(recipe.calibration, labelled_corpus, settings)
        recipe = replace(recipe, calibration=config)
    classes, hop_seconds, config = detector.classes, detector.hop_seconds, recipe.calibration

    scored_recordings = list(score_recordings(detector, labelled_corpus))
    scored_audio = [*scored_recordings, *score_mixtures(detector, labelled_corpus, recipe)]
    scores = [audio.scores for audio in scored_audio]
    references = [audio.references for audio in scored_audio]
    groups = [audio.groups for audio in scored_audio]
    evidence_functions = list_evidence_functions(scored_audio)
    decoding = _create_initial_decoding(detector, labelled_corpus, config)
    if event_counts:
        decoding = search.tune_decoding(
            scores,
            references,
            decoding,
            classes,
            hop_seconds,
            config,
            groups=groups,
            is_causal=recipe.features.causal,
            evidence_functions=evidence_functions,
            prefers_evidence=bool(
                detector.verifier and detector.verifier.head.rejects_unknown_sounds
            ),
            shares_bias=min_precision is not None,
        )
    if uses_verifier(detector.description.decoding) and not uses_verifier(decoding):
        logger.warning(
            "The verifier now has a weight of 0, because it does not help on this audio or with "
            "these settings. Unknown sounds will no longer be rejected"
        )

    unlabelled_classes = set(classes) - set(event_counts)
    confirmed_events = [recording.events for recording in reviewed_recordings]
    if min_precision is None:
        candidates = _find_reviewed_candidates(detector, decoding, reviewed_recordings)
        tunable_candidates = [
            [event for event in events if event.label in unlabelled_classes]
            for events in candidates
        ]
        decoding = reviews.tune_thresholds_on_marks(
            decoding, classes, confirmed_events, tunable_candidates
        )
    else:
        log_review_sampling(reviewed_recordings)
        collect = partial(_collect_outcomes, detector, scored_audio, reviewed_recordings)
        decoding, outcomes = fit_min_precision(decoding, classes, min_precision, collect)

    if max_rate is not None:  # Mixtures repeat their backgrounds, so they add no hours.
        decoding = _limit_false_alarms(detector, decoding, scored_recordings, max_rate)
    thresholds = dict(zip(classes, decoding.thresholds, strict=True))
    report = review_report = precision_report = None
    if min_precision is None:
        _warn_of_unusable_thresholds(thresholds)
    else:
        precision_report = report_precision(outcomes, thresholds, min_precision)
        check_precision_report(precision_report, has_mixtures=bool(labelled_corpus.sounds))

    if scored_audio:
        report = metrics.score_with_false_alarms(
            references,
            decode_clips(scores, decoding, classes, hop_seconds, evidence_functions),
            classes,
            protocols.get_calibration_protocol(config),
            count_known_frames(scores) * hop_seconds,
            groups,
        )
    if reviewed_recordings and min_precision is None:
        detections = [
            [event for event in events if (event.score or 0) > thresholds[event.label]]
            for events in candidates
        ]
        review_report = reviews.score_review(confirmed_events, detections)
    weak_classes = [label for label in detector.weak_classes if label in unlabelled_classes]
    detector = _replace_decoding(detector, recipe, decoding, report, precision_report, weak_classes)
    return CalibrationResult(detector, report, review_report)


def _apply_settings(detector: Detector, settings: Mapping[str, Any]) -> Recipe:
    """Return the detector's recipe with `settings`, which may change calibration and reading."""
    stored_recipe = recipes.from_table(detector.description.recipe)
    reading = Reading(rename=stored_recipe.reading.rename, channel=detector.channel)
    recipe = recipes.load(replace(stored_recipe, reading=reading), settings)
    permitted_recipe = replace(
        stored_recipe,
        calibration=recipe.calibration,
        reading=replace(recipe.reading, classes=()),
        from_data=recipe.from_data,
    )
    if recipe != permitted_recipe:
        raise InputError(
            "only calibration and reading settings, other than `classes`, can change after "
            f"training; got {', '.join(settings)}"
        )
    return recipe


def _choose_collar(config: Calibration, corpus: Corpus, settings: Mapping[str, Any]) -> Calibration:
    """Return `config` with the collar that `evaluate` would use on `corpus`.

    A collar in `settings` is kept, and a protocol that they or the recipe name keeps its own.
    """
    setting_names = {key.rpartition(".")[2] for key in settings}
    if "collar_seconds" in setting_names:
        return config
    if "protocol" in setting_names or not config.collar_seconds:
        return replace(config, collar_seconds=0.0)
    events = (event for recording in convert_points_to_spans(corpus) for event in recording.events)
    return replace(config, collar_seconds=protocols.choose_collar_seconds(events))


def _create_initial_decoding(detector: Detector, corpus: Corpus, config: Calibration) -> Decoding:
    """Return the detector's decoding, with defaults for only those fields that `config` changes."""
    stored_config = recipes.from_table(detector.description.recipe).calibration
    event_seconds = search.get_event_seconds(
        detector.classes, corpus.compute_median_event_seconds()
    )
    event_frames = [seconds / detector.hop_seconds for seconds in event_seconds]
    default_decoding = search.create_default_decoding(config, event_frames)
    changes = {
        field_name: getattr(default_decoding, field_name)
        for setting, field_names in _DECODING_FIELDS_BY_SETTING.items()
        if getattr(config, setting) != getattr(stored_config, setting)
        for field_name in field_names
    }
    return replace(detector.description.decoding, **changes)


def _find_reviewed_candidates(
    detector: Detector, decoding: Decoding, recordings: Sequence[Recording]
) -> list[list[Event]]:
    """Return each recording's candidate events that overlap a mark, whatever their scores."""
    candidate_decoding = get_candidate_decoding(decoding, max_threshold=0.0)
    candidates = _decode_recordings(detector, candidate_decoding, recordings)
    return [
        select_evaluable_detections(events, recording.events, recording.checked)
        for events, recording in zip(candidates, recordings, strict=True)
    ]


def _decode_recordings(
    detector: Detector, decoding: Decoding, recordings: Sequence[Recording]
) -> list[list[Event]]:
    scores = (detector.scores(recording.path) for recording in recordings)
    functions = (detector.create_evidence_function(recording.path) for recording in recordings)
    return decode_clips(
        scores, decoding, detector.classes, detector.hop_seconds, list(filter(None, functions))
    )


def _collect_outcomes(
    detector: Detector,
    scored_audio: Sequence[ScoredAudio],
    reviewed_recordings: Sequence[Recording],
    decoding: Decoding,
) -> dict[str, ClassOutcomes]:
    """Return whether each candidate of `decoding` is true, by the labels and the review marks."""
    candidate_decoding = get_candidate_decoding(decoding)
    candidates = decode_clips(
        (audio.scores for audio in scored_audio),
        candidate_decoding,
        detector.classes,
        detector.hop_seconds,
        list_evidence_functions(scored_audio),
    )
    reviewed_candidates = _decode_recordings(detector, candidate_decoding, reviewed_recordings)
    return collect_outcomes(
        (
            LabelledCandidates(audio.references, events, audio.groups)
            for audio, events in zip(scored_audio, candidates, strict=True)
        ),
        zip(reviewed_recordings, reviewed_candidates, strict=True),
        dict(zip(detector.classes, decoding.thresholds, strict=True)),
    )


def _limit_false_alarms(
    detector: Detector, decoding: Decoding, recordings: Sequence[ScoredAudio], max_rate: float
) -> Decoding:
    """Return `decoding` with at most `max_rate` false alarms per hour in `recordings`."""
    classes, hop_seconds = detector.classes, detector.hop_seconds
    scores = [recording.scores for recording in recordings]
    references = [recording.references for recording in recordings]
    hours = count_known_frames(scores) * hop_seconds / 3600
    detections = decode_clips(
        scores,
        replace(decoding, monophonic=False),
        classes,
        hop_seconds,
        list_evidence_functions(recordings),
    )
    false_alarms = metrics.find_false_alarms(references, detections)
    decoding = metrics.limit_false_alarms(decoding, false_alarms, classes, max_rate * hours)

    logger.info(
        "The limit of %g false alarms per hour was applied to %.3g hours of audio", max_rate, hours
    )
    if max_rate * hours < _RULE_OF_THREE_COUNT:
        remedy = "No amount of audio can confirm a rate of 0"
        if max_rate:
            remedy = f"At 95% confidence, that takes {_RULE_OF_THREE_COUNT / max_rate:.3g} hours"
        logger.warning(
            "That is too little audio to show that the limit holds on new recordings. %s", remedy
        )
    return decoding


def _warn_of_unusable_thresholds(thresholds: Mapping[str, float]) -> None:
    labels = [label for label, threshold in thresholds.items() if threshold > _MAX_USABLE_THRESHOLD]
    if labels:
        logger.warning(
            "The new threshold of %s is above %g, so almost nothing will be detected. Check "
            "whether true events are unlabelled or marked as rejected",
            " and ".join(labels),
            _MAX_USABLE_THRESHOLD,
        )


def _replace_decoding(
    detector: Detector,
    recipe: Recipe,
    decoding: Decoding,
    report: Report | None,
    precision_report: PrecisionReport | None,
    weak_classes: Sequence[str],
) -> Detector:
    """Return a copy of `detector` with `decoding`, and with `report` as its validation scores.

    Without a `report`, the previous scores are kept only if the decoding is unchanged.
    """
    config = detector.description
    has_new_scores = report is not None
    if report is None and decoding == config.decoding:
        report = config.validation
    stored_recipe = recipes.from_table(config.recipe)
    reading = replace(stored_recipe.reading, channel=recipe.reading.channel)
    recipe_table = recipes.to_table(replace(recipe, reading=reading))
    changed_sections = {name: recipe_table[name] for name in ("calibration", "reading")}
    config = replace(
        config,
        decoding=decoding,
        validation=report,
        precision=precision_report,
        recipe=config.recipe | changed_sections,
    )
    if has_new_scores:
        config = config.with_held_out_validation()
    return Detector(config.with_weak_classes(weak_classes), detector.files, detector.scorer)
