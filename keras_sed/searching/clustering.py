"""Selecting the salient sounds of an index, and clustering them."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from scipy.cluster import hierarchy

from keras_sed.batch.job import Task
from keras_sed.events import Event
from keras_sed.searching.descriptors import MARGIN_FRAMES, NOISE_MARGIN_DB, normalize_rows
from keras_sed.searching.index import Block, Index
from keras_sed.searching.ranking import select_disjoint_spans
from keras_sed.types import FloatArray

# Ward's method needs memory that is quadratic in this.
MAX_SOUNDS = 4000
# Noise alone stays under this product of decibels and a power of frames.
_MIN_PROMINENCE, _PROMINENCE_EXPONENT = 12.0, 0.35
_DURATION_EXPONENT = 0.05
_MIN_MEAN_CLUSTER_SIZE = 6
_EMBEDDING_WEIGHT = 1.0
_MIN_QUIET_SECONDS, _MAX_QUIET_SECONDS = 0.2, 2.0


class Sound(NamedTuple):
    """A salient `event`. The gaps are the seconds to the nearest other sound, on each side."""

    event: Event
    gap_before: float
    gap_after: float
    descriptor: FloatArray
    embedding: FloatArray


class Sample(NamedTuple):
    """A uniform sample of an archive's `total_count` sounds, and of the spans between them."""

    sounds: list[Sound]
    quiet_spans: list[Event]
    total_count: int


def sample_sounds(index: Index, tasks: Sequence[Task], quiet_count: int) -> Sample:
    """Sample up to `MAX_SOUNDS` sounds and `quiet_count` quiet spans, in constant memory."""
    rng, total_count, serial_numbers = np.random.default_rng(0), 0, count()
    sounds: list[tuple[float, int, Sound]] = []
    quiet_spans: list[tuple[float, int, Event]] = []

    def add_to_reservoir(heap: list[Any], size: int, item: object) -> None:
        push = heapq.heappush if len(heap) < size else heapq.heappushpop
        push(heap, (rng.random(), next(serial_numbers), item))

    for task in tasks:
        for block in index.read_blocks(task):
            for sound in _select_sounds(block, task.name, index.segmenter.hop_seconds):
                total_count += 1
                add_to_reservoir(sounds, MAX_SOUNDS, sound)
                if sound.gap_after >= 2 * _MIN_QUIET_SECONDS:
                    centre = sound.event.offset + sound.gap_after / 2
                    radius = min(sound.gap_after / 4, _MAX_QUIET_SECONDS / 2)
                    span = Event(centre - radius, centre + radius, "", filename=task.name)
                    add_to_reservoir(quiet_spans, quiet_count, span)
    return Sample([row[2] for row in sounds], [row[2] for row in quiet_spans], total_count)


def cluster_sounds(sounds: Sequence[Sound], max_count: int) -> list[list[Sound]]:
    """Return up to `max_count` clusters, with similar ones adjacent.

    The members of each are in order of distance from its centre.
    """
    if len(sounds) < 2:
        return [list(sounds)]
    embeddings = np.stack([sound.embedding for sound in sounds])
    vectors = np.hstack(
        [
            np.stack([sound.descriptor for sound in sounds]),
            _EMBEDDING_WEIGHT * normalize_rows(embeddings - embeddings.mean(0)),
        ]
    )
    cluster_count = min(max_count, -(-len(sounds) // _MIN_MEAN_CLUSTER_SIZE))
    labels = hierarchy.fcluster(hierarchy.ward(vectors), cluster_count, "maxclust")
    clusters = []
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        distances = np.linalg.norm(vectors[members] - vectors[members].mean(0), axis=1)
        clusters.append([sounds[member] for member in members[distances.argsort()]])
    return clusters


def _select_sounds(block: Block, filename: str, hop_seconds: float) -> Iterator[Sound]:
    """Yield the most salient of each set of overlapping segments, in order of time."""
    frame_counts = (block.segments["offset"] - block.segments["onset"]) / hop_seconds
    excess_db = block.segments["snr_db"] - NOISE_MARGIN_DB
    prominence = excess_db * (frame_counts + 2 * MARGIN_FRAMES) ** _PROMINENCE_EXPONENT
    segments = block.segments[prominence >= _MIN_PROMINENCE]
    spans = np.stack([segments["onset"], segments["offset"]], 1).round(6)
    salience = segments["snr_db"] * (spans[:, 1] - spans[:, 0]) ** _DURATION_EXPONENT
    selected_indices = sorted(select_disjoint_spans(spans, np.argsort(-salience, kind="stable")))
    # Beyond a block's first and last sounds, nothing is known to be quiet.
    gaps = [0.0, *(spans[selected_indices[1:], 0] - spans[selected_indices[:-1], 1]).tolist(), 0.0]
    for position, index in enumerate(selected_indices):
        segment, (onset, offset) = segments[index], spans[index].tolist()
        embedding = block.embeddings[segment["window"]] if block.embeddings.size else []
        # The arrays are copied, so that a sampled sound does not keep its block in memory.
        yield Sound(
            Event(onset, offset, "", filename=filename),
            gaps[position],
            gaps[position + 1],
            segment["descriptor"].copy(),
            np.array(embedding, np.float32),
        )
