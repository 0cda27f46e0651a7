"""Guards for the ops that a GPU backend lacks. Such an op would run on the CPU, with a copy each way."""

from __future__ import annotations

from dataclasses import replace

from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value, covers, dtypes, ops
from onnx2mnn.transforms.ir.dtypes import BOOL, EXACT_IN_FLOAT, INT32, INT32_MAX

NO_SHIFTS = Quirk.missing_on_gpus("gpu-no-shifts", "No GPU backend has `LEFT_SHIFT` or `RIGHT_SHIFT`.")
_ON_TRUTH_VALUES = {ops.And: ops.Minimum, ops.Or: ops.Maximum, ops.Xor: ops.NotEqual}
_OPENCL_SOFTMAX_AXES = (1, 2, 3)


@guard((ops.ShiftLeft, ops.ShiftRight), NO_SHIFTS)
def shift_by_arithmetic(b: Builder, y: Value) -> Value | None:
    """Multiply or divide by a constant power of two, except in a hash, whose other ops need the CPU anyway."""
    x, count = y.args
    if not count.const or count.bounds[1] > 30 or x.bounds[0] < -EXACT_IN_FLOAT:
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
    if y.dtype == BOOL or all(dtypes.within(operand.bounds, (0, 1)) for operand in y.args):
        kind = next(kind for bitwise, kind in _ON_TRUTH_VALUES.items() if isinstance(y.prim, bitwise))
        return b.cast(b.binary(kind, x, other), y.dtype)
    mask = other.scalar if covers(x, other) else None
    if mask is None or not -INT32_MAX <= mask < INT32_MAX:
        return None
    wide, low_bits = b.cast(x, INT32), max(mask, ~mask)
    if low_bits & (low_bits + 1):
        return None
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
        return b.unary(ops.Atan, x / (b.sqrt((1 - x) * (1 + x)) + 1)) * 2
    return b.unary(ops.Atan, b.sqrt((1 - x) * 0.5) / (b.sqrt((1 + x) * 0.5) + 1)) * 4


@guard(ops.Softmax, Quirk.missing_on_gpus("gpu-softmax-axis", "OpenCL has `Softmax` only along the axes 1 to 3."))
def merge_softmax_axes(b: Builder, y: Value) -> Value | None:
    """Merge the axes before it, and those after it."""
    (x,), prim = y.args, y.prim_as(ops.Softmax)
    if x.shape is None:
        return b.around(x, prim.axis, lambda rows: b.apply(replace(prim, axis=1), rows))
    if (axis := x.axis(prim.axis)) in _OPENCL_SOFTMAX_AXES:
        return None
    sizes = b.dims(x)
    after = [b.count(sizes[axis + 1 :])] if axis + 1 < x.rank else []
    rows = b.reshape(x, [b.count(sizes[:axis]), sizes[axis], *after])
    return b.reshape(b.apply(replace(prim, axis=1), rows), sizes)
