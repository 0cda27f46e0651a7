"""Joins single entries along the last axis by a transposition, as `torch.stack(parts, -1)` needs."""

from __future__ import annotations

from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims
from onnx2mnn.transforms.ir.ops import Concat

_SMALLEST = 4096
"""On fewer elements there is nothing to gain."""


@guard(
    Concat,
    Quirk.slowness("slow-last-axis-concat", "A `Concat` calls `memcpy` for each row, even of one element.", on=ON_CPU),
)
def join_planes_first(b: Builder, y: Value) -> Value | None:
    """Join the parts as whole planes, and transpose them."""
    if y.shape is None or y.rank < 2 or y.prim_as(Concat).axis != y.rank - 1 or not y.is_float:
        return None
    if any(x.shape is None or x.dims[-1] != 1 for x in y.args):
        return None
    axis = int(y.rank > 2)  # an image then has its channels where a convolution wants them
    if dims.high(dims.product(y.dims[axis:-1])) < _SMALLEST:
        return None
    planes = [b.unsqueeze(b.squeeze(x, -1), axis) for x in y.args]
    return b.move_axis(b.concat(planes, axis), axis, -1)
