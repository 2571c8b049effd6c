"""The base class of all networks: their inputs and outputs, loss and training step."""

import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import keras
import tensorflow as tf

from keras_sed import recipes
from keras_sed.errors import InputError
from keras_sed.models import custom_objects
from keras_sed.models.distillation import Distillation
from keras_sed.models.kernels import call_with_padded_batch
from keras_sed.models.layers.pooling import (
    Fusion,
    FusionMethod,
    compute_tags,
    pool_over_recordings,
)
from keras_sed.models.losses import (
    Targets,
    TargetsLike,
    average_weak_logits_per_step,
    compute_boundary_mask,
    compute_masked_mean,
    compute_tag_loss,
)
from keras_sed.models.mean_teacher import MeanTeacher
from keras_sed.models.replicas import compute_batch_fraction
from keras_sed.recipes import Features

# `edge_weight` applies to this many steps of the head on each side of an onset or offset.
_BOUNDARY_RADIUS_STEPS = 3


@keras.saving.register_keras_serializable("keras_sed")
class Network(keras.Model):
    """A Keras model from log-mels `(batch, frames, bands)` to a dictionary of outputs.

    - `strong`: frame scores, `(batch, frames, classes)`
    - `weak`: clip tags, `(batch, classes)`
    - `logits`: each branch's frame logits, `(batch, frames, branches, classes)`
    - `attention`, if the network has it: logits of the same shape, which weight frames in tags

    Targets are the `strong` array, or a dictionary with `strong`, `weak` or both, and optionally
    `mask`, `present` and `untimed`.

    A subclass builds an encoder and a head, between which an export splits the model. For a recipe
    to build it, it is registered with Keras, and its `@configurable` constructor takes
    `num_classes` and `mels`. `from_keras` makes a network of any other Keras model.

    Args:
        encoder: A convolutional model from images `(batch, frames, bands, 1)` to a list of feature
            maps.
        head: A model from those feature maps to `logits`, or to a dictionary of `logits` and
            `attention`.
        fusion: How the branches' scores are combined: `accuracy`, `average` or `logistic`.
        frame_multiple: The number of frames that the encoder takes must be a multiple of this. The
            network pads a clip of another length, and crops its outputs.
        stride: The number of frames for which each time step of the head has separate logits.
        edge_weight: The extra loss weight of the frames near an onset or offset.
        context: For a causal network, the frames of zero padding before and after a clip. The head
            drops as many frames as are added before, and is delayed by as many as are added after.
        name: The model's name.

    Example:
        ```python
        @keras.saving.register_keras_serializable("my_package")
        class Linear(keras_sed.models.Network):
            @keras_sed.models.building.configurable
            def __init__(self, num_classes: int, *, mels: int = 128) -> None:
                image = keras.Input((None, mels, 1))
                encoder = keras.Model(image, [keras.layers.Conv2D(16, (1, mels))(image)])
                embeddings = keras.Input((None, 1, 16))
                head = keras.Model([embeddings], keras.layers.Dense(num_classes)(embeddings))
                super().__init__(encoder, head)
        ```
    """

    # Whether axis 1 of every tensor in the encoder is time, and all layers trace unknown sizes.
    _is_resizable = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Record the constructor's arguments, which are the config unless it is `@configurable`."""
        network = super().__new__(cls)
        with suppress(TypeError):  # The constructor reports arguments that do not match.
            network._constructor_call = inspect.signature(network.__init__).bind(*args, **kwargs)
        return network

    def __init__(
        self,
        encoder: keras.Model,
        head: keras.Model,
        *,
        fusion: FusionMethod = "average",
        frame_multiple: int = 1,
        stride: int = 1,
        edge_weight: float = 0.0,
        context: tuple[int, int] = (0, 0),
        name: str | None = None,
    ) -> None:
        before_frames, look_ahead_frames = context
        encoder.name, head.name = "encoder", "head"
        log_mels = keras.Input(encoder.inputs[0].shape[1:3], name="log_mels")
        x = keras.layers.ZeroPadding1D(context)(log_mels) if any(context) else log_mels
        feature_maps = encoder(keras.ops.expand_dims(x, -1))
        outputs = _apply_head(feature_maps, head, Fusion(fusion, name="fusion", dtype="float32"))
        if look_ahead_frames:
            outputs = {key: output[:, look_ahead_frames:] for key, output in outputs.items()}
        outputs["weak"] = compute_tags(outputs, keras.ops.ones_like(log_mels[:, :, :1]))
        # The graph is an attribute, because `keras.models.clone_model` keeps the class of a
        # subclassed model, but turns a functional one into a plain model without the loss.
        super().__init__(name=name, dtype="float32", autocast=False)
        self._graph = keras.Model(log_mels, outputs, name="graph")
        self.built = True
        if any(layer.dtype_policy.name == "mixed_float16" for layer in self._flatten_layers()):
            self.dtype_policy = "mixed_float16"  # `compile` then adds loss scaling.
        self.frame_multiple = frame_multiple
        self.before_frames = before_frames
        self.look_ahead_frames = look_ahead_frames
        self.stride = stride
        self.edge_weight = edge_weight
        self.mean_teacher: MeanTeacher | None = None
        self.distillation: Distillation | None = None
        self._tag_metrics: list[keras.Metric] = []

    def _obj_type(self) -> str:
        # Keras then saves the weights by their index in `layers`, as in all stored models.
        return "Functional"

    @property
    def layers(self) -> list[keras.Layer]:
        return self._graph.layers

    input = property(lambda self: self._graph.input)
    inputs = property(lambda self: self._graph.inputs)
    input_shape = property(lambda self: self._graph.input_shape)
    output = property(lambda self: self._graph.output)
    outputs = property(lambda self: self._graph.outputs)
    output_shape = property(lambda self: self._graph.output_shape)

    @property
    def supports_short_windows(self) -> bool:
        """Whether an export can run on fewer frames than a window, and its head on a batch."""
        return self._is_resizable and not custom_objects.is_user_defined(type(self))

    @property
    def bands(self) -> int:
        return self.input.shape[-1]

    @property
    def num_classes(self) -> int:
        return self.head.outputs[0].shape[-1]

    @property
    def encoder(self) -> keras.Model:
        return self.get_layer("encoder")

    @property
    def head(self) -> keras.Model:
        return self.get_layer("head")

    @property
    def fusion(self) -> Fusion:
        return self.get_layer("fusion")

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> dict[str, tf.Tensor]:
        """Return the outputs for log-mels `(batch, frames, bands)` with any number of frames."""
        log_mels = self._standardize_log_mels(inputs)

        def run_graph(batch: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._graph(batch, training=training)

        # Here, because `fit`, `evaluate`, `predict` and direct calls have no other common path.
        frame_count = keras.ops.shape(log_mels)[1]
        padding_frames = -frame_count % self.frame_multiple
        if self.frame_multiple == 1 or (isinstance(padding_frames, int) and not padding_frames):
            return call_with_padded_batch(run_graph, log_mels)
        # The last frame is repeated, because the value of silence depends on the features' style.
        padding = tf.tile(log_mels[:, -1:], (1, padding_frames, 1))
        outputs = call_with_padded_batch(run_graph, tf.concat([log_mels, padding], 1))
        outputs = {key: value[:, :frame_count] for key, value in outputs.items() if key != "weak"}
        return outputs | {"weak": compute_tags(outputs, tf.ones_like(log_mels[:, :, :1]))}

    def _standardize_log_mels(self, inputs: Any) -> tf.Tensor:
        """Return `inputs` as float32 `(batch, frames, bands)`, or raise `InputError`."""
        (log_mels,) = tf.nest.flatten(inputs)
        if log_mels.shape[3:] == (1,):
            log_mels = tf.squeeze(log_mels, 3)
        if not log_mels.shape.is_compatible_with((None, None, self.bands)):
            remedy = (
                "For one clip, pass log_mels[None]"
                if log_mels.shape[1:] == (self.bands,)
                else "Compute them with the features of the recipe that the network was built for"
                + self.format_built_in_recipes()
            )
            raise InputError(
                f"{self.name} takes log-mels shaped (batch, frames, {self.bands}); got "
                f"{log_mels.shape}. {remedy}"
            )
        return tf.cast(log_mels, tf.float32)

    def compute_output_spec(self, inputs: keras.KerasTensor, **kwargs: Any) -> Any:
        return self._graph.compute_output_spec(inputs)

    def summary(self, *args: Any, expand_nested: bool = True, **kwargs: Any) -> None:
        """Print `keras.Model.summary`, by default with the layers of the encoder and the head."""
        super().summary(*args, expand_nested=expand_nested, **kwargs)

    def apply_head(self, feature_maps: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Return all outputs except `weak`, from the encoder's `feature_maps`."""
        return _apply_head(list(feature_maps), self.head, self.fusion)

    def copy(self) -> Self:
        """Return an uncompiled network with the same config and a copy of the weights."""
        # A notebook may have redefined these classes since this network was built.
        classes = {type(layer) for layer in self._flatten_layers()}
        classes_by_name = {
            keras.saving.get_registered_name(cls): cls
            for cls in filter(custom_objects.is_user_defined, classes)
        }
        with keras.saving.custom_object_scope(classes_by_name):
            model = type(self).from_config(self.get_config())
        model.set_weights(self.get_weights())
        return model

    def disable_mixed_precision(self) -> None:
        """Make every layer compute in float32, the type that mixed precision stores weights in."""
        for layer in self._flatten_layers():
            if layer.dtype_policy.name.startswith("mixed_"):
                layer.dtype_policy = "float32"

    def prepare_for_export(self) -> None:
        """Make Keras's recurrent layers stateless and portable. This disables their dropout."""
        for layer in self._flatten_layers():
            if hasattr(layer, "use_cudnn"):
                layer.use_cudnn = False
            # In Keras 3.16, a cell with dropout updates its seed variable even in inference.
            if hasattr(layer, "get_recurrent_dropout_mask"):
                layer.dropout = layer.recurrent_dropout = 0.0

    def check_features(self, features: Features, recipe_name: str | None = None) -> None:
        """Raise `InputError` unless `features` matches the network's bands, context and stride."""
        recipe = f"the recipe {recipe_name}" if recipe_name else "the recipe"
        remedy = f"Use the recipe that the network was built for{self.format_built_in_recipes()}"
        if features.look_ahead_frames != self.look_ahead_frames:
            raise InputError(
                f"{self.name} has look_ahead_frames={self.look_ahead_frames}, but {recipe} has "
                f"{features.look_ahead_frames}. {remedy}"
            )
        if features.bands != self.bands:
            view_count = features.bands // features.mels
            views = f" ({view_count} views of {features.mels} mels)" if view_count > 1 else ""
            mels, remainder = divmod(self.bands, view_count)
            raise InputError(
                f"{self.name} takes {self.bands} bands, but {recipe} has {features.bands}{views}. "
                + (remedy if remainder else f"{remedy}, or set mels={mels}")
            )
        frame_counts = {"clip_frames": features.clip_frames}
        if features.causal:
            frame_counts["step_frames"] = features.step_frames
        for name, count in frame_counts.items():
            if count % self.frame_multiple:
                raise InputError(
                    f"for {self.name}, {name} must be a multiple of {self.frame_multiple}; got "
                    f"{count} in {recipe}"
                )

    def format_built_in_recipes(self) -> str:
        """Return the names of the built-in recipes of this class in parentheses, if it has any."""
        class_name = type(self).__name__
        names = [name for name in recipes.names() if recipes.load(name).network == class_name]
        return f" (for {class_name}: {' or '.join(names)})" if names else ""

    def compile(
        self,
        *args: Any,
        mean_teacher: MeanTeacher | None = None,
        tag_metrics: Sequence[keras.Metric] = (),
        **kwargs: Any,
    ) -> None:
        """Configure the network for training, as `keras.Model.compile` does.

        A `loss` is optional, and replaces each branch's frame-level cross-entropy. `metrics` are
        computed on the annotated frame scores.

        Args:
            mean_teacher: Adds a consistency loss. Validation also logs the teacher's metrics, as
                `val_teacher_*`.
            tag_metrics: Metrics that are computed on clip tags.
        """
        super().compile(*args, **kwargs)
        self._tag_metrics = list(tag_metrics)
        self.mean_teacher = mean_teacher
        if mean_teacher is None:
            return
        if mean_teacher.network is None:
            mean_teacher.network = self.copy()
        # Metrics have state, so the teacher gets copies.
        arguments = {key: kwargs.get(key) for key in ("loss", "metrics", "weighted_metrics")}
        config = keras.saving.serialize_keras_object(
            {**arguments, "tag_metrics": list(tag_metrics)}
        )
        mean_teacher.network.compile(None, **keras.saving.deserialize_keras_object(config))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compile a loaded model, which Keras does not do for a class that overrides `compile`."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_weights)

    def combine_losses(self, branch_losses: tf.Tensor) -> tf.Tensor:
        """Reduce `branch_losses` `(batch, branches)` to one loss per example, by default a sum."""
        return tf.reduce_sum(branch_losses, axis=1)

    def compute_loss(
        self,
        x: tf.Tensor | None = None,
        y: TargetsLike | None = None,
        y_pred: Any = None,
        sample_weight: tf.Tensor | None = None,
        training: bool = True,
    ) -> tf.Tensor:
        """Return the batch's supervised loss: each branch's frame loss plus its tag loss.

        This needs no `compile`, so a custom training loop can call it. `sample_weight` is per
        example or per frame.
        """
        targets = Targets.from_batch(y, y_pred["strong"])
        logits = tf.cast(y_pred["logits"], tf.float32)
        frame_losses = self._compute_frame_losses(logits, targets)
        weights = _reshape_sample_weight(sample_weight, logits)
        frame_counts = tf.reduce_sum(targets.present, 1, keepdims=True)
        branch_losses = compute_masked_mean(
            frame_losses * weights[..., None], targets.mask, min_count=frame_counts
        )
        if self.stride > 1:
            y_pred = average_weak_logits_per_step(y_pred, targets, self.stride)
        branch_losses += compute_tag_loss(y_pred, targets) * tf.reduce_mean(weights, 1)
        return tf.reduce_mean(self.combine_losses(branch_losses)) + sum(self.losses)

    def _compute_frame_losses(self, logits: tf.Tensor, targets: Targets) -> tf.Tensor:
        """Return the unmasked loss of each element of `logits`, with `edge_weight` applied."""
        labels = tf.broadcast_to(targets.strong[:, :, None], tf.shape(logits))
        if getattr(self, "loss", None) is None:
            losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
        else:
            loss = keras.losses.get(self.loss)
            unreduced_loss = getattr(loss, "call", loss)
            predictions = logits if getattr(loss, "from_logits", False) else tf.sigmoid(logits)
            losses = unreduced_loss(labels[..., None], predictions[..., None])
        if self.edge_weight:
            boundary_mask = compute_boundary_mask(targets, _BOUNDARY_RADIUS_STEPS * self.stride)
            losses *= 1 + self.edge_weight * boundary_mask[:, :, None]
        return losses

    def compute_metrics(
        self, x: tf.Tensor, y: TargetsLike, y_pred: Any, sample_weight: tf.Tensor | None = None
    ) -> dict[str, tf.Tensor]:
        """Update metrics on annotated data: a row per frame and class, or per clip for tags."""
        targets = Targets.from_batch(y, y_pred["strong"])
        is_labelled = tf.reduce_any(targets.tag_mask > 0, (1, 2))
        for metric in self._tag_metrics:
            clip_scores = compute_tags(y_pred, targets.tag_mask)
            tag_scores = pool_over_recordings(clip_scores, targets.recording_id)
            metric.update_state(targets.tags[is_labelled], tag_scores[is_labelled])
        is_annotated = targets.mask > 0
        if sample_weight is not None:
            sample_weight = (targets.mask * _reshape_sample_weight(sample_weight, x))[is_annotated]
        scores = y_pred["strong"][is_annotated][:, None]
        labels = targets.strong[is_annotated][:, None]
        return super().compute_metrics(x, labels, scores, sample_weight)

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        teacher = self.mean_teacher
        teacher_outputs = teacher.predict(x) if teacher else {}
        with tf.GradientTape() as tape:
            outputs = self(x, training=True)
            loss_targets = y
            if self.distillation:
                with tape.stop_recording():
                    loss_targets = self.distillation.add_soft_targets(x, y, outputs["strong"])
            loss = self.compute_loss(x, loss_targets, outputs, sample_weight)
            if teacher:
                frame_mask = Targets.from_batch(y, outputs["strong"]).present
                loss += teacher.compute_loss(outputs, teacher_outputs, frame_mask)
            scaled_loss = self.optimizer.scale_loss(loss * compute_batch_fraction(x))
        gradients = tape.gradient(scaled_loss, self.trainable_weights)
        self.optimizer.apply(gradients, self.trainable_weights)
        if teacher:
            teacher.update_ema(self)
        self._loss_tracker.update_state(loss, sample_weight=tf.shape(x)[0])
        return self.compute_metrics(x, y, outputs, sample_weight)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        # Keras's own `test_step` would multiply the loss by the number of replicas.
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        teacher_logs = self.mean_teacher.network.test_step(data) if self.mean_teacher else {}
        outputs = self(x, training=False)
        loss = self.compute_loss(x, y, outputs, sample_weight)
        self._loss_tracker.update_state(loss, sample_weight=tf.shape(x)[0])
        logs = self.compute_metrics(x, y, outputs, sample_weight)
        return logs | {f"teacher_{name}": value for name, value in teacher_logs.items()}

    def reset_metrics(self) -> None:
        super().reset_metrics()
        if self.mean_teacher:
            self.mean_teacher.network.reset_metrics()

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments, and as `frozen` the indices of untrainable layers."""
        if hasattr(self, "_config_json"):
            config = json.loads(self._config_json)
        else:
            call = self._constructor_call
            arguments = dict(zip(call.signature.parameters, call.args, strict=False))
            config = custom_objects.serialize_arguments(arguments | call.kwargs)
        layers = self.flatten_layers()
        if frozen_indices := [index for index, layer in enumerate(layers) if not layer.trainable]:
            config["frozen"] = frozen_indices
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = dict(config)
        frozen_indices = arguments.pop("frozen", ())
        model = cls(**custom_objects.deserialize_arguments(arguments))
        for index, layer in enumerate(model.flatten_layers()):
            is_trainable = index not in frozen_indices
            if layer.trainable != is_trainable:  # The setter also changes a layer's sublayers.
                layer.trainable = is_trainable
        return model

    def flatten_layers(self) -> list[keras.Layer]:
        """Return this model and all nested layers, breadth first.

        Parents come first because setting `trainable` on a model also sets it on its layers. Saved
        configs hold indices into this order.
        """
        layers = [self]
        for layer in layers:
            layers += getattr(layer, "layers", [])
        return layers


def _apply_head(feature_maps: Any, head: keras.Model, fusion: Fusion) -> dict[str, tf.Tensor]:
    head_outputs = head(feature_maps)
    outputs = dict(head_outputs) if isinstance(head_outputs, Mapping) else {"logits": head_outputs}
    outputs = {key: _cast_to_float32(output) for key, output in outputs.items()}
    return outputs | {"strong": fusion(outputs["logits"])}


def _cast_to_float32(x: tf.Tensor) -> tf.Tensor:
    return x if x.dtype == "float32" else keras.ops.cast(x, "float32")


def _reshape_sample_weight(sample_weight: tf.Tensor | None, batch: tf.Tensor) -> tf.Tensor:
    """Reshape per-example or per-frame weights to broadcast over `(batch, frames, classes)`."""
    if sample_weight is None:
        return tf.ones((1, 1, 1))
    return tf.reshape(tf.cast(sample_weight, tf.float32), (tf.shape(batch)[0], -1, 1))
