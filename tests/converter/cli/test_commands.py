"""`convert`, `check` and `ops`, as a user runs them."""

import json
import subprocess
import sys

import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import cli, main
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.metadata import metadata_of
from tests.support import model_of

GOOD = "g (float[N,4] x) => (y) { a = MatMul(x, w) y = Relu(a) }"
COMMANDS = cli.list_commands(None)


@pytest.fixture
def saved(tmp_path):
    def save(text=GOOD):
        onnx.save(model_of(text, weights={"w": (4, 3)}), tmp_path / "model.onnx")
        return str(tmp_path / "model.onnx")

    return save


def test_convert_writes_beside_the_model_and_says_what_it_did(saved, tmp_path, capsys):
    assert main(["convert", saved()]) == 0
    assert capsys.readouterr().out.startswith(f"wrote {tmp_path / 'model.mnn'}: 2 nodes, ")
    assert read_model(tmp_path / "model.mnn").net.output_names == ["y"]


def test_flags_and_environment_variables_reach_the_file(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2MNN_FP16", "1")
    assert main(["convert", saved(), "--input-shape", "x=5,4", "--outputs", "a", "--target-version", "3.0"]) == 0
    options = metadata_of(read_model(tmp_path / "model.mnn").net).options
    assert options == {"input_shapes": {"x": [5, 4]}, "outputs": ["a"], "fp16": True, "target_version": "3.0"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--input-shape", "x"], "NAME=1,3,224,224"),
        (["--input-shape", "z=1,4"], "no input named 'z'"),
        (["--weight-bits", "1"], "from 2 to 8"),
        (["--weight-block", "32"], "needs weight_bits"),
        (["--fp16", "--weight-bits", "8"], "choose one"),
        (["--target-version", "2.9"], "oldest"),
        (["--target-version", "new"], "like 3.0"),
        (["--no-such-flag"], "No such option"),
    ],
)
def test_wrong_usage_exits_2_and_writes_nothing(saved, tmp_path, capsys, flags, words):
    assert main(["convert", saved(), *flags]) == 2
    assert words in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_the_input_is_never_the_output(saved, capsys):
    path = saved()
    assert main(["convert", path, "-o", path]) == 2
    assert onnx.load(path).graph.node


def test_check_gives_json_and_writes_nothing(saved, tmp_path, capsys):
    assert main(["check", saved("g (float[2] x) => (y) { [odd] y = com.microsoft.Warp(x) }"), "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert (answer["format"], answer["ok"]) == (1, False)
    assert set(answer) == {"format", "onnx2mnn", "ok", "needs_module_api", "problems", "notes"}
    assert set(answer["problems"][0]) == {"reason", "cause", "remedy", "node", "operator", "opset"}
    assert (answer["problems"][0]["reason"], answer["problems"][0]["node"]) == ("unknown-operator", "odd")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize("command", ["check", "convert"])
def test_the_node_that_needs_the_module_api_is_named(saved, capsys, command):
    assert main([command, saved("g (float[4] x) => (y) { [find] y = NonZero(x) }")]) == 0
    assert "Module API" in (said := capsys.readouterr().err) and "find" in said


def test_names_cannot_drive_the_terminal(tmp_path, capsys):
    model = model_of("g (float[2] x) => (y) { y = com.microsoft.Warp(x) }")
    model.graph.node[0].name = "\x1b[2J\nerror: forged"
    onnx.save(model, tmp_path / "model.onnx")
    assert main(["check", str(tmp_path / "model.onnx")]) == 1
    assert r"\x1b[2J\nerror: forged" in capsys.readouterr().err


@pytest.mark.parametrize("stage", ["builder.arithmetic.ArithmeticMethods.relu", "ops.linear.Conv.infer"])
def test_our_own_bug_is_one_line_with_the_node_and_leaves_no_output(saved, tmp_path, capsys, monkeypatch, stage):
    monkeypatch.setattr(f"onnx2mnn.transforms.ir.{stage}", lambda *_, **__: 1 / 0)
    assert main(["convert", saved()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "bug in onnx2mnn" in line and "--debug" in line and ("Relu(y)" in line or "MatMul(a)" in line)
    assert not (tmp_path / "model.mnn").exists()
    with pytest.raises(onnx2mnn.InternalError):
        main(["convert", saved(), "--debug"])


def test_ops_lists_opsets_and_limits(capsys):
    assert main(["ops", "--json"]) == 0
    rows = {row["op_type"]: row for row in json.loads(capsys.readouterr().out)["operators"] if not row["domain"]}
    assert (rows["Gelu"]["first_opset"], rows["Cast"]["last_opset"]) == (20, 29)
    assert "strings" in rows["Cast"]["limits"]


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_every_help_has_an_example(command, capsys):
    assert main([*command, "--help"]) == 0
    assert "Example" in capsys.readouterr().out


def test_help_and_version_import_neither_onnx_nor_numpy():
    calls = [["--version"], ["--help"], *([name, "--help"] for name in COMMANDS)]
    script = f"""
import sys
from onnx2mnn.converter.cli import main
assert not any(map(main, {calls}))
assert not {{"onnx", "numpy"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"onnx2mnn {onnx2mnn.__version__}\n")
