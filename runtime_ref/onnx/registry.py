"""Holds the table of the executor's own kernels.

A kernel's signature is its schema: it is called as `kernel(*inputs, **attributes)`, with None for an absent input and
the standard's defaults for the opset. What moved from attribute to input between opsets is therefore one parameter.
Two keywords are supplied by the executor to kernels that name them: `draw` and `output_count`.
Kernels never write to their inputs.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from onnx2mnn import limits
from onnx2mnn.runtime_ref.onnx.halves import run_widened

Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
PREVIEW = "ai.onnx.preview"

_MODULES = {
    "": (
        *("attention", "control", "convolution", "detection", "elementwise", "indexing", "normalization", "pooling"),
        *("products", "quantization", "randomness", "recurrent", "reductions", "resize", "sampling", "sequences"),
        *("shapes", "spectral", "text", "withdrawn"),
    ),
    PREVIEW: ("attention",),
    MICROSOFT: ("microsoft_attention", "microsoft_fused", "microsoft_hybrid", "microsoft_quantized"),
    ML: ("ml_features", "ml_linear", "ml_trees"),
    "mmcv": ("openmmlab",),
    "mmdeploy": ("openmmlab",),
}
_KERNELS: dict[tuple[str, str], list[tuple[range, Kernel]]] = {}
_ALL = range(1, limits.NEWEST_OPSET + 1)


def since(opset: int) -> range:
    return range(opset, limits.NEWEST_OPSET + 1)


def before(opset: int) -> range:
    return range(1, opset)


def kernel(*op_types: str, opsets: range = _ALL, domain: str = "", widen: bool = False) -> Callable[[K], K]:
    """Register a kernel. With `widen`, 16-bit floats are computed in float32."""

    def register(function: K) -> K:
        for op_type in op_types:
            _KERNELS.setdefault((domain, op_type), []).append((opsets, run_widened(function) if widen else function))
        return function

    return register


def find_kernel(domain: str, op_type: str, opset: int) -> Kernel | None:
    _load(domain)
    return next((function for opsets, function in _KERNELS.get((domain, op_type), ()) if opset in opsets), None)


@functools.cache
def _load(domain: str) -> None:
    for module in _MODULES.get(domain, ()):
        importlib.import_module(f"{__package__}.{module}")
