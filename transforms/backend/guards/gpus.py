"""Guards for the ops that a GPU backend lacks. Such an op would run on the CPU, with a copy each way."""

from __future__ import annotations

import math

from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value, covers, dtypes, ops
from onnx2mnn.transforms.ir.dtypes import EXACT_IN_FLOAT, INT32, INT32_MAX

NO_SHIFTS = Quirk.missing_on_gpus("gpu-no-shifts", "No GPU backend has `LEFT_SHIFT` or `RIGHT_SHIFT`.")
_ON_TRUTH_VALUES = {ops.And: ops.Minimum, ops.Or: ops.Maximum, ops.Xor: ops.NotEqual}


@guard((ops.ShiftLeft, ops.ShiftRight), NO_SHIFTS)
def shift_by_arithmetic(b: Builder, y: Value) -> Value | None:
    """Multiply or divide a small number by a constant power of two. For a large one the CPU is the shorter way."""
    x, count = y.args
    if not count.const or x.bounds[0] < 0 or max(x.bounds[1], 1) << min(count.bounds[1], 32) > EXACT_IN_FLOAT:
        return None
    wide, power = b.cast(x, INT32), b.const(1 << count.array().astype(INT32))
    return b.cast(wide * power if isinstance(y.prim, ops.ShiftLeft) else wide // power, y.dtype)


@guard(
    (ops.And, ops.Or, ops.Xor),
    Quirk.missing_on_gpus("gpu-no-bitwise", "OpenCL and Vulkan have no `BITWISE_AND`, `_OR` or `_XOR`."),
)
def replace_bitwise_ops(b: Builder, y: Value) -> Value | None:
    """Use `MINIMUM`, `MAXIMUM` and `NOTEQUAL` on booleans, a remainder for a mask, and a difference to invert."""
    x, other = y.args
    if all(dtypes.within(operand.bounds, (0, 1)) for operand in y.args):
        kind = next(kind for bitwise, kind in _ON_TRUTH_VALUES.items() if isinstance(y.prim, bitwise))
        return b.cast(b.binary(kind, x, other), y.dtype)
    mask = other.scalar if covers(x, other) and dtypes.within(x.bounds, (0, EXACT_IN_FLOAT)) else None
    if mask is None or (low_bits := max(mask, ~mask)) >= INT32_MAX or low_bits & (low_bits + 1):
        return None
    wide = b.cast(x, INT32)
    if isinstance(y.prim, ops.And):
        rest = wide % (low_bits + 1)
        return b.cast(rest if mask >= 0 else wide - rest, y.dtype)
    if isinstance(y.prim, ops.Xor) and (mask == -1 or dtypes.within(x.bounds, (0, mask))):
        return b.cast(mask - wide, y.dtype)
    return None


@guard((ops.Asin, ops.Acos), Quirk.missing_on_gpus("gpu-no-asin", "OpenCL has no `ASIN` or `ACOS`."))
def use_half_angles(b: Builder, y: Value) -> Value:
    """Take the arctangent of a half or a quarter of the angle, which never divides by 0."""
    (x,) = y.args
    if isinstance(y.prim, ops.Asin):
        angle = b.unary(ops.Atan, x / (b.sqrt((1 - x) * (1 + x)) + 1)) * 2
    else:
        angle = b.unary(ops.Atan, b.sqrt((1 - x) * 0.5) / (b.sqrt((1 + x) * 0.5) + 1)) * 4
    return angle if dtypes.within(x.bounds, (-1, 1)) else b.where(x * x <= 1, angle, math.nan)
