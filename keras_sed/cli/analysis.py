"""The `summarize` and `extract` commands."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import keras_sed
from keras_sed.cli.options import LabelOptions, ZoneOption
from keras_sed.errors import InputError

logger = logging.getLogger(__name__)

EventsArgument = Annotated[
    Path, Argument(metavar="EVENTS", help="Output of detect or search, or any other labels.")
]
ClassesOption = Annotated[
    list[str] | None,
    Option(metavar="A,B", help="Use only these classes. Repeatable. Default: all classes."),
]
LabelColumnOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Column that contains the class names. Default: inferred from the header.",
    ),
]
MinScoreOption = Annotated[
    float | None,
    Option(min=0, max=1, metavar="SCORE", help="Use only events with at least this score."),
]


def summarize_events(
    events: EventsArgument,
    audio: Annotated[
        list[Path] | None,
        Option(
            metavar="DIR",
            help="The audio that detect was given, for recorded time and start times. Repeatable.",
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="A,B",
            help="Group by any of file, directory, day and hour. Repeatable. "
            "Default: one group for everything.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Output file: .tsv, .csv, or .html for a report with plots. "
            "Default: standard output.",
        ),
    ] = None,
    depth: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Number of levels below --audio that make a directory, such as 1 for "
            "SITE/card/Data. Default: all.",
        ),
    ] = None,
    classes: ClassesOption = None,
    threshold: MinScoreOption = None,
    label_column: LabelColumnOption = None,
    zone: ZoneOption = None,
    output_zone: Annotated[
        str | None,
        Option(
            metavar="ZONE",
            help="Time zone of days and hours, such as Europe/Berlin or +02:00. "
            "Default: each recorder's clock.",
        ),
    ] = None,
    all_files: Annotated[
        bool,
        Option(
            "--all-files",
            help="Count recordings that EVENTS does not list, as time without events.",
        ),
    ] = False,
    keep_overlaps: Annotated[
        bool,
        Option("--keep-overlaps", help="Count time that two files of one recorder cover twice."),
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
) -> None:
    """Count events and recorded time by file, directory, day or hour."""
    from keras_sed.analysis.summary import create_options, write_summary

    destination = sys.stdout if out is None or out == Path("-") else out
    try:
        options = create_options(
            by or (), depth, zone, output_zone, all_files, keep_overlaps, destination
        )
    except InputError as error:
        raise typer.BadParameter(str(error)) from error
    counts = write_summary(
        events,
        audio,
        destination,
        options,
        _parse_classes(classes),
        threshold,
        label_column or "",
        overwrite,
    )
    if destination is out:
        logger.info("Wrote %s", out)
    if counts.failures:
        raise InputError(f"{len(counts.failures)} files could not be read")


def extract_clips(
    events: EventsArgument,
    audio: Annotated[list[Path], Argument(metavar="AUDIO", help="Audio files or directories.")],
    out: Annotated[Path, Option(metavar="DIR", help="Directory to write.")],
    padding: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Audio to add on each side of an event.")
    ] = 0.5,
    best: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Keep the N highest-scoring events of each class."),
    ] = None,
    classes: ClassesOption = None,
    threshold: MinScoreOption = None,
    label_column: LabelColumnOption = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace --out, if it is an output of extract.")
    ] = False,
) -> None:
    """Write a WAV clip of each event, at the original rate, in a directory for each class."""
    summary = keras_sed.extract(
        events,
        audio,
        out,
        padding=padding,
        best=best,
        classes=_parse_classes(classes),
        threshold=threshold,
        label_column=label_column or "",
        overwrite=overwrite,
    )
    logger.info("Wrote %d clips to %s", summary.clip_count, out)
    if summary.failures:
        raise InputError(f"events of {len(summary.failures)} files could not be extracted")


def _parse_classes(values: list[str] | None) -> tuple[str, ...]:
    return LabelOptions(classes=values).to_settings().get("classes", ())
