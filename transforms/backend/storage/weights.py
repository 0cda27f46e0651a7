"""Stores weights in less than float32: exactly where the model has them so, and rounded where the plan says."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from onnx2mnn.schema import encode
from onnx2mnn.schema.lazy import Lazy, Mapped, Sliced
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.backend.compilation import Compilation, compilation_of, is_guarded
from onnx2mnn.transforms.backend.emit.ops import translate_op
from onnx2mnn.transforms.backend.guarding import apply_activation
from onnx2mnn.transforms.backend.plan import HALF, WeightFormat
from onnx2mnn.transforms.backend.quirk import LOW_MEMORY, Quirk
from onnx2mnn.transforms.backend.storage import recipes, widening
from onnx2mnn.transforms.backend.storage.gpu_codes import (
    GATHERED_BYTES,
    NO_LIMITS,
    CodeLimits,
    apply_coded_convolution,
    find_code_limits,
)
from onnx2mnn.transforms.ir import Builder, Graph, Origin, Value, rewrite
from onnx2mnn.transforms.ir.dtypes import FLOAT16, FLOAT32
from onnx2mnn.transforms.ir.ops import ChannelAffine, CodedConv, Conv, Gather
from onnx2mnn.transforms.quantization.fitting import find_row_powers, fit_codes

SMALLEST_KERNEL = 256
_SMALLEST_CONSTANT = 4097
"""Anything smaller may have been folded from exact numbers, and saves little."""
_TABLE_BLOCK = 64
LARGE_TABLE, _MANY_ROWS = 1 << 22, 1 << 12
"""A table of halves with this many entries and rows is not widened on loading, since a call reads little of it."""
LANES = 16
"""The runtime's low-memory kernels take blocks of whole multiples of this many input channels."""
_FLOAT16_MAX = float(np.finfo(np.float16).max)
_WEIGHTED = ("Conv", "ConvTranspose", "FusedConv", "Gemm", "MatMul")
_INT8_GROUPS = Quirk(
    "int8-groups",
    "The integer kernels of low-memory mode have no groups.",
    shown_by="""(float[1,32,2,2] x) => (y) <int64[4] size = {32, 16, 1, 1}, int8 one = {1}, float scale = {0.5}> {
        codes = Expand(one, size) w = DequantizeLinear(codes, scale) y = Conv<group=2>(x, w) }""",
    at=[{"x": np.arange(128).reshape(1, 32, 2, 2) % 3 // 2 * 255}],
    on=LOW_MEMORY,
    way_round="Convolve each group alone.",
)


def _planned_format(b: Builder) -> WeightFormat:
    """Return the plan's format for the weights of the node that is being rewritten."""
    return compilation_of(b).plan.format_of(b.context.origin.node)


def is_weight(origin: Origin, data: Lazy) -> bool:
    """Return whether the plan may round this constant of a node."""
    return origin.operator.endswith(_WEIGHTED) or not recipes.is_generated(data)


def _convert_to_halves(b: Builder, data: Lazy, lossy: bool) -> Lazy | None:
    """Return `data` in a 16-bit type, if it comes from one or may be rounded to one."""
    if (dtype := recipes.half_type(data)) is not None:
        return data.astype(dtype)
    if not (lossy and _planned_format(b) == HALF):
        return None
    if recipes.magnitude(data) <= _FLOAT16_MAX:
        return data.astype(FLOAT16)
    b.note("weights", "a weight does not fit float16, so it stays float32")
    return None


def _fit(
    form: WeightFormat, data: Lazy, block: int, window: tuple[int, int] = (1, 1), narrow_range: bool = False
) -> Quantized | None:
    """Return the nearest codes, or None if the weight is not finite."""
    if not (magnitude := recipes.magnitude(data)) < 1e30:
        return None
    half_scales = form.half_scales and recipes.suits_half_scales(magnitude)
    return fit_codes(data, form.bits, block, half_scales, window=window, narrow_range=narrow_range)


def _note_if_missing(b: Builder, codes: Quantized | None) -> Quantized | None:
    if codes is None:
        b.note("weights", "a weight is not finite, so it is not quantised")
    return codes


def saves_space(codes: Quantized) -> bool:
    return codes.bits + 64 * codes.scale.size / codes.size < 32


def _find_own_codes(data: Lazy, bits: int | None) -> Quantized | None:
    """Return the codes that `data` comes from, unless they are wider than `bits`."""
    codes = recipes.as_codes(data)
    return codes if codes and (bits is None or codes.bits <= bits) else None


def _is_dense(prim: Conv, weight: Value) -> bool:
    return not prim.transposed and (prim.group == 1 or (prim.group, 1) != weight.dims[:2])


def _find_kernel_codes(b: Builder, prim: Conv, weight: Value, limits: CodeLimits) -> Quantized | None:
    """Return the codes that a convolution's weight comes from, if the runtime takes their blocks."""
    assert weight.const
    bits = _planned_format(b).code_bits
    codes = _find_own_codes(weight.const, bits and _adapt_format(_planned_format(b), weight.length(1), limits).bits)
    if codes is None or not saves_space(codes := codes.in_rows()):
        return None
    lane = LANES * weight.length(2) * weight.length(3)
    if codes.scale.shape[1] > 1 and _is_dense(prim, weight) and codes.tile[1] % lane:
        return None
    if (adapted := limits.adapt(codes)) is None and not bits:
        b.note("weights", "a GPU would misread its integer weights, so they are floats; try --weight-bits 8")
    return adapted


def _adapt_format(form: WeightFormat, channels: int, limits: CodeLimits) -> WeightFormat:
    """Return the nearest integer format within the limits. One that loses its blocks gets 8 bits in their place."""
    if not limits.takes_blocks and choose_block(form, channels) < channels:
        return form._replace(bits=8, block=None)
    return form._replace(bits=limits.widen(form.bits))


def fit_kernel(
    form: WeightFormat, data: Lazy, window: tuple[int, int] = (1, 1), limits: CodeLimits = NO_LIMITS
) -> Quantized | None:
    """Return the nearest codes within the `limits` for a convolution's weight, or None if it is not finite."""
    _, channels, height, width = data.shape
    form = _adapt_format(form, channels, limits)
    narrow_range = form.bits == 8 and not limits.takes_least_code
    return _fit(form, data, choose_block(form, channels) * height * width, window, narrow_range)


def choose_block(form: WeightFormat, channels: int) -> int:
    """Return how many of a kernel's input channels share a scale: all, if the format's block does not divide them."""
    wanted = math.gcd(channels, form.block) if form.block and form.block_shrinks else form.block
    return wanted if wanted and channels % wanted == 0 and wanted % LANES == 0 else channels


def fit_table(form: WeightFormat, data: Lazy) -> Quantized | None:
    """Return the nearest codes for a table whose rows are gathered, or None if it is not finite."""
    length = data.size // data.shape[0]
    block = math.gcd(length, form.block or _TABLE_BLOCK)
    return _fit(form, data, block if block >= LANES else length)


@rewrite(Conv)
def small_kernel(b: Builder, y: Value) -> Value | None:
    """Store a convolution's weight as integer codes or in 16 bits, if the model or the plan allows it."""
    prim, (_, weight, bias) = y.prim_as(Conv), y.args
    data, wanted = weight.const, _planned_format(b)
    if data is None or bias.const is None or data.size < SMALLEST_KERNEL:
        return None
    lossy, limits = is_weight(b.context.origin, data), find_code_limits(b, prim, weight)
    bits, codes = wanted.code_bits if lossy else None, _find_kernel_codes(b, prim, weight, limits)
    if (codes or bits) and prim.group > 1 and _is_dense(prim, weight) and is_guarded(b, _INT8_GROUPS):
        return convolve_each_group(b, y) if data.size // prim.group >= SMALLEST_KERNEL else None
    if codes is None and bits:
        window = (1, 1) if prim.transposed else (weight.length(2), weight.length(3))
        codes = _note_if_missing(b, fit_kernel(wanted, data, window, limits))
    if codes and saves_space(codes):
        _note_coarse_rows(b, prim, weight, codes)
        if bits and codes.bits > bits:
            b.note("weights", f"a GPU would misread the format that was asked for, so weights have {codes.bits} bits")
        return apply_coded_convolution(b, y, codes, limits)
    if (factors := recipes.find_factors(data)) and wanted != HALF and recipes.is_narrow_in_model(factors[0]):
        return _convolve_with_factor_apart(b, y, *factors)
    halves = _convert_to_halves(b, data, lossy)
    if halves is not None and halves.dtype != FLOAT16:
        powers = find_row_powers(data)  # a convolution has no bfloat16, and float16 holds it only near 1
        scaled = Mapped("over", np.divide, [data, powers], FLOAT16).astype(FLOAT32)
        return _convolve_with_factor_apart(b, y, scaled, powers)
    return None if halves is None else b.apply(CodedConv(conv=prim, coded=encode.coded_halves(halves)), *y.args)


def _note_coarse_rows(b: Builder, prim: Conv, weight: Value, codes: Quantized) -> None:
    wanted = _planned_format(b)
    could_have_blocks = _is_dense(prim, weight) and weight.length(1) % LANES == 0 and weight.length(1) > 32
    if wanted.code_bits == codes.bits <= 4 and not wanted.block and codes.scale.shape[1] == 1 and could_have_blocks:
        b.note("weights", f"{codes.bits} bits with one scale for a whole channel are coarse; try --weight-block 32")


def convolve_each_group(b: Builder, y: Value) -> Value:
    """Build a convolution for each group, and join their results. See the quirk `int8-groups`."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    count = prim.group
    inputs, outputs = ([channels // count] * count for channels in prim.channels(weight))
    assert weight.const
    filters = [b.const(Sliced(weight.const, 0, i * outputs[0], (i + 1) * outputs[0])) for i in range(count)]
    groups = zip(b.split(x, 1, inputs), filters, b.split(bias, 0, outputs))
    return b.concat([b.apply(replace(prim, group=1), *operands) for operands in groups], 1)


def _convolve_with_factor_apart(b: Builder, y: Value, data: Lazy, factor: Lazy) -> Value | None:
    """Build the convolution by `data * factor`, with the factor applied to its input or its output instead."""
    (x, weight, bias), prim = y.args, y.prim_as(Conv)
    inputs, outputs = prim.channels(weight)
    by_rows = factor.size == factor.shape[0]
    if not by_rows and (factor.size != factor.shape[1] or prim.group > 1):
        return None
    before = factor.size > 1 and by_rows == prim.transposed
    count = inputs if before else outputs
    vector = b.const(factor.reshape([count]) if factor.size > 1 else np.full(count, factor.read().item()), FLOAT32)
    zeros = b.const(np.zeros(count, np.float32))
    if before:
        return b.apply(prim, b.apply(ChannelAffine(), x, vector, zeros), b.const(data), bias)
    y = b.apply(ChannelAffine(), b.apply(replace(prim, activation=""), x, b.const(data), zeros), vector, bias)
    return apply_activation(b, y, prim)


@rewrite(Gather)
def small_table(b: Builder, y: Value) -> Value | None:
    """Store a table as codes or halves, and widen only the gathered rows, so that it stays small in memory too."""
    table, indices, axis = y.args
    data, bits = table.const, _planned_format(b).code_bits
    if data is None or not table.is_float or data.size < _SMALLEST_CONSTANT or axis.scalar or indices.shape is None:
        return None
    codes, length = _find_own_codes(data, bits), data.size // data.shape[0]
    if codes is None and bits and length >= LANES and is_weight(b.context.origin, data):
        codes = _note_if_missing(b, fit_table(_planned_format(b), data))
    if codes is not None and saves_space(codes := codes.as_matrix(1)):
        if is_guarded(b, GATHERED_BYTES):
            return b.gather(b.reshape(widening.dequantize_matrix(b, codes), data.shape), indices)
        rows = widening.dequantize_rows(b, codes, b.flatten(indices))
    elif (halves := _find_large_halves(b, data)) is not None:
        rows = widening.widen_rows(b, halves.reshape([data.shape[0], length]), b.flatten(indices))
    else:
        return None
    return b.reshape(rows, [*b.dims(indices), *data.shape[1:]])


def _find_large_halves(b: Builder, table: Lazy) -> Lazy | None:
    """Return a large table in a 16-bit type, if it may have one. A GPU would have to fetch the rows from the CPU."""
    if table.size < LARGE_TABLE or compilation_of(b).target.is_gpu or table.shape[0] < _MANY_ROWS:
        return None
    return _convert_to_halves(b, table, is_weight(b.context.origin, table))


def shrink_constants(context: Compilation, graph: Graph | None = None) -> None:
    """Store the large constants that stay tensors as codes or halves. The runtime widens them once, on loading."""
    graph = graph or context.graph
    ops, graph.ops = graph.ops, []
    stored: dict[Value, Value] = {}
    with Builder(context, graph) as b:
        for op in ops:
            for inner in op.prim.graphs:
                shrink_constants(context, inner)
            large = list(filter(is_large, op.inputs))
            if large and not op.prim.graphs:
                context.origin, tensors = op.origin, translate_op(op, context.target).inputs
                for x in large:
                    if x not in stored and (tensors is None or x in tensors):
                        stored[x] = _shrink_constant(b, x)
                op.inputs[:] = [stored.get(x, x) if tensors is None or x in tensors else x for x in op.inputs]
            graph.ops.append(op)
        graph.outputs = [_shrink_constant(b, x) if is_large(x) else x for x in graph.outputs]


def is_large(x: Value) -> bool:
    return x.const is not None and x.is_float and x.const.size >= _SMALLEST_CONSTANT


def _shrink_constant(b: Builder, x: Value) -> Value:
    data = x.const
    assert data
    if codes := recipes.as_codes(data):
        codes = min(codes.as_matrix(1), codes.as_matrix(-1), key=lambda matrix: matrix.scale.size)
        if saves_space(codes):
            return b.reshape(widening.dequantize_matrix(b, codes), data.shape)
    halves = _convert_to_halves(b, data, is_weight(b.context.origin, data))
    return x if halves is None else widening.widen_halves(b, halves)
