"""Whatever goes wrong, an output is the earlier one or the whole new one, and nothing else is left."""

import errno
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from onnx2mnn.converter.io import locking
from onnx2mnn.converter.io.output import check_output, recover, write_output
from onnx2mnn.errors import BadFileError, OutputError, UsageError
from tests.converter.load.models import link

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, locks or limits")

OLD = {"none": {}, "alone": {"m.mnn": b"old"}, "paired": {"m.mnn": b"old", "m.mnn.weight": b"old weights"}}
NEW = {"alone": {"m.mnn": b"new"}, "paired": {"m.mnn": b"new", "m.mnn.weight": b"new weights"}}


def write(folder, files, **options):
    weights = files.get("m.mnn.weight")
    write_output(folder / "m.mnn", [files["m.mnn"]], weights=weights and [memoryview(weights)], **options)


def lay(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def everything(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def visible(folder):
    return {name: data for name, data in everything(folder).items() if not name.startswith(".")}


def child(code, *arguments):
    prelude = "import sys; from pathlib import Path; from onnx2mnn.converter.io.output import write_output\n"
    return subprocess.Popen([sys.executable, "-c", prelude + code, *map(str, arguments)], stdout=subprocess.PIPE)


@pytest.fixture(params=["native", pytest.param("windows", marks=posix_only)])
def system(request, monkeypatch):
    """Windows as far as we rely on it: its lock call, which does not wait, and no removal of an open file."""
    if request.param == "native":
        return
    import fcntl

    opened, guard = {}, threading.RLock()
    real = SimpleNamespace(open=os.open, close=os.close, unlink=os.unlink)

    def lock(descriptor, mode, length):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PermissionError(errno.EACCES, "Permission denied") from None

    def open_(path, *arguments, **options):
        with guard:
            descriptor = real.open(path, *arguments, **options)
            opened[descriptor] = Path(path)
            return descriptor

    def close(descriptor):
        with guard:
            opened.pop(descriptor, None)
            real.close(descriptor)

    def unlink(path, **options):
        with guard:
            if Path(path) in opened.values():
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            real.unlink(path, **options)

    monkeypatch.setattr(locking, "WINDOWS", True)
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(locking=lock, LK_NBLCK=2))
    monkeypatch.setitem(sys.modules, "fcntl", None)
    for name, function in {"open": open_, "close": close, "unlink": unlink}.items():
        monkeypatch.setattr(os, name, function)


@pytest.mark.parametrize("new", NEW)
@pytest.mark.parametrize("old", OLD)
def test_the_new_files_replace_the_old(tmp_path, system, old, new):
    write(lay(tmp_path, OLD[old]), NEW[new])
    assert everything(tmp_path) == NEW[new]


def test_missing_folders_are_made_and_long_names_work(tmp_path):
    path = tmp_path / "a/b" / ("n" * 250)
    write_output(path, [b"a", b"b"])
    assert everything(path.parent) == {path.name: b"ab"}


@posix_only
def test_a_private_output_stays_private(tmp_path):
    (lay(tmp_path, OLD["alone"]) / "m.mnn").chmod(0o600)
    write(tmp_path, NEW["alone"])
    assert (tmp_path / "m.mnn").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("stage", ["chunks", "weights", "before_commit"])
@pytest.mark.parametrize(
    ("fault", "seen"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), OutputError),
        (KeyboardInterrupt(), KeyboardInterrupt),
        (BadFileError("it changed"), BadFileError),
    ],
)
def test_a_fault_while_writing_keeps_the_old_pair(tmp_path, stage, fault, seen):
    def fail():
        raise fault

    def failing():
        yield b"half"
        fail()

    arguments = {"chunks": [b"new"], "weights": [b"new"], stage: fail if stage == "before_commit" else failing()}
    with pytest.raises(seen):
        write_output(lay(tmp_path, OLD["paired"]) / "m.mnn", **arguments)
    assert everything(tmp_path) == OLD["paired"]


@posix_only
def test_a_write_that_the_system_cuts_short(tmp_path):
    code = """import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
try: write_output(Path(sys.argv[1]), [bytes(100)])
except Exception as error: print(repr(error))"""
    said, _ = child(code, lay(tmp_path, OLD["paired"]) / "m.mnn").communicate()
    assert b"OutputError" in said and everything(tmp_path) == OLD["paired"]


def test_a_read_only_folder(tmp_path, monkeypatch):
    """Simulated, since permissions do not bind an administrator."""

    def mkdir(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    lay(tmp_path, OLD["paired"])
    monkeypatch.setattr(os, "mkdir", mkdir)
    with pytest.raises(OutputError, match="Read-only"):
        write(tmp_path, NEW["alone"])
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(OutputError, match="read-only"):
        check_output(tmp_path / "m.mnn")
    assert everything(tmp_path) == OLD["paired"]


def test_paths_that_cannot_be_outputs(tmp_path):
    lay(tmp_path, OLD["alone"])
    with pytest.raises(UsageError, match="is a folder"):
        check_output(tmp_path)
    with pytest.raises(OutputError, match="not a folder"):
        check_output(tmp_path / "m.mnn/sub/x")


@pytest.mark.parametrize("name", ["m.mnn", "m.mnn.weight"])
@pytest.mark.parametrize("alias", [Path.hardlink_to, link, None])
def test_an_input_is_never_overwritten(tmp_path, name, alias):
    source = lay(tmp_path, {"source" if alias else name: b"input"}) / ("source" if alias else name)
    if alias:
        alias(tmp_path / name, source)
    with pytest.raises(UsageError, match="overwrite the input"):
        write(tmp_path, NEW["alone"], sources=[source])
    assert (tmp_path / name).read_bytes() == b"input"


def test_a_planted_scratch_folder_leads_nowhere(tmp_path):
    link(tmp_path / ".m.mnn.onnx2mnn-tmp", lay(tmp_path / "other", OLD["alone"]))
    with pytest.raises(OutputError, match="is a link"):
        write(tmp_path, NEW["alone"])
    assert everything(tmp_path / "other") == OLD["alone"]


class Killed(BaseException):
    pass


def interrupted(action, step, fault, for_good):
    """Run `action` with `fault` at its `step`th rename or removal, and `for_good` at all later ones, as in a kill."""
    steps = itertools.count()

    def guarded(function):
        def call(*arguments, **options):
            now = next(steps)
            if now == step or (for_good and now > step):
                raise fault
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in "replace", "unlink", "rmdir":
            patch.setattr(os, name, guarded(getattr(os, name)))
        try:
            action()
        except (Killed, KeyboardInterrupt, OutputError):
            return True
    return False


@pytest.mark.parametrize("new", NEW)
@pytest.mark.parametrize("old", OLD)
def test_a_kill_at_each_step_and_another_at_each_step_of_the_recovery(tmp_path, old, new):
    for first in itertools.count():
        for second in itertools.count():
            folder = lay(tmp_path / f"{first}-{second}", OLD[old])
            if not interrupted(lambda folder=folder: write(folder, NEW[new]), first, Killed, True):
                return
            assert visible(folder) in (OLD[old], NEW[new]) or "m.mnn" not in visible(folder)
            again = interrupted(lambda folder=folder: recover(folder / "m.mnn"), second, Killed, True)
            assert visible(folder) in (OLD[old], NEW[new]) or "m.mnn" not in visible(folder)
            recover(folder / "m.mnn")
            assert everything(folder) in (OLD[old], NEW[new])
            if not again:
                break


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("step", range(6))
def test_a_fault_between_the_renames_is_undone_at_once(tmp_path, fault, step):
    assert interrupted(lambda: write(lay(tmp_path, OLD["paired"]), NEW["paired"]), step, fault, False)
    assert everything(tmp_path) == OLD["paired"]


def test_recovery_leaves_a_model_that_was_put_there_since(tmp_path):
    interrupted(lambda: write(lay(tmp_path, OLD["paired"]), NEW["paired"]), 5, Killed, True)
    theirs = {"m.mnn": b"theirs", "m.mnn.weight": b"their weights"}
    recover(lay(tmp_path, theirs) / "m.mnn")
    assert everything(tmp_path) == theirs


def test_windows_waits_for_a_file_that_is_briefly_held(tmp_path, system):
    failed = interrupted(lambda: write(tmp_path, NEW["alone"]), 0, PermissionError(errno.EACCES, "denied"), False)
    assert everything(tmp_path) == (NEW["alone"] if locking.WINDOWS else {}) and failed != locking.WINDOWS


@posix_only
def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    write(tmp_path, NEW["paired"])
    assert everything(tmp_path) == NEW["paired"]


def test_windows_waits_for_a_scratch_folder_that_is_briefly_held(tmp_path, system, monkeypatch):
    if not locking.WINDOWS:
        pytest.skip("only Windows holds a folder while it tries to remove it")
    listdir, denials = os.listdir, [PermissionError(errno.EACCES, "Sharing violation")]

    def denied_once(folder):
        if denials:
            raise denials.pop()
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", denied_once)
    write(tmp_path, NEW["alone"])
    assert not denials and everything(tmp_path) == NEW["alone"]


def test_runs_on_one_output_take_turns(tmp_path, system):
    seen = []

    def run(mark):
        for _ in range(10):
            files = {"m.mnn": mark, "m.mnn.weight": mark}
            write(tmp_path, files, before_commit=lambda: seen.append(set(visible(tmp_path).values())))

    threads = [threading.Thread(target=run, args=(bytes([mark]),)) for mark in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [len(marks) for marks in seen] == [0] + [1] * 39
    assert set(everything(tmp_path)) == {"m.mnn", "m.mnn.weight"}


FOR_EVER = """import itertools
for turn in itertools.count():
    body = [bytes([turn % 256]) * 1000] * 50
    write_output(Path(sys.argv[1]), [b"P" if turn % 3 else b"A", *body], weights=body if turn % 3 else None)
    if not turn: print(flush=True)"""


def assert_whole(files):
    kind, body = files["m.mnn"][:1], files["m.mnn"][1:]
    assert body == body[:1] * 50_000
    assert files == {"m.mnn": kind + body} | ({"m.mnn.weight": body} if kind == b"P" else {})


def test_fifty_kills_at_random_moments(tmp_path):
    rng = random.Random(0)
    for turn in range(50):
        with child(FOR_EVER, tmp_path / "m.mnn") as process:
            try:
                assert process.stdout.readline()
                time.sleep(rng.random() / 200)
            finally:
                process.send_signal(signal.SIGTERM) if turn % 5 == 0 else process.kill()
        if "m.mnn" in visible(tmp_path):
            assert_whole(visible(tmp_path))
        if turn % 2:  # otherwise the next child recovers
            recover(tmp_path / "m.mnn")
            assert_whole(everything(tmp_path))
