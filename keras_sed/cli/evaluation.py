"""The `evaluate` and `calibrate` commands."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import keras_sed
from keras_sed.cli.options import (
    ChannelOption,
    LabelOptions,
    ModelOutputOption,
    OverwriteOption,
    Paths,
    SettingsOption,
    SkipMissingOption,
    SourceOptions,
    expand_option_groups,
    parse_settings,
)
from keras_sed.file_utils import check_output_path, write_atomically

if TYPE_CHECKING:
    from keras_sed.report import Report, TagReport

logger = logging.getLogger(__name__)

_CURVE_SUFFIXES = (".tsv", ".png", ".svg", ".pdf")


@expand_option_groups()
def evaluate_detections(
    *,
    reference: Annotated[
        Path,
        Argument(
            metavar="REFERENCE",
            help="Ground truth events or tags: a label file, or a directory of them.",
        ),
    ],
    estimate: Annotated[
        str,
        Argument(
            metavar="ESTIMATE", help="Output of detect, or a model to run on REFERENCE's audio."
        ),
    ],
    audio: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="With a model: the audio directory. Default: the directory of REFERENCE.",
        ),
    ] = None,
    psds: Annotated[
        bool,
        Option(
            "--psds", help="With a model: add the polyphonic sound detection scores, PSDS1 and 2."
        ),
    ] = False,
    curves: Annotated[
        bool,
        Option("--curves", help="Add average precision, and the recall at several precisions."),
    ] = False,
    curves_out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Write the precision-recall curves: a table (.tsv) or a plot (.png, .svg, .pdf). "
            "Implies --curves.",
        ),
    ] = None,
    overwrite: OverwriteOption = False,
    confusion: Annotated[
        bool,
        Option("--confusion", help="Add the confusion table, with misses and false positives."),
    ] = False,
    tags: Annotated[
        bool, Option("--tags", help="Score which classes each file contains, ignoring times.")
    ] = False,
    skip_missing: SkipMissingOption = False,
    protocol: Annotated[
        Literal["dcase2019", "dcase2017"] | None,
        Option(
            metavar="NAME",
            help="Matching rule. dcase2019: onset within 0.2 s, and offset within 0.2 s or 20% of "
            "the event's length. dcase2017: onset within 0.5 s. "
            "Default: dcase2019, with a shorter collar for short events.",
        ),
    ] = None,
    files: Annotated[
        Literal["reference", "all"] | None,
        Option(
            metavar="SCOPE",
            help="For detections in files that REFERENCE does not list. reference: ignore them. "
            "all: count them as false alarms. Default: fail.",
        ),
    ] = None,
    collar: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Onset and offset tolerance. Default: the protocol's."),
    ] = None,
    offset_share: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="Offset tolerance as a fraction of the event's length, from 0 to 1. "
            "Default: the protocol's.",
        ),
    ] = None,
    segment: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Segment length of the segment-based metrics. Default: 1."),
    ] = None,
    label_options: LabelOptions,
    channel: ChannelOption = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Score detections or a model against reference labels: F1, precision, recall, error rate."""
    from keras_sed.inference.loading import is_model, resolve_detector

    if channel is not None and not is_model(estimate):
        raise typer.BadParameter("--channel needs a model as ESTIMATE")
    if curves_out:
        if curves_out.suffix.lower() not in _CURVE_SUFFIXES:
            raise typer.BadParameter(f"--curves-out must end in {', '.join(_CURVE_SUFFIXES)}")
        check_output_path(curves_out, is_directory=False, overwrite=overwrite)
    report = keras_sed.evaluate(
        reference,
        resolve_detector(estimate, None, channel) if is_model(estimate) else estimate,
        audio=audio,
        psds=psds,
        curves=curves or curves_out is not None,
        confusion=confusion,
        tags=tags,
        trust_detections=label_options.trust_detections,
        skip_missing=skip_missing,
        protocol=protocol,
        files=files,
        collar_seconds=collar,
        offset_share=offset_share,
        segment_seconds=segment,
        **label_options.to_settings(),
    )
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    if curves_out:
        with write_atomically(curves_out, is_directory=False, overwrite=overwrite) as path:
            _write_curves(report, path, curves_out.suffix.lower())
        logger.info("Wrote %s", curves_out)


def _write_curves(report: "Report | TagReport", path: Path, suffix: str) -> None:
    from keras_sed.evaluation.curves import format_curve_table
    from keras_sed.report import Report

    assert isinstance(report, Report)
    assert report.curves
    if suffix == ".tsv":
        path.write_text(format_curve_table(report.curves), encoding="utf-8", newline="")
    else:
        figure = keras_sed.viz.precision_recall(report).get_figure(root=True)
        assert figure
        figure.savefig(path, format=suffix[1:], dpi=150)


@expand_option_groups(exclude=("weak", "unlabelled", "classes"))
def calibrate_model(
    *,
    model: Annotated[Path, Argument(metavar="MODEL", help="Model directory from train or export.")],
    out: ModelOutputOption,
    data: Annotated[
        Paths,
        Argument(
            metavar="DATA",
            help="Directories of labelled recordings, or soundbanks, not used in training.",
        ),
    ] = None,
    sources: SourceOptions,
    max_false_alarms_per_hour: Annotated[
        float | None,
        Option(
            min=0,
            metavar="RATE",
            help="Raise the thresholds until all classes together have at most this many false "
            "alarms per hour. Default: no limit.",
        ),
    ] = None,
    min_precision: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="Give each class the lowest threshold at which this fraction of its detections "
            "are true, such as 0.9. A class that cannot reach it is disabled. Default: best F1.",
        ),
    ] = None,
    settings: SettingsOption = None,
    label_options: LabelOptions,
    channel: ChannelOption = None,
    skip_missing: SkipMissingOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Tune a model's thresholds and post-processing on your audio, without retraining.

    It writes a new model, and prints its scores on that audio.
    """
    from keras_sed.calibration.from_audio import calibrate_on_sources
    from keras_sed.data.discovery import collect_sources

    source_arguments = sources.to_arguments()
    if not (data or source_arguments):
        raise typer.BadParameter("give DATA, --table or --negative")
    overrides = parse_settings(settings) | label_options.to_settings(channel)
    check_output_path(out, is_directory=True, overwrite=overwrite)
    result = calibrate_on_sources(
        keras_sed.load(model),
        collect_sources(data or (), **source_arguments),
        overrides,
        max_false_alarms_per_hour=max_false_alarms_per_hour,
        min_precision=min_precision,
        skip_missing=skip_missing,
        trust_detections=label_options.trust_detections,
    )
    result.detector.save(out, overwrite=overwrite)
    print(result)
    logger.info("Wrote %s", out)
