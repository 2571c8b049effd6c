"""Run a benchmark suite and print its tables as Markdown."""

import argparse
import shlex
import tempfile
from pathlib import Path

from benchmarks import speed
from benchmarks.accuracy.das_peer import SETUPS
from benchmarks.accuracy.systems import SYSTEMS
from benchmarks.accuracy.tasks import COLLAR_SECONDS, Task
from benchmarks.study_plan import SETTINGS_BY_SIZE, STUDIES

SUITES = (
    "speed",
    "accuracy",
    "ready-made",
    "robustness",
    "windows",
    "ladder",
    "studies",
    "review",
    "search",
    "precision",
)


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="speed")
    parser.add_argument(
        "--data", type=Path, help="directory with the data that docs/accuracy.md lists"
    )
    parser.add_argument(
        "--work", type=Path, help="directory that caches models and results, to resume a run"
    )
    parser.add_argument(
        "--page", type=Path, nargs="+", default=(), help="Markdown files whose tables are replaced"
    )
    parser.add_argument(
        "--model",
        type=Path,
        help="model for precision, robustness and windows; accuracy then skips training",
    )

    add_option = parser.add_argument_group("speed").add_argument
    add_option("--part", nargs="+", choices=speed.PARTS, default=speed.PARTS, help="parts to run")

    add_option = parser.add_argument_group("accuracy").add_argument
    add_option("--task", nargs="+", choices=COLLAR_SECONDS, help="tasks to run (default: all)")
    add_option(
        "--system",
        nargs="*",
        choices=SYSTEMS,
        default=list(SYSTEMS),
        help="systems to run (default: all); without a value, only rescore the result files",
    )
    add_option("--seed", nargs="+", type=int, default=(), help="seeds to run (default: 0 1 2)")
    add_option(
        "--quick",
        action="store_true",
        help="score one seed on a fifth of the training data, and never read test data",
    )
    add_option(
        "--train-options",
        type=shlex.split,
        default=(),
        metavar="TEXT",
        help="more options for keras-sed train, as in --train-options='--minutes 1'",
    )
    add_option("--das-python", type=Path, help="Python of an environment that has DAS")
    add_option("--das-setup", nargs="+", choices=SETUPS, default=SETUPS, help="networks to try")

    add_option = parser.add_argument_group(
        "review", "also takes --seed, --quick and --train-options"
    ).add_argument
    add_option("--experiment", nargs="+", choices=["learning", "sites"], help="default: both")
    add_option("--rounds", type=int, default=3, help="reviews in the experiment learning")

    add_option = parser.add_argument_group(
        "precision", "also takes --quick and --train-options"
    ).add_argument
    add_option("--calibration", type=Path, help="labelled recordings that --model did not train on")

    add_option = parser.add_argument_group("ladder").add_argument
    add_option("--epochs", type=int, default=40, help="epochs of each training run")

    add_option = parser.add_argument_group("studies").add_argument
    add_option(
        "--study", nargs="+", choices=STUDIES, default=["alpha", "scales"], help="studies to run"
    )
    add_option(
        "--size", choices=SETTINGS_BY_SIZE, default="reduced", help="network size and run length"
    )
    add_option("--seeds", type=int, default=3, help="training runs of each network")
    add_option("--train", type=Path, help="training data, instead of soundbank/")
    add_option("--test", type=Path, help="labelled test recordings, instead of scenes/")
    return parser


def run_suite(options: argparse.Namespace, temporary_directory: Path) -> None:
    """Import and run only `options.suite`, because some suites need PyTorch or a browser."""
    data_directory, work_directory = options.data, options.work or temporary_directory
    match options.suite:
        case "speed":
            speed.run_suite(data_directory, work_directory, options.part, options.page)
        case "accuracy":
            from benchmarks.accuracy import suite

            selection = suite.Selection(
                task_names=options.task or list(COLLAR_SECONDS),
                systems=options.system,
                seeds=options.seed,
                is_quick=options.quick,
                train_options=options.train_options,
                model=options.model,
                das_python=options.das_python,
                das_setups=options.das_setup,
            )
            suite.run_suite(data_directory, work_directory, selection, options.page)
        case "ready-made":
            from benchmarks import ready_made

            task = Task("scenes", data_directory, work_directory, options.quick)
            ready_made.run_suite(task, options.page)
        case "robustness":
            from benchmarks import robustness

            for name in options.task or ["scenes"]:
                task = Task(name, data_directory, work_directory, options.quick)
                robustness.run_suite(options.model, task)
        case "windows":
            from benchmarks import windows

            soundbank_directory = data_directory / "soundbank"
            windows.run_suite(options.model, soundbank_directory, temporary_directory / "mixtures")
        case "search":
            from benchmarks import search

            search.run_suite(data_directory, work_directory)
        case "precision":
            from benchmarks import precision

            precision.run_suite(
                data_directory,
                work_directory,
                model=options.model,
                calibration_directory=options.calibration,
                is_quick=options.quick,
                train_options=options.train_options,
            )
        case "ladder":
            from benchmarks import ladder

            ladder.run_suite(data_directory, work_directory, options.epochs)
        case "studies":
            from benchmarks import studies, study_runs

            config = study_runs.StudyConfig(
                train_directory=options.train or data_directory / "soundbank",
                test_directory=options.test or data_directory / "scenes",
                work_directory=work_directory,
                size=options.size,
            )
            studies.run_suite(config, options.study, options.seeds)
        case "review":
            from benchmarks import review

            review_config = review.ReviewConfig(
                data_directory,
                work_directory,
                seeds=options.seed,
                is_quick=options.quick,
                train_options=options.train_options,
                round_count=options.rounds,
            )
            review.run_suite(review_config, options.experiment or review.EXPERIMENTS)


def main() -> None:
    parser = create_parser()
    options = parser.parse_args()
    has_study_data = options.suite == "studies" and options.train and options.test
    if not (options.data or has_study_data):
        parser.error(f"{options.suite} needs --data")
    if options.suite in ("robustness", "windows") and not options.model:
        parser.error(f"{options.suite} needs --model")
    if options.suite == "accuracy" and options.model:
        row_options = options.task or (), options.system, options.seed
        if any(len(values) != 1 for values in row_options):
            parser.error("--model needs one value each for --task, --system and --seed")
    if options.quick and options.page:
        parser.error("--page publishes scores on test data, so it cannot be used with --quick")
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_suite(options, Path(temporary_directory))


if __name__ == "__main__":
    main()
