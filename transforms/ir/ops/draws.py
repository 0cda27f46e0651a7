"""Defines the primitives for random numbers."""

from __future__ import annotations

from typing import Literal

from onnx2mnn.transforms.ir.dims import Dim
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.inference import SameShape
from onnx2mnn.transforms.ir.primitive import Primitive


class RandomDraw(SameShape):
    """Copies random numbers in a way that no pass sees through, so that `verify` finds them. See `metadata.Draw`."""

    pure = False
    output: str
    distribution: Literal["uniform", "normal"]
    a: float
    b: float


class RandomStream(Primitive):
    """Gives random numbers that are the same in every call, and differ from every other op's.

    Its operand is a vector that holds their count.
    """

    pure = False
    shape_operands = (0,)
    distribution: Literal["uniform", "normal"]
    seed: int
    a: float
    b: float
    length: Dim

    def infer(self, count: Value) -> Value:
        return Value(FLOAT32, (self.length,))


class CallCounter(Primitive):
    """Gives the number of calls so far, as a vector of one int32.

    An app may feed a seed in its place, by the name `port`.
    """

    pure = False
    port: str

    def infer(self) -> Value:
        return Value(INT32, (1,))
