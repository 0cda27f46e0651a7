"""Finds the cause of the errors along a graph: a faulty node, a near tie, or rounding that builds up."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto, helper

from onnx2mnn.converter.accuracy.criteria import HALF
from onnx2mnn.converter.load.cutting import find_needed_nodes, list_reads
from onnx2mnn.converter.runners.models import HalfLoss
from onnx2mnn.converter.verify.diagnosis.operators import QUANTISERS, WEIGHTED, NodeRoles
from onnx2mnn.converter.verify.diagnosis.tracing import PairedRun, Trace
from onnx2mnn.converter.verify.report import Divergence, DivergenceKind, NodeError
from onnx2mnn.onnx_graphs import all_nodes
from onnx2mnn.schema.alarms import without_alarms
from onnx2mnn.schema.naming import node_label, operator_label
from onnx2mnn.schema.net import Op

_MINOR = {
    *("Add", "Cast", "Concat", "DequantizeLinear", "Div", "Expand", "Flatten", "Gather", "Identity", "Mul"),
    *("Reshape", "Shape", "Slice", "Squeeze", "Sub", "Transpose", "Unsqueeze"),
}
_GROSS = 50  # times the rounding of a sound node
_ONE_STEP = 0.02  # of an 8-bit tensor that uses a fifth of its range
_MOST_DECAY = 1e4  # an error that shrinks more than this on its way to the outputs is not what makes them differ
_LONGEST_LIST, _LONGEST_SEARCH = 32, 64

_EXPLANATIONS: dict[DivergenceKind, str] = {
    "node": "given the same operands, the two sides compute this node differently",
    "span": "given the same operands, the two sides compute these nodes differently; no name inside them survived",
    "near-tie": "a near tie: the operands agree to within rounding, but fall on different sides of a step",
    "drift": "no node is at fault: each adds only rounding, which builds up or is magnified, and first passes "
    "the tolerance here",
    "overflow": "a value here is beyond 65,504, the largest that half precision holds",
    "crash": "the MNN side cannot compute this value",
    "elusive": "the difference is gone when intermediate values are fetched and the bundled ONNX executor is the "
    "reference: either the runtime's own fusions or memory reuse cause it, or the two ONNX engines disagree",
}


class Diagnosis:
    """Finds why the `failing` outputs differ. `rounding` is the most that a sound node adds to the error."""

    def __init__(self, trace: Trace, run: PairedRun, failing: Collection[str], rounding: float) -> None:
        self._trace, self._mnn, self._failing, self._rounding = trace, run.mnn, failing, rounding
        self._run, self._roles = run, NodeRoles(trace.nodes, run.feeds)
        self._errors = {row.value: row.error for row in trace.rows}
        self._before = self._find_errors_before()

    def find_divergence(self, run: str, losses: Sequence[HalfLoss], is_excused: bool) -> Divergence | None:
        """Return the first divergence. With `is_excused`, the misses have been proved to be rounding."""
        if (found := self._find_cause()) is None:
            return None
        kind, value = found
        span, ops = self._find_span(value), self._find_ops(value)
        labels, names = {node_label(node): node for node in span}, {op.name for op in ops}
        row = next((row for row in self._trace.rows if row.value == value), None)
        suspects = self._find_suspects(span, ops, row) if row and kind == "node" else span
        node = self._choose_main_node(suspects, names, kind)
        explanation = _EXPLANATIONS[kind]
        if (fault := self._trace.fault) and kind == "crash":
            node, explanation = labels.get(fault.op.name if fault.op else "", node), f"{explanation}: {fault}"
        elif overflowed := [loss.node for loss in losses if loss.overflowed and loss.node in names]:
            kind, node, explanation = "overflow", labels.get(overflowed[0], node), _EXPLANATIONS["overflow"]
        elif row and kind == "node" and (missing := self._find_left_out(span, row)):
            node, explanation = missing, "the file gives what the model would give without this node"
        elif kind == "node" and len(span) > 1 and names != {node_label(node)}:
            kind, explanation = "span", _EXPLANATIONS["span"]
        elif row and kind == "node" and self._may_be_winograd(node, row):
            explanation += "; so small an error is usual for the Winograd kernels that the runtime may pick"
        elif kind == "near-tie":
            explanation += ". No node is at fault" if is_excused else ", and rounding is not proved to be the cause"
        if row and row.problem and kind != "elusive":
            explanation += f" ({row.problem})"
        return Divergence(
            kind=kind,
            node=node_label(node),
            operator=operator_label(node.domain, node.op_type),
            attributes={attribute.name: _describe_attribute(attribute) for attribute in node.attribute},
            value=value,
            span=tuple(labels),
            mnn_ops=tuple(map(describe_op, ops)),
            error_before=self._before.get(value, 0.0),
            error_after=row.error if row else math.inf,
            own_error=row.own_error if row else math.inf,
            explanation=explanation,
            run=run,
        )

    def find_hidden_fault(self) -> NodeError | None:
        """Return the first node that is plainly wrong, though the outputs do not show it on these inputs."""
        return next((row for row in self._trace.rows if _GROSS <= self._measure_excess(row) < math.inf), None)

    def _find_cause(self) -> tuple[DivergenceKind, str] | None:
        """Return the kind of cause and its value.

        An approximate kernel is blamed only if nothing worse explains the miss.
        """
        trace, reaches = self._trace, self._find_surviving_errors()
        rows = [row for row in trace.rows if reaches.get(row.value, -1) >= min(row.own_error, 1) / _MOST_DECAY]
        faults = [(row, excess) for row in rows if (excess := self._measure_excess(row)) > 1]
        worst = max((excess for _, excess in faults), default=0)
        if trace.fault and worst < _GROSS:
            return "crash", trace.stuck_at
        if not trace.fault and not any(row.problem for row in trace.rows if row.value in self._failing):
            return next((("elusive", name) for name in self._failing if name in trace.shared), None)
        if worst < _GROSS and (tie := next((row for row in rows if self._is_tie(row)), None)):
            return "near-tie", tie.value
        if faults:
            return "node", next(row.value for row, excess in faults if excess >= min(worst / 10, _GROSS))
        return "drift", next(row.value for row in (*rows, *trace.rows) if row.problem)

    def _measure_excess(self, row: NodeError) -> float:
        """Return how many times more than rounding the node adds. It adds nothing if it undoes an operand's error."""
        rounding = max(self._rounding, HALF.rounding) if row.value in self._trace.halves else self._rounding
        if row.own_error <= rounding or row.error < row.own_error / 3 or self._is_one_step(row):
            return 0.0
        return row.own_error / rounding

    def _is_one_step(self, row: NodeError) -> bool:
        """Tell whether a few elements were quantised to the next level, as any two sound implementations may."""
        if row.value not in self._trace.sparse:
            return False
        return row.own_error < _ONE_STEP * sum(node.op_type in QUANTISERS for node in self._find_span(row.value))

    def _may_be_winograd(self, node: NodeProto, row: NodeError) -> bool:
        wide = any(max(a.ints, default=1) > 1 for a in node.attribute if a.name == "kernel_shape")
        return self._mnn.is_real and node.op_type == "Conv" and wide and row.own_error < 1e-3

    def _is_tie(self, row: NodeError) -> bool:
        before = self._before.get(row.value, 0.0)
        jumps = row.error > max(20 * before, 10 * self._rounding) and before <= 10 * self._rounding
        explained = row.value not in self._trace.undefined and (
            row.own_error <= self._rounding or self._is_one_step(row)
        )
        return jumps and explained and any(map(self._roles.is_step, self._find_span(row.value)))

    def _find_errors_before(self) -> dict[str, float]:
        """Return, for each value, the largest error among the nearest compared values that it is computed from."""
        before: dict[str, float] = {}
        for node in self._trace.nodes:
            worst = max((self._errors.get(name, before.get(name, 0.0)) for name in list_reads(node)), default=0.0)
            before.update(dict.fromkeys(node.output, worst))
        return before

    def _find_surviving_errors(self) -> dict[str, float]:
        """Return, for each value, the error that survives all along some path to a failing output.

        A name that another converter gave to some other tensor shows an error that does not survive.
        """
        reaches = dict.fromkeys([self._trace.stuck_at] if self._trace.fault else self._failing, math.inf)
        for node in reversed(self._trace.nodes):
            if outputs := [name for name in node.output if name in reaches]:
                reaches.update((name, min(reaches[name], self._errors.get(name, math.inf))) for name in outputs)
                best = max(reaches[name] for name in outputs)
                reaches.update((name, max(reaches.get(name, 0.0), best)) for name in list_reads(node))
        return reaches

    def _find_span(self, value: str) -> list[NodeProto]:
        """Return the nodes that compute `value` from the nearest values that both models have."""
        nodes = [self._trace.nodes[at] for at in find_needed_nodes(self._trace.nodes, [value], self._trace.shared)]
        return [node for node in nodes if node.op_type != "Constant"] or nodes

    def _find_ops(self, value: str) -> list[Op]:
        net, wanted, found = without_alarms(self._mnn.file.net), {value}, []
        for op in reversed(net.ops):
            if op.type not in ("Const", "Input") and any(net.tensors[i] in wanted for i in op.outputs or ()):
                found.append(op)
                wanted.update(name for i in op.inputs or () if (name := net.tensors[i]) not in self._trace.shared)
        return found[::-1]

    def _find_suspects(self, span: list[NodeProto], ops: list[Op], row: NodeError) -> list[NodeProto]:
        """Return the span without the nodes whose results the MNN side has right, if under other names."""
        if sum(node.op_type not in _MINOR for node in span) < 2 or max(len(span), len(ops)) > _LONGEST_SEARCH:
            return span
        inner = [name for node in span for name in node.output if name and name != row.value]
        tensors = [self._mnn.file.net.tensors[index] for op in ops for index in op.outputs or ()]
        right = self._run.find_among(inner, tensors, self._choose_limit(row))
        return [span[at] for at in find_needed_nodes(span, [row.value], right)]

    def _find_left_out(self, span: list[NodeProto], row: NodeError) -> NodeProto | None:
        """Return the node of a span whose absence would give just what the MNN side has."""
        is_searchable = 1 < len(span) <= _LONGEST_SEARCH
        return self._run.find_left_out(span, row.value, self._choose_limit(row)) if is_searchable else None

    def _choose_limit(self, row: NodeError) -> float:
        """Return the largest error at which a value inside the span of `row` counts as the same."""
        return min(max(self._rounding, 3 * self._before[row.value]), row.own_error / 3)

    def _choose_main_node(
        self, span: Sequence[NodeProto], op_names: Collection[str], kind: DivergenceKind
    ) -> NodeProto:
        """Return the node of a span that does its real work."""

        def weight(node: NodeProto) -> tuple[bool, ...]:
            heavy = any(word in node.op_type for word in WEIGHTED)
            steps = kind == "near-tie" and self._roles.is_step(node)
            named = node_label(node) in op_names
            return steps, heavy, named and self._mnn.is_ours, node.op_type not in _MINOR, named

        best = max(span, key=weight)
        return best if any(weight(best)) else span[-1]


def make_divergence(graph: GraphProto, label: str, kind: DivergenceKind, explanation: str, run: str = "") -> Divergence:
    """Describe a fault that was found at a node directly, and not by comparing values."""
    nodes = (node for node in all_nodes(graph.node) if node_label(node) == label)
    operator = next((operator_label(node.domain, node.op_type) for node in nodes), "")
    return Divergence(kind, label, operator, {}, "", (label,), (), 0, 0, 0, explanation, run)


def describe_op(op: Op) -> str:
    """Return an op's type, with the function that it computes if the type has several."""
    kind = getattr(getattr(op.main, "kind", None), "name", None)
    return f"{op.type} {kind}" if kind else op.type


def _describe_attribute(attribute: AttributeProto) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value[:200].decode(errors="replace")
        return value if isinstance(value, int | float) else f"<{type(value).__name__.removesuffix('Proto').lower()}>"

    value = helper.get_attribute_value(attribute)
    if not isinstance(value, list):
        return plain(value)
    return [plain(item) for item in value[:_LONGEST_LIST]] + ["..."] * (len(value) > _LONGEST_LIST)
