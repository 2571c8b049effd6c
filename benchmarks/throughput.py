"""Speed suite: the default recipe's training throughput, against that of version 0.1.0."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.inputs import BASELINE_VERSION, Workspace
from benchmarks.tables import Table, TargetResult

# The first rounds trace the step, and fill the caches of decoded audio.
_WARM_UP_ROUND_COUNT, _ROUND_COUNT = 3, 5


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    python_commands = {
        BASELINE_VERSION: workspace.get_python_command(is_baseline=True),
        "This one": workspace.get_python_command(is_baseline=False),
    }
    with ExitStack() as stack:
        workers = [
            stack.enter_context(_start_worker(command, workspace.soundbank_directory))
            for command in python_commands.values()
        ]
        rounds = [
            [_run_round(worker) for worker in workers]
            for _ in range(_WARM_UP_ROUND_COUNT + _ROUND_COUNT)
        ]
    throughputs, clip_durations = np.median(rounds[_WARM_UP_ROUND_COUNT:], axis=0).T.tolist()
    rows = [
        (name, f"{throughput:.0f}", f"{clip_seconds:.2f}", f"{throughput / throughputs[0]:.2f}")
        for name, throughput, clip_seconds in zip(
            python_commands, throughputs, clip_durations, strict=True
        )
    ]
    result = TargetResult(
        f"`compact`, training clips a second, as a multiple of version {BASELINE_VERSION}",
        throughputs[1] / throughputs[0],
        target=2,
    )
    header = "Version", "Clips a second", "Seconds of audio in a clip", "Ratio"
    yield Table("throughput", header, rows, [result])


def _start_worker(python_command: list[str], data_directory: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [*python_command, Path(__file__).with_name("throughput_worker.py"), data_directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _run_round(worker: subprocess.Popen[str]) -> list[float]:
    """Return the clips per second of one round, and the seconds of audio in a clip."""
    assert worker.stdout
    print(file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        raise SystemExit(f"a training process ended early, with status {worker.wait()}")
    return [float(field) for field in line.split()]
