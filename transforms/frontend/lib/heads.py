"""Scaled dot-product attention and rotary embeddings, which every attention operator is written in.

Heads are laid out as [batch, heads, positions, head size]. Masks depend only on sizes and on the mask operands, so
the layers of a model build equal ones, and the builder keeps one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32_MAX, INT64
from onnx2mnn.transforms.ir.graph import Operand, Size, Value
from onnx2mnn.transforms.ir.refusal import present, require


class Attended(NamedTuple):
    """The result, and the scores after each stage. Those that nothing uses are dropped from the graph."""

    output: Value
    raw: Value
    capped: Value
    biased: Value
    weights: Value


def split_heads(b: Builder, x: Value, heads: Size | None) -> Value:
    """From [batch, positions, heads * head size]. A tensor of rank 4 is in heads already."""
    if x.shape is not None and x.rank == 4:
        return x
    batch, positions, width = b.dims(b.ranked(x, 3))
    heads = present(heads, "the number of heads")
    return b.transpose(b.reshape(x, [batch, positions, heads, per_head(b, width, heads)]), (0, 2, 1, 3))


def per_head(b: Builder, total: Size, heads: Size) -> Size:
    if isinstance(heads, int):
        fits = heads > 0 and (isinstance(total, Value) or total % heads == 0)
        require(fits, f"the sizes do not fit {heads} heads")
    return total // b.greatest(heads, 1)


def merge_heads(b: Builder, x: Value) -> Value:
    return b.flatten(b.transpose(x, (0, 2, 1, 3)), 1, 2)


def grouped_product(b: Builder, x: Value, y: Value, transposed: bool = False) -> Value:
    """A product in which each head of `y` serves a run of the heads of `x`, which become one taller matrix."""
    if not isinstance(y.dims[0], int):  # equal batches need no guard against broadcasting
        y = b.assume(y, shape=(x.dims[0], *y.dims[1:]))
    (batch, heads, rows, depth), groups = b.dims(x), b.dim(y, 1)
    product = b.matmul(b.reshape(x, [batch, groups, per_head(b, heads, groups) * rows, depth]), y, False, transposed)
    return b.reshape(product, [batch, heads, rows, b.dim(product, 3)])


def default_scale(b: Builder, x: Value) -> Value:
    return b.cast(b.unary("rsqrt", b.cast(b.dim(x, -1), FLOAT32)), x.dtype)


def similarities(b: Builder, q: Value, k: Value, scale: float | None) -> Value:
    factor: Operand = default_scale(b, q) if scale is None else scale
    if k.size is not None and q.size is not None and k.size < q.size:
        return grouped_product(b, q, k * factor, transposed=True)
    return grouped_product(b, q * factor, k, transposed=True)


def attend(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    sink: Value | None = None,
    may_hide_all: bool = False,
) -> Attended:
    """`sink` is the score, by head, of one more key that has no value.

    With `may_hide_all`, a query for which `bias` is -inf throughout gives zeros.
    """
    raw = similarities(b, q, k, scale)
    capped = b.tanh(raw * (1 / softcap)) * softcap if softcap > 0 else raw
    biased = logits = capped if bias is None else b.assume(capped + bias, shape=capped.shape)
    seeing: Operand = 1
    if may_hide_all and bias is not None and bias.rank:
        sees = b.reduce("sum", b.cast(bias > -math.inf, INT64), -1, keep=True) > 0
        logits, seeing = b.assume(capped + b.where(sees, bias, 0), shape=capped.shape), b.cast(sees, q.dtype)
    if sink is not None:
        logits = b.concat([logits, b.expand(b.along(sink, 1, 4), [*b.dims(logits)[:3], 1])], 3)
    weights = b.take(b.softmax(logits), 3, 0, b.dim(raw, 3))
    output = grouped_product(b, weights, v)
    return Attended(b.assume(output * seeing, shape=output.shape), raw, capped, biased, weights * seeing)


def by_batch(b: Builder, counts: Value) -> Value:
    """A number for each batch entry, shaped to broadcast against scores."""
    return b.along(b.cast(b.flatten(counts), INT64), 0, 4)


def outside_window(b: Builder, queries: Size, keys: Size, offset: Size, left: int, right: int) -> list[Value]:
    """Where a key is more than `left` before its query, or more than `right` after it. A negative reach is no limit.

    `offset` is the position of the first query, perhaps `by_batch`.
    """
    behind = b.unsqueeze(b.iota(queries), 1) + offset - b.iota(keys)
    tests = [behind > left] if 0 <= left < INT32_MAX else []
    last_sees_all = b.symbol(queries) == 1 and b.value(offset).shape == () and _reaches(b, offset, right, keys)
    return [*tests, behind < -right] if 0 <= right < INT32_MAX and not last_sees_all else tests


def _reaches(b: Builder, position: Size, reach: int, keys: Size) -> bool:
    return dims.at_most(b.symbol(keys), b.symbol(position) + reach + 1)


def hiding(b: Builder, hidden: Sequence[Value], bias: Value | None, like: Value, by: float = -math.inf) -> Value | None:
    """`bias`, with `by` wherever any of `hidden` is true."""
    if not hidden:
        return bias
    return b.where(functools.reduce(Value.__or__, hidden), b.const(by, like.dtype), 0 if bias is None else bias)


def rotate(b: Builder, x: Value, cos: Value, sin: Value, interleaved: bool, size: Size | None = None) -> Value:
    """Turn pairs among the first `size` entries of each head, by the angles [batch, positions, pairs]."""
    *outer, width = b.dims(x)
    half = b.dim(cos, 2) if size is None else size // 2
    fits = dims.low(b.symbol(half)) <= min(dims.high(cos.dims[2]), dims.high(x.dims[3]) // 2)
    require(fits and dims.high(b.symbol(half)) >= 0, "the rotated size does not fit the heads and the caches")
    cos, sin = (b.unsqueeze(b.take(b.cast(table, x.dtype), 2, 0, half), 1) for table in (cos, sin))
    step, gap = (2, 1) if interleaved else (1, half)
    first, second = b.take(x, 3, 0, half, step), b.take(x, 3, gap, half, step)
    turned = [first * cos - second * sin, first * sin + second * cos]
    if interleaved:
        turned = [b.reshape(b.stack(turned, 4), [*outer, 2 * half])]
    return b.assume(b.concat([*turned, b.take(x, 3, 2 * half, width - 2 * half)], 3), shape=x.shape)
