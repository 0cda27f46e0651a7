"""`--target gpu`: the file is right on the CPU, holds no op that it could avoid, and a note lists the rest."""

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.modules import module_numbers
from onnx2mnn.schema.net import graphs_of
from onnx2mnn.transforms.backend.fallbacks import VK_IMAGES, find_fallbacks
from tests.harness.child import ChildFailed
from tests.harness.gpus import KERNEL_SETS, PYTHONS, run_on_gpu
from tests.harness.onnx_runtime import try_onnxruntime
from tests.harness.runtime import run_on_runtime
from tests.support import assert_converts, assert_runs_close, convert_text, feeds_for, model_of, op_counts

UNIT = {"x": [-1, -0.9999, -0.5, -1e-4, 0, 0.3, 0.9999, 1]}
# For each model: the ops that its default file holds, its text, its runs and its weights.
AVOIDED = {
    "booleans": (
        "BITWISE_AND BITWISE_OR BITWISE_XOR",
        "(bool[3,4] a, bool[4] c) => (p, q, r, s) { p = And(a, c) q = Or(a, c) r = Xor(a, c) s = Not(a) }",
    ),
    "masks": (
        "BITWISE_AND BITWISE_XOR",
        """(uint8[4] u) => (p, q) <int32 m = {15}, int32 n = {255}> { x = Cast<to=6>(u)
            p = BitwiseAnd(x, m) q = BitwiseXor(x, n) }""",
    ),
    "shifts": (
        "LEFT_SHIFT RIGHT_SHIFT",
        """(uint8[4] u) => (y, z) <uint32[4] n = {0,1,3,5}> { x = Cast<to=12>(u)
            y = BitShift<direction="LEFT">(x, n) z = BitShift<direction="RIGHT">(x, n) }""",
    ),
    "large products": (
        "LEFT_SHIFT",
        "(int32[2] x) => (y, z) <int32 a = {2}, int32 c = {8}> { y = Mul(x, a) z = Mul(x, c) }",
        {"x": [2**27 + 1, -(2**27) - 1]},
    ),
    "angles": ("ASIN ACOS", "(float[8] x) => (y, z) { y = Asin(x) z = Acos(x) }", UNIT),
    "erf": ("ERF", "(float[N] x) => (y) { y = Erf(x) }", {"x": np.linspace(-9, 9, 999)}, {"x": [1e-4, np.inf]}),
    "groups": ("Convolution", "(float[1,4,3,5] x) => (y) { c = Conv<group=2, pads=[1,0,1,1]>(x, w) y = Relu(c) }"),
    "depthwise deconvolution": (
        "DeconvolutionDepthwise",
        "(float[2,6,3,4] x) => (y) { y = ConvTranspose<group=6, strides=[2,3], dilations=[2,1], pads=[1,0,3,1],"
        "output_padding=[1,0]>(x, d, bias) }",
    ),
    "gru": ("RNNSequenceGRU", "(float[2,2,2] x) => (y) { y = GRU<hidden_size=2>(x, g, g) }"),
    "table of bytes": (
        "GatherV2",
        "(int64[3] i) => (y) <float s = {0.5}> { q = Gather(table, i) y = DequantizeLinear(q, s) }",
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
    assert falling_back(assert_converts(f"g {text}", *runs, weights=weights, target="gpu")) <= {"Cast of bytes"}


def test_a_convolution_with_several_filters_for_each_channel_stays_one_op():
    text = "g (float[1,3,5,5] x) => (y) { y = Conv<group=3>(x, w) }"
    counts = op_counts(assert_converts(text, weights={"w": (6, 1, 3, 3)}, target="gpu"))
    assert (counts["ConvolutionDepthwise"], counts["Convolution"]) == (1, 0)


@pytest.mark.parametrize(("shape", "axis"), [("[N]", 0), ("[N,4]", 0), ("[2,1,N,2,5]", -1), ("[N,2,4]", -1)])
def test_softmax_is_spelled_out_along_any_axis(shape, axis):
    net = assert_converts(f"g (float{shape} x) => (y) {{ y = Softmax<axis={axis}>(x) }}", target="gpu")
    assert not op_counts(net)["Softmax"]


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
    text = "g (float[3,4] x) => (y, z) <int64 axis = {1}> { [find] y = NonZero(x) [sums] z = CumSum(x, axis) }"
    notes = gpu_notes(text, target="gpu")
    assert notes[0] == ("on every GPU backend, these ops fall back to the CPU: RIGHT_SHIFT, Where", ("find",))
    assert ("on Vulkan (buffers), Vulkan (images), these ops fall back to the CPU: CumSum", ("sums",)) in notes
    assert gpu_notes(text) == []


def test_the_note_covers_branches():
    text = """g (bool c, float[4] x) => (y) { y = If(c) <then_branch = t () => (p) { [inner] p = NonZero(x) },
        else_branch = e () => (q) { q = Constant<value=int64[1,1] {0}>() }> }"""
    assert "inner" in gpu_notes(text, target="gpu")[0][1]


def test_arithmetic_on_sizes_gets_no_note():
    text = "g (float[N] x) => (y) <int64[1] k = {5}> { s = Shape(x) m = BitwiseXor(s, k) y = ConstantOfShape(m) }"
    assert gpu_notes(text, target="gpu") == []


@pytest.mark.parametrize(("last", "holds"), [("y = Div(x, n)", True), ("y = Mul(s, n)", False)])
def test_samples_decide_whether_it_holds_in_half_precision(last, holds, tmp_path):
    model = model_of(f"g (float[2,768] x) => (y) {{ s = Mul(x, x) t = ReduceSum(s) n = Sqrt(t) {last} }}")
    samples = [{"x": np.random.default_rng(0).normal(0, 15, (2, 768)).astype("f4")}]
    done = onnx2mnn.convert(model, tmp_path / "m.mnn", target="gpu", inputs=samples)
    assert any("Precision_High" in note.text for note in done.notes) != holds
    assert onnx2mnn.inspect(done.path)["precision"] == ("fp16" if holds else "fp32")
    assert not any(info.quant for info in read_model(done.path).net.tensor_infos)  # a pin would do nothing


def test_an_empty_float_vector_fails_the_call_since_it_could_crash_opencl(tmp_path):
    path = convert_text("g (float[N] x) => (y) { y = Neg(x) }", tmp_path, target="gpu")
    assert run_on_runtime(path, [{"x": np.ones(1, "f4")}])[0]["y"] == -1
    with pytest.raises(ChildFailed, match="no outputs"):
        run_on_runtime(path, [{"x": np.ones(0, "f4")}])


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        *(("int32", f"{op}(a, b)") for op in ("Div", "Mod<fmod=1>", "Mod", "Max", "Less")),
        ("float", "Mod<fmod=1>(a, b)"),
    ],
)
def test_arithmetic_is_exact_at_the_ends_of_int32(dtype, body):
    ends = [-(2**31) + 1, -(2**24) - 1, -1000, -7, -1, 1, 2, 3, 2**24, 2**24 + 1, 2**31 - 1]
    a, b = (np.array(x).ravel() for x in np.meshgrid([*ends, 0], ends))
    assert_converts(f"g ({dtype}[132] a, {dtype}[132] b) => (y) {{ y = {body} }}", {"a": a, "b": b}, target="gpu")


def test_a_bit_cast_is_refused():
    result = onnx2mnn.check(model_of("g (float[2] x) => (y) { y = BitCast<to=6>(x) }", 26), target="gpu")
    assert "leave out --target gpu" in result.problems[0].remedy


def test_the_hash_of_fresh_noise_is_known_to_fall_back(tmp_path):
    path = convert_text("g (float[8] x) => (y) { y = RandomUniformLike(x) }", tmp_path, target="gpu")
    assert "RIGHT_SHIFT" in falling_back(read_model(path).net)


def assert_right_everywhere(text, *runs, folder, **tolerances):
    """The file for the target gives ONNX Runtime's values on the CPU, and on each GPU backend that is at hand."""
    model, path = model_of(f"g {text}"), convert_text(f"g {text}", folder, target="gpu")
    calls = [feeds_for(model, given, seed) for seed, given in enumerate(runs)]
    expected = try_onnxruntime(model, calls)
    assert_runs_close(run_on_runtime(path, calls), expected, "MNN runtime", **tolerances)
    for kernels in KERNEL_SETS if PYTHONS else ():
        assert_runs_close(run_on_gpu(path, calls, kernels), expected, kernels, **tolerances)


def test_remainders_of_floats_are_exact_for_any_quotient(tmp_path):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=999) * 2.0 ** rng.integers(lowest, 126, 999) for lowest in (-120, -90))
    a[:6], b[:6] = [3.4e38, -3.4028235e38, np.inf, 1, np.nan, 5], [3, 1e38, 2, np.inf, 1, 0]
    text = "(float[999] a, float[999] b) => (y) { y = Mod<fmod=1>(a, b) }"
    assert_right_everywhere(text, {"a": a, "b": b}, folder=tmp_path, rtol=0, atol=1e-37)


@pytest.mark.parametrize("attributes", ["", "<exclusive=1, reverse=1>"])
def test_running_sums_of_integers_are_exact_at_any_length(attributes, tmp_path):
    runs = [{"x": np.random.default_rng(0).integers(-(2**24), 2**25, (2, n))} for n in (3, 2, 30000, 0, 4096)]
    text = f"(int32[2,N] x) => (y) <int64 axis = {{1}}> {{ y = CumSum{attributes}(x, axis) }}"
    assert_right_everywhere(text, *runs, folder=tmp_path)


@pytest.mark.parametrize(("dtype", "reduction"), [("float", "add"), ("float", "max"), ("int32", "add")])
def test_scatters_combine_many_updates_of_one_row(dtype, reduction, tmp_path):
    text = (
        f'({dtype}[M,2] x, int64[N,1] i, {dtype}[N,2] u) => (y) {{ y = ScatterND<reduction="{reduction}">(x, i, u) }}'
    )
    assert_right_everywhere(text, {"M": 5, "N": 999}, {"M": 5, "N": 0}, {"M": 70, "N": 1}, folder=tmp_path)


@pytest.mark.parametrize(
    "source",
    [
        "v = Identity(x)",
        "s = Shape(x) v = ConstantOfShape(s)",
        "v = NonZero(x)",
        "f = Reshape(x, flat) k = Greater(f, zero) v = Compress(f, k)",
    ],
)
def test_a_branch_gets_each_call_s_values_and_may_get_none(source, tmp_path):
    text = f"""(float[N,2] x, bool c) => (y) <int64[1] flat = {{-1}}, float zero = {{0}}> {{ {source}
        y = If(c) <then_branch = t () => (p) {{ p = Neg(v) }}, else_branch = e () => (q) {{ q = Add(v, v) }}> }}"""
    assert_right_everywhere(text, *({"N": n, "c": True} for n in (2, 2, 0, 3, 3, 0, 1, 2)), folder=tmp_path)


def test_a_loop_carries_a_tensor_that_becomes_empty(tmp_path):
    text = """(float[N,1,M,1] x, int64 n) => (y) { y = Loop(n, "", x) <body = b (int64 i, bool c, float[N,1,M,1] v) =>
        (bool go, float[N,1,M,1] next) { go = Identity(c) next = Relu(v) }> }"""
    assert_right_everywhere(text, *({"N": n, "M": n, "n": 2} for n in (1, 0, 2)), folder=tmp_path)


def test_a_size_is_divided_exactly_where_a_later_module_needs_the_quotient(tmp_path):
    text = """(bool[4,N] x, int64[1] k, float step, float end, float start) => (r, y) { s = Shape(x)
        z = ConstantOfShape(s) r = Range(start, end, step) y, i = TopK<axis=0, largest=0>(z, k) }"""
    assert_right_everywhere(text, {"N": 1, "k": [4], "start": -1, "end": 0, "step": 1}, folder=tmp_path)


def test_a_row_of_infinities_has_its_first_position_as_the_greatest(tmp_path):
    rows = [[-np.inf] * 3, [-np.inf, -3.4028235e38, 0]]
    assert_right_everywhere("(float[2,3] x) => (y) { y = ArgMax<axis=1>(x) }", {"x": rows}, folder=tmp_path)


def test_a_maximum_of_integers_is_right_along_an_axis_whose_size_is_computed(tmp_path):
    text = "(int32[2,1] x, int64[2] n) => (y) <int64[1] axes = {0}> { t = Tile(x, n) y = ReduceMax(t, axes) }"
    assert_right_everywhere(text, {"n": [2, 3]}, folder=tmp_path)


def test_an_index_into_a_very_long_axis_keeps_its_last_bit(tmp_path):
    text = """(int32 n, int64[2] i) => (y) <int32 zero = {0}, int32 one = {1}> {
        x = Range(zero, n, one) y = Gather(x, i) }"""
    assert_right_everywhere(text, {"n": 2**23 + 4, "i": [2**23 + 1, -3]}, folder=tmp_path)


def test_a_product_may_have_terms_in_one_call_and_none_in_the_next(tmp_path):
    text = "(float[1,2,N] x, float[4,N,2] w) => (y) { v = MatMul(x, w) t = Neg(v) y = Less(v, t) }"
    assert_right_everywhere(text, *({"N": n} for n in (4, 0, 3)), folder=tmp_path)


def test_a_softmax_of_nothing_converts(tmp_path):
    assert_right_everywhere("(float[N,3,0] x) => (y) { y = Softmax<axis=0>(x) }", {"N": 2}, folder=tmp_path)


def test_every_module_that_reads_the_gpus_tensors_is_planned_anew(tmp_path):
    text = """g (float[2,3] x, int64[2] size, int64 n) => (y) { r = Reshape(x, size) s = Sin(r)
        y = Loop(n, "", s) <body = b (int64 i, bool c, float[?,?] v) => (bool go, float[?,?] next) {
            go = Identity(c) next = Cos(v) }> }"""
    calls = {"size": [3, 2], "n": 2}, {"size": [3, 2], "n": 3}, {"size": [1, 6], "n": 0}
    assert_converts(text, *calls, target="gpu")
    path = convert_text(text, tmp_path, target="gpu")
    for graph in graphs_of(read_model(path).net).values():
        modules = dict(zip(graph.ops, module_numbers(graph.ops)))
        arrays = {op.outputs[1] for op in graph.ops if op.type == "TensorArray"}
        planned_anew = {modules[op] for op in graph.ops if arrays.intersection(op.inputs or ())}
        (reader,) = (op for op in graph.ops if op.type == "UnaryOp" and op.main.kind.name in ("SIN", "COS"))
        assert modules[reader] in planned_anew
    feeds = feeds_for(model_of(text), calls[0], 0)
    assert onnx2mnn.verify(onnx2mnn.to_onnx(path, tmp_path / "back.onnx").path, path, inputs=feeds).ok


@pytest.mark.parametrize("name", ["Asin", "Acos"])
def test_an_arc_of_more_than_1_is_nan(name, tmp_path):
    assert_right_everywhere(
        f"(float[6] x) => (y) {{ y = {name}(x) }}", {"x": [-2, -1, 0, 1, 3, np.nan]}, folder=tmp_path
    )


def test_a_running_sum_over_a_product_of_dynamic_sizes_converts(tmp_path):
    text = """(int32[A,B,C,D] x) => (y) <int64[1] flat = {-1}, int64 axis = {0}> {
        f = Reshape(x, flat) y = CumSum(f, axis) }"""
    assert_right_everywhere(text, {"x": np.full((2, 3, 4, 5), 2**24 + 1)}, folder=tmp_path)


def test_a_scatter_into_a_tensor_whose_sizes_come_from_data_converts(tmp_path):
    text = """(float[1,2,1,1] v, int64[2] size, float[1,4,4] u) => (y) <int64[1,2] i = {0, 1}> {
        x = Resize<axes=[2,3], keep_aspect_ratio_policy="not_smaller">(v, , , size)
        y = ScatterND<reduction="min">(x, i, u) }"""
    assert_right_everywhere(text, {"size": [4, 1]}, folder=tmp_path)


@pytest.mark.parametrize(
    "ops",
    [
        "t = Mul(f, tiny) v = Log(t)",
        "t = Mul(f, tiny) v = Div(tiny, t)",
        "c = Sign(f) t = Neg(f) v = Pow(t, c)",
        "t = Sign(f) m = ArgMax(t) v = Cast<to=1>(m)",
        "v = Softmax(f)",
    ],
)
def test_floats_that_follow_from_shapes_are_guarded_where_a_later_module_reads_them(ops, tmp_path):
    text = f"""(float[N] x, int64[1] k) => (y) <float tiny = {{1e-12}}, int64 one = {{1}}> {{
        n = Size(x) r = Range(one, n, one) g = Cast<to=1>(r) f = Sqrt(g) both = Concat<axis=0>(x, f)
        top, i = TopK(both, k) s = ReduceSum(top) {ops} y = Mul(s, v) }}"""
    assert_right_everywhere(text, {"N": 61, "k": [2]}, {"N": 300, "k": [3]}, folder=tmp_path)


def test_gelu_of_a_very_negative_integer_is_zero(tmp_path):
    text = "(int32[3] x) => (y) { f = Cast<to=1>(x) y = Gelu(f) }"
    assert_right_everywhere(text, {"x": [-192, -(2**30), 1]}, folder=tmp_path)


@pytest.mark.parametrize(
    ("dtype", "making", "bytes_per_weight"),
    [
        (np.float32, "Identity(k)", 4),
        (np.float16, "Cast<to=1>(k)", 2),
        (np.int8, "DequantizeLinear(k, scale)", 1),
        (np.uint8, "DequantizeLinear(k, scale, zero)", 1),
    ],
)
def test_a_large_kernel_for_any_batch_stays_a_constant_of_its_own_width(dtype, making, bytes_per_weight, tmp_path):
    weights = {"k": np.random.default_rng(0).integers(1, 100, (64, 64, 3, 3)).astype(dtype)}
    text = (
        f"g (float[N,64,5,5] x) => (y) <float scale = {{0.5}}, uint8 zero = {{40}}> {{ w = {making} y = Conv(x, w) }}"
    )
    assert_converts(text, {"N": 1}, {"N": 3}, weights=weights, target="gpu", atol=0.02)
    path = onnx2mnn.convert(model_of(text, 21, weights), tmp_path / "m.mnn", target="gpu").path
    assert [len(op.inputs) for op in read_model(path).net.ops if op.type == "Convolution"] == [1]
    assert path.stat().st_size < (bytes_per_weight + 0.3) * 64 * 64 * 12
