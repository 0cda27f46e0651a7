"""These kernels compute the com.microsoft operators of hybrid language models."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array
from onnx2mnn.runtime_ref.onnx.attention import rotary_embedding
from onnx2mnn.runtime_ref.onnx.registry import MICROSOFT, kernel


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


@kernel("CausalConvWithState", domain=MICROSOFT, widen=True)
def causal_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
    channels_last: int = 0,
) -> tuple[Array, Array]:
    if ndim != 1 or state_window:
        raise NotImplementedError("ndim above 1, or state_window")
    if not channels_last:
        x, past = x.swapaxes(1, 2), None if past is None else past.swapaxes(1, 2)
    steps, history = x.shape[1], (w.shape[2] - 1) * dilation
    past = np.zeros((len(x), history, *x.shape[2:]), x.dtype) if past is None else past
    signal, taps = np.concatenate([past, x], 1), w[:, 0].T.reshape(-1, *x.shape[2:])
    y = sum((signal[:, at * dilation :][:, :steps] * tap for at, tap in enumerate(taps)), np.zeros_like(x))
    y = y if bias is None else y + bias.reshape(x.shape[2:])
    y, state = y if activation == "none" else y * _sigmoid(y), signal[:, steps:]
    return (y, state) if channels_last else (y.swapaxes(1, 2), state.swapaxes(1, 2))


@kernel("LinearAttention", domain=MICROSOFT, widen=True)
def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
    state_window: int = 0,
) -> tuple[Array, Array]:
    if state_window:
        raise NotImplementedError("state_window")
    (batch, steps, _), depth, count = q.shape, q.shape[2] // q_num_heads, max(q_num_heads, kv_num_heads)
    q = q.reshape(batch, steps, q_num_heads, depth).repeat(count // q_num_heads, 2) * (scale or depth**-0.5)
    k = k.reshape(batch, steps, k.shape[2] // depth, depth).repeat(kv_num_heads * depth // k.shape[2], 2)
    v = v.reshape(batch, steps, kv_num_heads, v.shape[2] // kv_num_heads)
    state = np.zeros((batch, kv_num_heads, depth, v.shape[3]), v.dtype) if past is None else past
    y = np.empty((batch, steps, count, v.shape[3]), v.dtype)
    for t in range(steps):
        update = v[:, t]
        if decay is not None and "gated" in update_rule:
            state = state * np.exp(decay[:, t]).reshape(batch, kv_num_heads, -1, 1)
        if beta is not None and "delta" in update_rule:
            update = (update - np.einsum("bhk,bhkv->bhv", k[:, t], state)) * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * update[:, :, None]
        y[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t], state.repeat(count // kv_num_heads, 1))
    return y.reshape(batch, steps, count * v.shape[3]), state


@kernel("LinearAttentionGate", domain=MICROSOFT, widen=True)
def linear_attention_gate(a: Array, bias: Array, scale: Array, rates: Array | None = None) -> tuple[Array, ...]:
    decay = scale * np.logaddexp(0, a + bias)
    return (decay,) if rates is None else (decay, _sigmoid(rates))


@kernel("GatedRMSNorm", domain=MICROSOFT, widen=True)
def gated_rms_norm(x: Array, scale: Array, gate: Array, *, epsilon: float = 1e-5, activation: str = "silu") -> Array:
    rows = x.reshape(-1, scale.size)
    y = (rows / np.sqrt(np.square(rows).mean(1, keepdims=True) + epsilon) * scale).reshape(x.shape)
    return np.asarray(y * _sigmoid(gate) * (1 if activation == "sigmoid" else gate))


@kernel("MRotaryEmbedding", domain=MICROSOFT, widen=True)
def multimodal_rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Array:
    pairs, axes = sum(mrope_section), np.zeros(sum(mrope_section), int)
    for axis in 1, 2:
        axes[slice(axis, 3 * mrope_section[axis], 3) if mrope_layout else slice(sum(mrope_section[:axis]), None)] = axis
    cos, sin = (table[np.moveaxis(positions[axes], 0, 2), np.arange(pairs)] * scale for table in (cos, sin))
    heads = num_heads or x.shape[-1] // (2 * pairs)
    return rotary_embedding(x, cos, sin, interleaved=interleaved, rotary_embedding_dim=2 * pairs, num_heads=heads)
