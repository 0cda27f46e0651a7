"""Keeping arrays out of memory until they are needed."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar, cast

T = TypeVar("T")


class Spool(AbstractContextManager["Spool"]):
    """A temporary file with no name, so that nothing else reads it and nothing is left when the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def keep(self, item: T) -> Callable[[], T]:
        """Write `item`, and return the function that reads it again."""
        start = self._file.seek(0, 2)
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)

        def read() -> T:
            self._file.seek(start)
            return cast(T, pickle.load(self._file))

        return read
