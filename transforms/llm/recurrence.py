"""Finds the layers of a hybrid model that keep a state of a fixed size, and proves that the engine's op computes them.

The engine has two: a short causal convolution, and such a convolution followed by the gated delta rule. A state leads
to the convolution or the loop that reads it. The model's own ops are then run over several calls, with each state fed
back, and must give what the engine's op gives for the whole text.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.backend.reachability import walk_reachable
from onnx2mnn.transforms.ir import Builder, Op, Value, dims, dtypes, ops
from onnx2mnn.transforms.ir.evaluation import attend_linearly, find_producers, operands_of
from onnx2mnn.transforms.llm.decoder import LENGTH_ERRORS, Decoder, Lengths, Unrecognised
from onnx2mnn.transforms.llm.rows import Rows, is_close

_CALLS = 5, 1, 1, 2, 7
"""The lengths of the calls in a trial."""
_SIZES = 1, 30
"""The sizes of the random inputs. The larger shows an op that only limits its operand."""


@dataclass(frozen=True)
class RecurrentLayer:
    """One layer, in the terms of the engine's op. Its result is `factor` times that of the op, plus `bias`."""

    prim: ops.LinearAttention
    states: tuple[Value, ...]
    source: Rows
    output: Rows
    taps: Array
    bias: Array
    gates: tuple[Rows, ...] = ()
    """For the delta rule: the logarithm of the decay, and the rate of update."""
    factor: float = 1.0

    def compute(self, x: Array, gates: Sequence[Array]) -> Array:
        """Return what `build` gives for these rows."""
        x = x if self.gates else np.concatenate([x, np.ones_like(x), np.ones_like(x)], 1)
        decays, rates = gates or (x, x)
        y = attend_linearly(self.prim, x, decays, rates, self.taps)
        return np.asarray(y.reshape(len(x), -1) * self.factor + self.bias)

    def build(self, b: Builder) -> Value:
        x, *gates = (b.unsqueeze(b.cast(rows.read(b), dtypes.FLOAT32), 0) for rows in (self.source, *self.gates))
        steps, x = b.dim(x, 1), b.transpose(x, (0, 2, 1))
        if not gates:  # the model's own ops do the gating around the convolution
            x, gates = b.concat([x, b.fill([1, 2 * x.length(1), steps], 1)], 1), [b.fill([1, steps, 1], 0)] * 2
        y = b.reshape(b.apply(self.prim, x, *gates, b.const(self.taps[:, None])), [steps, self.output.length])
        y = y if np.isclose(self.factor, 1, rtol=1e-5) else y * self.factor
        return self.output.write(b, y + b.const(self.bias) if self.bias.any() else y)


def find_recurrent_layers(decoder: Decoder) -> tuple[list[RecurrentLayer], list[Unrecognised]]:
    """Return the layers that are proved, and what is wrong with each of the others."""
    finder, layers, faults = _RecurrenceFinder(decoder), [], list[Unrecognised]()
    found = sorted(((finder.find_reader(state), state) for state in decoder.states), key=finder.locate)
    for (op, state), (later, later_state) in itertools.pairwise([*found, (None, decoder.logits)]):
        try:
            if op and isinstance(op.prim, ops.Conv):
                layer = finder.recognize_convolution(op, state)
                is_looped = later and isinstance(later.prim, ops.Loop)
                layers.append(finder.recognize_delta_rule(layer, later, later_state) if later and is_looped else layer)
            elif not faults and not any(state in layer.states for layer in layers):
                cause = f"input '{state.name}' is not the state of a short convolution or of a gated delta rule"
                raise Unrecognised(f"{cause}, which are all that the engine has", op.outputs[0] if op else None)
        except Unrecognised as fault:
            faults.append(fault)
    return layers, faults


def _only_moves(op: Op) -> bool:
    return op.prim.moves is not None or isinstance(op.prim, ops.Split | ops.Cast)


class _RecurrenceFinder:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.random = decoder, np.random.default_rng(0)
        self._readers = defaultdict[Value, list[Op]](list)
        self._operands = {op: operands_of(op) for op in decoder.graph.ops}
        for op in decoder.live:
            for x in self._operands[op] if not isinstance(op.prim, ops.Shape) else ():
                self._readers[x].append(op)

    def locate(self, found: tuple[Op | None, Value]) -> int:
        return self.decoder.order[found[0]] if found[0] else -1

    def find_reader(self, state: Value) -> Op | None:
        """Return the one op that computes with a state, once it has been moved and joined to the new rows."""
        moved = walk_reachable([state], lambda x: [y for op in self._readers[x] if _only_moves(op) for y in op.outputs])
        readers = {op for x in moved for op in self._readers[x] if not _only_moves(op)}
        return readers.pop() if len(readers) == 1 else None

    def recognize_convolution(self, op: Op, state: Value) -> RecurrentLayer:
        (_, weight, bias), y = op.inputs, op.outputs[0]
        sources = self._find_other_operands([state], op)
        if len(sources) != 1 or not (weight.const and bias.const) or weight.length(1) != 1:
            raise Unrecognised("it is not a convolution of each channel alone, over its state and the new rows", y)
        size, taps = weight.length(0), weight.array().reshape(weight.length(0), -1)
        prim = ops.LinearAttention(kind="short_conv", heads=1, width=size, key_heads=1, key_width=size)
        layer = RecurrentLayer(
            prim, (state,), Rows.of(self.decoder, sources[0]), self._find_rows(y), taps, bias.array()
        )
        if not self._prove(layer):
            raise Unrecognised("it does not give the values of a causal convolution that keeps its last inputs", y)
        return layer

    def recognize_delta_rule(self, first: RecurrentLayer, loop: Op, state: Value) -> RecurrentLayer:
        """Recognise the loop that reads the convolution of `first`, or raise `Unrecognised`."""
        for layer in self._list_candidates(first, loop, state):
            if proved := self._prove(layer):
                return proved
        cause = (
            "it is not the gated delta rule, with one decay for each head, on the SiLU of a convolution without a bias"
        )
        raise Unrecognised(f"{cause}, which is all that the engine has", loop.outputs[0])

    def _list_candidates(self, first: RecurrentLayer, loop: Op, state: Value) -> Iterator[RecurrentLayer]:
        others, stacked = self._find_other_operands([first.output.value, state], loop), loop.outputs[-1]
        if len(others) != 2 or len(sizes := dims.static(state.shape) or ()) != 4 or first.bias.any():
            return
        _, heads, key_width, width = sizes
        key_heads = (first.source.length - heads * width) // (2 * key_width)
        if key_heads < 1 or heads % key_heads:
            return
        for (decay, rate), normalizes in itertools.product(itertools.permutations(others), (True, False)):
            gates = tuple(Rows.of(self.decoder, x) for x in (*decay.args[:1], rate))
            if isinstance(decay.prim, ops.Exp) and all(rows.length == heads for rows in gates):
                prim = replace(first.prim, kind="gated_delta_rule", heads=heads, width=width, normalizes=normalizes)
                prim, states = replace(prim, key_heads=key_heads, key_width=key_width), (*first.states, state)
                output, bias = self._find_rows(stacked), np.zeros((), np.float32)
                yield RecurrentLayer(prim, states, first.source, output, first.taps, bias, gates)

    def _find_other_operands(self, starts: Sequence[Value], last: Op) -> list[Value]:
        """List the values that depend on the text, and that join those from `starts` on their way into `last`."""
        order, needed = self.decoder.order, set(find_producers(last.outputs, starts))

        def follow(x: Value) -> list[Value]:
            return [y for op in self._readers[x] if op in needed and op is not last for y in op.outputs]

        inside = set(walk_reachable(starts, follow))
        path = sorted({op for x in inside for op in self._readers[x] if op in needed}, key=order.__getitem__)
        read = dict.fromkeys(x for op in path for x in operands_of(op))
        return [x for x in read if x in self.decoder.from_text and x not in inside]

    def _find_rows(self, y: Value) -> Rows:
        """Follow a result until it is the first of its op, and has one row for each new position."""
        while True:
            with suppress(Unrecognised):
                if y.op and y is y.op.outputs[0]:
                    return Rows.of(self.decoder, y)
            if len(readers := self._readers[y]) != 1 or not _only_moves(readers[0]):
                raise Unrecognised("its result does not have one row for each new token", y)
            y = readers[0].outputs[0]

    def _prove(self, layer: RecurrentLayer) -> RecurrentLayer | None:
        """Return the layer with its factor if the model agrees with it on random numbers, and otherwise None."""
        for size in _SIZES:
            x = self.random.standard_normal((sum(_CALLS), layer.source.length), np.float32) * size
            gates: list[Array] = [
                self.random.uniform(-0.5, 0, (len(x), rows.length)).astype(np.float32) for rows in layer.gates
            ]
            gates[1:] = [
                -rates / (1 if layer.prim.normalizes else size**2 * layer.prim.key_width) for rates in gates[1:]
            ]
            try:
                with np.errstate(all="ignore"):
                    got, wanted = self._run_in_calls(layer, [x, *gates]), layer.compute(x, gates)
            except (KeyError, *LENGTH_ERRORS):
                return None
            if layer.gates and size == _SIZES[0] and got.shape == wanted.shape:
                layer = replace(layer, factor=float(np.vdot(got, wanted) / np.vdot(wanted, wanted)))
                wanted *= layer.factor
            if not is_close(got, wanted, 1e-3):
                return None
        return layer

    def _run_in_calls(self, layer: RecurrentLayer, operands: list[Array]) -> Array:
        inputs = [layer.source, *layer.gates]
        presents = [self._find_next_state(state, layer.output.value) for state in layer.states]
        states, results = [np.zeros(dims.static(state.shape) or (), np.float32) for state in layer.states], []
        for past, stop in itertools.pairwise(itertools.accumulate(_CALLS, initial=0)):
            given = {rows.value: rows.from_rows(array[past:stop]) for rows, array in zip(inputs, operands)}
            given |= zip(layer.states, states)
            y, *states = self.decoder.evaluate([layer.output.value, *presents], Lengths(stop - past, past), given)
            results.append(layer.output.to_rows(y))
        return np.concatenate(results)

    def _find_next_state(self, state: Value, result: Value) -> Value:
        """Find the output that has the rank of `state`, and follows from it without the layer's `result`."""
        reached = {state}
        for op in self.decoder.graph.ops:
            if not isinstance(op.prim, ops.Shape) and not reached.isdisjoint(self._operands[op]):
                reached.update(y for y in op.outputs if y is not result)
        for y in self.decoder.outputs.values():
            if y in reached and y.shape is not None and y.rank == state.rank:
                return y
        raise Unrecognised(f"no output is the next value of the state '{state.name}'", result)
