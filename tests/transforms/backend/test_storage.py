"""How weights are stored: as small as they arrive, rounded on request, outside the file, or for the int8 kernels."""

import ml_dtypes
import numpy as np
import pytest

from onnx2mnn import limits
from onnx2mnn.converter.convert import check_model, convert_model
from onnx2mnn.schema.lazy import Held
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.storage.weights import LARGE_TABLE
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.quantization.fitting import fit_codes
from tests.harness.runtime import run_on_runtime
from tests.properties.gaps import SATURATED_PRODUCTS
from tests.support import assert_converts, feeds_for, model_of, op_counts, run_onnxruntime

RNG = np.random.default_rng(0)
USES = {
    "matmul": ("[n, 96]", (96, 64), "y = MatMul(x, w)"),
    "conv": ("[1, 32, n, 5]", (24, 32, 3, 3), "y = Conv <pads=[1, 1, 1, 1]> (x, w)"),
    "groups": ("[1, 64, n, 5]", (24, 32, 3, 3), "y = Conv <group=2> (x, w)"),
    "depthwise": ("[1, 128, n, 7]", (128, 1, 7, 7), "y = Conv <group=128, pads=[3, 3, 3, 3]> (x, w)"),
    "transposed": ("[1, 32, n, 5]", (32, 16, 4, 4), "y = ConvTranspose <strides=[2, 2]> (x, w)"),
    "table": ("[2, n]", (100, 64), "i = Cast <to=7> (x) y = Gather(w, i)"),
    "tensor": ("[n, 1, 1]", (96, 64), "y = Add(x, w)"),
    "branch": (
        "[n, 96]",
        (96, 64),
        """t = ReduceSum <keepdims=0> (x) c = GreaterOrEqual(t, t) y = If(c) <
            then_branch = a () => (float[?, ?] p) { p = MatMul(x, w) },
            else_branch = b () => (float[?, ?] r) { r = Identity(w) }>""",
    ),
}


def using(use, making=""):
    shape, _, nodes = USES[use]
    return f"g (float{shape} x) => (y) {{ {making} {nodes} }}"


def bits_per_weight(net, use):
    """Less what the graph itself takes. A kernel on the model's input has a column more, against Winograd's method."""
    kernels = [op.main.geometry for op in net.ops if op.type == "Convolution"]
    widened = max((sizes.kernel_x / sizes.kernel_y for sizes in kernels), default=1)
    count = np.prod(USES[use][1]) * widened * (1 + (use == "branch"))
    return (Encoded(net).size - 1500 - 130 * len(net.ops)) * 8 / count


def codes(shape, dtype="int8"):
    info = ml_dtypes.iinfo(np.dtype(dtype))
    return RNG.integers(info.min, info.max + 1, shape).astype(dtype)


def scales(*shape):
    return RNG.uniform(0.005, 0.01, shape).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("use", USES)
def test_halves_stay_halves(use, dtype):
    weights = {"h": (RNG.normal(size=USES[use][1]) * (1 if dtype == "float16" else 1e-3)).astype(dtype)}
    net = assert_converts(using(use, "w = Cast <to=1> (h)"), weights=weights, rtol=1e-5)
    assert bits_per_weight(net, use) < 19


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_only_the_gathered_rows_of_a_large_table_of_halves_are_widened(dtype, external):
    table = np.zeros((1 << 13, LARGE_TABLE >> 13), dtype)
    bits = np.arange(1 << 16, dtype=np.uint16).reshape(-1, table.shape[1])
    every = np.where(bits & 0x7FFF > np.array(np.inf, dtype).view(np.uint16), 0x7FFF, bits)  # no NaN that signals
    table[-len(every) :] = every.view(dtype)
    text = "g (int64[1,N] i) => (y) { w = Cast <to=1> (h) y = Gather(w, i) }"
    calls = {"i": [np.arange(-len(every), 2)]}, {"N": 0}
    net = assert_converts(text, *calls, weights={"h": table}, rtol=0, atol=0, external_weights=external)
    large = [op.main.dtype.name for op in net.ops if op.type == "Const" and np.prod(op.main.dims) >= LARGE_TABLE]
    assert large == ["UINT8", "UINT8"]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8), ("uint8", 8), ("int4", 4), ("uint4", 4)])
@pytest.mark.parametrize("use", USES)
def test_codes_stay_codes(use, dtype, bits, external):
    shape, axis = USES[use][1], int(use in ("matmul", "branch", "transposed"))
    weights = {"q": codes(shape, dtype), "s": scales(shape[axis]), "z": codes(shape[axis], dtype)}
    text = using(use, f"w = DequantizeLinear <axis={axis}> (q, s, z)")
    net = assert_converts(text, {}, {"n": 4}, weights=weights, external_weights=external)
    assert bits_per_weight(net, use) < (1 if external and use != "branch" else bits + 3)


@pytest.mark.parametrize("making", ["w = Cast <to=1> (h)", "w = DequantizeLinear <axis=0> (q, s)"])
def test_factors_on_either_side_of_a_convolution_do_not_widen_its_weight(making):
    text = f"""g (float[1, 96, 3, 3] x) => (y) {{ {making}
        u = Mul(x, before) c = Conv(u, w) v = Mul(c, after) t = Add(v, after) y = Relu(t) }}"""
    weights = {"h": RNG.normal(size=(64, 96, 1, 1)).astype("f2"), "q": codes((64, 96, 1, 1)), "s": scales(64)}
    net = assert_converts(text, weights=weights | {"before": (96, 1, 1), "after": (64, 1, 1)})
    assert all(op.main.weight is None for op in net.ops if op.type == "Convolution")


@pytest.mark.parametrize(
    ("options", "bits", "error"),
    [({"fp16": True}, 16, 0.001), ({"weight_bits": 8}, 8, 0.012), ({"weight_bits": 4, "weight_block": 16}, 6, 0.2)],
)
@pytest.mark.parametrize("use", [use for use in USES if use not in ("tensor", "branch")])
def test_options_round_weights(use, options, bits, error):
    shape = USES[use][1]
    spread = 1 if use == "table" else np.sqrt(np.prod(shape[1:]) if use != "matmul" else shape[0])
    net = assert_converts(using(use), weights={"w": shape}, atol=3 * error * spread, **options)
    assert bits_per_weight(net, use) < bits + 3


@pytest.mark.parametrize("bits", [2, 3, 5, 6, 7])
@pytest.mark.parametrize("use", ["matmul", "conv", "depthwise", "table"])
def test_every_width_holds_the_weights_that_lie_on_its_grid(use, bits):
    """Each filter or row has both ends of the grid, so nothing is rounded, and a misplaced bit would show."""
    weight = RNG.integers(0, 1 << bits, USES[use][1]).astype("f4")
    rows = weight.T if use == "matmul" else weight.reshape(len(weight), -1)
    rows[:, 0], rows[:, 1] = 0, (1 << bits) - 1
    net = assert_converts(using(use), weights={"w": weight / (1 << bits) - 0.4}, weight_bits=bits)
    assert bits_per_weight(net, use) < bits + 1.5


def rounding_errors(weight, bits, **how):
    rows = weight.reshape(len(weight), -1)
    return fit_codes(Held(weight), bits, rows.shape[1], **how).read() - rows


def test_the_errors_of_a_row_cancel_on_inputs_with_a_common_mean():
    errors = rounding_errors(RNG.normal(size=(64, 240)).astype("f4"), 6)
    assert np.median(np.abs(errors.sum(1))) < 0.01 * errors.std()


def test_the_weights_of_dead_inputs_do_not_tilt_the_errors_of_the_others():
    weight = RNG.normal(size=(64, 480)).astype("f4") * (np.arange(480) >= 120)
    errors = rounding_errors(weight.astype("f4"), 8)
    assert np.sqrt(np.square(errors[:, 120:].sum(1)).mean()) < 0.5 * errors[:, 120:].std() * np.sqrt(360)


def test_the_errors_of_a_kernel_cancel_on_a_smooth_image():
    weight = RNG.normal(size=(16, 32, 3, 3)).astype("f4")
    plain, diffused = (rounding_errors(weight, 5, window=window).reshape(-1, 9).sum(1) for window in [(1, 1), (3, 3)])
    assert diffused.std() < 0.6 * plain.std()


@pytest.mark.parametrize(("length", "bits"), [(50, 3), (50, 5), (49, 2), (52, 5)])
def test_a_table_whose_rows_would_not_end_on_a_byte_gets_wider_codes(length, bits):
    weight = RNG.integers(0, 2, (100, length)).astype("f4")
    assert_converts(using("table"), weights={"w": weight}, weight_bits=bits)


@pytest.mark.parametrize(
    ("options", "noted"),
    [
        ({"weight_bits": 4}, True),
        ({"weight_bits": 2}, True),
        ({"weight_bits": 5}, False),
        ({"weight_bits": 4, "weight_block": 32}, False),
    ],
)
def test_few_bits_with_one_scale_for_a_channel_get_a_note(options, noted):
    notes = check_model(model_of(using("matmul"), weights={"w": (96, 64)}), Options(**options)).notes
    assert any("--weight-block" in note.text for note in notes) == noted


@pytest.mark.parametrize(("options", "value"), [({"fp16": True}, 7e4), ({"weight_bits": 8}, -np.inf)])
def test_a_weight_that_does_not_fit_stays_float32(options, value):
    weights = {"w": RNG.normal(size=(100, 64)).astype(np.float32)}
    weights["w"][0, 0] = value
    assert_converts(using("table"), weights=weights, rtol=0, atol=0, **options)
    notes = check_model(model_of(using("table"), weights=weights), Options(**options)).notes
    assert [note.topic for note in notes] == ["weights"]


def test_options_leave_alone_the_tables_that_rules_make():
    text = "g (float[2, 100, 1] x) => (y) { y = DFT(x) }"
    assert_converts(text, opset=17, weight_bits=4)
    assert_converts(text, opset=17, fp16=True, rtol=0, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"fp16": True}])
@pytest.mark.parametrize("use", USES)
def test_external_floats(use, options):
    weights = {"w": RNG.normal(size=USES[use][1]).astype("f2").astype("f4")}
    net = assert_converts(using(use), weights=weights, external_weights=True, **options)
    assert use == "branch" or bits_per_weight(net, use) < 1


def test_weights_move_out_of_a_file_that_would_be_too_large(tmp_path, monkeypatch):
    model = model_of(using("matmul"), weights={"w": (96, 64)})
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_FILE_BYTES", 10_000)
        pair = convert_model(model, tmp_path / "m.mnn", Options())
    assert [path.name for path in pair.files] == ["m.mnn", "m.mnn.weight"]
    assert pair.bytes == sum(path.stat().st_size for path in pair.files)
    assert [note.topic for note in pair.notes] == ["weights"]
    assert convert_model(model, tmp_path / "m.mnn", Options()).files == tuple(tmp_path.iterdir())


def qdq(middle, shape="[n, 24, h, 7]"):
    return f"""g (float{shape} x) => (y) {{ w = DequantizeLinear <axis=0> (q, s, z)
        xq = QuantizeLinear(x, xs, xz) u = DequantizeLinear(xq, xs, xz) {middle}
        yq = QuantizeLinear(v, ys, yz) y = DequantizeLinear(yq, ys, yz) }}"""


def qdq_weights(*shape, dtype="int8", centred=True):
    grids = {"xs": np.float32(0.02), "ys": np.float32(0.07)}
    grids |= {name: (codes((), dtype) // 2).astype(dtype) for name in ("xz", "yz")}
    zero = np.zeros(shape[0], "int8") if centred else codes(shape[0]) // 8
    limits = {"lo": np.float32(0), "hi": np.float32(6)}
    return {"q": codes(shape), "s": scales(shape[0]) / 4, "z": zero, "b": (shape[0],), **grids, **limits}


STEP = {"rtol": 0, "atol": 0.0701}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(("dtype", "centred"), [("int8", True), ("uint8", True), ("uint8", False)])
@pytest.mark.parametrize(
    "middle",
    [
        "v = Conv <pads=[1, 0, 2, 1]> (u, w, b)",
        "c = Conv <strides=[2, 1], dilations=[1, 2]> (u, w, b) v = Relu(c)",
        "c = Conv <pads=[1, 1, 1, 1]> (u, w, b) v = Clip(c, lo, hi)",
    ],
)
def test_a_convolution_between_grids_runs_in_int8(middle, dtype, centred, external):
    weights, runs = qdq_weights(21, 24, 3, 3, dtype=dtype, centred=centred), [{"n": 1}, {"n": 3, "h": 40}]
    net = assert_converts(qdq(middle), *runs, weights=weights, external_weights=external, **STEP)
    assert op_counts(net)["ConvInt8"] == 1


def test_the_int8_kernel_rarely_rounds_otherwise(tmp_path):
    model = model_of(qdq("v = Conv <pads=[1, 1, 1, 1]> (u, w, b)"), weights=qdq_weights(32, 24, 3, 3))
    feeds = [feeds_for(model, {"h": 60})]
    path = convert_model(model, tmp_path / "m.mnn", Options()).path
    (got,), (want,) = run_on_runtime(path, feeds), run_onnxruntime(model, feeds)
    assert (abs(got["y"] - want["y"]) > 0.035).mean() < 1e-3


def test_a_product_between_grids_runs_in_int8():
    net = assert_converts(qdq("v = Gemm <transB=1> (u, w, b)", "[n, 96]"), weights=qdq_weights(70, 96), **STEP)
    assert op_counts(net)["ConvInt8"] == 1


def test_int8_runs_across_the_cuts_of_the_module_api():
    middle = """v = Conv(u, w, b) nz = NonZero(u) f = Cast <to=1> (nz) m = ReduceMax <keepdims=0> (f)"""
    text = qdq(middle).replace("=> (y)", "=> (y, m)")
    assert op_counts(assert_converts(text, weights=qdq_weights(21, 24, 3, 3), **STEP))["ConvInt8"] == 1


def test_a_convolution_whose_floats_are_also_needed_stays_in_floats():
    text = qdq("v = Conv(u, w, b)").replace("=> (y)", "=> (y, v)")
    assert not op_counts(assert_converts(text, weights=qdq_weights(21, 24, 3, 3), **STEP))["ConvInt8"]


@pytest.mark.parametrize("external", [False, True])
def test_a_dynamically_quantised_product_runs_in_int8_at_every_size(external):
    text = """g (float[n, 130] x) => (y) {
        q, s, z = DynamicQuantizeLinear(x) m = MatMulInteger(q, w, z) y = Cast <to=1> (m) }"""
    runs = [{"n": n} for n in (1, 17, 300, 0)]
    options = {"external_weights": external, "onnxruntime_gaps": [SATURATED_PRODUCTS], "rtol": 0, "atol": 0}
    assert op_counts(assert_converts(text, *runs, weights={"w": codes((130, 37))}, **options))["ConvInt8"] == 1
