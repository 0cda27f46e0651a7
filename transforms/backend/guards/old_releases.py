"""Guards for what runtimes before 3.6 lack or get wrong."""

from __future__ import annotations

import math

from onnx2mnn.transforms.backend.emit.ops import binary_table
from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.target import Effect, Quirk, before_3_6
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.facts import last_bit_matters
from onnx2mnn.transforms.ir.ops import Div, Gru, Result, Silu

GRU_MISREADS_BIAS = Quirk(
    "gru-misreads-bias",
    "`RNNSequenceGRU` reads the candidate's recurrent bias out of bounds.",
    shown_by="(float[2,1,1] x, float[1,3,1] w, float[1,6] b) => (y) { y = GRU<hidden_size=1>(x, w, w, b) }",
    on=before_3_6,
    way_round="Take the steps one by one.",
    withholds=Gru,
)


@guard(Silu, Quirk("no-silu", "There is no `SILU`.", Effect.MISSING_KERNEL, on=before_3_6), "late")
def silu_as_product(b: Builder, y: Value) -> Value:
    """Multiply by the sigmoid."""
    return y.args[0] * b.sigmoid(y.args[0])


@guard(
    Div,
    Quirk(
        "estimated-quotient",
        "`REALDIV` multiplies by an estimated reciprocal, so that 1 / 1 is less than 1.",
        on=before_3_6,
    ),
    "late",
)
@shown_by("(float[8] a, float[8] b) => (y) { q = Div(a, b) y = Floor(q) }", {"a": [1] * 8, "b": [1] * 8})
def refine_quotient(b: Builder, y: Value) -> Value | None:
    """Correct the quotient by that of its remainder."""
    x, divisor = y.args
    if not y.is_float or not last_bit_matters(y):
        return None

    def divided(top: Value) -> Value:
        return b.native("BinaryOp", binary_table(Div, y.dtype), [top, divisor], Result(y.dtype, y.shape))[0]

    rough = divided(x)
    correction = divided(x - rough * divisor)
    return b.where(b.not_equal(correction, correction) | (b.abs(correction) >= math.inf), rough, rough + correction)
