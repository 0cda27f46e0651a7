"""Writes a file, or a model and its `.weight` file, so that no fault leaves half of it.

Everything is written in a locked scratch folder beside the output, then renamed. The runtime runs with whatever
`.weight` file it finds, so a pair is swapped with the model out of the way: old model out, old weights out, new weights
in, new model in. Until that last rename the new model waits under a name from `_WAITING`, which tells whoever holds the
lock next to undo the others.

Each file is synced before it is renamed, and the folders after each rename, so all this holds after a power cut too.
"""

from __future__ import annotations

import errno
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnx2mnn.converter.io import locking
from onnx2mnn.converter.io.syncing import create_synced, make_folder, rename, write_behind
from onnx2mnn.errors import OutputError, UsageError, printable
from onnx2mnn.option import need
from onnx2mnn.schema.naming import weights_of

_WAITING = _WAITING_ALONE, _WAITING_PAIRED = "v1-new-alone", "v1-new-paired"
_NEW_WEIGHTS, _OLD_MODEL, _OLD_WEIGHTS = "v1-new.weight", "v1-old", "v1-old.weight"

_REMEDIES = {
    errno.ENOSPC: "free some space, or write to another disk",
    errno.EDQUOT: "free some space, or write to another disk",
    errno.EFBIG: "write to a file system that takes larger files",
    errno.EACCES: "choose a folder that you can write to, and close programs that hold the file open",
}


def write_output(
    path: Path,
    chunks: Iterable[bytes | memoryview],
    *,
    weights: Iterable[bytes | memoryview] | None = None,
    sources: Sequence[Path] = (),
    before_commit: Callable[[], None] | None = None,
) -> None:
    """Replace `path` with `chunks`, and `<path>.weight` with `weights` or with nothing.

    `weights` is consumed first. `before_commit` runs once all is written, and may raise to keep the earlier output.
    """
    check_output(path, sources)
    with explain_write_errors(path), open_scratch(path, _settle) as scratch:
        new_weights = None if weights is None else _write_aside(scratch, weights, weights_of(path))
        new = _write_aside(scratch, chunks, path)
        if before_commit:
            before_commit()
        if new_weights or os.path.lexists(weights_of(path)):
            _swap_pair(scratch, path, new, new_weights)
        else:
            rename(new, path)


def write_file(path: Path, data: bytes | memoryview, sources: Sequence[Path] = ()) -> None:
    """Replace `path`, which is not a model and so has no `.weight` file."""
    check_output(path, sources)
    with explain_write_errors(path), open_scratch(path, _settle) as scratch:
        rename(_write_aside(scratch, [data], path), path)


@contextmanager
def stage_files(files: Mapping[Path, bytes]) -> Iterator[None]:
    """Write files aside, and put them in place after the block. So a fault in it, or in one of them, replaces none."""
    with ExitStack() as stack:
        staged = {}
        for path, data in sorted(files.items()):
            with explain_write_errors(path):
                staged[path] = _write_aside(stack.enter_context(open_scratch(path, _settle)), [data], path)
        yield
        for path, aside in staged.items():
            with explain_write_errors(path):
                rename(aside, path)


def check_output(path: Path, sources: Sequence[Path] = ()) -> None:
    """Refuse, without writing anything, an output that cannot or must not be written."""
    with explain_write_errors(path):
        need(path.name not in ("", ".."), f"the output {path} is a folder; name a file")
        for target in path, weights_of(path):
            if os.path.exists(target):
                _check_replaceable(target, sources)
        check_parent(path)


def check_parent(path: Path) -> None:
    """Raise an `OSError` if the folder of `path` could neither be made nor written to."""
    folder = next((parent for parent in path.parents if parent.exists()), path.parent)
    if not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, f"{folder} is not a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, f"the folder {folder} is read-only")


def recover(path: Path) -> None:
    """Put back what a killed run left aside, and remove its temporary files. Costs one `stat` if there are none."""
    if path.name and os.path.isdir(scratch_path(path)):
        with explain_write_errors(path), open_scratch(path, _settle):
            pass


def _check_replaceable(target: Path, sources: Sequence[Path]) -> None:
    status = target.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise UsageError(printable(f"the output {target} is {kind}; name a file"))
    for source in sources:
        with suppress(OSError):
            if os.path.samestat(status, source.stat()):
                raise UsageError(printable(f"writing {target} would overwrite the input {source}; name another output"))


def scratch_path(path: Path) -> Path:
    name = os.fsencode(path.name)
    return path.with_name(f".{path.name if len(name) < 200 else zlib.crc32(name)}.onnx2mnn-tmp")


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "choose another output path")
        raise OutputError(printable(f"cannot write {path}: {error.strerror or error}; {remedy}")) from error


@contextmanager
def open_scratch(path: Path, settle: Callable[[Path, Path], None]) -> Iterator[Path]:
    """Lock the scratch folder of `path`, and yield it.

    `settle` undoes an unfinished swap in it, before and after the block.
    """
    make_folder(path.parent)
    scratch = scratch_path(path)
    with locking.lock_folder(scratch):
        settle(scratch, path)
        try:
            yield scratch
        finally:
            settle(scratch, path)


def _write_aside(scratch: Path, chunks: Iterable[bytes | memoryview], replaces: Path) -> Path:
    aside = scratch / os.urandom(8).hex()  # so that runs cannot share a file even where locks do not work
    with create_synced(aside) as file:
        with suppress(OSError):
            aside.chmod(replaces.stat().st_mode & 0o777 | stat.S_IWUSR)
        write_behind(file, chunks)
    return aside


def _swap_pair(scratch: Path, path: Path, new: Path, new_weights: Path | None) -> None:
    waiting = scratch / (_WAITING_PAIRED if new_weights else _WAITING_ALONE)
    if new_weights:
        rename(new_weights, scratch / _NEW_WEIGHTS)
    rename(new, waiting)
    _rename_if_there(path, scratch / _OLD_MODEL)
    _rename_if_there(weights_of(path), scratch / _OLD_WEIGHTS)
    _rename_if_there(scratch / _NEW_WEIGHTS, weights_of(path))
    rename(waiting, path)


def _settle(scratch: Path, path: Path) -> None:
    """Undo an unfinished swap and empty `scratch`. If this is interrupted, running it again completes it."""
    left = _list_scratch(scratch)
    if left.intersection(_WAITING) and not os.path.lexists(path):
        if _WAITING_PAIRED in left and _NEW_WEIGHTS not in left:
            _rename_if_there(weights_of(path), scratch / _NEW_WEIGHTS)
        _rename_if_there(scratch / _OLD_WEIGHTS, weights_of(path))
        _rename_if_there(scratch / _OLD_MODEL, path)
    for name in sorted(_list_scratch(scratch), key=lambda name: name not in _WAITING):  # the marker goes first
        if name != locking.LOCK_NAME:
            (scratch / name).unlink()


def _list_scratch(scratch: Path) -> set[str]:
    """Return the names in a scratch folder.

    Windows denies the listing while the last holder of the lock tries to remove the folder.
    """
    return set(locking.retry_if_denied(lambda: os.listdir(scratch)))


def _rename_if_there(source: Path, target: Path) -> None:
    if os.path.lexists(source):
        rename(source, target)
