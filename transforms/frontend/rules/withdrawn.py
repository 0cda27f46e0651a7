"""Converts the experimental operators that opset 10 withdrew, as exports of Core ML, WinML and CNTK have them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.activations import softplus
from onnx2mnn.transforms.frontend.rules.constants import constant_of_shape
from onnx2mnn.transforms.frontend.rules.slicing import slice_
from onnx2mnn.transforms.ir import Builder, Value, dims, dtypes, present, require
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64
from onnx2mnn.transforms.ir.windows import Ints, read_ints

_rule = functools.partial(rule, overridable=True)


@_rule("Affine")
def affine(b: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@_rule("Scale")
def scale_(b: Builder, x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@_rule("ImageScaler")
def image_scaler(b: Builder, x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    x = b.with_rank(x, 4)
    if not bias:
        return x * scale
    require(dims.may_equal(x.dims[1], len(bias)), "bias must have one entry for each channel")
    return x * scale + b.along(b.const(bias, x.dtype), 1, 4)


@_rule("ScaledTanh")
def scaled_tanh(b: Builder, x: Value, *, alpha: float | None, beta: float | None) -> Value:
    return b.tanh(x * present(beta, "beta")) * present(alpha, "alpha")


@_rule("ParametricSoftplus")
def parametric_softplus(b: Builder, x: Value, *, alpha: float | None, beta: float | None) -> Value:
    return softplus(b, x * present(beta, "beta")) * present(alpha, "alpha")


@_rule("Crop")
def crop(b: Builder, x: Value, *, border: Ints, scale: Ints) -> Value:
    """Crop an image.

    `border` is left, top, right and bottom. `scale` is a height and a width, and replaces the last two.
    """
    x = b.with_rank(x, 4)
    left, top, right, bottom = read_ints("border", present(border, "border"), 4, 0)
    sizes = read_ints("scale", scale, 2, 0) if scale else None
    for axis, before, after in (2, top, bottom), (3, left, right):
        needed = before + (sizes[axis - 2] if sizes else after)
        require(needed <= dims.high(x.dims[axis]), "it crops more than the image has")
        x = b.take(x, axis, before, sizes[axis - 2] if sizes else b.dim(x, axis) - needed)
    return x


@_rule("DynamicSlice")
def dynamic_slice(b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return slice_(b, x, starts, ends, axes)


def _read_shape(b: Builder, x: Value | None, shape: Ints, extra_shape: Ints, input_as_shape: int) -> Value:
    """Return the attribute `shape`, or else the input's shape or contents followed by `extra_shape`."""
    if x is None:
        require(not extra_shape and not input_as_shape, "extra_shape and input_as_shape need an input")
        return b.vector(shape or ())
    require(not shape, "it has both an input and the attribute shape")
    return b.concat([b.cast(b.flatten(x), INT64) if input_as_shape else b.shape(x), b.vector(extra_shape or ())], 0)


@_rule("ConstantFill")
def constant_fill(
    b: Builder,
    x: Value | None = None,
    *,
    dtype: int = 1,
    value: float = 0.0,
    shape: Ints,
    extra_shape: Ints,
    input_as_shape: int = 0,
) -> Value:
    filling = b.const(value, dtypes.from_onnx(dtype))
    return constant_of_shape(b, _read_shape(b, x, shape, extra_shape, input_as_shape), value=filling)


@_rule("GivenTensorFill")
def given_tensor_fill(
    b: Builder,
    x: Value | None = None,
    *,
    values: Sequence[float] = (),
    shape: Ints,
    extra_shape: Ints,
    input_as_shape: int = 0,
) -> Value:
    return b.reshape(b.const(values, FLOAT32), b.sizes(_read_shape(b, x, shape, extra_shape, input_as_shape)))
