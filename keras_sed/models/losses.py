"""Training targets, and the losses over them.

Strong, weak and unlabelled clips and padding differ only in their masks, so they share one loss.
"Eq." refers to Ding and He, "Adaptive Multi-scale Detection of Acoustic Events".
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf

from keras_sed.errors import InputError
from keras_sed.models.layers.pooling import (
    Outputs,
    compute_branch_tags,
    compute_tags,
    pool_over_recordings,
)
from keras_sed.models.replicas import compute_global_mean

# The weight of the tag loss of strongly labelled clips, in a network that has attention.
TIMED_TAG_WEIGHT = 0.02

TargetsLike: TypeAlias = Mapping[str, tf.Tensor] | tf.Tensor


class Targets(NamedTuple):
    """A batch's targets. `model.fit` takes a dictionary of any of these fields, or just `strong`.

    Attributes:
        strong: `(batch, frames, classes)`, 1 where a class is active.
        mask: The same shape, 1 where `strong` is annotated. Default: wherever `strong` is given.
        weak: `(batch, classes)`, 1 where a class is known to occur in the clip. If it is given
            without `strong`, 0 means that the class is absent.
        present: `(batch, frames)`, 0 for padding. By default, padding is the unannotated frames of
            a clip that also has annotated frames.
        untimed: `(batch,)`, 1 for a weakly labelled clip. Default: a clip that has a tag of a
            class with no annotated frames.
        recording_id: `(batch,)`, optional. The clips of one weakly labelled recording that is
            longer than a clip share an ID above 0, and must be in one batch. Other clips have 0.
        recording_tags: `(batch, classes)`, given with `recording_id`. 1 where a class is known to
            occur in at least one of the clips that share the ID.
        distill: `(batch, classes)`, optional. 1 where, in fine-tuning, the base model's scores are
            the targets of the unannotated frames.
    """

    strong: tf.Tensor
    mask: tf.Tensor
    weak: tf.Tensor
    present: tf.Tensor
    untimed: tf.Tensor
    recording_id: tf.Tensor | None = None
    recording_tags: tf.Tensor | None = None
    distill: tf.Tensor | None = None

    @classmethod
    def from_batch(cls, y: TargetsLike, scores: tf.Tensor) -> "Targets":
        """Validate `y` against the shape of the frame `scores`, and fill in the default fields."""
        fields = _parse_target_fields(y, scores.shape)
        mask = fields.get("mask", tf.ones_like(scores, tf.float32))
        annotated_frames = tf.reduce_max(mask, 2)
        is_annotated = tf.reduce_max(annotated_frames, 1, keepdims=True)
        present = fields.get("present", annotated_frames + 1 - is_annotated)
        mask *= present[..., None]
        strong = fields.get("strong", tf.zeros_like(mask))
        weak = fields.get("weak", tf.reduce_max(strong * mask, 1))
        tags = tf.maximum(weak, fields.get("recording_tags", weak))
        if "strong" not in fields:
            mask *= 1 - tags[:, None]
        untimed = fields.get("untimed", tf.reduce_max(tags * (1 - tf.reduce_max(mask, 1)), 1))
        fields.update(strong=strong, mask=mask, weak=weak, present=present, untimed=untimed)
        return cls(**fields)

    def to_dict(self) -> dict[str, tf.Tensor]:
        """Return the fields that are set, as `model.fit` takes them."""
        return {name: value for name, value in self._asdict().items() if value is not None}

    @property
    def tags(self) -> tf.Tensor:
        """`(batch, classes)`, 1 where a class occurs in the clip or in its long recording."""
        if self.recording_tags is None:
            return self.weak
        return tf.maximum(self.weak, self.recording_tags)

    @property
    def tag_mask(self) -> tf.Tensor:
        """The frames to pool into each tag: all for a tagged class, else the annotated ones."""
        return tf.where(self.tags[:, None] > 0, self.present[..., None], self.mask)


def compute_adaptive_loss(branch_losses: tf.Tensor, alpha: float) -> tf.Tensor:
    """Sum `branch_losses`: each example's best has weight 1, and the rest `alpha` (Eq. 1, 3)."""
    best_branch = tf.argmin(branch_losses, axis=1)
    weights = tf.one_hot(best_branch, branch_losses.shape[1], on_value=1.0, off_value=float(alpha))
    return tf.reduce_sum(weights * branch_losses, axis=1)


def compute_consistency_loss(
    student: Outputs, teacher: Outputs, frame_mask: tf.Tensor
) -> tf.Tensor:
    """Return the mean teacher's consistency cost: the MSE of frame scores plus the MSE of tags.

    `frame_mask` is `(batch, frames)`, with 0 for padding.
    """
    frame_mask = frame_mask[..., None]
    squared_errors = tf.square(tf.cast(student["strong"] - teacher["strong"], tf.float32))
    frame_losses = compute_masked_mean(
        squared_errors[:, :, None], tf.broadcast_to(frame_mask, tf.shape(squared_errors))
    )
    tag_losses = tf.square(compute_tags(student, frame_mask) - compute_tags(teacher, frame_mask))
    return tf.reduce_mean(frame_losses) + tf.reduce_mean(tag_losses)


def compute_tag_loss(outputs: Outputs, targets: Targets) -> tf.Tensor:
    """Return the cross-entropy of the weak clips' tags, shaped `(batch, branches)`.

    The tags of strong clips add no information to their frames, but without weak clips only they
    could train attention. For that, they get a weight too small to disturb the frame scores.
    The clips of a long weak recording are scored together, by their maximum.
    """
    clip_scores, labels = compute_branch_tags(outputs, targets.tag_mask), targets.tags[:, None]
    scores = pool_over_recordings(clip_scores, targets.recording_id)
    losses = _compute_cross_entropy(labels, scores)
    if targets.recording_tags is not None:
        # Max pooling alone stalls on a wrong clip, as the right one then gets no gradient. So every
        # clip has a loss too, with a weight that vanishes as soon as one of them predicts the tag.
        weights = targets.recording_tags[:, None] * tf.stop_gradient(1 - scores)
        losses += weights * _compute_cross_entropy(labels, clip_scores)
    losses = losses[:, None]
    class_mask = tf.reduce_max(targets.tag_mask, 1, keepdims=True)
    is_weak = targets.untimed[:, None, None]
    strong_clip_weight = TIMED_TAG_WEIGHT if "attention" in outputs else 0.0
    strong_clip_loss = compute_masked_mean(losses, class_mask * (1 - is_weak))
    return compute_masked_mean(losses, class_mask * is_weak) + strong_clip_weight * strong_clip_loss


def compute_masked_mean(
    losses: tf.Tensor, mask: tf.Tensor, min_count: tf.Tensor | float = 0.0
) -> tf.Tensor:
    """Average `losses` over the frames and classes where `mask` is 1, giving `(batch, branches)`.

    `losses` is `(batch, frames, branches, classes)`, and `mask` is `(batch, frames, classes)`. The
    result is scaled so that its batch mean is the mean over the examples that have any annotation.
    `min_count` bounds each example's denominator from below, so that sparsely annotated clips are
    not upweighted.
    """
    mask = mask[:, :, None]
    counts = tf.reduce_sum(mask, (1, 3))
    annotated_fraction = compute_global_mean(tf.sign(counts))
    return tf.math.divide_no_nan(
        tf.reduce_sum(losses * mask, (1, 3)), tf.maximum(counts, min_count) * annotated_fraction
    )


def compute_boundary_mask(targets: Targets, radius_frames: int) -> tf.Tensor:
    """Return 1 for the `radius_frames` on each side of a class's annotated onsets and offsets.

    These frames are few, but they decide whether a detection matches its reference event.
    """
    strong, mask = targets.strong, targets.mask
    boundaries = tf.abs(strong[:, 1:] - strong[:, :-1]) * mask[:, 1:] * mask[:, :-1]
    boundaries = tf.pad(boundaries, [(0, 0), (radius_frames, radius_frames), (0, 0)])
    counts = tf.pad(tf.cumsum(boundaries, 1), [(0, 0), (1, 0), (0, 0)])
    window_frames = 2 * radius_frames
    return tf.minimum(counts[:, window_frames:] - counts[:, :-window_frames], 1.0)


def average_weak_logits_per_step(outputs: Outputs, targets: Targets, stride: int) -> Outputs:
    """Replace a weak clip's logits by their mean over each step of `stride` frames.

    A network with separate outputs for each frame of a step could otherwise predict a tag through
    only one of them.
    """
    logits = outputs["logits"]
    padded_logits, frame_count = logits, keras.ops.shape(logits)[1]
    if logits.shape[1] is None or frame_count % stride:
        padding = tf.tile(logits[:, -1:], (1, -frame_count % stride, 1, 1))
        padded_logits = tf.concat([logits, padding], 1)
    steps = tf.reshape(padded_logits, (tf.shape(logits)[0], -1, stride, *logits.shape[2:]))
    means = tf.repeat(tf.reduce_mean(steps, 2), stride, 1)[:, :frame_count]
    means = tf.reshape(means, tf.shape(logits))
    return {**outputs, "logits": tf.where(targets.untimed[:, None, None, None] > 0, means, logits)}


def _compute_cross_entropy(labels: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    likelihood = labels * scores + (1 - labels) * (1 - scores)
    # Rounding can take a weighted mean of scores just past 1.
    return -tf.math.log(tf.nn.relu(likelihood) + 1e-7)


def _parse_target_fields(y: TargetsLike, scores_shape: tf.TensorShape) -> dict[str, tf.Tensor]:
    """Check the names and shapes of the fields in `y`, and return them as float32."""
    y = y if isinstance(y, Mapping) else {"strong": y}
    if y.keys() - set(Targets._fields) or not y.keys() & {"strong", "weak"}:
        raise InputError(
            f"targets need strong or weak, among {', '.join(Targets._fields)}; got {list(y)}"
        )
    if ("recording_id" in y) != ("recording_tags" in y):
        raise InputError(
            f"targets need both recording_id and recording_tags, or neither; got {list(y)}"
        )
    fields = {name: tf.cast(value, tf.float32) for name, value in y.items()}
    batch_size, frame_count, class_count = scores_shape
    expected_shapes = {
        "strong": scores_shape,
        "mask": scores_shape,
        "weak": (batch_size, class_count),
        "present": (batch_size, frame_count),
        "untimed": (batch_size,),
        "recording_id": (batch_size,),
        "recording_tags": (batch_size, class_count),
        "distill": (batch_size, class_count),
    }
    for name, shape in expected_shapes.items():
        if name in fields and not fields[name].shape.is_compatible_with(shape):
            raise InputError(f"{name} targets must be shaped {shape}; got {fields[name].shape}")
    return fields
