"""Building a network from a recipe, with validated arguments that become its Keras config."""

import inspect
import json
import os
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec

import keras
from pydantic import ValidationError, validate_call

from keras_sed.errors import InputError
from keras_sed.models.network import Network
from keras_sed.recipes import Recipe
from keras_sed.recipes.config import format_validation_error

_Arguments = ParamSpec("_Arguments")


def configurable(constructor: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Decorate a network's `__init__` to validate its arguments and store them as its config.

    An argument that does not match its type annotation raises `InputError`.
    """
    signature = inspect.signature(constructor)

    @validate_call
    @wraps(constructor)
    def construct_with_config(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        constructor(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        network = call.arguments.pop("self")
        if type(network).__init__ is construct_network:  # A subclass may take other arguments.
            # As JSON, because Keras would track a dictionary as part of the model's state.
            network._config_json = json.dumps(call.arguments, default=os.fspath)

    @wraps(constructor)
    def construct_network(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        try:
            construct_with_config(*args, **kwargs)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from error

    return construct_network


def build(recipe: Recipe, classes: Sequence[str]) -> Network:
    """Build the untrained network that a recipe describes.

    Args:
        recipe: Its `network` names a `Network` subclass that is decorated with
            `keras.saving.register_keras_serializable`, and its `model` holds the arguments.
        classes: The class names, in the order of the network's outputs.

    Returns:
        The network, not compiled.

    Raises:
        InputError: If the network is unknown, an argument is invalid, or the recipe's features do
            not match the network.

    Example:
        ```python
        model = keras_sed.models.build(keras_sed.recipes.load("crnn"), ["dog", "siren"])
        ```
    """
    network_classes = _get_registered_networks()
    if recipe.network not in network_classes:
        raise InputError(
            f"network must be {' or '.join(network_classes)}; got {recipe.network!r}. For your own "
            "network, decorate it with keras.saving.register_keras_serializable and import it "
            "(keras-sed --import FILE.py)"
        )
    derived_arguments = {"num_classes": len(classes), "mels": recipe.features.mels}
    if recipe.features.causal:
        derived_arguments["look_ahead_frames"] = recipe.features.look_ahead_frames
    if conflicts := sorted(derived_arguments.keys() & recipe.model.keys()):
        raise InputError(
            f"model.{conflicts[0]} is derived from the data and features: remove it from the recipe"
        )
    model = network_classes[recipe.network](**recipe.model, **derived_arguments)
    model.check_features(recipe.features, recipe.name)
    return model


def is_buildable(network: Network) -> bool:
    """Return whether `build` can create networks of the class of `network`."""
    cls = type(network)
    is_registered = _get_registered_networks().get(cls.__name__) is cls
    return is_registered and "mels" in inspect.signature(cls.__init__).parameters


def _get_registered_networks() -> dict[str, Callable[..., Network]]:
    """Return the networks in Keras's registry that a recipe can build, by class name."""
    return {
        cls.__name__: cls
        for cls in keras.saving.get_custom_objects().values()
        if inspect.isclass(cls)
        and issubclass(cls, Network)
        and "num_classes" in inspect.signature(cls.__init__).parameters
    }
