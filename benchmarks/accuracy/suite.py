"""Runs the selected rows that have no result file, then rescores all results and writes tables."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import keras_sed
from benchmarks.accuracy import das_peer, recipes, report
from benchmarks.accuracy.results import Detections, Result, Training, get_result_path, write_json
from benchmarks.accuracy.systems import SYSTEMS
from benchmarks.accuracy.tasks import COLLAR_SECONDS, Task
from benchmarks.tables import replace_tables


@dataclass(frozen=True)
class Selection:
    """The rows to run. Without `seeds`, each system has its default seeds."""

    task_names: Sequence[str]
    systems: Sequence[str]
    seeds: Sequence[int] = ()
    is_quick: bool = False
    train_options: Sequence[str] = ()
    model: Path | None = None
    das_python: Path | None = None
    das_setups: Sequence[str] = das_peer.SETUPS

    def list_runs(self) -> Iterator[tuple[str, str, int]]:
        """Yield task names, systems and seeds, with every row's first seed before any second."""
        runs = [
            (task_name, name, seed)
            for task_name in self.task_names
            for name in self.systems
            if task_name in SYSTEMS[name].task_names
            and (SYSTEMS[name].has_quick_mode or not self.is_quick)
            for seed in self.seeds or SYSTEMS[name].seeds[: 1 if self.is_quick else None]
        ]
        yield from sorted(runs, key=lambda run: run[2])


def run_suite(
    data_directory: Path, work_directory: Path, selection: Selection, page_paths: Sequence[Path]
) -> None:
    """Complete `selection`, print every table, and replace those that `page_paths` have."""
    if selection.is_quick:
        work_directory /= "quick"
    tasks = {
        name: Task(name, data_directory, work_directory, selection.is_quick)
        for name in COLLAR_SECONDS
    }
    failure_count = 0
    for task_name, system, seed in selection.list_runs():
        path = get_result_path(work_directory, task_name, system, seed)
        if not path.exists():
            print(f"Running {system} on {task_name}, with seed {seed}", file=sys.stderr)
            try:
                write_json(_run_system(tasks[task_name], system, seed, selection), path)
            except (ChildProcessError, FileNotFoundError) as error:
                print(error, file=sys.stderr)
                failure_count += 1

    scoreboard = report.Scoreboard(tasks.values())
    tables = scoreboard.create_tables()
    for table in (*tables, scoreboard.compare_with_targets()):
        print(f"{table.name}\n\n{table.to_markdown()}\n")
    for path in page_paths:
        text = path.read_text("utf-8")
        page_tables = [table for table in tables if table.marker in text]
        if not page_tables:
            raise SystemExit(f"--page {path} has no marker, such as {tables[0].marker}")
        path.write_text(replace_tables(text, page_tables), "utf-8")
    if failure_count:
        raise SystemExit(f"{failure_count} runs have no result; repeat the command to retry them")


def _run_system(task: Task, system: str, seed: int, selection: Selection) -> Result:
    """Run `system`. Some peers are imported here, because they need PyTorch."""
    if not SYSTEMS[system].is_peer:
        return recipes.run_recipe(task, system, seed, selection.train_options, selection.model)
    match system:
        case "das" | "das_long":
            minutes = das_peer.BUDGET_MINUTES if system == "das" else das_peer.LONG_BUDGET_MINUTES
            return das_peer.run_das(task, seed, minutes, selection.das_python, selection.das_setups)
        case "yamnet":
            from benchmarks.accuracy.yamnet_peer import run_yamnet

            return run_yamnet(task, seed)
        case "birdnet":
            from benchmarks.accuracy.birdnet_peer import run_birdnet

            return run_birdnet(task)
        case "dcase":
            from benchmarks.accuracy.dcase_peer import run_dcase

            return run_dcase(task, seed)
    events = keras_sed.labels.read(task.data_directory / task.name / "peers" / f"{system}.tsv")
    return Result(
        training=Training(commit="published output", processor=""),
        detections={"test": Detections.from_events(events, task.references.filenames)},
    )
