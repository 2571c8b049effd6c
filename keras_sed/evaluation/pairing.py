"""Pairing of a reference's recordings with those of an estimate, or with audio files."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from keras_sed.audio import find_audio_files, list_visible_files
from keras_sed.errors import InputError, format_list
from keras_sed.evaluation.reviews import is_review
from keras_sed.events import Event, EventTable
from keras_sed.labels.names import FileIndex, get_canonical_names, normalize_name
from keras_sed.labels.partial import is_event, select_evaluable_detections, split_annotations
from keras_sed.labels.readers import read_annotations
from keras_sed.labels.scanning import rename_events
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

EventSource: TypeAlias = EventTable | PathLike
FileChoice: TypeAlias = Literal["reference", "all"]


class RecordingPair(NamedTuple):
    """One recording's reference events, and the detections in its annotated regions."""

    references: list[Event]
    detections: list[Event]
    is_reviewed: bool


def read_table(
    source: EventSource,
    *,
    label_column: str = "",
    columns: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    trust_detections: bool = True,
    allow_tags: bool = False,
) -> EventTable:
    """Return all annotations of a table, a label file or a directory, including rejected ones."""
    if isinstance(source, EventTable):
        return EventTable(
            rename_events([*source, *source.rejected], rename or {}), source.filenames
        )
    return read_annotations(
        Path(source),
        label_column=label_column,
        columns=tuple(columns),
        rename=rename,
        trust_detections=trust_detections,
        allow_tags=allow_tags,
    )


def pair_recordings(
    reference: EventTable,
    estimate: EventTable,
    *,
    files: FileChoice | None,
    classes: Sequence[str] = (),
    partial: bool = False,
) -> list[RecordingPair]:
    """Pair the two tables' events by recording, with one spelling for each class."""
    selected_classes = set(map(normalize_name, classes))

    def select_events(annotations: Sequence[Event]) -> list[Event]:
        return [
            event
            for event in annotations
            if is_event(event)
            and (not selected_classes or normalize_name(event.label) in selected_classes)
        ]

    pairs = []
    for annotations, all_detections in match_recordings(reference, estimate, files):
        events, regions = split_annotations(annotations, partial=partial)
        detections = select_evaluable_detections(select_events(all_detections), events, regions)
        pairs.append(RecordingPair(select_events(events), detections, is_review(annotations)))
    names = get_canonical_names(event.label for pair in pairs for event in pair.detections)
    names |= get_canonical_names(event.label for pair in pairs for event in pair.references)
    for pair in pairs:
        for event_list in (pair.references, pair.detections):
            event_list[:] = [
                event.with_names(label=names[normalize_name(event.label)]) for event in event_list
            ]
    return pairs


def find_audio_directory(reference: EventSource) -> Path:
    """Return the directory of `reference`, as the default of `audio`."""
    if not isinstance(reference, EventTable):
        directory = Path(reference) if Path(reference).is_dir() else Path(reference).parent
        if list_visible_files(directory):
            return directory
    raise InputError(
        "scoring a model needs the reference's recordings, and its directory has none: "
        "pass their directory as audio (--audio DIR)"
    )


def resolve_audio(
    reference: EventTable, audio: PathLike, *, skip_missing: bool
) -> tuple[EventTable, dict[str, Path]]:
    """Return the part of `reference` whose recordings are in `audio`, and their paths.

    The recordings are named as in `audio`, so that two names for one file become one.
    """
    files = find_audio_files([audio])
    matches = FileIndex(files).match(reference.filenames, allow_lone_track=True)
    if missing_names := [name for name in reference.filenames if name not in matches]:
        file_count = len(reference.filenames)
        problem = f"{audio} lacks {len(missing_names)} of the reference's {file_count} files"
        if not (skip_missing and matches):
            raise InputError(
                f"{problem}. Pass their directory as audio (--audio), or set skip_missing "
                f"(--skip-missing) to score the others:{format_list(missing_names)}"
            )
        logger.warning("%s; scoring the others", problem)
    annotations = (
        event.with_names(filename=matches[event.filename])
        for event in reference
        if event.filename in matches
    )
    paths = {name: files[name] for name in matches.values()}
    return EventTable(annotations, matches.values()), paths


def match_recordings(
    reference: EventTable, estimate: EventTable, files: FileChoice | None
) -> list[tuple[list[Event], list[Event]]]:
    """Return the reference's annotations and the detections, for each recording that is scored."""
    references, estimates = reference.by_file(), estimate.by_file()
    matches = _match_names(reference.filenames, estimate.filenames)
    matched_names = set(matches.values())
    unlisted_events = {
        name: events for name, events in estimates.items() if name not in matched_names
    }
    ambiguous_names = [name for name, events in unlisted_events.items() if events]
    if files is None and ambiguous_names:
        detection_count = sum(map(len, unlisted_events.values()))
        raise InputError(
            f"{detection_count} detections are in {len(ambiguous_names)} files "
            f"that the reference, of {len(references)} files, does not list. Set files to 'all' "
            "(--files all) if they contain no events, or to 'reference' (--files reference) if "
            f"they were never annotated:{format_list(ambiguous_names, max_count=5)}"
        )
    if absent_count := len(references) - len(matches):
        logger.warning(
            "The estimate lacks %d of the reference's files, so they have no detections",
            absent_count,
        )
    pairs = [
        (annotations, estimates[matches[name]] if name in matches else [])
        for name, annotations in references.items()
    ]
    return pairs + [([], events) for events in unlisted_events.values() if files == "all"]


def _match_names(reference_names: Sequence[str], estimate_names: Sequence[str]) -> dict[str, str]:
    """Map the reference's file names to the estimate's. Either may have the longer paths."""
    matches = {name: name for name in set(reference_names) & set(estimate_names)}

    def match_remaining(
        names: set[str], files: set[str], allow_lone_track: bool = False
    ) -> dict[str, str]:
        pairs = FileIndex(files).match(sorted(names), allow_lone_track=allow_lone_track)
        if len(set(pairs.values())) < len(pairs):
            raise InputError(
                "the file names of reference and estimate do not match one to one:"
                f"{format_list(pairs)}"
            )
        return pairs

    references, estimates = set(reference_names), set(estimate_names)
    matches |= match_remaining(references - matches.keys(), estimates - matches.keys())
    is_lone_track = len(references) == len(estimates) == 1
    reverse_matches = match_remaining(
        estimates - set(matches.values()), references - matches.keys(), is_lone_track
    )
    return matches | {reference: estimate for estimate, reference in reverse_matches.items()}
