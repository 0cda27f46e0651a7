"""Finding the nodes that MNN's Session API cannot run."""

from __future__ import annotations

from onnx2mnn.transforms.ir import Context, Value
from onnx2mnn.transforms.ir.ops import Shape

_LOAD = "load it with the Module API; the Session API cannot run"


def note_module_api(context: Context) -> None:
    """A session works out every shape before it runs, from constants and the shapes of its inputs alone."""
    from_data: set[Value] = set(context.graph.inputs)
    for op in context.graph.ops:
        sizing = op.prim.shape_operands
        if op.prim.graphs:
            context.note("module-api", f"{_LOAD} control flow", op.origin.node)
        elif sizing is None or any(value in from_data for i, value in enumerate(op.inputs) if i in sizing):
            context.note("module-api", f"{_LOAD} a shape that depends on data", op.origin.node)
        if not isinstance(op.prim, Shape) and (not op.prim.pure or not from_data.isdisjoint(op.inputs)):
            from_data.update(op.outputs)
