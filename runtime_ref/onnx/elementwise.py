"""These kernels compute arithmetic, logic, activations and casts."""

from __future__ import annotations

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, numpy_helper

from onnx2mnn import onnx_library
from onnx2mnn.runtime_ref.onnx.arrays import Array, check_broadcast, numpy_type
from onnx2mnn.runtime_ref.onnx.erf import erf
from onnx2mnn.runtime_ref.onnx.halves import wide
from onnx2mnn.runtime_ref.onnx.registry import Kernel, kernel

_UNARY: dict[str, Kernel] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Not": np.logical_not,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Round": np.rint,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Erf": erf,
    "IsNaN": np.isnan,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
}
_FOLDED: dict[str, Kernel] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Sum": np.add,
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}
_FLOAT8 = {TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E5M2FNUZ}


def _check_operands(*operands: Array) -> None:
    """Refuse mixed types, which NumPy would promote, and so run a model that no runtime loads."""
    if any(x.dtype != operands[0].dtype for x in operands):
        raise TypeError(f"its operands have different types: {', '.join(str(x.dtype) for x in operands)}")
    check_broadcast(*operands)


def _fold(function: Kernel, *operands: Array) -> Array:
    _check_operands(*operands)
    return functools.reduce(function, operands)


def _apply(function: Kernel, x: Array) -> Array:
    return function(x)


for _name, _function in _UNARY.items():
    kernel(_name, widen=True)(functools.partial(_apply, _function))
for _name, _function in _FOLDED.items():
    kernel(_name, widen=True)(functools.partial(_fold, _function))


@kernel("Mean", widen=True)
def mean(*operands: Array) -> Array:
    return _fold(np.add, *operands) / len(operands)


@kernel("Div", widen=True)
def div(a: Array, b: Array) -> Array:
    _check_operands(a, b)
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b  # integers round toward zero


@kernel("Mod", widen=True)
def mod(a: Array, b: Array, *, fmod: int) -> Array:
    return _fold(np.fmod if fmod else np.mod, a, b)


@kernel("Pow", widen=True)
def power(x: Array, exponent: Array) -> Array:
    check_broadcast(x, exponent)
    if x.dtype.kind in "iu" and exponent.dtype.kind in "iu" and (exponent >= 0).all():
        return np.power(x, exponent.astype(x.dtype))
    base = x.astype(np.float64)
    if exponent.ndim == 0 and exponent.item() in (2, 3):  # the common cases, which NumPy's pow is slow on
        return (base * base if exponent.item() == 2 else base * base * base).astype(x.dtype)
    return np.power(base, exponent.astype(np.float64)).astype(x.dtype)


@kernel("Where", widen=True)
def where(condition: Array, a: Array, b: Array) -> Array:
    check_broadcast(condition, a, b)
    return np.where(condition, a, b)


@kernel("IsInf")
def is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@kernel("Clip", widen=True)
def clip(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    x = x if min is None else np.maximum(x, np.asarray(min, x.dtype).reshape(()))
    return x if max is None else np.minimum(x, np.asarray(max, x.dtype).reshape(()))


@kernel("Relu", widen=True)
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@kernel("LeakyRelu", widen=True)
def leaky_relu(x: Array, alpha: Array = 0.01) -> Array:
    return np.maximum(x, 0) + np.minimum(x, 0) * alpha


@kernel("PRelu", widen=True)
def prelu(x: Array, slope: Array) -> Array:
    by_channel = x.ndim > 2 and slope.shape == x.shape[1:2] != x.shape[-1:]  # as MXNet writes it
    return leaky_relu(x, slope.reshape(-1, *[1] * (x.ndim - 2)) if by_channel else slope)


@kernel("ThresholdedRelu", widen=True)
def thresholded_relu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@kernel("Elu", "Selu", widen=True)
def elu(x: Array, alpha: float = 1.0, gamma: float = 1.0) -> Array:
    return gamma * np.where(x > 0, x, alpha * np.expm1(x))


@kernel("Celu", widen=True)
def celu(x: Array, alpha: float) -> Array:
    return np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0)


@kernel("Sigmoid", widen=True)
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@kernel("HardSigmoid", widen=True)
def hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@kernel("HardSwish", widen=True)
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, 1 / 6)


@kernel("Softplus", widen=True)
def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@kernel("Softsign", widen=True)
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@kernel("Mish", widen=True)
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@kernel("Swish", widen=True)
def swish(x: Array, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)


@kernel("Gelu", widen=True)
def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(np.asarray(x * math.sqrt(0.5))))


@kernel("SwiGLU", widen=True)
def swiglu(gate: Array, x: Array, *, alpha: float) -> Array:
    return _fold(np.multiply, swish(gate, alpha), x)


@kernel("GeGLU", widen=True)
def geglu(gate: Array, x: Array, *, approximate: str) -> Array:
    return _fold(np.multiply, gelu(gate, approximate), x)


@kernel("Shrink", widen=True)
def shrink(x: Array, *, bias: float, lambd: float) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


def find_activation(name: str) -> tuple[Kernel, int]:
    """Return the activation that a recurrent or fused operator names, and how many of alpha and beta it takes."""
    known: dict[str, tuple[Kernel, int]] = {
        "relu": (relu, 0),
        "tanh": (np.tanh, 0),
        "sigmoid": (sigmoid, 0),
        "softsign": (softsign, 0),
        "softplus": (softplus, 0),
        "hardswish": (hard_swish, 0),
        "leakyrelu": (leaky_relu, 1),
        "elu": (elu, 1),
        "thresholdedrelu": (thresholded_relu, 1),
        "hardsigmoid": (hard_sigmoid, 2),
        "clip": (clip, 2),
        "selu": (elu, 2),
        "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, 2),
        "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), 2),
        "parametricsoftplus": (lambda x, alpha, beta: alpha * softplus(beta * x), 2),
    }
    if name.lower() not in known:
        raise ValueError(f"the activation {name} is unknown")
    return known[name.lower()]


@kernel("Cast")
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: Any = "up") -> Array:
    dtype = numpy_type(to)
    if x.dtype == dtype:
        return x
    if dtype in (np.float32, np.float64):
        x = wide(x)
    if to == TensorProto.STRING:
        return x.astype(np.str_).astype(object)
    if x.dtype.kind in "OU":
        x = x.astype(np.str_).astype(np.int64 if dtype.kind in "iu" else np.float64)
    if to == onnx_library.FLOAT8E8M0:
        size = np.abs(x if x.dtype == np.float64 else x.astype(np.float32))
        inside = np.clip(size, 2.0**-127, 2.0**127)  # the library departs from the standard's table at both ends
        size = inside if saturate else np.where(inside == size, size, np.nan)
        return numpy_helper.to_float8e8m0(size, True, round_mode).astype(dtype)
    if to in _FLOAT8 and saturate:
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = x if x.dtype == np.float64 else x.astype(np.float32)
        return np.asarray(np.clip(x, -largest, largest)).astype(dtype)
    if x.dtype.isbuiltin == 2:  # ml_dtypes cannot cast between every two of its own types
        x = x.astype(np.float32)
    if x.dtype.kind == "f" and "int" in dtype.name and dtype.itemsize < 8:
        x = x.astype(np.int64)  # wraps around on every CPU
    return x.astype(dtype)


@kernel("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast(x, to=onnx_library.type_code(like.dtype), saturate=saturate, round_mode=round_mode)
