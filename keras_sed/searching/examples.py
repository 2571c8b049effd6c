"""Finding the examples of a search, and describing them as the index describes segments."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_sed.audio import find_audio_files, read_audio
from keras_sed.errors import InputError, format_list
from keras_sed.events import Event, EventTable
from keras_sed.labels import readers, scanning
from keras_sed.labels.formats import ParseOptions
from keras_sed.labels.names import (
    FileIndex,
    get_canonical_names,
    is_audio,
    normalize_name,
)
from keras_sed.labels.partial import BACKGROUND_LABELS, is_event
from keras_sed.labels.points import compute_nominal_seconds
from keras_sed.searching.index import Index
from keras_sed.searching.noise import FloorPrior
from keras_sed.types import FloatArray

logger = logging.getLogger(__name__)

MAX_EXAMPLES_PER_CLASS, MAX_EXAMPLE_SECONDS = 100, 60
_CONTEXT_SECONDS = 3.0
_MIN_EXAMPLE_SECONDS = 0.001
_SILENT_RANGE = 4 / 2**15  # The peak-to-peak amplitude of 16-bit dither.


class Example(NamedTuple):
    """A sound of class `label`: an `event` of the recording `path`, or else the whole file."""

    label: str
    path: Path
    event: Event | None = None


class Query(NamedTuple):
    """The examples of one class. `embeddings` has no columns without a pretrained model."""

    label: str
    descriptors: FloatArray
    embeddings: FloatArray


def find_examples(
    source: Path, audio: Mapping[str, Path], label_options: Mapping[str, Any]
) -> list[Example]:
    """List the examples in a clip, a directory of clips, labelled recordings, or a label file.

    The recordings of a label file are in `audio`, or else below the file's directory.
    """
    if not source.exists():
        raise InputError(f"examples (EXAMPLES): no such file or directory: {source}")
    if source.is_file() and is_audio(source.name):
        return [Example(source.stem, source)]
    if source.is_file():
        table = readers.read_annotations(source, **label_options)
        files = dict(audio)
        if len(FileIndex(files).match(table.filenames)) < len(table.filenames):
            files = find_audio_files(source.parent)
        return list(_list_events(source, table, files))
    files = find_audio_files(source)
    candidates = {path: path.relative_to(source) for path in scanning.list_label_candidates(source)}
    options = scanning.ScanOptions(
        ParseOptions(label_options["label_column"], tuple(label_options["columns"])),
        rename={},
        trust_detections=True,
    )
    scan = scanning.scan_labels(candidates, files, options)
    if scan.errors or any(file.kind == "strong" for file in scan.files):
        return list(_list_events(source, readers.read_annotations(source, **label_options), files))
    scanning.log_skipped_files(scan.skip_reasons)
    return list(_list_clips(source, files))


def select_examples(examples: Sequence[Example], classes: Sequence[str]) -> list[Example]:
    """Keep the examples of `classes`, or of all. Of a large class, keep an even sample."""
    names = get_canonical_names(example.label for example in examples)
    if unknown_names := [name for name in classes if normalize_name(name) not in names]:
        raise InputError(
            f"classes (--classes) names {', '.join(unknown_names)}, which has no examples. The "
            f"classes are:{format_list(sorted(names.values()))}"
        )
    examples_by_class = defaultdict(list)
    for example in examples:
        examples_by_class[normalize_name(example.label)].append(example)
    selection: list[Example] = []
    for key in dict.fromkeys(map(normalize_name, classes)) or names:
        group = examples_by_class[key]
        count = min(len(group), MAX_EXAMPLES_PER_CLASS)
        if count < len(group):
            logger.info("Using %d of the %d examples of %s", count, len(group), names[key])
        indices = np.linspace(0, len(group) - 1, count).round().astype(int)
        selection += (group[index]._replace(label=names[key]) for index in indices)
    if not selection:
        raise InputError("examples (EXAMPLES) has no clip or labelled event of any class")
    return selection


def check_examples(examples: Sequence[Example], index: Index) -> None:
    """Raise `InputError` if one of `examples` is unreadable, silent, too short or too long."""
    for example in examples:
        _read_example(example, index)


def create_queries(examples: Sequence[Example], index: Index, prior: FloorPrior) -> list[Query]:
    """Describe `examples` with the settings of `index` and the noise `prior`, by class."""
    rows_by_label = defaultdict(list)
    for example in examples:
        rows_by_label[example.label].append(_describe_example(example, index, prior))
    return [
        Query(label, *(np.stack(column) for column in zip(*rows, strict=True)))
        for label, rows in rows_by_label.items()
    ]


def _list_clips(directory: Path, files: Mapping[str, Path]) -> Iterator[Example]:
    """Name each clip's class for its top subdirectory, which in a soundbank is below `events`."""
    is_soundbank = any(name.startswith("events/") and name.count("/") > 1 for name in files)
    for name, path in files.items():
        parts = (name.removeprefix("events/") if is_soundbank else name).split("/")
        label = parts[0] if len(parts) > 1 else directory.resolve().name
        if normalize_name(label) not in BACKGROUND_LABELS:
            yield Example(label, path)


def _list_events(source: Path, table: EventTable, files: Mapping[str, Path]) -> Iterator[Example]:
    names = FileIndex(files).match(table.filenames, allow_lone_track=True)
    point_seconds = compute_nominal_seconds(table.by_file().values())
    for event in filter(is_event, table):
        if event.filename not in names:
            raise InputError(
                f"{event.location}: {event.filename} is neither among the audio nor beside {source}"
            )
        if event.is_point:
            radius = point_seconds[event.label] / 2
            onset = max(event.onset - radius, 0)
            event = replace(event, onset=onset, offset=event.onset + radius)
        yield Example(event.label, files[names[event.filename]], event)


def _describe_example(
    example: Example, index: Index, prior: FloorPrior
) -> tuple[FloatArray, FloatArray]:
    """Return the descriptor and the embedding of `example`."""
    samples, start = _read_example(example, index)
    onset, offset = _get_bounds(example)
    if example.event:
        (segment,) = index.segmenter.describe_event(samples, onset - start, offset - start, prior)
    else:
        (segment,) = index.segmenter.describe_clip(samples, prior)
    if not index.embedder:
        return segment["descriptor"], np.zeros(0, np.float32)
    sound = _read_span(example.path, index.embedder.sample_rate, onset, offset, index.channel)
    return segment["descriptor"], index.embedder.embed_example(sound)


def _get_bounds(example: Example) -> tuple[float, float]:
    """Return the onset and offset of `example`. A whole file's offset is past the limit."""
    event = example.event
    return (event.onset, event.offset) if event else (0.0, MAX_EXAMPLE_SECONDS + 1.0)


def _read_span(path: Path, sample_rate: int, start: float, end: float, channel: int) -> FloatArray:
    return read_audio(path, sample_rate, start=start, end=end, channel=channel, allow_mono=True)


def _read_example(example: Example, index: Index) -> tuple[FloatArray, float]:
    """Return the validated samples of `example` with their context, and their start in seconds."""
    onset, offset = _get_bounds(example)
    name = f"{example.path}, {onset:g} to {offset:g} s" if example.event else str(example.path)
    start, rate = max(onset - _CONTEXT_SECONDS, 0), index.segmenter.sample_rate
    end = min(offset, onset + MAX_EXAMPLE_SECONDS + 1) + _CONTEXT_SECONDS
    samples = _read_span(example.path, rate, start, end, index.channel)
    sound = samples[round((onset - start) * rate) : round((offset - start) * rate)]
    if not _MIN_EXAMPLE_SECONDS <= len(sound) / rate <= MAX_EXAMPLE_SECONDS:
        raise InputError(
            f"{name}: an example must have {_MIN_EXAMPLE_SECONDS} to {MAX_EXAMPLE_SECONDS} s of "
            "audio. Cut or label one sound. EXAMPLES comes first, and then the audio to search"
        )
    if np.ptp(sound) <= _SILENT_RANGE:
        raise InputError(
            f"{name}: the example is silent below {rate // 2} Hz. Remove it, or check channel "
            "(--channel) and sample_rate (--sample-rate)"
        )
    return samples, start
