"""The `train` and `ensemble` commands."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import keras_sed
from keras_sed import recipes
from keras_sed.cli.options import (
    DATA_PANEL,
    RECIPE_NAMES,
    ChannelOption,
    LabelOptions,
    ModelOutputOption,
    OverwriteOption,
    Paths,
    SeedOption,
    SettingsOption,
    SkipMissingOption,
    SourceOptions,
    expand_option_groups,
    parse_settings,
    parse_tables,
)
from keras_sed.file_utils import check_output_path

if TYPE_CHECKING:
    from keras_sed.pretrained import PretrainedModel

logger = logging.getLogger(__name__)


@expand_option_groups()
def train_model(
    *,
    context: typer.Context,
    out: ModelOutputOption,
    data: Annotated[
        Paths,
        Argument(
            metavar="DATA",
            help="Directories, each of recordings with their label files, a soundbank "
            "(isolated sounds in events/CLASS/, and backgrounds/), or a DESED download.",
        ),
    ] = None,
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help=f"Network and training settings: {RECIPE_NAMES}, or a TOML file. "
            "Default: compact.",
        ),
    ] = None,
    from_model: Annotated[
        Path | None,
        Option(
            "--from",
            metavar="MODEL",
            help="Fine-tune this trained model, keeping its recipe and classes.",
        ),
    ] = None,
    pretrained: Annotated[
        str | None,
        Option(
            metavar="yamnet|FILE",
            help="Verify each event with a pretrained model: yamnet, which is recommended for "
            "everyday sounds and is downloaded once; or the .tflite file of YAMNet, BirdNET "
            "(non-commercial use only) or another model with embeddings. Without --recipe, YAMNet "
            "is also the network's backbone, if it suits the classes.",
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        Option(
            "--minutes",
            metavar="MINUTES",
            help="Time budget for the whole command. "
            "Default: the recipe's; with compact, about 5 for an hour of audio.",
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Number of epochs, instead of --minutes."),
    ] = None,
    seed: SeedOption = 0,
    settings: SettingsOption = None,
    sources: SourceOptions,
    validation: Annotated[
        Paths,
        Option(
            metavar="DIR",
            help="Validation data. Repeatable. Default: a split of the training data.",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None,
    validation_table: Annotated[
        list[str] | None,
        Option(
            metavar="TABLE=DIR",
            help="Validation data, as a label table and its audio directory. Repeatable.",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None,
    label_options: LabelOptions,
    channel: ChannelOption = None,
    skip_missing: SkipMissingOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Train or fine-tune a model, and print its validation scores.

    If the process is killed, repeat the command to resume from its checkpoint.
    """
    overrides = parse_settings(settings)
    if "pretrained" in overrides:  # The setting of a backbone, and not the option.
        overrides["model.pretrained"] = overrides.pop("pretrained")
        recipe = recipe or (None if from_model else "transfer")
    overrides |= label_options.to_settings(channel)
    overridden_keys = {key.removeprefix("training.") for key, value in overrides.items() if value}
    has_minutes = minutes is not None or "minutes" in overridden_keys
    if has_minutes and (epochs or "epochs" in overridden_keys):
        raise typer.BadParameter("give --minutes or --epochs, not both")
    if not (data or sources.table or sources.weak or (from_model and sources.negative)):
        raise typer.BadParameter("give DATA, --table or --weak; or --from with --negative")

    # Reject invalid arguments before TensorFlow is imported, which takes seconds.
    loaded_recipe = recipes.load(
        _read_model_recipe(from_model) if from_model else recipe, overrides
    )
    source_arguments, validation_tables = sources.to_arguments(), parse_tables(validation_table)
    check_output_path(out, is_directory=True, overwrite=overwrite)
    pretrained_model: str | PretrainedModel | None = pretrained
    if pretrained is not None and "pretrained" not in loaded_recipe.model:
        from keras_sed.pretrained import load_pretrained

        pretrained_model = load_pretrained(pretrained)

    for key in ("epochs", "minutes"):  # These settings would collide with parameters of `train`.
        if key in overrides:
            overrides[f"training.{key}"] = overrides.pop(key)
    keras_sed.train(
        data or (),
        out=out,
        overwrite=overwrite,
        recipe=recipe,
        from_model=from_model,
        pretrained=pretrained_model,
        minutes=minutes,
        epochs=epochs,
        validation=validation or (),
        validation_tables=validation_tables,
        seed=seed,
        skip_missing=skip_missing,
        trust_detections=label_options.trust_detections,
        started=context.obj,
        **source_arguments,
        **overrides,
    )
    logger.info("Wrote %s", out)


def create_ensemble(
    models: Annotated[
        list[Path],
        Argument(
            metavar="MODELS",
            help="Model directories from train or ensemble, with the same classes, features and "
            "validation data.",
        ),
    ],
    out: ModelOutputOption,
    overwrite: OverwriteOption = False,
) -> None:
    """Combine models into one that averages their scores, and print its validation scores."""
    detector = keras_sed.ensemble(models, out=out, overwrite=overwrite)
    if summary := detector.description.format_validation():
        print(summary)
    logger.info("Wrote %s", out)


def _read_model_recipe(model: Path) -> recipes.Recipe:
    from keras_sed.inference.loading import read_trained_model

    config, _ = read_trained_model(model)
    return recipes.from_table(config.recipe)
