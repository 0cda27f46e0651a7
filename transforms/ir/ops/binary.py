"""Defines the elementwise functions of two operands, which broadcast."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.dims import Dim, product_bounds
from onnx2mnn.transforms.ir.dtypes import BOOL, Bounds, magnitude, within
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops import ranges
from onnx2mnn.transforms.ir.ops.elementwise import Elementwise
from onnx2mnn.transforms.ir.ops.inference import broadcast_shapes


class Binary(Elementwise):
    """Computes an elementwise function of two operands.

    `Div` truncates integers. `Mod` has the sign of the divisor, and `Fmod` that of the dividend.

    A shift's count is from 0 to 31, or to 63 for a 64-bit type. An integer that is divided by 0 gives any number.
    """

    function: ClassVar[Callable[..., Any]]
    """The function that computes it on arrays."""
    symbolic: ClassVar[Callable[[Dim, Dim], Dim] | None] = None
    """The function that computes it on symbolic sizes, if there is one."""

    def infer(self, a: Value, b: Value) -> Value:
        dtype = BOOL if isinstance(self, Comparison) else a.dtype
        return Value(dtype, broadcast_shapes(a.shape, b.shape), self._infer_bounds(a, b))

    def fold(self, a: Array, b: Array) -> Array:
        return np.asarray(type(self).function(a, b))

    def trace(self, a: Array, b: Array) -> Array | None:
        function = type(self).symbolic
        return np.asarray(np.frompyfunc(function, 2, 1)(a, b), object) if function else None

    def _infer_bounds(self, a: Value, b: Value) -> Bounds | None:
        if isinstance(self, Minimum | Maximum):
            pick = min if isinstance(self, Minimum) else max
            return pick(a.bounds[0], b.bounds[0]), pick(a.bounds[1], b.bounds[1])
        if a.is_float:
            if isinstance(self, SquaredDifference) or (isinstance(self, Mul) and a is b and a.bounds[1] == math.inf):
                return 0, math.inf
            if not math.isfinite(magnitude(a.bounds)) or not math.isfinite(magnitude(b.bounds)):
                if isinstance(self, Add):
                    return ranges.fit_to_type(self.exact_bounds(a.bounds, b.bounds), a.dtype)
                return (0, math.inf) if isinstance(self, Mul | Div) and min(a.bounds[0], b.bounds[0]) >= 0 else None
            if isinstance(self, Div) and b.bounds[0] > 0:
                return ranges.fit_to_type(product_bounds(a.bounds, (1 / b.bounds[1], 1 / b.bounds[0])), a.dtype)
        bounded = isinstance(self, Add | Sub | Mul) if a.is_float else a.dtype != BOOL
        return ranges.fit_to_type(self.exact_bounds(a.bounds, b.bounds), a.dtype) if bounded else None

    def exact_bounds(self, a: Bounds, b: Bounds) -> Bounds | None:
        """Return the bounds that the result would have if nothing overflowed."""
        match self:
            case Add():
                return a[0] + b[0], a[1] + b[1]
            case Sub():
                return a[0] - b[1], a[1] - b[0]
            case Mul():
                return product_bounds(a, b)
            case Div() | FloorDiv() if b[0] >= 0:
                step = max(b[0], 1)
                return min(a[0] // step, 0), max(a[1] // step, 0)
            case Div() | FloorDiv():
                return -magnitude(a), magnitude(a)
            case Mod():
                return min(b[0] + 1, 0), max(b[1] - 1, 0)
            case Fmod():
                most = max(magnitude(b) - 1, 0)
                return max(min(a[0], 0), -most), min(max(a[1], 0), most)
            case And() if a[0] >= 0 or b[0] >= 0:
                return 0, min(bounds[1] for bounds in (a, b) if bounds[0] >= 0)
            case Or() | Xor() if a[0] >= 0 and b[0] >= 0:
                return 0, (1 << int(max(a[1], b[1])).bit_length()) - 1
            case And() | Or() | Xor():
                bits = max(int(bound if bound >= 0 else ~bound).bit_length() for bound in (*a, *b))
                return -(1 << bits), (1 << bits) - 1
            case ShiftRight() if within(b, (0, 63)):
                return min(a[0] >> b[0], 0), max(a[1] >> b[0], 0)
            case ShiftLeft() if within(b, (0, 63)):
                return product_bounds(a, (1 << b[0], 1 << b[1]))
        return None


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _raise_to_power(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a**b
    return np.where((b < 0) & (np.abs(a) != 1), 0, a ** np.abs(b))


def _decide(true: bool, false: bool) -> Dim:
    """Return 1 or 0 for a comparison of sizes that is certainly true or certainly false, and else an unknown."""
    return 1 if true else 0 if false else dims.unknown(0, 1, "entry")


def _is_unequal(a: Dim, b: Dim) -> bool:
    return dims.at_most(a + 1, b) or dims.at_most(b + 1, a)


def _divide_sizes(a: Dim, b: Dim) -> Dim:
    if dims.low(a) >= 0 and dims.low(b) >= 0:
        return dims.floordiv(a, b)
    exact = dims.exact_quotient(a, b)
    reach = max(-dims.low(a), dims.high(a))
    return dims.unknown(-reach, reach, "entry") if exact is None else exact


def _test_less(a: Dim, b: Dim) -> Dim:
    return _decide(dims.at_most(a + 1, b), dims.at_most(b, a))


# fmt: off
class Add(Binary): function, symbolic = np.add, operator.add
class Sub(Binary): function, symbolic = np.subtract, operator.sub
class Mul(Binary): function, symbolic = np.multiply, operator.mul
class Div(Binary): function, symbolic = _divide, _divide_sizes
class FloorDiv(Binary): function, symbolic = np.floor_divide, dims.floordiv
class Mod(Binary):
    function = np.mod
    wraps_index: bool = False
    """Whether the dividend is an index, which is no lower than minus the divisor in a valid call."""
class Fmod(Binary): function = np.fmod
class Pow(Binary): function = _raise_to_power
class Minimum(Binary): function, symbolic = np.minimum, dims.minimum
class Maximum(Binary): function, symbolic = np.maximum, dims.maximum
class SquaredDifference(Binary): function = lambda a, b: np.square(a - b)
class And(Binary): function = np.bitwise_and
class Or(Binary): function = np.bitwise_or
class Xor(Binary): function = np.bitwise_xor
class ShiftLeft(Binary): function = np.left_shift
class ShiftRight(Binary): function = np.right_shift

class Comparison(Binary): ...
class Less(Comparison): function, symbolic = np.less, _test_less
class LessEqual(Comparison): function, symbolic = np.less_equal, lambda a, b: _test_less(a, b + 1)
class Equal(Comparison): function, symbolic = np.equal, lambda a, b: _decide(a == b, _is_unequal(a, b))
class NotEqual(Comparison): function, symbolic = np.not_equal, lambda a, b: _decide(_is_unequal(a, b), a == b)
# fmt: on
