"""Defines the primitives that make a call fail when the app misuses the model."""

from __future__ import annotations

from onnx2mnn.transforms.ir.dtypes import BOOL, INT32
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.primitive import Primitive


class Check(Primitive):
    """Marks a call as not valid if any element of the operand is true. The op stays, though nothing uses its result."""

    message: str

    def infer(self, fault: Value) -> Value:
        return Value(BOOL, ())


class Fail(Primitive):
    """Gives its first operand, the vector [0], if its second, a vector of one count, is 1. Otherwise the call fails."""

    shape_operands = (1,)

    def infer(self, zero: Value, count: Value) -> Value:
        return Value(INT32, (1,), (0, 1))  # with exact bounds, the ops that keep it alive would be dropped


class Measure(Primitive):
    """Gives the sizes that a tensor really has, which `Shape` would take from its declaration."""

    def infer(self, x: Value) -> Value:
        return Value(INT32, (x.rank,))
