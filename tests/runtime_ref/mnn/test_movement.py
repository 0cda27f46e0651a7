"""Ops that move, cut, gather and sort values, against the real runtime."""

import itertools

import numpy as np
import pytest

from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema import params as p
from onnx2mnn.schema.enums import BinaryKind, DepthOrder, Layout, PadMode, Source
from onnx2mnn.schema.net import Attribute, Blob, Extra, ListValue, Op, TensorInfo
from tests.runtime_ref.mnn.harness import Graph, check, check_fault, noise, one_op, x86_only

X = noise(2, 3, 4, 5)
ONNX_SLICE = p.StridedSlice(from_type=1)
ASSIGN = p.Binary(kind=-1)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "table", "rest"),
    [
        ("Identity", None, []),
        ("Shape", None, []),
        ("Shape", p.Shape(has_start=True, start=-3, has_end=True, end=9), []),
        ("Size", None, []),
        ("Rank", None, []),
        ("ZerosLike", None, []),
        ("Reshape", p.Reshape(dims=[0, -1, 5]), []),
        ("Reshape", p.Reshape(), [[-1, 0, 2]]),
        ("Reshape", p.Reshape(layout=Layout.NHWC), [[4, 5, 1, 6]]),
        ("Flatten", p.Flatten(axis=2), []),
        ("Flatten", p.Flatten(axis=1, end_axis=-1), []),
        ("Unsqueeze", p.Squeeze(axes=[0, -1]), []),
        ("Unsqueeze", p.Squeeze(), [[2]]),
        ("ExpandDims", p.ExpandDims(axis=1), []),
        ("Transpose", None, [[3, 0, 2, 1]]),
        ("Permute", p.Permute(dims=[1, 3, 0, 2]), []),
        ("ConvertTensor", p.ConvertLayout(target=Layout.NHWC), []),
        ("Concat", p.Axis(axis=-3), [noise(2, 2, 4, 5), noise(2, 0, 4, 5)]),
        ("Pack", p.Pack(axis=-1), [noise(2, 3, 4, 5, seed=1)]),
        ("Tile", None, [[1, 2, 1, 3]]),
        ("BroadcastTo", None, [[2, 1, 1, 1, 1]]),
        ("SliceTf", None, [[0, 1, -2, 0], [1, -1, 2, 3]]),
        ("StridedSlice", ONNX_SLICE, [[1, -1, 1], [99, -99, 2], [1, -1, 0], [1, -2, 1]]),
        ("StridedSlice", p.StridedSlice(begin_mask=1, end_mask=2, shrink_mask=4), [[9, 1, -1], [1, 0, 0], [1, 1, 1]]),
        ("StridedSlice", p.StridedSlice(), [[0, 1], [2, 3], [1, 1], 7.0]),
        ("Reverse", None, [2]),
        ("GatherV2", None, [[2, 0], -2]),
        ("Gather", None, [1]),
        ("Padding", p.Pad(), [[0, 0, 2, 0, 1, 1, 0, 3], 7.0]),
    ],
)
def test_movement(kind, table, rest, packed):
    check(kind, table, X, *rest, packed=packed)


def test_shapes_in_other_layouts():
    graph = Graph()
    assert graph.check(graph.op("Shape", None, graph.convert(X), layout=Layout.NHWC))[0].tolist() == [2, 4, 5, 3]
    graph = Graph()
    literal = graph.op("Reshape", p.Reshape(), noise(3, 0), graph.const([0, 7], Layout.NHWC))
    assert graph.check(literal)[0].shape == (0, 7)
    check_fault("do not fill", "Reshape", p.Reshape(), noise(3, 0), [0, 7])


def test_squeeze():
    check("Squeeze", p.Squeeze(), noise(1, 3, 1))
    check("Squeeze", p.Squeeze(axes=[-1]), noise(1, 3, 1))
    check_fault("invalid", "Squeeze", p.Squeeze(axes=[1]), noise(1, 3, 1))


def test_rank_nine_is_the_highest():
    check("Unsqueeze", p.Squeeze(axes=range(5)), X)
    check_fault("rank 10", "Unsqueeze", p.Squeeze(axes=range(6)), X)


def test_concat_takes_an_input_without_its_trailing_unit_axes():
    check("Concat", p.Axis(), noise(1, 1), noise(3))


@pytest.mark.parametrize(
    ("table", "rest"),
    [
        (p.Split(axis=-1, points=[2, 3], source=Source.ONNX), []),
        (p.Split(axis=2, source=Source.ONNX), []),
        (p.Split(axis=3, points=[1], source=Source.ONNX), []),
        (p.Split(axis=3, points=[1]), []),
        (p.Split(axis=1, source=Source.TORCH), [[1, 2]]),
    ],
)
def test_split(table, rest):
    check("Slice", table, X, *rest, outputs=2)


def test_split_with_one_empty_output_writes_none():
    graph, names = one_op("Slice", p.Split(axis=1, points=[3, 0], source=Source.ONNX), X, outputs=2)
    y = graph.binary(BinaryKind.ADD, names[0], 0.0)
    graph.check_fault(y, "one empty output")
    real = graph.run_real(y)
    assert real is None or not np.array_equal(real[0], X)


def test_unpack():
    check("Unpack", p.Axis(axis=1), X, outputs=3)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_every_slice_of_a_short_axis(step):
    """Where the runtime's arithmetic leaves the axis there is a fault; everywhere else, the same values."""
    graph, fine = Graph(), []
    x = graph.input(noise(2, 4))
    for start, stop in itertools.product([-(2**31), -6, -4, -1, 0, 2, 4, 2**31 - 1], repeat=2):
        y = graph.op("StridedSlice", ONNX_SLICE, x, [start], [stop], [1], [step])
        try:
            one_op("StridedSlice", ONNX_SLICE, noise(2, 4), [start], [stop], [1], [step])[0].run("StridedSlice5")
            fine.append(y)
        except RuntimeFault:
            assert not range(4)[start:stop:step] or start < -4
    assert len(fine) > 20
    graph.check(*fine)


def test_backward_slices_that_overrun():
    check("StridedSlice", ONNX_SLICE, noise(1, 3, 4, 5), [-1], [-99], [3], [-1])
    check_fault("past the output", "StridedSlice", ONNX_SLICE, X, [-1], [-99], [3], [-1])
    check_fault("copy 6 values into an axis of 3", "StridedSlice", ONNX_SLICE, noise(2, 9), [8], [5], [1], [-1])


def test_a_slice_start_below_the_axis_wraps_twice():
    assert check("StridedSlice", ONNX_SLICE, np.arange(4), [-5], [4]).tolist() == [3]


@pytest.mark.parametrize("mode", PadMode)
@pytest.mark.parametrize("pads", [[0, 0, 0, 0, 1, 2, 3, 0], [0, 0, 2, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1, 1]])
def test_padding(mode, pads):
    check("Padding", p.Pad(mode=mode), X, pads)


def test_padding_faults():
    check_fault("negative", "Padding", p.Pad(), noise(3, 3), [0, 0, -1, 1])
    check("Padding", p.Pad(), X, [1] * 8)
    check_fault("outer axis", "Padding", p.Pad(), X, [1] * 8, 7.0)
    check_fault("outer axis", "Padding", p.Pad(mode=PadMode.EDGE), X, [1] * 8)
    check_fault("mirror", "Padding", p.Pad(mode=PadMode.REFLECT), noise(3), [3, 0])


@pytest.mark.parametrize("order", DepthOrder)
@pytest.mark.parametrize("kind", ["DepthToSpace", "SpaceToDepth"])
def test_depth_and_space(kind, order):
    check(kind, p.DepthSpace(block_size=2, order=order), noise(2, 8, 4, 6))


def test_sources():
    check("Fill", None, np.array([2, 0, 3]), 1.5)
    check("Fill", None, np.array([2, 3]), 7)
    check("Range", None, np.array(0.0), 100.0, 0.1, rtol=0, atol=0)
    check("Range", None, np.array(9), -4, -3)
    check("Range", None, np.array(9), 4, 3)
    assert len(check("Range", None, np.array(2**24), 2**24 + 1, 1)) == 0
    check("LinSpace", None, np.array(1.0), 3.0, 5)
    check("EyeLike", None, noise(3, 4), 1)
    check("MatrixBandPart", None, noise(2, 4, 5), 1, -1)
    check("OneHot", p.OneHot(axis=1), np.array([[0, -1], [2, 5]]), 3, 2.0, -1.0)
    check("ReverseSequence", p.ReverseSequence(batch_axis=1, time_axis=0), noise(4, 3, 2), [1, 4, 3])


def test_gathers():
    check("GatherElements", None, noise(3, 4), np.array([[3, 0], [1, 1]]), -1)
    check("GatherV2", None, X, [[2, 0], [1, 1]], -2)
    check_fault("NC4HW4", "GatherV2", None, X, [2, 0, 1], 1, packed=True)
    check("GatherND", None, X, np.array([[[1, 2]], [[0, 1]]]))
    check("GatherND", p.Axis(axis=1), noise(2, 3, 4), np.array([[1], [5]]))
    check("GatherV2", None, X, np.zeros(0, int), 1)
    for kind, index in itertools.product(["GatherV2", "GatherElements", "GatherND"], [-1, 3]):
        check_fault("outside 0..2", kind, None, noise(3), np.array([index]))
    check_fault("axis -2", "GatherV2", None, noise(3, 3), [0], -2)


@pytest.mark.parametrize("kind", [-1, BinaryKind.ADD, BinaryKind.MUL, BinaryKind.MAXIMUM])
def test_scatters(kind):
    table = p.Binary(kind=kind)
    check("ScatterNd", table, np.array([[2], [0], [2]]), noise(3, 4), [5, 4], noise(5, 4))
    check("ScatterElements", table, noise(3, 4), np.array([[3, 0], [1, 1]]), noise(2, 2), 1)


def test_scatter_corners():
    check("ScatterNd", None, np.array([[1], [3]]), np.array([5, 6]), [4])
    short = check("ScatterNd", ASSIGN, np.array([[0, 0], [1, 1]]), np.ones((2, 3)), [2, 2, 3], np.zeros((2, 2, 3)))
    assert short.sum() == 2
    check_fault("outside", "ScatterElements", ASSIGN, noise(3), np.array([-1]), noise(1))


def test_where_tests_for_positive_values():
    assert check("Where", Extra(), np.float32([[0, -1], [2, np.nan]])).tolist() == [[1, 0]]
    check("Where", Extra(), np.zeros((2, 2), int))
    check_fault("Extra", "Where", None, noise(3))


def test_unique():
    x = np.float32([[2, -1, -3], [2, 0, -1]])
    assert check("Unique", None, x, outputs=4)[0].tolist() == [-1, -3, 0, 2]
    check("Unique", None, np.array([3, 1, 3]), outputs=2)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [1, 2, 7, 20])
def test_top_k(k, largest):
    check("TopKV2", p.TopK(largest=largest), noise(2, 20, 3), k, 1, outputs=2)


@x86_only
@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [1, 2, 7, 20])
def test_top_k_breaks_ties_as_the_runtime_does(k, largest):
    for dtype in np.int32, np.float32:
        check("TopKV2", p.TopK(largest=largest), np.round(noise(6, 21)).astype(dtype), k, outputs=2)


@x86_only
@pytest.mark.parametrize("digits", [0, 6])
@pytest.mark.parametrize("limit", [0, 3, 99])
def test_non_max_suppression(limit, digits):
    check("NonMaxSuppressionV2", None, noise(2, 30, 4), noise(2, 3, 30).round(digits), limit, 0.2, -0.5)


def raster(shape, regions, **numbers):
    lists = {"shape": shape, "region": regions}
    attributes = [Attribute(key=key, items=ListValue(ints=ints)) for key, ints in lists.items()]
    return Extra(attributes=attributes + [Attribute(key=key, i=i) for key, i in numbers.items()])


def test_raster():
    regions = [5, 0, -3, -1, 0, 0, 4, 1, 1, 2, 3, 0, 0, 0, 0, 8, 0, 0, 1, 1, 1, 2]
    check("Raster", raster([3, 4], regions), noise(2, 3), noise(1))
    assert check("Raster", raster([1], [0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1], code=0), np.float32([1])).item() == 0x3F800000
    check_fault("region spans", "Raster", raster([3], [0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 3]), noise(2))


def test_region_loop():
    row = p.View(strides=[0, 0, 1])
    copy = p.RegionCommand(
        op=Op(type="UnaryOp"), steps=[4, 4], size=[1, 1, 4], indexes=[2, 0], views=[row, row], iter_indexes=[-1, 1]
    )
    result = TensorInfo(index=2, blob=Blob(dims=[3, 4]))
    loop = p.RegionLoop(tensor_count=3, inputs=[0, 1], outputs=[2], tensor_infos=[result], count=3, commands=[copy])
    assert np.array_equal(check("While", loop, noise(5, 4), np.array([4, 0, 4])), noise(5, 4)[[4, 0, 4]])
