"""An ensemble of networks, which is itself a network."""

import json
import math
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import KerasTensor, ops

from keras_sed.errors import InputError
from keras_sed.models.network import Network
from keras_sed.models.wrapping import from_keras


@keras.saving.register_keras_serializable("keras_sed")
class Ensemble(Network):
    """A network that averages the scores of trained networks, each of which is one branch.

    Clip tags are the mean of the members' tags if all have attention, and otherwise the maximum
    frame score.

    Args:
        members: Networks with the same features, and the same classes in the same order. A member
            that is an ensemble contributes each of its own members. A plain Keras model is
            wrapped by `from_keras`.
        name: The model's name.
        copy: Whether to copy the members. If `False`, the ensemble takes ownership of their layers.

    Raises:
        InputError: If the members differ in their bands, number of classes or context.

    Example:
        ```python
        ensemble = keras_sed.models.Ensemble([model, teacher.network])
        ```
    """

    def __init__(
        self, members: Sequence[keras.Model], *, name: str = "ensemble", copy: bool = True
    ) -> None:
        members = [from_keras(member) for member in members]
        members = [member.copy() if copy else member for member in members]
        configs = [keras.saving.serialize_keras_object(member) for member in members]
        _check_compatibility(members)

        image = keras.Input(members[0].encoder.inputs[0].shape[1:])
        feature_maps, head_inputs, member_outputs = [], [], []
        for index, member in enumerate(members):
            encoder, head = member.encoder, _build_member_head(member)
            # The layers of one model need distinct names.
            encoder.name = head.name = f"member_{index}"
            member_maps = keras.tree.flatten(encoder(image))
            member_inputs = [keras.Input(feature_map.shape[1:]) for feature_map in member_maps]
            feature_maps += member_maps
            head_inputs += member_inputs
            member_outputs.append(head(member_inputs))
        head_outputs = {
            key: ops.concatenate([outputs[key] for outputs in member_outputs], axis=2)
            for key in ("logits", "attention")
            if all(key in outputs for outputs in member_outputs)
        }
        super().__init__(
            keras.Model(image, feature_maps),
            keras.Model(head_inputs, head_outputs),
            frame_multiple=math.lcm(*(member.frame_multiple for member in members)),
            context=(members[0].before_frames, members[0].look_ahead_frames),
            name=name,
        )
        self._is_resizable = all(member.supports_short_windows for member in members)
        self._config_json = json.dumps({"members": configs, "name": name})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config({**config, "copy": False})


def _check_compatibility(members: Sequence[Network]) -> None:
    shapes = [
        (model.bands, model.num_classes, model.before_frames, model.look_ahead_frames)
        for model in members
    ]
    if len(set(shapes)) != 1:
        raise InputError(
            "members must have equal mels and classes, and equal context; got (bands, "
            f"num_classes, before_frames, look_ahead_frames) = {shapes}"
        )


def _build_member_head(member: Network) -> keras.Model:
    """Build a head with the member's fused scores as one branch. An ensemble keeps all its own."""
    inputs = [keras.Input(head_input.shape[1:]) for head_input in member.head.inputs]
    outputs = member.apply_head(inputs)
    scores = outputs.pop("strong")
    if not isinstance(member, Ensemble):
        outputs["logits"] = ops.expand_dims(_compute_logits(scores), 2)
    return keras.Model(inputs, outputs)


def _compute_logits(scores: KerasTensor) -> KerasTensor:
    scores = ops.clip(scores, 1e-7, 1 - 1e-7)
    return ops.log(scores) - ops.log(1 - scores)
