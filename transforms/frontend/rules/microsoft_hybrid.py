"""Converts the com.microsoft operators of hybrid language models, such as LFM2 and Qwen3.5."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import MICROSOFT, rule
from onnx2mnn.transforms.frontend.rules.activations import softplus
from onnx2mnn.transforms.frontend.rules.attention import linear_attention, rotary_embedding
from onnx2mnn.transforms.frontend.rules.convolution import causal_conv
from onnx2mnn.transforms.frontend.rules.gathering import gather
from onnx2mnn.transforms.ir import Builder, Value, require, require_supported
from onnx2mnn.transforms.ir.dtypes import FLOAT32
from onnx2mnn.transforms.ir.heads import divide_by_heads


@rule("CausalConvWithState", domain=MICROSOFT, limits="one dimension, and no state_window", overridable=True)
def microsoft_causal_conv(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
    channels_last: int = 0,
) -> tuple[Value, Value]:
    require_supported("ndim", ndim, (1,))
    require_supported("state_window", state_window, (0,))
    if not channels_last:
        return causal_conv(b, x, w, bias, past, activation=activation, dilation=dilation)
    signal, before = (None if z is None else b.move_axis(b.flatten(z, 1, 2), 1, 2) for z in (x, past))
    assert signal is not None
    results = causal_conv(b, signal, w, bias, before, activation=activation, dilation=dilation)
    y, state = (b.reshape(b.move_axis(z, 1, 2), [b.dim(z, 0), b.dim(z, 2), *b.dims(x)[2:]]) for z in results)
    return y, state


@rule("LinearAttention", domain=MICROSOFT, limits="no state_window", overridable=True)
def microsoft_linear_attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
    state_window: int = 0,
    node: NodeInfo,
) -> tuple[Value, Value]:
    """Unlike in the standard's operator, a head of queries or of keys may serve a run of the values' heads."""
    require_supported("state_window", state_window, (0,))
    require(min(q_num_heads, kv_num_heads) > 0, "the numbers of heads must be positive")
    q, k = b.with_rank(q, 3), b.with_rank(k, 3)
    depth, count = divide_by_heads(b, b.dim(q, 2), q_num_heads), max(q_num_heads, kv_num_heads)

    def repeat_heads(x: Value, wanted: int) -> Value:
        batch, steps, width = b.dims(x)
        heads = divide_by_heads(b, width, depth)
        if isinstance(heads, int) and heads == wanted:
            return x
        chosen = b.iota(wanted) // divide_by_heads(b, wanted, heads)
        return b.flatten(b.gather(b.reshape(x, [batch, steps, heads, depth]), chosen, 2), 1, 2)

    operands = repeat_heads(q, count), repeat_heads(k, kv_num_heads), v, past, decay, beta
    return linear_attention(
        b,
        *operands,
        q_num_heads=count,
        kv_num_heads=kv_num_heads,
        scale=scale,
        update_rule=update_rule,
        chunk_size=chunk_size,
        node=node,
    )[:2]


@rule("LinearAttentionGate", domain=MICROSOFT, overridable=True)
def linear_attention_gate(
    b: Builder, a: Value, bias: Value, scale: Value, rates: Value | None = None
) -> tuple[Value, Value | None]:
    decay = softplus(b, b.cast(a, FLOAT32) + bias) * scale
    return b.cast(decay, a.dtype), None if rates is None else b.sigmoid(rates)


@rule("GatedRMSNorm", domain=MICROSOFT, overridable=True)
def gated_rms_norm(
    b: Builder, x: Value, scale: Value, gate: Value, *, epsilon: float = 1e-5, activation: str = "silu"
) -> Value:
    require_supported("activation", activation, ("silu", "swish", "sigmoid"))
    *outer, width = b.dims(x)
    size = b.dim(b.with_rank(scale, 1), 0)
    heads = b.reshape(x, [*outer, divide_by_heads(b, width, size), size])
    y = b.reshape(b.layer_norm(heads, 1, epsilon, rms=True) * b.cast(scale, x.dtype), [*outer, width])
    return y * (b.sigmoid(gate) if activation == "sigmoid" else gate * b.sigmoid(gate))


@rule("MRotaryEmbedding", domain=MICROSOFT, overridable=True)
def multimodal_rotary_embedding(
    b: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,  # it only relaxes a check on the sizes
    scale: float = 1.0,
) -> Value:
    """Each pair takes its angle from one of three positions: the time, the row or the column."""
    require_supported("mrope_layout", mrope_layout, (0, 1))
    cos, sin, positions = b.with_rank(cos, 2), b.with_rank(sin, 2), b.with_rank(positions, 3)
    pairs = rotary_embedding_dim // 2 or cos.length(1)
    fits = len(mrope_section) == 3 and min(mrope_section) >= 0 and sum(mrope_section) == pairs > 0
    require(fits, "mrope_section must be three sizes that add up to half the rotated size")
    axes = np.repeat(range(3), mrope_section)
    if mrope_layout:
        turn, axes = np.divmod(np.arange(pairs), 3)
        axes = np.where(turn < np.take(mrope_section, axes), axes, 0)

    def look_up(table: Value) -> Value:
        time, row, column = (b.take(gather(b, table, b.gather(positions, axis)), 2, 0, pairs) for axis in range(3))
        return b.where(b.const(axes == 1), row, b.where(b.const(axes == 2), column, time)) * scale

    count = num_heads or b.dim(x, -1) // (2 * pairs)
    return rotary_embedding(
        b, x, look_up(cos), look_up(sin), interleaved=interleaved, num_heads=count, rotary_embedding_dim=2 * pairs
    )
