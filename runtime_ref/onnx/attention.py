"""These kernels compute the standard's attention and rotary embeddings, in parts that Microsoft's operators share.

Heads are laid out as (batch, heads, positions, head size).
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, add_optional, numpy_type
from onnx2mnn.runtime_ref.onnx.halves import wide
from onnx2mnn.runtime_ref.onnx.products import matmul
from onnx2mnn.runtime_ref.onnx.reductions import softmax
from onnx2mnn.runtime_ref.onnx.registry import PREVIEW, kernel
from onnx2mnn.runtime_ref.onnx.shapes import pad


def split_heads(x: Array, heads: int) -> Array:
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def multiply_grouped(a: Array, b: Array) -> Array:
    """Multiply matrices by head, where each head of `b` serves a run of the heads of `a`."""
    batch, heads, rows, depth = a.shape
    return matmul(a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, depth), b).reshape(*a.shape[:3], b.shape[3])


def compute_scores(q: Array, k: Array, scale: float | None) -> Array:
    return multiply_grouped(q, k.swapaxes(2, 3)) * (1 / math.sqrt(q.shape[3]) if scale is None else scale)


def apply_softcap(scores: Array, cap: float) -> Array:
    return cap * np.tanh(scores / cap) if cap > 0 else scores


def key_distances(scores: Array, offset: Array) -> Array:
    """Return how far each key lies behind each query.

    `offset` is the first query's position, perhaps by batch entry.
    """
    return np.reshape(offset, (-1, 1, 1, 1)) + np.arange(scores.shape[2])[:, None] - np.arange(scores.shape[3])


def masked_softmax(scores: Array) -> Array:
    """Compute softmax, with zeros for a query that may see no key."""
    return np.where(np.isneginf(scores).all(-1, keepdims=True), 0, softmax(scores))


@kernel("Attention", widen=True)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    key_counts: Array | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Array, ...]:
    merged = q.ndim == 3
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    offset = 0 if key_counts is None else key_counts - q.shape[2]
    if past_key is not None:
        offset, k, v = past_key.shape[2], np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    raw = compute_scores(q, k, scale)
    capped, behind = apply_softcap(raw, softcap), key_distances(raw, offset)
    hidden = behind < 0 if is_causal else np.False_
    if left_window_size >= 0:
        hidden = hidden | (behind > left_window_size)
    if right_window_size >= 0:
        hidden = hidden | (-behind > right_window_size)
    if key_counts is not None:
        hidden = hidden | (np.arange(k.shape[2]) >= key_counts.reshape(-1, 1, 1, 1))
    if mask is not None:
        mask = (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask).astype(q.dtype)
        mask = pad(mask, [0, k.shape[2] - mask.shape[-1]], -np.inf, [-1]) if mask.ndim else mask
    biased = np.where(hidden, -np.inf, add_optional(capped, mask))
    weights = masked_softmax(biased)
    y = multiply_grouped(weights, v)
    return merge_heads(y) if merged else y, k, v, (raw, capped, biased, weights)[qk_matmul_output_mode]


@kernel("FlexAttention", domain=PREVIEW, widen=True)
def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    softmax_precision: int = 0,
    score_mod: Callable[[Array], list[Array]] = lambda scores: [scores],
    prob_mod: Callable[[Array], list[Array]] = lambda weights: [weights],
) -> Array:
    dtype = numpy_type(softmax_precision) if softmax_precision else q.dtype
    (scores,) = score_mod(compute_scores(q, k, scale).astype(dtype))
    (weights,) = prob_mod(masked_softmax(wide(scores)).astype(dtype))
    return multiply_grouped(wide(weights).astype(v.dtype), v)


def rotate(x: Array, cos: Array, sin: Array, interleaved: int, size: int = 0) -> Array:
    """Rotate pairs among the first `size` elements of each head, by (batch, positions, pairs) angles."""
    half = size // 2 or cos.shape[-1]
    first = slice(0, 2 * half, 2) if interleaved else slice(half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    cos, sin, y = cos[:, None, :, :half], sin[:, None, :, :half], x.copy()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., first] * sin + x[..., second] * cos
    return y


@kernel("RotaryEmbedding", widen=True)
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int = 0,
) -> Array:
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    y = rotate(split_heads(x, num_heads), cos, sin, interleaved, rotary_embedding_dim)
    return merge_heads(y) if x.ndim == 3 else y
