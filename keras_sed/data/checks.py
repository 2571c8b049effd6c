"""`check`: a summary of a data set and all of its problems. It does not import TensorFlow."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import median
from typing import Any

from keras_sed import recipes
from keras_sed.audio.formats import report_damage
from keras_sed.audio.io import MAX_CLIPPED_FRACTION, Levels
from keras_sed.data.corpus import Corpus
from keras_sed.data.discovery import Directories, collect_sources, load_corpus
from keras_sed.data.issues import IssueCollector
from keras_sed.errors import InputError
from keras_sed.events import Event
from keras_sed.labels.names import normalize_name
from keras_sed.report import format_table
from keras_sed.types import PathLike

_SILENCE_WARNING_PEAK = 10 ** (-80 / 20)
# An event may end this long after its recording without a warning.
_MAX_OVERRUN_SECONDS = 0.05
_CLASS_TABLE_HEADER = "class", "events", "tags", "minutes", "shortest s", "median s", "longest s"
_CLASS_TABLE_LEGEND = (
    "events: strong labels. tags: weak labels. minutes: total duration of the events.\n"
    "shortest, median, longest: duration of one event, in seconds."
)


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`. Print it for a summary of the data and its problems.

    Attributes:
        corpus: The recordings and labels that could be loaded.
        errors: The problems that would stop training.
        warnings: The problems that would not.
    """

    corpus: Corpus
    errors: list[str]
    warnings: list[str]

    def __str__(self) -> str:
        sections = []
        if any(self.corpus):
            sections.append(self._format_file_table())
        if self.corpus.classes:
            sections.append(self._format_class_table())
        sections += self.corpus.describe_annotation_rules()
        if self.warnings:
            sections.append("\n".join([f"Warnings: {len(self.warnings)}", *self.warnings]))
        if self.errors:
            title = f"Errors that would stop training: {len(self.errors)}"
            sections.append("\n".join([title, *self.errors]))
        if not (self.errors or self.warnings):
            sections.append("No problems")
        return "\n\n".join(sections)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"

    def _format_file_table(self) -> str:
        rows = [("kind", "files", "hours")]
        for kind, recordings in self.corpus.group_by_kind().items():
            hours = sum(recording.seconds for recording in recordings) / 3600
            rows.append((kind, str(len(recordings)), f"{hours:.3f}"))
        return format_table(rows)

    def _format_class_table(self) -> str:
        durations_by_class = self.corpus.list_event_seconds()
        counts = self.corpus.count_events()
        rows: list[tuple[str, ...]] = [_CLASS_TABLE_HEADER]
        for name in self.corpus.classes:
            durations = durations_by_class.get(name, [])
            tag_count = counts[name] - len(durations)
            totals = str(len(durations)), str(tag_count), f"{sum(durations) / 60:.1f}"
            statistics = (
                f"{aggregate(durations):.3f}" if any(durations) else ""
                for aggregate in (min, median, max)
            )
            rows.append((name, *totals, *statistics))
        return f"{format_table(rows)}\n{_CLASS_TABLE_LEGEND}"


def check(
    data: Directories = (),
    *,
    tables: Mapping[PathLike, PathLike] | None = None,
    weak: Directories = (),
    unlabelled: Directories = (),
    negative: Directories = (),
    trust_detections: bool = False,
    **settings: Any,
) -> CheckReport:
    """Load data as `keras_sed.train` would, and report every problem instead of only the first.

    Args:
        data: Data directories, each a soundbank or recordings with their label files.
        tables: Maps each strong or weak label table to the directory that holds its audio.
        weak: Directories with one subdirectory of recordings per class.
        unlabelled: Directories of audio without labels.
        negative: Directories of audio that contains none of the classes.
        trust_detections: Accept label files that a detector wrote.
        settings: Overrides of how labels are read, such as `rename={"pup": "dog"}`.

    Returns:
        A report that prints as tables of the files and classes. Its `errors` are the messages of
        the problems that would stop training, and its `warnings` those of the others.

    Raises:
        InputError: If no data is given, or a directory or table does not exist.

    Example:
        ```python
        report = keras_sed.check("recordings/", negative="quiet/")
        print(report)
        ```
    """
    has_labels = bool(data or tables or weak)
    if not (has_labels or unlabelled or negative):
        raise InputError("give data, tables, weak, unlabelled or negative")
    config = recipes.load(None, settings).reading
    issues = IssueCollector(collect_all=True)
    sources = collect_sources(
        data, tables=tables, weak=weak, unlabelled=unlabelled, negative=negative
    )
    with _capture_warnings() as warnings:
        corpus = load_corpus(sources, config, trust_detections=trust_detections, issues=issues)
    # Unlabelled or negative audio alone is checked as an addition to other data.
    if not has_labels:
        if any(corpus) and all(recording.is_silent for recording in corpus):
            issues.errors.append(
                "all the audio is silent. Check the recorder's gain and channel (--channel)"
            )
    elif corpus.count_events() or not issues.errors:
        with issues.capture_errors():
            corpus.require_examples()
    warnings += _find_duplicate_rows(issues.strong_label_rows)
    warnings += _find_event_problems(corpus)
    warnings += _find_audio_problems(issues.levels_by_path)
    return CheckReport(corpus, issues.errors, warnings)


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Divert the package's logged warnings to the yielded list, which is filled on exit."""
    logger, handler = logging.getLogger("keras_sed"), BufferingHandler(10**9)
    original_handlers, original_propagate = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    report_damage.cache_clear()  # It warns only once per file.
    messages: list[str] = []
    try:
        yield messages
    finally:
        logger.handlers, logger.propagate = original_handlers, original_propagate
    for record in handler.buffer:
        if record.levelno < logging.WARNING:
            logger.handle(record)
        else:
            messages.append(record.getMessage())


def _find_duplicate_rows(rows: list[Event]) -> Iterator[str]:
    originals: dict[tuple[object, ...], Event] = {}
    for event in rows:
        table_path = event.origin and event.origin[0]
        key = table_path, event.filename, event.onset, event.offset, normalize_name(event.label)
        original = originals.setdefault(key, event)
        if original is not event:
            yield f"{event.location}: is a duplicate of {original.location}"


def _find_event_problems(corpus: Corpus) -> Iterator[str]:
    """Yield a warning for each event that overlaps its class or overruns its file."""
    for recording in corpus.recordings:
        last_ending_by_class: dict[str, Event] = {}
        for event in sorted(recording.events, key=lambda event: event.onset):
            previous = last_ending_by_class.setdefault(event.label, event)
            if previous is not event and event.onset < previous.offset:
                yield f"{event.location}: overlaps the {event.label} of {previous.location}"
            if event.offset > previous.offset:
                last_ending_by_class[event.label] = event
            if event.onset < recording.end < event.offset - _MAX_OVERRUN_SECONDS:
                yield (
                    f"{event.location}: ends at {event.offset:g} s, "
                    f"past the end of {recording.path} at {recording.end:.3f} s"
                )


def _find_audio_problems(levels_by_path: Mapping[Path, Levels]) -> Iterator[str]:
    """Yield a warning for each file that is silent, a duplicate or clipped."""
    paths_by_fingerprint: dict[str, Path] = {}
    for path, levels in sorted(levels_by_path.items()):
        if levels.peak < _SILENCE_WARNING_PEAK:
            yield f"{path}: is silent"
        else:
            original = paths_by_fingerprint.setdefault(levels.fingerprint, path)
            if original != path:
                yield f"{path}: is a duplicate of {original}, so the two are one group in the split"
        if levels.clipped_fraction > MAX_CLIPPED_FRACTION:
            yield f"{path}: is clipped in {100 * levels.clipped_fraction:.1f}% of its samples"
