"""Gives all our JSON reports one form."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from onnx2mnn.version import VERSION


def make_report(format_version: int, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` as plain data, after the versions of the format and of onnx2mnn.

    A figure that is not finite becomes the text "inf" or "nan".
    """
    return {"format": format_version, "onnx2mnn": VERSION, **_make_plain(fields)}


def format_json(report: Mapping[str, Any]) -> str:
    import json  # `--help` imports this module

    return json.dumps(report, indent=2) + "\n"


def _make_plain(item: Any) -> Any:
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Mapping):
        return {key: _make_plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_make_plain(value) for value in item]
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item
