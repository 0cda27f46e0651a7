"""What `inspect` says about running a file, and the programs that it prints."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from onnx2mnn.schema.enums import Layout
from tests.converter.interface.models import run_in_sequence, stream
from tests.converter.verify.models import as_foreign, converted, rewrite, stack
from tests.support import model_of

TYPES = """g (float16[n,3] h, int64[n,2] i, bool b, uint8[2] u, int8[2] s, float[0,2] e) => (hy, iy, by, uy, sy, ey) {
    hy = Neg(h) iy = Neg(i) by = Not(b) uy = Add(u, u) sy = Neg(s) ey = Neg(e) }"""
TYPES_PRINT = ["hy [1, 3]", "iy [1, 2]", "by []", "uy [2]", "sy [2]", "ey [0, 2]"]
BRANCH = """g (bool c, float[2] x) => (y) {
    y = If <then_branch = t () => (a) { a = Abs(x) }, else_branch = e () => (b) { b = Neg(x) }> (c) }"""
CPP_FLAGS = ["-D_GLIBCXX_USE_CXX11_ABI=0", "-Wall", "-Werror"]
HOSTILE = "\"');\\\n\x1b[2J${path}{0} %s ??/ 模型 */ \\u000a \\"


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


def list_libraries(folder):
    """The wheel holds the whole C++ library. It refers to Python's symbols, for which a library of dummies is built."""
    import _mnncengine

    symbols = printed_by("nm", "-D", "--undefined-only", "--format=just-symbols", _mnncengine.__file__)
    dummies = "".join(f"char {name}[512];" for name in symbols if name.lstrip("_").startswith("Py"))
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "dummies.so"], input=dummies.encode(), check=True
    )
    return [f"-Wl,--no-as-needed,{folder / 'dummies.so'},{_mnncengine.__file__}"]


def compile_and_run(source):
    flags = ["-std=c++11", *CPP_FLAGS, "-isystem", os.environ["ONNX2MNN_MNN_INCLUDE"]]
    subprocess.run(["c++", *flags, source, *list_libraries(source.parent), "-o", source.with_suffix("")], check=True)
    return printed_by(source.with_suffix(""))


def run_cpp(capsys, path):
    (source := path.with_name("main.cpp")).write_text(program(capsys, path, "cpp"))
    return compile_and_run(source)


def run_java(capsys, path, example=None):
    shutil.rmtree(app := path.with_name("app"), ignore_errors=True)
    assert main(["inspect", str(path), "--example", "java", "-o", str(app)]) == 0
    if example:
        next(app.rglob("Example.java")).write_text(example)
    settings = {
        "MNN_INCLUDE_DIR": os.environ["ONNX2MNN_MNN_INCLUDE"],
        "MNN_LIBRARIES": ";".join(list_libraries(app)),
        "CMAKE_CXX_FLAGS": " ".join(CPP_FLAGS),
    }
    printed_by("cmake", "-S", app / "cpp", "-B", app / "build", *(f"-D{key}={x}" for key, x in settings.items()))
    subprocess.run(["cmake", "--build", app / "build"], check=True)
    subprocess.run(["javac", "-Xlint:all", "-Werror", "-d", app / "build", *app.rglob("*.java")], check=True)
    options = ["-Xcheck:jni", "-Dfile.encoding=UTF-8", f"-Djava.library.path={app / 'build'}", "-cp", app / "build"]
    return printed_by("java", *options, "com.example.mnn.Example")


needs_headers = pytest.mark.skipif(
    "ONNX2MNN_MNN_INCLUDE" not in os.environ, reason="ONNX2MNN_MNN_INCLUDE does not name MNN's headers"
)
in_every_language = pytest.mark.parametrize(
    "run", [run_python, *(pytest.param(run, marks=needs_headers) for run in (run_cpp, run_java))]
)


def unquoted(lines):
    return [line.replace("'", "") for line in lines]


@in_every_language
def test_every_type_of_input(tmp_path, capsys, run):
    assert unquoted(run(capsys, converted(tmp_path, TYPES)[1])) == TYPES_PRINT


@in_every_language
def test_control_flow_and_a_weight_file(tmp_path, capsys, run):
    assert unquoted(run(capsys, converted(tmp_path, BRANCH)[1])) == ["y [2]"]
    assert unquoted(run(capsys, converted(tmp_path, *stack(1), external_weights=True)[1])) == ["x1 [1, 16, 6, 6]"]


@in_every_language
def test_a_static_file(tmp_path, capsys, run):
    text = "g (float[n,3] x, int64[2] i, float unused) => (y, j) { y = Transpose(x) j = Neg(i) }"
    _, path = converted(tmp_path, text, static=True, input_shapes={"x": [2, 3]})
    assert "Session" in program(capsys, path, "cpp") and unquoted(run(capsys, path)) == ["y [3, 2]", "j [2]"]


@in_every_language
def test_names_stay_text(tmp_path, capsys, run):
    model = model_of("g (float[n,2] x) => (y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = HOSTILE + "in"
    model.graph.output[0].name = model.graph.node[0].output[0] = HOSTILE
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch" + HOSTILE
    (line,) = run(capsys, onnx2mnn.convert(model, tmp_path / "it's {a} $model.mnn").path)
    assert line.endswith(" [1, 2]") and r"\n\x1b[2J${path}{0} %s ??/" in line


@in_every_language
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


@in_every_language
def test_a_cache_noise_and_names_that_are_keywords(tmp_path, capsys, run):
    text = """g (float[1,T] class, float[1,past] new, int64[1] Class) => (for, present) {
        present = Concat<axis=1>(new, class) r = RandomNormalLike(present) c = Cast<to=1>(Class) for = Add(r, c) }"""
    _, path = converted(tmp_path, text, state={"present": "new"}, input_shapes={"class": [1, 3]})
    assert unquoted(run(capsys, path)) == ["for [1, 3]"]


CALLS = [{"x": np.full((2, 8), k / 8, np.float32)} for k in range(5)]
CPP_STREAM = r"""#include <cstdio>
#include "model.hpp"
int main() {
    Model model("%s", 1);
    for (int k = 0; k < 10; ++k) {
        if (k == 5) model.resetState();
        std::printf("%%f\n", model.run({{{2, 8}, std::vector<float>(16, k %% 5 / 8.f)}}).y.values[1]);
    }
    try { model.run({{{2, 7}, std::vector<float>(14)}}); } catch (const std::runtime_error& e) { std::puts(e.what()); }
}"""
JAVA_STREAM = """package com.example.mnn;
public class Example { public static void main(String[] arguments) throws Exception {
    try (Model model = new Model(java.nio.file.Files.readAllBytes(java.nio.file.Paths.get("%s")), 1)) {
        Model.Inputs inputs = new Model.Inputs();
        inputs.x = new Model.FloatTensor(new int[] {2, 8}, new float[16]);
        for (int k = 0; k < 10; ++k) {
            if (k == 5) model.resetState();
            java.util.Arrays.fill(inputs.x.values, k %% 5 / 8f);
            System.out.println(model.run(inputs).y.values[1]);
        }
        inputs.x = new Model.FloatTensor(new int[] {2, 7}, new float[14]);
        try { model.run(inputs); } catch (RuntimeException e) { System.out.println(e.getMessage()); }
    }
} }"""


def stream_in_cpp(capsys, path):
    assert main(["inspect", str(path), "--example", "cpp", "-o", str(path.parent)]) == 0
    path.with_name("main.cpp").write_text(CPP_STREAM % path)
    return compile_and_run(path.with_name("main.cpp"))


def stream_in_java(capsys, path):
    return run_java(capsys, path, JAVA_STREAM % path)


def stream_in_python(capsys, path):
    exec(program(capsys, path, "python"), names := {"__name__": "example"})
    model, values = names["Model"](), []
    for _ in range(2):
        values += [model.run(feeds)["y"][1, 0] for feeds in CALLS]
        model.reset_state()
    with pytest.raises(ValueError, match="missing") as error:
        model.run({})
    return [*values, str(error.value)]


@pytest.mark.parametrize("options", [{}, {"static": True, "input_shapes": {"x": [2, 8], "state": [2, 8]}}])
@pytest.mark.parametrize(
    "run", [stream_in_python, *(pytest.param(run, marks=needs_headers) for run in (stream_in_cpp, stream_in_java))]
)
def test_the_class_carries_the_state_and_reports_errors(tmp_path, capsys, run, options):
    *values, error = run(capsys, converted(tmp_path, stream(), state={"after": "state"}, **options)[1])
    want = [y[1, 0] for y in run_in_sequence(stream(), CALLS, state=np.zeros((2, 8), np.float32))]
    np.testing.assert_allclose(np.array(values, float), want * 2, atol=1e-5)
    assert "input" in error and "x" in error


def test_a_file_that_the_user_has_edited_is_not_replaced(tmp_path, capsys):
    words = ["inspect", str(converted(tmp_path, BRANCH)[1]), "--example", "java"]
    assert main(words) == 2 and main([*words, "-o", str(tmp_path)]) == main([*words, "-o", str(tmp_path)]) == 0
    (tmp_path / "cpp" / "model.hpp").write_text("mine")
    assert main([*words, "-o", str(tmp_path)]) == 2 and (tmp_path / "cpp" / "model.hpp").read_text() == "mine"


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
