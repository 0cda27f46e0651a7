"""What a graph does with its inputs, as far as that limits their values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, NodeProto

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
        *(("ConstantOfShape", 0), ("Resize", 3)),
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


class Use(NamedTuple):
    roles: frozenset[str]
    rows: int | None
    """The length of the shortest table that the input indexes."""


class Uses:
    def __init__(self, graph: GraphProto) -> None:
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self._shapes: dict[str, list[int]] = {}
        self._read(graph)

    def of(self, name: str) -> Use:
        roles, rows = set(), []
        for node, position in self._ends(name):
            roles |= {role for role, places in _ROLES.items() if (node.op_type, position) in places}
            if (table := _TABLES.get((node.op_type, position))) is not None and table < len(node.input):
                shape = self._shapes.get(node.input[table], [])
                axis = next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)
                rows += [shape[axis]] if -len(shape) <= axis < len(shape) and shape[axis] > 0 else []
        return Use(frozenset(roles), min(rows, default=None))

    def _read(self, graph: GraphProto) -> None:
        for info in (*graph.input, *graph.value_info):
            self._shapes[info.name] = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        self._shapes.update((tensor.name, tensor.dims[:]) for tensor in graph.initializer)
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

    def _ends(self, name: str) -> Iterator[tuple[NodeProto, int]]:
        """Where the values of `name` are used, after any ops that only move them."""
        pending, seen = [name], {name, ""}
        while pending:
            for node, position in self._readers.get(pending.pop(), ()):
                if node.op_type == "Concat" or (position == 0 and node.op_type in _KEEPS_VALUES):
                    pending += [output for output in node.output if output not in seen]
                    seen.update(node.output)
                else:
                    yield node, position
