"""Converts pooling of any rank.

Maxima and averages are separable, so what the 2-D `Pool` cannot do goes an axis at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, require, windows
from onnx2mnn.transforms.ir.dtypes import FLOAT32
from onnx2mnn.transforms.ir.ops import Pool, Repeats
from onnx2mnn.transforms.ir.windows import Ints, Window

PoolKind: TypeAlias = Literal["max", "average"]


@rule("MaxPool")
def max_pool(
    b: Builder, x: Value, *, storage_order: int = 0, node: NodeInfo, **window: Any
) -> tuple[Value, Value | None]:
    image, _, slides = _place_windows(b, x if x.is_float else b.cast(x, FLOAT32), **window)
    y = pool(b, "max", image, slides)
    y = y if x.is_float else b.cast(b.assume(y, bounds=x.bounds), x.dtype)
    return y, _locate_maxima(b, image, slides, storage_order) if node.wants(1) else None


@rule("AveragePool")
def average_pool(b: Builder, x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    x, given, slides = _place_windows(b, x, **window)
    if not count_include_pad:
        return pool(b, "average", x, slides)
    is_dilated = any(slide.dilation > 1 for slide in slides)
    if is_dilated and window.get("ceil_mode"):
        given = slides  # the standard's tests count what ceil_mode overhangs here
    elif not is_dilated and all(slide.is_static and slide.before == slide.after for slide in given):
        return pool(b, "average", x, slides, counts_padding=True)
    overhangs = [s._replace(before=0, after=b.size(s.after - old.after)) for s, old in zip(slides, given)]
    return pool(b, "average", windows.padded(b, x, given), overhangs)


@rule("LpPool", 2)
def lp_pool(b: Builder, x: Value, *, p: int, **window: Any) -> Value:
    x, _, slides = _place_windows(b, x, **window)
    slides = _remove_slack(b, x, slides)
    powers, area = windows.padded(b, _take_power(b, x, p), slides), float(math.prod(window["kernel_shape"]))
    return _take_root(b, pool(b, "average", powers, [s.unpadded() for s in slides]) * area, p)


@rule("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    return _pool_globally(b, "average", x)


@rule("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    return _pool_globally(b, "max", x)


@rule("GlobalLpPool", 2)
def global_lp_pool(b: Builder, x: Value, *, p: int) -> Value:
    return lp_norm(b, x, range(2, x.rank), p)


def lp_norm(b: Builder, x: Value, axes: Sequence[int], p: int) -> Value:
    return _take_root(b, b.reduce("sum", _take_power(b, x, p), axes, keep=True), p)


def _take_power(b: Builder, x: Value, p: int) -> Value:
    require(p > 0, "p must be positive")
    return b.square(x) if p == 2 else b.abs(x) ** p


def _take_root(b: Builder, x: Value, p: int) -> Value:
    return b.sqrt(x) if p == 2 else x ** (1 / p)


def _pool_globally(b: Builder, name: PoolKind, x: Value) -> Value:
    if x.shape is None:
        pooled = _pool_globally(b, name, b.reshape(x, [b.dim(x, 0), b.dim(x, 1), b.count_around(x, 2)[1]]))
        shape = b.concat([b.vector(b.dims(pooled)[:2]), b.slice(b.ones_per_axis(x), 0, 2)], 0)
        return b.reshape_to(pooled, shape)
    if x.rank in (3, 4) and x.size != 0 and dims.product(x.dims[2:]) != 1 and not x.const:
        return windows.from_image(b, b.apply(Pool(name=name), windows.as_image(b, x)), x.rank)
    return b.reduce("max" if name == "max" else "mean", x, range(2, x.rank), keep=True)


def _place_windows(
    b: Builder,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> tuple[Value, list[Window], list[Window]]:
    """Return `x` at the kernel's rank, its windows as the attributes give them, and those with what they overhang.

    Rounding the count of windows up is more padding at the end, though never so much that a window starts in it.
    Without `ceil_mode`, ONNX Runtime and ONNX's shape inference round towards zero, so an image that falls short of
    the window by less than a stride still gives one position.
    """
    x = b.with_rank(x, len(kernel_shape) + 2)
    given = windows.place_windows(b, windows.spatial(b, x), kernel_shape, auto_pad, dilations, pads, strides)
    if auto_pad.startswith("SAME"):
        return x, given, given
    if ceil_mode:
        return x, given, [s._replace(after=b.least(s.after + s.stride, s.reach) - 1) for s in given]
    return x, given, [_add_slack(b, slide, size) for slide, size in zip(given, windows.spatial(b, x))]


def _add_slack(b: Builder, slide: Window, size: Size) -> Window:
    """Let an axis fall short of the window by less than a stride, and still give one position.

    That is padding if the size is known, and slack if not, since `Pool` takes no padding that is computed.
    """
    most_short = slide.reach - slide.before - slide.after - 1
    assert isinstance(most_short, int)
    slide = slide._replace(slack=max(min(slide.stride - 1, most_short), 0))
    return slide.without_slack(b, size) if isinstance(size, int) else slide


def _remove_slack(b: Builder, x: Value, slides: Sequence[Window]) -> list[Window]:
    return [slide.without_slack(b, size) for slide, size in zip(slides, windows.spatial(b, x))]


def pool(b: Builder, name: PoolKind, x: Value, slides: Sequence[Window], counts_padding: bool = False) -> Value:
    sizes = [*b.dims(x)[:2], *windows.count_positions(b, x, slides)]
    if 0 in sizes or x.size == 0:
        return b.fill(sizes, 0, x.dtype)
    if len(slides) <= 2 and all(_fits_pool(slide) for slide in slides):
        y = _pool_image(b, name, windows.as_image(b, x), windows.as_plane(slides), counts_padding)
        return windows.from_image(b, y, x.rank)
    for axis, slide in enumerate(slides, 2):
        if slide != Window():
            lines = b.flatten(x, 1, axis, axis + 1)
            if _fits_pool(slide):
                lines = _pool_image(b, name, lines, [slide, Window()], counts_padding)
            else:
                lines = _pool_by_taps(b, name, lines, slide.without_slack(b, b.dim(lines, 2)))
            x = b.reshape(lines, [*sizes[: axis + 1], *b.dims(x)[axis + 1 :]])
    return x


def _fits_pool(slide: Window) -> bool:
    """Return whether `Pool` can take the window."""
    return slide.is_static and (slide.dilation == 1 or slide.kernel == 1)


def _pool_image(b: Builder, name: PoolKind, x: Value, slides: Sequence[Window], counts_padding: bool) -> Value:
    kernel, strides, slack = (windows.get_pair(slides, field) for field in ("kernel", "stride", "slack"))
    pads = *windows.get_pair(slides, "before"), *windows.get_pair(slides, "after")
    prim = Pool(name=name, kernel=kernel, strides=strides, pads=pads, counts_padding=counts_padding, slack=slack)
    return b.apply(prim, x)


def _locate_maxima(b: Builder, x: Value, slides: Sequence[Window], column_major: int) -> Value:
    """Return where in the flattened `x` each window's first maximum lies."""
    slides = _remove_slack(b, x, slides)
    sizes, counts = windows.spatial(b, x), windows.count_positions(b, x, slides)
    tap = b.reshape(b.argmax(windows.unfold(b, x, slides, -math.inf), 2), [*b.dims(x)[:2], *counts])
    index = b.reshape(b.iota(b.count(b.dims(x)[:2])) * b.count(sizes), [*b.dims(x)[:2], *[1] * len(sizes)])
    for axis, slide in reversed(list(enumerate(slides))):
        starts = b.along(b.iota(counts[axis]) * slide.stride - slide.before, axis + 2, x.rank)
        place = starts + tap % slide.kernel * slide.dilation
        place = b.maximum(place, starts % slide.dilation)  # in a window of -inf, the padding comes first
        index, tap = index + place * b.count(sizes[:axis] if column_major else sizes[axis + 1 :]), tap // slide.kernel
    return index


@rule("MaxUnpool", 9)
def max_unpool(
    b: Builder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: list[int],
    pads: Ints,
    strides: Ints,
) -> Value:
    x = b.with_rank(x, len(kernel_shape) + 2)
    slides = windows.read_windows(kernel_shape, "", None, pads, strides)
    axes = zip(windows.spatial(b, x), slides)
    sizes: list[Size] = [*b.dims(x)[:2], *((n - 1) * s.stride + s.kernel - s.before - s.after for n, s in axes)]
    sizes = sizes if output_shape is None else b.sizes(output_shape, x.rank)
    require(all(dims.high(b.symbol(size)) >= 0 for size in sizes), "the output would have a negative size")
    zeros, rows = b.fill([b.count(sizes), 1], 0, x.dtype), b.as_count(b.flatten(indices))
    repeats: Repeats = "never" if all(slide.kernel == slide.stride for slide in slides) else "anywhere"
    return b.reshape(b.scatter_rows(zeros, rows, b.unsqueeze(b.flatten(x), 1), repeats=repeats), sizes)


def _pool_by_taps(b: Builder, name: PoolKind, x: Value, slide: Window) -> Value:
    """Pool axis 2 of a 4-D tensor by gathering each window. An average leaves the padding out."""
    if name == "max":
        return b.reduce("max", windows.unfold_axis(b, x, 2, slide, -math.inf), 2)
    met = slide.taps(b, b.dim(x, 2)) - slide.before
    counts = b.reduce("sum", b.cast((met >= 0) & (met < b.dim(x, 2)), x.dtype), 0)
    return b.reduce("sum", windows.unfold_axis(b, x, 2, slide), 2) / b.unsqueeze(b.maximum(counts, 1), 1)
