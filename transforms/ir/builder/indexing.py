"""Adds reading and writing parts of tensors to the builder. Negative indices count from the end, as in ONNX."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from onnx2mnn.transforms.ir import dims, ops
from onnx2mnn.transforms.ir.builder.shaping import ShapingMethods
from onnx2mnn.transforms.ir.dtypes import INT32_MAX, INT64
from onnx2mnn.transforms.ir.graph import Operand, Size, Value
from onnx2mnn.transforms.ir.ops import Gather, Pad, PadMode, ReduceProd, Repeats, ScatterRows, Slice, Split, Stride
from onnx2mnn.transforms.ir.refusal import require


class IndexingMethods(ShapingMethods):
    def wrap(self, indices: Value, length: Size) -> Value:
        """Return indices into `length` entries, with the negative ones counted from the end."""
        require(not indices.is_float, "indices must be integers")
        indices = self.cast(indices, INT64)
        if indices.const and isinstance(length, int) and indices.size:
            low, high = indices.bounds
            require(-length <= low and high < length, f"the index {low if low < -length else high} is out of range")
        indices = self.as_index(indices)
        if indices.bounds[0] >= 0:
            return indices
        if indices.bounds[1] < 0:
            return self.as_count(indices + length)
        return self.apply(ops.Mod(wraps_index=True), indices, self.value(self.greatest(length, 1)))

    def as_index(self, indices: Value) -> Value:
        """Return integers as int64, assumed to fit int32 since they count the elements of a tensor."""
        return self.assume(self.cast(indices, INT64), bounds=(-INT32_MAX - 1, INT32_MAX))

    def check_indices(self, indices: Value, length: Size) -> Value:
        """Return the model's own indices into `length` entries, and make a call fail if one is out of range."""
        require(not indices.is_float, "indices must be integers")
        indices, fewest = self.as_index(indices), self.value(length).bounds[0]
        if indices.const and isinstance(length, int):
            return indices  # `wrap` refuses the model
        low, high = indices.bounds
        if high >= fewest:
            self.check((high if indices.const else indices) >= self.value(length), "an index is out of range")
        if low < -fewest:
            self.check((low if indices.const else indices) < -self.value(length), "an index is out of range")
        return indices

    def count_around(self, x: Value, axis: int) -> tuple[Size, Size]:
        """Return the product of the sizes before `axis` and that of the others, even if the rank is unknown."""
        shape = self.shape(x)
        return self._multiply(self.slice(shape, 0, 0, axis)), self._multiply(self.slice(shape, 0, axis))

    def _multiply(self, sizes: Value) -> Size:
        return self.as_size(self.apply(ReduceProd(axes=(0,), keep=False), sizes))

    def around(self, x: Value, axis: int, apply: Callable[[Value], Value]) -> Value:
        """Apply an operation along `axis`, even if the rank is unknown.

        `apply` maps [outer, length, inner] to [outer, ..., inner].
        """
        shape = self.shape(x)
        before, after = self.slice(shape, 0, 0, axis), self.vector([]) if axis == -1 else self.slice(shape, 0, axis + 1)
        y = apply(self.reshape(x, [self._multiply(before), self.dim(x, axis), self._multiply(after)]))
        return self.reshape_to(y, self.concat([before, self.slice(self.shape(y), 0, 1, -1), after], 0))

    def gather(self, x: Value, indices: Value | int | Sequence[int], axis: int = 0) -> Value:
        if not isinstance(indices, Value):
            indices = self.const(np.asarray(indices, np.int64))
        if x.shape is None and axis < 0:
            return self.around(x, axis, lambda rows: self.gather(rows, indices, 1))
        axis = x.any_axis(axis)
        require(not indices.is_float, "indices must be integers")
        wraps = not indices.const and indices.bounds[0] < 0
        if indices.const:
            indices = self.wrap(indices, self.dim(x, axis))
        if indices.shape == () and indices.const and x.shape is not None and (x.rank > 1 or x.is_float):
            return self.squeeze(self.take(x, axis, indices.scalar, 1), axis)  # a slice merges with other copies
        return self.apply(Gather(wraps=wraps), x, self.as_index(indices), self.const(axis))

    def scatter_rows(
        self, data: Value, rows: Value, updates: Value, combine: str = "assign", repeats: Repeats = "never"
    ) -> Value:
        """Return `data` [M, S] after `data[rows] = updates`, for rows [N] that are not negative and updates [N, S]."""
        return self.apply(
            ScatterRows(combine=combine, repeats=repeats), self.unsqueeze(rows, 1), updates, self.shape(data), data
        )

    def take(self, x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        """Return `count` entries along `axis`, `step` apart, from `start` on. All of them must exist."""
        if x.shape is None and axis < 0:
            return self.around(x, axis, lambda rows: self.take(rows, 1, start, count, step))
        axis = x.any_axis(axis)
        length = self.symbol(count)
        shape = None if x.shape is None else (*x.shape[:axis], length, *x.shape[axis + 1 :])
        if shape is not None and shape == x.shape and (step > 0 or length == 1):
            return x
        if step != 1 and dims.high(length) > 1:
            return self.apply(Stride(axis=axis, step=step, shape=shape), x, self.value(start), self.value(count))
        return self.apply(Slice(shape=shape), x, *(self.vector([n]) for n in (start, start + count, axis, 1)))

    def slice(self, x: Value, axis: int, start: Size | None = None, stop: Size | None = None, step: Size = 1) -> Value:
        """Return `x[start:stop:step]` along `axis`, with bounds clamped as ONNX's Slice does."""
        length = self.dim(x, axis)
        step = self.size(step)
        if isinstance(step, Value):
            return self._slice_by_unknown_step(x, axis, length, start, stop, step)
        require(step, "a step must not be 0")
        step = max(-INT32_MAX, min(step, INT32_MAX))
        if step > 0:
            first = 0 if start is None else self._clamp(start, length, 0, length)
            span = (length if stop is None else self._clamp(stop, length, 0, length)) - first
        else:
            first = length - 1 if start is None else self._clamp(start, length, 0, length - 1)
            span = first - (-1 if stop is None else self._clamp(stop, length, -1, length - 1))
        count = self.greatest(span if abs(step) == 1 else (span - 1) // abs(step) + 1, 0)
        return self.take(x, axis, self.greatest(first, 0), count, step)

    def _slice_by_unknown_step(
        self, x: Value, axis: int, length: Size, start: Size | None, stop: Size | None, step: Value
    ) -> Value:
        assert start is not None and stop is not None
        back = self.cast(step < 0, INT64)
        first = self._clamp(start, length, 0, length - back)
        span = (self._clamp(stop, length, -back, length - back) - first) * (1 - 2 * back)
        stride = self.maximum(self.abs(self.maximum(step, -INT32_MAX)), 1)
        positions = self.iota((span - 1) // stride + 1) * step + first
        return self.gather(x, self.as_count(positions), axis)

    def _clamp(self, bound: Size, length: Size, low: Size, high: Size) -> Size:
        """Return a slice's bound, counted from the front and moved into `low..high`."""
        bound = self.size(bound)
        if isinstance(bound, int) and abs(bound) >= INT32_MAX:
            return high if bound > 0 else self.least(low, high)
        if isinstance(bound, int):
            bound = bound + length if bound < 0 else bound
        elif bound.bounds[0] < 0:
            bound = self.minimum(self.maximum(bound, -INT32_MAX), high)
            bound = bound + self.where(bound < 0, length, 0)
        return self.least(self.greatest(bound, low), high)

    def flip(self, x: Value, axis: int) -> Value:
        return self.slice(x, axis, step=-1)

    def split(self, x: Value, axis: int, sizes: Sequence[Size]) -> list[Value]:
        """Split `x` into consecutive parts, whose sizes add up to that of the axis."""
        axis = x.any_axis(axis)
        known = tuple(size for size in sizes if isinstance(size, int) and size > 0)
        if len(known) == len(sizes) and x.shape is not None:
            total = x.dims[axis]
            require(dims.may_equal(total, sum(known)), f"the parts {list(known)} do not add up to {total}")
            if len(known) > 1 and x.const is None and x.size != 0 and (x.is_float or self.entries(x) is None):
                return list(self.apply_all(Split(axis=axis, sizes=known), x))
        starts = itertools.accumulate(sizes[:-1], initial=0)
        return [self.take(x, axis, start, size) for start, size in zip(starts, sizes)]

    def pad(
        self, x: Value, pads: Sequence[tuple[Size, Size]], mode: PadMode = "constant", filling: Operand = 0
    ) -> Value:
        """Add (before, after) entries to each axis; negative counts remove them."""
        x = self.with_rank(x, len(pads))
        added = [(self.greatest(before, 0), self.greatest(after, 0)) for before, after in pads]
        removed = [(ahead - before, behind - after) for (before, after), (ahead, behind) in zip(pads, added)]
        if mode == "constant":  # more may be removed at one end than there was before the other end grew
            return self._crop(self.grow(x, added, mode, filling), removed)
        return self.grow(self._crop(x, removed), added, mode, filling)

    def _crop(self, x: Value, counts: Sequence[tuple[Size, Size]]) -> Value:
        for axis, (before, after) in enumerate(counts):
            before, after = self.greatest(before, 0), self.greatest(after, 0)
            x = self.take(x, axis, before, self.dim(x, axis) - before - after)
        return x

    def grow(self, x: Value, added: Sequence[tuple[Size, Size]], mode: PadMode, filling: Operand = 0) -> Value:
        """Pad `x` with one Pad primitive. That cannot fold negative counts, and only the first guards take them."""
        value = self.reshape(self.value(filling, x.dtype), [])
        counts = [count for pair in added for count in pair]
        if not any(isinstance(count, Value) or count for count in counts):
            return x
        shape = tuple(size + self.symbol(before) + self.symbol(after) for size, (before, after) in zip(x.dims, added))
        extra = [value] if mode == "constant" and value.scalar != 0 else []
        return self.apply(Pad(mode=mode, shape=shape), x, self.vector(counts), *extra)
