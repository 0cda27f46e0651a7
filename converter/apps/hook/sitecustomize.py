"""Replaces ONNX Runtime's session class once the app imports it.

`record` and `run` put this folder first on PYTHONPATH, so every Python that the app starts imports this module.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # every process pays for these imports, and `typing` is slow
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"


def _import_ours(folder: str, name: str) -> Any:
    """Import a module from a folder of the converter, as a package of its own. The app need not have onnx2mnn."""
    package = importlib.machinery.ModuleSpec(f"onnx2mnn_{os.path.basename(folder)}", None, is_package=True)
    package.submodule_search_locations = [os.path.normpath(os.path.join(_HERE, "..", "..", folder))]
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    return importlib.import_module(f"{package.name}.{name}")


class _SessionFinder:
    """Finds the module that defines `InferenceSession`, and replaces the class before anything else can see it."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> Any:
        if name != _SESSIONS:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_replace(module: Any) -> None:
                execute(module)
                if module.__name__ == _SESSIONS:  # one loader may serve many modules
                    sessions, wire = _import_ours("apps/in_app", "sessions"), _import_ours("io", "wire")
                    module.InferenceSession = sessions.make_class(module.InferenceSession, wire)

            spec.loader.exec_module = execute_and_replace
        return spec


def _run_hidden_sitecustomize() -> None:
    """Run the module of this name that Python would have found without us."""
    path = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if "ONNX2MNN_APP" in os.environ:
        sys.meta_path.insert(0, _SessionFinder())
    _run_hidden_sitecustomize()
