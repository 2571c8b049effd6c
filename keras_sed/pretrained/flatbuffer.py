"""Reads and edits the few fields of a `.tflite` file that locate its embedding and sample rate.

tflite-runtime 2.14 ships neither the schema nor the flatbuffers package. The field indices are
those of TFLite's `schema.fbs` and `metadata_schema.fbs`.
"""

import struct
from typing import NamedTuple

_FULLY_CONNECTED = 9
_ACTIVATIONS = {14, 25}  # LOGISTIC, SOFTMAX
_CONVERSIONS = {6, 22, 43, 114}  # DEQUANTIZE, RESHAPE, SQUEEZE, QUANTIZE
_AUDIO_PROPERTIES = 4  # In the union `ContentProperties`.

_MODEL_OPERATOR_CODES, _MODEL_SUBGRAPHS, _MODEL_BUFFERS, _MODEL_METADATA = 1, 2, 4, 6
_SUBGRAPH_OUTPUTS, _SUBGRAPH_OPERATORS = 2, 3
_OPERATOR_OPCODE_INDEX, _OPERATOR_INPUTS, _OPERATOR_OUTPUTS = 0, 1, 2
_DEPRECATED_BUILTIN_CODE, _BUILTIN_CODE = 0, 3
_METADATA_NAME, _METADATA_BUFFER, _BUFFER_DATA = 0, 1, 0
_SUBGRAPH_METADATA, _INPUT_TENSOR_METADATA, _TENSOR_CONTENT = 3, 2, 3
_CONTENT_PROPERTIES_TYPE, _CONTENT_PROPERTIES, _AUDIO_SAMPLE_RATE = 0, 1, 0


class Classifier(NamedTuple):
    """The tensor indices around a model's last dense layer.

    `output_index` is `logits_index`, or follows from it. `has_activation` is whether a sigmoid or
    a softmax lies between them.
    """

    embedding_index: int
    logits_index: int
    output_index: int
    has_activation: bool


class _Table(NamedTuple):
    """A flatbuffer table at the byte `offset` of `content`."""

    content: bytes
    offset: int

    def get_field_offset(self, field_index: int) -> int | None:
        vtable_offset = self.offset - self._unpack("<i", self.offset)
        entry_offset = 4 + 2 * field_index
        if entry_offset >= self._unpack("<H", vtable_offset):
            return None
        relative_offset = self._unpack("<H", vtable_offset + entry_offset)
        return self.offset + relative_offset if relative_offset else None

    def read_integer(self, field_index: int, layout: str = "<I") -> int:
        offset = self.get_field_offset(field_index)
        return 0 if offset is None else self._unpack(layout, offset)

    def read_table(self, field_index: int) -> "_Table | None":
        offset = self.get_field_offset(field_index)
        return None if offset is None else _Table(self.content, self._dereference(offset))

    def read_tables(self, field_index: int) -> list["_Table"]:
        offsets = self._get_element_offsets(field_index, 4)
        return [_Table(self.content, self._dereference(offset)) for offset in offsets]

    def read_integers(self, field_index: int) -> list[int]:
        return [self._unpack("<i", offset) for offset in self._get_element_offsets(field_index, 4)]

    def read_bytes(self, field_index: int) -> bytes:
        offsets = self._get_element_offsets(field_index, 1)
        return self.content[offsets.start : offsets.stop]

    def _get_element_offsets(self, field_index: int, element_bytes: int) -> range:
        offset = self.get_field_offset(field_index)
        if offset is None:
            return range(0)
        start = self._dereference(offset) + 4
        return range(start, start + element_bytes * self._unpack("<I", start - 4), element_bytes)

    def _dereference(self, offset: int) -> int:
        return offset + self._unpack("<I", offset)

    def _unpack(self, layout: str, offset: int) -> int:
        return int(struct.unpack_from(layout, self.content, offset)[0])


def is_tflite(content: bytes) -> bool:
    """Return whether `content` starts with TFLite's file identifier."""
    return content[4:8] == b"TFL3"


def find_classifier(content: bytes) -> Classifier | None:
    """Find the dense layer that produces an output of the model, if there is one."""
    model = _get_root(content)
    graph = model.read_tables(_MODEL_SUBGRAPHS)[0]
    opcodes = [
        max(code.read_integer(_DEPRECATED_BUILTIN_CODE, "<b"), code.read_integer(_BUILTIN_CODE))
        for code in model.read_tables(_MODEL_OPERATOR_CODES)
    ]
    producers = {
        tensor_index: operator
        for operator in graph.read_tables(_SUBGRAPH_OPERATORS)
        for tensor_index in operator.read_integers(_OPERATOR_OUTPUTS)
    }
    for output_index in graph.read_integers(_SUBGRAPH_OUTPUTS):
        tensor_index, has_activation = output_index, False
        while tensor_index in producers:
            operator = producers.pop(tensor_index)
            opcode = opcodes[operator.read_integer(_OPERATOR_OPCODE_INDEX)]
            if opcode not in {_FULLY_CONNECTED} | _ACTIVATIONS | _CONVERSIONS:
                break
            input_index = operator.read_integers(_OPERATOR_INPUTS)[0]
            if opcode == _FULLY_CONNECTED:
                return Classifier(input_index, tensor_index, output_index, has_activation)
            tensor_index, has_activation = input_index, has_activation or opcode in _ACTIVATIONS
    return None


def add_outputs(content: bytes, tensor_indices: list[int]) -> bytes:
    """Return the model with `tensor_indices` as further outputs. XNNPACK keeps no other tensors."""
    graph = _get_root(content).read_tables(_MODEL_SUBGRAPHS)[0]
    field_offset = graph.get_field_offset(_SUBGRAPH_OUTPUTS)
    if field_offset is None:
        raise ValueError("the model has no outputs")
    output_indices = list(dict.fromkeys(graph.read_integers(_SUBGRAPH_OUTPUTS) + tensor_indices))
    # A reference may point anywhere after itself, so the longer vector goes at the end.
    padding = bytes(-len(content) % 4)
    reference = struct.pack("<I", len(content) + len(padding) - field_offset)
    vector = struct.pack(f"<I{len(output_indices)}i", len(output_indices), *output_indices)
    view = memoryview(content)
    return b"".join([view[:field_offset], reference, view[field_offset + 4 :], padding, vector])


def read_sample_rate(content: bytes) -> int | None:
    """Return the input's sample rate in Hz from the model's metadata, if it states one."""
    model = _get_root(content)
    for entry in model.read_tables(_MODEL_METADATA):
        if entry.read_bytes(_METADATA_NAME) != b"TFLITE_METADATA":
            continue
        buffer = model.read_tables(_MODEL_BUFFERS)[entry.read_integer(_METADATA_BUFFER)]
        metadata = _get_root(buffer.read_bytes(_BUFFER_DATA))
        for graph in metadata.read_tables(_SUBGRAPH_METADATA)[:1]:
            for tensor in graph.read_tables(_INPUT_TENSOR_METADATA):
                table = tensor.read_table(_TENSOR_CONTENT)
                if (
                    table
                    and table.read_integer(_CONTENT_PROPERTIES_TYPE, "<B") == _AUDIO_PROPERTIES
                ):
                    properties = table.read_table(_CONTENT_PROPERTIES)
                    return (properties and properties.read_integer(_AUDIO_SAMPLE_RATE)) or None
    return None


def _get_root(content: bytes) -> _Table:
    return _Table(content, struct.unpack_from("<I", content)[0])
