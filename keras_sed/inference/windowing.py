"""Converts blocks of samples to blocks of frame scores, with the `Scorer` of any backend.

A non-causal model scores overlapping windows. A causal model scores short steps and keeps a state.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from keras_sed.inference.parallel import map_in_threads
from keras_sed.recipes import Features
from keras_sed.types import FloatArray

# A causal model's state tensors for one recording, by name. An empty state means all zeros.
State: TypeAlias = dict[str, np.ndarray]
# A function with the signature of `Scorer.run_steps`.
StepFunction: TypeAlias = Callable[[FloatArray, State], FloatArray]


class Scorer(Protocol):
    """The interface of a backend. `keras_sed.inference.backends` describes how to add one.

    Samples are mono float32 at the model's sample rate, and scores are float32 probabilities. The
    sizes below are attributes of the model's `Features`.

    Attributes:
        batch_size: The maximum number of windows in one call.
    """

    batch_size: int

    def __call__(self, windows: FloatArray) -> FloatArray:
        """Score `windows`, shaped `(batch, frames * hop_samples)`.

        `frames` is `clip_frames`, or a smaller multiple of the model's `short_window_frames`.

        Returns:
            A writable array of frame scores, shaped `(batch, frames, classes)`.
        """

    def compute_tags(self, window: FloatArray, frame_count: int) -> FloatArray:
        """Return the clip-level scores of one `window`, shaped `(classes,)`.

        Only the first `frame_count` frames of `window` are audio. The rest is padding.
        """

    def run_steps(self, samples: FloatArray, state: State) -> FloatArray:
        """Score one or more steps of a causal model, and update `state` in place.

        It is called only if `features.causal`. `create_multi_step` and `create_stateful_step`
        implement it for a runtime that takes one step per call.

        Args:
            samples: `step_samples` samples, plus `step_frames * hop_samples` for each further step.
            state: The state after the previous call, or an empty dictionary for a new recording.

        Returns:
            Frame scores shaped `(steps * step_frames, classes)`, delayed by `look_ahead_frames`.
        """


class _Window(NamedTuple):
    """`samples`, zero-padded after `end_frame`. Its scores before `start_frame` are not used."""

    samples: FloatArray
    start_frame: int
    end_frame: int


class _Batch(NamedTuple):
    """Stacked windows, and for each one the frames whose scores are used."""

    samples: FloatArray
    frame_slices: list[slice]


def score_blocks(
    blocks: Iterable[FloatArray],
    scorer: Scorer,
    features: Features,
    overlap_frames: int,
    short_window_frames: int = 0,
    *,
    low_latency: bool = False,
    parallel_scorers: Sequence[Scorer] = (),
) -> Iterator[FloatArray]:
    """Yield one frame of scores for each complete hop in `blocks`.

    Consecutive windows are cross-faded over `overlap_frames`. With `low_latency`, each window is
    scored as soon as it is complete, instead of in a batch. Otherwise `parallel_scorers`, which
    are copies of `scorer`, each add a thread. Audio that is shorter than a window is padded to a
    multiple of `short_window_frames`, or if that is 0, to a whole window.
    """
    if features.causal:
        yield from score_steps(blocks, scorer.run_steps, features)
        return
    fade_in = (np.arange(overlap_frames, dtype=np.float32)[:, None] + 0.5) / max(overlap_frames, 1)
    windows = _split_windows(blocks, features, overlap_frames, short_window_frames)
    tail = None  # The previous window's scores in the overlap.
    batches = _stack_windows(windows, 1 if low_latency else scorer.batch_size)
    scorers = [scorer] if low_latency else [scorer, *parallel_scorers]
    batch_functions = [partial(_score_batch, thread_scorer) for thread_scorer in scorers]
    for batch_scores in map_in_threads(batch_functions, batches):
        for scores in batch_scores:
            if tail is not None:
                scores[:overlap_frames] = tail + fade_in * (scores[:overlap_frames] - tail)
            tail_start = max(len(scores) - overlap_frames, 0)
            yield scores[:tail_start]
            tail = scores[tail_start:]
    if tail is not None:
        yield tail


def score_tags(
    blocks: Iterable[FloatArray],
    scorer: Scorer,
    features: Features,
    overlap_frames: int,
    short_window_frames: int = 0,
) -> Iterator[FloatArray]:
    """Yield the clip-level scores of each window in `blocks`."""
    windows = _split_windows(blocks, features, overlap_frames, short_window_frames)
    return (scorer.compute_tags(window.samples, window.end_frame) for window in windows)


def pad_to_window(samples: FloatArray, features: Features, short_window_frames: int) -> FloatArray:
    """Return the window in which a recording of at most `clip_samples` `samples` is scored.

    It holds every complete hop, in a multiple of `short_window_frames`, or else in `clip_frames`.
    """
    frame_count = max(len(samples) // features.hop_samples, 1)
    frame_count += -frame_count % (short_window_frames or features.clip_frames)
    window = np.zeros(min(frame_count, features.clip_frames) * features.hop_samples, np.float32)
    window[: len(samples)] = samples[: len(window)]
    return window


def score_steps(
    blocks: Iterable[FloatArray], run_steps: StepFunction, features: Features
) -> Iterator[FloatArray]:
    """Yield a causal model's scores for each complete hop, once its look-ahead has been read."""
    hop_samples, step_samples = features.hop_samples, features.step_samples
    stride_samples = features.step_frames * hop_samples
    state = State()
    buffer = np.zeros(features.padding_samples[0], np.float32)
    sample_count = 0
    next_frame = -features.look_ahead_frames  # The first outputs precede the audio.

    def process_block(block: FloatArray) -> Iterator[FloatArray]:
        nonlocal buffer, next_frame
        buffer = np.concatenate([buffer, block])
        if len(buffer) >= step_samples:
            remainder_samples = (len(buffer) - step_samples) % stride_samples
            scores = run_steps(buffer[: len(buffer) - remainder_samples], state)
            buffer = buffer[len(scores) * hop_samples :]
            start_frame = next_frame
            next_frame += len(scores)
            yield scores[max(-start_frame, 0) : sample_count // hop_samples - start_frame]

    for block in blocks:
        sample_count += len(block)
        yield from process_block(block)
    if sample_count >= hop_samples:  # Pad with zeros until the last frame has been scored.
        remaining_steps = -((next_frame - sample_count // hop_samples) // features.step_frames)
        required_samples = step_samples + (remaining_steps - 1) * stride_samples
        yield from process_block(np.zeros(required_samples - len(buffer), np.float32))


def score_clip_in_steps(
    samples: FloatArray, run_steps: StepFunction, features: Features
) -> FloatArray:
    """Return `score_steps` of `samples` as one array. `samples` must be at least one hop long."""
    return np.concatenate(list(score_steps([samples], run_steps, features)))


def create_multi_step(run_step: StepFunction, features: Features) -> StepFunction:
    """Wrap `run_step`, which takes exactly one step, in a function that takes any number."""
    step_samples = features.step_samples
    stride_samples = features.step_frames * features.hop_samples

    def run_steps(samples: FloatArray, state: State) -> FloatArray:
        starts = range(0, len(samples) - step_samples + 1, stride_samples)
        return np.concatenate(
            [run_step(samples[start : start + step_samples], state) for start in starts]
        )

    return run_steps


def create_stateful_step(
    run_model: Callable[..., Mapping[str, Any]],
    state_shapes: Mapping[str, Sequence[int]],
    features: Features,
) -> StepFunction:
    """Return the `StepFunction` of a model whose state tensors are explicit inputs and outputs.

    `run_model` takes `samples` and each tensor in `state_shapes` by keyword. It returns `scores`,
    and the new value of each state tensor `NAME` as `next_NAME`.
    """

    def run_step(samples: FloatArray, state: State) -> FloatArray:
        state_inputs = state or {
            name: np.zeros(shape, np.float32) for name, shape in state_shapes.items()
        }
        outputs = run_model(samples=samples[None], **state_inputs)
        state |= {name: np.asarray(outputs[f"next_{name}"]) for name in state_shapes}
        return np.asarray(outputs["scores"])[0]

    return create_multi_step(run_step, features)


def _stack_windows(windows: Iterator[_Window], batch_size: int) -> Iterator[_Batch]:
    """Copy `windows` into batches, which releases the larger buffers that they are views of."""
    while batch := list(islice(windows, batch_size)):
        samples = np.stack([window.samples for window in batch])
        frame_slices = [slice(window.start_frame, window.end_frame) for window in batch]
        batch.clear()
        yield _Batch(samples, frame_slices)


def _score_batch(scorer: Scorer, batch: _Batch) -> list[FloatArray]:
    pairs = zip(scorer(batch.samples), batch.frame_slices, strict=True)
    return [scores[frame_slice] for scores, frame_slice in pairs]


def _split_windows(
    blocks: Iterable[FloatArray], features: Features, overlap_frames: int, short_window_frames: int
) -> Iterator[_Window]:
    """Yield windows of `features.clip_samples` that overlap by `overlap_frames`.

    The last window is aligned with the end of the audio, so only a recording that is shorter than
    one window is padded: to a multiple of `short_window_frames`, unless that is 0.
    """
    hop_samples, window_samples = features.hop_samples, features.clip_samples
    stride_samples = window_samples - overlap_frames * hop_samples
    buffer: list[FloatArray] = []  # It starts with the most recent window.
    buffered_samples = 0
    next_start = 0  # The offset of the next window in `buffer`: 0 only before the first window.
    for block in blocks:
        buffer.append(block)
        buffered_samples += len(block)
        if buffered_samples >= next_start + window_samples:
            samples = np.concatenate(buffer)
            while len(samples) >= next_start + window_samples:
                samples = samples[next_start:]
                next_start = stride_samples
                yield _Window(samples[:window_samples], 0, features.clip_frames)
            buffer, buffered_samples = [samples], len(samples)

    buffered_frames = buffered_samples // hop_samples
    last_start = buffered_frames * hop_samples - window_samples
    if next_start and last_start:
        samples = np.concatenate(buffer)[last_start : last_start + window_samples]
        yield _Window(samples, (stride_samples - last_start) // hop_samples, features.clip_frames)
    elif not next_start and buffered_frames:
        samples = pad_to_window(np.concatenate(buffer), features, short_window_frames)
        yield _Window(samples, 0, buffered_frames)
