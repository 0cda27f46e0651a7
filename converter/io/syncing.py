"""Gets files and their names onto the disk, so that a power cut does not undo what was reported as written."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from onnx2mnn.converter.io import locking

_NO_SYNC_HERE = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EBADF}
_BATCH_BYTES = 4 << 20


@contextmanager
def create_synced(path: Path) -> Iterator[BinaryIO]:
    """Open a new file, whose contents are on the disk once the block has ended."""
    with path.open("xb") as file:
        yield file
        file.flush()
        _sync(file.fileno())


def write_behind(file: BinaryIO, chunks: Iterable[bytes | memoryview]) -> None:
    """Write each batch of chunks in a thread while the next is being made. Another syncs the file as it grows."""
    with ThreadPoolExecutor(2) as threads:
        writing = syncing = threads.submit(file.flush)
        batch, size = list[bytes | memoryview](), 0
        for chunk in chunks:
            batch.append(chunk)
            if (size := size + len(chunk)) >= _BATCH_BYTES:
                writing.result()
                writing, batch, size = threads.submit(file.writelines, batch), [], 0
                if syncing.done():
                    syncing.result()  # the system reports a failed write only once
                    syncing = threads.submit(_sync, file.fileno())
        writing.result()
        file.writelines(batch)
        syncing.result()


def sync_folder(folder: Path) -> None:
    """Put the names in `folder` on the disk. That needs it open, which Windows and an unreadable folder refuse."""
    if locking.WINDOWS:
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Make `folder` and its missing parents, and put their names on the disk."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def rename(source: Path, target: Path) -> None:
    """Move `source` over `target`, and sync both folders, so that renames reach the disk in the order of the calls."""
    locking.retry_if_denied(lambda: os.replace(source, target))
    for folder in dict.fromkeys([target.parent, source.parent]):
        sync_folder(folder)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # its fsync leaves the data in the drive's cache
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC_HERE:  # some network and virtual file systems
            raise
