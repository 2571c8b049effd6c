"""The `search` and `discover` commands."""

import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import keras_sed
from keras_sed.cli.options import (
    ClusterOption,
    LabelOptions,
    WorkersOption,
    ZoneOption,
    expand_option_groups,
)
from keras_sed.errors import InputError

logger = logging.getLogger(__name__)

AudioArgument = Annotated[list[Path], Argument(metavar="AUDIO", help="Audio files or directories.")]
PretrainedOption = Annotated[
    str | None,
    Option(
        metavar="yamnet|FILE",
        help="Also compare the embeddings of YAMNet, or of a .tflite model such as BirdNET.",
    ),
]
IndexOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="Directory of the index. Default: in the user's cache directory."),
]
SampleRateOption = Annotated[
    int | None,
    Option(
        metavar="HZ",
        help="Sample rate of the analysis. A lower one resolves low sounds better. "
        "Default: the recordings' own, up to 32000 unless they are ultrasonic.",
    ),
]
ChannelOption = Annotated[
    int | None,
    Option(min=0, metavar="N", help="Audio channel to use, from 1. Default: the mean of all."),
]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace an existing file.")]


@expand_option_groups(exclude=("labels",))
def search_recordings(
    *,
    examples: Annotated[
        Path,
        Argument(
            metavar="EXAMPLES",
            help="One clip, a directory with a directory of clips per class, labelled "
            "recordings, or a label file such as a review.",
        ),
    ],
    audio: AudioArgument,
    out: Annotated[
        Path | None,
        Option(
            metavar="TABLE", help="Table to write: tsv, csv or jsonl. Default: standard output."
        ),
    ] = None,
    pretrained: PretrainedOption = None,
    limit: Annotated[
        int, Option(min=1, metavar="N", help="Maximum number of events of each class.")
    ] = 1000,
    threshold: Annotated[
        float | None, Option(min=0, max=1, metavar="SCORE", help="Minimum score. Default: none.")
    ] = None,
    index: IndexOption = None,
    sample_rate: SampleRateOption = None,
    channel: ChannelOption = None,
    zone: ZoneOption = None,
    workers: WorkersOption = None,
    cluster: ClusterOption = None,
    label_options: LabelOptions,
    overwrite: OverwriteOption = False,
) -> None:
    """Find the sounds in recordings that are like your examples, ranked by score.

    It needs no model. Recordings are indexed once, so later searches are quick.
    """
    if out == Path("-"):
        out = None
    result = keras_sed.search(
        examples,
        audio,
        out or sys.stdout,
        pretrained=pretrained,
        limit=limit,
        threshold=threshold,
        index=index,
        sample_rate=sample_rate,
        channel=channel,
        zone=zone,
        workers=workers,
        cluster=cluster,
        trust_detections=label_options.trust_detections,
        overwrite=overwrite,
        **label_options.to_settings(),
    )
    if out:
        logger.info("Wrote %d events to %s", len(result.events), out)
    if result.failures:
        raise InputError(f"{len(result.failures)} of {result.recordings} files could not be read")


def discover_sounds(
    audio: AudioArgument,
    out: Annotated[Path, Option(metavar="PAGE", help="HTML file to write.")],
    pretrained: PretrainedOption = None,
    clusters: Annotated[
        int, Option(min=1, metavar="N", help="Maximum number of clusters. More clusters are purer.")
    ] = 40,
    index: IndexOption = None,
    sample_rate: SampleRateOption = None,
    channel: ChannelOption = None,
    workers: WorkersOption = None,
    cluster: ClusterOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Cluster the sounds in unlabelled recordings, and write a page on which to name them."""
    result = keras_sed.discover(
        audio,
        out,
        pretrained=pretrained,
        clusters=clusters,
        index=index,
        sample_rate=sample_rate,
        channel=channel,
        workers=workers,
        cluster=cluster,
        overwrite=overwrite,
    )
    logger.info(
        "Wrote %s, with %d of %d sounds in %d clusters. Open it in a browser",
        out,
        len(result.events),
        result.total_count,
        result.cluster_count,
    )
    if result.failures:
        raise InputError(f"{len(result.failures)} files could not be read")
