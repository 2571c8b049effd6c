"""Partial labels: which regions of a recording are annotated, and which are unknown.

An *annotation* is any row of a label file. Besides events, those can be:

- an unnamed or uncertain span, which has an empty label and is excluded from training and scoring;
- with partial labels, a `background` span, or a `not CLASS` span;
- in a review, a rejected detection.

`split_annotations` turns them into a recording's events and its `AnnotatedRegions`. Inside an
annotated region, time that no event covers is a known negative. Outside, it is unknown.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from keras_sed.events import MAX_SECONDS, POINT_FRAMES, Event, Status
from keras_sed.labels.names import normalize_name
from keras_sed.labels.points import widen_points
from keras_sed.types import FloatArray

# A time span that is annotated for the class `label`, or for every class if `label` is empty.
# With `Status.EXHAUSTIVE`, it comes from labels that are complete for only some of the classes.
# Any other region with a label is an explicit negative. It is stored as an `Event`, because
# regions are shifted, cropped and renamed by the same code as events.
Region: TypeAlias = Event
# A recording's regions. None means that all of it is annotated for every class.
AnnotatedRegions: TypeAlias = tuple[Region, ...] | None

BACKGROUND_LABELS = {"negative", "negatives", "background", "backgrounds"}
NEGATION_PREFIX = "not "
# A point that is drawn this close to a rejected point corrects it.
_SAME_POINT_SECONDS = 0.02
_WHOLE_RECORDING = Region(0.0, MAX_SECONDS, "")


def is_event(annotation: Event) -> bool:
    """Return whether `annotation` is an event, and not an unnamed, uncertain or rejected span."""
    return bool(annotation.label) and annotation.status != Status.REJECTED


def is_reviewed(annotation: Event) -> bool:
    """Return whether `annotation` is a detection that a review confirmed or rejected."""
    return annotation.status in (Status.CONFIRMED, Status.REJECTED)


def is_explicit_negative(region: Region) -> bool:
    """Return whether `region` comes from a `not CLASS` span or a rejected detection."""
    return bool(region.label) and region.status != Status.EXHAUSTIVE


def is_exhaustive(regions: AnnotatedRegions) -> bool:
    """Return whether the labels are exhaustive for the classes that they cover."""
    if regions is None:
        return True
    return bool(regions) and all(region.status == Status.EXHAUSTIVE for region in regions)


def is_fully_annotated(regions: AnnotatedRegions, label: str) -> bool:
    """Return whether the whole recording is annotated for the class `label`."""
    return regions is None or any(
        region.onset == 0
        and region.offset == MAX_SECONDS
        and normalize_name(region.label) in ("", normalize_name(label))
        for region in regions
    )


def split_annotations(
    annotations: Sequence[Event], *, partial: bool
) -> tuple[tuple[Event, ...], AnnotatedRegions]:
    """Split one recording's `annotations` into its events and its annotated regions.

    With `partial`, the regions are the `background` spans, for every class, and the `not CLASS`
    and rejected spans, for one class. Otherwise the whole recording is annotated. A review is
    always partial, and a recording without annotations is always negative. Unnamed and uncertain
    spans are subtracted from the regions, and so is an event drawn inside a rejected span.
    """
    partial |= all(map(is_reviewed, annotations))
    events: list[Event] = []
    regions: list[Region] = []
    for annotation in annotations:
        if annotation.status == Status.REJECTED:
            regions.append(annotation)
        elif partial and normalize_name(annotation.label) in BACKGROUND_LABELS:
            regions.append(annotation.with_names(label=""))
        elif partial and normalize_name(annotation.label).startswith(NEGATION_PREFIX):
            absent_class = annotation.label[len(NEGATION_PREFIX) :].strip()
            regions.append(annotation.with_names(label=absent_class))
        elif annotation.label:
            events.append(annotation)
    regions = _subtract_drawn_events(regions, events)
    (spans,) = widen_points(annotations)
    unknown_spans = [(span.onset, span.offset) for span in spans if not span.label]
    is_partial = partial and annotations
    return tuple(events), exclude_spans(tuple(regions) if is_partial else None, unknown_spans)


def exclude_spans(
    regions: AnnotatedRegions, spans: Iterable[tuple[float, float]]
) -> AnnotatedRegions:
    """Return `regions` without `spans`, which are `(onset, offset)` pairs."""
    sorted_spans = sorted(spans)
    if regions is None and not sorted_spans:
        return None
    return tuple(
        part
        for region in ((_WHOLE_RECORDING,) if regions is None else regions)
        for part in _subtract_spans(region, sorted_spans)
    )


def restrict_to_classes(regions: AnnotatedRegions, classes: Sequence[str]) -> tuple[Region, ...]:
    """Replace each region that is annotated for every class by one for each of `classes`."""
    class_regions: list[Region] = []
    for region in (_WHOLE_RECORDING,) if regions is None else regions:
        if region.label:
            class_regions.append(region)
        else:
            class_regions += (
                Region(region.onset, region.offset, label, status=Status.EXHAUSTIVE)
                for label in classes
            )
    return tuple(class_regions)


def compute_annotation_mask(
    regions: Iterable[Region], classes: Sequence[str], *, frame_count: int, hop_seconds: float
) -> FloatArray:
    """Return a mask shaped `(frames, classes)` that is 1 inside `regions`.

    A point, such as a rejected point event, covers the frames that its target would. The frames of
    a class's events are known too. The caller adds those.
    """
    mask = np.zeros((frame_count, len(classes)), np.float32)
    for region in regions:
        radius_frames = POINT_FRAMES // 2 if region.is_point else 0
        start = max(round(region.onset / hop_seconds) - radius_frames, 0)
        stop = max(round(region.offset / hop_seconds) + radius_frames, 0)
        mask[start:stop, classes.index(region.label) if region.label else slice(None)] = 1
    return mask


def select_evaluable_detections(
    detections: Sequence[Event], references: Sequence[Event], regions: AnnotatedRegions
) -> list[Event]:
    """Return the detections that can be scored as true or false positives.

    Those overlap one of `references` of their class, or lie at least half inside its `regions`.
    """
    if regions is None:
        return list(detections)
    spans, reference_spans, region_spans = widen_points(detections, references, regions)
    evaluable_detections = []
    for label in {normalize_name(detection.label) for detection in detections}:
        class_detections = _select_by_label(detections, label)
        class_spans = _select_by_label(spans, label)
        reference_seconds = _compute_overlaps(class_spans, _select_by_label(reference_spans, label))
        annotated_seconds = _compute_overlaps(
            class_spans, _select_by_label(region_spans, label, "")
        )
        durations = np.array([span.offset - span.onset for span in class_spans])
        is_evaluable = (reference_seconds > 0) | (2 * annotated_seconds >= durations)
        evaluable_detections += [class_detections[index] for index in np.flatnonzero(is_evaluable)]
    return evaluable_detections


def select_covered_events(events: Sequence[Event], spans: Sequence[Event]) -> Iterator[Event]:
    """Yield the `events` that lie at least half inside the `spans` of their class."""
    event_spans, spans = widen_points(events, spans)
    for label in sorted({normalize_name(span.label) for span in spans}):
        if class_events := _select_by_label(events, label):
            class_spans = _select_by_label(event_spans, label)
            overlaps = _compute_overlaps(class_spans, _select_by_label(spans, label))
            for event, span, seconds in zip(class_events, class_spans, overlaps, strict=True):
                if seconds > 0 and 2 * seconds >= span.offset - span.onset:
                    yield event


def _subtract_drawn_events(regions: list[Region], events: Sequence[Event]) -> list[Region]:
    """Subtract from each rejected span the confirmed events of its class that correct it.

    An event with exactly the times of a rejected span contradicts it instead, and changes nothing.
    """
    onsets = np.array([event.onset for event in events])
    rejections = [
        region
        for region in filter(is_reviewed, regions)
        if not region.is_point or (np.abs(onsets - region.onset) <= _SAME_POINT_SECONDS).any()
    ]
    rejected_keys = {(span.onset, span.offset, normalize_name(span.label)) for span in rejections}
    drawn_events = [
        event
        for event in select_covered_events(list(filter(is_reviewed, events)), rejections)
        if (event.onset, event.offset, normalize_name(event.label)) not in rejected_keys
    ]
    if not drawn_events:
        return regions
    spans_by_class = defaultdict(list)
    for span in sorted(widen_points(drawn_events)[0], key=lambda span: span.onset):
        spans_by_class[normalize_name(span.label)].append((span.onset, span.offset))
    return [
        part
        for region in regions
        for part in _subtract_spans(region, spans_by_class[normalize_name(region.label)])
    ]


def _select_by_label(events: Iterable[Event], *normalized_labels: str) -> list[Event]:
    return [event for event in events if normalize_name(event.label) in normalized_labels]


def _compute_overlaps(events: Sequence[Event], spans: Sequence[Event]) -> NDArray[np.float64]:
    """Return the seconds of each of `events` that lie in the union of `spans`."""
    # The covered time up to each instant is a piecewise linear function with these breakpoints.
    times, cumulative_seconds = [0.0], [0.0]
    for onset, offset in sorted((span.onset, span.offset) for span in spans):
        start = max(onset, times[-1])
        if offset > start:
            times += start, offset
            total_seconds = cumulative_seconds[-1]
            cumulative_seconds += total_seconds, total_seconds + offset - start
    boundaries = [(event.onset, event.offset) for event in events]
    covered_seconds = np.interp(boundaries, times, cumulative_seconds)
    return covered_seconds[:, 1] - covered_seconds[:, 0]


def _subtract_spans(region: Region, spans: Sequence[tuple[float, float]]) -> Iterator[Region]:
    """Yield the parts of `region` outside `spans`, which are sorted `(onset, offset)` pairs."""
    if region.is_point:
        if not any(onset <= region.onset < offset for onset, offset in spans):
            yield region
        return
    start = region.onset
    for onset, offset in (*spans, (region.offset, region.offset)):
        stop = min(onset, region.offset)
        if stop > start:
            yield replace(region, onset=start, offset=stop)
        start = max(start, offset)
