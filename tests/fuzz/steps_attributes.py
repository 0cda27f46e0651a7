"""Steps that sweep the attributes which the other steps leave at their defaults."""

import numpy as np

from tests.fuzz.growing import eighths, normal, step
from tests.fuzz.steps_images import groups_of, image
from tests.fuzz.tensors import require

AUTO_PADS = "SAME_UPPER", "SAME_LOWER", "VALID"
ACTIVATIONS = {
    "Elu": ["alpha"],
    "Celu": ["alpha"],
    "Selu": ["alpha", "gamma"],
    "LeakyRelu": ["alpha"],
    "HardSigmoid": ["alpha", "beta"],
    "ThresholdedRelu": ["alpha"],
    "Shrink": ["bias", "lambd"],
}


def _per_axis(g, x, *options):
    return [g.pick(*options) for _ in x.dims[2:]]


def _fits(x, kernel, dilations):
    return all(min(sizes) > (size - 1) * gap for sizes, size, gap in zip(x.dims[2:], kernel, dilations))


@step(2)
def padded_convolution(g):
    """Automatic padding, also with a stride that is longer than the kernel."""
    x, auto_pad = image(g), g.pick(*AUTO_PADS)
    kernel, strides = _per_axis(g, x, 1, 2, 3, 4), _per_axis(g, x, 1, 2, 3, 5)
    dilations = _per_axis(g, x, 1, 2, 3) if auto_pad == "VALID" else None  # ONNX Runtime takes none with the others
    require(auto_pad != "VALID" or _fits(x, kernel, dilations))
    groups, filters = groups_of(g, x.length(1))
    weight = g.weight(groups * filters, x.length(1) // groups, *kernel)
    return g.op("Conv", x, weight, group=groups, auto_pad=auto_pad, strides=strides, dilations=dilations)


@step(2)
def padded_transposed_convolution(g):
    x, how = image(g), g.pick(*AUTO_PADS, "output_shape", "dilations")
    kernel, strides = _per_axis(g, x, 1, 2, 3, 4), _per_axis(g, x, 1, 2, 3)
    if how.startswith("SAME") and g.chance(0.9):  # else ONNX Runtime's result is shorter than the standard's
        strides = list(map(min, strides, kernel))
    attributes = {"auto_pad": how, "dilations": _per_axis(g, x, 1, 1, 2)}
    if how == "dilations":
        attributes = {how: _per_axis(g, x, 1, 2, 3), "output_padding": [g.between(0, n - 1) for n in strides]}
    elif how == "output_shape":
        full = [(x.length(axis) - 1) * stride + size for axis, stride, size in zip(range(2, 5), strides, kernel)]
        attributes = {how: [max(length - g.between(0, 2), 1) for length in full]}
    groups, filters = groups_of(g, x.length(1))
    return g.op(
        "ConvTranspose", x, g.weight(x.length(1), filters, *kernel), group=groups, strides=strides, **attributes
    )


@step(3)
def unusual_pool(g):
    x, kind = image(g, (3, 4, 4, 5)), g.pick("MaxPool", "AveragePool", "LpPool")
    window = {"kernel_shape": _per_axis(g, x, 1, 2, 3), "strides": _per_axis(g, x, 1, 2, 3, 4)}
    dilations = _per_axis(g, x, 1, 2)
    if g.chance():
        window["auto_pad"] = g.pick(*AUTO_PADS)
        if window["auto_pad"] != "VALID":  # ONNX Runtime would pad by less than nothing
            window["strides"] = list(map(min, window["strides"], window["kernel_shape"]))
        require(window["auto_pad"] != "VALID" or _fits(x, window["kernel_shape"], [1] * 3))
    else:
        require(_fits(x, window["kernel_shape"], dilations))
        pads = [g.between(0, size - 1) for size in window["kernel_shape"] * 2]
        window |= {"dilations": dilations, "ceil_mode": g.pick(0, 1), "pads": g.pick(None, pads)}
    if kind == "LpPool":
        return g.op(kind, x, p=g.pick(1, 2, 3), **window)
    if kind == "AveragePool":
        overhangs = window.get("ceil_mode") and max(dilations) > 1  # there ONNX Runtime departs from the standard
        return g.op(kind, x, count_include_pad=0 if overhangs else g.pick(0, 1), **window)
    if x.exact and g.chance(0.3):
        return g.op(kind, x, storage_order=g.pick(0, 1), outputs=2, **window)
    return g.op(kind, x, **window)


@step(4)
def unusual_resize(g):
    x, mode = image(g, [4]), g.pick("nearest", "nearest", "linear", "linear", "cubic")
    how = g.pick("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "crop")
    attributes, region = {"mode": mode, "coordinate_transformation_mode": how, "axes": [2, 3]}, None
    if how == "crop":  # no sample falls on the edge past which it counts as outside
        region = [g.pick(0.0625, 0.25, -0.3) for _ in range(2)] + [g.pick(0.75, 0.9375, 1.37) for _ in range(2)]
        attributes |= {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": g.pick(0.0, 9.0)}
    if mode == "nearest":
        attributes["nearest_mode"] = g.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    elif mode == "cubic":
        attributes |= {"cubic_coeff_a": g.pick(-0.75, -0.5), "exclude_outside": g.pick(0, 1)}
    if mode != "nearest" and how != "crop" and g.chance(0.2):
        attributes["antialias"] = 1
    if g.chance():
        y = g.op("Resize", x, region, [g.pick(0.5, 0.75, 1.5, 2.0, 2.5) for _ in range(2)], **attributes)
    else:
        sizes = g.operand([2], lambda shape: g.numbers.integers(1, 10, shape), constant=0.7)
        policy = g.pick(None, None, None, "not_larger", "not_smaller")
        y = g.op("Resize", x, region, None, sizes, keep_aspect_ratio_policy=policy, **attributes)
    # ONNX Runtime copies an axis that keeps its size, even if the scale or the region moves the samples.
    require(y.filled and all(m != n for old, new in zip(x.dims[2:], y.dims[2:]) for m, n in zip(old, new)))
    return y


@step(1)
def cropping_pad(g):
    """Pad one end of an axis and cut the other, in any mode."""
    x, mode = g.take(ranks=range(1, 5), filled=True), g.pick("constant", "edge", "reflect", "wrap")
    axis = g.axis(x)
    require(min(x.dims[axis]) > 2)
    return g.op("Pad", x, g.shuffled([-1, g.between(0, min(x.dims[axis]) - 2)]), None, [axis], mode=mode)


@step(2)
def reduction_without_axes(g):
    kind = g.pick("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    x = g.take(filled=kind == "LogSumExp")
    axes = g.pick(None, np.int64([]))
    return g.op("Reduce" + kind, x, axes, keepdims=g.pick(0, 1), noop_with_empty_axes=g.pick(0, 1, 1))


@step(2)
def tuned_activation(g):
    kind = g.pick(*ACTIVATIONS, "Gelu")
    x = g.take(exact=kind in ("ThresholdedRelu", "Shrink"))
    if kind == "Gelu":
        return g.op(kind, x, approximate="tanh")
    return g.op(kind, x, **{name: g.pick(0.25, 0.5, 1.5, 2.0) for name in ACTIVATIONS[kind]})


@step(1)
def general_product(g):
    x, flips = g.take(ranks=[2]), (g.pick(0, 1), g.pick(0, 1))
    rows, inner = x.dims[:: 1 - 2 * flips[0]]
    columns = g.size()
    weight = g.weight(*[inner, columns][:: 1 - 2 * flips[1]])
    bias = g.weight(*g.pick([], [1], [columns], [rows, 1], [rows, columns]))
    scales = {"alpha": g.pick(1.0, -2.0, 0.5), "beta": g.pick(1.0, 0.0, -0.5)}
    return g.op("Gemm", x, weight, bias, transA=flips[0], transB=flips[1], **scales)


@step(2)
def unusual_normalization(g):
    x, kind = image(g), g.pick("Group", "Lp", "LRN", "Layer")
    channels = x.length(1)
    if kind == "Group":  # ONNX Runtime takes the variance in one pass, which fails far from 0
        require(all(np.abs(array).max() < 8 for array in x.arrays))
        groups = g.pick(*[n for n in (1, 2, 4, channels) if not channels % n])
        scale, bias = g.weight(channels), g.weight(channels)
        return g.op("GroupNormalization", x, scale, bias, num_groups=groups, epsilon=g.pick(None, 0.25))
    if kind == "Lp":
        return g.op("LpNormalization", x, axis=g.axis(x), p=g.pick(1, 2))
    if kind == "LRN":
        require(x.rank == 4)
        return g.op(
            kind, x, size=g.pick(1, 3, 5), alpha=g.pick(1e-4, 0.5), beta=g.pick(0.75, 0.5), bias=g.pick(1.0, 2.0)
        )
    scale = g.data([x.dims[-1]], style=g.pick(eighths, normal))
    return g.op("LayerNormalization", x, scale, axis=g.between(-x.rank, -1), epsilon=g.pick(1e-3, 0.25))
