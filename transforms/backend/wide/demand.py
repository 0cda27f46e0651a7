"""Finds the values that do not fit 32 bits and whose other bits can change a result.

Sums and products of integers wrap, and still end on the right low word. Products of doubles only round. So such ops
need both halves of their operands only if something needs both halves of their result.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.transforms.backend.wide.ranges import Ranges
from onnx2mnn.transforms.ir import Graph, Op, Value, ops
from onnx2mnn.transforms.ir.facts import find_subgraph_copies

_WRAPPING = ops.Add, ops.Sub, ops.Neg, ops.Mul, ops.ShiftLeft, ops.ReduceSum, ops.ReduceProd, ops.CumSum
ACCUMULATING = ops.ReduceSum, ops.ReduceMean, ops.CumSum, ops.MatMul, ops.LayerNorm
"""On doubles, these lose digits within themselves."""
_MAGNIFYING = (
    *(*ACCUMULATING, ops.Add, ops.Sub, ops.Softmax, ops.Log, ops.Pow, ops.Sin, ops.Cos, ops.Tan),
    *(ops.Comparison, ops.Floor, ops.Ceil, ops.Round, ops.Mod, ops.Fmod, ops.ArgMax, ops.Sort),
)


def list_live_ops(graph: Graph) -> list[Op]:
    """List the ops that an output or a check needs, last first."""
    needed, live = set(graph.outputs), []
    for op in reversed(list(graph.walk())):
        if isinstance(op.prim, ops.Check) or not needed.isdisjoint(op.outputs):
            live.append(op)
            needed.update(list_sources(op))
    return live


def list_sources(op: Op) -> list[Value]:
    """List what an op's results are made of: its inputs, and the outputs of its subgraphs."""
    return [*op.inputs, *(y for inner in op.prim.graphs for y in inner.outputs)] if op.prim.graphs else op.inputs


def find_paired_values(graph: Graph, live: list[Op], ranges: Ranges) -> set[Value]:
    """Find the values to carry as pairs. A 64-bit output is one, so that a call fails if it does not fit int32."""
    paired = {y for y in graph.outputs if not y.is_float and y.dtype.itemsize == 8 and not ranges.fits(y)}
    while True:
        count = len(paired)
        for op in live:
            if op.prim.graphs:
                paired.update(x for x, target in find_subgraph_copies(op) if target in paired and not ranges.fits(x))
            elif unfit := [x for x in list_data_operands(op) if not ranges.fits(x)]:
                paired.update(unfit if needs_both_halves(op) or not paired.isdisjoint(op.outputs) else ())
        if len(paired) == count or not any(op.prim.graphs for op in live):
            return paired


def locate_data_operands(op: Op) -> Sequence[int]:
    """Return the positions of the operands that an op computes with.

    The others are sizes and positions, which fit 32 bits in any valid call.
    """
    every = range(len(op.inputs))
    if op.prim.moves is not None:
        return every[op.prim.moves]
    if isinstance(op.prim, ops.ScatterRows):
        return every[1::2]
    if isinstance(op.prim, ops.Sort | ops.CumSum):
        return every[:1]
    return () if isinstance(op.prim, ops.Shape | ops.Iota | ops.RandomStream | ops.Control) else every


def list_data_operands(op: Op) -> list[Value]:
    return [op.inputs[at] for at in locate_data_operands(op)]


def needs_both_halves(op: Op) -> bool:
    """Return whether even the first half of an op's result depends on the second halves of its operands."""
    prim = op.prim
    if isinstance(prim, ops.Cast):
        return not (op.inputs[0].is_float and op.outputs[0].is_float)
    if any(x.is_float for x in list_data_operands(op)):
        return isinstance(prim, _MAGNIFYING)
    return prim.moves is None and not isinstance(prim, (*_WRAPPING, ops.Split, ops.ScatterRows, ops.Opaque))
