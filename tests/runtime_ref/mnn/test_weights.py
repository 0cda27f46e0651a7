"""Stored weights and int8 activations: decoded as the format says, and as the real runtime does."""

import struct

import numpy as np
import pytest

from onnx2mnn.errors import BadFileError
from onnx2mnn.schema import params as p
from onnx2mnn.schema.decode import decode_blob, decode_conv_weights
from onnx2mnn.schema.enums import BinaryKind, DataType, PoolKind, UnaryKind
from onnx2mnn.schema.net import Blob
from tests.runtime_ref.mnn.harness import Graph, check, noise, x86_only

OUTPUTS, INPUTS = 4, 32
GEOMETRY = p.ConvGeometry(input_count=INPUTS, output_count=OUTPUTS)
X, BIAS = noise(2, INPUTS, 3, 3), noise(OUTPUTS)


def packed_bits(numbers, width):
    return np.packbits(np.unpackbits(np.uint8(numbers).reshape(-1, 1), axis=1)[:, 8 - width :]).tobytes()


def looked_up(integers, book):
    positions = np.searchsorted(book, integers)
    return bytes([len(book) % 256]) + np.int8(book).tobytes() + packed_bits(positions, (len(book) - 1).bit_length())


def dense(integers, book, wide=False):
    header = struct.pack("<B2I" if wide else "<B2H", 2, *integers.shape)
    return np.frombuffer(header + looked_up(integers, book), np.int8)


def drawn(book, blocks):
    return np.random.default_rng(0).choice(book, (blocks, OUTPUTS * INPUTS // blocks))


def assert_decodes(coded, expected):
    table = p.Conv(geometry=GEOMETRY, coded=coded, bias=BIAS)
    np.testing.assert_allclose(decode_conv_weights(table, None).weight, expected.reshape(-1), rtol=1e-5, atol=1e-5)
    check("Convolution", table, X, atol=1e-3)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("blocks", [OUTPUTS, 2 * OUTPUTS])
def test_integer_weights(bits, blocks):
    book = np.arange(2**bits) - 2 ** (bits - 1)
    integers, scale, low = drawn(book, blocks), np.abs(noise(blocks, 1)) / 10, noise(blocks, 1, seed=1)
    assert_decodes(
        p.CodedWeights(type=1, buffer=dense(integers, book), alpha=scale.ravel(), quant_scale=2), integers * scale * 2
    )
    asymmetric = {"alpha": np.hstack([low, scale]).ravel(), "min": int(book[0]), "read_type": 1, "quant_scale": 1}
    coded = p.CodedWeights(type=1, buffer=dense(integers, book, wide=True), shape_int32=True, **asymmetric)
    assert_decodes(coded, low + (integers - book[0]) * scale)


def test_other_codings():
    book, scale = np.array([-90, -3, 0, 4, 77]), noise(OUTPUTS, 1)
    integers, plain = drawn(book, OUTPUTS), {"alpha": scale.ravel(), "quant_scale": 1}
    assert_decodes(p.CodedWeights(type=1, buffer=dense(integers, book), **plain), integers * scale)
    assert_decodes(p.CodedWeights(type=4, buffer=np.int8(integers).ravel(), **plain), integers * scale)
    halves = noise(OUTPUTS * INPUTS).astype(np.float16)
    assert_decodes(p.CodedWeights(type=3, buffer=halves.view(np.int8)), halves)
    half_scales = {"alpha_fp16": np.float16(scale.ravel()), "scale_storage": 1, "quant_scale": 1}
    assert_decodes(
        p.CodedWeights(type=1, buffer=dense(integers, book), **half_scales), integers * np.float32(np.float16(scale))
    )


def test_sparse_codings():
    book, scale = np.array([-90, -3, 4, 77]), noise(OUTPUTS, 1)
    integers = drawn([*book, 0, 0, 0], OUTPUTS)
    places = np.flatnonzero(integers)
    header = struct.pack("<B2HIB", 2, OUTPUTS, INPUTS, len(places), 5)
    raw = header + packed_bits(np.diff(places, prepend=0), 5) + looked_up(integers.flat[places], book)
    assert_decodes(
        p.CodedWeights(type=2, buffer=np.frombuffer(raw, np.int8), alpha=scale.ravel(), quant_scale=1), integers * scale
    )
    listed = p.CodedWeights(index=np.int32([1, 3]), alpha=np.float32([5, 6]), weight_size=4)
    assert decode_conv_weights(p.Conv(coded=listed), None).weight.tolist() == [0, 5, 0, 6]


def test_damaged_codings():
    book = np.arange(-4, 4)
    buffer = dense(drawn(book, OUTPUTS), book)
    for length in range(len(buffer)):
        with pytest.raises(BadFileError):
            decode_conv_weights(p.Conv(coded=p.CodedWeights(type=1, buffer=buffer[:length], alpha=BIAS)), None)
    with pytest.raises(BadFileError, match="3 blocks"):
        decode_conv_weights(p.Conv(coded=p.CodedWeights(type=1, buffer=buffer, alpha=BIAS[:3])), None)


def test_external_weights():
    graph, weight, book = Graph(), noise(OUTPUTS * INPUTS), np.arange(-8, 8)
    x, half, none = graph.convert(X), weight.astype(np.float16), np.zeros(0)
    integers = p.CodedWeights(type=1, quant_scale=1)
    tables = [
        p.Conv(geometry=GEOMETRY, external=graph.external(weight, BIAS)),
        p.Conv(geometry=GEOMETRY, coded=p.CodedWeights(type=3), external=graph.external(half, none, BIAS, none)),
        p.Conv(
            geometry=GEOMETRY,
            coded=integers,
            external=graph.external(dense(drawn(book, 8), book), noise(8), BIAS, none),
        ),
    ]
    blobs = [
        Blob(dims=[2, 64], external=graph.external(weight)),
        Blob(dims=[2, 64], dtype=DataType.HALF, uint8s=np.uint8([0]), external=graph.external(half)),
    ]
    graph.check(
        *(graph.op("Convolution", table, x) for table in tables),
        *(graph.binary(BinaryKind.ADD, graph.op("Const", blob), noise(64)) for blob in blobs),
        graph.op("Scale", p.Scale(channels=INPUTS, external=graph.external(weight[:32], weight[32:64])), x),
        graph.op("LayerNorm", p.LayerNorm(axes=[-1], external=graph.external(weight[:3], weight[3:6])), X),
        atol=1e-4,
    )


def test_narrow_constants():
    values = np.float32([1.5, -2, 65280])
    half = Blob(dims=[3], dtype=DataType.HALF, uint8s=np.float16(values).view(np.uint8))
    brain = Blob(dims=[3], dtype=DataType.BFLOAT16, uint8s=values.view(np.uint16)[1::2].copy().view(np.uint8))
    for blob in half, brain:
        graph = Graph()
        widened = graph.op("Cast", p.Cast(target=DataType.FLOAT), graph.op("Const", blob))
        assert np.array_equal(decode_blob(blob, None), values)
        assert np.array_equal(graph.check(graph.binary(BinaryKind.ADD, widened, np.zeros(3)))[0], values)


@pytest.mark.parametrize(
    "blob", [Blob(dims=[1], dtype=DataType.INT64, int64s=np.ones(1)), Blob(dims=[3], float32s=noise(2))]
)
def test_constants_that_the_runtime_cannot_load(blob):
    graph = Graph()
    graph.check_fault(graph.op("Const", blob), "constant")


def int8_convolution(graph, x):
    book = np.arange(-128, 128)
    coded = p.CodedWeights(
        type=1, buffer=dense(drawn(book, OUTPUTS), book), alpha=np.float32([0.002] * OUTPUTS), quant_scale=1
    )
    return graph.quantised(graph.op("Convolution", p.Conv(geometry=GEOMETRY, coded=coded, bias=BIAS), x), 0.03, -5)


POOL = p.Pool(kind=PoolKind.MAX, kernel_y=2, kernel_x=2, stride_y=1, stride_x=1)
AFTER_A_CONVOLUTION = {
    "nothing": lambda graph, y: y,
    "pooling": lambda graph, y: graph.op("Pooling", POOL, graph.op("ReLU", p.Relu(), y)),
    "sum": lambda graph, y: graph.quantised(graph.binary(BinaryKind.ADD, y, y), 0.07, 3),
    "softmax": lambda graph, y: graph.quantised(graph.op("Softmax", p.Axis(axis=1), y), 0.004, -128),
    "float op": lambda graph, y: graph.quantised(graph.unary(UnaryKind.SIN, y), 0.5),
}


@x86_only
@pytest.mark.parametrize("rest", AFTER_A_CONVOLUTION)
def test_int8_activations(rest):
    """The engines may round a tie differently, so a few values are a step apart."""
    graph = Graph()
    y = int8_convolution(graph, graph.convert(graph.quantised(graph.input(X), 0.05, 7)))
    result = graph.convert(AFTER_A_CONVOLUTION[rest](graph, y), p.Layout.NCHW)
    (ours,), (real,) = graph.run(result), graph.run_real(result)
    assert np.isclose(ours, real, atol=1e-5).mean() > 0.95
    assert np.abs(ours - real).max() < 0.08


@x86_only
@pytest.mark.parametrize("channels", [1, 5])
def test_explicit_int8(channels):
    graph, scale = Graph(), np.abs(noise(channels)) * 30
    x = np.append(noise(1, 5, 3, 2), np.full((1, 5, 3, 1), 0.5), 3)
    bytes_ = graph.op("FloatToInt8", p.Int8Param(tensor_scale=scale, float_zeros=np.float32([3])), graph.convert(x))
    graph.check(graph.op("Int8ToFloat", p.Int8Param(tensor_scale=1 / scale, zero_point=3), bytes_))


@x86_only
def test_dynamic_quantisation():
    graph = Graph()
    bytes_, scale, zero = graph.op("DynamicQuant", None, X, outputs=3)
    stored = p.Int8Param(
        weight=np.int8(noise(OUTPUTS * INPUTS) * 30), bias=np.int32(BIAS * 99), scale=BIAS, output_dtype=DataType.FLOAT
    )
    graph.check(
        graph.op("ConvInt8", p.Conv(geometry=GEOMETRY, int8=stored), graph.convert(bytes_)), scale, zero, atol=0.01
    )
