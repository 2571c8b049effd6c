"""Speed suite: a first and later queries of `search`, as multiples of `detect`, on one core."""

import io
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import keras_sed
from benchmarks.inputs import Workspace, write_recording
from benchmarks.tables import Table, TargetResult
from benchmarks.timing import limit_to_one_core, time_interleaved
from keras_sed.audio import find_audio_files, read_audio

_SAMPLE_RATE, _ROUND_COUNT = 44_100, 3
_SECTION_SECONDS, _SECTION_COUNT = 600, 6
_FIRST_QUERY_TARGET, _LATER_QUERY_TARGET = 3, 0.2


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    """Time an hour of birdsong, in this process. The times exclude start-up."""
    export_directory = workspace.ensure_trained_export("compact")
    recording_path = _write_hour(workspace)
    index_directory = workspace.temporary_directory / "index"
    examples_directory = workspace.data_directory / "birds/examples"
    one_class_directory = min(examples_directory.iterdir())

    def search_hour(examples: Path) -> None:
        keras_sed.search(examples, recording_path, io.StringIO(), index=index_directory)

    def search_without_index() -> None:
        shutil.rmtree(index_directory, ignore_errors=True)
        search_hour(one_class_directory)

    runs = {
        "`detect`": lambda: keras_sed.detect(export_directory, recording_path, io.StringIO()),
        "First query, one class": search_without_index,
        "Later query, one class": lambda: search_hour(one_class_directory),
        "Later query, 20 classes": lambda: search_hour(examples_directory),
    }
    limit_to_one_core()
    with threadpool_limits(1):
        seconds = time_interleaved(list(runs.values()), _ROUND_COUNT, warm_up=False)
    ratios = {name: value / seconds[0] for name, value in zip(runs, seconds, strict=True)}
    rows = [
        (name, f"{value:.2f}", f"{ratios[name]:.2f}")
        for name, value in zip(runs, seconds, strict=True)
    ]
    targets = _FIRST_QUERY_TARGET, _LATER_QUERY_TARGET, _LATER_QUERY_TARGET
    results = [
        TargetResult(f"`search` over `detect`: {name.lower()}", ratios[name], target, True)
        for name, target in zip(list(runs)[1:], targets, strict=True)
    ]
    yield Table("search", ("An hour of birdsong", "Seconds", "Multiple of `detect`"), rows, results)


def _write_hour(workspace: Workspace) -> Path:
    """Write ten minutes of `birds/train` six times, as one WAV file."""
    recordings, sample_count = [], 0
    for path in find_audio_files(workspace.data_directory / "birds/train").values():
        recordings.append(read_audio(path, _SAMPLE_RATE))
        sample_count += len(recordings[-1])
        if sample_count >= _SECTION_SECONDS * _SAMPLE_RATE:
            break
    samples = np.concatenate(recordings)[: _SECTION_SECONDS * _SAMPLE_RATE]
    path = workspace.temporary_directory / "hour.wav"
    return write_recording(path, samples, _SAMPLE_RATE, _SECTION_COUNT)
