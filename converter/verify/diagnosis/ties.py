"""Lets the ONNX side decide near ties as the MNN side does, and nothing else."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from onnx2mnn.converter.accuracy.compare import find_value_range, is_exact, is_numeric
from onnx2mnn.converter.verify.diagnosis.noise import compute_distances, has_few_digits
from onnx2mnn.converter.verify.diagnosis.operators import NodeRoles
from onnx2mnn.converter.verify.diagnosis.tracing import PairedRun
from onnx2mnn.runtime_ref.onnx.halves import is_half, narrow, wide
from onnx2mnn.schema.naming import node_label

_OUTLIER = 30  # times an element, and the median: a value so far above them says nothing of the element's rounding
_BY_CHANCE = 1e-3  # of a tensor's elements may lie exactly on a step: 65 times the share that has few digits
_ELEMENTWISE = {
    *("Cast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod", "Round", "Shrink"),
    *("Sign", "ThresholdedRelu"),
}
_PASSING_VALUES_ON = {"MaxPool", "Mod", "Shrink", "ThresholdedRelu", "TopK", "Unique"}

_Compute = Callable[[list[Any]], Any]


class TieFollower:
    """Runs a part of the model on the ONNX side's values, with the MNN side's decision wherever a step is at a tie.

    Elements of an operand are at a tie only if they agree to within `agreeing`, as a share of their size.
    """

    def __init__(self, run: PairedRun, roles: NodeRoles, agreeing: float) -> None:
        self._run, self._roles, self._agreeing = run, roles, agreeing
        self._theirs: dict[tuple[str, ...], deque[list[Any]]] = defaultdict(deque)
        self.first = ""
        """The first step at which a decision was followed."""
        self.met_exact_tie = False
        """Whether the sides decide otherwise on values that the ONNX side has exactly, as with Floor(1000 / 10)."""

    def follow(self, part: ModelProto, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the outputs of `part` for the operands `ours`, with the decisions that `theirs` lead to."""
        self._run.run_part(part, theirs, self._note)
        return self._run.run_part(part, ours, self._decide)

    def _note(self, node: NodeProto, inputs: list[Any], compute: _Compute) -> Any:
        if self._roles.is_step(node):
            self._theirs[tuple(node.output)].append(inputs)
        return compute(inputs)

    def _decide(self, node: NodeProto, inputs: list[Any], compute: _Compute) -> Any:
        results = _as_tuple(compute(inputs))
        if not (waiting := self._theirs.get(tuple(node.output))):
            return results
        moved = [self._move(ours, theirs) for ours, theirs in zip(inputs, waiting.popleft())]
        if all(after is before for after, before in zip(moved, inputs)):
            return results
        followed = _as_tuple(compute(moved))
        if node.op_type in _PASSING_VALUES_ON:
            shift = max(compute_distances(a, b).max(initial=0) for a, b in zip(moved, inputs) if a is not b)
            followed = tuple(_keep_jumps(after, before, 2 * shift) for after, before in zip(followed, results))
        if all(map(_are_equal, followed, results)):
            return results
        self.first = self.first or node_label(node)
        if node.op_type in _ELEMENTWISE and not any(map(is_half, inputs)):
            at_exact_values = compute_distances(followed[0], results[0]) > 0
            for operand in (before for before, after in zip(inputs, moved) if after is not before):
                at_exact_values = at_exact_values & has_few_digits(operand)
            self.met_exact_tie |= bool(at_exact_values.sum() > _BY_CHANCE * at_exact_values.size)
        return followed

    def _move(self, ours: Any, theirs: Any) -> Any:
        """Return the operand `ours`, with their value in each element that is near it. NaN is near nothing."""
        if ours is theirs or not _are_floats_of_one_shape(ours, theirs):
            return ours
        x, y = wide(ours), wide(theirs)
        gaps, size, peak = compute_distances(x, y), np.abs(x), find_value_range(x).peak
        if not gaps.any():
            return ours
        ordinary = size[(size > 0) & (size <= peak)]
        typical = np.median(ordinary) if ordinary.size else 0
        near = gaps / self._agreeing <= np.fmin(np.fmax(size, typical), peak / _OUTLIER) * _OUTLIER
        return narrow(np.where(near, y, x), ours)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(np.asarray(y) if np.isscalar(y) else y for y in (result if isinstance(result, tuple) else [result]))


def _are_floats_of_one_shape(a: Any, b: Any) -> bool:
    return is_numeric(a) and is_numeric(b) and not is_exact(a.dtype) and a.shape == b.shape


def _are_equal(a: Any, b: Any) -> bool:
    return not is_numeric(a) or (a.shape == b.shape and not compute_distances(a, b).any())


def _keep_jumps(after: Any, before: Any, least: float) -> Any:
    """Return `before`, but for the elements that have moved by more than `least`: the rest is the operand's noise."""
    if not _are_floats_of_one_shape(after, before):
        return after
    return narrow(np.where(compute_distances(after, before) > least, wide(after), wide(before)), before)
