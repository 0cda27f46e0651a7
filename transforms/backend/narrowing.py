"""Showing that the constants which do not fit 32 bits can be clamped to them without changing a result."""

from __future__ import annotations

import math

from onnx2mnn.errors import Problem
from onnx2mnn.transforms.ir import Context, Op, Value, dtypes
from onnx2mnn.transforms.ir.dtypes import FLOAT32_MAX, FLOAT64, INT32_MAX, INT32_MIN
from onnx2mnn.transforms.ir.ops import Comparison, If, Loop, Maximum, Minimum, ReduceMax, ReduceMin, Shape, Split

KEEP_NARROW = "the runtime has no wider types; keep the model's numbers within int32 and float32"


def _too_wide(value: Value) -> bool:
    if value.dtype == FLOAT64 and value.const:
        return any(FLOAT32_MAX * (1 + 2**-25) < abs(bound) < math.inf for bound in value.bounds)
    return not value.is_float and value.dtype.itemsize >= 4 and not dtypes.within(value.bounds, (INT32_MIN, INT32_MAX))


def _cause(value: Value) -> str:
    extreme = max(filter(math.isfinite, value.bounds), key=abs)
    held = "float32" if value.is_float else "int32"
    return f"the {dtypes.onnx_name(value.dtype)} constant {extreme} does not fit {held}"


def _survives_clamping(op: Op) -> bool:
    """Moving, ordering and comparing with a number that fits all commute with clamping."""
    prim, wide = op.prim, [i for i, value in enumerate(op.inputs) if _too_wide(value)]
    if prim.moves is not None:
        return set(wide) <= set(range(len(op.inputs))[prim.moves])
    if isinstance(prim, Comparison):
        return len(wide) == 1
    return isinstance(prim, Minimum | Maximum | ReduceMin | ReduceMax | Split | Shape | If)


def wide_constants(context: Context) -> list[Problem]:
    """Only constants have bounds beyond int32, and values that are selected from them. A double becomes infinite."""
    problems = [
        Problem("limit", f"an output holds {_cause(x)}", KEEP_NARROW) for x in context.graph.outputs if _too_wide(x)
    ]
    for op in context.graph.walk():
        carried = [value for body in op.prim.graphs for value in body.outputs] if isinstance(op.prim, Loop) else []
        wide = next(filter(_too_wide, [*op.inputs, *carried]), None)
        if wide is not None and (carried or not _survives_clamping(op)):
            problems.append(Problem("limit", _cause(wide), KEEP_NARROW, *op.origin))
    return problems
