"""The model in float32 on the bundled executor, in which layers can be watched and one at a time changed."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.schema import params
from onnx2mnn.schema.lazy import Array, Lazy, Mapped
from onnx2mnn.schema.net import Blob, Net, Op
from onnx2mnn.transforms.backend.emit.layers import int8_conversion
from onnx2mnn.transforms.backend.half.pins import graphs_of
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.backend.storage.plan import Substitute, Weight
from onnx2mnn.transforms.ir.ops import Conv, Grid

Place = tuple[str, str]
"""A tensor, by the name of its graph and its own."""


class Site(NamedTuple):
    """An op that holds a layer's weight."""

    graph: str
    position: int
    source: Place | None
    """The input of a convolution."""
    result: Place


@dataclass(eq=False)
class Layer:
    """A weight of the model. Equal weights that are used in the same way are one layer, as they are stored once."""

    node: str
    shape: tuple[int, ...]
    digest: str
    conv: Conv | None
    is_table: bool
    suits_int8: bool
    exact_bits: int
    """The width in which the model has it."""
    values: Array = field(default_factory=lambda: np.empty(0, np.float32))
    """A matrix with a row for each filter of a kernel, each entry of a table, or each last axis of anything else."""
    sites: list[Site] = field(default_factory=list)

    @property
    def is_dense(self) -> bool:
        return self.conv is not None and self.conv.group == 1 and not self.conv.transposed

    @property
    def fits_half(self) -> bool:
        return bool(np.abs(self.values).max() <= np.finfo(np.float16).max)


def key_of(weight: Weight) -> tuple[str, tuple[int, ...], Hashable]:
    """What tells a weight in every build of the model: its digest, its shape and the kind of its use."""
    return _digest(weight.data), weight.data.shape, weight.conv and (weight.conv.group, weight.conv.transposed)


def _digest(data: Lazy | Array) -> str:
    digest = hashlib.sha256()
    for window in data.astype(np.float32).windows() if isinstance(data, Lazy) else [data]:
        digest.update(np.ascontiguousarray(window).data)
    return digest.hexdigest()


class FloatModel:
    """`layers` has, by their keys, the weights that a search may change."""

    def __init__(self) -> None:
        self.layers: dict[Hashable, Layer] = {}
        self.net = Net()

    def record(self, weight: Weight) -> Substitute | None:
        """Take note of a weight while the model is built, and have it stored in float32."""
        if not recipes.magnitude(weight.data) < 1e30:
            return None
        key, bits = key_of(weight), 32 if recipes.half_type(weight.data) is None else 16
        layer = Layer(weight.node, weight.data.shape, key[0], *weight[2:], bits)
        self.layers.setdefault(key, layer)
        return Substitute(Mapped("float32", np.asarray, [weight.data], np.float32))

    def load(self, net: Net) -> None:
        """Find the recorded weights in the model that was built. One that a later pass has changed is left alone."""
        self.net = materialize(net)
        by_digest = {(layer.digest, layer.conv is None): layer for layer in self.layers.values()}
        for name, graph in graphs_of(self.net).items():
            for position, op in enumerate(graph.ops):
                stored = op.main.weight if isinstance(op.main, params.Conv) else getattr(op.main, "float32s", None)
                if stored is not None and (layer := by_digest.get((_digest(stored), isinstance(op.main, Blob)))):
                    rows = layer.shape[0] if layer.conv or layer.is_table else stored.size // layer.shape[-1]
                    layer.values = np.asarray(stored).reshape(rows, -1)
                    source, result = ((name, graph.tensors[x[0]]) if x else None for x in (op.inputs, op.outputs))
                    assert result
                    layer.sites.append(Site(name, position, source, result))
        self.layers = {key: layer for key, layer in self.layers.items() if layer.sites}
        for layer in self.layers.values():
            layer.suits_int8 &= len(layer.sites) == 1

    def with_substitute(self, layer: Layer, substitute: Substitute) -> MnnExecutor:
        net = copy.copy(self.net)
        net.subgraphs = list(map(copy.copy, net.subgraphs))
        graphs, values = graphs_of(net), substitute.data.read().reshape(-1)
        for site in layer.sites:
            graph = graphs[site.graph]
            op = copy.copy(graph.ops[site.position])
            op.main = table = copy.copy(op.main)
            if isinstance(table, params.Conv):
                shift = 0 if substitute.bias_shift is None else substitute.bias_shift
                table.weight, table.bias = values, np.asarray(table.bias) + shift
            elif isinstance(table, Blob):
                table.float32s = values
            ops = _between_grids(net, op, *substitute.grids) if substitute.grids else [op]
            graph.ops = [*graph.ops[: site.position], *ops, *graph.ops[site.position + 1 :]]
        return make_executor(net)


def _between_grids(net: Net, op: Op, source: Grid, target: Grid) -> list[Op]:
    """`op`, with its input and its result rounded as the int8 kernel has them."""
    assert op.inputs and op.outputs
    added = range(len(net.tensors), len(net.tensors) + 4)
    net.tensors = [*net.tensors, *(f"~int8~{index}" for index in added)]

    def rounding(grid: Grid, start: int, codes: int, end: int) -> list[Op]:
        return [
            Op(type="FloatToInt8", main=int8_conversion(1 / grid.scale, grid), inputs=[start], outputs=[codes]),
            Op(type="Int8ToFloat", main=int8_conversion(grid.scale, grid), inputs=[codes], outputs=[end]),
        ]

    ops = [
        *rounding(source, op.inputs[0], added[0], added[1]),
        op,
        *rounding(target, added[2], added[3], op.outputs[0]),
    ]
    op.inputs, op.outputs = [added[1]], [added[2]]
    return ops
