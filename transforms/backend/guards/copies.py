"""Guards for the runtime's fusion of copies.

At run time every rearrangement becomes strided copies, and a chain of them is fused into one. An op that computes ends
the chain, so the way round each of these faults is a `Materialize`. They are known only once layouts are.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx2mnn.schema.enums import Layout
from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.half.ranges import SENTINEL
from onnx2mnn.transforms.backend.quirk import ON_GPUS, VULKAN_BUFFERS, Quirk
from onnx2mnn.transforms.backend.reachability import walk_reachable
from onnx2mnn.transforms.ir import Builder, Primitive, Value, dims, ops
from onnx2mnn.transforms.ir.dims import Dim
from onnx2mnn.transforms.ir.dtypes import magnitude

_STRIDED = ops.Transpose, ops.Slice, ops.Split, ops.Concat, ops.Stack, ops.Pad, ops.Tile, ops.Expand
_READ_WHOLE = ops.View, ops.Shape, ops.Relayout, ops.Materialize, ops.Reduce, ops.MatMul, ops.Softmax, ops.LayerNorm
_KEEP_FINITE = (
    *(ops.Add, ops.AddRelu, ops.Sub, ops.Mul, ops.Minimum, ops.Maximum, ops.Relu, ops.Clip),
    *(ops.Sigmoid, ops.Tanh, ops.Silu, ops.HardSwish, ops.Pool, ops.Interp, ops.Assume),
)


def _is_alias(x: Value) -> bool:
    """Return whether `x` holds its operand's elements in their order, packed or not, with no op that computes."""
    same_bits = isinstance(x.prim, ops.Cast) and x.is_float == x.args[0].is_float
    return same_bits or isinstance(x.prim, ops.View | ops.Assume | ops.Opaque | ops.RandomDraw | ops.Relayout)


def _skip_aliases(x: Value) -> Value:
    while _is_alias(x):
        x = x.args[0]
    return x


@guard(
    Primitive,
    Quirk("fused-padding", "A strided copy that is fused with zero `Padding` loses what wraps round the end of a row."),
    "laid-out",
)
@shown_by(
    """(float[4] x) => (y) <int64[2] pads = {1, 1}, int64[2] shape = {3, 2}> {
        p = Pad(x, pads) r = Reshape(p, shape) y = Transpose(r) }"""
)
def store_padding(b: Builder, y: Value) -> Sequence[Value] | None:
    """Store the padded tensor before anything reads it with strides."""
    if isinstance(y.prim, _READ_WHOLE) or y.prim.graphs or y.prim.layout == "packed":
        return None
    operands = []
    for x in y.args:
        source = _skip_aliases(x).prim
        whole = isinstance(y.prim, ops.Elementwise) and (len(y.args) == 1 or (x.shape or 0) == y.shape)
        is_padded = isinstance(source, ops.Pad) and source.mode == "constant"
        operands.append(_materialize(b, x) if is_padded and not whole else x)
    return None if operands == y.args else b.apply_all(y.prim, *operands)


@guard(
    ops.Pad,
    Quirk(
        "gpu-unpacks-without-padding",
        "A copy out of a packed tensor leaves unwritten the zeros of a `Padding` that only follow it.",
        on=VULKAN_BUFFERS,
        is_erratic=True,
    ),
    "laid-out",
)
@shown_by(
    """(float[1,2,1,2] x) => (y) <float[2,2,1,1] w = {1,2,3,4}, int64[8] pads = {0,0,0,0,1,0,0,0}> {
        c = Conv(x, w) y = Pad(c, pads) }"""
)
def store_before_padding(b: Builder, y: Value) -> Value | None:
    """Store the plain tensor first."""
    x, counts, *others = y.args
    if y.packed or y.prim_as(ops.Pad).mode != "constant" or (counts.const and any(counts.ints()[::2])):
        return None
    is_unpacked = any(link.value.packed for link in _walk_copy_chain(x))
    return b.apply(y.prim, _materialize(b, x), counts, *others) if is_unpacked else None


@guard(
    (ops.Slice, ops.Split, ops.Pad),
    Quirk("fused-slice", "A slice that is fused with a reshaped copy of several parts loses what wraps round a row."),
    "laid-out",
)
@shown_by(
    """(float[2,2] x, float[2,2] z) => (y) <int64[1] flat = {8}, int64[1] start = {3}, int64[1] end = {7}> {
        c = Concat<axis=0>(x, z) r = Reshape(c, flat) y = Slice(r, start, end) }"""
)
def store_before_slicing(b: Builder, y: Value) -> Sequence[Value] | None:
    """Store the reshaped tensor first. Padding by edges or reflections slices too."""
    x, *others = y.args
    if isinstance(y.prim, ops.Pad) and y.prim.mode == "constant":
        return None
    at_risk = any(link.regrouped and _is_written_in_parts(link.value) for link in _walk_copy_chain(x))
    return b.apply_all(y.prim, _materialize(b, x), *others) if at_risk else None


@guard(
    (ops.Relayout, ops.Concat, ops.Split),
    Quirk("packed-copy-steps", "A copy between packed tensors takes wrong steps if a reshape lies in its way."),
    "laid-out",
)
@shown_by(
    """(float[2,2,3,1] x) => (y) <int64[4] s = {3,2,2,1}, float[2,2,1,1] w = {1,2,3,4}, float[2,1,1,1] v = {1,2}> {
        c = Conv(x, w) r = Reshape(c, s) u, t = Split<axis=1, num_outputs=2>(r) y = Conv(t, v) }"""
)
def store_between_packed(b: Builder, y: Value) -> Sequence[Value] | None:
    """Store the plain tensor between the two."""

    def at_risk(x: Value) -> bool:
        strides = isinstance(y.prim, _STRIDED)
        return any(link.value.packed and link.regrouped and (strides or link.strided) for link in _walk_copy_chain(x))

    operands = [_materialize(b, x) if y.packed and at_risk(x) else x for x in y.args]
    return None if operands == y.args else b.apply_all(y.prim, *operands)


@guard(
    (ops.Conv, ops.CodedConv),
    Quirk(
        "gpu-unused-channels",
        "A convolution multiplies the unused channels of a pixel by 0, and an earlier op may have made them NaN.",
        on=ON_GPUS,
    ),
    "laid-out",
)
@shown_by(
    """(float[1,1,2,2] x) => (y) <float[2,1,1,1] w = {1,2}, float[1,2,1,1] v = {3,4}> {
        c = Conv(x, w) q = Reciprocal(c) y = Conv(q, v) }"""
)
def clear_unused_channels(b: Builder, y: Value) -> Value | None:
    """Pack the image anew, unless its channels are a multiple of 4 or only harmless ops have written them."""
    x, *others = y.args
    channels = x.dims[1]
    if _is_depthwise(y) or (isinstance(channels, int) and channels % 4 == 0):
        return None
    sources = walk_reachable([x], lambda z: z.args if z.packed and isinstance(z.prim, _KEEP_FINITE) else [])
    return None if all(map(_leaves_channels_finite, sources)) else b.apply(y.prim, _materialize(b, x), *others)


def _is_depthwise(y: Value) -> bool:
    return (y.prim.conv if isinstance(y.prim, ops.CodedConv) else y.prim_as(ops.Conv)).group > 1


def _leaves_channels_finite(x: Value) -> bool:
    """Return whether the unused channels of `x` are finite, if those of its operands are.

    Vulkan leaves the unused weights of a depthwise convolution unwritten.
    """
    if isinstance(x.prim, ops.Conv | ops.CodedConv):
        return not _is_depthwise(x)
    if isinstance(x.prim, ops.Relayout):  # a copy that is fused with the unpacking may keep them
        return not any(link.value.packed for link in _walk_copy_chain(x.args[0]))
    if not x.packed:  # a scalar operand, which reaches every channel, or the sizes of an `Interp`
        return not x.is_float or magnitude(x.bounds) < SENTINEL
    return isinstance(x.prim, _KEEP_FINITE)


class _CopyLink(NamedTuple):
    """A value in a chain of copies, and whether a reshape that merges or splits axes, or a strided copy, follows it."""

    value: Value
    regrouped: bool = False
    strided: bool = False


def _walk_copy_chain(end: Value) -> Iterator[_CopyLink]:
    """Yield the values from which only copies lead to `end`."""
    return walk_reachable([_CopyLink(end)], _find_earlier_links)


def _find_earlier_links(link: _CopyLink) -> list[_CopyLink]:
    x, regrouped, strided = link
    if _is_alias(x):
        regroups = x.shape is None or _sizes_without_ones(x) != _sizes_without_ones(x.args[0])
        return [_CopyLink(x.args[0], regrouped or regroups, strided)]
    sources = x.args[x.prim.moves or slice(1)] if isinstance(x.prim, _STRIDED) else []
    return [_CopyLink(source, regrouped, True) for source in sources]


def _sizes_without_ones(x: Value) -> list[Dim] | None:
    return None if x.shape is None else [size for size in x.shape if size != 1]


def _is_written_in_parts(x: Value) -> bool:
    """Return whether the runtime needs several copies to write `x`.

    One copy that writes a whole tensor is fused rightly with any slice, and a copy has at most three axes.
    """
    if not isinstance(x.prim, _STRIDED) or isinstance(x.prim, ops.Split):
        return False
    joins = isinstance(x.prim, ops.Concat | ops.Stack | ops.Pad | ops.Tile)
    return joins or x.shape is None or max(len(_sizes_without_ones(z) or ()) for z in (x, x.args[0])) > 3


def _materialize(b: Builder, x: Value) -> Value:
    """Pass `x` through a plain tensor in memory, which ends a chain of fused copies."""
    if not x.packed:
        return b.apply(ops.Materialize(), x)
    plain = x.args[0] if isinstance(x.prim, ops.Relayout) else b.apply(ops.Relayout(to=Layout.NCHW), x)
    return b.apply(ops.Relayout(to=Layout.NC4HW4), _materialize(b, plain))


@guard(
    (ops.Transpose, ops.Relayout),
    Quirk("transpose-as-layout", "A transposition next to a packed tensor is taken for NHWC where the sizes coincide."),
    "laid-out",
)
@shown_by("(float[1,1,3,2] x) => (y) <float[2,1,1,1] w = {1, 2}> { c = Conv(x, w) y = Transpose<perm=[0,3,1,2]>(c) }")
def store_beside_transpose(b: Builder, y: Value) -> Value | None:
    """Store the plain tensor between the two, unless the sizes cannot coincide."""
    (x,) = y.args
    if isinstance(y.prim, ops.Transpose):
        pairs = [(y, source, direct) for source, direct in _find_copy_sources(x) if source.packed]
    else:
        sources = _find_copy_sources(x) if y.packed else ()
        pairs = [(source, y, direct) for source, direct in sources if isinstance(source.prim, ops.Transpose)]
    for turned, image, direct in pairs:
        if image.dims[2:] != (1, 1) and (not direct or _may_be_taken_for_nhwc(turned, image, to_packed=image is y)):
            return b.apply(y.prim, b.apply(ops.Materialize(), x))
    return None


def _find_copy_sources(x: Value) -> Iterator[tuple[Value, bool]]:
    """Yield the values of which `x` may be a complete copy, and whether only views lie between the two."""
    seen: set[Value] = set()
    todo = [(x, True)]
    while todo:
        x, direct = todo.pop()
        if x in seen:
            continue
        seen.add(x)
        yield x, direct
        if x.packed:
            continue
        if _is_alias(x):
            todo.append((x.args[0], direct))
        elif isinstance(x.prim, _STRIDED):
            sources = x.args[x.prim.moves or slice(1)]
            todo += [(arg, False) for arg in sources if _may_equal(_count_elements(arg), _count_elements(x))]


def _count_elements(x: Value) -> Dim:
    return dims.unknown() if x.shape is None else dims.product(x.shape)


def _may_equal(m: Dim, n: Dim) -> bool:
    return not (dims.at_most(m + 1, n) or dims.at_most(n + 1, m))


def _may_be_taken_for_nhwc(turned: Value, image: Value, to_packed: bool) -> bool:
    """Return whether, at some sizes, the runtime takes three runs of the transposition's axes for N, C and H x W.

    An axis of size 1 joins its neighbours' runs, so each choice of the sizes that are 1 is tried.
    """
    perm, sizes = turned.prim_as(ops.Transpose).perm, turned.args[0].dims
    batch, channels = image.dims[:2]
    unsure = [size for size in dict.fromkeys(sizes) if size != 1 and _may_equal(size, 1)]
    for choice in itertools.product((False, True), repeat=len(unsure)):
        ones = {1, *itertools.compress(unsure, choice)}
        kept = [axis for axis in range(len(sizes)) if sizes[axis] not in ones]
        for runs in _split_into_runs([kept.index(axis) for axis in perm if axis in kept]):
            read, written = max(runs), runs[-1]  # the runs that are contiguous in the operand, and in the result
            others = [run for run in runs if run not in (read, written)]
            parts = read, written, sum(others, ())
            across, down, outer = (dims.product(sizes[kept[at]] for at in run) for run in parts)
            if others:
                as_batch = batch not in ones and _may_equal(outer, batch)
            else:
                as_batch = batch in ones or (batch not in sizes and _may_equal(batch, 1))
            in_order = not others or others == [min(runs)] == runs[:1]
            truly_nhwc = in_order and (across if to_packed else down) == channels
            coincide = as_batch and (_may_equal(across, channels) or _may_equal(down, channels))
            if read != written and coincide and not truly_nhwc:
                return True
    return False


def _split_into_runs(order: Sequence[int]) -> Iterator[list[tuple[int, ...]]]:
    """Yield every way to cut `order` into two or three runs of consecutive numbers.

    The runtime may leave runs apart.
    """
    for count in 1, 2:
        for cuts in itertools.combinations(range(1, len(order)), count):
            runs = [tuple(order[start:stop]) for start, stop in itertools.pairwise([0, *cuts, len(order)])]
            if all(run == tuple(range(run[0], run[0] + len(run))) for run in runs):
                yield runs


@guard(
    ops.Gather,
    Quirk("interp-without-reader", "An `Interp` that only an empty gather reads runs with its last call's sizes."),
    "laid-out",
)
@shown_by(
    """(float[1,9,H,W] x, int64[1] i) => (y) <float[4] s = {1,1,3,4}, int64[1] end = {6}, int64[1] one = {1},
        int64[1] two = {2}> { r = Resize(x, , s) y = Slice(r, i, end, one, two) }""",
    {"H": 14, "W": 14, "i": [0]},
    {"H": 60, "W": 60, "i": [6]},
)
def store_before_gathering(b: Builder, y: Value) -> Value | None:
    """Store the resized tensor first, where no index may be given."""
    x, indices, *others = y.args
    if indices.may_be_empty and any(isinstance(link.value.prim, ops.Interp) for link in _walk_copy_chain(x)):
        return b.apply(y.prim, _materialize(b, x), indices, *others)
    return None
