"""Guards for what runtimes before 3.6 lack or get wrong. Any file is right there, or does not run."""

from __future__ import annotations

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import BEFORE_3_6, Affected, Effect, Quirk
from onnx2mnn.transforms.ir import Builder, Value, ops

_MISREAD_OFFSET = 8
"""The old kernel looks for the bias this many hidden sizes into its vector, and not two."""


@guard(
    ops.Gru,
    Quirk(
        "gru-misreads-bias",
        "`RNNSequenceGRU` reads the candidate's recurrent bias out of bounds.",
        on=Affected("before 3.4", before=(3, 4)),
        always_guarded=True,
    ),
)
@shown_by("(float[2,1,4] x, float[1,12,4] w, float[1,24] b) => (y) { y = GRU<hidden_size=4>(x, w, w, b) }")
def repeat_bias(b: Builder, y: Value) -> list[Value] | None:
    """Repeat the bias as far as the kernel reads, for every target."""
    prim, operands = y.prim_as(ops.Gru), list(y.args)
    if prim.linear_before_reset:
        return None
    candidate = b.take(operands[5], 0, 2 * prim.hidden, prim.hidden)
    operands[5] = b.concat([operands[5], b.tile(candidate, [_MISREAD_OFFSET - 2])], 0)
    return list(apply_guarded(b, prim, *operands))


@guard(
    ops.CumSum,
    Quirk(
        "cumsum-gives-zeros",
        "A copy of the result of `CumSum` holds only its first entries.",
        on=Affected("3.4", since=(3, 4), before=(3, 5)),
        always_guarded=True,
    ),
)
@shown_by("(float[4] x) => (y) <int64 axis = {0}, int64[1] new = {0}> { c = CumSum(x, axis) y = Unsqueeze(c, new) }")
def store_sums(b: Builder, y: Value) -> Value:
    """Pass the sums through a kernel, for every target."""
    return b.apply(ops.Materialize(), *apply_guarded(b, y.prim, *y.args))


@guard(ops.Silu, Quirk("no-silu", "There is no `SILU`.", Effect.MISSING_KERNEL, on=BEFORE_3_6), "late")
def multiply_by_sigmoid(b: Builder, y: Value) -> Value:
    """Multiply by the sigmoid."""
    return y.args[0] * b.sigmoid(y.args[0])
