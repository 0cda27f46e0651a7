"""These kernels compute convolutions and their transposes, in any number of dimensions, as matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import BackendMath, OpCall, Tensor, kernel, lay_along, read_ints
from onnx2mnn.runtime_ref.mnn.faults import KernelFault, NotSimulated, check_shape, require
from onnx2mnn.runtime_ref.mnn.half_products import choose_winograd_tile, convolve_winograd, matmul_in_chunks
from onnx2mnn.runtime_ref.mnn.winograd import has_exact_sums
from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_conv_weights
from onnx2mnn.schema.enums import AutoPad
from onnx2mnn.schema.geometry import Geometry, KernelWindow, read_windows
from onnx2mnn.schema.lazy import Array, cut

_COLUMN_VALUES = 4 << 20  # the size of the unfolded input that one product takes


def covered_length(window: KernelWindow, positions: int) -> int:
    """Return how many elements of the padded axis the window touches in so many positions."""
    return (positions - 1) * window.stride + window.reach


def tap_slice(window: KernelWindow, tap: int, positions: int) -> slice:
    """Return the elements of the padded axis that one weight of the kernel meets."""
    first = tap * window.dilation
    return slice(first, first + (positions - 1) * window.stride + 1, window.stride)


def _check_windows(geometry: Geometry, kernel: Sequence[int] = ()) -> list[KernelWindow]:
    windows = read_windows(geometry, kernel)
    require(all(min(window[:3]) > 0 for window in windows), "a kernel, stride or dilation is not positive")
    return windows


def slice_spatial(x: Array, spans: Iterable[slice]) -> Array:
    """Return a view of `x` that is sliced along the axes after the channels."""
    return x[(slice(None), slice(None), *spans)]


def pad_or_crop(x: Array, offsets: Sequence[int], sizes: Sequence[int]) -> Array:
    """Place `x` at `offsets` within zeros of spatial size `sizes`. What falls outside is cut off."""
    if not any(offsets) and all(size <= dim for size, dim in zip(sizes, x.shape[2:])):
        return slice_spatial(x, map(slice, sizes))
    frame = np.zeros(check_shape((*x.shape[:2], *sizes)), np.float32)
    target = frame
    for axis, (offset, size) in enumerate(zip(offsets, sizes), 2):
        start, skipped = max(offset, 0), max(-offset, 0)
        count = max(min(x.shape[axis] - skipped, size - start), 0)
        x, target = cut(x, axis, skipped, skipped + count), cut(target, axis, start, start + count)
    target[...] = x
    return frame


def _size_and_pad(dim: int, window: KernelWindow, mode: AutoPad) -> tuple[int, int]:
    """Return the output size along one axis of a convolution, and the padding before the input."""
    if mode == AutoPad.SAME:
        size = -(-dim // window.stride)
        return size, int((covered_length(window, size) - dim) / 2)
    padded = dim if mode == AutoPad.VALID else dim + window.before + window.after
    return max((padded - window.reach) // window.stride + 1, 0), window.before


def _convolve(call: OpCall, x: Array, weight: Array, windows: Sequence[KernelWindow], mode: AutoPad) -> Array:
    """Convolve `x` with a `weight` of [groups, outputs of a group, inputs of a group, *kernel]."""
    groups, outputs, inputs, *kernel = weight.shape
    sizes, offsets = zip(*(_size_and_pad(dim, window, mode) for dim, window in zip(x.shape[2:], windows, strict=True)))
    shape = check_shape((len(x), groups * outputs, *sizes))
    if 0 in shape:
        return np.zeros(shape, np.float32)
    require(x.size, "it writes nothing for an empty image, however that is padded")
    x = pad_or_crop(x, offsets, [covered_length(window, size) for window, size in zip(windows, sizes)])
    product = call.arithmetic.product
    if call.arithmetic.half and len(call.inputs) == 1 and all(window == (1, 1, 1, 0, 0) for window in windows):
        product = functools.partial(matmul_in_chunks, call.arithmetic, len(x) * math.prod(sizes))
    tiled = call.arithmetic.half and _may_use_winograd(call, windows)
    if tiled and (tile := call.history.setdefault("tile", choose_winograd_tile(outputs, inputs, kernel[0], *sizes))):
        parts = zip(np.split(x, groups, 1), weight)
        return np.concatenate([convolve_winograd(call.arithmetic, *part, tile) for part in parts], 1)
    spatial, (_, strides, dilations, _, _) = range(2, x.ndim), zip(*windows)
    patches = np.lib.stride_tricks.sliding_window_view(x, [window.reach for window in windows], tuple(spatial))
    patches = slice_spatial(patches, [slice(None, None, step) for step in [*strides, *dilations]])
    if groups == 1 and math.prod(sizes) == 1:  # a fully connected layer, whose rows are the batch
        return product(patches.reshape(len(x), -1), weight.reshape(outputs, -1).T).reshape(shape)
    patches = patches.transpose(0, 1, *(axis + len(kernel) for axis in spatial), *spatial)
    y, longest = np.empty(shape, np.float32), int(np.argmax(sizes))
    step = max(1, _COLUMN_VALUES * sizes[longest] // max(patches.size, 1))
    for start in range(0, sizes[longest], step):
        part = cut(patches, x.ndim + longest, start, start + step)
        check_shape([part.size])
        columns = part.reshape(len(x), groups, inputs * math.prod(kernel), -1)
        target = cut(y, 2 + longest, start, start + step)
        target[...] = product(weight.reshape(groups, outputs, -1), columns).reshape(target.shape)
    return y


def overlap_add(
    tap_values: Callable[[tuple[int, ...]], Array],
    shape: Sequence[int],
    windows: Sequence[KernelWindow],
    sizes: Sequence[int],
) -> Array:
    """Add up, for each position in the kernel, an array of `shape` spread out by the strides."""
    lengths = [max(covered_length(window, dim), 0) for window, dim in zip(windows, shape[2:])]
    full = np.zeros(check_shape((*shape[:2], *lengths)), np.float32)
    for tap in np.ndindex(*(window.kernel for window in windows)) if math.prod(shape) else ():
        slice_spatial(full, map(tap_slice, windows, tap, shape[2:]))[...] += tap_values(tap).reshape(shape)
    return pad_or_crop(full, [-window.before for window in windows], check_shape(sizes))


def _deconvolve(
    arithmetic: BackendMath, x: Array, weight: Array, windows: Sequence[KernelWindow], sizes: Sequence[int]
) -> Array:
    """Compute a transposed convolution. `weight` is [inputs, outputs, *kernel], or [channels, *kernel] if depthwise."""
    taps = np.ascontiguousarray(np.moveaxis(weight, range(-len(windows), 0), range(len(windows))))
    if weight.ndim < x.ndim:
        return overlap_add(lambda tap: x * lay_along(taps[tap], 1, x.ndim), x.shape, windows, sizes)
    planes = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    shape = (len(x), weight.shape[1], *x.shape[2:])
    return overlap_add(lambda tap: arithmetic.product(taps[tap].T, planes), shape, windows, sizes)


def load_parameters(call: OpCall, given: Sequence[Array]) -> tuple[Geometry, Array, Array]:
    """Return the geometry, the weight and the bias. The last two may come as inputs."""
    table = call.table(params.Conv3D) if call.op.type.endswith("3D") else call.table(params.Conv)
    if table.geometry is None:
        raise KernelFault("it has no geometry")
    if given:
        require(all(array.dtype == np.float32 for array in given), "it would misread the type of its weights")
        return table.geometry, given[0], given[1].reshape(-1) if len(given) > 1 else np.zeros(0, np.float32)
    if isinstance(table, params.Conv) and table.int8 and table.int8.weight is not None:
        raise NotSimulated("weights in the old int8 form")
    weight, bias = call.load_weights(lambda: decode_conv_weights(table, call.session.file))
    require(weight.size and bias.size, "it has no weight or no bias")
    return table.geometry, weight, bias


def _add_bias_and_activate(y: Array, bias: Array, geometry: Geometry) -> Array:
    if bias.size:
        require(bias.size >= y.shape[1], f"it has {bias.size} biases for {y.shape[1]} channels")
        y += lay_along(bias[: y.shape[1]], 1, y.ndim)
    if geometry.relu or geometry.relu6:
        np.clip(y, 0, 6 if geometry.relu6 else None, out=y)
    return y


def _as_image(x: Array, windows: Sequence[KernelWindow]) -> Array:
    """Add the spatial axes that are missing, which the runtime reads as 1."""
    require(2 <= x.ndim <= 2 + len(windows), f"it cannot take a tensor of rank {x.ndim}")
    return x.reshape(x.shape + (1,) * (2 + len(windows) - x.ndim))


@kernel("Convolution", "ConvolutionDepthwise", "Convolution3D", accepts="image", floats=True)
def convolution(call: OpCall, x: Array, *given: Array) -> Array | Tensor:
    geometry, weight, bias = load_parameters(call, given)
    y = _add_bias_and_activate(apply_weight(call, x, weight, geometry), bias, geometry)
    may_round = not given and _may_use_winograd(call, _check_windows(geometry))
    exact = may_round and has_exact_sums(weight) and has_exact_sums(x) and x.any()
    return Tensor(y, call.inputs[0].layout, call.node.label) if exact else y


def _may_use_winograd(call: OpCall, windows: Sequence[KernelWindow]) -> bool:
    if call.op.type != "Convolution" or len(call.inputs) > 1:
        return False
    (rows, columns), geometry = windows, call.table(params.Conv).geometry
    is_dense = geometry is not None and not 1 < geometry.group == call.inputs[0].data.shape[1]
    return is_dense and rows.kernel > 1 and rows[:3] == columns[:3] == (rows.kernel, 1, 1)


def apply_weight(call: OpCall, x: Array, weight: Array, geometry: Geometry) -> Array:
    """Convolve `x` with a flat weight, or with the op's second input."""
    given = len(call.inputs) > 1
    from_weight = given and not geometry.output_count
    windows = _check_windows(geometry, weight.shape[2:] if from_weight else ())
    channels, outputs = x.shape[1], len(weight) if from_weight else geometry.output_count
    kernel = [window.kernel for window in windows]
    if "Depthwise" in call.op.type:
        require(channels == outputs, f"it has {outputs} filters for {channels} channels")
        groups = channels
    else:
        groups = channels // geometry.input_count if 0 < geometry.input_count != channels else max(geometry.group, 1)
        require(groups == 1 or not given, "groups are wrong when the weight is an input")
    fits = groups and not channels % groups and weight.size == outputs * channels // groups * math.prod(kernel)
    require(fits, f"its {weight.size} weights do not fit {channels} input channels")
    weight = weight.reshape(groups, outputs // groups, channels // groups, *kernel)
    y = _convolve(call, _as_image(x, windows), weight, windows, geometry.auto_pad)
    return y.reshape(y.shape[: x.ndim])


@kernel("Deconvolution", "DeconvolutionDepthwise", "ConvTranspose3D", accepts="image", floats=True)
def deconvolution(call: OpCall, x: Array, *given: Array) -> Array:
    sized = getattr(getattr(call.op.main, "geometry", None), "has_output_shape", False)
    geometry, weight, bias = load_parameters(call, given[:-1] if sized else given)
    windows = _check_windows(geometry)
    image, same = _as_image(x, windows), geometry.auto_pad == AutoPad.SAME
    sizes = [
        dim * window.stride if same else covered_length(window, dim) - window.before - window.after + extra
        for dim, window, extra in zip(image.shape[2:], windows, geometry.out_pads or (0, 0, 0))
    ]
    if sized and min(wanted := read_ints(given[-1])[1:3]) > 0:
        sizes = wanted
    if same:  # the dilation is left out of this sum
        windows = [
            w._replace(before=int(((dim - 1) * w.stride + w.kernel - size) / 2))
            for w, dim, size in zip(windows, image.shape[2:], sizes)
        ]
    depthwise = call.op.type == "DeconvolutionDepthwise"
    has_valid_groups = geometry.output_count == x.shape[1] if depthwise else geometry.group <= 1
    require(has_valid_groups, "its grouping gives wrong values")
    overpadded = any(max(window.before, window.after) >= window.reach for window in windows)
    require(not (depthwise and overpadded), "a pad as wide as its kernel can corrupt the heap")
    weight = weight.reshape(x.shape[1], *[geometry.output_count] * (not depthwise), *(w.kernel for w in windows))
    y = _add_bias_and_activate(_deconvolve(call.arithmetic, image, weight, windows, sizes), bias, geometry)
    return y.reshape(y.shape[: x.ndim])


@kernel("Col2Im", accepts="plain", floats=True)
def col2im(call: OpCall, columns: Array, image: Array) -> Array:
    geometry, sizes = call.table(params.Conv).geometry or params.ConvGeometry(), read_ints(image)
    windows = _check_windows(geometry)
    require(all(window.reach == window.kernel for window in windows), "a dilation gives wrong values")
    positions = [_size_and_pad(size, w, AutoPad.EXPLICIT)[0] for size, w in zip(sizes, windows, strict=True)]
    blocks = columns.reshape(len(columns), -1, geometry.kernel_y, geometry.kernel_x, *positions)
    return overlap_add(lambda tap: blocks[:, :, tap[0], tap[1]], (*blocks.shape[:2], *positions), windows, sizes)
