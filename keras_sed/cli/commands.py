"""The Typer application and its table of commands.

Each command imports its heavy dependencies when it runs, so that the others start quickly.
"""

from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperArgument, TyperCommand, TyperGroup

from keras_sed.cli import (
    analysis,
    data,
    demo,
    detection,
    evaluation,
    export,
    listening,
    searching,
    training,
)
from keras_sed.cli.user_modules import import_user_module

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "search": searching.search_recordings,
    "discover": searching.discover_sounds,
    "check": data.check_data,
    "mix": data.write_mixtures,
    "train": training.train_model,
    "ensemble": training.create_ensemble,
    "calibrate": evaluation.calibrate_model,
    "export": export.export_model,
    "detect": detection.detect_events,
    "evaluate": evaluation.evaluate_detections,
    "review": detection.write_review_page,
    "summarize": analysis.summarize_events,
    "extract": analysis.extract_clips,
    "listen": listening.listen_to_input,
    "self-test": export.run_self_test,
}


def _hide_types(parameters: list[Any]) -> list[Any]:
    """Keep Python types out of the help of `parameters`, and return them.

    Typer 0.37 prints a type for each flag and positional argument, even if it has a metavar.
    """
    for parameter in parameters:
        if isinstance(parameter, TyperArgument) or parameter.is_flag:
            parameter.display_type_rich = lambda ctx: None
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_types(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_types(super().get_params(ctx))


app = typer.Typer(
    cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"keras-sed {version('keras-sed')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
    modules: Annotated[
        list[str] | None,
        Option(
            "--import",
            metavar="FILE.py|MODULE",
            help="Import the Python file or module that defines your own layers or network. "
            "Repeatable.",
        ),
    ] = None,
) -> None:
    """Sound event detection: find which sounds occur in audio, and when.

    Start with `keras-sed demo`. `keras-sed COMMAND --help` lists a command's options.
    """
    for module in modules or ():
        import_user_module(module)


for name, function in COMMANDS.items():
    app.command(name, cls=_Command)(function)
