"""Arithmetic, shape, slicing and reducing operators, with random ranks, types, operands and sizes."""

import numpy as np
from hypothesis import given

from tests.properties.nodes import SEEDS, Chance, assert_node_converts

NUMBERS = "float32", "float32", "int32", "int64"
INT64_MAX = 2**63 - 1


def broadcastable(c, rank):
    """A function that gives a shape which broadcasts with `c.shape(rank)`, in the same way on every run."""
    kept = [c.pick(True, True, False) for _ in range(c.between(0, rank))]
    return lambda: [size if keep else 1 for size, keep in zip(c.shape(rank)[rank - len(kept) :], kept)]


def some_axes(c, rank, least=1):
    axes = c.rng.permutation(rank)[: c.between(least, rank)]
    return np.int64([axis - rank * c.pick(0, 1) for axis in axes])


@given(SEEDS)
def test_binary(seed):
    c = Chance(seed)
    op = c.pick("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less", "GreaterOrEqual", "Equal")
    dtype, rank = c.pick(*NUMBERS, "int8", "uint8"), c.between(0, 5)
    left, right = broadcastable(c, rank), broadcastable(c, rank)
    scale = c.pick(1, 15001) if dtype in ("int32", "int64") else 1 if dtype == "float32" else 41

    def operands():
        a, b = (c.data(shape(), dtype) * np.asarray(scale, dtype) for shape in (left, right))
        return a, np.where(b == 0, np.ones_like(b), b) if op in ("Div", "Mod") else b

    attributes = {"fmod": c.pick(0, 1) or int(dtype == "float32")} if op == "Mod" else {}
    assert_node_converts(c, op, operands, **attributes)


@given(SEEDS)
def test_unary(seed):
    c = Chance(seed)
    op = c.pick(
        *(
            "Abs",
            "Neg",
            "Sign",
            "Floor",
            "Ceil",
            "Round",
            "Exp",
            "Erf",
            "Sin",
            "Atan",
            "Sinh",
            "Tanh",
            "Sigmoid",
            "Relu",
        ),
        *("LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "Softplus", "Softsign", "Mish", "Gelu"),
    )
    rank, scale = c.between(0, 4), c.pick(0.01, 1, 7)
    assert_node_converts(c, op, lambda: [c.floats(*c.shape(rank)) * np.float32(scale)])


@given(SEEDS)
def test_where(seed):
    c = Chance(seed)
    dtype, rank = c.pick(*NUMBERS), c.between(0, 5)
    shapes = [broadcastable(c, rank) for _ in range(3)]
    assert_node_converts(c, "Where", lambda: [c.data(shape(), t) for shape, t in zip(shapes, ["bool", dtype, dtype])])


@given(SEEDS)
def test_integer_power(seed):
    c = Chance(seed)
    assert_node_converts(c, "Pow", lambda: [c.data([c.size(0)], "int64"), c.rng.integers(0, 19, [c.size(0)])])


@given(SEEDS)
def test_cast(seed):
    c = Chance(seed)
    source, to = c.pick(*NUMBERS, "int8", "uint8", "int16", "bool"), c.pick(1, 2, 3, 4, 5, 6, 7, 9)
    scale = np.asarray(1 if source in ("float32", "bool") else 43 if "8" in source else 10007, source)
    unsigned = source == "float32" and to in (2, 4)

    def operands():
        x = c.data(c.shape(2), source) * scale
        return [abs(x) if unsigned else x]

    assert_node_converts(c, "Cast", operands, to=to)


@given(SEEDS)
def test_slice(seed):
    c = Chance(seed)
    rank = c.between(1, 5)
    axes = some_axes(c, rank)

    def bounds():
        ends = [-INT64_MAX, INT64_MAX, *range(-6, 7)]
        starts, stops = (np.int64([c.pick(*ends) for _ in axes]) for _ in range(2))
        steps = np.int64([c.pick(1, 1, 2, 3, -1, -2) for _ in axes])
        # ONNX Runtime reads a stop of INT64_MAX as "past the front" when the step is negative; the standard does not.
        return starts, np.where(steps < 0, np.minimum(stops, 9), stops), axes, steps

    fixed = bounds() if c.pick(True, True, False) else None
    assert_node_converts(c, "Slice", lambda: [c.floats(*c.shape(rank, high=5)), *(fixed or bounds())])


@given(SEEDS)
def test_pad(seed):
    c = Chance(seed)
    rank, mode, dtype = c.between(1, 5), c.pick("constant", "constant", "edge", "reflect", "wrap"), c.pick(*NUMBERS)
    shrinks = c.pick(False, True)
    least = 4 if mode == "reflect" or shrinks else 2 if mode != "constant" else None
    pads = np.int64([c.pick(0, 0, 1, 2 - shrinks, -shrinks) for _ in range(2 * rank)])
    filling = c.pick(None, np.asarray(3, dtype))
    assert_node_converts(c, "Pad", lambda: [c.data(c.shape(rank, least, 5), dtype), pads, filling], mode=mode)


@given(SEEDS)
def test_reduce(seed):
    c = Chance(seed)
    name = c.pick("Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSumExp")
    dtype = "float32" if name in ("Prod", "L2", "LogSumExp") else c.pick(*NUMBERS)
    rank, least = c.between(1, 5), 1 if name == "Mean" or (name in ("Max", "Min") and dtype == "int64") else None
    axes = c.pick(None, some_axes(c, rank), some_axes(c, rank))
    assert_node_converts(c, f"Reduce{name}", lambda: [c.data(c.shape(rank, least), dtype), axes], keepdims=c.pick(0, 1))


@given(SEEDS)
def test_along_an_axis(seed):
    c = Chance(seed)
    op, rank = c.pick("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin"), c.between(1, 5)
    attributes = {"keepdims": c.pick(0, 1), "select_last_index": c.pick(0, 1)} if "Arg" in op else {}
    dtype = c.pick("float32", "int32") if "Arg" in op else "float32"
    scale = np.asarray(2**27 if dtype == "int32" else 1, dtype)

    def operands():
        shape = c.shape(rank, 1, 9 if rank < 4 else 3)
        return [c.data(shape, dtype) * scale + c.data(shape, dtype)]

    assert_node_converts(c, op, operands, opset=c.pick(12, 13), axis=c.between(-rank, rank - 1), **attributes)


@given(SEEDS)
def test_running_totals(seed):
    c = Chance(seed)
    op, rank, dtype = c.pick("CumSum", "CumProd"), c.between(1, 3), c.pick(*NUMBERS)
    axis = np.int64(c.between(-rank, rank - 1))
    flags = {"exclusive": c.pick(0, 1), "reverse": c.pick(0, 1)}
    assert_node_converts(c, op, lambda: [c.data(c.shape(rank), dtype), axis], opset=26, **flags)


@given(SEEDS)
def test_rearranging(seed):
    c = Chance(seed)
    op, rank, dtype = c.pick("Transpose", "Flatten", "Trilu", "Tile", "Unsqueeze"), c.between(2, 6), c.pick(*NUMBERS)
    attributes = {
        "Transpose": {"perm": c.rng.permutation(rank).tolist()},
        "Flatten": {"axis": c.between(-rank, rank)},
        "Trilu": {"upper": c.pick(0, 1)},
    }.get(op, {})
    second = {
        "Trilu": np.int64(c.between(-3, 3)),
        "Tile": np.int64([c.pick(1, 1, 2, 3, int(not c.empties)) for _ in range(rank)]),
        "Unsqueeze": some_axes(c, rank + 2)[:2] if rank % 2 else np.int64([-1, 0]),
    }.get(op)
    second = np.int64([0, -1]) if op == "Unsqueeze" and len(second) < 2 else second
    extra = [] if second is None else [second]
    assert_node_converts(c, op, lambda: [c.data(c.shape(rank, high=3), dtype), *extra], **attributes)


@given(SEEDS)
def test_expand(seed):
    c = Chance(seed)
    rank = c.between(1, 6)
    own, target = broadcastable(c, rank), broadcastable(c, rank)
    assert_node_converts(c, "Expand", lambda: [c.floats(*own()), np.int64(target())])


@given(SEEDS)
def test_concat_and_split(seed):
    c = Chance(seed)
    rank, count = c.between(1, 4), c.between(1, 3)
    axis = c.between(-rank, rank - 1)

    def shape(length):
        return [length if i == axis % rank else size for i, size in enumerate(c.shape(rank))]

    def lengths():
        return [c.size(f"part{i}") for i in range(count)]

    if c.pick(True, False):
        assert_node_converts(c, "Concat", lambda: [c.floats(*shape(n)) for n in lengths()], axis=axis)
    else:
        assert_node_converts(c, "Split", lambda: [c.floats(*shape(sum(lengths()))), lengths()], count, axis=axis)


@given(SEEDS)
def test_matmul(seed):
    c = Chance(seed)
    rank, dtype = c.between(0, 3), c.pick(*NUMBERS)
    left, right = broadcastable(c, rank), broadcastable(c, rank)
    vector = c.pick(None, None, 0, 1)

    def operands():
        shapes = [[*left(), c.size("m"), c.size("k")], [*right(), c.size("k"), c.size("n")]]
        return [c.data([c.size("k")] if i == vector else shape, dtype) for i, shape in enumerate(shapes)]

    assert_node_converts(c, "MatMul", operands)


@given(SEEDS)
def test_range(seed):
    c = Chance(seed)
    dtype = c.pick(*NUMBERS)

    def operands():
        return [np.asarray(n, dtype) for n in (c.size("a", -5, 5), c.size("z", -9, 9), c.size("step", -3, 3) or 1)]

    assert_node_converts(c, "Range", operands)
