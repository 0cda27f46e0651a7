"""Copies a program, so that passes can change the copy and the original can be compiled again."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import fields, replace

from onnx2mnn.transforms.ir import ops
from onnx2mnn.transforms.ir.context import Context, Program
from onnx2mnn.transforms.ir.graph import Graph, Op, Value
from onnx2mnn.transforms.ir.notes import Notes


def copy_program(source: Program, target: Context) -> None:
    """Make `target` a copy of `source`. Values keep their ids, and share only what never changes, such as weights."""
    copy_value: Callable[[Value], Value] = functools.cache(copy.copy)  # each value is copied once
    vars(target).update((item.name, getattr(source, item.name)) for item in fields(Program))
    target.graph = _copy_graph(source.graph, copy_value)
    target.defaults = {copy_value(x): copy_value(default) for x, default in source.defaults.items()}
    target.constants = {key: copy_value(x) for key, x in source.constants.items()}
    target.values = list(map(copy_value, source.values))
    target.notes, target.float32_nodes = Notes(source.notes), set(source.float32_nodes)
    target.copied_inputs = {x: copy_value(x) for graph in source.graph.nested() for x in graph.inputs}


def _copy_graph(original: Graph, copy_value: Callable[[Value], Value]) -> Graph:
    graph = Graph()
    graph.inputs, graph.outputs = list(map(copy_value, original.inputs)), list(map(copy_value, original.outputs))
    for op in original.ops:
        prim, inner = op.prim, [_copy_graph(subgraph, copy_value) for subgraph in op.prim.graphs]
        if isinstance(prim, ops.If):
            prim = replace(prim, then=inner[0], otherwise=inner[1])
        elif isinstance(prim, ops.Loop):
            prim = replace(prim, body=inner[0])
        graph.ops.append(Op(prim, list(map(copy_value, op.inputs)), list(map(copy_value, op.outputs)), op.origin))
    return graph
