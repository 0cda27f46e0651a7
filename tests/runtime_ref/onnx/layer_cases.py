"""Generators for the layers of neural networks."""

import math

import numpy as np

from tests.runtime_ref.onnx.differential import Generators, case

GENERATORS = Generators()
generator = GENERATORS.add


def window(r, rank, dilated=True):
    """The attributes of a sliding window, which fits an axis of 5."""
    kernel, auto_pad = r.sizes(rank, 1, 3), r.pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    same = auto_pad not in (None, "VALID")
    return {
        "kernel_shape": kernel,
        "strides": r.maybe([r.randint(1, size if same else 3) for size in kernel]),
        "dilations": r.maybe(r.sizes(rank, 1, 2)) if dilated and not same else None,
        "auto_pad": auto_pad,
        "pads": None if auto_pad else r.maybe([r.randrange(size) for size in kernel * 2]),
    }


def image(r, rank, channels=None):
    return r.floats(r.randint(1, 2), channels or r.randint(1, 3), *r.sizes(rank, 5, 8))


def convolution_operands(r, rank):
    attributes, (group, inputs, outputs) = window(r, rank), r.sizes(3, 1, 3)
    w = r.floats(group * outputs, inputs, *attributes["kernel_shape"])
    return image(r, rank, group * inputs), w, attributes | {"group": group}


@generator
def conv(r):
    x, w, attributes = convolution_operands(r, r.randint(1, 3))
    return case("Conv", r.opset("Conv"), x, w, r.maybe(r.floats(len(w))), **attributes)


@generator
def conv_transpose(r):
    rank = r.randint(1, 3)
    _, w, attributes = convolution_operands(r, rank)
    x, strides = image(r, rank, len(w)), attributes["strides"] or [1] * rank
    if r.flag():
        attributes["output_padding"] = [r.randrange(stride) for stride in strides]
    elif r.flag():
        attributes["output_shape"] = [size * stride - r.flag() for size, stride in zip(x.shape[2:], strides)]
    bias = r.maybe(r.floats(w.shape[1] * attributes["group"]))
    return case("ConvTranspose", r.opset("ConvTranspose"), x, w, bias, **attributes)


def positions(sizes, attributes):
    rank = len(sizes)
    pads, strides = attributes["pads"] or [0] * 2 * rank, attributes["strides"] or [1] * rank
    axes = enumerate(zip(sizes, attributes["kernel_shape"], attributes["dilations"] or [1] * rank))
    return [(size + sum(pads[i::rank]) - (k - 1) * dilation - 1) // strides[i] + 1 for i, (size, k, dilation) in axes]


@generator
def deform_conv(r):
    x, w, attributes = convolution_operands(r, 2)
    groups, counts = r.pick(1, x.shape[1]), positions(x.shape[2:], attributes)
    taps = groups * w[0, 0].size
    offset, mask = 2 * r.floats(len(x), 2 * taps, *counts), r.maybe(r.floats(len(x), taps, *counts))
    bias = r.maybe(r.floats(len(w)))
    return case("DeformConv", r.opset("DeformConv"), x, w, offset, bias, mask, offset_group=groups, **attributes)


@generator
def col2im(r):
    sizes = r.sizes(r.randint(2, 3), 5, 7)
    attributes = window(r, len(sizes))
    if len(sizes) > 2:
        attributes["dilations"] = None  # ONNX Runtime is wrong on these
    x = r.floats(2, 2 * math.prod(attributes["kernel_shape"]), math.prod(positions(sizes, attributes)))
    return case("Col2Im", 18, x, sizes, attributes["kernel_shape"], **attributes)


@generator
def pool(r):
    op, rank = r.pick("MaxPool", "AveragePool", "LpPool"), r.randint(1, 3)
    opset, attributes = r.opset(op), window(r, rank)
    outputs = r.randint(1, 2) if op == "MaxPool" and opset > 7 else 1
    flags = {name: r.flag() for name in ("ceil_mode", "count_include_pad", "storage_order")}
    if attributes["dilations"] and flags["count_include_pad"]:
        flags["ceil_mode"] = 0  # here the standard's tests and ONNX Runtime disagree
    return case(op, opset, np.rint(3 * image(r, rank)), p=r.randint(1, 3), outputs=outputs, **flags, **attributes)


@generator
def global_pool(r):
    op = r.pick("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")
    return case(op, r.opset(op), image(r, r.randint(1, 3)), p=r.randint(1, 3))


@generator
def unpool(r):
    x = image(r, r.randint(1, 3))
    indices, twos = r.numpy.permutation(x.size).reshape(x.shape), [2] * (x.ndim - 2)
    shape = r.maybe([*x.shape[:2], *(2 * size + r.flag() for size in x.shape[2:])])
    return case("MaxUnpool", r.opset("MaxUnpool"), x, indices, shape, kernel_shape=twos, strides=twos)


@generator
def batch_normalization(r):
    x, opset = image(r, r.randint(0, 3)), r.opset("BatchNormalization")
    spatial, training = opset > 8 or r.flag(), opset >= 14 and x.ndim > 2 and r.flag()
    parameters = r.between(0.5, 2, 4, *(x.shape[1:2] if spatial else x.shape[1:]))
    attributes = {"spatial": spatial, "training_mode": training, "epsilon": r.maybe(0.1), "momentum": r.maybe(0.7)}
    return case("BatchNormalization", opset, x, *parameters, outputs=3 if training else 1, **attributes)


@generator
def normalization(r):
    x, epsilon = image(r, 2, 4), r.maybe(0.1)
    axis = r.axis(x.ndim)
    trailing = r.floats(2, *x.shape[axis:])
    return r.pick(
        case("InstanceNormalization", r.opset("InstanceNormalization"), x, *r.floats(2, 4), epsilon=epsilon),
        case("GroupNormalization", 21, x, *r.floats(2, 4), num_groups=r.pick(1, 2, 4), epsilon=epsilon),
        case("LayerNormalization", 17, x, *trailing[: r.randint(1, 2)], axis=axis, epsilon=epsilon, outputs=3),
        case("RMSNormalization", 23, x, trailing[0], axis=axis, epsilon=epsilon),
        case("SimplifiedLayerNormalization", 17, x, trailing[0], axis=axis, epsilon=epsilon, outputs=2),
        case("MeanVarianceNormalization", r.opset("MeanVarianceNormalization"), x, axes=r.maybe([1, 2])),
        case("LpNormalization", r.opset("LpNormalization"), x, axis=axis, p=r.randint(1, 2)),
        case("LRN", r.opset("LRN"), x, size=r.pick(1, 3, 5, 11), alpha=0.5, beta=r.maybe(0.6), bias=r.maybe(2.0)),
    )


@generator
def resize(r):
    x, opset, mode = image(r, 2), r.opset("Resize", 11), r.pick("nearest", "linear", "cubic")
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    transform = r.choice(transforms + ["half_pixel_symmetric"] * (opset > 18) + ["tf_half_pixel_for_nn"] * (opset < 13))
    axes = r.maybe(r.pick([2, 3], [-1, -2])) if opset >= 18 else None
    skip, nothing = 2 if axes else 0, np.float32([]) if opset < 13 else None
    roi = np.float32([[0, 0, *r.between(-0.2, 0.4, 2)][skip:], [1, 1, *r.between(0.6, 1.2, 2)][skip:]]).ravel()
    scales = np.float32([1, 1, *r.choices([0.4, 0.5, 0.7, 1.5, 2, 2.3, 3], k=2)][skip:])
    sizes = r.sample([1, 2, 3, 4, 9, 10, 11, 14], 2)  # never the input's: ONNX Runtime would ignore the roi
    target = r.pick((scales, None), (nothing, [*x.shape[:2], *sizes][skip:]))
    fitted = axes == [2, 3] and target[1] and transform != "tf_crop_and_resize"
    antialias = opset >= 18 and mode != "nearest" and r.flag()
    return case(
        "Resize",
        opset,
        x,
        roi if transform == "tf_crop_and_resize" else nothing,
        *target,
        mode=mode,
        axes=axes,
        antialias=antialias,
        coordinate_transformation_mode=transform,
        nearest_mode=r.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        cubic_coeff_a=r.maybe(-0.5),
        exclude_outside=(mode == "cubic" or antialias) and r.flag(),
        extrapolation_value=r.maybe(7.0),
        keep_aspect_ratio_policy=r.pick("stretch", "not_larger", "not_smaller") if fitted else None,
    )


@generator
def old_resize(r):
    opset, mode = r.pick(7, 9, 10), r.pick("nearest", "linear")
    scales = np.float32([1, 1, *r.choices([1, 1.5, 2, 2.3, 3] + [0.4, 0.5, 0.7] * (opset == 10), k=2)])
    example = case("Upsample", min(opset, 9), image(r, 2), scales, mode=mode)
    return example._replace(op="Resize", opset=10) if opset == 10 else example


@generator
def grid_sample(r):
    opset, mode = r.opset("GridSample"), r.pick("linear", "nearest", "cubic")
    x = image(r, r.randint(2, 3) if opset >= 20 and mode != "cubic" else 2)
    grid = r.between(-2.5, 2.5, len(x), *r.sizes(x.ndim - 2), x.ndim - 2)
    mode = f"bi{mode}" if opset < 20 and mode != "nearest" else mode
    padding = r.pick("zeros", "border", "reflection")
    return case("GridSample", opset, x, grid, mode=mode, padding_mode=padding, align_corners=r.flag())


@generator
def affine_grid(r):
    rank = r.randint(2, 3)
    return case("AffineGrid", 20, r.floats(2, rank, rank + 1), [2, 3, *r.sizes(rank, 2, 5)], align_corners=r.flag())


@generator
def regions(r):
    x, count, scale = image(r, 2), r.randint(1, 4), r.pick(1.0, 0.5)
    corners, batch = r.between(-2, 6, count, 2), r.integers(0, len(x), count)
    boxes = np.hstack([corners, corners + r.between(0.2, 8, count, 2)])
    if r.random() < 0.3:
        rois = np.hstack([batch[:, None], boxes], dtype=np.float32)
        return case("MaxRoiPool", r.opset("MaxRoiPool"), x, rois, pooled_shape=r.sizes(2), spatial_scale=scale)
    attributes = {"output_height": r.randint(1, 3), "output_width": r.randint(1, 3), "sampling_ratio": r.randint(0, 2)}
    attributes |= {"mode": r.pick("avg", "max"), "coordinate_transformation_mode": r.maybe("output_half_pixel")}
    return case("RoiAlign", r.opset("RoiAlign"), x, boxes, batch, spatial_scale=scale, **attributes)


@generator
def suppression(r):
    batch, classes, count = *r.sizes(2, 1, 2), r.randint(1, 20)
    boxes, scores = r.between(0, 1, batch, count, 4), r.between(0, 1, batch, classes, count).round(1)
    thresholds = r.maybe(r.between(0, 0.6, 1)), r.maybe(np.float32([0.3]))
    return case(
        "NonMaxSuppression", r.pick(10, 11), boxes, scores, r.sizes(1, 0, 9), *thresholds, center_point_box=r.flag()
    )


@generator
def recurrent(r):
    op, gates, functions = r.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    (steps, batch, size, hidden), direction = r.sizes(4), r.pick("forward", "reverse", "bidirectional")
    d = 1 + (direction == "bidirectional")
    inputs = [
        r.floats(steps, batch, size),
        r.floats(d, gates * hidden, size) / 2,
        r.floats(d, gates * hidden, hidden) / 2,
    ]
    optional = [
        r.floats(d, 2 * gates * hidden),
        r.integers(0, steps + 1, batch, dtype=np.int32),
        r.floats(d, batch, hidden),
    ]
    optional += [r.floats(d, batch, hidden), r.floats(d, 3 * hidden)] * (op == "LSTM")
    known = "Relu Tanh Sigmoid Affine LeakyRelu ThresholdedRelu ScaledTanh HardSigmoid Elu Softsign Softplus"
    names = r.maybe([r.word(known) for _ in range(d * functions)])
    attributes = {"activations": names, "clip": r.maybe(0.8), "input_forget": r.flag(), "linear_before_reset": r.flag()}
    attributes |= {f"activation_{name}": names and r.between(0.2, 1, len(names)).tolist() for name in ("alpha", "beta")}
    inputs += map(r.maybe, optional)
    return case(
        op, r.opset(op), *inputs, hidden_size=hidden, direction=direction, outputs=2 + (op == "LSTM"), **attributes
    )


@generator
def attention(r):
    opset, (batch, groups, share, queries, keys), size = r.opset("Attention"), r.sizes(5, 1, 3), 4
    q, k, v = r.floats(batch, groups * share, queries, size), *r.floats(2, batch, groups, keys, size)
    attributes = {"is_causal": r.flag(), "scale": r.maybe(0.3), "softcap": r.maybe(1.5)}
    if r.flag():
        q, k, v = (x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in (q, k, v))
        attributes |= {"q_num_heads": groups * share, "kv_num_heads": groups}
    past = r.pick(0, 2) * (queries > 1 or keys == 1)  # with a past, ONNX Runtime lets a lone query see every key
    cache = r.floats(2, batch, groups, past, size) if past else (None, None)
    mask = r.maybe(r.tensor([*r.broadcastable([batch, groups * share]), queries, past + keys], "f4 ?"))
    counts = r.maybe(r.integers(1, keys + 1, batch)) if opset > 23 and not past else None
    return case("Attention", opset, q, k, v, mask, *cache, counts, outputs=3 if past else 1, **attributes)


@generator
def rotary(r):
    (batch, heads, steps), part, places = r.sizes(3), r.pick(0, 4), r.flag()
    x = r.pick(r.floats(batch, heads, steps, 8), r.floats(batch, steps, heads * 8))
    angles = r.floats(2, *([9] if places else [batch, steps]), (part or 8) // 2)
    ids = r.integers(0, 9, batch, steps) if places else None
    return case(
        "RotaryEmbedding", 23, x, *angles, ids, interleaved=r.flag(), num_heads=heads, rotary_embedding_dim=part
    )


@generator
def quantize(r):
    op, shape = r.pick("QuantizeLinear", "DequantizeLinear"), r.shape(2)
    opset, axis = r.opset(op), r.axis(len(shape))
    dtype = r.choice([np.uint8, np.int8] + [np.int16, np.uint16] * (opset >= 21))
    blocked = [-(-size // 2) if i == axis % len(shape) else size for i, size in enumerate(shape)]
    sizes, block = r.choice([([], None), ([shape[axis]], None), (blocked, 2)][: 1 + (opset >= 13) + (opset >= 21)])
    x = r.codes(dtype, *shape) if op == "DequantizeLinear" else np.rint(r.floats(*shape) * 200) / 4
    scale = r.pick(r.between(0.1, 1, *sizes), np.full(sizes, 0.5, np.float32))
    return case(op, opset, x, scale, r.maybe(r.codes(dtype, *sizes)), axis=axis, block_size=block)


@generator
def dynamic_quantize(r):
    return case("DynamicQuantizeLinear", 11, r.floats(*r.shape()) * r.pick(0, 1, 1, 50) + r.pick(0, 5, -5), outputs=3)


def quantized(r, dtype, shape, channels=()):
    """A tensor, its scale and its zero point."""
    return r.codes(dtype, *shape), r.between(0.01, 0.03, *channels), r.codes(dtype, *channels)


@generator
def integer_product(r):
    (m, k, n), batch = r.sizes(3), r.shape(0, 2)
    a, b = quantized(r, np.uint8, [*batch, m, k]), quantized(r, np.uint8, [k, n], r.pick([], [n]))
    return r.pick(
        case("MatMulInteger", 10, a[0], b[0], r.maybe(a[2]), r.maybe(b[2])),
        case("QLinearMatMul", r.opset("QLinearMatMul"), *a, *b, np.float32(0.1), np.uint8(120)),
    )


@generator
def integer_conv(r):
    x, w, attributes = convolution_operands(r, r.randint(1, 3))
    x, (w, _, zero) = quantized(r, np.uint8, x.shape), quantized(r, np.uint8, w.shape)
    scale, bias = r.between(0.01, 0.03, *r.pick([], [len(w)])), r.maybe(r.integers(-999, 999, len(w), dtype=np.int32))
    return r.pick(
        case("ConvInteger", 10, x[0], w, r.maybe(x[2]), r.maybe(zero), **attributes),
        case("QLinearConv", 10, *x, w, scale, zero, np.float32(0.3), np.uint8(120), bias, **attributes),
    )
