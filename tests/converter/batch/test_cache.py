"""What makes a job run again. Jobs are done in this process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onnx2mnn.converter.batch import work
from onnx2mnn.converter.batch.planning import plan_jobs
from onnx2mnn.converter.batch.report import choose_exit_status
from tests import ROOT
from tests.converter.batch.support import TROUBLE, save, save_trouble

MODEL, OUTPUT, PROVIDER = Path("models/a.onnx"), Path("out/a.mnn"), Path("models/trouble.py")
VERIFY = {"verify": True, "onnx_engine": "reference", "mnn_engine": "reference"}


def run(source=MODEL, folder="out", **flags):
    (job,) = plan_jobs([source], Path(folder), flags)
    return work.perform(job)


def flip_last_byte(path):
    """With the size and the time kept, so that only the content tells."""
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def record():
    return next(Path("out").rglob("*.json"))


CHANGES = {
    "model": lambda: save(MODEL, "y = Relu (x)"),
    "external data": lambda: flip_last_byte(MODEL.with_suffix(".bin")),
    "provider": lambda: PROVIDER.write_text(TROUBLE + "\n# edited"),
    "output": lambda: flip_last_byte(OUTPUT),
    "output deleted": OUTPUT.unlink,
    "weights": lambda: flip_last_byte(Path("out/a.mnn.weight")),
    "weights deleted": Path("out/a.mnn.weight").unlink,
    "record damaged": lambda: record().write_text("[1"),
    "record from later": lambda: record().write_text(record().read_text().replace('"format": 1', '"format": 2')),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_redone_once(change):
    save(MODEL, external=True)
    PROVIDER.write_text(TROUBLE)
    flags = {"providers": [str(PROVIDER)], "external_weights": True}
    assert run(**flags).status == "converted"
    CHANGES[change]()
    assert [run(**flags).status for _ in range(2)] == ["converted", "up-to-date"]


def test_options_and_our_version_are_in_the_key(monkeypatch):
    save(MODEL)
    assert [run().status, run(fp16=True).status, run(fp16=True).status] == ["converted", "converted", "up-to-date"]
    (job,) = plan_jobs([MODEL], Path("out"), {"fp16": True})
    monkeypatch.setattr(work, "compute_code_version", lambda: "9.9")
    assert "install the same one" in work.perform(job).message
    assert work.perform(job._replace(version="9.9")).status == "converted"


def test_other_code_under_the_same_version_number_converts_again():
    def status():
        words = [sys.executable, "-m", "onnx2mnn", "batch", "models", "-o", "out", "-j1"]
        return subprocess.check_output(words, env=os.environ | {"PYTHONPATH": "site"}, text=True).split()[-1]

    save(MODEL)
    checkout, copy = ROOT, Path("site/onnx2mnn")
    parts = ("converter", "runtime_ref", "schema", "transforms")
    shutil.copytree(checkout / "src/onnx2mnn", copy, ignore=shutil.ignore_patterns(*parts))
    for name in parts:
        shutil.copytree(checkout / name, copy / name)
    rule = copy / "transforms/frontend/rules/casting.py"
    rule.write_bytes(rule.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    assert (run().status, status()) == ("converted", "up-to-date")
    rule.write_bytes(rule.read_bytes() + b"# fixed")
    assert status() == "converted"


def test_a_provider_that_is_edited_during_a_batch_leaves_no_record():
    save_trouble(MODEL, "fine")
    server, (job,) = work.JobServer(), plan_jobs([MODEL], Path("out"), {"providers": [str(PROVIDER)]})
    assert server.perform(job.to_wire()).status == "converted"
    PROVIDER.write_text(TROUBLE + "\n# edited")
    assert "changed during the batch" in server.perform(job.to_wire()).message


def test_the_key_tells_the_modules_of_a_package_apart_and_follows_their_helpers(monkeypatch):
    save_trouble(MODEL, "fine")
    package = Path("site/two_providers")
    package.mkdir(parents=True)
    for name, text in {"__init__": "", "helper": "", "a": TROUBLE, "b": TROUBLE.replace("else 1", "else 3")}.items():
        (package / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(package.parent.absolute())
    found = [run(providers=[f"two_providers.{name}"]).status for name in "abb"]
    assert found == ["converted", "converted", "up-to-date"]
    (package / "helper.py").write_text("# edited")
    assert run(providers=["two_providers.b"]).status == "converted"


def test_a_fresh_checkout_with_a_restored_cache_writes_nothing():
    save(MODEL, "n = NonZero (x) y = Cast <to=1> (n)")
    notes = run().notes
    shutil.copytree("models", "checkout", copy_function=shutil.copyfile)
    shutil.copytree("out", "restored")
    files = [path for path in Path("restored").rglob("*") if path.is_file()]
    before = [(path.stat().st_ino, path.stat().st_mtime_ns) for path in files]
    outcome = run(Path("checkout"), "restored")
    assert (outcome.status, outcome.notes) == ("up-to-date", notes) and notes
    assert [(path.stat().st_ino, path.stat().st_mtime_ns) for path in files] == before


def test_a_model_that_changes_after_it_is_hashed_is_not_remembered(monkeypatch):
    save(MODEL)
    convert = work.convert_model
    with monkeypatch.context() as patch:
        patch.setattr(work, "convert_model", lambda *given, **_: save(MODEL, "y = Neg (x)") and convert(*given))
        assert "changed while" in run().message
    save(MODEL)
    assert run().status == "converted"


def test_a_pass_is_remembered_for_its_inputs_and_tolerances():
    save(MODEL)
    np.savez("x.npz", x=np.ones((2, 32), np.float32))
    assert run().verification is None
    first, second = (run(**VERIFY, inputs="x.npz") for _ in range(2))
    assert first.status == "up-to-date" and first.verification["ok"] and second.verification is None
    assert run(**VERIFY, inputs="x.npz", rtol=1e-5).verification["ok"]
    np.savez("x.npz", x=np.ones((3, 32), np.float32))
    assert run(**VERIFY, inputs="x.npz", rtol=1e-5).verification["ok"]
    assert run(**VERIFY, inputs="nowhere.npz").status == "error"


def save_rows(path, value=1.0):
    Path(path).parent.mkdir(exist_ok=True)
    np.save(path, np.full((2, 32), value, np.float32))


SAMPLE_CHANGES = {
    "a file in a folder": lambda: flip_last_byte(Path("data/a.npy")),
    "a new file": lambda: save_rows("data/deeper/b.npy"),
    "a second source": lambda: save_rows("other.npy", 2),
    "what a function reads": lambda: save_rows("read.npy", 2),
    "what a function imports": lambda: Path("near.py").write_text("GAIN = 2"),
}


@pytest.mark.parametrize("change", SAMPLE_CHANGES)
def test_a_change_in_any_source_of_samples_is_verified_once(change):
    save(MODEL)
    for path in ("data/a.npy", "other.npy", "read.npy"):
        save_rows(path)
    Path("near.py").write_text("GAIN = 1")
    Path("feeds.py").write_text("import near, numpy\ndef rows(): yield {'x': numpy.load('read.npy') * near.GAIN}")
    Path("all.toml").write_text(
        f'[[models]]\npath = "{MODEL.as_posix()}"\ninputs = ["data", "other.npy", "feeds.py:rows"]'
    )
    names = [entry["name"] for entry in run(Path("all.toml"), **VERIFY).verification["runs"]]
    assert names == ["data/a.npy", "other.npy", "feeds.py:rows #1"]
    Path("data/notes.txt").write_text("no sample")
    assert run(Path("all.toml"), **VERIFY).message == "verified in an earlier run"
    SAMPLE_CHANGES[change]()
    again = run(Path("all.toml"), **VERIFY)
    assert again.status == "up-to-date" and again.verification["ok"]
    assert run(Path("all.toml"), **VERIFY).message == "verified in an earlier run"


def test_a_failed_verification_fails_again_until_the_tolerance_allows_it():
    save_trouble(MODEL, "wrong")
    flags = VERIFY | {"providers": [str(PROVIDER)]}
    assert [run(**flags).status for _ in range(2)] == ["differs", "differs"]
    assert run(**flags, atol=1.5).status == "up-to-date"
    PROVIDER.write_text(TROUBLE.replace("how: x + 1", "how: 1 / 0"))
    assert choose_exit_status([(None, run(**flags))]) == 3
