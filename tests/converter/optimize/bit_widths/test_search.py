"""`max_error` and `int8`: the files are small, and keep their budget on the runtime and on inputs that are new."""

import errno
import functools
import tempfile
import tomllib
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from onnx import numpy_helper

import onnx2mnn
from onnx2mnn.converter.io import output
from onnx2mnn.converter.optimize.bit_widths.search import BitWidthSearch
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.schema.file import read_model
from tests.converter.optimize.bit_widths.models import encoder, error_of, images, network, said, tokens, weights
from tests.harness.arm import needs_arm, run_on_arm
from tests.support import model_of, op_counts

MODELS = {"network": (network, images), "encoder": (encoder, tokens)}


@pytest.mark.parametrize("budget", [0.01, 0.1])
@pytest.mark.parametrize("name", MODELS)
def test_the_budget_holds_on_unseen_inputs_in_less_space_than_any_uniform_setting(name, budget, tmp_path):
    model, draw = MODELS[name][0](), MODELS[name][1]
    done = onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=draw(32), max_error=budget)
    assert budget / 3 < error_of(done.path, model, draw(16, seed=1)) <= budget
    assert f"within the budget of {budget}" in said(done) and "most of the squared error" in said(done)
    for bits in range(2, 9):
        uniform = onnx2mnn.convert(model, tmp_path / "u.mnn", weight_bits=bits)
        assert uniform.bytes > done.bytes or error_of(uniform.path, model, draw(16, seed=1)) > budget


@pytest.mark.parametrize(
    "options",
    [
        {"static": True},
        {"static": True, "int8": True},
        {"target": "gpu"},
        {"external_weights": True},
        {"target_version": "3.0"},
    ],
)
@pytest.mark.parametrize("name", MODELS)
def test_the_budget_combines_with_other_options(name, options, tmp_path):
    model, samples = MODELS[name][0](), MODELS[name][1](108)[::3]  # every third has the same shape
    shapes = {"x": samples[0]["x"].shape}
    done = onnx2mnn.convert(
        model, tmp_path / "m.mnn", inputs=samples[:32], max_error=0.05, input_shapes=shapes, **options
    )
    assert 0.005 < error_of(done.path, model, samples[32:]) < 0.05


def bits_by_node(plan):
    return {layer["node"]: layer["bits"] for layer in tomllib.loads(plan.read_text())["layers"]}


def test_a_layer_that_matters_less_gets_fewer_bits(tmp_path):
    onnx2mnn.convert(network(), tmp_path / "m.mnn", inputs=images(16), max_error=0.02, save_plan=tmp_path / "p.toml")
    bits = bits_by_node(tmp_path / "p.toml")
    assert bits["faint"] == 2 and bits["strong"] >= 4


def test_the_same_samples_give_the_same_bytes_and_a_repeated_one_counts_once(tmp_path):
    first = onnx2mnn.convert(network(), tmp_path / "a.mnn", inputs=images(8), max_error=0.05)
    second = onnx2mnn.convert(network(), tmp_path / "b.mnn", inputs=images(8) + images(8), max_error=0.05)
    assert first.path.read_bytes() == second.path.read_bytes()
    assert "8 samples are few" in said(second)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_error": 0.05}, "give inputs"),
        ({"int8": True}, "give inputs"),
        ({"max_error": 0.05, "inputs": images(3)}, "3 different samples are too few"),
        ({"max_error": 5, "inputs": images(4)}, "from 0.001 to 1"),
        ({"max_error": 0.05, "weight_bits": 4}, "give inputs"),
        ({"int8": True, "weight_bits": 4}, "chooses the widths"),
        ({"int8": True, "target": "gpu"}, "CPU backend"),
        ({"html": "page.html"}, "give max_error or int8"),
    ],
)
def test_requests_that_make_no_sense_leave_the_earlier_file(options, words, tmp_path):
    (tmp_path / "m.mnn").write_bytes(b"earlier")
    with pytest.raises(onnx2mnn.UsageError, match=words):
        onnx2mnn.convert(network(), tmp_path / "m.mnn", **options)
    assert (tmp_path / "m.mnn").read_bytes() == b"earlier"


def test_an_interrupt_leaves_nothing_behind(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(BitWidthSearch, "fit_to_budget", interrupt)
    with pytest.raises(KeyboardInterrupt):
        onnx2mnn.convert(network(), tmp_path / "m.mnn", inputs=images(8), max_error=0.05, save_plan=tmp_path / "p")
    assert not list(tmp_path.iterdir())


def test_memory_does_not_grow_with_the_samples(tmp_path):
    model = model_of("g (float[1, 16, 64, 64] x) => (y) { y = Conv(x, w) }", weights=weights(w=(16, 16, 1, 1)))

    def draw(count):
        for seed in range(count):
            yield {"x": np.random.default_rng(seed).random((1, 16, 64, 64), "f4")}

    peaks = []
    for count in (8, 8, 80):  # the first run imports modules
        tracemalloc.start()
        onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=functools.partial(draw, count), max_error=0.05)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 4 * 16 * 64 * 64 * 4


def test_weights_that_no_sample_reaches_stay_exact(tmp_path):
    text = """g (float[4, 64] x, bool c) => (y) { y = If(c) <
        then_branch = a () => (float[4, 64] p) { [taken] p = MatMul(x, u) },
        else_branch = b () => (float[4, 64] q) { [other] q = MatMul(x, v) }> }"""
    model, rows = model_of(text, weights=weights(u=(64, 64), v=(64, 64))), np.random.default_rng(0).random((40, 4, 64))
    taken, other = ([{"x": x.astype("f4"), "c": np.array(c)} for x in rows] for c in (True, False))
    done = onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=taken[:32], max_error=0.05)
    assert [note.nodes for note in done.notes if "no sample reaches" in note.text] == [("other",)]
    assert error_of(done.path, model, other) < 1e-5 < error_of(done.path, model, taken[32:]) < 0.05


@pytest.mark.parametrize(
    "ending", ["y = ReduceMax(h)", "m = Greater(h, zero) y = Where(m, h, mask)", "y = ArgMax <axis=1> (h)"]
)
def test_outputs_with_one_value_or_masks_or_labels_keep_the_budget(ending, tmp_path):
    text = f"g (float[8, 64] x) => (y) <float zero = {{0}}, float mask = {{-1e9}}> {{ h = MatMul(x, w) {ending} }}"
    model = model_of(text, weights=weights(w=(64, 32)))
    samples = [{"x": x} for x in np.random.default_rng(0).normal(size=(32, 8, 64)).astype("f4")]
    done = onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=samples, max_error=0.05)
    report = onnx2mnn.verify(model, done.path, inputs=samples)
    assert report.ok and [metric.limit for metric in report.metrics if metric.name == "error"] == [0.05]
    plain = onnx2mnn.convert(model, tmp_path / "plain.mnn")
    assert "Max(h)" not in ending or plain.bytes - done.bytes > 64 * 32 * 2  # less than 16 bits for a weight


def test_a_weight_that_two_layers_share_is_stored_once(tmp_path):
    text = "g (float[8, 128] x) => (y) { a = MatMul(x, w) t = Tanh(a) y = MatMul(t, w) }"
    model = model_of(text, weights=weights(w=(128, 128)))
    samples = [{"x": x} for x in np.random.default_rng(0).normal(size=(48, 8, 128)).astype("f4")]
    done = onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=samples[:32], max_error=0.05)
    assert done.bytes < 128 * 128 * 1.3 and error_of(done.path, model, samples[32:]) < 0.05


@pytest.mark.parametrize("run", [None, pytest.param(run_on_arm, marks=needs_arm)], ids=["x86", "arm"])
@pytest.mark.parametrize("budget", [None, 0.04])
def test_int8_kernels(budget, run, tmp_path):
    done = onnx2mnn.convert(network(), tmp_path / "m.mnn", inputs=images(32), int8=True, max_error=budget)
    assert op_counts(read_model(done.path).net)["ConvInt8"] >= 2 and "layers run in int8" in said(done)
    assert error_of(done.path, network(), images(8, seed=1), *filter(None, [run])) < (budget or 0.06)


def test_a_layer_that_int8_would_break_stays_float(tmp_path):
    """The second product reads only the channels that the first makes a thousand times smaller than the others."""
    given = weights(u=(64, 64), v=(64, 64), w=(64, 256), z=(256, 64))
    given["u"][:, :32] *= 1000
    given["v"][:32] = 0
    text = """g (float[8, 64] x) => (y) { [wide] a = MatMul(x, u) r = Relu(a) [picky] b = MatMul(r, v)
        c = MatMul(x, w) t = Relu(c) d = MatMul(t, z) y = Add(b, d) }"""
    model, plan = model_of(text, weights=given), tmp_path / "p.toml"
    samples = [{"x": x} for x in np.random.default_rng(0).normal(size=(48, 8, 64)).astype("f4")]
    done = onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=samples[:32], int8=True, save_plan=plan)
    floats = [layer["node"] for layer in tomllib.loads(plan.read_text())["layers"] if not layer.get("int8")]
    assert floats == ["wide", "picky"] and error_of(done.path, model, samples[32:]) < 0.05


@pytest.mark.parametrize(("stride", "count"), [(1, 0), (2, 1)])
def test_a_layer_that_winograds_method_makes_faster_than_int8_stays_float(stride, count, tmp_path):
    text = f"g (float[1,32,24,24] x) => (y) {{ y = Conv<strides=[{stride},{stride}], pads=[1,1,1,1]>(x, w) }}"
    samples = [{"x": x} for x in np.random.default_rng(0).normal(size=(8, 1, 32, 24, 24)).astype("f4")]
    done = onnx2mnn.convert(
        model_of(text, weights=weights(w=(32, 32, 3, 3))), tmp_path / "m.mnn", inputs=samples, int8=True
    )
    assert op_counts(read_model(done.path).net)["ConvInt8"] == count


@needs_arm
@pytest.mark.parametrize("int8", [False, True])
def test_the_budget_holds_in_half_precision_on_arm(int8, tmp_path):
    """The first layer's results do not fit half precision, so its rounded weights are rescaled."""
    model = network()
    large = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    model = network(wa=large["wa"] * 2.0**16, wd=large["wd"] * 2.0**-16)
    options = {"inputs": images(16), "max_error": 0.05, "int8": int8, "target": "arm-fp16"}
    done = onnx2mnn.convert(model, tmp_path / "m.mnn", **options)
    assert "Precision_High" not in said(done) and done.bytes < 40_000
    assert error_of(done.path, model, images(4, seed=1), functools.partial(run_on_arm, precision="fp16")) < 0.05


def test_a_budget_that_half_precision_alone_breaks_asks_for_float32(tmp_path):
    text = "g (float[1,16,8,n] x) => (y) <float far = {30}> { a = Conv(x, w) s = Add(a, far) y = Elu(s) }"
    model = model_of(text, weights=weights(w=(32, 16, 1, 1)))  # no pin keeps an Elu in float32
    done = onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=images(8), max_error=0.001, target="arm-fp16")
    assert "Precision_High" in said(done) and onnx2mnn.inspect(done.path)["precision"] == "fp32"
    assert error_of(done.path, model, images(4, seed=1)) < 0.001


def chain(layers):
    steps = " ".join(f"m{k} = MatMul(x{k}, w{k}) t{k} = Tanh(m{k}) x{k + 1} = Add(x{k}, t{k})" for k in range(layers))
    shapes = {f"w{k}": (32, 32) for k in range(layers)}
    return model_of(f"g (float[8, 32] x0) => (y) {{ {steps} y = Identity(x{layers}) }}", weights=weights(**shapes))


def rows(count, seed=0):
    return [{"x0": x} for x in np.random.default_rng(seed).normal(size=(count, 8, 32)).astype("f4")]


def test_the_number_of_runs_does_not_grow_with_the_layers(tmp_path):
    counts = []
    for layers in 3, 30:
        with mock.patch.object(MnnExecutor, "_start_call", autospec=True, side_effect=MnnExecutor._start_call) as call:
            onnx2mnn.convert(chain(layers), tmp_path / "m.mnn", inputs=rows(16), max_error=0.05)
        counts.append(call.call_count)
    assert counts[1] < 2 * counts[0]


def test_a_layer_behind_a_jump_is_found_though_no_gradient_shows_it(tmp_path):
    text = """g (float[8, 32] x0) => (y) <float faint = {0.01}> {
        [chooser] c = MatMul(x0, wc) i = ArgMax<axis=1, keepdims=0>(c) picked = Gather(table, i)
        weak = Mul(c, faint) [plain] p = MatMul(x0, wp) s = Add(p, weak) y = Add(s, picked) }"""
    model = model_of(text, weights=weights(wc=(32, 32), wp=(32, 32), table=(32, 32)))
    onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=rows(48), max_error=0.03, save_plan=tmp_path / "p.toml")
    bits = {row["node"]: row["bits"] for row in tomllib.loads((tmp_path / "p.toml").read_text())["layers"]}
    assert bits["chooser"] > bits["plain"]  # though its gradient is a hundredth of the other's


def test_samples_that_give_nan_are_named_and_left_out(tmp_path):
    samples = rows(32)
    samples[2]["x0"][0, 0] = np.nan
    done = onnx2mnn.convert(chain(2), tmp_path / "m.mnn", inputs=samples, max_error=0.05)
    assert "NaN or infinity on 1 sample: run 3" in said(done) and error_of(done.path, chain(2), rows(8, 1)) <= 0.05
    for sample in samples:
        sample["x0"][1, 1] = np.inf
    with pytest.raises(onnx2mnn.UsageError, match=r"on 32 samples: run 1, run 2, run 3 and 29 more, .* too few"):
        onnx2mnn.convert(chain(2), tmp_path / "m.mnn", inputs=samples, max_error=0.05)


def test_int8_keeps_a_budget_when_an_outlier_spoils_its_grids(tmp_path):
    samples = rows(32)
    samples[0]["x0"][0, 5] = -9999
    done = onnx2mnn.convert(chain(2), tmp_path / "m.mnn", inputs=samples, int8=True)
    assert error_of(done.path, chain(2), rows(8, 1)) <= 0.05
    assert "within the budget of 0.05" in said(done) and "--int8 gains nothing" in said(done)


def test_a_page_that_cannot_be_written_leaves_the_earlier_model(tmp_path):
    (tmp_path / "m.mnn").write_bytes(b"earlier")
    write = output._write_aside

    def fail_on_the_page(scratch, chunks, replaces):
        if replaces.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(scratch, chunks, replaces)

    files = {"save_plan": tmp_path / "p.toml", "html": tmp_path / "z.html"}
    with (
        mock.patch.object(output, "_write_aside", fail_on_the_page),
        pytest.raises(onnx2mnn.OutputError, match="space"),
    ):
        onnx2mnn.convert(chain(1), tmp_path / "m.mnn", inputs=rows(8), max_error=0.05, **files)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_a_full_scratch_disk_is_named(tmp_path):
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("pickle.dump", side_effect=full), pytest.raises(onnx2mnn.OutputError, match="set TMPDIR"):
        onnx2mnn.convert(chain(1), tmp_path / "m.mnn", inputs=rows(8), max_error=0.05)
