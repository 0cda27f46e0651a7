"""`record`, `batch` and `run` take an app from ONNX Runtime to MNN."""

import json
import os
import stat
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from tests.converter.interface.models import running_sum, stream

APP = """import sys
import numpy as np
import onnxruntime
first = onnxruntime.InferenceSession(open("sum.onnx", "rb").read())
second = onnxruntime.InferenceSession("stream.onnx", providers=["CPUExecutionProvider"])
assert isinstance(second, onnxruntime.InferenceSession) and second.get_inputs()[0].shape == ["N", 8]
state = np.zeros((1, 8), "f")
for x in np.random.default_rng(0).normal(size=(100, 1, 64)).astype("f"):
    y, state = second.run(None, {"x": first.run(["y"], {"x": x, "state": x.tolist()})[0][:, :8], "state": state})
    print(y.item())
print(sys.argv[2:], file=sys.stderr)
sys.exit(int(sys.argv[1]))
"""
ONE_CALL = """import os, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
def call(value):
    session.run(None, {"x": numpy.full((1, 8), value, "f"), "state": numpy.ones((1, 8), "f")})
"""


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(running_sum(), "sum.onnx")
    onnx.save(stream(), "stream.onnx")
    Path("app.py").write_text(APP)


def command(words, *python):
    return main([*words.split(), "--", sys.executable, *map(str, python)])


def scores(output):
    return np.array(output.out.split(), float)


def manifest():
    return tomllib.loads(Path("rec/models.toml").read_text())["models"]


def test_an_app_moves_in_three_commands(capfd):
    assert command("record -o rec --samples 12", "app.py", 5, "--debug", "-o") == 5
    want = scores(output := capfd.readouterr())
    assert len(want) == 100 and "['--debug', '-o']" in output.err and "only you may read it" in output.err
    assert [len(os.listdir(f"rec/{table['inputs']}")) for table in manifest()] == [12, 12]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (Path("rec"), *Path("rec/samples").rglob("*"))]
    assert sys.platform == "win32" or not any(mode & 0o077 for mode in modes)

    assert main(["batch", "rec/models.toml", "-o", "out", "-j", "1"]) == 0
    capfd.readouterr()
    assert command("run --models out", "app.py", 7) == 7
    np.testing.assert_allclose(scores(output := capfd.readouterr()), want, atol=1e-4)
    assert "stream.mnn  100 " in output.err

    onnx2mnn.convert("sum.onnx", "out/model.mnn", weight_bits=3)
    assert command("run --models out --compare", "app.py", 0) == 0
    output = capfd.readouterr()
    assert np.abs(scores(output) - want).mean() > 1e-3 and "model.mnn is furthest from ONNX Runtime" in output.err


@pytest.mark.parametrize("is_external", [False, True])
def test_a_retrained_model_is_an_error_even_if_the_app_swallows_it(capfd, is_external):
    def train(seed):
        Path("stream.data").unlink(missing_ok=True)
        how = {"save_as_external_data": is_external, "location": "stream.data", "size_threshold": 100}
        onnx.save(stream(seed), "stream.onnx", **how)

    train(0)
    assert command("record -o rec", "-c", ONE_CALL + "call(1)", "stream.onnx") == 0
    onnx2mnn.convert("rec/models/stream/stream.onnx", "out/stream.mnn")
    assert command("run --models out", "-c", ONE_CALL + "call(1)", "stream.onnx") == 0
    train(1)
    assert command("run --models out", "-c", f"try: exec({ONE_CALL!r})\nexcept Exception: pass", "stream.onnx") == 1
    assert f"no file that was converted from {os.path.abspath('stream.onnx')}" in capfd.readouterr().err


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the system cannot fork")
def test_child_processes_are_followed_however_they_end(capfd):
    Path("child.py").write_text(ONE_CALL + "call(3)")
    rest = """call(1)
if not os.fork():
    call(2)
    os._exit(0)
os.wait()
call(4)
import subprocess
subprocess.run([sys.executable, "child.py", sys.argv[1]], check=True)
os.kill(os.getpid(), 9)"""
    assert command("record -o rec", "-c", ONE_CALL + rest, "stream.onnx") == 137
    assert sorted(np.load(path)["x"][0, 0] for path in Path("rec/samples/stream").iterdir()) == [1, 2, 3, 4]
    onnx2mnn.convert("stream.onnx", "out/stream.mnn")
    assert command("run --models out", "-c", ONE_CALL + rest, "stream.onnx") == 137
    assert "stream.mnn  4 " in capfd.readouterr().err


def test_an_app_that_binds_its_inputs_and_outputs(capfd):
    program = """
state, y = numpy.ones((1, 8), "f"), numpy.zeros((1, 1), "f")
binding = session.io_binding()
binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(numpy.full((1, 8), -0.5, "f")))
binding.bind_input("state", "cpu", 0, numpy.float32, [1, 8], state.ctypes.data)
binding.bind_output("y", "cpu", 0, numpy.float32, [1, 1], y.ctypes.data)
binding.bind_output("after")
for _ in range(3):
    session.run_with_iobinding(binding)
    state[...] = binding.get_outputs()[1].numpy()
    print(y.item())"""
    assert command("record -o rec", "-c", ONE_CALL + program, "stream.onnx") == 0
    want = scores(capfd.readouterr())
    assert len(set(want)) == len(os.listdir("rec/samples/stream")) == 3
    onnx2mnn.convert("stream.onnx", "out/stream.mnn")
    assert command("run --models out", "-c", ONE_CALL + program, "stream.onnx") == 0
    np.testing.assert_allclose(scores(capfd.readouterr()), want, atol=1e-5)


def test_a_second_recording_adds_to_the_first_and_keeps_the_users_options():
    assert command("record -o rec", "-c", ONE_CALL, "stream.onnx") == 0
    assert manifest() == [
        {"path": "models/stream/stream.onnx", "output": "stream.mnn", "max_error": False, "int8": False}
    ]
    with open("rec/models.toml", "a") as file:
        file.write('state = { after = "state" }\ninput_shapes = { x = [1, 8] }\n')
    for value in 1, 2:
        assert command("record -o rec", "-c", f"{ONE_CALL}call({value})", "stream.onnx") == 0
    (table,) = manifest()
    assert table.keys() == {"path", "output", "inputs", "state", "input_shapes"} and table["state"] == {
        "after": "state"
    }
    assert len(os.listdir("rec/samples/stream")) == 2


def test_the_apps_python_needs_only_numpy_and_keeps_its_own_sitecustomize(tmp_path, monkeypatch, capfd):
    (site := tmp_path / "site").mkdir()
    blocked = "import sys; sys.modules.update(dict.fromkeys(['onnx2mnn', 'onnx', 'MNN'])); print('customised')"
    (site / "sitecustomize.py").write_text(blocked)
    onnx2mnn.convert("stream.onnx", "out/stream.mnn")
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert command("run --models out", "-c", ONE_CALL + "call(1)", "stream.onnx") == 0
    assert capfd.readouterr().out == "customised\n"


def test_an_app_whose_sessions_cannot_be_seen_is_an_error(capfd):
    onnx2mnn.convert("stream.onnx", "out/stream.mnn")
    assert command("run --models out", "-I", "-c", "pass") == 1
    assert "made no session" in capfd.readouterr().err


def test_two_files_of_one_model_are_an_error(capfd):
    for name in "ab":
        onnx2mnn.convert("stream.onnx", f"out/{name}.mnn")
    assert command("run --models out", "-c", ONE_CALL, "stream.onnx") == 1
    assert "a.mnn and b.mnn" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("record -o rec -- no-such-program", 2, "cannot run no-such-program"),
        ("record -o . -- python", 2, "not a recording"),
        ("record -o app.py -- python", 1, "app.py"),
        ("record -o later -- python", 1, "from a later onnx2mnn"),
        ("run --models missing -- python", 2, "not a folder"),
        ("run --models later -- python", 2, "has no .mnn file"),
    ],
)
def test_wrong_usage(capfd, words, status, cause):
    os.mkdir("later")
    Path("later/recording.json").write_text(json.dumps({"format": 2}))
    assert main(words.split()) == status and cause in capfd.readouterr().err


def test_the_apps_environment_is_left_as_it_is(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    program = "import os; print(os.environ.get('OPENBLAS_NUM_THREADS'))"
    words = [sys.executable, "-m", "onnx2mnn", "record", "-o", "rec", "--", sys.executable, "-c", program]
    assert subprocess.run(words, capture_output=True, text=True).stdout == "None\n"
