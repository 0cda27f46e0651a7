"""Locks a scratch folder, so that one process holds it at a time. The system releases it when its holder dies."""

from __future__ import annotations

import errno
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

LOCK_NAME = "lock"
WINDOWS = sys.platform == "win32"

_NO_LOCKS_HERE = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Create `folder`, wait for its lock, and remove it at the end unless something is left in it."""
    lock = folder / LOCK_NAME
    try:
        descriptor = _acquire(lock)
        try:
            yield
        finally:
            _release(descriptor, lock)
    finally:
        with suppress(OSError):
            folder.rmdir()


def retry_if_denied(action: Callable[[], T]) -> T:
    """Retry while Windows denies access, as it does while a file is being removed or a virus scanner reads it."""
    for pause in (0.01, 0.05, 0.2, 1.0) if WINDOWS else ():
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()


def _open(lock: Path) -> int | None:
    with suppress(FileExistsError):
        lock.parent.mkdir()
    if lock.parent.is_symlink():  # its holder empties the folder, so it must not lead elsewhere
        raise FileExistsError(errno.EEXIST, f"{lock.parent.name} is a link")
    try:
        return os.open(lock, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
    except FileNotFoundError:  # the last holder has just removed the folder
        if lock.parent.is_file():
            raise
        return None


def _acquire(lock: Path) -> int:
    while True:
        descriptor = retry_if_denied(lambda: _open(lock))
        if descriptor is None:
            continue
        try:
            _wait_for(descriptor)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), lock.stat()):  # else we hold a lock that was removed
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _wait_for(descriptor: int) -> None:
    system = importlib.import_module("msvcrt" if WINDOWS else "fcntl")
    while True:
        try:
            if WINDOWS:
                system.locking(descriptor, system.LK_NBLCK, 1)
            else:
                system.flock(descriptor, system.LOCK_EX)
            return
        except OSError as error:
            if error.errno in _NO_LOCKS_HERE:  # some network file systems
                return
            if not (WINDOWS and error.errno == errno.EACCES):
                raise
        time.sleep(0.02)


def _release(descriptor: int, lock: Path) -> None:
    """Unlock and remove a lock file: on POSIX while it is still locked, on Windows once nobody has it open."""
    if WINDOWS:
        os.close(descriptor)
    try:
        with suppress(OSError):
            lock.unlink()
    finally:
        if not WINDOWS:
            os.close(descriptor)
