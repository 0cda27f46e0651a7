"""`verify --mnn-python`, with local commands that stand in for a board."""

import json
import os
import shlex
import sys
import time

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from tests.converter.verify.models import alter_weight, converted, stack
from tests.harness.arm import ARM_PYTHON, needs_arm
from tests.harness.old_release import OLD_PYTHON, needs_old

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins for a board are shell scripts")

TWO = "g (float[2,4] x) => (float[2,4] y) { [first] a = Sin (x) [second] y = Cos (a) }"
QUICK = {"onnx_engine": "reference", "runs": 1}


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def board(tmp_path):
    """Like ssh, it greets, joins its arguments for a shell in another folder, and passes on no environment."""
    home = tmp_path / "board"
    (home / "tmp").mkdir(parents=True)
    (home / "queue.py").write_text("raise SystemExit('a stray file was imported')")
    ssh = script(tmp_path / "like ssh", f'echo Welcome; cd {home}; env -i TMPDIR={home}/tmp /bin/sh -c "$*"')
    return shlex.join([str(ssh), sys.executable])


def assert_nothing_is_left(tmp_path):
    for _ in range(600):
        if not (left := list((tmp_path / "board" / "tmp").iterdir())):
            return
        time.sleep(0.1)
    raise AssertionError(left)


def with_fake_mnn(tmp_path, board, forward):
    """A command whose MNN does `forward` in place of running a model."""
    (package := tmp_path / "fake" / "MNN").mkdir(parents=True)
    (package / "__init__.py").write_text(f"""
import os, time
def version(): return "3.6.1"
class nn:
    def load_module_from_file(*arguments): {forward}
""")
    ssh, python = shlex.split(board)
    return [ssh, f"PYTHONPATH={package.parent}", python]


def test_the_file_and_its_weights_travel_and_are_removed(tmp_path, board):
    (folder := tmp_path / "模型 $(x)").mkdir()
    model, file = converted(folder, *stack(2, 32), external_weights=True)
    assert file.with_name("model.mnn.weight").stat().st_size
    arguments = [str(model), str(file), "--mnn-python", board, "--json", str(tmp_path / "report.json")]
    assert main(["verify", *arguments, "--onnx-engine", "reference"]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["engines"]["mnn"] == {"name": "mnn", "version": "3.6.1"}
    assert report["cpu"].startswith(os.uname().machine) and "--mnn-python" in report["notes"][0]
    assert_nothing_is_left(tmp_path)


def test_the_faulty_node_is_found(tmp_path, board):
    model, file = converted(tmp_path, *stack(3))
    alter_weight(file, "layer1")
    report = onnx2mnn.verify(model, file, mnn_python=board, **QUICK)
    assert (report.status, report.first_divergence.node) == ("fail", "layer1")


@pytest.mark.parametrize(("forward", "cause"), [("os.abort()", "Aborted"), ("time.sleep(600)", "no answer in 0.5 s")])
def test_a_crash_or_a_hang_fails_the_file_and_leaves_nothing(tmp_path, board, forward, cause):
    command = with_fake_mnn(tmp_path, board, forward)
    timeout = 0.5 if "sleep" in forward else 60
    report = onnx2mnn.verify(*converted(tmp_path, TWO), mnn_python=command, timeout=timeout, **QUICK)
    assert report.status == "fail" and cause in report.summary
    assert_nothing_is_left(tmp_path)


def test_a_lost_connection_is_not_the_files_fault(tmp_path, board):
    command = with_fake_mnn(tmp_path, board, f"os.remove({shlex.split(board)[0]!r}); os._exit(255)")
    assert onnx2mnn.verify(*converted(tmp_path, TWO), mnn_python=command, **QUICK).status == "unverified"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("echo 'No route to the board' >&2; exit 255", "No route to the board"),
        (f'exec {sys.executable} -S -E "$@"', "No module named 'numpy'"),
        (f'exec {sys.executable} "$@" </dev/null', "standard input"),
        ("exec yes", "does not answer as Python does"),
        (None, "cannot start"),
    ],
)
def test_a_command_that_does_not_serve_says_why(tmp_path, text, cause):
    command = script(tmp_path / "python", text) if text else tmp_path / "absent"
    report = onnx2mnn.verify(*converted(tmp_path, TWO), mnn_python=command, **QUICK)
    assert (report.exit_status, report.engines, report.cpu) == (3, {}, "") and cause in report.summary


@pytest.mark.parametrize(
    "options",
    [{"mnn_python": x} for x in ("", " ", "ssh 'board", [], [3], 3, "a\0")]
    + [{"mnn_python": "python3", "mnn_engine": "reference"}],
)
def test_what_is_not_a_command_is_wrong_usage(tmp_path, options):
    with pytest.raises(onnx2mnn.UsageError, match="mnn_python"):
        onnx2mnn.verify(*converted(tmp_path, TWO), **options)


def test_a_manifest_names_a_command_from_its_folder_and_the_pass_is_not_cached(tmp_path):
    converted(tmp_path, TWO)
    python = script(tmp_path / "device", f'exec {sys.executable} "$@"')
    keys = 'path = "model.onnx"\nverify = true\nonnx_engine = "reference"\nmnn_python = "./device -B"'
    (tmp_path / "models.toml").write_text(f"[[models]]\n{keys}")
    batch = ["batch", str(tmp_path / "models.toml"), "-o", str(tmp_path / "out")]
    assert main(batch) == 0
    script(python, "exit 255")
    assert main(batch) == 3


@needs_old
@pytest.mark.parametrize("written_for", [None, "3.0"])
def test_an_older_release_is_named(tmp_path, written_for):
    report = onnx2mnn.verify(*converted(tmp_path, TWO, target_version=written_for), mnn_python=OLD_PYTHON, **QUICK)
    assert report.ok and report.engines["mnn"].version == "3.0.0"
    assert any("--target-version 3.0" in warning for warning in report.warnings) == (written_for is None)


@needs_arm
def test_half_precision_on_arm_finds_the_node_that_overflows(tmp_path):
    text = "g (float[4] x) => (float[4] y) { [a] a = Abs (x) [b] b = Exp (a) [c] y = Log (b) }"
    inputs = [{"x": np.float32([1, 2, 3, last])} for last in (4, 12)]
    options = {"mnn_python": ARM_PYTHON, "precision": "fp16", "onnx_engine": "reference"}
    report = onnx2mnn.verify(*converted(tmp_path, text), inputs=inputs, **options)
    assert report.cpu == "aarch64 NEON NEON-FP16" and report.engines["mnn"].name == "mnn"
    assert [check.status for check in report.checks] == ["pass", "fail"]
    assert (report.first_divergence.node, report.first_divergence.kind) == ("b", "overflow")
    assert not any("simulated" in note for note in report.notes)


@needs_arm
def test_a_core_without_half_precision_verifies_nothing(tmp_path):
    command = ["env", "QEMU_CPU=cortex-a53", ARM_PYTHON]
    report = onnx2mnn.verify(*converted(tmp_path, TWO), mnn_python=command, precision="fp16", **QUICK)
    assert report.exit_status == 3 and "no half precision" in report.summary and "aarch64 NEON)" in report.summary
