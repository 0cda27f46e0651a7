"""Converts the operators of mmdeploy and mmcv that the standard has since gained under other names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from onnx2mnn.transforms.frontend.registry import F, rule
from onnx2mnn.transforms.frontend.rules import activations, gathering, normalization, regions, sampling
from onnx2mnn.transforms.ir import Builder, Value, require, require_supported, unsupported
from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.ir.windows import Ints, read_ints

_mmdeploy = functools.partial(rule, domain="mmdeploy", overridable=True)
_mmcv = functools.partial(rule, domain="mmcv", overridable=True)


def _rule_in_both(op_type: str) -> Callable[[F], F]:
    return lambda transform: _mmcv(op_type)(_mmdeploy(op_type)(transform))


def _decode_enum(attribute: str, code: int, *names: str) -> str:
    require_supported(attribute, code, range(len(names)))
    return names[code]


@_rule_in_both("grid_sampler")
def grid_sampler(
    b: Builder, x: Value, grid: Value, *, interpolation_mode: int = 0, padding_mode: int = 0, align_corners: int = 0
) -> Value:
    mode = _decode_enum("interpolation_mode", interpolation_mode, "linear", "nearest", "cubic")
    padding = _decode_enum("padding_mode", padding_mode, "zeros", "border", "reflection")
    return sampling.grid_sample(b, x, grid, align_corners=align_corners, mode=mode, padding_mode=padding)


@_rule_in_both("MMCVModulatedDeformConv2d")
def modulated_deform_conv(
    b: Builder,
    x: Value,
    offset: Value,
    mask: Value | None,
    w: Value,
    bias: Value | None = None,
    *,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int = 1,
    deform_groups: int = 1,
) -> Value:
    pads = [*read_ints("padding", padding, 2, 0)] * 2
    window: dict[str, Any] = {"strides": stride, "pads": pads, "dilations": dilation, "kernel_shape": None}
    return sampling.deform_conv(b, x, w, offset, bias, mask, group=groups, offset_group=deform_groups, **window)


@_rule_in_both("MMCVDeformConv2d")
def deform_conv(
    b: Builder,
    x: Value,
    offset: Value,
    w: Value,
    *,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int = 1,
    deform_groups: int = 1,
    bias: int = 0,
    im2col_step: int = 0,  # only bounds a buffer
) -> Value:
    require_supported("bias", bias, [0])
    if padding and len(padding) == 4:  # mmdeploy writes each axis's padding twice in a row
        require(padding[::2] == padding[1::2], "padding must be the same on both sides")
        padding = padding[::2]
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    return modulated_deform_conv(b, x, offset, None, w, None, groups=groups, deform_groups=deform_groups, **window)


@_mmcv("MMCVRoiAlign", limits="mode avg only")
def roi_align(
    b: Builder,
    x: Value,
    rois: Value,
    *,
    output_height: int = 1,
    output_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    mode: str = "avg",
    aligned: int = 1,
) -> Value:
    """Convert mmcv's RoiAlign.

    Each of `rois` starts with the number of its image. mmcv's maximum is not the standard's.
    """
    require_supported("mode", mode, ["avg"])
    images, boxes = b.split(b.with_rank(rois, 2), 1, [1, 4])
    return regions.roi_align(
        b,
        x,
        boxes,
        b.cast(b.squeeze(images, 1), INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=spatial_scale,
    )


@_rule_in_both("Mark")
def mark(b: Builder, x: Value, **labels: Any) -> Value:
    """Pass the input on. The operator only marks a place at which mmdeploy may cut the model."""
    return x


@_mmdeploy("Gelu")
def gelu(b: Builder, x: Value) -> Value:
    return activations.gelu(b, x, approximate="none")


@_mmdeploy("LayerNorm")
def layer_norm(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5, affine: int = 1) -> Value:
    if not affine:
        raise unsupported("affine", affine)
    require(0 < scale.rank <= x.rank, "the scale must have the shape of the input's last axes")
    return b.layer_norm(x, scale.rank, epsilon, scale, bias)


@_mmdeploy("TRTInstanceNormalization")
def instance_normalization(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return normalization.instance_normalization(b, x, scale, bias, epsilon=epsilon)


@_mmdeploy("GatherTopk")
def gather_top_k(b: Builder, x: Value, indices: Value) -> Value:
    """Gather along the last axis of `indices`, whose other axes are batch axes."""
    return gathering.gather_nd(b, x, b.unsqueeze(indices, -1), batch_dims=indices.rank - 1)
