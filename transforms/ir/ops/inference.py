"""Holds what primitives share in working out the types, shapes and bounds of their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.dims import Dim, Shape
from onnx2mnn.transforms.ir.dtypes import Bounds, DType
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.primitive import Primitive
from onnx2mnn.transforms.ir.refusal import invalid, require


class Result(NamedTuple):
    """Holds the type, shape and bounds of a result, for a primitive that is told them."""

    dtype: DType
    shape: Shape | None
    bounds: Bounds | None = None


class Declared(Primitive):
    """Serves as the base of primitives whose results are stated, and not inferred."""

    results: tuple[Result, ...]

    def infer(self, *inputs: Value) -> list[Value]:
        return [Value(*result) for result in self.results]


class SameShape(Primitive):
    """Serves as the base of primitives whose result has the type and shape of the first operand, and no bounds."""

    def infer(self, x: Value, *others: Value) -> Value:
        return Value(x.dtype, x.shape)


def broadcast_shapes(*shapes: Shape | None) -> Shape | None:
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if not result:
            result = shape
        elif shape and shape != result:
            pad = len(shape) - len(result)
            sizes = [dims.broadcast(a, b) for a, b in zip((1,) * pad + result, (1,) * -pad + shape)]
            if None in sizes:
                raise invalid(f"the shapes {list(result)} and {list(shape)} do not broadcast")
            result = tuple(size for size in sizes if size is not None)
    return result


def union_bounds(values: Sequence[Value]) -> Bounds:
    return min(value.bounds[0] for value in values), max(value.bounds[1] for value in values)


def common_size(*sizes: Dim) -> Dim:
    """Return the one size that a valid model gives all of `sizes`, and refuse known sizes that differ.

    Of unknown sizes the last wins, since a cache comes before what is new.
    """
    known = {size for size in sizes if isinstance(size, int)}
    require(len(known) <= 1, f"the sizes {sorted(known)} must be equal")
    return known.pop() if known else sizes[-1]
