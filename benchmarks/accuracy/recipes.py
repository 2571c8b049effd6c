"""The runs of keras-sed, through its command line: `train`, `export` to int8, and `detect`."""

import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import soundfile

import keras_sed
from benchmarks.accuracy.results import Detections, Result, Training, write_json
from benchmarks.accuracy.tasks import Task, copy_files, split_distractors
from benchmarks.timing import KERAS_SED_COMMAND
from keras_sed import EventTable
from keras_sed.audio import find_audio_files, read_audio
from keras_sed.file_utils import write_atomically

RECIPE_OPTIONS = {
    "default": (),
    "live": ("--recipe", "live"),
    "adamd": ("--recipe", "adamd", "--minutes", "20"),
    "glu_crnn": ("--recipe", "glu_crnn", "--minutes", "20"),
}
NARROW_BAND_SAMPLE_RATE = 8000
# Files are ranked by their best candidate above this score, and not only by their events.
_RANKING_THRESHOLD = 0.01


def run_recipe(
    task: Task, system: str, seed: int, train_options: Sequence[str], model: Path | None
) -> Result:
    """Train `system` unless a `model` is given, export it, and detect in the task's test data."""
    directory = _get_run_directory(task, system, seed)
    directory.mkdir(parents=True, exist_ok=True)
    if model:
        training = Training(commit="", processor="", deviation="existing model")
    else:
        training, model = ensure_trained_model(task, system, seed, train_options)
    export, log_path = directory / "export", directory / "log.txt"
    # The loss to int8 is measured and reported, so no loss may stop the export.
    export_options = "--to", "tflite", "--max-loss", 100, "--overwrite"
    _run_command(log_path, "export", model, "--out", export, *export_options)

    def detect_events(model: Path, audio_directory: Path, *options: object) -> EventTable:
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = Path(temporary_directory) / "events.tsv"
            _run_command(log_path, "detect", model, audio_directory, "--out", path, *options)
            return keras_sed.labels.read(path)

    directories = task.get_audio_directories()
    if system == "negatives":
        directories["distractors"] = _ensure_distractor_half(task, 1)
    tables = {condition: detect_events(export, path) for condition, path in directories.items()}
    tables["float"] = detect_events(model, directories["test"])
    if task.is_soundbank:
        tables["8khz"] = _restore_filenames(
            detect_events(export, _ensure_narrow_band_audio(task)), ".wav"
        )
    file_scores: dict[str, dict[str, float]] = {}
    if task.name == "birds":
        candidates = detect_events(export, directories["test"], "--threshold", _RANKING_THRESHOLD)
        for event in sorted(candidates, key=lambda event: event.score or 0):
            file_scores.setdefault(event.filename, {})[event.label] = event.score or 0
    detections = {
        name: Detections.from_events(table, table.filenames) for name, table in tables.items()
    }
    return Result(training=training, detections=detections, file_scores=file_scores)


def count_steps(log_text: str) -> int | None:
    """Return the optimiser steps in the log of `train`, whose counter may restart in a stage."""
    steps = [int(step) for step in re.findall(r"\bstep (\d+):", log_text)]
    return sum(step for step, next_step in pairwise([*steps, 0]) if next_step < step) or None


def _get_run_directory(task: Task, system: str, seed: int) -> Path:
    return task.work_directory / "models" / f"{task.name}-{system}-{seed}"


def ensure_trained_model(
    task: Task, system: str, seed: int, train_options: Sequence[str]
) -> tuple[Training, Path]:
    """Run `train`, unless an earlier call did. Return its record and the model's directory."""
    directory = _get_run_directory(task, system, seed)
    model, record_path = directory / "model", directory / "training.json"
    if not record_path.exists():
        arguments: list[object] = [task.train_directory]
        if system == "negatives":
            _, base_model = ensure_trained_model(task, "default", seed, train_options)
            arguments = ["--from", base_model, "--negative", _ensure_distractor_half(task, 0)]
        elif system == "pretrained":
            arguments += ["--pretrained", task.pretrained_path]
        else:
            arguments += RECIPE_OPTIONS[system]
        arguments += [*train_options, "--seed", seed, "--out", model, "--overwrite"]
        training, start_time = Training(deviation=shlex.join(train_options)), time.monotonic()
        log_path = directory / "training.txt"
        _run_command(log_path, "train", *arguments)
        training.minutes = (time.monotonic() - start_time) / 60
        training.step_count = count_steps(log_path.read_text("utf-8"))
        write_json(training, record_path)
    return Training.model_validate_json(record_path.read_bytes()), model


def _run_command(log_path: Path, *arguments: object) -> None:
    """Run keras-sed, with its output in `log_path`."""
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("w") as log:
        command = [*KERAS_SED_COMMAND, *map(str, arguments)]
        process = subprocess.run(command, stdout=log, stderr=log)
    if process.returncode:
        raise ChildProcessError(f"keras-sed {arguments[0]} failed; its output is in {log_path}")


def _ensure_distractor_half(task: Task, half_index: int) -> Path:
    """Return a directory of the distractors to fine-tune on (0), or of those to score (1)."""
    assert task.distractor_directory
    output_directory = task.work_directory / "data" / task.name / f"distractors-{half_index}"
    if not output_directory.exists():
        names = split_distractors(task.distractor_directory)[half_index]
        with write_atomically(output_directory, is_directory=True) as temporary_directory:
            copy_files(names, task.distractor_directory, temporary_directory)
    return output_directory


def _ensure_narrow_band_audio(task: Task) -> Path:
    """Return a directory of the test audio at 8 kHz, with `.wav` appended to each name."""
    output_directory = task.work_directory / "data" / task.name / "8khz"
    if not output_directory.exists():
        with write_atomically(output_directory, is_directory=True) as temporary_directory:
            for name, path in find_audio_files([task.test_directory / "audio"]).items():
                samples = read_audio(path, NARROW_BAND_SAMPLE_RATE)
                output_path = temporary_directory / f"{name}.wav"
                soundfile.write(output_path, samples, NARROW_BAND_SAMPLE_RATE, "FLOAT")
    return output_directory


def _restore_filenames(table: EventTable, suffix: str) -> EventTable:
    events = [event.with_names(filename=event.filename.removesuffix(suffix)) for event in table]
    return EventTable(events, [filename.removesuffix(suffix) for filename in table.filenames])
