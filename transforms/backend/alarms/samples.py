"""Follows an axis of independent samples, such as the batch, through the ops that keep the samples apart."""

from __future__ import annotations

from typing import NamedTuple

from onnx2mnn.transforms.ir import Op, Value, dims, ops
from onnx2mnn.transforms.ir.dims import Dim

_BY_ELEMENT = (
    *(ops.Elementwise, ops.Expand, ops.Elu, ops.AddRelu, ops.Opaque, ops.Materialize, ops.RandomDraw),
    *(ops.ToInt8, ops.FromInt8),
)
_ON_IMAGES = ops.Conv, ops.CodedConv, ops.Pool, ops.Interp, ops.GridSample, ops.ChannelAffine, ops.ChannelRelu


class SampleAxis(NamedTuple):
    """The position of `samples` in a tensor: along `axis`, each `run` entries long, and then perhaps over again."""

    axis: int
    samples: Dim
    run: Dim = 1

    def fills(self, x: Value) -> bool:
        """Return whether the axis holds each sample once, and nothing else."""
        return self.run == 1 and x.dims[self.axis] == self.samples


def follow_samples(op: Op, position: int, y: Value, place: SampleAxis) -> SampleAxis | None:
    """Return where an operand's samples lie in the result `y`, or None if the op mixes them or cannot be followed."""
    x = op.inputs[position]
    if x.shape is None or y.shape is None:
        return None
    if isinstance(op.prim, ops.View):
        return _follow_through_view(x, y, place) if position == 0 else None
    axis = _follow_axis(op, position, y, place.axis)
    if axis is None:
        return None
    return SampleAxis(axis, y.shape[axis]) if place.fills(x) else place._replace(axis=axis)


def _follow_through_view(x: Value, y: Value, place: SampleAxis) -> SampleAxis | None:
    stride = place.run * dims.product(x.dims[place.axis + 1 :])
    for axis in reversed(range(y.rank)):
        run = dims.exact_quotient(stride, dims.product(y.dims[axis + 1 :]))
        if run is not None and dims.exact_quotient(y.dims[axis], run * place.samples) is not None:
            return SampleAxis(axis, place.samples, run)
    return None


def _follow_axis(op: Op, position: int, y: Value, axis: int) -> int | None:
    """Return the axis of `y` that an operand's `axis` becomes, or None if there is none."""
    prim, x = op.prim, op.inputs[position]
    if isinstance(prim, ops.Gather):
        along = op.inputs[2].scalar
        return along + axis if position else axis if axis < along else axis + y.rank - x.rank if axis > along else None
    if prim.moves is not None and position not in range(len(op.inputs))[prim.moves] and not isinstance(prim, ops.Where):
        return None
    if isinstance(prim, _BY_ELEMENT):
        return axis + y.rank - x.rank
    if isinstance(prim, _ON_IMAGES):
        return 0 if axis == 0 and (position == 0 or isinstance(prim, ops.GridSample)) else None
    match prim:
        case ops.Transpose(perm=perm):
            return perm.index(axis)
        case ops.Stack():
            return axis + 1
        case ops.MatMul():
            turned = prim.transpose_b if position else prim.transpose_a
            outer = x.rank - 2 + (position ^ turned)
            return axis + y.rank - x.rank if axis < x.rank - 2 else y.rank - 2 + position if axis == outer else None
        case ops.Recurrent():
            has_batch = position == 0 or position > (5 if isinstance(prim, ops.Gru) else 3)
            return y.rank - 2 if has_batch and axis == 1 else None
        case ops.Reduce() | ops.ArgMax():
            gone = prim.axes if isinstance(prim, ops.Reduce) else (prim.axis,)
            return None if axis in gone else axis - (y.rank < x.rank) * sum(other < axis for other in gone)
        case ops.Concat() | ops.Split() | ops.Stride() | ops.Softmax():
            return None if axis == prim.axis else axis
        case ops.CumSum():
            return None if axis == op.inputs[1].scalar else axis
        case ops.LayerNorm() | ops.Sort():
            return axis if position == 0 and axis < x.rank - getattr(prim, "count", 1) else None
        case ops.Slice() | ops.Pad() | ops.Tile():
            return axis if x.dims[axis] == y.dims[axis] else None
    return None
