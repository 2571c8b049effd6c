"""Splitting a user's encoder into the part that can run in int8, and a float remainder.

The split is made in the traced TensorFlow graph, so it treats Sequential, Functional and subclassed
models alike. The int8 part is the convolutions that no other kind of layer precedes, with their
normalization, activations and pooling. The converter crashes on a loop in int8, tflite-runtime 2.14
refuses its quantized dense layers, and attention loses accuracy.
"""

import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from keras_sed.models import Network
from keras_sed.models.custom_objects import find_custom_objects, is_user_defined
from keras_sed.models.kernels import use_portable_ops
from keras_sed.models.streaming import Tensors
from keras_sed.models.wrapping import LAYOUT_OPS, ModelAdapter, WrappedModel

_CONVOLUTION_OPS = frozenset({"Conv2D", "DepthwiseConv2dNative"})
_REARRANGING_OPS = (LAYOUT_OPS - {"BroadcastTo", "Cast", "GatherV2", "Tile"}) | {
    "BatchToSpaceND", "IdentityN", "Pad", "SpaceToBatchND", "Split", "SplitV",
}  # fmt: skip
_INT8_OPS = _CONVOLUTION_OPS | _REARRANGING_OPS | {
    "AddV2", "AvgPool", "BiasAdd", "FusedBatchNormV3", "LeakyRelu", "Max", "MaxPool", "Mean", "Mul",
    "Relu", "Relu6", "Sigmoid", "Sub", "Tanh",
}  # fmt: skip


def is_built_in(model: Network) -> bool:
    """Return whether keras-sed defines every encoder of `model`, so that all of it can be int8."""
    config = keras.saving.serialize_keras_object(model)
    config_json = json.dumps(config)
    generic_names = (keras.saving.get_registered_name(cls) for cls in (Network, WrappedModel))
    has_generic_network = any(f'"{name}"' in config_json for name in generic_names)
    return not (has_generic_network or find_custom_objects(config))


class SplitEncoder:
    """An encoder for one input shape, as two functions that are applied in sequence.

    Args:
        encode: A function from `log_mels` to feature maps by name.
        input_shape: The shape of `log_mels`.

    Attributes:
        map_shapes: The shapes of the tensors between the two functions, by name.
        is_quantizable: Whether the first function has any ops. Otherwise it returns its input.
    """

    def __init__(self, encode: Callable[[tf.Tensor], Tensors], input_shape: Sequence[int]) -> None:
        with use_portable_ops():
            function = tf.function(encode, autograph=False).get_concrete_function(
                tf.TensorSpec(input_shape)
            )
        frozen_function = convert_variables_to_constants_v2(function, lower_control_flow=False)
        (self._input,) = frozen_function.inputs
        # A concrete function orders its outputs by key.
        output_names = sorted(function.structured_outputs)
        self._outputs = dict(zip(output_names, frozen_function.outputs, strict=True))
        self._graph_def = frozen_function.graph.as_graph_def()
        for node in self._graph_def.node:  # Control inputs and gradients refer to omitted ops.
            node.attr.pop("_gradient_op_type", None)
            node.input[:] = [name for name in node.input if not name.startswith("^")]

        data_ops = _find_descendants(self._input.op, _find_ancestors(self._outputs.values()))
        self._int8_ops = _select_int8_ops(data_ops)
        float_inputs = (
            tensor for op in data_ops if op not in self._int8_ops for tensor in op.inputs
        )
        tensors = (*float_inputs, *self._outputs.values())
        maps = {tensor.name: tensor for tensor in tensors if tensor.op in self._int8_ops}
        self._maps = {f"map_{index}": tensor for index, tensor in enumerate(maps.values())}
        self.map_shapes = {name: tuple(tensor.shape) for name, tensor in self._maps.items()}
        self.is_quantizable = len(self._int8_ops) > 1

    def apply_int8_part(self, log_mels: tf.Tensor) -> Tensors:
        """Return the tensors that `apply_float_part` takes."""
        return self._import_subgraph({self._input.name: log_mels}, self._maps)

    def apply_float_part(self, maps: Mapping[str, tf.Tensor]) -> Tensors:
        """Return the encoder's feature maps."""
        inputs = {tensor.name: maps[name] for name, tensor in self._maps.items()}
        return self._import_subgraph(inputs, self._outputs)

    def list_layers_by_precision(self, model: Network) -> dict[str, list[str]]:
        """Return the names of the layers of `model` that have weights, under `int8` or `float`."""
        int8_scopes = {scope for op in self._int8_ops for scope in op.name.split("/")[:-1]}
        names = dict.fromkeys(layer.name for layer in _iterate_weighted_layers(model))
        return {
            "int8": [name for name in names if name in int8_scopes],
            "float": [name for name in names if name not in int8_scopes],
        }

    def _import_subgraph(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """Compute the frozen graph's `outputs`, from `inputs` by tensor name."""
        op_names = {op.name for op in _find_ancestors(outputs.values(), stop_names=inputs)}
        subgraph = tf.compat.v1.GraphDef(
            node=[node for node in self._graph_def.node if node.name in op_names],
            library=self._graph_def.library,
            versions=self._graph_def.versions,
        )
        read_names = {
            name if ":" in name else f"{name}:0" for n in subgraph.node for name in n.input
        }
        names = sorted({tensor.name for tensor in outputs.values()} - inputs.keys())
        results = tf.graph_util.import_graph_def(
            subgraph, {name: inputs[name] for name in inputs.keys() & read_names}, names
        )
        tensors = inputs | dict(zip(names, results or (), strict=True))
        return {key: tf.ensure_shape(tensors[x.name], x.shape) for key, x in outputs.items()}


def _select_int8_ops(data_ops: list[tf.Operation]) -> set[tf.Operation]:
    """Return the ops of `data_ops`, which start with the input, that form the int8 part."""
    input_op, data_op_set = data_ops[0], set(data_ops)

    def has_inputs_in(op: tf.Operation, ops: set[tf.Operation]) -> bool:
        return all(tensor.op in ops for tensor in op.inputs if tensor.op in data_op_set)

    candidates = {input_op}
    for op in data_ops:
        is_float = all(tensor.dtype == tf.float32 for tensor in op.outputs)
        if op.type in _INT8_OPS and is_float and has_inputs_in(op, candidates):
            candidates.add(op)
    convolutions = [op.outputs[0] for op in candidates if op.type in _CONVOLUTION_OPS]
    if not convolutions:
        return {input_op}

    # After the last convolution, a layer is included only whole. The converter must see all ops
    # of a GELU to fuse them, and half of a layer normalization would lose precision.
    int8_ops = _find_ancestors(convolutions) & data_op_set
    float_scopes = {_get_scope(op) for op in data_ops if op.type not in _INT8_OPS}
    for op in data_ops:
        if op in candidates and _get_scope(op) not in float_scopes and has_inputs_in(op, int8_ops):
            int8_ops.add(op)
    # Trailing reshapes gain nothing from int8, and may have shapes that a Coral refuses.
    arithmetic_outputs = [op.outputs[0] for op in int8_ops if op.type not in _REARRANGING_OPS]
    return _find_ancestors(arithmetic_outputs) & data_op_set


def _get_scope(op: tf.Operation) -> str:
    return op.name.rpartition("/")[0]


def _find_ancestors(
    tensors: Iterable[tf.Tensor], stop_names: Container[str] = ()
) -> set[tf.Operation]:
    """Return the ops that compute `tensors`, given the values of the tensors in `stop_names`."""
    ancestors, stack = set(), list(tensors)
    while stack:
        tensor = stack.pop()
        if tensor.op not in ancestors and tensor.name not in stop_names:
            ancestors.add(tensor.op)
            stack += tensor.op.inputs
    return ancestors


def _find_descendants(input_op: tf.Operation, ops: set[tf.Operation]) -> list[tf.Operation]:
    """Return `input_op`, and those of `ops` that depend on it, in topological order."""
    descendants = {input_op: None}
    for op in input_op.graph.get_operations():  # An imported graph lists inputs before consumers.
        if op in ops and any(tensor.op in descendants for tensor in op.inputs):
            descendants[op] = None
    return list(descendants)


def _iterate_weighted_layers(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Yield the layers with weights in `layer`, entering models and user-defined blocks."""
    sublayers = list(layer._flatten_layers(include_self=False, recursive=False))
    is_container = isinstance(layer, keras.Model | ModelAdapter) or is_user_defined(type(layer))
    if not (is_container and sublayers):
        if layer.weights and layer.name != "fusion":
            yield layer
        return
    for sublayer in sublayers:
        yield from _iterate_weighted_layers(sublayer)
