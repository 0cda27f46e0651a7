"""Converts the com.microsoft operators on images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx2mnn.transforms.frontend.binding import require_known
from onnx2mnn.transforms.frontend.registry import MICROSOFT, rule
from onnx2mnn.transforms.frontend.rules.activations import hard_sigmoid, hard_swish
from onnx2mnn.transforms.frontend.rules.convolution import convolve
from onnx2mnn.transforms.frontend.rules.normalization import group_normalization
from onnx2mnn.transforms.ir import Builder, Value, require, unsupported

_CONV_ATTRIBUTES = "auto_pad dilations group kernel_shape pads strides"


@rule("FusedConv", domain=MICROSOFT)
def fused_conv(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    y = convolve(b, x, w, bias, **require_known(attributes, _CONV_ATTRIBUTES))
    y = y if residual is None else y + residual
    match activation, *activation_params:
        case "", *_:
            return y
        case "Relu", *_:
            return b.relu(y)
        case "Tanh" | "Sigmoid", *_:
            return b.tanh(y) if activation == "Tanh" else b.sigmoid(y)
        case "HardSwish", *_:
            return hard_swish(b, y)
        case "LeakyRelu", float(slope), *_:
            return b.relu(y, slope)
        case "Clip", float(low), float(high):
            return b.clip(y, low, high)
        case "HardSigmoid", float(alpha), float(beta):
            return hard_sigmoid(b, y, alpha=alpha, beta=beta)
    raise unsupported("activation", f"{activation}{list(activation_params)}")


@rule("NhwcConv", domain=MICROSOFT)
def nhwc_conv(b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    y = convolve(b, b.move_axis(x, -1, 1), b.move_axis(w, -1, 1), bias, **require_known(attributes, _CONV_ATTRIBUTES))
    return b.move_axis(y, 1, -1)


@rule("GroupNorm", domain=MICROSOFT)
def group_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    activation: int = 0,
    channels_last: int = 1,
    epsilon: float = 1e-5,
    groups: int = 0,
) -> Value:
    require(activation in (0, 1), "activation must be 0 or 1")
    axis = -1 if channels_last else 1
    y = group_normalization(b, b.move_axis(x, axis, 1), scale, bias, epsilon=epsilon, num_groups=groups)
    return b.move_axis(y * b.sigmoid(y) if activation else y, 1, axis)
