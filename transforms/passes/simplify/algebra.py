"""Giving arithmetic one spelling, and a cheaper one."""

from __future__ import annotations

import math

from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.builder.arithmetic import covers
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.rewriting import rewrite, sole

_ROUNDING = frozenset(
    {"matmul", "conv", "layernorm", "softmax", "sigmoid", "tanh", "erf", "exp", "log", "gelu", "gelu_tanh", "silu"}
)
_TRANSPARENT = frozenset({"add", "sub", "mul", "div", "relu", "clip", "hardswish", "reshape", "transpose", "squeeze"})


def already_rounded(x: Value, depth: int = 5) -> bool:
    """Whether the last bit of `x` depends on the kernel that computes it.

    If not, it may be an exact number on its way to a Floor or an Equal, where `41 * (1 / 41)` is not 1.
    """
    if x.kind in _ROUNDING:
        return True
    return depth > 0 and x.kind in _TRANSPARENT and any(already_rounded(arg, depth - 1) for arg in x.args)


def is_power_of_two(number: float | None) -> bool:
    return number is not None and abs(math.frexp(number)[0]) == 0.5


def _moderate(const: Value) -> bool:
    """Whether products and reciprocals of such numbers stay far from overflow and underflow."""
    if const.const is None or const.const.size > 1 << 16:
        return False
    sizes = abs(const.array())
    return bool(sizes.size and sizes.min() > 1e-12 and sizes.max() < 1e12)


@rewrite("cast")
def same_float(b: Builder, y: Value) -> Value | None:
    return y.args[0] if y.is_float and y.args[0].is_float else None


@rewrite("add", "sub", "mul", "div")
def unfilled_operand(b: Builder, y: Value) -> Value | None:
    """A tensor of one number, as `zeros_like` makes, need not be built to meet one that has its shape already."""
    for position, operand in enumerate(y.args):
        other = y.args[1 - position]
        if operand.kind == "expand" and operand.args[0].scalar is not None and y.shape and other.shape == y.shape:
            pair = other, b.reshape(operand.args[0], [])
            return b.binary(y.kind, *(pair if position else pair[::-1]))
    return None


@rewrite("mul")
def square(b: Builder, y: Value) -> Value | None:
    return b.square(y.args[0]) if y.is_float and y.args[0] is y.args[1] else None


@rewrite("reciprocal", "div")
def reciprocal_root(b: Builder, y: Value) -> Value | None:
    match y:
        case Value("reciprocal", [Value("sqrt", [x]) as root]) if sole(root):
            return b.unary("rsqrt", x)
        case Value("div", [one, Value("sqrt", [x]) as root]) if one.scalar == 1 and sole(root) and covers(x, one):
            return b.unary("rsqrt", x)
    return None


@rewrite("div")
def multiply_instead(b: Builder, y: Value) -> Value | None:
    """The runtime divides one element at a time."""
    x, divisor = y.args
    if y.is_float and _moderate(divisor) and (is_power_of_two(divisor.scalar) or already_rounded(x)):
        return x * (1 / divisor)
    return None


@rewrite("sub")
def add_instead(b: Builder, y: Value) -> Value | None:
    x, z = y.args
    return x + -z if y.is_float and z.const and z.const.size <= 1 << 16 else None


@rewrite("mul")
def merge_factors(b: Builder, y: Value) -> Value | None:
    match y:
        case Value("mul", [Value("mul", [x, first]) as inner, second]) if y.is_float and sole(inner):
            small = _moderate(first) and _moderate(second) and (covers(first, second) or covers(second, first))
            if small and (is_power_of_two(first.scalar) or already_rounded(x)):
                return x * (first * second)
    return None


@rewrite("maximum", "minimum")
def clip(b: Builder, y: Value) -> Value | None:
    match y:
        case Value("maximum", [x, zero]) if y.is_float and zero.scalar == 0 and zero.shape == () and already_rounded(x):
            return b.relu(x)
        case Value("minimum", [Value("relu", [x]) as inner, high]) if sole(inner) and not inner.prim.slope:
            return b.clip(x, 0, high) if high.shape == () and 0 < (high.scalar or 0) < 1e30 else None
    return None
