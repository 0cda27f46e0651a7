"""Refuses the numbers that no file can hold: doubles beyond float32's range, and outputs built beyond int32."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2mnn.errors import Problem
from onnx2mnn.transforms.backend.wide.demand import list_data_operands, list_sources
from onnx2mnn.transforms.backend.wide.ranges import Ranges
from onnx2mnn.transforms.ir import Graph, Op, Origin, Value, dtypes, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32_MAX, FLOAT64

_ORDERING = ops.Minimum, ops.Maximum, ops.ReduceMin, ops.ReduceMax, ops.Split, ops.Shape, ops.If


def find_problems(graph: Graph, live: Sequence[Op], ranges: Ranges) -> list[Problem]:
    """Find the reasons to refuse a graph. `live` are the ops that the outputs need, last first."""
    return [*_refuse_huge_doubles(graph, live), *_refuse_wide_outputs(graph, live, ranges)]


def _find_huge_bound(x: Value) -> float | None:
    """Return the bound of a double constant that is finite but beyond float32, if it has one."""
    bounds = x.bounds if x.dtype == FLOAT64 and x.const else ()
    return next((bound for bound in bounds if FLOAT32_MAX * (1 + 2**-25) < abs(bound) < math.inf), None)


def _refuse_huge_doubles(graph: Graph, live: Sequence[Op]) -> list[Problem]:
    """Refuse arithmetic on a double constant beyond float32.

    Such a constant becomes infinite, which is harmless while it is only moved, ordered or compared.
    """
    found = [(x, Origin()) for x in graph.outputs]
    for op in reversed(live):
        huge = [x for x in (list_sources(op) if isinstance(op.prim, ops.Loop) else op.inputs) if _find_huge_bound(x)]
        is_compared = isinstance(op.prim, ops.Comparison) and len(huge) == 1
        if huge and not (is_compared or op.prim.moves is not None or isinstance(op.prim, _ORDERING)):
            found.append((huge[0], op.origin))
    remedy = "the runtime has only float32's range; scale the model's numbers down"
    return [
        Problem("limit", f"the double constant {number} does not fit float32", remedy, *origin)
        for x, origin in found
        if (number := _find_huge_bound(x))
    ]


def _refuse_wide_outputs(graph: Graph, live: Sequence[Op], ranges: Ranges) -> list[Problem]:
    """Refuse an output that a wide constant or a long shift takes beyond int32. Any other is checked in each call."""
    causes: dict[Value, str] = {}

    def cause_of(x: Value) -> str | None:
        if x.const and not x.is_float and not ranges.fits(x):
            return f"the {dtypes.onnx_name(x.dtype)} constant {max(x.bounds, key=abs)}"
        return causes.get(x)

    for op in reversed(live):
        if unfit := [y for y in op.outputs if not y.is_float and not ranges.fits(y)]:
            sources = list_sources(op) if op.prim.graphs else list_data_operands(op)
            cause = next(filter(None, map(cause_of, sources)), None)
            if isinstance(op.prim, ops.Cast) and (op.inputs[0].dtype.kind, unfit[0].dtype.kind) == ("u", "i"):
                cause = None  # a huge unsigned number may be a small negative one, as in PyTorch's signed shift
            if isinstance(op.prim, ops.ShiftLeft) and op.inputs[1].bounds[0] >= 32:
                cause = f"a shift by {op.inputs[1].bounds[0]}"
            causes.update(dict.fromkeys(unfit, cause) if cause else {})
    remedy = "MNN gives only int32; end the model with a Mod, a Clip or a Cast that brings the output into that range"
    return [
        Problem("limit", f"{cause} takes an output beyond int32", remedy, *(y.op.origin if y.op else ()))
        for y in graph.outputs
        if (cause := cause_of(y))
    ]
