"""Moves ops on channels-last images in front of their transposition, so that the transpositions cancel.

TensorFlow's exporters keep NHWC between the convolutions, and transpose before and after each one.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.transforms.ir import Builder, Graph, Value, ops, rewrite
from onnx2mnn.transforms.ir.analysis import is_from_image_op

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _find_image(x: Value) -> Value | None:
    """Return the NCHW image that `x` is the NHWC form of, if it comes from an image op."""
    if not isinstance(x.prim, ops.Transpose) or x.prim.perm != _TO_LAST or not x.is_float:
        return None
    source = x.args[0]
    while isinstance(source.prim, ops.Pad | ops.Slice):
        source = source.args[0]
    return x.args[0] if is_from_image_op(source) else None


def has_channels_last(graph: Graph) -> bool:
    return any(_find_image(op.outputs[0]) is not None for op in graph.walk() if isinstance(op.prim, ops.Transpose))


def _is_free_to_move(x: Value) -> bool:
    """Return whether the NCHW form of `x` needs no copy at run time."""
    if x.shape is None or x.rank > 4 or not x.is_float:
        return False
    height, width, channels = (1, 1, 1, *x.dims)[-3:]
    return x.const is not None or height == width == 1 or channels == 1 or _find_image(x) is not None


def _move_channels_first(b: Builder, x: Value) -> Value:
    return x if x.shape == () else b.transpose(b.unsqueeze(x, *range(4 - x.rank)), _TO_FIRST)


@rewrite((ops.Unary, ops.Binary, ops.Relu, ops.Clip, ops.FakeQuantize, ops.Concat))
def compute_channels_first(b: Builder, y: Value) -> Value | None:
    """Compute an op in NCHW if every operand has an NCHW form already, so that no transposition is added."""
    if not y.is_float or all(_find_image(x) is None for x in y.args) or not all(map(_is_free_to_move, y.args)):
        return None
    prim = ops.Concat(axis=_TO_LAST[y.prim.axis]) if isinstance(y.prim, ops.Concat) else y.prim
    return b.transpose(b.apply(prim, *(_move_channels_first(b, x) for x in y.args)), _TO_LAST)


@rewrite((ops.Pad, ops.Split))
def cut_channels_first(b: Builder, y: Value) -> Sequence[Value] | None:
    """Pad or split an image in NCHW, before it is transposed."""
    if (image := _find_image(y.args[0])) is None:
        return None
    match y:
        case Value(ops.Split(axis=axis, sizes=sizes)):
            parts = b.split(image, _TO_LAST[axis], sizes)
        case Value(ops.Pad(mode=mode), [_, pads, *filling]) if pads.const:
            counts = pads.ints()
            parts = [b.grow(image, [(counts[2 * at], counts[2 * at + 1]) for at in _TO_FIRST], mode, *filling)]
        case _:
            return None
    return [b.transpose(part, _TO_LAST) for part in parts]


@rewrite(ops.ReduceMean)
def average_channels_first(b: Builder, y: Value) -> Value | None:
    """Take the mean of each channel in NCHW, where it then becomes a pool."""
    prim, image = y.prim_as(ops.ReduceMean), _find_image(y.args[0])
    if image is None or prim.axes != (1, 2):
        return None
    means = b.reduce("mean", image, (2, 3), prim.keep)
    return b.transpose(means, _TO_LAST) if prim.keep else means
