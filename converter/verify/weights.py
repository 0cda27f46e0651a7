"""Compares a file's weights with the model's. A changed weight need not show in the outputs of a few runs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx2mnn.converter.accuracy.compare import Tolerance, compare
from onnx2mnn.converter.accuracy.criteria import FULL
from onnx2mnn.converter.load import LoadedModel
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.verify.diagnosis.causes import make_divergence
from onnx2mnn.converter.verify.report import RunCheck, Verification
from onnx2mnn.errors import InternalError, RefusedError, UsageError
from onnx2mnn.schema.external import WeightFile
from onnx2mnn.schema.file import ModelFile
from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.schema.metadata import Metadata, metadata_of
from onnx2mnn.schema.net import Blob, Net, Op, external_places
from onnx2mnn.schema.params import CodedWeights, Conv
from onnx2mnn.schema.table import Table
from onnx2mnn.schema.writer import raw_chunks
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.frontend.registry import Registry
from onnx2mnn.transforms.options import check_options
from onnx2mnn.transforms.pipeline import compile_graph, prepare_graph
from onnx2mnn.transforms.target import Target
from onnx2mnn.version import VERSION

_REFITTED = Tolerance(rel_l2=0.02)
"""Another machine may fit another grid to a few blocks of quantised weights, and so write other scales and codes."""
_REFITTED_CODES = 0.01


def check_weights(
    model: LoadedModel, file: ModelFile, providers: Providers | None, report: Verification, tolerance: Tolerance
) -> None:
    """Add a failed check to `report` if the file holds other weights than the model."""
    metadata, registry = metadata_of(file.net), providers.registry if providers else None
    if metadata and (metadata.version != VERSION or metadata.is_calibrated):
        why = "they were rounded on samples" if metadata.version == VERSION else "another release wrote the file"
        report.unexercised.append(f"the weights, which were not compared with the model's because {why}")
        return
    if metadata and metadata.options.get("weight_bits"):
        report.unexercised.append("the biases of rounded layers, which take up the mean of the rounding error")
    name = metadata and _find_altered_node(model, file.net, metadata, registry, tolerance)
    if name:
        problem = "the file holds other weights than the model, though the outputs do not show it on these inputs"
        report.checks.append(RunCheck(report.runs[-1].name, name, "weights", "fail", problem))
        report.first_divergence = make_divergence(model.proto.graph, name, "weights", problem)


def _find_altered_node(
    model: LoadedModel, stored: Net, metadata: Metadata, registry: Registry | None, tolerance: Tolerance
) -> str | None:
    """Return the first node whose weights are not those that converting `model` gives.

    Only a file that has the ops which this release would write again can be compared.
    """
    try:
        options = check_options(metadata.options)
        plan = Plan.from_options(options)._replace(exponents=metadata.exponents)
        fresh = compile_graph(prepare_graph(model, options, registry), Target.from_options(options), plan).net
    except (RefusedError, UsageError, InternalError):
        return None
    if external_places(stored):
        WeightFile(fresh)  # which adds the ops that check it
    if _make_outline(fresh) != _make_outline(stored):
        return None
    fitted = bool(metadata.options.get("weight_bits"))
    for (expected, _), (op, node) in zip(_list_ops(fresh), _list_ops(stored)):
        for table, got, want in _pair_arrays(op.main, expected.main, has_shifts=fitted):
            refitted = fitted and isinstance(table, Blob | CodedWeights)
            if got.dtype == np.float32:
                same = _has_same_values(got, want, _REFITTED if refitted and tolerance is FULL.tolerance else tolerance)
            elif got.dtype.itemsize == 1 and tolerance is FULL.tolerance:  # no looser tolerance has a meaning for codes
                same = _has_same_codes(got, want, _REFITTED_CODES * refitted)
            else:
                continue
            if not same:
                return node
    return None


def _pair_arrays(stored: Table | None, fresh: Table | None, has_shifts: bool) -> Iterator[tuple[Table, Array, Lazy]]:
    """Yield each array of weights in a table of the file, with the one that a new conversion gives."""
    for field, want in vars(fresh).items() if fresh else ():
        got = getattr(stored, field, None)
        if field == "bias" and has_shifts and isinstance(fresh, Conv) and fresh.coded:
            continue
        if isinstance(want, Table):
            yield from _pair_arrays(got, want, has_shifts)
        elif stored and isinstance(want, Lazy) and isinstance(got, np.ndarray):
            yield stored, got, want


def _has_same_codes(got: Array, want: Lazy, share: float) -> bool:
    """Tell whether no more than `share` of the bytes differ."""
    raw, start, different = got.reshape(-1).view(np.uint8), 0, 0
    for chunk in raw_chunks(want):
        expected = np.frombuffer(chunk, np.uint8)
        if (part := raw[start : start + expected.size]).size != expected.size:
            return False
        start, different = start + expected.size, different + int(np.count_nonzero(part != expected))
    return start == raw.size and different <= share * raw.size


def _list_ops(net: Net) -> Iterator[tuple[Op, str]]:
    """Yield each op with its node, but for the casts, which pins add to. A constant is credited to its first reader."""
    for ops in (net.ops, *(graph.ops for graph in net.subgraphs)):
        readers = {index: op.name for op in reversed(ops) for index in op.inputs or ()}
        kept = (op for op in ops if op.type != "Cast")
        yield from ((op, op.name or readers.get((op.outputs or [-1])[0], "a constant output")) for op in kept)


def _make_outline(net: Net) -> list[tuple[str, str, list[int]]]:
    return [(op.type, op.name, list(op.inputs or ())) for op, _ in _list_ops(net)]


def _has_same_values(got: Array, want: Lazy, tolerance: Tolerance) -> bool:
    if got.size != want.size:
        return False
    start = 0
    for window in want.astype(np.float32).windows():
        part = got[start : start + window.size].reshape(window.shape)
        if not np.array_equal(part, window) and compare(part, window, tolerance).problem:
            return False
        start += window.size
    return True
