"""Finds the nodes that MNN's Session API cannot run."""

from __future__ import annotations

from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.dependence import DataValues
from onnx2mnn.transforms.ir import Context, Op
from onnx2mnn.transforms.ir.ops import Fail

_LOAD = "load it with the Module API; the Session API cannot run"


def find_data_dependence(context: Context) -> tuple[DataValues, list[Op]]:
    """Find the values of the main graph that depend on data, and the ops that a session cannot run.

    A session works out every shape before it runs, from constants and the shapes of its inputs alone. It leaves an
    optional input at its default.
    """
    from_data, unable = DataValues(context.defaults), []
    for op in context.graph.ops:
        sizing = op.prim.shape_operands
        if sizing is None or any(value in from_data for i, value in enumerate(op.inputs) if i in sizing):
            unable.append(op)
    return from_data, unable


def find_need_for_modules(context: Compilation) -> None:
    context.needs_modules = bool(find_data_dependence(context)[1])


def note_module_api(context: Context) -> None:
    for op in find_data_dependence(context)[1]:
        if not isinstance(op.prim, Fail):
            cause = "control flow" if op.prim.graphs else "a shape that depends on data"
            context.note("module-api", f"{_LOAD} {cause}", op.origin.node)
