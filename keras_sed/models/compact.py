"""The default network, designed to train in minutes on a CPU."""

import math
from collections.abc import Sequence
from typing import Annotated, TypeAlias

import keras
from keras import KerasTensor, layers, ops
from pydantic import Field, NonNegativeFloat, PositiveInt

from keras_sed.models.building import configurable
from keras_sed.models.layers.convolution import BatchNormReLU, ViewsToChannels, create_convolution
from keras_sed.models.layers.recurrent import GRU
from keras_sed.models.network import Network

STRIDE = 4
Filters: TypeAlias = Annotated[tuple[PositiveInt, ...], Field(min_length=2)]


@keras.saving.register_keras_serializable("keras_sed")
class Compact(Network):
    """Strided convolutions and one GRU layer, which takes one time step per four frames.

    Args:
        num_classes: The number of classes.
        mels: The number of mel bands. The input has two normalizations of each, side by side.
        look_ahead_frames: How many future frames a score depends on, a multiple of 4. With 0, the
            network is not causal: its GRU is bidirectional over the whole clip.
        filters: The number of filters in each convolution. Each convolution halves the bands.
        width: The number of features per time step in the GRU's input.
        gru_units: GRU units per direction.
        edge_weight: The extra loss weight of the frames near an onset or offset.
        name: The model's name.

    Example:
        ```python
        model = keras_sed.models.Compact(num_classes=3, gru_units=128)
        ```
    """

    _is_resizable = True

    @configurable
    def __init__(
        self,
        num_classes: PositiveInt,
        *,
        mels: PositiveInt = 64,
        look_ahead_frames: Annotated[int, Field(ge=0, multiple_of=STRIDE)] = 0,
        filters: Filters = (16, 32, 48, 64),
        width: PositiveInt = 96,
        gru_units: PositiveInt = 64,
        edge_weight: NonNegativeFloat = 6.0,
        name: str = "compact",
    ) -> None:
        image = keras.Input((None, 2 * mels, 1))
        embeddings = encoded(ViewsToChannels()(image), filters, width)
        # A causal network crops the steps at each end that depend on the convolutions' padding.
        cropping = (len(filters) - 2, len(filters) - 1) if look_ahead_frames else None
        before_frames = STRIDE * sum(cropping) if cropping else 0
        super().__init__(
            keras.Model(image, [embeddings]),
            build_recurrent_head(width, gru_units, num_classes, STRIDE, cropping),
            frame_multiple=STRIDE,
            stride=STRIDE,
            edge_weight=edge_weight,
            context=(before_frames, look_ahead_frames),
            name=name,
        )


def encoded(x: KerasTensor, filters: Sequence[int], width: int) -> KerasTensor:
    """Apply `Compact`'s encoder to images, giving `(batch, frames / STRIDE, 1, width)`."""
    for index, filter_count in enumerate(filters):
        time_stride = 2 if index < math.log2(STRIDE) else 1
        x = layers.Conv2D(filter_count, 3, (time_stride, 2), "same", use_bias=False)(x)
        x = BatchNormReLU()(x)
    x = layers.Reshape((-1, 1, math.prod(x.shape[2:])))(x)
    return BatchNormReLU()(create_convolution(width, 1)(x))


def build_recurrent_head(
    width: int, units: int, num_classes: int, stride: int, cropping: tuple[int, int] | None = None
) -> keras.Model:
    """Build a head from embeddings `(batch, steps, 1, width)` to `stride` frames of logits each.

    With `cropping`, the number of steps to drop at each end, the head is causal: its GRU runs
    forwards only, and it has no attention.
    """
    is_causal = cropping is not None
    embeddings = keras.Input((None, 1, width))
    x = ops.squeeze(embeddings, 2)
    gru = GRU(units, bidirectional=not is_causal)
    states = gru(layers.Cropping1D(cropping)(x) if is_causal else x)

    outputs = {}
    for name in ("logits",) if is_causal else ("logits", "attention"):
        dense = layers.Dense(stride * num_classes, bias_initializer=keras.initializers.Constant(-2))
        outputs[name] = layers.Reshape((-1, 1, num_classes))(dense(states))
    return keras.Model([embeddings], outputs)
