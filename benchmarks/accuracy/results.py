"""A run's result file: its detections, from which every metric is computed, and their origin."""

import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import BaseModel, Field, JsonValue

from keras_sed import Event, EventTable
from keras_sed.file_utils import write_atomically

# `test` is the task's test data. `float` is that before int8 export, and `8khz` after resampling.
Condition: TypeAlias = Literal["test", "float", "8khz", "distractors"]


class Detections(BaseModel):
    """The names of all scored files, and rows of file name, onset, offset, label and score."""

    filenames: list[str]
    rows: list[tuple[str, float, float, str, float | None]]

    @classmethod
    def from_events(cls, events: Iterable[Event], filenames: Iterable[str]) -> "Detections":
        rows = [(e.filename, e.onset, e.offset, e.label, e.score) for e in events]
        return cls(filenames=list(filenames), rows=rows)

    def to_table(self) -> EventTable:
        events = [
            Event(onset, offset, label, score, filename)
            for filename, onset, offset, label, score in self.rows
        ]
        return EventTable(events, self.filenames)


def describe_commit() -> str:
    """Return the checked-out commit, which ends in `-dirty` if files have changed since."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    process = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return process.stdout.strip() or "unknown"


def describe_processor() -> str:
    """Return the processor's name, its widest vector extension, and the usable core count."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    names = re.findall(r"model name\s*: (.+)", text) or [platform.machine()]
    extensions = ["AVX-512"] if "avx512f" in text else ["AVX2"] if "avx2" in text else []
    core_count = len(os.sched_getaffinity(0)) if text else os.cpu_count()
    return ", ".join([names[0], *extensions, f"{core_count} cores"])


class Training(BaseModel):
    """How a model was trained. `deviation` names what differs from its system's definition."""

    commit: str = Field(default_factory=describe_commit)
    processor: str = Field(default_factory=describe_processor)
    step_count: int | None = None
    minutes: float | None = None
    deviation: str = ""
    details: dict[str, JsonValue] = {}


class Result(BaseModel):
    """One run. `file_scores` has each test file's score of each class, with 0 left out."""

    training: Training
    detections: dict[Condition, Detections]
    file_scores: dict[str, dict[str, float]] = {}


def write_json(model: BaseModel, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path, is_directory=False) as temporary_path:
        temporary_path.write_text(model.model_dump_json(), "utf-8")


def get_result_path(work_directory: Path, task_name: str, system: str, seed: int) -> Path:
    return work_directory / "results" / task_name / system / f"seed-{seed}.json"


def read_results(work_directory: Path, task_name: str, system: str) -> dict[int, Result]:
    """Return the results of every seed that has one."""
    directory = get_result_path(work_directory, task_name, system, 0).parent
    return {
        int(path.stem.removeprefix("seed-")): Result.model_validate_json(path.read_bytes())
        for path in sorted(directory.glob("seed-*.json"))
    }
