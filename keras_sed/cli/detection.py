"""The `detect` and `review` commands."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import keras_sed
from keras_sed.cli.options import (
    ChannelOption,
    ClusterOption,
    LabelOptions,
    ListClassesOption,
    ModelArgument,
    ModelClassesOption,
    ThresholdOption,
    WorkersOption,
    ZoneOption,
    expand_option_groups,
    parse_thresholds,
)
from keras_sed.errors import InputError
from keras_sed.labels.writers import FormatName
from keras_sed.reviewing.selection import Order

logger = logging.getLogger(__name__)


def detect_events(
    model: ModelArgument,
    audio: Annotated[
        list[Path],
        Argument(metavar="AUDIO", help="Audio files or directories, or files saved by --scores."),
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="Output file; for the audacity and raven formats, a directory. "
            "For raven, FILE.txt is one table for all recordings. "
            "Default: standard output.",
        ),
    ] = None,
    output_format: Annotated[
        FormatName | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="Output format: tsv, csv, jsonl, audacity or raven. "
            "Default: csv or jsonl if --out has that extension, or else tsv.",
        ),
    ] = None,
    classes: ModelClassesOption = None,
    _: ListClassesOption = False,
    threshold: ThresholdOption = None,
    channel: ChannelOption = None,
    tags: Annotated[
        bool, Option("--tags", help="Audio tagging: list each file's classes, without times.")
    ] = False,
    measure: Annotated[
        bool,
        Option("--measure", help="Add each event's low_hz, high_hz, peak_hz and snr_db."),
    ] = False,
    scores: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Also save the frame scores here, to try other thresholds without the audio.",
        ),
    ] = None,
    zone: ZoneOption = None,
    workers: WorkersOption = None,
    cluster: ClusterOption = None,
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Allow existing results in --out to be discarded or replaced."),
    ] = False,
) -> None:
    """Detect events in recordings, and write a table of them.

    With --out, repeating the command resumes: it processes only new, changed or unfinished files.
    """
    from keras_sed.inference.loading import is_model

    if not is_model(model) and is_model(audio[-1]):
        raise typer.BadParameter("the model comes first, and then the audio")
    if out == Path("-"):
        out = None
    summary = keras_sed.detect(
        model,
        audio,
        out or sys.stdout,
        format=output_format,
        classes=classes or (),
        threshold=parse_thresholds(threshold),
        channel=channel,
        tags=tags,
        measure=measure,
        scores=scores,
        zone=zone,
        workers=workers,
        cluster=cluster,
        overwrite=overwrite,
    )
    if out:
        logger.info("Wrote %d %s to %s", summary.events, "tags" if tags else "events", out)
    if summary.failures:
        raise InputError(f"{len(summary.failures)} of {summary.recordings} files could not be read")


@expand_option_groups(exclude=("classes", "labels"))
def write_review_page(
    *,
    paths: Annotated[
        list[str],
        Argument(
            metavar="[MODEL] AUDIO...",
            help="A model, as for detect, which is optional with --events; then "
            "audio files or directories.",
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="HTML file to write.")],
    events: Annotated[
        Path | None,
        Option(metavar="PATH", help="Output of detect for AUDIO. Default: run the detection now."),
    ] = None,
    reference: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="Reference labels, to show missed events and false alarms. "
            "The options for reading labels apply to it.",
        ),
    ] = None,
    order: Annotated[
        Order,
        Option(
            "--order",
            metavar="ORDER",
            help="Which events to show. sample: spread over classes and scores, to estimate "
            "precision. score: the highest scores. uncertain: the most informative for training, "
            "also under the threshold.",
        ),
    ] = "sample",
    limit: Annotated[int, Option(metavar="N", help="Maximum number of events.")] = 500,
    reviewed: Annotated[
        list[Path] | None,
        Option(metavar="TABLE", help="An earlier review, whose events are omitted. Repeatable."),
    ] = None,
    classes: ModelClassesOption = None,
    threshold: ThresholdOption = None,
    channel: ChannelOption = None,
    label_options: LabelOptions,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
) -> None:
    """Write an offline HTML page on which to play detections, and confirm or correct them."""
    from keras_sed.inference.loading import is_model

    has_model = events is None or is_model(paths[0])
    audio = paths[1:] if has_model else paths
    if not audio:
        raise typer.BadParameter("give MODEL and AUDIO, or AUDIO and --events")
    summary = keras_sed.review(
        paths[0] if has_model else None,
        audio,
        out,
        events=events,
        reference=reference,
        order=order,
        limit=limit,
        reviewed=reviewed or (),
        classes=classes or (),
        threshold=parse_thresholds(threshold),
        channel=channel,
        trust_detections=label_options.trust_detections,
        overwrite=overwrite,
        **label_options.to_settings(),
    )
    logger.info("Wrote %s, with %d of %d events", out, summary.shown_count, summary.total_count)
    if summary.failures:
        raise InputError(f"{len(summary.failures)} files could not be read")
