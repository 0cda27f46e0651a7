"""Writes a Resize as the runtime's `Interp` where that is right, and as gathers elsewhere."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.schema.enums import Coordinates
from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value, ops, rewrite, windows
from onnx2mnn.transforms.ir.ops import Filter, Interp
from onnx2mnn.transforms.ir.resizing import (
    OLD_ROUNDING,
    AxisResize,
    floor_to_size,
    resize_by_gathering,
    size_ratio,
    to_float,
)

_NATIVE = {
    "half_pixel": Coordinates.HALF_PIXEL,
    "pytorch_half_pixel": Coordinates.PYTORCH_HALF_PIXEL,
    "align_corners": Coordinates.ALIGN_CORNERS,
    "asymmetric": Coordinates.ASYMMETRIC,
}


def _unpack_resize(b: Builder, y: Value) -> tuple[Value, dict[int, AxisResize], Filter]:
    prim, (x, *operands) = y.prim_as(ops.Resize), y.args
    rows = zip(prim.axes, *(operands[field::4] for field in range(4)))
    return x, {axis: AxisResize(b.dim(x, axis), b.size(size), *rest) for axis, size, *rest in rows}, prim.filter


@guard(ops.Resize, Quirk("interp-cubic", "`Interp` is wrong for cubic filters, and for ties in nearest mode."))
@shown_by('(float[1,1,2,2] x) => (y) <float[4] s = {1,1,2,2}> { y = Resize<mode="cubic">(x, , s) }')
def gather_taps(b: Builder, y: Value) -> Value | None:
    """Gather the neighbouring pixels and weight them, unless each pixel only repeats."""
    x, stretches, how = _unpack_resize(b, y)
    is_right = how.mode == "linear" or _repeats_pixels(stretches, how)
    return None if is_right else resize_by_gathering(b, x, stretches, how)


@rewrite(ops.Resize)
def choose_resize_kernel(b: Builder, y: Value) -> Value:
    native = _resize_by_interp(b, *_unpack_resize(b, y))
    return resize_by_gathering(b, *_unpack_resize(b, y)) if native is None else native


def _resize_by_interp(b: Builder, x: Value, stretches: dict[int, AxisResize], how: Filter) -> Value | None:
    """Return the result from `Interp`, if it has such a filter for such axes."""
    if x.rank not in (3, 4) or min(stretches) < 2 or not x.is_float:
        return None
    scales = [stretches[axis].scale.scalar if axis in stretches else 1.0 for axis in range(x.rank)]
    sizes = [stretches[axis].new_size if axis in stretches else size for axis, size in enumerate(b.dims(x))]
    if _repeats_pixels(stretches, how):
        # The middle of a step is safe from the rounding of 1 / scale.
        exact = all(int(scale).bit_count() == 1 for scale in scales)
        coordinates = Coordinates.ASYMMETRIC if exact else Coordinates.TF_HALF_PIXEL
    elif how.coordinates in _NATIVE and not how.antialias:
        coordinates = _NATIVE[how.coordinates]
    else:
        return None
    if x.rank == 3:
        scales.insert(windows.ROW_AXIS, 1.0)
        sizes.insert(windows.ROW_AXIS, 1)
    if all(s.scale is size_ratio(b, s.new_size, s.size) for s in stretches.values()) and not _are_whole(scales):
        target = b.vector(sizes)
    elif None not in scales and all(_size_follows_scale(b, stretch) for stretch in stretches.values()):
        target = b.const(scales)
    else:
        return None
    prim = Interp(mode=how.mode, coordinates=coordinates, sizes=tuple(map(b.symbol, sizes[2:])))
    return windows.from_image(b, b.apply(prim, windows.as_image(b, x), target), x.rank)


def _are_whole(scales: Sequence[float | None]) -> bool:
    return all(scale is not None and scale.is_integer() for scale in scales)


def _size_follows_scale(b: Builder, stretch: AxisResize) -> bool:
    """Return whether the new size is the one that the scale gives, rounded down."""
    if _are_whole([stretch.scale.scalar]):
        return True
    return b.symbol(stretch.new_size) == b.symbol(floor_to_size(b, to_float(b, stretch.size) * stretch.scale))


def _repeats_pixels(stretches: dict[int, AxisResize], how: Filter) -> bool:
    return how.mode == "nearest" and all(_only_repeats(stretch, how) for stretch in stretches.values())


def _only_repeats(stretch: AxisResize, how: Filter) -> bool:
    """Return whether the nearest elements are each element in turn, a whole number of times."""
    if not _are_whole([stretch.scale.scalar]) or how.coordinates == "tf_crop_and_resize":
        return False
    if how.coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
        halves_round_down = (how.coordinates, how.rounding) == ("asymmetric", "round_prefer_floor")
        return how.rounding in ("floor", OLD_ROUNDING) or (stretch.scale.scalar == 2 and halves_round_down)
    return how.coordinates != "align_corners" and how.rounding.startswith("round")
