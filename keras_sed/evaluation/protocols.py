"""Matching tolerances: the DCASE protocols, and the default collar."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from statistics import median

from keras_sed.errors import InputError
from keras_sed.events import Event, EventTable
from keras_sed.labels.points import compute_nominal_seconds, find_point_classes
from keras_sed.recipes import Calibration
from keras_sed.report import Protocol

PROTOCOLS = {
    "dcase2019": Protocol("dcase2019", collar_seconds=0.2, offset_share=0.2),
    "dcase2017": Protocol("dcase2017", collar_seconds=0.5, offset_share=None),
}
DEFAULT_PROTOCOL = PROTOCOLS["dcase2019"]
# Four hops at the finest resolution that training chooses.
MIN_COLLAR_SECONDS = 0.003
# The median duration of fewer events than this is unreliable.
_MIN_EVENT_COUNT = 3
# A collar within 5% of the protocol's is not worth a result that can't be compared with others.
_ROUND_UP_SHARE = 0.95
_MIN_TOLERANCE_SECONDS = 0.001


def choose_collar_seconds(references: Iterable[Event]) -> float:
    """Return the default collar: half the median duration of the shortest class, up to 0.2 s.

    It depends on the reference events alone, so that all estimates of them get the same one. A
    point class has its nominal duration, for which the events need their `filename`.

    >>> choose_collar_seconds([Event(1.0, 1.04, "call"), Event(2.0, 7.0, "rain")])
    0.02
    """
    table = EventTable(references)
    point_classes = find_point_classes(table)
    nominal_seconds = compute_nominal_seconds(table.by_file().values()) if point_classes else {}
    durations_by_class = defaultdict(list)
    for event in table:
        if event.label in point_classes:
            durations_by_class[event.label].append(nominal_seconds[event.label])
        elif not event.is_point:
            durations_by_class[event.label].append(event.offset - event.onset)
    all_durations = list(durations_by_class.values())
    reliable_durations = [values for values in all_durations if len(values) >= _MIN_EVENT_COUNT]
    collar_seconds = min(map(median, reliable_durations or all_durations), default=math.inf) / 2
    if collar_seconds >= _ROUND_UP_SHARE * DEFAULT_PROTOCOL.collar_seconds:
        return DEFAULT_PROTOCOL.collar_seconds
    return max(round(collar_seconds, 3), MIN_COLLAR_SECONDS)


def choose_protocol(
    name: str | None,
    references: Iterable[Event],
    *,
    collar_seconds: float | None = None,
    **overrides: float | None,
) -> Protocol:
    """Return the protocol `name`; or for `None`, `dcase2019` with the collar of `references`."""
    if name is None and collar_seconds is None:
        default_seconds = choose_collar_seconds(references)
        if default_seconds != DEFAULT_PROTOCOL.collar_seconds:
            collar_seconds = default_seconds
    name = DEFAULT_PROTOCOL.name if name is None else name
    return get_protocol(name, collar_seconds=collar_seconds, **overrides)


def get_protocol(name: str, **overrides: float | None) -> Protocol:
    """Return the protocol `name`, with each field in `overrides` replaced unless it is `None`."""
    if name not in PROTOCOLS:
        raise InputError(f"protocol must be {' or '.join(PROTOCOLS)}; got {name!r}")
    tolerances = {key: float(value) for key, value in overrides.items() if value is not None}
    for key, value in tolerances.items():
        if key == "offset_share":
            if not 0 <= value <= 1:
                raise InputError(f"offset_share must be 0 to 1; got {value}")
        elif not _MIN_TOLERANCE_SECONDS <= value < math.inf:
            raise InputError(f"{key} must be at least {_MIN_TOLERANCE_SECONDS}; got {value}")
    return replace(PROTOCOLS[name], name=f"{name} (changed)" if tolerances else name, **tolerances)


def get_calibration_protocol(config: Calibration) -> Protocol:
    """Return the protocol under which a recipe's decoding is tuned and reported."""
    if config.collar_seconds in (0, PROTOCOLS[config.protocol].collar_seconds):
        return get_protocol(config.protocol)
    return get_protocol(config.protocol, collar_seconds=config.collar_seconds)
