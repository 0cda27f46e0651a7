"""Runs the model in float32 on the bundled executor, so that layers can be observed and rounded singly."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.load.stored import hash_chunks
from onnx2mnn.converter.optimize.calibration import TensorName
from onnx2mnn.converter.optimize.job import SearchJob
from onnx2mnn.converter.runners.in_memory import materialize
from onnx2mnn.schema import params
from onnx2mnn.schema.lazy import Array, Lazy, Mapped
from onnx2mnn.schema.net import Blob, graphs_of
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.plan import Plan, Substitute, WeightUse
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.backend.storage.gpu_codes import NO_LIMITS, CodeLimits
from onnx2mnn.transforms.backend.storage.substitution import list_weights
from onnx2mnn.transforms.ir.ops import Conv


class LayerSite(NamedTuple):
    """Names the input and the result of an op that holds a layer's weight. Only a convolution has a `source`."""

    source: TensorName | None
    result: TensorName


@dataclass(eq=False)
class WeightLayer:
    """Describes a weight of the model, for which a search chooses a format.

    Equal weights that are used in the same way are one layer, as they are stored once.
    """

    node: str
    shape: tuple[int, ...]
    digest: str
    conv: Conv | None
    is_table: bool
    int8_saving: float | None
    uses: list[WeightUse]
    exact_bits: int
    """The width in which the model has it."""
    limits: CodeLimits = NO_LIMITS
    values: Array = field(default_factory=lambda: np.empty(0, np.float32))
    """A matrix with a row for each filter of a kernel, each entry of a table, or each last axis of anything else."""
    sites: list[LayerSite] = field(default_factory=list)

    @property
    def is_dense(self) -> bool:
        return self.conv is not None and self.conv.group == 1 and not self.conv.transposed

    @property
    def suits_int8(self) -> bool:
        return self.int8_saving is not None and len(self.sites) == 1

    @property
    def fits_half(self) -> bool:
        return bool(np.abs(self.values).max() <= np.finfo(np.float16).max)


def make_plan_with(substitutes: Mapping[WeightLayer, Substitute | None]) -> Plan:
    """Return the plan that stores these layers so, and all other weights as the model has them."""
    return Plan(substitutes={use: new for layer, new in substitutes.items() if new for use in layer.uses})


class FloatModel:
    """Holds the model compiled in float32, and its weights.

    `weights` are all that the model has. `layers` are those that a search may round, since no pass changes them.
    """

    def __init__(self, job: SearchJob) -> None:
        ignored = job.target.ignored | {"weights-leave-cache"}  # which would cut a weight into blocks
        self._job = job._replace(target=job.target._replace(static=False, ignored=ignored))
        in_float32 = self._find_weights()
        self.weights = list(in_float32)
        compiled = self._job.compile(make_plan_with(in_float32), "pin")
        self.net = materialize(compiled.net)
        self._find_sites(compiled, {new.data.key: layer for layer, new in in_float32.items()})
        self.layers = [layer for layer in self.weights if layer.sites]

    def _find_weights(self) -> dict[WeightLayer, Substitute]:
        """Return each finite weight, with a substitute that has it stored in float32."""
        layers: dict[Hashable, WeightLayer] = {}
        in_float32: dict[WeightLayer, Substitute] = {}
        compiled = self._job.compile(Plan(), "substitute-weights")
        for node, data, uses, conv, is_table, int8_saving, limits in list_weights(compiled):
            if recipes.magnitude(data) < 1e30:
                digest, bits = _hash_weight(data), 32 if recipes.half_type(data) is None else 16
                new = WeightLayer(node, data.shape, digest, conv, is_table, int8_saving, [], bits, limits)
                layer = layers.setdefault((digest, data.shape, conv and (conv.group, conv.transposed)), new)
                layer.uses += uses
                in_float32.setdefault(layer, Substitute(Mapped(new, np.asarray, [data], np.float32)))
        return in_float32

    def _find_sites(self, compiled: Compilation, by_key: Mapping[Hashable, WeightLayer]) -> None:
        """Find the op of the net that holds each weight: the convolution that reads it, or else its constant."""
        for name, graph in graphs_of(self.net).items():
            producers = {index: op for op in graph.ops for index in op.outputs or ()}
            for value, index in compiled.tensors[name].items():
                weight = value.args[1] if isinstance(value.prim, Conv) else value
                layer, op = by_key.get(weight.const.key) if weight.const else None, producers[index]
                stored = op.main.weight if isinstance(op.main, params.Conv) else getattr(op.main, "float32s", None)
                if layer and stored is not None and (layer.conv is None) == isinstance(op.main, Blob):
                    rows = layer.shape[0] if layer.conv or layer.is_table else stored.size // layer.shape[-1]
                    layer.values = np.asarray(stored).reshape(rows, -1)
                    source = (name, graph.tensors[op.inputs[0]]) if op.inputs else None
                    layer.sites.append(LayerSite(source, (name, graph.tensors[index])))


def _hash_weight(data: Lazy) -> str:
    """Return the digest by which a plan's file says which model it is for."""
    return hash_chunks(np.ascontiguousarray(window).data for window in data.astype(np.float32).windows()).hex()
