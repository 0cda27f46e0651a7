"""Convolutions and pools with random geometry."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.properties import gaps
from tests.properties.images import check, flags, ints, noise, one_of

AUTO_PADS = "NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


def geometry(draw, ranks=(1, 2, 2, 3, 4), auto_pads=AUTO_PADS, dilated=True):
    """A window's attributes, and two sets of spatial sizes that it fits."""
    rank, auto_pad = draw(one_of(*ranks)), draw(one_of(*auto_pads))
    most = draw(one_of(3, 3, 7)) if rank < 3 else 2
    kernel = draw(ints(rank, 1, most) | st.just([most] * rank))
    dilations = draw(st.none() | ints(rank, 1, 3)) if dilated else None
    window = {"kernel_shape": kernel, "strides": draw(st.none() | ints(rank, 1, 3)), "dilations": dilations}
    if auto_pad == "NOTSET":
        window["pads"] = draw(st.none() | st.tuples(*(st.integers(0, k - 1) for k in kernel * 2)))
    window["auto_pad"] = auto_pad
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilations or [1] * rank)]
    return window, [np.add(reach, draw(ints(rank, 0, most**2))).tolist() for _ in range(2)]


def gaps_for(window):
    return [gaps.SAME_PADDING] * window["auto_pad"].startswith("SAME")


@given(st.data())
def test_conv(data):
    draw = data.draw
    window, images = geometry(draw)
    group, inputs, outputs = draw(one_of(1, 1, 2, 9)), draw(one_of(1, 1, 3, 8)), draw(one_of(1, 1, 2, 9))
    w, bias = noise(group * outputs, inputs, *window["kernel_shape"]), draw(one_of(None, noise(group * outputs)))
    runs = [(noise(draw(one_of(1, 2, 3, 0)), group * inputs, *sizes), w, bias) for sizes in images]
    if window.get("pads") and draw(flags):
        window["pads"] = draw(ints(len(window["pads"]), 0, 5))
    window["kernel_shape"] = draw(one_of(None, window["kernel_shape"]))
    check(draw, "Conv", draw(one_of(7, 11, 22)), runs, gaps=gaps_for(window), group=group, **window)


@given(st.data())
def test_conv_transpose(data):
    draw = data.draw
    window, images = geometry(draw, ranks=(1, 1, 2, 2, 2, 3))
    group, inputs, outputs = draw(one_of(1, 1, 2, 9)), draw(one_of(1, 1, 3, 16)), draw(one_of(1, 1, 2, 16))
    w, bias = noise(group * inputs, outputs, *window["kernel_shape"]), draw(one_of(None, noise(group * outputs)))
    runs = [(noise(draw(one_of(1, 2, 3, 0)), group * inputs, *sizes), w, bias) for sizes in images]
    strides, known = window["strides"] or [1] * len(images[0]), gaps_for(window)
    window["output_padding"] = draw(st.none() | st.tuples(*(st.integers(0, stride - 1) for stride in strides)))
    if draw(one_of(False, False, True)):
        window["output_shape"] = np.multiply(images[0], strides).tolist()
        known.append(gaps.TRANSPOSED_OUTPUT_SHAPE)
    window["kernel_shape"] = draw(one_of(None, window["kernel_shape"]))
    check(draw, "ConvTranspose", draw(one_of(11, 22)), runs, gaps=known, group=group, **window)


@given(st.data())
def test_causal_conv(data):
    draw = data.draw
    channels, kernel, dilation = draw(one_of(1, 3, 9)), draw(st.integers(1, 4)), draw(st.integers(1, 3))
    bias, past = draw(one_of(None, noise(channels))), draw(one_of(None, noise(2, channels, (kernel - 1) * dilation)))
    runs = [(noise(2, channels, length), noise(channels, 1, kernel), bias, past) for length in draw(ints(2, 0, 6))]
    check(
        draw,
        "CausalConvWithState",
        29,
        runs,
        2,
        [gaps.OPSET_29],
        dilation=dilation,
        activation=draw(one_of("none", "silu")),
    )


def counts_of(window, sizes):
    rank = len(sizes)
    pads, ones = window.get("pads") or [0] * 2 * rank, [1] * rank
    axes = zip(sizes, pads, pads[rank:], window["kernel_shape"], window["dilations"] or ones, window["strides"] or ones)
    return [(size + before + after - (k - 1) * d - 1) // stride + 1 for size, before, after, k, d, stride in axes]


@given(st.data())
def test_col2im(data):
    draw = data.draw
    window, images = geometry(draw, auto_pads=["NOTSET"])
    known = [gaps.OTHER_COL2IM_RANKS] * (len(images[0]) != 2)
    kernel, channels = window["kernel_shape"], draw(st.integers(1, 3))
    columns = [noise(2, channels * math.prod(kernel), math.prod(counts_of(window, sizes))) for sizes in images]
    runs = [(x, np.array(sizes), np.array(kernel)) for x, sizes in zip(columns, images)]
    check(draw, "Col2Im", 18, runs, gaps=known, **window | {"kernel_shape": None, "auto_pad": None})


@given(st.data())
def test_deform_conv(data):
    draw = data.draw
    window, images = geometry(draw, ranks=(1, 2, 2, 3), auto_pads=["NOTSET"])
    kernel, (group, parts), masked = window["kernel_shape"], draw(ints(2, 1, 2)), draw(flags)
    runs = []
    for batch, sizes in enumerate(images, 1):
        taps, counts = parts * math.prod(kernel), counts_of(window, sizes)
        offset, mask = noise(batch, taps * len(kernel), *counts), noise(batch, taps, *counts) if masked else None
        runs.append((noise(batch, 4, *sizes), noise(6, 4 // group, *kernel), offset, noise(6), mask))
    known = [gaps.OTHER_DEFORM_RANKS]
    check(draw, "DeformConv", 22, runs, gaps=known, group=group, offset_group=parts, **window | {"auto_pad": None})


@given(st.data())
def test_pools(data):
    draw = data.draw
    op, opset = draw(one_of("MaxPool", "AveragePool", "LpPool")), draw(one_of(8, 19, 22, 22))
    window, images = geometry(draw, dilated=opset > 8)
    window["ceil_mode"] = draw(flags) if opset > 8 and window["auto_pad"] == "NOTSET" else None
    channels, outputs = draw(one_of(1, 3, 9)), 1
    runs = [(noise(draw(one_of(1, 2, 3, 0)), channels, *sizes),) for sizes in images]
    known = [*gaps_for(window), gaps.POOLS_OF_FOUR_AXES]
    if op == "MaxPool":
        outputs, window["storage_order"] = draw(st.integers(1, 2)), draw(flags)
        if opset > 8 and draw(flags):
            runs = [((x * 3).astype(np.int8),) for (x,) in runs]
    elif op == "LpPool":
        window["p"] = draw(st.integers(1, 3))
    else:
        window["count_include_pad"] = draw(flags)
        if window["count_include_pad"] and window["ceil_mode"] and window["dilations"]:
            known.append(gaps.DILATED_AVERAGE)
    check(draw, op, opset, runs, outputs, known, **window)


@given(st.data())
def test_global_pools(data):
    draw = data.draw
    rank = draw(st.integers(1, 4))
    runs = [(noise(draw(one_of(1, 2, 0)), draw(one_of(1, 9)), *draw(ints(rank, 1, 5))),) for _ in range(2)]
    known = [gaps.POOLS_OF_FOUR_AXES, gaps.NO_KERNEL]
    check(draw, draw(one_of("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")), 22, runs, gaps=known)


@given(st.data())
def test_max_unpool(data):
    draw = data.draw
    rank, sized, runs = draw(st.integers(1, 3)), draw(flags), []
    for batch in 1, 2:
        x = noise(batch, 3, *draw(ints(rank, 1, 3)))
        indices = np.random.default_rng(0).permutation(x.size * 2**rank)[: x.size].reshape(x.shape)
        runs.append((x, indices, *[np.array([batch, 3, *(2 * size for size in x.shape[2:])])] * sized))
    check(draw, "MaxUnpool", draw(one_of(9, 11, 22)), runs, kernel_shape=[2] * rank, strides=[2] * rank)
