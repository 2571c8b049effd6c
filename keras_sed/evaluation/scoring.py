"""`evaluate`: scoring an event table, a table of tags or a detector against a reference."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from keras_sed.errors import InputError
from keras_sed.evaluation import metrics, pairing, protocols, reviews
from keras_sed.evaluation.curves import compute_curves, get_candidate_decoding
from keras_sed.evaluation.error_analysis import analyze_pairs
from keras_sed.evaluation.pairing import EventSource, FileChoice, RecordingPair
from keras_sed.evaluation.psds import psds as compute_psds
from keras_sed.events import Event, EventTable
from keras_sed.inference.class_selection import index_classes
from keras_sed.inference.decoding import smooth_scores
from keras_sed.inference.detector import Detector
from keras_sed.labels.names import get_canonical_names, normalize_name
from keras_sed.labels.partial import is_event
from keras_sed.labels.points import find_point_classes
from keras_sed.labels.scanning import rename_events
from keras_sed.report import Protocol, Report, ReviewReport, TagReport
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

_INCOMPLETE_LABELS_ERROR = (
    "curves (--curves) and confusion (--confusion) need labelled events with times; got {}"
)


def evaluate(
    reference: EventSource,
    estimate: EventSource | Detector,
    *,
    audio: PathLike | None = None,
    psds: bool = False,
    curves: bool = False,
    confusion: bool = False,
    tags: bool = False,
    skip_missing: bool = False,
    protocol: str | None = None,
    files: FileChoice | None = None,
    collar_seconds: float | None = None,
    offset_share: float | None = None,
    segment_seconds: float | None = None,
    classes: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    label_column: str = "",
    columns: Sequence[str] = (),
    labels: Literal["complete", "partial"] = "complete",
    trust_detections: bool = False,
) -> Report | TagReport:
    """Compute event-based and segment-based metrics over every file that `reference` lists.

    If either side has only tags, audio tagging is scored instead. Against review marks, only
    precision is defined.

    Args:
        reference: The reference events, or a label file, or a directory of label files.
        estimate: The detections, in any of those forms; or a detector, to run on the reference's
            recordings.
        audio: With a detector, the directory of the recordings. Default: that of `reference`.
        psds: With a detector, add PSDS1 and PSDS2 of its smoothed scores.
        curves: Add precision-recall curves and average precision, with events matched by overlap.
            They cover a table's scored detections, or a detector's candidates at every threshold.
        confusion: Add the confusion table, with misses and false positives.
        tags: Score which classes each file contains, even if both sides have times.
        skip_missing: With a detector, skip the files that are not in `audio`.
        protocol: `"dcase2019"` or `"dcase2017"`. Default: `"dcase2019"`, with a collar of at most
            half the median duration of the reference's shortest class.
        files: For detections in files that `reference` does not list: `"reference"` ignores them,
            and `"all"` counts them as false alarms. By default they are an error.
        collar_seconds: The onset and offset tolerance, in seconds. Default: the protocol's.
        offset_share: The offset tolerance as a fraction of the reference event's duration, from 0
            to 1. Default: the protocol's.
        segment_seconds: The segment length of the segment-based metrics, in seconds. Default: 1.
        classes: The classes to score. Default: all.
        rename: A mapping from old to new class names, applied to both sides.
        label_column: The reference's column of class names. Default: inferred from the header.
        columns: The column names of the reference's label files that have no header.
        labels: With `"partial"`, detections are scored only in the annotated regions.
        trust_detections: Accept a reference file that a detector wrote.

    Returns:
        A `Report`, whose `event` and `segment` each have `macro`, `micro` and `classes` metrics;
        or for tags, a `TagReport`. Print either for a table, or call `to_dict()`.

    Raises:
        InputError: If an argument or a label file is invalid, or the file names do not match.

    Example:
        >>> reference = EventTable([Event(1.0, 2.0, "dog"), Event(5.0, 6.0, "cat")])
        >>> evaluate(reference, EventTable([Event(1.1, 2.1, "dog")])).event.macro.f1
        0.5
    """
    choose_protocol = partial(
        protocols.choose_protocol,
        protocol,
        collar_seconds=collar_seconds,
        offset_share=offset_share,
        segment_seconds=segment_seconds,
    )
    choose_protocol(())  # Rejects invalid tolerances before any file is read.
    if files not in (None, "reference", "all"):
        raise InputError(f"files must be 'reference' or 'all'; got {files!r}")
    if labels not in ("complete", "partial"):
        raise InputError(f"labels must be 'complete' or 'partial'; got {labels!r}")
    if not isinstance(estimate, Detector) and (audio is not None or psds):
        raise InputError("audio (--audio) and psds (--psds) need a model as estimate; got a table")
    rename, is_partial = rename or {}, labels == "partial"
    references = pairing.read_table(
        reference,
        label_column=label_column,
        columns=columns,
        rename=rename,
        trust_detections=trust_detections,
        allow_tags=True,
    )
    if not references.filenames:
        raise InputError("the reference lists no files")
    tags = tags or _has_tags(references)
    psds_scores = candidates = None

    if isinstance(estimate, Detector):
        audio = pairing.find_audio_directory(reference) if audio is None else audio
        references, paths = pairing.resolve_audio(references, audio, skip_missing=skip_missing)
        if estimate.description.runtime == "pretrained":
            estimate, rename = _select_labelled_classes(estimate, references, rename)
        if psds:
            has_marks = any(event.status or not event.label for event in references)
            if tags or is_partial or classes or has_marks:
                raise InputError(
                    "PSDS needs complete labels with times, and scores all of their classes"
                )
            detections, psds_scores = _detect_with_psds(estimate, references, paths, rename)
        else:
            detections = _detect_recordings(estimate, paths, tags=tags)
        estimates = EventTable(rename_events(detections, rename), paths)
        if curves and not tags:
            candidates = EventTable(
                rename_events(_detect_candidates(estimate, paths), rename), paths
            )
    else:
        estimates = pairing.read_table(estimate, rename=rename, allow_tags=True)
        tags = tags or _has_tags(estimates)
        if references and estimates and references[0].score and estimates[0].score is None:
            logger.warning("Only the reference has scores. Are reference and estimate swapped?")

    if tags:
        if curves or confusion:
            raise InputError(_INCOMPLETE_LABELS_ERROR.format("tags"))
        return _score_tags(references, estimates, files, classes, is_partial)
    pair_with_references = partial(
        pairing.pair_recordings, references, files=files, classes=classes, partial=is_partial
    )
    pairs = pair_with_references(estimates)
    report = replace(_score_events(pairs, classes, choose_protocol), psds=psds_scores)
    if (curves or confusion) and isinstance(report, ReviewReport):
        raise InputError(_INCOMPLETE_LABELS_ERROR.format("review marks"))
    if confusion:
        analysis = analyze_pairs(pair for pair in pairs if not pair.is_reviewed)
        report = replace(report, confusion=analysis.count_confusions())
    if curves:
        pairs = pairs if candidates is None else pair_with_references(candidates)
        labelled_pairs = [pair for pair in pairs if not pair.is_reviewed]
        report = replace(report, curves=compute_curves(labelled_pairs))
    return report


def _has_tags(table: EventTable) -> bool:
    return any(event.status == "tag" for event in table)


def _select_labelled_classes(
    detector: Detector, references: EventTable, rename: Mapping[str, str]
) -> tuple[Detector, dict[str, str]]:
    """Restrict a pretrained classifier to the classes of `references`, under their names there."""
    index = index_classes(detector.description, detector.classes)
    labels = get_canonical_names(event.label for event in references if is_event(event))
    new_names = {name: label for label in labels.values() for name in index.find_classes(label)}
    for old_name, label in rename.items():
        if normalize_name(label) in labels:
            new_names |= dict.fromkeys(index.find_classes(old_name), label)
    remedy = "Pair them with rename (--rename 'MODEL CLASS=LABEL'), as in 'Bark=dog_bark'"
    if not new_names:
        raise InputError(f"none of the reference's classes is a class of the model. {remedy}")
    if unmatched_keys := labels.keys() - set(map(normalize_name, new_names.values())):
        names = ", ".join(sorted(labels[key] for key in unmatched_keys))
        logger.warning("These classes are not in the model: %s. %s", names, remedy)
    return detector.with_classes(list(new_names)), new_names


def _detect_recordings(detector: Detector, paths: Mapping[str, Path], *, tags: bool) -> list[Event]:
    """Return what `detect` would write, with or without `--tags`."""
    if tags:
        return [
            Event(0, 0, label, score, name)
            for name, path in paths.items()
            for label, score in detector.tags(path).items()
        ]
    return [event for name, path in paths.items() for event in detector.detect_file(path, name)]


def _detect_candidates(detector: Detector, paths: Mapping[str, Path]) -> list[Event]:
    """Return the events of `detector` together with the candidates under its thresholds."""
    decoding = get_candidate_decoding(detector.description.decoding)
    detector = copy(detector)
    detector.description = replace(detector.description, decoding=decoding)
    return _detect_recordings(detector, paths, tags=False)


def _detect_with_psds(
    detector: Detector, references: EventTable, paths: Mapping[str, Path], rename: Mapping[str, str]
) -> tuple[list[Event], dict[str, float]]:
    placeholders = [Event(0, 0, name) for name in detector.classes]
    classes = [event.label for event in rename_events(placeholders, rename)]
    if len(set(map(normalize_name, classes))) < len(classes):
        raise InputError("with psds, rename must not merge classes of the model")
    detections, smoothed_scores = [], {}
    for name, path in paths.items():
        scores = detector.scores(path)
        detections += detector.decode(scores, name, audio=path)
        blocks = smooth_scores([scores], detector.description.decoding)
        smoothed_scores[name] = np.concatenate([scores[:0], *blocks])
    return detections, compute_psds(references, smoothed_scores, classes, detector.hop_seconds)


def _score_events(
    pairs: Sequence[RecordingPair],
    classes: Sequence[str],
    choose_protocol: Callable[[Iterable[Event]], Protocol],
) -> Report:
    _require_classes(classes, _list_classes(pairs))
    if reviewed_pairs := [pair for pair in pairs if pair.is_reviewed]:
        pairs = [pair for pair in pairs if not pair.is_reviewed]
        if not any(pair.references for pair in pairs):
            return reviews.score_review(
                [pair.references for pair in reviewed_pairs],
                [pair.detections for pair in reviewed_pairs],
            )
        logger.warning("%d recordings with only review marks are not scored", len(reviewed_pairs))
    references = [pair.references for pair in pairs]
    estimates = [pair.detections for pair in pairs]
    protocol = choose_protocol(event for events in references for event in events)
    if protocol != choose_protocol(()):
        logger.info(
            "Using a collar of %g s, derived from the duration of the reference's events or the "
            "spacing of its points. --protocol or --collar overrides it",
            protocol.collar_seconds,
        )
    _warn_of_point_estimates(references, estimates, protocol)
    return metrics.score_events(references, estimates, _list_classes(pairs), protocol)


def _warn_of_point_estimates(
    references: metrics.EventsByFile, estimates: metrics.EventsByFile, protocol: Protocol
) -> None:
    """Warn of the classes that are estimated as points, but whose offsets are scored."""
    labels = find_point_classes(chain.from_iterable(estimates))
    if labels and protocol.offset_share is not None:
        labels &= {event.label for event in chain.from_iterable(references)}
        if labels := labels - find_point_classes(chain.from_iterable(references)):
            logger.warning(
                "The estimate has points of %s, but the reference has intervals, so the offsets "
                "may not match. To score onsets only, use --protocol dcase2017 with --collar",
                ", ".join(sorted(labels)),
            )


def _score_tags(
    references: EventTable,
    estimates: EventTable,
    files: FileChoice | None,
    classes: Sequence[str],
    is_partial: bool,
) -> TagReport:
    recordings = pairing.match_recordings(references, estimates, files)
    if is_partial or any(reviews.is_review(annotations) for annotations, _ in recordings):
        raise InputError(
            "tags can be scored only against complete labels: review marks and partial labels "
            "do not show which classes a recording lacks"
        )
    names = get_canonical_names(event.label for event in estimates if is_event(event))
    names |= get_canonical_names(event.label for event in references if is_event(event))
    _require_classes(classes, names)
    selected_classes = set(map(normalize_name, classes)) or set(names)

    def collect_tags(events: Iterable[Event]) -> set[str]:
        labels = {normalize_name(event.label) for event in events if is_event(event)}
        return {names[label] for label in labels & selected_classes}

    reference_tags, estimated_tags = [], []
    for annotations, detections in recordings:
        expected, actual = collect_tags(annotations), collect_tags(detections)
        reference_tags.append(expected)
        # A masked span may contain any class, so no tag of its recording is known to be false.
        estimated_tags.append(actual if all(map(is_event, annotations)) else actual & expected)
    scored_classes = sorted({tag for tags in (*reference_tags, *estimated_tags) for tag in tags})
    return metrics.score_tags(reference_tags, estimated_tags, scored_classes)


def _list_classes(pairs: Sequence[RecordingPair]) -> list[str]:
    return sorted({event.label for pair in pairs for event in (*pair.references, *pair.detections)})


def _require_classes(classes: Sequence[str], available_classes: Iterable[str]) -> None:
    normalized_names = set(map(normalize_name, available_classes))
    if absent_classes := [name for name in classes if normalize_name(name) not in normalized_names]:
        raise InputError(
            f"classes includes {', '.join(absent_classes)}, of which neither the reference nor "
            "the estimate has events"
        )
