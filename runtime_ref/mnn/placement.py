"""Finds the ops that the runtime's ARM build runs in half precision, as far as the file decides that.

An op that has a half-precision kernel uses it, unless its result is *pinned*, by a `quantInfo`. Ops that depend only on
constants and shapes run in float32 while the runtime plans. A pin spreads through copies, in both directions.
Where the runtime's choice is not certain, the answer here is half precision.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnx2mnn.runtime_ref.mnn.call import COPIES
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Layout
from onnx2mnn.schema.modules import OUTSIDE, SHAPE_READERS, SIZING_INPUTS, always_stands_alone, module_numbers
from onnx2mnn.schema.net import Blob

if TYPE_CHECKING:
    from onnx2mnn.runtime_ref.mnn.plan import LoadedGraph, LoadedOp

SPREADING = {"CumSum", "Interp", "Pooling", "ReLU", "ReLU6"}
"""The ops beside the copies that a pin spreads through."""

_GATHERING_COPIES = {"BroadcastTo", "Concat", "Pack", "Padding", "Tile"}


class Placement:
    """Says which of `nodes`, the part of `graph` that computes `wanted`, stay in float32."""

    def __init__(self, graph: LoadedGraph, nodes: Sequence[LoadedOp], wanted: Sequence[int]) -> None:
        self._constants = graph.constants
        self._producers = {index: node for node in nodes for index in node.outputs}
        self._readers: dict[int, list[LoadedOp]] = defaultdict(list)
        for node in nodes:
            for index in node.inputs if node.op.type not in SHAPE_READERS else ():
                self._readers[index].append(node)
        self.module = dict(zip(nodes, module_numbers([node.op for node in nodes])))
        """The number of each node's module. The runtime splits a graph wherever it needs a value to go on planning."""
        self.planned: set[LoadedOp] = set()
        """The ops that run while the runtime plans, and the constants that they read. All these stay in float32."""
        for node in nodes:
            self._mark_planned(node)
        self.pins = {index for index in graph.pins if index in wanted or self._is_stored(index)}
        """The pins that count: one on a copy that is fused with its readers has no effect."""
        self.pinned = set(self.pins)
        """Those, and the tensors that they spread back to."""
        for node in reversed(nodes):
            self._spread_back(node)

    def is_copy(self, node: LoadedOp) -> bool:
        """Return whether the op only describes a copy, which the runtime makes once some op needs the values."""
        if node.op.type not in ("Gather", "GatherV2") or len(node.inputs) < 2:
            return node.op.type in COPIES
        source = self._constants.get(node.inputs[1])
        return bool(source and isinstance(source.op.main, Blob) and all(n < 3 for n in source.op.main.dims or ()))

    def crosses_modules(self, index: int, reader: LoadedOp) -> bool:
        """Return whether the tensor is computed by another module than that of `reader`."""
        source = self._producers.get(index)
        return source is not None and self.module[source] not in (OUTSIDE, self.module[reader])

    def passes_pin(self, index: int, reader: LoadedOp) -> bool:
        """Return whether a pin that has spread forwards to this tensor goes on to `reader`."""
        source = self._producers.get(index)
        if source is None or self.module[source] != self.module[reader]:
            return False
        return self.is_copy(source) or not self._is_gathered(index)

    def _is_gathered(self, index: int) -> bool:
        return any(
            reader.op.type in _GATHERING_COPIES
            or (self.is_copy(reader) and any(map(self._is_gathered, reader.outputs)))
            for reader in self._readers[index]
        )

    def _mark_planned(self, node: LoadedOp) -> None:
        sources = [self._producers.get(index) for index in node.inputs]
        constants = {source for source in sources if source and source.op.type == "Const"}
        known = (x in constants or (x in self.planned and self.module[x] == self.module[node]) for x in sources)
        if node.inputs and not always_stands_alone(node.op) and (node.op.type in SHAPE_READERS or all(known)):
            self.planned.update([node], constants)
        sizing = [source for at, source in enumerate(sources) if at in SIZING_INPUTS.get(node.op.type, ())]
        self.planned.update(constants.intersection(sizing))

    def _is_stored(self, index: int) -> bool:
        source = self._producers.get(index)
        if source is None or source in self.planned or not (self.is_copy(source) or computes_on_copies(source)):
            return True
        return any(
            self.module[reader] != self.module[source] or not (self.is_copy(reader) or computes_on_copies(reader))
            for reader in self._readers[index]
        )

    def _spread_back(self, node: LoadedOp) -> None:
        copies = self.is_copy(node)
        if not (copies or node.op.type in SPREADING) or self.pinned.isdisjoint(node.outputs):
            return
        for index in node.inputs:
            source = self._producers.get(index)
            certain = not self.pins.isdisjoint(node.outputs) or len(self._readers[index]) == 1
            if source and certain and self.module[source] == self.module[node]:
                self.pinned.add(index)


def computes_on_copies(node: LoadedOp) -> bool:
    """Return whether the op computes on a copy of its operand, and gives a copy of what it has computed."""
    table = node.op.main
    if isinstance(table, params.Reduction):
        return len(table.axes or ()) != 1 or node.op.default_layout == Layout.NC4HW4
    return node.op.type == "CumSum"
