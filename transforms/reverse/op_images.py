"""These rules convert pooling, resizing and sampling."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import AutoPad, BorderMode, Coordinates, PoolCount, PoolKind, SampleMode, member_name
from onnx2mnn.schema.geometry import KernelWindow
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64
from onnx2mnn.transforms.ir.refusal import Refusal
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import Dim, OnnxValue, inexpressible
from onnx2mnn.transforms.reverse.op_convolution import FIX_SIZES, compute_on_used_axes, window_attributes
from onnx2mnn.transforms.reverse.op_shapes import slice_shape
from onnx2mnn.transforms.reverse.op_slicing import slice_axes
from onnx2mnn.transforms.reverse.registry import Call, rule

_GLOBAL = {PoolKind.MAX: "GlobalMaxPool", PoolKind.AVERAGE: "GlobalAveragePool"}
_FLOOR = 1
_MODES: dict[int, dict[str, str]] = {
    _FLOOR: {"mode": "nearest", "nearest_mode": "floor"},
    2: {"mode": "linear"},
    3: {"mode": "cubic"},
    4: {"mode": "nearest", "nearest_mode": "round_prefer_floor"},
}
_COORDINATES = (
    Coordinates.ALIGN_CORNERS,
    Coordinates.HALF_PIXEL,
    Coordinates.PYTORCH_HALF_PIXEL,
    Coordinates.ASYMMETRIC,
)
_LINEAR_SAMPLING_SINCE = 20


def _fit_window(window: KernelWindow, size: Dim, ceil: bool) -> KernelWindow:
    """Shrink a kernel that is too large as the runtime does, and refuse a window that ONNX cannot express.

    The runtime keeps a last window that starts past the input.
    """
    if isinstance(size, int):
        padded = size + window.before + window.after
        window = window._replace(kernel=min(window.kernel, padded))
        if ceil and -((window.kernel - padded) // window.stride) * window.stride >= size + window.before:
            raise inexpressible("its last window lies wholly outside its input")
    elif ceil and window.after + window.stride > window.kernel:
        raise Refusal("shape", "at some sizes its last window lies wholly outside its input", FIX_SIZES)
    if max(window.before, window.after) >= window.kernel:
        raise inexpressible("its padding is as wide as its kernel")
    return window


@rule("Pooling")
def pooling(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue | list[OnnxValue]:
    table = call.table(params.Pool)
    call.require_channels_first()
    if table.is_global and call.output_count == 1:
        return b.op(_GLOBAL[table.kind], x)
    explicit, pads = table.auto_pad == AutoPad.EXPLICIT, table.pads
    if pads is not None and len(pads) != 4:
        pads = [table.pad_y, table.pad_x, (sum(pads) if len(pads) == 2 else 0) - table.pad_y, -table.pad_x]
    pads = [0] * 4 if not explicit else pads or [table.pad_y, table.pad_x] * 2
    kernels, strides = (table.kernel_y, table.kernel_x), (table.stride_y, table.stride_x)
    windows = list(map(KernelWindow, kernels, strides, (1, 1), pads[:2], pads[2:]))
    ceil, same = table.ceil and explicit, table.auto_pad == AutoPad.SAME
    windows = windows if same else [_fit_window(*row, ceil) for row in zip(windows, [*x.dims[2:], 1])]
    by_default = table.count == PoolCount.DEFAULT and explicit and table.pads is None
    counted = table.kind == PoolKind.AVERAGE and (by_default or table.count == PoolCount.INCLUDE_PADDING)
    if counted and (same or any(ceil and w.after < w.before for w in windows)):
        raise inexpressible("its average counts uneven padding in its own way")
    if counted and any(w.after > w.before for w in windows):  # it counts as much padding after as there is before
        before, after = zip(*((w.before, min(w.before, w.after)) for w in windows[: x.rank - 2]))
        x, counted = b.op("Pad", x, [0, 0, *before, 0, 0, *after]), False
        windows = [w._replace(before=0, after=max(w.after - w.before, 0)) for w in windows]
    if call.output_count == 2:
        y, indices = b.ops("MaxPool", 2, x, ceil_mode=int(ceil), **window_attributes(windows[: x.rank - 2], same))
        return [y, b.op("Mod", indices, b.op("ReduceProd", slice_shape(b, x, 2)))]

    def compute(x: OnnxValue, used: list[KernelWindow]) -> OnnxValue:
        attributes = window_attributes(used, same)
        if table.kind == PoolKind.MAX:
            return b.op("MaxPool", x, ceil_mode=int(ceil), **attributes)
        return b.op("AveragePool", x, ceil_mode=int(ceil), count_include_pad=int(counted), **attributes)

    return compute_on_used_axes(b, x, windows, compute)


@rule("Pooling3D")
def pooling_3d(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    """Convert a pool over three axes. An average counts the padding of rows and columns, and not that of the depth."""
    table = call.table(params.Pool3D)
    if table.is_global:
        return b.op(_GLOBAL[table.kind], x)
    depth, *plane = (table.pads or ())[:3] if table.auto_pad == AutoPad.EXPLICIT else (0, 0, 0)
    if table.kind == PoolKind.AVERAGE and any(plane):
        x, plane = b.op("Pad", x, [0, 0, 0, *plane] * 2), [0, 0]
    windows = list(map(KernelWindow, table.kernels or (), table.strides or (), (1, 1, 1), *[[depth, *plane]] * 2))
    attributes = window_attributes(windows, table.auto_pad == AutoPad.SAME)
    return b.op("MaxPool" if table.kind == PoolKind.MAX else "AveragePool", x, **attributes)


@rule("Interp")
def interp(b: OnnxBuilder, call: Call, x: OnnxValue, given: OnnxValue | None = None) -> OnnxValue:
    table, mode = call.table(params.Interp), call.table(params.Interp).coordinates
    call.require_channels_first()
    scales, sizes = (given, None) if given and given.is_float else (None, _output_sizes(b, table, x, given))
    if mode == Coordinates.NOT_SET and table.half_pixel_centers and table.resize_type != _FLOOR:
        mode = Coordinates.HALF_PIXEL
    elif mode == Coordinates.NOT_SET:
        mode = Coordinates.ALIGN_CORNERS if table.align_corners and sizes else Coordinates.ASYMMETRIC
    attributes = _MODES[table.resize_type]
    if mode == Coordinates.TF_HALF_PIXEL and table.resize_type == _FLOOR:  # half a pixel on, rounded down
        mode, attributes = Coordinates.HALF_PIXEL, {**attributes, "nearest_mode": "round_prefer_ceil"}
    if mode not in _COORDINATES:
        raise inexpressible(f"it maps coordinates as {member_name(mode)}")
    attributes = {"coordinate_transformation_mode": mode.name.lower(), **attributes}
    known = sizes.known_entries() if sizes else None
    if scales and scales.const is not None:
        known = [size if factor == 1 else None for size, factor in zip(x.dims, scales.const.flat, strict=True)]
    return b.op("Resize", x, None, scales, sizes, sizes=known or [None] * x.rank, **attributes)


def _output_sizes(b: OnnxBuilder, table: params.Interp, x: OnnxValue, given: OnnxValue | None) -> OnnxValue:
    if given and given.size in (x.rank, None):
        return views.to_int_vector(b, given)
    stored = [table.output_depth, table.output_height, table.output_width][-max(x.rank - 2, 2) :][: x.rank - 2]
    spatial = views.to_int_vector(b, given) if given else b.const(stored, INT64)
    if not given and 0 in stored:
        factors = [table.depth_scale, table.height_scale, table.width_scale][-max(x.rank - 2, 2) :][: x.rank - 2]
        spatial = b.cast(b.op("Mul", b.cast(slice_shape(b, x, 2), FLOAT32), np.array(factors, np.float32)), INT64)
    return b.op("Concat", slice_shape(b, x, 0, 2), spatial, axis=0)


@rule("GridSample")
def grid_sample(b: OnnxBuilder, call: Call, x: OnnxValue, grid: OnnxValue) -> OnnxValue:
    """Convert GridSample. To the runtime, reflection is clamping and every mode but nearest is linear."""
    table = call.table(params.GridSample)
    linear = "linear" if b.opset >= _LINEAR_SAMPLING_SINCE else "bilinear"
    mode = "nearest" if table.mode == SampleMode.NEAREST else linear
    padding = "zeros" if table.border == BorderMode.ZEROS else "border"
    return b.op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=int(table.align_corners))


@rule("ROIAlign")
def roi_align(b: OnnxBuilder, call: Call, x: OnnxValue, boxes: OnnxValue, images: OnnxValue | None = None) -> OnnxValue:
    table = call.table(params.Roi)
    if table.kind == PoolKind.MAX:
        raise inexpressible("it takes the maximum of interpolated samples")
    if images is None:
        boxes = views.reshape(b, boxes, [-1, 5])
        images, boxes = b.cast(slice_axes(b, boxes, [0], [1], [1]), INT64), slice_axes(b, boxes, [1], [5], [1])
    return b.op(
        "RoiAlign",
        x,
        boxes,
        views.to_int_vector(b, images),
        coordinate_transformation_mode="half_pixel" if table.aligned else "output_half_pixel",
        output_height=table.height,
        output_width=table.width,
        sampling_ratio=max(table.sampling_ratio, 0),
        spatial_scale=table.spatial_scale,
    )
