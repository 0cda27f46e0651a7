"""Works out which ops of a graph run, in what order, and when each value can be freed."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from onnx2mnn.errors import CannotVerifyError, printable
from onnx2mnn.runtime_ref.mnn import int8
from onnx2mnn.runtime_ref.mnn.call import KERNELS
from onnx2mnn.runtime_ref.mnn.faults import USE_THE_RUNTIME
from onnx2mnn.runtime_ref.mnn.placement import Placement
from onnx2mnn.schema.enums import Usage
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Net, Op, Subgraph, TensorInfo, is_pin, name_of

if TYPE_CHECKING:
    from onnx2mnn.runtime_ref.mnn.fusion import Deferred

CONSTANTS = ("Const", "TrainableParam")
WeightCache: TypeAlias = dict[tuple[int, object], Sequence[Array]]
"""Decoded weights, by the identity of their table and by the precision that they are rounded to."""


class LoadedGraph:
    """Holds the main graph, whose name is empty, or a subgraph. `position` is its place in the order of loading."""

    def __init__(self, source: Net | Subgraph, position: int) -> None:
        self.name = name_of(source)
        self.weights: WeightCache | None = {} if self.name else None
        self.tensors, self.position = source.tensors, position
        self.inputs = tuple(source.inputs or ()) if isinstance(source, Subgraph) else ()
        self.outputs = tuple(source.outputs or ()) if isinstance(source, Subgraph) else ()
        is_static = isinstance(source, Net) and source.usage == Usage.INFERENCE_STATIC
        self.described = {info.index: info for info in source.tensor_infos if is_static}
        """What a static file states about each tensor."""
        self.nodes = [LoadedOp(self, op) for op in source.ops]
        self.constants = {index: node for node in self.nodes if node.op.type in CONSTANTS for index in node.outputs}
        self.pins = {info.index for info in source.tensor_infos if is_pin(info)}
        if grids := [info for info in source.tensor_infos if info.quant and info.index not in self.pins]:
            int8.assign_grids(self.nodes, grids)
        self._placements: dict[Sequence[int], Placement] = {}
        self._plans: dict[Sequence[int], list[tuple[LoadedOp, list[int]]]] = {}

    def schedule(self, wanted: tuple[int, ...]) -> list[tuple[LoadedOp, list[int]]]:
        """Return the nodes that `wanted` needs, each with the tensors that nothing reads after it."""
        if wanted not in self._plans:
            nodes = self._insert_constants(self._find_needed(wanted), wanted)
            if lacking := sorted({node.op.type for node in nodes} - KERNELS.keys()):
                raise CannotVerifyError(f"the bundled MNN executor lacks {', '.join(lacking)}; {USE_THE_RUNTIME}")
            seen, plan = set(wanted), []
            for node in reversed(nodes):
                last = list({*node.inputs, *node.outputs} - seen)
                seen.update(last)
                plan.append((node, last))
            self._plans[wanted] = plan[::-1]
        return self._plans[wanted]

    def placement(self, wanted: tuple[int, ...]) -> Placement:
        if wanted not in self._placements:
            self._placements[wanted] = Placement(self, [node for node, _ in self.schedule(wanted)], wanted)
        return self._placements[wanted]

    def _find_needed(self, wanted: Sequence[int]) -> list[LoadedOp]:
        """Return the ops that `wanted` needs.

        An op that writes a constant is needed if any op reads that, even one that comes before it.
        """
        nodes = self._find_ancestors(wanted)
        read = {index for node in nodes for index in node.inputs if index in self.constants}
        written = {index for node in self.nodes if node.op.type not in CONSTANTS for index in node.outputs}
        return self._find_ancestors([*wanted, *(read & written)]) if read & written else nodes

    def _find_ancestors(self, wanted: Sequence[int]) -> list[LoadedOp]:
        needed, nodes = set(wanted), []
        for node in reversed(self.nodes):
            passed_in = self.name and node.op.type == "Input"
            if not (needed.isdisjoint(node.outputs) or passed_in or node.op.type in CONSTANTS):
                needed.update(node.inputs)
                nodes.append(node)
        return nodes[::-1]

    def _insert_constants(self, nodes: list[LoadedOp], wanted: Sequence[int]) -> list[LoadedOp]:
        """Put each constant just before its first use, so that it is not decoded any sooner."""
        waiting, ordered = dict(self.constants), []
        for node in nodes:
            ordered += [waiting.pop(index) for index in (*node.inputs, *node.outputs) if index in waiting]
            ordered.append(node)
        return ordered + [waiting.pop(index) for index in wanted if index in waiting]


class LoadedOp:
    """Holds an op, with what the executor has worked out about it."""

    grids: int8.Grids | None = None
    copied: tuple[object, Sequence[Deferred]] | None = None
    """The operands of its last call, and the copies that it then made."""

    def __init__(self, graph: LoadedGraph, op: Op) -> None:
        # A cycle would keep the weights until the collector runs, which is rare: it counts objects, and not bytes.
        self.graph: LoadedGraph = weakref.proxy(graph)
        self.op = op
        self.inputs, self.outputs = op.inputs or (), op.outputs or ()

    @property
    def described(self) -> TensorInfo | None:
        return self.graph.described.get(self.outputs[0]) if self.outputs else None

    @property
    def label(self) -> str:
        name = self.op.name or "".join(self.graph.tensors[index] for index in self.outputs[:1])
        return printable(f"{self.op.type} op {name}" + (f" in {self.graph.name}" if self.graph.name else ""))
