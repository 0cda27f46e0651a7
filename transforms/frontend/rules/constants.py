"""Converts the operators that make a tensor from attributes or a few numbers."""

from __future__ import annotations

from typing import Any

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.shapes import read_sizes
from onnx2mnn.transforms.ir import Builder, Value, dtypes, require
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64
from onnx2mnn.transforms.ir.ops import Expand


@rule("Constant", limits="no strings")
def constant(b: Builder, **given: Any) -> Value:
    require(len(given) == 1, "it must have exactly one value")
    ((name, value),) = given.items()
    dtype = INT64 if "int" in name else FLOAT32 if "float" in name else None
    return value if isinstance(value, Value) else b.const(value, dtype)


@rule("ConstantOfShape", 9)
def constant_of_shape(b: Builder, shape: Value, *, value: Value | None) -> Value:
    filling = b.const(0.0) if value is None else b.reshape(value, [])
    if shape.size is None:
        return b.apply(Expand(shape=None), filling, shape)
    return b.fill(read_sizes(b, shape), filling)


@rule("Range", 11)
def range_(b: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int | None) -> Value:
    dtype = start.dtype
    start, limit, delta = (b.reshape(x if x.is_float else b.cast(x, INT64), []) for x in (start, limit, delta))
    require(delta.scalar != 0, "delta must not be 0")
    if start.is_float:
        count = b.cast(b.ceil((limit - start) / delta), INT64)
    else:
        count = limit - start if delta.scalar == 1 else -((start - limit) // delta)
    steps = b.cast(b.iota(b.size(count)), start.dtype) * delta + start
    if start.is_float:
        return steps
    ends = min(start.bounds[0], limit.bounds[0]), max(start.bounds[1], limit.bounds[1])
    return b.cast(b.assume(steps, bounds=ends), dtype)


@rule("EyeLike", 9)
def eye_like(b: Builder, x: Value, *, dtype: int | None, k: int) -> Value:
    rows, columns = b.dims(b.with_rank(x, 2))
    diagonal = b.equal(b.iota(columns) - b.unsqueeze(b.iota(rows), 1), k)
    return b.cast(diagonal, x.dtype if dtype is None else dtypes.from_onnx(dtype))
