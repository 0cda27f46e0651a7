"""Builds each primitive on numbers that are held as pairs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from onnx2mnn.transforms.backend.wide import functions
from onnx2mnn.transforms.backend.wide.doubles import Double
from onnx2mnn.transforms.backend.wide.integers import Limbs
from onnx2mnn.transforms.backend.wide.pairs import Pair, builder
from onnx2mnn.transforms.ir import Op, Value, dims, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32, INT32_MAX, INT32_MIN, magnitude, within
from onnx2mnn.transforms.ir.ordering import take_along
from onnx2mnn.transforms.ir.scanning import shift_along

Outcome: TypeAlias = "Pair | Value | Sequence[Pair | Value] | None"
"""An op's results, or None if it has no form for pairs."""
N = TypeVar("N", Limbs, Double)


def apply_to_integers(op: Op, numbers: Sequence[Limbs]) -> Outcome:
    b, prim, x, other = builder(), op.prim, numbers[0], numbers[-1]
    match prim:
        case ops.Cast() if op.outputs[0].is_float:
            if op.outputs[0].dtype.itemsize < 8:
                return x.to_float()
            (top, middle, bottom), sign = x.split_into_floats()
            return (Double.of(top) + (Double.of(middle) + Double.of(bottom))).scale(sign)
        case ops.Cast():
            return x
        case ops.And() | ops.Or() | ops.Xor():
            return x.bitwise(type(prim), other)
        case ops.ShiftLeft() | ops.ShiftRight():
            count = b.assume(other.low, bounds=op.inputs[1].bounds)
            return x << count if isinstance(prim, ops.ShiftLeft) else x >> count
        case ops.Div() | ops.FloorDiv() | ops.Mod() | ops.Fmod():
            return _divide(op, x, other)
        case ops.Sign():
            return Limbs.of_word(b.where(x.is_negative(), -1, b.cast(b.not_equal(x.high | x.low, 0), INT32)), True)
        case ops.CumSum():
            sums = x.cumsum(op.inputs[1].scalar, prim.reverse)
            return sums - x if prim.exclusive else sums
        case ops.ReduceProd() if not _has_known_lengths(op.inputs[0], prim):
            estimate = b.reduce("prod", x.to_float(), prim.axes, prim.keep)
            b.check(b.abs(estimate) >= 2.0**31, "a product of a dynamic number of integers does not fit int32")
            return Limbs.of_word(b.reduce("prod", x.low, prim.axes, prim.keep), True)
    return _apply_to_either(op, numbers, Limbs.of_word(b.const(1, INT32)), (INT32_MIN, INT32_MAX))


def _divide(op: Op, x: Limbs, divisor: Limbs) -> Limbs:
    b, prim, (low, high) = builder(), op.prim, op.inputs[1].bounds
    is_quotient = isinstance(prim, ops.Div | ops.FloorDiv)
    if isinstance(prim, ops.Mod) and low == high > 0 and low.bit_count() == 1:
        return x.bitwise(ops.And, divisor - Limbs.of_word(b.const(1, INT32)))
    if x.is_signed and all(within(operand.bounds, (INT32_MIN, INT32_MAX)) for operand in op.inputs):
        plain = Limbs.of_word(b.apply(prim, x.low, divisor.low), True)
        return plain.replace_where(b.equal(divisor.low, -1), -x) if is_quotient else plain
    quotient, rest = x.divide(divisor, magnitude(op.inputs[0].bounds), (max(low, -high, 0), magnitude((low, high))))
    if isinstance(prim, ops.Div | ops.Fmod) or (op.inputs[0].bounds[0] >= 0 and low >= 0):
        return quotient if is_quotient else rest
    is_over = b.not_equal(rest.high | rest.low, 0) & (x.is_negative() ^ divisor.is_negative())
    if is_quotient:
        return quotient - Limbs.of_word(b.cast(is_over, INT32))
    return rest.replace_where(is_over, rest + divisor)


def apply_to_doubles(op: Op, numbers: Sequence[Double], is_precise: bool) -> Outcome:
    """Build an op on pairs of floats. `is_precise` says whether something needs both parts of the result."""
    b, prim, x, other = builder(), op.prim, numbers[0], numbers[-1]
    match prim:
        case ops.Cast() if op.outputs[0].is_float:
            return x
        case ops.Cast():
            whole = x.truncate()
            return Limbs.of_float(whole.high) + Limbs.of_float(whole.low)
        case ops.Div():
            return x / other
        case ops.Mod() | ops.Fmod():
            return x.remainder(other, floors=isinstance(prim, ops.Mod))
        case ops.Pow():
            return functions.power(x, other)
        case ops.Sin() | ops.Cos():
            return functions.sine(x, int(isinstance(prim, ops.Cos)), is_precise)
        case ops.Tan():
            return functions.sine(x, 0, is_precise) / functions.sine(x, 1, is_precise)
        case ops.Unary() if type(prim) in _FUNCTIONS:
            return _FUNCTIONS[type(prim)](x)
        case ops.Relu(slope=slope):
            return x.replace_where(x.is_negative(), x * Double.of(slope) if slope else Double.of(0))
        case ops.Clip():
            low, high = Double.of(prim.low), Double.of(prim.high)
            return x.replace_where(x < low, low).replace_where(high < x, high)
        case ops.CumSum():
            axis = op.inputs[1].scalar
            sums = x.cumsum(axis, prim.reverse)
            return sums.map(lambda part: shift_along(b, part, axis, 1, prim.reverse, 0)) if prim.exclusive else sums
        case ops.ReduceMean():
            return _drop_reduced_axes(_mean(x, prim.axes), prim)
        case ops.ReduceProd() if not _has_known_lengths(op.inputs[0], prim):
            return None
        case ops.MatMul() if all(operand.shape is not None for operand in op.inputs):
            return x.matmul(other, prim)
        case ops.Softmax(axis=axis):
            scores = x - x.reduce_extreme((axis,), True, -math.inf)
            if not is_precise:
                return b.apply(prim, scores.high)
            weights = functions.exp(scores)
            return weights / weights.reduce_along(axis, Double.sum)
        case ops.LayerNorm():
            axes = [op.inputs[0].any_axis(axis) for axis in range(-prim.count, 0)]
            centred = x if prim.rms else x - _mean(x, axes)
            return centred / (_mean(centred * centred, axes) + Double.of(prim.epsilon)).sqrt()
    return _apply_to_either(op, numbers, Double.of(1), (-math.inf, math.inf))


_FUNCTIONS: dict[type[ops.Unary], Callable[[Double], Double]] = {
    ops.Square: lambda x: x * x,
    ops.Sqrt: Double.sqrt,
    ops.Rsqrt: lambda x: Double.of(1) / x.sqrt(),
    ops.Reciprocal: lambda x: Double.of(1) / x,
    ops.Floor: Double.floor,
    ops.Ceil: lambda x: -(-x).floor(),
    ops.Round: Double.rounded,
    ops.Exp: functions.exp,
    ops.Log: functions.log,
    ops.Sigmoid: functions.sigmoid,
    ops.Tanh: functions.tanh,
}


def _mean(x: Double, axes: Sequence[int]) -> Double:
    b = builder()
    count = b.cast(b.greatest(b.count([b.dim(x.high, axis) for axis in axes]), 1), INT32)
    divisor = Double.of_sum(b.cast(count & -256, FLOAT32), b.cast(count & 255, FLOAT32))
    return _sum(x, axes) / divisor


def _sum(x: N, axes: Sequence[int]) -> N:
    return functools.reduce(lambda total, axis: total.reduce_along(axis, type(x).sum), reversed(axes), x)


def _has_known_lengths(x: Value, prim: ops.Reduce) -> bool:
    return x.shape is not None and dims.static(tuple(x.shape[axis] for axis in prim.axes)) is not None


def _drop_reduced_axes(x: N, prim: ops.Reduce) -> N:
    return x if prim.keep else x.map(lambda part: builder().squeeze(part, *prim.axes))


def _apply_to_either(op: Op, numbers: Sequence[N], one: N, minor_keys: tuple[float, float]) -> Outcome:
    """Build a primitive that is the same for integers and doubles.

    `minor_keys` are the least and the greatest value that the minor one of `Pair.keys` can have.
    """
    b, prim, x, other = builder(), op.prim, numbers[0], numbers[-1]
    match prim:
        case ops.Add():
            return x + other
        case ops.Sub():
            return x - other
        case ops.Mul():
            return x * other
        case ops.Neg():
            return -x
        case ops.Abs():
            return abs(x)
        case ops.Less():
            return x < other
        case ops.LessEqual():
            return (x < other) | ~x.differs(other)
        case ops.Equal():
            return ~x.differs(other)
        case ops.NotEqual():
            return x.differs(other)
        case ops.Minimum() | ops.Maximum():
            wins = other < x if isinstance(prim, ops.Minimum) else x < other
            return x.replace_where(wins | b.not_equal(other.high, other.high) if other.high.is_float else wins, other)
        case ops.ReduceSum():
            return _drop_reduced_axes(_sum(x, prim.axes), prim)
        case ops.ReduceProd():
            product = functools.reduce(lambda rest, axis: rest.reduce_product(axis, one), prim.axes, x)
            return _drop_reduced_axes(product, prim)
        case ops.ReduceMin() | ops.ReduceMax():
            smallest = isinstance(prim, ops.ReduceMin)
            return _drop_reduced_axes(x.reduce_extreme(prim.axes, not smallest, minor_keys[smallest]), prim)
        case ops.ArgMax():
            best = x.reduce_extreme((prim.axis,), not prim.smallest, minor_keys[prim.smallest])
            return b.argmax(~x.differs(best), prim.axis)
        case ops.Sort():
            order = b.take(x.argsort(prim.largest), -1, 0, b.size(op.inputs[1]))
            return x.map(lambda part: take_along(b, part, order)), order
    return None
