"""The form that all our JSON reports share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from onnx2mnn.version import VERSION


def report_of(format_version: int, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Plain data that starts with its versions. A figure that is not finite becomes the text "inf" or "nan"."""
    return {"format": format_version, "onnx2mnn": VERSION, **_plain(fields)}


def json_text(report: Mapping[str, Any]) -> str:
    import json  # `--help` imports this module

    return json.dumps(report, indent=2) + "\n"


def _plain(item: Any) -> Any:
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value) for value in item]
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item
