"""Holds what reading images and reading sound have in common."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any, NamedTuple

from onnx2mnn.converter.samples.matching import format_dims
from onnx2mnn.converter.samples.sizes import InputSpec
from onnx2mnn.errors import UsageError, printable
from onnx2mnn.schema.lazy import Array


class PreparedInput(NamedTuple):
    """Holds a file as a model's input, and what was done to it, in words that are the same for similar files."""

    array: Array
    steps: list[str]


def import_library(module: str, package: str, path: Path) -> Any:
    """Import a library of the `media` extra."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        cause = f"reading {path} needs {package} ({error})"
        raise UsageError(printable(f"{cause}; get it with: pip install {package}")) from None


def list_fixed_sizes(spec: InputSpec, default: list[int | None]) -> list[int | None]:
    """Return the sizes of an input, with None for a dynamic one. An input of unknown rank gets `default`."""
    return default if spec.dims is None else [dim if isinstance(dim, int) else None for dim in spec.dims]


def make_misfit_error(path: Path, found: str, spec: InputSpec, remedy: str = "") -> UsageError:
    remedy = remedy or "prepare it yourself, in an .npz or in a function that is given as FILE.py:FUNCTION"
    cause = f"{found} does not fit input '{spec.name}', which is {spec.dtype} {format_dims(spec)}"
    return UsageError(printable(f"{path}: {cause}; {remedy}"))
