"""The tables of docs/accuracy.md and the README, from the result files of all tasks."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from benchmarks.accuracy.metrics import compute_metrics
from benchmarks.accuracy.results import Training, read_results
from benchmarks.accuracy.systems import SYSTEMS
from benchmarks.accuracy.tasks import COLLAR_SECONDS, Task
from benchmarks.tables import Table, TargetResult, format_mean_and_deviation, rank_target_results

NOT_MEASURED = "not measured"
_TASK_TITLES = {
    "scenes": "Everyday sounds in mixtures",
    "birds": "Birds in field recordings",
    "breath": "Breath sounds",
    "mouse": "Ultrasonic mouse calls",
    "heart": "Heart sounds",
    "finch": "Finch syllables",
}
# The goal of each task, system and metric. Those of `_UPPER_BOUND_METRICS` are maximums.
_TARGETS = {
    ("scenes", "default"): {"f1": 66, "limited_f1": 40, "firing": 25, "8khz_share": 80},
    ("scenes", "pretrained"): {"f1": 75, "limited_f1": 65, "firing": 5, "8khz_share": 80},
    ("scenes", "live"): {"f1": 62},
    ("scenes", "adamd"): {"onset_f1": 60},
    ("scenes", "glu_crnn"): {"f1": 52},
    ("birds", "default"): {"f1": 42},
    ("birds", "pretrained"): {"f1": 52},
    ("breath", "default"): {"f1": 28},
    ("mouse", "default"): {"f1": 75},
    ("heart", "default"): {"f1": 97},
    ("finch", "default"): {"f1": 99, "onset_error_ms": 1},
}
_UPPER_BOUND_METRICS = ("firing", "onset_error_ms")


class Scoreboard:
    """The metrics and the training record of every run that has a result file."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._metrics: dict[tuple[str, str], dict[int, dict[str, float]]] = {}
        self._trainings: dict[tuple[str, str], list[Training]] = {}
        for task in tasks:
            for system in SYSTEMS:
                results = read_results(task.work_directory, task.name, system)
                self._trainings[task.name, system] = [run.training for run in results.values()]
                self._metrics[task.name, system] = {
                    seed: compute_metrics(task, result) for seed, result in results.items()
                }

    def create_tables(self) -> list[Table]:
        scene_systems = [name for name in _list_systems("scenes") if name != "negatives"]
        scene_columns = {
            "f1": "Event F1",
            "onset_f1": "Onset F1",
            "firing": "Distractors that fire",
            "limited_f1": "Event F1 where 5% fire",
            "8khz_share": "Share of event F1 at 8 kHz",
        }
        bird_columns = {
            "f1": "Event F1",
            "segment_f1": "F1 per second",
            "file_map": "Mean average precision per file",
        }
        finch_columns = {"f1": "Event F1", "onset_error_ms": "Median onset error, ms"}
        negative_columns = {"held_out_firing": "Held-out distractors that fire", "f1": "Event F1"}
        return [
            self._create_task_table(),
            self._compare_systems("scenes", "scenes", scene_systems, scene_columns),
            self._compare_systems(
                "negatives", "scenes", ["default", "negatives"], negative_columns
            ),
            self._compare_systems("birds", "birds", _list_systems("birds"), bird_columns),
            self._compare_systems("finch", "finch", _list_systems("finch"), finch_columns),
            self._create_reliability_table(),
            self._create_run_table(),
        ]

    def compare_with_targets(self) -> Table:
        """Rank the measured rows that have a target."""
        results = []
        for (task_name, system), targets in _TARGETS.items():
            for metric, target in targets.items():
                values = self._get_values(task_name, system, metric)
                if values:
                    description = f"{task_name}, {system}: {metric}"
                    is_upper_bound = metric in _UPPER_BOUND_METRICS
                    results.append(TargetResult(description, fmean(values), target, is_upper_bound))
        return rank_target_results(results)

    def _create_task_table(self) -> Table:
        rows = []
        for task_name, title in _TASK_TITLES.items():
            peer_f1 = {
                system: fmean(values)
                for system in _list_systems(task_name)
                if SYSTEMS[system].is_peer
                and SYSTEMS[system].locates_events
                and (values := self._get_values(task_name, system, "f1"))
            }
            peer_cells = [NOT_MEASURED, ""]
            if peer_f1:
                best_peer = max(peer_f1, key=peer_f1.__getitem__)
                peer_cells = [
                    self._format_cell(task_name, best_peer, "f1"),
                    SYSTEMS[best_peer].title,
                ]
            cells = [self._format_cell(task_name, name, "f1") for name in ("default", "pretrained")]
            rows.append((title, f"{1000 * COLLAR_SECONDS[task_name]:g} ms", *cells, *peer_cells))
        header = "Task", "Collar", "keras-sed", "With `--pretrained`", "Best peer", "That peer"
        return Table("tasks", header, rows)

    def _compare_systems(
        self, name: str, task_name: str, systems: Sequence[str], columns: Mapping[str, str]
    ) -> Table:
        rows = [
            (SYSTEMS[system].title, *self._format_cells(task_name, system, columns))
            for system in systems
        ]
        return Table(name, ("System", *columns.values()), rows)

    def _create_reliability_table(self) -> Table:
        columns = {
            "mean_score": "Mean score",
            "precision": "Precision",
            "calibration_error": "Calibration error",
        }
        rows = [
            (
                f"`{task_name}`",
                SYSTEMS[system].title,
                *self._format_cells(task_name, system, columns),
            )
            for task_name in COLLAR_SECONDS
            for system in ("default", "pretrained")
            if task_name in SYSTEMS[system].task_names
        ]
        return Table("reliability", ("Task", "System", *columns.values()), rows)

    def _create_run_table(self) -> Table:
        rows = []
        for task_name in COLLAR_SECONDS:
            for system in _list_systems(task_name):
                trainings = self._trainings[task_name, system]
                step_counts = [run.step_count for run in trainings if run.step_count]
                minutes = [run.minutes for run in trainings if run.minutes]
                rows.append(
                    (
                        f"`{task_name}`",
                        SYSTEMS[system].title,
                        *self._format_cells(task_name, system, ("f1", "int8_loss")),
                        f"{fmean(step_counts):,.0f}" if step_counts else "",
                        f"{fmean(minutes):.1f}" if minutes else "",
                        _join_distinct(run.processor for run in trainings),
                        _join_distinct(run.commit for run in trainings),
                    )
                )
        columns = "Event F1", "Lost to int8", "Steps", "Minutes", "Processor", "Version"
        return Table("runs", ("Task", "System", *columns), rows)

    def _get_values(self, task_name: str, system: str, metric: str) -> list[float]:
        runs = self._metrics[task_name, system].values()
        return [metrics[metric] for metrics in runs if metric in metrics]

    def _format_cells(self, task_name: str, system: str, metrics: Iterable[str]) -> list[str]:
        """Format one row, in which only the first cell has the run count."""
        first_metric, *other_metrics = metrics
        values = [self._get_values(task_name, system, metric) for metric in other_metrics]
        return [
            self._format_cell(task_name, system, first_metric),
            *(format_mean_and_deviation(runs, 1) if runs else "" for runs in values),
        ]

    def _format_cell(self, task_name: str, system: str, metric: str) -> str:
        """Format a mean and its deviation, with the run count and any nonstandard training."""
        values = self._get_values(task_name, system, metric)
        if not values:
            return NOT_MEASURED if task_name in SYSTEMS[system].task_names else ""
        deviations = [run.deviation for run in self._trainings[task_name, system]]
        notes = _join_distinct([str(len(values)), *deviations])
        return f"{format_mean_and_deviation(values, 1)} ({notes})"


def _list_systems(task_name: str) -> list[str]:
    return [name for name, system in SYSTEMS.items() if task_name in system.task_names]


def _join_distinct(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(filter(None, texts)))
