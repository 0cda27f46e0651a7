"""Pins tensors to float32: as the plan says where samples have run, and by their bounds elsewhere."""

from __future__ import annotations

from collections.abc import Collection

from onnx2mnn.schema import metadata
from onnx2mnn.schema.net import graphs_of
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.half.pins import apply_pins
from onnx2mnn.transforms.backend.half.ranges import choose_pins_by_bounds
from onnx2mnn.transforms.backend.plan import Pin
from onnx2mnn.transforms.backend.quirk import ARM_FP16, Quirk
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.notes import count_text
from onnx2mnn.transforms.ir.ops import Silu

_SLOW_SILU = Quirk.slowness(
    "half-silu-is-slow",
    "In half precision, `SILU` converts 16 elements at a time to float32 and back.",
    on=ARM_FP16,
    way_round="Pin it to float32 after a convolution, so that whole tensors are converted.",
)
_FEWEST_ELEMENTS = 4096


def pin_slow_kernels(context: Compilation) -> None:
    """Pin the ops that are faster in float32. The searches then simulate the file with these pins."""
    if not _SLOW_SILU.is_guarded_for(context.target) or context.needs_modules or context.uses_int8_kernels:
        return
    inner = ((x, index) for x, index in context.tensors[""].items() if x not in context.graph.outputs)
    silus = ((x, index) for x, index in inner if isinstance(x.prim, Silu) and x.packed)
    pins = [Pin("", index) for x, index in silus if dims.high(dims.product(x.dims)) >= _FEWEST_ELEMENTS]
    context.net = apply_pins(context.net, pins)


def pin_to_float32(context: Compilation) -> None:
    plan, is_gpu = context.plan, context.target.is_gpu
    if not (context.target.is_half or (is_gpu and plan.simulated_graphs)):
        return
    unreached = {name: graph for name, graph in graphs_of(context.net).items() if name not in plan.simulated_graphs}
    pins = frozenset[Pin]() if is_gpu else plan.pins | choose_pins_by_bounds(context, unreached)
    if plan.simulated_graphs:  # the samples speak for the graphs that they have run
        nodes = [op.name for graph in unreached.values() for op in graph.ops if op.type not in ("Const", "Input")]
        context.float32_nodes.intersection_update(nodes)
        context.notes.withdraw("fp32-only", keeping=context.float32_nodes)
        for node in nodes:
            context.note("half-precision", "no sample runs this subgraph, so only bounds say what fits in it", node)
    _note_pins(context, pins)
    if plan.holds_in_half and not context.float32_nodes:
        measure = f", to a relative L2 error of {plan.half_error}" if plan.half_error else ""
        context.note("half-precision", f"on the samples it holds in simulated half precision{measure}")
        metadata.amend(context.net, precision="fp16", half_error=plan.half_error)
    context.net = apply_pins(context.net, pins)


def _note_pins(context: Compilation, pins: Collection[Pin]) -> None:
    places = {(pin.graph, pin.tensor) for pin in pins}
    ops = [(name, op) for name, graph in graphs_of(context.net).items() for op in graph.ops]
    nodes = [op.name for name, op in ops if any((name, index) in places for index in op.outputs or ())]
    for node in nodes:
        context.note("half-precision", f"pinned {len(nodes):,} of {count_text(len(ops), 'op')} to float32", node)
