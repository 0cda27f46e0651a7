"""Guards for what runtimes before 3.6 lack or get wrong."""

from __future__ import annotations

from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.target import Effect, Quirk, before_3_6
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import Gru, Silu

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
