"""Steps on int64, uint32 and uint64 whose values leave int32 inside the graph, and come back before they leave it."""

import numpy as np

from tests.fuzz.growing import INT32, INT64, UINT32, UINT64, spread, step
from tests.fuzz.links import choose, move, through_control
from tests.fuzz.steps_arithmetic import COMPARISONS
from tests.fuzz.tensors import DOUBLE, FLOAT, require

# Multipliers of well-known hashes, a date in milliseconds, and the edges of both halves of a word.
CONSTANTS = [3, 65_537, 1_000_003, 16_777_619, 2**31 - 2, 2**31, 2_654_435_761, 2**32 - 1, 2**32, 2**32 + 1]
CONSTANTS += [1_099_511_628_211, 1_700_000_000_000, 6_364_136_223_846_793_005, 2**63 - 1, 0x9E3779B97F4A7C15, 2**64 - 1]


def _large(g, dims, dtype, constant=0.0):
    """An operand that fits int32, though its sums and products do not."""
    high = g.pick(70_000, 2**25, 2**31 - 1, 2**31 - 1)
    low = g.pick(high // 2, -high * (dtype.kind == "i"))
    edges = np.array([0, 1, 65_535, 65_536, 2**31 - 1, *[-1, -(2**31), -65_536] * (dtype.kind == "i")])
    on_edges = g.chance(0.2)

    def make(shape):
        return np.asarray(g.numbers.choice(edges, shape) if on_edges else g.numbers.integers(low, high, shape), dtype)

    return g.operand(dims, make, constant, loose=0.2 * g.dynamic)


def _constant(g, dtype):
    number = g.pick(*[n for n in CONSTANTS if n <= np.iinfo(dtype).max])
    return g.constant(-number if dtype.kind == "i" and g.chance(0.2) else number, dtype)


def _other(g, x):
    """A second operand: a constant, an input, or a wide product of inputs."""
    how = g.pick("constant", "constant", "input", "product")
    if how == "constant":
        return _constant(g, x.dtype)
    z = _large(g, g.broadcasting(x.dims), x.dtype, constant=0.2)
    return z if how == "input" else g.op("Mul", z, g.pick(z, _constant(g, x.dtype)))


def _grow(g, x):
    return g.op(g.pick("Mul", "Mul", "Add", "Sub"), *g.shuffled([x, x if g.chance(0.15) else _other(g, x)]))


def _divide(g, x):
    kind = g.pick("Div", "Mod")
    divisor = g.constant(g.pick(3, 1000, 2**16, -1 if x.dtype == INT64 else 1), x.dtype) if g.chance() else _other(g, x)
    return g.op(kind, x, divisor, fmod=g.pick(0, 0, 1) if kind == "Mod" else None)


def _shift(g, x):
    """A shift, by chance with the exclusive or that makes a hash of it."""
    z = g.cast(x, UINT64) if x.dtype == INT64 else x
    bits = 8 * z.dtype.itemsize
    if g.chance(0.75):
        by = g.constant(g.pick(0, 1, 13, 16, 31, 32, 33, 47, 63) % bits, z.dtype)
    else:
        by = g.operand(g.broadcasting(x.dims), lambda shape: np.asarray(g.numbers.integers(0, bits, shape), z.dtype))
    y = g.op("BitShift", z, by, direction=g.pick("LEFT", "RIGHT"))
    y = g.op("BitwiseXor", y, z) if g.chance() else y
    return g.cast(y, INT64) if x.dtype == INT64 else y


def _bits(g, x):
    kind = g.pick("And", "Or", "Xor", "Xor", "Not")
    return g.op("BitwiseNot", x) if kind == "Not" else g.op("Bitwise" + kind, x, _other(g, x))


def _order(g, x):
    kind = g.pick("Max", "Min", "Abs", "Neg", "Sign", "Clip", "Where")
    if kind in ("Abs", "Neg", "Sign"):
        require(x.dtype == INT64 or kind != "Neg")
        return g.op(kind, x)
    if kind == "Clip":
        return g.op(kind, x, *sorted((_constant(g, x.dtype) for _ in range(2)), key=lambda z: z.arrays[0].item()))
    z = _other(g, x)
    if kind == "Where":
        return choose(g, x, z, g.op(g.pick(*COMPARISONS), x, z) if g.chance() else None)
    return g.op(kind, *g.shuffled([x, z]))


def _along_an_axis(g, x):
    kind = g.pick("ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "CumSum", "TopK")
    axis = g.axis(x)
    require(x.dtype == INT64 and (x.filled or kind in ("ReduceSum", "CumSum")))
    if kind == "CumSum":
        return g.op(kind, x, axis, exclusive=g.pick(0, 1), reverse=g.pick(0, 1))
    if kind == "TopK":
        return g.op(kind, x, g.number(1, min(x.dims[axis])), axis=axis, largest=g.pick(0, 1), outputs=2)[
            g.pick(0, 0, 1)
        ]
    return g.op(kind, x, g.pick([axis], [axis], None), keepdims=g.pick(0, 1))


def _product(g, x):
    require(x.rank and x.filled)
    return g.op("MatMul", x, _large(g, [x.dims[-1], g.pick(1, 3)], x.dtype, constant=0.5))


def _retype(g, x):
    return g.cast(x, g.pick(*[dtype for dtype in (INT64, UINT32, UINT64) if dtype != x.dtype]))


def _through_a_float(g, x):
    z = g.cast(x, g.pick(FLOAT, DOUBLE))
    require(z.exact)
    return g.cast(g.op("Mul", z, g.constant(g.pick(1, 16, 1024), z.dtype)), x.dtype)


ELEMENTWISE = [_grow, _grow, _divide, _shift, _bits, _order]
LINKS = [*ELEMENTWISE, _along_an_axis, _along_an_axis, _product, _retype, _through_a_float, move, move]
LINKS += [through_control(ELEMENTWISE)]


def _finish(g, x):
    """Continue from the wide `x`, and end in something that an output can hold."""
    x = g.chain(x, LINKS, g.pick(0, 1, 1, 2, 3))
    how = g.pick("narrow", "narrow", "narrow", "top", "compare", "rank", "look up", "go on")
    if how == "go on" and x.dtype == INT64:  # later steps take it as it is, and it is narrowed if it is an output
        return x
    if how == "compare":
        return g.op(g.pick(*COMPARISONS), *g.shuffled([x, _other(g, x)]))
    if how == "rank" and x.dtype == INT64 and x.filled and x.rank:
        return g.op(g.pick("ArgMax", "ArgMin"), x, axis=g.axis(x), select_last_index=g.pick(0, 1))
    if how == "look up":
        return g.op("Gather", g.weight(11, 2), g.cast(g.op("Mod", x, g.constant(11, x.dtype)), INT64))
    y = g.narrowed(g.op("Div", x, g.constant(g.pick(1000, 2**20, 2**31 - 2), x.dtype)) if how == "top" else x)
    return g.cast(y, INT32) if y.dtype.kind == "u" else y


@step(9)
def wide_integers(g):
    dtype = g.pick(INT64, INT64, INT64, UINT32, UINT64)
    dims, how = [g.size() for _ in range(g.between(1, 2))], g.pick("input", "input", "cast", "pool", "float")
    if how == "float":
        x = g.data(dims, style=spread, constant=0)
        x = g.cast(g.op("Abs", x) if dtype.kind == "u" else x, dtype)
        return _finish(g, g.op("Add", x, g.constant(1, dtype)))  # ONNX Runtime would merge two casts in a row
    x = g.take("iub") if how == "pool" else _large(g, dims, INT32 if how == "cast" else dtype)
    x = x if x.dtype == dtype else g.cast(x, dtype)
    return _finish(g, g.chain(x, [_grow, _grow, _grow, _along_an_axis, _product, _shift, _divide], 1))


@step(1)
def product_of_sizes(g):
    """Count the pairs, or the bytes, of something far larger than any tensor."""
    x = g.take("fib", range(1, 5))
    sizes = g.op("Mul", g.op("Shape", x), [g.pick(1000, 100_000)])
    first, second = (g.op("Gather", sizes, [g.axis(x)]) for _ in range(2))
    return _finish(g, g.op("Mul", g.op("Mul", first, second), [g.pick(1, 4096)]))


@step(1)
def static_product(g):
    x = g.operand([g.pick(1, 3), g.pick(2, 3)], lambda shape: g.numbers.integers(-70_000, 70_000, shape), constant=0)
    return _finish(g, g.op("ReduceProd", x, [1], keepdims=g.pick(0, 1)))


@step(1)
def signed_shift(g):
    """Spell `x >> n` on signed integers as PyTorch does, with an unsigned mask for the sign."""
    signed, unsigned = g.pick((INT32, UINT32), (INT64, UINT64))
    x, count, most = _large(g, [g.size()], signed), g.between(1, 20), np.iinfo(unsigned).max
    moved = g.op("BitShift", g.cast(x, unsigned), g.constant(count, unsigned), direction="RIGHT")
    filled = g.op("BitwiseOr", moved, g.constant(most - (most >> count), unsigned))
    return g.op("Where", g.op("Less", x, g.constant(0, signed)), g.cast(filled, signed), g.cast(moved, signed))


@step(1)
def beyond_a_float(g):
    """Integers that fit int32, but lose their last bits in a kernel that takes them through float32."""
    x = _large(g, [g.size()], g.pick(INT32, INT64))
    return g.op(g.pick("Abs", "Abs", "Neg", "Sign"), x)
