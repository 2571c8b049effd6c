"""The single-scale baseline of Ding and He, "Adaptive Multi-scale Detection of Acoustic Events"."""

import math

import keras
from keras import layers, ops
from pydantic import FiniteFloat, NonNegativeInt, PositiveInt

from keras_sed.errors import InputError
from keras_sed.models.building import configurable
from keras_sed.models.layers.convolution import BatchNormReLU, create_convolution
from keras_sed.models.layers.recurrent import GRU
from keras_sed.models.network import Network


@keras.saving.register_keras_serializable("keras_sed")
class CRNN(Network):
    """Convolutional blocks that pool over frequency only, followed by GRU layers.

    Args:
        num_classes: The number of classes.
        mels: The number of mel bands.
        channels: The number of filters in each convolution.
        frequency_pooling: The pool size of each block, in bands. The product must divide `mels`.
        gru_units: GRU units per direction.
        gru_layers: The number of GRU layers; 0 for none.
        bidirectional: Whether the GRU layers are bidirectional.
        output_bias: The initial bias of the frame logits.
        name: The model's name.

    Example:
        ```python
        model = keras_sed.models.CRNN(num_classes=3, mels=64, frequency_pooling=(4, 4, 2))
        ```
    """

    _is_resizable = True

    @configurable
    def __init__(
        self,
        num_classes: PositiveInt,
        *,
        mels: PositiveInt = 128,
        channels: PositiveInt = 64,
        frequency_pooling: tuple[PositiveInt, ...] = (4, 4, 4),
        gru_units: PositiveInt = 64,
        gru_layers: NonNegativeInt = 2,
        bidirectional: bool = True,
        output_bias: FiniteFloat = 0.0,
        name: str = "crnn",
    ) -> None:
        if not frequency_pooling or mels % math.prod(frequency_pooling):
            raise InputError(f"frequency_pooling must divide {mels} mels; got {frequency_pooling}")

        x = image = keras.Input((None, mels, 1))
        for pool_size in frequency_pooling:
            x = BatchNormReLU()(create_convolution(channels, 3)(x))
            x = layers.MaxPooling2D((1, pool_size))(x)
        encoder = keras.Model(image, [x])

        feature_map = keras.Input(x.shape[1:])
        x = layers.Reshape((-1, math.prod(feature_map.shape[2:])))(feature_map)
        for _ in range(gru_layers):
            x = GRU(gru_units, bidirectional=bidirectional)(x)
        bias = keras.initializers.Constant(output_bias)
        x = layers.Dense(num_classes, kernel_initializer="he_normal", bias_initializer=bias)(x)
        super().__init__(encoder, keras.Model([feature_map], ops.expand_dims(x, 2)), name=name)
