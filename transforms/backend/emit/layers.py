"""Translates the primitives that are layers of a network into MNN ops: products, convolutions, pools and the like."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, BorderMode, DataType, PoolCount, PoolKind
from onnx2mnn.schema.table import Table
from onnx2mnn.transforms.backend.quirk import VULKAN_IMAGES, Quirk
from onnx2mnn.transforms.ir import Op, Value, ops

_INTERP_TYPES = {"nearest": 1, "linear": 2, "cubic": 3}
_BORDERS = {"zeros": BorderMode.ZEROS, "border": BorderMode.CLAMP, "reflection": BorderMode.REFLECTION}
_BIAS_OVERREAD = Quirk(
    "gpu-bias-overreads",
    "A 1x1 `Convolution` reads its bias in whole groups of four, and so takes in whatever follows it in the file.",
    shown_by="(float[1,1,2,2] x) => (y) <float[1,1,1,1] w = {2}, float[1] c = {3}> { y = Conv(x, w, c) }",
    on=VULKAN_IMAGES,
    way_round="The writer puts zeros after every vector of floats, for every target.",
    always_guarded=True,
    is_erratic=True,
)


class MnnOp(NamedTuple):
    """The type and the parameter table of the MNN op that a primitive is written as."""

    type: str
    main: Table | None = None
    inputs: Sequence[Value] | None = None
    """The operands that stay tensors, if some have moved into `main`."""


def translate_layer(op: Op) -> MnnOp:
    x, *others = op.inputs
    match prim := op.prim:
        case ops.Conv():
            return _translate_convolution(prim, *op.inputs)
        case ops.CodedConv():
            return _translate_coded_convolution(prim, *op.inputs)
        case ops.MatMul():
            return MnnOp("MatMul", params.MatMul(transpose_a=prim.transpose_a, transpose_b=prim.transpose_b))
        case ops.LayerNorm(count=count, epsilon=epsilon, rms=rms):
            gamma, beta = (part.const for part in others) if others else (None, None)
            norm = params.LayerNorm(axes=range(-count, 0), epsilon=epsilon, gamma=gamma, beta=beta, rms=rms)
            return MnnOp("LayerNorm", norm, [x])
        case ops.ChannelAffine():
            scale, bias = others
            return MnnOp("Scale", params.Scale(channels=scale.length(0), scale=scale.const, bias=bias.const), [x])
        case ops.ChannelRelu():
            return MnnOp("PReLU", params.PRelu(count=others[0].length(0), slope=others[0].const), [x])
        case ops.Pool():
            return _translate_pool(prim)
        case ops.Interp(mode=mode, coordinates=coordinates):
            return MnnOp("Interp", params.Interp(resize_type=_INTERP_TYPES[mode], coordinates=coordinates))
        case ops.GridSample(padding=padding, align_corners=align_corners):
            return MnnOp("GridSample", params.GridSample(border=_BORDERS[padding], align_corners=align_corners))
        case ops.RoiAlign(width=width, height=height, sampling_ratio=ratio, aligned=aligned):
            roi = params.Roi(width=width, height=height, spatial_scale=1.0, sampling_ratio=ratio, aligned=aligned)
            roi.kind = PoolKind.MAX if prim.is_max else PoolKind.AVERAGE
            return MnnOp("ROIAlign", roi)
        case ops.Rnn() | ops.Lstm():
            return MnnOp(type(prim).__name__.upper(), params.Lstm(hidden_size=prim.hidden))
        case ops.Gru(hidden=hidden, linear_before_reset=linear):
            # The kernel overwrites the second size of the last bias, which does no harm to a vector.
            gru = params.Gru(hidden_size=hidden, linear_before_reset=linear, keep_all_outputs=True)
            return MnnOp("RNNSequenceGRU", gru)
        case ops.CachedAttention():
            return MnnOp("Attention", params.Attention(packed_output=True))
        case ops.LinearAttention():
            fields = {name: value for name, value in vars(prim).items() if name != "guarded"}
            return MnnOp("LinearAttention", params.LinearAttention(**fields))
        case ops.PlainCachedAttention():
            return MnnOp("Attention", params.Attention())
        case ops.RowNorm(epsilon=epsilon, rms=rms):
            *rows, gain, shift = op.inputs
            norm = params.LayerNorm(axes=[-1], epsilon=epsilon, gamma=gain.const, beta=shift.const, rms=rms)
            return MnnOp("LayerNorm", norm, rows)
        case ops.MulSilu():
            return MnnOp("BinaryOp", params.Binary(kind=BinaryKind.MUL_SILU))
        case ops.RotaryRows(width=width, turned=turned):
            heads, key_heads = (y.length(2) for y in op.outputs)
            return MnnOp("RoPE", params.Rope(turned=turned, heads=heads, key_heads=key_heads, width=width))
        case ops.ToInt8(grid=grid):
            return MnnOp("FloatToInt8", _make_int8_table(1 / grid.scale, grid))
        case ops.FromInt8():
            grid = x.prim_as(ops.Int8Result).grid
            return MnnOp("Int8ToFloat", _make_int8_table(grid.scale, grid))
    raise TypeError(f"{prim} has no MNN op, and no pass has spelled it out")


def _translate_convolution(prim: ops.Conv, x: Value, weight: Value, bias: Value) -> MnnOp:
    inputs, outputs = prim.channels(weight)
    geometry = params.ConvGeometry(
        kernel_y=weight.length(2),
        kernel_x=weight.length(3),
        stride_y=prim.strides[0],
        stride_x=prim.strides[1],
        dilate_y=prim.dilations[0],
        dilate_x=prim.dilations[1],
        group=prim.group,
        input_count=inputs,
        output_count=outputs,
        relu=prim.activation == "relu",
        relu6=prim.activation == "relu6",
        pad_y=prim.pads[0],
        pad_x=prim.pads[1],
        pads=None if prim.pads[:2] == prim.pads[2:] else prim.pads,
        out_pads=prim.output_pads if any(prim.output_pads) else None,
    )
    depthwise = "Depthwise" if 1 < prim.group == inputs == outputs else ""
    name = ("Deconvolution" if prim.transposed else "Convolution") + depthwise
    if weight.const is None or bias.const is None:
        return MnnOp(name, params.Conv(geometry=geometry))
    return MnnOp(name, params.Conv(geometry=geometry, weight=weight.const, bias=bias.const), [x])


def _translate_coded_convolution(prim: ops.CodedConv, x: Value, weight: Value, bias: Value) -> MnnOp:
    name, table, inputs = _translate_convolution(prim.conv, x, weight, bias)
    assert isinstance(table, params.Conv)
    table.weight, table.coded = None, prim.coded
    if isinstance(prim, ops.ConvInt8ToFloat):
        zeros = np.zeros(weight.length(0), np.int32)
        table.bias, table.int8 = None, params.Int8Param(bias=zeros, scale=prim.coded.alpha, output_dtype=DataType.FLOAT)
    return MnnOp("ConvInt8" if isinstance(prim, ops.ConvInt8 | ops.ConvInt8ToFloat) else name, table, inputs)


def _make_int8_table(factor: float, grid: ops.Grid) -> params.Int8Param:
    scale = np.array([factor], np.float32)
    return params.Int8Param(tensor_scale=scale, zero_point=grid.zero, clamp_min=grid.low, clamp_max=grid.high)


def _translate_pool(prim: ops.Pool) -> MnnOp:
    kernel = prim.kernel or (1, 1)
    table = params.Pool(
        kind=PoolKind[prim.name.upper()],
        is_global=prim.kernel is None,
        kernel_y=kernel[0],
        kernel_x=kernel[1],
        stride_y=prim.strides[0],
        stride_x=prim.strides[1],
        pad_y=prim.pads[0],
        pad_x=prim.pads[1],
        pads=None if prim.pads[:2] == prim.pads[2:] else prim.pads,
        ceil=False,
        count=PoolCount.INCLUDE_PADDING if prim.counts_padding else PoolCount.EXCLUDE_PADDING,
    )
    return MnnOp("Pooling", table)
