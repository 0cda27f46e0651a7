"""Converts com.microsoft's GroupQueryAttention, whose cache has another length for each batch entry."""

from __future__ import annotations

from typing import NamedTuple

from onnx2mnn.transforms.frontend.lib import heads
from onnx2mnn.transforms.frontend.registry import MICROSOFT, rule
from onnx2mnn.transforms.frontend.rules.gathering import gather
from onnx2mnn.transforms.ir import Builder, Size, Value, present, require, require_supported, unsupported
from onnx2mnn.transforms.ir.dtypes import INT8, INT32, INT64, UINT8
from onnx2mnn.transforms.ir.offsets import assume_inside


class _Span(NamedTuple):
    """Says where each batch entry's new positions go in the cache, and how many positions the longest entry has.

    `starts` and `stops` broadcast against the scores.
    """

    starts: Value
    stops: Value
    total: Size


def _write_cache(b: Builder, past: Value | None, new: Value, span: _Span) -> Value:
    """Return each entry's past, then its new rows, then zeros. It is one gather, by indices that all layers share."""
    batch, count, steps, width = b.dims(new)
    before = 0 if past is None else b.dim(past, 2)
    zeros = b.fill([batch, count, 1, width], 0, new.dtype)
    rows, length = b.concat([new, zeros] if past is None else [past, new, zeros], 2), before + steps + 1
    at = b.iota(b.greatest(span.total, before))
    starts, stops = b.squeeze(span.starts, 3), b.squeeze(span.stops, 3)
    source = b.where(at < starts, b.minimum(at, length - 1), b.where(at < stops, at - starts + before, length - 1))
    source = assume_inside(
        b, b.reshape(b.iota(batch * count), [batch, count, 1]) * length + source, batch * count * length
    )
    return b.assume(b.gather(b.flatten(rows, 3), source), shape=(*new.dims[:2], at.dims[0], new.dims[3]))


def _update_cache(
    b: Builder, past: Value | None, new: Value, span: _Span, scale: Value | None, bits: int
) -> tuple[Value, Value]:
    """Return the new cache, and the keys or values that are attended to.

    With a `scale` the cache holds int8, or two 4-bit codes a byte, each 8 too large.
    """
    if scale is None:
        cache = _write_cache(b, past, new, span)
        return cache, b.take(cache, 2, 0, span.total)
    require_supported("kv_cache_bit_width", bits, (4, 8))
    _, count, _, width = b.dims(new)
    scale = b.reshape(scale, [] if scale.size == 1 else [count, 1, width])
    codes = b.cast(b.round(b.clip(new / scale, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)), INT32)
    if bits == 4:
        codes = b.slice(codes + 8, 3, step=2) | b.slice(codes + 8, 3, 1, step=2) << 4
    cache = _write_cache(b, past, b.cast(codes, INT8 if bits == 8 else UINT8), span)
    codes = b.cast(b.take(cache, 2, 0, span.total), INT32)
    if bits == 4:
        codes = b.flatten(b.stack([codes & 15, codes >> 4], 4), 1, 2, 3) - 8
    return cache, b.cast(codes, new.dtype) * scale


def _find_span(b: Builder, steps: Size, total: Size, ends: Value, counts: Value | None) -> _Span:
    """Find where the new positions go.

    Without `counts`, queries as long as the total are a first prompt, which is padded on the right.
    """
    if counts is not None:
        return _Span(ends - heads.per_batch(b, counts), ends, total)
    starts = b.where(b.equal(steps, total), 0, ends - steps)
    return _Span(starts, starts + steps, total)


def _find_positions(b: Builder, given: Value | None, steps: Size, span: _Span, padded: bool) -> Value:
    """Return the position of each query. Of those given for a first prompt, only the very first is read."""
    if given is None:
        return b.squeeze(span.starts, 2, 3) + b.iota(steps)
    given = b.cast(b.with_rank(given, 2), INT64)
    counted = b.gather(b.flatten(given), 0) + b.iota(steps)
    listed = b.gather(given, b.minimum(b.iota(steps), b.dim(given, 1) - 1), 1)
    return listed if padded else b.where(b.equal(steps, span.total), counted, listed)


@rule("GroupQueryAttention", domain=MICROSOFT, limits="no sliding_window_cache")
def group_query_attention(
    b: Builder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    last_positions: Value | None = None,
    total_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    query_counts: Value | None = None,
    *,
    num_heads: int = 0,
    kv_num_heads: int = 0,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 8,
    sliding_window_cache: int = 0,
) -> tuple[Value, Value, Value, Value]:
    require_supported("sliding_window_cache", sliding_window_cache, [0])
    require((k is None) == (v is None), "key and value must be given together")
    scaled = k_scale is not None, v_scale is not None
    require(scaled == (k_quant_type != "NONE", v_quant_type != "NONE"), "the scales do not fit the quant types")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    require(min(counts) > 0, "num_heads and kv_num_heads must be positive")
    if k is None or v is None:
        q, k, v = b.split(heads.split_heads(b, q, sum(counts)), 1, counts)
    q, k, v = (heads.split_heads(b, x, count) for x, count in zip((q, k, v), counts))
    q, k = (
        x if weight is None else b.layer_norm(x, 1, epsilon or qk_norm_epsilon, weight, rms=True)
        for x, weight, epsilon in ((q, q_norm, q_norm_epsilon), (k, k_norm, k_norm_epsilon))
    )

    steps, total = b.dim(q, 2), b.greatest(b.size(present(total_length, "total_sequence_length")), 0)
    ends = heads.per_batch(b, present(last_positions, "seqlens_k")) + 1
    span = written = _find_span(b, steps, total, ends, query_counts)
    if k.dims[2] != q.dims[2]:  # a layer that shares another's cache has no new keys, and its past holds them all
        shared = b.equal(b.dim(k, 2), 0)
        written = _Span(b.where(shared, ends, span.starts), b.where(shared, ends, span.stops), total)
    if do_rotary:
        cos, sin = present(cos, "cos_cache"), present(sin, "sin_cache")
        at = b.clip(_find_positions(b, positions, steps, span, query_counts is not None), 0, b.dim(cos, 0) - 1)
        angles = gather(b, cos, at), gather(b, sin, at)
        q = heads.rotate(b, q, *angles, bool(rotary_interleaved))
        cos, sin = (table if written is span else b.take(table, 1, 0, b.dim(k, 2)) for table in angles)
        k = heads.rotate(b, k, cos, sin, bool(rotary_interleaved))
    keys, k = _update_cache(b, past_key, k, written, k_scale, kv_cache_bit_width)
    values, v = _update_cache(b, past_value, v, written, v_scale, kv_cache_bit_width)

    if local_window_size == 0:
        raise unsupported("local_window_size", 0)
    hidden = heads.mask_window(b, steps, total, span.starts, local_window_size - 1, 0 if causal else -1)
    hidden.append(b.iota(total) >= ends)
    masking = heads.apply_masks(b, hidden, None if bias is None else b.take(bias, 3, 0, total), q)
    sink = b.const([0.0], q.dtype) if head_sink is None and smooth_softmax == 1 else head_sink
    may_hide_all = local_window_size > 0 or query_counts is not None
    result = heads.attend(b, q, k, v, masking, scale or None, softcap, may_hide_all, sink)
    scores = result.weights if qk_output == 2 else heads.apply_masks(b, hidden, result.biased, q, 0.0)
    assert scores is not None
    return heads.merge_heads(b, result.output), keys, values, scores
