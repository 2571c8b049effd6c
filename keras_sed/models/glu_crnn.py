"""The GLU-CRNN of Lim et al., "SpecAugment for Sound Event Detection in Domestic Environments using
Ensemble of Convolutional Recurrent Neural Networks".
"""

import math
from typing import Annotated

import keras
from keras import layers, ops
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from keras_sed.errors import InputError
from keras_sed.models.building import configurable
from keras_sed.models.layers.convolution import BatchNorm, PooledGLU, Repeat, create_convolution
from keras_sed.models.layers.recurrent import GRU
from keras_sed.models.network import Network


@keras.saving.register_keras_serializable("keras_sed")
class GLUCRNN(Network):
    """Gated convolutions and GRUs, with attention that pools frame scores into clip tags (Fig. 1).

    Args:
        num_classes: The number of classes.
        mels: The number of mel bands. Each block halves them.
        filters: The number of filters in each block.
        time_halvings: How many of the first blocks also halve the number of frames.
        dropout: The dropout rate of each block.
        gru_units: GRU units per direction.
        gru_layers: The number of bidirectional GRU layers; 0 for none.
        output_bias: The initial bias of the frame logits.
        name: The model's name.

    Example:
        ```python
        model = keras_sed.models.GLUCRNN(num_classes=10, dropout=0.3)
        ```
    """

    _is_resizable = True

    @configurable
    def __init__(
        self,
        num_classes: PositiveInt,
        *,
        mels: PositiveInt = 64,
        filters: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (
            (16, 32, 64, 128, 128, 128)
        ),
        time_halvings: NonNegativeInt = 3,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5,
        gru_units: PositiveInt = 64,
        gru_layers: NonNegativeInt = 2,
        output_bias: FiniteFloat = 0.0,
        name: str = "glu_crnn",
    ) -> None:
        if mels % 2 ** len(filters) or time_halvings > len(filters):
            raise InputError(
                f"{len(filters)} blocks need mels to be a multiple of {2 ** len(filters)}, and "
                f"time_halvings at most {len(filters)}; got {mels} and {time_halvings}"
            )
        stride = 2**time_halvings

        x = image = keras.Input((None, mels, 1))
        for index, filter_count in enumerate(filters):
            x = BatchNorm()(create_convolution(filter_count, 3)(x))
            x = PooledGLU((2 if index < time_halvings else 1, 2), dropout)(x)
        encoder = keras.Model(image, [x])

        feature_map = keras.Input(x.shape[1:])
        x = layers.Reshape((-1, math.prod(feature_map.shape[2:])))(feature_map)
        for _ in range(gru_layers):
            x = GRU(gru_units)(x)
        logit_layer = layers.Dense(
            num_classes, bias_initializer=keras.initializers.Constant(output_bias)
        )
        logits, attention = (
            Repeat((stride, 1))(ops.expand_dims(dense(x), 2))
            for dense in (logit_layer, layers.Dense(num_classes))
        )
        head = keras.Model([feature_map], {"logits": logits, "attention": attention})
        super().__init__(encoder, head, frame_multiple=stride, name=name)
