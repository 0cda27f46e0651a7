"""These kernels compute Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size, lay_along, to_ints, wrap_axis
from onnx2mnn.runtime_ref.onnx.registry import before, kernel, since

_TIE = 1e-6  # a coordinate this close to a half is a half that float32 has missed


def cubic_weight(distance: Array, a: float) -> Array:
    d = np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


def _map_coordinates(mode: str, size: int, count: int, scale: Array, length: Array, start: Array, end: Array) -> Array:
    """Return where each of `count` outputs lies in the input. `length` is `count` before it was rounded down.

    This is float32, as in ONNX Runtime, because the rounding decides which element is the nearest.
    """
    i = np.arange(count, dtype=np.float32)
    match mode:
        case "half_pixel":
            return (i + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return (size / 2 * (1 - count / length) + (i.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
        case "pytorch_half_pixel":
            return (i + 0.5) / scale - 0.5 if count > 1 else i
        case "align_corners":
            return i * (size - 1) / (count - 1) if count > 1 else i
        case "asymmetric":
            return i / scale
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
        case "tf_crop_and_resize" if count > 1:
            return start * (size - 1) + i * (end - start) * (size - 1) / (count - 1)
        case "tf_crop_and_resize":
            return i + 0.5 * (start + end) * (size - 1)
    raise ValueError(f"coordinate_transformation_mode {mode} is unknown")


def _round_coordinates(at: Array, mode: str, scale: float) -> Array:
    if mode == "before opset 11":
        mode = "ceil" if scale < 1 else "floor"
    at = at.astype(np.float64)
    rounded = {"floor": np.floor(at), "ceil": np.ceil(at)}
    rounded |= {"round_prefer_floor": np.ceil(at - 0.5 - _TIE), "round_prefer_ceil": np.floor(at + 0.5 + _TIE)}
    return rounded[mode].astype(np.intp)


def _interpolate(x: Array, axis: int, at: Array, cubic: float | None, shrink: float, exclude_outside: int) -> Array:
    """Resample one axis with a linear or cubic filter, stretched by 1 / `shrink` against aliasing."""
    radius = math.ceil((1 if cubic is None else 2) / shrink)
    check_size((2 * radius, at.size), np.float64)
    index = np.floor(at).astype(np.intp) + np.arange(1 - radius, radius + 1)[:, None]
    distance = (index - at) * shrink
    weights = np.maximum(1 - np.abs(distance), 0) if cubic is None else cubic_weight(distance, cubic)
    if exclude_outside:
        weights *= (index >= 0) & (index < x.shape[axis])
    sums = weights.sum(0)
    weights = (weights / np.where(sums == 0, 1, sums)).astype(x.dtype)
    return sum(x.take(row, axis, mode="clip") * lay_along(weight, axis, x.ndim) for row, weight in zip(index, weights))


def _resolve_sizes(
    old: list[int], scales: Array | None, sizes: Array | None, policy: str
) -> tuple[list[int], Array, Array]:
    """Return the new size of each resized axis, its scale, and its size before rounding."""
    lengths = np.array(old, np.float32)
    if sizes is None or sizes.size == 0:
        scales = np.asarray(scales, np.float32)
        return to_ints(np.floor(scales * lengths)), scales, scales * lengths
    wanted = sizes.astype(np.float32)
    scales = wanted / lengths
    if policy == "stretch":
        return to_ints(sizes), scales, wanted
    scales[:] = {"not_larger": scales.min(), "not_smaller": scales.max()}[policy]
    return to_ints(np.floor(scales * lengths + 0.5)), scales, scales * lengths


@kernel("Resize", opsets=since(11), widen=True)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Array:
    chosen = [wrap_axis(x, axis) for axis in axes or range(x.ndim)]
    old = [x.shape[axis] for axis in chosen]
    counts, factors, lengths = _resolve_sizes(old, scales, sizes, keep_aspect_ratio_policy)
    new = dict(zip(chosen, counts, strict=True))
    check_size([new.get(axis, size) for axis, size in enumerate(x.shape)], x.dtype)
    crop = coordinate_transformation_mode == "tf_crop_and_resize"
    box = roi.astype(np.float32).reshape(2, -1).T if crop and roi is not None else [(0, 1)] * len(chosen)
    cubic = {"nearest": None, "linear": None, "bilinear": None, "cubic": cubic_coeff_a}[mode]
    y, outside = x if mode == "nearest" or x.dtype.kind == "f" else x.astype(np.float64), np.False_
    for k in np.argsort(factors, kind="stable"):  # shrinking first keeps what is in between small
        axis, size, scale = chosen[k], x.shape[chosen[k]], factors[k]
        if counts[k] == size and (size == 0 or (scale == 1 and tuple(box[k]) == (0, 1))):
            continue
        at = _map_coordinates(coordinate_transformation_mode, size, counts[k], scale, lengths[k], *box[k])
        if mode == "nearest":
            y = y.take(_round_coordinates(at, nearest_mode, scale), axis, mode="clip")
        else:
            y = _interpolate(y, axis, at, cubic, min(float(scale), 1) if antialias else 1, exclude_outside)
        if crop:
            outside = outside | lay_along((at < 0) | (at > size - 1), axis, x.ndim)
    if y.dtype != x.dtype:
        y = np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)
    return np.where(outside, np.array(extrapolation_value).astype(x.dtype), y) if crop else y


@kernel("Upsample", widen=True)
@kernel("Resize", opsets=before(11), widen=True)
def upsample(x: Array, scales: Array, *, mode: str) -> Array:
    return resize(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="before opset 11"
    )
