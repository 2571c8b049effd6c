"""Writing a SavedModel for TensorFlow Serving: its signatures and warm-up requests.

A server batches requests from different clients, so no signature raises on bad input: each example
gets its own status, and -1 for every score if that is not `ok`. The signatures' parameter names and
output keys are tensor names that clients use, so they must not change.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from keras_sed.audio.formats import encode_wav
from keras_sed.export import wav_ops
from keras_sed.export.tflite import get_training_record
from keras_sed.inference import saving
from keras_sed.inference.backends.keras import KerasScorer
from keras_sed.inference.backends.saved_model import load_predict_function
from keras_sed.inference.backends.serving import STATUS_OK, ServingScorer, get_output_name
from keras_sed.inference.saving import EXTRA_DIRECTORY, DetectorConfig, ModelFiles, write_checksums
from keras_sed.inference.verifier import select_verifier_files
from keras_sed.models.kernels import use_portable_ops
from keras_sed.models.layers.pooling import compute_tags
from keras_sed.models.streaming import StreamingNetwork, Tensors
from keras_sed.recipes import Features

_ScoresAndTags: TypeAlias = tuple[tf.Tensor, tf.Tensor]

WARMUP_FILENAME = "tf_serving_warmup_requests"
NO_SCORE = -1.0
_MAX_MAGNITUDE = 1e12  # The power of a larger sample may overflow float32.
_UNSUPPORTED_WAV_MESSAGE = "not a WAV file of 16, 24 or 32-bit integers or 32-bit floats"
_NOT_FINITE_MESSAGE = "the samples must be finite, and about -1 to 1"


class _Check(NamedTuple):
    """An input check: whether each example fails it, and the status of those that do."""

    has_failed: tf.Tensor
    message: str


def write_saved_model(
    config: DetectorConfig, trained_files: ModelFiles, version_directory: Path
) -> None:
    """Write a SavedModel into an empty directory, and run the trained model's self-test on it."""
    config, features = replace(config, runtime="serving"), config.front_end
    self_test = {saving.SELF_TEST_FILE: trained_files[saving.SELF_TEST_FILE]}
    files = ModelFiles({**self_test, **get_training_record(trained_files)})
    # TF Serving cannot run a TFLite model, so the client fetches the verifier and runs it.
    files |= select_verifier_files(trained_files)
    scorer = KerasScorer.from_files(features, trained_files)
    scorer.model.prepare_for_export()
    module = tf.Module()
    module.weights = [variable.value for variable in scorer.model.variables]
    signatures = Signatures(scorer, config, files).trace_signatures()
    tf.saved_model.save(module, str(version_directory), signatures)
    saving.write_model(version_directory / EXTRA_DIRECTORY, config, files, overwrite=False)
    _write_warmup_requests(version_directory / EXTRA_DIRECTORY / WARMUP_FILENAME, features)
    write_checksums(version_directory)
    export_scorer = ServingScorer(features, load_predict_function(version_directory))
    saving.run_self_test(export_scorer, config, files)


def _write_warmup_requests(path: Path, features: Features) -> None:
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature_name, inputs in _generate_warmup_requests(features):
            log = prediction_log_pb2.PredictionLog()
            log.predict_log.request.model_spec.signature_name = signature_name
            for name, batch in inputs.items():
                log.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(batch))
            writer.write(log.SerializeToString())


def _generate_warmup_requests(features: Features) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield each signature's name and inputs for it, because its first call is slow."""
    sample_rate = features.sample_rate
    noise = np.random.default_rng(0).normal(0, 0.1, features.step_samples).astype(np.float32)
    clip = noise[: features.clip_samples]
    yield "serving_default", {"wav": [encode_wav(clip, sample_rate)]}
    yield "samples", {"samples": clip[None], "length": [len(clip)], "sample_rate": [sample_rate]}
    yield "detector", {"ask": [0]}
    if features.causal:
        yield "step", {"wav": [encode_wav(noise, sample_rate)], "state_bytes": [b""]}


class Signatures:
    """The serving signatures of a model. The first axis of every input and output is the batch."""

    def __init__(self, scorer: KerasScorer, config: DetectorConfig, files: ModelFiles) -> None:
        self._front_end, self._model = scorer.front_end, scorer.model
        self._features = scorer.front_end.features
        self._config, self._files = config, files
        self._channel = config.training_channel
        # One graph of the network, which the WAV and samples signatures share.
        self._run_network = tf.function(
            self._run_short_windows if config.short_window_frames else self._run_windows,
            [tf.TensorSpec((None, self._features.clip_samples)), tf.TensorSpec((None,), tf.int32)],
            autograph=False,
        )

    def trace_signatures(self) -> dict[str, Callable[..., Tensors]]:
        """Return the concrete function of each signature, by name."""
        strings, integers = tf.TensorSpec((None,), tf.string), tf.TensorSpec((None,), tf.int32)
        floats = tf.TensorSpec((None, None), tf.float32)
        signatures = {
            "serving_default": _trace_function(self._score_wav, wav=strings),
            "samples": _trace_function(
                self._score_samples, samples=floats, length=integers, sample_rate=integers
            ),
            "detector": _trace_function(self._describe_detector, ask=integers),
        }
        if self._features.causal:
            signatures["step"] = _trace_function(self._run_step, wav=strings, state_bytes=strings)
        return signatures

    def _score_wav(self, wav: tf.Tensor) -> Tensors:
        audio, checks = self._decode_wav(wav, self._features.clip_samples)
        return self._score_windows(audio.samples, audio.length, audio.sample_rate, checks)

    def _score_samples(
        self, samples: tf.Tensor, length: tf.Tensor, sample_rate: tf.Tensor
    ) -> Tensors:
        """Score the first `length` samples: a server pads unequal requests with any value."""
        clip_samples, input_length = self._features.clip_samples, tf.shape(samples)[1]
        padding = (0, tf.maximum(clip_samples - input_length, 0))
        samples = tf.pad(samples[:, :clip_samples], [(0, 0), padding])
        sample_mask = tf.sequence_mask(length, clip_samples)
        samples = tf.where(sample_mask, tf.reshape(samples, (-1, clip_samples)), 0.0)
        peak = tf.reduce_max(tf.abs(samples), 1)
        is_integral = tf.reduce_all(samples == tf.round(samples), 1)
        checks = [
            _Check(length > input_length, "length is more than the samples given"),
            _Check(
                tf.math.is_finite(peak) & ((peak > 1) & is_integral | (peak > 100)),
                "the samples have an integer's scale: divide them down to -1 to 1",
            ),
        ]
        return self._score_windows(samples, length, sample_rate, checks)

    def _score_windows(
        self, samples: tf.Tensor, length: tf.Tensor, sample_rate: tf.Tensor, checks: list[_Check]
    ) -> Tensors:
        """Return a batch's scores, tags and statuses. An example that fails gets `NO_SCORE`."""
        hop_samples, clip_samples = self._features.hop_samples, self._features.clip_samples
        checks += [
            self._check_sample_rate(sample_rate),
            _Check(
                (length < hop_samples) | (length > clip_samples),
                f"a window must have {hop_samples} to {clip_samples} samples",
            ),
            _Check(~_is_finite(samples), _NOT_FINITE_MESSAGE),
        ]
        status = _select_status(checks)
        is_ok = (status == STATUS_OK)[:, None]
        frame_counts = tf.clip_by_value(length // hop_samples, 1, self._features.clip_frames)
        frame_counts = tf.cast(frame_counts, tf.int32)
        scores, tags = self._run_network(tf.where(is_ok, samples, 0.0), frame_counts)
        frame_mask = tf.sequence_mask(frame_counts, self._features.clip_frames)[..., None]
        return {
            "scores": tf.where(is_ok[..., None] & frame_mask, scores, NO_SCORE),
            "tags": tf.where(is_ok, tags, NO_SCORE),
            "status": status,
        }

    def _run_windows(self, samples: tf.Tensor, frame_counts: tf.Tensor) -> _ScoresAndTags:
        """Score windows whose frames after `frame_counts` are padding."""
        outputs = self._model(self._front_end.call(samples), training=False)
        frame_mask = tf.sequence_mask(frame_counts, tf.shape(outputs["strong"])[1], tf.float32)
        return outputs["strong"], compute_tags(outputs, frame_mask[..., None])

    def _run_short_windows(self, samples: tf.Tensor, frame_counts: tf.Tensor) -> _ScoresAndTags:
        """As `_run_windows`, but cut each window to a multiple of `short_window_frames`.

        Windows of equal length run together, so no score depends on the rest of the batch.
        """
        clip_frames, class_count = self._features.clip_frames, len(self._config.classes)
        padded_counts = frame_counts + -frame_counts % self._config.short_window_frames
        group_frames, group_indices = tf.unique(tf.minimum(padded_counts, clip_frames))

        def run_group(index: tf.Tensor, scores: tf.Tensor, tags: tf.Tensor) -> list[tf.Tensor]:
            rows, window_frames = tf.where(group_indices == index), group_frames[index]
            windows = tf.gather_nd(samples, rows)[:, : window_frames * self._features.hop_samples]
            group_scores, group_tags = self._run_windows(windows, tf.gather_nd(frame_counts, rows))
            group_scores = tf.pad(group_scores, [(0, 0), (0, clip_frames - window_frames), (0, 0)])
            return [
                index + 1,
                tf.tensor_scatter_nd_update(scores, rows, group_scores),
                tf.tensor_scatter_nd_update(tags, rows, group_tags),
            ]

        batch_size = tf.shape(samples)[0]
        _, scores, tags = tf.while_loop(
            lambda index, *_: index < tf.size(group_frames),
            run_group,
            [
                0,
                tf.zeros((batch_size, clip_frames, class_count)),
                tf.zeros((batch_size, class_count)),
            ],
        )
        return scores, tags

    def _run_step(self, wav: tf.Tensor, state_bytes: tf.Tensor) -> Tensors:
        """Run one streaming step.

        `state_bytes` is `StreamingNetwork`'s state as little-endian float32, or empty at first.
        """
        streaming = StreamingNetwork(self._front_end, self._model)
        shapes, step_samples = streaming.state_shapes, self._features.step_samples
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        byte_count = tf.float32.size * sum(sizes.values())
        flat_state = tf.io.decode_raw(state_bytes, tf.float32, fixed_length=byte_count)
        state = {
            name: tf.reshape(values, (-1, *shapes[name][1:]))
            for name, values in zip(sizes, tf.split(flat_state, [*sizes.values()], 1), strict=True)
        }
        audio, checks = self._decode_wav(wav, step_samples)
        outputs = streaming(audio.samples, **state)

        input_byte_count = tf.strings.length(state_bytes)
        checks += [
            self._check_sample_rate(audio.sample_rate),
            _Check(audio.length != step_samples, f"a step must have {step_samples} samples"),
            _Check(
                (input_byte_count != 0) & (input_byte_count != byte_count),
                "state_bytes is not from this model",
            ),
            _Check(~(_is_finite(audio.samples) & _is_finite(flat_state)), _NOT_FINITE_MESSAGE),
        ]
        status = _select_status(checks)
        is_ok = status == STATUS_OK
        next_state = [tf.reshape(outputs[f"next_{name}"], (-1, sizes[name])) for name in sizes]
        next_state_bytes = _encode_raw(tf.concat(next_state, 1), byte_count)
        return {
            "scores": tf.where(is_ok[:, None, None], outputs["scores"], NO_SCORE),
            "next_state_bytes": tf.where(is_ok, next_state_bytes, state_bytes),
            "status": status,
        }

    def _describe_detector(self, ask: tf.Tensor) -> Tensors:
        """Return the config and files. `ask` is any number: a server's batching needs an input."""
        contents: dict[str, str | bytes] = {
            "detector": saving.serialize_config(self._config, self._files),
            **{get_output_name(name): content for name, content in self._files.items()},
        }
        return {name: tf.fill(tf.shape(ask), content) for name, content in contents.items()}

    def _decode_wav(
        self, wav: tf.Tensor, sample_count: int
    ) -> tuple[wav_ops.DecodedAudio, list[_Check]]:
        """Decode the model's channel of each file. A mono file is accepted by every model."""
        channel = self._channel
        audio = wav_ops.decode_wav_batch(wav, sample_count, channel)
        lacks_channel = (audio.channel_count > 1) & (audio.channel_count < channel)
        return audio, [
            _Check(audio.sample_rate == 0, _UNSUPPORTED_WAV_MESSAGE),
            _Check(lacks_channel, f"the file must be mono or have the model's channel, {channel}"),
        ]

    def _check_sample_rate(self, sample_rate: tf.Tensor) -> _Check:
        expected_rate = self._features.sample_rate
        return _Check(sample_rate != expected_rate, f"the sample rate must be {expected_rate} Hz")


def _trace_function(
    function: Callable[..., Tensors], **specs: tf.TensorSpec
) -> Callable[..., Tensors]:
    """Trace `function` with portable ops, naming each input tensor after its parameter."""
    named_specs = {name: tf.TensorSpec.from_spec(spec, name) for name, spec in specs.items()}
    with use_portable_ops():
        return tf.function(function, autograph=False).get_concrete_function(**named_specs)


def _select_status(checks: Sequence[_Check]) -> tf.Tensor:
    """Return the message of each example's first failed check, or `STATUS_OK`."""
    status = STATUS_OK
    for check in reversed(checks):
        status = tf.where(check.has_failed, check.message, status)
    return status


def _is_finite(batch: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.abs(batch) < _MAX_MAGNITUDE, range(1, batch.shape.rank))


def _encode_raw(batch: tf.Tensor, byte_count: int) -> tf.Tensor:
    """Invert `tf.io.decode_raw`. No op does that, but a serialized tensor ends with its bytes."""
    protos = tf.map_fn(tf.io.serialize_tensor, batch, fn_output_signature=tf.string)
    return tf.strings.substr(protos, -byte_count, byte_count)
