"""Frame scores with their reference events, and the F1 objective that tuning maximizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keras_sed.calibration.concatenation import match_spans, select_first_detections
from keras_sed.evaluation.metrics import FileGroups, group_spans_by_class
from keras_sed.events import Event
from keras_sed.report import Protocol
from keras_sed.types import FloatArray

# A candidate's credit is its mean match at these multiples of the protocol's collar. A near
# miss then counts in part, which makes the objective less noisy than the F1 itself.
_COLLAR_SCALES = (1.0, 2.0, 4.0)
# A class with this many independent examples relies equally on itself and on all classes.
_PRIOR_EXAMPLE_COUNT = 30


@dataclass(frozen=True)
class LabelledScores:
    """The data on which the `events` decoder is tuned.

    Attributes:
        scores: Each recording's scores, shaped `(frames, classes)`.
        references: Each recording's reference events.
        classes: The class names, in the order of `scores`.
        hop_seconds: The time from one frame to the next.
        protocol: The tolerances of a match.
        groups: Each recording's source, or `None` if the recordings are independent.
        monophonic: Whether only the first detection of a class in a recording counts.
    """

    scores: Sequence[FloatArray] | FloatArray
    references: Sequence[Sequence[Event]]
    classes: Sequence[str]
    hop_seconds: float
    protocol: Protocol
    groups: FileGroups | None
    monophonic: bool

    @cached_property
    def reference_spans(self) -> np.ndarray:
        """Sorted rows of track index, onset and offset. See `ConcatenatedScores` for tracks."""
        spans_by_class = group_spans_by_class(self.references)
        return np.concatenate(
            [
                spans_by_class.get(label, np.zeros((0, 3)))
                + np.array([class_index * len(self.references), 0, 0])
                for class_index, label in enumerate(self.classes)
            ]
        )

    @cached_property
    def reference_counts(self) -> np.ndarray:
        """The number of reference events of each class."""
        class_indices = self.get_class_indices(self.reference_spans)
        return np.bincount(class_indices, minlength=len(self.classes))

    @cached_property
    def labelled_indices(self) -> list[int]:
        """The indices of the classes that have reference events."""
        return np.flatnonzero(self.reference_counts).tolist()

    @cached_property
    def source_counts(self) -> list[int]:
        """The number of sources that have reference events of each class."""
        recording_count, class_count = len(self.references), len(self.classes)
        groups = np.reshape(self.groups or range(recording_count), (recording_count, -1))
        groups = np.broadcast_to(groups, (recording_count, class_count))
        has_events = np.zeros((class_count, recording_count), bool)
        has_events.flat[self.reference_spans[:, 0].astype(int)] = True
        return [len(set(groups[mask, index])) for index, mask in enumerate(has_events)]

    @cached_property
    def example_counts(self) -> np.ndarray:
        """The effective number of independent examples of each class.

        Events of one source are correlated, so this is the geometric mean of the numbers of events
        and of sources.
        """
        return np.asarray(np.sqrt(self.reference_counts * self.source_counts))

    @cached_property
    def class_weights(self) -> np.ndarray:
        """How far each class relies on its own examples instead of on all classes, from 0 to 1."""
        return self.example_counts / (self.example_counts + _PRIOR_EXAMPLE_COUNT)

    def get_class_indices(self, spans: np.ndarray) -> np.ndarray:
        """Return the class index of each row of `spans`."""
        return spans[:, 0].astype(int) // len(self.references)

    def compute_credits(self, spans: np.ndarray) -> np.ndarray:
        """Return how well each of the candidates `spans` matches a reference, from 0 to 1."""
        match_counts = np.zeros(len(spans))
        for scale in _COLLAR_SCALES:
            match_counts[match_spans(self.reference_spans, spans, self.protocol, scale)[1]] += 1
        return match_counts / len(_COLLAR_SCALES)

    def compute_f1(
        self, spans: np.ndarray, match_credits: np.ndarray, logits: np.ndarray, grid: np.ndarray
    ) -> np.ndarray:
        """Return the F1 at each threshold in `grid` on `logits`, shaped `(classes, thresholds)`."""
        class_indices, class_count = self.get_class_indices(spans), len(self.classes)
        f1 = np.zeros((class_count, len(grid)))
        for threshold_index, threshold in enumerate(grid):
            is_detected = logits > threshold
            if self.monophonic:
                is_detected = select_first_detections(spans, is_detected)
            detected_classes = class_indices[is_detected]
            matches = np.bincount(detected_classes, match_credits[is_detected], class_count)
            event_counts = self.reference_counts + np.bincount(detected_classes, None, class_count)
            f1[:, threshold_index] = 2 * matches / np.maximum(event_counts, 1)
        return f1

    def compute_macro(self, values: np.ndarray) -> np.ndarray:
        """Average `values`, shaped `(classes, ...)`, over the classes that have references."""
        return np.asarray(values[self.labelled_indices].mean(axis=0))

    def shrink_to_macro(self, values: np.ndarray) -> np.ndarray:
        """Move each class's `values`, shaped `(classes, options)`, towards their macro average."""
        weights = self.class_weights[:, None]
        return np.asarray(weights * values + (1 - weights) * self.compute_macro(values))
