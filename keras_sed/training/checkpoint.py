"""Checkpoints, from which an interrupted or killed training run resumes."""

import json
import time
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_sed import recipes
from keras_sed.errors import InputError
from keras_sed.file_utils import write_atomically
from keras_sed.inference.saving import pack_arrays
from keras_sed.models import Network
from keras_sed.training.budgets import Budget, Logs, get_step_count
from keras_sed.training.callbacks import (
    KeepBest,
    Snapshots,
    Weights,
    are_all_finite,
    get_networks_by_role,
)

FORMAT_VERSION = 1
CHECKPOINT_INTERVAL_SECONDS = 30
_METADATA_KEY = "facts"
# The values with which runs were started, before these settings existed.
_ORIGINAL_SETTINGS = {
    "min_frequency_hz": 0,
    "max_frequency_hz": 0,
    "distractors_per_clip": 0,
    "low_pass_share": 0,
    "shift_bands": 0,
    "noise_floor_db": 0,
    "tempo_octaves": 0,
    "contrast_share": 0,
    "shortest_class_frames": 8,
    "median_class_frames": 8,
}


@dataclass(frozen=True)
class Checkpoint:
    """The state of an unfinished run. The field names are keys in the checkpoint file.

    Attributes:
        run: The settings and digests that must match for a run to resume from this checkpoint.
        steps: The number of optimizer steps taken.
        progress: The share of the budget that is complete.
        best: `KeepBest.best`.
        role: `KeepBest.role`.
        arrays: Groups of arrays: `"variables"` for the model, optimizer and mean teacher, `"best"`
            for `KeepBest.weights`, and `"<role>_<index>"` for each snapshot.
    """

    run: dict[str, Any]
    steps: int
    progress: float
    best: float
    role: str
    arrays: dict[str, Weights]

    @classmethod
    def from_file(cls, path: Path) -> "Checkpoint":
        try:
            with np.load(path, allow_pickle=False) as archive:
                metadata = json.loads(archive[_METADATA_KEY].item())
                version = metadata.pop("format")
                if version != FORMAT_VERSION:
                    raise ValueError(f"expected format {FORMAT_VERSION}; got {version}")
                arrays = {
                    group: [archive[f"{group}.{index}"] for index in range(array_count)]
                    for group, array_count in metadata.pop("arrays").items()
                }
            return cls(**metadata, arrays=arrays)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path} cannot be read as a checkpoint ({error}). Delete it to train from the "
                "start"
            ) from error

    def write_file(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically, as an `.npz` archive."""
        array_counts = {group: len(arrays) for group, arrays in self.arrays.items()}
        metadata = json.dumps({"format": FORMAT_VERSION, **vars(self), "arrays": array_counts})
        entries = {_METADATA_KEY: np.array(metadata)}
        for group, arrays in self.arrays.items():
            entries |= {f"{group}.{index}": array for index, array in enumerate(arrays)}
        with write_atomically(path, is_directory=False, overwrite=True) as temporary_path:
            temporary_path.write_bytes(pack_arrays(**entries))

    def migrate_recipe(self, recipe: recipes.Recipe) -> recipes.Recipe:
        """Return `recipe` with the features and augmentation with which the run was started.

        This changes only the settings that did not exist when the checkpoint was written.
        """
        settings = {key: value for key, value in _ORIGINAL_SETTINGS.items() if key not in self.run}
        return recipes.load(recipe, settings) if settings else recipe

    def check_same_run(self, path: Path, run_identity: Mapping[str, Any]) -> None:
        """Raise `InputError` if `run_identity` differs from `run` in a key that both have."""
        json_identity = json.loads(json.dumps(run_identity))  # Tuples become lists, as in `run`.
        changed_keys = [
            key for key, value in json_identity.items() if value != self.run.get(key, value)
        ]
        if changed_keys:
            raise InputError(
                f"{path} is the checkpoint of an unfinished run, which differs from this one in "
                f"{', '.join(changed_keys)}. Repeat that run's arguments to resume it, or delete "
                "the file to train from the start"
            )

    def restore_state(self, model: Network, keep_best: KeepBest, snapshots: Snapshots) -> None:
        """Restore everything but the learning rate, which the budget derives from its progress."""
        peak_learning_rate = float(model.optimizer.learning_rate.numpy())
        for variable, value in zip(_list_variables(model), self.arrays["variables"], strict=True):
            variable.assign(value)
        model.optimizer.learning_rate = peak_learning_rate
        keep_best.best = self.best
        keep_best.role = self.role
        keep_best.weights = self.arrays["best"]
        snapshots.snapshots = [
            {role: self.arrays[f"{role}_{index}"] for role in get_networks_by_role(model)}
            for index in range(len(snapshots.progress_points))
            if f"student_{index}" in self.arrays
        ]


class WriteCheckpoints(keras.callbacks.Callback):
    """Write a checkpoint after each epoch, and every `CHECKPOINT_INTERVAL_SECONDS` within one."""

    def __init__(
        self,
        path: Path,
        run_identity: dict[str, Any],
        budget: Budget,
        keep_best: KeepBest,
        snapshots: Snapshots,
    ) -> None:
        super().__init__()
        self._path = path
        self._run_identity = run_identity
        self._budget = budget
        self._keep_best = keep_best
        self._snapshots = snapshots
        self._last_write_time = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        elapsed_seconds = time.monotonic() - self._last_write_time
        if elapsed_seconds > CHECKPOINT_INTERVAL_SECONDS and not self.model.stop_training:
            self._write_checkpoint()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        """Replace the checkpoint file, unless a variable is not finite."""
        self._last_write_time = time.monotonic()
        values = [variable.numpy() for variable in _list_variables(self.model)]
        if not are_all_finite(values):
            return
        arrays = {"variables": values, "best": self._keep_best.weights}
        for index, snapshot in enumerate(self._snapshots.snapshots):
            arrays |= {f"{role}_{index}": weights for role, weights in snapshot.items()}
        checkpoint = Checkpoint(
            run=self._run_identity,
            steps=get_step_count(self.model),
            progress=self._budget.progress,
            best=self._keep_best.best,
            role=self._keep_best.role,
            arrays=arrays,
        )
        checkpoint.write_file(self._path)


def _list_variables(model: Network) -> list[keras.Variable]:
    """Return the variables of the network, its optimizer and its mean teacher, in stored order."""
    metric_ids = {id(variable) for variable in model.metrics_variables}
    network_variables = [variable for variable in model.variables if id(variable) not in metric_ids]
    teacher_variables = model.mean_teacher.variables if model.mean_teacher else []
    return [*network_variables, *model.optimizer.variables, *teacher_variables]
