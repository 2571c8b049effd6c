"""The DCASE peer: this project's reimplementation of the 2023 baseline, stopped after 5 minutes."""

import time

import torch

import keras_sed
from benchmarks.accuracy.peer_data import decode_recordings, tune_decoding
from benchmarks.accuracy.results import Result, Training
from benchmarks.accuracy.tasks import Task
from benchmarks.dcase_baseline import SAMPLE_RATE, DcaseBaseline
from benchmarks.timing import configure_process_for_torch
from keras_sed.audio import find_audio_files, read_audio
from keras_sed.types import FloatArray, PathLike

BUDGET_MINUTES = 5
_MIXTURE_COUNT = 400  # It trains on fresh mixtures. This only sizes the validation set.


def run_dcase(task: Task, seed: int, minutes: float = BUDGET_MINUTES) -> Result:
    """Train with the split and the mixer of `compact`. Imports and tuning are not timed."""
    configure_process_for_torch()
    torch.manual_seed(seed)
    data = keras_sed.data.load(task.train_directory)
    peer = DcaseBaseline(len(data.classes))
    step_count = peer.fit(data.training_files, data.recipe, time.monotonic() + 60 * minutes, seed)

    def compute_scores(audio_directory: PathLike) -> dict[str, FloatArray]:
        return {
            filename: peer.compute_scores(read_audio(path, SAMPLE_RATE))
            for filename, path in find_audio_files([audio_directory]).items()
        }

    _, validation_directory = task.prepare_peer_data(_MIXTURE_COUNT)
    scores = compute_scores(validation_directory / "audio")
    events_by_file = keras_sed.labels.read(validation_directory / "labels.tsv").by_file()
    references = [events_by_file[filename] for filename in scores]
    decoding = tune_decoding(task, [*scores.values()], references, data.classes, peer.hop_seconds)
    detections = {
        condition: decode_recordings(compute_scores(path), decoding, data.classes, peer.hop_seconds)
        for condition, path in task.get_audio_directories().items()
    }
    return Result(training=Training(step_count=step_count, minutes=minutes), detections=detections)
