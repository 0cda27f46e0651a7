"""What must hold with any supported onnx and NumPy, and with only the wheel. `.ci/run` also runs it on the oldest."""

import ast
import re
import textwrap
import tomllib

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnx2mnn
from onnx2mnn import onnx_library, provider
from onnx2mnn.converter.cli import main
from tests import ROOT
from tests.support import model_of

BUNDLED = {"onnx_engine": "reference", "mnn_engine": "reference"}
NARROW = {
    "bfloat16": (TensorProto.BFLOAT16, [0x3F80, 0xC000, 0x4040], b"\x80\x3f\x00\xc0\x40\x40"),
    "float8_e4m3fn": (TensorProto.FLOAT8E4M3FN, [0x38, 0xC0, 0x44], b"\x38\xc0\x44"),
    "int4": (TensorProto.INT4, [0xE1, 0x03], b"\xe1\x03"),
}
"""The numbers 1, -2 and 3, as typed data and as raw data."""


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("field", ["int32_data", "raw_data"])
def test_narrow_types_keep_their_values(name, field, tmp_path):
    code, typed, raw = NARROW[name]
    tensor = TensorProto(name="k", data_type=code, dims=[3], **{field: raw if field == "raw_data" else typed})
    array = onnx_library.to_array(tensor)
    assert array.dtype == getattr(ml_dtypes, name) and array.astype(np.float32).tolist() == [1, -2, 3]
    assert onnx_library.from_array(array, "k") == TensorProto(name="k", data_type=code, dims=[3], raw_data=raw)
    model = model_of("g (float[3] x) => (float[3] y) { wide = Cast<to=1>(k) y = Mul(x, wide) }")
    model.graph.initializer.append(tensor)
    plain = model_of("g (float[3] x) => (float[3] y) <float[3] k = {1, -2, 3}> { y = Mul(x, k) }")
    path = onnx2mnn.convert(model, tmp_path / "model.mnn").path
    assert onnx2mnn.verify(plain, path, **BUNDLED).ok and onnx2mnn.verify(model, path, **BUNDLED).ok


def test_a_model_that_is_newer_than_the_installed_onnx(monkeypatch, tmp_path, capsys):
    path = onnx2mnn.convert(model_of(text := "g (float[3] x) => (y) { y = Relu(x) }"), tmp_path / "model.mnn").path
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 22)
    onnx.save(model_of(text, 23), source := tmp_path / "model.onnx")
    (problem,) = onnx2mnn.check(source).problems
    assert problem.reason == "opset" and "pip install --upgrade onnx" in problem.remedy
    assert main(["verify", str(source), str(path)]) == 3
    said = "".join(capsys.readouterr())
    assert f"opset 23, and the installed onnx {onnx.__version__} knows only up to 22" in said


def messages():
    """Every string of the product that is not a docstring, and the docstrings that `--help` prints."""
    for folder in "converter", "runtime_ref", "schema", "transforms":
        for path in (ROOT / folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr) and path.parent.name != "cli"}
            yield from (str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)


def test_no_message_needs_the_checkout_or_a_registry_that_has_us():
    assert [text for text in messages() if re.search(r"docs/|README|onnx2mnn\[|install \W?onnx2mnn", text)] == []


def test_the_provider_in_the_help_works(tmp_path):
    (file := tmp_path / "gain.py").write_text(textwrap.dedent("".join(re.findall(r"(?m)^    .*\n", provider.__doc__))))
    model = model_of("g (float[3] x) => (float[3] y) { y = com.example.GainRelu<gain=2.0>(x) }")
    model.opset_import.add(domain="com.example", version=1)
    path = onnx2mnn.convert(model, tmp_path / "model.mnn", providers=[file]).path
    assert onnx2mnn.verify(model, path, providers=[file], **BUNDLED).ok


def test_scalars_keep_their_types(tmp_path):
    text = """g (float x, int32 n) => (float y, int32 m, uint8 q) <int32 k = {3}> {
        a = LeakyRelu(x) b = Mean(a, x) y = Mul(b, x) t = Div(n, k) m = Add(t, n)
        q, s, z = DynamicQuantizeLinear(y) }"""
    path = onnx2mnn.convert(model_of(text), tmp_path / "model.mnn").path
    assert onnx2mnn.verify(model_of(text), path, **BUNDLED).ok


def test_the_floors_that_ci_installs_are_the_declared_ones():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = dict(re.findall(r"([\w-]+)==(.*)", (ROOT / ".ci/floors.txt").read_text()))
    floors = dict(re.match(r"([\w-]+)>=([\d.]+)", line).groups() for line in declared)
    assert pins.keys() == floors.keys() and all(f"{pins[name]}.".startswith(f"{floors[name]}.") for name in pins)
