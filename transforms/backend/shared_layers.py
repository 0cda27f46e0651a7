"""Makes the convolutions that have the same weights call one subgraph, so that the runtime packs those once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType, Layout
from onnx2mnn.schema.lazy import Held, Lazy
from onnx2mnn.schema.net import Net, Op, Subgraph, graphs_of, make_op, name_of
from onnx2mnn.schema.table import Table, changed
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.emit.constants import make_blob
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk

_PACKED_FOR_EACH_USE = Quirk.slowness(
    "packs-each-use",
    "Each `Convolution` keeps its own packed copy of its weight, though the file holds that once.",
    on=ON_CPU,
    way_round="In a file that needs modules anyway, call one subgraph for every use of a large weight.",
)
FEWEST_WEIGHTS = 1 << 18
"""Reading this many takes several times as long as the call of a subgraph."""


def share_layers(context: Compilation) -> None:
    """Replace each use of a large, shared weight by an `If` whose branches are both the subgraph of that layer.

    A pin takes effect only where the modules end as they did when it was chosen, so a file with pins is left alone.
    """
    net = context.net
    has_pins = any(graph.tensor_infos for graph in graphs_of(net).values())
    is_guarded = _PACKED_FOR_EACH_USE.is_guarded_for(context.target) and not context.target.is_gpu
    if has_pins or not (context.needs_modules and is_guarded):
        return
    graphs: list[Net | Subgraph] = [net, *([] if context.target.is_half else _list_branches(net))]
    uses = defaultdict[Hashable, list[Op]](list)
    for op in (op for graph in graphs for op in graph.ops if _is_large_layer(op)):
        uses[_identify(op.main)].append(op)
    groups = [ops for ops in uses.values() if len(ops) > 1]
    layers = [_make_layer(f"layer{number}", ops[0]) for number, ops in enumerate(groups)]
    layer_of = {op: layer for ops, layer in zip(groups, layers) for op in ops}
    for graph in graphs:
        _call_layers(graph, layer_of)
    net.subgraphs, net.tensor_count = [*layers, *net.subgraphs], len(net.tensors)  # a callee is loaded first


def _list_branches(net: Net) -> list[Subgraph]:
    """List the branches of the main graph. Splitting a loop's body would expose it to `half-stale-copy`."""
    tables = [op.main for op in net.ops if isinstance(op.main, params.If)]
    names = {name for table in tables for name in (table.then_graph, table.else_graph)}
    return [graph for graph in net.subgraphs if graph.name in names]


def _is_large_layer(op: Op) -> bool:
    if op.type != "Convolution" or not isinstance(op.main, params.Conv) or len(op.inputs or ()) != 1:
        return False
    shape = op.main.geometry or params.ConvGeometry()
    return shape.input_count * shape.output_count * shape.kernel_x * shape.kernel_y >= FEWEST_WEIGHTS * shape.group


def _identify(item: object) -> Hashable:
    """Return a key that equal tables share, without reading their weights."""
    if isinstance(item, Table):
        return tuple((name, _identify(value)) for name, value in vars(item).items())
    if isinstance(item, Lazy):
        return item.identify()
    return np.asarray(item).tobytes() if isinstance(item, np.ndarray | list | tuple) else repr(item)


def _make_layer(name: str, conv: Op) -> Subgraph:
    assert isinstance(conv.main, params.Conv) and conv.main.geometry
    port = params.Input(dims=[-1, conv.main.geometry.input_count, -1, -1], dtype=DataType.FLOAT, layout=Layout.NC4HW4)
    tensors = [f"~{index}{name}" for index in range(2)]
    ops = [make_op("Input", port, [], [0], tensors[0]), changed(conv, inputs=[0], outputs=[1])]
    return Subgraph(name=name, inputs=[0], outputs=[1], tensors=tensors, ops=ops)


def _call_layers(graph: Net | Subgraph, layer_of: Mapping[Op, Subgraph]) -> None:
    tensors, ops = list(graph.tensors), list[Op]()

    def add(kind: str, table: Table | None, inputs: list[int], node: str = "") -> int:
        tensors.append(f"~{len(tensors)}{name_of(graph)}~call")
        ops.append(make_op(kind, table, inputs, [len(tensors) - 1], node))
        return len(tensors) - 1

    for op in graph.ops:
        if layer := layer_of.get(op):
            # The copy lies in the precision that the layer computes in, so the layer keeps no stale one of its own.
            operand = add("Identity", None, list(op.inputs or ()), op.name)
            always = add("Const", make_blob(Held(np.ones((), np.int32))), [])
            aliases = [params.Names(names=[]), params.Names(names=layer.tensors[:1])]
            call = params.If(then_graph=layer.name, else_graph=layer.name, input_aliases=aliases)
            op = changed(op, type="If", main=call, inputs=[always, operand])
        ops.append(op)
    graph.ops, graph.tensors = ops, tensors
