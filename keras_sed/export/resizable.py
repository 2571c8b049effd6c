"""Rewrites a converted encoder so that an interpreter can resize its time axis.

Converting with an unknown number of frames would add ops that compute shapes at run time. The Edge
TPU has no such ops, and they stop tflite-runtime 2.14 from using XNNPACK. So the encoder is
converted for a whole window, and the constants that hold its length are replaced here.
"""

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

_INT8_CONCATENATION_VERSION = 2


def make_time_axis_resizable(content: bytes) -> bytes:
    """Return the `.tflite` file `content` with the same outputs, but no constant frame count.

    In every tensor, axis 1 must be time, and no other axis may depend on the number of frames.
    """
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    editor = _GraphEditor(model)
    for operator in editor.pop_operators():
        match flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex):
            case "RESHAPE":
                editor.add_reshape(operator.inputs[0], operator.outputs[0])
            case "RESIZE_NEAREST_NEIGHBOR":
                editor.add_upsampling(operator.inputs[0], operator.outputs[0])
            case _:
                editor.graph.operators.append(operator)
    editor.remove_unused_operator_codes()
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


class _GraphEditor:
    """Appends operators to the first subgraph of a flatbuffer model. Tensors are indices."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.graph = model.subgraphs[0]

    def pop_operators(self) -> list[Any]:
        """Remove all operators from the graph, and return them."""
        operators, self.graph.operators = self.graph.operators, []
        return operators

    def add_reshape(self, source: int, destination: int) -> None:
        """Reshape `source` to the shape of `destination`, with an inferred time axis."""
        shape = np.array(self.graph.tensors[destination].shape, np.int32)
        shape[1] = -1
        buffer, tensor = schema.BufferT(), schema.TensorT()
        buffer.data = shape.view(np.uint8)
        tensor.shape, tensor.type, tensor.name = [len(shape)], schema.TensorType.INT32, b""
        tensor.buffer = _append(self._model.buffers, buffer)
        inputs = [source, _append(self.graph.tensors, tensor)]
        self._add_operator(schema.BuiltinOperator.RESHAPE, 1, inputs, destination)

    def add_upsampling(self, source: int, destination: int) -> None:
        """Repeat the frames and bands of `source` by whole factors, to fill `destination`.

        Copies that are concatenated along one axis are, in memory, repeats along the axis before.
        """
        _, frame_count, band_count, channels = self.graph.tensors[source].shape
        _, new_frame_count, new_band_count, _ = self.graph.tensors[destination].shape
        wide_tensor = self._add_tensor_like(source, (1, frame_count, new_band_count, channels))
        self.add_reshape(self._add_tiling(source, new_band_count // band_count, 3), wide_tensor)
        tiled_tensor = self._add_tiling(wide_tensor, new_frame_count // frame_count, 2)
        self.add_reshape(tiled_tensor, destination)

    def remove_unused_operator_codes(self) -> None:
        """Keep only the codes that an operator has. A runtime must support every listed code."""
        used_indices = sorted({operator.opcodeIndex for operator in self.graph.operators})
        self._model.operatorCodes = [self._model.operatorCodes[index] for index in used_indices]
        for operator in self.graph.operators:
            operator.opcodeIndex = used_indices.index(operator.opcodeIndex)

    def _add_tiling(self, source: int, copy_count: int, axis: int) -> int:
        """Concatenate copies of `source` along `axis`, and return the result."""
        if copy_count == 1:
            return source
        shape = list(self.graph.tensors[source].shape)
        shape[axis] *= copy_count
        destination = self._add_tensor_like(source, shape)
        code, version = schema.BuiltinOperator.CONCATENATION, _INT8_CONCATENATION_VERSION
        operator = self._add_operator(code, version, [source] * copy_count, destination)
        operator.builtinOptionsType = schema.BuiltinOptions.ConcatenationOptions
        operator.builtinOptions = schema.ConcatenationOptionsT()
        operator.builtinOptions.axis = axis
        return destination

    def _add_tensor_like(self, source: int, shape: Any) -> int:
        """Add a tensor with the type and quantization of `source`."""
        tensor = copy.copy(self.graph.tensors[source])
        tensor.shape, tensor.shapeSignature, tensor.name = list(shape), None, b""
        return _append(self.graph.tensors, tensor)

    def _add_operator(self, code: int, version: int, inputs: list[int], output: int) -> Any:
        operator_code, operator = schema.OperatorCodeT(), schema.OperatorT()
        operator_code.builtinCode = operator_code.deprecatedBuiltinCode = code
        operator_code.version = version
        operator.opcodeIndex = _append(self._model.operatorCodes, operator_code)
        operator.inputs, operator.outputs = inputs, [output]
        self.graph.operators.append(operator)
        return operator


def _append(items: list[Any], item: Any) -> int:
    """Append `item`, and return its index."""
    items.append(item)
    return len(items) - 1
