"""Makes products and convolutions give NaN and infinities as IEEE 754 says, where the model tests for them.

The kernels clamp their results, and multiply the padding of their tiles by the operands. The cure takes three products
for one, so other models only get the marks of `taint.py`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from onnx2mnn.schema.lazy import Array, Mapped
from onnx2mnn.transforms.backend.alarms.taint import LARGEST_SEARCHED
from onnx2mnn.transforms.backend.guarding import apply_activation
from onnx2mnn.transforms.backend.reachability import walk_reachable
from onnx2mnn.transforms.ir import Builder, Context, Graph, Op, Value, ops
from onnx2mnn.transforms.ir.facts import find_subgraph_copies, is_partial, may
from onnx2mnn.transforms.ir.graph import May, Need
from onnx2mnn.transforms.ir.rewriting import Rewrite, Sweep, prune

_PRODUCTS = ops.MatMul, ops.Conv


def make_layers_exact(context: Context) -> None:
    """Rewrite the products and convolutions whose non-finite results a test or an output can show."""
    graph = context.graph
    prune(graph)
    every = list(graph.walk())
    products = [op.outputs[0] for op in every if isinstance(op.prim, _PRODUCTS)]
    chosen = {y for y in products if Need.SEEN in y.needs and any(_may_hold(x, May.INFINITE) for x in y.args)}
    if products and (tested := _find_tested_values(graph, every)):
        edges = [pair for op in every for pair in _list_float_edges(op)]
        starts = [*graph.inputs, *(op.outputs[0] for op in every if is_partial(op))]
        starts += [x for x, _ in edges if x.const and _may_hold(x, May.INFINITE | May.NAN_FILLED)]
        reaching = _find_reachable(tested, [(target, source) for source, target in edges])
        chosen.update(_find_reachable(starts, edges).intersection(reaching, products))
    if chosen:
        exact = Rewrite("exact-layer", _PRODUCTS, lambda b, y: _build_exact_layer(b, y) if y in chosen else None)
        Sweep([exact], Counter())(context)


def _may_hold(x: Value, facts: May) -> bool:
    """Return whether `x` may hold such special values. A large constant is assumed not to."""
    return (x.const is None or x.const.size <= LARGEST_SEARCHED) and bool(may(x) & facts)


def _list_float_edges(op: Op) -> list[tuple[Value, Value]]:
    """List the pairs of a float that flows into the op and a float that it flows to."""
    pairs = find_subgraph_copies(op) if op.prim.graphs else ((x, y) for x in op.inputs for y in op.outputs)
    return [(x, y) for x, y in pairs if x.is_float and y.is_float]


def _find_reachable(starts: Iterable[Value], edges: Iterable[tuple[Value, Value]]) -> set[Value]:
    following: dict[Value, list[Value]] = {}
    for source, target in edges:
        following.setdefault(source, []).append(target)
    return set(walk_reachable(starts, lambda x: following.get(x, ())))


def _find_tested_values(graph: Graph, every: list[Op]) -> list[Value]:
    """Find the values that the model tests for NaN, or keeps or drops by such a test.

    A test for infinity counts only if an output shows it: float16 transformers have one in every layer, to clamp by.
    """
    tests = [op for op in every if isinstance(op.prim, ops.Comparison) and _is_models_own_test(op)]
    if not tests:
        return []
    logic = [(x, y) for op in every for x in op.inputs for y in op.outputs if not x.is_float and not y.is_float]
    shown = _find_reachable(graph.outputs, [(target, source) for source, target in logic])
    tests = [op for op in tests if op.origin.operator != "IsInf" or op.outputs[0] in shown]
    decided = _find_reachable((op.outputs[0] for op in tests), logic)
    found = [x for op in tests for x in op.inputs]
    for op in every:
        if isinstance(op.prim, ops.Where | ops.If) and op.inputs[0] in decided:
            found += [*op.inputs[1:], *(y for branch in op.prim.graphs for y in branch.outputs)]
    return found


def _is_models_own_test(op: Op) -> bool:
    """Return whether a comparison is the model's own test for NaN or infinity, and not one that a rule has added."""
    operator_name = op.origin.operator
    return operator_name in ("IsNaN", "IsInf") or (operator_name == "Equal" and op.inputs[0] is op.inputs[1])


class _SplitFactor:
    """One factor of a product, split into its finite and its non-finite elements. A weight is assumed finite."""

    def __init__(self, b: Builder, x: Value) -> None:
        self.is_finite = x.const is not None and not _may_hold(x, May.INFINITE | May.NAN_FILLED)
        if self.is_finite:
            self.clean, self.signs, self.ones = x, _map_weight(b, x, np.sign), _map_weight(b, x, np.ones_like)
            self.finite, self.finite_signs = self.ones, self.signs
            return
        is_faulty = b.not_equal(x - x, 0)
        self.clean, self.faulty = b.where(is_faulty, 0, x), b.cast(is_faulty, x.dtype)
        self.signs = b.cast(x > 0, x.dtype) - b.cast(x < 0, x.dtype)
        self.ones, self.finite = self.faulty * 0 + 1, 1 - self.faulty
        self.faulty_signs, self.finite_signs = self.signs * self.faulty, self.signs * self.finite


def _map_weight(b: Builder, x: Value, function: Callable[[Array], Array]) -> Value:
    """Apply `function` to a weight lazily. It must give small integers, which the file stores as bytes."""
    assert x.const
    return b.const(Mapped(function.__name__, function, [x.const], np.int8).astype(np.float32))


def _build_exact_layer(b: Builder, y: Value) -> Value | None:
    """Build a product or a convolution that gives NaN and infinities as IEEE 754 says.

    It multiplies the finite parts. It also counts the other terms and sums their signs: if all agree, the result is
    that infinity, and otherwise NaN.
    """
    prim, (left, right) = y.prim, (_SplitFactor(b, x) for x in y.args[:2])
    plain = replace(prim, activation="", direct=True) if isinstance(prim, ops.Conv) else prim
    zeros = [b.const(np.zeros(y.length(1), np.float32))] if isinstance(prim, ops.Conv) else []

    def total(pairs: list[tuple[Value, Value]]) -> Value:
        return functools.reduce(operator.add, (b.apply(plain, *pair, *zeros) for pair in pairs))

    counted, signed = [], []
    if not left.is_finite:
        counted.append((left.faulty, right.ones))
        signed.append((left.faulty_signs, right.signs))
    if not right.is_finite:
        counted.append((left.finite, right.faulty))
        signed.append((left.finite_signs, right.faulty_signs))
    result = total([(left.clean, right.clean)])
    if counted:
        count, signs = total(counted), total(signed)
        result = b.where(count > 0.5, b.where(b.abs(signs) > count - 0.5, signs * math.inf, math.nan), result)
    return apply_activation(b, result + b.along(y.args[2], 1, 4), prim) if isinstance(prim, ops.Conv) else result
