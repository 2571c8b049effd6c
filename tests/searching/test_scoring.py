"""The stages of `search`, on constructed band power and descriptors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_sed.searching.descriptors import (
    BAND_COUNT,
    DESCRIPTOR_SIZE,
    SEGMENT_DTYPE,
    average_repeats,
    compute_features,
)
from keras_sed.searching.examples import Query
from keras_sed.searching.index import Block
from keras_sed.searching.noise import estimate_clip_floor, fit_floor_prior
from keras_sed.searching.ranking import _CandidatePool
from keras_sed.searching.scoring import CONTEXT_SIZE, Scorer, join_blocks

NO_EMBEDDINGS = np.zeros((0, 0), np.float32)


def create_segments(onsets, descriptors=0, snr_db=8):
    segments = np.zeros(len(onsets), SEGMENT_DTYPE)
    segments["onset"], segments["offset"] = onsets, np.add(onsets, 0.1)
    segments["descriptor"], segments["snr_db"] = descriptors, snr_db
    return segments


@pytest.mark.parametrize("gain, band_count", [(1, 64), (1e-4, 64), (30, 48)])
def test_clip_floor_is_recovered_under_a_sound_that_fills_the_clip(gain, band_count):
    rng, bands = np.random.default_rng(0), np.arange(BAND_COUNT)
    noise_power = np.exp(-bands / 10 + np.sin(bands / 4))
    prior = fit_floor_prior(np.log(noise_power) + rng.normal(0, 0.05, (20, BAND_COUNT)))
    power = gain * noise_power * rng.gamma(2, 0.5, (20, BAND_COUNT))
    power[:, 20:34] *= 100
    power[:, band_count:] = 1e-12
    floor = estimate_clip_floor(power.astype(np.float32), prior)
    errors_db = 10 * np.log10(floor / (gain * noise_power))
    assert abs(errors_db[:band_count]).max() < 2.5


def test_slopes_have_the_sign_of_a_sweep():
    frames, bands = np.mgrid[:40, :BAND_COUNT]
    rising, falling, level = (
        compute_features(
            20 * np.exp(-((bands - 32 - slope * (frames - 20)) ** 2) / 4).astype(np.float32),
            np.array([[0, 40]]),
        )["slopes"]
        for slope in (0.5, -0.5, 0)
    )
    assert rising.max() > 0.5 and rising.min() >= 0
    assert falling == pytest.approx(-rising, abs=0.05)
    assert abs(level).max() < 0.2 * rising.max()  # Groups of bands weight its two sides unequally.


@pytest.mark.parametrize(
    "interval_seconds, snr_db, is_averaged",
    [(0.5, 8, True), (0.5, 40, False), (10, 8, False), (0.001, 8, False)],
)
def test_only_faint_nearby_repeats_are_averaged(interval_seconds, snr_db, is_averaged):
    noise = np.random.default_rng(0).normal(0, 0.03, (8, DESCRIPTOR_SIZE))
    segments = create_segments(interval_seconds * np.arange(8), 1 + noise, snr_db)
    noise_ratio = (average_repeats(segments) - 1).std() / noise.std()
    assert noise_ratio < 0.6 if is_averaged else noise_ratio == pytest.approx(1, abs=0.01)


def test_feedback_breaks_a_tie_for_the_site_of_the_best_matches():
    rng = np.random.default_rng(0)
    target, other = rng.normal(0, 0.07, (2, DESCRIPTOR_SIZE)).astype(np.float32)
    site_floors = rng.normal(size=(2, BAND_COUNT))
    blocks = []
    for index in range(20):
        site = index % 2
        descriptor = (target + other) / 2 if index < 2 else (target, other)[site]
        noise = 0 if index < 2 else rng.normal(0, 0.02, DESCRIPTOR_SIZE)
        segments = create_segments([1], descriptor + noise)
        segments["log_floor"] = site_floors[site] + rng.normal(0, 0.3, BAND_COUNT)
        blocks.append((index, Block(segments, NO_EMBEDDINGS)))
    batch = join_blocks(blocks)
    scorer = Scorer([Query("call", target[None], NO_EMBEDDINGS)], batch)
    logits, contexts = scorer.compute_logits(batch), scorer.describe_contexts(batch)
    (scores,) = scorer.compute_scores(logits, batch.context_indices[None], contexts)
    assert logits[0, 0] == pytest.approx(logits[0, 1])
    assert scores[2::2].min() > scores[0] > scores[1] + 0.01


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 20))
def test_pool_keeps_the_best_segments_of_all_batches_with_their_contexts(batch_sizes, pool_size):
    rng, pool, expected = np.random.default_rng(0), _CandidatePool(2, pool_size), [[], []]
    for task_index, batch_size in enumerate(batch_sizes):
        onsets = 2.0 * np.arange(batch_size)
        batch = join_blocks([(task_index, Block(create_segments(onsets), NO_EMBEDDINGS))])
        context_ids = 10 * task_index + np.arange(len(batch.context_starts))
        logits = rng.random((2, batch_size), np.float32)
        pool.add_batch(batch, logits, context_ids[:, None].repeat(CONTEXT_SIZE, 1))
        for candidates, row in zip(expected, logits, strict=True):
            candidates += [
                (logit, task_index, onset, 10 * task_index + onset // 6)
                for logit, onset in zip(row, onsets, strict=True)
            ]
    assert len(pool.contexts) <= len(pool.spans) <= 2 * pool_size
    for candidates, logits, rows in zip(expected, pool.logits, pool.rows, strict=True):
        columns = logits, *pool.spans[rows, :2].T, pool.contexts[pool.context_indices[rows], 0]
        assert sorted(zip(*columns, strict=True)) == sorted(candidates)[-pool_size:]
