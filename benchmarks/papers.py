"""Speed suite: training and inference of the papers' networks, against the same in PyTorch."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
import torch
from threadpoolctl import threadpool_limits

import keras_sed
from benchmarks.evaluation import get_keras_scorer
from benchmarks.inputs import Workspace
from benchmarks.tables import Table, TargetResult
from benchmarks.timing import configure_process_for_torch, time_interleaved
from benchmarks.torch_adamd import TorchAdaMD
from benchmarks.torch_glu_crnn import TorchGLUCRNN
from benchmarks.torch_peer import LibrosaLogMel, copy_weights
from keras_sed import Detector, models, recipes
from keras_sed.data.clips import ClipSampler
from keras_sed.data.discovery import load_corpus
from keras_sed.inference.windowing import score_blocks
from keras_sed.models import LogMel, Network
from keras_sed.models.optimizers import FusedAdam
from keras_sed.recipes import Features
from keras_sed.types import FloatArray

_PEER_CLASSES = {"AdaMD": TorchAdaMD, "GLUCRNN": TorchGLUCRNN}
# For each recipe and batch size, the number of steps in one timed epoch.
_STEP_COUNTS = {"adamd": {8: 4, 45: 2}, "glu_crnn": {8: 6, 24: 3}}
_PEER_MODES = "the same windows", "8 at once", "the whole file"
_WARM_UP_CLIP_COUNT = 400
_TARGET_TRAINING_SPEEDUP = 2
# The name of each group of audio lengths, those lengths in seconds, and the target speedup.
_INFERENCE_TARGETS = ("1 s", (1,), 1.5), ("10 to 300 s", (10, 60, 300), 2)
_MAX_RELATIVE_ERROR = 1e-2


class _PeerScorer:
    """Scores windows of samples with a PyTorch peer, `batch_size` at a time."""

    def __init__(self, peer: torch.nn.Module, front_end: LibrosaLogMel, batch_size: int) -> None:
        self._peer, self._front_end, self.batch_size = peer, front_end, batch_size

    def __call__(self, windows: FloatArray) -> FloatArray:
        log_mels = torch.from_numpy(np.stack([self._front_end(window) for window in windows]))
        return self._peer(log_mels).sigmoid().mean(2).numpy()


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    configure_process_for_torch()
    yield _compare_training(workspace.soundbank_directory)
    yield _compare_inference(workspace)


def _compare_training(soundbank_directory: Path) -> Table:
    rows, results = [], []
    for name, step_counts in _STEP_COUNTS.items():
        for batch_size, step_count in step_counts.items():
            throughput, peer_throughput = _measure_training_throughput(
                name, soundbank_directory, batch_size, step_count
            )
            speedup = throughput / peer_throughput
            cells = (f"{value:.1f}" for value in (throughput, peer_throughput, speedup))
            rows.append((f"`{name}`", str(batch_size), *cells))
            description = f"`{name}` training at batch size {batch_size}, speedup over PyTorch"
            results.append(TargetResult(description, speedup, _TARGET_TRAINING_SPEEDUP))
    header = "Recipe", "Batch", "keras-sed", "PyTorch", "Ratio"
    return Table("papers training", header, rows, results)


def _compare_inference(workspace: Workspace) -> Table:
    rows, results = [], []
    for name in _STEP_COUNTS:
        recipe = recipes.load(name)
        model = get_keras_scorer(keras_sed.load(workspace.get_untrained_model(name))).model
        sampler = ClipSampler(load_corpus([workspace.soundbank_directory]), recipe, training=False)
        _check_peer_equivalence(model, sampler, recipe.features)
        all_samples = np.concatenate([sampler.get_example(index, 0).signal for index in range(30)])
        detector = keras_sed.load(workspace.get_untrained_export(name))
        peer = _create_peer(model).eval()
        speedups = {}
        for audio_seconds in (1, 10, 60, 300):
            samples = all_samples[: audio_seconds * recipe.features.sample_rate]
            round_count = {1: 15, 10: 7, 60: 3, 300: 1}[audio_seconds]
            duration, *peer_durations = _time_inference(detector, peer, samples, round_count)
            cells = (
                f"{1000 * peer_duration:.0f} ({peer_duration / duration:.1f})"
                for peer_duration in peer_durations
            )
            rows.append((f"`{name}`", f"{audio_seconds} s", f"{1000 * duration:.1f}", *cells))
            speedups[audio_seconds] = min(peer_durations) / duration
        for group, lengths, target in _INFERENCE_TARGETS:
            description = f"`{name}`, speedup over PyTorch's fastest mode, on {group}"
            speedup = min(speedups[length] for length in lengths)
            results.append(TargetResult(description, speedup, target))
    header = "Recipe", "Audio", "keras-sed, int8", *(f"PyTorch, {mode}" for mode in _PEER_MODES)
    return Table("papers inference", header, rows, results)


def _create_peer(model: Network) -> torch.nn.Module:
    """Create the PyTorch implementation of `model`, with the same weights."""
    peer = _PEER_CLASSES[type(model).__name__](model.num_classes)
    copy_weights(model, peer)
    return peer


def _measure_training_throughput(
    recipe_name: str, soundbank_directory: Path, batch_size: int, step_count: int
) -> tuple[float, float]:
    """Return the clips per second of keras-sed, and of the peer with its faster input pipeline."""
    clip_count = batch_size * step_count
    recipe = recipes.load(recipe_name, {"batch_size": batch_size, "mixtures_per_epoch": clip_count})
    data = keras_sed.data.load(soundbank_directory, recipe=recipe)
    model = models.build(recipe, data.classes)
    model.compile(optimizer=FusedAdam())

    peer = _create_peer(model)
    optimizer = torch.optim.Adam(peer.parameters())
    front_end = LibrosaLogMel(recipe.features)
    sampler = ClipSampler(load_corpus([soundbank_directory]), recipe, training=True)
    rng = np.random.default_rng(0)

    def create_batch() -> list[torch.Tensor]:
        clips = [
            sampler.get_example(index, int(rng.integers(2**62))) for index in range(batch_size)
        ]
        examples = [
            (front_end(clip.signal), clip.targets.strong, clip.targets.mask) for clip in clips
        ]
        return [torch.from_numpy(np.stack(arrays)) for arrays in zip(*examples, strict=True)]

    def train_peer_epoch(*, prefetch: bool) -> None:
        with ThreadPoolExecutor(1) as pool:
            futures = [pool.submit(create_batch) for _ in range(step_count)] if prefetch else []
            for step in range(step_count):
                log_mels, strong, mask = futures[step].result() if prefetch else create_batch()
                optimizer.zero_grad()
                peer.compute_loss(log_mels, strong, mask).backward()
                optimizer.step()

    # Fill both pipelines' caches of decoded audio.
    for _ in range(_WARM_UP_CLIP_COUNT // clip_count + 1):
        for _ in data.train:
            create_batch()

    functions = [
        partial(model.fit, data.train, shuffle=False, verbose=0),
        partial(train_peer_epoch, prefetch=False),
        partial(train_peer_epoch, prefetch=True),
    ]
    duration, *peer_durations = time_interleaved(functions, round_count=2)
    return clip_count / duration, clip_count / min(peer_durations)


def _check_peer_equivalence(original: Network, sampler: ClipSampler, features: Features) -> None:
    """Exit unless the peer reproduces the log-mels, logits, loss and first-layer gradient."""
    model, peer = original.copy(), _create_peer(original)
    for layer in model.encoder.layers:
        if hasattr(layer, "dropout"):
            layer.dropout = 0.0
    for module in peer.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    clips = [sampler.get_example(index, 0) for index in range(4)]
    samples = np.stack([clip.signal for clip in clips])
    strong = np.stack([clip.targets.strong for clip in clips])
    mask = np.stack([clip.targets.mask for clip in clips])

    log_mels = LogMel(features)(samples).numpy()
    peer_log_mels = np.stack([LibrosaLogMel(features)(clip.signal) for clip in clips])
    has_no_silence = samples.all(axis=1)  # The front ends treat digital silence differently.

    logits = model(log_mels)["logits"].numpy()
    peer_logits = peer.eval()(torch.from_numpy(log_mels)).detach().numpy()

    with tf.GradientTape() as tape:
        outputs = model(log_mels, training=True)
        loss = model.compute_loss(log_mels, {"strong": strong, "mask": mask}, outputs)
    gradient = tape.gradient(loss, model.encoder.trainable_weights[0]).numpy()
    peer_loss = peer.train().compute_loss(*map(torch.from_numpy, (log_mels, strong, mask)))
    peer_loss.backward()
    peer_gradient = next(peer.parameters()).grad.permute(2, 3, 1, 0).numpy()

    pairs = {
        "log-mels": (log_mels[has_no_silence], peer_log_mels[has_no_silence]),
        "logits": (logits, peer_logits),
        "loss": (loss.numpy(), peer_loss.item()),
        "gradient of the first layer": (gradient, peer_gradient),
    }
    relative_errors = {
        name: np.abs(value - peer_value).max() / np.abs(peer_value).max()
        for name, (value, peer_value) in pairs.items()
    }
    if not max(relative_errors.values()) < _MAX_RELATIVE_ERROR:
        raise SystemExit(
            f"the PyTorch peer's relative errors must be below {_MAX_RELATIVE_ERROR}; "
            f"got {relative_errors}"
        )


def _time_inference(
    detector: Detector, peer: torch.nn.Module, samples: FloatArray, round_count: int
) -> list[float]:
    """Return the seconds that `detector` takes, and then those of each of `_PEER_MODES`."""
    config = detector.description
    features, front_end = config.front_end, LibrosaLogMel(config.front_end)

    def score_in_windows(batch_size: int) -> None:
        scorer = _PeerScorer(peer, front_end, batch_size)
        sizes = features, config.overlap_frames, config.short_window_frames
        list(score_blocks([samples], scorer, *sizes))  # type: ignore[arg-type]

    def score_whole_file() -> None:
        padding = -len(samples) % (8 * features.hop_samples)  # Both networks halve time 3 times.
        _PeerScorer(peer, front_end, batch_size=1)(np.pad(samples, (0, padding))[None])

    functions: list[Callable[[], object]] = [
        partial(detector.scores, samples, features.sample_rate),
        partial(score_in_windows, 1),
        partial(score_in_windows, 8),
        score_whole_file,
    ]
    torch.set_num_threads(1)
    with threadpool_limits(1), torch.inference_mode():
        return time_interleaved(functions, round_count)
