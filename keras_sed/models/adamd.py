"""AdaMD, from Ding and He, "Adaptive Multi-scale Detection of Acoustic Events"."""

from typing import Annotated

import keras
import tensorflow as tf
from keras import KerasTensor, layers, ops
from pydantic import Field, FiniteFloat, NonNegativeFloat, NonNegativeInt, PositiveInt

from keras_sed.errors import InputError
from keras_sed.models.building import configurable
from keras_sed.models.layers.convolution import BatchNormReLU, Repeat, create_convolution
from keras_sed.models.layers.pooling import FusionMethod
from keras_sed.models.layers.recurrent import GRU
from keras_sed.models.losses import compute_adaptive_loss
from keras_sed.models.network import Network

SCALE_COUNT = 4
STRIDE = 2 ** (SCALE_COUNT - 1)
Scale = Annotated[int, Field(ge=1, le=SCALE_COUNT)]


@keras.saving.register_keras_serializable("keras_sed")
class AdaMD(Network):
    """An hourglass encoder with a recurrent branch at each of four scales.

    Args:
        num_classes: The number of classes.
        mels: The number of mel bands. This and the number of frames must be multiples of 8.
        channels: The number of channels in the hourglass.
        scales: The scales that have a branch, from 1 (the coarsest) to 4 (the input's resolution).
        gru_units: GRU units per direction at each of the four scales.
        gru_layers: GRU layers per branch; 0 for none.
        bidirectional: Whether the GRU layers are bidirectional.
        alpha: The loss weight of every branch but an example's best; 1 weights all equally.
        branch_weights: Fixed loss weights, one per branch, which replace `alpha`.
        fusion: How `keras_sed.calibrate` weights the branches' scores: `accuracy`, `average` or
            `logistic`.
        output_bias: The initial bias of the frame logits.
        name: The model's name.

    Example:
        ```python
        model = keras_sed.models.AdaMD(num_classes=3, scales=(2, 3, 4))
        ```
    """

    _is_resizable = True

    @configurable
    def __init__(
        self,
        num_classes: PositiveInt,
        *,
        mels: Annotated[int, Field(gt=0, multiple_of=STRIDE)] = 128,
        channels: Annotated[int, Field(ge=2)] = 32,
        scales: Annotated[tuple[Scale, ...], Field(min_length=1)] = (1, 2, 3, 4),
        gru_units: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (32, 32, 64, 64),
        gru_layers: NonNegativeInt = 3,
        bidirectional: bool = True,
        alpha: Annotated[float, Field(ge=0, le=1)] = 0.1,
        branch_weights: tuple[NonNegativeFloat, ...] = (),
        fusion: FusionMethod = "accuracy",
        output_bias: FiniteFloat = 0.0,
        name: str = "adamd",
    ) -> None:
        if len(branch_weights) not in (0, len(scales)):
            raise InputError(f"branch_weights needs one weight per scale; got {branch_weights}")

        image = keras.Input((None, mels, 1))
        heat_maps = _apply_hourglass(create_convolution(channels, 3)(image), SCALE_COUNT)
        feature_maps = [
            create_convolution(1, 1, bias=True)(heat_maps[scale - 1]) for scale in scales
        ]

        head_inputs = [keras.Input(feature_map.shape[1:]) for feature_map in feature_maps]
        bias = keras.initializers.Constant(output_bias)
        branch_logits = []
        for scale, head_input in zip(scales, head_inputs, strict=True):
            x = ops.squeeze(head_input, -1)
            for _ in range(gru_layers):
                x = GRU(gru_units[scale - 1], bidirectional=bidirectional)(x)
            x = layers.Dense(num_classes, kernel_initializer="he_normal", bias_initializer=bias)(x)
            branch_logits.append(Repeat((2 ** (SCALE_COUNT - scale), 1))(ops.expand_dims(x, 2)))

        encoder = keras.Model(image, feature_maps)
        head = keras.Model(head_inputs, ops.concatenate(branch_logits, axis=2))
        super().__init__(encoder, head, fusion=fusion, frame_multiple=STRIDE, name=name)
        self.alpha = alpha
        self.branch_weights = branch_weights

    def combine_losses(self, branch_losses: tf.Tensor) -> tf.Tensor:
        """Weight the branches adaptively (Eq. 1 and 3), or by `branch_weights` if that is set."""
        if self.branch_weights:
            return tf.reduce_sum(branch_losses * list(self.branch_weights), axis=1)
        return compute_adaptive_loss(branch_losses, self.alpha)


def _apply_hourglass(x: KerasTensor, scale_count: int) -> list[KerasTensor]:
    """Return the feature map at each scale of the upsampling path, coarsest first (Fig. 3)."""
    skip = _apply_residual_block(x)
    if scale_count == 1:
        return [skip]
    downsampled = _apply_residual_block(layers.MaxPooling2D(2)(x))
    *coarser_maps, half_scale_map = _apply_hourglass(downsampled, scale_count - 1)
    half_scale_map = _apply_residual_block(half_scale_map)
    return [*coarser_maps, half_scale_map, skip + Repeat((2, 2))(half_scale_map)]


def _apply_residual_block(x: KerasTensor) -> KerasTensor:
    """Apply a pre-activation bottleneck block."""
    channels = x.shape[-1]
    residual = x
    for filters, kernel_size in ((channels // 2, 1), (channels // 2, 3), (channels, 1)):
        residual = create_convolution(filters, kernel_size)(BatchNormReLU()(residual))
    return x + residual
