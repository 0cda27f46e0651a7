"""The attention operators, and Microsoft's fused ones, against ONNX Runtime."""

import numpy as np
from hypothesis import given

from tests.properties import gaps
from tests.properties.nodes import MICROSOFT, SEEDS, Chance, assert_node_converts


def maybe(c, *names):
    return {name for name in names if c.pick(False, True)}


def only(wanted, **arrays):
    return [array if name in wanted else None for name, array in arrays.items()]


def padding_mask(c, form, batch, queries, keys):
    ends = c.indices([batch], keys, "int32", negative=False) + 1
    if form in ("ends", "starts"):
        return ends if form == "ends" else np.concatenate([ends, ends // 2])
    mask = c.data([batch, keys] if form == "keys" else [batch, queries, keys], "bool").astype(np.int32)
    mask[..., 0] = 1
    return mask if form else None


@given(SEEDS)
def test_attention(seed):
    c = Chance(seed)
    opset, groups, share, merged = c.pick(23, 24, 25), c.between(1, 3), c.between(1, 2), c.pick(False, True)
    cache, mask_type = c.pick(None, "past", "counts" if opset > 23 else None), c.pick(None, "bool", "float32")
    mask_rank, ones = c.between(1, 4), maybe(c, 0, 1, 2)

    def operands():
        batch, queries, keys, depth, width = (
            c.size("b"),
            c.size("q"),
            c.size("k", 1, 20),
            c.size("d", 1),
            c.size("w", 1),
        )
        shapes = (groups * share, queries, depth), (groups, keys, depth), (groups, keys, width)
        qkv = [c.floats(batch, n, h * d) if merged else c.floats(batch, h, n, d) for h, n, d in shapes]
        past = c.size("past", 0) if cache == "past" else 0
        shape = [1 if i in ones else n for i, n in enumerate([batch, groups * share, queries])]
        shape = [*shape, max(past + keys - c.size("short", 0, opset > 23), 1)][-mask_rank:]
        mask = c.data(shape, "bool")
        mask = mask if mask_type == "bool" else np.where(mask, -np.inf, c.floats(*shape))
        pasts = [c.floats(batch, groups, past, n) if cache == "past" else None for n in (depth, width)]
        counts = [c.indices([batch], keys + 1, negative=False)] if cache == "counts" else []
        return *qkv, mask if mask_type else None, *pasts, *counts

    attributes = {"q_num_heads": groups * share, "kv_num_heads": groups} if merged else {}
    attributes |= {"is_causal": c.pick(0, 1), "scale": c.pick(None, 0.3), "softcap": c.pick(0.0, 1.5)}
    if opset > 24:
        attributes |= {"left_window_size": c.pick(-1, 0, 2), "right_window_size": c.pick(-1, 0, 1)}
    outputs = ["y", *(["keys", "values"] if cache == "past" else ["", ""]), "scores"]
    mode = c.between(0, 3)
    known = [gaps.BROADCAST_MASKS, gaps.EMPTY_ATTENTION, gaps.MASKED_SCORES]
    known += [gaps.ONE_CAUSAL_QUERY] * (attributes["is_causal"] and cache == "past")
    assert_node_converts(
        c, "Attention", operands, outputs, opset=opset, qk_matmul_output_mode=mode, gaps=known, **attributes
    )


@given(SEEDS)
def test_rotary_embedding(seed):
    c = Chance(seed)
    microsoft, merged, indexed, heads, half = (
        c.pick(False, True),
        c.pick(False, True),
        c.pick(False, True),
        c.between(1, 3),
        c.between(1, 3),
    )
    extra = c.pick(0, 2)

    def operands():
        batch, steps, width = c.size("b", 1), c.size("s", 1), 2 * half + extra
        x = c.floats(batch, steps, heads * width) if merged else c.floats(batch, heads, steps, width)
        tables = [c.floats(9, half) if indexed or microsoft else c.floats(batch, steps, half) for _ in range(2)]
        positions = c.indices([batch, steps], 9, negative=False) if indexed else None
        return [x, positions if indexed else [c.size("first", 0, 3)], *tables] if microsoft else [x, *tables, positions]

    attributes = {"interleaved": c.pick(0, 1), "rotary_embedding_dim": 2 * half if extra else 0, "num_heads": heads}
    assert_node_converts(c, "RotaryEmbedding", operands, opset=23, domain=MICROSOFT * microsoft, **attributes)


@given(SEEDS)
def test_linear_attention(seed):
    c = Chance(seed)
    update_rule, groups, share = c.pick("linear", "gated", "delta", "gated_delta"), c.between(1, 2), c.between(1, 2)
    flags, most = maybe(c, "past", "values", "by_key", "shared"), c.pick(3, 40)
    queries, states = (groups, groups * share) if "values" in flags else (groups * share, groups)

    def operands():
        batch, steps, depth, width = c.size("b", 1, 2), c.size("t", high=most), c.size("d", 1, 3), c.size("w", 1, 3)
        qkv = [c.floats(batch, steps, n) / 3 for n in (queries * depth, groups * depth, states * width)]
        return qkv + only(
            flags | set(update_rule.split("_")),
            past=c.floats(batch, states, depth, width),
            gated=-np.abs(c.floats(batch, steps, states * (depth if "by_key" in flags else 1))),
            delta=np.abs(c.floats(batch, steps, 1 if "shared" in flags else states)) / 2,
        )

    attributes = {"q_num_heads": queries, "kv_num_heads": groups, "v_num_heads": states * ("values" in flags)}
    assert_node_converts(
        c,
        "LinearAttention",
        operands,
        c.pick(2, 3),
        opset=29,
        update_rule=update_rule,
        scale=c.pick(0.0, 0.7),
        **attributes,
    )


def shared_attributes(c):
    return {"unidirectional": c.pick(0, 1), "scale": c.pick(None, 0.4), "mask_filter_value": c.pick(None, -2.0)}


@given(SEEDS)
def test_microsoft_attention(seed):
    c = Chance(seed)
    heads, depth, form = c.between(1, 3), c.between(1, 4), c.pick(None, "ends", "starts", "keys", "pairs")
    extra = c.pick(None, "past", "scores", "sizes")
    sizes = [heads * depth, heads * depth, heads * (depth + (extra == "sizes"))]
    weights, bias = c.floats(5, sum(sizes)), c.floats(sum(sizes))

    def operands():
        batch, steps, past = c.size("b", 1), c.size("s", 1), c.size("p", 1) if extra == "past" else 0
        rest = only({extra}, past=c.floats(2, batch, heads, past, depth), scores=c.floats(batch, heads, steps, steps))
        return c.floats(batch, steps, 5), weights, bias, padding_mask(c, form, batch, steps, past + steps), *rest

    attributes = shared_attributes(c) | {"qkv_hidden_sizes": sizes if extra == "sizes" else None, "num_heads": heads}
    assert_node_converts(c, "Attention", operands, 1 + (extra == "past"), domain=MICROSOFT, **attributes)


@given(SEEDS)
def test_multi_head_attention(seed):
    c = Chance(seed)
    heads, depth, form = c.between(1, 3), c.between(1, 4), c.pick(None, "ends", "keys", "pairs")
    flags, source = maybe(c, "bias", "scores"), c.pick("self", "past", "cross", "heads")

    def operands():
        batch, steps, past = c.size("b", 1), c.size("s", 1), c.size("p", 1) if source == "past" else 0
        keys = steps if source in ("self", "past") else c.size("k", 1)
        kv = [
            c.floats(batch, heads, keys, depth) if source == "heads" else c.floats(batch, keys, heads * depth)
            for _ in "kv"
        ]
        bias, scores = only(flags, bias=c.floats(3 * heads * depth), scores=c.floats(1, heads, steps, past + keys))
        pasts = [c.floats(batch, heads, past, depth) if past else None for _ in "kv"]
        return (
            c.floats(batch, steps, heads * depth),
            *kv,
            bias,
            padding_mask(c, form, batch, steps, past + keys),
            scores,
            *pasts,
        )

    attributes = shared_attributes(c) | {"num_heads": heads}
    assert_node_converts(
        c, "MultiHeadAttention", operands, 3 if source == "past" else 1, domain=MICROSOFT, **attributes
    )


@given(SEEDS)
def test_group_query_attention(seed):
    c = Chance(seed)
    groups, share, depth = c.between(1, 2), c.between(1, 3), 16
    flags, heads = maybe(c, "packed", "rotary", "positions", "bias", "sink", "spare"), groups * share
    flags -= {"positions"} if "rotary" not in flags else set()

    def operands():
        phase = c.size("phase", 0, 2)  # a first prompt, one token, or a later prompt
        batch, steps = 1 if phase == 2 else c.size("b", 1, 3), 1 if phase == 1 else c.size("s", 2)
        past = c.size("p", 1) if phase else 0
        total = past + steps
        last = np.int32([total - 1, *(c.between(0, total - 1) for _ in range(batch - 1) if phase == 1)])
        qkv = [c.floats(batch, steps, n * depth) for n in (heads, groups, groups)]
        return [
            *([np.concatenate(qkv, 2), None, None] if "packed" in flags else qkv),
            *(c.floats(batch, groups, total + 2 if "spare" in flags else past, depth) for _ in "kv"),
            np.resize(last, batch),
            np.int32(total),
            *(c.floats(20, depth // 2) if "rotary" in flags else None for _ in "cs"),
            *only(
                flags,
                positions=c.indices([batch, steps], 9, negative=False),
                bias=c.floats(batch, 1, steps, total),
                sink=c.floats(heads),
            ),
        ]

    attributes = {"do_rotary": int("rotary" in flags), "rotary_interleaved": c.pick(0, 1), "scale": c.pick(None, 0.1)}
    attributes |= {"softcap": c.pick(None, 2.0), "local_window_size": c.pick(-1, 1, 3), "smooth_softmax": c.pick(0, 1)}
    assert_node_converts(
        c, "GroupQueryAttention", operands, 3, domain=MICROSOFT, num_heads=heads, kv_num_heads=groups, **attributes
    )


@given(SEEDS)
def test_fused_norms(seed):
    c = Chance(seed)
    simplified, width, flags = c.pick(False, True), c.between(2, 20), maybe(c, "beta", "bias", "shared")
    affine = [c.floats(width), *only(flags, beta=c.floats(width), bias=c.floats(width))[simplified:]]

    def operands():
        x = c.floats(*c.shape(2, low=1), width)
        return x, c.floats(*x.shape["shared" in flags :]), *affine

    op_type = "SkipSimplifiedLayerNormalization" if simplified else "SkipLayerNormalization"
    assert_node_converts(c, op_type, operands, ["y", "", "", "sum"], domain=MICROSOFT, epsilon=c.pick(1e-5, 0.1))


@given(SEEDS)
def test_embed_layer_normalization(seed):
    c = Chance(seed)
    flags = maybe(c, "segments", "mask", "positions")
    tables = [c.floats(6, 8), c.floats(7, 8), *only(flags, segments=c.floats(2, 8)), c.floats(8), c.floats(8)]

    def operands():
        ids, segments, mask, positions = (c.indices(c.shape(2, low=1), n, "int32", False) for n in (6, 2, 2, 7))
        return ids, *only(flags, segments=segments), *tables, *only(flags, mask=-np.sort(-mask), positions=positions)

    assert_node_converts(c, "EmbedLayerNormalization", operands, 3, domain=MICROSOFT)


@given(SEEDS)
def test_fused_matmul(seed):
    c = Chance(seed)
    rank = c.between(2, 4)
    flags = dict.fromkeys(maybe(c, "transA", "transB", *(["transBatchA", "transBatchB"] if rank > 2 else [])), 1)

    def operand(side, *sizes):
        x = c.floats(*c.shape(rank - 2, low=1), *(c.size(n, 1) for n in sizes[:: -1 if f"trans{side}" in flags else 1]))
        return np.moveaxis(x, -2, 0).copy() if f"transBatch{side}" in flags else x

    assert_node_converts(
        c,
        "FusedMatMul",
        lambda: (operand("A", *"mk"), operand("B", *"kn")),
        domain=MICROSOFT,
        alpha=c.pick(1.0, 0.3),
        **flags,
    )
