"""Gathers, scatters and sorts against ONNX Runtime."""

import numpy as np
from hypothesis import given

from tests.properties import gaps
from tests.properties.nodes import SEEDS, Chance, assert_node_converts

TYPES = "float32", "float32", "int64", "int32", "int8", "uint8", "bool"


def ranked(seed, least=1):
    c = Chance(seed)
    rank = c.between(least, 4)
    return c, rank, c.between(-rank, rank - 1), c.pick(*TYPES)


def element_indices(c, shape, axis):
    sizes = [c.size(("index", i), min(n, 1), 4) if i == axis % len(shape) else n for i, n in enumerate(shape)]
    sizes = [min(n, m + 1) if m else 0 for n, m in zip(sizes, shape)]
    sizes = [n - (n > 1 and c.size(("less", i), 0, 1)) for i, n in enumerate(sizes)]
    return c.indices(sizes, shape[axis])


def tuple_indices(c, outer, sizes):
    outer = outer if all(sizes) else [*outer[:-1], 0]
    return np.stack([c.indices(outer, size) for size in sizes], -1)


def reduction_for(c, dtype):
    reduction = c.pick("none", "add", "mul", "max", "min", *(["mean"] if dtype != "bool" else []))
    return {
        "reduction": reduction,
        "opset": 29 if reduction == "mean" else 18,
        "gaps": [gaps.BOOLEAN_SCATTER],
    }


@given(SEEDS)
def test_gather(seed):
    c, rank, axis, dtype = ranked(seed)
    depth, index_type = c.between(0, 2), c.pick("int32", "int64")

    def operands():
        shape = c.shape(rank)
        shape[axis] = max(shape[axis], 1)
        return c.data(shape, dtype), c.indices([c.size(("i", i)) for i in range(depth)], shape[axis], index_type)

    assert_node_converts(c, "Gather", operands, axis=axis, opset=c.pick(11, 13))


@given(SEEDS)
def test_gather_elements(seed):
    c, rank, axis, dtype = ranked(seed)
    operands = lambda: (c.data(c.shape(rank), dtype), element_indices(c, c.shape(rank), axis))  # noqa: E731
    assert_node_converts(c, "GatherElements", operands, axis=axis, opset=c.pick(11, 13))


@given(SEEDS)
def test_gather_nd(seed):
    c, rank, _, dtype = ranked(seed)
    batch = c.between(0, rank - 1)
    depth, extra = c.between(1, rank - batch), c.between(0, 2)

    def operands():
        shape = [max(n, int(batch <= i < batch + depth)) for i, n in enumerate(c.shape(rank))]
        outer = [*shape[:batch], *(c.size(("i", i)) for i in range(extra))]
        return c.data(shape, dtype), tuple_indices(c, outer, shape[batch : batch + depth])

    assert_node_converts(c, "GatherND", operands, batch_dims=batch, opset=c.pick(12, 13, 29))


@given(SEEDS)
def test_scatter_elements(seed):
    c, rank, axis, dtype = ranked(seed)

    def operands():
        indices = element_indices(c, c.shape(rank), axis)
        return c.data(c.shape(rank), dtype), indices, c.data(indices.shape, dtype)

    assert_node_converts(c, "ScatterElements", operands, axis=axis, **reduction_for(c, dtype))


@given(SEEDS)
def test_scatter_nd(seed):
    c, rank, _, dtype = ranked(seed)
    depth, extra = c.between(1, rank), c.between(0, 2)

    def operands():
        shape = [max(n, int(i < depth)) for i, n in enumerate(c.shape(rank))]
        indices = tuple_indices(c, [c.size(("i", i), high=3) for i in range(extra)], shape[:depth])
        return c.data(shape, dtype), indices, c.data([*indices.shape[:-1], *shape[depth:]], dtype)

    assert_node_converts(c, "ScatterND", operands, **reduction_for(c, dtype))


@given(SEEDS)
def test_tensor_scatter(seed):
    c, rank, _, dtype = ranked(seed, least=2)
    axis, mode, indexed = c.between(1, rank - 1), c.pick("linear", "circular"), c.pick(False, True, True)

    def operands():
        shape = c.shape(rank, low=1)
        new = [min(n, c.size("new")) if i == axis else n for i, n in enumerate(shape)]
        starts = c.indices(shape[:1], 9 if mode == "circular" else shape[axis] - new[axis] + 1, negative=False)
        return c.data(shape, dtype), c.data(new, dtype), starts if indexed else None

    assert_node_converts(c, "TensorScatter", operands, axis=axis - c.pick(0, rank), mode=mode, opset=24)


@given(SEEDS)
def test_one_hot(seed):
    c, rank, axis, _ = ranked(seed)
    dtype, index_type = c.pick("float32", "int64", "int32"), c.pick("int64", "int32", "float32")

    def operands():
        depth = np.array(c.size("depth", 1), index_type)
        return c.indices(c.shape(rank), 7, index_type), depth, c.data([2], dtype)

    assert_node_converts(c, "OneHot", operands, axis=axis, opset=c.pick(11, 28), gaps=[gaps.NO_KERNEL])


@given(SEEDS)
def test_non_zero(seed):
    c, rank, _, dtype = ranked(seed)
    known = [gaps.NO_KERNEL]
    assert_node_converts(c, "NonZero", lambda: [c.data(c.shape(rank), dtype)], opset=c.pick(9, 13), gaps=known)


@given(SEEDS)
def test_compress(seed):
    c, rank, axis, dtype = ranked(seed)
    axis = c.pick(axis, None)

    def operands():
        x = c.data(c.shape(rank), dtype)
        return x, c.data([max((x.size if axis is None else x.shape[axis]) - c.size("less", 0, 1), 0)], "bool")

    assert_node_converts(c, "Compress", operands, axis=axis, opset=11)


@given(SEEDS)
def test_reverse_sequence(seed):
    c, rank, _, dtype = ranked(seed, least=2)
    time = c.pick(0, 1)

    def operands():
        shape = c.shape(rank)
        return c.data(shape, dtype), c.indices([shape[1 - time]], shape[time] + 1, negative=False)

    assert_node_converts(c, "ReverseSequence", operands, time_axis=time, batch_axis=1 - time)


@given(SEEDS)
def test_top_k(seed):
    c, rank, axis, _ = ranked(seed)
    dtype = c.pick("float32", "float32", "int64", "int32", "int8")

    def operands():
        shape = c.shape(rank, high=3)
        shape[axis] = c.size("length", high=40)
        return c.data(shape, dtype), [min(shape[axis], c.size("k", high=c.pick(2, 40)))]

    assert_node_converts(c, "TopK", operands, 2, axis=axis, largest=c.pick(0, 1), opset=c.pick(11, 24))


@given(SEEDS)
def test_unique(seed):
    c, rank, axis, _ = ranked(seed)
    dtype, axis = c.pick("float32", "int64", "int8"), c.pick(axis, None)

    def operands():
        x = c.data(c.shape(rank, low=None if axis is None else 1), dtype)
        return [x if axis is None else np.take(x, c.indices([c.size("n", 1, 7)], x.shape[axis]), axis)]

    assert_node_converts(c, "Unique", operands, 4, axis=axis, sorted=c.pick(0, 1))


@given(SEEDS)
def test_non_max_suppression(seed):
    """Corners on a coarse grid give flipped and flat boxes, and overlaps that equal the threshold."""
    c = Chance(seed)
    count, center = c.pick(2, 3, 4, 5, 5, 5, 5), c.pick(0, 1)

    def operands():
        batch, classes, boxes = c.size("batch", high=2), c.size("classes", high=3), c.size("boxes", high=30)
        limits = [c.pick(0, 3, 10, 2**63 - 1)], np.float32([c.pick(0, 0.25, 0.5, 1)]), c.data([1], "float32")
        return [c.data([batch, boxes, 4], "float32") + center, c.data([batch, classes, boxes], "float32"), *limits][
            :count
        ]

    assert_node_converts(c, "NonMaxSuppression", operands, center_point_box=center, opset=11)
