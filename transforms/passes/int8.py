"""Running convolutions of quantised tensors on the runtime's int8 kernel."""

from __future__ import annotations

from onnx2mnn.schema.encode import coded_integers
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.builder.shaping import source_of_view
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.quantized import ConvInt8, FromInt8, Grid, SumsInt8, ToInt8
from onnx2mnn.transforms.ir.rewriting import credit, rewrite, sole
from onnx2mnn.transforms.passes.guards import ROUNDER
from onnx2mnn.transforms.passes.recipes import as_codes

_FEWEST_CHANNELS = 16
"""With fewer, the kernel mostly multiplies padding."""


class Int8Kernels:
    """In the context's state once the model uses them."""


def _grid_of(x: Value) -> Grid | None:
    x = source_of_view(x)
    grid: Grid | None = x.prim.grid if x.kind == "snap" else x.args[0].prim.grid if x.kind == "fromint8" else None
    return grid


def _clamped(grid: Grid, activation: str) -> Grid:
    high = min(grid.high, grid.zero + round(6 / grid.scale)) if activation == "relu6" else grid.high
    return grid._replace(low=max(grid.low, grid.zero), high=high) if activation else grid


def _filters(b: Builder, conv: Value) -> Quantized | None:
    """The weight as rows of bytes with a scale each, if the kernel suits this convolution."""
    _, weight, bias = conv.args
    codes = as_codes(weight.const) if weight.const and bias.const else None
    if codes is None or conv.prim.transposed or conv.prim.group > 1 or weight.length(1) < _FEWEST_CHANNELS:
        return None
    codes = codes.in_rows()
    wanted = b.options.weight_bits != 4 and not b.options.old_runtime
    return codes if wanted and codes.bits == 8 and codes.scale.shape[1] == 1 else None


@rewrite("snap")
def int8_convolution(b: Builder, y: Value) -> Value | None:
    """Only in the main graph, since codes must not cross into a subgraph."""
    conv = source_of_view(y.args[0])
    if b.parent or y.prim.exact or conv.kind != "conv" or not sole(conv, y.args[0]) or y.shape is None:
        return None
    (x, weight, bias), prim = conv.args, conv.prim
    source, target = _grid_of(x), _clamped(y.prim.grid, prim.activation)
    if source is None or (codes := _filters(b, conv)) is None:
        return None
    credit(b, conv)
    b.note("weights", "its quantised convolutions run in int8, where a value may round to the next step")
    b.context.state[Int8Kernels] = True
    kernel = ConvInt8(**{**vars(prim), "activation": ""}, coded=coded_integers(codes), grid=target)
    sums = b.apply(kernel, b.apply(ToInt8(grid=source), x), weight, bias)
    return b.reshape(b.apply(FromInt8(), sums), b.dims(y.args[0]))


@rewrite("conv")
def int8_product(b: Builder, y: Value) -> Value | None:
    """A matrix product of codes that gives floats.

    One more row holds the zero point, and its result is taken from the others. That removes the zero point, which may
    be computed, and a fault of the x86 kernel, which for some sizes adds -128 times each filter's sum to every row.
    """
    (x, weight, bias), steps = y.args, source_of_view(y.args[0])
    if b.parent or steps.kind != "steps" or steps.prim.high - steps.prim.low != 255 or steps.args[1].shape != ():
        return None
    plain = x.dims[2:] == (1, 1) and not any(y.prim.pads) and not y.prim.activation
    codes = _filters(b, y) if plain else None
    if codes is None or not codes.is_centred():
        return None
    b.needs_float32("exact rounding")
    (ratio, zero), (inputs, outputs), count = steps.args, y.prim.channels(weight), b.dim(x, 0)
    rows = b.concat([b.reshape(ratio, [-1, inputs]), b.fill([1, inputs], 0)], 0)
    signed = b.unsqueeze((rows + ROUNDER) + (zero - (ROUNDER + steps.prim.low + 128)), 2, 3)
    kernel = SumsInt8(**vars(y.prim), coded=coded_integers(codes))
    sums = b.reshape(b.apply(kernel, b.apply(ToInt8(grid=Grid(1.0, 0)), signed), weight, bias), [-1, outputs])
    return b.unsqueeze(b.take(sums, 0, 0, count) - (b.take(sums, 0, count, 1) - bias), 2, 3)
