"""These rules convert convolutions and their transposes.

Those that stand for a matrix product or a 1-D convolution become that again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_conv_weights
from onnx2mnn.schema.enums import AutoPad
from onnx2mnn.schema.geometry import Geometry, KernelWindow, read_windows
from onnx2mnn.transforms.ir.refusal import Refusal
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import Dim, OnnxValue, damaged, inexpressible, static_sizes
from onnx2mnn.transforms.reverse.op_elementwise import apply, clip
from onnx2mnn.transforms.reverse.op_shapes import permute_axes
from onnx2mnn.transforms.reverse.registry import Call, rule

FIX_SIZES = "make the .mnn file again from a model whose sizes are fixed"


def window_attributes(windows: Sequence[KernelWindow], same: bool = False) -> dict[str, Any]:
    kernel, strides, dilations, before, after = map(list, zip(*windows))
    if min(*kernel, *strides, *dilations) < 1:
        raise damaged("a kernel, stride or dilation is not positive")
    padding = {"auto_pad": "SAME_UPPER"} if same else {"pads": before + after}
    return {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations if max(dilations) > 1 else None,
        **padding,
    }


def resolve_same_padding(window: KernelWindow, size: Dim) -> KernelWindow | None:
    """Return the window with the padding that SAME stands for, unless that depends on a dynamic size."""
    if not isinstance(size, int) and window.stride > 1:
        return None
    total = max(window.reach - ((size - 1) % window.stride + 1 if isinstance(size, int) else 1), 0)
    return window._replace(before=total // 2, after=total - total // 2)


def compute_on_used_axes(
    b: OnnxBuilder,
    x: OnnxValue,
    windows: Sequence[KernelWindow],
    compute: Callable[[OnnxValue, list[KernelWindow]], OnnxValue],
) -> OnnxValue:
    """Call `compute(x, windows)` without the spatial axes that only make an image of `x`, or that it lacks."""
    if not 3 <= x.rank <= 2 + len(windows) or not all(window.is_point for window in windows[x.rank - 2 :]):
        added = range(x.rank, 2 + len(windows))
        return views.squeeze(b, compute(views.unsqueeze(b, x, added), list(windows)), added)
    if x.rank == 4:
        for axis in (3, 2):
            if windows[axis - 2].is_point and (line := views.undo_unit_axis(b, x, axis)):
                y = compute(line, [windows[3 - axis]])
                return views.unsqueeze(b, y, [axis])
    return compute(x, list(windows[: x.rank - 2]))


def geometry_of(call: Call) -> Geometry:
    call.require_channels_first()
    geometry = (call.table(params.Conv3D) if call.op.type.endswith("3D") else call.table(params.Conv)).geometry
    if geometry is None:
        raise damaged("it has no geometry")
    return geometry


def _load_weights(b: OnnxBuilder, call: Call, given: Sequence[OnnxValue]) -> tuple[OnnxValue, OnnxValue | None]:
    """Return the weight, perhaps flat, and the bias unless it is zero."""
    if given:
        return given[0], views.reshape(b, given[1], [-1]) if len(given) > 1 else None
    table = call.table(params.Conv3D) if call.op.type.endswith("3D") else call.table(params.Conv)
    weight, bias = decode_conv_weights(table, call.walker.file)
    if not weight.size:
        raise inexpressible("it has no weights, or has them in the old int8 form")
    return b.const(weight), b.const(bias[: geometry_of(call).output_count]) if bias.any() else None


def apply_activation(b: OnnxBuilder, y: OnnxValue, geometry: Geometry) -> OnnxValue:
    return clip(b, y, 0, 6) if geometry.relu6 else apply(b, "Relu", y) if geometry.relu else y


@rule("Convolution", "ConvolutionDepthwise", "Convolution3D")
def convolution(b: OnnxBuilder, call: Call, x: OnnxValue, *given: OnnxValue) -> OnnxValue:
    return apply_activation(b, convolve(b, call, x, *_load_weights(b, call, given)), geometry_of(call))


def convolve(b: OnnxBuilder, call: Call, x: OnnxValue, weight: OnnxValue, bias: OnnxValue | None) -> OnnxValue:
    geometry = geometry_of(call)
    outputs, kernel = geometry.output_count, None
    if not outputs:
        if (sizes := static_sizes(weight.shape)) is None:
            raise Refusal("shape", "the shape of its weight is known only at run time", FIX_SIZES)
        outputs, kernel = sizes[0], [*sizes[2:], 1][:2]
    windows, same = read_windows(geometry, kernel), geometry.auto_pad == AutoPad.SAME
    if same and all(explicit := [*map(resolve_same_padding, windows, [*x.dims[2:], 1, 1, 1])]):
        windows, same = [window for window in explicit if window], False
    if same and any(window.dilation > 1 for window in windows):
        raise Refusal("shape", "it pads a dynamic size to keep it, with both a stride and a dilation", FIX_SIZES)
    groups, taps = _count_groups(call, geometry, x, outputs), math.prod(window.kernel for window in windows)
    if weight.size and isinstance(x.dims[1], int) and weight.size * groups != outputs * x.dims[1] * taps:
        raise damaged(f"its {weight.size} weights do not fit {x.dims[1]} input channels")
    if groups == 1 and x.dims[2:] == (1, 1) and all(w.is_point for w in windows) and x is not views.trace_views(x)[-1]:
        return _convert_to_matmul(b, x, views.reshape(b, weight, [outputs, -1]), bias, outputs)

    def compute(x: OnnxValue, used: list[KernelWindow]) -> OnnxValue:
        filters = views.reshape(b, weight, [outputs, -1, *(window.kernel for window in used)])
        filters = _quantize_filters(b, call, x, filters)
        return b.op("Conv", x, filters, bias, group=groups, **window_attributes(used, same))

    return compute_on_used_axes(b, x, windows, compute)


def _quantize_filters(b: OnnxBuilder, call: Call, x: OnnxValue, filters: OnnxValue) -> OnnxValue:
    """Express the filters for a dequantised `x` as codes, with a scale and a zero point each, if that is exact.

    Between DequantizeLinear and QuantizeLinear, ONNX Runtime would round a float weight to a grid of its own.
    """
    weight, coded = filters.const, getattr(call.op.main, "coded", None)
    if views.trace_views(x)[-1].kind != "DequantizeLinear" or weight is None or coded is None or coded.alpha is None:
        return filters
    rows, alpha = weight.reshape(len(weight), -1), np.asarray(coded.alpha, np.float32)
    if alpha.size != len(rows) * (2 if coded.read_type else 1):
        return filters
    scales = alpha[1::2] if coded.read_type else alpha
    with np.errstate(all="ignore"):
        zeros = np.rint(-128 - alpha[0::2] / scales) if coded.read_type else np.zeros_like(scales)
        steps = np.nan_to_num(rows / scales[:, None] + zeros[:, None])
        codes = np.rint(steps).astype(np.int8)
        if np.abs(steps - codes).max() > 1e-3 or (zeros.astype(np.int8) != zeros).any():
            return filters
    return b.op("DequantizeLinear", codes.reshape(weight.shape), scales, zeros.astype(np.int8), axis=0)


def _count_groups(call: Call, geometry: Geometry, x: OnnxValue, outputs: int) -> int:
    """Return the number of groups. Older files count the input channels of one group."""
    channels = x.dims[1]
    if "Depthwise" in call.op.type:
        return outputs
    if isinstance(channels, int) and 0 < geometry.input_count != channels:
        return channels // geometry.input_count
    return max(geometry.group, 1)


def _convert_to_matmul(
    b: OnnxBuilder, x: OnnxValue, weight: OnnxValue, bias: OnnxValue | None, outputs: int
) -> OnnxValue:
    """Turn a 1x1 convolution of reshaped rows into a MatMul."""
    width = weight.dims[1]
    rows = next((y for y in reversed(views.trace_views(x)) if y.shape and y.rank > 1 and y.dims[-1] == width), x)
    if rows is x:
        rows = views.reshape(b, x, [-1, width] if isinstance(width, int) else [0, -1])
    y = b.op("MatMul", rows, permute_axes(b, weight, [1, 0]))
    y = b.op("Add", y, bias) if bias else y
    return b.op("Reshape", y, [-1, outputs, 1, 1], sizes=[x.dims[0], outputs, 1, 1])


@rule("Deconvolution", "DeconvolutionDepthwise", "ConvTranspose3D")
def deconvolution(b: OnnxBuilder, call: Call, x: OnnxValue, *given: OnnxValue) -> OnnxValue:
    geometry = geometry_of(call)
    weight, bias = _load_weights(b, call, given[:-1] if geometry.has_output_shape else given)
    wanted = given[-1].ints()[1:3] if geometry.has_output_shape else [0]
    windows, extras = read_windows(geometry), geometry.out_pads or (0, 0, 0)
    sizes = wanted if min(wanted) > 0 else [None] * 3
    windows = [_resolve_cropping(geometry, *row) for row in zip(windows, [*x.dims[2:], 1, 1, 1], extras, sizes)]
    groups = geometry.output_count if "Depthwise" in call.op.type else max(geometry.group, 1)

    def compute(x: OnnxValue, used: list[KernelWindow]) -> OnnxValue:
        filters = views.reshape(b, weight, [-1, geometry.output_count // groups, *(w.kernel for w in used)])
        crops = [w._replace(before=max(w.before, 0), after=max(w.after, 0)) for w in used]
        attributes = {"group": groups, **window_attributes(crops)}
        before, after = [max(-w.before, 0) for w in used], [max(-w.after, 0) for w in used]
        if not any(before) and all(extra < w.stride for extra, w in zip(after, used)):
            return b.op("ConvTranspose", x, filters, bias, output_padding=after if any(after) else None, **attributes)
        y = b.op("ConvTranspose", x, filters, **attributes)
        y = b.op("Pad", y, [0, 0, *before, 0, 0, *after])
        return b.op("Add", y, views.reshape(b, bias, [-1, *[1] * len(used)])) if bias else y

    return apply_activation(b, compute_on_used_axes(b, x, windows, compute), geometry)


def _resolve_cropping(geometry: Geometry, window: KernelWindow, dim: Dim, extra: int, size: int | None) -> KernelWindow:
    """Return the window of a transposed convolution, with what is cut from each end of the full result.

    A negative cut adds zeros.
    """
    same = geometry.auto_pad == AutoPad.SAME
    if size is None and not same:
        return window._replace(after=window.after - extra)
    if size is None:
        cut = window.reach - window.stride
    elif isinstance(dim, int):
        cut = (dim - 1) * window.stride + window.reach - size
    else:
        raise Refusal("shape", "it has a fixed output size and a dynamic input", FIX_SIZES)
    before = int((cut - window.reach + window.kernel) / 2) if same else window.before
    return window._replace(before=before, after=cut - before)


@rule("Col2Im")
def col2im(b: OnnxBuilder, call: Call, columns: OnnxValue, image: OnnxValue) -> OnnxValue:
    attributes = window_attributes(read_windows(geometry_of(call)))
    block = np.array(attributes.pop("kernel_shape"), np.int64)
    return b.op("Col2Im", columns, views.to_int_vector(b, image), block, **attributes)
