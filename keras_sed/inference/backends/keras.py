"""The Keras backend: scoring with a trained `.keras` model."""

import io
import json
import math
import os
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sed.inference.saving import ModelFiles
from keras_sed.inference.windowing import State, create_stateful_step
from keras_sed.models import custom_objects
from keras_sed.models.kernels import has_gpu
from keras_sed.models.layers.pooling import compute_tags
from keras_sed.models.layers.preprocessing import LogMel
from keras_sed.models.network import Network
from keras_sed.models.streaming import StreamingNetwork
from keras_sed.recipes import Features
from keras_sed.types import FloatArray

MODEL_FILENAME = "model.keras"
_LOG_MEL_BATCH_SIZE = 16


def enable_gpu_memory_growth() -> None:
    """Make TensorFlow allocate GPU memory on demand, so that processes can share a GPU.

    Does nothing if the user has configured GPU memory, or if the runtime is already initialized.
    """
    gpus = tf.config.list_physical_devices("GPU")
    is_configured = "TF_FORCE_GPU_ALLOW_GROWTH" in os.environ or any(
        tf.config.experimental.get_memory_growth(gpu) is not None
        or tf.config.get_logical_device_configuration(gpu)
        for gpu in gpus
    )
    if not is_configured:
        with suppress(RuntimeError):
            for gpu in gpus:
                tf.config.experimental.set_memory_growth(gpu, True)


def pickle_custom_objects(files: ModelFiles) -> bytes:
    """Serialize the user-defined classes that the saved network needs. Empty if it needs none."""
    objects_by_name = _find_custom_objects(files)
    return custom_objects.pickle_objects(objects_by_name) if objects_by_name else b""


def register_custom_objects(content: bytes) -> None:
    """Make the classes that `pickle_custom_objects` serialized available in this process."""
    if content:
        custom_objects.register_pickled_objects(content)


def _find_custom_objects(files: ModelFiles) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(files[MODEL_FILENAME])) as archive:
        config = json.loads(archive.read("config.json"))
    config.pop("compile_config", None)
    return custom_objects.find_custom_objects(config)


class KerasScorer:
    """A `Scorer` that runs a front end and a network, each traced once, in float32.

    Attributes:
        compute_outputs: The traced network, from a batch of log-mels to all of its outputs.
    """

    def __init__(self, features: Features, model: Network) -> None:
        self.front_end = LogMel(features)
        self.model = model
        model.disable_mixed_precision()
        # A CPU gains nothing from larger batches, and XLA recompiles the GRUs for each new size.
        self.batch_size = 16 if has_gpu() else 2
        self._compute_log_mels = tf.function(
            self.front_end.call, [tf.TensorSpec((None, features.clip_samples))], autograph=False
        )
        self.compute_outputs = tf.function(
            lambda log_mels: model(log_mels, training=False),
            [tf.TensorSpec((None, features.clip_frames, features.bands))],
            autograph=False,
        )
        self._run_short_windows = tf.function(
            lambda samples: model(self.front_end.call(samples), training=False),
            [tf.TensorSpec((None, None))],
            autograph=False,
        )
        streaming = StreamingNetwork(self.front_end, model)
        run_step = tf.function(streaming.__call__, autograph=False)
        self._run_steps = create_stateful_step(run_step, streaming.state_shapes, features)

    def __call__(self, windows: FloatArray) -> FloatArray:
        return self.run_windows(windows)["strong"].numpy()

    def compute_tags(self, window: FloatArray, frame_count: int) -> FloatArray:
        outputs = self.run_windows(window[None])
        frame_mask = (np.arange(outputs["strong"].shape[1]) < frame_count).astype(np.float32)
        return compute_tags(outputs, frame_mask[None, :, None])[0].numpy()

    def run_steps(self, samples: FloatArray, state: State) -> FloatArray:
        return self._run_steps(samples, state)

    def score_log_mels(self, log_mels: np.ndarray) -> FloatArray:
        """Return the frame scores of `log_mels`, which is `(clips, clip_frames, bands)`."""
        batches = np.array_split(log_mels, math.ceil(len(log_mels) / _LOG_MEL_BATCH_SIZE))
        return np.concatenate(
            [self.compute_outputs(batch.astype(np.float32))["strong"] for batch in batches]
        )

    def run_windows(self, windows: FloatArray) -> dict[str, tf.Tensor]:
        """Return all outputs of the network. Short windows of every length share one graph."""
        if windows.shape[1] < self.front_end.features.clip_samples:
            return self._run_short_windows(windows)
        return self.compute_outputs(self._compute_log_mels(windows))

    @classmethod
    def from_files(cls, features: Features, files: ModelFiles) -> "KerasScorer":
        """Load the network that `to_files` saved."""
        enable_gpu_memory_growth()
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, MODEL_FILENAME)
            path.write_bytes(files[MODEL_FILENAME])
            model = keras.saving.load_model(path, _find_custom_objects(files), compile=False)
        return cls(features, model)

    def to_files(self) -> ModelFiles:
        """Serialize the network as a `.keras` file."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, MODEL_FILENAME)
            self.model.save(path)
            return ModelFiles({MODEL_FILENAME: path.read_bytes()})
