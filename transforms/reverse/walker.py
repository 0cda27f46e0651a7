"""Walks the ops of a .mnn file, applies the rule of each, and collects every refusal."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import checker, shape_inference

from onnx2mnn import limits
from onnx2mnn.errors import Problem
from onnx2mnn.schema.alarms import without_alarms
from onnx2mnn.schema.enums import Layout
from onnx2mnn.schema.file import ModelFile
from onnx2mnn.schema.metadata import Metadata
from onnx2mnn.schema.net import Net, Op, Subgraph, is_pin, name_of
from onnx2mnn.transforms.ir.refusal import Refusal
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import ORIGINAL, OnnxValue, damaged, inexpressible
from onnx2mnn.transforms.reverse.inference import NeedsOpset
from onnx2mnn.transforms.reverse.registry import Call, load_rules

# What a rule raises when a file's numbers make no sense: too few inputs, an axis out of range, weights that do not fit.
_MISFITS = (
    *(ArithmeticError, LookupError, TypeError, ValueError, StopIteration),
    *(checker.ValidationError, shape_inference.InferenceError),
)
_BYTE_OPS = ("ConvInt8", "FloatToInt8")


class Tagged(NamedTuple):
    value: OnnxValue
    layout: Layout = Layout.NCHW


class SubgraphRefused(Exception):
    """Something in a subgraph was refused, and has been reported."""


class GraphState:
    """Holds the converted tensors of one graph of the file. A tensor is None if what it depends on was refused."""

    def __init__(self, source: Net | Subgraph) -> None:
        self.source, self.name = source, name_of(source)
        self.tensors: dict[int, Tagged | None] = {}
        self.grids = {info.index: info.quant for info in source.tensor_infos if info.quant and not is_pin(info)}


class Walker:
    def __init__(self, file: ModelFile, metadata: Metadata | None) -> None:
        self.file, self.metadata = file, metadata
        self.net = without_alarms(file.net)
        """ONNX shows a wrong shape or a NaN without help."""
        self.subgraphs = {graph.name: graph for graph in self.net.subgraphs}
        self.draws = {(draw.graph, draw.tensor): draw for draw in (metadata.draws if metadata else ())}
        self.seed = metadata.seed if metadata else ""
        """The tensor that counts the calls, in a file whose draws are fresh. They become ONNX's own random nodes."""
        self.problems: dict[Problem, None] = {}
        self.needed_opset = 0
        self.reranked: set[tuple[str, int]] = set()
        """The carried values whose rank changes within their loop."""
        # A subgraph is written out at each use, so a small file that shares them could stand for a huge model.
        self._allowance = limits.MAX_NODES + len(file.net.ops) + 4 * sum(len(graph.ops) for graph in file.net.subgraphs)

    def is_added_by_converter(self, x: OnnxValue) -> bool:
        """Return whether onnx2mnn added the value for the runtime's sake. Those of the original model have names."""
        return self.metadata is not None and not x.name

    def report(self, refusal: Refusal, node: str = "", operator: str = "") -> None:
        self.problems[Problem(refusal.reason, refusal.cause, refusal.remedy, node, operator)] = None
        if isinstance(refusal, NeedsOpset):
            self.needed_opset = max(self.needed_opset, refusal.opset)

    def walk(self, b: OnnxBuilder, scope: GraphState, wanted: Sequence[int]) -> list[Tagged] | None:
        """Convert the ops that the `wanted` tensors need, and return those, or None if there are problems.

        The inputs must be in `scope` already.
        """
        self._allowance -= len(scope.source.ops) + 1
        if self._allowance < 0:
            raise Refusal("limit", "its subgraphs are used too often to be written out", ORIGINAL)
        if not scope.name and self.seed and self.seed in scope.source.tensors:
            scope.tensors[list(scope.source.tensors).index(self.seed)] = Tagged(b.const(np.zeros(1, np.int32)))
        for op in _find_needed(scope.source.ops, wanted, scope.tensors.keys() if self.metadata else ()):
            names = [scope.source.tensors[index] for index in op.outputs or ()]
            b.origin, results = op.name, None
            try:
                results = self._apply(b, scope, op)
            except Refusal as refusal:
                self.report(refusal, op.name or names[0], op.type)
            except _MISFITS as error:
                detail = str(error).partition("\n")[0]
                self.report(damaged(f"its inputs and parameters do not fit ({detail})"), op.name or names[0], op.type)
            except SubgraphRefused:
                pass
            scope.tensors.update(zip(op.outputs or (), results) if results else dict.fromkeys(op.outputs or ()))
            for name, (value, _) in zip(names, results or ()):
                value.name = value.name or ("" if name.startswith("~") else name)
        for index in set(wanted) - scope.tensors.keys():
            self.report(damaged(f"no op computes the output '{scope.source.tensors[index]}'"))
        found = [tensor for index in wanted if (tensor := scope.tensors.get(index))]
        return found if len(found) == len(wanted) else None

    def _apply(self, b: OnnxBuilder, scope: GraphState, op: Op) -> list[Tagged] | None:
        if op.type not in load_rules():
            what = f" '{kind}'" if (kind := getattr(op.main, "type", "")) else ""
            raise Refusal("unknown-operator", f"there is no rule that gives this op{what} in ONNX", _NO_RULE)
        if any(index in scope.tensors for index in op.outputs or ()):
            raise inexpressible("it overwrites a tensor, which keeps state from call to call")
        if op.type not in _BYTE_OPS and any(index in scope.grids for index in op.outputs or ()):
            raise Refusal("attribute", "the runtime chooses whether it runs in int8", _QUANTISED)
        indices = list(op.inputs or ())
        while indices and indices[-1] < 0:
            indices.pop()
        if any(index not in scope.tensors for index in indices):
            raise damaged("one of its inputs is left out, or is not computed before it")
        present = [tensor for index in indices if (tensor := scope.tensors[index])]
        if len(present) < len(indices):
            return None
        layouts = [tensor.layout for tensor in present]
        call = Call(op, self, scope, layouts, layouts[0] if layouts else Layout.NCHW)
        results = load_rules()[op.type](b, call, *(tensor.value for tensor in present))
        results = results if isinstance(results, list) else [results]
        if len(results) < call.output_count:
            raise damaged("it declares more outputs than it has")
        return [result if isinstance(result, Tagged) else Tagged(result, call.layout) for result in results]


_NO_RULE = "use the model that the file was made from, or make the file again without the option that adds the op"
_QUANTISED = "convert the float .mnn file that this one was quantised from"


def _find_needed(ops: Iterable[Op], wanted: Sequence[int], given: Container[int]) -> list[Op]:
    """Return the ops that `wanted` depends on, constants first: the runtime loads those wherever they stand."""
    listed = sorted((op for op in ops if op.type != "Input"), key=lambda op: bool(op.inputs))
    listed = [op for op in listed if not any(index in given for index in op.outputs or ())]
    needed, kept = set(wanted), []
    for op in reversed(listed):
        if not needed.isdisjoint(op.outputs or ()):
            needed.update(op.inputs or ())
            kept.append(op)
    return kept[::-1]
