"""Writes the finished graph as an ONNX file.

Weights go straight to the output, and into no protobuf message.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnx2mnn.onnx_library import encode_field_head
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import Port
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.reverse.graph import OnnxGraph, OnnxNode, OnnxValue, drop_symbols
from onnx2mnn.transforms.reverse.inference import make_proto, type_of
from onnx2mnn.transforms.reverse.interface import ReversedModel
from onnx2mnn.version import VERSION

_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 1 << 16  # the allocation granularity of Windows, from which a runtime can map a tensor
_SMALLEST_ALIGNED = 1 << 20


class _UniqueNames:
    """Hands out distinct names: the one that is wanted if it is free, and otherwise that with a number."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        name = wanted = _to_utf8(wanted)
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name


class EncodedOnnx:
    """Lays out a model as the bytes of an ONNX file. With a `location`, the weights are in the file of that name."""

    def __init__(self, model: ReversedModel, properties: Mapping[str, str], location: str | None = None) -> None:
        self._values, self._nodes, self._names = _UniqueNames(), _UniqueNames(), dict[OnnxValue, str]()
        self._constants = [(_to_utf8(name), array) for name, array in model.defaults.items()]
        self.nodes = 0
        ports = zip([*model.graph.inputs, *model.graph.outputs], [*model.inputs, *model.outputs])
        for value, port in ports:
            self._names[value] = self._names.get(value) or self._values.take(port.name)
        self._claim_names(model.graph)
        inputs, outputs = map(_make_value_info, model.inputs), map(_make_value_info, model.outputs)
        graph = GraphProto(name=_to_utf8(model.graph.name), input=inputs, output=outputs)
        graph.node.extend(map(self._encode_node, model.graph.nodes))
        opsets = [helper.make_opsetid("", model.opset)]
        head = ModelProto(ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets)
        head.producer_name, head.producer_version = "onnx2mnn", VERSION
        helper.set_model_props(head, {_to_utf8(key): _to_utf8(text) for key, text in properties.items()})
        self._parts: list[bytes | Array] = [graph.SerializeToString()]
        self._weights: list[bytes | Array] = []
        self.weights_size = 0
        for name, array in self._constants:
            self._store(name, array, location)
        graph_head = encode_field_head(ModelProto.GRAPH_FIELD_NUMBER, _count_bytes(self._parts))
        self._parts.insert(0, head.SerializeToString() + graph_head)
        self.size = _count_bytes(self._parts)

    def chunks(self) -> Iterator[bytes | memoryview]:
        return map(_to_bytes, self._parts)

    def weight_chunks(self) -> Iterator[bytes | memoryview]:
        return map(_to_bytes, self._weights)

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
            parts = [
                tensor.SerializeToString() + encode_field_head(TensorProto.RAW_DATA_FIELD_NUMBER, array.nbytes),
                array,
            ]
        self._parts += [encode_field_head(GraphProto.INITIALIZER_FIELD_NUMBER, _count_bytes(parts)), *parts]

    def _claim_names(self, graph: OnnxGraph) -> None:
        """Reserve the names that come from the .mnn file, before any is made up."""
        for value in (x for node in graph.nodes for x in node.outputs):
            if value.name and value not in self._names:
                self._names[value] = self._values.take(value.name)

    def _assign_name(self, value: OnnxValue) -> str:
        if value not in self._names:
            made_up = f"{value.node.name or 'node'}/{value.kind}" if value.node else "value"
            self._names[value] = self._values.take(value.name or ("constant" if value.const is not None else made_up))
            if value.const is not None:
                self._constants.append((self._names[value], value.const))
        return self._names[value]

    def _encode_node(self, node: OnnxNode) -> NodeProto:
        self.nodes += 1
        attributes = {k: self._encode_graph(x) if isinstance(x, OnnxGraph) else x for k, x in node.attributes.items()}
        inputs = [self._assign_name(x) if x else "" for x in node.inputs]
        proto = make_proto(node.op_type, inputs, [self._assign_name(x) for x in node.outputs], attributes)
        is_last = any(x.name for x in node.outputs)  # of the nodes that one op became, the one with its result
        proto.name = self._nodes.take(node.name if is_last and node.name else f"{node.name}/{node.op_type}".lstrip("/"))
        return proto

    def _encode_graph(self, graph: OnnxGraph) -> GraphProto:
        inputs = [helper.make_value_info(self._assign_name(x), type_of(x, drop_symbols(x.shape))) for x in graph.inputs]
        outputs = [helper.make_value_info(self._assign_name(x), type_of(x, None)) for x in graph.outputs]
        nodes = map(self._encode_node, graph.nodes)
        return GraphProto(name=_to_utf8(graph.name), input=inputs, output=outputs, node=nodes)


def _make_value_info(port: Port) -> ValueInfoProto:
    shape = port.shape and [_to_utf8(size) if isinstance(size, str) else size for size in port.shape]
    return helper.make_tensor_value_info(_to_utf8(port.name), port.onnx_type, shape)


def _to_utf8(name: str) -> str:
    """Escape what is not UTF-8, which a name in a .mnn file may hold and a protobuf string may not."""
    return name.encode(errors="backslashreplace").decode()


def _count_bytes(parts: list[bytes | Array]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)


def _to_bytes(part: bytes | Array) -> bytes | memoryview:
    if isinstance(part, bytes):
        return part
    return np.ascontiguousarray(part, part.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
