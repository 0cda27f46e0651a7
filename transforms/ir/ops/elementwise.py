"""Primitives that work element by element."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, DataType, UnaryKind
from onnx2mnn.schema.lazy import Array, Lazy, Mapped
from onnx2mnn.transforms.ir import dims, dtypes
from onnx2mnn.transforms.ir.dims import Dim
from onnx2mnn.transforms.ir.dtypes import BOOL, Bounds, DType
from onnx2mnn.transforms.ir.graph import Op, Value
from onnx2mnn.transforms.ir.ops import ranges
from onnx2mnn.transforms.ir.ops.primitive import LayoutNeed, MnnOp, Primitive, broadcast_shapes, union_bounds

Function = Callable[..., Any]


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


_SAME_NAME = ("abs", "floor", "ceil", "square", "sqrt", "exp", "log", "sin", "cos", "tan", "asin", "acos", "atan")
_SAME_NAME_TOO = ("reciprocal", "log1p", "acosh", "sinh", "asinh", "atanh", "sign", "round", "cosh", "expm1", "tanh")
UNARY: dict[str, tuple[UnaryKind, Function]] = {
    **{name: (UnaryKind[name.upper()], getattr(np, name)) for name in _SAME_NAME + _SAME_NAME_TOO},
    "neg": (UnaryKind.NEG, np.negative),
    "rsqrt": (UnaryKind.RSQRT, lambda x: 1 / np.sqrt(x)),
    "erf": (UnaryKind.ERF, _erf),
    "sigmoid": (UnaryKind.SIGMOID, _sigmoid),
    "silu": (UnaryKind.SILU, lambda x: x * _sigmoid(x)),
    "hardswish": (UnaryKind.HARDSWISH, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "gelu": (UnaryKind.GELU_STANDARD, lambda x: x * (1 + _erf(x * math.sqrt(0.5))) / 2),
    "gelu_tanh": (UnaryKind.GELU, lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
}


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a**b
    return np.where((b < 0) & (np.abs(a) != 1), 0, a ** np.abs(b))


BINARY: dict[str, tuple[BinaryKind, Function]] = {
    "add": (BinaryKind.ADD, np.add),
    "sub": (BinaryKind.SUB, np.subtract),
    "mul": (BinaryKind.MUL, np.multiply),
    "div": (BinaryKind.REALDIV, _divide),
    "floordiv": (BinaryKind.FLOORDIV, np.floor_divide),
    "mod": (BinaryKind.MOD, np.mod),
    "fmod": (BinaryKind.FLOORMOD, np.fmod),
    "pow": (BinaryKind.POW, _power),
    "minimum": (BinaryKind.MINIMUM, np.minimum),
    "maximum": (BinaryKind.MAXIMUM, np.maximum),
    "squared_difference": (BinaryKind.SQUARED_DIFFERENCE, lambda a, b: np.square(a - b)),
    "atan2": (BinaryKind.ATAN2, np.arctan2),
    "less": (BinaryKind.GREATER, np.less),
    "less_equal": (BinaryKind.GREATER_EQUAL, np.less_equal),
    "equal": (BinaryKind.EQUAL, np.equal),
    "not_equal": (BinaryKind.NOT_EQUAL, np.not_equal),
    "and": (BinaryKind.BITWISE_AND, np.bitwise_and),
    "or": (BinaryKind.BITWISE_OR, np.bitwise_or),
    "xor": (BinaryKind.BITWISE_XOR, np.bitwise_xor),
    "shift_left": (BinaryKind.LEFT_SHIFT, np.left_shift),
    "shift_right": (BinaryKind.RIGHT_SHIFT, np.right_shift),
}
COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
COMMUTATIVE = frozenset({"add", "mul", "minimum", "maximum", "equal", "not_equal", "and", "or", "xor"})
# The runtime's two remainders trade meanings between int32 and float.
_FLOAT_KINDS = {"mod": BinaryKind.FLOORMOD, "fmod": BinaryKind.MOD}


def _decided(true: bool, false: bool) -> Dim:
    return 1 if true else 0 if false else dims.unknown(0, 1, "entry")


def _unequal(a: Dim, b: Dim) -> bool:
    return dims.at_most(a + 1, b) or dims.at_most(b + 1, a)


def _truncated(a: Dim, b: Dim) -> Dim:
    if dims.low(a) >= 0 and dims.low(b) >= 0:
        return dims.floordiv(a, b)
    exact = dims.exact_quotient(a, b)
    return dims.unknown(dtypes.INT32_MIN, kind="entry") if exact is None else exact


_SYMBOLIC: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _truncated,
    "floordiv": dims.floordiv,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
    "less": lambda a, b: _decided(dims.at_most(a + 1, b), dims.at_most(b, a)),
    "less_equal": lambda a, b: _decided(dims.at_most(a, b), dims.at_most(b + 1, a)),
    "equal": lambda a, b: _decided(a == b, _unequal(a, b)),
    "not_equal": lambda a, b: _decided(_unequal(a, b), a == b),
}


class Elementwise(Primitive):
    @property
    def layout(self) -> LayoutNeed:
        return "either"

    def defer(self, result: Value, *sources: Lazy) -> Lazy | None:
        return Mapped(repr(self), self.fold, sources, dtypes.working(result.dtype))


class Unary(Elementwise):
    """`round` takes halves to even. `gelu` is the erf form."""

    name: str

    @property
    def kind(self) -> str:
        return self.name

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, x.shape, ranges.of_unary(self.name, x))

    def fold(self, x: Array) -> Array:
        return np.asarray(UNARY[self.name][1](x))

    def trace(self, x: Array) -> Array | None:
        return np.asarray(-x, object) if self.name == "neg" else None

    def emit(self, op: Op) -> MnnOp:
        if self.name == "square":  # the runtime's own kernel is four times slower than a product
            return MnnOp("BinaryOp", binary_table("mul", op.inputs[0].dtype), op.inputs * 2)
        return MnnOp("UnaryOp", params.Unary(kind=UNARY[self.name][0], dtype=runtime_type(op.inputs[0].dtype)))


class Binary(Elementwise):
    """`div` truncates integers. `mod` has the sign of the divisor, and `fmod` that of the dividend."""

    name: str

    @property
    def kind(self) -> str:
        return self.name

    def infer(self, a: Value, b: Value) -> Value:
        dtype = BOOL if self.name in COMPARISONS else a.dtype
        return Value(dtype, broadcast_shapes(a.shape, b.shape), ranges.of_binary(self.name, a, b))

    def fold(self, a: Array, b: Array) -> Array:
        return np.asarray(BINARY[self.name][1](a, b))

    def trace(self, a: Array, b: Array) -> Array | None:
        function = _SYMBOLIC.get(self.name)
        return np.asarray(np.frompyfunc(function, 2, 1)(a, b), object) if function else None

    def emit(self, op: Op) -> MnnOp:
        # On x86 the runtime's LESS compares a float's bits as an integer, so `a < b` is written as `b > a`.
        operands = op.inputs[::-1] if self.name.startswith("less") else op.inputs
        return MnnOp("BinaryOp", binary_table(self.name, op.inputs[0].dtype), operands)


@functools.cache
def binary_table(name: str, dtype: DType) -> params.Binary:
    kind = _FLOAT_KINDS[name] if name in _FLOAT_KINDS and dtypes.is_float(dtype) else BINARY[name][0]
    return params.Binary(kind=kind, dtype=runtime_type(dtype))


class Cast(Elementwise):
    """Integers wrap and floats truncate. Nothing is rounded to a narrower float: all of them compute as float32."""

    reads_bytes: ClassVar[bool] = True
    to: DType

    def infer(self, x: Value) -> Value:
        return Value(self.to, x.shape, ranges.of_cast(x, self.to))

    def fold(self, x: Array) -> Array:
        if dtypes.is_narrow(self.to):
            low, high = dtypes.limits_of(self.to)
            x = (x.astype(np.int64) - low) % (high - low + 1) + low
        return np.asarray(x).astype(dtypes.working(self.to))

    def defer(self, result: Value, *sources: Lazy) -> Lazy | None:
        (x,) = sources
        return super().defer(result, x) if dtypes.is_narrow(self.to) else x.astype(dtypes.working(self.to))

    def trace(self, x: Array) -> Array | None:
        return x if self.to in (dtypes.INT32, dtypes.INT64) and dims.high(max(x.flat, key=dims.high)) < 2**63 else None

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Cast", params.Cast(target=runtime_type(self.to)))


class Where(Elementwise):
    moves: ClassVar[slice | None] = slice(1, None)

    @property
    def layout(self) -> LayoutNeed:
        return "plain"

    def infer(self, condition: Value, a: Value, b: Value) -> Value:
        return Value(a.dtype, broadcast_shapes(condition.shape, a.shape, b.shape), union_bounds([a, b]))

    def fold(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Select")


class Relu(Elementwise):
    """On floats. A slope makes it leaky."""

    slope: float = 0.0

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, x.shape, None if self.slope else (0, max(x.bounds[1], 0)))

    def fold(self, x: Array) -> Array:
        return np.where(x < 0, x * self.slope if self.slope else 0, x)

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("ReLU", params.Relu(slope=self.slope))


class Clip(Elementwise):
    """On floats, between finite limits."""

    low: float
    high: float

    def infer(self, x: Value) -> Value:
        low, high = (min(max(bound, self.low), self.high) for bound in x.bounds)
        return Value(x.dtype, x.shape, (low, high))

    def fold(self, x: Array) -> Array:
        return np.asarray(np.clip(x, self.low, self.high))

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("ReLU6", params.Relu6(min=self.low, max=self.high))


class Assume(Elementwise):
    """Its operand, with a shape or bounds that an operator's definition guarantees and inference cannot see."""

    moves: ClassVar[slice | None] = slice(1)
    shape: dims.Shape | None
    bounds: Bounds

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, self.shape, self.bounds)

    def fold(self, x: Array) -> Array:
        return x

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Identity")


def runtime_type(dtype: DType) -> DataType:
    return DataType.FLOAT if dtypes.is_float(dtype) else DataType.INT32
