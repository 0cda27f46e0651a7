"""The faster forms of a convolution give the plain one's values, for any geometry."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import onnx2mnn
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.modules import module_numbers
from onnx2mnn.transforms.backend.kernels import folding, toom_cook
from tests.harness.gpus import KERNEL_SETS, needs_gpus, run_on_gpu
from tests.harness.runtime import run_on_runtime
from tests.support import assert_converts, assert_runs_close, convert_text, model_of, op_counts

PADS = st.integers(0, 4)


def force(module, choice):
    """Make a guard build one of its forms, whatever that costs."""

    def build(b, y, plain_cost, forms):
        forms = list(forms)
        return forms[choice % len(forms)].build()

    return mock.patch.object(module, "build_cheapest", side_effect=build)


def weights_of(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32) for name, shape in shapes.items()}


@example(-1, 3, 3, 2, 1, 1, True)  # the last form is the depthwise one
@given(st.integers(0, 8), st.integers(1, 3), st.integers(2, 9), st.integers(1, 4), PADS, PADS, st.booleans())
def test_a_folded_width(choice, height, width, stride, left, right, is_dynamic):
    pads = f"pads=[{height // 2},{min(left, width - 1)},0,{min(right, max(width - 1 - left, 0))}]"
    size, conv = "W" if is_dynamic else "23", f"c = Conv<strides=[1,{stride}], {pads}>(p, w, bias)"
    text = f"g (float[N,3,5,{size}] x) => (y) {{ p = Neg(x) {conv} y = Relu(c) }}"
    with force(folding, choice) as building:
        calls = [{"N": 2, "W": 23}, {"N": 1, "W": 9}, {"N": 0, "W": 40}]
        assert_converts(text, *calls, weights=weights_of(w=(2, 3, height, width), bias=(2,)))
    assert building.called


@pytest.mark.parametrize("choice", range(0, 8, 2))  # for each width of a block, the form in pieces comes first
def test_a_wide_filter_of_three_rows_in_pieces(choice):
    body = "a = Conv(x, mix) t = Tanh(a) c = Conv<pads=[1,13,1,13]>(t, w, bias) r = Relu(c) y = Conv(r, mix)"
    weights = weights_of(mix=(3, 3, 1, 1), w=(3, 3, 3, 27), bias=(3,))
    with force(folding, choice):
        calls = {"N": 2, "H": 7, "W": 61}, {"N": 1, "H": 1, "W": 1}, {"N": 0, "H": 3, "W": 30}
        net = assert_converts(f"g (float[N,3,H,W] x) => (y) {{ {body} }}", *calls, weights=weights)
    assert [op.main.geometry.kernel_x for op in net.ops if op.type == "Convolution"] == [1, 3, 1]


@pytest.mark.parametrize("column", [0, 30, 60])
def test_a_nan_in_any_column_shows_through_the_pieces(column, tmp_path):
    body = "a = Conv(x, mix) l = Log(a) t = Tanh(l) c = Conv<pads=[1,13,1,13]>(t, w) r = Relu(c) y = Conv(r, mix)"
    weights = weights_of(w=(3, 3, 3, 27)) | {"mix": np.full((3, 3, 1, 1), 0.3, np.float32)}
    with force(folding, 2):
        path = convert_text(f"g (float[2,3,7,61] x) => (y) {{ {body} }}", tmp_path, weights=weights)
    x = np.ones((2, 3, 7, 61), np.float32)
    x[1, :, 4, column] = -1
    (got,) = run_on_runtime(path, [{"x": x}])
    net = read_model(path).net
    assert 3 in [op.main.geometry.kernel_x for op in net.ops if op.type == "Convolution"]
    assert sum(op.type == "Reduction" and "checks" in op.name for op in net.ops) == 2  # none for each piece
    assert np.isnan(got["y"]).all((1, 2, 3)).tolist() == np.isnan(got["y"]).any((1, 2, 3)).tolist() == [False, True]


@pytest.mark.parametrize(("inner", "layers"), [(8, 2), (2, 3)])
def test_two_linear_layers_become_one_if_that_is_smaller(inner, layers):
    body = "a = Conv(x, mix) t = Tanh(a) m = Conv(t, first, shift) c = Conv(m, second, bias) y = Relu(c)"
    weights = weights_of(mix=(8, 8, 1, 1), first=(inner, 8, 1, 1), shift=(inner,), second=(24, inner, 1, 1), bias=(24,))
    net = assert_converts(f"g (float[N,8,5,W] x) => (y) {{ {body} }}", {"N": 2, "W": 3}, weights=weights)
    assert op_counts(net)["Convolution"] == layers


@example(-1, 11, 5, 5, False, 3)  # the last form cuts the filter into pieces
@given(st.integers(0, 5), st.integers(2, 11), PADS, PADS, st.booleans(), st.integers(1, 3))
def test_toom_cook(choice, taps, before, after, is_upright, step):
    shape, kernel, pads = (
        "N,4,1,L",
        (5, 4, 1, taps),
        [0, min(before, taps - 1), 0, min(after, max(taps - 1 - before, 0))],
    )
    if is_upright:
        shape, kernel, pads = "N,4,L,1", (5, 4, taps, 1), [*pads[1:], 0]
    conv = f"c = Conv<pads={pads}, dilations={[step, 1] if is_upright else [1, step]}>(t, w, bias)"
    body = f"a = Conv(x, first) t = Tanh(a) {conv} r = Relu(c) y = Conv(r, last)"
    weights = weights_of(first=(4, 4, 1, 1), w=kernel, bias=(5,), last=(3, 5, 1, 1))
    with force(toom_cook, choice) as building, mock.patch.object(folding, "may_change_weights", return_value=False):
        text = f"g (float[{shape}] x) => (y) {{ {body} }}"
        assert_converts(text, {"N": 2, "L": 44}, {"N": 1, "L": (taps - 1) * step + 1}, weights=weights)
    assert building.called


@pytest.mark.parametrize("channels", ["1", "C"])
def test_a_nan_spoils_only_its_own_sample(channels, tmp_path):
    x = np.ones((3, 1, 4000), np.float32)
    x[1, 0, 7] = np.nan
    text = f"g (float[N,{channels},4000] x) => (y) {{ y = Conv(x, w) }}"
    path = convert_text(text, tmp_path, weights=weights_of(w=(1, 1, 64)))
    (got,) = run_on_runtime(path, [{"x": x}])
    assert np.isnan(got["y"]).all((1, 2)).tolist() == np.isnan(got["y"]).any((1, 2)).tolist() == [False, True, False]


@pytest.mark.parametrize(("options", "grows"), [({}, True), ({"weight_bits": 8}, False), ({"fp16": True}, False)])
def test_no_form_enlarges_a_file_that_is_to_be_small(tmp_path, options, grows):
    model = model_of("g (float[1,1,40000] x) => (y) { y = Conv(x, w) }", weights=weights_of(w=(1, 1, 256)))
    assert (onnx2mnn.convert(model, tmp_path / "m.mnn", **options).bytes > 10_000) == grows


def test_a_weight_file_holds_a_shared_weight_once(tmp_path):
    text = """g (float[N,64] x, int64[2] i, bool c) => (y, e) { e = Gather(w, i)
        y = If <then_branch = t () => (a) { a = Gemm<transB=1>(x, w) },
                else_branch = f () => (b) { n = Neg(x) b = Gemm<transB=1>(n, w) }> (c) }"""
    weights = weights_of(w=(2000, 64))
    assert_converts(text, {"c": True}, {"c": False}, weights=weights, external_weights=True)
    done = onnx2mnn.convert(model_of(text, weights=weights), tmp_path / "m.mnn", optimize_for="startup")
    assert done.files[1].stat().st_size < 1.1 * weights["w"].nbytes


def test_half_precision_gets_the_runtimes_gelu_and_a_pinned_silu(tmp_path):
    body = "a = Conv(x, w) g = Gelu(a) c = Conv(g, w) s = Sigmoid(c) m = Mul(c, s) y = Conv(m, w)"
    model = model_of(f"g (float[1,16,20,20] x) => (y) {{ {body} }}", weights=weights_of(w=(16, 16, 1, 1)))
    net = read_model(path := onnx2mnn.convert(model, tmp_path / "m.mnn", target="arm-fp16").path).net
    (silu,) = (op for op in net.ops if op.type == "UnaryOp" and op.main.kind.name == "SILU")
    assert op_counts(net)["GELU_STANDARD"] == 1 and [info.index for info in net.tensor_infos] == list(silu.outputs)
    assert onnx2mnn.verify(model, path).ok and onnx2mnn.verify(model, path, precision="fp16", runs=1).ok


@pytest.mark.parametrize(("order", "copies"), [("0,1,3,2", 0), ("0,2,3,1", 1)])
def test_a_product_reads_a_cache_of_keys_transposed(order, copies):
    text = f"g (float[N,2,S,2] q, float[N,2,2,2] k) => (y) {{ t = Transpose<perm=[{order}]>(k) y = MatMul(q, t) }}"
    net = assert_converts(text, {"S": 1}, {"S": 5}, {"S": 1, "N": 1})
    assert op_counts(net)["Permute"] == copies


@pytest.mark.parametrize(
    "activation", ["g = Gelu(x)", 'g = Gelu<approximate="tanh">(x)', "s = Sigmoid(x) g = Mul(x, s)"]
)
@pytest.mark.parametrize("pooling", ["y = GlobalMaxPool(g)", "t = Flatten<axis=2>(g) y = ReduceMax(t, last)"])
def test_the_maximum_of_an_activation_may_come_from_the_least_operand(activation, pooling):
    x = np.linspace(-1, 0, 20, dtype=np.float32).reshape(4, 5) * [[[[1]], [[3]], [[-2]]]] - [[[[0.01]], [[1]], [[1]]]]
    text = f"g (float[N,3,4,5] x) => (y) <int64[1] last = {{-1}}> {{ {activation} {pooling} }}"
    counts = op_counts(assert_converts(text, {"x": x}))
    assert not counts["Pooling"]


def test_the_added_weights_go_to_the_layer_that_gains_most(tmp_path):
    text = """g (float[1,192,2000] x) => (y) <float[3] scales = {1, 1, 8}> {
        a = Conv(x, mix) r = Relu(a) [short] s = Conv(r, first) u = Resize(s, , scales)
        [long] l = Conv(u, second) t = Relu(l) y = Conv(t, mix) }"""
    weights = weights_of(mix=(192, 192, 1), first=(192, 192, 11)) | {"second": np.full((192, 192, 11), 0.001, "f4")}
    net = read_model(convert_text(text, tmp_path, weights=weights)).net
    assert {op.name for op in net.ops if op.type == "ConvolutionDepthwise"} == {"long"}


def test_a_length_that_comes_from_data_is_measured():
    text = """g (float[1,4,1] v, int64[1] n) => (y) <int64[2] rest = {1, 4}> { size = Concat<axis=0>(rest, n)
        x = Expand(v, size) a = Conv(x, mix) t = Tanh(a) c = Conv<dilations=[2]>(t, w) r = Relu(c) y = Conv(r, mix) }"""
    with force(toom_cook, -1) as building, mock.patch.object(folding, "may_change_weights", return_value=False):
        net = assert_converts(text, {"n": [30]}, {"n": [13]}, weights=weights_of(mix=(4, 4, 1), w=(4, 4, 7)))
    assert building.called and max(module_numbers(net.ops)) == 2


@pytest.mark.parametrize("size", [(1, 1 << 22), (1 << 21, 1), (2047, 2049), (1, 1), (5, 65)])
def test_the_mean_of_an_image_of_any_shape_does_not_drift(size, tmp_path):
    path = convert_text("g (float[N,2,H,W] x) => (y) { y = GlobalAveragePool(x) }", tmp_path)
    (got,) = run_on_runtime(path, [{"x": np.full((1, 2, *size), 0.7, np.float32)}])
    np.testing.assert_allclose(got["y"], np.full((1, 2, 1, 1), 0.7), 1e-4)


@pytest.mark.parametrize(("change", "copies"), [(0, 1), (0.5, 2)])
def test_a_file_for_startup_holds_a_table_and_its_transposed_twin_once(change, copies, tmp_path):
    text = "g (int64[N,T] ids) => (y) { e = Gather(table, ids) t = Tanh(e) m = MatMul(t, head) y = Add(m, bias) }"
    weights = weights_of(table=(20001, 64), bias=(20001,))
    weights["head"] = weights["table"].T.copy()
    weights["head"][-1, -1] += change
    calls = {"ids": [[3, 20000, 7]]}, {"ids": [[5]]}, {"ids": np.zeros((2, 0), int)}, {"ids": [[1, 2], [3, 4]]}
    assert_converts(text, *calls, weights=weights, optimize_for="startup")
    done = onnx2mnn.convert(model_of(text, weights=weights), tmp_path / "m.mnn", optimize_for="startup")
    assert round(done.bytes / weights["table"].nbytes) == copies


@needs_gpus
@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("declared", ["N,6,H,W", "2,6,41,70"])
def test_a_long_mean_for_no_target_is_right_on_a_gpu(declared, kernels, tmp_path):
    text = f"g (float[{declared}] x) => (y) {{ y = GlobalAveragePool(x) }}"
    sizes = [(2, 6, 41, 70), *[(1, 6, 3, 5), (3, 6, 1, 1), (1, 6, 90, 200)] * ("H" in declared)]
    calls = [{"x": np.random.default_rng(0).random(size, np.float32)} for size in sizes]
    expected = [{"y": feeds["x"].mean((2, 3), keepdims=True)} for feeds in calls]
    assert_runs_close(run_on_gpu(convert_text(text, tmp_path), calls, kernels), expected, kernels)
