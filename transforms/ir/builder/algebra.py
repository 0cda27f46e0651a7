"""Adds reductions, matrix products and normalisation to the builder."""

from __future__ import annotations

from collections.abc import Iterable

from onnx2mnn.transforms.ir import dims, dtypes
from onnx2mnn.transforms.ir.builder.indexing import IndexingMethods
from onnx2mnn.transforms.ir.dtypes import BOOL, EXACT_IN_FLOAT, FLOAT32, INT32, INT64, magnitude
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops import REDUCTIONS, ArgMax, CumSum, LayerNorm, MatMul, ReduceName, Softmax
from onnx2mnn.transforms.ir.refusal import require


class AlgebraMethods(IndexingMethods):
    def reduce(self, name: ReduceName, x: Value, axes: int | Iterable[int] | None = None, keep: bool = False) -> Value:
        """Take the `sum`, `mean`, `prod`, `max` or `min` over `axes`, or over all axes.

        An integer mean is truncated.
        """
        if axes is None and x.shape is None:
            total = self.reduce(name, self.flatten(x))
            return self.reshape_to(total, self.ones_per_axis(x)) if keep else total
        listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else list(axes)
        chosen = tuple(sorted({x.any_axis(axis) for axis in listed}))
        if not chosen or (x.shape is not None and all(x.shape[axis] == 1 for axis in chosen)):
            return x if keep else self.squeeze(x, *chosen)
        if not x.is_float and name not in ("max", "min"):
            require(x.dtype != BOOL, f"bool has no {name}")
            if dtypes.is_narrow(x.dtype):
                return self.cast(self.reduce(name, self.cast(x, INT32), chosen, keep), x.dtype)
            if name == "mean":
                return self._average_integers(x, chosen, keep)
        return self.apply(REDUCTIONS[name](axes=chosen, keep=keep), x)

    def _average_integers(self, x: Value, axes: tuple[int, ...], keep: bool) -> Value:
        count = self.greatest(self.count([self.dim(x, axis) for axis in axes]), 1)
        total = self.reduce("sum", x if x.dtype.itemsize == 8 else self.cast(x, INT64), axes, keep)
        mean = total / self.cast(count, total.dtype)
        if x.dtype.itemsize < 8 or magnitude(x.bounds) <= 2**32:  # the sum has not wrapped
            mean = self.assume(mean, bounds=(min(x.bounds[0], 0), max(x.bounds[1], 0)))
        return self.cast(mean, x.dtype)

    def argmax(self, x: Value, axis: int, smallest: bool = False) -> Value:
        """Return the position of the first greatest, or least, entry along `axis`, which is dropped."""
        if x.shape is None:
            return self.around(x, axis, lambda rows: self.argmax(rows, 1, smallest))
        axis = x.axis(axis)
        require(x.dims[axis] != 0, "an empty axis has no greatest entry")
        if not x.is_float and magnitude(x.bounds) > EXACT_IN_FLOAT:
            x, smallest = self.equal(x, self.reduce("min" if smallest else "max", x, axis, keep=True)), False
        return self.apply(ArgMax(axis=axis, smallest=smallest), x if x.is_float else self.cast(x, FLOAT32))

    def cumsum(self, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
        if dtypes.is_narrow(x.dtype):
            return self.cast(self.cumsum(self.cast(x, INT32), axis, exclusive, reverse), x.dtype)
        return self.apply(CumSum(exclusive=exclusive, reverse=reverse), x, self.const(x.axis(axis)))

    def softmax(self, x: Value, axis: int = -1) -> Value:
        return self.apply(Softmax(axis=x.any_axis(axis)), x)

    def layer_norm(
        self,
        x: Value,
        count: int,
        epsilon: float,
        gamma: Value | None = None,
        beta: Value | None = None,
        rms: bool = False,
    ) -> Value:
        """Normalise over the last `count` axes, then scale and shift by whatever broadcasts."""
        y = self.apply(LayerNorm(count=count, epsilon=epsilon, rms=rms), x)
        y = y if gamma is None else y * gamma
        return y if beta is None else y + beta

    def matmul(self, a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
        """Multiply matrices as NumPy's `matmul` does, exactly on integers.

        A constant `b` becomes a convolution later.
        """
        a, b = self.alike(a, b)
        require(a.shape != () and b.shape != (), "a scalar has no matrix product")
        if a.shape is None and b.rank <= 2 and not transpose_a:  # the leading axes, however many, are rows
            return self.around(
                a, -1, lambda rows: self.unsqueeze(self.matmul(self.squeeze(rows, 2), b, False, transpose_b), -1)
            )
        if a.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, 0), b, False, transpose_b), -2 if b.rank > 1 else -1)
        if b.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, 1), transpose_a, False), -1)
        if a.is_float:
            return self.apply(MatMul(transpose_a=transpose_a, transpose_b=transpose_b), a, b)
        inner = a.dims[-2 if transpose_a else -1]
        if magnitude(a.bounds) * magnitude(b.bounds) * dims.high(inner) <= EXACT_IN_FLOAT:
            self.needs_float32("an integer product that is computed in floats")
            product = self.matmul(self.cast(a, FLOAT32), self.cast(b, FLOAT32), transpose_a, transpose_b)
            return self.cast(product, a.dtype)
        a, b = (self.move_axis(x, -1, -2) if flip else x for x, flip in ((a, transpose_a), (b, transpose_b)))
        return self.reduce("sum", self.unsqueeze(a, -1) * self.unsqueeze(b, -3), -2)
