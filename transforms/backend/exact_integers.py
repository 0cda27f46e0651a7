"""Builds integer arithmetic that keeps all 32 bits, on kernels that pass their operands through float32."""

from __future__ import annotations

import numpy as np

from onnx2mnn.transforms.backend.emit.ops import make_reduction_table
from onnx2mnn.transforms.ir import Builder, Value, ops
from onnx2mnn.transforms.ir.dtypes import EXACT_IN_FLOAT, INT32, INT32_MAX, INT32_MIN, magnitude, within


def is_large(*values: Value) -> bool:
    """Tell whether one of these integers may have more bits than float32 holds."""
    return any(magnitude(x.bounds) > EXACT_IN_FLOAT for x in values)


def as_int32(b: Builder, x: Value) -> Value:
    """Give an integer the type that it has at run time. A constant beyond that means "no limit", and is clamped."""
    if x.const and not within(x.bounds, (INT32_MIN, INT32_MAX)):
        return b.const(np.clip(x.array().astype(np.float64), INT32_MIN, INT32_MAX).astype(INT32))
    return b.cast(x, INT32)


def reduce_pair(b: Builder, kind: type[ops.Reduce], x: Value, z: Value, on_gpu: bool = True) -> Value:
    """Combine two integers by a `Reduction` of the stacked operands, which is exact.

    One that may run `on_gpu` takes a matrix and keeps its axis; see `gpu-reduce-drops-axis`.
    """
    x, z = b.expand_like(x, z), b.expand_like(z, x)
    pair = b.apply(ops.Stack(), *map(b.flatten, (x, z))) if on_gpu else b.apply(ops.Stack(), x, z)
    table = make_reduction_table(kind(axes=(0,), keep=on_gpu), INT32)
    (result,) = b.native("Reduction", table, [pair], ops.Result(x.dtype, (1, pair.dims[1]) if on_gpu else x.shape))
    return b.reshape_like(result, x) if on_gpu else result


def take_bits(b: Builder, x: Value, shift: int, count: int | None = None) -> Value:
    """Take `count` bits of an int32 from the bit `shift` on, or all of those with the sign, by ops of the CPU."""
    x = b.apply(ops.ShiftRight(guarded=("gpu-no-shifts",)), x, b.const(shift, INT32)) if shift else x
    return b.apply(ops.And(guarded=("gpu-no-bitwise",)), x, b.const((1 << count) - 1, INT32)) if count else x
