"""Steps that move values about: rearrangements, slices, padding, gathers and scatters."""

import numpy as np

from tests.fuzz.growing import BOOL, FLOAT, INT32, INT64, eighths, step
from tests.fuzz.tensors import require

ANY = "fffiib"
END = 2**63 - 1


def _reshape(g, x, sizes):
    """Reshape to `sizes`, each an int64[1]. The target is a constant if it can be, by chance."""
    if x.filled and g.chance(0.4):
        sizes[g.between(0, len(sizes) - 1)] = [-1]
    target = g.op("Concat", *sizes, axis=0)
    if len({tuple(array) for array in target.arrays}) == 1 and g.chance(0.7):
        target = g.constant(target.arrays[0])
    return g.op("Reshape", x, target, allowzero=None if x.filled else 1)


@step(6)
def transpose(g):
    x = g.take(ANY, range(2, 6))
    return g.op("Transpose", x, perm=g.shuffled(range(x.rank)))


@step(5)
def reshape(g):
    x, how = g.take(ANY, range(1, 6)), g.pick("merge", "split", "split", "shuffle", "flatten", "scalar")
    if how == "flatten":
        return g.op("Flatten", x, axis=g.axis(x))
    if how == "scalar" and all(array.size == 1 for array in x.arrays):
        return g.scalar(x)
    sizes, at = [g.length_of(x, axis) for axis in range(x.rank)], g.between(0, x.rank - 1)
    if how == "merge" and at:
        sizes[at - 1 : at + 1] = [g.op("Mul", *sizes[at - 1 : at + 1])]
    elif how == "split":
        factor = g.pick(*[n for n in (2, 3, 4) if not any(size % n for size in x.dims[at])] or [1])
        sizes[at : at + 1] = g.shuffled([g.op("Div", sizes[at], [factor]), [factor]])
    else:
        sizes = g.shuffled(sizes)
    return _reshape(g, x, sizes)


@step(3)
def squeeze(g):
    x = g.take(ANY)
    ones = [axis for axis, sizes in enumerate(x.dims) if set(sizes) == {1}]
    if ones and g.chance():
        return g.op("Squeeze", x, [g.pick(*ones)])
    return g.op("Unsqueeze", x, [g.between(-x.rank - 1, x.rank)])


@step(2)
def stack(g):
    """Join values along a new axis, as exporters spell it."""
    x = g.take(ANY, (0, 1, 1, 2, 3))
    axis, alike = g.between(0, x.rank), [z for z in g.pool if z.dtype == x.dtype and z.dims == x.dims]
    return g.op("Concat", *(g.op("Unsqueeze", z, [axis]) for z in (x, g.pick(*alike))), axis=axis)


@step(4)
def concat(g):
    x = g.take(ANY, range(1, 5))
    axis = g.axis(x) % x.rank
    rest = x.dims[:axis], x.dims[axis + 1 :]
    fits = [
        z for z in g.pool if z.dtype == x.dtype and z.rank == x.rank and (z.dims[:axis], z.dims[axis + 1 :]) == rest
    ]
    others = [
        g.pick(x, *fits) if g.chance(0.6) else g.data([*rest[0], g.size(), *rest[1]], x.dtype)
        for _ in range(g.pick(1, 1, 2))
    ]
    return g.op("Concat", *g.shuffled([x, *others]), axis=axis)


@step(1)
def split(g):
    x = g.take(ANY, range(1, 5))
    axis = g.axis(x)
    first = g.number(0, min(x.dims[axis]))
    sizes = g.op("Concat", *g.shuffled([first, g.op("Sub", g.length_of(x, axis), first)]), axis=0)
    return g.op("Split", x, sizes, axis=axis, outputs=2)


@step(5)
def slice_(g):
    x, stride = g.take(ANY, range(1, 6)), g.pick(1, 1, 1, 2, 2, 3, -1, -2)
    if g.chance(0.2):
        axes = g.shuffled(range(x.rank))[: g.between(2, 4)]
        return g.op("Slice", x, [g.pick(0, 1) for _ in axes], [g.pick(END, -1, 2) for _ in axes], axes)
    require(stride > 0 or x.filled)
    start = g.pick([0], [1], [-END], [-1], None) if stride > 0 else g.pick([-1], [-1], [2], None)
    stop = g.pick([END], [END], [-1], None) if stride > 0 else g.pick([-END], [-END], [0], None)
    return g.op("Slice", x, start or g.number(-4, 4), stop or g.number(-4, 6), [g.axis(x)], [stride])


@step(5)
def pad(g):
    mode = g.pick("constant", "constant", "constant", "edge", "reflect", "wrap")
    x = g.take("fffi", range(1, 6), filled=mode != "constant")
    require(x.dtype.itemsize >= 4)
    axes = sorted(g.shuffled(range(x.rank))[: g.pick(1, 1, 2, 5)])
    low = -1 if mode == "constant" and x.filled and g.chance(0.2) else 0
    most = [min(x.dims[axis]) - 1 if mode == "reflect" and g.chance(0.8) else 3 for axis in axes]
    pads = g.operand([2 * len(axes)], lambda _: g.numbers.integers(low, np.minimum(most * 2, 3) + 1), constant=0.8)
    filling = g.data([], x.dtype) if mode == "constant" and g.chance(0.4) else None
    return g.op("Pad", x, pads, filling, axes if len(axes) < x.rank else None, mode=mode)


@step(2)
def frames(g):
    """Pad an axis to a whole number of frames and split it into them, as audio models and windowed attention do."""
    x, frame, before = g.take("fffi", range(1, 4), filled=True), g.between(2, 4), g.between(0, 3)
    require(x.dtype.itemsize >= 4)
    axis = g.between(0, x.rank - 1)
    after = g.op("Mod", g.op("Sub", [-before], g.length_of(x, axis)), [frame])
    padded = g.op("Pad", x, g.op("Concat", [before], after, axis=0), None, [axis])
    sizes = [g.length_of(padded, at) for at in range(x.rank)]
    sizes[axis : axis + 1] = [g.op("Div", sizes[axis], [frame]), [frame]]
    g.pool.append(_reshape(g, padded, sizes))
    return g.pick(transpose, transpose, slice_, concat, pad)(g)


@step(3)
def repeat(g):
    x = g.take(ANY, range(4))
    if x.rank and g.chance(0.4):
        require(x.dtype.itemsize != 2)
        return g.op("Tile", x, g.op("Concat", *(g.number(int(not g.empties), 2) for _ in range(x.rank)), axis=0))
    like = g.partner(x)
    require(like.rank)
    return g.op("Expand", x, g.op("Shape", like))


@step(1)
def blocks(g):
    x = g.take(ranks=[4], layout=lambda _: [g.size(), g.pick(4, 8), g.pick(2, 4), g.pick(2, 4)])
    if g.chance():
        require(not any(size % 2 for sizes in x.dims[2:] for size in sizes))
        return g.op("SpaceToDepth", x, blocksize=2)
    return g.op("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))


def _indices(g, dims, lengths, dtype=INT64):
    """Indices into axes of `lengths`, of which there is one for all or one for each entry of the last axis."""
    bounds, negative = iter(zip(*lengths)), g.chance()
    shortest = [min(sizes) for sizes in lengths]
    require(all(shortest))
    as_constant = len(set(g.shapes(dims))) == 1 and g.chance(0.4)

    def make(shape):
        high = np.array(shortest if as_constant else next(bounds)).squeeze()
        return np.asarray(g.numbers.integers(-high * negative, high, shape), dtype)

    return g.operand(dims, make, constant=float(as_constant))


@step(4)
def gather(g):
    x, kind = g.take(ANY, range(1, 5)), g.pick("Gather", "Gather", "GatherElements", "GatherND")
    axis = g.axis(x)
    if kind == "GatherND":
        batch = g.between(0, min(x.rank - 1, 1))
        lengths = x.dims[batch : g.between(batch + 1, x.rank)]
        return g.op(kind, x, _indices(g, [*x.dims[:batch], g.size(), len(lengths)], lengths), batch_dims=batch)
    dims = [g.size() for _ in range(g.between(0, 2))]
    if kind == "GatherElements":
        dims = [g.size() if at == axis % x.rank else sizes for at, sizes in enumerate(x.dims)]
    computed = [z for z in g.pool if z.dtype == INT64 and z.rank < 3]
    if computed and kind == "Gather" and g.chance(0.3):
        return g.op(kind, x, g.op("Mod", g.pick(*computed), g.scalar(g.length_of(x, axis))), axis=axis)
    return g.op(kind, x, _indices(g, dims, [x.dims[axis]], g.pick(INT64, INT32)), axis=axis)


@step(3)
def scatter(g):
    x = g.take("ffi", range(1, 5), filled=True)
    require(x.dtype.itemsize >= 4)
    reduction = g.pick(None, None, "add", "mul", "max", "min")
    count = g.pick(g.size(), g.size()) if reduction else g.pick(1, 1, 2)
    if g.chance():
        lengths = x.dims[: g.between(1, x.rank)]
        outer = [count, *[1] * g.pick(0, 0, 1)]
        updates = g.data([*outer, *x.dims[len(lengths) :]], x.dtype, eighths)
        return g.op("ScatterND", x, _indices(g, [*outer, len(lengths)], lengths), updates, reduction=reduction)
    axis = g.between(0, x.rank - 1)
    dims = [count if at == axis else sizes for at, sizes in enumerate(x.dims)]
    indices, updates = _indices(g, dims, [x.dims[axis]]), g.data(dims, x.dtype, eighths)
    return g.op("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)


@step(2)
def select(g):
    """Operators whose shape or pattern depends on data."""
    kind = g.pick("NonZero", "Compress", "Trilu", "OneHot")
    x = g.take("i" if kind == "OneHot" else ANY, range(1, 4), exact=kind == "NonZero")
    require(x.dtype.itemsize >= 4 or kind == "Compress")
    if kind == "Compress":
        axis = g.axis(x)
        return g.op(kind, x, g.data([x.dims[axis]], BOOL), axis=axis)
    if kind == "Trilu":
        require(x.rank > 1 and x.dtype != INT32)
        return g.op(kind, x, g.scalar(g.number(-2, 2)), upper=g.pick(0, 1))
    if kind == "OneHot":
        return g.op(kind, g.cast(x, INT64), g.number(1, 5), [0.0, 1.0], axis=g.axis(x))
    return g.op(kind, x)


@step(2)
def from_sizes(g):
    """A tensor that is made from sizes, as positions and masks are."""
    if g.chance(0.3):
        return g.op("ConstantOfShape", g.op("Shape", g.take(ANY, range(1, 4))))
    ends = [g.scalar(g.number(*bounds)) for bounds in ((-2, 2), (-3, 9))]
    ends = [*ends, g.constant(g.pick(1, 1, 2, -1))]
    return g.op("Range", *([g.cast(x, FLOAT) for x in ends] if g.chance(0.3) else ends))
