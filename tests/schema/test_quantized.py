"""Codes keep their values through every rearrangement, and through the file's encodings."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2mnn.schema import encode, lazy
from onnx2mnn.schema.decode import decode_conv_weights
from onnx2mnn.schema.lazy import Held, Lazy
from onnx2mnn.schema.params import Conv
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.quantization.fitting import fit_codes


def random_codes(rng):
    shape = [int(rng.choice([1, 2, 3, 4, 6, 8, 12])) for _ in range(rng.integers(1, 5))]
    block = [int(rng.integers(1, size + 2)) for size in shape]
    counts = [-(-size // step) for size, step in zip(shape, block)]
    bits, low = [(4, 0), (4, -8), (8, 0), (8, -128)][rng.integers(4)]
    codes = rng.integers(low, low + 2**bits, shape).astype(np.int8 if low else np.uint8)
    scale, zero = rng.normal(size=counts).astype(np.float32), rng.integers(low, low + 2**bits, counts)
    zero = zero if rng.random() < 0.5 else np.full([1] * len(shape), low + 2 ** (bits - 1))
    places = np.ix_(*(np.arange(size) // step for size, step in zip(shape, block)))
    values = (codes - np.broadcast_to(zero, counts)[places]) * scale[places]
    return Quantized.in_blocks(Held(codes), Held(scale), Held(zero), bits, low, block), values


def random_shape(rng, size):
    shape = []
    for _ in range(rng.integers(0, 4)):
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return rng.permutation([*shape, size]).tolist()


def rearranged(rng, codes, values):
    axis = int(rng.integers(values.ndim))
    match rng.integers(6):
        case 0:
            shape = random_shape(rng, values.size)
            return codes.reshape(shape), values.reshape(shape)
        case 1:
            perm = rng.permutation(values.ndim).tolist()
            return codes.transpose(perm), values.transpose(perm)
        case 2:
            start, stop = sorted(rng.choice(values.shape[axis] + 1, 2, replace=False).tolist())
            return codes.sliced(axis, start, stop), lazy.cut(values, axis, start, stop)
        case 4:
            positions = rng.integers(0, values.shape[axis], 3)
            return codes.taken(axis, positions), values.take(positions, axis)
        case 3:
            return Quantized.joined([codes, codes], axis), np.concatenate([values, values], axis)
    factor = rng.normal(size=[size if at == axis else 1 for at, size in enumerate(values.shape)]).astype(np.float32)
    return codes.times(Held(factor)), values * factor


def decoded(codes):
    return decode_conv_weights(Conv(coded=encode.coded_integers(codes.in_rows())), None).weight.reshape(codes.shape)


@given(st.integers(0, 2**32))
def test_rearranged_codes_read_and_encode_as_the_array_does(seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        codes, values = random_codes(rng)
        for _ in range(4):
            codes, values = rearranged(rng, codes, values)
            axis = int(rng.integers(values.ndim))
            start = int(rng.integers(values.shape[axis]))
            np.testing.assert_allclose(codes.read(), values, rtol=1e-5)
            np.testing.assert_allclose(codes.part(axis, start, start + 1), values.take([start], axis), rtol=1e-5)
        np.testing.assert_allclose(decoded(codes), values, rtol=1e-5, atol=1e-4 * np.abs(codes.scale.read()).max())


def test_a_scale_for_each_column_survives_becoming_a_kernel():
    codes, scale = Held(np.zeros((64, 48), np.int8)), Held(np.ones((1, 48), np.float32))
    matrix = Quantized.in_blocks(codes, scale, Held(np.zeros((1, 1))), 8, -128, [64, 1])
    assert matrix.transpose([1, 0]).reshape([48, 64, 1, 1]).scale.shape == (48, 1, 1, 1)


@pytest.mark.parametrize(("bits", "block", "gain"), [(4, 32, 0.96), (4, 1024, 0.85), (8, 32, 0.98), (8, 1024, 1)])
def test_fitted_scales_beat_the_range_of_each_block(bits, block, gain):
    weight = np.random.default_rng(0).laplace(size=(64, 1024)).astype(np.float32)
    blocks = weight.reshape(-1, block)
    low, step = blocks.min(1, keepdims=True), np.ptp(blocks, 1, keepdims=True) / (2**bits - 1)
    plain = np.rint((blocks - low) / step) * step + low - blocks
    error = decoded(fit_codes(Held(weight), bits, block)) - weight
    assert np.linalg.norm(error) < gain * np.linalg.norm(plain)


@pytest.mark.parametrize("bits", [4, 8])
def test_fitting_keeps_constant_tiny_and_huge_blocks(bits):
    ramp = np.linspace(-1, 1, 16)
    weight = np.array([ramp * 0, ramp * 0 + 3, ramp * 1e-30, ramp * 1e29, ramp * 1e-3 + 1000], np.float32)
    error = np.abs(decoded(fit_codes(Held(weight), bits, 16)) - weight).max(1)
    assert (error <= 0.01 * np.abs(weight).max(1)).all()


class Watched(Lazy):
    """Records the most that is read at once."""

    def __init__(self, shape, reads):
        super().__init__(shape, np.float32, "watched")
        self.reads = reads

    def reshape(self, shape):
        return Watched(shape, self.reads)

    def part(self, axis, start, stop):
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        self.reads.append(math.prod(shape))
        return np.random.default_rng(0).random(shape, np.float32)


def test_quantising_reads_nothing_early_and_then_a_window_at_a_time():
    reads = []
    table = encode.coded_integers(fit_codes(Watched((4096, 1024), reads), 4, 32))
    assert not reads
    assert sum(window.size for window in table.buffer.windows()) == table.buffer.size
    assert max(reads) * 4 <= lazy.WINDOW_BYTES
