"""The JSON report of a batch has each status and key that the manual shows."""

import json
from pathlib import Path

import click

from tests.converter.batch.support import batch, save, save_trouble
from tests.support import missing


def test_the_report_of_batch():
    for how in ("kill", "memory", "wait", "wrong"):
        flags = save_trouble(Path(f"models/{how}.onnx"), how)
    save(Path("models/good.onnx"))
    save(Path("models/unknown.onnx"), "y = Nonesuch (x)")
    Path("models/opaque.py").write_text(
        "from onnx2mnn.provider import operator\n"
        "op = operator('Opaque', domain='my', inputs={'x': None}, reference=lambda x: 1 / 0)(lambda b, x: x + 1)"
    )
    save(Path("models/opaque.onnx"), "y = my.Opaque (x)")
    Path("models/all.toml").write_text('[[models]]\npath = "."\n[[models]]\npath = "wait.onnx"\ntimeout = 0.5')
    flags += ["--provider", "models/opaque.py", "--verify", "--onnx-engine=reference", "--mnn-engine=reference", "-j1"]
    status, entries = batch("models/all.toml", *flags)
    assert {name.removesuffix(".mnn"): entry["status"] for name, entry in entries.items()} == {
        "good": "converted",
        "kill": "crashed",
        "memory": "error",
        "opaque": "unverified",
        "unknown": "refused",
        "wait": "timeout",
        "wrong": "differs",
    }
    report = json.loads(Path("report.json").read_text())
    assert (status, report["format"], report["ok"]) == (1, 1, False)
    assert not missing("format onnx2mnn ok summary models", report)
    assert not missing("model output ok status message problems notes bytes verification seconds", entries["good.mnn"])
    assert not missing("format status checks", entries["good.mnn"]["verification"])
    assert not missing("reason cause remedy node operator opset", entries["unknown.mnn"]["problems"][0])


def test_a_batch_that_is_stopped_reports_what_has_not_run(monkeypatch):
    def interrupt_once(*_, **__):
        monkeypatch.setattr(click, "echo", echo)
        raise KeyboardInterrupt

    echo, models = click.echo, [save(Path(f"{name}.onnx")) for name in "ab"]
    monkeypatch.setattr(click, "echo", interrupt_once)
    status, entries = batch(*models, "-j1")
    assert (status, entries["b.mnn"]["status"]) == (130, "not-run")
