"""Generators for the operators of the com.microsoft domain."""

import ml_dtypes
import numpy as np

from tests.runtime_ref.onnx.differential import Generators, case
from tests.runtime_ref.onnx.layer_cases import convolution_operands, image, quantized, window

GENERATORS = Generators()
generator = GENERATORS.add


def microsoft(op, *inputs, **attributes):
    return case(f"com.microsoft::{op}", 1, *inputs, **attributes)


def key_mask(r, batch, queries, keys):
    ends = r.integers(1, keys + 1, batch)
    masks = [r.integers(0, 2, *shape) | (np.arange(keys) == 0) for shape in ([batch, keys], [batch, queries, keys])]
    return r.maybe(
        r.pick(ends, np.concatenate([ends, 0 * ends + (queries < keys) * (ends > 1)]), *masks).astype(np.int32)
    )


def score_attributes(r, heads):
    return {"num_heads": heads, "unidirectional": r.flag(), "scale": r.maybe(0.3), "mask_filter_value": r.maybe(-3.0)}


@generator
def self_attention(r):
    (batch, heads, steps), past = r.sizes(3), r.pick(0, 2)
    sizes = [4 * heads, 4 * heads, (4 if past else r.pick(4, 6)) * heads]
    inputs = [r.floats(batch, steps, 5), r.floats(5, sum(sizes)) / 2, r.floats(sum(sizes))]
    inputs += [key_mask(r, batch, steps, past + steps), r.floats(2, batch, heads, past, 4) if past else None]
    bias = None if past else r.maybe(r.floats(r.pick(1, batch), r.pick(1, heads), steps, steps))
    attributes = score_attributes(r, heads) | {"qkv_hidden_sizes": sizes if sizes[0] != sizes[2] else None}
    return microsoft("Attention", *inputs, bias, outputs=2 if past else 1, **attributes)


@generator
def quantized_attention(r):
    (batch, heads, steps), past = r.sizes(3), r.pick(0, 2)
    x, w = quantized(r, np.uint8, [batch, steps, 4]), quantized(r, np.uint8, [4, 12 * heads], r.pick([], [12 * heads]))
    mask, cache = key_mask(r, batch, steps, past + steps), r.floats(2, batch, heads, past, 4) if past else None
    inputs = x[0], w[0], r.floats(12 * heads), x[1] / 9, w[1], mask, r.maybe(x[2]), r.maybe(w[2]), cache
    return microsoft("QAttention", *inputs, outputs=2 if past else 1, **score_attributes(r, heads))


@generator
def multi_head_attention(r):
    (batch, heads, queries), past = r.sizes(3), r.pick(0, 2)
    attributes = score_attributes(r, heads)
    keys = queries if attributes["unidirectional"] else r.randint(1, 4)
    k, v = r.floats(2, batch, heads, keys, 4) if not past and r.random() < 0.3 else r.floats(2, batch, keys, 4 * heads)
    inputs = [r.floats(batch, queries, 4 * heads), k, v, r.maybe(r.floats(12 * heads))]
    inputs += [
        key_mask(r, batch, queries, past + keys),
        r.maybe(r.floats(r.pick(1, batch), heads, queries, past + keys)),
    ]
    inputs += list(r.floats(2, batch, heads, past, 4)) if past else []
    return microsoft("MultiHeadAttention", *inputs, outputs=r.pick(3, 4) if past else 1, **attributes)


@generator
def group_query_attention(r):
    (groups, share, steps), past, size = r.sizes(3, 1, 3), r.pick(0, 3), 16
    batch, heads, total = 1 if past and steps > 1 else r.randint(1, 2), groups * share, past + steps
    qkv = [r.floats(batch, steps, count * size) for count in (heads, groups, groups)]
    inputs = r.pick(qkv, [np.concatenate(qkv, -1), None, None])
    cache, scales, attributes = r.floats(2, batch, groups, past and r.pick(past, 8), size), [], {}
    if r.random() < 0.3:
        kind, bits = r.pick("PER_TENSOR", "PER_CHANNEL"), r.pick(4, 8)
        cache = r.codes(np.int8, *cache.shape) if bits == 8 else r.codes(np.uint8, *cache.shape[:-1], size // 2)
        scales = r.between(1, 2, 2, *([1] if kind == "PER_TENSOR" else [1, groups, 1, size])) * 2.0 ** (2 - bits)
        attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    last = (
        r.integers(steps - 1 if past else 0, total, batch, dtype=np.int32)
        if steps == 1
        else np.int32([total - 1] * batch)
    )
    rotary, causal = r.flag(), r.pick(1, 1, 0)
    inputs += [*cache, last, np.int32(total), *(r.floats(2, 12, size // 2) if rotary else [None, None])]
    inputs += [r.maybe(r.integers(0, 6, batch, steps)) if rotary else None]
    inputs += [r.maybe(r.floats(r.pick(1, batch), r.pick(1, heads), steps, total)), r.maybe(r.floats(heads)), *scales]
    attributes |= {"do_rotary": rotary, "rotary_interleaved": r.flag(), "scale": r.maybe(0.1), "softcap": r.maybe(2.0)}
    attributes |= {"causal": causal, "local_window_size": r.maybe(2) if causal else None, "smooth_softmax": r.flag()}
    attributes["qk_output"] = r.pick(0, 0, 1, 2)
    outputs = 4 if attributes["qk_output"] else 3
    return microsoft(
        "GroupQueryAttention", *inputs, num_heads=heads, kv_num_heads=groups, outputs=outputs, **attributes
    )


@generator
def microsoft_rotary(r):
    (batch, heads, steps), part = r.sizes(3), r.pick(0, 4)
    x = r.pick(r.floats(batch, heads, steps, 8), r.floats(batch, steps, heads * 8))
    ids, angles = r.pick(r.integers(0, 9, batch, steps), r.integers(0, 4, 1)), r.floats(2, 9, (part or 8) // 2)
    attributes = {"num_heads": heads if part else None, "rotary_embedding_dim": part, "scale": r.maybe(2.0)}
    return microsoft("RotaryEmbedding", x, ids, *angles, interleaved=r.flag(), **attributes)


@generator
def embedding(r):
    shape, segmented = r.sizes(2), r.flag()
    ids, segments, places = (r.integers(0, 5, *shape, dtype=np.int32) for _ in range(3))
    tables, mask = r.floats(3, 5, 8), (np.arange(shape[1]) < r.integers(0, 5, shape[0], 1)).astype(np.int32)
    inputs = ids, segments if segmented else None, *tables[:2], tables[2] if segmented else None, *r.floats(2, 8)
    return microsoft(
        "EmbedLayerNormalization", *inputs, r.maybe(mask), r.maybe(places), epsilon=r.maybe(0.1), outputs=3
    )


@generator
def skip_normalization(r):
    op, shape = r.pick("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), [*r.sizes(2), 8]
    x, skip = r.floats(*shape), r.floats(*r.pick(shape, shape[1:], [1, *shape[1:]]))
    optional = [r.maybe(r.floats(8)) for _ in range(1 if "Simplified" in op else 2)]
    return microsoft(op, x, skip, r.floats(8), *optional, epsilon=r.maybe(0.1), outputs=r.pick(1, 4))


@generator
def gelu(r):
    x = 2 * r.floats(*r.shape())
    bias = r.floats(x.shape[-1])
    return r.pick(
        microsoft("Gelu", x),
        microsoft("BiasGelu", x, bias),
        microsoft("FastGelu", x, r.maybe(bias)),
        microsoft("QuickGelu", x, alpha=r.maybe(1.1)),
    )


@generator
def fused_conv(r):
    x, w, attributes = convolution_operands(r, r.randint(1, 3))
    known = {
        "Relu": None,
        "Tanh": None,
        "Sigmoid": None,
        "LeakyRelu": [0.1],
        "Clip": [-1.0, 2.0],
        "HardSigmoid": [0.3, 0.4],
    }
    name, same = r.choice(list(known)), (attributes["auto_pad"] or "").startswith("SAME") and not attributes["strides"]
    inputs = x, w, r.maybe(r.floats(len(w))), r.floats(len(x), len(w), *x.shape[2:]) if same else None
    return microsoft("FusedConv", *inputs, activation=name, activation_params=known[name], **attributes)


@generator
def fused_product(r):
    flags, n = {"transA": r.flag(), "transB": r.flag(), "alpha": r.maybe(0.5)}, r.randint(2, 4)
    if r.flag():
        operands = r.floats(2, *[n] * r.randint(3, 4))
        return microsoft("FusedMatMul", *operands, transBatchA=r.flag(), transBatchB=r.flag(), **flags)
    known = {"Relu": "", "Softplus": "", "LeakyRelu": "alpha", "HardSigmoid": "alpha beta", "Selu": "alpha gamma"}
    name = r.choice(list(known))
    numbers = {f"activation_{key}": r.uniform(0.1, 1) for key in known[name].split()}
    return microsoft("FusedGemm", *r.floats(2, n, n), r.maybe(r.floats(n)), activation=name, **flags, **numbers)


@generator
def matmul_n_bits(r):
    n, k, bits, block = r.randint(1, 5), r.pick(16, 40, 96), r.pick(2, 4, 8), r.pick(16, 32)
    blocks = -(-k // block)
    zeros = r.pick(None, r.codes(np.uint8, n, -(-blocks * bits // 8)), r.between(0, 3, n, blocks))
    groups = r.maybe(r.integers(0, blocks, k, dtype=np.int32)) if bits == 4 and k % block == 0 else None
    if groups is not None and zeros is not None and zeros.dtype == np.uint8:
        zeros = None  # ONNX Runtime would ignore them
    inputs = r.floats(*r.shape(1, 2), k), r.codes(np.uint8, n, blocks, block * bits // 8), r.between(0, 0.02, n, blocks)
    return microsoft("MatMulNBits", *inputs, zeros, groups, r.maybe(r.floats(n)), K=k, N=n, bits=bits, block_size=block)


@generator
def gather_block_quantized(r):
    rows, blocks, bits = r.randint(1, 5), r.randint(1, 3), r.pick(2, 4, 8)
    data, zeros = r.codes(np.uint8, rows, blocks * 2 * bits), r.codes(np.uint8, rows, -(-blocks * bits // 8))
    attributes, length = {"bits": bits}, rows
    if r.flag():
        dtype, axis = r.pick(ml_dtypes.int4, ml_dtypes.uint4), r.flag()
        data, zeros = (r.integers(0, 16, rows, size).astype(dtype) for size in (16 * blocks, blocks))
        attributes, length = {"gather_axis": axis}, data.shape[axis]
    inputs = data, r.integers(-length, length + 1, *r.shape(0, 2)), r.floats(rows, blocks), r.maybe(zeros)
    return microsoft("GatherBlockQuantized", *inputs, block_size=16, **attributes)


@generator
def quantized_product(r):
    (m, k, n), bias = r.sizes(3), r.flag()
    a, b = quantized(r, np.uint8, [m, k]), quantized(r, np.uint8, [k, n], r.pick([], [n]))
    floats, integers = (r.floats(n), r.integers(-999, 999, n, dtype=np.int32)) if bias else (None, None)
    result = r.pick((), (np.float32(0.1), np.uint8(100)))
    flip_a, flip_b = r.flag(), r.flag()
    flipped = a[0].T if flip_a else a[0], *a[1:], b[0].T if flip_b else b[0], *b[1:]
    return r.pick(
        microsoft("MatMulIntegerToFloat", a[0], b[0], a[1], b[1], r.maybe(a[2]), r.maybe(b[2]), floats),
        microsoft("DynamicQuantizeMatMul", r.floats(2, m, k), *b[:2], r.maybe(b[2]), floats),
        microsoft("QGemm", *flipped, integers, *result, alpha=r.maybe(0.5), transA=flip_a, transB=flip_b),
    )


@generator
def quantized_lstm(r):
    (steps, batch, size, hidden), direction = r.sizes(4), r.pick("forward", "reverse", "bidirectional")
    d = 1 + (direction == "bidirectional")
    channels = r.pick([d], [d, 4 * hidden])
    weights = [r.codes(np.uint8, d, rows, 4 * hidden) for rows in (size, hidden)]
    optional = [r.floats(d, 8 * hidden), None, *r.floats(2, d, batch, hidden), r.floats(d, 3 * hidden)]
    parameters = [x for _ in weights for x in (r.between(0.002, 0.005, *channels), np.full(channels, 120, np.uint8))]
    inputs = r.floats(steps, batch, size), *weights, *map(r.maybe, optional), *parameters
    # A last bit in the state can move one of its codes by a step.
    return microsoft("DynamicQuantizeLSTM", *inputs, hidden_size=hidden, direction=direction, outputs=3, atol=3e-3)


@generator
def qlinear(r):
    dtype, shape = r.pick(np.uint8, np.int8), image(r, 2).shape
    x, other = quantized(r, dtype, shape), quantized(r, dtype, r.broadcastable(shape))
    y, last = (r.between(0.02, 0.05), r.codes(dtype)), r.flag()
    pooled = (np.moveaxis(x[0], 1, -1) if last else x[0], *x[1:])
    pooling = window(r, 2, dilated=False) | {"count_include_pad": r.flag(), "channels_last": last}
    probability = np.float32(1 / 256), dtype(np.iinfo(dtype).min)
    example = r.pick(
        microsoft("QLinearAdd", *x, *other, y[0], r.maybe(y[1])),
        microsoft("QLinearMul", *x, *other, *y),
        microsoft("QLinearSigmoid", *x[:2], r.maybe(x[2]), *y),
        microsoft("QLinearLeakyRelu", *x, *y, alpha=r.maybe(0.2)),
        microsoft("QLinearConcat", *y, *x, *quantized(r, dtype, shape), axis=r.axis(4)),
        microsoft("QLinearAveragePool", *pooled, *y, **pooling),
        microsoft("QLinearGlobalAveragePool", *pooled, *y, channels_last=last),
        microsoft("QLinearSoftmax", *x, *probability, axis=r.axis(4), opset=r.pick(11, 13)),
        microsoft("QuantizeLinear", r.floats(*shape), *y),
    )
    return example._replace(atol=1)  # ONNX Runtime orders the arithmetic differently by CPU, which moves ties


@generator
def microsoft_dequantize(r):
    shape = r.shape(2)
    axis = r.maybe(r.axis(len(shape)))
    operands = quantized(r, r.pick(np.uint8, np.int16), shape, [] if axis is None else [shape[axis]])
    return microsoft("DequantizeLinear", *operands, axis=axis)
