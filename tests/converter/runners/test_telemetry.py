"""ONNX Runtime is never started with its telemetry on. A stand-in takes its place, so that a failure sends nothing."""

import os
import re
import subprocess
import sys
from contextlib import closing

import pytest

from onnx2mnn.converter.runners.real import start_engine
from tests import ROOT

SWITCH = "ORT_DISABLE_TELEMETRY"


@pytest.mark.parametrize("users", [None, "0"])
def test_the_engine_is_imported_with_its_telemetry_off(tmp_path, monkeypatch, users):
    (tmp_path / "onnxruntime.py").write_text(f"import os\n__version__ = os.environ.get({SWITCH!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(SWITCH, users) if users else monkeypatch.delenv(SWITCH)
    with closing(start_engine("onnxruntime", 60)) as runner:
        assert runner.engine.version == "1"
    assert os.environ.get(SWITCH) == users


def test_the_product_imports_the_engine_in_one_place():
    pattern = re.compile(r"^\s*(?:import|from) onnxruntime\b", re.MULTILINE)
    folders = (ROOT / name for name in ("converter", "runtime_ref", "schema", "transforms"))
    # The code in `in_app` runs inside a user's app, which has imported the engine itself by then.
    files = (file for folder in folders for file in folder.rglob("*.py") if file.parent.name != "in_app")
    assert [file.name for file in files for _ in pattern.findall(file.read_text("utf-8"))] == ["onnx_runtime.py"]


@pytest.mark.parametrize("package", ["tests", "benchmarks"])
def test_the_tests_and_the_benchmarks_switch_it_off_too(package):
    others = {name: value for name, value in os.environ.items() if name != SWITCH}
    code = f"import os, {package}; assert os.environ[{SWITCH!r}] == '1'"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=others, check=True)
