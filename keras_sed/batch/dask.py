"""A worker pool on a Dask cluster. Workers must see the recordings under this machine's paths."""

import logging
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress

import distributed

from keras_sed.batch.job import Job, Pool, Task, TaskResult

logger = logging.getLogger(__name__)


class _JobPlugin(distributed.WorkerPlugin):
    """The scheduler sends `job` once to each worker, including those that join later."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.name = f"keras-sed-{uuid.uuid4()}"


@contextmanager
def connect_cluster(job: Job, address: str) -> Iterator[Pool]:
    """Yield a pool that runs `job` on the workers of the scheduler at `address`."""
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"no Dask scheduler answers at {address}: {error}") from error
    with client:
        plugin = _JobPlugin(job)
        client.register_plugin(plugin)
        executor = client.get_executor(pure=False)
        if not client.nthreads():
            logger.warning("Waiting, as the cluster has no workers")

        def submit_batch(batch: list[Task]) -> Future[list[TaskResult]]:
            return executor.submit(_run_worker_batch, plugin.name, batch)

        def get_worker_count() -> int:
            return max(client.scheduler_info().get("total_threads", 1), 1)

        try:
            yield Pool(submit_batch, get_worker_count, distributed.KilledWorker)
        except (CancelledError, distributed.client.ClosedClientError) as error:
            raise ConnectionError(f"the Dask scheduler at {address} is gone") from error
        finally:
            with suppress(OSError, RuntimeError):
                if client.status == "running":
                    client.unregister_worker_plugin(plugin.name)


def _run_worker_batch(plugin_name: str, batch: list[Task]) -> list[TaskResult]:
    return distributed.get_worker().plugins[plugin_name].job.run_batch(batch)
