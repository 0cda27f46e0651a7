"""Small models for batches, and a provider whose operator misbehaves on request."""

import json
import time

import numpy as np
import onnx
import psutil
from onnx import numpy_helper

from onnx2mnn.converter.cli import main

TROUBLE = """
import os, pathlib, signal, time
from onnx2mnn.provider import operator

@operator("Trouble", domain="my", inputs={"x": None}, attributes={"how": str}, reference=lambda x, how: x + 1)
def trouble(b, x, *, how):
    here = pathlib.Path(__file__).parent
    print("noise on standard output")
    if how == "wait" and not (here / "go").exists():
        (here / "pid.tmp").write_text(f"{os.getpid()} {os.getppid()}")
        (here / "pid.tmp").replace(here / "pid")
        time.sleep(100)
    if how == "kill":
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    if how == "exit":
        os._exit(0)
    if how == "memory":
        raise MemoryError
    return x + (2 if how == "wrong" else 1)
"""


def save(path, nodes="y = MatMul (x, w)", weight=1.0, external=False):
    head = '<ir_version: 10, opset_import: ["": 21, "my": 1]>'
    model = onnx.parser.parse_model(f"{head} g (float[n,32] x) => (float[n,32] y) {{ {nodes} }}")
    model.graph.initializer.append(numpy_helper.from_array(np.eye(32, dtype=np.float32) * weight, "w"))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, "protobuf", save_as_external_data=external, location=path.stem + ".bin")
    return path


def save_trouble(path, how):
    """Returns the flags that load the provider."""
    provider = save(path, f'y = my.Trouble <how = "{how}"> (x)').with_name("trouble.py")
    provider.write_text(TROUBLE)
    return ["--provider", provider]


def batch(*words, out="out"):
    """The exit status, and each output's entry of the JSON report."""
    status = main(["batch", *map(str, words), "-o", out, "--json", "report.json"])
    with open("report.json") as file:
        return status, {entry["output"]: entry for entry in json.load(file)["models"]}


def statuses(*words, **where):
    return {name: entry["status"] for name, entry in batch(*words, **where)[1].items()}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def waiting_processes(folder):
    """The ids of the worker that is held up in a "wait" node, and of its parent."""
    eventually((folder / "pid").exists)
    return tuple(map(int, (folder / "pid").read_text().split()))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
