"""Speed suite: reading and evaluating label tables, against sed_eval."""

import json
import os
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras_sed
from benchmarks.evaluation import EVENT_PROTOCOL, evaluate_events
from benchmarks.inputs import Workspace, write_random_tables
from benchmarks.tables import Table
from benchmarks.timing import KERAS_SED_COMMAND, measure_command, time_interleaved

_HEADER = (
    "Rows",
    "Classes",
    "Files",
    "`labels.read`",
    "`evaluate`",
    "sed_eval",
    "Command",
    "Command, MB",
)
_MAX_SED_EVAL_ROWS = 10_000  # More would take it minutes.


class _TableSize(NamedTuple):
    row_count: int
    class_count: int
    file_count: int
    file_seconds: int


_TABLE_SIZES = (
    _TableSize(100, 1, 25, 10),
    _TableSize(10_000, 10, 2500, 10),
    _TableSize(10**5, 10, 25_000, 10),
    _TableSize(10**5, 100, 1, 36_000),
)


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    script_path = str(Path(__file__).with_name("sed_eval_peer.py"))
    command = [os.environ["KERAS_SED_REFERENCE_PYTHON"], "-I", "-W", "ignore", script_path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as sed_eval:
        yield _measure_scoring(workspace.temporary_directory, sed_eval)


def _measure_scoring(temporary_directory: Path, sed_eval: subprocess.Popen[str]) -> Table:
    rows = []
    for size in _TABLE_SIZES:
        reference_path, estimate_path = write_random_tables(
            temporary_directory / f"{size.row_count}-{size.file_count}",
            size.row_count,
            size.class_count,
            [f"{index}.wav" for index in range(size.file_count)],
            size.file_seconds,
        )
        read_reference = partial(keras_sed.labels.read, reference_path)
        run_evaluate = partial(_compute_event_f1, reference_path, estimate_path)
        run_sed_eval = partial(_call_sed_eval, sed_eval, reference_path, estimate_path)
        if size.row_count <= _MAX_SED_EVAL_ROWS:
            f1, expected_f1 = run_evaluate(), run_sed_eval()
            if abs(f1 - expected_f1) > 1e-9:
                raise SystemExit(f"event F1 must equal sed_eval's {expected_f1}; got {f1}")
            read_seconds, evaluate_seconds, sed_eval_seconds = time_interleaved(
                [read_reference, run_evaluate, run_sed_eval], round_count=3, warm_up=False
            )
            sed_eval_cell = f"{sed_eval_seconds:.3g} ({sed_eval_seconds / evaluate_seconds:.0f})"
        else:
            read_seconds, evaluate_seconds = time_interleaved(
                [read_reference, run_evaluate], round_count=1, warm_up=False
            )
            sed_eval_cell = ""
        arguments = "evaluate", reference_path, estimate_path, "--protocol", EVENT_PROTOCOL
        usage = measure_command([*KERAS_SED_COMMAND, *arguments])
        seconds = size.file_seconds
        file_duration = f"{seconds} s" if seconds < 3600 else f"{seconds // 3600} h"
        rows.append(
            (
                f"{size.row_count:,}",
                str(size.class_count),
                f"{size.file_count:,} of {file_duration}",
                f"{read_seconds:.2g}",
                f"{evaluate_seconds:.2g}",
                sed_eval_cell,
                *usage.format_cells(),
            )
        )
    return Table("scoring", _HEADER, rows)


def _compute_event_f1(reference_path: Path, estimate_path: Path) -> float:
    return evaluate_events(reference_path, estimate_path).event.micro.f1 or 0


def _call_sed_eval(
    sed_eval: subprocess.Popen[str], reference_path: Path, estimate_path: Path
) -> float:
    assert sed_eval.stdout
    print(json.dumps([str(reference_path), str(estimate_path)]), file=sed_eval.stdin, flush=True)
    return float(sed_eval.stdout.readline())
