"""Guards for the kernels that gather, scatter, slice and pad."""

from __future__ import annotations

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import Effect, Quirk
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, ops
from onnx2mnn.transforms.ir.dtypes import EXACT_IN_FLOAT, INT32_MAX
from onnx2mnn.transforms.ir.offsets import element_offsets


@guard(ops.Gather, Quirk("gather-negative-index", "`GatherV2` does not count a negative index from the end."), "early")
@shown_by("(float[3] x, int64[1] i) => (y) { y = Gather(x, i) }", {"i": [-1]})
def wrap_indices(b: Builder, y: Value) -> Value | None:
    """Take the remainder by the length."""
    (x, indices, axis), wraps = y.args, y.prim_as(ops.Gather).wraps
    return b.apply(ops.Gather(), x, b.wrap(indices, b.dim(x, axis.scalar)), axis) if wraps else None


@guard(ops.GatherElements, Quirk("gather-float-offsets", "`GatherElements` works out offsets in float32."), "first")
@shown_by(
    """(int32 n, int64[1] i) => (y) <int32 zero = {0}, int32 one = {1}> {
        x = Range(zero, n, one) y = GatherElements(x, i) }""",
    {"n": 2**24 + 2, "i": [2**24 + 1]},
)
def gather_by_offsets(b: Builder, y: Value) -> Value:
    """Work the offsets out in integers, and gather from the flattened tensor."""
    x, indices = y.args
    return b.gather(b.flatten(x), element_offsets(b, x, indices, y.prim_as(ops.GatherElements).axis))


@guard(ops.ScatterRows, Quirk("scatter-float-offsets", "`ScatterNd` sums indices times strides in float32."))
@shown_by(
    """(int64[1,1] i, float[1] u, int64[1] size) => (y) {
        x = ConstantOfShape(size) s = ScatterND(x, i, u) y = Gather(s, i) }""",
    {"i": [[2**24 + 1]], "size": [2**24 + 2]},
)
def split_offsets(b: Builder, y: Value) -> Value | None:
    """Give a large offset as two exact parts, of stride 1 each."""
    rows, updates, _, data = y.args
    if dims.high(dims.product(data.dims)) <= EXACT_IN_FLOAT:
        return None
    offsets, column = rows * b.dim(data, 1), b.flatten(data, 2)
    operands = b.concat([offsets & -256, offsets & 255], 1), b.unsqueeze(updates, 1), b.shape(column), column
    return b.reshape_like(apply_guarded(b, y.prim, *operands)[0], data)


@guard(
    ops.Stride,
    Quirk(
        "slice-steps", "`StridedSlice` is wrong for a negative step, and for a range with a step that selects nothing."
    ),
    "early",
)
@shown_by(
    """(float[N] x) => (y) <int64[1] start = {1}, int64[1] end = {1000}, int64[1] axis = {0},
        int64[1] step = {2}> { y = Slice(x, start, end, axis, step) }""",
    {"N": 1},
)
def gather_steps(b: Builder, y: Value) -> Value | None:
    """Gather the entries."""
    prim, (x, start, count) = y.prim_as(ops.Stride), y.args
    if prim.step > 0 and dims.low(b.symbol(count)) > 0:
        return None
    return b.gather(x, b.assume(b.iota(b.size(count)) * prim.step + start, bounds=(0, INT32_MAX)), prim.axis)


@guard(ops.Iota, Quirk("range-length", "`Range` finds its length in float32."))
@shown_by(
    "(int64 n) => (y) <int64 zero = {0}, int64 one = {1}> { r = Range(zero, n, one) y = ReduceMax(r) }",
    {"n": 2**24 + 1},
)
def count_further(b: Builder, y: Value) -> Value | None:
    """Count a little further than its rounding, and cut the result."""
    zero, count, one = y.args
    if count.bounds[1] <= EXACT_IN_FLOAT:
        return None
    (longer,) = apply_guarded(b, ops.Iota(length=dims.unknown()), zero, count + (count >> 22), one)
    return b.take(longer, 0, 0, b.size(count))


def _find_pad_counts(b: Builder, y: Value) -> dict[int, tuple[Size, Size]]:
    """Return what a Pad adds before and after each axis that it changes."""
    vector = y.args[1]
    flat = [b.size(count) for count in vector.args] if isinstance(vector.prim, ops.Stack) else b.sizes(vector)
    pairs = enumerate(zip(flat[::2], flat[1::2]))
    return {axis: pair for axis, pair in pairs if any(isinstance(count, Value) or count for count in pair)}


@guard(ops.Pad, Quirk("negative-pads", "`Padding` is wrong for negative counts."), "first")
@shown_by("(float[2,4] x) => (y) <int64[4] pads = {0,-1,0,1}> { y = Pad(x, pads) }")
def crop_by_slicing(b: Builder, y: Value) -> Value | None:
    """Slice."""
    (x, vector, *filling), counts = y.args, _find_pad_counts(b, y)
    if vector.bounds[0] >= 0:
        return None
    return b.pad(x, [counts.get(axis, (0, 0)) for axis in range(x.rank)], y.prim_as(ops.Pad).mode, *filling)


@guard(
    ops.Pad,
    Quirk("pad-many-axes", "`Padding` is wrong beyond three axes, where neighbours that it leaves alone count as one."),
    "early",
)
@shown_by('(float[2,3,4,5] x) => (y) <int64[8] pads = {1,1,1,1,0,0,0,0}> { y = Pad<mode="edge">(x, pads) }')
def pad_one_axis_at_a_time(b: Builder, y: Value) -> Value | None:
    """Pad one axis at a time."""
    (x, _, *filling), counts = y.args, _find_pad_counts(b, y)
    if len(counts) + sum(axis not in counts and (not axis or axis - 1 in counts) for axis in range(x.rank)) <= 3:
        return None
    for axis, pair in counts.items():
        x = b.grow(x, [pair if at == axis else (0, 0) for at in range(x.rank)], y.prim_as(ops.Pad).mode, *filling)
    return x


@guard(
    ops.Pad,
    Quirk("pad-empty-filling", "`Padding` fills with zeros, whatever the filling, if its operand is empty."),
    "early",
)
@shown_by("(float[N] x) => (y) <int64[2] pads = {1,1}, float five = {5}> { y = Pad(x, pads, five) }", {"N": 0})
def join_filled_margins(b: Builder, y: Value) -> Value | None:
    """Concatenate the margins."""
    x, _, *filling = y.args
    is_affected = filling and any(dims.low(x.dims[axis]) < 1 for axis in _find_pad_counts(b, y))
    return _pad_by_concatenating(b, y) if is_affected else None


@guard(ops.Pad, Quirk("pad-reflects-once", "`Padding` reflects only once."), "early")
@shown_by('(float[3] x) => (y) <int64[2] pads = {4,0}> { y = Pad<mode="reflect">(x, pads) }')
def join_gathered_margins(b: Builder, y: Value) -> Value | None:
    """Gather the margins, and concatenate them."""
    x, mode = y.args[0], y.prim_as(ops.Pad).mode
    once = (dims.at_most(b.symbol(n) + 1, x.dims[axis]) for axis, pair in _find_pad_counts(b, y).items() for n in pair)
    return _pad_by_concatenating(b, y) if mode == "reflect" and not all(once) else None


@guard(ops.Pad, Quirk("pad-no-wrap", "`Padding` cannot wrap.", Effect.MISSING_KERNEL), "early")
def join_wrapped_margins(b: Builder, y: Value) -> Value | None:
    """Gather the margins, and concatenate them."""
    return _pad_by_concatenating(b, y) if y.prim_as(ops.Pad).mode == "wrap" else None


def _pad_by_concatenating(b: Builder, y: Value) -> Value:
    x = y.args[0]
    for axis, (before, after) in _find_pad_counts(b, y).items():
        x = b.concat([_build_margin(b, y, x, axis, before, False), x, _build_margin(b, y, x, axis, after, True)], axis)
    return x


def _build_margin(b: Builder, pad: Value, x: Value, axis: int, count: Size, after: bool) -> Value:
    """Build the `count` entries that `pad` puts before `x` along an axis, or `after` it."""
    sizes, mode = b.dims(x), pad.prim_as(ops.Pad).mode
    length, sizes[axis] = sizes[axis], count
    if mode == "constant":
        return b.fill(sizes, pad.args[2])
    positions = b.iota(count) + (length if after else -count)
    if mode == "wrap":
        return b.gather(x, positions % b.greatest(length, 1), axis)
    folded = length - 1 - b.abs(positions % b.greatest(2 * length - 2, 1) - (length - 1))
    return b.gather(x, b.assume(folded, bounds=(0, INT32_MAX)), axis)
