"""Speed suite: trains the models that detect real events, before anything is timed."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.inputs import TRAINING_OPTIONS, Workspace
from benchmarks.tables import Table
from benchmarks.timing import limit_workers_to_one_thread


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    """Train two models at a time, with one thread each. There is no table."""
    limit_workers_to_one_thread()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(workspace.ensure_trained_export, TRAINING_OPTIONS))
    return iter(())
