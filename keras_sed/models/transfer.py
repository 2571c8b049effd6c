"""Transfer learning: the compact network with a frozen YAMNet backbone, pretrained on AudioSet."""

from pathlib import Path
from typing import Annotated, Any, Literal

import keras
from keras import layers, ops
from pydantic import Field, NonNegativeFloat, PositiveInt

from keras_sed.models import compact, yamnet
from keras_sed.models.building import configurable
from keras_sed.models.layers.convolution import Repeat
from keras_sed.models.network import Network
from keras_sed.pretrained import yamnet as yamnet_file

# YAMNet's hop is half of the compact network's.
STRIDE = 2 * compact.STRIDE
# From the twelfth convolution on, YAMNet's time stride is at least STRIDE.
Tap = Annotated[int, Field(ge=12, le=27)]


@keras.saving.register_keras_serializable("keras_sed")
class Transfer(Network):
    """`Compact`, with feature maps of a frozen YAMNet backbone added to its GRU's input.

    Args:
        num_classes: The number of classes.
        mels: The number of mel bands, which must be YAMNet's 64.
        pretrained: The path of YAMNet's `.tflite` file; `hub` to download and cache it; or `None`
            for random weights, which loading a saved model replaces.
        taps: The YAMNet convolutions whose outputs are used, numbered 12 to 27.
        dropout: The dropout rate of those outputs.
        pretrained_share: The fraction of training steps that run the backbone, which is slow. In
            the other steps its outputs are zero.
        filters: As in `Compact`.
        width: As in `Compact`.
        gru_units: As in `Compact`.
        edge_weight: As in `Compact`.
        name: The model's name.

    Raises:
        InputError: If YAMNet's file cannot be downloaded, is missing, or has the wrong hash.

    Example:
        ```python
        model = keras_sed.models.Transfer(num_classes=3, pretrained="yamnet.tflite")
        ```
    """

    @configurable
    def __init__(
        self,
        num_classes: PositiveInt,
        *,
        mels: Literal[64] = 64,
        pretrained: str | Path | None = "hub",
        taps: Annotated[tuple[Tap, ...], Field(min_length=1)] = (15, 23),
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        pretrained_share: Annotated[float, Field(gt=0, le=1)] = 0.5,
        filters: compact.Filters = (16, 32, 48, 64),
        width: PositiveInt = 96,
        gru_units: PositiveInt = 64,
        edge_weight: NonNegativeFloat = 10.0,
        name: str = "transfer",
    ) -> None:
        image = keras.Input((None, mels, 1))
        downsampled = layers.AveragePooling2D((2, 1))(image)
        band_means = ops.mean(downsampled, 1, keepdims=True)
        views = [downsampled - ops.mean(band_means, 2, keepdims=True), downsampled - band_means]
        embeddings = compact.encoded(ops.concatenate(views, -1), filters, width)
        backbone = yamnet.Hearing(taps, run_probability=pretrained_share)
        for feature_map, stride in zip(backbone(image), backbone.strides, strict=True):
            projection = layers.Conv2D(width, 1, use_bias=False, kernel_initializer="zeros")
            x = projection(layers.Dropout(dropout)(feature_map))
            embeddings += Repeat((stride // STRIDE, 1))(x)
        if pretrained is not None:
            path = (
                yamnet_file.download_model()
                if pretrained in ("hub", "yamnet")
                else Path(pretrained)
            )
            backbone.load_pretrained_weights(path)
        super().__init__(
            keras.Model(image, [embeddings]),
            compact.build_recurrent_head(width, gru_units, num_classes, STRIDE),
            frame_multiple=max(backbone.strides),
            stride=STRIDE,
            edge_weight=edge_weight,
            name=name,
        )

    def get_config(self) -> dict[str, Any]:
        """Return the config without `pretrained`: a saved model contains YAMNet's weights."""
        return super().get_config() | {"pretrained": None}
