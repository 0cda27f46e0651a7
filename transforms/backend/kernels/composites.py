"""Builds the primitives that the runtime has no op for from others, before simplification tidies the result."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2mnn.schema import params
from onnx2mnn.transforms.backend.alarms.hidden_rows import HIDDEN_ROWS
from onnx2mnn.transforms.backend.compilation import is_guarded
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Operand, Refusal, Value, rewrite
from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.ir.heads import compute_scores, multiply_grouped
from onnx2mnn.transforms.ir.ops import Attention, Reinterpret, Result, Rotary, Slice, Softmax, Stride

_CONVERTS_VALUES = Quirk.missing_on_gpus(
    "gpu-no-bit-cast",
    "A `Concat` of floats and integers, which copies their bits on the CPU, converts their values on OpenCL.",
    way_round="Refuse a BitCast between the two.",
)


@rewrite(Attention)
def spell_attention(b: Builder, y: Value) -> Sequence[Value]:
    prim, (q, k, v, *others) = y.prim_as(Attention), y.args
    bias = others.pop(0) if prim.has_bias else None
    raw = compute_scores(b, q, k, prim.scale)
    capped = b.tanh(raw * (1 / prim.softcap)) * prim.softcap if prim.softcap > 0 else raw
    biased = logits = capped if bias is None else b.assume(capped + bias, shape=capped.shape)
    seeing: Operand = 1
    softmax = Softmax(axis=3)
    if prim.may_hide_all and bias is not None and bias.rank:
        sees = b.reduce("sum", b.cast(bias > -math.inf, INT64), -1, keep=True) > 0
        logits, seeing = b.assume(capped + b.where(sees, bias, 0), shape=capped.shape), b.cast(sees, q.dtype)
        softmax = Softmax(axis=3, guarded=(HIDDEN_ROWS,))
    for sink in others:
        logits = b.concat([logits, b.expand(b.along(sink, 1, 4), [*b.dims(logits)[:3], 1])], 3)
    weights = b.take(b.apply(softmax, logits), 3, 0, b.dim(raw, 3))
    output = multiply_grouped(b, weights, v)
    return b.assume(output * seeing, shape=output.shape), raw, capped, biased, weights * seeing


@rewrite(Rotary)
def spell_rotary(b: Builder, y: Value) -> Value:
    interleaved, (x, cos, sin, *size) = y.prim_as(Rotary).interleaved, y.args
    *outer, width = b.dims(x)
    half = b.size(size[0]) // 2 if size else b.dim(cos, 2)
    cos, sin = (b.unsqueeze(b.take(b.cast(table, x.dtype), 2, 0, half), 1) for table in (cos, sin))
    step, gap = (2, 1) if interleaved else (1, half)
    first, second = b.take(x, 3, 0, half, step), b.take(x, 3, gap, half, step)
    turned = [first * cos - second * sin, first * sin + second * cos]
    if interleaved:
        turned = [b.reshape(b.stack(turned, 4), [*outer, 2 * half])]
    return b.assume(b.concat([*turned, b.take(x, 3, 2 * half, width - 2 * half)], 3), shape=x.shape)


@rewrite(Stride)
def spell_stride(b: Builder, y: Value) -> Value:
    prim, (x, start, count) = y.prim_as(Stride), y.args
    operands = start, start + (count - 1) * prim.step + (1 if prim.step > 0 else -1), prim.axis, prim.step
    return b.apply(Slice(shape=y.shape), x, *(b.vector([b.size(operand)]) for operand in operands))


@rewrite(Reinterpret)
def spell_reinterpret(b: Builder, y: Value) -> Value:
    """Reinterpret bits through the runtime's Concat, which copies bytes and gives them the type of its last operand."""
    if is_guarded(b, _CONVERTS_VALUES):
        cause = "OpenCL converts the values where the CPU copies their bits"
        raise Refusal("limit", cause, "leave out --target gpu and run the file on the CPU, or do this in your app")
    flat = b.flatten(y.args[0])
    count = b.dim(flat, 0)
    result = Result(y.dtype, (b.symbol(count) + 1,))
    (joined,) = b.native("Concat", params.Axis(axis=0), [flat, b.const([0], y.dtype)], result)
    return b.reshape_like(b.take(joined, 0, 0, count), y.args[0])
