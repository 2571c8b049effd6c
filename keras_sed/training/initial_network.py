"""The network that `train` starts from: the recipe's, a base model's, or the caller's own."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from keras_sed import models, recipes
from keras_sed.data.auto_config import CLIP_FRAME_MULTIPLE
from keras_sed.data.pipeline import Data
from keras_sed.errors import InputError
from keras_sed.models import Network
from keras_sed.models.wrapping import WrappedModel
from keras_sed.training import fine_tuning
from keras_sed.training.fine_tuning import BaseModel

logger = logging.getLogger(__name__)


def adapt_recipe(
    recipe: recipes.Recipe, network: Network, settings: Mapping[str, Any]
) -> recipes.Recipe:
    """Return `recipe` with `settings`, and with `network` in place of its own.

    The input shape of `network` sets `mels` and `clip_frames` if the data would otherwise.
    """
    recipe = recipes.load(replace(recipe, network=type(network).__name__, model={}), settings)
    features, multiple = recipe.features, network.frame_multiple
    candidates = {"mels": max(network.bands * features.mels // features.bands, 1)}
    if isinstance(network, WrappedModel) and network.model_input_shape[0]:
        candidates["clip_frames"] = multiple
    elif CLIP_FRAME_MULTIPLE % multiple:
        candidates["clip_frames"] = multiple * max(round(features.clip_frames / multiple), 1)
    derived_settings: dict[str, int] = {
        key: value for key, value in candidates.items() if key in recipe.from_data
    }
    if derived_settings:
        assignments = (f"{key}={value}" for key, value in derived_settings.items())
        logger.info("Set by the model's input shape: %s", ", ".join(assignments))
    return recipes.load(recipe, derived_settings)


def compute_architecture_digest(network: Network) -> str:
    """Hash the shapes of the weights, which must match for a checkpoint to resume."""
    shapes = [tuple(weight.shape) for weight in network.weights]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def create_network(data: Data, template: Network | None, base_model: BaseModel | None) -> Network:
    """Return a copy of `template`; or else the recipe's network, with any base model's weights."""
    if template is None:
        network = models.build(data.recipe, data.classes)
        if base_model:
            fine_tuning.copy_base_weights(network, base_model)
        return network
    if template.num_classes != len(data.classes):
        remedy = (
            "Fine-tuning cannot add classes to a model that no recipe builds"
            if base_model
            else "Give its last layer one output for each class"
        )
        raise InputError(
            f"the model has {template.num_classes} classes, but the data has {len(data.classes)}: "
            f"{', '.join(data.classes)}. {remedy}"
        )
    return template.copy()
