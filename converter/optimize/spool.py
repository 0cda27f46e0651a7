"""Keeps arrays out of memory until they are needed."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TypeVar, cast

import numpy as np

from onnx2mnn.errors import OutputError, printable
from onnx2mnn.schema.lazy import Array, Lazy, cut

T = TypeVar("T")


class Spool:
    """Keeps data in a temporary file with no name, so that nothing else reads it.

    It goes when nothing refers to it any more.
    """

    def __init__(self) -> None:
        with _explain_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close, self._file)

    def keep(self, item: T) -> Callable[[], T]:
        """Write `item`, and return the function that reads it again."""
        start = self._file.seek(0, 2)
        with _explain_errors():
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()

        def read() -> T:
            self._file.seek(start)
            return cast(T, pickle.load(self._file))

        return read

    def keep_array(self, array: Array) -> Lazy:
        """Write `array`, and return a lazy array that reads it again, a few rows at a time."""
        start = self._file.seek(0, 2)
        with _explain_errors():
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        return _Spooled(self, start, array)

    def read(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)


class _Spooled(Lazy):
    def __init__(self, spool: Spool, start: int, like: Array) -> None:
        super().__init__(like.shape, like.dtype, object())
        self._spool, self._start = spool, start

    def read(self) -> Array:
        return self.part(0, 0, self.shape[0])

    def part(self, axis: int, start: int, stop: int) -> Array:
        if axis:
            return cut(self.read(), axis, start, stop)
        row = self.nbytes // self.shape[0]
        data = self._spool.read(self._start + start * row, (stop - start) * row)
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])


@contextmanager
def _explain_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = (
            f"cannot write a scratch file in {tempfile.tempdir or 'the temporary folder'}: {error.strerror or error}"
        )
        raise OutputError(
            printable(f"{cause}; free some space there, or set TMPDIR to a folder on another disk")
        ) from error


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing repeats a write that has failed
        file.close()
