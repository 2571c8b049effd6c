"""Reading the segments of an index in batches, and keeping the best in constant memory."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from keras_sed.batch.job import Task
from keras_sed.events import MAX_SECONDS, Event
from keras_sed.searching.examples import Query
from keras_sed.searching.index import Block, Index
from keras_sed.searching.scoring import CONTEXT_SIZE, Batch, Scorer, join_blocks
from keras_sed.types import FloatArray

_BATCH_SEGMENTS = 8192
_COHORT_SEGMENTS, _COHORT_RECORDINGS, _MIN_COHORT_BLOCKS = 8192, 256, 8
# Several candidates cover one sound. A small `limit` does not shrink the pool, so that it does not
# change the order of the best events.
_CANDIDATES_PER_EVENT, _MIN_POOL_EVENTS = 4, 1000


class _CandidatePool:
    """The `size` segments with the highest logits for each class.

    Attributes:
        logits: Shaped `(classes, candidates)`.
        rows: Each candidate's row in `spans` and `context_indices`, which the classes share.
        spans: The task index, onset and offset of each row.
        context_indices: The index in `contexts` of each row.
    """

    def __init__(self, class_count: int, size: int) -> None:
        self._size = size
        self.logits: FloatArray = np.zeros((class_count, 0), np.float32)
        self.rows: NDArray[np.intp] = np.zeros((class_count, 0), np.intp)
        self.spans: NDArray[np.float64] = np.zeros((0, 3))
        self.context_indices: NDArray[np.intp] = np.zeros(0, np.intp)
        self.contexts: NDArray[np.float16] = np.zeros((0, CONTEXT_SIZE), np.float16)

    def add_batch(self, batch: Batch, logits: FloatArray, contexts: FloatArray) -> None:
        rows = np.broadcast_to(len(self.spans) + np.arange(logits.shape[1]), logits.shape)
        spans = np.stack([batch.task_indices, batch.segments["onset"], batch.segments["offset"]], 1)
        context_indices = len(self.contexts) + batch.context_indices
        self.logits, self.rows = np.hstack([self.logits, logits]), np.hstack([self.rows, rows])
        self.spans = np.vstack([self.spans, spans.round(6)])
        self.context_indices = np.concatenate([self.context_indices, context_indices])
        self.contexts = np.vstack([self.contexts, contexts.astype(np.float16)])
        if self.logits.shape[1] > self._size:
            self._drop_worst_candidates()

    def _drop_worst_candidates(self) -> None:
        columns = np.argpartition(self.logits, -self._size, axis=1)[:, -self._size :]
        self.logits = np.take_along_axis(self.logits, columns, 1)
        rows, inverse = np.unique(np.take_along_axis(self.rows, columns, 1), return_inverse=True)
        self.rows, self.spans = inverse.reshape(columns.shape), self.spans[rows]
        indices, self.context_indices = np.unique(self.context_indices[rows], return_inverse=True)
        self.contexts = self.contexts[indices]


def sample_cohort(index: Index, tasks: Sequence[Task]) -> Batch | None:
    """Return blocks of recordings from all over the archive, or None if it has no segments."""
    blocks: list[tuple[int, Block]] = []
    segment_count = 0
    for task_index in np.random.default_rng(0).permutation(len(tasks)).tolist():
        max_block_count = max(_MIN_COHORT_BLOCKS // len(tasks), 1)
        for block in islice(index.read_blocks(tasks[task_index]), max_block_count):
            blocks.append((task_index, block))
            segment_count += len(block.segments)
        if segment_count >= _COHORT_SEGMENTS or len(blocks) >= _COHORT_RECORDINGS:
            break
    return join_blocks(blocks) if blocks else None


def rank_segments(
    index: Index,
    tasks: Sequence[Task],
    cohort: Batch,
    queries: Sequence[Query],
    limit: int,
    threshold: float,
) -> list[Event]:
    """Return up to `limit` events of each class that score at least `threshold`, best first.

    The events of one class do not overlap.
    """
    scorer = Scorer(queries, cohort)
    pool = _CandidatePool(len(queries), _CANDIDATES_PER_EVENT * max(limit, _MIN_POOL_EVENTS))
    for batch in _read_batches(index, tasks):
        pool.add_batch(batch, scorer.compute_logits(batch), scorer.describe_contexts(batch))
    class_scores = scorer.compute_scores(
        pool.logits, pool.context_indices[pool.rows], pool.contexts
    )

    # The recordings are laid end to end, so that only segments of the same one can overlap.
    timeline_spans = pool.spans[:, 1:] + pool.spans[:, :1] * MAX_SECONDS
    events: list[Event] = []
    for query, rows, scores in zip(queries, pool.rows, class_scores, strict=True):
        order = np.lexsort((rows, -scores))
        order = order[scores[order] >= threshold]
        columns = list(islice(select_disjoint_spans(timeline_spans[rows], order), limit))
        events += (
            Event(onset, offset, query.label, score, tasks[int(task_index)].name)
            for (task_index, onset, offset), score in zip(
                pool.spans[rows[columns]].tolist(), scores[columns].tolist(), strict=True
            )
        )
    return sorted(events, key=lambda event: -(event.score or 0))


def select_disjoint_spans(spans: NDArray[np.float64], order: NDArray[np.intp]) -> Iterator[int]:
    """Yield each index of `order` whose `(start, end)` span overlaps none that was yielded.

    >>> list(select_disjoint_spans(np.array([[0, 2], [1, 3], [3, 4]]), np.array([1, 0, 2])))
    [1, 2]
    """
    starts: list[float] = []
    ends: list[float] = []
    for index, start, end in zip(order.tolist(), *spans[order].T.tolist(), strict=True):
        position = bisect(ends, start)
        if position == len(starts) or end <= starts[position]:
            starts.insert(position, start)
            ends.insert(position, end)
            yield index


def _read_batches(index: Index, tasks: Iterable[Task]) -> Iterator[Batch]:
    blocks: list[tuple[int, Block]] = []
    segment_count = 0
    for task_index, task in enumerate(tasks):
        for block in index.read_blocks(task):
            blocks.append((task_index, block))
            segment_count += len(block.segments)
            if segment_count >= _BATCH_SEGMENTS:
                yield join_blocks(blocks)
                blocks, segment_count = [], 0
    if blocks:
        yield join_blocks(blocks)
