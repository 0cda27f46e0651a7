"""Rewrites a graph so that every value fits a tensor of int32 or float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnx2mnn.errors import Problem
from onnx2mnn.schema.lazy import Array, Mapped
from onnx2mnn.transforms.backend.wide import demand, rules
from onnx2mnn.transforms.backend.wide.doubles import Double
from onnx2mnn.transforms.backend.wide.integers import Limbs
from onnx2mnn.transforms.backend.wide.pairs import Pair
from onnx2mnn.transforms.backend.wide.ranges import Ranges
from onnx2mnn.transforms.backend.wide.refusals import find_problems
from onnx2mnn.transforms.ir import Builder, Context, Op, Value, dtypes, ops
from onnx2mnn.transforms.ir.builder.control import reconnect
from onnx2mnn.transforms.ir.dtypes import FLOAT32, FLOAT64, INT32, INT32_MAX, INT32_MIN
from onnx2mnn.transforms.ir.primitive import Input

_ON_A_GRID = ops.Comparison, ops.Floor, ops.Ceil, ops.Round, ops.Cast, ops.Mod, ops.Fmod


def carry_wide_numbers(context: Context) -> list[Problem]:
    graph = context.graph
    live, ranges = demand.list_live_ops(graph), Ranges(graph)
    if problems := find_problems(graph, live, ranges):
        return problems
    widening = _PairRewriter(live, ranges, demand.find_paired_values(graph, live, ranges))
    operands = [*graph.outputs, *(x for op in live for x in demand.list_sources(op))]
    if any(map(widening.computes_in_pairs, live)) or any(map(widening.is_wide_constant, operands)):
        with Builder(context, graph) as b:
            old, graph.ops = graph.ops, []
            widening.rebuild(b, old)
            graph.outputs = [widening.narrow_output(b, y) for y in graph.outputs]
    return []


class _PairRewriter:
    """Rebuilds a graph's ops, on pairs where those are needed and on single tensors elsewhere."""

    def __init__(self, live: Sequence[Op], ranges: Ranges, paired: set[Value]) -> None:
        self._live, self._ranges, self._paired = set(live), ranges, paired
        self._pairs: dict[Value, Pair] = {}
        self._singles: dict[Value, Value] = {}
        """What stands for each rebuilt value in one tensor: the low word of an integer, or a double as float32."""

    def is_wide_constant(self, x: Value) -> bool:
        return x.const is not None and not x.is_float and not self._ranges.fits(x)

    def computes_in_pairs(self, op: Op) -> bool:
        y, numbers = op.outputs[0], demand.list_data_operands(op)
        if not self._paired.isdisjoint(op.outputs):
            return True
        if isinstance(op.prim, ops.Loop):
            return not self._paired.isdisjoint(op.prim.body.inputs)
        is_shift = isinstance(op.prim, ops.ShiftLeft | ops.ShiftRight)
        if is_shift and y.dtype.itemsize == 8 and op.inputs[1].bounds[1] > 31:
            return True
        if y.dtype == FLOAT64 and isinstance(op.prim, demand.ACCUMULATING):
            return True
        if self._paired.isdisjoint(numbers) or not demand.needs_both_halves(op):
            return False
        return not (isinstance(op.prim, _ON_A_GRID) and _are_rounded_inputs(numbers))

    def rebuild(self, b: Builder, old: Sequence[Op]) -> None:
        for op in filter(self._live.__contains__, old):
            b.context.origin = op.origin
            if op.prim.graphs:
                self._rebuild_control(b, op)
            elif not self.computes_in_pairs(op) or not self._rebuild_op(b, op):
                op.inputs[:] = [self._as_single(b, x) for x in op.inputs]
                self._singles.update((y, new) for y, new in zip(op.outputs, b.keep(op)) if new is not y)

    def narrow_output(self, b: Builder, y: Value) -> Value:
        """Return the single tensor of an output, and make the call fail if an integer does not fit it."""
        if y in self._paired and isinstance(limbs := self._as_pair(b, y), Limbs) and y.dtype.itemsize == 8:
            b.context.origin = y.op.origin if y.op else b.context.origin
            b.check(~limbs.fits_int32(), "an output does not fit int32")
        return self._as_single(b, y)

    def _as_single(self, b: Builder, x: Value) -> Value:
        """Return the one tensor that stands for `x`: the low word of an integer, or a double as float32."""
        return self._as_pair(b, x).low if self.is_wide_constant(x) else self._singles.get(x, x)

    def _as_pair(self, b: Builder, x: Value) -> Pair:
        if x in self._pairs:
            return self._pairs[x]
        if x.is_float:
            high = b.cast(self._as_single(b, x), FLOAT32)
            has_low_part = x.const and not self._ranges.fits(x)
            return Double(high, _make_constant_half(b, x, "rest")) if has_low_part else Double.of(high)
        if x.const:
            high = _make_constant_half(b, x, "high") if x.bounds[0] < 0 or x.bounds[1] >= 2**32 else b.const(0, INT32)
            return Limbs(high, _make_constant_half(b, x, "low"), x.dtype.kind != "u")
        word = b.apply(ops.LowWord(to=INT32), self._as_single(b, x))
        return replace(Limbs.of_word(word, self._ranges.of(x)[0] < 0), is_signed=x.dtype.kind != "u")

    def _rebuild_op(self, b: Builder, op: Op) -> bool:
        """Build an op on pairs. Return False if it must work on single tensors after all."""
        numbers = [self._as_pair(b, x) for x in demand.list_data_operands(op)]
        doubles, limbs = [x for x in numbers if isinstance(x, Double)], [x for x in numbers if isinstance(x, Limbs)]
        outcome: rules.Outcome = None
        if isinstance(op.prim, ops.Sort):
            op.inputs[1] = self._as_single(b, op.inputs[1])
        if _only_moves(op):
            outcome = self._move(b, op)
        elif isinstance(op.prim, ops.Cast) and doubles and not op.outputs[0].is_float and _is_single(op, self._paired):
            outcome = Limbs.of_float(doubles[0].high)
        elif doubles and not limbs:
            outcome = rules.apply_to_doubles(op, doubles, is_precise=op.outputs[0] in self._paired)
        elif limbs and not doubles:
            outcome = rules.apply_to_integers(op, limbs)
        if outcome is None:
            for x in limbs:
                b.check(~x.fits_int32(), "an operand does not fit int32")
            return False
        if doubles and any(x.dtype == FLOAT64 for x in (*op.inputs, *op.outputs)):
            b.needs_float32("doubles")
        for y, result in zip(op.outputs, [outcome] if isinstance(outcome, Pair | Value) else outcome):
            self._define(b, y, result)
        return True

    def _move(self, b: Builder, op: Op) -> list[Pair]:
        """Apply an op that only moves elements to each half in turn."""
        moved = {at: self._as_pair(b, op.inputs[at]).broadcast() for at in demand.locate_data_operands(op)}
        first = next(iter(moved.values()))
        if isinstance(op.prim, ops.Assume):
            return [first]
        singles = [self._as_single(b, x) for x in op.inputs]
        highs = b.apply_all(op.prim, *(moved[at].high if at in moved else x for at, x in enumerate(singles)))
        lows = b.apply_all(op.prim, *(moved[at].low if at in moved else x for at, x in enumerate(singles)))
        return list(map(first.with_parts, highs, lows))

    def _define(self, b: Builder, y: Value, result: Pair | Value) -> None:
        """Let `result` stand for `y`, wrapped to its type."""
        if isinstance(result, Pair):
            pair = result.map(lambda part: b.assume(part, shape=y.shape))
            if isinstance(result, Limbs):
                is_short = y.dtype.itemsize < 8 or result.high.scalar == 0
                pair = Limbs(b.const(0, INT32) if is_short else pair.high, pair.low, y.dtype.kind != "u")
            if y in self._paired:
                self._pairs[y] = pair
            result = _order_halves(pair)[0]
        if y.is_float or self._ranges.fits(y):  # then it is the very value, and `verify` may compare it by its name
            if dtypes.is_wide(y.dtype):
                low, high = y.bounds
                result = b.assume(result, bounds=(max(low, INT32_MIN), min(high, INT32_MAX)))
            result = b.assume(result if y.is_float else b.cast(result, y.dtype), shape=y.shape, bounds=y.bounds)
            if not result.const and not isinstance(result.prim, Input):
                result.name, result.entries = result.name or y.name, y.entries
        self._singles[y] = result

    def _rebuild_control(self, b: Builder, op: Op) -> None:
        """Rebuild a branch or a loop, whose edges a pair crosses as two tensors.

        The second ones follow all the first.
        """
        is_loop = isinstance(op.prim, ops.Loop)
        inner_inputs, count = op.prim.graphs[0].inputs, len(op.inputs) - 2 if is_loop else len(op.outputs)
        twins = [(y, *inner_inputs[2 + at : 3 + at]) for at, y in enumerate(op.outputs)]
        doubled = [at for at, values in enumerate(twins) if not self._paired.isdisjoint(values)]
        carried = [at for at in doubled if at < count]

        def crossing(b: Builder, values: Sequence[Value]) -> list[Value]:
            pairs = ((at, self._as_pair(b, x)) for at, x in enumerate(values) if at in doubled)
            halves = {at: _order_halves(pair.broadcast()) for at, pair in pairs}
            firsts = [halves[at][0] if at in halves else self._as_single(b, x) for at, x in enumerate(values)]
            return _arrange_results(firsts, {at: pair[1] for at, pair in halves.items()}, count)

        operands = [self._as_single(b, x) for x in op.inputs[:2]] + crossing(b, op.inputs[2:])
        for graph in op.prim.graphs:
            with Builder(b.context, graph, b) as inner:
                body, graph.ops = graph.ops, []
                for at in carried if is_loop else ():
                    graph.inputs.append(_make_second_half(graph.inputs[2 + at]))
                    self._receive(inner, graph.inputs[2 + at], graph.inputs[-1])
                self.rebuild(inner, body)
                going = [self._as_single(inner, x) for x in graph.outputs[: int(is_loop)]]
                graph.outputs = going + crossing(inner, graph.outputs[int(is_loop) :])
        seconds = {at: _make_second_half(op.outputs[at]) for at in doubled}
        b.graph.ops.append(reconnect(op, operands, _arrange_results(op.outputs, seconds, count)))
        for at, second in seconds.items():
            self._receive(b, op.outputs[at], second)

    def _receive(self, b: Builder, x: Value, second: Value) -> None:
        """Pair a value that has crossed an edge with the tensor of its second half."""
        if x.is_float:
            self._pairs[x] = Double(b.cast(x, FLOAT32), second)
        else:
            self._pairs[x] = Limbs(second, b.apply(ops.LowWord(to=INT32), x), x.dtype.kind != "u")


def _order_halves(pair: Pair) -> tuple[Value, Value]:
    """Return the half that stands for the number where one tensor is enough, and then the other."""
    return (pair.low, pair.high) if isinstance(pair, Limbs) else (pair.high, pair.low)


def _make_second_half(x: Value) -> Value:
    return Value(FLOAT32 if x.is_float else INT32, x.shape)


def _arrange_results(firsts: Sequence[Value], seconds: dict[int, Value], carried: int) -> list[Value]:
    """List the carried values with their second halves, and then the stacked ones with theirs."""
    early, late = ([x for at, x in seconds.items() if (at < carried) == is_carried] for is_carried in (True, False))
    return [*firsts[:carried], *early, *firsts[carried:], *late]


def _only_moves(op: Op) -> bool:
    assigns = isinstance(op.prim, ops.ScatterRows) and op.prim.combine == "assign"
    return assigns or op.prim.moves is not None or isinstance(op.prim, ops.Split | ops.Opaque | ops.RandomDraw)


def _is_single(op: Op, paired: set[Value]) -> bool:
    return op.inputs[0] not in paired or _are_rounded_inputs(op.inputs)


def _are_rounded_inputs(numbers: Sequence[Value]) -> bool:
    """Return whether these are double inputs, their multiples and constants.

    The app has rounded such an input to float32. So 0.7 times 10 is 7, and 0.1 equals 0.1, only in float32.
    """
    computed = [x for x in numbers if not x.const]
    for x in computed:
        while x.prim.moves == slice(1) or (isinstance(x.prim, ops.Mul | ops.Div) and x.args[1].const):
            x = x.args[0]
        if x.dtype != FLOAT64 or not isinstance(x.prim, Input) or x.name is None:
            return False
    return bool(computed)


def _make_constant_half(b: Builder, x: Value, name: str) -> Value:
    """Make one half of a wide constant."""
    assert x.const
    function, dtype = _PARTS[name]
    part = Mapped(f"{name} part", function, [x.const], dtype)
    return b.const(part if x.const.size > 4096 else part.read())


def _round_off_error(data: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(data - data.astype(np.float32), posinf=0, neginf=0), np.float32)


_PARTS = {
    "high": (lambda data: (data.astype(np.int64) >> 32).astype(np.int32), INT32),
    "low": (lambda data: data.astype(np.int32), INT32),
    "rest": (_round_off_error, FLOAT32),
}
