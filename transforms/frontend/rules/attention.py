"""Converts the standard's attention operators."""

from __future__ import annotations

import math

from onnx2mnn.transforms.frontend.lib import heads
from onnx2mnn.transforms.frontend.lib.iteration import iterate
from onnx2mnn.transforms.frontend.lowering import NodeInfo, Subgraph
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.gathering import gather
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, require, require_supported
from onnx2mnn.transforms.ir.dtypes import BOOL
from onnx2mnn.transforms.ir.heads import compute_scores, default_scale, divide_by_heads, multiply_grouped


def _mask_to_bias(b: Builder, mask: Value, keys: Size, like: Value) -> Value:
    """Turn a mask into an additive bias. The keys that it leaves out at the end are masked."""
    bias = b.where(mask, b.const(0, like.dtype), -math.inf) if mask.dtype == BOOL else b.cast(mask, like.dtype)
    if not bias.rank:
        return b.unsqueeze(bias, 0)
    *outer, given = b.dims(bias)
    require(dims.low(bias.dims[-1]) <= dims.high(b.symbol(keys)), "the mask is longer than the keys")
    bias = b.concat([bias, b.fill([*outer, b.greatest(keys - given, 0)], -math.inf, like.dtype)], -1)
    return b.assume(bias, shape=(*bias.dims[:-1], b.symbol(keys)))


@rule("Attention", 23)
def attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int,
    q_num_heads: int | None,
    kv_num_heads: int | None,
    qk_matmul_output_mode: int,
    scale: float | None,
    softcap: float,
    softmax_precision: int | None,  # every float is computed as float32
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Value, Value, Value, Value]:
    require_supported("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    merged, q = q.rank == 3, heads.split_heads(b, q, q_num_heads)
    k, v = (heads.split_heads(b, x, kv_num_heads) for x in (k, v))
    queries = b.dim(q, 2)
    offset: Size = 0 if key_counts is None else heads.per_batch(b, key_counts) - queries
    if past_key is not None and past_value is not None:
        offset, k, v = b.dim(past_key, 2), b.concat([past_key, k], 2), b.concat([past_value, v], 2)
    keys = b.dim(k, 2)
    hidden = heads.mask_window(b, queries, keys, offset, left_window_size, 0 if is_causal else right_window_size)
    if key_counts is not None:
        hidden.append(b.iota(keys) >= heads.per_batch(b, key_counts))
    bias = heads.apply_masks(b, hidden, None if mask is None else _mask_to_bias(b, mask, keys, q), q)
    may_hide_all = mask is not None or key_counts is not None or left_window_size >= 0
    y, *stages = heads.attend(b, q, k, v, bias, scale=scale, softcap=softcap, may_hide_all=may_hide_all)
    return heads.merge_heads(b, y) if merged else y, k, v, stages[qk_matmul_output_mode]


@rule("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None,
    softmax_precision: int | None,
    score_mod: Subgraph | None,
    prob_mod: Subgraph | None,
) -> Value:
    def modify(x: Value, body: Subgraph | None) -> Value:
        results = [x] if body is None else body(b, x)
        require(len(results) == 1 and isinstance(results[0], Value), "a modifier must give one tensor")
        return b.assume(b.with_rank(results[0], 4), shape=x.shape)

    q, k, v = (b.with_rank(x, 4) for x in (q, k, v))
    weights = modify(b.softmax(modify(compute_scores(b, q, k, scale), score_mod)), prob_mod)
    return b.cast(multiply_grouped(b, weights, v), q.dtype)


@rule("RotaryEmbedding", 23)
def rotary_embedding(
    b: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int,
    num_heads: Size | None,
    rotary_embedding_dim: int,
) -> Value:
    if positions is not None:
        cos, sin = (gather(b, b.with_rank(table, 2), b.with_rank(positions, 2)) for table in (cos, sin))
    y = heads.split_heads(b, x, num_heads)
    y = heads.rotate(b, y, b.with_rank(cos, 3), b.with_rank(sin, 3), bool(interleaved), rotary_embedding_dim or None)
    return heads.merge_heads(b, y) if x.rank == 3 else y


@rule("LinearAttention", 27)
def linear_attention(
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
    v_num_heads: int = 0,
    scale: float,
    update_rule: str,
    chunk_size: int,  # only a hint
    node: NodeInfo,
) -> tuple[Value, Value, Value | None]:
    require_supported("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    given = decay is not None, beta is not None
    require(given == ("gated" in update_rule, "delta" in update_rule), "decay and beta do not fit the update_rule")
    count = v_num_heads or kv_num_heads
    q, k, v = (heads.split_heads(b, b.with_rank(x, 3), n) for x, n in ((q, q_num_heads), (k, kv_num_heads), (v, count)))
    if v_num_heads:
        require(q_num_heads == kv_num_heads, "with v_num_heads, queries and keys must have equally many heads")
        q, k = (b.gather(x, b.iota(count) // divide_by_heads(b, count, kv_num_heads), 1) for x in (q, k))
    q = q * (scale or default_scale(b, q))
    batch, _, steps, depth = b.dims(k)
    shape = [batch, count, depth, b.dim(v, 3)]
    gates = None if decay is None else b.exp(heads.split_heads(b, decay, count))
    rates = None if beta is None else b.unsqueeze(b.transpose(beta, (0, 2, 1)), 3)

    def step(b: Builder, t: Value, carried: list[Value]) -> tuple[None, list[Value], list[Value]]:
        def take_step(x: Value) -> Value:
            return b.unsqueeze(b.gather(x, t, 2), 2)

        state = carried[0] if gates is None else carried[0] * b.move_axis(take_step(gates), 3, 2)
        update = take_step(v) if rates is None else (take_step(v) - b.matmul(take_step(k), state)) * take_step(rates)
        state = b.assume(state + b.move_axis(take_step(k), 3, 2) * update, shape=carried[0].shape)
        y = b.flatten(multiply_grouped(b, take_step(q), state), 1)
        return None, [state], [y, state] if node.wants(2) else [y]

    start = b.fill(shape, 0, q.dtype) if past is None else b.reshape(past, shape)
    (state,), (y, *states) = iterate(b, steps, None, [start], step)
    y = b.reshape(y, [steps, batch, b.dim(q, 1) * shape[3]])
    trajectory = b.move_axis(b.reshape(states[0], [steps, *shape]), 0, 1) if states else None
    return b.cast(b.move_axis(y, 0, 1), q.dtype), state, trajectory
