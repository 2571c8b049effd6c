"""Attaching labels to recordings, and merging the labels of several sources."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from keras_sed.data.corpus import CORPUS_PARTS, Corpus, Recording, create_tag
from keras_sed.data.issues import IssueCollector
from keras_sed.errors import InputError, format_list
from keras_sed.events import Event
from keras_sed.labels.names import normalize_name
from keras_sed.labels.partial import (
    BACKGROUND_LABELS,
    AnnotatedRegions,
    is_fully_annotated,
    is_reviewed,
    restrict_to_classes,
    select_covered_events,
    split_annotations,
)
from keras_sed.labels.readers import drop_duplicate_annotations
from keras_sed.labels.scanning import ResolvedFile, locate_audio

logger = logging.getLogger(__name__)

_UNLABELLED_NAMES = {"unlabelled", "unlabeled"}


def apply_label_files(
    recordings: Mapping[str, Recording],
    label_files: Sequence[ResolvedFile],
    *,
    partial: bool,
    only_named: bool,
) -> Corpus:
    """Attach the annotations of `label_files` to `recordings`.

    A recording that is named without events is negative. One that is not named is unlabelled, or
    with `only_named` is dropped. It can be in several parts of the result, until `merge_corpora`.
    """
    annotations_by_kind: dict[str, dict[str, list[Event]]] = defaultdict(lambda: defaultdict(list))
    for label_file in label_files:
        for name, annotations in _group_annotations(label_file).items():
            if name in label_file.recordings:
                is_review = bool(annotations) and is_reviewed(annotations[0])
                kind = "reviewed" if is_review else label_file.kind
                annotations_by_kind[kind][label_file.recordings[name]] += (
                    annotation.with_names(filename="") for annotation in annotations
                )

    def select_recordings(kind: str) -> Iterator[tuple[Recording, list[Event]]]:
        for name, recording in recordings.items():
            if name in annotations_by_kind[kind]:
                yield recording, annotations_by_kind[kind][name]

    strong = []
    for recording, annotations in (*select_recordings("strong"), *select_recordings("reviewed")):
        unique_annotations = list(drop_duplicate_annotations(annotations))
        events, regions = split_annotations(unique_annotations, partial=partial)
        strong.append(replace(recording, events=events, checked=regions))
    weak = (
        replace(recording, events=tuple(create_tag(tag.label) for tag in tags))
        for recording, tags in select_recordings("weak")
    )
    named_unlabelled = (recording for recording, _ in select_recordings("unlabelled"))
    return Corpus(
        recordings=tuple(strong),
        weak=tuple(weak),
        unlabelled=tuple(named_unlabelled if only_named else recordings.values()),
    )


def report_missing_audio(
    label_files: Sequence[ResolvedFile], issues: IssueCollector, *, skip_missing: bool
) -> None:
    """Record an error, or with `skip_missing` warn, for the names that resolve to no recording."""
    descriptions = []
    for label_file in label_files:
        if not (label_file.annotations or label_file.has_filenames):
            continue
        for name, row in label_file.first_rows.items():
            if name not in label_file.recordings:
                location = f"{label_file.path}, row {row}" if row else label_file.path
                description = f"{name} (in {location})"
                if locate_audio(label_file, name):
                    description += ": exists, but outside the audio directory of that table"
                descriptions.append(description)
    if not descriptions:
        return
    problem = f"labels name {len(descriptions)} audio files that are missing"
    if skip_missing:
        logger.warning("Continuing, although %s", problem)
    else:
        remedy = "Pass skip_missing=True (--skip-missing) to continue without them"
        issues.errors.append(f"{problem}. {remedy}:{format_list(descriptions, max_count=1000)}")


def apply_class_directories(
    directory: Path, recordings: Mapping[str, Recording]
) -> tuple[Corpus, Corpus]:
    """Tag each recording with the name of its top subdirectory.

    Returns:
        The tagged and the unlabelled recordings; and separately, those in a negative subdirectory.
    """
    if top_level_names := [name for name in recordings if "/" not in name]:
        raise InputError(
            f"{directory}: these files are in no class's directory:{format_list(top_level_names)}"
        )
    weak, negative, unlabelled = [], [], []
    for name, recording in recordings.items():
        label = name.partition("/")[0]
        if normalize_name(label) in _UNLABELLED_NAMES:
            unlabelled.append(recording)
        elif normalize_name(label) in BACKGROUND_LABELS:
            negative.append(recording)
        else:
            weak.append(replace(recording, events=(create_tag(label),)))
    return Corpus(weak=tuple(weak), unlabelled=tuple(unlabelled)), Corpus(weak=tuple(negative))


def collect_named_classes(corpus: Corpus) -> set[str]:
    """Return the normalised names of the classes whose presence or absence is annotated."""
    labels = {
        annotation.label
        for recording in corpus
        for annotation in (*recording.events, *(recording.checked or ()))
    }
    return set(map(normalize_name, labels)) - {""}


def mask_other_classes(corpus: Corpus, classes: Collection[str], *, partial: bool) -> Corpus:
    """Restrict the annotated regions of the recordings in `corpus` to `classes`.

    With `partial`, spans that are labelled as background stay annotated for every class. So do a
    soundbank's sounds and backgrounds.
    """

    @cache
    def restrict_regions(regions: AnnotatedRegions) -> AnnotatedRegions:
        return restrict_to_classes(regions, sorted(classes))

    def mask_recording(recording: Recording) -> Recording:
        regions = recording.checked
        if regions is not None and (partial or all(region.label for region in regions)):
            return recording
        return replace(recording, checked=restrict_regions(regions))

    return replace(
        corpus,
        recordings=tuple(map(mask_recording, corpus.recordings)),
        weak=tuple(map(mask_recording, corpus.weak)),
    )


def find_classes_without_negatives(corpus: Corpus) -> list[str]:
    """Return the classes that tag every recording that is annotated for them."""
    if corpus.sounds:
        return []
    candidates = {event.label for recording in corpus.weak for event in recording.events}
    weak_recordings = set(corpus.weak)
    for recording in (*corpus.recordings, *corpus.weak):
        annotated_classes = {region.label for region in recording.checked or ()}
        if recording.checked is None or "" in annotated_classes:
            annotated_classes = candidates
        tags = (
            {event.label for event in recording.events} if recording in weak_recordings else set()
        )
        candidates -= annotated_classes - tags
    return sorted(candidates)


def merge_corpora(corpora: Sequence[Corpus], issues: IssueCollector) -> Corpus:
    """Merge `corpora`, keeping each file in the part with its most informative labels."""
    versions_by_path: dict[Path, dict[str, list[Recording]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for part in CORPUS_PARTS:
        for corpus in corpora:
            for recording in getattr(corpus, part):
                versions_by_path[recording.path.resolve()][part].append(recording)
    recordings_by_part: dict[str, list[Recording]] = defaultdict(list)
    for versions_by_part in versions_by_path.values():
        best_part, *other_parts = versions_by_part
        recording = _merge_recordings(versions_by_part[best_part])
        recordings_by_part[best_part].append(recording)
        if best_part != "recordings":
            continue
        issues.errors += _find_disagreements(recording, versions_by_part)
        # A negative can be a background too, and partial labels do not replace a file's tags.
        compatible_parts = {"backgrounds"}
        if recording.checked is not None:
            compatible_parts |= {"sounds", "weak"}
        second_part = next((part for part in other_parts if part in compatible_parts), None)
        if second_part is None:
            continue
        second_version = _merge_recordings(versions_by_part[second_part])
        is_redundant = second_part == "weak" and all(
            is_fully_annotated(recording.checked, tag.label) for tag in second_version.events
        )
        if not is_redundant:
            recordings_by_part[second_part].append(second_version)
    return Corpus((), **{part: tuple(recordings_by_part[part]) for part in CORPUS_PARTS})


def _group_annotations(label_file: ResolvedFile) -> dict[str, list[Event]]:
    annotations_by_name: dict[str, list[Event]] = {name: [] for name in label_file.first_rows}
    for annotation in label_file.annotations:
        annotations_by_name[annotation.filename].append(annotation)
    return annotations_by_name


def _merge_recordings(versions: list[Recording]) -> Recording:
    """Merge the labels of one file. An event that is both labelled and confirmed counts once."""
    events = list(dict.fromkeys(event for version in versions for event in version.events))
    confirmed_events = [event for event in events if is_reviewed(event)]
    labelled_events = [event for event in events if not is_reviewed(event)]
    duplicates = set(select_covered_events(confirmed_events, labelled_events))
    regions = None
    if all(version.checked is not None for version in versions):
        regions = tuple(region for version in versions for region in version.checked or ())
    unique_events = tuple(event for event in events if event not in duplicates)
    return replace(versions[0], events=unique_events, checked=regions)


def _find_disagreements(
    recording: Recording, versions_by_part: dict[str, list[Recording]]
) -> Iterator[str]:
    """Yield an error for each contradiction among the versions that `recording` merges."""
    versions = [version for part in versions_by_part.values() for version in part]
    strong_labels = {normalize_name(event.label) for event in recording.events}
    all_labels = {normalize_name(event.label) for version in versions for event in version.events}
    conflicting_labels = {
        label
        for label in all_labels - strong_labels
        if is_fully_annotated(recording.checked, label)
    }
    conflicting_labels |= {
        label
        for version in versions_by_part["recordings"]
        if not version.events
        for label in strong_labels
        if is_fully_annotated(version.checked, label)
    }
    if conflicting_labels:
        yield f"{recording.path}: its labels disagree on {', '.join(sorted(conflicting_labels))}"
    regions = (
        region for version in versions_by_part["recordings"] for region in version.checked or ()
    )
    for event in select_covered_events(recording.events, list(filter(is_reviewed, regions))):
        yield f"{event.location}: a review rejects this {event.label}. Remove one of the two rows"
