"""The mark that makes a tensor of random numbers visible to verification."""

from __future__ import annotations

from typing import ClassVar, Literal

from onnx2mnn.transforms.ir.graph import Op, Value
from onnx2mnn.transforms.ir.ops.primitive import MnnOp, Primitive


class Drawn(Primitive):
    """A copy of its operand that no pass merges or sees through. The fields are those of `metadata.Draw`."""

    pure: ClassVar[bool] = False
    output: str
    distribution: Literal["uniform", "normal"]
    a: float
    b: float

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, x.shape)

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Identity")
