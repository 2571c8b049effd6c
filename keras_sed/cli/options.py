"""Options that several commands share, and the parsers of their values."""

import csv
import inspect
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import keras_sed
from keras_sed import recipes
from keras_sed.types import PathLike

DATA_PANEL, LABELS_PANEL = "Data sources", "Reading labels"
RECIPE_NAMES = ", ".join(recipes.names())


def _print_classes(context: typer.Context, is_requested: bool) -> None:
    if is_requested:
        print(*keras_sed.load(context.params["model"]).selected_classes, sep="\n")
        raise typer.Exit


Paths = list[Path] | None
ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="Model directory from train, calibrate or export; a TF Serving URL; yamnet; or "
        "YAMNet's or BirdNET's .tflite file.",
        is_eager=True,  # --list-classes needs it.
    ),
]
ModelOutputOption = Annotated[
    Path, Option("--out", metavar="DIR", help="Model directory to write.")
]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace an existing model in --out.")]
ThresholdOption = Annotated[
    list[str] | None,
    Option(
        metavar="[CLASS=]SCORE",
        help="Detection threshold, from 0 to 1, for one class or for all others. A higher one "
        "gives fewer events. Repeatable. Default: the model's threshold for each class.",
    ),
]
ModelClassesOption = Annotated[
    list[str] | None,
    Option(
        metavar="A,B",
        help="Use only these classes of the model, in any letter case. Repeatable. Default: all.",
    ),
]
ListClassesOption = Annotated[
    bool,
    Option("--list-classes", callback=_print_classes, help="List the model's classes and exit."),
]
ChannelOption = Annotated[
    int | None,
    Option(
        min=0,
        metavar="N",
        help="Audio channel to use, from 1; 0 for the mean of all channels. "
        "Default: the model's training channel, or else the mean.",
    ),
]
ZoneOption = Annotated[
    str | None,
    Option(
        metavar="+HH:MM",
        help="UTC offset of recordings whose start time has none, such as +02:00.",
    ),
]
WorkersOption = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="Number of cores to use. Default: all for a large job, or else 1.",
    ),
]
ClusterOption = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run on the workers of the Dask scheduler at this address."),
]
SettingsOption = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a recipe setting. Values are TOML; strings need no quotes. Repeatable.",
    ),
]
SeedOption = Annotated[
    int,
    Option(
        min=0,
        max=2**31 - 1,
        metavar="N",
        help="Random seed. The validation split has its own: the setting split_seed.",
    ),
]
SkipMissingOption = Annotated[
    bool,
    Option(
        "--skip-missing", help="Skip labelled files whose audio is missing, instead of failing."
    ),
]


@dataclass(frozen=True)
class SourceOptions:
    """The options that add data to the DATA argument."""

    table: Annotated[
        list[str] | None,
        Option(
            metavar="TABLE=DIR",
            help="Label table, and the directory of the audio that it names. Repeatable.",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None
    weak: Annotated[
        Paths,
        Option(
            metavar="DIR",
            help="Weakly labelled recordings (no event times), in one subdirectory per class. "
            "Repeatable.",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None
    unlabelled: Annotated[
        Paths,
        Option(
            metavar="DIR",
            help="Unlabelled audio, for semi-supervised training with a mean teacher. Repeatable.",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None
    negative: Annotated[
        Paths,
        Option(
            metavar="DIR",
            help="Audio known to contain none of the classes. Repeatable.",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None

    def to_arguments(self) -> dict[str, Any]:
        """Return the options that were passed, as keyword arguments of the library."""
        arguments = {
            "tables": parse_tables(self.table),
            "weak": self.weak,
            "unlabelled": self.unlabelled,
            "negative": self.negative,
        }
        return {name: value for name, value in arguments.items() if value}


@dataclass(frozen=True)
class LabelOptions:
    """The options that control how label files are read."""

    classes: Annotated[
        list[str] | None,
        Option(
            metavar="A,B",
            help="Use only these classes. Repeatable. Default: all classes.",
            rich_help_panel=LABELS_PANEL,
        ),
    ] = None
    rename: Annotated[
        list[str] | None,
        Option(
            metavar="OLD=NEW",
            help="Rename a class. Classes with the same new name are merged. Repeatable.",
            rich_help_panel=LABELS_PANEL,
        ),
    ] = None
    label_column: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Column that contains the class names. Default: inferred from the header.",
            rich_help_panel=LABELS_PANEL,
        ),
    ] = None
    columns: Annotated[
        str | None,
        Option(
            metavar="A,B,C",
            help="Column names for label files without a header, such as onset,duration,label. "
            "Default: inferred from the values.",
            rich_help_panel=LABELS_PANEL,
        ),
    ] = None
    labels: Annotated[
        Literal["complete", "partial"] | None,
        Option(
            metavar="MODE",
            help="complete: audio outside the labelled events is background. "
            "partial: it is unknown, and is ignored. Default: complete.",
            rich_help_panel=LABELS_PANEL,
        ),
    ] = None
    trust_detections: Annotated[
        bool,
        Option(
            "--trust-detections",
            help="Accept a detector's unreviewed output as labels.",
            rich_help_panel=LABELS_PANEL,
        ),
    ] = False

    def to_settings(self, channel: int | None = None) -> dict[str, Any]:
        """Return the options that were passed, with `channel`, as settings of a recipe.

        `trust_detections` is not a setting, so it is omitted.

        >>> LabelOptions(classes=["dog, cat"], rename=["puppy=dog"]).to_settings()
        {'classes': ('dog', 'cat'), 'rename': {'puppy': 'dog'}}
        >>> LabelOptions(columns="onset, duration, label").to_settings(channel=0)
        {'columns': ('onset', 'duration', 'label'), 'channel': 0}
        """
        class_rows = csv.reader(self.classes or [], skipinitialspace=True)
        column_names = self.columns.split(",") if self.columns else []
        values = {
            "classes": tuple(name.strip() for row in class_rows for name in row if name.strip()),
            "rename": _parse_renames(self.rename),
            "label_column": self.label_column,
            "labels": self.labels,
            "columns": tuple(name.strip() for name in column_names),
        }
        settings: dict[str, Any] = {key: value for key, value in values.items() if value}
        if channel is not None:
            settings["channel"] = channel
        return settings


def expand_option_groups(
    *, exclude: tuple[str, ...] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that lets a command take `SourceOptions` and `LabelOptions` parameters.

    Typer sees one option for each field of such a parameter, except the fields in `exclude`.
    """

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        groups, parameters = {}, []
        for parameter in inspect.signature(command).parameters.values():
            if parameter.annotation in (SourceOptions, LabelOptions):
                groups[parameter.name] = parameter.annotation
                parameters += [
                    parameter.replace(name=field.name, annotation=field.type, default=field.default)
                    for field in fields(parameter.annotation)
                    if field.name not in exclude
                ]
            else:
                parameters.append(parameter)

        @wraps(command)
        def call_command(**arguments: Any) -> None:
            for name, group in groups.items():
                keys = [field.name for field in fields(group) if field.name not in exclude]
                arguments[name] = group(**{key: arguments.pop(key) for key in keys})
            command(**arguments)

        call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return call_command

    return decorate_command


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    """Parse `KEY=VALUE` pairs. Values are TOML, except that strings need no quotes.

    >>> parse_settings(["alpha=0.2", "fusion=logistic", "scales=[1, 2]"])
    {'alpha': 0.2, 'fusion': 'logistic', 'scales': [1, 2]}
    """
    settings = {}
    for pair in pairs or []:
        key, separator, text = (part.strip() for part in pair.partition("="))
        if not separator:
            raise typer.BadParameter(f"expected KEY=VALUE; got {pair!r}", param_hint="--set")
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = text
    return settings


def parse_thresholds(values: list[str] | None) -> float | dict[str, float] | None:
    """Parse `SCORE` and `CLASS=SCORE` values into the library's `threshold`.

    >>> parse_thresholds(["0.5"]), parse_thresholds(["dog=0.9", "0.5"])
    (0.5, {'dog': 0.9, '*': 0.5})
    """
    from keras_sed.inference.class_selection import OTHER_CLASSES, check_threshold

    thresholds = {}
    for value in values or []:
        name, separator, text = (part.strip() for part in value.rpartition("="))
        try:
            check_threshold(float(text))
        except ValueError as error:
            raise typer.BadParameter(
                f"expected SCORE or CLASS=SCORE, with a score from 0 to 1; got {value!r}",
                param_hint="--threshold",
            ) from error
        thresholds[name if separator else OTHER_CLASSES] = float(text)
    return thresholds[OTHER_CLASSES] if [*thresholds] == [OTHER_CLASSES] else thresholds or None


def parse_tables(pairs: list[str] | None) -> dict[PathLike, PathLike]:
    """Parse `TABLE=DIR` pairs.

    A path may contain `=`, so each pair is split at the first `=` that follows an existing file.
    """
    tables: dict[PathLike, PathLike] = {}
    for pair in pairs or []:
        indices = [index for index, character in enumerate(pair) if character == "="]
        if not indices or pair.endswith("="):
            raise typer.BadParameter(f"expected TABLE=DIR; got {pair!r}")
        split_index = next((index for index in indices if Path(pair[:index]).is_file()), indices[0])
        table = Path(pair[:split_index])
        directory = Path(pair[split_index + 1 :]).expanduser()  # A shell leaves a ~ after the =.
        if tables.setdefault(table, directory) != directory:
            raise typer.BadParameter(
                f"{table} is paired with two directories, {tables[table]} and {directory}: "
                "pass their common parent"
            )
    return tables


def _parse_renames(pairs: list[str] | None) -> dict[str, str]:
    new_names = {}
    for pair in pairs or []:
        old_name, separator, new_name = (part.strip() for part in pair.rpartition("="))
        if not (separator and new_name):
            raise typer.BadParameter(f"expected OLD=NEW; got {pair!r}", param_hint="--rename")
        new_names[old_name] = new_name
    return new_names
