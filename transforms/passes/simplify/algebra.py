"""Gives arithmetic one spelling, and a cheaper one."""

from __future__ import annotations

from onnx2mnn.transforms.ir import Builder, Value, covers, has_one_use, ops, rewrite
from onnx2mnn.transforms.ir.analysis import is_moderate, may_round_otherwise
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May, Need


@rewrite(ops.Cast)
def same_float(b: Builder, y: Value) -> Value | None:
    """Drop a cast from one float type to another."""
    return y.args[0] if y.is_float and y.args[0].is_float else None


@rewrite((ops.Add, ops.Sub, ops.Mul, ops.Div))
def unfilled_operand(b: Builder, y: Value) -> Value | None:
    """Replace a tensor of one number, as `zeros_like` makes, by a scalar if the other operand has its shape."""
    for position, operand in enumerate(y.args):
        other = y.args[1 - position]
        is_filled = isinstance(operand.prim, ops.Expand) and operand.args[0].scalar is not None
        if is_filled and y.shape and other.shape == y.shape:
            pair = other, b.reshape(operand.args[0], [])
            return b.binary(type(y.prim_as(ops.Binary)), *(pair if position else pair[::-1]))
    return None


@rewrite(ops.Mul)
def square(b: Builder, y: Value) -> Value | None:
    return b.square(y.args[0]) if y.is_float and y.args[0] is y.args[1] else None


@rewrite((ops.Reciprocal, ops.Div))
def reciprocal_root(b: Builder, y: Value) -> Value | None:
    match y:
        case Value(ops.Reciprocal(), [Value(ops.Sqrt(), [x]) as root]) if has_one_use(root):
            return b.unary(ops.Rsqrt, x)
        case Value(ops.Div(), [one, Value(ops.Sqrt(), [x]) as root]) if (
            one.scalar == 1 and has_one_use(root) and covers(x, one)
        ):
            return b.unary(ops.Rsqrt, x)
    return None


@rewrite(ops.Sub)
def add_instead(b: Builder, y: Value) -> Value | None:
    """Add the negative of a constant instead of subtracting it."""
    x, z = y.args
    return x + -z if y.is_float and z.const and z.const.size <= 1 << 16 else None


@rewrite(ops.Mul)
def merge_factors(b: Builder, y: Value) -> Value | None:
    match y:
        case Value(ops.Mul(), [Value(ops.Mul(), [x, first]) as inner, second]) if y.is_float and has_one_use(inner):
            small = is_moderate(first) and is_moderate(second) and (covers(first, second) or covers(second, first))
            if small and (may_round_otherwise(y, first) or may_round_otherwise(y, second)):
                return x * (first * second)
    return None


@rewrite((ops.Maximum, ops.Minimum))
def clip(b: Builder, y: Value) -> Value | None:
    """Replace `max(x, 0)` by a Relu, and the minimum of a Relu and a constant by a Clip."""
    match y:
        case Value(ops.Maximum(), [x, zero]) if (
            y.is_float and zero.scalar == 0 and zero.shape == () and May.ROUNDED in may(x)
        ):
            return b.relu(x)
        case Value(ops.Minimum(), [Value(ops.Relu(slope=0), [x]) as inner, high]) if has_one_use(inner):
            return b.clip(x, 0, high) if high.shape == () and 0 < (high.scalar or 0) < 1e30 else None
    return None


@rewrite(ops.Add)
def merge_gated_residual(b: Builder, y: Value) -> Value | None:
    """Turn `x + x * gate`, with a gate for each channel, into `x * (gate + 1)`, which is one pass over the image."""
    for x, product in y.args, y.args[::-1]:
        if isinstance(product.prim, ops.Mul) and x in product.args and y.is_float and has_one_use(product):
            gate = product.args[product.args[0] is x]
            small = gate.shape is not None and gate.rank == 4 and gate.dims[2:] == (1, 1) and gate is not x
            if small and gate.bounds[0] >= 0 and may_round_otherwise(y) and Need.NAN not in y.needs:
                return x * (gate + 1)
    return None
