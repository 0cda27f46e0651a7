"""These kernels compute the experimental operators that the standard withdrew at opset 10."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size, lay_along, numpy_type, to_ints
from onnx2mnn.runtime_ref.onnx.registry import kernel


@kernel("Affine", widen=True)
def affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


@kernel("ImageScaler", "Scale", widen=True)
def image_scaler(x: Array, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Array:
    return scale * x + lay_along(np.array(bias, x.dtype), 1, 4) if bias else scale * x


@kernel("ScaledTanh", widen=True)
def scaled_tanh(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * np.tanh(beta * x)


@kernel("ParametricSoftplus", widen=True)
def parametric_softplus(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * np.logaddexp(beta * x, 0)


@kernel("Crop")
def crop(x: Array, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return x[:, :, top : top + height, left : left + width]


def _fill_shape(
    x: Array | None, *, shape: Sequence[int] = (), extra_shape: Sequence[int] = (), input_as_shape: int = 0
) -> list[int]:
    return list(shape) if x is None else [*(to_ints(x) if input_as_shape else x.shape), *extra_shape]


@kernel("ConstantFill")
def constant_fill(x: Array | None = None, *, dtype: int = 1, value: float = 0.0, **attributes: Any) -> Array:
    check_size(_fill_shape(x, **attributes), numpy_type(dtype))
    return np.full(_fill_shape(x, **attributes), value).astype(numpy_type(dtype))


@kernel("GivenTensorFill")
def given_tensor_fill(x: Array | None = None, *, values: Sequence[float] = (), **attributes: Any) -> Array:
    return np.array(values, np.float32).reshape(_fill_shape(x, **attributes))
