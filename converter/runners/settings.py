"""Declares the options that say where and for how long a real engine runs. `verify`, `bench` and `batch` share them."""

import os
import shlex
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, TypeAlias

from onnx2mnn.converter.io.paths import StrPath
from onnx2mnn.errors import UsageError
from onnx2mnn.option import Option, need
from onnx2mnn.transforms.target import BackendName

_LONGEST_WAIT = 1e6  # seconds; timers overflow not far above
_SECONDS = "a positive number of seconds", lambda x: x > 0


def split_command(given: Any, folder: StrPath = ".") -> list[str] | None:
    """Split a command into its words. Text is split as by a shell, unless it is the path of a file from `folder`."""
    if given is None:
        return None
    if isinstance(given, os.PathLike):
        given = [os.path.abspath(given)]
    elif isinstance(given, str):
        try:
            escaped = given.replace("\\", "\\\\") if os.name == "nt" else given  # there a backslash is part of a path
            given = [given] if os.path.isfile(os.path.join(folder, given)) else shlex.split(escaped)
        except ValueError as error:
            raise UsageError(f"mnn_python is not a command: {str(error).lower()}") from None
    words = (
        [os.fspath(x) if isinstance(x, os.PathLike) else x for x in given] if isinstance(given, list | tuple) else []
    )
    is_command = words and words[0] and all(isinstance(word, str) and "\0" not in word for word in words)
    need(is_command, 'mnn_python must be a command that starts Python, such as "ssh board python3"')
    return [os.path.expanduser(words[0]), *words[1:]]


DEFAULT_TIMEOUT = 300
Timeout: TypeAlias = Annotated[
    float, Option("How long one run on a real engine may take.", "SECONDS", _SECONDS, partial(min, _LONGEST_WAIT))
]
MnnPython: TypeAlias = Annotated[
    str | Sequence[StrPath] | None,
    Option(
        "Run MNN in the Python that this starts, such as 'ssh board python3'.",
        "COMMAND",
        ("", lambda _: True),
        split_command,
    ),
]
BackendOption: TypeAlias = Annotated[BackendName, Option("The backend that MNN runs the file on. By default the CPU.")]
