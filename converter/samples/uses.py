"""Finds what a graph does with its inputs, as far as that limits their values."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto

from onnx2mnn import onnx_library

_KEEPS_VALUES = {
    *("Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_KEEPS_SHAPE = {"Cast", "DequantizeLinear", "Identity"}
_ROLES = {
    "positive": {
        *((name, 0) for name in ("Bernoulli", "Log", "Pow", "Reciprocal", "Sqrt")),
        *((name, 1) for name in ("DequantizeLinear", "Div", "Dropout", "Mod", "QuantizeLinear")),
        *(("BatchNormalization", 4), ("Loop", 0), ("OneHot", 1), ("Range", 2), ("Tile", 1), ("TopK", 1)),
        *(("ConstantOfShape", 0), ("NonMaxSuppression", 3), ("Resize", 3)),
    },
    "lengths": {("GRU", 4), ("LSTM", 4), ("RNN", 4), ("ReverseSequence", 1)},
    "ones": {("Resize", 1), ("Resize", 2), ("Upsample", 1), ("Slice", 4), ("Expand", 1)},
}
_TABLES = {
    **{(name, 1): 0 for name in ("Gather", "GatherBlockQuantized", "GatherElements", "ScatterElements", "Scatter")},
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
}
"""(operator, position of the indices) -> position of the table that they index."""
_SELECTS = {"Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"}
_ANY_INTEGER = _SELECTS | {
    *("Abs", "Add", "And", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Concat", "Einsum", "MatMul"),
    *("Mean", "Mul", "Neg", "Not", "Or", "PRelu", "Sub", "Sum", "Where", "Xor"),
}
"""Operators that take any integer as any operand. Most others do so only as their first."""
_COUNTS = {"BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "Loop", "MelWeightMatrix", "Range"}
_FLOATS = {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16}
_MOST_THRESHOLDS = 32


class InputUse(NamedTuple):
    """Says how a graph uses one input, as far as that limits its values."""

    roles: frozenset[str]
    rows: int | None
    """The length of the shortest table that the input indexes."""
    steers: bool
    """Whether integers that are computed from the input may end up as an index, a size, an axis or a divisor."""


class UseFinder:
    def __init__(self, graph: GraphProto) -> None:
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self._shapes: dict[str, list[int]] = {}
        self._scalars: dict[str, float] = {}
        self._read(graph)

    def find_use(self, name: str) -> InputUse:
        roles, rows = set(), []
        for node, position in self._find_users(name):
            roles |= {role for role, places in _ROLES.items() if (node.op_type, position) in places}
            if (table := _TABLES.get((node.op_type, position))) is not None and table < len(node.input):
                shape = self._shapes.get(node.input[table], [])
                axis = next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)
                if node.domain or (node.op_type, len(shape), axis) == ("Gather", 2, 0):
                    roles.add("tokens")  # rows of an embedding, which no tokenizer counts from the end
                rows += [shape[axis]] if -len(shape) <= axis < len(shape) and shape[axis] > 0 else []
        return InputUse(frozenset(roles), min(rows, default=None), self._steers(name))

    def find_thresholds(self) -> list[float]:
        """Return the constants that the graph compares values with, or clips them to."""
        selected = (
            name for name in self._scalars if any(node.op_type in _SELECTS for node, _ in self._find_users(name))
        )
        return list(dict.fromkeys(self._scalars[name] for name in selected))[:_MOST_THRESHOLDS]

    def _steers(self, name: str) -> bool:
        pending, seen = [name], {name, ""}
        while pending:
            for node, position in self._readers.get(pending.pop(), ()):
                if node.op_type in _COUNTS or node.domain or (position and node.op_type not in _ANY_INTEGER):
                    return True
                to_float = node.op_type == "Cast" and any(a.name == "to" and a.i in _FLOATS for a in node.attribute)
                if not (to_float or node.op_type in ("Shape", "Size")):
                    pending += [output for output in node.output if output not in seen]
                    seen.update(node.output)
        return False

    def _note_scalar(self, name: str, tensor: TensorProto) -> None:
        plain = tensor.data_type in (*_FLOATS, TensorProto.INT32, TensorProto.INT64) and not tensor.external_data
        if plain and math.prod(tensor.dims) == 1 and abs(value := float(onnx_library.to_array(tensor).item())) < 1e5:
            self._scalars[name] = value

    def _read(self, graph: GraphProto) -> None:
        for info in (*graph.input, *graph.value_info):
            self._shapes[info.name] = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        self._shapes.update((tensor.name, tensor.dims[:]) for tensor in graph.initializer)
        for tensor in graph.initializer:
            self._note_scalar(tensor.name, tensor)
        for node in graph.node:
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))
            if node.op_type in _KEEPS_SHAPE and node.input and node.output and node.input[0] in self._shapes:
                self._shapes[node.output[0]] = self._shapes[node.input[0]]
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self._read(attribute.g)
                elif node.op_type == "Constant" and node.output:
                    self._shapes[node.output[0]] = attribute.t.dims[:]
                    self._note_scalar(node.output[0], attribute.t)

    def _find_users(self, name: str) -> Iterator[tuple[NodeProto, int]]:
        """Yield each node that uses the values of `name`, past any that only move them, with the operand's position."""
        pending, seen = [name], {name, ""}
        while pending:
            for node, position in self._readers.get(pending.pop(), ()):
                if node.op_type == "Concat" or (position == 0 and node.op_type in _KEEPS_VALUES):
                    pending += [output for output in node.output if output not in seen]
                    seen.update(node.output)
                else:
                    yield node, position
