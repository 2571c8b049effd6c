"""Finds the label files of a directory, and resolves their recording names to audio files.

`scan_labels` is the only directory scanner: `read`, scoring and training all use it.
"""

import logging
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

from keras_sed.audio import list_visible_files
from keras_sed.errors import InputError, format_list
from keras_sed.events import Event, Status
from keras_sed.labels.formats import (
    LABEL_SUFFIXES,
    LabelFile,
    ParseOptions,
    UnknownFormatError,
    read_embedded_labels,
    read_label_file,
)
from keras_sed.labels.names import (
    DEFAULT_TRACK_NAMES,
    FileIndex,
    find_local_file,
    get_default_recording,
    infer_recording_names,
    is_absolute,
    is_audio,
    normalize_name,
    require_one_recording,
)
from keras_sed.labels.partial import NEGATION_PREFIX, is_reviewed
from keras_sed.labels.writers import JOURNAL_FILENAME

logger = logging.getLogger(__name__)

# The components of a relative path, which are much faster to slice and hash than a `Path`.
_Directory: TypeAlias = tuple[str, ...]
GROUPS_FILE = "groups.tsv"
_LABEL_WORD = re.compile(r"label|annotation|selection|ground.?truth", re.IGNORECASE)
# Documentation, recorders' settings and logs, and the lock files of office programs.
_NON_LABEL_STEM = re.compile(
    r"(readme|licen[cs]e|~\$).*|config|notes?|log(file)?|.*_summary", re.IGNORECASE
)
# Annotation and table formats that have no reader.
_UNSUPPORTED_SUFFIXES = frozenset(
    {".aup", ".aup3", ".jams", ".lab", ".lbl", ".numbers", ".parquet", ".rttm", ".sv", ".trs"}
)
# Images, documents, scripts, checksums, editors' waveform caches and saved scores.
_NON_LABEL_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".svg", ".pdf", ".html", ".md", ".py", ".ipynb", ".sh", ".md5"}
    | {".sha256", ".asd", ".pk", ".pkf", ".reapeaks", ".sfk", ".npz"}
)
# The names that audio editors and recorders give to new regions.
_DEFAULT_REGION_NAME = re.compile(
    r"(mark(er)?|region|cue( point)?|range|loop|take)[\W_]*\d*", re.IGNORECASE
)


@dataclass(frozen=True)
class ScanOptions:
    """How to parse label files, which classes to `rename`, and whether to accept detections."""

    parse_options: ParseOptions
    rename: Mapping[str, str]
    trust_detections: bool


@dataclass(frozen=True)
class ResolvedFile:
    """A label file with its classes renamed and its recording names resolved.

    Attributes:
        path: The label file, or the recording that has the labels embedded.
        relative_path: Its location in the scanned directory.
        kind: `strong`, `weak` or `unlabelled`.
        annotations: Its events and other spans; or for weak labels, one `Status.TAG` per tag.
        first_rows: The number of the first row of each recording name.
        classes: The classes that it declares, with or without annotations.
        has_filenames: Whether it names its recordings, and is not just named for one.
        short_names: The short name of each path that an annotation program stored.
        has_sanitized_names: Whether an upload replaced the spaces and punctuation in its names.
        recordings: The audio name of each recording name that resolves.
    """

    path: Path
    relative_path: Path
    kind: str
    annotations: list[Event]
    first_rows: Mapping[str, int]
    classes: Sequence[str]
    has_filenames: bool
    short_names: Mapping[str, str]
    has_sanitized_names: bool
    recordings: Mapping[str, str] = field(default_factory=dict)


@dataclass
class LabelScan:
    """The label `files` of a directory, their problems, and why other files were skipped."""

    files: list[ResolvedFile] = field(default_factory=list)
    skip_reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def list_label_candidates(directory: Path) -> list[Path]:
    """List the files below `directory` that are not audio."""
    return [
        path
        for path in list_visible_files(directory, None)
        if not is_audio(path.name) and path != directory / GROUPS_FILE
    ]


def scan_labels(
    candidates: Mapping[Path, Path],
    audio: Mapping[str, Path],
    options: ScanOptions,
    *,
    is_explicit: bool = False,
) -> LabelScan:
    """Read the label files among `candidates`, and the cue regions of recordings that have none.

    Args:
        candidates: Files, each with its location relative to the directory of `audio`.
        audio: The recordings, by their path relative to that directory.
        options: How files are parsed, and whether a detector's output is accepted.
        is_explicit: The user named the candidates, so each must be read, and nothing else is.
    """
    scan, resolver = LabelScan(), _NameResolver(audio)
    audio_stems = {
        normalize_name(name) for path in audio.values() for name in (path.stem, path.name)
    }
    for path, relative_path in candidates.items():
        is_sidecar = bool(infer_recording_names(get_default_recording(path)) & audio_stems)
        if not is_explicit and path.suffix.lower() not in LABEL_SUFFIXES:
            if _is_possible_label_file(path, is_sidecar):
                scan.skip_reasons.append(
                    f"{path}: no label format has the suffix {path.suffix!r}. If it holds labels, "
                    "export them as CSV"
                )
            continue
        try:
            label_file = _read_candidate(path, options.parse_options)
            if not options.trust_detections:
                _reject_detector_output(label_file)
            scan.warnings += label_file.warnings
            scan.errors += label_file.errors
            file = _convert_label_file(label_file, relative_path, options.rename)
            file = replace(file, recordings=resolver.resolve(file, is_explicit))
        except UnknownFormatError as error:
            if is_explicit:
                scan.errors.append(str(error))
            elif is_sidecar or not _NON_LABEL_STEM.fullmatch(path.stem):
                scan.skip_reasons.append(str(error))
        except InputError as error:
            scan.errors.append(str(error))
        else:
            # An empty file marks a negative recording, but only if there is such a recording.
            is_orphan = audio and not (file.annotations or file.has_filenames or file.recordings)
            if is_explicit or not is_orphan:
                scan.files.append(file)
    if not is_explicit:
        _add_embedded_labels(scan, audio, options.rename)
    _check_absolute_paths(scan)
    return scan


def locate_audio(file: ResolvedFile, name: str) -> Path | None:
    """Return the existing audio file that `name` points to, as an absolute or a `../` path."""
    if name.startswith(("../", "..\\")):
        name = os.path.normpath(file.path.parent.resolve() / name.replace("\\", "/"))
    return find_local_file(name) if is_audio(name) else None


def rename_events(events: list[Event], rename: Mapping[str, str]) -> list[Event]:
    """Apply `rename` to the labels and to their `not CLASS` forms. Uncertain spans stay unnamed."""
    if not rename:
        return events
    new_names = {normalize_name(old_name): new_name for old_name, new_name in rename.items()}
    negations = {
        NEGATION_PREFIX + old_name: NEGATION_PREFIX + new_name
        for old_name, new_name in new_names.items()
    }
    new_names = negations | new_names
    old_labels = {event.label for event in events}
    new_labels = {label: new_names.get(normalize_name(label), label) for label in old_labels}
    return [
        event if event.status == Status.UNKNOWN else event.with_names(label=new_labels[event.label])
        for event in events
    ]


def log_skipped_files(skip_reasons: Sequence[str]) -> None:
    if skip_reasons:
        logger.warning("Not read as labels:%s", format_list(skip_reasons, max_count=1000))


def log_label_warnings(warnings: Sequence[str]) -> None:
    if warnings:
        logger.warning("Check these label files:%s", format_list(warnings))


class _NameResolver:
    """Resolves the recording names of a label file, according to its location."""

    def __init__(self, audio: Mapping[str, Path]) -> None:
        self._audio_by_directory: dict[_Directory, dict[str, Path]] = defaultdict(dict)
        for name, path in audio.items():
            for directory in _list_parents(tuple(name.split("/"))):
                self._audio_by_directory[directory][name] = path
        self._indices: dict[_Directory, FileIndex] = {}

    def resolve(self, file: ResolvedFile, is_explicit: bool) -> dict[str, str]:
        """Map each recording name of `file` that has a match to its audio name."""
        if not self._audio_by_directory:
            return {}
        try:
            return self._match_names(file, is_explicit)
        except InputError as error:
            raise InputError(f"{file.path}: {error}") from error

    def _match_names(self, file: ResolvedFile, is_explicit: bool) -> dict[str, str]:
        """Map the recording names in `file` to audio files, omitting names without a match."""
        scope = self._find_scope(file)
        index = self._get_index(scope)
        matches = _match_prefixed_names(file, scope, index)
        is_lone_track = bool(file.annotations) and not file.has_filenames
        is_lone_track &= is_explicit or normalize_name(file.path.stem) in DEFAULT_TRACK_NAMES
        unresolved_names = (name for name in file.first_rows if name not in matches)
        matches |= index.match(unresolved_names, allow_lone_track=is_lone_track)
        if file.has_sanitized_names:
            audio_names = self._audio_by_directory[scope]
            matches = _match_sanitized_names(file.first_rows, audio_names) | matches
        if len(matches) == len(file.first_rows):
            return matches
        # A path that exists may point outside the scope.
        paths = {name: locate_audio(file, name) for name in file.first_rows if name not in matches}
        audio_by_path = self._get_index(()).match(str(path) for path in paths.values() if path)
        return matches | {
            name: audio_by_path[str(path)]
            for name, path in paths.items()
            if str(path) in audio_by_path
        }

    def _find_scope(self, file: ResolvedFile) -> _Directory:
        """Return the directory whose audio `file` applies to.

        That is the directory with the stem of `file` as its name, as in DESED, or else the nearest
        ancestor that has any audio.
        """
        stem_directory = (*file.relative_path.parts[:-1], file.relative_path.stem)
        if stem_directory in self._audio_by_directory:
            index = self._get_index(stem_directory)
            if any(map(index.find_candidates, file.first_rows)):
                return stem_directory
        return next(
            directory
            for directory in _list_parents(stem_directory)
            if directory in self._audio_by_directory
        )

    def _get_index(self, directory: _Directory) -> FileIndex:
        if directory not in self._indices:
            self._indices[directory] = FileIndex(self._audio_by_directory[directory])
        return self._indices[directory]


def _match_prefixed_names(
    file: ResolvedFile, scope: _Directory, index: FileIndex
) -> dict[str, str]:
    """Match the relative names of `file`, prefixed with `scope` or with the file's directories.

    labels/monday/a.txt applies to audio/monday/a.wav, even if there is a tuesday/a.wav.
    """
    parts = file.relative_path.parts[:-1]
    prefixes = ["/".join(parts[start:]) for start in range(len(parts))]
    matches: dict[str, str] = {}
    for prefix in ["/".join(scope), *prefixes] if scope else prefixes:
        name_by_path = {
            f"{prefix}/{name}": name
            for name in file.first_rows
            if name not in matches and not is_absolute(name)
        }
        matches |= {name_by_path[path]: audio for path, audio in index.match(name_by_path).items()}
    return matches


def _match_sanitized_names(names: Iterable[str], audio_names: Iterable[str]) -> dict[str, str]:
    """Match the names of Label Studio's uploads, which Django's `get_valid_filename` changed."""
    recordings: dict[str, list[str]] = defaultdict(list)
    for audio_name in audio_names:
        basename = normalize_name(posixpath.basename(audio_name))
        recordings[re.sub(r"[^-\w.]", "", basename.replace(" ", "_"))].append(audio_name)
    candidates_by_name = {name: recordings[normalize_name(name)] for name in names}
    return {
        name: candidates[0]
        for name, candidates in candidates_by_name.items()
        if len(candidates) == 1
    }


def _list_parents(components: tuple[str, ...]) -> list[_Directory]:
    return [components[:stop] for stop in reversed(range(len(components)))]


def _read_candidate(path: Path, options: ParseOptions) -> LabelFile:
    if not (is_audio(path.name) and path.is_file()):
        return read_label_file(path, options)
    if label_file := _read_cue_regions(path):
        return label_file
    raise InputError(f"{path}: is audio without cue regions. Give its label file")


def _read_cue_regions(path: Path) -> LabelFile | None:
    """Read a WAV file's regions. One with a default name, such as `Marker 01`, is unnamed."""
    if label_file := read_embedded_labels(path):
        label_file.events = [
            event.with_names(label="") if _DEFAULT_REGION_NAME.fullmatch(event.label) else event
            for event in label_file.events
        ]
    return label_file


def _is_possible_label_file(path: Path, is_sidecar: bool) -> bool:
    suffix = path.suffix.lower()
    if suffix in _NON_LABEL_SUFFIXES:
        return False
    return is_sidecar or suffix in _UNSUPPORTED_SUFFIXES or bool(_LABEL_WORD.search(path.stem))


def _reject_detector_output(label_file: LabelFile) -> None:
    path = label_file.path
    if label_file.is_detector_output:
        evidence = "has scores or a detector's columns"
    # An empty Audacity track has no scores that show its origin.
    elif not path.stat().st_size and any(
        (parent / JOURNAL_FILENAME).exists() for parent in path.parents
    ):
        evidence = "is empty, and in the output of detect"
    else:
        return
    raise InputError(
        f"{path} {evidence}, so it is a detector's output. Use reference labels; "
        "or, if you have checked its events, pass --trust-detections (trust_detections=True)"
    )


def _convert_label_file(
    label_file: LabelFile, relative_path: Path, rename: Mapping[str, str]
) -> ResolvedFile:
    tags = [
        Event(0.0, 0.0, label, filename=name, status=Status.TAG)
        for name, labels in label_file.tags.items()
        for label in labels
    ]
    declared_classes = rename_events([Event(0.0, 0.0, name) for name in label_file.classes], rename)
    file = ResolvedFile(
        path=label_file.path,
        relative_path=relative_path,
        kind=label_file.kind,
        annotations=rename_events(tags or label_file.events, rename),
        first_rows=label_file.filenames,
        classes=[event.label for event in declared_classes],
        has_filenames=label_file.has_filenames,
        short_names={path: name for name, path in label_file.full_paths.items()},
        has_sanitized_names=label_file.has_sanitized_names,
    )
    return rename_recordings(file, label_file.full_paths)


def rename_recordings(file: ResolvedFile, names: Mapping[str, str]) -> ResolvedFile:
    if not names:
        return file
    return replace(
        file,
        annotations=[
            annotation.with_names(filename=names.get(annotation.filename))
            for annotation in file.annotations
        ],
        first_rows={names.get(name, name): row for name, row in file.first_rows.items()},
        recordings={names.get(name, name): audio for name, audio in file.recordings.items()},
    )


def _add_embedded_labels(
    scan: LabelScan, audio: Mapping[str, Path], rename: Mapping[str, str]
) -> None:
    """Add the cue regions of the recordings that no label file covers.

    A label file takes precedence, because it is often a corrected export of the regions.
    """
    label_files = {
        recording: file
        for file in scan.files
        if file.kind != "unlabelled" and not any(map(is_reviewed, file.annotations[:1]))
        for recording in file.recordings.values()
    }
    file_count = len(scan.files)
    for name, path in audio.items():
        try:
            label_file = _read_cue_regions(path)
        except InputError as error:
            scan.skip_reasons.append(str(error))
            continue
        if label_file is None:
            continue
        file = _convert_label_file(label_file, Path(name), rename)
        if name in label_files:
            scan.skip_reasons.append(
                f"{path}: has cue regions, but {label_files[name].path} labels it"
            )
        elif file.annotations and not any(annotation.label for annotation in file.annotations):
            scan.skip_reasons.append(
                f"{path}: its cue regions have no names, or default ones such as Marker 01. If "
                "they are events, use --rename =NAME"
            )
        else:
            scan.warnings += label_file.warnings
            scan.errors += label_file.errors
            scan.files.append(replace(file, recordings=dict.fromkeys(file.first_rows, name)))
    if embedded_paths := [file.path for file in scan.files[file_count:]]:
        logger.info(
            "Reading the cue regions of these files as labels:%s",
            format_list(embedded_paths, max_count=5),
        )


def _check_absolute_paths(scan: LabelScan) -> None:
    """Add an error for each recording that absolute paths in different directories resolve to.

    Only paths that do not exist on this machine count, and only their last directory's name.
    """
    paths_by_recording: dict[str, dict[str, str]] = defaultdict(dict)
    for file in scan.files:
        for name, recording in file.recordings.items():
            if is_absolute(name) and not find_local_file(name):
                parent = posixpath.basename(posixpath.dirname(name.replace("\\", "/")))
                paths_by_recording[recording][normalize_name(parent)] = f"{name} (in {file.path})"
    for recording, paths in paths_by_recording.items():
        try:
            require_one_recording(recording, paths.values())
        except InputError as error:
            scan.errors.append(str(error))
