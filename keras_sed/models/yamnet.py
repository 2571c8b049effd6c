"""Google's YAMNet (Apache-2.0): its convolutions as a frozen Keras backbone."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from keras_sed.errors import InputError
from keras_sed.pretrained.yamnet import FILENAME, SHA256, URL
from keras_sed.types import FloatArray

# The stride and filters of each depthwise-separable block, after the first convolution.
_SEPARABLE_BLOCKS = (
    *((1, 64), (2, 128), (1, 128), (2, 256), (1, 256), (2, 512)),
    *[(1, 512)] * 5,
    *((2, 1024), (1, 1024)),
)
_CONVOLUTION_OPS = (schema.BuiltinOperator.CONV_2D, schema.BuiltinOperator.DEPTHWISE_CONV_2D)


# The names `Hearing` and `convolutions` are part of the weight paths in saved models.
class Hearing(keras.layers.Layer):
    """The YAMNet backbone: its frozen convolutions, on log-mel images of any length.

    It returns one feature map per tap, averaged over frequency. `strides` holds their time strides.

    Args:
        taps: The convolutions whose outputs are returned, numbered from 1.
        run_probability: The probability that a training batch runs the convolutions. The other
            batches get zeros.
    """

    def __init__(self, taps: Sequence[int], run_probability: float = 1.0) -> None:
        super().__init__()
        self._taps = sorted(set(taps))
        self._run_probability = run_probability
        options = {"padding": "same", "activation": "relu6", "trainable": False}
        layers = [keras.layers.Conv2D(32, 3, 2, **options)]
        for stride, filters in _SEPARABLE_BLOCKS:
            layers.append(keras.layers.DepthwiseConv2D(3, stride, **options))
            layers.append(keras.layers.Conv2D(filters, 1, **options))
        self.convolutions = layers[: self._taps[-1]]
        self.strides = [math.prod(layer.strides[0] for layer in layers[:tap]) for tap in self._taps]

    def build(self, shape: tuple[int | None, ...]) -> None:
        self._channel_counts = []
        for number, convolution in enumerate(self.convolutions, 1):
            convolution.build(shape)
            shape = convolution.compute_output_shape(shape)
            if number in self._taps:
                self._channel_counts.append(shape[-1])

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> list[tuple[int | None, ...]]:
        batch_size, frame_count = shape[:2]
        return [
            (batch_size, None if frame_count is None else frame_count // stride, 1, channel_count)
            for stride, channel_count in zip(self.strides, self._channel_counts, strict=True)
        ]

    def call(self, image: tf.Tensor, training: bool | None = None) -> list[tf.Tensor]:
        def compute_features() -> list[tf.Tensor]:
            activations = [image]
            for convolution in self.convolutions:
                activations.append(convolution(activations[-1]))
            return [tf.reduce_mean(activations[tap], 2, keepdims=True) for tap in self._taps]

        def create_zeros() -> list[tf.Tensor]:
            shapes = self.compute_output_shape((tf.shape(image)[0], image.shape[1]))
            return [tf.zeros(shape, image.dtype) for shape in shapes]

        if not training:
            return compute_features()
        should_run = tf.random.uniform(()) < self._run_probability
        feature_maps = tf.nest.flatten(tf.cond(should_run, compute_features, create_zeros))
        return [tf.stop_gradient(feature_map) for feature_map in feature_maps]

    def load_pretrained_weights(self, path: Path) -> None:
        """Verify the hash of YAMNet's file at `path`, and load its weights as floats."""
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != SHA256:
            raise InputError(
                f"{path} is not the {FILENAME} with SHA-256 {SHA256}. Download it from {URL}"
            )
        for layer, weights in zip(self.convolutions, _read_weights(content), strict=False):
            layer.set_weights(weights)


def _read_weights(content: bytes) -> Iterator[list[FloatArray]]:
    """Yield the kernel and bias of each convolution in an int8 `.tflite` file."""
    model = schema.Model.GetRootAs(content)
    graph = model.Subgraphs(0)

    def dequantize_tensor(index: int, dtype: type, channel_axis: int) -> FloatArray:
        tensor = graph.Tensors(index)
        values = model.Buffers(tensor.Buffer()).DataAsNumpy().view(dtype)
        channels_last = np.moveaxis(values.reshape(tensor.ShapeAsNumpy()), channel_axis, -1)
        return np.moveaxis(channels_last * tensor.Quantization().ScaleAsNumpy(), -1, channel_axis)

    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        if model.OperatorCodes(operator.OpcodeIndex()).DeprecatedBuiltinCode() in _CONVOLUTION_OPS:
            _, kernel_index, bias_index = operator.InputsAsNumpy()
            channel_axis = graph.Tensors(kernel_index).Quantization().QuantizedDimension()
            kernel = dequantize_tensor(kernel_index, np.int8, channel_axis)
            # TFLite puts a kernel's output channels first, and Keras last.
            yield [np.moveaxis(kernel, 0, -1), dequantize_tensor(bias_index, np.int32, 0)]
