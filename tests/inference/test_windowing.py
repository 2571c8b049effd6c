from dataclasses import replace
from itertools import count, islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_sed.inference.windowing import create_multi_step, score_blocks, score_steps
from keras_sed.recipes import Features

FEATURES = Features(1000, 0.004, 0.004, fft_samples=16, mels=1, clip_frames=8)


class HopMeanScorer:
    """A scorer whose output does not depend on where a window starts."""

    def __init__(self, batch_size=1):
        self.batch_size = batch_size

    def __call__(self, windows):
        return windows.reshape(len(windows), -1, 4).mean(2, keepdims=True)


@given(st.integers(0, 200), st.lists(st.integers(0, 200)), st.integers(0, 4), st.integers(1, 4))
def test_each_hop_is_scored_once_for_any_block_and_batch_size(
    sample_count, split_indices, overlap_frames, batch_size
):
    samples = np.arange(sample_count, dtype=np.float32)
    blocks = score_blocks(
        np.split(samples, sorted(split_indices)),
        HopMeanScorer(batch_size),
        FEATURES,
        overlap_frames,
    )
    scores = np.concatenate([np.zeros((0, 1)), *blocks])
    np.testing.assert_allclose(scores[:, 0], 4 * np.arange(sample_count // 4) + 1.5)


@given(st.integers(4, 100), st.integers(0, 8))
def test_short_recording_is_padded_to_a_multiple_of_short_window_frames(
    sample_count, short_window_frames
):
    window_lengths = set()

    class LengthRecordingScorer(HopMeanScorer):
        def __call__(self, windows):
            window_lengths.add(windows.shape[1])
            return super().__call__(windows)

    samples = np.arange(sample_count, dtype=np.float32)
    blocks = score_blocks([samples], LengthRecordingScorer(), FEATURES, 2, short_window_frames)
    frame_count = sample_count // 4
    np.testing.assert_allclose(np.concatenate(list(blocks))[:, 0], 4 * np.arange(frame_count) + 1.5)
    multiples = range(0, 8, short_window_frames or 8)
    expected_frames = min((count for count in multiples if count >= frame_count), default=8)
    assert window_lengths == {4 * expected_frames}


def test_overlapping_windows_are_cross_faded():
    class WindowIndexScorer(HopMeanScorer):
        window_indices = count()

        def __call__(self, windows):
            return np.full((1, 8, 1), next(self.window_indices), np.float32)

    scores = np.concatenate(list(score_blocks([np.zeros(56)], WindowIndexScorer(), FEATURES, 2)))
    assert scores[:, 0].tolist() == [0] * 6 + [0.25, 0.75] + [1] * 6


def test_stream_is_consumed_lazily():
    stream = (np.full(4, index, np.float32) for index in count())
    list(islice(score_blocks(stream, HopMeanScorer(), FEATURES, 2), 100))
    assert next(stream)[0] == 8 + 99 * 6


@given(st.integers(32, 200))
def test_only_a_recording_shorter_than_a_window_is_padded(sample_count):
    class MinimumScorer(HopMeanScorer):
        def __call__(self, windows):
            return np.full((1, 8, 1), windows.min())

    assert np.concatenate(
        list(score_blocks([np.ones(sample_count)], MinimumScorer(), FEATURES, 2))
    ).all()


@given(st.integers(0, 200), st.lists(st.integers(0, 200)), st.integers(1, 9), st.integers(1, 5))
def test_look_ahead_delay_of_a_causal_model_is_compensated(
    sample_count, split_indices, delay_frames, step_frames
):
    causal_settings = {
        "style": "running",
        "look_ahead_frames": delay_frames,
        "step_frames": step_frames,
    }
    features = replace(FEATURES, frame_seconds=0.01, **causal_settings)

    def compute_delayed_hop_means(samples, state):
        means = np.append(
            state.get("buffer", np.zeros(delay_frames)),
            samples[3:-3].reshape(step_frames, 4).mean(1),
        )
        state["buffer"] = means[step_frames:]
        return means[:step_frames, None]

    blocks = np.split(np.arange(sample_count, dtype=np.float32), sorted(split_indices))
    run_steps = create_multi_step(compute_delayed_hop_means, features)
    scores = np.concatenate([np.zeros((0, 1)), *score_steps(blocks, run_steps, features)])
    np.testing.assert_allclose(scores[:, 0], 4 * np.arange(sample_count // 4) + 1.5)
