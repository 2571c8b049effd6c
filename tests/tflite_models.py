"""Small waveform models for the tests, written with TFLite's own schema classes."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

FRAME_SAMPLES, CLASS_COUNT = 64, 16
# Windowed cosines and sines. The mean magnitude of their outputs, a spectrum, is the embedding.
_PHASES = np.outer(np.arange(FRAME_SAMPLES // 2), np.arange(FRAME_SAMPLES)) / FRAME_SAMPLES
_WAVES = np.stack([np.cos(2 * np.pi * _PHASES), np.sin(2 * np.pi * _PHASES)], 1)
FILTERS = (_WAVES.reshape(FRAME_SAMPLES, -1) * np.hanning(FRAME_SAMPLES)).astype(np.float32)
# Each class responds to one band, relative to the others.
CLASS_WEIGHTS = np.repeat(np.eye(CLASS_COUNT, dtype=np.float32) - 0.06, 4, axis=1)
CLASS_BIASES = np.full(CLASS_COUNT, -5, np.float32)


def compute_reference_outputs(window):
    """Return the embedding and the logits that the models compute for `window`."""
    embedding = np.abs(window.reshape(-1, FRAME_SAMPLES) @ FILTERS.T).mean(0)
    return embedding, CLASS_WEIGHTS @ embedding + CLASS_BIASES


def create_waveform_model(input_shape=(1, 4096), last_operator="LOGISTIC"):
    """Return a `.tflite` file whose only output is that of `last_operator`."""
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs = 3, [graph]
    model.buffers, model.operatorCodes = [schema.BufferT()], []
    graph.tensors, graph.operators = [], []

    def add_tensor(shape, values=None):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"tensor_{len(graph.tensors)}", list(shape)
        if values is not None:
            buffer = schema.BufferT()
            buffer.data = np.frombuffer(values.tobytes(), np.uint8)
            tensor.type = schema.TensorType.INT32 if values.dtype == np.int32 else 0
            tensor.buffer = len(model.buffers)
            model.buffers.append(buffer)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    frame_shape = [int(np.prod(input_shape)) // FRAME_SAMPLES, FRAME_SAMPLES]
    graph.inputs = graph.outputs = [add_tensor(input_shape)]
    for name, constants, shape in [
        ("RESHAPE", [np.int32(frame_shape)], frame_shape),
        ("FULLY_CONNECTED", [FILTERS, np.zeros(FRAME_SAMPLES, np.float32)], frame_shape),
        ("ABS", [], frame_shape),
        ("MEAN", [np.int32([0])], [1, FRAME_SAMPLES]),
        ("FULLY_CONNECTED", [CLASS_WEIGHTS, CLASS_BIASES], [1, CLASS_COUNT]),
        ("LOGISTIC", [], [1, CLASS_COUNT]),
    ]:
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
        operator.opcodeIndex = len(model.operatorCodes)
        operator.inputs = graph.outputs + [add_tensor(array.shape, array) for array in constants]
        operator.outputs = graph.outputs = [add_tensor(shape)]
        if name == "MEAN":
            operator.builtinOptionsType = schema.BuiltinOptions.ReducerOptions
            operator.builtinOptions = schema.ReducerOptionsT()
            operator.builtinOptions.keepDims = True
        model.operatorCodes.append(code)
        graph.operators.append(operator)
        if name == last_operator and shape[0] == 1:
            break
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
