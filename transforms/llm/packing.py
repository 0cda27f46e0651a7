"""Keeps a decoder's residual stream as images [positions, channels, 1, 1], which is what its projections read and give.

The back end then leaves it in the packed layout from the first layer to the last.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from onnx2mnn.transforms.ir import Builder, Context, Value, dims, ops, rewrite
from onnx2mnn.transforms.ir.builder.shaping import source_of_view
from onnx2mnn.transforms.ir.rewriting import Sweep, prune, rewrites_in
from onnx2mnn.transforms.passes.simplify import views


def pack_residual_stream(context: Context) -> None:
    """Rewrite a simplified decoder, and give the new values their ids."""
    Sweep([_normalize_images, _combine_images, *rewrites_in(views)], Counter())(context)
    prune(context.graph)
    context.assign_ids()


def _is_view_of_image(x: Value) -> bool:
    source = source_of_view(x)
    return source is not x and bool(x.shape and source.shape) and source.dims[1:] == (x.dims[-1], 1, 1)


def _as_image(b: Builder, x: Value) -> Value:
    return b.reshape(x, [-1, x.length(-1), 1, 1])


def _restore_shape(b: Builder, image: Value, y: Value) -> Value:
    return b.reshape(image, [size if isinstance(size, int) else -1 for size in y.dims])


def _has_one_row_for_each_position(b: Builder, y: Value) -> bool:
    return bool(y.shape) and y.is_float and dims.product(y.dims[:-1]) == b.graph.inputs[0].dims[0]


@rewrite(ops.LayerNorm)
def _normalize_images(b: Builder, y: Value) -> Value | None:
    prim, (x, *affine) = y.prim_as(ops.LayerNorm), y.args
    if prim.count != 1 or not _has_one_row_for_each_position(b, y) or not isinstance(y.dims[-1], int):
        return None
    return _restore_shape(b, b.apply(replace(prim, count=3), _as_image(b, x), *affine), y)


@rewrite((ops.Unary, ops.Add, ops.Sub, ops.Mul))
def _combine_images(b: Builder, y: Value) -> Value | None:
    if not _has_one_row_for_each_position(b, y) or not any(map(_is_view_of_image, y.args)):
        return None
    if not all(x.shape == y.shape or x.scalar is not None for x in y.args):
        return None
    operands = (_as_image(b, x) if x.shape == y.shape else b.reshape(x, []) for x in y.args)
    return _restore_shape(b, b.apply(y.prim, *operands), y)
