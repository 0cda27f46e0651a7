"""Runs convolutions of quantised tensors on the runtime's int8 kernel."""

from __future__ import annotations

from dataclasses import replace

from onnx2mnn.schema.encode import coded_integers
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.backend.compilation import compilation_of, is_guarded
from onnx2mnn.transforms.backend.guards.arithmetic import CONSTANTS_ARE_CLAMPED, ROUNDING_OFFSET
from onnx2mnn.transforms.backend.kernels.costs import CostModel, guess_size
from onnx2mnn.transforms.backend.kernels.winograd import may_use_winograd
from onnx2mnn.transforms.backend.quirk import BEFORE_3_6, LOW_MEMORY, Effect, Quirk
from onnx2mnn.transforms.backend.storage.recipes import as_codes
from onnx2mnn.transforms.ir import Builder, Value, attribute_to, has_one_use, ops, rewrite
from onnx2mnn.transforms.ir.builder.shaping import source_of_view

_FEWEST_CHANNELS = 16
"""With fewer, the kernel mostly multiplies padding."""


_NO_INT8 = Quirk(
    "no-int8-kernels",
    "The int8 kernels do not take the form that we write.",
    Effect.MISSING_KERNEL,
    on=BEFORE_3_6,
    way_round="Compute in floats.",
)
_NO_INT8_ON_GPUS = Quirk.missing_on_gpus(
    "gpu-no-int8", "No GPU backend has `ConvInt8`.", way_round="Compute in floats."
)
_FLOAT_OFFSET = Quirk(
    "int8-float-offset",
    "`ConvInt8` to floats may add -128 times each filter's sum, if there are many rows.",
    on=LOW_MEMORY,
    shown_by="""(float[40,64] x) => (y) <int64[2] size = {64, 64}, int8 one = {1}> {
        half = Expand(one, size) w = Concat<axis=1>(half, half)
        codes, scale, zero = DynamicQuantizeLinear(x) p = MatMulInteger(codes, w, zero) y = Cast<to=1>(p) }""",
    way_round="Run one more row that holds the zero point, and subtract its result.",
)


def _find_grid(x: Value) -> ops.Grid | None:
    """Return the scale, zero point and range to which `x` has been quantised, if it has."""
    match source_of_view(x):
        case Value(ops.FakeQuantize(grid=grid)) | Value(ops.FromInt8(), [Value(ops.Int8Result(grid=grid))]):
            return grid
        case Value(ops.Pad(mode="constant"), [inside, _]):  # zero is on every grid
            return _find_grid(inside)
    return None


def _fold_activation(grid: ops.Grid, activation: str) -> ops.Grid:
    """Narrow the range of a grid so that rounding to it also applies the activation."""
    high = min(grid.high, grid.zero + round(6 / grid.scale)) if activation == "relu6" else grid.high
    return grid._replace(low=max(grid.low, grid.zero), high=high) if activation else grid


def suits_kernel(b: Builder, prim: ops.Conv, weight: Value) -> bool:
    """Return whether the target has the int8 kernel, and that kernel can run this convolution."""
    lacking = is_guarded(b, _NO_INT8) or is_guarded(b, _NO_INT8_ON_GPUS)
    return not (lacking or prim.transposed or prim.group > 1 or weight.length(1) < _FEWEST_CHANNELS)


def estimate_saving(b: Builder, y: Value) -> float:
    """Estimate the instructions that int8 saves for each multiply-add of a convolution that lies between floats."""
    (outputs, inputs, height, width), costs = map(y.args[1].length, range(4)), CostModel.for_target(b)
    rows, columns, taps = guess_size(y.dims[2]), guess_size(y.dims[3]), height * width
    positions = max(rows * columns * guess_size(y.dims[0]) if rows == columns == 1 else rows * columns, 1)
    if may_use_winograd(y) and width == 3:
        plain = costs.price_winograd(rows, columns, inputs, outputs)
    else:
        plain = costs.price_convolution(positions, inputs, outputs, taps)
    return (plain - costs.price_int8(positions, inputs, outputs, taps)) / (positions * inputs * outputs * taps)


def _find_int8_filters(b: Builder, conv: Value) -> Quantized | None:
    """Return the weight as rows of bytes with a scale each, if the int8 kernel suits this convolution."""
    prim, (_, weight, bias) = conv.prim_as(ops.Conv), conv.args
    codes = as_codes(weight.const) if weight.const and bias.const else None
    if codes is None or not suits_kernel(b, prim, weight):
        return None
    codes = codes.in_rows()
    return codes if compilation_of(b).plan.allows_int8 and codes.bits == 8 and codes.scale.shape[1] == 1 else None


def convolve_in_int8(b: Builder, conv: Value, source: ops.Grid, target: ops.Grid) -> Value | None:
    """Build the convolution on the int8 kernel, with its input rounded to `source` and its result to `target`."""
    (x, weight, bias), prim = conv.args, conv.prim_as(ops.Conv)
    if (codes := _find_int8_filters(b, conv)) is None:
        return None
    attribute_to(b, conv)
    compilation_of(b).uses_int8_kernels = True
    grid = _fold_activation(target, prim.activation)
    kernel = ops.ConvInt8(conv=replace(prim, activation=""), coded=coded_integers(codes), grid=grid)
    return b.apply(ops.FromInt8(), b.apply(kernel, b.apply(ops.ToInt8(grid=source), x), weight, bias))


@rewrite(ops.FakeQuantize)
def int8_convolution(b: Builder, y: Value) -> Value | None:
    """Run a convolution between two quantizers in int8. Codes must not enter a subgraph, so it skips those."""
    conv, rounding = source_of_view(y.args[0]), y.prim_as(ops.FakeQuantize)
    follows_conv = isinstance(conv.prim, ops.Conv) and has_one_use(conv, y.args[0])
    if b.parent or rounding.exact or not follows_conv or y.shape is None:
        return None
    source = _find_grid(conv.args[0])
    if source is None or (result := convolve_in_int8(b, conv, source, rounding.grid)) is None:
        return None
    b.note("weights", "its quantised convolutions run in int8, where a value may round to the next step")
    return b.reshape(result, b.dims(y.args[0]))


@rewrite(ops.Conv)
def int8_product(b: Builder, y: Value) -> Value | None:
    """Run a matrix product of dynamically quantised codes on the int8 kernel that gives floats.

    One more row holds the zero point, and its result is taken from the others. That removes the zero point, which may
    be computed, and with it the quirk `int8-float-offset`.
    """
    prim, (x, weight, bias), steps = y.prim_as(ops.Conv), y.args, source_of_view(y.args[0])
    if b.parent or not isinstance(steps.prim, ops.CentredCodes):
        return None
    has_one_byte_grid = steps.prim.high - steps.prim.low == 255 and steps.args[1].shape == ()
    plain = x.dims[2:] == (1, 1) and not any(prim.pads) and not prim.activation
    codes = _find_int8_filters(b, y) if has_one_byte_grid and plain else None
    if codes is None or not codes.is_centred():
        return None
    (ratio, zero), (inputs, outputs), count = steps.args, prim.channels(weight), b.dim(x, 0)
    rows = b.concat([b.reshape(ratio, [-1, inputs]), b.fill([1, inputs], 0)], 0)
    if is_guarded(b, CONSTANTS_ARE_CLAMPED):
        signed = b.unsqueeze(b.round(rows) + (zero - (steps.prim.low + 128)), 2, 3)
    else:
        b.needs_float32("exact rounding")
        signed = b.unsqueeze((rows + ROUNDING_OFFSET) + (zero - (ROUNDING_OFFSET + steps.prim.low + 128)), 2, 3)
    kernel = ops.ConvInt8ToFloat(conv=prim, coded=coded_integers(codes))
    sums = b.reshape(b.apply(kernel, b.apply(ops.ToInt8(grid=ops.Grid(1.0, 0)), signed), weight, bias), [-1, outputs])
    results, of_zero = b.take(sums, 0, 0, count), b.take(sums, 0, count, 1)
    if not is_guarded(b, _FLOAT_OFFSET):
        of_zero = b.reduce("sum", weight, [1, 2, 3]) * (zero - (steps.prim.low + 128))
    return b.unsqueeze(results - (of_zero - bias), 2, 3)
