"""Tells one state of our own code from another. The version number cannot: a fix need not change it."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
from pathlib import Path

import onnx2mnn
from onnx2mnn.version import VERSION

_PARTS = ("converter", "runtime_ref", "schema", "transforms")


@functools.cache
def compute_code_version() -> str:
    """Return our version with a digest of our source, the same in a wheel and in a checkout on any system."""
    files = {path.name: path for path in Path(onnx2mnn.__path__[0]).glob("*.py")}
    for name in _PARTS:  # in a checkout they are not inside the package's folder
        spec = importlib.util.find_spec(f"onnx2mnn.{name}")
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        files |= {f"{name}/{path.relative_to(folder).as_posix()}": path for path in folder.rglob("*.py")}
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        if not path.name.startswith("."):  # an editor's or a file manager's
            digest.update(b"%s\0%s\0" % (name.encode(), path.read_bytes().replace(b"\r\n", b"\n")))
    return f"{VERSION}+{digest.hexdigest()[:16]}"
