"""Steps on images and signals: convolutions, pools and resampling. The runtime keeps these in a packed layout."""

import numpy as np

from tests.fuzz.growing import BOOL, MASKS, eighths, spread, step
from tests.fuzz.steps_movement import concat, reshape, slice_, transpose
from tests.fuzz.tensors import require


def image(g, ranks=(3, 4, 4, 4), filled=True):
    def layout(rank):
        return [g.pick(1, g.size()), g.channels, *(g.size() for _ in range(rank - 2))]

    return g.take(ranks=ranks, filled=filled, finite=True, layout=layout)


def _window(g, x, dilated=True, fits=True):
    """The attributes of a window. If it `fits`, it is no larger than the padded `x` in any call."""
    square = g.pick(None, 1, 2, 3, 3)
    kernel, pads, dilations = [], [[], []], []
    for sizes in x.dims[2:]:
        size, dilation = square or g.pick(1, 2, 3, 5), g.pick(1, 1, 1, 2) if dilated else 1
        before, after = g.pick((0, 0), (size // 2,) * 2, (g.between(0, size - 1), g.between(0, size - 1)))
        if fits and (size - 1) * dilation >= min(sizes) + before + after:
            size, dilation = (size, 1) if size <= min(sizes) + before + after else (max(min(sizes), 1), 1)
        kernel.append(size)
        dilations.append(dilation)
        pads[0].append(min(before, size - 1))
        pads[1].append(min(after, size - 1))
    strides = [g.pick(1, 2, 3) for _ in kernel] if g.chance(0.3 if fits else 0.8) else None
    dilations = dilations if max(dilations) > 1 else None
    return {"kernel_shape": kernel, "pads": pads[0] + pads[1], "strides": strides, "dilations": dilations}


def groups_of(g, channels):
    """The number of groups, and of filters in each."""
    groups = g.pick(1, 1, 1, channels, channels, 2 - channels % 2)
    return groups, g.pick(1, 1, 1, 2) if groups > 1 else g.pick(1, 2, 3, 4, 8, g.channels, channels)


@step(7)
def convolution(g):
    padded = g.chance(0.3)
    x = image(g, (3, 4, 4, 4, 4, 4, 4, 5), filled=not g.empties)
    if padded:
        pads = [g.between(0, 2) if axis > 1 else 0 for _ in range(2) for axis in range(x.rank)]
        x = g.op("Pad", x, pads)
        require(x.filled)
    channels, window = x.length(1), _window(g, x)
    if not all(map(all, x.dims[2:])):  # the windows of an empty image lie wholly in its padding
        window |= {"pads": window["kernel_shape"] * 2, "dilations": None}
    groups, filters = groups_of(g, channels)
    weight = g.weight(groups * filters, channels // groups, *window["kernel_shape"])
    return g.op("Conv", x, weight, g.weight(groups * filters) if g.chance() else None, group=groups, **window)


@step(3)
def transposed_convolution(g):
    x = image(g)
    channels, axes = x.length(1), range(x.rank - 2)
    groups, filters = groups_of(g, channels)
    kernel, strides = [g.between(1, 4) for _ in axes], [g.pick(1, 1, 2, 3) for _ in axes]
    lengths = [(min(sizes) - 1) * stride + size for sizes, stride, size in zip(x.dims[2:], strides, kernel)]
    before = [g.between(0, min(length - 1, 2)) * g.pick(0, 1) for length in lengths]
    after = [g.between(0, min(length - 1 - cut, 5)) for length, cut in zip(lengths, before)]
    extra = [g.between(0, stride - 1) for stride in strides] if g.chance(0.3) else None
    weight, bias = g.weight(channels, filters, *kernel), g.weight(groups * filters) if g.chance() else None
    return g.op(
        "ConvTranspose", x, weight, bias, group=groups, strides=strides, pads=before + after, output_padding=extra
    )


@step(4)
def pool(g):
    x, kind = (
        image(g),
        g.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    )
    if "Max" in kind and g.chance(0.4):
        x = g.op("Where", g.data(g.broadcasting(x.dims), BOOL, constant=0.2), x, g.pick(*MASKS))
        require(x.filled)
    if kind.startswith("Global"):
        return g.op(kind, x)
    window = _window(g, x, dilated=False, fits=g.chance(0.7)) | {"ceil_mode": g.pick(None, None, 1)}
    if kind == "AveragePool":
        return g.op(kind, x, count_include_pad=g.pick(0, 1), **window)
    return g.op(kind, x, outputs=2 if x.exact and g.chance(0.15) else 1, **window)


@step(5)
def move_beside_a_packed_tensor(g):
    """The runtime fuses a rearrangement with the change of layout before or after a convolution or a pool."""
    g.pool.append(image(g))
    packed, move = (
        g.pick(convolution, convolution, pool),
        g.pick(transpose, transpose, transpose, reshape, slice_, concat),
    )
    first, second = g.shuffled([packed, move])
    made = first(g)
    g.pool.append(made[0] if isinstance(made, list) else made)
    return second(g)


@step(2)
def per_channel(g):
    """What exporters put after a convolution, and we fold into it."""
    x = image(g)
    return g.op(g.pick("Add", "Mul", "Sub", "PRelu"), x, g.weight(x.length(1), *[1] * (x.rank - 2)))


@step(2)
def resize(g):
    x, mode = image(g, [4]), g.pick("nearest", "linear")
    how = g.pick("asymmetric", "half_pixel", "align_corners") if mode == "linear" else "asymmetric"
    attributes = {"mode": mode, "coordinate_transformation_mode": how, "nearest_mode": "floor"}
    return g.op("Resize", x, None, [1.0, 1.0, g.pick(1, 2, 3), g.pick(2, 4, 0.5)], **attributes)


@step(2)
def sample(g):
    """Read an image at computed places, which may be degenerate or far outside it."""
    x = image(g, [4])
    if g.chance():
        grid = g.data([x.dims[0], g.pick(1, 3), g.pick(1, 4), 2], style=g.pick(eighths, eighths, spread), constant=0.2)
        far = max(np.abs(array).max() for array in grid.arrays) > 100
        padding = g.pick("zeros", "border", *["reflection"] * (not far))
        return g.op("GridSample", x, grid, padding_mode=padding, align_corners=g.pick(0, 1))
    count = g.between(1, 3)

    def corners(shape):
        """Some boxes have no height or width. None ends on the edge past which a sample counts as outside."""
        return np.float32(np.sort(g.numbers.integers(0, 7, (count, 2, 2)), 1).reshape(shape) / 2 + 0.015625)

    boxes = g.operand([count, 4], corners, constant=0.2)
    size = {"output_height": g.between(1, 2), "output_width": g.between(1, 2)}
    return g.op("RoiAlign", x, boxes, np.zeros(count, np.int64), sampling_ratio=g.pick(0, 0, 2), **size)
