"""GatherBlockQuantized in each of its forms, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import assert_converts, model_of

RNG = np.random.default_rng


def assert_gathers(data, scales, zeros=None, computed=False, **attributes):
    """With `computed`, the scales are an input of the model. Some indices are out of range, and give zeros."""
    length = data.shape[attributes["gather_axis"]]
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    kind = "float16" if scales.dtype == np.float16 else "float"
    text = f"""g (int64[2,N] at {f", {kind}{list(scales.shape)} scales" * computed}) => (y) {{
        y = com.microsoft.GatherBlockQuantized <{listed}> (data, at, scales {", zeros" * (zeros is not None)}) }}"""
    operands = {"data": data, "scales": None if computed else scales, "zeros": zeros}
    model = model_of(text, weights={name: x for name, x in operands.items() if x is not None})
    assert_converts(model, *({"at": RNG(n).integers(-length, length, (2, n)) * n, "scales": scales} for n in (2, 1)))


def blocks(shape, axis, size):
    return [-(-n // size) if i == axis % len(shape) else n for i, n in enumerate(shape)]


def steps(shape, dtype=np.float32):
    return RNG(2).uniform(0.1, 1, shape).astype(dtype)


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("shape", [(5, 32), (5, 40), (3, 2, 48), (130, 48)])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_codes_packed_in_bytes(bits, shape, with_zeros, computed):
    count = blocks(shape, -1, 16)
    data, zeros = (RNG(1).integers(256, size=blocks(s, -1, 8 // bits), dtype=np.uint8) for s in (shape, count))
    attributes = {"bits": bits, "block_size": 16, "gather_axis": 0, "quantize_axis": len(shape) - 1}
    assert_gathers(data, steps(count), zeros if with_zeros else None, computed, **attributes)


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("shape", [(19, 3, 35), (40, 3, 37)])
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 2), (0, 0), (1, 0), (-1, -1), (2, 1)])
@pytest.mark.parametrize(("dtype", "real"), [(ml_dtypes.int4, np.float32), (ml_dtypes.uint4, np.float16)])
def test_four_bit_types_on_any_axes(dtype, real, gather_axis, quantize_axis, shape, with_zeros):
    count, low = blocks(shape, quantize_axis, 16), ml_dtypes.iinfo(dtype).min
    data, zeros = (RNG(1).integers(low, low + 16, s).astype(dtype) for s in (shape, count))
    attributes = {"block_size": 16, "gather_axis": gather_axis, "quantize_axis": quantize_axis}
    assert_gathers(data, steps(count, real), zeros if with_zeros else None, **attributes)


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("rows", [5, 130])
@pytest.mark.parametrize(("block", "shared"), [(16, False), (16, True), (0, False), (0, True)])
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn])
def test_small_floats_with_scales_that_rows_may_share(dtype, block, shared, rows, computed):
    data, scales = RNG(1).normal(size=(rows, 40)).astype(dtype), steps((1 if shared else rows, 3 if block else 1))
    assert_gathers(data, scales, None, computed, block_size=block, gather_axis=0, quantize_axis=1)
