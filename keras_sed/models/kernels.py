"""Selection of TensorFlow kernels: the fastest for the device, or portable ones for an export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias

import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled as is_onednn_enabled

PortableRuntime: TypeAlias = Literal["serving", "tflite"]

_PORTABLE_RUNTIME: ContextVar[PortableRuntime | None] = ContextVar("runtime", default=None)


def has_gpu() -> bool:
    """Return whether TensorFlow has a visible GPU."""
    return bool(tf.config.get_visible_devices("GPU"))


@contextmanager
def use_portable_ops(runtime: PortableRuntime = "serving") -> Iterator[None]:
    """Make layers that are called or traced in this context use only ops that `runtime` has.

    This is a context because a functional model passes no custom arguments to its layers.
    """
    token = _PORTABLE_RUNTIME.set(runtime)
    try:
        yield
    finally:
        _PORTABLE_RUNTIME.reset(token)


def is_portable() -> bool:
    """Return whether the caller is inside `use_portable_ops`."""
    return get_portable_runtime() is not None


def get_portable_runtime() -> PortableRuntime | None:
    """Return the `runtime` of the enclosing `use_portable_ops`, if there is one."""
    return _PORTABLE_RUNTIME.get()


def should_use_cpu_kernels() -> bool:
    """Return whether to use the implementations that are optimized for TensorFlow on a CPU."""
    return not (is_portable() or has_gpu())


def call_with_padded_batch(function: Callable[[tf.Tensor], Any], batch: tf.Tensor) -> Any:
    """Return `function(batch)`, padding a batch of one example to two where that is faster.

    For a batch of one, TensorFlow 2.22 fixes the memory layout of a convolution's weights. On AVX2,
    only oneDNN's reference kernel accepts that layout, and it is hundreds of times slower.
    """
    may_be_single = tf.is_tensor(batch) and batch.shape[0] in (None, 1)
    if not (may_be_single and is_onednn_enabled() and should_use_cpu_kernels()):
        return function(batch)
    batch_size = tf.shape(batch)[0]
    outputs = function(tf.repeat(batch, tf.where(batch_size == 1, 2, 1), axis=0))
    return tf.nest.map_structure(lambda output: output[:batch_size], outputs)
