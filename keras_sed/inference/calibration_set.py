"""The clips that a trained model stores, so that later steps need none of its training data.

Export quantizes and checks a model on them, `ensemble` tunes decoding on them, and fine-tuning
replays them. This module must not import TensorFlow.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import compress, repeat
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from keras_sed.events import Event, decode_frame_targets
from keras_sed.inference.decoding import Decoding, decode_events
from keras_sed.inference.event_scores import EvidenceFunction
from keras_sed.inference.saving import ModelFiles, pack_arrays
from keras_sed.types import FloatArray

CALIBRATION_SET_FILE = "examples.npz"

ClipIndices: TypeAlias = slice | list[int] | NDArray[np.bool_]


@dataclass(frozen=True)
class TargetArrays:
    """The stored form of `keras_sed.models.losses.Targets`: its main fields, mostly as booleans.

    The two convert by field name, through `to_dict` and `from_arrays`. The field names are also
    the array names in `CALIBRATION_SET_FILE`.

    Attributes:
        strong: `(clips, frames, classes)`, true where a class is active. Fractional targets are
            kept as float16.
        mask: `(clips, frames, classes)`, true where `strong` is known.
        weak: `(clips, classes)`, true where a class is active somewhere in the clip.
        present: `(clips, frames)`, false for padding.
    """

    strong: np.ndarray
    mask: NDArray[np.bool_]
    weak: NDArray[np.bool_]
    present: NDArray[np.bool_]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "TargetArrays":
        """Select this class's fields from `arrays` by name, and convert them."""
        targets = cls(**{field.name: arrays[field.name] > 0.5 for field in fields(cls)})
        if np.array_equal(targets.strong, arrays["strong"]):
            return targets
        return replace(targets, strong=arrays["strong"].astype(np.float16))

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return the arrays by field name, as `model.fit` takes its targets."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.weak)

    def __getitem__(self, indices: ClipIndices) -> "TargetArrays":
        return TargetArrays(**{name: array[indices] for name, array in self.to_dict().items()})

    @property
    def is_timed(self) -> NDArray[np.bool_]:
        """`(clips,)`, true where events can be scored: the clip is labelled, and no tag is weak."""
        has_known_frames = np.asarray(self.mask.any(axis=1))
        is_labelled = has_known_frames.any(axis=1)
        return np.asarray(is_labelled & (has_known_frames | ~self.weak).all(axis=1))

    @property
    def timed_frame_count(self) -> int:
        """The number of frames of the timed clips in which at least one class is known."""
        return int(np.sum(self.mask[self.is_timed].any(axis=2)))

    def mask_scores(self, scores: FloatArray) -> FloatArray:
        """Return the `scores` of the timed clips, with zeros where `mask` is false."""
        return (scores * self.mask)[self.is_timed]

    def decode_references(
        self, classes: Sequence[str], hop_seconds: float, is_point: Iterable[bool] = ()
    ) -> list[list[Event]]:
        """Return the reference events of each timed clip. `is_point` has a flag for each class."""
        point_classes = set(compress(classes, is_point))
        return [
            decode_frame_targets(clip_targets, classes, hop_seconds, point_classes)
            for clip_targets in self.mask_scores(self.strong.astype(np.float32))
        ]


@dataclass(frozen=True)
class CalibrationSet:
    """The contents of `CALIBRATION_SET_FILE`.

    Attributes:
        ranging: Log-mels of training clips, the representative data for int8 quantization ranges.
        log_mels: Log-mels of labelled clips, shaped `(clips, frames, bands)`.
        scores: The float model's scores of `log_mels`, shaped `(clips, frames, classes)`.
        event_seconds: The median event duration of each class in the training set.
        targets: The targets of `log_mels`.
    """

    ranging: np.ndarray
    log_mels: np.ndarray
    scores: np.ndarray
    event_seconds: np.ndarray
    targets: TargetArrays

    @classmethod
    def from_files(cls, files: ModelFiles) -> "CalibrationSet":
        arrays = files.load_arrays(CALIBRATION_SET_FILE)
        return cls(
            ranging=arrays["ranging"],
            log_mels=arrays["log_mels"],
            scores=arrays["scores"],
            event_seconds=arrays["event_seconds"],
            targets=TargetArrays.from_arrays(arrays),
        )

    def to_bytes(self) -> bytes:
        return pack_arrays(
            ranging=self.ranging,
            log_mels=self.log_mels,
            scores=self.scores,
            event_seconds=self.event_seconds,
            **self.targets.to_dict(),
        )

    def select_clips(self, indices: ClipIndices) -> "CalibrationSet":
        """Return a copy with only the labelled clips at `indices`."""
        return replace(
            self,
            log_mels=self.log_mels[indices],
            scores=self.scores[indices],
            targets=self.targets[indices],
        )

    def concatenate(self, other: "CalibrationSet") -> "CalibrationSet":
        """Return a copy with the labelled clips of `other` appended."""
        other_targets = other.targets.to_dict()
        targets = {
            name: np.concatenate([array, other_targets[name]])
            for name, array in self.targets.to_dict().items()
        }
        return replace(
            self,
            log_mels=np.concatenate([self.log_mels, other.log_mels]),
            scores=np.concatenate([self.scores, other.scores]),
            targets=TargetArrays(**targets),
        )

    def with_class_count(self, class_count: int) -> "CalibrationSet":
        """Return a copy with the last classes dropped, or with masked classes appended."""

        def resize_class_axis(array: np.ndarray) -> np.ndarray:
            padding = (0, max(class_count - array.shape[-1], 0))
            return np.pad(array[..., :class_count], [(0, 0)] * (array.ndim - 1) + [padding])

        targets = replace(
            self.targets,
            strong=resize_class_axis(self.targets.strong),
            mask=resize_class_axis(self.targets.mask),
            weak=resize_class_axis(self.targets.weak),
        )
        return replace(self, scores=resize_class_axis(self.scores), targets=targets)


def decode_clips(
    scores: Iterable[FloatArray],
    decoding: Decoding,
    classes: Sequence[str],
    hop_seconds: float,
    evidence_functions: Sequence[EvidenceFunction] | None = None,
) -> list[list[Event]]:
    """Decode each clip's `scores`, shaped `(frames, classes)`, to a list of events."""
    return [
        list(decode_events([clip_scores], decoding, classes, hop_seconds, compute_evidence))
        for clip_scores, compute_evidence in zip(
            scores, evidence_functions or repeat(None), strict=False
        )
    ]
