"""Products, convolutions, pooling, resampling, norms and recurrent layers, against the real runtime."""

import math

import numpy as np
import pytest

from onnx2mnn.runtime_ref.mnn import convolution
from onnx2mnn.schema import params as p
from onnx2mnn.schema.enums import AutoPad, BorderMode, Coordinates, Layout, PoolCount, PoolKind, SampleMode
from onnx2mnn.schema.net import Blob
from tests.runtime_ref.mnn.harness import Graph, check, check_fault, noise

GEOMETRIES = [
    {},
    {"kernel_y": 3, "kernel_x": 3, "pad_y": 1, "pad_x": 1, "relu": True},
    {"kernel_y": 2, "kernel_x": 3, "stride_y": 2, "dilate_x": 2, "pads": [1, 0, 0, 3], "relu6": True},
    {"stride_y": 2, "stride_x": 3},
    {"kernel_y": 4, "kernel_x": 3, "stride_x": 2, "auto_pad": AutoPad.SAME},
    {"kernel_y": 3, "kernel_x": 2, "stride_y": 2, "auto_pad": AutoPad.VALID},
]


def conv(inputs, outputs, group=1, **fields):
    geometry = p.ConvGeometry(input_count=inputs, output_count=outputs, group=group, **fields)
    weight = noise(outputs * inputs // group * geometry.kernel_y * geometry.kernel_x)
    return p.Conv(geometry=geometry, weight=weight, bias=noise(outputs))


@pytest.mark.parametrize("fields", GEOMETRIES)
@pytest.mark.parametrize(
    ("kind", "outputs", "group"),
    [
        ("Convolution", 5, 1),
        ("Convolution", 4, 2),
        ("ConvolutionDepthwise", 6, 6),
        ("Deconvolution", 5, 1),
        ("DeconvolutionDepthwise", 6, 6),
    ],
)
def test_convolutions(kind, outputs, group, fields):
    check(kind, conv(6, outputs, group, **fields), noise(2, 6, 7, 8), packed=group > 1)


def test_a_large_convolution_is_done_in_parts(monkeypatch):
    monkeypatch.setattr(convolution, "_COLUMN_VALUES", 1000)
    check("Convolution", conv(6, 5, **GEOMETRIES[2]), noise(2, 6, 7, 18))


def test_convolution_corners():
    check("Convolution", conv(6, 5), noise(9, 6, 1, 1))
    check("Convolution", conv(6, 5, kernel_y=3, kernel_x=2), noise(2, 6, 3, 2))
    check("Convolution", conv(6, 5, kernel_y=3), noise(2, 6, 9))
    check(
        "Deconvolution", conv(3, 2, kernel_y=2, kernel_x=2, stride_y=3, stride_x=3, out_pads=[2, 1]), noise(1, 3, 4, 4)
    )
    check_fault("grouping", "Deconvolution", conv(4, 4, 2), noise(1, 4, 3, 3))
    check_fault("heap", "DeconvolutionDepthwise", conv(4, 4, 4, pads=[0, 0, 0, 1]), noise(1, 4, 3, 3))
    check_fault("do not fit", "Convolution", conv(4, 4), noise(1, 3, 3, 3))
    check_fault("no bias", "Convolution", p.Conv(geometry=conv(1, 1).geometry, weight=noise(1)), noise(1, 1, 3, 3))


def test_channels_last_input():
    graph = Graph()
    graph.check(graph.op("Convolution", conv(6, 5, **GEOMETRIES[1]), graph.convert(noise(2, 6, 7, 8), Layout.NHWC)))


@pytest.mark.parametrize(
    ("kind", "shape", "group"),
    [("Convolution", (4, 4, 2, 3), 1), ("ConvolutionDepthwise", (4, 1, 2, 3), 4), ("Deconvolution", (4, 4, 2, 3), 1)],
)
def test_weights_as_inputs(kind, shape, group):
    table = p.Conv(geometry=conv(4, 4, group, kernel_y=2, kernel_x=3).geometry)
    check(kind, table, noise(2, 4, 5, 6), noise(*shape))
    check(kind, table, noise(2, 4, 5, 6), noise(*shape), noise(4))


def test_groups_with_weights_as_inputs_are_a_fault():
    check_fault("groups", "Convolution", p.Conv(geometry=conv(4, 4, 2).geometry), noise(1, 4, 3, 3), noise(4, 2, 1, 1))


@pytest.mark.parametrize("kind", ["Convolution3D", "ConvTranspose3D"])
@pytest.mark.parametrize(("strides", "pads"), [([1, 1, 1], [0, 0, 0]), ([2, 1, 2], [1, 0, 1])])
def test_convolutions_in_three_dimensions(kind, strides, pads):
    geometry = p.Conv3DGeometry(
        dilations=[1, 1, 1], strides=strides, kernels=[3, 2, 3], pads=pads, input_count=3, output_count=2
    )
    check(kind, p.Conv3D(geometry=geometry, weight=noise(108), bias=noise(2)), noise(2, 3, 4, 5, 6))


def test_col2im():
    table = conv(1, 1, kernel_y=2, kernel_x=3, stride_y=2, pads=[1, 0, 1, 1])
    check("Col2Im", p.Conv(geometry=table.geometry), noise(2, 12, 12), [4, 5])


@pytest.mark.parametrize(
    "mode", [{"kind": PoolKind.MAX}, *({"kind": PoolKind.AVERAGE, "count": count} for count in PoolCount)]
)
@pytest.mark.parametrize(
    "fields",
    [
        {"ceil": False},
        {"ceil": True, "pad_y": 1, "pad_x": 1},
        {"ceil": True, "pads": [0, 1, 2, 1]},
        {"ceil": False, "pads": [2, 0, 0, 1]},
        {"auto_pad": AutoPad.SAME},
        {"auto_pad": AutoPad.VALID},
        {"is_global": True},
        {"kernel_y": 9},
    ],
)
def test_pooling(mode, fields):
    table = p.Pool(**{"kernel_y": 3, "kernel_x": 2, "stride_y": 2, "stride_x": 3} | mode | fields)
    check("Pooling", table, noise(2, 3, 8, 8))


def test_pooling_corners():
    window = {"kernel_y": 2, "kernel_x": 2, "stride_y": 2, "stride_x": 2}
    assert check("Pooling", p.Pool(**window), np.full((1, 1, 2, 2), -np.inf)).item() == -(2**24)
    check("Pooling", p.Pool(**window), noise(2, 9, 5, 6), outputs=2, packed=True)
    check("Pooling", p.Pool(**window, pad_y=1), noise(2, 3, 5, 6), outputs=2, packed=True)
    check_fault("NC4HW4 indices", "Pooling", p.Pool(**window), noise(1, 1, 4, 4), outputs=2)
    check("Pooling", p.Pool(**window), noise(2, 3, 7))
    check_fault("stride", "Pooling", p.Pool(kernel_y=2, kernel_x=2), noise(1, 1, 4, 4))


@pytest.mark.parametrize("kind", PoolKind)
def test_pooling_in_three_dimensions(kind):
    check(
        "Pooling3D",
        p.Pool3D(kind=kind, kernels=[2, 3, 2], strides=[1, 2, 1], pads=[1, 1, 0]),
        noise(1, 3, 4, 5, 6),
        packed=True,
    )
    check("Pooling3D", p.Pool3D(kind=kind, is_global=True), noise(1, 3, 4, 5, 6), packed=True)
    check("Pooling3D", p.Pool3D(kind=kind, is_global=True), noise(2, 3, 4), packed=True)
    check_fault("batch", "Pooling3D", p.Pool3D(kind=kind, is_global=True), noise(2, 3, 4, 5, 6), packed=True)


def test_only_copies_can_read_an_unpacked_volume_pooling():
    graph = Graph()
    y = graph.op("Pooling3D", p.Pool3D(kernels=[2, 2, 2], strides=[1, 1, 1], pads=[0, 0, 0]), noise(1, 3, 4, 5, 6))
    graph.check(graph.op("Reshape", p.Reshape(dims=[-1]), y))
    graph.check_fault(graph.op("Sigmoid", None, y), "readers")


@pytest.mark.parametrize("resize_type", [1, 2, 3, 4])
@pytest.mark.parametrize("coordinates", sorted(set(Coordinates) - {Coordinates.TF_CROP_AND_RESIZE}))
@pytest.mark.parametrize("given", [[2, 3, 11, 4], [2, 3, 1, 6], [1.0, 1.0, 1.7, 0.6]])
def test_interp(resize_type, coordinates, given):
    check("Interp", p.Interp(resize_type=resize_type, coordinates=coordinates), noise(2, 3, 5, 6), given)


@pytest.mark.parametrize(
    ("table", "shape", "rest"),
    [
        (p.Interp(resize_type=2, output_height=7, output_width=3, half_pixel_centers=True), (1, 3, 5, 6), []),
        (p.Interp(resize_type=2, height_scale=1.5, width_scale=2, align_corners=True), (1, 3, 5, 6), []),
        (p.Interp(resize_type=2), (1, 3, 5, 6), [[4, 9]]),
        (p.Interp(resize_type=2, coordinates=Coordinates.HALF_PIXEL), (2, 3, 5), [[2, 3, 12]]),
        (p.Interp(resize_type=2), (2, 3, 5), [[2, 6, 7]]),
        (p.Interp(resize_type=1), (2, 3, 2, 3, 4), [[2, 3, 5, 4, 8]]),
    ],
)
def test_forms_of_interp(table, shape, rest):
    check("Interp", table, noise(*shape), *rest)


def test_linear_interp_of_a_volume_is_a_fault():
    check_fault("3-D", "Interp", p.Interp(resize_type=2), noise(1, 1, 2, 2, 2), [1, 1, 4, 4, 4])


@pytest.mark.parametrize("mode", SampleMode)
@pytest.mark.parametrize("border", [BorderMode.ZEROS, BorderMode.CLAMP, BorderMode.REFLECTION])
@pytest.mark.parametrize("align", [False, True])
def test_grid_sample(mode, border, align):
    table = p.GridSample(mode=mode, border=border, align_corners=align)
    check("GridSample", table, noise(2, 3, 4, 5), noise(2, 6, 7, 2), packed=True)
    check("GridSample", table, noise(2, 3, 4, 5, 3), noise(2, 2, 6, 7, 3), packed=True)


@pytest.mark.parametrize("kind", PoolKind)
@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (0, True)])
def test_roi_align(kind, ratio, aligned):
    table = p.Roi(width=3, height=2, spatial_scale=0.5, sampling_ratio=ratio, aligned=aligned, kind=kind)
    boxes = np.float32([[0, 0, 9, 9], [3, -6, 30, 7], [4, 4, 4.5, 5]])
    check("ROIAlign", table, noise(2, 3, 8, 9), boxes, np.array([1, 0, 1]), packed=True)


@pytest.mark.parametrize(
    ("a", "b"), [((3, 4), (4, 5)), ((2, 1, 3, 4), (5, 4, 2)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((3, 0), (0, 2))]
)
def test_matmul(a, b):
    check("MatMul", p.MatMul(), noise(*a), noise(*b))


def test_matmul_corners():
    check("MatMul", p.MatMul(transpose_a=True, transpose_b=True), noise(2, 4, 3), noise(5, 4), noise(5))
    check("BatchMatMul", p.BatchMatMul(transpose_b=True), noise(2, 3, 4), noise(2, 5, 4))
    assert not check("MatMul", p.MatMul(), noise(3, 0), noise(0, 2), noise(2)).any()
    check_fault("at least one matrix", "MatMul", p.MatMul(), noise(3), noise(3))
    check_fault("float32 only", "MatMul", p.MatMul(), np.ones((2, 2), int), np.ones((2, 2), int))
    check_fault("NC4HW4", "MatMul", p.MatMul(), noise(2, 3, 4), noise(4, 2), packed=True)


@pytest.mark.parametrize("mask", [[], [noise(1, 1, 5, 5)]])
def test_attention(mask):
    check(
        "Attention", p.Attention(kv_cache=False), noise(1, 5, 4, 8), noise(1, 5, 2, 8), noise(1, 5, 2, 8, seed=1), *mask
    )


def test_det():
    check("Det", None, noise(2, 3, 4, 4), rtol=1e-3)
    assert check("Det", None, np.float32([[[0, 1], [1, 0]], [[1, 2], [2, 4]]])).tolist() == [1, 0]


@pytest.mark.parametrize("one_sided", [False, True])
@pytest.mark.parametrize("length", [16, 10])
def test_stft(length, one_sided):
    check("Stft", p.Stft(one_sided=one_sided), noise(2, 50, 1), 4, noise(length), atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "width"),
    [({"axes": [-1]}, 5), ({"axes": [-2, -1], "rms": True}, 15), ({"axes": [1]}, 4), ({"axes": [-1], "group": 2}, 30)],
)
def test_layer_norm(fields, width):
    x, gamma = noise(2, 4, 3, 5), noise(width)
    plain = check("LayerNorm", p.LayerNorm(epsilon=1e-3, **fields), x)
    check("LayerNorm", p.LayerNorm(epsilon=1e-3, gamma=gamma, beta=noise(width, seed=1), **fields), x)
    assert np.array_equal(check("LayerNorm", p.LayerNorm(epsilon=1e-3, gamma=gamma, **fields), x), plain)


@pytest.mark.parametrize("tokens", [1, 5])
def test_packed_layer_norm(tokens):
    table, graph = p.LayerNorm(axes=[-1], gamma=noise(24), beta=noise(24, seed=1)), Graph()
    x, residual = (graph.convert(noise(tokens, 24, 1, 1, seed=seed)) for seed in (0, 1))
    alone = graph.op("LayerNorm", table, x, layout=Layout.NC4HW4)
    graph.check(alone, *graph.op("LayerNorm", table, x, residual, outputs=2, layout=Layout.NC4HW4))
    check_fault("tokens", "LayerNorm", table, noise(1, 3, 2, 24), packed=True)


@pytest.mark.parametrize("size", [3, 4])
def test_lrn(size):
    check("LRN", p.Lrn(size=size, alpha=0.5, beta=0.75, bias=2), noise(2, 6, 3, 3))


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(("kind", "gates", "states"), [("LSTM", 4, 2), ("RNN", 1, 1)])
@pytest.mark.parametrize("initial", [False, True])
def test_lstm_and_rnn(kind, gates, states, directions, initial):
    weights = [noise(directions, gates * 3, *rest) for rest in ([5], [3], [])]
    given = [noise(directions, 2, 3, seed=seed) for seed in range(states * initial)]
    check(kind, p.Lstm(hidden_size=3), noise(4, 2, 5), *weights, *given, outputs=1 + states)


def test_an_lstm_with_its_weights_in_the_table():
    weight, recurrence, bias = (Blob(dims=[12 * n], float32s=noise(12 * n, seed=n)) for n in (5, 3, 1))
    table = p.Lstm(hidden_size=3, weight=weight, recurrence=recurrence, bias=bias)
    assert check("LSTM", table, noise(2, 6, 1, 5), packed=True).shape == (2, 6, 1, 3)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("directions", [1, 2])
def test_gru(directions, linear):
    shapes = [(8, 6), (6,), (8, 3), (3,), (1, 9)] * directions
    inputs = [noise(4, 2, 5), *(noise(*shape, seed=seed) for seed, shape in enumerate(shapes))]
    fields = {"hidden_size": 3, "bidirectional": directions == 2, "linear_before_reset": linear}
    check("RNNSequenceGRU", p.Gru(**fields), *inputs)
    check("RNNSequenceGRU", p.Gru(**fields, keep_all_outputs=True), *inputs, outputs=2)
    y = check("RNNSequenceGRU", p.Gru(**fields, keep_all_outputs=True), *inputs, noise(directions, 2, 3))
    assert y.size == math.prod([4, directions, 2, 3])
