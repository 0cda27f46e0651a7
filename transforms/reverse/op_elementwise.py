"""These rules convert unary and binary arithmetic, activations, casts and selection."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_pair
from onnx2mnn.schema.enums import BinaryKind, DataType, EltwiseKind, UnaryKind, member_name
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.dtypes import BOOL, FLOAT32, INT8, INT32, INT64, UINT8, DType
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxValue, inexpressible
from onnx2mnn.transforms.reverse.idioms import gelu, simplify_idiom
from onnx2mnn.transforms.reverse.registry import Call, rule
from onnx2mnn.transforms.reverse.views import apply_before_view

Formula: TypeAlias = str | Callable[..., OnnxValue]
"""An ONNX operator, or a function of the builder and the operands."""


def round_half_away(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    size = b.op("Abs", x)
    whole = b.op("Floor", size)
    rises = b.op("GreaterOrEqual", b.op("Sub", size, whole), 0.5)
    return b.op("Mul", b.op("Sign", x), b.op("Add", whole, b.cast(rises, FLOAT32)))


def _square(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    return b.op("Mul", x, x)


def _silu(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    return b.op("Mul", x, b.op("Sigmoid", x))


def _floor_divide(b: OnnxBuilder, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    return b.op("Floor", b.op("Div", x, y)) if x.is_float else b.op("Div", b.op("Sub", x, b.op("Mod", x, y)), y)


def _floor_modulo(b: OnnxBuilder, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    """Convert FLOORMOD, which for integers has the sign of the dividend on the runtime."""
    return b.op("Sub", x, b.op("Mul", _floor_divide(b, x, y), y)) if x.is_float else b.op("Mod", x, y, fmod=1)


def _atan2(b: OnnxBuilder, y: OnnxValue, x: OnnxValue) -> OnnxValue:
    zero, pi = b.const(0, FLOAT32), b.const(np.pi, FLOAT32)
    ratio = b.op("Where", b.op("Equal", y, 0), zero, b.op("Div", y, x))
    turn = b.op("Where", b.op("Less", y, 0), b.op("Neg", pi), pi)
    return b.op("Add", b.op("Atan", ratio), b.op("Where", b.op("Less", x, 0), turn, zero))


def _shift(b: OnnxBuilder, x: OnnxValue, count: OnnxValue, left: bool) -> OnnxValue:
    """Shift by arithmetic, since ONNX shifts only unsigned integers.

    The runtime's are int32: they wrap, and keep their sign.
    """
    bits = b.op("Mod", b.to_index(count), 32)
    power = b.op("Gather", [1 << n for n in range(32)], bits, axis=0)
    wide = b.to_index(b.cast(x, INT32))
    return b.cast(b.op("Mul", wide, power) if left else _floor_divide(b, wide, power), INT32)


_UNARY: dict[int, Formula] = {
    **{
        UnaryKind[name.upper()]: name
        for name in """Abs Neg Floor Ceil Sqrt Exp Log Sin Cos Tan Asin Acos Atan Reciprocal Acosh Sinh Asinh Atanh Sign
        Cosh Erf Sigmoid Tanh HardSwish""".split()  # noqa: SIM905
    },
    UnaryKind.SQUARE: _square,
    UnaryKind.RSQRT: lambda b, x: b.op("Reciprocal", b.op("Sqrt", x)),
    UnaryKind.LOG1P: lambda b, x: b.op("Log", b.op("Add", x, 1)),
    UnaryKind.BNLL: "Softplus",
    UnaryKind.ROUND: round_half_away,
    UnaryKind.ERFC: lambda b, x: b.op("Sub", b.const(1, FLOAT32), b.op("Erf", x)),
    UnaryKind.EXPM1: lambda b, x: b.op("Sub", b.op("Exp", x), 1),
    UnaryKind.GELU: lambda b, x: gelu(b, x, "tanh"),
    UnaryKind.GELU_STANDARD: gelu,
    UnaryKind.SILU: _silu,
}
_BINARY: dict[int, Formula] = {
    BinaryKind.ADD: "Add",
    BinaryKind.SUB: "Sub",
    BinaryKind.MUL: "Mul",
    BinaryKind.POW: "Pow",
    BinaryKind.REALDIV: "Div",
    BinaryKind.MINIMUM: "Min",
    BinaryKind.MAXIMUM: "Max",
    BinaryKind.GREATER: "Greater",
    BinaryKind.GREATER_EQUAL: "GreaterOrEqual",
    BinaryKind.LESS: "Less",
    BinaryKind.LESS_EQUAL: "LessOrEqual",
    BinaryKind.EQUAL: "Equal",
    BinaryKind.NOT_EQUAL: lambda b, x, y: b.op("Not", b.op("Equal", x, y)),
    BinaryKind.FLOORDIV: _floor_divide,
    BinaryKind.FLOORMOD: _floor_modulo,
    BinaryKind.MOD: lambda b, x, y: b.op("Mod", x, y, fmod=int(x.is_float)),
    BinaryKind.SQUARED_DIFFERENCE: lambda b, x, y: _square(b, b.op("Sub", x, y)),
    BinaryKind.ATAN2: _atan2,
    BinaryKind.LOGICAL_OR: lambda b, x, y: b.op("Or", b.to_bool(x), b.to_bool(y)),
    BinaryKind.LOGICAL_XOR: lambda b, x, y: b.op("Not", b.op("Equal", x, y)),
    BinaryKind.BITWISE_AND: "BitwiseAnd",
    BinaryKind.BITWISE_OR: "BitwiseOr",
    BinaryKind.BITWISE_XOR: "BitwiseXor",
    BinaryKind.LEFT_SHIFT: functools.partial(_shift, left=True),
    BinaryKind.RIGHT_SHIFT: functools.partial(_shift, left=False),
    BinaryKind.MUL_SILU: lambda b, x, y: b.op("Mul", x, _silu(b, y)),
}
_ON_BOOLEANS: dict[int, Formula] = {
    **dict.fromkeys((BinaryKind.BITWISE_AND, BinaryKind.MUL, BinaryKind.MINIMUM), "And"),
    **dict.fromkeys((BinaryKind.BITWISE_OR, BinaryKind.LOGICAL_OR, BinaryKind.MAXIMUM), "Or"),
    **dict.fromkeys(
        (BinaryKind.BITWISE_XOR, BinaryKind.LOGICAL_XOR, BinaryKind.NOT_EQUAL),
        lambda b, x, y: b.op("Not", x) if y.scalar and y.shape == () else b.op("Xor", x, y),
    ),
    BinaryKind.EQUAL: lambda b, x, y: b.op("Not", x) if y.scalar is False and y.shape == () else b.op("Equal", x, y),
}
_ELTWISE = {EltwiseKind.PROD: "Mul", EltwiseKind.SUM: "Add", EltwiseKind.MAXIMUM: "Max", EltwiseKind.SUB: "Sub"}
_CASTS: dict[int, DType] = {
    **dict.fromkeys((DataType.FLOAT, DataType.DOUBLE, DataType.HALF), FLOAT32),
    **dict.fromkeys((DataType.INT32, DataType.INT64), INT64),
    DataType.BOOL: BOOL,
    DataType.INT8: INT8,
    DataType.UINT8: UINT8,
}


def apply(b: OnnxBuilder, formula: Formula, *operands: OnnxValue, **attributes: Any) -> OnnxValue:
    def compute(*values: OnnxValue) -> OnnxValue:
        y = b.op(formula, *values, **attributes) if isinstance(formula, str) else formula(b, *values)
        return simplify_idiom(b, y)

    return apply_before_view(b, compute, *operands)


def clip(b: OnnxBuilder, x: OnnxValue, low: float, high: float) -> OnnxValue:
    return apply(b, lambda b, x: b.op("Clip", x, low, high), x)


def channel_constant(b: OnnxBuilder, values: Array, x: OnnxValue) -> OnnxValue:
    """Make a constant of `values` that broadcasts along the channels of `x`."""
    if (values == values[0]).all():
        return b.const(values[0])
    channels = x.dims[1]
    return b.const(values[: channels if isinstance(channels, int) else None].reshape(-1, *[1] * (x.rank - 2)))


def _find_formula(table: dict[int, Formula], kind: int) -> Formula:
    if kind not in table:
        raise inexpressible(f"it computes {member_name(kind)}")
    return table[kind]


@rule("UnaryOp")
def unary(b: OnnxBuilder, call: Call, x: OnnxValue, ignored: OnnxValue | None = None) -> OnnxValue:
    return apply(b, _find_formula(_UNARY, call.table(params.Unary).kind), b.to_number(x))


@rule("Sigmoid", "TanH")
def named_unary(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    return apply(b, call.op.type.title(), x)


@rule("BinaryOp")
def binary(b: OnnxBuilder, call: Call, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    table = call.table(params.Binary)
    if x.shape is not None and y.shape is not None:
        call.layout = call.layouts[x.rank < y.rank]
    adds_nothing = table.kind == BinaryKind.ADD and not table.activation and x.scalar == 0
    if adds_nothing and not y.is_float and y.shape and x.rank <= y.rank:  # the sum that tags a Reshape's target
        return y
    x, y = b.promote(x, y)
    if x.dtype == BOOL and table.kind in _ON_BOOLEANS:
        return apply(b, _ON_BOOLEANS[table.kind], x, y)
    z = apply(b, _find_formula(_BINARY, table.kind), b.to_number(x), b.to_number(y))
    return apply(b, "Relu", z) if table.activation == 1 else z


@rule("Eltwise")
def eltwise(b: OnnxBuilder, call: Call, *operands: OnnxValue) -> OnnxValue:
    table = call.table(params.Eltwise)
    if table.coefficients is not None and table.coefficients.size:
        raise inexpressible("it has coefficients, which the runtime reads in its own way")
    return functools.reduce(functools.partial(apply, b, _ELTWISE[table.kind]), operands)


@rule("Select")
def select(b: OnnxBuilder, call: Call, condition: OnnxValue, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    call.layout = call.layouts[1]
    x, y = b.promote(x, y)
    chosen = b.op("Where", b.to_bool(condition), b.to_number(x), b.to_number(y))
    return b.cast(chosen, x.dtype)


@rule("ReLU")
def relu(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    slope = call.optional_table(params.Relu).slope
    if not x.is_float and not slope:
        return b.op("Max", b.to_number(x), 0)
    return apply(b, "LeakyRelu", x, alpha=slope) if slope else apply(b, "Relu", x)


@rule("ReLU6")
def relu6(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.optional_table(params.Relu6)
    if not x.is_float:
        raise inexpressible("it clips the bits of integers as if they were floats")
    return clip(b, x, table.min, table.max)


@rule("PReLU")
def prelu(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.table(params.PRelu)
    slopes = np.asarray(table.slope, np.float32)
    if table.count == 1:
        return apply(b, "LeakyRelu", x, alpha=float(slopes[0]))
    call.require_channels_first()
    return apply(b, "PRelu", x, channel_constant(b, slopes, x))


@rule("Scale")
def scale(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.table(params.Scale)
    call.require_channels_first()
    factors, terms = decode_pair(table.scale, table.bias, table.external, call.walker.file)
    y = apply(b, "Mul", x, channel_constant(b, factors, x))
    return apply(b, "Add", y, channel_constant(b, terms, x)) if terms.any() else y


@rule("ELU")
def elu(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    return apply(b, "Elu", x, alpha=call.table(params.Elu).alpha)


@rule("Selu")
def selu(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.table(params.Selu)
    return apply(b, "Selu", x, alpha=table.alpha, gamma=table.scale)


@rule("Threshold")
def threshold(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    return b.cast(b.op("Greater", x, call.table(params.Elu).alpha), FLOAT32)


@rule("Cast")
def cast(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    target = call.table(params.Cast).target
    if target not in _CASTS:
        raise inexpressible(f"it casts to {member_name(target)}, which the runtime does not have")
    return _convert(b, x, _CASTS[target])


@rule("CastLike")
def cast_like(b: OnnxBuilder, call: Call, x: OnnxValue, like: OnnxValue) -> OnnxValue:
    return _convert(b, x, INT64 if like.dtype in (BOOL, INT32) else like.dtype)


def _convert(b: OnnxBuilder, x: OnnxValue, dtype: DType) -> OnnxValue:
    if dtype == INT64 and not x.is_float:
        return x if x.dtype == BOOL else b.to_number(x)
    return b.cast(b.cast(x, INT32) if x.is_float and dtype in (INT8, UINT8) else x, dtype)
