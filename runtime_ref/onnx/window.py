"""Has the geometry of a window that slides over the spatial axes of an (N, C, ...) tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size
from onnx2mnn.runtime_ref.onnx.shapes import pad


class WindowAxis(NamedTuple):
    """Describes one axis, on which the window takes `count` positions over `size` elements and their padding."""

    size: int
    kernel: int
    stride: int
    dilation: int
    begin: int
    end: int
    count: int  # type: ignore[assignment]  # hides tuple.count

    @property
    def reach(self) -> int:
        """Return how many elements the window touches, from the start of the padding."""
        return max(self.count - 1, 0) * self.stride + (self.kernel - 1) * self.dilation + 1

    def tap(self, k: int) -> slice:
        """Return the padded elements that the k-th element of the window meets."""
        return slice(k * self.dilation, k * self.dilation + self.count * self.stride, self.stride)


def place_windows(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    may_overhang: bool = False,
) -> list[WindowAxis]:
    """Work out the padding and the number of window positions on each spatial axis.

    With `may_overhang`, an axis that falls short of the window by less than a stride gives one position.
    """
    rank, result = len(sizes), []
    axes = zip(sizes, kernel_shape, strides or [1] * rank, dilations or [1] * rank, strict=True)
    for i, (size, kernel, stride, dilation) in enumerate(axes):
        if min(kernel, stride, dilation) < 1:
            raise ValueError("kernel sizes, strides and dilations must be positive")
        extent = (kernel - 1) * dilation + 1
        begin, end = (pads[i], pads[rank + i]) if pads and auto_pad != "VALID" else (0, 0)
        if auto_pad.startswith("SAME"):
            needed = max((-(-size // stride) - 1) * stride + extent - size, 0)
            begin = needed // 2 if auto_pad == "SAME_UPPER" else needed - needed // 2
            end = needed - begin
        room = size + begin + end - extent
        rounds_up = ceil_mode or (may_overhang and room < 0 < size)
        count = (-(-room // stride) if rounds_up else room // stride) + 1
        if ceil_mode and (count - 1) * stride >= size + begin:  # no window starts in the end padding
            count -= 1
        if count < 0:
            raise ValueError(f"a window of {extent} does not fit an axis of {size}")
        result.append(WindowAxis(size, kernel, stride, dilation, begin, end, count))
    return result


def pad_for_windows(x: Array, axes: Sequence[WindowAxis], fill: Any) -> Array:
    """Add to `x` all the padding that the window touches."""
    pads = [axis.begin for axis in axes] + [max(axis.reach - axis.begin - axis.size, 0) for axis in axes]
    return pad(x, pads, np.array(fill, x.dtype), range(2, x.ndim)) if any(pads) else x


def iterate_taps(axes: Sequence[WindowAxis]) -> Iterator[tuple[Any, ...]]:
    """Yield for each element of the window, in row-major order, the index of what it meets in the padded tensor."""
    for position in np.ndindex(*(axis.kernel for axis in axes)):
        yield (..., *(axis.tap(k) for axis, k in zip(axes, position)))


def overlap_add(columns: Array, axes: Sequence[WindowAxis]) -> Array:
    """Sum windows, given as (N, C, window elements, *positions), into an image, and drop its padding."""
    shape = (*columns.shape[:2], *(max(axis.reach, axis.begin + axis.size) for axis in axes))
    check_size(shape, columns.dtype)
    image: Array = np.zeros(shape, columns.dtype)
    for k, tap in enumerate(iterate_taps(axes)):
        image[tap] += columns[:, :, k]
    return image[(..., *(slice(axis.begin, axis.begin + axis.size) for axis in axes))]
