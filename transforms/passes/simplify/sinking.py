"""Moves elementwise ops in front of a reshaping, so that they join a convolution and the reshapings cancel."""

from __future__ import annotations

from onnx2mnn.transforms.ir import Builder, Value, attribute_to, covers, dims, has_one_use, ops, rewrite
from onnx2mnn.transforms.ir.analysis import as_channel_vector, is_from_image_op, is_power_of_two
from onnx2mnn.transforms.ir.primitive import Primitive

_FALL_THEN_RISE = ops.Gelu, ops.GeluTanh, ops.Silu
_MANY = 16


def _find_image(view: Value) -> Value | None:
    """Return the result of an image op that `view` is a reshaping of, if there is one."""
    reshapes = isinstance(view.prim, ops.View) and view.shape is not None
    return view.args[0] if reshapes and is_from_image_op(view.args[0]) else None


def _reshape_operand(b: Builder, x: Value, view: Value, image: Value) -> Value | None:
    """Reshape an operand so that the op can move above the view and work on `image`, or return None."""
    if x.size == 1 and x.const:
        return b.reshape(x, [])
    if (other := _find_image(x)) is not None and x.shape == view.shape and other.shape == image.shape:
        return other
    if isinstance(view.prim, ops.Squeeze) and x.shape is not None and x.rank == view.rank and not x.const:
        return b.unsqueeze(x, *view.prim.axes) if other is not None or x.shape == view.shape else None
    area = dims.product(image.dims[2:])
    for axis, size in enumerate(view.dims):
        if size == image.dims[1] and dims.product(view.dims[axis + 1 :]) == area:
            vector = as_channel_vector(b, x, view, axis)
            return None if vector is None else b.along(vector, 1, 4)
    return None


def _is_from_convolution(x: Value) -> bool:
    """Return whether `x` is proportional to a convolution whose result nothing else uses."""
    for _ in range(6):
        if not has_one_use(x) or not isinstance(x.prim, ops.Reshape | ops.Transpose | ops.MatMul):
            break
        x = x.args[0]
    return isinstance(x.prim, ops.Conv) and not x.prim.activation and has_one_use(x)


@rewrite(ops.Mul)
def sink_scale(b: Builder, y: Value) -> Value | None:
    """Move attention's scale towards the projection of the queries, if that changes no rounding."""
    x, factor = y.args
    is_exact = is_power_of_two(factor.scalar) and covers(x, factor)
    if isinstance(x.prim, ops.Conv) or not is_exact or not _is_from_convolution(x):
        return None
    attribute_to(b, x)
    return b.apply(x.prim, x.args[0] * factor.scalar, *x.args[1:])


@rewrite((ops.Unary, ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Minimum, ops.Maximum, ops.Relu, ops.Clip))
def sink_reshape(b: Builder, y: Value) -> Value | None:
    for view in y.args:
        image = _find_image(view)
        may_move = has_one_use(view) or isinstance(view.prim, ops.Squeeze)
        if image is None or not y.is_float or view.shape != y.shape or not may_move:
            continue
        operands = [_reshape_operand(b, x, view, image) for x in y.args]
        if not any(x is None for x in operands):
            uses, image.uses = image.uses, image.uses + (not has_one_use(view))  # its other users still need the image
            result = b.apply(y.prim, *(x for x in operands if x is not None))
            image.uses, result.uses = uses, 1 if isinstance(result.prim, ops.Conv) else result.uses
            return b.apply(view.prim, result, *view.args[1:])
    return None


def _lift_activation(b: Builder, x: Value) -> tuple[Primitive, Value] | None:
    """Return a costly activation that `x` is a reshaping of, and the same reshaping of its operand."""
    if not has_one_use(x):
        return None
    if isinstance(x.prim, _FALL_THEN_RISE):
        return x.prim, x.args[0]
    lifted = _lift_activation(b, x.args[0]) if isinstance(x.prim, ops.View | ops.Transpose) else None
    return lifted and (lifted[0], b.apply(x.prim, lifted[1], *x.args[1:]))


@rewrite((ops.Pool, ops.ReduceMax))
def activate_extremes(b: Builder, y: Value) -> Value | None:
    """Apply GELU or SiLU after a global maximum. Each falls and then rises, so it is largest at an extreme operand."""
    (x,), prim = y.args, y.prim
    if x.shape is None or (isinstance(prim, ops.Pool) and (prim.name != "max" or prim.kernel)):
        return None
    axes, keep = (prim.axes, prim.keep) if isinstance(prim, ops.ReduceMax) else ((2, 3), True)
    count = dims.product(x.shape[axis] for axis in axes)
    may_be_empty = isinstance(prim, ops.ReduceMax) and dims.low(count) < 1
    if may_be_empty or dims.high(count) < _MANY or (lifted := _lift_activation(b, x)) is None:
        return None
    activation, operand = lifted
    least, most = (b.apply(activation, b.reduce(name, operand, axes, keep)) for name in ("min", "max"))
    return b.maximum(least, most)
