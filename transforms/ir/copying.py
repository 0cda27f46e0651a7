"""Copies a program, so that passes can change the copy and the original can be compiled again."""

from __future__ import annotations

import copy
from dataclasses import fields, replace

from onnx2mnn.transforms.ir import ops
from onnx2mnn.transforms.ir.context import Context, Program
from onnx2mnn.transforms.ir.graph import Graph, Op, Value
from onnx2mnn.transforms.ir.notes import Notes


def copy_program(source: Program, target: Context) -> None:
    """Make `target` a copy of `source`. Values keep their ids, and share only what never changes, such as weights."""
    copier = _Copier()
    vars(target).update((item.name, getattr(source, item.name)) for item in fields(Program))
    target.graph = copier.graph(source.graph)
    target.defaults = {copier.value(x): copier.value(default) for x, default in source.defaults.items()}
    target.constants = {key: copier.value(x) for key, x in source.constants.items()}
    target.values = list(map(copier.value, source.values))
    target.notes, target.float32_nodes = Notes(source.notes), set(source.float32_nodes)
    target.copied_inputs = {x: copier.value(x) for graph in source.graph.nested() for x in graph.inputs}


class _Copier:
    def __init__(self) -> None:
        self._copies: dict[Value, Value] = {}

    def value(self, original: Value) -> Value:
        if original not in self._copies:
            self._copies[original] = copy.copy(original)
        return self._copies[original]

    def graph(self, original: Graph) -> Graph:
        graph = Graph()
        graph.inputs, graph.outputs = list(map(self.value, original.inputs)), list(map(self.value, original.outputs))
        graph.ops = list(map(self._op, original.ops))
        return graph

    def _op(self, original: Op) -> Op:
        prim = original.prim
        if isinstance(prim, ops.If):
            prim = replace(prim, then=self.graph(prim.then), otherwise=self.graph(prim.otherwise))
        elif isinstance(prim, ops.Loop):
            prim = replace(prim, body=self.graph(prim.body))
        return Op(
            prim, list(map(self.value, original.inputs)), list(map(self.value, original.outputs)), original.origin
        )
