"""Defines the elementwise functions of one operand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import Bounds
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops import ranges
from onnx2mnn.transforms.ir.ops.elementwise import Elementwise


class Unary(Elementwise):
    """Computes an elementwise function of one operand.

    A subclass names its NumPy function. `Round` takes halves to even, and `Gelu` is the erf form.
    """

    function: ClassVar[Callable[..., Any]]

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, x.shape, self._infer_bounds(x))

    def fold(self, x: Array) -> Array:
        return np.asarray(type(self).function(x))

    def trace(self, x: Array) -> Array | None:
        return np.asarray(-x, object) if isinstance(self, Neg) else None

    def _infer_bounds(self, x: Value) -> Bounds | None:
        low, high = x.bounds
        match self:
            case Neg():
                return ranges.fit_to_type((-high, -low), x.dtype)
            case Abs():
                return ranges.fit_to_type((0, dtypes.magnitude(x.bounds)), x.dtype)
            case Floor() | Ceil() | Round() if math.isfinite(high - low):
                return math.floor(low), math.ceil(high)
            case Sigmoid():
                return 0, 1
            case Tanh() | Erf() | Sin() | Cos() | Sign():
                return -1, 1
            case Sqrt() if low > 0:
                return ranges.fit_to_type((math.sqrt(low), math.inf), x.dtype)
            case Silu() | HardSwish() | Gelu() | GeluTanh():
                return -1, math.inf
            case Exp() | Sqrt() | Square() | Rsqrt():
                return 0, math.inf
        return None


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


# fmt: off
class Abs(Unary): function = np.abs
class Neg(Unary): function = np.negative
class Sign(Unary): function = np.sign
class Floor(Unary): function = np.floor
class Ceil(Unary): function = np.ceil
class Round(Unary): function = np.round
class Square(Unary): function = np.square
class Sqrt(Unary): function = np.sqrt
class Rsqrt(Unary): function = lambda x: 1 / np.sqrt(x)
class Reciprocal(Unary): function = np.reciprocal
class Exp(Unary): function = np.exp
class Expm1(Unary): function = np.expm1
class Log(Unary): function = np.log
class Log1p(Unary): function = np.log1p
class Sin(Unary): function = np.sin
class Cos(Unary): function = np.cos
class Tan(Unary): function = np.tan
class Asin(Unary): function = np.arcsin
class Acos(Unary): function = np.arccos
class Atan(Unary): function = np.arctan
class Sinh(Unary): function = np.sinh
class Cosh(Unary): function = np.cosh
class Tanh(Unary): function = np.tanh
class Asinh(Unary): function = np.arcsinh
class Acosh(Unary): function = np.arccosh
class Atanh(Unary): function = np.arctanh
class Erf(Unary): function = _erf
class Sigmoid(Unary): function = _sigmoid
class Silu(Unary): function = lambda x: x * _sigmoid(x)
class HardSwish(Unary): function = lambda x: x * np.clip(x / 6 + 0.5, 0, 1)
class Gelu(Unary): function = lambda x: x * (1 + _erf(x * math.sqrt(0.5))) / 2
class GeluTanh(Unary): function = lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
# fmt: on


UNARY_BY_NAME = {kind.__name__.lower(): kind for kind in Unary.__subclasses__()}
