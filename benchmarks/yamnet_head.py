"""The speed peer that a deployer would start from: YAMNet at its usual step, with a dense head."""

from pathlib import Path

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from torch import nn

from keras_sed.types import FloatArray

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 15_600
STEP_SAMPLES = 7_800  # Between YAMNet's windows.
HOP_SAMPLES = 320  # Between frames of targets and scores.


class YAMNetEmbedder:
    """YAMNet's TFLite graph, truncated after the MEAN op that outputs the embedding."""

    def __init__(self, model_path: Path) -> None:
        model = flatbuffer_utils.read_model(str(model_path))
        graph = model.subgraphs[0]
        opcodes = [model.operatorCodes[op.opcodeIndex].builtinCode for op in graph.operators]
        graph.operators = graph.operators[: opcodes.index(schema.BuiltinOperator.MEAN) + 1]
        graph.outputs = graph.operators[-1].outputs
        content = bytes(flatbuffer_utils.convert_object_to_bytearray(model))
        self._interpreter = Interpreter(model_content=content, num_threads=1)
        self._interpreter.allocate_tensors()
        self._input_index, self._output_index = graph.inputs[0], graph.outputs[0]
        self._scale, self._zero_point = self._interpreter.get_output_details()[0]["quantization"]

    def embed_window(self, window: FloatArray) -> np.ndarray:
        """Return the quantised embedding of `WINDOW_SAMPLES` samples."""
        self._interpreter.set_tensor(self._input_index, window)
        self._interpreter.invoke()
        return self._interpreter.get_tensor(self._output_index).ravel()

    def embed_audio(self, samples: FloatArray) -> FloatArray:
        """Return float embeddings `(steps, 1024)`, from a window centred on each step."""
        padded = np.pad(samples, (STEP_SAMPLES // 2, WINDOW_SAMPLES))
        embeddings = [
            self.embed_window(padded[start : start + WINDOW_SAMPLES])
            for start in range(0, len(samples), STEP_SAMPLES)
        ]
        return (np.array(embeddings, np.float32) - self._zero_point) * self._scale


class YAMNetHead:
    """A two-layer classifier on frozen YAMNet embeddings."""

    hop_seconds = HOP_SAMPLES / SAMPLE_RATE

    def __init__(self, class_count: int, model_path: Path) -> None:
        self._embedder = YAMNetEmbedder(model_path)
        self.head = nn.Sequential(nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, class_count))

    @torch.inference_mode()
    def compute_scores(self, samples: FloatArray) -> FloatArray:
        """Return probabilities `(frames, classes)` for mono `samples` at `SAMPLE_RATE`.

        They are interpolated linearly, so that an event's boundary can fall between two windows.
        """
        embeddings = torch.from_numpy(self._embedder.embed_audio(samples))
        step_scores = self.head(embeddings).sigmoid().numpy()
        frame_centres = (np.arange(len(samples) // HOP_SAMPLES) + 0.5) * HOP_SAMPLES
        step_positions = frame_centres / STEP_SAMPLES - 0.5
        frame_scores = [
            np.interp(step_positions, np.arange(len(step_scores)), class_scores)
            for class_scores in step_scores.T
        ]
        return np.stack(frame_scores, 1, dtype=np.float32)
