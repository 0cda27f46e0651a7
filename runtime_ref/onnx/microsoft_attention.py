"""These kernels compute the attention operators of com.microsoft as ONNX Runtime's CPU kernels do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, add_optional
from onnx2mnn.runtime_ref.onnx.attention import (
    apply_softcap,
    compute_scores,
    key_distances,
    masked_softmax,
    merge_heads,
    multiply_grouped,
    rotary_embedding,
    rotate,
    split_heads,
)
from onnx2mnn.runtime_ref.onnx.normalization import rms_normalization
from onnx2mnn.runtime_ref.onnx.products import matmul
from onnx2mnn.runtime_ref.onnx.quantization import matmul_integer, round_to_type
from onnx2mnn.runtime_ref.onnx.reductions import softmax
from onnx2mnn.runtime_ref.onnx.registry import MICROSOFT, kernel


def _find_masked_keys(mask: Array, scores: Array, offset: int) -> Array:
    """Return an array that is true where `mask` hides a key.

    A mask that is a vector has each batch entry's end, and after those perhaps each entry's start.
    """
    batch, _, queries, keys = scores.shape
    if mask.ndim == 4:
        return mask[:, :, offset : offset + queries, :keys] <= 0
    if mask.ndim > 1:
        return (mask[:, None] if mask.ndim == 3 else mask[:, None, None]) <= 0
    starts = mask[batch:].reshape(-1, 1, 1, 1) if mask.size == 2 * batch else 0
    return (np.arange(keys) >= mask[:batch].reshape(-1, 1, 1, 1)) | (np.arange(keys) < starts)


def _attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    offset: int,
    *,
    scale: float = 0,
    mask_filter_value: float = -10000,
    unidirectional: int = 0,
) -> tuple[Array, Array]:
    """Return the output of attention, and the scores before softmax."""
    scores = add_optional(compute_scores(q, k, scale or None), bias)
    if mask is not None:
        scores = scores + _find_masked_keys(mask, scores, offset) * scores.dtype.type(mask_filter_value)
    if unidirectional:  # the last query sees every key, however many there are
        future = key_distances(scores, offset) < 0
        future[:, :, -1:] = False
        scores = np.where(future, np.finfo(scores.dtype).min, scores)
    return merge_heads(multiply_grouped(softmax(scores), v)), scores


def _extend_cache(past: Array | None, new: Array, length: Array | None) -> tuple[Array, Array]:
    """Return the keys or values to attend to, and the cache to return. With a `length`, the cache is of fixed size."""
    if past is None:
        return new, new
    seen = np.concatenate([past if length is None else past[:, :, : length.item()], new], 2)
    return seen, seen if length is None else np.concatenate([seen, past[:, :, seen.shape[2] :]], 2)


def _self_attend(
    projected: Array,
    mask: Array | None,
    past: Array | None,
    bias: Array | None = None,
    past_length: Array | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> tuple[Array, Array | None]:
    parts = np.split(projected, list(itertools.accumulate(qkv_hidden_sizes[:2])) or 3, -1)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    length = past_length if past_present_share_buffer else None
    offset = 0 if past is None else past.shape[3] if length is None else length.item()
    if do_rotary:
        size = rotary_embedding_dim or q.shape[3]
        angles = np.outer(offset + np.arange(q.shape[2]), 10000.0 ** (-np.arange(0, size, 2) / size))[None]
        q, k = (rotate(x, np.cos(angles), np.sin(angles), 0) for x in (q, k))
    (k, keys), (v, values) = (_extend_cache(None if past is None else past[i], x, length) for i, x in enumerate((k, v)))
    present = np.stack([keys, values]) if keys.shape == values.shape else None
    return _attend(q, k, v, mask, bias, offset, **attributes)[0], present


@kernel("Attention", domain=MICROSOFT, widen=True)
def attention(
    x: Array,
    weights: Array,
    bias: Array = None,
    mask: Array = None,
    past: Array = None,
    *rest: Array,
    **attributes: Any,
) -> tuple[Array, ...]:
    return _self_attend(add_optional(matmul(x, weights), bias), mask, past, *rest, **attributes)


@kernel("QAttention", domain=MICROSOFT, widen=True)
def quantized_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array = None,
    x_zero: Array = None,
    weight_zero: Array = None,
    past: Array = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    projected = matmul_integer(x, weights, x_zero, weight_zero).astype(np.float32) * (x_scale * weight_scale) + bias
    return _self_attend(projected, mask, past, **attributes)


@kernel("MultiHeadAttention", domain=MICROSOFT, widen=True)
def multi_head_attention(
    q: Array,
    k: Array = None,
    v: Array = None,
    bias: Array = None,
    mask: Array = None,
    attention_bias: Array = None,
    past_key: Array = None,
    past_value: Array = None,
    past_length: Array = None,
    beams: Array = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Array, ...]:
    if k is None:  # packed as (batch, positions, heads, 3, head size)
        q, k, v = (part.reshape(*q.shape[:2], -1) for part in np.moveaxis(q, 3, 0))
    elif v is None:
        k, v = (part.reshape(*k.shape[:2], -1) for part in np.moveaxis(k, 3, 0))
    if bias is not None:  # keys and values that come as heads have theirs already
        q, k, v = (x + b if x.ndim == 3 else x for x, b in zip((q, k, v), np.split(bias, [q.shape[2], 2 * q.shape[2]])))
    q, new, v = (split_heads(x, num_heads) for x in (q, k, v))
    (k, keys), (v, values) = _extend_cache(past_key, new, past_length), _extend_cache(past_value, v, past_length)
    offset = k.shape[2] - new.shape[2]
    if beams is not None:  # each past position comes from the cache of the beam that it names
        own = np.arange(len(q))[:, None]
        source = np.repeat(own, k.shape[2], 1)
        source[:, :offset] = own - own % beams.shape[1] + beams.reshape(len(q), -1)[:, :offset]
        k, v = (np.take_along_axis(x, source[:, None, :, None], 0) for x in (k, v))
    y, scores = _attend(q, k, v, mask, attention_bias, offset, **attributes)
    return y, keys, values, scores


@kernel("RotaryEmbedding", domain=MICROSOFT, widen=True)
def microsoft_rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,  # ONNX Runtime reads it and never uses it
) -> Array:
    if positions.ndim < 2:  # the first position
        positions = positions.item() + np.arange(x.shape[-2])[None]
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=rotary_embedding_dim, num_heads=heads
    )


def _fill_cache(past: Array | None, new: Array, starts: Array, counts: Array, size: int) -> Array:
    """Return a cache of at least `size` positions, in which each batch entry has its past and then its new rows."""
    cache = np.zeros((*new.shape[:2], max(size, 0 if past is None else past.shape[2]), new.shape[3]), new.dtype)
    for b, (start, count) in enumerate(zip(starts, counts)):
        if past is not None:
            cache[b, :, :start] = past[b, :, :start]
        cache[b, :, start : start + count] = new[b, :, :count]
    return cache


def _quantize_cache(x: Array, scale: Array | None, bits: int) -> Array:
    """Encode rows as a quantised cache holds them: as int8, or as two 4-bit codes a byte, each 8 too large."""
    if scale is None:
        return x
    codes = round_to_type(x / _align_cache_scale(scale, x), None, np.int8)
    if bits != 4:
        return codes
    nibbles = (np.clip(codes, -8, 7) + 8).astype(np.uint8)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _dequantize_cache(codes: Array, scale: Array | None, bits: int) -> Array:
    if scale is None:
        return codes
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:3], -1).astype(np.int8) - 8
    return codes * _align_cache_scale(scale, codes)


def _align_cache_scale(scale: Array, x: Array) -> Array:
    return scale.reshape(()) if scale.size == 1 else scale.reshape(x.shape[1], 1, x.shape[3])


@kernel("GroupQueryAttention", domain=MICROSOFT, widen=True)
def group_query_attention(
    q: Array,
    k: Array,
    v: Array,
    past_key: Array,
    past_value: Array,
    last_positions: Array,
    total_length: Array,
    cos: Array = None,
    sin: Array = None,
    positions: Array = None,
    bias: Array = None,
    head_sink: Array = None,
    k_scale: Array = None,
    v_scale: Array = None,
    q_norm: Array = None,
    k_norm: Array = None,
    query_counts: Array = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",  # the shape of the scale says the same
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 8,
    sliding_window_cache: int = 0,
) -> tuple[Array, ...]:
    if sliding_window_cache:
        raise NotImplementedError("sliding_window_cache=1 leaves the layout of the cache to the runtime")
    if k is None:
        q, k, v = np.split(split_heads(q, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1)
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if q_norm is not None:
        q = rms_normalization(q, q_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
        k = rms_normalization(k, k_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]

    ends, steps, size = last_positions.reshape(-1) + 1, q.shape[2], total_length.item()
    counts = np.full_like(ends, steps) if query_counts is None else query_counts
    prompt = query_counts is None and steps == size  # a first prompt is padded on the right, and has no past
    starts = 0 * ends if prompt else ends - counts
    if do_rotary:
        if positions is None or prompt:
            positions = (starts[:, None] if positions is None else positions.flat[0]) + np.arange(steps)[None]
        if query_counts is not None:  # only padding lies past the end of the table
            positions = np.minimum(positions, len(cos) - 1)
        q, k = (rotate(x, cos[positions], sin[positions], rotary_interleaved) if x.size else x for x in (q, k))
    written = (starts, counts) if k.shape[2] else (ends, 0 * counts)  # a shared cache holds every position already
    keys = _fill_cache(past_key, _quantize_cache(k, k_scale, kv_cache_bit_width), *written, size)
    values = _fill_cache(past_value, _quantize_cache(v, v_scale, kv_cache_bit_width), *written, size)
    k = _dequantize_cache(keys[:, :, :size], k_scale, kv_cache_bit_width)
    v = _dequantize_cache(values[:, :, :size], v_scale, kv_cache_bit_width)

    scores = apply_softcap(compute_scores(q, k, scale or None), softcap)
    scores = scores if bias is None else scores + bias[..., :size]
    behind = key_distances(scores, starts)
    hidden = (np.arange(size) >= ends.reshape(-1, 1, 1, 1)) | ((behind < 0) & bool(causal))
    if local_window_size >= 0:
        hidden |= behind >= local_window_size
    visible = np.where(hidden, -np.inf, scores)
    if head_sink is not None or smooth_softmax == 1:  # one more key, whose weight is thrown away
        sink = np.zeros(1, q.dtype) if head_sink is None else head_sink.reshape(-1, 1, 1)
        visible = np.concatenate([visible, np.broadcast_to(sink, (*q.shape[:3], 1))], -1)
    weights = masked_softmax(visible)[..., :size]
    y = merge_heads(multiply_grouped(weights, v))
    return y, keys, values, weights if qk_output == 2 else np.where(hidden, 0, scores)
