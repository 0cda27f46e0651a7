"""Finding 64-bit and unsigned arithmetic that may leave int32 on its way to a result that fits.

Sums and products wrap, and still end on the right number. What divides, compares or converts a wrapped one does not.
"""

from __future__ import annotations

from typing import NamedTuple

from onnx2mnn.errors import Problem
from onnx2mnn.transforms.backend.narrowing import KEEP_NARROW
from onnx2mnn.transforms.ir import Context, Op, Origin, Value, dtypes, ops
from onnx2mnn.transforms.ir.dtypes import INT32_MAX

# Only the model's own arithmetic counts: the offsets that rules compute fit, since the tensors do.
_MAKERS = frozenset({"Mul", "BitShift", "Pow", "ReduceProd", "CumProd", "MatMul", "Einsum", "Sub", "Cast", "CastLike"})
_READERS = frozenset(
    {"Div", "Mod", "BitShift", "Cast", "CastLike", "Min", "Max", "Clip", "Abs", "Sign", "ReduceMin", "ReduceMax"}
    | {"ReduceMean", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
)
_WRAPPING = (
    ops.Add,
    ops.Sub,
    ops.Neg,
    ops.Mul,
    ops.ShiftLeft,
    ops.And,
    ops.Or,
    ops.Xor,
    ops.Split,
    ops.Cast,
    ops.If,
    ops.Loop,
    ops.ReduceSum,
    ops.ReduceProd,
    ops.CumSum,
)
_LARGE_FACTOR = 1 << 12
"""Sizes and positions are taken to fit until they are multiplied by this much."""


class _Growth(NamedTuple):
    origin: Origin
    factor: int
    """The product of the constants that the value has been multiplied by."""
    from_data: bool


def overflows(context: Context) -> list[Problem]:
    """A problem where every number but 0 overflows, and a note where some do."""
    graphs = [context.graph, *(graph for op in context.graph.walk() for graph in op.prim.graphs)]
    data = {value for graph in graphs for value in graph.inputs}
    grown: dict[Value, _Growth] = {}
    problems = []
    for op in context.graph.walk():
        operands = [*op.inputs, *(value for graph in op.prim.graphs for value in graph.outputs)]
        if from_data := not isinstance(op.prim, ops.Shape) and not data.isdisjoint(operands):
            data.update(op.outputs)
        worst = max((grown[x] for x in operands if x in grown), key=lambda growth: growth.factor, default=None)
        if worst and _needs_high_bits(op):
            if worst.factor > INT32_MAX:
                cause = f"an integer is multiplied by {worst.factor} in all, which does not fit int32"
                problems.append(Problem("limit", cause, KEEP_NARROW, *worst.origin))
            elif worst.from_data or worst.factor >= _LARGE_FACTOR:
                text = "the runtime computes in int32, so results are wrong if this 64-bit or unsigned value leaves it"
                context.note("integers", text, worst.origin.node)
        elif _may_leave(op):
            grown[op.outputs[0]] = _Growth(
                op.origin, min(_factor(op) * (worst.factor if worst else 1), 2**64), from_data
            )
        elif worst and _keeps_high_bits(op):
            grown.update({y: worst for y in op.outputs if _is_wide(y)})
    return list(dict.fromkeys(problems))


def _is_wide(x: Value) -> bool:
    return not x.is_float and dtypes.limits_of(x.dtype)[1] > INT32_MAX


def _may_leave(op: Op) -> bool:
    y = op.outputs[0]
    if not _is_wide(y) or op.origin.operator not in _MAKERS:
        return False
    if y.dtype.kind == "u" and isinstance(y.prim, ops.Cast | ops.Sub):
        return bool(y.args[0].bounds[0] < (y.args[1].bounds[1] if isinstance(y.prim, ops.Sub) else 0))
    if not isinstance(y.prim, ops.Mul | ops.ShiftLeft):
        return isinstance(y.prim, ops.ReduceProd)
    exact = y.prim.exact_bounds(y.args[0].bounds, y.args[1].bounds)
    return exact is None or not dtypes.within(exact, dtypes.runtime_limits(y.dtype))


def _factor(op: Op) -> int:
    if not isinstance(op.prim, ops.Mul | ops.ShiftLeft) or not op.inputs[1].const:
        return 1
    size: int = dtypes.magnitude(op.inputs[1].bounds)
    return max(size, 1) if isinstance(op.prim, ops.Mul) else 1 << min(size, 64)


def _wraps(op: Op) -> bool:
    return op.prim.moves is not None or isinstance(op.prim, _WRAPPING)


def _needs_high_bits(op: Op) -> bool:
    y = op.outputs[0]
    by_power_of_two = (
        isinstance(y.prim, ops.Mod) and (divisor := y.args[1].scalar or 0) > 0 and divisor.bit_count() == 1
    )
    reads = (isinstance(y.prim, ops.Cast) and y.is_float) or not (
        _wraps(op) or by_power_of_two or isinstance(y.prim, ops.Shape)
    )
    return reads and op.origin.operator in _READERS


def _keeps_high_bits(op: Op) -> bool:
    masked = isinstance(op.prim, ops.And) and op.inputs[1].const and op.inputs[1].bounds[0] >= 0
    return _wraps(op) and not masked
