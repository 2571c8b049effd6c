"""Train DAS 1.0 on one task, tune its post-processing on validation data, and write its detections.

This script imports nothing from this repository, so that it runs in DAS's own environment, on any
machine. It builds DAS's dataset, model and callbacks as `das.train` does, because that function
takes neither a validation set nor a budget. Each data directory has `audio/` and `labels.tsv`.
"""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import lightning
import numpy as np
import pandas as pd
import soundfile
import torch
from das import prediction_results
from das.config import Config, load_builtin_config_mapping
from das.data.audio_dir import AudioDirGenerator
from das.models import DASModel
from lightning.pytorch.callbacks import Callback, EarlyStopping
from scipy.signal import resample_poly
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from torch.utils.data import DataLoader, Subset

Row: TypeAlias = tuple[str, float, float, str]  # File name, onset, offset and label.
PostProcessing: TypeAlias = dict[str, Any]

SETUPS = ("conformer", "tcn", "tweetynet")
BATCH_SIZE = 16
CHUNK_FRAMES = 256
EPOCH_STEPS = 100
VALIDATION_BATCHES = 12
LEARNING_RATE = 0.001
# DAS's spectrograms are linear, so every recording is scaled to this RMS.
AUDIO_RMS = 0.05


class TaskSettings(NamedTuple):
    """A front end for the task's band and time scale, and the collar to tune for."""

    collar_seconds: float
    sample_rate: int
    hop_samples: int
    fft_samples: int
    low_hz: float
    high_hz: float

    @property
    def hop_seconds(self) -> float:
        return self.hop_samples / self.sample_rate

    @property
    def chunk_samples(self) -> int:
        return CHUNK_FRAMES * self.hop_samples


TASKS = {
    "scenes": TaskSettings(0.2, 16_000, 320, 512, 50, 8000),
    "birds": TaskSettings(0.05, 24_000, 120, 256, 500, 12_000),
    "breath": TaskSettings(0.2, 4000, 80, 256, 50, 2000),
    "mouse": TaskSettings(0.01, 250_000, 250, 512, 30_000, 115_000),
    "heart": TaskSettings(0.05, 2000, 10, 128, 0, 1000),
    "finch": TaskSettings(0.02, 32_000, 32, 256, 400, 16_000),
}


class Recordings(NamedTuple):
    """WAV files at the task's sample rate, with their original names and DAS's annotations."""

    filenames: list[str]
    paths: list[Path]
    annotations: list[pd.DataFrame]

    def create_dataset(
        self, task: TaskSettings, classes: Sequence[str], stride_frames: int, *, has_targets: bool
    ) -> AudioDirGenerator:
        return AudioDirGenerator(
            num_time_steps=task.chunk_samples,
            chunk_stride=stride_frames * task.hop_samples,
            audio_files=self.paths,
            annotations=self.annotations,
            class_names=classes,
            return_targets=has_targets,
            hop_s=task.hop_seconds,
        )

    def list_rows(self) -> list[Row]:
        return [
            (filename, onset, offset, label)
            for filename, table in zip(self.filenames, self.annotations, strict=True)
            for onset, offset, label in table.to_numpy()
        ]


def load_recordings(
    directories: Iterable[Path], task: TaskSettings, cache_directory: Path
) -> Recordings:
    """Read the labels of `directories`, and convert the audio that is not yet cached."""
    recordings = Recordings([], [], [])
    for directory in directories:
        output_directory = cache_directory.joinpath(*directory.resolve().parts[1:])
        output_directory.mkdir(parents=True, exist_ok=True)
        table = pd.read_csv(directory / "labels.tsv", sep="\t", dtype={"event_label": str})
        table = table.set_index("filename")[["onset", "offset", "event_label"]]
        table.columns = ["start_seconds", "stop_seconds", "name"]
        for filename, rows in table.groupby(level=0):
            path = output_directory / f"{filename}.wav"
            if not path.exists():
                convert_audio(directory / "audio" / filename, path, task)
            recordings.filenames.append(filename)
            recordings.paths.append(path)
            recordings.annotations.append(rows.dropna())
    return recordings


def convert_audio(input_path: Path, output_path: Path, task: TaskSettings) -> None:
    """Resample and scale a mono file, and pad it to at least one chunk."""
    samples, sample_rate = soundfile.read(input_path, dtype="float32")
    samples = resample_poly(samples, task.sample_rate, sample_rate)
    samples *= AUDIO_RMS / max(samples.std(), 1e-6)
    samples = np.pad(samples, (0, max(task.chunk_samples - len(samples), 0)))
    temporary_path = output_path.with_suffix(f".{os.getpid()}")  # Parallel runs share the cache.
    soundfile.write(temporary_path, samples, task.sample_rate, "FLOAT", format="WAV")
    temporary_path.replace(output_path)


def create_config(setup: str, task: TaskSettings) -> Config:
    """Return DAS's default network or one of its presets, with the task's front end."""
    settings: dict[str, object] = {"frontend_num_channels": task.fft_samples // 4}
    if setup != "conformer":
        preset = "zebra-finch" if setup == "tcn" else "tweetynet"
        settings = load_builtin_config_mapping(preset, mode="train")
        settings["frontend_num_channels"] = task.fft_samples  # Every bin of the band.
    if setup == "tweetynet":  # The preset's 512 units would leave time for few steps on a CPU.
        settings["encoder_hidden_size"] = 128
    settings |= {
        "frontend_kernel_size": task.fft_samples,
        "frontend_hop_seconds": task.hop_seconds,
        "frontend_fmin": task.low_hz,
        "frontend_fmax": task.high_hz,
        "frontend_trainable": False,
        "learning_rate": LEARNING_RATE,
    }
    return Config.from_mapping(settings)


@torch.inference_mode()
def compute_probabilities(model: DASModel, dataset: AudioDirGenerator) -> list[np.ndarray]:
    """Return each recording's probabilities, shaped `(frames, 1 + classes)`."""
    batches = (
        model(samples.to(model.device), lengths) for samples, lengths in DataLoader(dataset, 64)
    )
    chunks = prediction_results._prediction_batches_to_chunk_probabilities(batches)
    return prediction_results._stitch_chunk_probabilities_by_file(dataset, chunks)


def compute_macro_f1(references: Sequence[Row], detections: Sequence[Row], collar: float) -> float:
    """Return the macro event F1 that selects settings. The benchmark rescores the detections."""
    columns = ["filename", "onset", "offset", "label"]
    expected, actual = (pd.DataFrame(rows, columns=columns) for rows in (references, detections))
    pairs = expected.reset_index().merge(actual.reset_index(), on=["filename", "label"])
    tolerances = np.maximum(collar, 0.2 * (pairs.offset_x - pairs.onset_x))
    pairs = pairs[
        (abs(pairs.onset_x - pairs.onset_y) <= collar)
        & (abs(pairs.offset_x - pairs.offset_y) <= tolerances)
    ]
    if pairs.empty:
        return 0.0
    edges = pairs.index_x.to_numpy(np.int32), pairs.index_y.to_numpy(np.int32)
    graph = csr_array((np.ones(len(pairs)), edges), (len(expected), len(actual)))
    is_matched = maximum_bipartite_matching(graph, "column") >= 0
    match_counts = expected.label[is_matched].value_counts()
    event_counts = pd.concat([expected.label, actual.label]).value_counts()
    return float((2 * match_counts / event_counts).sum() / expected.label.nunique())


def tune_post_processing(
    compute_f1: Callable[[PostProcessing], float], collar_seconds: float
) -> tuple[float, PostProcessing]:
    """Return the best F1 and its settings, by coordinate ascent from the first of each grid.

    With several classes, DAS takes each frame's most probable one. `noise_weight` scales the
    probability of its class "noise" first, which acts as a threshold.
    """
    durations = [collar_seconds * factor for factor in (0.5, 0, 0.25, 1, 2, 4)]
    grids: dict[str, Sequence[Any]] = {
        "postprocessor": ("binary_mask", "label_aware_dense"),
        "noise_weight": (1, 0.5, 0.25, 0.1, 2, 4),
        "fill_gap_seconds": durations,
        "min_syllable_seconds": durations,
    }
    best_settings = {name: values[0] for name, values in grids.items()}
    compute_cached_f1 = cache(lambda items: compute_f1(dict(items)))
    for name, values in 2 * [*grids.items()]:
        candidates = [tuple((best_settings | {name: value}).items()) for value in values]
        best_settings = dict(max(candidates, key=compute_cached_f1))
    return compute_cached_f1(tuple(best_settings.items())), best_settings


class Evaluator:
    """Selects weights and post-processing on validation data, and detects in the test data."""

    def __init__(
        self, task: TaskSettings, classes: list[str], validation: Recordings, test: Recordings
    ) -> None:
        self._task, self._classes, self._validation, self._test = task, classes, validation, test

    def create_result(self, models: dict[str, DASModel]) -> dict[str, Any]:
        tunings = {name: self._tune_model(model) for name, model in models.items()}
        best_name = max(tunings, key=lambda name: tunings[name][0])
        f1, settings = tunings[best_name]
        probabilities = self._predict_recordings(models[best_name], self._test)
        filenames, classes = self._test.filenames, self._classes[1:]
        return {
            "validation_f1": f1,
            "settings": {"weights": best_name, **settings},
            "events": self._decode_rows(filenames, probabilities, settings),
            "file_scores": {
                filename: dict(zip(classes, frames[:, 1:].max(0).tolist(), strict=True))
                for filename, frames in zip(filenames, probabilities, strict=True)
            },
        }

    def _tune_model(self, model: DASModel) -> tuple[float, PostProcessing]:
        probabilities = self._predict_recordings(model, self._validation)
        references, collar_seconds = self._validation.list_rows(), self._task.collar_seconds

        def compute_f1(settings: PostProcessing) -> float:
            detections = self._decode_rows(self._validation.filenames, probabilities, settings)
            return compute_macro_f1(references, detections, collar_seconds)

        return tune_post_processing(compute_f1, collar_seconds)

    def _predict_recordings(self, model: DASModel, recordings: Recordings) -> list[np.ndarray]:
        dataset = recordings.create_dataset(
            self._task, self._classes, CHUNK_FRAMES // 2, has_targets=False
        )
        return compute_probabilities(model.eval(), dataset)

    def _decode_rows(
        self, filenames: list[str], probabilities: list[np.ndarray], settings: PostProcessing
    ) -> list[Row]:
        options = dict(settings)
        weights = np.ones(len(self._classes), np.float32)
        weights[0] = options.pop("noise_weight")
        return [
            (filename, segment["start_seconds"], segment["stop_seconds"], segment["name"])
            for filename, frames in zip(filenames, probabilities, strict=True)
            for segment in prediction_results._probabilities_to_syllable_segments(
                probabilities=frames * weights / (frames @ weights)[:, np.newaxis],
                class_names=self._classes,
                frame_rate_hz=1 / self._task.hop_seconds,
                **options,
            )
        ]


class BudgetCallback(Callback):
    """Writes a result as each budget ends. Training that stops earlier ends them all."""

    def __init__(
        self, options: argparse.Namespace, evaluator: Evaluator, initial_model: DASModel
    ) -> None:
        self._options, self._evaluator = options, evaluator
        self._pending_minutes = sorted(options.minutes)
        self._models = {"last": deepcopy(initial_model)}
        self._lowest_loss, self._training_seconds, self._resume_time = math.inf, 0.0, 0.0

    def on_train_start(self, trainer: lightning.Trainer, model: DASModel) -> None:
        self._resume_time = time.monotonic()

    def on_validation_end(self, trainer: lightning.Trainer, model: DASModel) -> None:
        loss = float(trainer.callback_metrics["val_loss"])
        if loss < self._lowest_loss:
            self._lowest_loss = loss
            self._copy_weights(model, "lowest validation loss")
        print(f"step {trainer.global_step}: validation loss {loss:.4f}", file=sys.stderr)

    def on_train_batch_end(self, trainer: lightning.Trainer, model: DASModel, *_: Any) -> None:
        if self._get_used_minutes(trainer) >= self._pending_minutes[0]:
            self._write_results(trainer, model, self._pending_minutes[:1], "budget")
        elif time.time() > self._options.deadline:
            self._write_results(trainer, model, self._pending_minutes[:1], "deadline")
            self._pending_minutes.clear()
        trainer.should_stop |= not self._pending_minutes

    def on_train_end(self, trainer: lightning.Trainer, model: DASModel) -> None:
        if self._pending_minutes:
            self._write_results(trainer, model, self._pending_minutes[:], "early stopping")

    def _get_used_minutes(self, trainer: lightning.Trainer) -> float:
        if self._options.steps_per_minute:
            return trainer.global_step / self._options.steps_per_minute
        return (self._training_seconds + time.monotonic() - self._resume_time) / 60

    def _copy_weights(self, model: DASModel, name: str) -> None:
        if name not in self._models:
            self._models[name] = deepcopy(self._models["last"])
        self._models[name].to(model.device).load_state_dict(model.state_dict())

    def _write_results(
        self, trainer: lightning.Trainer, model: DASModel, budgets: list[float], stop_reason: str
    ) -> None:
        used_minutes, options = self._get_used_minutes(trainer), self._options
        self._training_seconds += time.monotonic() - self._resume_time
        self._copy_weights(model, "last")
        is_cuda = model.device.type == "cuda"
        result = self._evaluator.create_result(self._models) | {
            "versions": {name: version(name) for name in ("das", "torch", "lightning")},
            "accelerator": torch.cuda.get_device_name() if is_cuda else "",
            "step_count": trainer.global_step,
            "minutes": used_minutes,
            "stop_reason": stop_reason,
        }
        for minutes in budgets:
            path = options.out / f"{options.task}-{options.setup}-{minutes:g}-{options.seed}.json"
            path.with_suffix(".partial").write_text(json.dumps(result))
            path.with_suffix(".partial").replace(path)
            self._pending_minutes.remove(minutes)
        self._resume_time = time.monotonic()


def measure_steps_per_minute(model: DASModel, loader: DataLoader[Any]) -> float:
    """Return the rate of two cores, as twice that of the fastest of a few steps on one thread.

    It leaves out start-up, data loading and validation, so it overestimates DAS's rate.
    """
    torch.set_num_threads(1)
    optimizer, batch = torch.optim.Adam(model.parameters()), next(iter(loader))
    durations = []
    for _ in range(3):
        start_time = time.process_time()
        optimizer.zero_grad()
        model.training_step(batch, 0).backward()
        optimizer.step()
        durations.append(time.process_time() - start_time)
    return 2 * 60 / min(durations)


def run_training(options: argparse.Namespace) -> None:
    task = TASKS[options.task]
    lightning.seed_everything(options.seed, verbose=False)
    torch.set_flush_denormal(True)
    training = load_recordings(options.train, task, options.cache)
    classes = ["noise", *sorted({label for *_, label in training.list_rows()})]
    config = create_config(options.setup, task)
    model = DASModel(
        **config.model_kwargs(num_classes=len(classes), class_names=classes, sr=task.sample_rate),
        reduce_lr_monitor="val_loss",
    )
    # A short stride shifts the events within the chunks, which is DAS's only augmentation.
    training_set = training.create_dataset(task, classes, CHUNK_FRAMES // 16, has_targets=True)
    training_loader = DataLoader(training_set, BATCH_SIZE, shuffle=True, drop_last=True)
    if options.measure_speed:
        print(round(measure_steps_per_minute(model, training_loader)))
        return

    validation = load_recordings([options.validation], task, options.cache)
    validation_set = validation.create_dataset(task, classes, CHUNK_FRAMES // 2, has_targets=True)
    indices = np.linspace(0, len(validation_set) - 1, VALIDATION_BATCHES * BATCH_SIZE, dtype=int)
    validation_loader = DataLoader(Subset(validation_set, np.unique(indices).tolist()), BATCH_SIZE)
    test = load_recordings([options.test], task, options.cache)
    options.out.mkdir(parents=True, exist_ok=True)
    trainer = lightning.Trainer(
        accelerator=options.accelerator,
        devices=1,
        max_epochs=-1,
        limit_train_batches=min(EPOCH_STEPS, len(training_loader)),
        num_sanity_val_steps=0,
        callbacks=[
            BudgetCallback(options, Evaluator(task, classes, validation, test), model),
            EarlyStopping("val_loss", patience=config.early_stopping_patience),
        ],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, training_loader, validation_loader)


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add_option = parser.add_argument
    add_option("task", choices=TASKS)
    add_option("setup", choices=SETUPS)
    add_option("--train", type=Path, nargs="+", required=True, help="training directories")
    add_option("--validation", type=Path, required=True, help="validation directory")
    add_option("--test", type=Path, required=True, help="directory to detect in")
    add_option("--cache", type=Path, required=True, help="directory for converted audio")
    add_option("--out", type=Path, required=True, help="gets TASK-SETUP-MINUTES-SEED.json")
    add_option("--seed", type=int, default=0)
    add_option("--minutes", type=float, nargs="+", default=[5], help="budgets of one training run")
    add_option("--steps-per-minute", type=float, help="count the budgets in steps, at this rate")
    add_option("--measure-speed", action="store_true", help="print that rate for two CPU cores")
    add_option("--accelerator", choices=["cpu", "cuda", "mps"], default="cpu")
    add_option("--deadline", type=float, default=math.inf, help="Unix time to stop training at")
    return parser


if __name__ == "__main__":
    run_training(create_parser().parse_args())
