"""Quantised operators against ONNX Runtime. Scales are powers of two or far from ties, so codes are exact."""

import numpy as np
from hypothesis import given

from tests.properties import gaps
from tests.properties.nodes import MICROSOFT, SEEDS, Chance, assert_node_converts


def codes(c, shape, dtype):
    info = np.iinfo(dtype)
    return np.asarray(c.rng.integers(max(info.min, -(2**20)), min(info.max, 2**20) + 1, shape), dtype)


def scales(c, shape=()):
    return np.asarray(2.0 ** c.rng.integers(-6, 0, shape), np.float32)


def granularity(c, rank):
    """The attributes, and a function from the shape of the tensor to that of its scale."""
    axis, block = c.between(-rank, rank - 1), c.between(1, 4)
    kind = c.pick("tensor", "axis", "block") if rank > 1 else "tensor"
    if kind == "block":
        blocked = lambda shape: [-(-n // block) if i == axis % rank else n for i, n in enumerate(shape)]  # noqa: E731
        return {"axis": axis, "block_size": block}, blocked
    return {"axis": axis}, lambda shape: [shape[axis]] if kind == "axis" else []


@given(SEEDS)
def test_quantize(seed):
    c = Chance(seed)
    rank, dtype = c.between(1, 4), c.pick("uint8", "int8", "uint16", "int16")
    (attributes, sized), shifted = granularity(c, rank), c.pick(True, True, False)
    spread = 300 if "8" in dtype else 70000

    def operands():
        shape = c.shape(rank, 1)
        x = np.rint(c.floats(*shape) * spread) / 16
        return x, scales(c, sized(shape)), codes(c, sized(shape), dtype) if shifted else None

    assert_node_converts(c, "QuantizeLinear", operands, opset=c.pick(21, 23), **attributes)


@given(SEEDS)
def test_dequantize(seed):
    c = Chance(seed)
    rank, dtype = c.between(1, 4), c.pick("uint8", "int8", "uint16", "int16", "int32")
    (attributes, sized), shifted = granularity(c, rank), dtype != "int32" and c.pick(True, False)

    def operands():
        shape = c.shape(rank)
        return codes(c, shape, dtype), c.floats(*sized(shape)), codes(c, sized(shape), dtype) if shifted else None

    assert_node_converts(c, "DequantizeLinear", operands, opset=c.pick(21, 23), **attributes)


@given(SEEDS)
def test_dynamic_quantize(seed):
    c = Chance(seed)
    rank, (gain, shift) = c.between(0, 4), c.pick((1, 0), (1, 5), (1, -5), (0, 0))
    assert_node_converts(c, "DynamicQuantizeLinear", lambda: [c.floats(*c.shape(rank)) * gain + shift], 3)


def matrices(c, left, right):
    batch, batched, long = c.shape(c.rank, 1, 3), c.batched, c.long
    inner, columns = c.size("k", 1, 9) + long, c.size("n", 1, 5) + 2 * (long > 0)
    rows = c.size("m", 1)
    return codes(c, [*batch, rows, inner], left), codes(c, [*batch * batched, inner, columns], right)


def product_chance(seed):
    c = Chance(seed)
    c.rank, c.batched, c.long = c.between(0, 2), c.pick(0, 0, 1), c.pick(0, 0, 250, 1500)
    return c, c.pick("uint8", "int8"), c.pick(False, True) and not c.batched


@given(SEEDS)
def test_matmul_integer(seed):
    c, dtype, by_column = product_chance(seed)

    def operands():
        x, w = matrices(c, dtype, dtype)
        return x, w, codes(c, (), dtype), codes(c, w.shape[-1:] if by_column else (), dtype)

    assert_node_converts(c, "MatMulInteger", operands, gaps=[gaps.SATURATED_PRODUCTS])


@given(SEEDS)
def test_qlinear_matmul(seed):
    c, dtype, by_column = product_chance(seed)

    def operands():
        x, w = matrices(c, dtype, dtype)
        shape = w.shape[-1:] if by_column else ()
        y_scale = scales(c) * np.float32(37.3)
        return x, scales(c), codes(c, (), dtype), w, scales(c, shape), codes(c, shape, dtype), y_scale, x.flat[0]

    assert_node_converts(c, "QLinearMatMul", operands, gaps=[gaps.SATURATED_PRODUCTS])


@given(SEEDS)
def test_integer_convolutions(seed):
    c = Chance(seed)
    rank, group, dtype = c.pick(1, 2, 2, 3), c.between(1, 3), c.pick("uint8", "int8")
    depth, filters, kernel = c.pick(1, 2, 17, 70), group * c.pick(1, 2, 17), [c.between(1, 3)] * rank
    w, each = codes(c, [filters, depth, *kernel], dtype), c.pick((), (filters,))
    w_zero, w_scale, bias = codes(c, each, dtype), scales(c, each), codes(c, [filters], "int32") // 64
    name = c.pick("ConvInteger", "QLinearConv")

    def operands():
        x, zero = codes(c, [c.size("n", 1, 2), group * depth, *c.shape(rank, 3, 9 - rank)], dtype), codes(c, (), dtype)
        if name == "ConvInteger":
            return x, w, zero, w_zero
        return x, scales(c), zero, w, w_scale, w_zero, scales(c) * np.float32(37.3), zero, bias

    pads, strides = [c.between(0, 1) for _ in range(2 * rank)], [c.pick(1, 1, 2)] * rank
    known = [gaps.ZERO_POINTS_BY_FILTER, gaps.SATURATED_PRODUCTS]
    assert_node_converts(c, name, operands, gaps=known, group=group, pads=pads, strides=strides)


@given(SEEDS)
def test_matmul_n_bits(seed):
    c = Chance(seed)
    bits, block, inner, columns = c.pick(2, 4, 4, 8), c.pick(16, 32), c.pick(16, 40, 64, 96), c.pick(1, 7, 80)
    count = -(-inner // block)
    w, scale = codes(c, [columns, count, block * bits // 8], "uint8"), c.floats(columns, count)
    zero = c.pick(None, codes(c, [columns, -(-count * bits // 8)], "uint8"), *[c.floats(columns, count)] * (bits == 4))
    bias, rank = c.pick(None, c.floats(columns)), c.between(1, 2)
    attributes = {"K": inner, "N": columns, "bits": bits, "block_size": block}

    def operands():
        return c.floats(*c.shape(rank, 1), inner), w, scale, zero, None, bias

    assert_node_converts(c, "MatMulNBits", operands, domain=MICROSOFT, **attributes)


@given(SEEDS)
def test_gather_block_quantized(seed):
    c = Chance(seed)
    bits, block, rows, count, rank = c.pick(4, 8), c.pick(16, 32), c.pick(3, 300), c.between(1, 3), c.between(0, 2)
    table, scale = codes(c, [rows, count * block * bits // 8], "uint8"), c.floats(rows, count)
    zero = c.pick(None, codes(c, [rows, -(-count * bits // 8)], "uint8"))

    def operands():
        return table, c.indices(c.shape(rank, 1), rows), scale, zero

    assert_node_converts(c, "GatherBlockQuantized", operands, domain=MICROSOFT, bits=bits, block_size=block)


@given(SEEDS)
def test_products_that_give_floats(seed):
    c, _, by_column = product_chance(seed)
    c.batched, name = 0, c.pick("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm")
    c.rank, flip = c.rank * (name != "QGemm"), c.pick(0, 1)

    def operands():
        x, w = matrices(c, "uint8", "uint8")
        shape = w.shape[-1:] if by_column else ()
        scale, zero, bias = scales(c, shape), codes(c, shape, "uint8"), c.floats(w.shape[1])
        if name == "QGemm":
            return x, scales(c), x.flat[0], w.T if flip else w, scale, zero, (bias * 1e4).astype("int32")
        if name == "DynamicQuantizeMatMul":
            return c.floats(*x.shape), w, scale, zero, bias
        return x, w, scales(c), scale, x.flat[0], zero, bias

    attributes = {"transB": flip, "alpha": 0.5} if name == "QGemm" else {}
    assert_node_converts(c, name, operands, domain=MICROSOFT, **attributes)


@given(SEEDS)
def test_pack_and_unpack(seed):
    c = Chance(seed)
    rank, (radix, size), unpacks = c.between(1, 3), c.pick((3, 5), (5, 3), (200, 4), (2, 1)), c.pick(False, True)
    axis, bits = c.between(-rank, rank - 1), c.pick(None, c.between(1, 8))
    attributes = {"bits": bits} if bits else {"radix": radix, "group_size": size}

    def operands():
        shape = c.shape(rank, high=9)
        if not unpacks:
            return [c.rng.integers(0, 2**bits if bits else radix, shape).astype("uint8")]
        count = shape[axis]
        shape[axis] = -(-count * (bits or 1) // 8)
        return codes(c, shape, "uint8"), np.int64(count)

    attributes = {"bits": bits or 1} if unpacks else attributes
    assert_node_converts(c, "Unpack" if unpacks else "Pack", operands, opset=29, axis=axis, **attributes)
