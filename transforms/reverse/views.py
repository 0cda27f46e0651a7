"""Adds reshapes so that those which undo each other cancel.

MNN computes matrix products and 1-D convolutions on images, between reshapes. Their rules compute on what was reshaped
and reshape the result. Elementwise ops pass that reshape on, until it meets the one that undoes it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.folding import VIEWS
from onnx2mnn.transforms.reverse.graph import Dim, OnnxValue, Sizes, static_sizes

_LONGEST_CHAIN = 8


def trace_views(x: OnnxValue) -> list[OnnxValue]:
    """Return `x`, and each earlier value that has the same elements in another shape."""
    chain = [x]
    while chain[-1].kind in VIEWS and len(chain) < _LONGEST_CHAIN:
        chain.append(chain[-1].args[0])
    return chain


def reshape(b: OnnxBuilder, x: OnnxValue, target: OnnxValue | Sequence[int], real_zeros: bool = False) -> OnnxValue:
    """Reshape `x`, or return an earlier value that has that shape.

    Unless `real_zeros`, a 0 in `target` copies a size.
    """
    target = b.to_index(target if isinstance(target, OnnxValue) else b.const(target, INT64))
    target = target if target.shape is None or target.rank == 1 else reshape(b, target, [-1])
    listed, chain = target.known_entries(), trace_views(x)
    if listed is None:
        return b.op("Reshape", x, target, allowzero=real_zeros or None)
    copied = [] if real_zeros else [axis for axis, size in enumerate(listed) if size == 0]
    sizes = [(x.shape and x.shape[axis]) or None if axis in copied else size for axis, size in enumerate(listed)]
    if same := _find_with_shape(chain, sizes):
        return same
    if not copied and None not in listed and not (real_zeros and -1 in listed):
        x = chain[-1]
        real_zeros = real_zeros or (x is not chain[0] and -1 not in listed and static_sizes(listed) is None)
    known = _infer_missing_size(sizes, x) if -1 in sizes else sizes
    return b.op("Reshape", x, target, sizes=known, allowzero=real_zeros or None)


def _find_with_shape(chain: Sequence[OnnxValue], sizes: Sizes) -> OnnxValue | None:
    for source in reversed(chain):
        comparable = source.shape is not None and source.rank == len(sizes)
        if comparable and all(size in (own, -1) for size, own in zip(sizes, source.dims)):
            return source
    return None


def _infer_missing_size(sizes: Sizes, x: OnnxValue) -> Sizes:
    """Replace the -1 in `sizes` with what is known of that size."""
    missing: Dim | None = None
    if x.shape is not None and None not in sizes:
        have, want = (Counter(size for size in shape if isinstance(size, str)) for shape in (x.shape, sizes))
        total, part = (math.prod(n for n in shape if isinstance(n, int) and n >= 0) for shape in (x.shape, sizes))
        left = list((have - want).elements())
        if part and want <= have:
            missing = total // part if not left else left[0] if len(left) == 1 and total == part else None
    return [missing if size == -1 else size for size in sizes]


def replay_views(b: OnnxBuilder, chain: Sequence[OnnxValue], source: OnnxValue) -> OnnxValue:
    """Rebuild the first of `chain`, each of which is made from the next, with `source` in place of the last."""
    for step in chain[-2::-1]:
        source = b.op(step.kind, source, *step.args[1:], sizes=step.shape, **step.attributes)
    return source


def to_scalar(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    return reshape(b, x, [])


def to_int_scalar(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    """Return a count or a position as an int64 scalar, as ONNX takes it."""
    return to_scalar(b, b.to_index(x))


def to_int_vector(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    """Return sizes or axes as an int64 vector, as ONNX takes them."""
    return reshape(b, b.to_index(x), [-1])


def unsqueeze(b: OnnxBuilder, x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
    if not axes:
        return x
    if x.shape is not None:
        axes = sorted(range(x.rank + len(axes))[axis] for axis in axes)
        rest = iter(x.dims)
        sizes = [1 if axis in axes else next(rest) for axis in range(x.rank + len(axes))]
        if same := _find_with_shape(trace_views(x), sizes):
            return same
    return b.op("Unsqueeze", x, axes)


def squeeze(b: OnnxBuilder, x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
    if not axes:
        return x
    if x.shape is not None:
        axes = sorted({range(x.rank)[axis] for axis in axes})
        if same := _find_with_shape(trace_views(x), [size for axis, size in enumerate(x.dims) if axis not in axes]):
            return same
    return b.op("Squeeze", x, axes)


def undo_unit_axis(b: OnnxBuilder, x: OnnxValue, axis: int) -> OnnxValue | None:
    """Return `x` without an axis of size 1, if it was made by adding that axis."""
    if x.dims[axis] != 1:
        return None
    if same := _find_with_shape(trace_views(x), x.dims[:axis] + x.dims[axis + 1 :]):
        return same
    return squeeze(b, x, [axis]) if x.const is not None else None


def apply_before_view(b: OnnxBuilder, function: Callable[..., OnnxValue], *operands: OnnxValue) -> OnnxValue:
    """Apply an elementwise `function` to the operands, before the reshape that they share."""
    large = [x for x in operands if x.scalar is None]
    view = next((x for x in large if x.const is None), None)
    if view is None or not view.is_float or view.kind not in ("Reshape", "Unsqueeze") or view.shape is None:
        return function(*operands)
    inner = [_move_before_view(b, x, view) for x in operands]
    found = [x for x in inner if x]
    if len(found) < len(inner):
        return function(*operands)
    y = function(*found)
    return b.op(view.kind, y, view.args[1], sizes=view.shape, **view.attributes)


def _move_before_view(b: OnnxBuilder, x: OnnxValue, view: OnnxValue) -> OnnxValue | None:
    """Return operand `x` as it must be to meet the source of `view`, if that view only makes an image of its source."""
    source, how = view.args
    if how.const is None or source.shape is None or x.shape is None or x.rank > view.rank or view.rank != 4:
        return None
    if view.kind == "Reshape" and view.dims[2:] != (1, 1):
        return None
    if x.scalar is not None:
        return to_scalar(b, x)
    if x.kind == view.kind and x.args[1] is how and x.args[0].shape == source.shape:
        return x.args[0]
    if x.const is None:
        return None
    sizes = (1,) * (view.rank - x.rank) + x.const.shape
    if view.kind == "Unsqueeze":
        axes = how.ints()
        kept = [size for axis, size in enumerate(sizes) if axis not in axes]
        fits = all(size in (1, own) for size, own in zip(sizes, view.dims))
        return b.const(x.const.reshape(kept)) if fits else None
    return b.const(x.const.ravel()) if sizes == (1, view.dims[1], 1, 1) and source.dims[-1:] == sizes[1:2] else None
