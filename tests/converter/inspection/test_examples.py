"""What `inspect` says about running a file, and the programs that it prints."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from onnx2mnn.schema.enums import Layout
from tests.converter.verify.models import as_foreign, converted, rewrite, stack
from tests.support import model_of

TYPES = """g (float16[n,3] h, int64[n,2] i, bool b, uint8[2] u, int8[2] s, float[0,2] e) => (hy, iy, by, uy, sy, ey) {
    hy = Neg(h) iy = Neg(i) by = Not(b) uy = Add(u, u) sy = Neg(s) ey = Neg(e) }"""
TYPES_PRINT = ["hy [1, 3]", "iy [1, 2]", "by []", "uy [2]", "sy [2]", "ey [0, 2]"]
BRANCH = """g (bool c, float[2] x) => (y) {
    y = If <then_branch = t () => (a) { a = Abs(x) }, else_branch = e () => (b) { b = Neg(x) }> (c) }"""
HOSTILE = "\"');\\\n\x1b[2J${path}{0} %s ??/ 模型 */ \\"


def program(capsys, path, language):
    assert main(["inspect", str(path), "--example", language]) == 0
    text = capsys.readouterr().out
    assert text.isascii() and "\x1b" not in text
    return text


def printed_by(*command):
    lines = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.splitlines()
    return [line for line in lines if line and not line.startswith(("The device supports", "CPU Group"))]


def run_python(capsys, path):
    (script := path.with_name("run.py")).write_text(program(capsys, path, "python"))
    return printed_by(sys.executable, script)


def run_cpp(capsys, path):
    """The wheel holds the whole C++ library. It needs Python's symbols, so the program is loaded into a Python."""
    import _mnncengine

    (source := path.with_name("main.cpp")).write_text(program(capsys, path, "cpp"))
    flags = [
        "-std=c++11",
        "-D_GLIBCXX_USE_CXX11_ABI=0",
        "-shared",
        "-fPIC",
        "-isystem",
        os.environ["ONNX2MNN_MNN_INCLUDE"],
    ]
    built = source.with_suffix(".so")
    subprocess.run(["c++", *flags, "-Wall", "-Werror", source, _mnncengine.__file__, "-o", built], check=True)
    return printed_by(sys.executable, "-c", "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).main())", built)


needs_headers = pytest.mark.skipif(
    "ONNX2MNN_MNN_INCLUDE" not in os.environ, reason="ONNX2MNN_MNN_INCLUDE does not name MNN's headers"
)
in_both_languages = pytest.mark.parametrize("run", [run_python, pytest.param(run_cpp, marks=needs_headers)])


def unquoted(lines):
    return [line.replace("'", "") for line in lines]


@in_both_languages
def test_every_type_of_input(tmp_path, capsys, run):
    assert unquoted(run(capsys, converted(tmp_path, TYPES)[1])) == TYPES_PRINT


@in_both_languages
def test_control_flow_and_a_weight_file(tmp_path, capsys, run):
    assert unquoted(run(capsys, converted(tmp_path, BRANCH)[1])) == ["y [2]"]
    assert unquoted(run(capsys, converted(tmp_path, *stack(1), external_weights=True)[1])) == ["x1 [1, 16, 6, 6]"]


@in_both_languages
def test_a_static_file(tmp_path, capsys, run):
    text = "g (float[n,3] x, int64[2] i, float unused) => (y, j) { y = Transpose(x) j = Neg(i) }"
    _, path = converted(tmp_path, text, static=True, input_shapes={"x": [2, 3]})
    assert "Session" in program(capsys, path, "cpp") and unquoted(run(capsys, path)) == ["y [3, 2]", "j [2]"]


@in_both_languages
def test_names_stay_text(tmp_path, capsys, run):
    model = model_of("g (float[n,2] x) => (y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = HOSTILE + "in"
    model.graph.output[0].name = model.graph.node[0].output[0] = HOSTILE
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch" + HOSTILE
    (line,) = run(capsys, onnx2mnn.convert(model, tmp_path / "it's {a} $model.mnn").path)
    assert line.endswith(" [1, 2]") and r"\n\x1b[2J${path}{0} %s ??/" in line


@in_both_languages
@pytest.mark.parametrize("layout", [Layout.NC4HW4, Layout.NHWC])
def test_another_converters_layouts(tmp_path, capsys, run, layout):
    def change(net):
        as_foreign(net)
        net.ops[0].main.layout = layout

    rewrite(path := converted(tmp_path, "g (float[1,3,4,5] x) => (y) { y = Neg(x) }")[1], change)
    facts = onnx2mnn.inspect(path)
    assert facts["inputs"][0]["layout"] == layout.name
    assert (facts["oldest_runtime"], facts["target"], facts["precision"]) == (None, None, None)
    assert unquoted(run(capsys, path)) == ["y [1, 3, 4, 5]"]


def test_sizes_are_found_that_the_model_takes(tmp_path, capsys):
    text = "g (float[n,3,h,w] x) => (y) <int64[2] s = {1, 196608}> { y = Reshape(x, s) }"
    _, path = converted(tmp_path, text)
    assert run_python(capsys, path) == ["'y' [1, 196608]"]


def test_a_warning_when_no_made_up_input_fits(tmp_path, capsys):
    _, path = converted(tmp_path, "g (float[n] x) => (y) <int64[2] s = {7, 11}> { y = Reshape(x, s) }")
    assert main(["inspect", str(path), "--example", "python"]) == 0
    assert "put your own inputs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "needed"),
    [
        (BRANCH, True),
        ("g (float[n] x) => (y) { y = NonZero(x) }", True),
        ("g (float[n] x, int64[2] s) => (y) { y = Reshape(x, s) }", True),
        ("g (float[n,m] x, float[m,n] z) => (y) { s = Shape(z) y = Reshape(x, s) }", False),
        ("g (float[n] x) => (y) { r = RandomNormalLike(x) y = Add(x, r) }", False),
    ],
)
def test_the_api_is_the_one_that_convert_names(tmp_path, text, needed):
    done = onnx2mnn.convert(model_of(text), tmp_path / "model.mnn")
    assert onnx2mnn.inspect(done.path)["needs_module_api"] is done.needs_module_api is needed


def test_what_a_file_needs(tmp_path, capsys):
    def needs(path):
        return tuple(map(onnx2mnn.inspect(path).get, ("oldest_runtime", "target", "precision", "weight_file")))

    assert needs(converted(tmp_path, *stack(1))[1]) == ("3.6", "cpu", "fp32", None)
    _, path = converted(tmp_path, *stack(1), target_version="3.0", target="gpu", external_weights=True)
    assert needs(path) == ("3.0", "gpu", "fp32", "model.mnn.weight")
    Path(f"{path}.weight").unlink()
    assert main(["inspect", str(path)]) == 0
    assert "ship model.mnn.weight beside it; it is missing here" in capsys.readouterr().out


def test_half_precision_is_named_only_for_a_file_that_holds_in_it(tmp_path, capsys):
    text, how = "g (float[2] x) => (y) { y = Elu(x) }", {"target": "arm-fp16"}
    _, path = converted(tmp_path, text, inputs={"x": np.float32([1, -1])}, **how)
    assert onnx2mnn.inspect(path)["precision"] == "fp16" and "Precision_Low" in program(capsys, path, "cpp")
    _, path = converted(tmp_path, text, inputs={"x": np.float32([1e6, -1])}, **how)
    assert onnx2mnn.inspect(path)["precision"] == "fp32" and "Precision_High" in program(capsys, path, "cpp")


def test_wrong_usage(tmp_path, capsys):
    onnx.save(model_of(BRANCH), path := tmp_path / "model.onnx")
    assert main(["inspect", str(path), "--example", "cpp"]) == 2
    assert "convert this ONNX model first" in capsys.readouterr().err
    assert main(["inspect", str(onnx2mnn.convert(path).path), "--example", "cpp", "--json"]) == 2
