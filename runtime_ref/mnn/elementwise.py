"""These kernels compute unary and binary arithmetic, activations, casts and selection."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from onnx2mnn.runtime_ref.mnn import arithmetic as fn
from onnx2mnn.runtime_ref.mnn.call import PACKED, OpCall, Tensor, dtype_of, is_shuffled, kernel, lay_along
from onnx2mnn.runtime_ref.mnn.faults import KernelFault, NotSimulated, Unreproduced, check_shape, require
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, DataType, EltwiseKind, UnaryKind, member_name
from onnx2mnn.schema.lazy import Array

Function: TypeAlias = Callable[..., Any]


def _compute_in_float(function: Function) -> Function:
    return lambda *arrays: fn.to_int32(function(*[array.astype(np.float32) for array in arrays]))


def _check_divisor(function: Function) -> Function:
    def divide(a: Array, b: Array) -> Any:
        if a.size:
            require(b.all(), "an integer division by zero kills the process")
            require(not ((a == -(2**31)) & (b == -1)).any(), "dividing the smallest int32 by -1 kills the process")
        return function(a, b)

    return divide


def _return_int32(function: Function) -> Function:
    return lambda a, b: function(a, b).astype(np.int32)


_FLOAT_UNARY: dict[int, Function] = {
    UnaryKind.ABS: lambda x: fn.leaky_relu(x, -1),
    UnaryKind.NEG: lambda x: 0 - x,
    UnaryKind.FLOOR: np.floor,
    UnaryKind.CEIL: np.ceil,
    UnaryKind.SQUARE: np.square,
    UnaryKind.SQRT: np.sqrt,
    UnaryKind.RSQRT: lambda x: 1 / np.sqrt(x),
    UnaryKind.EXP: fn.exp,
    UnaryKind.LOG: np.log,
    UnaryKind.SIN: np.sin,
    UnaryKind.COS: np.cos,
    UnaryKind.TAN: np.tan,
    UnaryKind.ASIN: np.arcsin,
    UnaryKind.ACOS: np.arccos,
    UnaryKind.ATAN: np.arctan,
    UnaryKind.RECIPROCAL: np.reciprocal,
    UnaryKind.LOG1P: lambda x: np.log(1 + x),
    UnaryKind.BNLL: lambda x: np.logaddexp(x, 0),
    UnaryKind.ACOSH: np.arccosh,
    UnaryKind.SINH: np.sinh,
    UnaryKind.ASINH: np.arcsinh,
    UnaryKind.ATANH: np.arctanh,
    UnaryKind.SIGN: lambda x: (x > 0).astype(np.float32) - (x < 0),
    UnaryKind.ROUND: fn.round_half_away,
    UnaryKind.COSH: np.cosh,
    UnaryKind.ERF: fn.erf,
    UnaryKind.ERFC: np.vectorize(math.erfc, [np.float32]),
    UnaryKind.EXPM1: lambda x: fn.exp(x) - 1,
    UnaryKind.SIGMOID: fn.sigmoid,
    UnaryKind.TANH: fn.tanh,
    UnaryKind.HARDSWISH: lambda x: x * np.clip(x + 3, 0, 6) / 6,
    UnaryKind.GELU: fn.gelu,
    UnaryKind.GELU_STANDARD: lambda x: (fn.erf(x * math.sqrt(0.5)) + 1) * x * 0.5,
    UnaryKind.SILU: fn.silu,
}
_INT_UNARY: dict[int, Function] = {
    UnaryKind.ABS: _compute_in_float(np.abs),
    UnaryKind.NEG: np.negative,
    UnaryKind.SQUARE: np.square,
    UnaryKind.SIGN: np.sign,
}
_SHARED_BINARY: dict[int, Function] = {
    BinaryKind.ADD: np.add,
    BinaryKind.SUB: np.subtract,
    BinaryKind.GREATER: _return_int32(np.greater),
    BinaryKind.GREATER_EQUAL: _return_int32(np.greater_equal),
    BinaryKind.LESS_EQUAL: _return_int32(np.less_equal),
    BinaryKind.NOT_EQUAL: _return_int32(np.not_equal),
    # On x86 these two compare a float's bits as an integer, so LESS is reversed when both sides are negative.
    BinaryKind.EQUAL: _return_int32(lambda a, b: a.view(np.int32) == b.view(np.int32)),
    BinaryKind.LESS: _return_int32(lambda a, b: a.view(np.int32) < b.view(np.int32)),
}
_FLOAT_BINARY: dict[int, Function] = _SHARED_BINARY | {
    BinaryKind.MUL: np.multiply,
    BinaryKind.POW: np.power,
    BinaryKind.REALDIV: np.divide,
    BinaryKind.MINIMUM: lambda a, b: np.where(a < b, a, b),  # these two give `b` if either side is NaN
    BinaryKind.MAXIMUM: lambda a, b: np.where(a > b, a, b),
    BinaryKind.FLOORDIV: lambda a, b: np.floor(a.astype(np.float64) / b).astype(np.float32),
    BinaryKind.SQUARED_DIFFERENCE: lambda a, b: np.square(a - b),
    BinaryKind.FLOORMOD: lambda a, b: a - np.floor(a / b) * b,
    BinaryKind.MOD: np.fmod,
    BinaryKind.ATAN2: np.arctan2,
    BinaryKind.MUL_SILU: lambda a, b: a * fn.silu(b),
}
_INT_BINARY: dict[int, Function] = _SHARED_BINARY | {
    BinaryKind.MUL: _compute_in_float(np.multiply),
    BinaryKind.POW: lambda a, b: fn.to_int32(np.power(a.astype(np.float64), b)),
    BinaryKind.REALDIV: _check_divisor(lambda a, b: (a - np.fmod(a, b)) // b),
    BinaryKind.MINIMUM: _compute_in_float(np.minimum),
    BinaryKind.MAXIMUM: _compute_in_float(np.maximum),
    BinaryKind.FLOORDIV: lambda a, b: fn.to_int32(np.floor(a / b)),
    BinaryKind.SQUARED_DIFFERENCE: lambda a, b: _compute_in_float(np.square)(a - b),
    BinaryKind.FLOORMOD: _check_divisor(np.fmod),
    BinaryKind.MOD: _check_divisor(np.mod),
    BinaryKind.LOGICAL_OR: _return_int32(np.logical_or),
    BinaryKind.LOGICAL_XOR: _return_int32(np.not_equal),
    BinaryKind.BITWISE_AND: np.bitwise_and,
    BinaryKind.BITWISE_OR: np.bitwise_or,
    BinaryKind.BITWISE_XOR: np.bitwise_xor,
    BinaryKind.LEFT_SHIFT: lambda a, b: a << (b & 31),
    BinaryKind.RIGHT_SHIFT: lambda a, b: a >> (b & 31),
}
_ELTWISE = {
    EltwiseKind.PROD: BinaryKind.MUL,
    EltwiseKind.SUM: BinaryKind.ADD,
    EltwiseKind.MAXIMUM: BinaryKind.MAXIMUM,
    EltwiseKind.SUB: BinaryKind.SUB,
}


def _find_function(kind: int, x: Array, for_floats: dict[int, Function], for_ints: dict[int, Function]) -> Function:
    functions = for_floats if x.dtype == np.float32 else for_ints if x.dtype == np.int32 else {}
    if kind not in functions:
        raise KernelFault(f"there is no {x.dtype} kernel for {member_name(kind)}")
    return functions[kind]


def apply_unary(kind: UnaryKind, x: Array) -> Array:
    if kind == UnaryKind.ERFINV:
        raise NotSimulated("ERFINV")
    return np.asarray(_find_function(kind, x, _FLOAT_UNARY, _INT_UNARY)(x))


def apply_binary(kind: BinaryKind, a: Array, b: Array) -> Array:
    if a.dtype != b.dtype:
        raise KernelFault(f"its operands are {a.dtype} and {b.dtype}, and nothing is promoted")
    if a.ndim and b.ndim and a.shape != b.shape:
        check_shape(np.broadcast_shapes(a.shape, b.shape))
    return np.asarray(_find_function(kind, a, _FLOAT_BINARY, _INT_BINARY)(a, b))


@kernel("UnaryOp")
def unary(call: OpCall, x: Array, ignored: Array | None = None) -> Array:
    return apply_unary(call.table(params.Unary).kind, x)


@kernel("Sigmoid", "TanH")
def named_unary(call: OpCall, x: Array) -> Array:
    return apply_unary(UnaryKind[call.op.type.upper()], x)


@kernel("BinaryOp")
def binary(call: OpCall, a: Array, b: Array) -> Tensor:
    table = call.table(params.Binary)
    require(table.kind != BinaryKind.MUL_SILU or a.shape == b.shape, "MUL_SILU does not broadcast")
    y = apply_binary(table.kind, a, b)
    if y.dtype != a.dtype and y.size:
        y = _compare_with_broadcast(call, table, a, b, y)
    if table.activation == 1:
        y = fn.leaky_relu(y, 0)
    result = Tensor(y, call.inputs[a.ndim < b.ndim].layout)
    if (a.size == 1) != (b.size == 1):  # then the other operand is read as it lies
        _require_same_order(call.inputs[a.size == 1], result)
    return result


def _compare_with_broadcast(call: OpCall, table: params.Binary, a: Array, b: Array, y: Array) -> Array:
    """Return a comparison of floats, made on their bits if the runtime must copy the first operand to full size.

    It needs no copy for one plain operand that broadcasts, unless an earlier call was planned in another way.
    """
    layout = call.inputs[a.ndim < b.ndim].layout
    first, second = (
        1 not in (a.size, b.size)
        and (x.data.size != y.size or x.layout != layout or (layout == PACKED and x.data.ndim != y.ndim))
        for x in call.inputs
    )
    looped = first != second and not table.activation and {x.layout for x in call.inputs} == {layout} - {PACKED}
    history = call.history
    history["direct"] = not looped or history.get("direct", False)
    now = first and history["direct"]
    at_first = history.setdefault("integers at first", now)
    if not (now or at_first):
        return y
    by_bits = apply_binary(table.kind, a.view(np.int32), b.view(np.int32))
    if now != at_first and not np.array_equal(by_bits, y):
        what = "after calls with other shapes, it may compare floats as integers"
        raise Unreproduced("broadcast-compares-bits", what)
    return by_bits


def _require_same_order(operand: Tensor, result: Tensor) -> None:
    require(is_shuffled(operand) == is_shuffled(result), "it would mix NC4HW4 and NCHW memory")


@kernel("Eltwise", floats=True)
def eltwise(call: OpCall, *arrays: Array) -> Array:
    table = call.table(params.Eltwise)
    if table.coefficients is not None:
        raise NotSimulated("coefficients")
    require(len({array.shape for array in arrays}) == 1, "it does not broadcast")
    for operand in call.inputs:
        _require_same_order(operand, call.inputs[0])
    return functools.reduce(functools.partial(apply_binary, _ELTWISE[table.kind]), arrays)


@kernel("Select")
def select(call: OpCall, condition: Array, a: Array, b: Array) -> Tensor:
    size = math.prod(check_shape(np.broadcast_shapes(condition.shape, a.shape, b.shape)))
    require(a.size != size or b.size in (1, size) or not size, "it would read past its third input, not broadcast it")
    require(a.itemsize == b.itemsize and condition.itemsize == 4, "it would misread the type of an input")
    result = Tensor(np.where(condition.view(np.int32), a, b.view(a.dtype)), call.inputs[1].layout)
    for operand in call.inputs if a.size == size else call.inputs[:1]:
        if operand.data.size == size:
            _require_same_order(operand, result)
    return result


@kernel("ReLU")
def relu(call: OpCall, x: Array) -> Array:
    table = call.optional_table(params.Relu)
    return fn.leaky_relu(fn.view_as_float(x), table.slope).astype(np.float32, copy=False).view(x.dtype)


@kernel("ReLU6")
def relu6(call: OpCall, x: Array) -> Array:
    table = call.optional_table(params.Relu6)
    return fn.clamp(fn.view_as_float(x), table.min, table.max).astype(np.float32, copy=False).view(x.dtype)


@kernel("PReLU", floats=True)
def prelu(call: OpCall, x: Array) -> Array:
    table = call.table(params.PRelu)
    (slope,) = call.load_weights(lambda: [np.asarray(table.slope, np.float32)])
    if table.count == 1:
        return fn.leaky_relu(x, slope[0])
    require(call.inputs[0].layout == PACKED, "it would read its input as NC4HW4, which it is not")
    return fn.leaky_relu(x, lay_along(slope[: x.shape[1]], 1, x.ndim))


@kernel("ELU", floats=True)
def elu(call: OpCall, x: Array) -> Array:
    return np.where(x > 0, x, (fn.exp(x) - 1) * call.table(params.Elu).alpha)


@kernel("Selu", floats=True)
def selu(call: OpCall, x: Array) -> Array:
    table = call.table(params.Selu)
    return np.where(x > 0, x * table.scale, (fn.exp(x) - 1) * (table.scale * table.alpha))


@kernel("Threshold", floats=True)
def threshold(call: OpCall, x: Array) -> Array:
    return np.asarray(x > call.table(params.Elu).alpha).astype(np.float32)


@kernel("Cast")
def cast(call: OpCall, x: Array) -> Array:
    target = call.table(params.Cast).target
    if target == DataType.BOOL and x.itemsize == 4:
        return np.asarray(x.view(np.int32) != 0).astype(np.int32)
    if target == DataType.HALF and x.dtype == np.float32:
        return x
    return _convert(x, np.dtype(dtype_of(target)))


@kernel("CastLike")
def cast_like(call: OpCall, x: Array, like: Array) -> Array:
    return _convert(x, like.dtype)


def _convert(x: Array, target: np.dtype[Any]) -> Array:
    if x.dtype == np.uint16 and target == np.float32:  # bfloat16
        return np.asarray(x.astype(np.uint32) << 16).view(np.float32)
    possible = x.dtype != np.uint16 and not (x.dtype == np.uint8 and target == np.int8)
    require(possible, f"there is no cast from {x.dtype} to {target}")
    return (fn.to_int32(x) if x.dtype == np.float32 != target else x).astype(target, copy=False)


@kernel("Dropout", "BatchNorm", "GroupNorm")
def absent(call: OpCall, *arrays: Array) -> Array:
    raise KernelFault("the op is in the format, but the runtime has no kernel for it")
