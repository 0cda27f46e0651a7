"""Finds how accurate each tensor of a .mnn file can be, from the weights and kernels that compute it."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence

from onnx import GraphProto, TensorProto

from onnx2mnn.converter.accuracy import criteria
from onnx2mnn.converter.runners.models import RunnableMnn
from onnx2mnn.onnx_graphs import all_graphs, all_nodes
from onnx2mnn.schema.decode import weight_bits
from onnx2mnn.schema.enums import DataType, UnaryKind
from onnx2mnn.schema.naming import node_label
from onnx2mnn.schema.net import Blob, Net, Op
from onnx2mnn.schema.params import Conv, If, Unary, While

_HALVES = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
_CODE_BITS: dict[int, int] = {TensorProto.INT8: 8, TensorProto.UINT8: 8, TensorProto.INT4: 4, TensorProto.UINT4: 4}
_SMALLEST_TABLE = 1024  # bytes; we quantise no smaller constant


def find_op_accuracies(graph: GraphProto, mnn: RunnableMnn) -> list[criteria.Accuracy]:
    """Return the accuracy of each op of the main graph, given exact operands."""
    net, of_op = mnn.file.net, _OpAccuracy(graph, mnn)
    inside = criteria.choose_loosest(*(of_op(op) for subgraph in net.subgraphs for op in subgraph.ops))
    return [inside if isinstance(op.main, If | While) else of_op(op) for op in net.ops]


def propagate_accuracies(
    net: Net, own: Sequence[criteria.Accuracy], exact: Container[str] = ()
) -> dict[str, criteria.Accuracy]:
    """Give each tensor the loosest accuracy among the ops that compute it from the inputs and `exact` tensors."""
    found: dict[int, criteria.Accuracy] = {}
    for op, accuracy in zip(net.ops, own):
        operands = () if op.type in ("Shape", "Size", "Rank") else op.inputs or ()
        inherited = (found.get(index, criteria.FULL) for index in operands if net.tensors[index] not in exact)
        found.update(dict.fromkeys(op.outputs or (), criteria.choose_loosest(accuracy, *inherited)))
    return {net.tensors[index]: accuracy for index, accuracy in found.items()}


def find_base_accuracy(graph: GraphProto, precision: str) -> criteria.Accuracy:
    """Return what the model's own types and the runtime's precision allow, whatever the file holds."""
    if precision == "fp16":
        return criteria.SIMULATED
    return criteria.HALF if any(tensor.data_type in _HALVES for _, tensor in _list_weights(graph)) else criteria.FULL


class _OpAccuracy:
    """Tells what one op loses. Integer weights lose nothing if they are the model's own."""

    def __init__(self, graph: GraphProto, mnn: RunnableMnn) -> None:
        self._mnn = mnn
        codes = {name: _CODE_BITS[t.data_type] for name, t in _list_weights(graph) if t.data_type in _CODE_BITS}
        if mnn.is_ours:
            self._bits = 8 if mnn.is_calibrated else self._mnn.options.get("weight_bits")
        else:  # a layer with few distinct weights is narrow by chance, so the widest integers count
            widths = [weight_bits(op.main, mnn.file) for op in mnn.all_ops if isinstance(op.main, Conv)]
            widest = max((width for width in widths if width <= 8), default=None)
            self._bits = widest and not codes and (8 if widest > 6 else 4)
        already_narrow = {name for name, bits in codes.items() if bits <= (self._bits or 0)}
        self._quantised_nodes = _find_readers(graph, already_narrow)

    def __call__(self, op: Op) -> criteria.Accuracy:
        table, bits = op.main, 32
        if op.type == "ConvInt8" and self._mnn.is_ours:
            return criteria.CALIBRATED if self._mnn.is_calibrated else criteria.INT8_KERNELS
        if isinstance(table, Unary) and table.kind == UnaryKind.GELU and self._mnn.options.get("fast_math"):
            return criteria.FAST_MATH
        if isinstance(table, Conv):
            bits = weight_bits(table, self._mnn.file)
        elif isinstance(table, Blob) and table.dtype == DataType.HALF:
            bits = 16
        elif isinstance(table, Blob) and table.dtype in (DataType.INT8, DataType.UINT8) and self._mnn.is_ours:
            bits = 8 if math.prod(table.dims or ()) >= _SMALLEST_TABLE else 32
        if bits <= 16 and self._mnn.is_calibrated and op.name not in self._quantised_nodes:
            return criteria.CALIBRATED
        if bits <= 8 and self._bits and op.name not in self._quantised_nodes:
            return criteria.choose_accuracy_for_bits(self._bits)
        return (
            criteria.HALF if bits == 16 and (self._mnn.options.get("fp16") or not self._mnn.is_ours) else criteria.FULL
        )


def _list_weights(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Yield the model's initializers that are matrices or larger, by name."""
    for inner in all_graphs(graph):
        yield from ((tensor.name, tensor) for tensor in inner.initializer if len(tensor.dims) > 1)


def _find_readers(graph: GraphProto, weights: set[str]) -> set[str]:
    """Return the nodes that read one of `weights`, directly or through nodes that only dequantise or rearrange it."""
    found = set()
    for node in all_nodes(graph.node):
        if not weights.isdisjoint(node.input):
            found.add(node_label(node))
            if node.op_type in ("DequantizeLinear", "Cast", "Identity", "Reshape", "Transpose"):
                weights.update(node.output)
    return found


def find_softmax_outputs(graph: GraphProto) -> set[str]:
    """Return the outputs that come straight from a Softmax, which hides a fault except in small probabilities."""
    found: set[str] = set()
    powers = {name for node in graph.node if node.op_type == "Exp" for name in node.output}
    for node in graph.node:
        spelled_out = node.op_type == "Div" and powers.intersection(node.input[:1])
        if node.op_type == "Softmax" or spelled_out or (node.op_type == "Identity" and found.intersection(node.input)):
            found.update(node.output)
    return found.intersection(info.name for info in graph.output)
