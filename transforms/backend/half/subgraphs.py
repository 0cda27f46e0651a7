"""Guards the tensors that pass from one module to another inside a branch or a loop, in half precision."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping

from onnx2mnn.schema import params
from onnx2mnn.schema.modules import OUTSIDE, SHAPE_READERS, module_numbers, runs_subgraphs
from onnx2mnn.schema.net import Net, Op, Subgraph
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.half.pins import find_float_tensors, make_copy_op, make_pin
from onnx2mnn.transforms.backend.quirk import ARM_FP16, Quirk

STALE_COPY = Quirk(
    "half-stale-copy",
    "In a branch or a loop, a module may keep its old copy of an input that lies in the other precision.",
    shown_by="""(float[20,2] x, float[2] start, int64 n) => (y) <int64 far = {100}> {
        y = Loop(n, "", start) <body = b (int64 i, bool c, float[2] sum) => (bool go, float[2] next) {
            go = Identity(c) row = Gather(x, i) f = Cast<to=1>(i) near = Less(i, far)
            next = If(near) <then_branch = t () => (p) { w = Mul(row, f) p = Add(w, sum) },
                else_branch = e () => (q) { q = Neg(sum) }> }> }""",
    at=[{"n": 19}, {"n": 4}],
    on=ARM_FP16,
    way_round="Pass floats between modules in float32, and read each through a `Cast`.",
)


def guard_subgraphs(context: Compilation) -> None:
    """Guard the subgraphs that meet the quirk. That copies their inputs and outputs, so other targets get a note."""
    target, net, graphs = context.target, context.net, {g.name: g for g in context.net.subgraphs}
    callers = filter(runs_subgraphs, net.ops)
    exposed = {op: found for op in callers if (found := list(find_exposed_graphs(op, graphs, False)))}
    if not target.is_half:
        for op in () if target.is_gpu else exposed:
            context.needs_float32("a fault that can give a branch or a loop its earlier inputs", op.name)
    elif exposed and STALE_COPY.is_guarded_for(target):
        _widen_operands(net, exposed, find_float_tensors(context, net))
        for graph, is_renewed in itertools.chain.from_iterable(exposed.values()):
            _isolate_modules(graph, is_renewed, find_float_tensors(context, graph))


def find_exposed_graphs(op: Op, graphs: Mapping[str, Subgraph], is_nested: bool) -> Iterator[tuple[Subgraph, bool]]:
    """Yield the graphs below `op` that can meet the quirk, each with whether its own inputs can.

    The runtime refreshes its copy of an input only if the tensor has a new address, which is left to the allocator. It
    forgets the addresses after each call, but not those in a branch. An outermost loop makes each input of its body
    while the one before is still alive, so only the tensors between the body's modules are at risk there.
    """
    is_renewed = is_nested or op.type == "If"
    for graph in map(graphs.__getitem__, _list_subgraphs(op)):
        if is_renewed or any(module > 0 for module in module_numbers(graph.ops)):
            yield graph, is_renewed
        for inner in filter(runs_subgraphs, graph.ops):
            yield from find_exposed_graphs(inner, graphs, True)


def _widen_operands(net: Net, callers: Container[Op], floats: Container[int]) -> None:
    """Give these ops of the main graph their float operands in float32, as the model's inputs already are."""
    tensors, ops, widened = list(net.tensors), list[Op](), dict[int, int]()
    given = {index for op in net.ops if op.type in ("Const", "Input") for index in op.outputs or ()}
    for op in net.ops:
        if op in callers:
            for index in op.inputs or ():
                if index in floats and index not in given and index not in widened:
                    widened[index] = len(tensors)
                    tensors.append(f"~{len(tensors)}~copy")
                    ops.append(make_copy_op(index, widened[index], op.name))
            op.inputs = [widened.get(index, index) for index in op.inputs or ()]
        ops.append(op)
    net.ops, net.tensors, net.tensor_count = ops, tensors, len(tensors)


def _list_subgraphs(op: Op) -> list[str]:
    if isinstance(op.main, params.If):
        return [op.main.then_graph, op.main.else_graph]
    return [op.main.body_graph] if isinstance(op.main, params.While) else []


def _isolate_modules(graph: Subgraph, is_renewed: bool, floats: Container[int]) -> None:
    """Make every tensor that enters a module lie on the float32 backend, and be read there. Then none is copied."""
    modules = dict(zip(graph.ops, module_numbers(graph.ops)))
    homes = {index: modules[op] for op in graph.ops for index in op.outputs or () if op.type != "Const"}
    if not is_renewed:
        homes = {index: module for index, module in homes.items() if module != OUTSIDE}
    reads = {
        op: [index for index in op.inputs or () if homes.get(index, module) != module and op.type not in SHAPE_READERS]
        for op, module in modules.items()
    }
    leaving = {index for indices in (*reads.values(), graph.outputs or ()) for index in indices if index in floats}
    tensors, ops, pins = list(graph.tensors), list[Op](), list[int]()
    widened: dict[int, int] = {}
    entered: dict[tuple[int, int], int] = {}

    def copied(index: int, source: int, node: str) -> int:
        tensors.append(f"~{len(tensors)}{graph.name}~copy")
        ops.append(make_copy_op(source, len(tensors) - 1, node, index in floats))
        return len(tensors) - 1

    for op, module in modules.items():
        stands_alone = module % 2  # so that no Cast can share its module; `OUTSIDE` is odd too
        for index in reads[op]:
            if (index, module) not in entered:
                source = widened.get(index, index)
                entered[index, module] = source if stands_alone else copied(index, source, op.name)
        op.inputs = [entered.get((index, module), index) for index in op.inputs or ()]
        ops.append(op)
        for index in (index for index in op.outputs or () if index in leaving):
            if not stands_alone:
                widened[index] = copied(index, index, op.name)
            elif module != OUTSIDE and not runs_subgraphs(op):
                pins.append(index)
    graph.ops, graph.tensors, graph.tensor_infos = ops, tensors, [*graph.tensor_infos, *map(make_pin, pins)]
    graph.outputs = [widened.get(index, index) for index in graph.outputs or ()]
