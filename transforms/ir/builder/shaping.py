"""Adds rearranging and making tensors to the builder. Axes may be negative, and sizes known only at run time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from onnx2mnn.transforms.ir import dims, ops
from onnx2mnn.transforms.ir.builder.sizes import SizeMethods
from onnx2mnn.transforms.ir.graph import Operand, Size, Value
from onnx2mnn.transforms.ir.refusal import require


class ShapingMethods(SizeMethods):
    def reshape(self, x: Value, sizes: Sequence[Size]) -> Value:
        """Reshape `x` to `sizes`, in which a 0 is a real 0.

        One size may be -1, for the rest; that is undefined if the others multiply to 0.
        """
        sizes = [self.size(size) for size in sizes]
        shape = [self.symbol(size) for size in sizes]
        total = None if x.shape is None else dims.product(x.shape)
        if -1 in shape:
            require(shape.count(-1) == 1, "a shape may have only one -1")
            at = shape.index(-1)
            rest = None if total is None else dims.exact_quotient(total, dims.product(shape[:at] + shape[at + 1 :]))
            shape[at] = dims.unknown() if rest is None else rest
            sizes[at] = rest if isinstance(rest, int) else -1
        if isinstance(total, int) and dims.static(tuple(shape)) is not None:
            require(dims.product(shape) == total, f"{total} elements cannot take the shape {sizes}")
        if isinstance(total, int) and all(isinstance(size, int) for size in sizes):
            require(-1 not in sizes, f"{total} elements cannot take the shape {sizes}")
        if tuple(shape) == x.shape:
            return x
        x = source_of_view(x)
        return x if tuple(shape) == x.shape else self.apply(ops.Reshape(shape=tuple(shape)), x, self.vector(sizes))

    def reshape_to(self, x: Value, shape: Value, rank: int | None = None) -> Value:
        """Reshape `x` to a computed vector of sizes. Nothing but its `rank`, if given, is then known of the result."""
        return self.apply(ops.Reshape(shape=None if rank is None else dims.unknown_shape(rank)), x, shape)

    def reshape_like(self, x: Value, other: Value) -> Value:
        return self.reshape_to(x, self.shape(other)) if other.shape is None else self.reshape(x, self.dims(other))

    def flatten(self, x: Value, *cuts: int) -> Value:
        """Merge the axes between the cuts: no cut gives a vector, and one a matrix."""
        if not cuts:
            return self.reshape(x, [-1])
        sizes = self.dims(x)
        return self.reshape(x, [self.count(sizes[a:z]) for a, z in itertools.pairwise([0, *cuts, x.rank])])

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        """Insert axes of size 1. `axes` are their positions in the result."""
        if x.shape is None:
            return self.apply(ops.Unsqueeze(axes=tuple(map(x.any_axis, axes)), shape=None), x) if axes else x
        axes = tuple(sorted({x.axis(axis, len(axes)) for axis in axes}))
        shape = list(x.shape)
        for axis in axes:
            shape.insert(axis, 1)
        return self._apply_view(ops.Unsqueeze(axes=axes, shape=tuple(shape)), x)

    def squeeze(self, x: Value, *axes: int) -> Value:
        if x.shape is None:
            return self.apply(ops.Squeeze(axes=tuple(map(x.any_axis, axes)), shape=None), x) if axes else x
        axes = tuple(sorted({x.axis(axis) for axis in axes}))
        require(all(dims.may_equal(x.shape[i], 1) for i in axes), "a squeezed axis must have size 1")
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return self._apply_view(ops.Squeeze(axes=axes, shape=shape), x)

    def _apply_view(self, prim: ops.View, x: Value) -> Value:
        if prim.shape == x.shape:
            return x
        source = source_of_view(x)
        if source.shape == prim.shape:
            return source
        if source is not x and all(map(self.can_compute, prim.shape or ())):
            return self.reshape(source, [self.compute(dim) for dim in prim.shape or ()])
        return self.apply(prim, x)

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        x = self.with_rank(x, len(perm))
        order = tuple(x.axis(axis) for axis in perm)
        require(len(set(order)) == x.rank, f"{list(perm)} is not a permutation")
        if isinstance(inner := x.prim, ops.Transpose):
            x, order = x.args[0], tuple(inner.perm[axis] for axis in order)
        moved = [axis for axis in order if x.dims[axis] != 1]
        if moved == sorted(moved):
            return x if list(order) == sorted(order) else self.reshape(x, [self.dim(x, axis) for axis in order])
        return self.apply(ops.Transpose(perm=order), x)

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        order = [axis for axis in range(x.rank) if axis != x.axis(source)]
        order.insert(x.axis(target), x.axis(source))
        return self.transpose(x, order)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        values = self.alike(*parts)
        known = next((part for part in values if part.shape is not None), None)
        if known is not None:
            axis = known.axis(axis)
            # Exporters pass an empty vector for "nothing", whatever the rank of the other parts.
            values = [part for part in values if part.shape != (0,)] or values[:1]
            rank = next((part.rank for part in values if part.shape is not None), known.rank)
            values = [self.with_rank(part, rank) for part in values]
            values = [part for part in values if part.dims[axis] != 0] or values[:1]
        return values[0] if len(values) == 1 else self.apply(ops.Concat(axis=values[0].any_axis(axis)), *values)

    def stack(self, parts: Sequence[Value], axis: int = 0) -> Value:
        """Join equal shapes along a new axis."""
        if axis == 0 and all(part.shape == () for part in parts):
            return self.apply(ops.Stack(), *self.alike(*parts))
        return self.concat([self.unsqueeze(part, axis) for part in parts], axis)

    def expand(self, x: Value, sizes: Sequence[Size]) -> Value:
        """Broadcast `x` and `sizes` against each other, as ONNX's Expand does."""
        shape = ops.broadcast_shapes(x.shape, tuple(map(self.symbol, sizes)))
        if shape is not None and shape == x.shape:
            return x
        if shape is not None and x.shape is not None and shape == (1,) * (len(shape) - x.rank) + x.shape:
            return self.unsqueeze(x, *range(len(shape) - x.rank))
        return self.apply(ops.Expand(shape=shape), x, self.vector(sizes)) if sizes else x

    def expand_like(self, x: Value, other: Value) -> Value:
        if other.shape is None:
            return self.apply(ops.Expand(shape=None), x, self.shape(other))
        return self.expand(x, self.dims(other))

    def fill(self, sizes: Sequence[Size], filling: Operand, dtype: DTypeLike = np.float32) -> Value:
        """Make a tensor whose elements are all `filling`. `dtype` applies if that is a Python number."""
        return self.expand(self.reshape(self.value(filling, dtype), []), sizes)

    def tile(self, x: Value, repeats: Sequence[Size]) -> Value:
        x = self.with_rank(x, len(repeats))
        counts = [self.symbol(count) for count in repeats]
        if all(size == 1 or count == 1 for size, count in zip(x.dims, counts)):
            return self.expand(x, repeats)
        shape = tuple(size * count for size, count in zip(x.dims, counts))
        return self.apply(ops.Tile(shape=shape), x, self.vector(repeats))

    def iota(self, count: Size) -> Value:
        """Return the int64 vector 0, 1, ... `count` - 1."""
        count = self.greatest(count, 0)
        return self.apply(ops.Iota(length=self.symbol(count)), self.const(0), self.value(count), self.const(1))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """Reshape a vector so that it broadcasts along `axis` of a tensor of `rank`."""
        return self.unsqueeze(vector, *range(1, rank - axis % rank))


def source_of_view(x: Value) -> Value:
    """Return the tensor that `x` is a reshaping of."""
    while isinstance(x.prim, ops.View):
        x = x.args[0]
    return x
