"""Builds scaled dot-product attention and rotary embeddings, which every attention operator is written in.

Heads are laid out as [batch, heads, positions, head size]. Masks depend only on sizes and on the mask operands, so
the layers of a model build equal ones, and the builder keeps one.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from onnx2mnn.transforms.ir import Builder, Size, Value, dims, present, require
from onnx2mnn.transforms.ir.dtypes import INT32_MAX, INT64
from onnx2mnn.transforms.ir.heads import divide_by_heads
from onnx2mnn.transforms.ir.ops import Attention, Rotary


class AttentionResults(NamedTuple):
    """Holds attention's output, and its scores after each stage. Those that nothing uses are dropped from the graph."""

    output: Value
    raw: Value
    capped: Value
    biased: Value
    weights: Value


def split_heads(b: Builder, x: Value, heads: Size | None) -> Value:
    """Split [batch, positions, heads * head size] into heads. A tensor of rank 4 is in heads already."""
    if x.shape is not None and x.rank == 4:
        return x
    batch, positions, width = b.dims(b.with_rank(x, 3))
    heads = present(heads, "the number of heads")
    return b.transpose(b.reshape(x, [batch, positions, heads, divide_by_heads(b, width, heads)]), (0, 2, 1, 3))


def merge_heads(b: Builder, x: Value) -> Value:
    return b.flatten(b.transpose(x, (0, 2, 1, 3)), 1, 2)


def attend(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    scale: float | None,
    softcap: float = 0.0,
    may_hide_all: bool = False,
    sink: Value | None = None,
) -> AttentionResults:
    """Build attention.

    `sink` is the score, by head, of one more key that has no value. With `may_hide_all`, a query for which `bias` is
    -inf throughout gives zeros.
    """
    prim = Attention(scale=scale, softcap=softcap, has_bias=bias is not None, may_hide_all=may_hide_all)
    return AttentionResults(*b.apply_all(prim, q, k, v, *(x for x in (bias, sink) if x is not None)))


def per_batch(b: Builder, counts: Value) -> Value:
    """Reshape a number for each batch entry so that it broadcasts against the scores."""
    return b.along(b.cast(b.flatten(counts), INT64), 0, 4)


def mask_window(b: Builder, queries: Size, keys: Size, offset: Size, left: int, right: int) -> list[Value]:
    """Return masks of the keys that are more than `left` before their query, or more than `right` after it.

    A negative reach is no limit.

    `offset` is the position of the first query, perhaps `per_batch`.
    """
    behind = b.unsqueeze(b.iota(queries), 1) + offset - b.iota(keys)
    tests = [behind > left] if 0 <= left < INT32_MAX else []
    last_sees_all = b.symbol(queries) == 1 and b.value(offset).shape == () and _can_reach(b, offset, right, keys)
    return [*tests, behind < -right] if 0 <= right < INT32_MAX and not last_sees_all else tests


def _can_reach(b: Builder, position: Size, reach: int, keys: Size) -> bool:
    return dims.at_most(b.symbol(keys), b.symbol(position) + reach + 1)


def apply_masks(
    b: Builder, masks: Sequence[Value], bias: Value | None, like: Value, fill: float = -math.inf
) -> Value | None:
    """Set the attention bias to `fill` wherever one of the masks is true."""
    if not masks:
        return bias
    return b.where(functools.reduce(operator.or_, masks), b.const(fill, like.dtype), 0 if bias is None else bias)


def rotate(b: Builder, x: Value, cos: Value, sin: Value, interleaved: bool, size: Size | None = None) -> Value:
    """Apply a rotary embedding to the first `size` entries of each head, by the angles [batch, positions, pairs]."""
    half = cos.dims[2] if size is None else b.symbol(size) // 2
    fits = dims.low(half) <= min(dims.high(cos.dims[2]), dims.high(x.dims[3]) // 2)
    require(fits and dims.high(half) >= 0, "the rotated size does not fit the heads and the caches")
    return b.apply(Rotary(interleaved=interleaved), x, cos, sin, *([] if size is None else [b.value(size)]))
