"""Finding the audio and labels of the user's data sources, and loading them as one corpus."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeAlias

from keras_sed.audio import list_visible_files
from keras_sed.data import annotations
from keras_sed.data.corpus import Corpus, Recording, create_tag
from keras_sed.data.issues import IssueCollector
from keras_sed.data.measuring import measure_recordings
from keras_sed.data.points import resolve_point_labels
from keras_sed.errors import InputError, format_list
from keras_sed.labels import readers, scanning
from keras_sed.labels.formats import ParseOptions
from keras_sed.labels.names import FileIndex, get_canonical_names, normalize_name
from keras_sed.labels.partial import BACKGROUND_LABELS, is_reviewed
from keras_sed.labels.tables import read_rows
from keras_sed.recipes import Reading
from keras_sed.recipes.config import MAX_CLASSES
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

Directories: TypeAlias = PathLike | Sequence[PathLike]
Role: TypeAlias = Literal["data", "paired", "weak", "unlabelled", "negative"]

# Directory names that describe how recordings are organised (site, date, split), and not a class.
_NON_CLASS_NAME = re.compile(
    r"(audio|recordings?|wavs?|clips?|data|raw|files|sounds|positives?|test|val|validation"
    r"|site|card|day|night|fold|session|(mon|tues|wednes|thurs|fri|satur|sun)day)[\W\d_]*"
    r"|[\W\d_]{6,}"
)


@dataclass(frozen=True)
class DataSource:
    """A directory of audio, and the files that may label it.

    Attributes:
        directory: The directory of the audio.
        role: With `data`, the contents determine what it is. With `paired`, only the recordings
            that its table names are used.
        label_candidates: Each file that may hold labels, with its location relative to `directory`.
        excluded_directories: Directories whose audio is not used.
        data_set: The directory that the user gave, if this is one part of a public data set.
    """

    directory: Path
    role: Role = "data"
    label_candidates: Mapping[Path, Path] = field(default_factory=dict)
    excluded_directories: frozenset[Path] = frozenset()
    data_set: Path | None = None

    def list_audio(self) -> dict[str, Path]:
        """Return the audio files by their path relative to `directory`."""
        paths = list_visible_files(self.directory)
        # DESED's baseline puts resampled copies of weak/ in weak_16k/, and so on.
        subdirectories = {path.parent for path in paths} - {self.directory}
        excluded_directories = self.excluded_directories | {
            Path(f"{path}_16k") for path in subdirectories
        }
        return {
            path.relative_to(self.directory).as_posix(): path
            for path in paths
            if path.parent not in excluded_directories
        }


def collect_sources(
    directories: Directories = (),
    *,
    tables: Mapping[PathLike, PathLike] | None = None,
    weak: Directories = (),
    unlabelled: Directories = (),
    negative: Directories = (),
) -> list[DataSource]:
    """Resolve the data arguments of `train`, `check` and `load` to a list of sources."""
    sources = [source for path in _list_directories(directories) for source in _detect_layout(path)]
    for table, audio_directories in (tables or {}).items():
        path = Path(table)
        if not path.is_file():
            raise InputError(f"{table}: no such table")
        candidates = {path: Path(path.name)}
        sources += (
            DataSource(directory, "paired", candidates)
            for directory in _list_directories(audio_directories)
        )
    roles: dict[Role, Directories] = {"weak": weak, "unlabelled": unlabelled, "negative": negative}
    for role, role_directories in roles.items():
        for directory in _list_directories(role_directories):
            paths = scanning.list_label_candidates(directory)
            candidates = {path: path.relative_to(directory) for path in paths}
            sources.append(DataSource(directory, role, candidates))
    return sources


def load_corpus(
    sources: Sequence[DataSource | PathLike],
    config: Reading | None = None,
    *,
    skip_missing: bool = False,
    trust_detections: bool = False,
    use_unlabelled: bool = True,
    known_classes: Sequence[str] = (),
    issues: IssueCollector | None = None,
) -> Corpus:
    """Load the recordings and labels of `sources`, and decode all of the audio once.

    A source whose labels name some classes is masked for the others.

    Args:
        sources: What `collect_sources` returned, or data directories.
        config: Which classes to keep, under what names, and how label files are parsed.
        skip_missing: Continue when labels name audio that is missing.
        trust_detections: Accept label files that a detector wrote.
        use_unlabelled: Without this, unlabelled audio is only counted.
        known_classes: The classes of a base model, which come first.
        issues: Collects the errors. By default, they are raised as one `InputError`.
    """
    config, issues = config or Reading(), issues or IssueCollector()
    all_sources = [source for source in sources if isinstance(source, DataSource)]
    all_sources += collect_sources([path for path in sources if not isinstance(path, DataSource)])
    loader = _SourceLoader(config, issues, skip_missing, trust_detections)
    loaded_sources = loader.load_sources(all_sources, known_classes)
    with issues.capture_errors():
        readers.report_unnamed_spans(issues.strong_label_rows)

    classes = _choose_classes(loaded_sources, config, known_classes, issues)
    corpora = list(_mask_unnamed_classes(loaded_sources, classes, config))
    corpus = annotations.merge_corpora(corpora, issues)
    issues.raise_if_errors()

    if corpus.unlabelled and not use_unlabelled:
        count = len(corpus.unlabelled)
        logger.info("Ignoring %d unlabelled recordings, which need mean_teacher=true", count)
        corpus = replace(corpus, unlabelled=())
    corpus = resolve_point_labels(measure_recordings(corpus.with_classes(classes), issues))
    _require_negatives(corpus, known_classes, issues)
    issues.raise_if_errors()
    return corpus


def _list_directories(directories: Directories) -> Iterator[Path]:
    paths = [directories] if isinstance(directories, str | os.PathLike) else directories
    for directory in {Path(path).resolve(): Path(path) for path in paths}.values():
        if directory.is_file():
            raise InputError(
                f"{directory} is a file, and must be a directory. If it is a label table, pass it "
                "with its audio as --table TABLE=DIR"
            )
        if not directory.is_dir():
            raise InputError(f"{directory}: no such directory")
        yield directory


def _detect_layout(directory: Path) -> Iterator[DataSource]:
    """Yield `directory` as one source; or if it holds a public data set, its training parts."""
    candidates = scanning.list_label_candidates(directory)
    parents = {path.parent.relative_to(directory) for path in candidates}
    ancestors = sorted(
        {directory / path for parent in parents for path in (parent, *parent.parents)}
    )
    candidates = _exclude_tut_duplicates(candidates, ancestors)
    # Maps each audio directory to its label directory. DESED's "validation" is its test set, as
    # is the "devtest" of TUT Rare Sound Events, so neither is included.
    desed_roots = [path.parents[1] for path in ancestors if path.match("metadata/train")]
    parts = {root / "audio/train": root / "metadata/train" for root in desed_roots}
    parts |= {path: path for path in ancestors if path.absolute().match("mixture_data/devtrain")}
    parts = {path: label_directory for path, label_directory in parts.items() if path.is_dir()}
    if parts:
        part_names = " and ".join(map(str, parts))
        logger.info(
            "%s has the layout of a public data set, so only %s is used", directory, part_names
        )
    # DESED's AudioSet part may overlap its test set, and repeats the names of other clips.
    audioset_tables = {root / "metadata/train/audioset_strong.tsv" for root in desed_roots}
    audioset_tables &= set(candidates)
    if audioset_tables:
        table_names = ", ".join(map(str, audioset_tables))
        logger.info("Skipped, unless given in tables (--table): %s", table_names)
    audioset_directories = frozenset(root / "audio/train/strong_label_real" for root in desed_roots)
    for audio_directory, label_directory in (parts or {directory: directory}).items():
        ignored_files = {audio_directory / scanning.GROUPS_FILE, *audioset_tables}
        yield DataSource(
            directory=audio_directory,
            label_candidates={
                path: path.relative_to(label_directory)
                for path in candidates
                if path.is_relative_to(label_directory) and path not in ignored_files
            },
            excluded_directories=audioset_directories,
            data_set=directory if parts else None,
        )


def _exclude_tut_duplicates(paths: list[Path], directories: list[Path]) -> list[Path]:
    """Exclude a TUT data set's fold lists and `meta.txt`, which repeat the labels in `meta/`."""
    for directory in directories:
        if directory.name == "evaluation_setup":
            paths = [path for path in paths if path.parent != directory]
            if directory.parent / "meta" in directories:
                paths = [path for path in paths if path != directory.parent / "meta.txt"]
    return paths


@dataclass(frozen=True)
class _LoadedSource:
    """The labelled audio of a source, and the normalised class names in its labels."""

    origin: Path
    corpus: Corpus
    named_classes: frozenset[str] = frozenset()


class _SourceLoader:
    """Reads the labels of each source according to its role."""

    def __init__(
        self, config: Reading, issues: IssueCollector, skip_missing: bool, trust_detections: bool
    ) -> None:
        self._config, self._issues, self._skip_missing = config, issues, skip_missing
        parse_options = ParseOptions(config.label_column, config.columns)
        self._options = scanning.ScanOptions(parse_options, config.rename, trust_detections)
        self._read_paths: set[Path] = set()

    def load_sources(
        self, sources: list[DataSource], known_classes: Sequence[str]
    ) -> list[_LoadedSource]:
        """Load `sources`. A data directory without labels must have one subdirectory per class."""
        loaded_sources: list[_LoadedSource] = []
        sources_without_labels = []
        # Label files come first, so that one that another source reads is not reported as unread.
        for source in sorted(sources, key=lambda source: source.role not in ("data", "paired")):
            with self._issues.capture_errors():
                audio_paths = source.list_audio()
                if source.role not in ("data", "paired"):
                    loaded_sources += self._load_with_role(source, audio_paths)
                    self._report_unread_labels(source, audio_paths)
                elif loaded_source := self._load_labelled(source, audio_paths):
                    loaded_sources.append(loaded_source)
                else:
                    sources_without_labels.append((source, audio_paths))
        class_names = {
            name for loaded_source in loaded_sources for name in loaded_source.named_classes
        }
        class_names.update(
            map(normalize_name, (*known_classes, *self._config.classes, *self._config.rename))
        )
        for source, audio_paths in sources_without_labels:
            with self._issues.capture_errors():
                must_be_labelled = _is_only_labelled_source(source, sources)
                _require_class_directories(
                    source.directory, audio_paths, class_names, must_be_labelled
                )
                loaded_sources += self._load_with_role(replace(source, role="weak"), audio_paths)
        return loaded_sources

    def _load_with_role(
        self, source: DataSource, audio_paths: dict[str, Path]
    ) -> list[_LoadedSource]:
        recordings, origin = self._create_recordings(source, audio_paths), source.directory
        if source.role == "negative":
            return [_LoadedSource(origin, Corpus(recordings=tuple(recordings.values())))]
        if source.role == "unlabelled":
            return [_LoadedSource(origin, Corpus(unlabelled=tuple(recordings.values())))]
        weak_corpus, negative_corpus = annotations.apply_class_directories(
            source.directory, recordings
        )
        weak_corpus = self._rename_classes(weak_corpus)
        named_classes = frozenset(annotations.collect_named_classes(weak_corpus))
        return [
            _LoadedSource(origin, weak_corpus, named_classes),
            _LoadedSource(origin, negative_corpus),
        ]

    def _load_labelled(
        self, source: DataSource, audio_paths: dict[str, Path]
    ) -> _LoadedSource | None:
        """Load a soundbank and recordings with label files. Return None if there are neither."""
        is_paired = source.role == "paired"
        is_soundbank = not is_paired and "events" in map(_get_soundbank_part, audio_paths)
        other_audio_paths = {
            name: path
            for name, path in audio_paths.items()
            if not (is_soundbank and _get_soundbank_part(name))
        }
        scan = scanning.scan_labels(
            source.label_candidates, other_audio_paths, self._options, is_explicit=is_paired
        )
        if not is_paired:
            _check_cues_unambiguous(source.directory, other_audio_paths, scan)
            other_audio_paths |= _resolve_external_audio(scan)
        recordings = self._create_recordings(source, audio_paths | other_audio_paths)
        if not (scan.files or scan.errors or is_soundbank):
            if scan.skip_reasons:
                raise InputError(
                    f"{source.directory} has no label table that can be read. Correct these files, "
                    "or give it as --weak, --negative or --unlabelled:"
                    f"{format_list(scan.skip_reasons)}"
                )
            return None
        scanning.log_skipped_files(scan.skip_reasons)
        scanning.log_label_warnings(scan.warnings)
        self._issues.errors += scan.errors
        for label_file in scan.files:
            self._read_paths.add(label_file.path.resolve())
            if label_file.kind == "strong":
                self._issues.strong_label_rows += label_file.annotations
        annotations.report_missing_audio(scan.files, self._issues, skip_missing=self._skip_missing)
        corpus = annotations.apply_label_files(
            {name: recordings[name] for name in other_audio_paths},
            scan.files,
            partial=self._config.labels == "partial",
            only_named=is_paired,
        )
        if is_soundbank:
            soundbank = _load_soundbank(source.directory, recordings, self._config.classes)
            soundbank = self._rename_classes(soundbank)
            corpus = replace(corpus, sounds=soundbank.sounds, backgrounds=soundbank.backgrounds)
        named_classes = annotations.collect_named_classes(corpus)
        for label_file in scan.files:  # Rows of missing audio name their classes too.
            labels = {annotation.label for annotation in label_file.annotations}
            named_classes.update(map(normalize_name, labels.union(label_file.classes)))
        named_classes -= {"", *BACKGROUND_LABELS} if self._config.labels == "partial" else {""}
        origin = next(iter(source.label_candidates)) if is_paired else source.data_set
        return _LoadedSource(origin or source.directory, corpus, frozenset(named_classes))

    def _report_unread_labels(self, source: DataSource, audio_paths: dict[str, Path]) -> None:
        candidates = {
            path: relative_path
            for path, relative_path in source.label_candidates.items()
            if path.resolve() not in self._read_paths
        }
        scan = scanning.scan_labels(
            candidates, audio_paths, replace(self._options, trust_detections=True)
        )
        scanning.log_skipped_files(
            [
                f"{label_file.path}: {source.directory} is given as --{source.role}"
                for label_file in scan.files
                if label_file.annotations
                and label_file.recordings
                and label_file.path.resolve() not in self._read_paths
            ]
        )

    def _create_recordings(
        self, source: DataSource, audio_paths: dict[str, Path]
    ) -> dict[str, Recording]:
        """Return a `Recording` without labels for each of `audio_paths`, with its split group."""
        if not audio_paths:
            raise InputError(f"{source.directory} holds no audio files")
        groups = _read_groups(source.directory / scanning.GROUPS_FILE, audio_paths)
        recordings = {}
        for name, path in audio_paths.items():
            is_grouped_by_directory = self._config.group_by_folder and not _get_soundbank_part(name)
            group = groups.get(name) or str(
                (path.parent if is_grouped_by_directory else path).resolve()
            )
            recordings[name] = Recording(path, group, channel=self._config.channel)
        return recordings

    def _rename_classes(self, corpus: Corpus) -> Corpus:
        """Rename the classes that directories name. The scanner renames those of label files."""

        def rename_recording(recording: Recording) -> Recording:
            events = scanning.rename_events(list(recording.events), self._config.rename)
            return replace(recording, events=tuple(events))

        return corpus.map(rename_recording)


def _check_cues_unambiguous(
    directory: Path, audio_paths: Mapping[str, Path], scan: scanning.LabelScan
) -> None:
    """Raise `InputError` if either the cue regions or the subdirectories could be the labels."""
    paths = {label_file.path for label_file in scan.files}
    has_only_some_cues = paths and paths < set(audio_paths.values())
    subdirectories = _list_subdirectories(audio_paths)
    if has_only_some_cues and len(subdirectories) > 1:
        raise InputError(
            f"{directory}: its labels could be its subdirectories "
            f"({_format_names(subdirectories)}), or the cue regions of {len(paths)} of its "
            f"{len(audio_paths)} recordings, such as {min(paths)}. If each subdirectory is a "
            "class, give it as --weak. To use the cue regions, give the subdirectories separately"
        )


def _resolve_external_audio(scan: scanning.LabelScan) -> dict[str, Path]:
    """Resolve the names in `scan` that point to audio outside its directory, and return that."""
    external_audio = {}
    for index, label_file in enumerate(scan.files):
        recordings = dict(label_file.recordings)
        for name in label_file.first_rows:
            path = None if name in recordings else scanning.locate_audio(label_file, name)
            if path:
                recordings[name] = path.as_posix()
                external_audio[path.as_posix()] = path
        scan.files[index] = replace(label_file, recordings=recordings)
    return external_audio


def _read_groups(path: Path, audio_paths: Mapping[str, Path]) -> dict[str, str]:
    """Return the normalised group of each recording in the table at `path`, if that exists."""
    if not path.exists():
        return {}
    groups: dict[str, str] = {}
    for location, row in read_rows(path, ("filename", "group")):
        name = row["filename"]
        if not name or not row["group"]:
            raise InputError(f"{location}: needs both a filename and a group")
        if groups.setdefault(name, row["group"]) != row["group"]:
            raise InputError(f"{location}: {name} is already in group {groups[name]}")
    matches = FileIndex(audio_paths).match(groups)
    if missing_names := sorted(groups.keys() - matches.keys()):
        logger.warning("%s names audio that is not there:%s", path, format_list(missing_names))
    return {recording: normalize_name(groups[name]) for name, recording in matches.items()}


def _get_soundbank_part(name: str) -> str | None:
    """Return `events` or `backgrounds` if the path `name` is in that part of a soundbank."""
    top_directory, *components = name.lower().split("/")
    min_depth = {"events": 2, "backgrounds": 1}.get(top_directory)
    return top_directory if min_depth and len(components) >= min_depth else None


def _load_soundbank(
    directory: Path, recordings: Mapping[str, Recording], classes: Sequence[str]
) -> Corpus:
    sounds, backgrounds = [], []
    for name, recording in recordings.items():
        if _get_soundbank_part(name) == "events":
            sounds.append(replace(recording, events=(create_tag(name.split("/")[1]),)))
        elif _get_soundbank_part(name) == "backgrounds":
            backgrounds.append(recording)
    events_directory = directory / sounds[0].path.relative_to(directory).parts[0]
    labels = {sound.events[0].label for sound in sounds}
    for path in sorted(events_directory.iterdir()):
        is_class = path.is_dir() and not path.name.startswith(".")
        is_selected = not classes or normalize_name(path.name) in map(normalize_name, classes)
        if is_class and is_selected and path.name not in labels:
            raise InputError(f"{path}: class {path.name!r} has no examples. Add some, or remove it")
    return Corpus(sounds=tuple(sounds), backgrounds=tuple(backgrounds))


def _is_only_labelled_source(source: DataSource, sources: Sequence[DataSource]) -> bool:
    """Return whether separate unlabelled audio is given, and only `source` could have labels."""
    other_sources = [other for other in sources if other is not source]
    has_unlabelled_audio = any(
        other.role == "unlabelled" and other.directory.resolve() != source.directory.resolve()
        for other in other_sources
    )
    return has_unlabelled_audio and all(
        other.role in ("unlabelled", "negative") for other in other_sources
    )


def _require_class_directories(
    directory: Path, audio_paths: Mapping[str, Path], class_names: set[str], must_be_labelled: bool
) -> None:
    """Raise `InputError` unless the subdirectories of `directory` are evidently classes.

    Names alone cannot tell `dog/` from `north/`. The evidence is a subdirectory that is named for
    one of `class_names`, or for negatives. With `must_be_labelled`, any two subdirectories suffice.
    """
    _check_parent_directory(directory, audio_paths)
    subdirectories = _list_subdirectories(audio_paths)
    names = set(map(normalize_name, subdirectories))
    has_known_name = bool(names & (class_names | BACKGROUND_LABELS))
    is_implied = must_be_labelled and len(names) > 1
    has_evidence = (has_known_name or is_implied) and not names <= BACKGROUND_LABELS
    has_non_class_names = any(map(_NON_CLASS_NAME.fullmatch, names - class_names))
    if (
        has_evidence
        and not has_non_class_names
        and all(name.count("/") == 1 for name in audio_paths)
    ):
        logger.info(
            "Taking the directories in %s as weak labels: %s", directory, ", ".join(subdirectories)
        )
        return
    examples = f": {_format_names(subdirectories)}" if subdirectories else ""
    raise InputError(
        f"{directory} has neither label files nor a soundbank's events/<class>/ directories. Pair "
        "it with its labels in tables (--table), or say what it holds: --negative, or for "
        f"training, --weak (each subdirectory is a class{examples}) or --unlabelled"
    )


def _check_parent_directory(directory: Path, audio_paths: Iterable[str]) -> None:
    """Raise `InputError` if `directory` is part of a data set or soundbank in its parent."""
    parent, index = directory.resolve().parent, FileIndex(audio_paths)
    remedy = f"Give {parent}, or say what {directory} holds with --negative, --weak or --unlabelled"
    if directory.name.lower() == "events" and (parent / "backgrounds").is_dir():
        raise InputError(f"{directory} is a part of a soundbank. {remedy}")
    tables = {path: Path(path.name) for path in sorted(parent.glob("*.[tc]sv")) if path.is_file()}
    options = scanning.ScanOptions(ParseOptions(), {}, trust_detections=False)
    for label_file in scanning.scan_labels(tables, {}, options).files:
        names = {annotation.filename for annotation in label_file.annotations}
        if label_file.kind == "strong" and any(map(index.find_candidates, names)):
            raise InputError(f"the labels of {directory} seem to be {label_file.path}. {remedy}")


def _choose_classes(
    sources: Sequence[_LoadedSource],
    config: Reading,
    known_classes: Sequence[str],
    issues: IssueCollector,
) -> list[str]:
    """Return the classes in output order: `known_classes`, then those configured or labelled."""
    events = [
        event for source in sources for recording in source.corpus for event in recording.events
    ]
    spellings = get_canonical_names(event.label for event in events)
    unused_renames = [
        f"{old_name}={new_name}"
        for old_name, new_name in config.rename.items()
        if normalize_name(new_name) not in spellings
    ]
    if unused_renames:
        logger.warning("No class is renamed by %s", ", ".join(unused_renames))
    classes = list(config.classes) or sorted(spellings.values())
    if known_classes:
        # The base model's choice of classes does not exclude those that a review adds.
        if set(config.classes) <= set(known_classes):
            classes += sorted({event.label for event in events if is_reviewed(event)})
        known_names = set(map(normalize_name, known_classes))
        new_classes = {
            normalize_name(name): name
            for name in classes
            if normalize_name(name) not in known_names
        }
        if new_classes:
            logger.info("New classes: %s", ", ".join(new_classes.values()))
        classes = [*known_classes, *new_classes.values()]
    if len(classes) > MAX_CLASSES:
        issues.errors.append(
            f"the labels have {len(classes)} classes, and the limit is {MAX_CLASSES}. Check "
            "label_column (--label-column), or select some with classes (--classes)"
        )
    for name in classes:
        unpadded_name = name.lstrip("0") or "0"
        if name.isdecimal() and unpadded_name != name and unpadded_name in spellings:
            issues.errors.append(
                f"the labels have both {name} and {unpadded_name}, as when a spreadsheet drops "
                f"leading zeros. Merge them with rename (--rename {unpadded_name}={name}), or give "
                "one of them another name"
            )
    return classes


def _mask_unnamed_classes(
    sources: Sequence[_LoadedSource], classes: list[str], config: Reading
) -> Iterator[Corpus]:
    """Mask each source for the classes that its labels never name, unless they name none."""
    classes_by_origin: dict[Path, set[str]] = defaultdict(set)
    for source in sources:
        classes_by_origin[source.origin] |= source.named_classes
    for source in sources:
        corpus, named_classes = source.corpus, classes_by_origin[source.origin]
        masked_classes = [name for name in classes if normalize_name(name) not in named_classes]
        if source.named_classes and masked_classes and (corpus.recordings or corpus.weak):
            logger.info(
                "The labels of %s never name %s, so its recordings are masked for those classes",
                source.origin,
                _format_names(masked_classes),
            )
            annotated_classes = [name for name in classes if normalize_name(name) in named_classes]
            partial = config.labels == "partial"
            corpus = annotations.mask_other_classes(corpus, annotated_classes, partial=partial)
        yield corpus


def _list_subdirectories(relative_paths: Iterable[str]) -> list[str]:
    """Return the sorted top-level directory names that occur in `relative_paths`."""
    return sorted({path.partition("/")[0] for path in relative_paths if "/" in path})


def _format_names(names: Sequence[str], max_count: int = 10) -> str:
    return ", ".join(names[:max_count]) + (", ..." if len(names) > max_count else "")


def _require_negatives(
    corpus: Corpus, known_classes: Sequence[str], issues: IssueCollector
) -> None:
    """Record an error for each new weak class that masking leaves without any negative."""
    if all(recording.checked is None for recording in corpus.weak):
        return
    classes = annotations.find_classes_without_negatives(corpus)
    names = ", ".join(name for name in classes if name not in known_classes)
    if names:
        issues.errors.append(
            f"there are no negative examples of {names}: it tags every recording of its source, "
            "and no other source names it. Put all classes in one source, or add negative audio "
            "(--negative)"
        )
