"""Moving elementwise ops in front of a reshaping, so that they join a convolution and the reshapings cancel."""

from __future__ import annotations

from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.builder.arithmetic import covers
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.elementwise import UNARY
from onnx2mnn.transforms.ir.ops.shaping import View
from onnx2mnn.transforms.ir.rewriting import credit, rewrite, sole
from onnx2mnn.transforms.passes.simplify.algebra import is_power_of_two
from onnx2mnn.transforms.passes.simplify.fusion import per_channel

_ARITHMETIC = (*UNARY, "add", "sub", "mul", "div", "minimum", "maximum", "relu", "clip")


def from_image_op(x: Value, reach: int = 12) -> bool:
    """Whether `x` will be packed: it comes from an image op, through elementwise ops at most."""
    while x.op and reach and x.shape is not None and x.rank == 4:
        if x.op.prim.layout != "either":
            return x.op.prim.layout == "packed"
        x, reach = next((arg for arg in x.args if not arg.const), x.args[0]), reach - 1
    return x.op is not None and not reach


def _image_under(view: Value) -> Value | None:
    reshapes = view.op is not None and isinstance(view.op.prim, View) and view.shape is not None
    return view.args[0] if reshapes and from_image_op(view.args[0]) else None


def _operand(b: Builder, x: Value, view: Value, image: Value) -> Value | None:
    """`x`, as it must be to meet `image` in the way that it met `view`."""
    if x.size == 1 and x.const:
        return b.reshape(x, [])
    if (other := _image_under(x)) is not None and x.shape == view.shape and other.shape == image.shape:
        return other
    if view.kind == "squeeze" and x.shape is not None and x.rank == view.rank and not x.const:
        return b.unsqueeze(x, *view.prim.axes) if other is not None or x.shape == view.shape else None
    area = dims.product(image.dims[2:])
    for axis, size in enumerate(view.dims):
        if size == image.dims[1] and dims.product(view.dims[axis + 1 :]) == area:
            vector = per_channel(b, x, view, axis)
            return None if vector is None else b.along(vector, 1, 4)
    return None


def _from_convolution(x: Value) -> bool:
    """Whether `x` is proportional to a convolution whose result nothing else uses."""
    for _ in range(6):
        if not sole(x) or x.kind not in ("reshape", "transpose", "matmul"):
            break
        x = x.args[0]
    return x.kind == "conv" and not x.prim.activation and sole(x)


@rewrite("mul")
def sink_scale(b: Builder, y: Value) -> Value | None:
    """Attention's scale goes into the projection of the queries, if that changes no rounding."""
    x, factor = y.args
    if x.kind == "conv" or not is_power_of_two(factor.scalar) or not covers(x, factor) or not _from_convolution(x):
        return None
    credit(b, x)
    return b.apply(x.prim, x.args[0] * factor.scalar, *x.args[1:])


@rewrite(*_ARITHMETIC)
def sink_reshape(b: Builder, y: Value) -> Value | None:
    for view in y.args:
        image = _image_under(view)
        if image is None or not y.is_float or view.shape != y.shape or not (sole(view) or view.kind == "squeeze"):
            continue
        operands = [_operand(b, x, view, image) for x in y.args]
        if not any(x is None for x in operands):
            uses, image.uses = image.uses, image.uses + (not sole(view))  # its other users still need the image
            result = b.apply(y.prim, *(x for x in operands if x is not None))
            image.uses, result.uses = uses, 1 if result.kind == "conv" else result.uses
            return b.apply(view.prim, result, *view.args[1:])
    return None
