"""Compares every value that both models have, node by node.

The bundled ONNX executor computes each node twice: from the ONNX side's own values, which shows the error that has
built up, and from the MNN side's, which shows what the node itself adds. A value is freed after its last reader.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto

from onnx2mnn.converter.accuracy.compare import TensorComparison, Tolerance, compare, is_exact, is_numeric
from onnx2mnn.converter.accuracy.criteria import FULL
from onnx2mnn.converter.load.cutting import cut_model, find_needed_nodes, list_reads
from onnx2mnn.converter.runners.models import RunnableMnn, RunnableOnnx
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.converter.verify.draws import Drawn, Replay
from onnx2mnn.converter.verify.report import NodeError
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.runtime_ref.onnx.executor import Intercept
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.naming import node_label, operator_label
from onnx2mnn.schema.net import Op

_FEW = _FAR = 0.01
_MOST_PASSES = 4

ToleranceFor = Callable[[str, np.dtype[Any]], Tolerance]


@dataclass
class Trace:
    nodes: Sequence[NodeProto]
    shared: dict[str, int]
    """The values that both models have, each with the position of its node."""
    rows: list[NodeError] = field(default_factory=list)
    halves: set[str] = field(default_factory=set)
    """The values of a 16-bit float type."""
    sparse: set[str] = field(default_factory=set)
    """The values in which the node's own error is confined to a few elements."""
    misshapen: set[str] = field(default_factory=set)
    undefined: set[str] = field(default_factory=set)
    """The values in which only one side has a NaN."""
    fault: RuntimeFault | None = None
    """What stopped the MNN side, while the value `stuck_at` was wanted."""
    stuck_at: str = ""


class PairedRun(NamedTuple):
    """Holds one run of both models, so that parts of it can be repeated.

    `feeds` are the MNN side's, which may have a seed too.
    """

    onnx: RunnableOnnx
    mnn: RunnableMnn
    feeds: Feeds
    drawn: Drawn
    progress: Callable[[str], None]

    def run_part(
        self, part: ModelProto, feeds: Mapping[str, Any], intercept: Intercept | None = None
    ) -> dict[str, Any]:
        """Run a part of the ONNX model on the bundled executor, with this run's random draws."""
        return self.onnx.bundled.make_executor(part, intercept).run(feeds, draw=Replay(self.drawn))

    def compute_onnx_values(self, names: Sequence[str]) -> dict[str, Any]:
        return self.run_part(cut_model(self.onnx.proto, names), self.feeds)

    def find_among(self, values: Sequence[str], tensors: Sequence[str], limit: float) -> set[str]:
        """Return the ONNX `values` that one of the MNN `tensors` holds, in any shape, to within an error of `limit`."""
        wanted, found = {name: x for name, x in self.compute_onnx_values(values).items() if is_numeric(x)}, set[str]()
        largest = max((4 * x.size for x in wanted.values()), default=0)
        with suppress(RuntimeFault):
            for _, got in self.mnn.stream_values(self.feeds, tensors, lambda: [largest] * len(tensors)):
                found.update(name for name, want in wanted.items() if _holds_values(got, want, limit))
        return found

    def find_left_out(self, span: Sequence[NodeProto], value: str, limit: float) -> NodeProto | None:
        """Find the node of `span` without which the ONNX side gives the MNN side's `value`, to within `limit`."""
        made = {name for node in span for name in node.output}
        given = {name for node in self.onnx.proto.graph.node for name in node.output}.union(self.feeds) - made
        known = [name for node in span for name in list_reads(node) if name in given]
        operands, part = self.compute_onnx_values(known), cut_model(self.onnx.proto, [value], known)
        with suppress(RuntimeFault):
            got = self.mnn.run(self.feeds, [value])[value]
            for node, position in ((one, at) for one in span for at in range(min(len(one.input), 2))):
                with suppress(CannotVerifyError):
                    want = self.run_part(part, operands, functools.partial(_bypass, node, position))[value]
                    if is_numeric(want) and _holds_values(got, want, limit):
                        return node
        return None


def _holds_values(got: Array, want: Array, limit: float) -> bool:
    """Tell whether `got` has the values of `want`, in any shape, to within an error of `limit`."""
    return got.size == want.size and _compare(got.reshape(want.shape), want, Tolerance(), True).error <= limit


def _bypass(
    target: NodeProto, position: int, node: NodeProto, inputs: list[Any], compute: Callable[[list[Any]], Any]
) -> Any:
    return inputs[position] if node.output == target.output else compute(inputs)


def trace_values(run: PairedRun, tolerance_for: ToleranceFor) -> Trace:
    """Compare every value that both models have, except those whose names mean something else in the MNN file."""
    ignored: set[str] = set()
    for _ in range(_MOST_PASSES):
        trace = NodeComparer(run, tolerance_for, ignored).run()
        if run.mnn.is_ours or not (found := _find_misnamed(trace).difference(run.onnx.outputs)):
            break
        ignored |= found
    return trace


def _find_misnamed(trace: Trace) -> set[str]:
    """Return the names that MNN's converter has left on other tensors, such as a sum's name on its GELU.

    Such a value is far off, yet the values after it do not follow from it: they follow from the right one.
    """
    rows = {row.value: row for row in trace.rows}
    followers: dict[str, list[NodeError]] = {row.value: [] for row in trace.rows if row.own_error > _FAR}
    sources: dict[str, set[str]] = {}
    for node in trace.nodes:
        found = set().union(*(sources.get(name, ()) for name in list_reads(node)))
        for name in node.output:
            sources[name] = ({name} & followers.keys()) if name in rows else found
            for source in found if name in rows else ():
                followers[source].append(rows[name])

    def ignores(row: NodeError, source: str) -> bool:
        return row.error < (_FAR if source in trace.misshapen else row.own_error / 3)

    return {name for name, after in followers.items() if any(ignores(row, name) for row in after)}


class NodeComparer:
    """Walks once along the graph, and compares the two sides at each node. The `ignored` values are not compared."""

    def __init__(self, run: PairedRun, tolerance_for: ToleranceFor, ignored: Container[str]) -> None:
        self._onnx, self._mnn, self._feeds, self._drawn, self._progress = run
        self._tolerance_for = tolerance_for
        nodes = self._onnx.proto.graph.node[:]
        self._reads = [list_reads(node) for node in nodes]
        self._last_reader = {name: position for position, names in enumerate(self._reads) for name in names}
        live = {name: at for at in find_needed_nodes(nodes, self._onnx.outputs) for name in nodes[at].output}
        shared = {name: at for name, at in live.items() if name not in ignored and self._is_shared(name)}
        self.trace = Trace(nodes, shared)
        self._stream = self._mnn.stream_values(self._feeds, list(self.trace.shared), self._measure_sizes)
        self._early: dict[str, Array] = {}
        self._own: dict[str, Any] = dict(self._feeds)
        self._replaced: set[str] = set()
        self._replay, self._position = Replay(self._drawn), 0

    def run(self) -> Trace:
        with suppress(StopTracing):
            self._onnx.bundled.executor.run(self._feeds, observe=self._observe, draw=Replay(self._drawn))
        return self.trace

    def _measure_sizes(self) -> list[int]:
        """Return the bytes that each shared value should take on the MNN side."""
        sizes: dict[str, int] = {}

        def note(node: NodeProto, _inputs: object, outputs: list[Any]) -> None:
            sizes.update((name, 4 * value.size) for name, value in zip(node.output, outputs) if is_numeric(value))

        self._onnx.bundled.executor.run(self._feeds, observe=note, draw=Replay(self._drawn))
        return [sizes.get(name, 0) for name in self.trace.shared]

    def _is_shared(self, name: str) -> bool:
        """Tell whether the file computes `name`. A constant does not count: a wrong one is the fault of its reader."""
        op = self._mnn.producers.get(name) if name else None
        return op is not None and (op.type not in ("Const", "Input") or name in self._onnx.outputs)

    def _observe(self, node: NodeProto, inputs: list[Any], outputs: list[Any]) -> list[Any] | None:
        position, self._position = self._position, self._position + 1
        self._progress(f"comparing node {position + 1:,} of {len(self._reads):,}")
        names, local = self._reads[position], outputs
        if not self._replaced.isdisjoint(names):
            self._replaced.update(node.output)
            operands = [self._own.get(name, value) for name, value in zip(node.input, inputs)]
            captures = {name: self._own[name] for name in names if name in self._own}
            with suppress(CannotVerifyError):  # the MNN side's values may be ones that the node cannot take
                local = self._onnx.bundled.executor.run_node(node, operands, captures=captures, draw=self._replay)
        for name, want, own in zip(node.output, outputs, local):
            got = self._pull(name) if name in self.trace.shared else None
            if got is not None and is_numeric(want) and is_numeric(own):
                got = got.reshape(want.shape) if name in self._mnn.reshaped and got.size == want.size else got
                own = self._record(position, name, got, want, own)
            if name in self._last_reader:
                self._own[name] = own
        for name in names:
            if self._last_reader[name] == position:
                self._own.pop(name, None)
        return None

    def _pull(self, name: str) -> Array | None:
        try:
            while name not in self._early and (item := next(self._stream, None)):
                self._early[item[0]] = item[1]
        except RuntimeFault as fault:
            self.trace.fault, self.trace.stuck_at = fault, self._find_first_shared_after(fault.op) or name
            raise StopTracing from None
        return self._early.pop(name, None)

    def _find_first_shared_after(self, faulty: Op | None) -> str | None:
        """Return the first shared value that depends on the `faulty` op. The file's order is not the graph's."""
        net, lost = self._mnn.file.net, set[int]()
        for op in net.ops:
            if op is faulty or not lost.isdisjoint(op.inputs or ()):
                lost.update(op.outputs or ())
                for name in (net.tensors[index] for index in op.outputs or ()):
                    if name in self.trace.shared:
                        return name
        return None

    def _compare(self, got: Array, want: Array, tolerance: Tolerance, inner: bool) -> TensorComparison:
        return _compare(got, want, tolerance, inner)

    def _record(self, position: int, name: str, got: Array, want: Array, own: Array) -> Array:
        """Add the row of one value. Returns what later nodes get for it: the MNN side's value, if they can take it."""
        node, inner = self.trace.nodes[position], name not in self._onnx.outputs
        tolerance = self._tolerance_for(name, want.dtype)
        whole = self._compare(got, want, tolerance, inner)
        local = whole if own is want else self._compare(got, own, tolerance, inner)
        operator = operator_label(node.domain, node.op_type)
        row = NodeError(position, node_label(node), operator, name, want.shape, whole.error, local.error, whole.problem)
        self.trace.rows.append(row)
        if want.dtype.itemsize <= 2 and not is_exact(want.dtype):
            self.trace.halves.add(name)
        if whole.max_abs == math.inf and (np.isnan(got.reshape(want.shape)) != np.isnan(want)).any():
            self.trace.undefined.add(name)
        if local.max_abs is None:
            self.trace.misshapen.add(name)
        if local.max_abs is None or not local.error:
            return own
        self._replaced.add(name)
        with np.errstate(all="ignore"):
            taken = got.reshape(own.shape).astype(own.dtype, copy=False)
            if math.isfinite(local.max_abs) and local.error > FULL.rounding:
                gaps = np.abs(taken.astype(np.float32, copy=False) - own.astype(np.float32, copy=False))
                if np.count_nonzero(gaps > local.max_abs / 100) <= max(1, _FEW * own.size):
                    self.trace.sparse.add(name)
        return taken


class StopTracing(Exception):
    """Ends the ONNX side's walk early, as when the MNN side has failed."""


def _compare(got: Array, want: Array, tolerance: Tolerance, inner: bool) -> TensorComparison:
    """Compare a value. An `inner` one may differ in its axes of size 1 and in its type, and INT64_MAX is INT32_MAX."""
    if inner:
        if got.squeeze().shape == want.squeeze().shape or got.size == want.size == 0:
            got = got.reshape(want.shape)
        if want.dtype == np.int64:
            want = np.asarray(np.clip(want, -(2**31), 2**31 - 1))
        if is_exact(got.dtype) != is_exact(want.dtype):
            got, want = got.astype(np.float64), want.astype(np.float64)
    return compare(got, want, tolerance)
