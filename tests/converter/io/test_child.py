"""The wire format, and a child process behind it."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from onnx2mnn.converter.io import wire
from onnx2mnn.converter.io.child import Child, ChildFailure, make_server_command
from onnx2mnn.converter.runners import real
from onnx2mnn.converter.runners.protocol import RunSettings
from tests.converter.batch.support import eventually, is_gone
from tests.converter.verify.models import converted

SERVER = """
import ctypes, os, pathlib, time
class Server:
    def echo(self, item):
        print("noise")
        return item
    def fail(self): raise KeyError("why")
    def die(self): os._exit(7)
    def hang(self): time.sleep(600)
    def hold(self, path):
        pathlib.Path(path).write_text(str(os.getpid()))
        ctypes.PyDLL("kernel32").Sleep(100_000)  # as MNN does, it keeps the interpreter's lock
"""


@pytest.fixture
def child(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    started = Child(make_server_command(tmp_path / "server.py", "Server"))
    started.start()
    yield started
    started.stop()


def test_a_message_is_a_line_of_json_and_npy_files():
    stream = io.BytesIO()
    wire.send(stream, {"a": np.arange(3), "b": [np.float32([[1.5]])]})
    stream.seek(0)
    assert json.loads(stream.readline())["format"] == 1
    assert [np.load(stream).tolist() for _ in "ab"] == [[0, 1, 2], [[1.5]]]


def test_values_cross_unchanged(child):
    arrays = [np.zeros((0, 3), "f"), np.array(True), np.arange(6, dtype="i1").reshape(2, 3).T, np.arange(1 << 20)]
    others = {"bytes": b"\0\n", "path": Path("a/\udcff"), "none": None}
    got, rest = child.call("echo", [arrays, others], timeout=60)
    assert rest == others
    for after, before in zip(got, arrays, strict=True):
        np.testing.assert_array_equal(after, before, strict=True)


def test_an_array_of_objects_is_never_unpickled():
    stream = io.BytesIO()
    wire.send(stream, np.zeros(1))
    stream.seek(0)
    forged = io.BytesIO(stream.readline())
    forged.seek(0, io.SEEK_END)
    np.save(forged, np.array([{}]), allow_pickle=True)
    forged.seek(0)
    with pytest.raises(ValueError, match="allow_pickle"):
        wire.receive(forged)


@pytest.mark.parametrize(
    ("method", "timeout", "cause"), [("fail", 60, "why"), ("die", 60, "status 7"), ("hang", 0.1, "no answer in 0.1 s")]
)
def test_a_failure_says_its_cause(child, method, timeout, cause):
    with pytest.raises(ChildFailure, match=cause) as caught:
        child.call(method, timeout=timeout)
    assert (caught.value.hung, child.is_running) == (method == "hang", method == "fail")


def test_the_far_end_needs_nothing_of_ours(tmp_path):
    _, file = converted(tmp_path, "g (float[2] x) => (float[2] y) { y = Neg (x) }")
    serve = tmp_path / "wire.py"
    serve.write_text("import sys; sys.modules['onnx2mnn'] = None\n" + f"exec({Path(wire.__file__).read_text()!r})")
    server = shutil.copytree(real.SERVERS, tmp_path / "servers") / "mnn_runtime.py"
    runner = real.RealEngine("mnn", [sys.executable, str(serve), str(server), "Mnn"], 60)
    try:
        runner.load(str(file), RunSettings())
        assert runner.run({"x": np.float32([1, -2])}, ["y"])["y"].tolist() == [-1, 2]
    finally:
        runner.close()


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere a child that is held up ends by its own timer")
def test_on_windows_a_child_in_native_code_ends_with_its_parent(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    code = """import sys
from onnx2mnn.converter.io.child import Child, command_for
child = Child(command_for(sys.argv[1], "Server"))
child.start()
child.call("hold", sys.argv[2], timeout=600)"""
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "server.py", tmp_path / "pid"]) as parent:
        eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        engine = psutil.Process(int((tmp_path / "pid").read_text()))
        parent.kill()
    eventually(lambda: is_gone(engine))
