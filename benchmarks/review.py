"""The review suite: active learning from a few examples, and a review's effect on other sites.

Marks are simulated from the reference labels. Models and marks in the work directory are reused.
Each worker process has one core, on which it runs a sequence of training runs with equal budgets.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from playwright.sync_api import sync_playwright

import keras_sed
from benchmarks.accuracy.tasks import Task
from benchmarks.evaluation import evaluate_events
from benchmarks.inputs import copy_soundbank_subset
from benchmarks.tables import format_mean_and_deviation, print_table
from benchmarks.timing import KERAS_SED_COMMAND, limit_workers_to_one_thread
from keras_sed import Detector, Event, EventTable
from keras_sed.audio import find_audio_files
from keras_sed.data.discovery import load_corpus
from keras_sed.data.splits import split_corpus
from keras_sed.evaluation.error_analysis import analyze_errors
from keras_sed.file_utils import write_atomically
from keras_sed.labels.writers import format_delimited_rows
from keras_sed.reviewing.candidates import detect_candidates, exclude_overlapping_events
from keras_sed.reviewing.document import compute_id

# False positives per hour, and in percent the recall by overlap and the macro event F1.
Metrics: TypeAlias = tuple[float, float, float]

EXPERIMENTS = ("learning", "sites")
ROUND_COUNT, EVENTS_PER_ROUND = 3, 200
ORDERS = ("uncertain", "random")
SITE_EVENT_COUNT = 300
# A seed has ten training runs, so on two cores they take five times this budget.
DEFAULT_TRAIN_OPTIONS = ("--minutes", "1.5")
UNSEEN_BACKGROUND_PREFIXES = ("clock", "waves")
MIXTURE_COUNT, QUICK_MIXTURE_COUNT, MIXTURE_SECONDS = 80, 40, 30
# The directory of each test set, and a description of its backgrounds.
TEST_SETS = {"same": "the reviewed recordings", "test": "other recordings of the same kinds"}
_MIXING_SETTINGS: dict[str, Any] = {
    "sample_rate": 16_000,
    "events_per_minute": 6,
    "synthetic_share": 0,
}
_LARGE_PAGE_EVENT_COUNT = 10_000


class RoundResult(NamedTuple):
    """A model's macro event F1 in percent, and how many confirmed events it trained on."""

    f1: float
    confirmed_count: int


@dataclass(frozen=True)
class ReviewConfig:
    """The options of the suite.

    Attributes:
        seeds: The training seeds. Default: 0.
        is_quick: Score on a fifth of the training data, and never read test data.
        train_options: Options for every run of `keras-sed train`, which set its budget.
            Default: `DEFAULT_TRAIN_OPTIONS`.
        round_count: The number of reviews in the experiment `learning`.
    """

    data_directory: Path
    work_directory: Path
    seeds: Sequence[int] = ()
    is_quick: bool = False
    train_options: Sequence[str] = ()
    round_count: int = ROUND_COUNT

    def list_seeds(self) -> Sequence[int]:
        return self.seeds or [0]

    def get_train_options(self) -> Sequence[str]:
        return self.train_options or DEFAULT_TRAIN_OPTIONS

    @property
    def birds_task(self) -> Task:
        return Task("birds", self.data_directory, self.work_directory, self.is_quick)

    @property
    def examples_directory(self) -> Path:
        """The soundbank of the experiment `learning`."""
        return self.work_directory / "review" / "examples"

    @property
    def mixture_count(self) -> int:
        return QUICK_MIXTURE_COUNT if self.is_quick else MIXTURE_COUNT

    @property
    def mixtures_directory(self) -> Path:
        """The soundbanks and the mixtures of the experiment `sites`."""
        return self.work_directory / "review" / f"mixtures-{self.mixture_count}"

    def get_run_directory(self, experiment: str, seed: int) -> Path:
        """Return a directory that no run with other options uses."""
        options_id = compute_id(self.is_quick, self.get_train_options())[:8]
        directory = self.work_directory / "review" / f"{experiment}-{options_id}-{seed}"
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def load_or_train(self, model_directory: Path, seed: int, *arguments: object) -> Detector:
        if not model_directory.exists():
            options = *arguments, "--seed", seed, "--out", model_directory
            command = [*KERAS_SED_COMMAND, "train", *map(str, options), *self.get_train_options()]
            subprocess.run(command, check=True, stdout=sys.stderr)
        return keras_sed.load(model_directory)


def run_suite(config: ReviewConfig, experiments: Sequence[str] = EXPERIMENTS) -> None:
    """Print the tables of `experiments`, and the method that they share."""
    start_time, seeds = time.perf_counter(), config.list_seeds()
    if "learning" in experiments:
        examples_directory = config.data_directory / "birds" / "examples"
        events_directory = config.examples_directory / "events"
        shutil.copytree(examples_directory, events_directory, dirs_exist_ok=True)
        # With `is_quick`, this writes the split, which concurrent workers must not do.
        print(f"Scoring {config.birds_task.test_directory}", file=sys.stderr)
    if "sites" in experiments:
        soundbank_directory = config.data_directory / "soundbank"
        _write_data_sets(soundbank_directory, config.mixtures_directory, config.mixture_count)

    with _create_worker_pool() as pool:
        birds_futures = [
            pool.submit(_train_birds_model, config, seed)
            for seed in seeds
            if "learning" in experiments
        ]
        site_futures = [
            pool.submit(_train_site_model, config, seed) for seed in seeds if "sites" in experiments
        ]
        if birds_futures:
            _compare_orders(config, pool, [future.result() for future in birds_futures])
        if site_futures:
            _compare_sites(config, pool, [future.result() for future in site_futures])
    if "sites" in experiments:
        _time_large_page(config.mixtures_directory)
    print(
        f"\nSeeds: {', '.join(map(str, seeds))}. Each training run has one core and "
        f"`{' '.join(config.get_train_options())}`. Marks are simulated from the reference labels. "
        f"The suite took {(time.perf_counter() - start_time) / 60:.1f} minutes."
    )


def _create_worker_pool() -> Executor:
    """Return a pool with one process on each core, so that concurrent budgets are equal."""
    context, cores = get_context("spawn"), os.sched_getaffinity(0)
    free_cores = context.SimpleQueue()
    for core in cores:
        free_cores.put(core)
    limit_workers_to_one_thread()
    return ProcessPoolExecutor(len(cores), context, _claim_core, (free_cores,))


def _claim_core(free_cores: "SimpleQueue[int]") -> None:
    os.sched_setaffinity(0, {free_cores.get()})


def _train_birds_model(config: ReviewConfig, seed: int) -> RoundResult:
    """Train on the examples alone, and score that model."""
    model_directory = config.get_run_directory("learning", seed) / "base"
    detector = config.load_or_train(model_directory, seed, config.examples_directory)
    return _score_round(config.birds_task, detector, [])


def _run_review_rounds(config: ReviewConfig, seed: int, order: str) -> list[RoundResult]:
    """Alternate between reviewing in `order` and fine-tuning, and score each round's model."""
    task, directory = config.birds_task, config.get_run_directory("learning", seed)
    audio_directory = task.train_directory / "audio"
    references = keras_sed.labels.read(task.train_directory / "labels.tsv")
    model_directory = directory / "base"
    detector = keras_sed.load(model_directory)
    marks_paths: list[Path] = []
    results = []
    for round_number in range(1, config.round_count + 1):
        path = directory / f"{order}-{round_number}.tsv"
        if not path.exists():
            events = _select_events(detector, audio_directory, order, marks_paths, path)
            _write_marks(_simulate_marks(events, references), path)
        marks_paths.append(path)
        tables = (f"--table={table}={audio_directory}" for table in marks_paths)
        arguments = config.examples_directory, "--from", model_directory, *tables
        model_directory = path.with_suffix("")
        detector = config.load_or_train(model_directory, seed, *arguments)
        results.append(_score_round(task, detector, marks_paths))
    return results


def _score_round(task: Task, detector: Detector, marks_paths: Sequence[Path]) -> RoundResult:
    confirmed_events = {
        (event.filename, event.onset, event.label)
        for path in marks_paths
        for event in keras_sed.labels.read(path)
    }
    f1 = task.compute_f1(detector.detect(task.test_directory / "audio"))
    return RoundResult(f1, len(confirmed_events))


def _compare_orders(
    config: ReviewConfig, pool: Executor, base_results: Sequence[RoundResult]
) -> None:
    """Print the F1 on `birds` after each review, for `uncertain` against random selection."""
    futures = {
        order: [
            pool.submit(_run_review_rounds, config, seed, order) for seed in config.list_seeds()
        ]
        for order in ORDERS
    }
    # For each order, a row for each round, with the result of each seed.
    results_by_order = [
        [base_results, *zip(*(future.result() for future in futures[order]), strict=True)]
        for order in ORDERS
    ]
    rows = []
    for round_number, results in enumerate(zip(*results_by_order, strict=True)):
        uncertain_f1, random_f1 = ([result.f1 for result in runs] for runs in results)
        ratio = f"{sum(uncertain_f1) / sum(random_f1):.2f}" if sum(random_f1) else "n/a"
        f1_cells = (format_mean_and_deviation(values, 1) for values in (uncertain_f1, random_f1))
        counts = (fmean(result.confirmed_count for result in runs) for runs in results)
        counts_cell = "; ".join(f"{count:.0f}" for count in counts)
        rows.append((str(round_number), *f1_cells, ratio, counts_cell))
    title = f"Event F1 on birds, after reviews of {EVENTS_PER_ROUND} events each"
    header = "Reviews", "`--order uncertain`", "Random", "Ratio", "Confirmed: uncertain; random"
    print_table(title, header, rows)


def _select_events(
    detector: Detector,
    audio_directory: Path,
    order: str,
    earlier_paths: Sequence[Path],
    marks_path: Path,
) -> list[Event]:
    """Return one round's events. Random ones are detections, or candidates if those run out."""
    if order == "uncertain":
        options = {"order": order, "limit": EVENTS_PER_ROUND, "reviewed": earlier_paths}
        return _list_page_events(detector, audio_directory, marks_path, **options)
    tables = map(keras_sed.labels.read, earlier_paths)
    marks = [mark for table in tables for mark in (*table, *table.rejected)]
    rng = random.Random(f"{marks_path.parent.name}/{marks_path.name}")
    detections = exclude_overlapping_events(detector.detect(audio_directory), marks)
    events = rng.sample(detections, min(len(detections), EVENTS_PER_ROUND))
    if missing_count := EVENTS_PER_ROUND - len(events):
        files = find_audio_files([audio_directory])
        candidates = detect_candidates(detector, files, {}, marks + events, EVENTS_PER_ROUND)
        events += rng.sample(candidates, min(len(candidates), missing_count))
    return events


def _train_site_model(config: ReviewConfig, seed: int) -> list[Metrics]:
    """Train on the soundbank, review the site with that model, and score it on `TEST_SETS`."""
    directory, mixtures_directory = (
        config.get_run_directory("sites", seed),
        config.mixtures_directory,
    )
    detector = config.load_or_train(directory / "base", seed, mixtures_directory / "train-bank")
    site_directory, marks_path = mixtures_directory / "site", directory / "review.tsv"
    if not marks_path.exists():
        references = keras_sed.labels.read(site_directory / "labels.tsv")
        audio_directory = site_directory / "audio"
        events = _list_page_events(detector, audio_directory, marks_path, limit=SITE_EVENT_COUNT)
        _write_marks(_simulate_marks(events, references), marks_path)
    return [_compute_metrics(detector, mixtures_directory / name) for name in TEST_SETS]


def _fine_tune_site_model(config: ReviewConfig, seed: int, has_review: bool) -> list[Metrics]:
    """Fine-tune the base model with or without the review, and score it on `TEST_SETS`."""
    directory, mixtures_directory = (
        config.get_run_directory("sites", seed),
        config.mixtures_directory,
    )
    arguments = [mixtures_directory / "train-bank", "--from", directory / "base"]
    if has_review:
        arguments.append(f"--table={directory / 'review.tsv'}={mixtures_directory / 'site/audio'}")
    model_directory = directory / ("reviewed" if has_review else "control")
    detector = config.load_or_train(model_directory, seed, *arguments)
    return [_compute_metrics(detector, mixtures_directory / name) for name in TEST_SETS]


def _compare_sites(
    config: ReviewConfig, pool: Executor, base_results: Sequence[list[Metrics]]
) -> None:
    """Print the effect of one review, against the same fine-tuning without it."""
    futures = {
        f"fine-tuned {'with' if has_review else 'without'} the review": [
            pool.submit(_fine_tune_site_model, config, seed, has_review)
            for seed in config.list_seeds()
        ]
        for has_review in (False, True)
    }
    results_by_model = {"base model": base_results}
    results_by_model |= {name: [future.result() for future in futures[name]] for name in futures}
    rows = []
    for set_index, backgrounds in enumerate(TEST_SETS.values()):
        for model_name, results in results_by_model.items():
            columns = zip(*(metrics[set_index] for metrics in results), strict=True)
            cells = (format_mean_and_deviation(values, 1) for values in columns)
            rows.append((backgrounds, model_name, *cells))
    header = "Backgrounds", "Model", "False positives per hour", "Events detected, %", "Event F1"
    print_table(f"After one review of up to {SITE_EVENT_COUNT} events", header, rows)


def _write_data_sets(soundbank_directory: Path, work_directory: Path, count: int) -> None:
    """Split the soundbank, and mix the review ("site") and test sets.

    The training, review and test sets share no recording of an event.
    """
    corpus = load_corpus([soundbank_directory])
    unseen_backgrounds = tuple(
        background
        for background in corpus.backgrounds
        if background.path.name.startswith(UNSEEN_BACKGROUND_PREFIXES)
    )
    training_backgrounds = tuple(
        background for background in corpus.backgrounds if background not in unseen_backgrounds
    )
    training, held_out = split_corpus(replace(corpus, backgrounds=()), 0.35, 10, seed=0)
    site, test = split_corpus(replace(held_out, backgrounds=unseen_backgrounds), 0.45, 10, seed=0)
    subsets = {
        "train": replace(training, backgrounds=training_backgrounds),
        "site": site,
        "same": replace(test, backgrounds=site.backgrounds),
        "test": test,
    }
    for name, subset in subsets.items():
        copy_soundbank_subset(subset, soundbank_directory, work_directory / f"{name}-bank")
    # With one seed, "site" and "same" would get the same excerpts of their shared backgrounds.
    for name, seed in (("site", 0), ("same", 1), ("test", 0)):
        if not (work_directory / name).exists():
            keras_sed.data.mix(
                work_directory / f"{name}-bank",
                work_directory / name,
                count=count,
                seconds=MIXTURE_SECONDS,
                seed=seed,
                **_MIXING_SETTINGS,
            )


def _list_page_events(
    detector: Detector, audio_directory: Path, marks_path: Path, **options: Any
) -> list[Event]:
    """Write a review page beside `marks_path`, and return the events of its cards."""
    page_path = marks_path.with_suffix(".html")
    keras_sed.review(detector, audio_directory, page_path, overwrite=True, **options)
    (page_json,) = re.findall(r'application/json">(.*?)</script>', page_path.read_text("utf-8"))
    return [
        Event(card["onset"], card["offset"], card["label"], filename=card["file"])
        for card in json.loads(page_json)["cards"]
    ]


def _simulate_marks(events: Iterable[Event], references: EventTable) -> list[Event]:
    """Return a reviewer's marks for `events`, who corrects bounds and classes but adds nothing.

    Each event confirms at most one reference: the one that overlaps it most, preferably of its
    class. Unless that is of its class, the event is rejected.
    """
    references_by_file, marks = references.by_file(), []
    for event in events:
        overlaps = {
            reference: min(reference.offset, event.offset) - max(reference.onset, event.onset)
            for reference in references_by_file.get(event.filename, ())
            if reference.onset < event.offset and event.onset < reference.offset
        }
        matches = [other for other in overlaps if other.label == event.label]
        if not matches:
            marks.append(replace(event, status="rejected"))
        if overlaps:
            reference = max(matches or overlaps, key=overlaps.__getitem__)
            marks.append(replace(reference, status="confirmed"))
    return list(dict.fromkeys(marks))


def _write_marks(marks: Iterable[Event], path: Path) -> None:
    header = "filename", "onset", "offset", "event_label", "status"
    rows = [(mark.filename, mark.onset, mark.offset, mark.label, mark.status) for mark in marks]
    with write_atomically(path, is_directory=False) as temporary_path:
        temporary_path.write_text(format_delimited_rows([header, *rows]))


def _compute_metrics(detector: Detector, test_directory: Path) -> Metrics:
    labels_path = test_directory / "labels.tsv"
    detections = detector.detect(test_directory / "audio")
    analysis = analyze_errors(labels_path, detections)
    hours = len(detections.filenames) * MIXTURE_SECONDS / 3600
    recall = len(analysis.matches) / len(analysis.references)
    f1 = evaluate_events(labels_path, detections).event.macro.f1 or 0
    return len(analysis.false_alarms) / hours, 100 * recall, 100 * f1


def _time_large_page(mixtures_directory: Path) -> None:
    """Print how long a page for many random detections takes to write, and to open in Chromium."""
    audio_directory, page_path = (
        mixtures_directory / "site/audio",
        mixtures_directory / "large.html",
    )
    classes = sorted(path.name for path in (mixtures_directory / "site-bank/events").iterdir())
    rng = np.random.default_rng(0)
    filenames = sorted(path.name for path in audio_directory.iterdir())
    detections = [
        Event(
            onset,
            onset + rng.uniform(0.3, 4),
            label=str(rng.choice(classes)),
            score=rng.random(),
            filename=str(rng.choice(filenames)),
        )
        for onset in rng.uniform(0, MIXTURE_SECONDS - 4, _LARGE_PAGE_EVENT_COUNT).round(2)
    ]
    start_time = time.perf_counter()
    keras_sed.review(
        None, audio_directory, page_path, events=EventTable(detections), overwrite=True
    )
    write_seconds = time.perf_counter() - start_time
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start_time = time.perf_counter()
        page.goto(page_path.absolute().as_uri())
        page.locator("article canvas:not([width='1'])").first.wait_for()
        open_seconds = time.perf_counter() - start_time
    print_table(
        f"A review page for {_LARGE_PAGE_EVENT_COUNT:,} detections",
        ("Seconds to write", "MB", "Seconds to open"),
        [(f"{write_seconds:.1f}", f"{page_path.stat().st_size / 1e6:.0f}", f"{open_seconds:.1f}")],
    )
