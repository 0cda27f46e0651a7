"""Casts to narrow floats, bit patterns, and the quantised operators that the property-based tests do not draw."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

from tests.properties.gaps import OPSET_29
from tests.support import assert_converts, assert_refused

RNG = np.random.default_rng(0)
NARROW = [
    "BFLOAT16",
    "FLOAT8E4M3FN",
    "FLOAT8E4M3FNUZ",
    "FLOAT8E5M2",
    "FLOAT8E5M2FNUZ",
    "FLOAT4E2M1",
    "FLOAT6E2M3",
    "FLOAT6E3M2",
]
EXACT = {"rtol": 0, "atol": 0}


def code_of(name):
    return TensorProto.DataType.Value(name)


def every_value(name):
    dtype = helper.tensor_dtype_to_np_dtype(code_of(name))
    with np.errstate(invalid="ignore"):
        return np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32)


def around_the_ties(name):
    values = every_value(name)
    values = np.unique(values[np.isfinite(values)]).astype(np.float64)
    values = np.append(values, 2 * values[-1] - values[-2])
    with np.errstate(over="ignore"):
        ties = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
        return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])


def random_bytes(*shape, dtype=np.uint8):
    return RNG.integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", NARROW)
def test_a_cast_to_a_narrow_float_rounds_every_tie_to_even(name, saturate):
    x = np.append(around_the_ties(name), [np.inf, -np.inf, 3e38, -1e9] + [np.nan] * ("8" in name or "16" in name))
    cast = f"Cast <to={code_of(name)}, saturate={saturate}>"
    text = f"g (float[n] x) => (float[n] y) {{ t = {cast} (x) y = Cast <to=1> (t) }}"
    why = "It cannot cast to floats of under 8 bits." if name.startswith(("FLOAT4", "FLOAT6")) else ""
    if not saturate and name == "BFLOAT16":
        why = "It takes saturate=0 only for 8-bit floats."
    if not saturate and name in ("FLOAT8E4M3FN", "FLOAT8E5M2"):
        why = "Without saturation, it disagrees on which values past the largest become NaN."
    assert_converts(text, {"x": x}, opset=28, onnxruntime_fails=why, **EXACT)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_a_cast_to_powers_of_two(mode, saturate):
    x = np.append(np.outer(2.0 ** np.arange(-126, 127), [1, 1.01, 1.49, 1.5, 1.99]), [np.nan, np.inf, 0])
    cast = f'Cast <to={code_of("FLOAT8E8M0")}, saturate={saturate}, round_mode="{mode}">'
    text = f"g (float[n] x) => (float[n] y) {{ t = {cast} (x) y = Cast <to=1> (t) }}"
    assert_converts(text, {"x": x}, opset=28, **EXACT)


def test_a_constant_that_is_cast_to_float16_is_rounded():
    text = "g (float[2] x) => (float[2] y) { h = Cast <to=10> (c) f = Cast <to=1> (h) y = Add(x, f) }"
    assert_converts(text, {"x": [0, 0]}, weights={"c": np.float32([0.1, 2049])}, **EXACT)


@pytest.mark.parametrize("name", ["FLOAT16", *NARROW[:6], "FLOAT8E8M0"])
def test_bit_patterns_of_narrow_floats(name):
    values = every_value(name)
    word = code_of({16: "UINT4", 256: "UINT8", 65536: "UINT16"}[len(values)])
    text = f"""g (int32[n] x) => (float[n] f, int32[n] y) {{
        w = Cast <to={word}> (x) t = BitCast <to={code_of(name)}> (w) f = Cast <to=1> (t)
        v = BitCast <to={word}> (t) y = Cast <to=6> (v) }}"""
    why = "Its BitCast takes no float of 8 bits or fewer." if "16" not in name else ""
    assert_converts(text, {"x": np.flatnonzero(~np.isnan(values))}, opset=26, onnxruntime_fails=why, **EXACT)


def test_bit_patterns_of_float32_at_any_size():
    text = "g (int32[n, 2] x) => (int32[n, 2] y) { f = BitCast <to=1> (x) y = BitCast <to=6> (f) }"
    runs = [{"x": RNG.integers(-(2**31), 2**31, (n, 2))} for n in (500, 1, 0)]
    assert_converts(text, *runs, opset=26)
    assert_refused("g (double[2] x) => (int64[2] y) { y = BitCast <to=7> (x) }", "64-bit", opset=26)


@pytest.mark.parametrize("name", ["INT2", "UINT2", "INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT4E2M1"])
def test_quantising_to_types_below_a_byte_and_to_floats(name):
    text = f"""g (float[3, 80] x) => (float[3, 80] y) {{ z = Cast <to={code_of(name)}> (zero)
        q = QuantizeLinear <axis=0> (x, s, z) y = DequantizeLinear <axis=0> (q, s, z) }}"""
    weights = {"s": np.float32([0.25, 0.5, 0.001]), "zero": np.float32([0, 1, 1] if "INT" in name else [0, 0, 0])}
    x = np.tile(np.arange(-40, 40) / 8, (3, 1))
    why = "It cannot cast to 4-bit floats." if name == "FLOAT4E2M1" else ""
    assert_converts(text, {"x": x}, weights=weights, opset=25, onnxruntime_fails=why, **EXACT)


def test_the_precision_of_the_division_is_kept():
    text = "g (float[400] x) => (int16[400] y) { y = QuantizeLinear <precision=10, output_dtype=5> (x, s) }"
    assert_converts(text, weights={"s": np.float32(1e-4)}, opset=23)


def test_a_round_trip_through_codes_takes_halves_to_even():
    text = "g (float[1200] x) => (float[1200] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    weights = {"s": np.float32(0.3), "z": np.uint8(7)}
    assert_converts(text, {"x": np.arange(-600, 600, dtype=np.float32) * np.float32(0.15)}, weights=weights, **EXACT)


def test_integer_sums_stay_exact_past_the_reach_of_floats():
    x, w = np.full((2, 3000), 255), np.full((3000, 20), 253, np.uint8)
    text = "g (uint8[2, 3000] x) => (int32[2, 20] y) { y = MatMulInteger(x, w) }"
    assert_converts(text, {"x": x}, weights={"w": w})
    text = "g (uint8[1, 300, 16, 16] x) => (int32[1, 32, 14, 14] y) { y = ConvInteger(x, w) }"
    assert_converts(text, {"x": random_bytes(1, 300, 16, 16) | 129}, weights={"w": random_bytes(32, 300, 3, 3) | 129})


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_gguf_blocks(name):
    length, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
    data = random_bytes(160 * size) & 0x3B | 0x10 * (name != "gguf:mxfp4")  # every scale is finite
    node = f'y = DequantizePacked <format="{name}", shape=[80, {2 * length}]> (x)'
    options = {"opset": 29, "onnxruntime_fails": OPSET_29.why}
    assert_converts(f"g () => (float[?, ?] y) {{ {node} }}", weights={"x": data}, **options)
    computed = f"g (uint8[{data.size}] x) => (float[?, ?] y) {{ {node} }}"
    if length == 32:
        assert_converts(computed, {"x": data}, **options)
    else:
        assert_refused(computed, "must be a constant", opset=29)


def test_words_that_may_not_fit_int32_are_refused():
    text = "g (uint8[{}] x) => (uint32[?] y) {{ y = Pack <bits=5, output_type=12> (x) }}"
    assert_converts(text.format(6), opset=29, onnxruntime_fails=OPSET_29.why)
    assert_refused(text.format(7), "int32", opset=29)


@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(x, s, z, x, t, z, t, z)",
        "QLinearMul(x, s, z, x, t, z, t, z)",
        "QLinearSigmoid(x, s, z, u, z)",
        "QLinearLeakyRelu <alpha=0.3> (x, s, z, t, z)",
        "QLinearSoftmax <opset=13, axis=1> (x, s, z, u, o)",
        "QLinearSoftmax <opset=11, axis=2> (x, s, z, u, o)",
        "QLinearConcat <axis=1> (t, z, x, s, z, x, t, o)",
        "QLinearGlobalAveragePool <channels_last=1> (x, s, z, t, z)",
        "QLinearAveragePool <kernel_shape=[2, 2], pads=[1, 0, 0, 1], count_include_pad=1> (x, s, z, t, z)",
    ],
)
def test_qlinear_operators(node):
    text = f"g (uint8[2, 3, 4, 5] x) => (uint8[?, ?, ?, ?] y) {{ y = com.microsoft.{node} }}"
    scales = {"s": np.float32(0.0213), "t": np.float32(0.0371), "u": np.float32(1 / 256)}
    x = np.random.default_rng(1).integers(0, 256, (2, 3, 4, 5))
    assert_converts(text, {"x": x}, weights={**scales, "z": np.uint8(100), "o": np.uint8(0)})


def test_quantised_attention():
    text = """g (uint8[2, n, 16] x, int32[2] m) => (float[2, n, 16] y) {
        y = com.microsoft.QAttention <num_heads=2> (x, w, b, s, t, m, z, z) }"""
    weights = {"w": random_bytes(16, 48), "b": (48,), "s": np.float32(0.01), "t": np.float32(0.003), "z": np.uint8(128)}
    assert_converts(text, {"x": random_bytes(2, 5, 16), "m": [5, 3]}, weights=weights)


@pytest.mark.parametrize("shape", [(2,), (2, 16)])
def test_dynamically_quantised_lstm(shape):
    text = """g (float[n, 2, 6] x) => (float[n, 2, 2, 4] y) {
        y = com.microsoft.DynamicQuantizeLSTM <hidden_size=4, direction="bidirectional">
            (x, w, r, b, , , , , s, z, s, z) }"""
    rng = np.random.default_rng(2)
    weights = {name: rng.integers(0, 256, (2, size, 16)).astype(np.uint8) for name, size in (("w", 6), ("r", 4))}
    weights |= {"b": (2, 32), "s": rng.uniform(0.002, 0.004, shape).astype(np.float32), "z": np.full(shape, 128, "u1")}
    assert_converts(text, weights=weights)


@pytest.mark.parametrize(
    "node",
    [
        "DequantizeLinear <axis=0> (x, s)",
        "DequantizeLinear <axis=5> (x, s)",
        "DequantizeLinear <block_size=2> (x, s)",
        "DequantizeLinear <block_size=-1> (x, s)",
        "com.microsoft.MatMulNBits <K=64, N=3, block_size=32> (s, x, s)",
        "com.microsoft.MatMulNBits(s, x, s)",
        "com.microsoft.QLinearAdd(x, s)",
        "com.microsoft.QLinearConcat(s, x, x, s)",
    ],
)
def test_invalid_nodes_are_refused(node):
    assert_refused(f"g (uint8[3, 4] x) => (float[?, ?] y) {{ y = {node} }}", weights={"s": (4,)})
