"""Reads the TOML files that users write: manifests and plans."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnx2mnn import limits
from onnx2mnn.errors import UsageError, printable


def read_toml(path: Path, if_too_large: str) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(limits.MAX_MANIFEST_BYTES + 1)
        if len(data) > limits.MAX_MANIFEST_BYTES:
            raise UsageError(f"it is over {limits.MAX_MANIFEST_BYTES >> 20} MiB; {if_too_large}")
        top = tomllib.loads(data.decode("utf-8-sig"))
        _check_integers("", top)
        return top
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8, which TOML requires; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        hint = "; write paths with forward slashes" if "\\" in str(error) or "hex value" in str(error) else ""
        raise UsageError(f"it is not valid TOML: {error}{hint}") from None


def _check_integers(key: str, value: object) -> None:
    """Refuse an integer that is too large for TOML.

    TOML's integers have 64 bits. Python's parser reads any size, even one that it cannot print.
    """
    if isinstance(value, int) and value.bit_length() > 63:
        raise ValueError(f"an integer in '{key}' is too large")
    if isinstance(value, dict | list):
        for pair in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            _check_integers(*pair)


@contextmanager
def locate_errors(place: str) -> Iterator[None]:
    """Put `place` in front of the message of any `UsageError` that the block raises."""
    try:
        yield
    except UsageError as error:
        raise UsageError(printable(f"{place}: {error}")) from None
