"""These are the kernels of the runtime's ARM build that differ from those of x86 by more than a rounded result.

Each serves both of that build's backends: `call.arithmetic` says whether this call runs in half precision.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.mnn import arithmetic as fn
from onnx2mnn.runtime_ref.mnn import elementwise, reductions, resampling
from onnx2mnn.runtime_ref.mnn.call import LANES, BackendMath, OpCall, Tensor, wrap_axis
from onnx2mnn.runtime_ref.mnn.faults import KernelFault
from onnx2mnn.runtime_ref.mnn.half_products import half_matmul
from onnx2mnn.runtime_ref.mnn.precision import HalfRounder
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, DataType, UnaryKind
from onnx2mnn.schema.lazy import Array, cut

_INT32 = np.iinfo(np.int32)
_EXACT_BINARY: dict[int, np.ufunc] = {
    BinaryKind.MINIMUM: np.minimum,
    BinaryKind.MAXIMUM: np.maximum,
    BinaryKind.EQUAL: np.equal,
    BinaryKind.LESS: np.less,
}


def half_arithmetic(precision: HalfRounder) -> BackendMath:
    return BackendMath(True, precision.round, functools.partial(half_matmul, precision), _sigmoid)


def _estimate_reciprocal(x: Array) -> Array:
    """Compute ARM's estimate of a reciprocal. It reads 9 bits of `x`, and gives 9."""
    fraction, exponent = np.frexp(np.abs(x))
    steps = (np.floor(2**19 / (2 * np.floor(fraction * 512) + 1)) + 1) // 2
    return np.where(np.isfinite(x) & (x != 0), np.copysign(np.ldexp(steps / 256, -exponent), x), 1 / x)


def _estimate_rsqrt(x: Array) -> Array:
    """Compute ARM's estimate of the reciprocal of a square root, which has 9 bits too."""
    fraction, exponent = np.frexp(x)
    odd = exponent % 2
    middle = (np.floor(fraction * 256) + 0.5) / np.where(odd, np.float32(512), np.float32(256))
    estimate = np.ldexp(np.rint(256 / np.sqrt(middle)) / 256, -((exponent + odd) // 2))
    return np.where(np.isfinite(x) & (x > 0), estimate, 1 / np.sqrt(x))


def _sigmoid(x: Array) -> Array:
    """Compute ARM's sigmoid, whose exponential is clamped as on x86 but keeps NaN."""
    return _estimate_reciprocal(1 + np.where(np.isnan(x), -x, fn.exp(-x)))


@functools.cache
@np.errstate(all="ignore")
def _tabulate_gelu() -> Array:
    """Return ARM's GELU of every float16. It is the tanh form, and each step of its continued fraction rounds."""
    x, half = np.arange(1 << 16, dtype=np.uint16).view(np.float16), np.float16
    inner = np.clip((x * x * x * half(0.044715) + x) * half(0.79788458), -5, 5)
    square, last = inner * inner, half(135135 / 64)
    above = (((square * half(1 / 64) + half(378 / 64)) * square + half(17325 / 64)) * square + last) * inner
    below = ((square * half(28 / 64) + half(3150 / 64)) * square + half(62370 / 64)) * square + last
    return np.asarray((np.clip(above / below, -1, 1) + half(1)) * x * half(0.5), np.float32)


def _gelu(x: Array) -> Array:
    return np.asarray(_tabulate_gelu().take(x.astype(np.float16).view(np.uint16)))


_HALF_UNARY: dict[int, Callable[[Array], Array]] = {
    UnaryKind.ABS: np.abs,
    UnaryKind.NEG: np.negative,
    UnaryKind.RECIPROCAL: _estimate_reciprocal,
    UnaryKind.RSQRT: _estimate_rsqrt,
    UnaryKind.SIGMOID: _sigmoid,
    UnaryKind.GELU: _gelu,
    UnaryKind.GELU_STANDARD: _gelu,
}
_IN_HALF = {
    UnaryKind.GELU,
    UnaryKind.GELU_STANDARD,
    UnaryKind.ABS,
    UnaryKind.NEG,
    UnaryKind.SQUARE,
    UnaryKind.RECIPROCAL,
    UnaryKind.RSQRT,
    UnaryKind.SQRT,
}


def _unary(call: OpCall, x: Array, ignored: Array | None = None) -> Array:
    """Compute a unary op, which for most functions happens in float32.

    Their results are then clamped, so that log(0) is -65,504.
    """
    kind, arithmetic = call.table(params.Unary).kind, call.arithmetic
    if not arithmetic.half or x.dtype != np.float32:
        return elementwise.unary(call, x)
    if kind == UnaryKind.HARDSWISH:
        gate = np.clip(arithmetic.round(x + 3), 0, 6)
        return np.asarray(arithmetic.round(x * gate) * np.float32(np.float16(1 / 6)))
    y = np.asarray(_HALF_UNARY[kind](x), np.float32) if kind in _HALF_UNARY else elementwise.unary(call, x)
    return y if kind in _IN_HALF else call.session.precision.convert(y)


def _binary(call: OpCall, a: Array, b: Array) -> Tensor:
    """Compute a binary op. Unlike on x86, comparisons compare values, and maxima and minima keep NaN."""
    table, y = call.table(params.Binary), elementwise.binary(call, a, b)
    if a.dtype == np.float32 and table.kind in _EXACT_BINARY:
        return y._replace(data=np.asarray(_EXACT_BINARY[table.kind](a, b), y.data.dtype))
    if call.arithmetic.half and table.kind == BinaryKind.SQUARED_DIFFERENCE:
        return y._replace(data=np.asarray(np.square(call.arithmetic.round(np.asarray(a - b)))))
    return y


def _relu(call: OpCall, x: Array) -> Array:
    slope = call.arithmetic.round(np.array(call.optional_table(params.Relu).slope, np.float32))
    return np.where(x <= 0, x * slope, x) if x.dtype == np.float32 else elementwise.relu(call, x)


def _clip(call: OpCall, x: Array) -> Array:
    table = call.optional_table(params.Relu6)
    return np.asarray(np.clip(x, table.min, table.max)) if x.dtype == np.float32 else elementwise.relu6(call, x)


def _cast(call: OpCall, x: Array) -> Array:
    """Cast as ARM does: a float that does not fit int32 saturates, and NaN gives 0."""
    if x.dtype == np.float32 and call.table(params.Cast).target in (DataType.INT32, DataType.INT64):
        return np.asarray(np.clip(np.nan_to_num(x.astype(np.float64)), _INT32.min, _INT32.max).astype(np.int32))
    return elementwise.cast(call, x)


def _softmax(call: OpCall, x: Array) -> Array:
    """Compute softmax in float32. In whole vectors NaN spreads, and after them it counts as a masked entry."""
    axis = wrap_axis(call.table(params.Axis).axis, x.ndim)
    powers = np.asarray(x - x.max(axis, keepdims=True, initial=-np.inf))
    rest = cut(powers, axis, x.shape[axis] // LANES * LANES, x.shape[axis])
    rest[np.isnan(rest)] = -np.inf
    np.exp(np.clip(powers, -fn.EXP_LIMIT, 0, out=powers), out=powers)
    powers *= 1 / powers.sum(axis, keepdims=True)
    return powers


def _cumsum(call: OpCall, x: Array, axis: Array) -> Array:
    if call.arithmetic.half and x.dtype == np.float32:
        return reductions.accumulate_sums(call, x.astype(np.float16), axis).astype(np.float32)
    return reductions.cumsum(call, x, axis)


def _grid_sample(call: OpCall, x: Array, grid: Array) -> Array:
    if call.arithmetic.half and x.ndim == 4:
        raise KernelFault("in half precision it reads align_corners from an unset register (half-grid-sample-corners)")
    return resampling.grid_sample(call, x, grid)


ARM_KERNELS: dict[str, Callable[..., Any]] = {
    "UnaryOp": _unary,
    "BinaryOp": _binary,
    "ReLU": _relu,
    "ReLU6": _clip,
    "Cast": _cast,
    "Softmax": _softmax,
    "CumSum": _cumsum,
    "GridSample": _grid_sample,
}
