"""Converts the attention operators of com.microsoft, as far as ONNX Runtime's CPU kernels define them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx2mnn.transforms.frontend.lib import heads
from onnx2mnn.transforms.frontend.registry import MICROSOFT, rule
from onnx2mnn.transforms.frontend.rules.attention import rotary_embedding
from onnx2mnn.transforms.ir import Builder, Refusal, Size, Value, dims, require, unsupported
from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.ir.heads import divide_by_heads
from onnx2mnn.transforms.ir.offsets import assume_inside

_LOWEST = float(np.finfo(np.float32).min)
_FILTER = -10000.0
_FOR_CPU = "optimise the model for ONNX Runtime's CPU provider"


class Scoring(NamedTuple):
    """Holds the attributes that say how scores are scaled and masked. A `scale` of 0 asks for the default."""

    scale: float = 0.0
    mask_filter_value: float = _FILTER
    unidirectional: int = 0


def require_cpu_features(do_rotary: int, past_present_share_buffer: int) -> None:
    """Refuse the attributes that ONNX Runtime's CPU kernel does not define."""
    for name, value in (("do_rotary", do_rotary), ("past_present_share_buffer", past_present_share_buffer)):
        if value:
            raise unsupported(name, value, _FOR_CPU)


def _mask_padding(b: Builder, mask: Value, batch: Size, keys: Size) -> Value:
    """Return where a mask hides a key.

    A vector holds each entry's end, and if it is twice as long, then each one's start.
    """
    if mask.rank > 3:
        raise Refusal("attribute", "a mask of rank 4 is not supported", _FOR_CPU)
    if mask.rank > 1:
        return b.unsqueeze(mask <= 0, *range(1, 5 - mask.rank))
    length = b.dim(mask, 0)
    ends, starts = (heads.per_batch(b, b.take(mask, 0, at, batch)) for at in (0, b.greatest(length - batch, 0)))
    return (b.iota(keys) >= ends) | (b.iota(keys) < b.where(b.equal(length, 2 * batch), starts, 0))


def _attend(
    b: Builder, operands: Sequence[Value], mask: Value | None, bias: Value | None, offset: Size, scoring: Scoring
) -> heads.AttentionResults:
    q, k, v = operands
    (batch, _, queries, _), keys = b.dims(q), b.dim(k, 2)
    padding = [] if mask is None else [_mask_padding(b, mask, batch, keys)]
    masking = heads.apply_masks(b, padding, None, q, scoring.mask_filter_value)
    if scoring.unidirectional:
        # In ONNX Runtime the last query sees every key, even if there are more keys than queries.
        earlier = b.unsqueeze(b.iota(queries) < queries - 1, 1)
        future = [test & earlier for test in heads.mask_window(b, queries, keys, offset, -1, 0)]
        masking = heads.apply_masks(b, future, masking, q, _LOWEST)
    if bias is not None:
        masking = bias if masking is None else masking + bias
    return heads.attend(b, q, k, v, masking, scale=scoring.scale or None)


def attend_projected(
    b: Builder,
    operands: Sequence[Value],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    count: int,
    scoring: Scoring,
) -> tuple[Value, Value | None]:
    """Return the output and the cache of attention with `count` heads, from q, k and v [batch, positions, hidden]."""
    q, k, v = (heads.split_heads(b, x, count) for x in operands)
    offset: Size = 0
    if past is not None:
        offset = b.dim(b.with_rank(past, 5), 3)
        k, v = (b.concat([b.gather(past, i), x], 2) for i, x in enumerate((k, v)))
    if mask is not None and mask.dims[1:] == (1,):  # the same for every key
        mask = None
    y = heads.merge_heads(b, _attend(b, (q, k, v), mask, bias, offset, scoring).output)
    return y, b.stack([k, v]) if k.dims[3] == v.dims[3] else None


@rule("Attention", domain=MICROSOFT, limits="no do_rotary, past_present_share_buffer or mask of rank 4")
def attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,  # only for a shared buffer
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None,
    rotary_embedding_dim: int | None,  # only for do_rotary
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
    unidirectional: int = 0,
) -> tuple[Value, Value | None]:
    widths: Sequence[Size] = qkv_hidden_sizes or [divide_by_heads(b, b.dim(b.with_rank(weights, 2), 1), 3)] * 3
    require(len(widths) == 3 and min(qkv_hidden_sizes or [1]) > 0, "qkv_hidden_sizes must be three sizes")
    projected = b.matmul(b.with_rank(x, 3), weights)
    parts = b.split(projected if bias is None else projected + bias, 2, widths)
    require_cpu_features(do_rotary, past_present_share_buffer)
    scoring = Scoring(scale, mask_filter_value, unidirectional)
    return attend_projected(b, parts, mask, past, attention_bias, num_heads, scoring)


def _unpack(b: Builder, x: Value, count: int) -> list[Value]:
    """Split [batch, positions, heads, count, head size] into `count` tensors [batch, positions, hidden]."""
    require(b.with_rank(x, 5).dims[3] == count, f"a packed operand must hold {count} parts")
    return [b.flatten(b.gather(x, part, 3), 1, 2) for part in range(count)]


def _extend_cache(b: Builder, past: Value | None, new: Value, length: Value | None) -> tuple[Value, Value]:
    """Return the keys or values that are attended to, and the new cache.

    With a `length`, only that much of the past counts, and the cache keeps its size.
    """
    if past is None:
        return new, new
    if length is None:
        return (b.concat([past, new], 2),) * 2
    seen = b.concat([b.slice(past, 2, stop=b.greatest(b.size(length), 0)), new], 2)
    return seen, b.concat([seen, b.slice(past, 2, start=b.dim(seen, 2))], 2)


def _gather_beams(b: Builder, x: Value, beams: Value, past: Size) -> Value:
    """Take each of the first `past` positions from the beam that `beams` [groups, beams, length] names."""
    batch, count, positions, _ = b.dims(x)
    own, named = b.unsqueeze(b.iota(batch), 1), b.cast(b.flatten(b.with_rank(beams, 3), 2), INT64)
    earlier = own - own % b.greatest(b.dim(beams, 1), 1) + b.take(named, 1, 0, past)
    sources = b.unsqueeze(b.concat([earlier, b.expand(own, [batch, positions - past])], 1), 1)
    rows = (sources * count + b.unsqueeze(b.iota(count), 1)) * positions + b.iota(positions)
    return b.assume(b.gather(b.flatten(x, 3), assume_inside(b, rows, batch * count * positions)), shape=x.shape)


@rule("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    b: Builder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value, Value]:
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    parts = _unpack(b, q, 3) if k is None else [q, *_unpack(b, k, 2)] if v is None else [q, k, v]
    if bias is not None:  # keys and values that come as heads have theirs already
        width = b.dim(parts[0], 2)
        biases = b.split(bias, 0, [width, width, b.dim(bias, 0) - 2 * width])
        parts = [x + own if x.rank == 3 else x for x, own in zip(parts, biases)]
    q, new, v = (heads.split_heads(b, x, num_heads) for x in parts)
    (k, keys), (v, values) = _extend_cache(b, past_key, new, past_length), _extend_cache(b, past_value, v, past_length)
    offset = b.dim(k, 2) - b.dim(new, 2)
    if beams is not None:
        k, v = (_gather_beams(b, x, beams, offset) for x in (k, v))
    result = _attend(b, (q, k, v), mask, attention_bias, offset, Scoring(scale, mask_filter_value, unidirectional))
    return heads.merge_heads(b, result.output), keys, values, result.biased


@rule("RotaryEmbedding", domain=MICROSOFT)
def microsoft_rotary_embedding(
    b: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,  # it only relaxes a check on the sizes
    scale: float = 1.0,  # ONNX Runtime does not use it
) -> Value:
    if positions.rank < 2:  # that of the first token
        positions = b.unsqueeze(b.iota(b.dim(x, -2)) + b.size(positions), 0)
    require(dims.high(b.with_rank(cos, 2).dims[1]) > 0, "the caches are empty")
    count = num_heads or b.dim(x, -1) // b.greatest(2 * b.dim(cos, 1), 1)
    return rotary_embedding(
        b, x, cos, sin, positions, interleaved=interleaved, num_heads=count, rotary_embedding_dim=rotary_embedding_dim
    )
