"""A Dask cluster on this machine's loopback interface."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from onnx2mnn.converter.cli import main
from tests.converter.batch.support import (
    TROUBLE,
    batch,
    contents,
    eventually,
    is_gone,
    save,
    save_trouble,
    statuses,
    waiting_processes,
)
from tests.harness.wine import skip_under_wine

skip_under_wine("Dask never finishes calibrating its clock")
LocalCluster = pytest.importorskip("distributed").LocalCluster
MODELS = Path("models")
LOCAL = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


def test_a_cluster_that_loses_a_worker_gives_the_same_bytes():
    for number in range(4):
        save(MODELS / f"{number}.onnx", weight=number)
    save_trouble(MODELS / "crash.onnx", "kill")
    flags = save_trouble(MODELS / "slow.onnx", "wait")
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOCAL) as cluster, ThreadPoolExecutor() as threads:
        running = threads.submit(statuses, MODELS, *flags, "--scheduler", cluster.scheduler_address, out="far")
        dask_worker = psutil.Process(waiting_processes(MODELS)[1])
        assert dask_worker in psutil.Process().children(recursive=True)
        (MODELS / "go").touch()
        dask_worker.kill()
        found = running.result(120)
    assert found.pop("crash.mnn") == "crashed" and set(found.values()) <= {"converted", "up-to-date"}
    assert batch(MODELS, *flags)[0] == 1
    assert contents(Path("far")) == contents(Path("out")) and len(contents(Path("far"))) == 2 * 5


def test_a_stopped_batch_ends_its_jobs_and_the_next_sees_an_edited_provider(monkeypatch):
    save_trouble(MODELS / "a.onnx", "wait")
    monkeypatch.syspath_prepend(MODELS.absolute())
    with LocalCluster(n_workers=1, threads_per_worker=1, **LOCAL) as cluster:
        flags = ["--provider", "trouble", "--scheduler", cluster.scheduler_address]
        for end in subprocess.Popen.terminate, subprocess.Popen.kill:
            command = [sys.executable, "-m", "onnx2mnn", "batch", "a.onnx", "-o", "../far", *flags]
            with subprocess.Popen(command, cwd=MODELS) as client:
                worker = psutil.Process(waiting_processes(MODELS)[0])
                end(client)
            eventually(lambda: is_gone(worker))  # noqa: B023
            (MODELS / "pid").unlink()
        (MODELS / "go").touch()
        assert statuses(MODELS, *flags, out="far") == {"a.mnn": "converted"}
        first = Path("far/a.mnn").read_bytes()
        (MODELS / "trouble.py").write_text(TROUBLE.replace("else 1", "else 10"))
        assert statuses(MODELS, *flags, out="far") == {"a.mnn": "converted"}
    assert Path("far/a.mnn").read_bytes() != first


def test_without_dask_the_package_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["batch", str(save(MODELS / "a.onnx")), "-o", "out", "--scheduler", "unused"]) == 2
    assert "dask[distributed]" in capsys.readouterr().err
