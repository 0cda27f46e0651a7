"""Running a convolution between two quantised tensors on the runtime's int8 kernel."""

from __future__ import annotations

from onnx2mnn.schema.encode import coded_integers
from onnx2mnn.transforms.builder import Builder
from onnx2mnn.transforms.builder.shaping import source_of_view
from onnx2mnn.transforms.graph import Value
from onnx2mnn.transforms.ops.quantized import ConvInt8, FromInt8, Grid, ToInt8
from onnx2mnn.transforms.passes.recipes import as_codes
from onnx2mnn.transforms.passes.rewriting import credit, rewrite, sole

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


@rewrite("snap")
def int8_convolution(b: Builder, y: Value) -> Value | None:
    """Only in the main graph, since codes must not cross into a subgraph."""
    conv = source_of_view(y.args[0])
    if b.parent or y.prim.exact or conv.kind != "conv" or not sole(conv, y.args[0]) or y.shape is None:
        return None
    (x, weight, bias), prim = conv.args, conv.prim
    source, codes = _grid_of(x), weight.const and as_codes(weight.const)
    if not (source and codes and bias.const) or prim.transposed or prim.group > 1:
        return None
    codes, target = codes.in_rows(), _clamped(y.prim.grid, prim.activation)
    if codes.bits != 8 or codes.scale.shape[1] > 1 or weight.length(1) < _FEWEST_CHANNELS or b.options.weight_bits == 4:
        return None
    credit(b, conv)
    b.note("weights", "its quantised convolutions run in int8, where a value may round to the next step")
    b.context.state[Int8Kernels] = True
    kernel = ConvInt8(**{**vars(prim), "activation": ""}, coded=coded_integers(codes), grid=target)
    sums = b.apply(kernel, b.apply(ToInt8(grid=source), x), weight, bias)
    return b.reshape(b.apply(FromInt8(), sums), b.dims(y.args[0]))
