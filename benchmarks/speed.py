"""The speed suite: runs each part, prints its tables and ranks the results against the targets."""

import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

from benchmarks.tables import Table, TargetResult, rank_target_results, replace_tables
from keras_sed.onednn import import_tensorflow

# Each part is a module with `measure_tables(workspace)`. `commands` creates the untrained models
# that `papers` and `inference` time.
PARTS = (
    "models",
    "commands",
    "throughput",
    "papers",
    "inference",
    "verifier_speed",
    "archives",
    "listening",
    "search_speed",
    "survey",
    "scoring",
    "analysis",
)
_LIBRARIES = ("tensorflow", "keras", "ai-edge-litert", "torch", "librosa")


def run_suite(
    data_directory: Path, work_directory: Path, parts: Sequence[str], page_paths: Sequence[Path]
) -> None:
    """Measure the `parts` that have no results in `work_directory`, and print all results there.

    The tables also replace those in `page_paths`. The table of targets does so only once every
    part has results.
    """
    work_directory.mkdir(parents=True, exist_ok=True)
    results_paths = {part: work_directory / f"{part}.json" for part in PARTS}
    for part, results_path in results_paths.items():
        if part in parts and not results_path.exists():
            start_time = time.monotonic()
            # Parts set their process's cores, threads and allocator, so each gets a new one.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                future = pool.submit(_measure_part, part, data_directory, work_directory)
                results_path.write_text(json.dumps(future.result()))
            print(f"{part}: {time.monotonic() - start_time:.0f} s", file=sys.stderr)
    existing_paths = [path for path in results_paths.values() if path.exists()]
    tables = [
        _describe_machine(),
        *(table for path in existing_paths for table in _read_tables(path)),
    ]
    targets = rank_target_results(result for table in tables for result in table.target_results)
    for table in (*tables, targets):
        print(f"{table.name}\n\n{table.to_markdown()}\n")
    if len(existing_paths) == len(PARTS):
        tables.append(targets._replace(name="targets"))
    for page_path in page_paths:
        page_path.write_text(replace_tables(page_path.read_text("utf-8"), tables), "utf-8")


def _measure_part(part: str, data_directory: Path, work_directory: Path) -> list[Table]:
    from benchmarks.inputs import Workspace

    if part == "papers":  # It trains in this process, and its module imports TensorFlow.
        import_tensorflow()
    module = import_module(f"benchmarks.{part}")
    with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
        workspace = Workspace(data_directory, work_directory, Path(temporary_directory))
        return list(module.measure_tables(workspace))


def _read_tables(path: Path) -> list[Table]:
    return [
        Table(name, header, rows, [TargetResult(*fields) for fields in target_results])
        for name, header, rows, target_results in json.loads(path.read_text())
    ]


def _describe_machine() -> Table:
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    row = system, platform.python_version(), *map(version, _LIBRARIES)
    return Table("machine", ("System", "Python", *_LIBRARIES), [row])
