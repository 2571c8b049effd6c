"""The `export` and `self-test` commands."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import keras_sed
from keras_sed.cli.options import ModelArgument, OverwriteOption

logger = logging.getLogger(__name__)


def export_model(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="Model directory from train or ensemble.")
    ],
    target: Annotated[
        Literal["tflite", "coral", "serving"],
        Option(
            "--to",
            metavar="TARGET",
            help="tflite: TFLite, for a Raspberry Pi or any CPU. coral: a Coral Edge TPU. "
            "serving: a SavedModel for TF Serving.",
        ),
    ],
    out: Annotated[
        Path,
        Option(
            metavar="DIR",
            help="Model directory to write. With --to serving, the directory of its versions.",
        ),
    ],
    use_float: Annotated[
        bool,
        Option("--float", help="Skip int8 quantisation. A SavedModel is never quantised."),
    ] = False,
    max_loss: Annotated[
        float | None,
        Option(
            min=0,
            metavar="POINTS",
            help="With tflite or coral: fail if the export loses more than this many percentage "
            "points of F1. Default: 2.",
        ),
    ] = None,
    overwrite: OverwriteOption = False,
    incompatible: Annotated[
        bool,
        Option(
            "--incompatible",
            help="With serving: allow classes, a sample rate, a hop or a window that differ from "
            "the latest version's.",
        ),
    ] = False,
) -> None:
    """Convert a model for TFLite, Coral or TF Serving, and verify it against the original."""
    if target == "serving" and overwrite:
        raise typer.BadParameter("--to serving adds a version and replaces none: omit --overwrite")
    if target == "serving" and max_loss is not None:
        raise typer.BadParameter(
            "a SavedModel is not quantised, so no loss is measured: omit --max-loss"
        )
    if target != "serving" and incompatible:
        raise typer.BadParameter("--incompatible applies only to --to serving")
    if target == "coral" and use_float:
        raise typer.BadParameter("a Coral runs only int8 models: omit --float")

    export = keras_sed.export
    if max_loss is None:
        max_loss = export.tflite.MAX_LOSS
    if target == "serving":
        out = export.to_serving(model, out, incompatible=incompatible)
    elif target == "coral":
        print(export.to_coral(model, out, max_loss=max_loss, overwrite=overwrite))
    else:
        int8 = not use_float
        print(export.to_tflite(model, out, int8=int8, max_loss=max_loss, overwrite=overwrite))
    logger.info("Wrote %s", out)


def run_self_test(model: ModelArgument) -> None:
    """Verify that a model gives its stored scores on this machine; print its speed and memory."""
    from keras_sed.inference.profiling import profile_detector

    detector = keras_sed.load(model)  # Loading runs the self-test.
    has_self_test = detector.description.runtime != "pretrained"
    outcome = "passed" if has_self_test else "none: a pretrained classifier has no stored scores"
    print(f"{'self-test':10}{outcome}\n{profile_detector(detector)}")
