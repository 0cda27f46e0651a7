"""Adds sizes to the builder: it reads them from tensors, and turns symbolic ones into ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from onnx2mnn.limits import MAX_ELEMENTS
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.builder.arithmetic import ArithmeticMethods
from onnx2mnn.transforms.ir.dims import Atom, Dim, Expr
from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.ir.graph import Size, Value
from onnx2mnn.transforms.ir.ops import Gather, Shape, Squeeze, Stack
from onnx2mnn.transforms.ir.primitive import Primitive
from onnx2mnn.transforms.ir.refusal import FIX_SHAPES, Refusal, require


class SizeMethods(ArithmeticMethods):
    """Computes with sizes, each of which is an int where it is known and a scalar value where it is not.

    Python's arithmetic works on both.

    Sizes are computed from the graph's inputs where possible, so that asking for one does not keep a tensor alive.
    """

    def dim(self, x: Value, axis: int) -> Size:
        """Return the size of `x` along `axis`."""
        if x.shape is None:
            shape = self.apply(Shape(), x)
            return self._pick(shape, axis if axis >= 0 else self.value(self.dim(shape, 0) + axis))
        axis = x.axis(axis)
        size = x.shape[axis]
        return _bound_count(self.compute(size)) if self.can_compute(size) else self._pick(self.apply(Shape(), x), axis)

    def dims(self, x: Value) -> list[Size]:
        return [self.dim(x, axis) for axis in range(x.rank)]

    def count(self, sizes: Sequence[Size]) -> Size:
        """Return the number of elements of a tensor with these sizes."""
        return _bound_count(self.size(functools.reduce(operator.mul, sizes, 1)))

    def shape(self, x: Value) -> Value:
        """Return the sizes of `x` as a vector."""
        return self.apply(Shape(), x) if x.shape is None else self.vector(self.dims(x))

    def rank_of(self, x: Value) -> Value:
        """Return the rank of `x` as a scalar, for a tensor whose rank may be known only at run time."""
        return self.value(self.dim(self.shape(x), 0))

    def ones_per_axis(self, x: Value) -> Value:
        """Return a vector with a 1 for each axis of `x`."""
        return self.shape(x) * 0 + 1

    def size(self, x: Size) -> Size:
        """Return an integer tensor of one element as a `Size`."""
        if not isinstance(x, Value):
            return int(x)
        require(x.size in (1, None), f"an operand of shape {list(x.shape or ())} must have one element")
        if x.const:
            return int(x.scalar)
        x = self.cast(x, INT64)
        if x.shape == ():
            return x
        if x.entries is not None and self.can_compute(x.entries.item()):
            return self.compute(x.entries.item())
        return self.apply(Squeeze(axes=tuple(range(len(x.shape or ()))), shape=()), x)

    def as_size(self, x: Value) -> Size:
        """Return an integer tensor of one element as a `Size`, assumed not to be negative."""
        return self.size(self.as_count(x))

    def sizes(self, vector: Value, length: int | None = None) -> list[Size]:
        """Return the entries of an integer vector, whose length must be known or given."""
        if vector.const:
            return list(vector.ints())
        if vector.shape == ():
            return [self.size(vector)]
        length = length if vector.size is None else vector.size
        if length is None:
            raise Refusal("shape", "the length of an operand is known only at run time", FIX_SHAPES)
        vector = self.cast(self.assume(self.with_rank(vector, 1), shape=(length,)), INT64)
        entries = self.entries(vector)
        return [
            self.compute(entries[i]) if entries is not None and self.can_compute(entries[i]) else self._pick(vector, i)
            for i in range(length)
        ]

    def vector(self, sizes: Sequence[Size]) -> Value:
        """Join sizes into an int64 vector."""
        if not all(isinstance(size, Value) or -(2**63) <= size < 2**63 for size in sizes):
            raise Refusal("limit", "a size is too large: the runtime holds under 2^31 elements", "use smaller sizes")
        if not any(isinstance(size, Value) for size in sizes):
            return self.const(np.array(sizes, np.int64))
        return self.apply(Stack(), *(self.value(self.size(size)) for size in sizes))

    def symbol(self, size: Size) -> Dim:
        """Return `size` as a symbolic `Dim`, to state a result's shape with or to compare it by `dims`."""
        if not isinstance(size, Value):
            return int(size)
        scalar = self.value(self.size(size))
        entries = self.entries(scalar)
        assert entries is not None
        dim: Dim = entries.item()
        self.remember(dim, scalar)
        return dim

    def least(self, a: Size, b: Size) -> Size:
        return self.size(self.minimum(a, b)) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)

    def greatest(self, a: Size, b: Size) -> Size:
        return self.size(self.maximum(a, b)) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)

    def _pick(self, vector: Value, index: Size) -> Size:
        return self.size(self.apply(Gather(), vector, self.value(index), self.const(0)))

    def _find_same_sizes(self, prim: Primitive, result: Value, entries: list[Dim]) -> Value | None:
        """Return the one form that a vector of these sizes takes, whatever ops the exporter spelled it with."""
        if len(result.dims) == 1 and not isinstance(prim, Stack | Shape) and all(map(self.can_compute, entries)):
            return self.vector([self.compute(entry) for entry in entries])
        return super()._find_same_sizes(prim, result, entries)

    def can_compute(self, dim: Dim) -> bool:
        """Return whether this graph has, or can work out, a value that holds the symbolic size."""
        if isinstance(dim, int) or self.recall(dim) is not None:
            return True
        return all(
            atom.origin is not None
            or self.recall(Expr({(atom,): 1})) is not None
            or (bool(atom.operands) and all(map(self.can_compute, atom.operands)))
            for atom in dims.atoms_of(dim)
        )

    def compute(self, dim: Dim) -> Size:
        """Build the value of a symbolic size that `can_compute` accepts."""
        if isinstance(dim, int):
            return dim
        if (known := self.recall(dim)) is not None:
            return known
        total: Size = 0
        for atoms, factor in sorted(dim.terms.items(), reverse=True):
            total = total + functools.reduce(operator.mul, map(self._compute_atom, atoms), 1) * factor
        return self._record(dim, total)

    def _compute_atom(self, atom: Atom) -> Size:
        dim = Expr({(atom,): 1})
        if (known := self.recall(dim)) is not None:
            return known
        if atom.origin:
            x, axis = atom.origin
            return self._pick(self.apply(Shape(), self.context.copied_inputs.get(x, x)), axis)
        combine = {
            "floordiv": operator.floordiv,
            "min": self.least,
            "max": self.greatest,
            "broadcast": lambda a, b: self.where(self.equal(a, 1), b, a),
        }[atom.kind]
        return self._record(dim, functools.reduce(combine, map(self.compute, atom.operands)))

    def _record(self, dim: Expr, size: Size) -> Size:
        """Record that `size` holds `dim`, and return it."""
        if isinstance(size, Value) and not size.const:
            size.entries = np.array(dim, object)
            size._bounds = max(size.bounds[0], dim.low), min(size.bounds[1], dim.high)
            self.remember(dim, size)
        return size


def _bound_count(size: Size) -> Size:
    """Record that `size` counts a tensor's elements, of which there cannot be more than the runtime holds."""
    if isinstance(size, Value):
        size._bounds = max(size.bounds[0], -MAX_ELEMENTS - 1), min(size.bounds[1], MAX_ELEMENTS)
    return size
