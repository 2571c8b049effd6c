"""Scoring segments against queries, relative to a cohort, which is a sample of the archive.

A segment's logit comes from its descriptor and its embedding. Its score adds pseudo-relevance
feedback on its context: the few seconds of its recording that contain it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_sed.searching.descriptors import (
    BAND_COUNT,
    DESCRIPTOR_SIZE,
    NOISE_MARGIN_DB,
    compute_squared_distances,
    normalize_rows,
)
from keras_sed.searching.examples import Query
from keras_sed.searching.index import Block
from keras_sed.types import FloatArray

CONTEXT_SIZE = DESCRIPTOR_SIZE + BAND_COUNT - 1
_CONTEXT_SECONDS = 6.0
_SHARPNESS = 2.5  # Higher values let the nearest example decide.
_MIN_EXPONENT = -60.0  # This avoids subnormal numbers, whose arithmetic is slow.
_TYPICALITY_WEIGHT = 0.3
_LEVEL_WEIGHT, _MAX_LEVEL_DB = 0.22, 6.0
_COMPETITION_WEIGHT, _COMPETITION_SHARPNESS = 0.3, 5.0
_EMBEDDING_WEIGHT, _EMBEDDING_COMPETITION_WEIGHT = 0.15, 0.7
_EXAMPLE_CENTRING_SHARE = 0.6
_MIN_SIMILARITY_SPREAD = 0.02
_SEED_COUNT, _SEED_SHARPNESS = 16, 18.0
_FEEDBACK_WEIGHT, _FULL_FEEDBACK_CORRELATION = 0.3, 0.6
_FULL_FEEDBACK_MARGIN = 0.3
_SAME_CONTEXT_SIMILARITY = 0.99
_SCORE_SLOPE = 1.5


class Batch(NamedTuple):
    """Several blocks as one.

    Attributes:
        task_indices: The recording of each segment.
        context_starts: The first segment of each context.
        context_indices: The context of each segment.
    """

    segments: NDArray[np.void]
    embeddings: FloatArray
    task_indices: NDArray[np.intp]
    context_starts: NDArray[np.intp]
    context_indices: NDArray[np.intp]


def join_blocks(indexed_blocks: Sequence[tuple[int, Block]]) -> Batch:
    """Join blocks, each with the index of its recording. No context spans two blocks."""
    task_indices, blocks = zip(*indexed_blocks, strict=True)
    sizes = [len(block.segments) for block in blocks]
    # Joining bytes is many times faster than np.concatenate on structured arrays.
    content = bytearray().join(block.segments.data for block in blocks)
    segments = np.frombuffer(content, blocks[0].segments.dtype)
    first_rows = np.cumsum([0, *(len(block.embeddings) for block in blocks[:-1])])
    segments["window"] += np.repeat(first_rows, sizes)
    cells = (segments["onset"] + segments["offset"]) // (2 * _CONTEXT_SECONDS)
    is_start = np.diff(cells, prepend=-1) != 0
    is_start[np.cumsum(sizes[:-1], dtype=np.intp)] = True
    return Batch(
        segments,
        np.concatenate([block.embeddings for block in blocks]),
        np.repeat(task_indices, sizes),
        np.flatnonzero(is_start),
        is_start.cumsum() - 1,
    )


class Scorer:
    """Scores segments for each of `queries`, relative to `cohort`."""

    def __init__(self, queries: Sequence[Query], cohort: Batch) -> None:
        self._examples = np.concatenate([query.descriptors for query in queries])
        counts = [len(query.descriptors) for query in queries]
        self._class_averaging = (np.eye(len(queries)) / counts).repeat(counts, 1).astype(np.float32)
        self._mean_descriptor = cohort.segments["descriptor"].mean(0, keepdims=True)
        self._embedding_scorer = (
            _EmbeddingScorer(queries, cohort.embeddings) if cohort.embeddings.size else None
        )
        self._mean_context = self._summarize_contexts(cohort).mean(0)
        self._cohort_contexts = self.describe_contexts(cohort)
        cohort_logits = self.compute_logits(cohort)
        self._cohort_maxima = np.maximum.reduceat(cohort_logits, cohort.context_starts, axis=1)

    def compute_logits(self, batch: Batch) -> FloatArray:
        """Return how well each segment matches each query, shaped `(queries, segments)`."""
        descriptors = np.ascontiguousarray(batch.segments["descriptor"])
        distances = compute_squared_distances(self._examples, descriptors)
        min_distances = distances.min(0)
        kernels = np.exp(np.maximum(_SHARPNESS * (min_distances - distances), _MIN_EXPONENT))
        logits = np.asarray(np.log(self._class_averaging @ kernels) / _SHARPNESS, np.float32)
        logits -= min_distances
        # Typical segments are near every example, and faint ones are often noise.
        logits += _TYPICALITY_WEIGHT * compute_squared_distances(self._mean_descriptor, descriptors)
        logits += _LEVEL_WEIGHT * np.log(_compute_salience(batch))
        logits -= _COMPETITION_WEIGHT * _compute_soft_maximum(logits, _COMPETITION_SHARPNESS)
        if self._embedding_scorer:
            window_logits = self._embedding_scorer.compute_logits(batch.embeddings)
            logits += _EMBEDDING_WEIGHT * window_logits[:, batch.segments["window"]]
        return np.asarray(logits)

    def describe_contexts(self, batch: Batch) -> FloatArray:
        """Return a unit vector for each context, of its sounds and its noise in equal parts."""
        parts = np.hsplit(self._summarize_contexts(batch) - self._mean_context, [DESCRIPTOR_SIZE])
        return normalize_rows(np.hstack([normalize_rows(part) for part in parts]))

    def compute_scores(
        self, logits: FloatArray, context_indices: NDArray[np.intp], contexts: NDArray[np.float16]
    ) -> NDArray[np.float64]:
        """Return scores from 0 to 1 for the archive's best `logits`.

        Args:
            logits: Shaped `(queries, candidates)`.
            context_indices: The row of `contexts` for each of `logits`.
            contexts: Results of `describe_contexts`.
        """
        vectors = contexts.astype(np.float32)
        candidate_feedback, total_feedback = np.zeros(logits.shape), np.zeros(len(contexts))
        for query_index, indices in enumerate(context_indices):
            maxima = np.full(len(contexts), -np.inf)
            np.maximum.at(maxima, indices, logits[query_index])
            feedback = self._compute_feedback(vectors, maxima, self._cohort_maxima[query_index])
            candidate_feedback[query_index] = feedback[indices]
            total_feedback += feedback
        # Feedback that other classes get too only shows that a context is busy.
        competing_feedback = (total_feedback[context_indices] - candidate_feedback) / len(logits)
        total_logits = logits + candidate_feedback - competing_feedback
        return np.asarray((1 + np.tanh(_SCORE_SLOPE * total_logits / 2)) / 2)

    def _summarize_contexts(self, batch: Batch) -> FloatArray:
        """Return each context's sum of centred descriptors, and the slopes of its noise floor."""
        descriptors = batch.segments["descriptor"] - self._mean_descriptor
        descriptors *= _compute_salience(batch)[:, None]
        log_floors = batch.segments["log_floor"][batch.context_starts].astype(np.float32)
        return np.hstack([np.add.reduceat(descriptors, batch.context_starts), np.diff(log_floors)])

    def _compute_feedback(
        self, contexts: FloatArray, maxima: NDArray[np.float64], cohort_maxima: FloatArray
    ) -> NDArray[np.float64]:
        """Return a logit for the similarity of each of `contexts` to those with the best `maxima`.

        A source repeats its sound, and returns to its site, so such contexts are likelier to hold
        it. The result is scaled by how well that similarity predicts `cohort_maxima`.
        """
        seed_indices = np.argsort(-maxima, kind="stable")[:_SEED_COUNT]
        seed_weights = np.exp(_SEED_SHARPNESS * (maxima[seed_indices] - maxima.max()))
        seed_weights /= seed_weights.sum()
        seeds = contexts[seed_indices]
        cohort_kernels = _compute_context_kernels(seeds, self._cohort_contexts)
        cohort_kernels[cohort_kernels > _SAME_CONTEXT_SIMILARITY] = 0  # Seeds in the cohort.
        cohort_similarities = seed_weights @ cohort_kernels
        first, second = (
            normalize_rows(values - values.mean())
            for values in (cohort_similarities, cohort_maxima)
        )
        weight = _FEEDBACK_WEIGHT * np.clip(first @ second / _FULL_FEEDBACK_CORRELATION, 0, 1)
        # If the best match is hardly better than a typical context's, its context is arbitrary.
        weight *= np.clip((maxima.max() - np.median(cohort_maxima)) / _FULL_FEEDBACK_MARGIN, 0, 1)
        mean_similarity = (cohort_similarities.sum() + 1) / len(cohort_similarities)
        similarities = seed_weights @ _compute_context_kernels(seeds, contexts)
        return np.asarray(weight * np.log1p(similarities / mean_similarity))


class _EmbeddingScorer:
    """Compares embeddings with the mean embedding of each of `queries`."""

    def __init__(self, queries: Sequence[Query], cohort_embeddings: FloatArray) -> None:
        # A small cohort is not centred fully, which would leave nothing of one embedding.
        self._mean = cohort_embeddings.sum(0) / np.float32(len(cohort_embeddings) + 1)
        # What the examples of all classes share, such as their padding, identifies none of them.
        share = _EXAMPLE_CENTRING_SHARE * (1 - 1 / len(queries)) ** 2
        example_mean = np.mean([query.embeddings.mean(0) for query in queries], 0)
        origin = self._mean + share * (example_mean - self._mean)
        centres = [normalize_rows(query.embeddings - origin).sum(0) for query in queries]
        self._prototypes = normalize_rows(np.stack(centres))
        similarities = self._compute_similarities(cohort_embeddings)
        self._similarity_means = similarities.mean(1, keepdims=True)
        self._spreads = np.maximum(similarities.std(1, keepdims=True), _MIN_SIMILARITY_SPREAD)

    def compute_logits(self, embeddings: FloatArray) -> FloatArray:
        """Return each class's standardised similarity, lowered where another class's is higher."""
        z_scores = (self._compute_similarities(embeddings) - self._similarity_means) / self._spreads
        if len(z_scores) > 1:
            # The extra row is the hypothesis that a window has none of the classes.
            hypothesis_scores = np.vstack([z_scores, np.zeros_like(z_scores[:1])])
            z_scores -= _EMBEDDING_COMPETITION_WEIGHT * _compute_soft_maximum(hypothesis_scores, 2)
        return np.asarray(z_scores)

    def _compute_similarities(self, embeddings: FloatArray) -> FloatArray:
        return self._prototypes @ normalize_rows(embeddings - self._mean).T


def _compute_salience(batch: Batch) -> FloatArray:
    return np.asarray(np.minimum(batch.segments["snr_db"] - NOISE_MARGIN_DB, _MAX_LEVEL_DB))


def _compute_context_kernels(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the cubed positive cosine of each row of `first` with each row of `second`."""
    cosines = np.maximum(first @ second.T, 0)
    return np.asarray(cosines * cosines * cosines)


def _compute_soft_maximum(values: FloatArray, sharpness: float) -> FloatArray:
    """Return the log-mean-exp of the rows of `values`, which lies between mean and maximum."""
    maxima = values.max(0)
    exponents = np.maximum(sharpness * (values - maxima), _MIN_EXPONENT)
    return np.asarray(maxima + np.log(np.exp(exponents).mean(0)) / sharpness, np.float32)
