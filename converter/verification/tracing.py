"""Comparing every value that both models have, node by node.

The bundled ONNX executor computes each node twice: from the ONNX side's own values, which shows the error that has
built up, and from the MNN side's, which shows what the node itself adds. A value is freed after its last reader.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto

from onnx2mnn.converter.verification.cutting import needed, reads
from onnx2mnn.converter.verification.draws import Drawn, Replay
from onnx2mnn.converter.verification.engines import Feeds, MnnSide, OnnxSide
from onnx2mnn.converter.verification.report import NodeError
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.compare import Comparison, Tolerance, compare, is_exact, is_numeric
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.naming import node_label, operator_label

_FEW = 0.01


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
    fault: RuntimeFault | None = None
    """What stopped the MNN side, while the value `stuck_at` was wanted."""
    stuck_at: str = ""


class Tracer:
    def __init__(
        self,
        onnx: OnnxSide,
        mnn: MnnSide,
        tolerance_for: Callable[[np.dtype[Any]], Tolerance],
        progress: Callable[[str], None],
    ) -> None:
        self._onnx, self._mnn, self._tolerance_for, self._progress = onnx, mnn, tolerance_for, progress
        nodes = onnx.proto.graph.node[:]
        self._reads = [reads(node) for node in nodes]
        self._last_reader = {name: position for position, names in enumerate(self._reads) for name in names}
        live = needed(nodes, onnx.outputs)
        self.trace = Trace(nodes, {name: at for at in live for name in nodes[at].output if self._is_shared(name)})
        self._early: dict[str, Array] = {}
        self._position = 0

    def run(self, feeds: Feeds, mnn_feeds: Feeds, drawn: Drawn) -> Trace:
        self._stream: Iterator[tuple[str, Array]] = self._mnn.values(mnn_feeds, list(self.trace.shared))
        self._own: dict[str, Any] = dict(feeds)
        self._replaced: set[str] = set()
        self._replay = Replay(drawn)
        with suppress(_Stuck):
            self._onnx.executor.run(feeds, observe=self._observe, draw=Replay(drawn))
        return self.trace

    def _is_shared(self, name: str) -> bool:
        """A wrong constant is the fault of the node that reads it."""
        op = self._mnn.producers.get(name) if name else None
        return op is not None and (op.type not in ("Const", "Input") or name in self._onnx.outputs)

    def _observe(self, node: NodeProto, inputs: list[Any], outputs: list[Any]) -> None:
        position, self._position = self._position, self._position + 1
        self._progress(f"comparing node {position + 1:,} of {len(self._reads):,}")
        names, local = self._reads[position], outputs
        if not self._replaced.isdisjoint(names):
            self._replaced.update(node.output)
            operands = [self._own.get(name, value) for name, value in zip(node.input, inputs)]
            captures = {name: self._own[name] for name in names if name in self._own}
            with suppress(CannotVerifyError):  # the MNN side's values may be ones that the node cannot take
                local = self._onnx.executor.run_node(node, operands, captures=captures, draw=self._replay)
        for name, want, own in zip(node.output, outputs, local):
            got = self._pull(name) if name in self.trace.shared else None
            if got is not None and is_numeric(want) and is_numeric(own):
                own = self._record(position, name, got, want, own)
            if name in self._last_reader:
                self._own[name] = own
        for name in names:
            if self._last_reader[name] == position:
                self._own.pop(name, None)

    def _pull(self, name: str) -> Array | None:
        try:
            while name not in self._early and (item := next(self._stream, None)):
                self._early[item[0]] = item[1]
        except RuntimeFault as fault:
            self.trace.fault, self.trace.stuck_at = fault, name
            raise _Stuck from None
        return self._early.pop(name, None)

    def _record(self, position: int, name: str, got: Array, want: Array, own: Array) -> Array:
        """Add the row of one value. Returns what later nodes get for it: the MNN side's value, if they can take it."""
        node, tolerance, inner = (
            self.trace.nodes[position],
            self._tolerance_for(want.dtype),
            name not in self._onnx.outputs,
        )
        whole = _compare(got, want, tolerance, inner)
        local = whole if own is want else _compare(got, own, tolerance, inner)
        operator = operator_label(node.domain, node.op_type)
        row = NodeError(position, node_label(node), operator, name, want.shape, whole.error, local.error, whole.problem)
        self.trace.rows.append(row)
        if want.dtype.itemsize <= 2 and not is_exact(want.dtype):
            self.trace.halves.add(name)
        if local.max_abs is None or not local.error:
            return own
        self._replaced.add(name)
        with np.errstate(all="ignore"):
            taken = got.reshape(own.shape).astype(own.dtype, copy=False)
            if math.isfinite(local.max_abs):
                gaps = np.abs(taken.astype(np.float32, copy=False) - own.astype(np.float32, copy=False))
                if np.count_nonzero(gaps > local.max_abs / 100) <= max(1, _FEW * own.size):
                    self.trace.sparse.add(name)
        return taken


class _Stuck(Exception):
    """Ends the ONNX side's walk when the MNN side has failed."""


def _compare(got: Array, want: Array, tolerance: Tolerance, inner: bool) -> Comparison:
    """Inside a file, a value may differ in its axes of size 1 and in its type, and INT64_MAX is INT32_MAX."""
    if inner:
        if got.squeeze().shape == want.squeeze().shape or got.size == want.size == 0:
            got = got.reshape(want.shape)
        if want.dtype == np.int64:
            want = np.asarray(np.clip(want, -(2**31), 2**31 - 1))
        if is_exact(got.dtype) != is_exact(want.dtype):
            got, want = got.astype(np.float64), want.astype(np.float64)
    return compare(got, want, tolerance)
