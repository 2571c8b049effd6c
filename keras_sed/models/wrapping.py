"""`from_keras`: a `Network` around a plain Keras model from log-mels to frame logits."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_sed.errors import InputError
from keras_sed.models.layers.convolution import Repeat, ViewsToChannels
from keras_sed.models.network import Network
from keras_sed.recipes import Features

Shape: TypeAlias = tuple[int | None, ...]

_INPUT_SHAPES = "(frames, bands), (frames, bands, 1) or (frames, mels, 2)"
_OUTPUT_NAMES = ("logits", "attention")
# A model with a free time axis is probed with the first of these lengths that its stride divides.
_PROBE_FRAME_COUNTS = (64, 120, 256, 448, 1440)
# Candidates for the number of output steps that a length must be a multiple of, as in a U-Net.
_PROBE_STEP_MULTIPLES = (1, 2, 3, 4, 5, 8, 16, 32, 64)
_ACTIVATION_BY_OP = {"Sigmoid": "sigmoid", "Softmax": "softmax", "Relu": "ReLU"}
# These ops only rearrange the values of their first input.
LAYOUT_OPS = frozenset({
    "BroadcastTo", "Cast", "ConcatV2", "EnsureShape", "ExpandDims", "GatherV2", "Identity", "Pack",
    "Reshape", "ResizeNearestNeighbor", "Squeeze", "StridedSlice", "Tile", "Transpose",
})  # fmt: skip


class _Layout(NamedTuple):
    """The shapes of a plain model's input and outputs.

    Attributes:
        input_shape: The shape of one example. Its first axis is None if any length is accepted.
        stride: The number of input frames per output step.
        frame_multiple: The number of input frames must be a multiple of this.
        num_classes: The length of the outputs' last axis.
        output_count: 1 for logits, or 2 for logits and attention.
    """

    input_shape: Shape
    stride: int
    frame_multiple: int
    num_classes: int
    output_count: int


def from_keras(
    model: keras.Model,
    *,
    input_shape: Sequence[int | None] | None = None,
    edge_weight: float = 0.0,
) -> Network:
    """Wrap a plain Keras model as a `Network`, with keras-sed's loss, calibration and exports.

    The network shares the weights of `model`, so its `fit` trains `model`.

    Args:
        model: A Sequential, Functional or subclassed model. It takes log-mels `(batch, frames,
            bands)`, optionally with a channel axis of 1; or the two views of the default features
            as channels, `(batch, frames, mels, 2)`. `frames` may be fixed or None. It returns
            logits `(batch, frames / stride, classes)` for any whole `stride`, or a dictionary of
            those `logits` and of `attention` logits, which weight the frames in clip tags.
        input_shape: The shape of one example, such as `(None, 128)`. It is required only if
            `model` has no `keras.Input` and has not been called.
        edge_weight: The extra loss weight of the frames near an onset or offset.

    Returns:
        The network, not compiled. If `model` is already a `Network`, it is returned unchanged.

    Raises:
        InputError: If the input or output shape does not fit, `model` ends in a sigmoid, softmax
            or ReLU, or it cannot be saved without storing code.

    Example:
        ```python
        model = keras.Sequential(
            [
                keras.Input((None, data.recipe.features.bands)),
                keras.layers.Conv1D(64, 5, padding="same", activation="relu"),
                keras.layers.LSTM(64, return_sequences=True),
                keras.layers.Dense(len(data.classes)),
            ]
        )
        network = keras_sed.models.from_keras(model)
        network.compile(optimizer="adam")
        network.fit(data.train, validation_data=data.validation, epochs=10, shuffle=False)
        detector = keras_sed.calibrate(network, data)
        ```
    """
    if isinstance(model, Network):
        return model
    if not isinstance(model, keras.Model):
        raise InputError(f"`model` must be a keras.Model instance; got {model!r:.80}")
    if not 0 <= edge_weight < math.inf:
        raise InputError(f"`edge_weight` must be finite and at least 0; got {edge_weight}")
    layout = _infer_layout(model, input_shape)
    _check_final_activation(model, layout)
    network = WrappedModel(model, **layout._asdict(), edge_weight=edge_weight, name=model.name)
    _check_serialization(network)
    return network


@keras.saving.register_keras_serializable("keras_sed")
class WrappedModel(Network):
    """The network that `from_keras` returns.

    Its encoder is the whole of `model`, which a TFLite export splits into int8 and float stages.
    Its head repeats each output step for `stride` frames. `layout` has the fields of `_Layout`.
    """

    def __init__(self, model: keras.Model, *, edge_weight: float, name: str, **layout: Any) -> None:
        adapter = ModelAdapter(model, _Layout(**layout))
        _, band_count, *channel_counts = adapter.layout.input_shape
        image = keras.Input((None, band_count * math.prod(channel_counts), 1))
        step_logits = adapter(image)
        head_inputs = [keras.Input(logits.shape[1:]) for logits in step_logits]
        stride = adapter.layout.stride
        head_outputs = {
            output_name: Repeat((stride, 1))(logits) if stride > 1 else logits
            for output_name, logits in zip(_OUTPUT_NAMES, head_inputs, strict=False)
        }
        super().__init__(
            keras.Model(image, step_logits),
            keras.Model(head_inputs, head_outputs),
            frame_multiple=adapter.layout.frame_multiple,
            edge_weight=edge_weight,
            name=name,
        )

    @property
    def model(self) -> keras.Model:
        """The plain Keras model."""
        return self.encoder.layers[-1].model

    @property
    def model_input_shape(self) -> Shape:
        """The shape of one example of the plain model."""
        return self.encoder.layers[-1].layout.input_shape

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Print the summary of the plain model, which has all of the trainable weights."""
        self.model.summary(*args, **kwargs)

    def check_features(self, features: Features, recipe_name: str | None = None) -> None:
        if self.model_input_shape[2:] == (2,) and not features.has_two_views:
            raise InputError(
                f"the model takes two channels, which need the style 'level', but the recipe "
                f"{recipe_name or 'given'} has the style {features.style!r}. Use the recipe "
                "compact, or a model with one channel"
            )
        super().check_features(features, recipe_name)


class ModelAdapter(keras.Layer):
    """Apply a plain model to images `(batch, frames, bands, 1)`.

    It returns a list of outputs `(batch, steps, 1, classes)`. A model with a fixed time axis is
    applied to each consecutive segment of that length.
    """

    def __init__(self, model: keras.Model, layout: _Layout) -> None:
        super().__init__(name="adapter", dtype="float32")
        self.model = model
        # Keras would replace a tuple that is assigned as an attribute by its own tracked type.
        self.__dict__["layout"] = layout._replace(input_shape=tuple(layout.input_shape))
        model(_create_probe(self.layout))  # A deserialized subclass creates its weights here.
        self.built = True

    @property
    def layers(self) -> list[keras.Layer]:
        return [self.model]

    def call(self, image: tf.Tensor, training: bool | None = None) -> list[tf.Tensor]:
        batch_size, frame_count = keras.ops.shape(image)[:2]
        fixed_frames, _, *channel_counts = self.layout.input_shape
        if fixed_frames:
            image = tf.reshape(image, (-1, fixed_frames, *image.shape[2:]))
        if channel_counts == [2]:
            image = ViewsToChannels()(image)
        outputs = self.model(image if channel_counts else tf.squeeze(image, 3), training=training)
        shape = (batch_size, frame_count // self.layout.stride, 1, self.layout.num_classes)
        return [tf.reshape(tf.cast(x, tf.float32), shape) for x in _list_outputs(outputs)]

    def compute_output_shape(self, shape: Shape) -> list[Shape]:
        step_count = None if shape[1] is None else shape[1] // self.layout.stride
        return [(shape[0], step_count, 1, self.layout.num_classes)] * self.layout.output_count


def _infer_layout(model: keras.Model, given_shape: Sequence[int | None] | None) -> _Layout:
    """Return the layout of `model`, from its input shape and from calls on zeros."""
    declared_shape = _get_declared_shape(model)
    if given_shape is None and declared_shape is None:
        # The length that a subclass was first called with may or may not be required.
        called_shape = _get_called_shape(model)
        _check_input_shape(called_shape)
        with suppress(InputError):
            return _probe_free_layout(model, (None, *called_shape[1:]))
        declared_shape = called_shape
    input_shape = tuple(declared_shape or () if given_shape is None else given_shape)
    _check_input_shape(input_shape)
    if isinstance(model, keras.Sequential) and not model.built:
        model.build((None, *input_shape))
    if input_shape[0] is None:
        return _probe_free_layout(model, input_shape)

    frame_count = input_shape[0]
    step_count, num_classes, output_count = _probe_outputs(model, input_shape, frame_count)
    if frame_count % step_count:
        raise _create_stride_error(frame_count, step_count)
    return _Layout(input_shape, frame_count // step_count, frame_count, num_classes, output_count)


def _get_declared_shape(model: keras.Model) -> Shape | None:
    """Return the shape of the model's `keras.Input` without the batch axis, if it has one."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return None
    if len(inputs) > 1:
        raise InputError(f"`model` must have one input, the log-mels; got {len(inputs)}")
    return tuple(inputs[0].shape[1:])


def _get_called_shape(model: keras.Model) -> Shape:
    """Return the input shape that a subclassed model was built with, without the batch axis."""
    batch_shape = (model.get_build_config() or {}).get("input_shape")
    if not isinstance(batch_shape, list | tuple):
        raise InputError(
            "`model` has no keras.Input and has not been called, so its input shape is unknown. "
            "Use keras_sed.models.from_keras(model, input_shape=(None, bands)), where bands is "
            "data.recipe.features.bands"
        )
    return tuple(batch_shape[1:])


def _check_input_shape(shape: Shape) -> None:
    sizes = shape[1:] if shape and shape[0] is None else shape
    has_valid_sizes = all(isinstance(size, int) and size > 0 for size in sizes)
    if len(shape) < 2 or shape[2:] not in ((), (1,), (2,)) or not has_valid_sizes:
        raise InputError(
            f"`model` must take log-mels shaped {_INPUT_SHAPES} after the batch axis, where only "
            f"frames may be None; got {shape}"
        )


def _probe_free_layout(model: keras.Model, input_shape: Shape) -> _Layout:
    """Find the stride and the frame multiple of a model that takes any number of frames."""
    errors: list[InputError] = []
    for frame_count in _PROBE_FRAME_COUNTS:
        try:
            step_count, num_classes, output_count = _probe_outputs(model, input_shape, frame_count)
        except _CallError as error:
            errors.append(error)
            continue
        stride, remainder = divmod(frame_count, step_count)
        for step_multiple in () if remainder else _PROBE_STEP_MULTIPLES:
            longer_count = frame_count + stride * step_multiple
            with suppress(_CallError):
                if stride * _probe_outputs(model, input_shape, longer_count)[0] == longer_count:
                    frame_multiple = stride * step_multiple
                    return _Layout(input_shape, stride, frame_multiple, num_classes, output_count)
        errors.append(_create_stride_error(frame_count, step_count))
    raise errors[0]


class _CallError(InputError):
    """The plain model raised an exception for a probe input."""


def _probe_outputs(model: keras.Model, input_shape: Shape, frame_count: int) -> tuple[int, ...]:
    """Return the numbers of steps, classes and outputs of `model` for `frame_count` frames."""
    batch_shape = (2, frame_count, *input_shape[1:])
    try:
        result = model(tf.zeros(batch_shape), training=False)
    except Exception as error:  # The user's code can raise any type.
        raise _CallError(f"`model` fails on log-mels shaped {batch_shape}: {error}") from error
    outputs = _list_outputs(result)
    shapes = [tuple(output.shape) for output in outputs]
    shape = shapes[0]
    has_time_axis = len(shape) >= 3 and shape[0] == 2 and shape[1] > 1
    if not has_time_axis or shape[2:-1] not in ((), (1,)) or len(set(shapes)) > 1:
        raise InputError(
            f"`model` must return frame logits shaped (batch, steps, classes); got "
            f"{' and '.join(map(str, shapes))} for log-mels shaped {batch_shape}. Keep the time "
            "axis (return_sequences=True, no global pooling), and pool or flatten the bands"
        )
    return shape[1], shape[-1], len(outputs)


def _list_outputs(outputs: Any) -> list[tf.Tensor]:
    """Return a plain model's logits, followed by its attention logits if it has them."""
    if isinstance(outputs, Mapping):
        if "logits" in outputs and outputs.keys() <= set(_OUTPUT_NAMES):
            return [outputs[name] for name in _OUTPUT_NAMES if name in outputs]
    elif len(tf.nest.flatten(outputs)) == 1:
        return tf.nest.flatten(outputs)
    received = list(outputs) if isinstance(outputs, Mapping) else f"{len(outputs)} outputs"
    raise InputError(
        "`model` must return one tensor of logits, or a dictionary of `logits` and `attention`; "
        f"got {received}"
    )


def _create_stride_error(frame_count: int, step_count: int) -> InputError:
    return InputError(
        f"`model` must return one step for every `stride` frames, but returns {step_count} steps "
        f"for {frame_count} frames. Use padding='same' along the time axis, which is axis 1, and "
        "an input length that its strides and pool sizes divide"
    )


def _create_probe(layout: _Layout) -> tf.Tensor:
    """Return a batch of zeros that the plain model accepts."""
    fixed_frames, *frame_shape = layout.input_shape
    multiple_count = math.ceil(_PROBE_FRAME_COUNTS[0] / layout.frame_multiple)
    return tf.zeros((2, fixed_frames or multiple_count * layout.frame_multiple, *frame_shape))


def _check_final_activation(model: keras.Model, layout: _Layout) -> None:
    """Raise `InputError` if the last arithmetic op of `model` is an activation function.

    This reads the traced graph, which also shows the ops of a subclass or a custom layer.
    """
    graph_function = tf.function(lambda x: _list_outputs(model(x, training=False))[0])
    operation = graph_function.get_concrete_function(_create_probe(layout)).outputs[0].op
    while operation.type in LAYOUT_OPS:
        operation = operation.inputs[0].op
    if activation := _ACTIVATION_BY_OP.get(operation.type):
        raise InputError(
            f"`model` must return logits, but it ends in a {activation}. Remove that activation: "
            "the network applies the sigmoid itself, and computes its loss from the logits"
        )


def _check_serialization(network: WrappedModel) -> None:
    """Raise `InputError` now, and not after training, if a saved copy would differ."""
    remedy = (
        "Give each custom layer and model a get_config() that returns its constructor's arguments"
    )
    try:
        copy = network.copy()
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError, NotImplementedError, OSError) as error:
        cause = str(error).rpartition("Exception encountered: ")[2].strip().partition("\n\n")[0]
        raise InputError(
            f"`model` cannot be rebuilt from its config. {remedy}. Keras reports: "
            + textwrap.shorten(cause, 300)
        ) from error
    shape = _create_probe(network.encoder.layers[-1].layout).shape
    inputs = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    expected, actual = (
        np.asarray(_list_outputs(candidate.model(inputs, training=False))[0], np.float32)
        for candidate in (network, copy)
    )
    if expected.shape != actual.shape or not np.allclose(actual, expected, 0.02, 1e-3, True):
        raise InputError(
            f"`model` gives other outputs when rebuilt from its config and weights. {remedy}, "
            "and apply dropout and noise only if `training` is true"
        )
