"""`discover`: clustering the sounds of unlabelled recordings, on a page where they are named."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_sed.audio import find_audio_files
from keras_sed.batch.job import plan_tasks
from keras_sed.errors import InputError
from keras_sed.events import Event, EventTable
from keras_sed.file_utils import check_output_path, write_atomically
from keras_sed.labels.writers import escape_text
from keras_sed.reviewing.document import compute_id, render_document
from keras_sed.reviewing.snippets import AudioOptions, create_snippet
from keras_sed.searching.clustering import Sound, cluster_sounds, sample_sounds
from keras_sed.searching.index import open_index
from keras_sed.types import PathLike

MAX_CLUSTERS = 200
_SHOWN_COUNT, _QUIET_COUNT = 8, 24
_MIN_CONTEXT_SECONDS, _MAX_CONTEXT_SECONDS = 0.15, 1.0
_ASSET_NAMES = ("discovery.html", "discovery.css", "discovery.js")


class DiscoveryResult(NamedTuple):
    """The result of `discover`.

    Attributes:
        events: The clustered sounds, labelled `cluster 1`, `cluster 2` and so on.
        cluster_count: The number of clusters.
        total_count: The number of salient sounds, of which `events` is a sample.
        failures: The error message of each skipped recording, by name.
    """

    events: EventTable
    cluster_count: int
    total_count: int
    failures: dict[str, str]


def discover(
    audio: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    pretrained: PathLike | None = None,
    clusters: int = 40,
    index: PathLike | None = None,
    sample_rate: int | None = None,
    channel: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    overwrite: bool = False,
) -> DiscoveryResult:
    """Cluster the salient sounds of recordings, and write an offline page on which to name them.

    The page's download is a review table, from which `train` learns. It shares the index of
    `search`. An unreadable recording is logged and skipped.

    Args:
        audio: Audio files and directories.
        out: The HTML file to write.
        pretrained: `yamnet`, or a `.tflite` file whose embeddings are also compared.
        clusters: The maximum number of clusters, from 1 to 200. More clusters are purer.
        index: The directory of the index. Default: `keras-sed/index` in the user's cache.
        sample_rate: The rate of the analysis, in Hz. Default: as in `search`.
        channel: Audio channel to use, from 1. Default: the mean of all channels.
        workers: The number of indexing processes. By default, a large job gets one for each core.
        cluster: The address of a Dask scheduler, whose workers index the recordings.
        overwrite: Replace `out` if it exists.

    Returns:
        A `DiscoveryResult`: the clustered `events`, the `cluster_count`, the `total_count` of
        sounds before sampling, and the `failures`, which map recordings to error messages.

    Raises:
        InputError: If `out` exists, `pretrained` is missing, or there is no salient sound.

    Example:
        ```python
        result = keras_sed.discover("recordings/", "clusters.html")
        print(result.cluster_count)
        ```
    """
    if not 1 <= clusters <= MAX_CLUSTERS:
        raise InputError(f"clusters (--clusters) must be 1 to {MAX_CLUSTERS}; got {clusters}")
    check_output_path(Path(out), is_directory=False, overwrite=overwrite)
    files = find_audio_files(audio)
    tasks = plan_tasks(files)
    audio_index = open_index(index, tasks, sample_rate, channel, pretrained)
    _, failures = audio_index.update(tasks, workers, cluster)
    tasks = [task for task in tasks if task.name not in failures]

    sample = sample_sounds(audio_index, tasks, _QUIET_COUNT)
    if not sample.sounds:
        raise InputError(
            f"found no sound above the background in the {len(tasks)} readable recordings. Check "
            "channel (--channel) and sample_rate (--sample-rate)"
        )
    groups = cluster_sounds(sample.sounds, clusters)
    options = AudioOptions(audio_index.segmenter.sample_rate, audio_index.channel)
    cards = [_create_cluster_card(number, group) for number, group in enumerate(groups, 1)]
    if sample.quiet_spans:
        spans = [_serialize_event(span) | {"margins": [0, 0]} for span in sample.quiet_spans]
        cards.append({"title": "Between sounds", "isQuiet": True, "shown": spans, "others": []})
    html = _render_page(escape_text(Path(out).stem), cards, files, options)
    with write_atomically(Path(out), is_directory=False, overwrite=overwrite) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
    events = (
        sound.event.with_names(label=f"cluster {number}")
        for number, group in enumerate(groups, 1)
        for sound in group
    )
    table = EventTable(events, (task.name for task in tasks))
    return DiscoveryResult(table, len(groups), sample.total_count, failures)


def _create_cluster_card(number: int, sounds: Sequence[Sound]) -> dict[str, Any]:
    """Show `sounds` from the most to the least typical, so that a mixed cluster looks mixed."""
    shown_indices = np.unique(np.linspace(0, len(sounds) - 1, _SHOWN_COUNT).round().astype(int))
    shown, others = [], []
    for index, sound in enumerate(sounds):
        if index in shown_indices:
            context_seconds = _compute_context_seconds(sound.event)
            margins = [min(gap / 2, context_seconds) for gap in (sound.gap_before, sound.gap_after)]
            shown.append(_serialize_event(sound.event) | {"margins": margins})
        else:
            others.append(_serialize_event(sound.event))
    return {"title": f"Cluster {number}", "isQuiet": False, "shown": shown, "others": others}


def _compute_context_seconds(event: Event) -> float:
    return min(max((event.offset - event.onset) / 2, _MIN_CONTEXT_SECONDS), _MAX_CONTEXT_SECONDS)


def _serialize_event(event: Event) -> dict[str, Any]:
    return {"file": escape_text(event.filename), "onset": event.onset, "offset": event.offset}


def _render_page(
    name: str, cards: list[dict[str, Any]], files: Mapping[str, Path], options: AudioOptions
) -> str:
    """Add audio to the shown sounds of `cards`, and return the HTML."""
    paths = {escape_text(filename): path for filename, path in files.items()}

    def add_snippet(sound: dict[str, Any]) -> None:
        event = Event(sound["onset"], sound["offset"], "")
        context_seconds = _compute_context_seconds(event)
        sound["snippet"] = create_snippet(paths[sound["file"]], event, options, context_seconds)

    page_id = compute_id(name, cards)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(add_snippet, (sound for card in cards for sound in card["shown"])))
    page_data = {"id": page_id, "downloadName": f"{name}.tsv", "cards": cards}
    assets = [Path(__file__).with_name(asset_name) for asset_name in _ASSET_NAMES]
    return render_document(f"{name}: clusters of sounds", assets, page_data)
