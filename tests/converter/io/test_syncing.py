"""What is renamed into place is on the disk first, and so is its name before a command returns."""

import errno
import os
import stat
from pathlib import Path

import pytest

from onnx2mnn.converter.io import locking
from onnx2mnn.converter.io.folders import write_folder
from onnx2mnn.converter.io.output import write_file, write_output
from onnx2mnn.converter.io.syncing import sync_folder
from onnx2mnn.errors import OutputError

WRITERS = {
    "model": lambda path: write_output(path, [b"new"]),
    "pair": lambda path: write_output(path, [b"new"], weights=[b"new ", b"weights"]),
    "report": lambda path: write_file(path, b"new"),
    "folder": lambda path: write_folder(
        path, {"a": [b"one"], "b": [b"two"]}, lambda _: (), lambda _: None, lambda: None
    ),
}


@pytest.fixture(autouse=True)
def plain_fsync(monkeypatch):
    """macOS has a stronger call, and falls back on fsync where that fails."""

    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if os.name == "posix":
        monkeypatch.setattr("fcntl.fcntl", refuse)


def fail_syncs(monkeypatch, code):
    def fsync(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("writer", WRITERS)
def test_contents_are_synced_before_each_rename_and_names_after_it(tmp_path, monkeypatch, writer):
    sizes, unsynced_folders, replace = {}, {tmp_path.stat().st_ino}, os.replace

    def fsync(descriptor):
        status = os.fstat(descriptor)
        sizes[status.st_ino] = status.st_size
        unsynced_folders.discard(status.st_ino)

    def checked_replace(source, target):
        assert locking.WINDOWS or not unsynced_folders
        for status in (path.stat() for path in (source, *Path(source).glob("*"))):
            if stat.S_ISREG(status.st_mode) or not locking.WINDOWS:
                assert sizes.get(status.st_ino) == status.st_size
        replace(source, target)
        unsynced_folders.update(path.parent.stat().st_ino for path in (source, target))

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "replace", checked_replace)
    WRITERS[writer](tmp_path / "made" / "out")
    assert (tmp_path / "made" / "out").exists()
    assert locking.WINDOWS or not unsynced_folders


@pytest.mark.parametrize("writer", WRITERS)
def test_a_disk_that_fails_to_sync_gives_an_error_and_no_output(tmp_path, monkeypatch, writer):
    fail_syncs(monkeypatch, errno.EIO)
    with pytest.raises(OutputError, match="cannot write"):
        WRITERS[writer](tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_system_that_cannot_sync_is_still_written_to(tmp_path, monkeypatch, writer):
    fail_syncs(monkeypatch, errno.EINVAL)
    WRITERS[writer](tmp_path / "out")
    assert (tmp_path / "out").exists()


def test_a_folder_that_cannot_be_opened_is_not_synced(tmp_path, monkeypatch):
    def deny(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    fail_syncs(monkeypatch, errno.EIO)
    monkeypatch.setattr(os, "open", deny)
    sync_folder(tmp_path)
