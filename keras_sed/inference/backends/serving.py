"""The backend for a TF Serving export, whether a server or this process runs the SavedModel."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from keras_sed.audio.formats import encode_wav
from keras_sed.errors import InputError
from keras_sed.inference import saving
from keras_sed.inference.saving import DetectorConfig, ModelFiles
from keras_sed.inference.windowing import State, create_multi_step
from keras_sed.recipes import Features
from keras_sed.types import FloatArray

STATUS_OK = "ok"

# Calls a signature by name on a batch of each input, and returns its outputs. Strings are bytes.
PredictFunction: TypeAlias = Callable[[str, Mapping[str, Sequence[bytes | int]]], Mapping[str, Any]]


def fetch_model(predict: PredictFunction, source: object) -> tuple[DetectorConfig, ModelFiles]:
    """Fetch the config and files that a SavedModel embeds. `source` names it in errors."""
    outputs = predict("detector", {"ask": [0]})
    description, checksums = saving.parse_config(outputs["detector"][0], source)
    return description, ModelFiles({name: outputs[get_output_name(name)][0] for name in checksums})


def get_output_name(file_name: str) -> str:
    """Return the output of the `detector` signature that holds a model file's contents."""
    return f"{Path(file_name).stem}_bytes"  # The REST API encodes outputs with this suffix.


class ServingScorer:
    """A `Scorer` that calls the signatures that `keras_sed.export.saved_model` defines."""

    batch_size = 8

    def __init__(self, features: Features, predict: PredictFunction) -> None:
        self._features = features
        self._predict = predict

    def __call__(self, windows: FloatArray) -> FloatArray:
        outputs = self._call_signature("serving_default", list(windows))
        frame_count = windows.shape[1] // self._features.hop_samples
        return np.asarray(outputs["scores"], np.float32)[:, :frame_count]

    def compute_tags(self, window: FloatArray, frame_count: int) -> FloatArray:
        # The longest prefix in which the server counts `frame_count` complete hops.
        samples = window[: (frame_count + 1) * self._features.hop_samples - 1]
        outputs = self._call_signature("serving_default", [samples])
        return np.asarray(outputs["tags"][0], np.float32)

    def run_steps(self, samples: FloatArray, state: State) -> FloatArray:
        return create_multi_step(self._run_step, self._features)(samples, state)

    def _run_step(self, samples: FloatArray, state: State) -> FloatArray:
        state_bytes = state["packed"].tobytes() if state else b""
        outputs = self._call_signature("step", [samples], state_bytes=[state_bytes])
        state["packed"] = np.frombuffer(outputs["next_state_bytes"][0], np.uint8)
        return np.asarray(outputs["scores"][0], np.float32)

    def _call_signature(
        self, signature_name: str, clips: list[FloatArray], **other_inputs: list[bytes]
    ) -> Mapping[str, Any]:
        """Send `clips` as float WAV files, which are lossless and much faster than JSON numbers."""
        wav_files = [encode_wav(samples, self._features.sample_rate) for samples in clips]
        outputs = self._predict(signature_name, {"wav": wav_files, **other_inputs})
        for status in outputs["status"]:
            if status.decode() != STATUS_OK:
                raise InputError(f"the model gave no scores: {status.decode()}")
        return outputs
