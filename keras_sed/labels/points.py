"""Point events, whose offset equals their onset: which classes have them, and their time scale.

An interval class gets its hop and collar from the duration of its events. A point class has a
*nominal duration* in its place, from the spacing of the points.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from keras_sed.events import Event

# Half of this is the default collar, which isolated points therefore get.
MAX_NOMINAL_SECONDS = 0.4


def find_point_classes(events: Iterable[Event]) -> set[str]:
    """Return the labels of which more than half of `events` are points.

    >>> find_point_classes([Event(1.0, 1.0, "click"), Event(2.0, 3.0, "song")])
    {'click'}
    """
    margins: Counter[str] = Counter()
    for event in events:
        margins[event.label] += 1 if event.is_point else -1
    return {label for label, margin in margins.items() if margin > 0}


def compute_nominal_seconds(recordings: Iterable[Iterable[Event]]) -> dict[str, float]:
    """Return the nominal duration of each class that has points in `recordings`.

    It is half the median distance from one of its points to the nearest point of any class, up to
    `MAX_NOMINAL_SECONDS`. Other classes count, since a sequence of them has one time scale.

    >>> compute_nominal_seconds([[Event(1.0, 1.0, "S1"), Event(1.25, 1.25, "S2")]])
    {'S1': 0.125, 'S2': 0.125}
    """
    distances_by_class = defaultdict(list)
    for events in recordings:
        if points := [event for event in events if event.is_point]:
            times, indices = np.unique([point.onset for point in points], return_inverse=True)
            gaps = np.diff(times, prepend=-np.inf, append=np.inf)
            distances = np.minimum(gaps[:-1], gaps[1:])[indices].tolist()
            for point, distance in zip(points, distances, strict=True):
                distances_by_class[point.label].append(distance)
    return {
        label: min(round(median(distances) / 2, 9), MAX_NOMINAL_SECONDS)
        for label, distances in distances_by_class.items()
    }


def widen_points(*event_lists: Sequence[Event]) -> list[Sequence[Event]]:
    """Return one recording's `event_lists` with a span around each point, for overlap tests.

    Two points then overlap if they are closer than half of the shortest nominal duration in any of
    the lists. The order of the events is kept.

    >>> widen_points([Event(1.0, 1.0, "click")])[0][0].onset
    0.9
    """
    nominal_seconds = min(
        min(compute_nominal_seconds([events]).values(), default=math.inf) for events in event_lists
    )
    if math.isinf(nominal_seconds):
        return list(event_lists)
    radius = nominal_seconds / 4
    return [
        [
            replace(event, onset=event.onset - radius, offset=event.onset + radius)
            if event.is_point
            else event
            for event in events
        ]
        for events in event_lists
    ]
