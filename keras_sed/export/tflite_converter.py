"""Conversion of a Keras model to TFLite files.

The converter can abort its process, so `to_tflite` runs `main` in a subprocess. The parameter names
and output keys of the converted functions become tensor names, so they must not change.
"""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from tensorflow.lite.python.convert_phase import ConverterError

from keras_sed.errors import InputError
from keras_sed.export import staging
from keras_sed.export.resizable import make_time_axis_resizable
from keras_sed.export.tflite import INPUT_ERROR_STATUS, LAYERS_FILE
from keras_sed.inference import saving
from keras_sed.inference.backends import tflite
from keras_sed.inference.backends.keras import KerasScorer, register_custom_objects
from keras_sed.inference.calibration_set import CalibrationSet
from keras_sed.inference.saving import DetectorConfig, ModelFiles, pack_arrays
from keras_sed.inference.windowing import create_stateful_step, score_clip_in_steps
from keras_sed.models import LogMel, Network
from keras_sed.models.kernels import use_portable_ops
from keras_sed.models.layers.pooling import compute_tags
from keras_sed.models.streaming import StreamingNetwork, Tensors
from keras_sed.recipes import Features
from keras_sed.types import FloatArray

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
Shapes: TypeAlias = Mapping[str, Sequence[int]]


class _Graph(NamedTuple):
    """A function to convert into one `.tflite` file, and the shapes of its inputs by name.

    If it `is_resizable`, an interpreter can change axes 0 and 1 of its inputs: batch and time.
    If it `is_frozen_directly`, the converter does not write and reload a SavedModel, which halves
    its time. Keras's own recurrent layers need that SavedModel to become fused TFLite ops.
    """

    function: Callable[..., Tensors]
    input_shapes: Shapes
    is_resizable: bool = False
    is_frozen_directly: bool = False


class _Graphs(NamedTuple):
    """The graphs that differ between a model that scores whole clips and one that streams."""

    front_end: _Graph
    head: _Graph
    float_model: _Graph


def main(source: str, destination: str, precision: str) -> None:
    """Convert the model directory `source` at `precision`, and write it to `destination`.

    Standard input has the user-defined classes, from `pickle_custom_objects`.
    """
    register_custom_objects(sys.stdin.buffer.read())
    config, trained_files = saving.read_model(Path(source))
    try:
        files = convert_detector(config, trained_files, int8=precision == "int8")
    except InputError as error:
        sys.stdout.flush()
        sys.stdout.buffer.write(f"\0{error}".encode())  # After whatever the converter printed.
        sys.exit(INPUT_ERROR_STATUS)
    saving.write_model(Path(destination), replace(config, runtime="tflite"), files, overwrite=False)


def convert_detector(
    config: DetectorConfig, trained_files: ModelFiles, *, int8: bool
) -> ModelFiles:
    """Convert a trained model to the files of a TFLite export, and run each of them once.

    With `int8`, the encoder is quantized and the head's weights are stored as float16.
    """
    features = config.front_end
    scorer = KerasScorer.from_files(features, trained_files)
    front_end, model = scorer.front_end, scorer.model
    model.prepare_for_export()
    encoder, map_shapes = _create_encoder_graph(model, features)
    create_graphs = _create_streaming_graphs if features.causal else _create_clip_graphs
    graphs = create_graphs(front_end, model, map_shapes)
    files, quantizes_encoder = ModelFiles(), int8
    if int8 and not staging.is_built_in(model):
        split = staging.SplitEncoder(encoder.function, encoder.input_shapes["log_mels"])
        encoder = _Graph(split.apply_int8_part, encoder.input_shapes)
        graphs = graphs._replace(head=_prepend_float_part(graphs.head, split))
        files[LAYERS_FILE] = json.dumps(split.list_layers_by_precision(model)).encode()
        quantizes_encoder = split.is_quantizable
    representative_inputs = (
        _load_representative_inputs(trained_files, encoder) if quantizes_encoder else None
    )
    weights = [variable.value for variable in model.variables]

    files[tflite.SPECTRUM_FILE] = _pack_spectrum(front_end)
    files[tflite.FRONT_END_FILE] = _convert_graph(graphs.front_end, weights=[])
    files[tflite.ENCODER_FILE] = _convert_graph(
        encoder, weights, representative_inputs=representative_inputs
    )
    if config.short_window_frames:
        files[tflite.ENCODER_FILE] = make_time_axis_resizable(files[tflite.ENCODER_FILE])
    files[tflite.HEAD_FILE] = _convert_graph(graphs.head, weights, float16_weights=int8)
    files[tflite.FLOAT_MODEL_FILE] = _convert_graph(
        graphs.float_model, weights, signature_name="step" if features.causal else "score"
    )

    float_model_scorer = _create_float_model_scorer(files[tflite.FLOAT_MODEL_FILE], features)
    saving.run_self_test(float_model_scorer, config, trained_files)
    export_scorer = tflite.TFLiteScorer(features, files)
    if not int8:
        saving.run_self_test(export_scorer, config, trained_files)
    files[saving.SELF_TEST_FILE] = saving.record_self_test(export_scorer, features)
    return files


def _create_encoder_graph(model: Network, features: Features) -> tuple[_Graph, Shapes]:
    """Return the encoder's graph for one clip or streaming step, and the shapes of its outputs."""
    step_frames = model.before_frames + features.step_frames
    input_shape = (1, step_frames if features.causal else features.clip_frames, features.bands, 1)

    def encode_log_mels(log_mels: tf.Tensor) -> Tensors:
        feature_maps = tf.nest.flatten(model.encoder(log_mels, training=False))
        return {f"map_{index}": feature_map for index, feature_map in enumerate(feature_maps)}

    symbolic_outputs = encode_log_mels(keras.KerasTensor(input_shape))
    map_shapes = {name: output.shape for name, output in symbolic_outputs.items()}
    return _Graph(encode_log_mels, {"log_mels": input_shape}), map_shapes


def _create_clip_graphs(front_end: LogMel, model: Network, map_shapes: Shapes) -> _Graphs:
    """Return the graphs that score one whole clip."""

    def compress_power(power: tf.Tensor) -> Tensors:
        return {"log_mels": front_end.compress_power(power)}

    def apply_head(present: tf.Tensor, **feature_maps: tf.Tensor) -> Tensors:
        outputs = model.apply_head([feature_maps[name] for name in map_shapes])
        return {"scores": outputs["strong"], "tags": compute_tags(outputs, present)}

    def score_samples(samples: tf.Tensor) -> Tensors:
        outputs = model(front_end.call(samples), training=False)
        return {"scores": outputs["strong"], "tags": outputs["weak"]}

    features = front_end.features
    power_shapes = {"power": (1, features.clip_frames, features.mels)}
    head_shapes = {"present": (1, features.clip_frames, 1), **map_shapes}
    samples_shapes = {"samples": (1, features.clip_samples)}
    is_resizable = model.supports_short_windows  # Such a network has only keras-sed's own GRU.
    return _Graphs(
        front_end=_Graph(compress_power, power_shapes, is_resizable),
        head=_Graph(apply_head, head_shapes, is_resizable, is_frozen_directly=is_resizable),
        float_model=_Graph(score_samples, samples_shapes, is_frozen_directly=is_resizable),
    )


def _create_streaming_graphs(front_end: LogMel, model: Network, map_shapes: Shapes) -> _Graphs:
    """Return the graphs that run one step of a causal model, with its state."""
    streaming, features = StreamingNetwork(front_end, model), front_end.features
    state_shapes = streaming.state_shapes

    def apply_head(memory: tf.Tensor, **feature_maps: tf.Tensor) -> Tensors:
        return streaming.apply_head([feature_maps[name] for name in map_shapes], memory)

    power_shape = (1, features.step_frames, features.mels)
    samples_shape = (1, features.step_samples)
    return _Graphs(
        front_end=_Graph(
            streaming.compress_power, {"power": power_shape, "sums": state_shapes["sums"]}
        ),
        head=_Graph(apply_head, {"memory": state_shapes["memory"], **map_shapes}),
        float_model=_Graph(streaming.__call__, {"samples": samples_shape, **state_shapes}),
    )


def _prepend_float_part(head: _Graph, split: staging.SplitEncoder) -> _Graph:
    """Return the graph that applies the float part of the encoder, and then `head`."""
    other_shapes = {
        name: shape for name, shape in head.input_shapes.items() if not name.startswith("map_")
    }

    def apply_head(**inputs: tf.Tensor) -> Tensors:
        other_inputs = {name: inputs[name] for name in other_shapes}
        return head.function(**other_inputs, **split.apply_float_part(inputs))

    return _Graph(apply_head, other_shapes | split.map_shapes)


def _load_representative_inputs(trained_files: ModelFiles, encoder: _Graph) -> np.ndarray:
    """Cut the stored training clips into encoder inputs, which set the quantization ranges."""
    _, frame_count, *frame_shape = encoder.input_shapes["log_mels"]
    clips = CalibrationSet.from_files(trained_files).ranging
    usable_frames = clips.shape[1] // frame_count * frame_count
    return clips[:, :usable_frames].reshape(-1, frame_count, *frame_shape)


def _pack_spectrum(front_end: LogMel) -> bytes:
    """Serialize the window and the sparse filterbank, with which a device computes mel power."""
    bins, bands = front_end.filterbank.nonzero()
    return pack_arrays(
        sizes=np.array(tflite.get_spectrum_sizes(front_end.features)),
        window=front_end.window,
        bins=bins.astype(np.uint16),
        bands=bands.astype(np.uint16),
        weights=front_end.filterbank[bins, bands],
    )


def _convert_graph(
    graph: _Graph,
    weights: list[tf.Variable],
    *,
    signature_name: str = "serving_default",
    representative_inputs: np.ndarray | None = None,
    float16_weights: bool = False,
) -> bytes:
    """Convert `graph`, which reads the variables `weights`, to a file of built-in TFLite ops.

    With `representative_inputs`, it is fully quantized to int8, including inputs and outputs.
    """
    specs = {
        name: tf.TensorSpec((None, None, *shape[2:]) if graph.is_resizable else shape, name=name)
        for name, shape in graph.input_shapes.items()
    }
    module = tf.Module()
    module.weights = weights
    with use_portable_ops("tflite"):
        function = tf.function(graph.function, autograph=False).get_concrete_function(**specs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], module)
    converter.experimental_lower_to_saved_model = not graph.is_frozen_directly
    # Without this, TensorFlow 2.22 makes a loop copy all of its outputs at every iteration.
    converter._experimental_enable_dynamic_update_slice = True
    if representative_inputs is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: (
            [example[None].astype(np.float32)] for example in representative_inputs
        )
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
        return _run_converter(converter)
    if float16_weights:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16]
    return _rewrite_interface(_run_converter(converter), signature_name, graph, function)


def _run_converter(converter: tf.lite.TFLiteConverter) -> bytes:
    """Return the converted file, or raise `InputError` with the ops that TFLite does not have."""
    try:
        return converter.convert()
    except ConverterError as error:
        op_names = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
        if not op_names:
            raise
        raise InputError(
            "the network uses ops that TFLite does not have, so nothing was written: "
            f"{', '.join(op_names)}. Replace them, or export with --to serving (to_serving)"
        ) from error


def _rewrite_interface(
    content: bytes, signature_name: str, graph: _Graph, function: ConcreteFunction
) -> bytes:
    """Name the file's signature, and give its inputs the shapes of `graph` until they are resized.

    The names of intermediate tensors are removed, because they can outweigh the weights.
    """
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    if graph.is_frozen_directly:
        model.signatureDefs = [_create_signature(model.subgraphs[0], function)]
    model.signatureDefs[0].signatureKey = signature_name.encode()
    for signature_input in model.signatureDefs[0].inputs:
        tensor = model.subgraphs[0].tensors[signature_input.tensorIndex]
        tensor.shape = list(graph.input_shapes[signature_input.name.decode()])
    for subgraph in model.subgraphs:
        for index in set(range(len(subgraph.tensors))) - {*subgraph.inputs, *subgraph.outputs}:
            subgraph.tensors[index].name = b""
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _create_signature(
    subgraph: schema.SubGraphT, function: ConcreteFunction
) -> schema.SignatureDefT:
    """Map the parameters and output keys of `function` to tensors of its converted `subgraph`."""
    indices_by_name = {
        subgraph.tensors[index].name.decode(): index
        for index in (*subgraph.inputs, *subgraph.outputs)
    }

    def map_tensor(key: str, tensor_name: str) -> schema.TensorMapT:
        tensor_map = schema.TensorMapT()
        tensor_map.name, tensor_map.tensorIndex = key.encode(), indices_by_name[tensor_name]
        return tensor_map

    outputs = tf.nest.pack_sequence_as(function.structured_outputs, function.outputs)
    signature = schema.SignatureDefT()
    input_specs = tf.nest.flatten(function.structured_input_signature)
    signature.inputs = [map_tensor(spec.name, spec.name) for spec in input_specs]
    signature.outputs = [map_tensor(key, tensor.op.name) for key, tensor in outputs.items()]
    return signature


def _create_float_model_scorer(
    content: bytes, features: Features
) -> Callable[[FloatArray], FloatArray]:
    """Return a function that runs the single-file model as a client in another language would."""
    runner = tflite.TFLiteRunner(content)
    if not features.causal:
        return lambda windows: runner(samples=windows)["scores"]
    state_shapes = {name: shape for name, shape in runner.input_shapes.items() if name != "samples"}
    run_steps = create_stateful_step(runner, state_shapes, features)
    return lambda windows: score_clip_in_steps(windows[0], run_steps, features)[None]
