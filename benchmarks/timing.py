"""Running and timing commands and functions, and limiting the cores and threads that they use."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from threadpoolctl import threadpool_limits

KERAS_SED_COMMAND = [sys.executable, "-m", "keras_sed"]
# A child's peak memory starts at its parent's, so a small intermediate process starts the command.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
seconds = time.perf_counter() - start_time
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(seconds, usage.ru_maxrss / 1000, usage.ru_utime + usage.ru_stime)
"""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's parameters of mallopt.


class ResourceUsage(NamedTuple):
    """A command's wall-clock time, the peak memory of its largest process, and its CPU time."""

    seconds: float
    peak_megabytes: float
    processor_seconds: float

    def format_cells(self) -> tuple[str, str]:
        """Return the wall-clock seconds and the megabytes, as cells of a table."""
        return f"{self.seconds:.1f}", f"{self.peak_megabytes:.0f}"


def run_keras_sed(*arguments: object) -> None:
    subprocess.run([*KERAS_SED_COMMAND, *map(str, arguments)], check=True)


def measure_command(command: Sequence[object], core_count: int | None = None) -> ResourceUsage:
    """Run `command` on `core_count` cores, by default all of them, and discard its output."""
    cores = sorted(os.sched_getaffinity(0))[:core_count]
    process = subprocess.run(
        [sys.executable, "-c", _MEASURE_SCRIPT, *map(str, command)],
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    return ResourceUsage(*map(float, process.stdout.split()))


def time_interleaved(
    functions: Sequence[Callable[[], object]], round_count: int, *, warm_up: bool = True
) -> list[float]:
    """Return the median seconds of each of `functions` over `round_count` rounds.

    Each round calls every function once, so that changes in the machine's speed affect all alike.
    """
    if warm_up:
        for function in functions:
            function()
    durations_by_function: list[list[float]] = [[] for _ in functions]
    for _ in range(round_count):
        for function, durations in zip(functions, durations_by_function, strict=True):
            start_time = time.perf_counter()
            function()
            durations.append(time.perf_counter() - start_time)
    return [median(durations) for durations in durations_by_function]


def configure_process_for_torch() -> None:
    """Set the allocator and the BLAS threads as PyTorch runs fastest on a CPU."""
    # By default, glibc returns large tensors to the system, which page-faults them in every step.
    if sys.platform == "linux":
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, 2**31 - 1)
    threadpool_limits(1, "blas")  # NumPy's threads would compete with PyTorch's for the cores.


def limit_to_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def limit_workers_to_one_thread() -> None:
    """Give each later subprocess one thread. Small networks train fastest as one process a core."""
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", OMP_NUM_THREADS="1")
