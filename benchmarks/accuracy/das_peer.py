"""The DAS peer: runs `das_runner.py` in DAS's environment, or reads the files that it wrote."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.accuracy.results import Detections, Result, Training, describe_processor
from benchmarks.accuracy.tasks import Task

SETUPS = ("conformer", "tcn", "tweetynet")
BUDGET_MINUTES, LONG_BUDGET_MINUTES = 5, 30
MIXTURE_COUNT = 2400
# By default, glibc returns large tensors to the system, which page-faults them in every step.
_ALLOCATOR_SETTINGS = dict.fromkeys(
    ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), "2000000000"
)


def run_das(
    task: Task, seed: int, minutes: int, python_path: Path | None, setups: Sequence[str]
) -> Result:
    """Return the run of the one of `setups` that validates best with seed 0 in five minutes."""
    validation_f1 = {
        setup: _ensure_output(task, setup, BUDGET_MINUTES, 0, python_path)["validation_f1"]
        for setup in setups
    }
    setup = max(setups, key=validation_f1.__getitem__)
    output = _ensure_output(task, setup, minutes, seed, python_path)
    deviations = [f"only {' and '.join(setups)} tried"] if set(setups) != set(SETUPS) else []
    if output["stop_reason"] == "deadline":
        deviations.append(f"stopped at {output['minutes']:.0f} min")
    training = Training(
        commit=f"DAS {output['versions']['das']}, {setup}",
        processor=output["accelerator"] or describe_processor(),
        step_count=output["step_count"],
        minutes=output["minutes"],
        deviation="; ".join(deviations),
        details={name: output[name] for name in ("settings", "versions", "stop_reason")}
        | {"validation_f1": validation_f1},
    )
    rows = [(*row, None) for row in output["events"]]
    detections = Detections(filenames=list(output["file_scores"]), rows=rows)
    file_scores = output["file_scores"] if task.name == "birds" else {}
    return Result(training=training, detections={"test": detections}, file_scores=file_scores)


def _ensure_output(
    task: Task, setup: str, minutes: int, seed: int, python_path: Path | None
) -> dict[str, Any]:
    directory = task.work_directory / "das"
    path = directory / f"{task.name}-{setup}-{minutes}-{seed}.json"
    if not path.exists():
        if not python_path:
            raise FileNotFoundError(f"{path} does not exist; --das-python would create it")
        train_directory, validation_directory = task.prepare_peer_data(MIXTURE_COUNT)
        options = {
            "--train": train_directory,
            "--validation": validation_directory,
            "--test": task.test_directory,
            "--cache": directory / "audio",
            "--out": directory,
            "--minutes": minutes,
            "--seed": seed,
        }
        command = [python_path, Path(__file__).with_name("das_runner.py"), task.name, setup]
        arguments = [f"{option}={value}" for option, value in options.items()]
        if subprocess.run([*command, *arguments], env=os.environ | _ALLOCATOR_SETTINGS).returncode:
            raise ChildProcessError(f"DAS failed on {task.name}, with the set-up {setup}")
    return json.loads(path.read_text("utf-8"))
