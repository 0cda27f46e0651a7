"""Defines the primitives that pool, resize and sample [N, C, H, W] images of floats."""

from __future__ import annotations

from typing import Literal, NamedTuple

from onnx2mnn.schema.enums import Coordinates
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.inference import common_size
from onnx2mnn.transforms.ir.ops.linear import Packed
from onnx2mnn.transforms.ir.primitive import Primitive


class Pool(Packed):
    """Takes the maximum or the average of each window of an image.

    Without a `kernel` the window is the whole image. `pads` are top, left, bottom, right. An average that
    `counts_padding` counts as much of it after the image as there is before. A padded image that falls short of the
    window by no more than `slack` gives one row or column, from the part of the window that it fills.
    """

    name: Literal["max", "average"]
    kernel: tuple[int, int] | None = None
    strides: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)
    counts_padding: bool = False
    slack: tuple[int, int] = (0, 0)

    def infer(self, x: Value) -> Value:
        sizes = []
        for axis, (size, kernel) in enumerate(zip(x.dims[2:], self.kernel or x.dims[2:])):
            room = size + sum(self.pads[axis::2]) - kernel
            sizes.append((room + dims.minimum(dims.maximum(-room, 0), self.slack[axis])) // self.strides[axis] + 1)
        return Value(x.dtype, (*x.dims[:2], *sizes), x.bounds if self.name == "max" else None)


class Filter(NamedTuple):
    """Holds the attributes of ONNX's Resize that say how a value is interpolated."""

    mode: str
    coordinates: str
    rounding: str
    cubic_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation: float = 0.0


class Resize(Primitive):
    """Resizes a tensor of any rank. Operands: x, and for each of `axes` its new size, scale, start and end."""

    filter: Filter
    axes: tuple[int, ...]
    shape: dims.Shape

    def infer(self, x: Value, *stretches: Value) -> Value:
        selects = self.filter.mode == "nearest" and self.filter.coordinates != "tf_crop_and_resize"
        return Value(x.dtype, self.shape, x.bounds if selects else None)


class Interp(Packed):
    """Resizes the rows and columns of an image.

    Operands: x, and the result's four sizes, or four float scales. `nearest` rounds positions down.
    """

    mode: str
    coordinates: Coordinates
    sizes: dims.Shape
    shape_operands = (1,)

    def infer(self, x: Value, target: Value) -> Value:
        return Value(x.dtype, (*x.dims[:2], *self.sizes), x.bounds if self.mode == "nearest" else None)


class GridSample(Packed):
    """Computes ONNX's GridSample. Operands: x and the grid."""

    mode: str
    padding: str
    align_corners: bool

    def infer(self, x: Value, grid: Value) -> Value:
        return Value(x.dtype, (common_size(x.dims[0], grid.dims[0]), x.dims[1], *grid.dims[1:-1]))


class RoiAlign(Packed):
    """Computes ONNX's RoiAlign. Operands: x, boxes that are scaled already, and the number of each box's image."""

    height: int
    width: int
    sampling_ratio: int
    aligned: bool
    is_max: bool = False

    def infer(self, x: Value, boxes: Value, images: Value) -> Value:
        return Value(x.dtype, (boxes.dims[0], x.dims[1], self.height, self.width))
