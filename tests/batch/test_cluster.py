"""A Dask cluster on this machine's loopback interface."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from distributed import LocalCluster

from onnx2mnn.converter.cli import main
from tests.batch.support import batch, contents, save, save_trouble, statuses, waiting_processes

MODELS = Path("models")


def test_a_cluster_that_loses_a_worker_gives_the_same_bytes():
    for number in range(4):
        save(MODELS / f"{number}.onnx", weight=number)
    save_trouble(MODELS / "crash.onnx", "kill")
    flags = save_trouble(MODELS / "slow.onnx", "wait")
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, ThreadPoolExecutor() as threads:
        running = threads.submit(statuses, MODELS, *flags, "--scheduler", cluster.scheduler_address, out="far")
        dask_worker = psutil.Process(waiting_processes(MODELS)[1])
        assert dask_worker in psutil.Process().children(recursive=True)
        (MODELS / "go").touch()
        dask_worker.kill()
        found = running.result(120)
    assert found.pop("crash.mnn") == "crashed" and set(found.values()) <= {"converted", "up-to-date"}
    assert batch(MODELS, *flags)[0] == 1
    assert contents(Path("far")) == contents(Path("out")) and len(contents(Path("far"))) == 2 * 5


def test_without_dask_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["batch", str(save(MODELS / "a.onnx")), "-o", "out", "--scheduler", "unused"]) == 2
    assert "dask[distributed]" in capsys.readouterr().err
