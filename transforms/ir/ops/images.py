"""The runtime's kernels that pool and resize [N, C, H, W] images of floats."""

from __future__ import annotations

from typing import Literal

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Coordinates, PoolCount, PoolKind
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.graph import Op, Value
from onnx2mnn.transforms.ir.ops.linear import Packed
from onnx2mnn.transforms.ir.ops.primitive import MnnOp


class Pool(Packed):
    """Without a `kernel` the window is the whole image. `pads` are top, left, bottom, right.

    Every window of a `max` must meet the image, and no result is below -2^24. An average that `counts_padding` counts
    as much of it after the image as there is before.
    """

    name: Literal["max", "average"]
    kernel: tuple[int, int] | None = None
    strides: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)
    counts_padding: bool = False

    def infer(self, x: Value) -> Value:
        sizes = [
            (size + before + after - kernel) // stride + 1
            for size, kernel, stride, before, after in zip(
                x.dims[2:], self.kernel or x.dims[2:], self.strides, self.pads, self.pads[2:]
            )
        ]
        return Value(x.dtype, (*x.dims[:2], *sizes), x.bounds if self.name == "max" else None)

    def emit(self, op: Op) -> MnnOp:
        kernel = self.kernel or (1, 1)
        table = params.Pool(
            kind=PoolKind[self.name.upper()],
            is_global=self.kernel is None,
            kernel_y=kernel[0],
            kernel_x=kernel[1],
            stride_y=self.strides[0],
            stride_x=self.strides[1],
            pad_y=self.pads[0],
            pad_x=self.pads[1],
            pads=None if self.pads[:2] == self.pads[2:] else self.pads,
            ceil=False,
            count=PoolCount.INCLUDE_PADDING if self.counts_padding else PoolCount.EXCLUDE_PADDING,
        )
        return MnnOp("Pooling", table)


class Interp(Packed):
    """Operands: x, and the result's four sizes, or four float scales. `nearest` rounds positions down."""

    mode: Literal["nearest", "linear"]
    coordinates: Coordinates
    sizes: dims.Shape

    @property
    def shape_operands(self) -> tuple[int, ...]:
        return (1,)

    def infer(self, x: Value, target: Value) -> Value:
        return Value(x.dtype, (*x.dims[:2], *self.sizes), x.bounds if self.mode == "nearest" else None)

    def emit(self, op: Op) -> MnnOp:
        return MnnOp(
            "Interp", params.Interp(resize_type=1 if self.mode == "nearest" else 2, coordinates=self.coordinates)
        )
