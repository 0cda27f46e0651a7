"""Builds integer arithmetic that keeps all 32 bits, on kernels that pass their operands through float32."""

from __future__ import annotations

import numpy as np

from onnx2mnn.transforms.backend.compilation import compilation_of
from onnx2mnn.transforms.backend.emit.ops import make_reduction_table
from onnx2mnn.transforms.ir import Builder, Value, ops
from onnx2mnn.transforms.ir.dtypes import EXACT_IN_FLOAT, INT32, INT32_MAX, INT32_MIN, magnitude, within
from onnx2mnn.transforms.ir.primitive import Input


def is_large(*values: Value) -> bool:
    """Tell whether one of these integers may have more bits than float32 holds."""
    return any(magnitude(x.bounds) > EXACT_IN_FLOAT for x in values)


def as_int32(b: Builder, x: Value) -> Value:
    """Give an integer the type that it has at run time. A constant beyond that means "no limit", and is clamped."""
    if x.const and not within(x.bounds, (INT32_MIN, INT32_MAX)):
        return b.const(np.clip(x.array().astype(np.float64), INT32_MIN, INT32_MAX).astype(INT32))
    return b.cast(x, INT32)


def reduce_pair(b: Builder, kind: type[ops.Reduce], x: Value, z: Value) -> Value:
    """Add or multiply by a `Reduction` of the stacked operands, which is exact on every backend."""
    x, z = b.expand_like(x, z), b.expand_like(z, x)
    pair = b.apply(ops.Stack(), b.flatten(x), b.flatten(z))
    table = make_reduction_table(kind(axes=(0,), keep=True), INT32)
    (row,) = b.native("Reduction", table, [pair], ops.Result(x.dtype, (1, pair.dims[1])))
    return b.reshape_like(row, x)


def take_bits(b: Builder, x: Value, shift: int, count: int | None = None) -> Value:
    """Take `count` bits of an int32 from the bit `shift` on, or all of those with the sign, by ops of the CPU."""
    x = b.apply(ops.ShiftRight(guarded=("gpu-no-shifts",)), x, b.const(shift, INT32)) if shift else x
    return b.apply(ops.And(guarded=("gpu-no-bitwise",)), x, b.const((1 << count) - 1, INT32)) if count else x


def depends_on_data(b: Builder, y: Value) -> bool:
    """Tell whether a GPU may compute `y`. The CPU computes beforehand what follows from constants and shapes alone."""
    if b.parent:  # a subgraph is given even the sizes as tensors
        return True
    known, waiting = compilation_of(b).from_data, [y]
    while waiting:
        x = waiting[-1]
        if x.const or isinstance(x.prim, ops.Shape | ops.Measure):
            known[x] = False
        elif isinstance(x.prim, Input) or x.prim.graphs or not x.prim.pure:
            known[x] = True
        elif unknown := [operand for operand in x.args if operand not in known]:
            waiting += unknown
            continue
        else:
            known[x] = any(known[operand] for operand in x.args)
        waiting.pop()
    return known[y]
