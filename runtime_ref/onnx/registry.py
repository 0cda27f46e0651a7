"""The table of our own kernels.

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

import numpy as np

from onnx2mnn import limits
from onnx2mnn.runtime_ref.onnx.arrays import is_half

Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)

MICROSOFT = "com.microsoft"

_MODULES = {
    "": (
        *("attention", "control", "convolution", "detection", "elementwise", "indexing", "normalization", "pooling"),
        *("products", "quantization", "randomness", "recurrent", "reductions", "resize", "sampling", "sequences"),
        *("shapes", "spectral"),
    ),
    MICROSOFT: ("microsoft_attention", "microsoft_fused", "microsoft_quantized"),
}
_KERNELS: dict[tuple[str, str], list[tuple[range, Kernel]]] = {}


def since(opset: int) -> range:
    return range(opset, limits.NEWEST_OPSET + 1)


def before(opset: int) -> range:
    return range(1, opset)


def kernel(*op_types: str, opsets: range = since(1), domain: str = "", widen: bool = False) -> Callable[[K], K]:  # noqa: B008
    """Register a kernel. With `widen`, 16-bit floats are computed in float32 and rounded once, at the end."""

    def register(function: K) -> K:
        for op_type in op_types:
            _KERNELS.setdefault((domain, op_type), []).append((opsets, widened(function) if widen else function))
        return function

    return register


def find_kernel(domain: str, op_type: str, opset: int) -> Kernel | None:
    _load(domain)
    return next((function for opsets, function in _KERNELS.get((domain, op_type), ()) if opset in opsets), None)


@functools.cache
def _load(domain: str) -> None:
    for module in _MODULES.get(domain, ()):
        importlib.import_module(f"{__package__}.{module}")


def widened(function: Kernel) -> Kernel:
    """`function` computing in float32. Its float results take the type of its first float input."""

    @functools.wraps(function)
    def call(*inputs: Any, **attributes: Any) -> Any:
        if not any(x is not None and is_half(x.dtype) for x in inputs):
            return function(*inputs, **attributes)
        dtype = next(x.dtype for x in inputs if x is not None and (x.dtype.kind == "f" or is_half(x.dtype)))
        result = function(
            *(x.astype(np.float32) if x is not None and is_half(x.dtype) else x for x in inputs), **attributes
        )
        results = result if isinstance(result, tuple) else (result,)
        return tuple(y.astype(dtype) if y is not None and y.dtype.kind == "f" else y for y in results)

    return call
