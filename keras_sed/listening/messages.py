"""The messages that `listen` reports, and their JSON form."""

import json
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Literal, TypeAlias

InputState: TypeAlias = Literal["ok", "flat", "clipped", "stalled"]


@dataclass(frozen=True)
class Notice:
    """An event that has ended, or with `offset=None`, one that has just started.

    Only causal models, such as `live`, report starts, unless `listen` is given `report_starts`.

    Args:
        event_label: The class.
        score: The event's score so far, from 0 to 1.
        onset: The start, in seconds from the beginning of the stream.
        offset: The end, in seconds from the beginning of the stream.
        onset_utc: The start, as a UTC time.
        offset_utc: The end, as a UTC time.
        clip: The path of the event's audio, if a `ClipStore` saved it.

    Example:
        >>> start = datetime.fromisoformat("2030-01-02T03:04:05Z")
        >>> Notice("dog", 0.9, 12.5, None, start, None).offset is None
        True
    """

    event_label: str
    score: float
    onset: float
    offset: float | None
    onset_utc: datetime
    offset_utc: datetime | None
    clip: str | None = None


@dataclass(frozen=True)
class Gap:
    """An interruption of the input, reported when audio resumes.

    Args:
        utc: When audio resumed.
        seconds: The duration of the missing audio.
        cause: Why it is missing: a stalled input, a stream that ended, or inference that is slower
            than real time.

    Example:
        >>> Gap(datetime.fromisoformat("2030-01-02T03:04:05Z"), 6.5, "the input stalled").seconds
        6.5
    """

    utc: datetime
    seconds: float
    cause: str


@dataclass(frozen=True)
class Heartbeat:
    """A report of the input's health: periodic, and at once when an outage begins.

    Args:
        utc: When the report was made.
        input: The state since the previous heartbeat: "ok", "flat" (a constant signal), "clipped"
            or "stalled" (no samples).
        level_db: The RMS level since the previous heartbeat, in dBFS. `None` if there were no
            samples, or only zeros.
        dropped_seconds: The total audio dropped because inference was too slow.
        overflows: The total number of buffer overflows in the sound card.

    Example:
        >>> Heartbeat(datetime.fromisoformat("2030-01-02T03:04:05Z"), "ok", -41.5, 0.0, 0).input
        'ok'
    """

    utc: datetime
    input: InputState
    level_db: float | None
    dropped_seconds: float
    overflows: int


Message: TypeAlias = Notice | Gap | Heartbeat


def to_json(message: Message) -> str:
    """Serialize a message as one line of JSON, as the `listen` command prints and publishes it.

    Args:
        message: A `Notice`, `Gap` or `Heartbeat`.

    Returns:
        A JSON object with the message's fields. Times are in ISO 8601, to the millisecond.

    Example:
        >>> to_json(Gap(datetime.fromisoformat("2030-01-02T03:04:05Z"), 6.5, "unplugged"))
        '{"utc": "2030-01-02T03:04:05.000Z", "seconds": 6.5, "cause": "unplugged"}'
    """
    return json.dumps(asdict(message), default=_format_timestamp)


def _format_timestamp(utc: datetime) -> str:
    return utc.isoformat(timespec="milliseconds").replace("+00:00", "Z")
