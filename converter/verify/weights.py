"""Comparing a file's weights with the model's. A changed weight need not show in the outputs of a few runs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx2mnn.converter.load import LoadedModel
from onnx2mnn.converter.load.graphs import all_nodes
from onnx2mnn.converter.pipeline import build_net
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.verify.compare import Tolerance, compare
from onnx2mnn.converter.verify.report import Check, Divergence, Verification
from onnx2mnn.errors import InternalError, RefusedError, UsageError
from onnx2mnn.schema.file import ModelFile
from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.schema.metadata import Metadata, metadata_of
from onnx2mnn.schema.naming import node_label, operator_label
from onnx2mnn.schema.net import Net, Op
from onnx2mnn.transforms.frontend.registry import Registry
from onnx2mnn.transforms.ir.context import Context
from onnx2mnn.transforms.options import options_from
from onnx2mnn.version import VERSION


def check_weights(model: LoadedModel, file: ModelFile, providers: Providers | None, report: Verification) -> None:
    """Add a failed check to `report` if the file holds other weights than the model."""
    metadata, registry = metadata_of(file.net), providers.registry if providers else None
    name = metadata and _altered_node(model, file.net, metadata, registry, report.tolerance)
    if name:
        problem = "the file holds other weights than the model, though the outputs do not show it on these inputs"
        report.checks.append(Check(report.runs[-1].name, name, "weights", "fail", problem))
        nodes = all_nodes(model.proto.graph.node)
        operator = next((operator_label(n.domain, n.op_type) for n in nodes if node_label(n) == name), "")
        report.first_divergence = Divergence("weights", name, operator, {}, "", (name,), (), 0, 0, 0, problem, "")


def _altered_node(
    model: LoadedModel, stored: Net, metadata: Metadata, registry: Registry | None, tolerance: Tolerance
) -> str | None:
    """The first node whose float32 weights are not those that converting `model` gives.

    Only a file that this release wrote, and that has the ops which it would write again, can be compared.
    """
    if metadata.version != VERSION:
        return None
    try:
        fresh = build_net(model, Context(options_from(metadata.options)), registry)
    except (RefusedError, UsageError, InternalError):
        return None
    if _outline(fresh) != _outline(stored):
        return None
    for (expected, _), (op, node) in zip(_ops(fresh), _ops(stored)):
        for field, want in vars(expected.main).items() if expected.main else ():
            got = getattr(op.main, field, None)
            if not (isinstance(want, Lazy) and isinstance(got, np.ndarray) and got.dtype == np.float32):
                continue
            if not _same(got, want, tolerance):
                return node
    return None


def _ops(net: Net) -> Iterator[tuple[Op, str]]:
    """Each op with its node. A constant is credited to the first node that reads it."""
    for ops in (net.ops, *(graph.ops for graph in net.subgraphs)):
        readers = {index: op.name for op in reversed(ops) for index in op.inputs or ()}
        yield from ((op, op.name or readers.get((op.outputs or [-1])[0], "a constant output")) for op in ops)


def _outline(net: Net) -> list[tuple[str, str, list[int]]]:
    return [(op.type, op.name, list(op.inputs or ())) for op, _ in _ops(net)]


def _same(got: Array, want: Lazy, tolerance: Tolerance) -> bool:
    if got.size != want.size:
        return False
    start = 0
    for window in want.astype(np.float32).windows():
        part = got[start : start + window.size].reshape(window.shape)
        if not np.array_equal(part, window) and compare(part, window, tolerance).problem:
            return False
        start += window.size
    return True
