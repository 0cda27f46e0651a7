"""Estimates what a form of a convolution costs on a CPU, so that the cheapest of several equal forms can be chosen.

The unit is one instruction of the runtime's ARM build. The constants are fitted to counts of those, and x86 ranks the
forms alike. They know nothing of caches, so a form must win by a margin.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from onnx2mnn.limits import MAX_ELEMENTS
from onnx2mnn.transforms.backend.compilation import Compilation, compilation_of
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.ir import Builder, Value, dims, has_one_use
from onnx2mnn.transforms.ir.dims import Dim

_MARGIN = 0.75
"""Another form must cost at most this share of the plain one."""
_ADDED_WEIGHTS, _ADDED_SHARE = 1 << 19, 0.04
"""The faster forms of one file may add 2 MiB of weights in all, or this share of its layers' weights."""
_WEIGHT_PRICE, _WEIGHT_PRICE_AT_STARTUP = 16, 200
"""What an added weight counts for. It is read in every call, and must be shipped and loaded."""
_USUAL_SIZE = 256
"""The side of an image, or the length of a sequence, that a dynamic input is taken to have."""
_OP, _TAP, _COPY = 3000, 7, 3
"""The fixed cost of an op; that of gathering one tap for one position; and that of moving one element by itself."""


class Form(NamedTuple):
    """Describes one way to compute a convolution."""

    cost: float
    weights: int
    build: Callable[[], Value]


class Choices(NamedTuple):
    """Holds the cost of a plain convolution, and its other forms."""

    plain_cost: float
    forms: list[Form]


class CostModel(NamedTuple):
    """Prices kernels for vectors of so many `lanes`."""

    lanes: int

    @staticmethod
    def for_target(b: Builder) -> CostModel:
        return CostModel(8 if compilation_of(b).target.is_half else 4)

    def price_convolution(self, positions: int, inputs: int, outputs: int, taps: int) -> float:
        """Price a plain convolution, which gathers every tap and computes two vectors of filters at a time."""
        vectors, rest = divmod(inputs, self.lanes)
        gathering = taps * (_TAP + 4.4 * vectors + 4.4 * rest)
        return _OP + positions * (gathering + self._price_products(inputs * taps, outputs))

    def price_winograd(self, rows: int, columns: int, inputs: int, outputs: int) -> float:
        """Price a 3x3 convolution by Winograd's method, with the best tile that the runtime has for this precision."""

        def price(tile: int) -> float:
            transforms = (inputs + outputs) * 2.5 * (tile + 2) / self.lanes
            points = math.ceil(rows / tile) * math.ceil(columns / tile) * (tile + 2) ** 2
            return _OP + points * (transforms + self._price_products(inputs, outputs))

        return min(map(price, (2, 4, 6) if self.lanes == 4 else (2, 4)))

    def price_winograd_setup(self, inputs: int, outputs: int) -> float:
        """Price the transform of a 3x3 weight, which the first call makes in scalar code."""
        return inputs * outputs * (2000 if self.lanes == 4 else 1200)

    def price_depthwise(self, elements: int, taps: int) -> float:
        return _OP + elements * (4 + 2 * taps) / self.lanes

    def price_arithmetic(self, elements: int) -> float:
        return _OP + elements * 5 / self.lanes

    def price_int8(self, positions: int, inputs: int, outputs: int, taps: int) -> float:
        """Price the int8 kernel on a core with `sdot`, with the conversions before and after it."""
        gathering = taps * (15 + 1.3 * inputs) if taps > 1 else 0
        return 3 * _OP + positions * (gathering + 0.075 * taps * inputs * outputs + 3.3 * (inputs + outputs))

    def price_copy(self, elements: int, is_in_vectors: bool = False) -> float:
        return _OP + elements * _COPY / (self.lanes if is_in_vectors else 1)

    def _price_products(self, terms: int, outputs: int) -> float:
        return (terms + 3) * math.ceil(outputs / (2 * self.lanes)) * 2.3


def guess_size(size: Dim) -> int:
    """Return a size, or guess a dynamic one from the usual size of an input."""
    return max(dims.low(size), _evaluate(size), min(dims.high(size), 1))


def _evaluate(size: Dim) -> int:
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(map(_guess_atom, atoms)) for atoms, factor in size.terms.items())


def _guess_atom(atom: dims.Atom) -> int:
    if not atom.operands:  # its upper bound shows how far the model's strides have reduced it
        return max(atom.low, math.ceil(_USUAL_SIZE * min(atom.high / MAX_ELEMENTS, 1)))
    values = [_evaluate(operand) for operand in atom.operands]
    if atom.kind == "floordiv":
        return values[0] // (values[1] or 1)
    return min(values) if atom.kind == "min" else max(values)


def assume_channels(b: Builder, x: Value, count: int) -> Value:
    """Give an image the channels that its weight says, so that its samples can be followed through a reshaping."""
    return b.assume(x, shape=(x.dims[0], count, *x.dims[2:]))


def may_change_weights(b: Builder, y: Value) -> bool:
    """Return whether a convolution may get another weight and another bias."""
    return y.args[2].const is not None and is_replaceable(b, y.args[1])


def is_replaceable(b: Builder, weight: Value) -> bool:
    """Return whether other numbers may take the place of a weight: not if the user or the model has made it small."""
    return weight.const is not None and not rounds_weights(b) and not recipes.is_narrow_in_model(weight.const)


def rounds_weights(b: Builder) -> bool:
    return b.options.is_calibrated or b.options.has_fixed_width


def allot_weights(context: Compilation, layers: Mapping[Value, Choices | None]) -> None:
    """Set how many weights the forms of these convolutions may add, and rule out those that would gain least."""
    stored = {weight.key: weight.size for y in layers if (weight := y.args[1].const)}
    context.spare_weights = left = max(_ADDED_WEIGHTS, int(_ADDED_SHARE * sum(stored.values())))
    added, gains = {}, {}
    for y, choices in layers.items():
        if choices and (best := _find_cheapest(context, y, *choices)):
            added[y] = _count_added(y, best)
            gains[y] = (choices.plain_cost - best.cost) / (added[y] + 1)
    for y in sorted(gains, key=gains.__getitem__, reverse=True):
        if added[y] > left:
            context.outbid.add(y)
        else:
            left -= added[y]


def build_cheapest(b: Builder, y: Value, plain_cost: float, forms: Iterable[Form]) -> Value | None:
    """Build the cheapest of these forms of a convolution, or return None if none is clearly cheaper than it is."""
    context = compilation_of(b)
    if y in context.outbid or (best := _find_cheapest(context, y, plain_cost, forms)) is None:
        return None
    context.spare_weights -= _count_added(y, best)
    return best.build()


def _find_cheapest(context: Compilation, y: Value, plain_cost: float, forms: Iterable[Form]) -> Form | None:
    per_weight = _WEIGHT_PRICE if context.options.optimize_for == "latency" else _WEIGHT_PRICE_AT_STARTUP

    def price(form: Form) -> float:
        return form.cost + per_weight * _count_added(y, form)

    best = min((form for form in forms if _count_added(y, form) <= context.spare_weights), key=price, default=None)
    return best if best and price(best) <= _MARGIN * plain_cost else None


def _count_added(y: Value, form: Form) -> int:
    """Count the weights that a form adds. It replaces none that another layer uses too."""
    weight = y.args[1]
    return max(form.weights - (weight.size or 0), 0) if has_one_use(weight) else form.weights
