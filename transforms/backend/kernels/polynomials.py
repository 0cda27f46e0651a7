"""Evaluates fitted polynomials in a form that takes few passes over a tensor."""

from __future__ import annotations

from collections.abc import Iterable

from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import SquaredDifference


def multiply_by_quadratics(b: Builder, product: Value, x: Value, factors: Iterable[tuple[float, float]]) -> Value:
    """Multiply `product` by (x - centre)^2 + floor, for each pair of a centre and a floor in `factors`."""
    for centre, floor in factors:
        product = product * (b.binary(SquaredDifference, x, centre) + floor)
    return product
