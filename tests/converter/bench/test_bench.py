"""`onnx2mnn bench` on the real engines. No test depends on how long anything takes."""

import importlib.util
import json
import platform
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.bench import contenders
from onnx2mnn.converter.cli import main
from tests.harness import peer
from tests.harness.arm import ARM_PYTHON, needs_arm
from tests.support import model_of

LAYERS = """g (float[N,4,H,W] x) => (y) {
    [conv] c = Conv(x, w) [gate] s = Sigmoid(c) [turn] t = Transpose<perm=[0,1,3,2]>(s) [product] y = MatMul(t, s) }"""
BRANCH = """g (float[2] x, bool c) => (y) {
    y = If(c) <then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (q) { q = Abs(x) }> }"""
KEYS = """format onnx2mnn model engine cpu threads precision backend input_shapes load_ms first_call_ms latency_ms
    p10_ms p90_ms calls ratio peak_memory_bytes idle_memory_bytes op_types nodes notes others"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(text=LAYERS, name="model", **options):
    onnx.save(model_of(text, weights={"w": (8, 4, 3, 3)} if "w)" in text else {}), f"{name}.onnx")
    return onnx2mnn.convert(f"{name}.onnx", **options).path


def bench(*models, **options):
    return onnx2mnn.bench(*models, seconds=0, **options)


def test_the_json(capsys):
    converted()
    assert main(["bench", "model.mnn", "--json", "--seconds", "0", "--threads", "2", "--input-shape=x=1,4,9,7"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report) == KEYS.split()
    assert (report["format"], report["threads"], report["ratio"]) == (1, 2, 1) and report["calls"] >= 5
    assert report["input_shapes"] == {"x": [1, 4, 9, 7]}
    assert 0 < report["p10_ms"] <= report["latency_ms"] <= report["p90_ms"]
    assert 10 << 20 < report["idle_memory_bytes"] <= report["peak_memory_bytes"]
    nodes = {row["node"]: row for row in report["nodes"]}
    assert set(nodes) == {"conv", "gate", "turn", "product", "(checks of the inputs)"}
    assert nodes["turn"]["copy_ms"] > 0 and "MatMul" in nodes["product"]["ops"]
    assert sum(row["ms"] for row in nodes.values()) == pytest.approx(sum(row["ms"] for row in report["op_types"]))


@pytest.mark.skipif(not peer.INSTALLED, reason="this MNN comes without its converter")
def test_several_files_get_the_same_inputs_and_ratios():
    fixed = converted(name="fixed", input_shapes={"x": [2, 4, 6, 5]}, external_weights=True)
    assert peer.convert(Path("fixed.onnx"), Path("theirs.mnn").resolve())
    first = bench("fixed.onnx", fixed, "theirs.mnn")
    results = [first, *first.others]
    assert [result.engine.name for result in results] == ["onnxruntime", "mnn", "mnn"]
    assert all(result.input_shapes == {"x": [2, 4, 6, 5]} for result in results)
    assert [result.ratio for result in results] == pytest.approx([r.latency_ms / first.latency_ms for r in results])
    assert [bool(result.nodes) for result in results] == [False, True, True]
    assert "ONNX Runtime" in first.notes[0] and not results[1].notes and "another converter" in results[2].notes[0]


def test_files_of_different_sizes_are_not_compared():
    files = [converted(name=f"m{n}", input_shapes={"x": [n, 4, 6, 5]}) for n in (1, 2)]
    with pytest.raises(onnx2mnn.UsageError, match=r"input 'x' is \[2, 4, 6, 5\] in m2.mnn"):
        bench(*files)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BRANCH, "control flow"),
        ("g (float[8] x) => (y) { r = Relu(x) y = NonZero(r) }", "depends on data"),
        ("g (int64[1] lengths, float[1] x) => (y) { e = Expand(x, lengths) y = Sin(e) }", "depends on data"),
    ],
)
def test_it_says_when_there_is_no_time_by_node(text, cause, capsys):
    assert main(["bench", str(converted(text)), "--seconds", "0"]) == 0
    printed = capsys.readouterr().out
    assert "no time by node" in printed and cause in printed and "median ms" in printed


def test_inputs_of_every_type():
    text = """g (int64[N] a, bool[N] b, uint8[N] c, int8[N] d, float16[N] e, double f, float[M] g) => (y, z) {
        p = Cast<to=1>(a) q = Cast<to=1>(b) r = Cast<to=1>(c) s = Cast<to=1>(d) t = Cast<to=1>(e) u = Cast<to=1>(f)
        [sum] y = Sum(p, q, r, s, t, u) z = Neg(g) }"""
    result = bench(converted(text), "model.onnx", input_shapes={"g": [0]})
    assert "sum" in [row.node for row in result.nodes] and result.input_shapes["f"] == []


def test_a_sample_may_leave_out_the_seed():
    file = converted("g (float[N] x) => (y) { r = RandomNormalLike(x) y = Add(x, r) }", random="seed-input")
    np.savez("data.npz", x=np.zeros(7, np.float32))
    assert bench(file, "model.onnx", inputs="data.npz").input_shapes == {"x": [7], "seed": [1]}


def test_other_sizes_are_tried_until_the_model_runs():
    text = "g (float[1,length] x) => (y) <int64[2] s = {-1, 32}> { r = Reshape(x, s) y = Sin(r) }"
    assert bench(converted(text)).input_shapes == {"x": [1, 32]}
    with pytest.raises(onnx2mnn.CannotVerifyError, match=r"model.mnn does not run: .*--input-shape"):
        bench("model.mnn", input_shapes={"x": [1, 33]})


def test_names_stay_text(capsys):
    model = model_of("g (float[4] x) => (y) { y = Sin(x) }")
    model.graph.node[0].name = "<script>\x1b[2J&"
    assert main(["bench", str(onnx2mnn.convert(model, "a.mnn").path), "--seconds", "0", "--html", "time.html"]) == 0
    page = Path("time.html").read_text("utf-8")
    assert page.count("<script>") == 1 and page.count("&lt;script&gt;") == 2 and "<svg" in page
    assert "\x1b" not in capsys.readouterr().out + page


def test_external_weights_are_suggested_for_a_large_file(monkeypatch):
    monkeypatch.setattr(contenders, "_WORTH_EXTERNAL_BYTES", 100)
    result = bench(converted(), converted(name="apart", external_weights=True))
    assert "--external-weights" in result.notes[0] and not result.others[0].notes


def test_in_another_python():
    result = bench(converted(external_weights=True), mnn_python=[sys.executable])
    assert result.nodes and result.cpu.startswith(platform.machine())


@needs_arm
def test_in_half_precision_on_arm():
    result = bench(converted(), mnn_python=[ARM_PYTHON], precision="fp16", input_shapes={"x": [1, 4, 6, 6]})
    assert result.precision == "fp16" and result.cpu.startswith("aarch64") and result.nodes


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="other CPUs may have half precision")
def test_half_precision_is_not_simulated():
    with pytest.raises(onnx2mnn.CannotVerifyError, match="no half precision on this CPU"):
        bench(converted(), precision="fp16")


def test_without_the_runtime_it_says_what_to_install(monkeypatch, capsys):
    converted()
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "MNN" else real(name, *rest))
    assert main(["bench", "model.mnn"]) == 3
    assert "pip install MNN" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("", 2, "Missing argument"),
        ("absent.mnn", 2, "does not exist"),
        ("cut.mnn", 1, "cannot read cut.mnn"),
        ("apart.mnn", 1, "apart.mnn.weight is missing"),
        ("model.mnn --threads 0", 2, "threads must be"),
        ("model.mnn --seconds nan", 2, "seconds must be"),
        ("model.mnn --input-shape z=1", 2, "no input named 'z'"),
        ("model.mnn --html model.mnn", 2, "model.mnn"),
        ("model.onnx --mnn-python python3", 2, "only .mnn files"),
    ],
)
def test_bad_usage(line, status, words, capsys):
    whole = converted().read_bytes()
    Path("cut.mnn").write_bytes(whole[: len(whole) // 2])
    converted(name="apart", external_weights=True)
    Path("apart.mnn.weight").unlink()
    assert main(["bench", *line.split()]) == status
    assert words in capsys.readouterr().err and Path("model.mnn").read_bytes() == whole
