"""Speed suite: how the time and memory of `summarize`, `extract` and `--measure` grow."""

import os
import shutil
import struct
import sys
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from benchmarks.inputs import Workspace
from benchmarks.tables import Table
from benchmarks.timing import KERAS_SED_COMMAND, measure_command

_HEADER = ("Work", "Full size", "Seconds: start-up; a tenth; full", "MB: start-up; a tenth; full")
_SAMPLE_RATE, _SAMPLE_BYTES = 48_000, 2
_SURVEY_EVENT_COUNT, _SURVEY_FILE_COUNT, _SITE_COUNT = 500_000, 1000, 10
_CALL_COUNT, _CALL_INTERVAL_SECONDS, _CALL_SECONDS = 1800, 20, 0.5
_TABLE_HEADER = "filename\tonset\toffset\tevent_label\tscore\n"
# What `detect --measure` adds to detection, which the other parts of the suite time.
_MEASURE_SCRIPT = """
import pathlib, sys, keras_sed
from keras_sed.audio.measurements import measure_events
events = measure_events(pathlib.Path(sys.argv[2]), keras_sed.labels.read(sys.argv[1]))
assert all(abs(event.peak_hz - 3000) < 50 for event in events)
"""


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    root = workspace.temporary_directory
    commands: dict[tuple[str, str], list[list[object]]] = {}
    for divisor in (1000, 10, 1):
        directory = root / str(divisor)
        survey = _write_survey(directory, divisor)
        calls = _write_calls(directory, _CALL_COUNT // divisor)
        by = "--by", "directory,day,hour"
        for key, command in {
            ("`summarize --by directory,day,hour`", "500,000 events in 1,000 files of 1 h"): [
                *KERAS_SED_COMMAND,
                *("summarize", survey[0], "--audio", survey[1], *by),
            ],
            ("`extract`", "1,800 events in one file of 10 h"): [
                *KERAS_SED_COMMAND,
                *("extract", *calls, "--out", root / "clips", "--overwrite"),
            ],
            ("`--measure`, without detection", "the same"): [
                *(sys.executable, "-c", _MEASURE_SCRIPT, *calls)
            ],
        }.items():
            commands.setdefault(key, []).append(list(command))

    rows = []
    for (name, size), sized_commands in commands.items():
        usages = [measure_command(command) for command in sized_commands]
        shutil.rmtree(root / "clips", ignore_errors=True)
        seconds = "; ".join(f"{usage.processor_seconds:.1f}" for usage in usages)
        megabytes = "; ".join(f"{usage.peak_megabytes:.0f}" for usage in usages)
        rows.append((name, size, seconds, megabytes))
    yield Table("analysis", _HEADER, rows)


def _write_sparse_wav(path: Path, seconds: int) -> int:
    """Write mono silence that takes no disk space, and return the offset of its samples."""
    size = seconds * _SAMPLE_RATE * _SAMPLE_BYTES
    sample_format = 16, 1, 1, _SAMPLE_RATE, _SAMPLE_RATE * _SAMPLE_BYTES, _SAMPLE_BYTES, 16
    fields = b"RIFF", size + 36, b"WAVEfmt ", *sample_format, b"data", size
    header = struct.pack("<4sI8sIHHIIHH4sI", *fields)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header)
    os.truncate(path, len(header) + size)
    return len(header)


def _write_survey(directory: Path, divisor: int) -> tuple[Path, Path]:
    """Write hourly recordings of several sites, and random events. Return the table and audio."""
    rng, table_path = np.random.default_rng(0), directory / "survey.tsv"
    directory.mkdir()
    with table_path.open("w") as table:
        table.write(_TABLE_HEADER)
        for index in range(_SURVEY_FILE_COUNT // divisor):
            start = datetime(2024, 5, 1, 0, 20) + timedelta(hours=index // _SITE_COUNT)
            name = f"site{index % _SITE_COUNT}/{start:%Y%m%d_%H%M%S}.wav"
            _write_sparse_wav(directory / "cards" / name, 3600)
            onsets = np.sort(rng.uniform(0, 3598, _SURVEY_EVENT_COUNT // _SURVEY_FILE_COUNT))
            table.writelines(
                f"{name}\t{onset:.4f}\t{onset + 1:.4f}\tclass {row % 10}\t0.9000\n"
                for row, onset in enumerate(onsets.tolist())
            )
    return table_path, directory / "cards"


def _write_calls(directory: Path, call_count: int) -> tuple[Path, Path]:
    """Write one recording with a tone in 2 s of noise at intervals. Return its table and path."""
    table_path, audio_path = directory / "calls.tsv", directory / "calls.wav"
    data_offset = _write_sparse_wav(audio_path, call_count * _CALL_INTERVAL_SECONDS)
    samples = np.random.default_rng(0).normal(0, 100, 2 * _SAMPLE_RATE)
    times = np.arange(round(_CALL_SECONDS * _SAMPLE_RATE)) / _SAMPLE_RATE
    samples[_SAMPLE_RATE:][: len(times)] += 1000 * np.sin(2 * np.pi * 3000 * times)
    content = samples.astype("<i2").tobytes()
    with table_path.open("w") as table, audio_path.open("r+b") as audio:
        table.write(_TABLE_HEADER)
        for start in range(0, call_count * _CALL_INTERVAL_SECONDS, _CALL_INTERVAL_SECONDS):
            audio.seek(data_offset + start * _SAMPLE_RATE * _SAMPLE_BYTES)
            audio.write(content)
            table.write(f"{audio_path.name}\t{start + 1}\t{start + 1 + _CALL_SECONDS}\tcall\t0.9\n")
    return table_path, audio_path
