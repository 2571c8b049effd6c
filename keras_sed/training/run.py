"""The state that the stages of one `train` call share, resolved from its arguments."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import keras

from keras_sed import models, recipes
from keras_sed.errors import InputError
from keras_sed.inference.backends.keras import MODEL_FILENAME
from keras_sed.inference.detector import Detector
from keras_sed.inference.saving import check_destination
from keras_sed.models.building import is_buildable
from keras_sed.pretrained import PretrainedModel
from keras_sed.training import fine_tuning, initial_network
from keras_sed.training.budgets import adapt_to_time_budget
from keras_sed.training.callbacks import StopOnInterrupt
from keras_sed.training.checkpoint import Checkpoint
from keras_sed.training.fine_tuning import BaseModel
from keras_sed.training.verification import create_backbone_recipe, resolve_pretrained
from keras_sed.types import PathLike


@dataclass(frozen=True)
class TrainingRun:
    """The state that the stages of one `train` call share.

    Attributes:
        template: The network to train a copy of, if the recipe does not build it.
        fallback_recipe: Replaces a `recipe` that YAMNet selected, if it does not suit the data.
        base_model: The model to fine-tune, if any.
        pretrained_model: The model of the verifier, if any.
        replay_learning_rate_scale: The factor on the recipe's learning rate if replay is used.
        identity: Every value that must match for `checkpoint` to resume.
        checkpoint: The contents of `checkpoint_path`, if an unfinished run left that file.
        minutes: The caller's time limit, which counts from the monotonic time `start_time`.
    """

    recipe: recipes.Recipe
    fallback_recipe: recipes.Recipe | None
    template: models.Network | None
    base_model: BaseModel | None
    pretrained_model: PretrainedModel | None
    replay_learning_rate_scale: float
    identity: dict[str, Any]
    checkpoint_path: Path | None
    checkpoint: Checkpoint | None
    minutes: float | None
    start_time: float
    seed: int
    verbose: bool
    stop_on_interrupt: StopOnInterrupt

    @property
    def completed_steps(self) -> int:
        return self.checkpoint.steps if self.checkpoint else 0


def start_run(
    *,
    recipe: recipes.Recipe | PathLike | None,
    model: keras.Model | None,
    from_model: Detector | PathLike | None,
    pretrained: PathLike | PretrainedModel | None,
    settings: Mapping[str, Any],
    minutes: float | None,
    epochs: int | None,
    start_time: float,
    output_directory: Path | None,
    overwrite: bool,
    seed: int,
    verbose: bool,
) -> TrainingRun:
    """Resolve the recipe and read any checkpoint, so that bad arguments fail before audio loads."""
    if minutes is not None and (epochs is not None or not 0 < minutes < math.inf):
        raise InputError(
            "set either `epochs`, or a finite `minutes` above 0; "
            f"got epochs={epochs}, minutes={minutes}"
        )
    if from_model is not None and recipe is not None:
        raise InputError(
            "set either `from_model` or `recipe` (--from or --recipe), not both: fine-tuning uses "
            "the base model's recipe"
        )
    if from_model is not None and model is not None:
        raise InputError("set either `from_model` or `model`, not both")
    if isinstance(recipe, keras.Model):
        raise InputError(
            "`recipe` must be a recipe, its name or its file; got a Keras model. Pass that as "
            "`model`, which applies keras_sed.models.from_keras"
        )
    limits = {"epochs": epochs, "minutes": minutes}
    settings = {**settings, **{key: value for key, value in limits.items() if value is not None}}
    is_built_in_recipe = recipe in recipes.names()
    is_default_recipe = recipe is None and from_model is None and model is None
    template = base_model = base_model_digest = None
    if model is not None:
        template = models.from_keras(model)
        recipe = initial_network.adapt_recipe(recipes.load(recipe), template, settings)
    elif from_model is None:
        recipe = recipes.load(recipe, settings)
    else:
        base_model = fine_tuning.load_base_model(from_model)
        base_model_digest = hashlib.sha256(base_model.files[MODEL_FILENAME]).hexdigest()
        recipe = fine_tuning.derive_recipe(base_model, settings)
        if not is_buildable(base_model.scorer.model):
            template = base_model.scorer.model
    recipe, pretrained_model = resolve_pretrained(pretrained, recipe, settings, base_model)
    fallback_recipe = None
    backbone_recipe = (
        create_backbone_recipe(pretrained_model, recipe, settings) if is_default_recipe else None
    )
    if backbone_recipe:
        recipe, fallback_recipe = backbone_recipe, recipe

    checkpoint_path = checkpoint = None
    if output_directory is not None:
        check_destination(output_directory, overwrite=overwrite, runtime="keras")
        checkpoint_path = Path(f"{output_directory.absolute()}.checkpoint")
        if checkpoint_path.exists():
            checkpoint = Checkpoint.from_file(checkpoint_path)
            recipe = checkpoint.migrate_recipe(recipe)
    identity = _flatten_recipe(recipe)
    identity |= {"minutes": minutes, "seed": seed, "from": base_model_digest}
    if template is not None:
        identity["architecture"] = initial_network.compute_architecture_digest(template)
    if checkpoint and checkpoint_path:
        checkpoint.check_same_run(checkpoint_path, identity)
    if is_built_in_recipe:  # After `identity`, so that a run resumes on other hardware.
        recipe = adapt_to_time_budget(recipe, settings)
    if template is None:
        models.build(recipe, ["any"])  # Validates the network's arguments.
    else:
        template.check_features(recipe.features, recipe.name)

    has_learning_rate = any(name.endswith("learning_rate") for name in settings)
    return TrainingRun(
        recipe=recipe,
        fallback_recipe=fallback_recipe,
        template=template,
        base_model=base_model,
        pretrained_model=pretrained_model,
        replay_learning_rate_scale=(
            1.0 if has_learning_rate else fine_tuning.REPLAY_LEARNING_RATE_SCALE
        ),
        identity=identity,
        checkpoint_path=checkpoint_path,
        checkpoint=checkpoint,
        minutes=minutes,
        start_time=start_time,
        seed=seed,
        verbose=verbose,
        stop_on_interrupt=StopOnInterrupt(),
    )


def _flatten_recipe(recipe: recipes.Recipe) -> dict[str, Any]:
    """Return the network's name and the settings of all sections, in one dictionary."""
    sections = [section for section in asdict(recipe).values() if isinstance(section, dict)]
    settings = {key: value for section in sections for key, value in section.items()}
    return {"network": recipe.network} | settings
