"""The table of the runtime's quirks. A row stands beside its guard; those here need none, since no file meets them."""

from __future__ import annotations

import importlib
import pkgutil

from onnx2mnn.transforms import backend
from onnx2mnn.transforms.backend.guarding import Guard
from onnx2mnn.transforms.backend.quirk import Effect, Quirk

_AVOIDED = {
    "gather-float-offsets": ("`GatherElements` and `GatherND` work out offsets in float32.", "Gather whole rows."),
    "scatter-extremes": ("The scatters ignore `max` and `min`, and are wrong on integers.", "Sort, then assign."),
    "topk-ties": ("`TopKV2` and `NonMaxSuppressionV2` leave ties in the order of a heap.", "Sort the ties again."),
    "det-sign": ("`Det` loses the sign on a row swap, and rounds small pivots to 0.", "Eliminate in a loop."),
    "expm1-log1p": ("`EXPM1` and `LOG1P` lose small results.", "Use a series near 0."),
    "shift-modulo-32": ("A shift takes its count modulo 32.", "Select the result for other counts."),
    "negative-pads": ("`Padding` is wrong for negative counts.", "Slice."),
    "computed-groups": ("A grouped convolution is wrong unless its weight is stored.", "Multiply unfolded windows."),
    "deconvolution-groups": ("`Deconvolution` is wrong for groups, unless it is depthwise.", "Convolve by phases."),
    "pool-padding": ("`Pooling` pads a maximum with the edge, and its indices miss padded windows.", "Gather windows."),
    "interp-cubic": ("`Interp` is wrong for cubic filters, and for ties in nearest mode.", "Gather the taps."),
    "grid-sample-modes": ("`GridSample` rounds ties up, and cannot reflect.", "Gather; fold the grid first."),
    "roi-maxima": ("`ROIPooling` moves the edges of bins, and `ROIAlign` has another maximum.", "Gather the taps."),
    "random-restarts": ("Random ops restart one of two streams on every call.", "Take windows, or hash a counter."),
    "int8-groups": ("The integer kernels of low-memory mode have no groups.", "Convolve each group alone."),
    "int8-float-offset": ("`ConvInt8` to floats may add -128 times each filter's sum.", "Subtract one more row."),
}
WITHOUT_GUARDS = [Quirk(name, fault, Effect.MISSING_KERNEL, way_round=way) for name, (fault, way) in _AVOIDED.items()]


def all_quirks() -> list[Quirk]:
    """Every row of the back end, by name, with its way round."""
    rows = {quirk.name: quirk for quirk in WITHOUT_GUARDS}
    for module in pkgutil.walk_packages(backend.__path__, f"{backend.__name__}."):
        for item in vars(importlib.import_module(module.name)).values():
            if isinstance(item, Guard):
                summary = " ".join((item.function.__doc__ or "").split("\n\n")[0].split())
                rows[item.name] = item.quirk._replace(way_round=summary)
            elif isinstance(item, Quirk):
                rows.setdefault(item.name, item)
    return [rows[name] for name in sorted(rows)]


def markdown_table() -> str:
    rows = [(f"`{q.name}`", q.effect.value, q.on.label, q.fault, q.way_round) for q in all_quirks()]
    header = ("Quirk", "Effect", "Targets", "Fault", "Way round"), ("---",) * 5
    return "".join(f"| {' | '.join(row)} |\n" for row in [*header, *rows])
