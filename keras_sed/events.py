"""The `Event` and `EventTable` types, and conversions between events and frames."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Final, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from keras_sed.errors import explain_missing_extra
from keras_sed.report import format_html_table
from keras_sed.types import FloatArray

if TYPE_CHECKING:
    import pandas


COLUMNS = ("filename", "onset", "offset", "event_label", "score")
MEASUREMENT_COLUMNS = ("low_hz", "high_hz", "peak_hz", "snr_db")
# The latest time that a label may have. It also stands for the end of a recording.
MAX_SECONDS = 31 * 24 * 3600
# The length of a point event's training target.
POINT_FRAMES = 8

_PREVIEW_EVENT_COUNT = 20
_MIN_GAP_FRAMES = 2
_MIN_FRAMES_TO_SHORTEN = 4
# A shorter event may cover no frame completely, so fractional targets would lower its peak.
_MIN_FRACTIONAL_FRAMES = 2


class Status:
    """The values of `Event.status`, which is empty for an ordinary event.

    They are plain strings, because users read and compare them. Only `CONFIRMED` is an event: the
    others are the non-event annotations that `keras_sed.labels.partial` interprets.

    Attributes:
        CONFIRMED: A detection that a review confirmed.
        REJECTED: A detection that a review rejected. Its class is absent from that span.
        UNKNOWN: A span that is neither an event nor background. Its label is empty.
        TAG: A weak label: its class occurs somewhere in the recording. It has no length.
        EXHAUSTIVE: A region in which every event of its class is labelled.
    """

    CONFIRMED: Final = "confirmed"
    REJECTED: Final = "rejected"
    UNKNOWN: Final = "unknown"
    TAG: Final = "tag"
    EXHAUSTIVE: Final = "complete"


@dataclass(frozen=True, slots=True)
class Event:
    """One occurrence of a class in a recording.

    Equality and hashing use only `onset`, `offset`, `label`, `score` and `filename`.

    Args:
        onset: The start, in seconds from the start of the recording.
        offset: The end, in seconds from the start of the recording. For a point event, `onset`.
        label: The class name.
        score: The detector's score, from 0 to 1, or None for a reference label.
        filename: The name of the recording.
        origin: The path and row number of the label file that it was read from, for messages.
        status: `"confirmed"` or `"rejected"` if it was read from a review, and otherwise empty.
        low_hz: The lower frequency bound in Hz, if the label format has one.
        high_hz: The upper frequency bound in Hz, if the label format has one.
        peak_hz: The frequency of the strongest spectral peak in Hz, if it was measured.
        snr_db: The signal-to-noise ratio between the frequency bounds in dB, if it was measured.

    Example:
        >>> event = Event(1.0, 2.5, "dog", filename="a.wav")
        >>> event.offset - event.onset
        1.5
    """

    onset: float
    offset: float
    label: str
    score: float | None = None
    filename: str = ""
    origin: tuple[Path, int] | None = field(default=None, compare=False, repr=False)
    status: str = field(default="", compare=False, repr=False)
    low_hz: float | None = field(default=None, compare=False, repr=False)
    high_hz: float | None = field(default=None, compare=False, repr=False)
    peak_hz: float | None = field(default=None, compare=False, repr=False)
    snr_db: float | None = field(default=None, compare=False, repr=False)

    def with_names(self, *, label: str | None = None, filename: str | None = None) -> "Event":
        """Replace `label` or `filename`, several times faster than `dataclasses.replace`."""
        label = self.label if label is None else label
        filename = self.filename if filename is None else filename
        if label == self.label and filename == self.filename:
            return self
        return Event(
            self.onset,
            self.offset,
            label,
            self.score,
            filename,
            self.origin,
            self.status,
            self.low_hz,
            self.high_hz,
            self.peak_hz,
            self.snr_db,
        )

    @property
    def is_point(self) -> bool:
        """Whether it is a point event, which has a time but no duration."""
        return self.offset == self.onset

    @property
    def location(self) -> str:
        """The label file and row that it was read from, or else `filename`, for messages."""
        if not self.origin:
            return self.filename
        path, row = self.origin
        return f"{path}, row {row}"


class EventTable(Sequence[Event]):
    """A sequence of `Event`s that also lists the recordings without events.

    Args:
        events: The events. For a review, the confirmed detections.
        filenames: The names of the recordings. Those that `events` name are added.
        rejected: For a review, the rejected detections. They are not part of the sequence.

    Example:
        >>> table = EventTable([Event(1.0, 2.5, "dog", filename="a.wav")], ["quiet.wav"])
        >>> len(table), table.filenames
        (1, ('quiet.wav', 'a.wav'))
    """

    def __init__(
        self,
        events: Iterable[Event] = (),
        filenames: Iterable[str] = (),
        rejected: Iterable[Event] = (),
    ) -> None:
        self.rejected = tuple(rejected)
        self._events = list(events)
        event_filenames = (event.filename for event in self._events)
        self.filenames = tuple(dict.fromkeys([*filenames, *event_filenames]))

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | Sequence[Event]:
        return self._events[index]

    def __len__(self) -> int:
        return len(self._events)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EventTable) and self.by_file() == other.by_file()

    def __repr__(self) -> str:
        lines = [f"EventTable of {len(self)} events in {len(self.filenames)} recordings"]
        lines += map(str, self[:_PREVIEW_EVENT_COUNT])
        if len(self) > _PREVIEW_EVENT_COUNT:
            lines.append("...")
        return "\n  ".join(lines)

    def _repr_html_(self) -> str:
        rows = [
            (
                event.filename,
                f"{event.onset:.3f}",
                f"{event.offset:.3f}",
                event.label,
                "" if event.score is None else f"{event.score:.3f}",
            )
            for event in self[:_PREVIEW_EVENT_COUNT]
        ]
        caption = f"{len(self)} events in {len(self.filenames)} recordings"
        if len(self) > _PREVIEW_EVENT_COUNT:
            caption += f"; the first {_PREVIEW_EVENT_COUNT} are shown"
        return format_html_table([COLUMNS, *rows], caption)

    def by_file(self) -> dict[str, list[Event]]:
        """Group the events by recording.

        Returns:
            A list of events for each name in `filenames`, empty if the recording has none.

        Example:
            >>> EventTable([], ["quiet.wav"]).by_file()
            {'quiet.wav': []}
        """
        events_by_filename: dict[str, list[Event]] = {filename: [] for filename in self.filenames}
        for event in self._events:
            events_by_filename[event.filename].append(event)
        return events_by_filename

    def rows(self) -> Iterator[tuple[str, float | None, float | None, str | None, float | None]]:
        """Iterate over the rows of the table, recording by recording.

        Returns:
            Tuples of `(filename, onset, offset, event_label, score)`, with times in seconds. A
            recording without events has one row, in which all but `filename` are None.

        Example:
            >>> list(EventTable([Event(1.0, 2.5, "dog", 0.9, "a.wav")]).rows())
            [('a.wav', 1.0, 2.5, 'dog', 0.9)]
        """
        for filename, events in self.by_file().items():
            if not events:
                yield filename, None, None, None, None
            for event in events:
                yield filename, event.onset, event.offset, event.label, event.score

    def to_pandas(self) -> "pandas.DataFrame":
        """Convert `rows()` to a pandas data frame.

        Returns:
            A data frame with the columns `filename`, `onset`, `offset`, `event_label` and `score`.

        Raises:
            ImportError: pandas is not installed.

        Example:
            ```python
            events.to_pandas().groupby("event_label").size()
            ```
        """
        with explain_missing_extra():
            import pandas
        return pandas.DataFrame(self.rows(), columns=list(COLUMNS))


class _EncodedEvent(NamedTuple):
    offset: float
    start_frame: int
    stop_frame: int


def encode_frame_targets(
    events: Iterable[Event],
    classes: Sequence[str],
    *,
    frame_count: int,
    hop_seconds: float,
    fractional: bool = False,
) -> FloatArray:
    """Return targets shaped `(frames, classes)`: 1 where an event covers the centre of a frame.

    An event that covers no centre gets the frame that it lies in. A gap between two events of one
    class is widened to two frames, if both are long enough, or they would be learnt as one event.
    A point event gets the `POINT_FRAMES` around it, or fewer if another of its class is near.

    With `fractional`, a frame that contains an onset or offset gets the fraction of it that the
    event covers, from which a network learns times below the hop. Rounding gives the plain targets.
    """
    targets = np.zeros((frame_count, len(classes)), np.float32)
    coverage = np.zeros_like(targets)
    previous_by_label: dict[str, _EncodedEvent] = {}
    for event in sorted(_convert_points(events, hop_seconds), key=lambda event: event.onset):
        onset_frames, offset_frames = event.onset / hop_seconds, event.offset / hop_seconds
        start, stop = round(onset_frames), round(offset_frames)
        if start == stop and event.onset >= 0:
            start = int((event.onset + event.offset) / 2 / hop_seconds)
            stop = start + 1
        class_index = classes.index(event.label)
        targets[max(start, 0) : max(stop, 0), class_index] = 1
        if fractional:
            if offset_frames - onset_frames < _MIN_FRACTIONAL_FRAMES:
                onset_frames, offset_frames = start, stop
            frames = np.arange(max(start - 1, 0), min(stop + 1, frame_count))
            overlaps = np.minimum(frames + 1, offset_frames) - np.maximum(frames, onset_frames)
            coverage[frames, class_index] += np.maximum(overlaps, 0)
        previous = previous_by_label.get(event.label)
        if previous is not None and previous.offset < event.onset:
            gap_frames = start - previous.stop_frame
            min_frames = min(previous.stop_frame - previous.start_frame, stop - start)
            if gap_frames < _MIN_GAP_FRAMES and min_frames >= _MIN_FRAMES_TO_SHORTEN:
                gap = slice(max(start - 1, 0), max(start + 1, 0))
                targets[gap, class_index] = coverage[gap, class_index] = 0
        if previous is None or event.offset > previous.offset:
            previous_by_label[event.label] = _EncodedEvent(event.offset, start, stop)
    if fractional:
        return np.where(targets > 0, coverage.clip(0.51, 1), coverage.clip(0, 0.49)).round(3)
    return targets


def decode_frame_targets(
    targets: FloatArray,
    classes: Sequence[str],
    hop_seconds: float,
    point_classes: Container[str] = (),
) -> list[Event]:
    """Invert `encode_frame_targets`. An event of `point_classes` is the centre of its frames.

    >>> (event,) = decode_frame_targets(np.array([[0.25], [1], [0.75]]), ["dog"], 1.0)
    >>> event.onset, event.offset
    (0.75, 2.75)
    """
    events: list[Event] = []
    for class_index in np.flatnonzero((targets > 0.5).any(axis=0)).tolist():
        label = classes[class_index]
        padded = np.concatenate([[0.0], targets[:, class_index], [0.0]])
        starts, stops = find_runs(padded > 0.5).T
        onsets = starts - padded[starts] - padded[starts - 1]
        offsets = stops - 2 + padded[stops - 1] + padded[stops]
        if label in point_classes:
            onsets = offsets = (onsets + offsets) / 2
        spans = (np.column_stack([onsets, offsets]) * hop_seconds).round(6).tolist()
        events += (Event(onset, offset, label) for onset, offset in spans)
    return events


def _convert_points(events: Iterable[Event], hop_seconds: float) -> Iterator[Event]:
    """Replace each point by a span centred on it, at most half as long as its class's spacing."""
    times_by_class = defaultdict(set)
    for event in events:
        if event.is_point:
            times_by_class[event.label].add(event.onset)
        else:
            yield event
    for label, times in times_by_class.items():
        padded_times = [-math.inf, *sorted(times), math.inf]
        for before, time, after in zip(
            padded_times, padded_times[1:], padded_times[2:], strict=False
        ):
            radius = min(POINT_FRAMES * hop_seconds / 2, (time - before) / 4, (after - time) / 4)
            yield Event(time - radius, time + radius, label)


def find_runs(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the `(start, stop)` indices of each run of true values in the 1-D `mask`.

    >>> find_runs(np.array([True, True, False, True])).tolist()
    [[0, 2], [3, 4]]
    """
    padded_mask = np.concatenate(([False], mask, [False]))
    return np.flatnonzero(padded_mask[1:] != padded_mask[:-1]).reshape(-1, 2)
