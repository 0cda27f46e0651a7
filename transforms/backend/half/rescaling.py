"""Scales the values that do not fit half precision down by powers of two, which changes no bit of a result.

An op that is homogeneous in its operands can take them scaled and give its result scaled. A convolution takes the
difference into its weights, so that most of this costs nothing at run time.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnx2mnn.schema.metadata import MAX_EXPONENT
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.half.ranges import HEADROOM, LARGEST, SENTINEL, is_large_constant
from onnx2mnn.transforms.backend.kernels.winograd import may_use_winograd
from onnx2mnn.transforms.backend.reachability import walk_reachable
from onnx2mnn.transforms.ir import Builder, Graph, Op, Primitive, Value, ops
from onnx2mnn.transforms.ir.dtypes import magnitude
from onnx2mnn.transforms.ir.notes import count_text
from onnx2mnn.transforms.ir.rewriting import Rewrite, Sweep

WINOGRAD_GAIN = 32
"""About how much larger than a convolution's input and result the values inside Winograd's method are."""
_SCALED_HEADROOM = 4 * HEADROOM
_LARGEST_STEP = 13
"""Factors up to this power of two, and their reciprocals, are normal numbers in half precision."""

_OF_ALL_OPERANDS = (
    *(ops.Add, ops.AddRelu, ops.Sub, ops.Minimum, ops.Maximum, ops.Neg, ops.Abs, ops.Relu, ops.Pool, ops.Split),
    *(ops.CumSum, ops.ReduceSum, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin, ops.Clip),
    *(ops.Comparison, ops.ArgMax, ops.Shape),
)
_OF_THE_FIRST = ops.ChannelRelu, ops.GridSample, ops.Interp, ops.RoiAlign
_POWERS: dict[type[Primitive], float] = {
    ops.Square: 2,
    ops.SquaredDifference: 2,
    ops.Sqrt: 0.5,
    ops.Rsqrt: -0.5,
    ops.Reciprocal: -1,
    ops.LayerNorm: 0,
}
_PRODUCTS = ops.Mul, ops.Div, ops.MatMul, ops.Conv, ops.ChannelAffine


def rescale(context: Compilation) -> None:
    """Scale down the values that the plan names."""
    values = context.values
    if exponents := {values[id_]: power for id_, power in context.plan.exponents.items() if id_ < len(values)}:
        count, most = count_text(len(exponents), "value"), 2 ** max(exponents.values())
        for x in exponents:
            text = f"scaled {count} down exactly, by up to {most:,}, to fit half precision"
            context.note("half-precision", text, x.op.origin.node if x.op else x.name or "")
        Sweep([Rewrite("rescale", Primitive, _Rescaler(exponents, set(values)))], Counter())(context)


def choose_exponent(peak: float) -> int:
    """Return the power of two by which a value of this magnitude is scaled down, or 0 if it fits."""
    return math.ceil(math.log2(peak * _SCALED_HEADROOM / LARGEST)) if peak * HEADROOM > LARGEST else 0


def _can_scale(op: Op) -> bool:
    if isinstance(op.prim, ops.Conv) and op.prim.activation == "relu6":
        return False
    kinds = (*_OF_ALL_OPERANDS, *_OF_THE_FIRST, *_POWERS, *_PRODUCTS)
    return op.prim.moves is not None or isinstance(op.prim, kinds)


def choose_exponents(graphs: Sequence[Graph], peaks: Mapping[Value, float]) -> dict[int, int]:
    """Return the plan's exponents, given the largest magnitudes of the values that may not fit.

    A region of such values is scaled only if no op needs one of them as it is. Pins take the others.
    """
    large = {x for x, peak in peaks.items() if peak * HEADROOM > LARGEST}
    stuck = [x for graph in graphs for x in (*graph.inputs, *graph.outputs)]
    stuck += [x for x in large if peaks[x] > LARGEST * 2.0**MAX_EXPONENT / _SCALED_HEADROOM]
    neighbours, gains = defaultdict[Value, list[Value]](list), dict[Value, float]()
    for op in (op for graph in graphs for op in graph.ops):
        touched = [x for x in (*op.inputs, *op.outputs) if x in large]
        has_mask = any(x.const and x.is_float and SENTINEL <= magnitude(x.bounds) < math.inf for x in op.inputs)
        stuck += touched if has_mask or not _can_scale(op) else ()
        for x in touched:
            neighbours[x] += touched
        if isinstance(op.prim, ops.Conv) and _can_scale(op) and may_use_winograd(op.outputs[0]):
            gains.update(dict.fromkeys((op.inputs[0], op.outputs[0]), WINOGRAD_GAIN))
    left_out = set(walk_reachable(large.intersection(stuck), neighbours.__getitem__))
    powers = {x: choose_exponent(peak * gains.get(x, 1)) for x, peak in peaks.items() if x not in left_out}
    return {x.id: min(power, MAX_EXPONENT) for x, power in powers.items() if power}


def _multiply_by_power_of_two(x: Value, power: int) -> Value:
    while power:
        step = power if x.const else max(-_LARGEST_STEP, min(power, _LARGEST_STEP))
        x, power = x * 2.0**step, power - step
    return x


class _Rescaler:
    """Rewrites an op to work on scaled values.

    Each result is scaled back to its true size, and the next op that is rewritten reads it from before that step.
    """

    def __init__(self, exponents: dict[Value, int], original: set[Value]) -> None:
        self._exponents, self._original = exponents, original
        self._scaled: dict[Value, tuple[Value, int]] = {}

    def __call__(self, b: Builder, y: Value) -> Sequence[Value] | None:
        op = y.op
        if op is None or y not in self._original or not _can_scale(op):
            return None
        if not any(x in self._exponents for x in (*op.inputs, *op.outputs)):
            return None
        prim, operands, power = self._scale_operands(op, max(self._exponents.get(x, 0) for x in op.outputs))
        results = []
        for old, inner in zip(op.outputs, b.apply_all(prim, *operands)):
            results.append(new := _multiply_by_power_of_two(inner, power) if inner.is_float else inner)
            if inner.is_float:
                self._scaled[new] = inner, power
            if old in self._exponents:
                self._exponents[new] = self._exponents[old]
        return results

    def _exponent_of(self, x: Value) -> int:
        return choose_exponent(magnitude(x.bounds)) if is_large_constant(x) else self._exponents.get(x, 0)

    def _scale_down(self, x: Value, power: int) -> Value:
        """Return `x` divided by two to the `power`."""
        inner, own = self._scaled.get(x, (x, 0))
        return _multiply_by_power_of_two(inner, own - power) if x.is_float else x

    def _scale_operands(self, op: Op, wanted: int) -> tuple[Primitive, Sequence[Value], int]:
        """Return the primitive, its scaled operands, and the exponent of its result, which is `wanted` or more."""
        prim, (first, *others) = op.prim, op.inputs
        if isinstance(prim, _PRODUCTS):
            second, *bias = others
            sign = -1 if isinstance(prim, ops.Div) else 1
            left, right = self._exponent_of(first), self._exponent_of(second)
            if bias and second.const:
                right = wanted - left
            else:
                left = max(left, wanted - sign * right)
            power = left + sign * right
            return prim, list(map(self._scale_down, op.inputs, (left, right, power))), power
        if isinstance(prim, ops.LayerNorm) and others and wanted:  # its gamma and beta make the result large
            prim, (first, *_), _ = self._scale_operands(op, 0)
            return prim, [first, *(self._scale_down(x, wanted) for x in others)], wanted
        scaled = [first] if isinstance(prim, (*_OF_THE_FIRST, ops.LayerNorm)) else op.inputs
        degree = _POWERS.get(type(prim), 1)
        power = max(*map(self._exponent_of, scaled), math.ceil(wanted / degree) if degree > 0 else 0)
        power += power % 2 if degree % 1 else 0
        factor = 2.0**-power
        if isinstance(prim, ops.Clip):
            prim = replace(prim, low=prim.low * factor, high=prim.high * factor)
        elif isinstance(prim, ops.LayerNorm):
            prim = replace(prim, epsilon=prim.epsilon * factor**2)
        elif isinstance(prim, ops.Assume):
            prim = replace(prim, bounds=(prim.bounds[0] * factor, prim.bounds[1] * factor))
        return prim, [*(self._scale_down(x, power) for x in scaled), *op.inputs[len(scaled) :]], int(power * degree)
