"""Odd paths, values and terminals give a clear answer with the right status, and cost the user no file."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from tests import ROOT
from tests.support import model_of

BUNDLED = {"onnx_engine": "reference", "mnn_engine": "reference"}
PROVIDER = ROOT / "examples" / "noisy_relu" / "noisy_relu.py"
VERIFY = "verify m.onnx m.mnn"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, engine in BUNDLED.items():
        monkeypatch.setenv(f"ONNX2MNN_{name.upper()}", engine)
    model = model_of("g (float[N,4] x) => (float[N,3] y) { y = MatMul(x, w) }", weights={"w": (4, 3)})
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    onnx2mnn.convert("m.onnx")
    x = np.ones((2, 4), np.float32)
    np.savez("d.npz", x=x)
    os.makedirs("zoo/test_data_set_0")
    onnx.save_tensor(onnx.numpy_helper.from_array(x, "x"), "zoo/test_data_set_0/input_0.pb")
    Path("p.py").write_bytes(PROVIDER.read_bytes())
    Path("all.toml").write_text('[[models]]\npath = "m.onnx"\ninputs = "d.npz"\nverify = true\n')
    Path("shapes.txt").write_text("input_names = x\ninput_dims = 1x4\n")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        (f"{VERIFY} --json m.data", 2, "overwrite the input"),
        (f"{VERIFY} --inputs zoo --html zoo/test_data_set_0/input_0.pb", 2, "overwrite the input"),
        (f"{VERIFY} --provider p.py --junit p.py", 2, "overwrite the input"),
        ("convert m.onnx --provider p.py -o p.py", 2, "overwrite the input"),
        ("batch m.onnx -o out --json m.data", 2, "overwrite the input"),
        ("batch all.toml -o out --markdown d.npz", 2, "overwrite the input"),
        ("-f ONNX --modelFile m.onnx --inputConfigFile shapes.txt --MNNModel shapes.txt", 2, "overwrite the input"),
        (f"{VERIFY} --json r --junit ./r", 2, "written twice"),
        (f"{VERIFY} --json s.npz --save-inputs s.npz", 2, "written twice"),
        ("batch m.onnx -o out --json out", 2, "written twice"),
        (f"{VERIFY} --json -", 2, "standard output"),
        ("convert m.onnx -o new/", 2, "is a folder"),
        ("to-onnx m.mnn -o new/", 2, "is a folder"),
        ("-f ONNX --modelFile m.onnx --MNNModel new/", 2, "is a folder"),
        (f"{VERIFY} --reduce m.onnx", 3, "not a folder"),
        (f"{VERIFY} --inputs {'n' * 300}", 2, "does not exist"),
        (f"{VERIFY} --input-shape x=1,4 --input-shape x=2,4", 2, "given twice"),
        (f"{VERIFY} --input-range x=0 --input-range x=1", 2, "given twice"),
        (f"{VERIFY} --input-range x=0,1e300", 2, "not a range of float32"),
        ("convert m.onnx --fp16 --rtol 0.1", 2, "--rtol needs --verify"),
        ("convert m.onnx --fp16 --verify --rtol -1", 2, "0 or more"),
        ("to-onnx m.mnn -o back.onnx --seed 1", 2, "--seed needs --verify"),
        (f"convert m.onnx --weight-bits 8 --weight-block {2**64}", 2, "multiple of 16"),
        ("ops --json --markdown", 2, "choose one"),
        ("conver m.onnx", 2, "did you mean 'convert'"),
        ("convert m.onnx '\x1b[2J'", 2, r"\x1b[2J"),
    ],
)
def test_it_stops_before_any_file_changes(line, status, words, capsys):
    before = contents()
    assert main(shlex.split(line)) == status
    said = capsys.readouterr().err
    assert said.startswith("error: ") and words in said
    assert contents() == before


@pytest.mark.parametrize(
    "call",
    [
        lambda: onnx2mnn.convert(3),
        lambda: onnx2mnn.convert(b"m.onnx"),
        lambda: onnx2mnn.convert("m.onnx", "a\0"),
        lambda: onnx2mnn.convert("m.onnx", input_shapes={"x": [10**5000]}),
        lambda: onnx2mnn.inspect(None),
        lambda: onnx2mnn.to_onnx("m.mnn", "a\0"),
        lambda: onnx2mnn.verify("m.onnx", "m.mnn", rtol=10**400),
        lambda: onnx2mnn.verify("m.onnx", "m.mnn", timeout=10**400),
        lambda: onnx2mnn.verify("m.onnx", "m.mnn", input_ranges={"x": (0, 10**400)}),
        lambda: onnx2mnn.verify("m.onnx", "m.mnn", save_inputs="a\0"),
        lambda: onnx2mnn.verify("m.onnx", "m.mnn", inputs={"x": [[1.0], [1.0, 2.0]]}, **BUNDLED),
    ],
)
def test_python_raises_our_own_error(call):
    with pytest.raises(onnx2mnn.UsageError):
        call()


def test_a_report_leaves_the_files_around_it_alone():
    Path("zoo/r.json.weight").write_text("mine")
    for _ in range(2):
        assert main(shlex.split(f"{VERIFY} --inputs zoo --json zoo/r.json")) == 0
    assert Path("zoo/r.json.weight").read_text() == "mine"


def test_python_gives_the_reports_of_the_command_line(capsys):
    assert main(shlex.split(f"{VERIFY} --rtol 0.5 --json r.json --junit r.xml --html r.html")) == 0
    report = onnx2mnn.verify("m.onnx", "m.mnn", rtol=np.float32(0.5), all_nodes=True, **BUNDLED)
    assert json.loads(Path("r.json").read_bytes()) == json.loads(json.dumps(report.to_dict()))
    assert Path("r.xml").read_bytes().decode() == report.to_junit()
    assert Path("r.html").read_bytes().decode() == report.to_html()
    for command, answer in ("check", onnx2mnn.check("m.onnx").to_dict()), ("inspect", onnx2mnn.inspect("m.onnx")):
        capsys.readouterr()
        assert main([command, "m.onnx", "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == answer


@pytest.mark.parametrize("line", ["convert m.onnx", "to-onnx m.mnn -o back.onnx"])
def test_verify_after_converting_takes_the_comparison_flags(line, capsys):
    assert main([*line.split(), "--verify", "--rel-l2", "0.25"]) == 0
    assert "relative L2 error 0.25" in capsys.readouterr().out


def test_other_inputs_are_not_advised_for_an_unknown_operator():
    report = onnx2mnn.verify(model_of("g (float[N,4] x) => (y) { y = com.microsoft.Warp(x) }"), "m.mnn", **BUNDLED)
    assert report.exit_status == 3 and "Warp" in report.summary and "--inputs" not in report.summary


def test_damaged_shapes_in_the_metadata_are_the_fault_of_the_file(capsys):
    onnx2mnn.convert("m.onnx", input_shapes={"x": [111, 4]})
    Path("m.mnn").write_bytes(Path("m.mnn").read_bytes().replace(b'{"x":[111,', b'{"x":["a",'))
    assert main(VERIFY.split()) == 1
    assert "cannot read m.mnn: its onnx2mnn metadata is damaged" in capsys.readouterr().err


def test_ctrl_c_just_as_an_engine_is_called_does_not_hold_up_the_exit():
    script = f"""
import sys, threading
from onnx2mnn.converter.cli import main

def start(timer):
    threading.Thread.start(timer)
    raise KeyboardInterrupt

threading.Timer.start = start
status = main({[*VERIFY.split(), "--mnn-engine", "mnn"]})
print([thread for thread in threading.enumerate()[1:] if not thread.daemon])
sys.exit(status)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip(), done.stderr.strip()) == (130, "[]", "error: interrupted")


def test_a_narrow_encoding_spells_out_what_it_lacks():
    command = [sys.executable, "-m", "onnx2mnn", "convert", "m.onnx", "-o", "字.mnn"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.returncode == 0 and done.stdout.startswith(rb"wrote \u5b57.mnn"), done.stderr


def test_a_closed_pipe_changes_neither_the_status_nor_the_report():
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as closed:
        command = [sys.executable, "-m", "onnx2mnn", *VERIFY.split(), "--json", "r.json"]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads(Path("r.json").read_bytes())["ok"]
