"""The finished graph as the bytes of an ONNX file. Weights go straight to the output, and into no message."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import Port
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.reverse.graph import Graph, Node, Value, drop_symbols
from onnx2mnn.transforms.reverse.inference import node_proto, type_of
from onnx2mnn.transforms.reverse.interface import Reversed
from onnx2mnn.version import VERSION

_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 1 << 16  # the allocation granularity of Windows, from which a runtime can map a tensor
_SMALLEST_ALIGNED = 1 << 20


class _Names:
    """Distinct names: the one that is wanted if it is free, and otherwise that with a number."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        name = wanted = _text(wanted)
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name


class Encoded:
    """With a `location`, the weights are in the file of that name."""

    def __init__(self, model: Reversed, properties: Mapping[str, str], location: str | None = None) -> None:
        self._values, self._nodes, self._names = _Names(), _Names(), dict[Value, str]()
        self._constants = [(_text(name), array) for name, array in model.defaults.items()]
        self.nodes = 0
        ports = zip([*model.graph.inputs, *model.graph.outputs], [*model.inputs, *model.outputs])
        for value, port in ports:
            self._names[value] = self._names.get(value) or self._values.take(port.name)
        self._claim_names(model.graph)
        inputs, outputs = map(_info, model.inputs), map(_info, model.outputs)
        graph = GraphProto(name=_text(model.graph.name), input=inputs, output=outputs)
        graph.node.extend(map(self._node, model.graph.nodes))
        opsets = [helper.make_opsetid("", model.opset)]
        head = ModelProto(ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets)
        head.producer_name, head.producer_version = "onnx2mnn", VERSION
        helper.set_model_props(head, {_text(key): _text(text) for key, text in properties.items()})
        self._parts: list[bytes | Array] = [graph.SerializeToString()]
        self._weights: list[bytes | Array] = []
        self.weights_size = 0
        for name, array in self._constants:
            self._store(name, array, location)
        self._parts.insert(0, head.SerializeToString() + _field(ModelProto.GRAPH_FIELD_NUMBER, _length(self._parts)))
        self.size = _length(self._parts)

    def chunks(self) -> Iterator[bytes | memoryview]:
        return map(_bytes, self._parts)

    def weight_chunks(self) -> Iterator[bytes | memoryview]:
        return map(_bytes, self._weights)

    def _store(self, name: str, array: Array, location: str | None) -> None:
        tensor = TensorProto(name=name, data_type=dtypes.to_onnx(array.dtype), dims=array.shape)
        parts: list[bytes | Array]
        if location and array.nbytes >= _SMALLEST_EXTERNAL:
            gap = -self.weights_size % (_ALIGNMENT if array.nbytes >= _SMALLEST_ALIGNED else array.itemsize)
            tensor.data_location = TensorProto.EXTERNAL
            for key, text in ("location", location), ("offset", self.weights_size + gap), ("length", array.nbytes):
                tensor.external_data.add(key=key, value=str(text))
            self._weights += [bytes(gap), array]
            self.weights_size += gap + array.nbytes
            parts = [tensor.SerializeToString()]
        else:
            parts = [tensor.SerializeToString() + _field(TensorProto.RAW_DATA_FIELD_NUMBER, array.nbytes), array]
        self._parts += [_field(GraphProto.INITIALIZER_FIELD_NUMBER, _length(parts)), *parts]

    def _claim_names(self, graph: Graph) -> None:
        """The names from the file come before any that is made up."""
        for value in (x for node in graph.nodes for x in node.outputs):
            if value.name and value not in self._names:
                self._names[value] = self._values.take(value.name)

    def _name(self, value: Value) -> str:
        if value not in self._names:
            made_up = f"{value.node.name or 'node'}/{value.kind}" if value.node else "value"
            self._names[value] = self._values.take(value.name or ("constant" if value.const is not None else made_up))
            if value.const is not None:
                self._constants.append((self._names[value], value.const))
        return self._names[value]

    def _node(self, node: Node) -> NodeProto:
        self.nodes += 1
        attributes = {key: self._graph(x) if isinstance(x, Graph) else x for key, x in node.attributes.items()}
        inputs = [self._name(x) if x else "" for x in node.inputs]
        proto = node_proto(node.op_type, inputs, [self._name(x) for x in node.outputs], attributes)
        is_last = any(x.name for x in node.outputs)  # of the nodes that one op became, the one with its result
        proto.name = self._nodes.take(node.name if is_last and node.name else f"{node.name}/{node.op_type}".lstrip("/"))
        return proto

    def _graph(self, graph: Graph) -> GraphProto:
        inputs = [ValueInfoProto(name=self._name(x), type=type_of(x, drop_symbols(x.shape))) for x in graph.inputs]
        outputs = [ValueInfoProto(name=self._name(x), type=type_of(x, None)) for x in graph.outputs]
        return GraphProto(name=_text(graph.name), input=inputs, output=outputs, node=map(self._node, graph.nodes))


def _info(port: Port) -> ValueInfoProto:
    shape = port.shape and [_text(size) if isinstance(size, str) else size for size in port.shape]
    return helper.make_tensor_value_info(_text(port.name), port.onnx_type, shape)


def _text(name: str) -> str:
    """A protobuf string must be UTF-8, and a name in a .mnn file need not be."""
    return name.encode(errors="backslashreplace").decode()


def _field(number: int, length: int) -> bytes:
    """The head of a protobuf field of `length` bytes."""
    head = [number << 3 | 2]
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length])


def _length(parts: list[bytes | Array]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)


def _bytes(part: bytes | Array) -> bytes | memoryview:
    if isinstance(part, bytes):
        return part
    return np.ascontiguousarray(part, part.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
