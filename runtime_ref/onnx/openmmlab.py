"""These kernels give mmdeploy's and mmcv's names to operators of the standard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array
from onnx2mnn.runtime_ref.onnx.detection import roi_align
from onnx2mnn.runtime_ref.onnx.elementwise import gelu
from onnx2mnn.runtime_ref.onnx.normalization import instance_normalization, layer_normalization
from onnx2mnn.runtime_ref.onnx.registry import kernel
from onnx2mnn.runtime_ref.onnx.sampling import deform_conv, grid_sample

MMCV, MMDEPLOY = "mmcv", "mmdeploy"

kernel("Gelu", domain=MMDEPLOY, widen=True)(gelu)


@kernel("grid_sampler", domain=MMCV, widen=True)
@kernel("grid_sampler", domain=MMDEPLOY, widen=True)
def grid_sampler(
    x: Array, grid: Array, *, interpolation_mode: int = 0, padding_mode: int = 0, align_corners: int = 0
) -> Array:
    mode, padding = ("linear", "nearest", "cubic")[interpolation_mode], ("zeros", "border", "reflection")[padding_mode]
    return grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding)


@kernel("MMCVModulatedDeformConv2d", domain=MMCV, widen=True)
@kernel("MMCVModulatedDeformConv2d", domain=MMDEPLOY, widen=True)
def modulated_deform_conv(
    x: Array,
    offset: Array,
    mask: Array,
    w: Array,
    bias: Array = None,
    *,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    deform_groups: int = 1,
) -> Array:
    window: dict[str, Any] = {"strides": stride, "dilations": dilation, "pads": [padding[0], padding[-1]] * 2}
    return deform_conv(x, w, offset, bias, mask, group=groups, offset_group=deform_groups, **window)


@kernel("MMCVDeformConv2d", domain=MMCV, widen=True)
@kernel("MMCVDeformConv2d", domain=MMDEPLOY, widen=True)
def plain_deform_conv(x: Array, offset: Array, w: Array, *, bias: int = 0, im2col_step: int = 0, **rest: Any) -> Array:
    return modulated_deform_conv(x, offset, None, w, **rest)


@kernel("MMCVRoiAlign", domain=MMCV, widen=True)
def mmcv_roi_align(x: Array, rois: Array, *, mode: str = "avg", aligned: int = 1, **attributes: Any) -> Array:
    if mode != "avg":
        raise NotImplementedError(f"the bundled ONNX executor lacks mode={mode}")
    attributes = {"output_height": 1, "output_width": 1, "sampling_ratio": 0, "spatial_scale": 1.0} | attributes
    attributes["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
    return roi_align(x, rois[:, 1:], rois[:, 0].astype(np.int64), mode=mode, **attributes)


@kernel("Mark", domain=MMCV)
@kernel("Mark", domain=MMDEPLOY)
def mark(x: Array, **labels: Any) -> Array:
    return x


@kernel("LayerNorm", domain=MMDEPLOY)
def layer_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5, affine: int = 1) -> Array:
    return layer_normalization(x, scale, bias, axis=-scale.ndim, epsilon=epsilon)[0]


@kernel("TRTInstanceNormalization", domain=MMDEPLOY, widen=True)
def trt_instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return instance_normalization(x, scale, bias, epsilon=epsilon)


@kernel("GatherTopk", domain=MMDEPLOY)
def gather_top_k(x: Array, indices: Array) -> Array:
    return np.take_along_axis(x, indices.reshape(indices.shape + (1,) * (x.ndim - indices.ndim)), indices.ndim - 1)
