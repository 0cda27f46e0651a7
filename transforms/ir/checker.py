"""Checks that a graph is well formed, so that a faulty pass is caught where it runs."""

from __future__ import annotations

from collections.abc import Collection

from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.graph import Graph, Op, Value
from onnx2mnn.transforms.ir.ops import Binary


def check_graph(graph: Graph, outer: Collection[Value] = ()) -> None:
    """Raise an AssertionError that names the first fault. `outer` are the values of the graphs around this one."""
    defined = {*outer, *graph.inputs}
    for op in graph.ops:
        if fault := _find_fault(op, defined):
            raise AssertionError(f"{fault}: {op}")
        for inner in op.prim.graphs:
            check_graph(inner, defined)
        defined.update(op.outputs)
    if not all(y.const or y in defined for y in graph.outputs):
        raise AssertionError("an output of a graph is not defined")


def _find_fault(op: Op, defined: set[Value]) -> str | None:
    if not all(x.const or x in defined for x in op.inputs):
        return "an operand is used before it is defined"
    if any(y in defined or y.op is not op or y.prim is not op.prim or y.args is not op.inputs for y in op.outputs):
        return "a result has another producer"
    if isinstance(op.prim, Binary) and op.inputs[0].is_float != op.inputs[1].is_float:
        return "floats and integers are mixed"
    inferred = op.prim.infer(*op.inputs)
    for expected, y in zip([inferred] if isinstance(inferred, Value) else inferred, op.outputs, strict=True):
        if expected.is_float != y.is_float or _is_contradiction(expected.shape, y.shape):
            return f"its operands give {expected}"
    return None


def _is_contradiction(a: dims.Shape | None, z: dims.Shape | None) -> bool:
    if a is None or z is None:
        return False
    return len(a) != len(z) or any(isinstance(m, int) and isinstance(n, int) and m != n for m, n in zip(a, z))
