"""Models, audio and label tables that the benchmarks take as input."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

import keras_sed
from keras_sed import Event, EventTable
from keras_sed.audio import find_audio_files, read_audio
from keras_sed.data.corpus import Corpus
from keras_sed.inference.backends.tflite import FLOAT_MODEL_FILE
from keras_sed.types import FloatArray

BASELINE_MODEL = "baseline"  # The recipe `compact`, trained and exported by `BASELINE_VERSION`.
BASELINE_VERSION, _BASELINE_COMMIT = "0.1.0", "3a843a2c4339b8a4494bd9d7532a698c6db14b95"
# With a time budget, a slow machine would leave these models too weak to detect real events.
TRAINING_OPTIONS = {
    "live": "--recipe live --epochs 3",
    "verified transfer": "--pretrained {yamnet} --epochs 1",
    "verified compact": "--recipe compact --pretrained {yamnet} --epochs 2",
    "compact": "--epochs 2",
    BASELINE_MODEL: "--epochs 2",
}
_REPOSITORY_DIRECTORY = Path(__file__).parents[1]
# These models are only timed, so what an undertrained one loses to int8 must not stop its export.
EXPORT_OPTIONS = "--to", "tflite", "--overwrite", "--max-loss", 100


class Workspace(NamedTuple):
    """The directories of one part of the speed suite.

    Attributes:
        data_directory: The public data, which is only read.
        work_directory: Caches models between parts and runs.
        temporary_directory: Deleted when the part ends.
    """

    data_directory: Path
    work_directory: Path
    temporary_directory: Path

    @property
    def soundbank_directory(self) -> Path:
        return self.data_directory / "soundbank"

    @property
    def scenes_directory(self) -> Path:
        return self.data_directory / "scenes"

    @property
    def yamnet_path(self) -> Path:
        return self.data_directory / "yamnet" / "yamnet.tflite"

    @property
    def birdnet_path(self) -> Path:
        return self.data_directory / "birdnet" / "birdnet_v2.4_fp16.tflite"

    def get_untrained_model(self, name: str) -> Path:
        """Return the directory of a Keras model that the part `commands` trains for two steps."""
        return self.work_directory / "untrained" / name / "model"

    def get_untrained_export(self, name: str) -> Path:
        return self.get_untrained_model(name).with_name("edge")

    def get_python_command(self, *, is_baseline: bool) -> list[str]:
        """Return a command that runs Python with this package, or with `BASELINE_VERSION` of it."""
        source_directory = _REPOSITORY_DIRECTORY
        if is_baseline:
            source_directory = self.temporary_directory / BASELINE_VERSION
            if not source_directory.exists():
                command = ["git", "archive", _BASELINE_COMMIT, "keras_sed"]
                archive = subprocess.check_output(command, cwd=_REPOSITORY_DIRECTORY)
                source_directory.mkdir()
                subprocess.run(["tar", "-x"], input=archive, cwd=source_directory, check=True)
        # With -P, neither the working directory nor a script's directory shadows other modules.
        return ["env", f"PYTHONPATH={source_directory}", sys.executable, "-P"]

    def ensure_trained_export(self, name: str) -> Path:
        """Return an int8 export that detects real events. Train it first if it is not cached."""
        model_directory = self.work_directory / name / "model"
        export_directory = model_directory.with_name("edge")
        if not export_directory.exists():
            python_command = self.get_python_command(is_baseline=name == BASELINE_MODEL)
            options = [
                option.format(yamnet=self.yamnet_path) for option in TRAINING_OPTIONS[name].split()
            ]
            for arguments in (
                (
                    "train",
                    self.soundbank_directory,
                    "--out",
                    model_directory,
                    "--overwrite",
                    *options,
                ),
                ("export", model_directory, "--out", export_directory, *EXPORT_OPTIONS),
            ):
                command = [*python_command, "-m", "keras_sed", *map(str, arguments)]
                subprocess.run(command, check=True, stdout=sys.stderr)
        return export_directory

    def read_scenes(self, sample_rate: int, scene_count: int = 60) -> FloatArray:
        """Concatenate the first `scene_count` scenes, which are 10 s each."""
        paths = list(find_audio_files([self.scenes_directory / "audio"]).values())
        return np.concatenate([read_audio(path, sample_rate) for path in paths[:scene_count]])


def measure_export_kilobytes(export_directory: Path) -> float:
    """Return the size of the files that a device needs, which excludes the float model."""
    paths = (path for path in export_directory.iterdir() if path.name != FLOAT_MODEL_FILE)
    return sum(path.stat().st_size for path in paths) / 1000


def convert_to_pcm(samples: FloatArray) -> np.ndarray:
    """Return `samples` as little-endian 16-bit integers."""
    return np.rint(samples.clip(-1, 1) * 32_767).astype("<i2")


def write_recording(
    path: Path, samples: FloatArray, sample_rate: int, repeat_count: int = 1
) -> Path:
    """Write `samples` `repeat_count` times in the format of the suffix, unless `path` exists."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        pcm_samples = convert_to_pcm(samples)
        with soundfile.SoundFile(path, "w", sample_rate, 1) as file:
            for _ in range(repeat_count):
                file.write(pcm_samples)
    return path


def create_hard_links(source_path: Path, link_count: int, output_directory: Path) -> Path:
    output_directory.mkdir(parents=True)
    for index in range(link_count):
        os.link(source_path, output_directory / f"{index}{source_path.suffix}")
    return output_directory


def write_random_tables(
    output_directory: Path,
    row_count: int,
    class_count: int,
    filenames: Sequence[str],
    file_seconds: float,
) -> tuple[Path, Path]:
    """Write random references, and detections of which about half match. Return both paths.

    The detections are outside `output_directory`, where `train` would read them as labels.
    """
    rng = np.random.default_rng(0)
    onsets = rng.uniform(0.5, file_seconds - 3, row_count)
    class_indices = rng.integers(class_count, size=row_count).tolist()
    reference_times = np.column_stack([onsets, onsets + rng.uniform(0.7, 2, row_count)])
    detection_times = reference_times + rng.uniform(-0.3, 0.3, reference_times.shape)
    row_filenames = [filenames[index * len(filenames) // row_count] for index in range(row_count)]

    def write_table(times: np.ndarray, path: Path) -> Path:
        rows = zip(times.round(3).tolist(), class_indices, row_filenames, strict=True)
        events = (
            Event(onset, offset, f"class {class_index}", filename=filename)
            for (onset, offset), class_index, filename in rows
        )
        keras_sed.labels.write(EventTable(events), path)
        return path

    return (
        write_table(reference_times, output_directory / "labels.tsv"),
        write_table(detection_times, output_directory.with_suffix(".detections.tsv")),
    )


def copy_soundbank_subset(
    subset: Corpus, soundbank_directory: Path, output_directory: Path
) -> None:
    """Copy the files of `subset`, keeping their paths relative to `soundbank_directory`."""
    for recording in subset:
        output_path = output_directory / recording.path.relative_to(soundbank_directory)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(recording.path, output_path)
