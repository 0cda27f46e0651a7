"""Rewrites of the graph of primitives, and the order in which they run."""

from __future__ import annotations

from onnx2mnn.errors import Onnx2MnnError, Problem
from onnx2mnn.transforms.backend.layout import lay_out
from onnx2mnn.transforms.backend.module_api import note_module_api
from onnx2mnn.transforms.backend.narrowing import wide_constants
from onnx2mnn.transforms.backend.overflow import overflows
from onnx2mnn.transforms.ir.context import Context
from onnx2mnn.transforms.ir.refusal import Refusal
from onnx2mnn.transforms.ir.rewriting import Sweep, prune
from onnx2mnn.transforms.passes import denormals, guards, int8, kernels, old_runtime, rounding, storage, upsampling
from onnx2mnn.transforms.passes.simplify import activations, algebra, fusion, norms, reshaping, sinking

_SIMPLIFY = (
    Sweep(activations, norms, algebra, reshaping),
    Sweep(fusion, sinking, reshaping),
    Sweep(upsampling, kernels, int8),
    Sweep(rounding, storage, denormals),
)
_FOR_OLD_RUNTIMES = Sweep(old_runtime)
_GUARD = Sweep(guards)


def finish(context: Context) -> list[Problem]:
    """Make `context.graph` ready to be written, unless there are problems."""
    try:
        for sweep in _SIMPLIFY:
            sweep(context)
        prune(context.graph)
        if problems := wide_constants(context.graph) or overflows(context):
            return problems
        storage.small_constants(context, context.graph)
        if context.options.old_runtime:
            _FOR_OLD_RUNTIMES(context)
        _GUARD(context)
    except Refusal as refusal:
        return [Problem(refusal.reason, refusal.cause, refusal.remedy, *context.origin)]
    except (Onnx2MnnError, MemoryError, OSError):
        raise
    except Exception as error:
        raise context.origin.bug(error) from error
    prune(context.graph)
    note_module_api(context)
    lay_out(context.graph)
    return []
