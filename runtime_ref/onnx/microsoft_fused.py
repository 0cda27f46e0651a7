"""These kernels compute the fused float operators of the com.microsoft domain."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, add_optional
from onnx2mnn.runtime_ref.onnx.convolution import conv
from onnx2mnn.runtime_ref.onnx.elementwise import find_activation, gelu, swish
from onnx2mnn.runtime_ref.onnx.halves import narrow, wide
from onnx2mnn.runtime_ref.onnx.normalization import group_normalization, layer_normalization, rms_normalization
from onnx2mnn.runtime_ref.onnx.products import gemm, matmul
from onnx2mnn.runtime_ref.onnx.registry import MICROSOFT, kernel

kernel("SimplifiedLayerNormalization", domain=MICROSOFT)(rms_normalization)
kernel("BiasAdd", domain=MICROSOFT, widen=True)(add_optional)


@kernel("Gelu", "BiasGelu", domain=MICROSOFT, widen=True)
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(add_optional(x, bias))


@kernel("FastGelu", domain=MICROSOFT, widen=True)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(add_optional(x, bias), "tanh")


@kernel("QuickGelu", domain=MICROSOFT, widen=True)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return swish(x, alpha)


@kernel("BiasSplitGelu", domain=MICROSOFT, widen=True)
def bias_split_gelu(x: Array, bias: Array) -> Array:
    value, gate = np.split(x + bias, 2, -1)
    return value * gelu(gate)


def _activate(x: Array, name: str, parameters: Sequence[float]) -> Array:
    if not name:
        return x
    function, count = find_activation(name)
    return function(x, *parameters[:count])


@kernel("FusedConv", domain=MICROSOFT, widen=True)
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Array:
    return _activate(add_optional(conv(x, w, bias, **attributes), residual), activation, activation_params)


@kernel("NhwcConv", domain=MICROSOFT, widen=True)
def nhwc_conv(x: Array, w: Array, bias: Array | None = None, **attributes: Any) -> Array:
    return np.moveaxis(conv(np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), bias, **attributes), 1, -1)


@kernel("FusedGemm", domain=MICROSOFT, widen=True)
def fused_gemm(*operands: Array, activation: str = "", **attributes: Any) -> Array:
    names = [name for name in ("activation_alpha", "activation_beta", "activation_gamma") if name in attributes]
    parameters = [attributes.pop(name) for name in names]
    return _activate(gemm(*operands, **attributes), activation, parameters)


@kernel("FusedMatMul", domain=MICROSOFT, widen=True)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arrange(x: Array, batch_second: int, transposed: int) -> Array:
        x = np.moveaxis(x, 0, -2) if batch_second else x
        return x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x

    return matmul(arrange(a, transBatchA, transA), arrange(b, transBatchB, transB)) * alpha


@kernel("GroupNorm", domain=MICROSOFT, widen=True)
def group_norm(
    x: Array, scale: Array, bias: Array, *, groups: int, activation: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Array:
    axis = -1 if channels_last else 1
    y = group_normalization(np.moveaxis(x, axis, 1), scale, bias, epsilon=epsilon, num_groups=groups)
    y = np.moveaxis(y, 1, axis)
    return swish(y) if activation else y


def _add_skip(x: Array, skip: Array, bias: Array | None) -> Array:
    return add_optional(wide(x), wide(skip), wide(bias))


@kernel("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Array, skip: Array, scale: Array, beta: Array | None = None, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _add_skip(x, skip, bias)
    y, mean, inverse = layer_normalization(total, scale, beta, epsilon=epsilon)
    return narrow(y, x), mean, inverse, narrow(total, x)


@kernel("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _add_skip(x, skip, bias)
    y, inverse = rms_normalization(total, scale, epsilon=epsilon)
    return y, np.zeros_like(inverse), inverse, narrow(total, x)


@kernel("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    places: Array,
    segments: Array,
    scale: Array,
    bias: Array,
    mask: Array | None = None,
    positions: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, ...]:
    positions = np.arange(ids.shape[1]) if positions is None else positions
    total = _add_skip(words[ids], places[positions], None if segment_ids is None else segments[segment_ids])
    lengths = np.zeros(len(ids)) if mask is None else (mask == 1).sum(1)
    y = layer_normalization(total, scale, bias, epsilon=epsilon)[0]
    return narrow(y, words), lengths.astype(np.int32), narrow(total, words)


@kernel("Inverse", domain=MICROSOFT, widen=True)
def inverse(x: Array) -> Array:
    return np.linalg.inv(x)
