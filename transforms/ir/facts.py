"""Infers what each float value may hold (`May`), and what its users can tell about it (`Need`).

`May` flows forwards and `Need` backwards. An op that no rule here names passes both on, so a new primitive is safe.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from onnx2mnn.schema.lazy import Reshaped, Transposed
from onnx2mnn.transforms.ir import dims, dtypes, ops
from onnx2mnn.transforms.ir.graph import Graph, May, Need, Op, Value

_LARGEST_READ = 1 << 22
"""A larger constant is a weight, and is not searched for masks."""
_SAMPLED = 4096
"""So many entries of a weight are read to tell whether its numbers are short."""
_MASK = 1e4
"""Exporters hide a score by adding -10,000 or less."""
_TINY = 1e-2
"""Adding less than this, as an epsilon does, leaves a rounding error large beside the result."""
_NOTHING, _NO_NEED = May(0), Need(0)

_PRODUCTS = ops.MatMul, ops.Conv, ops.CodedConv, ops.Recurrent, ops.LayerNorm
_KEEP_ZERO = ops.Tanh, ops.Erf, ops.Sin, ops.Gelu, ops.GeluTanh, ops.Silu, ops.Elu
_INEXACT = *_KEEP_ZERO, ops.Softmax, ops.Sigmoid, ops.Exp, ops.Cos, ops.LayerNorm, ops.Recurrent
_QUANTIZERS = ops.FakeQuantize, ops.CentredCodes, ops.RoundToFloat
_TO_GRID = ops.Floor, ops.Ceil, ops.Round, ops.Sign, *_QUANTIZERS
_JUMPS = *_TO_GRID, ops.Comparison, ops.Mod, ops.Fmod, ops.FloorDiv, ops.ArgMax, ops.Sort, ops.Reinterpret
_POLES = ops.Log, ops.Reciprocal, ops.Rsqrt, ops.Pow
_SPOILT_BY_INFINITY = (
    *(ops.Sin, ops.Cos, ops.Tan, ops.Gelu, ops.GeluTanh, ops.Silu, ops.HardSwish, ops.Mod, ops.Fmod, ops.ChannelAffine),
    *(ops.ReduceSum, ops.ReduceMean, ops.ReduceProd, ops.CumSum, ops.Interp, ops.GridSample),
)


def infer_facts(graph: Graph) -> None:
    """Work out `may` and `needs` for every value. Loops are gone over until nothing changes."""
    every = list(graph.walk())
    copies = [pair for op in every if op.prim.graphs for pair in find_subgraph_copies(op)]
    for x in graph.inputs:
        x.facts = May.RAW | May.NAN | May.FED if x.is_float else _NOTHING
    for op in every:
        for value in (*op.inputs, *op.outputs):
            value.needs = _NO_NEED
    for y in graph.outputs:
        y.needs = Need.SEEN | Need.CLOSE
    while True:
        before = [(target.facts, source.needs) for source, target in copies]
        for op in every:
            infer_forwards(op)
        for op in reversed(every):
            _infer_backwards(op)
        for source, target in copies:
            target.facts = may(target) | may(source) & ~May.ROUNDED
            source.needs |= target.needs
        if before == [(target.facts, source.needs) for source, target in copies]:
            return


def may(x: Value) -> May:
    """Return what `x` may hold. A constant is read for this on first use."""
    if x.facts is None:
        x.facts = _NOTHING
        if x.const and x.is_float and x.const.size <= _LARGEST_READ:
            for window in x.const.windows():
                x.facts |= May.MASKED if (np.abs(window) >= _MASK).any() else _NOTHING
                x.facts |= May.INFINITE if np.isinf(window).any() else _NOTHING
                x.facts |= May.NAN | May.NAN_FILLED if np.isnan(window).any() else _NOTHING
    return x.facts


def is_ordinary(x: Value) -> bool:
    """Return whether `x` is as a layer gives it: rounded already, with no raw data, mask or infinity in it."""
    return may(x) & ~May.NAN == May.ROUNDED


def last_bit_matters(y: Value, to: Need = Need.EXACT | Need.SEEN) -> bool:
    """Return whether every runtime would give `y` the same bits, and a user of it can tell if they change.

    For example, `41 * (1 / 41)` is not 1 to a Floor.
    """
    return bool(y.needs & to) and May.ROUNDED not in may(y)


def find_subgraph_copies(op: Op) -> Iterator[tuple[Value, Value]]:
    """Yield each (source, target) pair of values that is passed into or out of an op's subgraphs."""
    if isinstance(op.prim, ops.Loop):
        starts, body = op.inputs[2:], op.prim.body
        for sources in starts, body.outputs[1:]:
            yield from (*zip(sources, body.inputs[2:]), *zip(sources, op.outputs))
    else:
        yield from (pair for branch in op.prim.graphs for pair in zip(branch.outputs, op.outputs))


def infer_forwards(op: Op) -> None:
    """Set what the results of an op may hold, from what its operands may hold."""
    if op.prim.graphs:
        return
    facts = _infer_results(op) if op.outputs[0].is_float else _NOTHING
    for y in op.outputs:
        bounded = math.isfinite(dtypes.magnitude(y.bounds))
        y.facts = facts & ~(May.INFINITE | May.RAW) if bounded else facts
        if bounded and dtypes.magnitude(y.bounds) < _MASK:
            y.facts &= ~May.MASKED


def _infer_results(op: Op) -> May:
    prim, product = op.prim, isinstance(op.prim, _PRODUCTS)
    operands = [x for x in op.inputs if x.is_float and not (product and x.const)]
    facts = May.FED if isinstance(prim, ops.Cast) and not operands else _NOTHING
    for x in operands:
        facts |= may(x)
    if product:  # an infinity or a NaN spreads to every result of a layer, so no model sends one through on purpose
        facts = facts & May.ROUNDED | May.NAN
        if May.ROUNDED not in facts and any(x.const and not _is_coarse(x) for x in op.inputs[:2] if x.is_float):
            facts |= May.ROUNDED
    elif prim.moves is not None or isinstance(prim, ops.Minimum | ops.Maximum):
        if not all(May.ROUNDED in may(x) or x.bounds == (0, 0) for x in operands):
            facts &= ~May.ROUNDED
    elif isinstance(prim, (*_TO_GRID, ops.Clip)):
        facts &= ~May.ROUNDED
    elif isinstance(prim, ops.Log) and op.inputs[0].bounds[0] <= 0:
        facts |= May.INFINITE | May.MASKED | May.NAN
    elif isinstance(prim, ops.Exp | ops.Reinterpret) or is_partial(op):
        facts |= May.RAW | May.NAN
    elif is_extreme_of_nothing(op):
        facts |= May.RAW
    if May.INFINITE in facts:
        facts |= May.NAN | May.NAN_FILLED if _turns_infinity_into_nan(op) else May.NAN
    return facts | May.ROUNDED if isinstance(prim, _INEXACT) else facts


def _turns_infinity_into_nan(op: Op) -> bool:
    """Return whether an infinity that the model puts into an operand may give NaN, as in `inf * 0` or `inf - inf`."""
    infinite = [x.is_float and May.INFINITE in may(x) for x in op.inputs]
    match op.prim:
        case ops.Add() | ops.Sub() | ops.AddRelu() | ops.SquaredDifference() | ops.Div():
            return all(infinite)
        case ops.Mul():
            return any(is_infinite and _may_be_zero(x) for is_infinite, x in zip(infinite, op.inputs[::-1]))
    return any(infinite) and isinstance(op.prim, _SPOILT_BY_INFINITY)


def _may_be_zero(x: Value) -> bool:
    return bool(x.bounds[0] <= 0 <= x.bounds[1]) and (x.const is None or not x.array().all())


def is_partial(op: Op) -> bool:
    """Return whether a float op may have no finite result for finite operands, as in a division by 0."""
    if not op.inputs or not op.outputs[0].is_float:
        return False
    match op.prim:
        case ops.Div() | ops.Mod() | ops.Fmod() | ops.Reciprocal():
            return _may_be_zero(op.inputs[-1])
        case ops.Log() | ops.Rsqrt():
            return bool(op.inputs[0].bounds[0] <= 0)
        case ops.Sqrt():
            return bool(op.inputs[0].bounds[0] < 0)
        case ops.Pow():
            (low, _), exponent = op.inputs[0].bounds, op.inputs[1]
            is_whole = exponent.scalar is not None and float(exponent.scalar).is_integer()
            return bool(low <= 0 and (exponent.bounds[0] < 0 or (low < 0 and not is_whole)))
        case ops.Asin() | ops.Acos() | ops.Acosh() | ops.Atanh():
            return True
    return False


def is_extreme_of_nothing(op: Op) -> bool:
    """Return whether the op may take the maximum or the minimum of no floats at all, which is an infinity."""
    if not isinstance(op.prim, ops.ReduceMax | ops.ReduceMin) or not (x := op.inputs[0]).is_float:
        return False
    return x.shape is None or any(dims.low(x.shape[axis]) < 1 for axis in op.prim.axes)


def _is_coarse(weight: Value) -> bool:
    """Return whether a weight starts with whole numbers or short fractions.

    The products of such numbers may sum exactly in any order.
    """
    assert weight.const
    data = weight.const
    while isinstance(data, Transposed | Reshaped):  # the first rows of those would take a pass over the whole weight
        data = data.source
    is_large = data.size > _SAMPLED
    window = data.part(0, 0, math.ceil(_SAMPLED * data.shape[0] / data.size)) if is_large else data.read()
    with np.errstate(all="ignore"):
        return not (window.ravel()[:_SAMPLED] * 256 % 1).any()


def _infer_backwards(op: Op) -> None:
    """Add to the needs of an op's operands those of its results, and its own."""
    prim, y = op.prim, op.outputs[0]
    needs = y.needs if y.is_float and not prim.graphs else _NO_NEED
    for other in op.outputs[1:] if y.is_float and not prim.graphs else ():
        needs |= other.needs
    if needs:
        if May.ROUNDED in may(y):
            needs &= ~Need.EXACT
        if isinstance(prim, _PRODUCTS):
            close = _NO_NEED if isinstance(prim, ops.LayerNorm) else Need.CLOSE
            needs &= ~(Need.SEEN | Need.NAN | Need.SMALL | close)
        if _avoids_zero(op):
            needs &= ~Need.SMALL
        if isinstance(prim, (*_INEXACT, ops.Log)) and not isinstance(prim, _KEEP_ZERO):
            needs &= Need.NAN | Need.CLOSE
        elif _find_shifts(op) or (isinstance(prim, ops.Conv) and op.inputs[2].bounds != (0, 0)):
            needs &= ~Need.ZERO
    for position, x in enumerate(op.inputs):
        if x.is_float:
            x.needs |= needs | _infer_own_needs(op, position)


def _find_shifts(op: Op) -> list[Value]:
    """Return the constants that an op adds."""
    if isinstance(op.prim, ops.ChannelAffine):
        return [bias for bias in op.inputs[2:] if bias.bounds != (0, 0)]
    return [x for x in op.inputs if x.const] if isinstance(op.prim, ops.Add | ops.Sub) else []


def _avoids_zero(op: Op) -> bool:
    """Return whether a small operand gives a result that is not small."""
    if shifts := _find_shifts(op):
        return any(map(_is_never_tiny, shifts))
    return isinstance(op.prim, ops.Maximum | ops.Minimum | ops.Clip) and _is_never_tiny(op.outputs[0])


def _is_never_tiny(x: Value) -> bool:
    return bool(x.bounds[0] >= _TINY or x.bounds[1] <= -_TINY)


def _infer_own_needs(op: Op, position: int) -> Need:
    """Return what an op itself can tell about one of its float operands."""
    prim = op.prim
    if isinstance(prim, ops.Comparison):
        other = op.inputs[1 - position]
        if other is op.inputs[position]:
            return Need.NAN
        at_zero = other.const is not None and other.bounds[0] <= 1e-36 and other.bounds[1] >= -1e-36
        return Need.EXACT | Need.CLOSE | (Need.ZERO if at_zero else Need.SEEN)
    if isinstance(prim, ops.Sign | ops.Ceil):
        return Need.EXACT | Need.CLOSE | Need.ZERO
    if isinstance(prim, _JUMPS) or (isinstance(prim, ops.Cast) and not op.outputs[0].is_float):
        return Need.EXACT | Need.SEEN | (_NO_NEED if isinstance(prim, _QUANTIZERS) else Need.CLOSE)
    if isinstance(prim, _POLES) or (isinstance(prim, ops.Div) and position):
        return Need.ZERO | Need.SMALL
    if isinstance(prim, ops.Mul):
        other = op.inputs[1 - position]
        if other.const and other.const.size > 1 << 16:
            return _NO_NEED
        is_inverse = isinstance(other.prim, ops.Reciprocal | ops.Rsqrt | ops.Div) and not other.args[-1].const
        may_be_huge = May.MASKED in may(other) or (May.RAW in may(other) and May.FED in may(other))
        return (Need.SMALL if is_inverse else _NO_NEED) | (Need.ZERO if may_be_huge else _NO_NEED)
    divides = isinstance(prim, ops.Div) and not op.inputs[1].const and not _is_never_tiny(op.inputs[1])
    return Need.SMALL if divides or isinstance(prim, ops.Sqrt) else _NO_NEED
