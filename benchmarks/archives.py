"""Speed suite: batch inference by input size, core count and audio format."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import soundfile
from threadpoolctl import threadpool_limits

import keras_sed
from benchmarks.inputs import Workspace, create_hard_links, write_recording
from benchmarks.tables import Table, TargetResult
from benchmarks.timing import (
    KERAS_SED_COMMAND,
    ResourceUsage,
    limit_to_one_core,
    measure_command,
    time_interleaved,
)
from keras_sed.audio.io import BLOCK_SAMPLES, read_file_blocks, resample_blocks

SAMPLE_RATE = 44_100
_FORMATS_BY_SAMPLE_RATE = {16_000: ("WAV", "FLAC"), 192_000: ("WAV",)}
_HOUR_OF_WAV, _LONG_FILE = "an hour of 44.1 kHz WAV", "a file of 10 hours"


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    export_directory = workspace.ensure_trained_export("compact")
    directory, samples = workspace.temporary_directory, workspace.read_scenes(SAMPLE_RATE)
    clip_path = write_recording(directory / "10s.wav", samples[: 10 * SAMPLE_RATE], SAMPLE_RATE)
    hour_path = write_recording(directory / "1h.wav", samples, SAMPLE_RATE, 6)
    audio_by_size = {
        _LONG_FILE: write_recording(directory / "10h.wav", samples, SAMPLE_RATE, 60),
        "1,000 files of 10 s": create_hard_links(clip_path, 1000, directory / "clips"),
    }
    yield _measure_scaling(export_directory, audio_by_size, directory)

    audio_by_format = {_HOUR_OF_WAV: hour_path}
    for sample_rate, formats in _FORMATS_BY_SAMPLE_RATE.items():
        samples = workspace.read_scenes(sample_rate, 30)
        for audio_format in formats:
            path = directory / f"{sample_rate}.{audio_format.lower()}"
            name = f"5 min of {sample_rate // 1000} kHz {audio_format}"
            audio_by_format[name] = write_recording(path, samples, sample_rate)
    yield _measure_formats(export_directory, audio_by_format)


def _measure_scaling(
    export_directory: Path, audio_by_size: dict[str, Path], temporary_directory: Path
) -> Table:
    def measure_detect(audio_path: Path, core_count: int) -> ResourceUsage:
        # With an earlier run's journal, `detect` would resume, or refuse to replace its results.
        with TemporaryDirectory(dir=temporary_directory) as output_directory:
            output_path = Path(output_directory, "events.tsv")
            arguments = "detect", export_directory, audio_path, "--out", output_path
            return measure_command([*KERAS_SED_COMMAND, *arguments], core_count)

    rows, speedups, peak_megabytes = [], {}, {}
    for name, audio_path in audio_by_size.items():
        # In this order, a steady drift in the machine's speed affects both sides alike.
        before, one_core, after = usages = [measure_detect(audio_path, n) for n in (2, 1, 2)]
        two_core_seconds = fmean([before.seconds, after.seconds])
        speedups[name] = one_core.seconds / two_core_seconds
        peak_megabytes[name] = max(usage.peak_megabytes for usage in usages)
        durations = f"{one_core.seconds:.1f}", f"{two_core_seconds:.1f}"
        rows.append((name, *durations, f"{speedups[name]:.2f}", f"{peak_megabytes[name]:.0f}"))
    results = [
        TargetResult(
            "One file of 10 hours, speedup of two cores over one", speedups[_LONG_FILE], 1.8
        ),
        TargetResult(
            "`detect`, MB of its largest process",
            max(peak_megabytes.values()),
            target=150,
            is_upper_bound=True,
        ),
    ]
    header = "Audio", "Seconds on one core", "On two", "Ratio", "MB of the largest process"
    return Table("archives", header, rows, results)


def _measure_formats(export_directory: Path, audio_by_format: dict[str, Path]) -> Table:
    """Compare detection with only reading and resampling the file."""
    limit_to_one_core()
    detector = keras_sed.load(export_directory)
    sample_rate = detector.description.front_end.sample_rate

    def read_with_libraries(path: Path) -> None:
        with soundfile.SoundFile(path) as file:
            starts = range(0, file.frames, BLOCK_SAMPLES)
            blocks = (file.read(BLOCK_SAMPLES, "float32") for _ in starts)
            sum(map(len, resample_blocks(blocks, file.samplerate, sample_rate)))

    def read_with_package(path: Path) -> None:
        sum(map(len, read_file_blocks(path, sample_rate)))

    rows, ratios = [], {}
    for name, path in audio_by_format.items():
        functions = detector.detect, read_with_libraries, read_with_package
        with threadpool_limits(1):
            detect_seconds, *read_durations = time_interleaved(
                [partial(function, path) for function in functions], round_count=3, warm_up=False
            )
        ratios[name] = detect_seconds / read_durations[0]
        cells = (f"{seconds:.2g} ({detect_seconds / seconds:.1f})" for seconds in read_durations)
        rows.append((name, f"{detect_seconds:.3g}", *cells))
    result = TargetResult(
        f"`detect` on {_HOUR_OF_WAV}, as a multiple of soundfile and soxr alone",
        ratios[_HOUR_OF_WAV],
        target=2.5,
        is_upper_bound=True,
    )
    header = "Audio", "Seconds to events", "soundfile and soxr", "The keras-sed reader"
    return Table("formats", header, rows, [result])
