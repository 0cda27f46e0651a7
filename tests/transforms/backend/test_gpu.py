"""`--target gpu`: the file is right on the CPU, holds no op that it could avoid, and a note lists the rest."""

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.schema.file import read_model
from onnx2mnn.transforms.backend.fallbacks import VK_IMAGES, find_fallbacks
from tests.support import assert_converts, convert_text, model_of, op_counts

INTEGERS = {"x": [-(2**31), -70000, -257, -1, 0, 255, 70000, 2**31 - 1]}
UNIT = {"x": [-1, -0.9999, -0.5, -1e-4, 0, 0.3, 0.9999, 1]}
# For each model: the ops that its default file holds, its text, its runs and its weights.
AVOIDED = {
    "booleans": (
        "BITWISE_AND BITWISE_OR BITWISE_XOR",
        "(bool[N,4] a, bool[4] c) => (p, q, r, s) { p = And(a, c) q = Or(a, c) r = Xor(a, c) s = Not(a) }",
    ),
    "wrapping": ("BITWISE_AND", "(int32[8] x) => (y, z) { y = Cast<to=5>(x) z = Cast<to=4>(x) }", INTEGERS),
    "masks": (
        "BITWISE_AND BITWISE_XOR",
        "(int32[8] x) => (p, q, r) <int32 m = {15}, int32 n = {-16}>"
        "{ p = BitwiseAnd(x, m) q = BitwiseAnd(n, x) r = BitwiseNot(x) }",
        INTEGERS,
    ),
    "shifts": (
        "LEFT_SHIFT RIGHT_SHIFT",
        '(uint32[4] x) => (y, z) <uint32[4] n = {0,1,3,5}> { y = BitShift<direction="LEFT">(x, n)'
        'z = BitShift<direction="RIGHT">(x, n) }',
        {"x": [7, 2**29 + 1, 2**27 + 3, 1000]},
    ),
    "large products": (
        "LEFT_SHIFT",
        "(int32[2] x) => (y, z) <int32 a = {2}, int32 c = {8}> { y = Mul(x, a) z = Mul(x, c) }",
        {"x": [2**27 + 1, -(2**27) - 1]},
    ),
    "range": ("RIGHT_SHIFT", "(int64 n) => (y) <int64 a = {0}, int64 s = {1}> { y = Range(a, n, s) }", {"n": 5}),
    "angles": ("ASIN ACOS", "(float[8] x) => (y, z) { y = Asin(x) z = Acos(x) }", UNIT),
    "erf": ("ERF", "(float[N] x) => (y) { y = Erf(x) }", {"x": np.linspace(-9, 9, 999)}, {"x": [1e-4, np.inf]}),
    "groups": ("Convolution", "(float[1,4,H,5] x) => (y) { c = Conv<group=2, pads=[1,0,1,1]>(x, w) y = Relu(c) }"),
    "depthwise deconvolution": (
        "DeconvolutionDepthwise",
        "(float[N,6,H,4] x) => (y) { y = ConvTranspose<group=6, strides=[2,3], dilations=[2,1], pads=[1,0,3,1],"
        "output_padding=[1,0]>(x, d, bias) }",
        {"H": 3},
        {"H": 1, "N": 1},
    ),
    "gru": ("RNNSequenceGRU", "(float[T,2,2] x) => (y) { y = GRU<hidden_size=2>(x, g, g) }", {"T": 4}, {"T": 1}),
    "table of bytes": (
        "GatherV2",
        "(int64[N] i) => (y) <float s = {0.5}> { q = Gather(table, i) y = DequantizeLinear(q, s) }",
    ),
}
WEIGHTS = {
    "w": (6, 2, 3, 3),
    "d": (6, 1, 3, 2),
    "bias": (6,),
    "g": (1, 6, 2),
    "table": np.arange(512).reshape(8, 64).astype(np.uint8),
}


def falling_back(net):
    """The kinds of op that some backend lacks, other than Vulkan on images, which lacks all integer arithmetic."""
    return {kind for _, kind, lacking in find_fallbacks(net) if lacking != (VK_IMAGES,)}


@pytest.mark.parametrize("name", AVOIDED)
def test_an_op_that_a_gpu_lacks_is_avoided(name):
    kinds, text, *runs = AVOIDED[name]
    weights = {key: x for key, x in WEIGHTS.items() if f"{key}," in text or f" {key})" in text}
    default = assert_converts(f"g {text}", *runs, weights=weights)
    assert {kind.split()[0] for kind in falling_back(default)} >= set(kinds.split())
    assert not falling_back(assert_converts(f"g {text}", *runs, weights=weights, target="gpu"))


def test_a_convolution_with_several_filters_for_each_channel_stays_one_op():
    text = "g (float[1,3,5,5] x) => (y) { y = Conv<group=3>(x, w) }"
    counts = op_counts(assert_converts(text, weights={"w": (6, 1, 3, 3)}, target="gpu"))
    assert (counts["ConvolutionDepthwise"], counts["Convolution"]) == (1, 0)


@pytest.mark.parametrize(("shape", "axis"), [("[N]", 0), ("[N,4]", 0), ("[2,1,N,2,5]", -1), ("[N,2,4]", -1)])
def test_softmax_runs_along_an_axis_that_opencl_has(shape, axis):
    net = assert_converts(f"g (float{shape} x) => (y) {{ y = Softmax<axis={axis}>(x) }}", target="gpu")
    assert [op.main.axis in (1, 2, 3) for op in net.ops if op.type == "Softmax"] == [True]


def test_a_quantised_convolution_runs_in_floats():
    text = """g (float[1,16,4,4] x) => (y) <float s = {0.125}, float t = {16}, int8 z = {0}> {
        a = QuantizeLinear(x, s, z) p = DequantizeLinear(a, s, z) k = DequantizeLinear(w, s, z) c = Conv(p, k)
        q = QuantizeLinear(c, t, z) y = DequantizeLinear(q, t, z) }"""
    weights = {"w": np.random.default_rng(0).integers(-99, 99, (16, 16, 1, 1), np.int8)}
    assert "ConvInt8" in falling_back(assert_converts(text, weights=weights, atol=16))
    assert not falling_back(assert_converts(text, weights=weights, target="gpu"))


def gpu_notes(text, **options):
    return [(n.text, n.nodes) for n in onnx2mnn.check(model_of(text), **options).notes if n.topic == "gpu"]


def test_a_note_lists_what_still_falls_back_and_where():
    text = "g (float[N,4] x) => (y, z) { [find] y = NonZero(x) [best] z = ArgMax<axis=1>(x) }"
    notes = gpu_notes(text, target="gpu")
    assert notes[0] == ("on every GPU backend, these ops fall back to the CPU: Where", ("find",))
    assert ("on OpenCL (images), these ops fall back to the CPU: ArgMax", ("best",)) in notes
    assert gpu_notes(text) == []


def test_the_note_covers_branches():
    text = """g (bool c, float[4] x) => (y) { y = If(c) <then_branch = t () => (p) { [inner] p = NonZero(x) },
        else_branch = e () => (q) { q = Constant<value=int64[1,1] {0}>() }> }"""
    assert gpu_notes(text, target="gpu")[0][1] == ("inner",)


def test_arithmetic_on_sizes_gets_no_note():
    text = "g (float[N] x) => (y) <int64[1] k = {5}> { s = Shape(x) m = BitwiseXor(s, k) y = ConstantOfShape(m) }"
    assert gpu_notes(text, target="gpu") == []


def test_the_need_for_float32_is_still_noted():
    notes = onnx2mnn.check(model_of("g (float[4] x) => (y) { t = Tanh(x) y = Round(t) }"), target="gpu").notes
    assert "fp32-only" in [note.topic for note in notes]


def test_the_hash_of_fresh_noise_is_known_to_fall_back(tmp_path):
    path = convert_text("g (float[8] x) => (y) { y = RandomUniformLike(x) }", tmp_path, target="gpu")
    assert "RIGHT_SHIFT" in falling_back(read_model(path).net)
