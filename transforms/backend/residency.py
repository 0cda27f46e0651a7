"""Has each tensor that passes between modules written and read on one side, the CPU or the GPU.

A module keeps a copy of an input that lies on the other side than its reader, and mishandles that copy. Which ops a
GPU backend takes differs between them, so a tensor leaves a module, and enters the next, through an op whose side is
certain: a plain copy runs on the GPU, and `add_cpu_copy` on the CPU. Unless an op demands otherwise, floats pass on the
GPU and integers on the CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from enum import Enum

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, Layout
from onnx2mnn.schema.lazy import Held
from onnx2mnn.schema.modules import (
    OUTSIDE,
    SHAPE_READERS,
    SIZING_INPUTS,
    always_stands_alone,
    module_numbers,
    runs_subgraphs,
)
from onnx2mnn.schema.net import Extra, Net, Op, Subgraph, make_op, name_of
from onnx2mnn.schema.table import Table
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.emit.constants import make_blob
from onnx2mnn.transforms.backend.emit.ops import add_cpu_copy
from onnx2mnn.transforms.backend.half.subgraphs import find_exposed_graphs
from onnx2mnn.transforms.backend.quirk import ON_GPUS, Quirk
from onnx2mnn.transforms.ir import Value

STALE_INPUT = Quirk(
    "gpu-input-becomes-empty",
    "A call crashes if a module's input is empty, and the GPU has read that input from the CPU in an earlier call.",
    shown_by="(float[N,2] past, float[1,2] new) => (y) { y = Concat<axis=0>(past, new) }",
    at=[{"N": 2}, {"N": 0}],
    on=ON_GPUS,
    way_round="Read it on the side where it lies. No op can for a float input with one axis, so the call fails.",
)
_STALE_COPY = Quirk(
    "gpu-stale-copy",
    "In a branch or a loop, a module may keep its old copy of an input that lies on the CPU while the GPU reads it.",
    shown_by="""(int32[4,2] v, bool c) => (y) <int32 k = {5}> { x = BitwiseXor(v, k)
        y = If(c) <then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (q) { q = Add(x, x) }> }""",
    at=[{"c": True}] * 12,
    on=ON_GPUS,
    way_round="Pass floats between modules on the GPU and integers on the CPU, and read each on its side.",
    is_erratic=True,
)
_STALE_IMAGE = Quirk(
    "gpu-stale-image",
    "A module keeps reading a freed image, if the new input of the same shape happens to get the old one's address.",
    shown_by="""(float[N,4] x, int64 n) => (y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[N,4] v) => (bool go, float[N,4] next) {
            go = Identity(c) s = ReduceSum(v) next = Sub(v, s) }> }""",
    at=[{"N": 2, "n": 2}, {"N": 2, "n": 3}, {"N": 5, "n": 2}, {"N": 5, "n": 2}],
    on=ON_GPUS,
    way_round="Give each module that reads the GPU's tensors a `TensorArray` too, which makes it plan every run anew.",
    is_erratic=True,
)
_ONLY_ON_CPU = {"NonMaxSuppressionV2", "RandomNormal", "RandomUniform", "Range", "TopKV2", "Where"}
"""Alone in a module, these run on the CPU. A `Range` is then computed while the runtime plans."""


class Side(Enum):
    CPU = "CPU"
    GPU = "GPU"


def keep_on_one_side(context: Compilation) -> None:
    """Add the copies to every graph of the net."""
    net, target = context.net, context.target
    guards_empty, guards_stale = STALE_INPUT.is_guarded_for(target), _STALE_COPY.is_guarded_for(target)
    replans = guards_stale and _STALE_IMAGE.is_guarded_for(target)  # its way round builds on the other's
    if not (guards_empty or guards_stale):
        return
    graphs = {graph.name: graph for graph in net.subgraphs}
    callers = filter(runs_subgraphs, net.ops) if guards_stale else ()
    exposed = {graph.name: is_renewed for op in callers for graph, is_renewed in find_exposed_graphs(op, graphs, False)}
    every_graph: list[Net | Subgraph] = [net, *net.subgraphs]
    bodies = {op.main.body_graph for graph in every_graph for op in graph.ops if isinstance(op.main, params.While)}
    for graph in every_graph:
        name = name_of(graph)
        values = {index: value for value, index in context.tensors[name].items()}
        at_risk = {index for index, value in values.items() if guards_empty and value.may_be_empty}
        if name in exposed or replans:
            with_inputs = exposed.get(name, False) or (replans and graph is not net)
            at_risk |= {i for op in graph.ops if with_inputs or op.type != "Input" for i in op.outputs or ()}
        _Router(graph, values, at_risk, replans).add_copies(is_body=name in bodies)
    net.tensor_count = len(net.tensors)


class _Router:
    """Adds the copies to one graph. Only the tensors `at_risk` are read through them, or passed within the graph."""

    def __init__(self, graph: Net | Subgraph, values: Mapping[int, Value], at_risk: set[int], replans: bool) -> None:
        self._graph, self._values, self._at_risk, self._replans = graph, dict(values), at_risk, replans
        self._prelude, self._ops, self._tensors = list[Op](), list[Op](), list(graph.tensors)
        self._measure_scatters()
        self._producers = {index: op for op in graph.ops for index in op.outputs or ()}
        for index, op in self._producers.items():  # the emitter's own copies hold no value
            source = (op.inputs or ())[0] if op.type in ("Cast", "Identity", "Reshape") else index
            if index not in values and source in self._values:
                self._values[index] = self._values[source]
        self._modules = dict(zip(graph.ops, module_numbers(graph.ops)))
        self._anchors = self._find_anchors()
        self._sent: dict[tuple[int, Side], int] = {}
        """For a tensor and a side, the copy that lies there."""
        self._received: dict[tuple[int, int], int] = {}
        """For a tensor and a module, the copy through which that module reads it."""

    def _measure_scatters(self) -> None:
        """Have each scatter take its shape from its data. It falls back on Vulkan only, so it must not stand alone."""
        for op, module in zip(self._graph.ops, module_numbers(self._graph.ops)):
            if op.type == "ScatterNd" and module % 2:
                rows, updates, _, data = op.inputs or ()
                op.inputs = [rows, updates, self._add("Shape", None, [data], op.name), data]
            self._ops.append(op)
        self._graph.ops, self._ops = self._ops, []

    def add_copies(self, is_body: bool) -> None:
        """Add the copies. A loop's body returns a condition first and stacked rows last, which need none."""
        graph, demands = self._graph, {(op, at): side for op, at, side in self._list_demands()}
        results = list(graph.outputs or ()) if isinstance(graph, Subgraph) else []
        carried = sum(op.type == "Input" for op in graph.ops) - 2
        passed = range(1, 1 + carried) if is_body else range(len(results))
        returned = {at: self._choose_side(results[at]) for at in passed if self._can_pass(results[at])}
        wanted = {((op.inputs or ())[at], side) for (op, at), side in demands.items()}
        wanted |= {(results[at], side) for at, side in returned.items()}
        for op in graph.ops:
            if op.inputs:
                op.inputs = [self._receive(op, index, demands.get((op, at))) for at, index in enumerate(op.inputs)]
                self._unplan_constant(op)
            self._ops.append(op)
            for index in op.outputs or ():
                self._sent |= {(index, side): self._send(index, side) for side in Side if (index, side) in wanted}
        graph.ops, graph.tensors = self._prelude + self._ops, self._tensors
        if isinstance(graph, Subgraph):
            graph.outputs = [self._sent[i, returned[at]] if at in returned else i for at, i in enumerate(results)]

    def _receive(self, reader: Op, index: int, side: Side | None) -> int:
        """Return what an op is to read in place of a tensor, which it needs on `side`."""
        if side is None:
            return index
        sent, module = self._sent[index, side], self._modules[reader]
        if module % 2 or (side is Side.CPU and _is_cpu_copy(reader)):
            return sent
        if (index, module) not in self._received:
            if side is Side.GPU and self._replans:
                self._received[index, module] = self._copy_after(sent, index, self._tensor_array)
            else:
                self._received[index, module] = self._copy(sent, index, side)
        return self._received[index, module]

    @functools.cached_property
    def _tensor_array(self) -> int:
        """An empty `TensorArray`. A `Where` gives it its size, so that it is made before the first module."""
        ops, self._ops = self._ops, self._prelude
        one = self._add("Const", make_blob(Held(np.ones(1, np.int32))), [], "")
        zero = self._add("Where", Extra(), [one], "")
        flow = self._add("TensorArray", params.TensorArray(element_shape=[1]), [zero], "")
        self._ops[-1].outputs = [self._add_tensor(), flow]
        self._ops = ops
        return flow

    def _unplan_constant(self, op: Op) -> None:
        """Move an op that stands alone and rearranges a constant to the GPU, where its readers expect its result."""
        first, *sizes = op.inputs or ()
        is_copy = self._modules[op] % 2 and not always_stands_alone(op) and op.type not in _ONLY_ON_CPU
        is_constant = first in self._values and not self._can_pass(first)
        if is_copy and is_constant and not self._at_risk.isdisjoint(op.outputs or ()):
            anchor = max(filter(self._can_pass, sizes), key=lambda index: index not in self._anchors)
            op.inputs = [self._copy_unplanned(first, anchor), *sizes]

    def _list_demands(self) -> Iterator[tuple[Op, int, Side]]:
        """Yield each op that needs an operand from another module on a certain side, its position and the side."""
        sizing = self._find_sizing_ops()
        for op, module in self._modules.items():
            for at, index in enumerate(op.inputs or ()):
                if not self._can_pass(index) or op.type in SHAPE_READERS or op in sizing:
                    continue
                if runs_subgraphs(op):
                    if at:  # the first is read by the runtime itself
                        yield op, at, self._choose_side(index)
                elif index not in self._at_risk or self._modules[self._producers[index]] == module:
                    continue
                elif module % 2 == 0:
                    yield op, at, self._find_side(index) or self._choose_side(index)
                elif not always_stands_alone(op) and at not in SIZING_INPUTS.get(op.type, ()):
                    yield op, at, Side.CPU if op.type in _ONLY_ON_CPU else Side.GPU

    def _find_sizing_ops(self) -> set[Op]:
        """Find the ops that work out sizes for the ops of ordinary modules. The runtime reads their operands anew."""
        found, needed = set[Op](), set[int]()
        for op, module in reversed(self._modules.items()):
            inputs = op.inputs or ()
            if not needed.isdisjoint(op.outputs or ()) and op.type not in SHAPE_READERS:
                found.add(op)
                needed.update(inputs)
            if module % 2 == 0:
                needed.update(index for at, index in enumerate(inputs) if at in SIZING_INPUTS.get(op.type, ()))
        return found

    def _find_anchors(self) -> dict[int, int]:
        """Find the tensors that are computed while the runtime plans, and for each one whose shape it follows from."""
        anchors, constants = dict[int, int](), set[int]()
        for op, module in self._modules.items():
            computed = [index for index in op.inputs or () if index not in constants]
            if not computed and op.type != "Input":
                constants.update(op.outputs or ())
            known = [anchors[i] for i in computed if i in anchors and self._modules[self._producers[i]] == module]
            if computed and (op.type in SHAPE_READERS or len(known) == len(computed)):
                anchors |= dict.fromkeys(op.outputs or (), (known or computed)[0])
        return anchors

    def _can_pass(self, index: int) -> bool:
        """Return whether the tensor can be copied and may change. Bytes and constants are left where they are."""
        return index in self._values and self._producers[index].type != "Const"

    def _choose_side(self, index: int) -> Side:
        return Side.GPU if self._values[index].is_float else Side.CPU

    def _find_side(self, index: int) -> Side | None:
        """Return where a tensor lies, unless an ordinary module computes it, on whichever side its backend chooses."""
        op = self._producers[index]
        if self._modules[op] % 2 == 0:
            is_size = index in self._anchors and not self._values[index].is_float
            return Side.CPU if is_size or _is_cpu_copy(op) else None
        is_stacked = op.type == "While" and (op.outputs or []).index(index) >= len(op.inputs or ()) - 2
        if is_stacked or op.type in _ONLY_ON_CPU or (op.type == "Input" and isinstance(self._graph, Net)):
            return Side.CPU
        return self._choose_side(index) if self._modules[op] == OUTSIDE or runs_subgraphs(op) else Side.GPU

    def _send(self, index: int, side: Side) -> int:
        """Return a tensor with the same elements that lies on `side`. Its ops follow the one that computes `index`."""
        if (found := self._find_side(index)) is side:
            return index
        if side is Side.GPU and index in self._anchors:
            return self._copy_unplanned(index, self._anchors[index])
        enters = self._modules[self._producers[index]] % 2 and index in self._at_risk
        return self._copy(self._copy(index, index, found) if found and enters else index, index, side)

    def _copy(self, source: int, original: int, side: Side) -> int:
        """Copy `source`, which equals `original`, by an op of that side. The CPU has none for a float vector."""
        value, add = self._values[original], functools.partial(self._add, node=self._producers[original].name)
        if side is Side.GPU:
            return add("Identity", None, [source])
        return source if value.is_float and len(value.shape or ()) < 2 else add_cpu_copy(add, source, value.is_float)

    def _copy_unplanned(self, index: int, anchor: int) -> int:
        """Copy to the GPU what is known while the runtime plans. Reading `anchor` makes the op run later."""
        return self._copy_after(index, index, anchor)

    def _copy_after(self, source: int, original: int, ignored: int) -> int:
        """Copy `source`, which equals `original`, on the GPU, by an op that also has an operand which it ignores."""
        layout = Layout.NC4HW4 if self._values[original].packed else Layout.NCHW
        table = params.ConvertLayout(source=layout, target=layout)
        return self._add("ConvertTensor", table, [source, ignored], self._producers[original].name)

    def _add(self, op_type: str, table: Table | None, inputs: list[int], node: str) -> int:
        index = self._add_tensor()
        self._ops.append(make_op(op_type, table, inputs, [index], node))
        return index

    def _add_tensor(self) -> int:
        self._tensors.append(f"~{len(self._tensors)}{name_of(self._graph)}~side")
        return len(self._tensors) - 1


def _is_cpu_copy(op: Op) -> bool:
    is_shift = op.type == "BinaryOp" and isinstance(op.main, params.Binary) and op.main.kind == BinaryKind.RIGHT_SHIFT
    return is_shift or op.type == "MatrixBandPart"
