"""Connects a model's checks, and its tests for non-finite values, to its outputs.

Only a shape can make the runtime fail. So a fault that follows from shapes fails the call, with the name of an op as
the message. One that follows from data would cost the file the Session API in that way, and so it marks the outputs.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from onnx2mnn.schema.naming import ALARM, CHECKED
from onnx2mnn.transforms.backend import module_api
from onnx2mnn.transforms.backend.alarms import faults
from onnx2mnn.transforms.backend.alarms.marks import build_marks
from onnx2mnn.transforms.backend.alarms.taint import is_nan_test
from onnx2mnn.transforms.backend.alarms.witnesses import follow_taints
from onnx2mnn.transforms.backend.compilation import is_guarded, may_need_weight_file
from onnx2mnn.transforms.backend.residency import STALE_INPUT
from onnx2mnn.transforms.ir import Builder, Context, Op, Origin, Value, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT8, INT32, INT32_MIN, UINT8
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.primitive import Input

_CHECKS = Origin("(checks of the inputs)")
_NEEDS_MODULES = "the model needs the Module API"


def raise_alarms(context: Context) -> None:
    """Make a call with a faulty input fail, or mark its outputs."""
    if not context.checks_calls:
        return
    graph = context.graph
    with Builder(context, graph) as b:
        alarms = _Marker(b)
        body, graph.ops = graph.ops, []
        zero = _build_opening_checks(b)
        graph.ops += body
        branch = _find_closing_branch(context)
        alarms.mark_subgraphs(b, branch)
        if branch:
            zero = alarms.check_before_branch(branch, zero)
        zero, fault = _build_closing_checks(b, zero, faults.take_checks(b, graph))
        graph.outputs = alarms.mark_outputs(zero, fault)


def _find_closing_branch(context: Context) -> Op | None:
    """Return the `If` that gives all of the model's outputs, if these can show a fault and no other op splits it.

    Any op after that `If` would be a module of its own, which costs a small model a tenth of its time.
    """
    outputs = context.graph.outputs
    op = outputs[0].op if outputs else None
    if op is None or not isinstance(op.prim, ops.If) or not all(y.op is op and y.is_float for y in outputs):
        return None
    return op if module_api.find_data_dependence(context)[1] == [op] else None


def _build_opening_checks(b: Builder) -> Value:
    """Build the checks that must run before any other op, whose shapes might not even make sense."""
    zero = faults.check_shapes(b, b.const([0], INT32), b.graph.inputs)
    if is_guarded(b, STALE_INPUT):
        zero = faults.refuse_empty_vectors(b, zero, b.graph.inputs)
    if zero.const and (b.options.external_weights or may_need_weight_file(b)):
        zero = faults.fail_if(b, zero, b.const(False), "")  # the check of a .weight file needs one to go in front of
    zero.name = zero.name if zero.const else CHECKED
    return zero


def _build_closing_checks(b: Builder, zero: Value, checks: Sequence[tuple[Value, str]]) -> tuple[Value, Value | None]:
    """Make the call fail for the checks that can do so.

    Return the new `zero`, and a scalar that says whether one of the other checks has failed, if there are any.
    """
    b.context.origin = _CHECKS
    from_data, unable = module_api.find_data_dependence(b.context)
    by_shapes = [check for check in checks if check[0] not in from_data]
    by_data = [check for check in checks if check[0] in from_data]
    suppressions = [op.outputs[0] for op in unable if isinstance(op.prim, ops.NonMaxSuppression)]
    if suppressions:  # a session would run this op, and give zeros
        by_data.append((suppressions[0] < 0, _NEEDS_MODULES))
    can_mark = all(y.is_float for y in b.graph.outputs) and all(op.prim.graphs for op in unable)
    failing = [by_shapes, by_data if unable and not can_mark else []]
    for group in filter(None, failing):
        fault = faults.reduce_any(b, [fault for fault, _ in group])
        zero = faults.fail_if(b, zero, fault, faults.join_messages(message for _, message in group))
    return zero, faults.reduce_any(b, [fault for fault, _ in by_data]) if by_data and not failing[1] else None


class _Marker:
    """Adds marks to tensors: terms that are 0 in a valid call, and NaN or the lowest int32 in a faulty one."""

    def __init__(self, b: Builder) -> None:
        self._b, self._taints, self._builders = b, follow_taints(b), {b.graph: b}
        self._serials = itertools.count()

    def mark_subgraphs(self, b: Builder, closing: Op | None = None) -> None:
        """Mark what enters a loop, what leaves a subgraph, and what the model tests for NaN or may discard.

        The branches of the `closing` op also mark the faults that their own checks find.
        """
        old, b.graph.ops = b.graph.ops, []
        for op in old:
            if isinstance(op.prim, ops.Loop):
                op.inputs[2:] = [self._mark_floats(b, x) for x in op.inputs[2:]]
            for graph in op.prim.graphs:
                with Builder(b.context, graph, b) as inner:
                    self._builders[graph] = inner
                    self.mark_subgraphs(inner)
                    b.context.origin = _CHECKS
                    checks = faults.take_checks(inner, graph) if op is closing else []
                    fault = faults.reduce_any(inner, [fault for fault, _ in checks]) if checks else None
                    graph.outputs = [self._mark_floats(inner, y, fault=fault) for y in graph.outputs]
            if is_nan_test(op):
                op.inputs[:] = [self._mark_floats(b, op.inputs[0])] * 2
            for position in self._taints.sifted.get(op, ()):
                op.inputs[position] = self._mark_floats(b, op.inputs[position], takes_name=False)
            b.graph.ops.append(op)

    def check_before_branch(self, op: Op, zero: Value) -> Value:
        """Make the condition of the closing `If` read `zero`. Return a `zero` that needs no reader."""
        b = self._b
        b.context.origin = _CHECKS
        if not zero.const:
            at = b.graph.ops.index(op)
            later, b.graph.ops = b.graph.ops[at:], b.graph.ops[:at]
            op.inputs[0] |= self._name_alarm(b.squeeze(zero, 0) > 0)
            b.graph.ops += later
        return b.const([0], INT32)

    def mark_outputs(self, zero: Value, fault: Value | None) -> list[Value]:
        """Return the marked outputs. Each also reads the `zero` of the checks, since the runtime drops unused ops."""
        outputs = self._b.graph.outputs
        computed = [y for y in outputs if not y.const and not isinstance(y.prim, Input)]
        constants = [y for y in outputs if y.const]
        marked = {y: self._mark_output(y, zero, fault) for y in dict.fromkeys(computed or constants)}
        return [marked.get(y, y) for y in outputs]

    def _mark_output(self, y: Value, zero: Value, fault: Value | None) -> Value:
        b = self._b
        if isinstance(y.prim, ops.Concat) and sum(isinstance(x.prim, Input) for x in y.args) == len(y.args) - 1:
            parts = [x if isinstance(x.prim, Input) else self._mark_output(x, zero, fault) for x in y.args]  # a cache
            b.context.origin = _origin_of(y)
            return _take_place_of(y, b.apply(y.prim, *parts)) if parts != y.args else y
        b.context.origin = _CHECKS
        terms = [] if zero.const else [b.cast(b.squeeze(zero, 0), FLOAT32 if y.is_float else INT32)]
        if y.is_float:
            return self._mark_floats(b, y, terms, fault)
        b.context.origin = _origin_of(y)
        wide = b.apply(ops.LowWord(to=INT32), y) if y.dtype != INT32 else y
        is_byte = y.dtype in (INT8, UINT8)
        if self._taints.of(y).is_deep and not is_byte and (tests := build_marks(b, y, self._taints, self._builders)):
            total = functools.reduce(operator.add, tests)
            terms = [b.where(b.not_equal(total, total), INT32_MIN - wide, terms[0] if terms else 0)]
        marked = wide + self._name_alarm(terms[0]) if terms else wide
        marked = marked if fault is None else b.where(fault, INT32_MIN, marked)
        if marked is wide:
            return y
        return _take_place_of(y, b.cast(b.assume(marked, bounds=y.bounds), y.dtype) if is_byte else marked)

    def _mark_floats(
        self, b: Builder, y: Value, terms: Sequence[Value] = (), fault: Value | None = None, takes_name: bool = True
    ) -> Value:
        """Subtract from `y` its marks and `terms`, which are 0 in a valid call, and NaN if the scalar `fault` is true.

        Adding would lose the sign of a zero.
        """
        if not y.is_float:
            return y
        b.context.origin = _CHECKS
        terms = [*terms, *build_marks(b, y, self._taints, self._builders)]
        terms = [self._name_alarm(functools.reduce(operator.add, terms))] if terms else []
        if not (terms := [*terms, *([] if fault is None else [b.where(fault, math.nan, 0.0)])]):
            return y
        total = functools.reduce(operator.add, terms)
        b.context.origin = _origin_of(y)
        return _take_place_of(y, b.apply(ops.Sub(), y, total), takes_name=takes_name and not b.parent)

    def _name_alarm(self, alarm: Value) -> Value:
        if not alarm.const and not alarm.name:
            alarm.name = f"{ALARM}{next(self._serials)}"
        return alarm


def _origin_of(y: Value) -> Origin:
    return y.op.origin if y.op else _CHECKS


def _take_place_of(y: Value, marked: Value, takes_name: bool = True) -> Value:
    """Hand the name of an output, and what is known of it, to its marked copy."""
    marked.shape, marked.facts, marked.needs = y.shape, may(y), y.needs
    if takes_name and not isinstance(y.prim, Input | ops.RandomDraw) and not y.const:
        marked.name, y.name = y.name, None
    return marked
