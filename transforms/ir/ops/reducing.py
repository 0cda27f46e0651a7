"""Defines the primitives that combine the elements along an axis."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal

import numpy as np

from onnx2mnn.limits import MAX_ELEMENTS
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import dims, dtypes
from onnx2mnn.transforms.ir.dtypes import Bounds, DType
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops import ranges
from onnx2mnn.transforms.ir.ops.inference import SameShape
from onnx2mnn.transforms.ir.primitive import Primitive

ReduceName = Literal["sum", "mean", "prod", "max", "min"]


def neutral(name: ReduceName, dtype: DType) -> Any:
    """Return what `max` or `min` gives for no elements."""
    return dtypes.limits_of(dtype)[name == "min"]


def _bound_sign(x: Value) -> Bounds | None:
    return (0, math.inf) if x.bounds[0] >= 0 else None


def _bound_sum(x: Value, count: dims.Dim) -> Bounds | None:
    if not math.isfinite(dtypes.magnitude(x.bounds)):
        return _bound_sign(x)
    most = min(dims.high(count), MAX_ELEMENTS)
    return ranges.fit_to_type((min(x.bounds[0], 0) * most, max(x.bounds[1], 0) * most), x.dtype)


class Reduce(Primitive):
    """Reduces a tensor over some of its axes.

    `axes` are in order, and are negative only if the rank is unknown. `mean` takes floats, and is 0 for none.
    """

    name: ClassVar[ReduceName]
    axes: tuple[int, ...]
    keep: bool

    def infer(self, x: Value) -> Value:
        if x.shape is None:
            return Value(x.dtype, None)
        shape = tuple(1 if i in self.axes else n for i, n in enumerate(x.shape) if self.keep or i not in self.axes)
        count = dims.product(x.shape[axis] for axis in self.axes)
        if self.name in ("max", "min"):
            return Value(x.dtype, shape, x.bounds if dims.low(count) > 0 else None)
        if self.name == "sum":
            return Value(x.dtype, shape, _bound_sum(x, count))
        return Value(x.dtype, shape, _bound_sign(x) if x.is_float else None)

    def fold(self, x: Array) -> Array | None:
        if self.name == "mean":
            count = math.prod(x.shape[axis] for axis in self.axes)
            return np.asarray(x.sum(self.axes, keepdims=self.keep) / max(count, 1))
        start = {"initial": neutral(self.name, x.dtype)} if self.name in ("max", "min") else {}
        return np.asarray(getattr(x, self.name)(self.axes, keepdims=self.keep, **start))

    def trace(self, x: Array) -> Array | None:
        return np.asarray(self.fold(x), object) if self.name in ("sum", "prod") else None


# fmt: off
class ReduceSum(Reduce): name = "sum"
class ReduceMean(Reduce): name = "mean"
class ReduceProd(Reduce): name = "prod"
class ReduceMax(Reduce): name = "max"
class ReduceMin(Reduce): name = "min"
# fmt: on


REDUCTIONS = {kind.name: kind for kind in Reduce.__subclasses__()}


class ArgMax(Primitive):
    """Finds the position of the greatest or the least float along an axis.

    The axis is dropped, and the first of a tie wins.
    """

    axis: int
    smallest: bool

    def infer(self, x: Value) -> Value:
        last = min(dims.high(x.dims[self.axis]), dtypes.INT32_MAX) - 1
        return Value(dtypes.INT64, (*x.dims[: self.axis], *x.dims[self.axis + 1 :]), (0, max(last, 0)))

    def fold(self, x: Array) -> Array:
        return np.asarray(x.argmin(self.axis) if self.smallest else x.argmax(self.axis))


class CumSum(Primitive):
    """Computes running sums. Operands: x and the axis."""

    exclusive: bool
    reverse: bool

    def infer(self, x: Value, axis: Value) -> Value:
        return Value(x.dtype, x.shape, _bound_sum(x, x.dims[axis.scalar]))

    def fold(self, x: Array, axis: Array) -> Array:
        x = np.moveaxis(x, axis.item(), 0)[:: -1 if self.reverse else 1]
        sums = np.cumsum(np.insert(x, 0, 0, axis=0), axis=0)
        return np.moveaxis((sums[:-1] if self.exclusive else sums[1:])[:: -1 if self.reverse else 1], 0, axis.item())


class Softmax(Primitive):
    axis: int
    has_no_masked_rows: bool = False
    """Whether it is known that no row is all -inf."""

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, x.shape, (0, 1))

    def fold(self, x: Array) -> Array:
        weights = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        return np.asarray(weights / weights.sum(self.axis, keepdims=True))


class LayerNorm(SameShape):
    """Normalises over the last `count` axes. Operands: x, and constant gamma and beta of that size, or neither."""

    count: int
    epsilon: float
    rms: bool = False

    def fold(self, x: Array, *affine: Array) -> Array | None:
        axes = tuple(range(-self.count, 0))
        if not x.size:
            return x
        x = x if self.rms else x - x.mean(axes, keepdims=True)
        x = x / np.sqrt(np.square(x).mean(axes, keepdims=True) + self.epsilon)
        gamma, beta = (part.reshape(x.shape[-self.count :]) for part in affine) if affine else (1, 0)
        return np.asarray(x * gamma + beta)
