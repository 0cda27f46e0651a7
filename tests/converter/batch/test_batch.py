"""Whole batches, with real worker processes."""

import json
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import psutil
import pytest

import onnx2mnn
from onnx2mnn.converter.batch import work
from onnx2mnn.converter.batch.planning import plan_jobs
from onnx2mnn.converter.batch.pool import run_locally
from onnx2mnn.converter.cli import main
from onnx2mnn.converter.runners import real
from tests.converter.batch.support import (
    batch,
    contents,
    eventually,
    is_gone,
    save,
    save_trouble,
    statuses,
    waiting_processes,
)

MODELS = Path("models")


def test_each_failure_is_one_models_alone(capsys):
    for how in "kill", "exit", "memory", "wait":
        flags = save_trouble(MODELS / f"{how}.onnx", how)
    good = save(MODELS / "sub/z.onnx")
    save(MODELS / "unknown.onnx", "y = my.Nothing (x)")
    (MODELS / "empty.onnx").touch()
    Path("m.toml").write_text('[[models]]\npath = "models"\n[[models]]\npath = "models/wait.onnx"\ntimeout = 0.5')
    others = set(psutil.Process().children())
    status, found = batch("m.toml", *flags, "--jobs", 2, "--junit", "junit.xml", "--markdown", "summary.md")
    assert status == 1 and set(psutil.Process().children()) <= others
    assert {Path(name).stem: entry["status"] for name, entry in found.items()} == {
        "kill": "crashed",
        "exit": "crashed",
        "memory": "error",
        "wait": "timeout",
        "empty": "refused",
        "unknown": "refused",
        "z": "converted",
    }
    assert "out of memory" in found["models/memory.mnn"]["message"]
    assert found["models/unknown.mnn"]["problems"][0]["reason"] == "unknown-operator"
    assert [path.as_posix() for path in Path("out").rglob("*.mnn")] == ["out/models/sub/z.mnn"]
    assert Path("out/models/sub/z.mnn").read_bytes() == onnx2mnn.convert(good).path.read_bytes()
    junit = ElementTree.parse("junit.xml")
    assert (len(junit.findall(".//testcase")), len(junit.findall(".//failure"))) == (7, 6)
    assert "1 of 7 models passed" in Path("summary.md").read_text()
    log = capsys.readouterr().err
    assert "[7/7]" in log and "\r" not in log


def test_shards_side_by_side_leave_the_same_folder_as_one_run():
    for number in range(5):
        save(MODELS / f"{number}/model.onnx", weight=number)
    command = [sys.executable, "-m", "onnx2mnn", "batch", "models", "-o", "shared", "-j", "1", "--shard"]
    shards = [subprocess.Popen([*command, share], stdout=subprocess.PIPE, text=True) for share in ("1/2", "2/2")]
    assert batch(MODELS, "-j", 1)[0] == 0
    assert [shard.communicate()[0][:6] for shard in shards] == ["3 of 3", "2 of 2"]
    assert contents(Path("shared")) == contents(Path("out"))
    assert batch(MODELS, "--shard", "9/9") == (0, {})


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals to one process")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_no_worker_outlives_a_stopped_batch_and_a_rerun_carries_on(name):
    flags = save_trouble(MODELS / "b.onnx", "wait")
    save(MODELS / "a.onnx", "a = Relu (x) b = Relu (a) c = Relu (b) d = Relu (c) y = MatMul (d, w)")  # larger, so first
    start = "import signal, sys, onnx2mnn.converter.cli as c; signal.signal(2, signal.default_int_handler); "
    words = ["batch", "models", "-o", "out", "-j", "1", "--json", "stopped.json", *map(str, flags)]
    with subprocess.Popen([sys.executable, "-c", start + "sys.exit(c.main())", *words]) as parent:
        worker = psutil.Process(waiting_processes(MODELS)[0])
        parent.send_signal(getattr(signal, name))
    eventually(lambda: is_gone(worker))
    if name == "SIGINT":
        assert parent.returncode == 130
        assert json.loads(Path("stopped.json").read_text())["models"][1]["status"] == "not-run"
    (MODELS / "go").touch()
    assert statuses(MODELS, *flags, "-j", 1) == {"a.mnn": "up-to-date", "b.mnn": "converted"}
    assert {path.suffix for path in Path("out").rglob("*")} == {"", ".mnn", ".json"}


def test_a_terminal_gets_a_bar_and_variables_give_options(capsys, monkeypatch):
    save(MODELS / "a.onnx")
    for name, value in {
        "TERM": "xterm",
        "ONNX2MNN_BIZ_CODE": "b",
        "ONNX2MNN_JOBS": "1",
        "ONNX2MNN_VERIFY": "1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    status, found = batch(MODELS, "--onnx-engine", "reference", "--mnn-engine", "reference")
    assert status == 0 and found["a.mnn"]["verification"]["ok"]
    assert Path("out/a.mnn").read_bytes() == onnx2mnn.convert(MODELS / "a.onnx", biz_code="b").path.read_bytes()
    log = capsys.readouterr().err
    assert "#] 1/1" in log and "\n" not in log


@pytest.mark.parametrize(
    "words",
    [
        ["--shard", "0/2"],
        ["--shard", "3/2"],
        ["--jobs", "0"],
        ["--timeout", "0"],
        ["--weight-bits", "9"],
        ["--provider", "nowhere.py"],
        ["--json", "models/a.onnx"],
        ["--json", "out/a.mnn"],
        ["--json", "r", "--junit", "r"],
        ["nowhere"],
    ],
)
def test_wrong_usage_stops_before_any_work(words):
    save(MODELS / "a.onnx")
    assert main(["batch", "models", "-o", "out", *words]) == 2
    assert not Path("out").exists()


def test_one_page_for_all_models():
    save(MODELS / "good.onnx")
    save(MODELS / "unknown.onnx", "y = my.Nothing (x)")
    flags = [*save_trouble(MODELS / "wrong.onnx", "wrong"), "--onnx-engine=reference", "--mnn-engine=reference"]
    assert batch(MODELS, *flags, "--verify", "--html", "all.html", "-j1")[0] == 1
    page = Path("all.html").read_text("utf-8")
    assert re.findall(r"<details( open)?><summary>(\w+)", page) == [
        (" open", "unknown"),
        (" open", "wrong"),
        ("", "good"),
    ]
    assert "1 of 3 models passed" in page and "my::Nothing" in page and "first divergence</dt><dd>Trouble(y)" in page


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")
@pytest.mark.parametrize("redirection", ["2>&-", "2</dev/null", "<&- >&- 2>&-"])
@pytest.mark.parametrize("command", ["convert models/a.onnx -o a.mnn", "batch models -o . -j1"])
def test_a_closed_standard_error_changes_nothing(command, redirection):
    wanted = onnx2mnn.convert(save(MODELS / "a.onnx", "n = NonZero (x) y = Cast <to=1> (n)"), "wanted.mnn")
    assert wanted.notes
    assert subprocess.call(["sh", "-c", f'"$0" -m onnx2mnn {command} {redirection}', sys.executable]) == 0
    assert Path("a.mnn").read_bytes() == wanted.path.read_bytes()


def test_a_worker_keeps_its_engines_from_one_model_to_the_next():
    for name in "abc":
        save(MODELS / f"{name}.onnx")
    jobs, engines = plan_jobs([MODELS], Path("out"), {"verify": True}), real.EnginePool()
    with closing(engines), mock.patch.object(real, "start_engine", wraps=real.start_engine) as start:
        outcomes = [work.perform(job, engines=engines) for job in jobs]
    assert [outcome.verification["ok"] for outcome in outcomes] == [True] * 3 and start.call_count == 2


def test_a_long_search_reports_its_steps(tmp_path):
    model = save(tmp_path / "m.onnx")
    (tmp_path / "slow.py").write_text(
        "import time, numpy\ndef make():\n    for n in range(4):\n        time.sleep(0.3)\n"
        "        yield {'x': numpy.random.default_rng(n).normal(size=(2, 32)).astype('f4')}\n"
    )
    jobs, steps = plan_jobs([model], tmp_path / "out", {"max_error": 0.1, "inputs": f"{tmp_path}/slow.py:make"}), []
    ((_, outcome),) = run_locally(jobs, 1, steps.append)
    assert outcome.status == "converted" and steps and all(step.startswith(f"{jobs[0].name}: ") for step in steps)
