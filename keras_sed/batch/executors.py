"""Runs tasks in this process, in worker processes or on a cluster, and logs their progress."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import islice

import soundfile

from keras_sed.batch.job import DetectionJob, Job, Pool, Task, TaskResult
from keras_sed.errors import InputError, explain_missing_extra

logger = logging.getLogger(__name__)

_MIN_LOG_INTERVAL_SECONDS, _MAX_LOG_INTERVAL_SECONDS = 3, 60
# Starting workers costs about a second, which is the time to process this much WAV audio.
_MIN_PARALLEL_BYTES = 10**8
_COMPRESSION_RATIO, _PER_FILE_OVERHEAD_BYTES = 5, 2 * 10**5
# A pretrained classifier takes at least this many times as long as an exported model.
_PRETRAINED_COST_RATIO = 10
# Short clips are sent in batches, or sending them would take as long as scoring them.
_MAX_BATCH_BYTES, _MAX_BATCH_FILES = 1 << 24, 64
# One thread reads and resamples a recording, and cannot supply more scoring threads than this.
_MAX_THREADS_PER_TASK = 4
_WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

_worker_job: Job  # Set only in worker processes.


class ProgressLogger:
    """Logs progress and remaining time as plain lines, which also suit a batch job's log file.

    Work is measured in bytes of audio. The interval between lines grows with the run time.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._file_count, self._total_bytes = len(tasks), sum(task.size for task in tasks)
        self._finished_files = self._finished_bytes = 0
        self._start_time = time.monotonic()
        self._next_log_time = self._start_time + _MIN_LOG_INTERVAL_SECONDS
        # The rate is measured from the first report, because workers take time to start.
        self._first_report: tuple[float, float] | None = None

    def report_finished(self, task: Task) -> None:
        self._finished_files += 1
        self._finished_bytes += task.size
        self._first_report = self._first_report or (time.monotonic(), self._finished_bytes)
        if time.monotonic() >= self._next_log_time:
            self._log_progress(self._finished_bytes)

    def report_position(self, task: Task, seconds: float) -> None:
        self._first_report = self._first_report or (time.monotonic(), 0)
        if task.size and time.monotonic() >= self._next_log_time:
            fraction = 0.0
            # The duration of a video or of saved scores is not known.
            with suppress(soundfile.LibsndfileError, OSError), task.path.open("rb") as file:
                fraction = seconds / max(soundfile.info(file).duration, seconds, 1)
            self._log_progress(self._finished_bytes + fraction * task.size)

    def _log_progress(self, processed_bytes: float) -> None:
        now = time.monotonic()
        interval = max((now - self._start_time) / 10, _MIN_LOG_INTERVAL_SECONDS)
        self._next_log_time = now + min(interval, _MAX_LOG_INTERVAL_SECONDS)
        first_time, first_bytes = self._first_report or (now, processed_bytes)
        if first_bytes < processed_bytes < self._total_bytes and now - first_time > 1:
            bytes_per_second = (processed_bytes - first_bytes) / (now - first_time)
            remaining_seconds = (self._total_bytes - processed_bytes) / bytes_per_second
            logger.info(
                "%d of %d files, %d%%; %s left",
                self._finished_files,
                self._file_count,
                100 * processed_bytes // self._total_bytes,
                timedelta(seconds=round(remaining_seconds)),
            )


def check_workers(job: Job, workers: int | None, cluster: str | None) -> None:
    """Raise if `workers` and `cluster` conflict with each other, or with the model's runtime."""
    if workers is not None and (workers < 1 or cluster):
        raise InputError(
            "workers (--workers) must be at least 1, and unset with cluster (--cluster); "
            f"got {workers}"
        )
    is_exclusive = isinstance(job, DetectionJob) and job.description.runtime in ("serving", "coral")
    if is_exclusive and (cluster or (workers or 1) > 1):
        raise InputError("a server or a Coral has one worker. For more, export --to tflite")


def execute_tasks(
    job: Job, tasks: list[Task], workers: int | None = None, cluster: str | None = None
) -> Generator[TaskResult, None, None]:
    """Yield each task's result in order of completion, and log progress and warnings."""
    progress = ProgressLogger(tasks)
    core_count = workers or _choose_worker_count(job, tasks)
    worker_count = min(core_count, len(tasks))
    if not cluster:
        tasks = _assign_threads(tasks, core_count)
    if tasks and (cluster or worker_count > 1):
        results = _execute_in_pool(job, tasks, worker_count, cluster)
    else:
        results = (job.run_task(task, partial(progress.report_position, task)) for task in tasks)
    logged_keys = set()
    for result in results:
        for message, once_key in result.warnings:
            if once_key is None or once_key not in logged_keys:
                logger.warning("%s", message)
            logged_keys.add(once_key)
        progress.report_finished(result.task)
        yield result


def dispatch_tasks(pool: Pool, tasks: list[Task]) -> Iterator[TaskResult]:
    """Yield results as they arrive. The tasks of a worker that died are retried one at a time."""
    batch_size = max(min(len(tasks) // (4 * pool.get_worker_count()), _MAX_BATCH_FILES), 1)
    batches = _split_batches(tasks, batch_size)
    lost_tasks = yield from _run_batches(pool, batches, lambda: 3 * pool.get_worker_count())
    failed_tasks = yield from _run_batches(pool, _split_batches(lost_tasks, 1), lambda: 1)
    for task in failed_tasks:
        yield TaskResult(task, error=f"{task.path}: the worker that read it died, more than once")


def _choose_worker_count(job: Job, tasks: list[Task]) -> int:
    """Use all cores for a large job that would otherwise use one."""
    work_bytes = sum(
        task.size * (1 if task.path.suffix.lower() == ".wav" else _COMPRESSION_RATIO)
        + _PER_FILE_OVERHEAD_BYTES
        for task in tasks
    )
    if isinstance(job, DetectionJob) and job.description.runtime == "pretrained":
        work_bytes *= _PRETRAINED_COST_RATIO
    if not job.is_single_threaded or work_bytes < _MIN_PARALLEL_BYTES:
        return 1
    import loky

    return loky.cpu_count()


def _assign_threads(tasks: list[Task], core_count: int) -> list[Task]:
    """Give several threads to each task whose share of the audio is that of several cores."""
    total_bytes = max(sum(task.size for task in tasks), 1)
    return [
        task._replace(thread_count=min(thread_count, _MAX_THREADS_PER_TASK))
        if (thread_count := round(core_count * task.size / total_bytes)) > 1
        else task
        for task in tasks
    ]


def _execute_in_pool(
    job: Job, tasks: list[Task], worker_count: int, address: str | None
) -> Iterator[TaskResult]:
    if address:
        with explain_missing_extra():
            from keras_sed.batch.dask import connect_cluster
    with connect_cluster(job, address) if address else _start_processes(job, worker_count) as pool:
        yield from dispatch_tasks(pool, tasks)


def _run_batches(
    pool: Pool, batches: Iterator[list[Task]], get_max_pending: Callable[[], int]
) -> Generator[TaskResult, None, list[Task]]:
    """Yield the results of `batches`, and return the tasks whose worker died."""
    pending: dict[Future[list[TaskResult]], list[Task]] = {}
    lost_tasks: list[Task] = []
    while True:
        for batch in islice(batches, max(get_max_pending() - len(pending), 0)):
            pending[pool.submit(batch)] = batch
        if not pending:
            return lost_tasks
        for future in wait(pending, return_when=FIRST_COMPLETED).done:
            batch = pending.pop(future)
            try:
                yield from future.result()
            except pool.worker_died_error:
                lost_tasks += batch


def _split_batches(tasks: Iterable[Task], max_files: int) -> Iterator[list[Task]]:
    batch: list[Task] = []
    batch_bytes = 0
    for task in tasks:
        if batch and (batch_bytes + task.size > _MAX_BATCH_BYTES or len(batch) == max_files):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(task)
        batch_bytes += task.size
    if batch:
        yield batch


@contextmanager
def _start_processes(job: Job, worker_count: int) -> Iterator[Pool]:
    """Start a local pool. loky does not import the main module, so scripts need no guard."""
    import loky

    create_executor = partial(
        loky.ProcessPoolExecutor,
        worker_count,
        initializer=_initialize_worker,
        initargs=(job, os.getpid()),
        env=_WORKER_ENVIRONMENT,
    )
    executor = create_executor()

    def submit_batch(batch: list[Task]) -> Future[list[TaskResult]]:
        nonlocal executor
        try:
            return executor.submit(_run_worker_batch, batch)
        except loky.BrokenProcessPool:
            executor.shutdown(kill_workers=True)
            executor = create_executor()
            return executor.submit(_run_worker_batch, batch)

    try:
        yield Pool(submit_batch, lambda: worker_count, loky.BrokenProcessPool)
    finally:
        executor.shutdown(kill_workers=True)


def _initialize_worker(job: Job, parent_pid: int) -> None:
    global _worker_job
    _worker_job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this worker once its parent has died, even from SIGKILL."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _run_worker_batch(batch: list[Task]) -> list[TaskResult]:
    return _worker_job.run_batch(batch)
