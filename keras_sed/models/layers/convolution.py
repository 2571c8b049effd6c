"""Convolutional layers that equal Keras's, but train faster on a CPU and convert for devices.

Class names, constructor arguments and the attributes that hold layers are part of saved models.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sed.models.kernels import should_use_cpu_kernels


def create_convolution(filters: int, kernel_size: int, *, bias: bool = False) -> keras.layers.Layer:
    """Create a square convolution with `same` padding and He normal initialization."""
    return Convolution(
        filters, kernel_size, padding="same", use_bias=bias, kernel_initializer="he_normal"
    )


@keras.saving.register_keras_serializable("keras_sed")
class Convolution(keras.layers.Conv2D):
    """A `Conv2D` whose 1x1 kernel trains as a matmul, whose gradients oneDNN computes faster."""

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not training or self.kernel_size != (1, 1):
            return super().call(inputs)
        return self.apply_as_matmul(inputs)

    def apply_as_matmul(self, inputs: tf.Tensor) -> tf.Tensor:
        """Apply a 1x1 kernel as a matrix product."""
        rows = tf.reshape(inputs, (-1, inputs.shape[-1])) @ self.kernel[0, 0]
        outputs = tf.reshape(rows, (*keras.ops.shape(inputs)[:-1], self.filters))
        return outputs + self.bias if self.use_bias else outputs


@keras.saving.register_keras_serializable("keras_sed")
class BatchNorm(keras.layers.BatchNormalization):
    """Batch normalization of images, using TensorFlow's fused kernel."""

    def __init__(self, momentum: float = 0.9, epsilon: float = 2e-5, **kwargs: Any) -> None:
        super().__init__(momentum=momentum, epsilon=epsilon, **kwargs)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        is_training = bool(training) and self.trainable
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            inputs,
            self.gamma,
            self.beta,
            self.moving_mean,
            self.moving_variance,
            epsilon=self.epsilon,
            is_training=is_training,
            exponential_avg_factor=1 - self.momentum,
        )
        if is_training:
            self.moving_mean.assign(mean)
            self.moving_variance.assign(variance)
        return outputs


@keras.saving.register_keras_serializable("keras_sed")
class BatchNormReLU(BatchNorm):
    """`BatchNorm` followed by a ReLU."""

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return tf.nn.relu(super().call(inputs, training))


@keras.saving.register_keras_serializable("keras_sed")
class ViewsToChannels(keras.Operation):
    """Convert images `(batch, frames, 2 * bands, 1)` of two views to `(batch, frames, bands, 2)`.

    This is not a layer, because saved models refer to layers by index.
    """

    def call(self, image: tf.Tensor) -> tf.Tensor:
        if not should_use_cpu_kernels():
            return tf.concat(tf.split(image, 2, axis=2), -1)
        # TensorFlow concatenates single channels several times more slowly than it transposes.
        batch_size, frame_count, band_count, _ = keras.ops.shape(image)
        views = tf.reshape(image, (batch_size, frame_count, 2, band_count // 2))
        return tf.transpose(views, (0, 1, 3, 2))

    def compute_output_spec(self, image: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor((*image.shape[:2], image.shape[2] // 2, 2), image.dtype)


@keras.saving.register_keras_serializable("keras_sed")
class Repeat(keras.layers.Layer):
    """Nearest-neighbour upsampling of axes 1 and 2 of a 4D tensor.

    Keras 3.16's `UpSampling2D` converts to `TILE`, which neither XNNPACK nor Coral supports.

    Args:
        factors: How many times to repeat each element along axis 1 and along axis 2.
    """

    def __init__(self, factors: tuple[int, int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.factors = tuple(factors)
        self.supports_jit = False  # XLA has no gradient for this op.

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        size = self.compute_output_shape(keras.ops.shape(inputs))[1:3]
        outputs = tf.raw_ops.ResizeNearestNeighbor(images=inputs, size=size)
        outputs.set_shape(self.compute_output_shape(inputs.shape))  # TFLite has no EnsureShape.
        return outputs

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        sizes = [
            None if size is None else size * factor
            for size, factor in zip(shape[1:3], self.factors, strict=True)
        ]
        return (shape[0], *sizes, shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "factors": self.factors}


@keras.saving.register_keras_serializable("keras_sed")
class PooledGLU(keras.layers.Layer):
    """A gated linear unit on images: `average_pooling(dropout(linear(x) * sigmoid(x)))`.

    These are a few operations per element of a large feature map, so on a CPU they are limited by
    memory bandwidth and by random number generation. There, XLA fuses them into one forward and one
    backward pass, and the dropout mask is a hash that both passes compute and neither stores.

    Args:
        pool: The pool size in frames and bands. It must be square, or one frame high.
        dropout: The dropout rate.
    """

    def __init__(self, pool: tuple[int, int], dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False  # It compiles itself. The rest of a model is faster without XLA.
        self.pool = tuple(pool)
        self.dropout = dropout
        self.seeds = keras.random.SeedGenerator()

    def build(self, shape: tuple[int | None, ...]) -> None:
        self.linear = Convolution(shape[-1], 1, dtype=self.dtype_policy)
        self.linear.build(shape)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        rate = self.dropout if training else 0.0
        if should_use_cpu_kernels():
            seed = keras.random.randint((), 0, 2**31 - 1, seed=self.seeds) if rate else 0
            linear = self.linear.apply_as_matmul(inputs)
            gate, linear = tf.cast(inputs, tf.float32), tf.cast(linear, tf.float32)
            outputs = _apply_fused_glu(gate, linear, tf.cast(seed, tf.uint32), self.pool, rate)
            outputs = tf.cast(outputs, inputs.dtype)
            return tf.ensure_shape(outputs, self.compute_output_shape(inputs.shape))
        x = self.linear(inputs, training=training) * tf.sigmoid(inputs)
        if rate:
            x = keras.random.dropout(x, rate, seed=self.seeds)
        return self._apply_average_pooling(x)

    def _apply_average_pooling(self, x: tf.Tensor) -> tf.Tensor:
        """Pool by a depthwise convolution, because XNNPACK has no int8 average pooling."""
        batch_size, frame_count, band_count, channels = keras.ops.shape(x)
        pool_frames, pool_bands = self.pool
        if pool_frames != pool_bands:
            # Only oneDNN supports unequal strides, so each pooling window gets its own row.
            x = tf.reshape(x, (batch_size, -1, pool_bands, channels))
        kernel = tf.constant(np.full((*self.pool, channels, 1), 1 / np.prod(self.pool)), x.dtype)
        means = tf.raw_ops.DepthwiseConv2dNative(
            input=x, filter=kernel, strides=(1, pool_frames, pool_frames, 1), padding="VALID"
        )
        shape = (batch_size, frame_count // pool_frames, band_count // pool_bands, channels)
        return tf.reshape(means, shape)

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        sizes = [
            None if size is None else size // pool_size
            for size, pool_size in zip(shape[1:3], self.pool, strict=True)
        ]
        return (shape[0], *sizes, shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pool": self.pool, "dropout": self.dropout}


def _apply_fused_glu(
    gate: tf.Tensor, linear: tf.Tensor, seed: tf.Tensor, pool: tuple[int, ...], rate: float
) -> tf.Tensor:
    """Compute `PooledGLU` by XLA, with a custom gradient.

    The functions below take tensors shaped `(rows, pool_frames, columns, pool_bands, channels)`.
    """
    batch_size, frame_count, band_count, channels = keras.ops.shape(gate)
    pool_frames, pool_bands = pool

    @tf.custom_gradient
    def apply_glu(gate: tf.Tensor, linear: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        outputs = _compute_glu_outputs(tf.stop_gradient(gate), tf.stop_gradient(linear), seed, rate)
        return outputs, lambda upstream: _compute_glu_gradients(gate, linear, seed, rate, upstream)

    column_count = band_count // pool_bands
    windowed_shape = (-1, pool_frames, column_count, pool_bands, channels)
    outputs = apply_glu(tf.reshape(gate, windowed_shape), tf.reshape(linear, windowed_shape))
    return tf.reshape(outputs, (batch_size, frame_count // pool_frames, column_count, channels))


def _compute_element_weights(x: tf.Tensor, seed: tf.Tensor, rate: float) -> tf.Tensor:
    """Return the factor by which dropout and average pooling multiply each element of `x`."""
    weight = tf.fill(tf.shape(x), 1 / (x.shape[1] * x.shape[3] * (1 - rate)))
    if not rate:
        return weight
    bits = tf.cast(tf.reshape(tf.range(tf.size(x)), tf.shape(x)), tf.uint32) + seed
    # MurmurHash3's finalizer, without its last shift, which changes only the low bits.
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ tf.bitwise.right_shift(bits, shift)) * tf.constant(factor, tf.uint32)
    return tf.where(bits >= tf.constant(int(rate * 2**32), tf.uint32), weight, 0.0)


@tf.function(jit_compile=True, autograph=False)
def _compute_glu_outputs(
    gate: tf.Tensor, linear: tf.Tensor, seed: tf.Tensor, rate: float
) -> tf.Tensor:
    # Here and below, no sigmoid is used twice: XLA would then store it, in a pass of its own.
    linear *= _compute_element_weights(gate, seed, rate)
    window_indices = np.ndindex(gate.shape[1], gate.shape[3])
    return sum(linear[:, i, :, j] * tf.sigmoid(gate[:, i, :, j]) for i, j in window_indices)


@tf.function(jit_compile=True, autograph=False)
def _compute_glu_gradients(
    gate: tf.Tensor, linear: tf.Tensor, seed: tf.Tensor, rate: float, upstream: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the gradients with respect to `gate` and `linear`."""
    weights = _compute_element_weights(gate, seed, rate)
    linear_gradient = upstream[:, None, :, None] * weights * tf.sigmoid(gate)
    return linear_gradient * linear * tf.sigmoid(-gate), linear_gradient
