"""Parses the limits that a user puts on the metrics of outputs."""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from onnx2mnn.errors import UsageError
from onnx2mnn.option import need

Limits: TypeAlias = Mapping[str, Mapping[str, float]]
_METRICS = r"rel_l2|error|cosine|psnr|iou|top[1-9][0-9]{0,5}"


def parse_limits(limits: Any) -> dict[str, dict[str, float]] | None:
    try:
        figures = {str(name): {str(m): float(x) for m, x in own.items()} for name, own in dict(limits or {}).items()}
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise UsageError('limits must map an output\'s name, or "*", to limits such as {"top1": 0.99}') from None
    for metric, limit in (pair for own in figures.values() for pair in own.items()):
        known = "top1, top5 or another topK, cosine, psnr, iou, rel_l2 and error"
        need(re.fullmatch(_METRICS, metric), f"there is no metric '{metric}'; there are {known}")
        unbounded = metric in ("psnr", "rel_l2", "error")
        span = "a number, 0 or more" if unbounded else "from 0 to 1"
        need(0 <= limit < math.inf and (unbounded or limit <= 1), f"the limit for {metric} must be {span}")
    return figures or None
