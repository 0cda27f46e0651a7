"""Chooses the fast kernels for quotients and matrix products."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.ir import Builder, Value, has_one_use
from onnx2mnn.transforms.ir.analysis import is_moderate, is_power_of_two, may_round_otherwise
from onnx2mnn.transforms.ir.graph import Need
from onnx2mnn.transforms.ir.ops import Conv, Div, MatMul, Transpose


@guard(Div, Quirk.slowness("slow-division", "`REALDIV` divides one element at a time."))
def multiply_by_reciprocal(b: Builder, y: Value) -> Value | None:
    """Multiply by the reciprocal of a constant, where the last bit does not matter."""
    x, divisor = y.args
    if y.is_float and is_moderate(divisor) and (is_power_of_two(divisor.scalar) or _may_estimate(y)):
        return x * (1 / divisor)
    return None


def _may_estimate(quotient: Value) -> bool:
    """Return whether the last bit of a quotient may change.

    Even a rounded operand may be a whole multiple of the divisor, as the sigmoid of 0 is of 0.1.
    """
    return Need.EXACT not in quotient.needs and may_round_otherwise(quotient)


@guard(
    MatMul, Quirk.slowness("matmul-repacks", "`MatMul` packs its weight on every call, and a convolution only once.")
)
def convolve_by_constant_matrix(b: Builder, y: Value) -> Value | None:
    """Write a product by a constant as a 1x1 convolution."""
    prim, (x, weight) = y.prim_as(MatMul), y.args
    if not weight.const or not weight.size or x.shape is None or any(size != 1 for size in weight.dims[:-2]):
        return None
    matrix = b.reshape(weight, b.dims(weight)[-2:])
    kernel = b.unsqueeze(matrix if prim.transpose_b else b.transpose(matrix, [1, 0]), 2, 3)
    if not kernel.const:
        return None
    x = b.move_axis(x, -1, -2) if prim.transpose_a else x
    outputs, inputs = kernel.length(0), kernel.length(1)
    x = b.assume(x, shape=(*x.dims[:-1], inputs))
    rows = b.apply(Conv(), b.reshape(x, [-1, inputs, 1, 1]), kernel, b.const(np.zeros(outputs, np.float32)))
    return b.reshape(rows, [*[1] * (y.rank - x.rank), *b.dims(x)[:-1], outputs])


@guard(MatMul, Quirk.slowness("transpose-copies", "A transposition before a `MatMul` is a copy of its own.", on=ON_CPU))
def read_transposed(b: Builder, y: Value) -> Value | None:
    """Let the product read its second operand transposed, as it can the keys in a cache."""
    prim, (x, turned) = y.prim_as(MatMul), y.args
    if not isinstance(turned.prim, Transpose) or not has_one_use(turned):
        return None
    *outer, rows, columns = range(len(turned.prim.perm))
    if turned.prim.perm != (*outer, columns, rows):
        return None
    return b.apply(replace(prim, transpose_b=not prim.transpose_b), x, turned.args[0])
