"""Speed suite: the commands that read a survey's recordings, on a clip and on long audio."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.inputs import BASELINE_MODEL, BASELINE_VERSION, Workspace, write_recording
from benchmarks.tables import Table, TargetResult
from benchmarks.timing import ResourceUsage, measure_command

_SAMPLE_RATE = 16_000
_AUDIO_SECONDS = {"10 s": 10, "1 min": 60, "10 min": 600, "1 h": 3600, "10 h": 36_000}
_REVIEW = "`review`, up to 500 events"
_BASELINE_REVIEW = f"The same, in version {BASELINE_VERSION}"


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    export_directory = workspace.ensure_trained_export("compact")
    directory, samples = workspace.temporary_directory, workspace.read_scenes(_SAMPLE_RATE)
    # For each row, the arguments before the recording, and the length of the long one.
    commands: dict[str, tuple[list[object], str]] = {
        "`detect`": (["detect", export_directory], "1 h"),
        "`detect --measure`": (["detect", "--measure", export_directory], "1 h"),
        "`detect` with YAMNet's 521 classes": (["detect", workspace.yamnet_path], "10 min"),
        "`detect` with BirdNET's 6,522": (["detect", workspace.birdnet_path], "1 min"),
        "`discover`": (["discover", "--index", directory / "index"], "1 h"),
        _REVIEW: (["review", export_directory], "10 h"),
        _BASELINE_REVIEW: (["review", workspace.ensure_trained_export(BASELINE_MODEL)], "10 h"),
    }

    def measure_on_audio(name: str, length: str) -> ResourceUsage:
        arguments = commands[name][0]
        python_command = workspace.get_python_command(is_baseline=name == _BASELINE_REVIEW)
        sample_count = _AUDIO_SECONDS[length] * _SAMPLE_RATE
        repeat_count = max(sample_count // len(samples), 1)
        audio_path = directory / f"{length}.wav"
        write_recording(audio_path, samples[:sample_count], _SAMPLE_RATE, repeat_count)
        output_name = "events.tsv" if arguments[0] == "detect" else "page.html"
        with TemporaryDirectory(dir=directory) as output_directory:
            output_options = "--out", Path(output_directory, output_name)
            return measure_command(
                [*python_command, "-m", "keras_sed", *arguments, audio_path, *output_options]
            )

    rows, long_seconds = [], {}
    for name, (_, length) in commands.items():
        clip_usage, long_usage = (measure_on_audio(name, size) for size in ("10 s", length))
        rows.append((name, *clip_usage.format_cells(), length, *long_usage.format_cells()))
        long_seconds[name] = long_usage.seconds
    result = TargetResult(
        f"`review` of 500 events in 10 hours, speedup over version {BASELINE_VERSION}",
        long_seconds[_BASELINE_REVIEW] / long_seconds[_REVIEW],
        target=4,
    )
    header = "Command", "Seconds for 10 s", "MB", "Long recording", "Seconds", "MB"
    yield Table("survey", header, rows, [result])
