"""`review`: selecting events, and rendering them as one self-contained HTML file."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from keras_sed.audio import find_audio_files
from keras_sed.batch.job import compute_stamp
from keras_sed.errors import InputError
from keras_sed.events import Event, EventTable
from keras_sed.file_utils import check_output_path, write_atomically
from keras_sed.inference.class_selection import Threshold, check_threshold
from keras_sed.inference.detector import Detector
from keras_sed.inference.loading import resolve_detector
from keras_sed.inference.serialization import serialize_settings
from keras_sed.labels.colours import colours
from keras_sed.labels.names import get_canonical_names, normalize_name
from keras_sed.labels.readers import read_annotations
from keras_sed.labels.writers import escape_text
from keras_sed.reviewing.candidates import (
    classify_events,
    detect_candidates,
    detect_events,
    exclude_overlapping_events,
    filter_events,
    resolve_recordings,
)
from keras_sed.reviewing.document import compute_id, render_document
from keras_sed.reviewing.legacy_ids import compute_legacy_id
from keras_sed.reviewing.selection import Order, ReviewEvent, select_events
from keras_sed.reviewing.snippets import AudioOptions, create_snippet
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

MAX_LIMIT = 5000
# The step of the arrow keys, if there is no model whose hop could set it.
_DEFAULT_STEP_SECONDS = 0.01
_ASSET_NAMES = ("page.html", "page.css", "state.js", "marks_table.js", "card.js", "page.js")


class PageSummary(NamedTuple):
    """The result of `review`.

    Attributes:
        shown_count: The number of events on the page.
        total_count: The number of events from which those were selected.
        failures: The error message of each recording that could not be read, by file name.
    """

    shown_count: int
    total_count: int
    failures: dict[str, str]


def review(
    model: PathLike | Detector | None,
    audio: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    events: EventTable | PathLike | None = None,
    reference: EventTable | PathLike | None = None,
    order: Order = "sample",
    limit: int = 500,
    reviewed: PathLike | Sequence[PathLike] = (),
    classes: str | Sequence[str] = (),
    threshold: Threshold | None = None,
    channel: int | None = None,
    label_column: str = "",
    columns: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    trust_detections: bool = False,
    overwrite: bool = False,
) -> PageSummary:
    """Write an offline HTML page on which to play detections, and confirm or correct them.

    The page embeds the audio around each event. An unreadable recording is logged and skipped.

    Args:
        model: A detector, its directory, a TF Serving URL, `yamnet`, or a classifier's `.tflite`.
            With `events`, it may be None.
        audio: Audio files and directories.
        out: The HTML file to write.
        events: The output of `detect` for `audio`, as a table or a path. Default: run `model`.
        reference: Reference events, as a table or a path, to show misses and false alarms.
        order: `"sample"` spreads events over classes and scores, to estimate precision. `"score"`
            takes the highest scores. `"uncertain"` takes the most informative for training,
            including candidates under the threshold.
        limit: The maximum number of events, from 1 to 5000.
        reviewed: Tables of earlier reviews. An event that overlaps a mark of its class is omitted.
        classes: The classes to show, in any letter case. Default: all.
        threshold: One threshold for every class, from 0 to 1, or a mapping as for
            `Detector.with_threshold`. Default: the model's.
        channel: Audio channel to use, from 1; 0 for the mean. Default: the training channel.
        label_column: The column of class names in `reference`. Default: inferred from the header.
        columns: The column names of `reference`, if it has no header.
        rename: A mapping from old to new class names, applied to `reference`.
        trust_detections: Accept a `reference` that a detector wrote.
        overwrite: Replace `out` if it exists.

    Returns:
        A `PageSummary`: the `shown_count` of events on the page, their `total_count` before
        selection, and the `failures`, which map unreadable recordings to error messages.

    Raises:
        InputError: If an argument is out of range, `out` exists, or a table names none of the
            recordings.

    Example:
        ```python
        keras_sed.review("model", "recordings", "page.html", events="events.tsv")
        ```
    """
    _check_arguments(order, limit, threshold)
    check_output_path(Path(out), is_directory=False, overwrite=overwrite)
    files = find_audio_files(audio)
    if isinstance(reference, str | os.PathLike):
        reference = read_annotations(
            reference,
            label_column=label_column,
            columns=columns,
            rename=rename,
            trust_detections=trust_detections,
        )
    references = None if reference is None else resolve_recordings(reference, files, "reference")
    marks = _read_marks(reviewed, files)
    detector = None if model is None else resolve_detector(model, threshold, channel, classes)
    thresholds = {}
    if detector:
        thresholds = dict(
            zip(detector.classes, detector.description.decoding.thresholds, strict=True)
        )

    failures: dict[str, str] = {}
    if events is not None:
        detections = _read_detections(events, files)
        detections, references = filter_events(detections, references, detector, classes, threshold)
    elif detector is None:
        raise InputError("review needs a `model` (MODEL), or a table of `events` (--events)")
    elif order == "uncertain":
        detections = detect_candidates(detector, files, failures, marks, limit)
    else:
        detections = detect_events(detector, files, failures)
    if events is None:
        _, references = filter_events([], references, detector, classes, None)
    candidate_thresholds = thresholds if events is None and order == "uncertain" else {}
    candidates = classify_events(detections, references, candidate_thresholds)
    unmarked_events = set(exclude_overlapping_events([event for event, _ in candidates], marks))

    class_names = get_canonical_names(event.label for event, _ in candidates)
    class_names |= get_canonical_names(thresholds)
    candidates = [
        ReviewEvent(event.with_names(label=class_names[normalize_name(event.label)]), kind)
        for event, kind in candidates
        if event in unmarked_events and event.filename not in failures
    ]
    selection = select_events(candidates, limit, order, thresholds, marks)
    cards = _create_cards(selection, files, detector, channel, failures)
    page_name = escape_text(Path(out).stem)
    html = _render_page(page_name, cards, candidates, order, list(class_names.values()), detector)
    with write_atomically(Path(out), is_directory=False, overwrite=overwrite) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
    return PageSummary(len(cards), len(candidates), failures)


def _check_arguments(order: str, limit: int, threshold: Threshold | None) -> None:
    if order not in get_args(Order):
        raise InputError(f"order must be one of {', '.join(get_args(Order))}; got {order!r}")
    if not 1 <= limit <= MAX_LIMIT:
        raise InputError(f"limit must be 1 to {MAX_LIMIT}; got {limit}")
    if threshold is not None:
        check_threshold(threshold)


def _read_marks(paths: PathLike | Sequence[PathLike], files: Mapping[str, Path]) -> list[Event]:
    """Return the confirmed and the rejected events of the review tables at `paths`."""
    marks: list[Event] = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        table = resolve_recordings(read_annotations(path), files, "reviewed")
        marks += (*table, *table.rejected)
    return marks


def _read_detections(events: EventTable | PathLike, files: Mapping[str, Path]) -> list[Event]:
    if not isinstance(events, EventTable):  # Rows that are not yet reviewed belong on the page.
        events = read_annotations(events, trust_detections=True, use_status=False)
    return [event for event in resolve_recordings(events, files, "events") if event.label]


def _create_cards(
    selection: Sequence[ReviewEvent],
    files: Mapping[str, Path],
    detector: Detector | None,
    channel: int | None,
    failures: dict[str, str],
) -> list[dict[str, Any]]:
    """Return the page's data for each of `selection`, and add unreadable files to `failures`."""
    options, get_legacy_id = AudioOptions(channel=channel or 0), None
    if detector:
        options = AudioOptions(
            detector.description.front_end.sample_rate,
            detector.channel,
            allow_mono=detector.channel == detector.training_channel,
        )
        # A legacy ID costs more than a snippet, and version 0.1.0 loads only format 1.
        if serialize_settings(detector.description)[1] == 1:
            get_legacy_id = partial(compute_legacy_id, detector)

    def create_card(candidate: ReviewEvent) -> dict[str, Any] | None:
        event, path = candidate.event, files[candidate.event.filename]
        try:
            snippet = create_snippet(path, event, options)
        except InputError as error:
            logger.error("Skipped %s", failures.setdefault(event.filename, str(error)))
            return None
        return {
            "file": escape_text(event.filename),  # The page writes it to the table of marks.
            "stamp": compute_stamp(path),
            "onset": event.onset,
            "offset": event.offset,
            "label": event.label,
            "score": event.score,
            "kind": candidate.kind,
            "legacyId": get_legacy_id(path, event) if get_legacy_id else None,
            "snippet": snippet,
        }

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(filter(None, pool.map(create_card, selection)))


def _render_page(
    name: str,
    cards: list[dict[str, Any]],
    candidates: Sequence[ReviewEvent],
    order: Order,
    classes: Sequence[str],
    detector: Detector | None,
) -> str:
    """Return the HTML. Its ID, which keys its marks, is the same if it is written again."""
    identities = [
        [card[key] for key in ("file", "stamp", "onset", "offset", "label")] for card in cards
    ]
    stratum_sizes = Counter(candidate.stratum for candidate in candidates)
    sample_sizes = Counter((card["label"], card["kind"]) for card in cards)
    for card in cards:
        stratum = card["label"], card["kind"]
        card.update(stratumSize=stratum_sizes[stratum], sampleSize=sample_sizes[stratum])
    model_colours = colours(detector.classes if detector else ())
    page_data = {
        "id": compute_id(name, identities),
        "downloadName": f"{name}.tsv" if "review" in name.lower() else f"{name}-review.tsv",
        "order": order,
        "totalCount": len(candidates),
        "colours": list((model_colours | colours(classes)).items()),
        "stepSeconds": detector.hop_seconds if detector else _DEFAULT_STEP_SECONDS,
        "cards": cards,
    }
    assets = [Path(__file__).with_name(asset_name) for asset_name in _ASSET_NAMES]
    return render_document(f"{name}: review of {len(cards)} events", assets, page_data)
