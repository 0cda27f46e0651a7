"""Collects the table of the runtime's quirks, each of whose rows stands beside its guard."""

from __future__ import annotations

import importlib
import pkgutil

from onnx2mnn.transforms import backend
from onnx2mnn.transforms.backend.guarding import Guard
from onnx2mnn.transforms.backend.quirk import Quirk


def collect_quirks() -> list[Quirk]:
    """Collect every quirk of the back end with its way round, sorted by name."""
    rows = dict[str, Quirk]()
    for module in pkgutil.walk_packages(backend.__path__, f"{backend.__name__}."):
        for item in vars(importlib.import_module(module.name)).values():
            if isinstance(item, Guard):
                summary = " ".join((item.function.__doc__ or "").split("\n\n")[0].split())
                rows[item.name] = item.quirk._replace(way_round=summary)
            elif isinstance(item, Quirk):
                rows.setdefault(item.name, item)
    return [rows[name] for name in sorted(rows)]
