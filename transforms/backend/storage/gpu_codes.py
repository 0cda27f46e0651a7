"""Says which integer codes the GPU backends read rightly, and adapts others without changing a value.

A plain 1x1 convolution has kernels of its own there. Every other standard convolution runs on a general kernel, which
takes fewer formats.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx2mnn.schema import encode
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.backend.compilation import is_guarded
from onnx2mnn.transforms.backend.quirk import VULKAN, VULKAN_BUFFERS, Quirk, on_backends_in_low_memory
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import CodedConv, Conv
from onnx2mnn.transforms.target import Backend


def _write_constant(kind: str, name: str, shape: Sequence[int], *cycle: int) -> str:
    """Write a constant in ONNX's text syntax, whose entries repeat the `cycle`."""
    return f"{kind}{list(shape)} {name} = {{{', '.join(map(str, np.resize(cycle, math.prod(shape))))}}}"


def _write_convolution(filters: int, channels: int, width: int, *codes: int) -> str:
    """Write a model of one convolution by int8 weights."""
    return f"""(float[1,{channels},2,4] x) => (y) <float scale = {{0.5}},
        {_write_constant("int8", "codes", (filters, channels, 1, width), *codes)}> {{
        w = DequantizeLinear(codes, scale) y = Conv(x, w) }}"""


def _write_product(rows: str) -> str:
    """Write a model of one product by weights of 4 bits, in two blocks with zero points."""
    return f"""(float[1,{rows},64] x) => (y) <{_write_constant("uint8", "codes", (80, 2, 16), 27, 114, 201)},
        {_write_constant("float", "scales", (80, 2), 1, 2, 3)}, {_write_constant("uint8", "zeros", (80, 1), 17, 7)}> {{
        y = com.microsoft.MatMulNBits<K=64, N=80, bits=4, block_size=32>(x, codes, scales, zeros) }}"""


_IGNORED_BLOCKS = Quirk(
    "gpu-ignores-blocks",
    "Unless it is a plain 1x1 one, a `Convolution` with integer weights reads one scale for each filter.",
    shown_by=_write_product("N"),
    at=[{"N": 3}],
    on=VULKAN_BUFFERS,
    way_round="Round to 8 bits without blocks. The model's own codes become floats.",
)
_LEAST_CODE = Quirk(
    "gpu-least-code",
    "Unless it is a plain 1x1 one, a `Convolution` reads the 8-bit weight -128 as -127.",
    shown_by=_write_convolution(4, 32, 2, -128, 5, 127),
    on=VULKAN_BUFFERS,
    way_round="Round to 255 levels. The model's own codes become floats if they have that one.",
)
_SYMMETRIC_CODES = Quirk(
    "gpu-symmetric-codes",
    "Unless it is a plain 1x1 one, a `Convolution` misreads integer weights that have no zero points.",
    shown_by=_write_convolution(4, 32, 2, -7, 5, 100),
    on=on_backends_in_low_memory(Backend.OPENCL_BUFFERS),
    way_round="Store the zero points.",
)
_NARROW_CODES = Quirk(
    "gpu-narrow-codes",
    "A `Convolution` misreads the zero points of 2-bit and 3-bit weights, or fails on such weights.",
    shown_by=f"(float[4,32] x) => (y) <{_write_constant('float', 'w', (32, 16), -1, 2, 2)}> {{ y = MatMul(x, w) }}",
    options={"weight_bits": 2},
    on=on_backends_in_low_memory(Backend.OPENCL_BUFFERS),
    way_round="Store them in more bits.",
)
_FOUR_BIT_CODES = Quirk(
    "gpu-four-bit-codes",
    "A `Convolution` reads each 4-bit weight as 8 steps more than it is.",
    shown_by=_write_product("4"),
    on=on_backends_in_low_memory(Backend.OPENCL_IMAGES),
    way_round="Store them in 5 bits.",
)
_RAGGED_CHANNELS = Quirk(
    "gpu-coded-channels",
    "Unless its input channels are a multiple of 4, a `Convolution` with integer weights fails, or adds in the unused "
    "channels of the last four.",
    shown_by=_write_convolution(9, 30, 1, -7, 5, 100, 1),
    on=VULKAN_BUFFERS,
    way_round="Add channels of zeros.",
)
_RAGGED_FILTERS = Quirk(
    "gpu-coded-filters",
    "Unless it is a plain 1x1 one, a `Convolution` with integer weights fills its last group of four channels from "
    "unset memory. A NaN there spoils the next convolution.",
    shown_by=_write_convolution(5, 32, 2, -7, 5, 100),
    on=VULKAN_BUFFERS,
    way_round="Add filters, and drop their results.",
    is_erratic=True,
)
GATHERED_BYTES = Quirk(
    "gpu-gathers-no-bytes",
    "`GatherV2` gives wrong rows of a table of bytes.",
    shown_by=f"""(int64[3] ids) => (y) <float scale = {{0.5}},
        {_write_constant("int8", "codes", (130, 32), -7, 5, 100)}> {{
        table = DequantizeLinear(codes, scale) y = Gather(table, ids) }}""",
    at=[{"ids": [4, 129, 8]}],
    on=VULKAN,
    way_round="Have the runtime widen the whole table to floats on loading.",
)


class CodeLimits(NamedTuple):
    """Says which integer codes a convolution may have on the target. By default it may have any."""

    misread_widths: tuple[int, ...] = ()
    takes_blocks: bool = True
    takes_least_code: bool = True
    """Whether 8-bit codes may use all 256 levels."""
    needs_zero_points: bool = False

    def widen(self, bits: int) -> int:
        """Return the least width, from `bits` up, that is read rightly."""
        return next(width for width in range(bits, 9) if width not in self.misread_widths)

    def adapt(self, codes: Quantized) -> Quantized | None:
        """Return the same values as codes within these limits, or None if there are none."""
        if codes.scale.shape[1] > 1 and not self.takes_blocks:
            return None
        if codes.bits == 8 and not self.takes_least_code and any(codes.low in part for part in codes.codes.windows()):
            return None
        bits = self.widen(codes.bits)
        return codes if bits == codes.bits else Quantized(codes.codes, codes.scale, codes.zero, bits, codes.low)


NO_LIMITS = CodeLimits()


def _is_pointwise(prim: Conv, weight: Value) -> bool:
    return prim.is_standard and weight.dims[2:] == prim.strides == (1, 1) and not any(prim.pads)


def find_code_limits(b: Builder, prim: Conv, weight: Value) -> CodeLimits:
    """Return the limits that the target's backends set on the codes of this convolution's weight."""
    if not prim.is_standard:  # every backend widens these to floats on loading
        return NO_LIMITS
    widths = (2, 3) * is_guarded(b, _NARROW_CODES) + (4,) * is_guarded(b, _FOUR_BIT_CODES)
    if _is_pointwise(prim, weight):
        return CodeLimits(widths)
    return CodeLimits(
        widths,
        takes_blocks=not is_guarded(b, _IGNORED_BLOCKS),
        takes_least_code=not is_guarded(b, _LEAST_CODE),
        needs_zero_points=is_guarded(b, _SYMMETRIC_CODES),
    )


def apply_coded_convolution(b: Builder, y: Value, codes: Quantized, limits: CodeLimits) -> Value:
    """Build the convolution `y` with these codes as its weight, and with more channels if a GPU needs them."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    filters, channels, *window = map(weight.length, range(4))
    more_channels = -channels % 4 if prim.is_standard and is_guarded(b, _RAGGED_CHANNELS) else 0
    is_general = prim.is_standard and not _is_pointwise(prim, weight)
    more_filters = -filters % 4 if is_general and is_guarded(b, _RAGGED_FILTERS) else 0
    if more_channels or more_filters:
        kernel = codes.reshape([filters, channels, *window])
        for axis, (count, more) in enumerate([(filters, more_filters), (channels, more_channels)]):
            kernel = kernel.taken(axis, np.arange(count + more) % count) if more else kernel
        x, codes = b.pad(x, [(0, 0), (0, more_channels), (0, 0), (0, 0)]), kernel.in_rows()
        weight, bias = b.const(kernel, weight.dtype), b.const(np.pad(bias.array(), (0, more_filters)), bias.dtype)
    coded = encode.coded_integers(codes, with_zero_points=limits.needs_zero_points)
    result = b.apply(CodedConv(conv=prim, coded=coded), x, weight, bias)
    return b.take(result, 1, 0, filters) if more_filters else result
