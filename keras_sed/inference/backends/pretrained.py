"""A pretrained classifier, such as YAMNet or BirdNET, as a detector that needs no training.

The classifier gives one score for a window of a second or more. To locate a sound inside it, each
frame takes that score times a weight, which is 1 at the window's most salient frame and falls
towards the background level. A frame keeps the highest product of the windows that contain it, so
an event's peak is the classifier's own score.

The backend is causal, so files and streams give the same events in constant memory.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from keras_sed.audio.spectrum import compute_power_spectrogram
from keras_sed.errors import InputError
from keras_sed.inference.decoding import Bounds, Decoding
from keras_sed.inference.saving import DetectorConfig, ModelFiles
from keras_sed.inference.windowing import State, create_multi_step, score_clip_in_steps
from keras_sed.pretrained import PretrainedModel
from keras_sed.recipes import Features
from keras_sed.types import FloatArray

MODEL_FILE, CLASSES_FILE = "classifier.tflite", "classes.txt"

_EDGE = 0.02


class _Defaults(NamedTuple):
    """A classifier's threshold, the longest pause within an event, and `Bounds.peak_share`."""

    threshold: float
    gap_seconds: float
    peak_share: float


_GENERAL_DEFAULTS, _BIRDNET_DEFAULTS = _Defaults(0.15, 0.4, 0.15), _Defaults(0.1, 0.2, 0.5)

_HOP_SECONDS = 0.02
_STEPS_PER_WINDOW, _MAX_STEP_FRAMES = 4, 256
# A band's background is this quantile of its power over the last `_BACKGROUND_STEPS` steps.
_BACKGROUND_STEPS, _BACKGROUND_QUANTILE = 16, 0.2
_BAND_COUNT, _MIN_HZ, _MAX_HZ = 24, 100, 15_000
# Relative to the mean band, so that the empty bands above a codec's cutoff are not salient.
_MIN_BACKGROUND_RATIO = 1e-3
# The salience of stationary noise, and the limits of the range over which the weight falls to 0.
# The lower limit keeps the weights of a steady sound near 1.
_NOISE_SALIENCE_DB, _MIN_RANGE_DB, _MAX_RANGE_DB = 4, 4, 50
_SALIENCE_SMOOTHING_FRAMES = 3


class PretrainedScorer:
    """Computes frame scores for `classes`, which are any of the names in `model.class_names`."""

    batch_size = 1

    def __init__(self, features: Features, model: PretrainedModel, classes: Sequence[str]) -> None:
        self._features, self._model = features, model
        index_by_name = {name: index for index, name in enumerate(_list_classes(model))}
        self._class_indices = np.array([index_by_name[name] for name in classes])
        self._fft_window = np.hanning(features.frame_samples).astype(np.float32)
        max_hz = min(0.45 * features.sample_rate, _MAX_HZ)
        edges_hz = np.geomspace(_MIN_HZ, max_hz, _BAND_COUNT + 1)
        self._band_edges = np.unique(
            (edges_hz * features.fft_size / features.sample_rate).astype(int)
        )

    @classmethod
    def from_files(cls, description: DetectorConfig, files: ModelFiles) -> "PretrainedScorer":
        """Create the scorer of a result of `describe_classifier`."""
        features, class_names = description.front_end, files[CLASSES_FILE].decode().split("\n")
        model = PretrainedModel(files[MODEL_FILE], features.sample_rate, class_names)
        return cls(features, model, description.classes)

    def with_classes(self, classes: Sequence[str]) -> "PretrainedScorer":
        """Return a scorer of `classes` that shares this one's model."""
        return PretrainedScorer(self._features, self._model, classes)

    def __call__(self, windows: FloatArray) -> FloatArray:
        return np.stack(
            [score_clip_in_steps(window, self.run_steps, self._features) for window in windows]
        )

    def compute_tags(self, window: FloatArray, frame_count: int) -> FloatArray:
        tag_scores: FloatArray = self(window[None])[0, :frame_count].max(axis=0)
        return tag_scores

    def run_steps(self, samples: FloatArray, state: State) -> FloatArray:
        return create_multi_step(self._run_step, self._features)(samples, state)

    def _run_step(self, samples: FloatArray, state: State) -> FloatArray:
        """Score the window that ends with `samples`, and return the frames of its first step."""
        features, window_samples = self._features, self._model.window_samples
        step_frames = features.step_frames
        if not state:
            state["samples"] = np.zeros(window_samples, np.float32)
            power_shape = _BACKGROUND_STEPS * step_frames, len(self._band_edges) - 1
            state["power"] = np.zeros(power_shape, np.float32)
            scores_shape = _STEPS_PER_WINDOW * step_frames, len(self._class_indices)
            state["scores"] = np.zeros(scores_shape, np.float32)

        window = np.concatenate([state["samples"], samples])[-window_samples:]
        state["samples"] = window[: -sum(features.padding_samples)]  # The next step repeats those.
        state["power"] = np.concatenate(
            [state["power"][step_frames:], self._measure_bands(samples)]
        )
        window_scores = self._model.run_windows([window]).scores[0, self._class_indices]
        weights = _compute_weights(state["power"], len(state["scores"]))
        scores: FloatArray = np.maximum(
            state["scores"], np.outer(weights, window_scores.clip(0, 1))
        )
        state["scores"] = np.concatenate(
            [scores[step_frames:], np.zeros_like(scores[:step_frames])]
        )
        return scores[:step_frames]

    def _measure_bands(self, samples: FloatArray) -> FloatArray:
        """Return the power in logarithmic frequency bands, shaped `(frames, bands)`."""
        features, edges = self._features, self._band_edges
        power = compute_power_spectrogram(
            samples, self._fft_window, features.hop_samples, features.fft_size
        )
        return np.add.reduceat(power[:, : edges[-1]], edges[:-1], axis=1)


def describe_classifier(model: PretrainedModel) -> tuple[DetectorConfig, ModelFiles]:
    """Return the config and the files of a detector of all the classes of `model`."""
    if not model.class_count:
        raise InputError(
            f"{model.name} has embeddings but no classes, so it cannot detect: use it as "
            "pretrained (--pretrained) in train or search"
        )
    if not model.class_names:
        raise InputError(
            f"{model.name} does not name its classes: put a file labels.txt beside it, with one "
            f"line for each of its {model.class_count} classes"
        )
    classes, features = _list_classes(model), _create_features(model)
    defaults = _BIRDNET_DEFAULTS if model.is_birdnet else _GENERAL_DEFAULTS
    thresholds = (defaults.threshold,) * len(classes)
    gap_frames = round(defaults.gap_seconds / features.exact_hop_seconds)
    bounds = (Bounds(_EDGE, gap_frames, defaults.peak_share, interpolate=True),) * len(classes)
    description = DetectorConfig(
        runtime="pretrained",
        classes=classes,
        front_end=features,
        overlap_frames=0,
        decoding=Decoding(thresholds, smoothing_frames=1, bounds=bounds),
        recipe={"name": "pretrained classifier"},
        validation=None,
        versions={},
        tag_thresholds=thresholds,
        tag_f1={},
    )
    names_text = "\n".join(model.class_names)
    return description, ModelFiles({MODEL_FILE: model.content, CLASSES_FILE: names_text.encode()})


def select_classes(description: DetectorConfig, classes: Sequence[str]) -> DetectorConfig:
    """Return the config of a classifier that has score columns for `classes` only."""
    index_by_name = {name: index for index, name in enumerate(description.classes)}
    indices, decoding = [index_by_name[name] for name in classes], description.decoding
    thresholds = tuple(decoding.thresholds[index] for index in indices)
    bounds = tuple(decoding.bounds[index] for index in indices)
    return replace(
        description,
        classes=tuple(classes),
        decoding=replace(decoding, thresholds=thresholds, bounds=bounds),
        tag_thresholds=thresholds,
    )


def fit_edges(description: DetectorConfig) -> DetectorConfig:
    """Lower each class's edge to its threshold if that is lower, so that it takes effect."""
    decoding = description.decoding
    bounds = tuple(
        replace(class_bounds, edge=min(_EDGE, threshold))
        for class_bounds, threshold in zip(decoding.bounds, decoding.thresholds, strict=True)
    )
    return replace(description, decoding=replace(decoding, bounds=bounds))


def format_unsupported_error(participle: str) -> str:
    """Return the message for an operation that needs a trained model, such as `exported`."""
    return (
        f"a pretrained classifier cannot be {participle}. It runs as it is in detect, listen, "
        "review and evaluate, also on a device; set its thresholds with --threshold CLASS=X. To "
        "use it in a model of your own, run train DATA --pretrained yamnet|FILE"
    )


def _list_classes(model: PretrainedModel) -> tuple[str, ...]:
    """Return the class names, with the output's number after one that is empty or repeated."""
    counts = Counter(model.class_names)
    return tuple(
        name if name and counts[name] == 1 else f"{name} ({number})".strip()
        for number, name in enumerate(model.class_names, 1)
    )


def _create_features(model: PretrainedModel) -> Features:
    """Return the frame and step sizes. A window spans `_STEPS_PER_WINDOW` steps."""
    max_step_samples = model.window_samples // _STEPS_PER_WINDOW
    hop_samples = min(round(_HOP_SECONDS * model.sample_rate), max_step_samples // 2)
    step_frames = min(max_step_samples // hop_samples, _MAX_STEP_FRAMES)
    return Features(
        sample_rate=model.sample_rate,
        frame_seconds=2 * hop_samples / model.sample_rate,
        hop_seconds=hop_samples / model.sample_rate,
        fft_samples=0,
        mels=_BAND_COUNT,
        clip_frames=2 * _STEPS_PER_WINDOW * step_frames,
        style="running",
        look_ahead_frames=(_STEPS_PER_WINDOW - 1) * step_frames,
        step_frames=step_frames,
    )


def _compute_weights(power: FloatArray, frame_count: int) -> FloatArray:
    """Return a weight from 0 to 1 for each of the last `frame_count` frames of band `power`."""
    audio_power = power[power.any(axis=1)]  # Padding is not background.
    if not len(audio_power):
        return np.ones(frame_count, np.float32)
    rank = int(_BACKGROUND_QUANTILE * len(audio_power))
    background = np.partition(audio_power, rank, axis=0)[rank].astype(np.float64)
    background += _MIN_BACKGROUND_RATIO * background.mean() + np.finfo(np.float32).tiny
    salience_db = 10 * np.log10(1 + (power[-frame_count:] / background).mean(axis=1))
    salience_db = uniform_filter1d(salience_db, _SALIENCE_SMOOTHING_FRAMES, mode="nearest")
    peak_db = salience_db.max()
    range_db = np.clip(peak_db - _NOISE_SALIENCE_DB, _MIN_RANGE_DB, _MAX_RANGE_DB)
    weights: FloatArray = (1 - (peak_db - salience_db) / range_db).clip(0, 1).astype(np.float32)
    return weights
