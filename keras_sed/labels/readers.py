"""Reads a label file, or a directory of them, into one table of events."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from keras_sed.audio import list_visible_files
from keras_sed.errors import InputError, format_list
from keras_sed.events import Event, EventTable, Status
from keras_sed.labels.formats import ParseOptions, read_label_file
from keras_sed.labels.names import FileIndex, is_absolute, is_audio, normalize_name
from keras_sed.labels.partial import is_event
from keras_sed.labels.scanning import (
    GROUPS_FILE,
    LabelScan,
    ResolvedFile,
    ScanOptions,
    log_label_warnings,
    log_skipped_files,
    rename_recordings,
    scan_labels,
)
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)


_LABEL_DIRECTORIES = {
    "meta",
    "metadata",
    "labels",
    "annotations",
    "selections",
    "raven",
    "audacity",
}
# Some formats store times in whole milliseconds.
_DUPLICATE_TOLERANCE_SECONDS = 0.001


def read(
    path: PathLike,
    *,
    label_column: str = "",
    rename: Mapping[str, str] | None = None,
    columns: Sequence[str] = (),
) -> EventTable:
    """Read the events in a label file, or in a directory of label files and recordings.

    The contents of a file determine its format. A file that names no recording applies to the
    recording that it is named for.

    Args:
        path: The file or directory.
        label_column: The column or tier that holds the class, if several could.
        rename: A new name for each class to rename. Classes with the same new name are merged.
            The key `""` names the selections that have no label.
        columns: The columns of files without a header, such as `("onset", "duration", "label")`.

    Returns:
        An `EventTable` with times in seconds. Its `filenames` include the negative recordings.

    Raises:
        InputError: `path` has no timed labels, or a file is ambiguous or has an invalid row.

    Example:
        ```python
        events = keras_sed.labels.read("survey", rename={"tawny owl": "owl", "barn owl": "owl"})
        print(len(events), "events in", len(events.filenames), "recordings")
        ```
    """
    annotations = read_annotations(
        path,
        label_column=label_column,
        columns=columns,
        rename=rename,
        trust_detections=True,
        shorten_paths=True,
    )
    rejected_detections = (
        annotation for annotation in annotations if annotation.status == Status.REJECTED
    )
    return EventTable(filter(is_event, annotations), annotations.filenames, rejected_detections)


def read_weak(path: PathLike) -> dict[str, list[str]]:
    """Read a table of weak labels, which gives the classes of each recording without times.

    Args:
        path: A table with columns such as `filename` and `event_labels`.

    Returns:
        The class names of each recording. The list is empty for a negative recording.

    Raises:
        InputError: The file has no weak labels, or has an invalid row.

    Example:
        ```python
        keras_sed.labels.read_weak("weak.tsv")  # {"a.wav": ["dog", "cat"], "b.wav": []}
        ```
    """
    label_file = read_label_file(Path(path))
    _raise_errors(label_file.errors)
    log_label_warnings(label_file.warnings)
    if label_file.kind != "weak":
        contents = "timed labels" if label_file.kind == "strong" else "only file names"
        raise InputError(f"{path}: has {contents}; expected the columns filename, event_labels")
    return label_file.tags


def read_annotations(
    path: PathLike,
    *,
    label_column: str = "",
    columns: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    trust_detections: bool = False,
    use_status: bool = True,
    allow_tags: bool = False,
    shorten_paths: bool = False,
) -> EventTable:
    """Read `path` as `read` does, but keep the unnamed, uncertain and rejected spans too.

    Args:
        trust_detections: Whether to accept a detector's output, which is otherwise an error.
        use_status: Whether a `status` column marks a table as a review.
        allow_tags: Whether a path that has only weak labels gives them, with `Status.TAG`.
        shorten_paths: Whether to drop the leading directories of the paths that Raven and Label
            Studio store.
    """
    path = Path(path)
    parse_options = ParseOptions(label_column, tuple(columns), use_status)
    scan, audio = _scan_path(path, ScanOptions(parse_options, rename or {}, trust_detections))
    _raise_errors(scan.errors)
    files = _select_files(path, scan, allow_tags)
    log_label_warnings(scan.warnings)
    if shorten_paths and any(file.short_names for file in files):
        index = FileIndex(audio)
        files = [_shorten_paths(file, index) for file in files]
    return _combine_files(files, audio)


def drop_duplicate_annotations(annotations: Iterable[Event]) -> Iterator[Event]:
    """Omit each annotation that an earlier label file has too, as an export's original does."""
    buckets: dict[tuple[str, str, str, int], list[Event]] = defaultdict(list)
    for annotation in annotations:
        key = annotation.filename, normalize_name(annotation.label), annotation.status
        bucket_index = round(annotation.onset / _DUPLICATE_TOLERANCE_SECONDS)
        neighbours = (
            neighbour
            for step in (-1, 0, 1)
            for neighbour in buckets.get((*key, bucket_index + step), ())
        )
        if not any(_is_duplicate(annotation, neighbour) for neighbour in neighbours):
            buckets[*key, bucket_index].append(annotation)
            yield annotation


def report_unnamed_spans(annotations: Sequence[Event]) -> None:
    """Warn of selections without a label, or raise `InputError` if no selection has one."""
    selections = [span for span in annotations if span.status != Status.UNKNOWN]
    locations = [selection.location for selection in selections if not selection.label]
    if not locations:
        return
    remedy = (
        "Choose their column with --label-column (label_column), or name them all with "
        "--rename =NAME (rename={'': NAME})"
    )
    if len(locations) == len(selections):
        raise InputError(f"{locations[0]}: has no label, nor has any other selection. {remedy}")
    logger.warning("Selections without a label are excluded. %s:%s", remedy, format_list(locations))


def _shorten_paths(file: ResolvedFile, index: FileIndex) -> ResolvedFile:
    """Use the short names, except for an unresolved path whose short name has another match."""
    names = {
        path: name
        for path, name in file.short_names.items()
        if path in file.recordings or not index.find_candidates(name)
    }
    return rename_recordings(file, names)


def _scan_path(path: Path, options: ScanOptions) -> tuple[LabelScan, dict[str, Path]]:
    """Scan a label file or a directory. Also return the directory's recordings, by name."""
    if not path.is_dir():
        return scan_labels({path: Path(path.name)}, {}, options, is_explicit=True), {}
    depth = len(path.parts)
    paths = {"/".join(file.parts[depth:]): file for file in list_visible_files(path, None)}
    paths.pop(GROUPS_FILE, None)
    audio = {name: file for name, file in paths.items() if is_audio(name)}
    candidates = {file: Path(name) for name, file in paths.items() if name not in audio}
    return scan_labels(candidates, audio, options), audio


def _select_files(path: Path, scan: LabelScan, allow_tags: bool) -> list[ResolvedFile]:
    """Return the files of timed labels, or else with `allow_tags` of weak ones. Log the others."""
    has_times = any(file.kind == "strong" for file in scan.files)
    kind = "weak" if allow_tags and not has_times else "strong"
    files = [file for file in scan.files if file.kind == kind]
    skip_reasons = scan.skip_reasons + [
        f"{file.path}: found no header with columns of times, such as onset and offset"
        for file in scan.files
        if file.kind != kind
    ]
    if not files:
        if not path.is_dir():
            raise InputError(skip_reasons[0])
        raise InputError(f"{path} contains no files of timed labels{format_list(skip_reasons)}")
    log_skipped_files(skip_reasons)
    return files


def _combine_files(files: list[ResolvedFile], audio: Mapping[str, Path]) -> EventTable:
    """Combine the annotations of `files` into one table, with one name for each recording."""
    annotations: list[Event] = []
    filenames: list[str] = []
    for file, names in zip(files, _choose_names(files, audio), strict=True):
        filenames += names.values()
        annotations += (
            annotation.with_names(filename=names[annotation.filename])
            for annotation in file.annotations
        )
    if len(set(filenames)) < len(filenames):
        annotations = list(drop_duplicate_annotations(annotations))
    report_unnamed_spans(annotations)
    return EventTable(annotations, filenames)


def _choose_names(files: list[ResolvedFile], audio: Mapping[str, Path]) -> list[dict[str, str]]:
    """For each file, map its recording names to those of the combined table.

    A recording keeps the name that its labels use, if that identifies it in the whole directory.
    """
    index = FileIndex(audio)
    top_directories = {name.partition("/")[0] for name in audio}
    names_by_file = [_qualify_names(file, top_directories) for file in files]
    name_by_recording: dict[str, str] = {}
    for file, names in zip(files, names_by_file, strict=True):
        for name, recording in file.recordings.items():
            is_plain = not is_absolute(name) and "\\" not in name + recording
            is_unique = is_plain and index.find_candidates(names[name]) == [recording]
            if not is_audio(name_by_recording.get(recording, "")):
                name_by_recording[recording] = names[name] if is_unique else recording
    for file, names in zip(files, names_by_file, strict=True):
        names |= {name: name_by_recording[recording] for name, recording in file.recordings.items()}
    if len(files) == 1:
        return names_by_file
    # Without its audio, a recording may be a.wav in one file, and the stem of another file.
    resolved_names = set(name_by_recording.values())
    unresolved_names = {name for names in names_by_file for name in names.values()} - resolved_names
    aliases = FileIndex(filter(is_audio, unresolved_names)).match(
        name for name in sorted(unresolved_names) if not is_audio(name)
    )
    return [
        {old_name: aliases.get(new_name, new_name) for old_name, new_name in names.items()}
        for names in names_by_file
    ]


def _qualify_names(file: ResolvedFile, top_directories: set[str]) -> dict[str, str]:
    """Prefix bare names with the file's directory, less the components that hold only labels."""
    parts = file.relative_path.parts[:-1]
    if top_directories and parts and parts[0] not in top_directories:
        parts = parts[1:]
    prefix = "".join(f"{part}/" for part in parts if normalize_name(part) not in _LABEL_DIRECTORIES)
    return {name: name if "/" in name else prefix + name for name in file.first_rows}


def _is_duplicate(first: Event, second: Event) -> bool:
    difference_seconds = max(abs(first.onset - second.onset), abs(first.offset - second.offset))
    is_other_file = first.origin and second.origin and first.origin[0] != second.origin[0]
    return bool(is_other_file) and difference_seconds < _DUPLICATE_TOLERANCE_SECONDS


def _raise_errors(errors: Sequence[str]) -> None:
    if errors:
        raise InputError(errors[0] + format_list(errors[1:]))
