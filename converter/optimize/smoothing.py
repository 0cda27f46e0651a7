"""Evens out the channels that a language model's layers read, by moving a factor for each into the op before them.

This is the equalisation of SmoothQuant and AWQ. It changes no result. But the runtime rounds a row of activations to
8 bits with one scale, and a block of weights shares one too, and both lose less when no channel stands out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.optimize.calibration import GraphTracer, calibrate
from onnx2mnn.schema.lazy import Array, Held, Mapped
from onnx2mnn.transforms.ir import Builder, Context, Op, Refusal, Value, has_one_use, ops
from onnx2mnn.transforms.ir.evaluation import operands_of

_LARGEST_FACTOR = 16


class _Absorber(NamedTuple):
    """An op whose constant operands have an entry or a row for each channel. `sources` is that of each channel read."""

    op: Op
    sources: Array


class _ChannelPower:
    """Observes each channel's share of the power of a row. A few tokens are so large that they would hide the rest."""

    def __init__(self) -> None:
        self.total: Array = np.zeros(())

    def update(self, array: Array) -> None:
        squares = np.square(array.reshape(len(array), -1), dtype=np.float64)
        self.total = self.total + (squares / (squares.sum(1, keepdims=True) + 1e-30)).sum(0)


def smooth_layers(context: Context, layers: Sequence[Op], samples: Sequence[Mapping[Value, Array]]) -> bool:
    """Rewrite the weights around the inputs of `layers`. Return whether every one of those inputs is now even."""
    readers, factors, rounded = defaultdict[Value, list[Op]](list), dict[Value, Array](), set(layers)
    for op in context.graph.ops:
        for x in operands_of(op):
            readers[x].append(op)
    inputs = list(dict.fromkeys(op.inputs[0] for op in layers))
    absorbers = {x: found for x in inputs if rounded.issuperset(readers[x]) and (found := _find_absorber(x, rounded))}
    tracer = GraphTracer(context.graph, samples, [readers[x][0].outputs[0] for x in absorbers])
    for number, (x, absorber) in enumerate(absorbers.items(), 1):
        context.progress(f"evening out the input of layer {number} of {len(absorbers)}")
        try:
            tracer.advance_to(readers[x][0])
        except Refusal:
            break
        calibrate(tracer, [(x, power := _ChannelPower())])
        if np.isfinite(power.total).all():
            factors[x] = _choose_factors(power.total, readers[x], absorber.sources)
    b = Builder(context, context.graph)
    for x, factor in factors.items():
        absorber = absorbers[x]
        for index in 1, 2:
            _multiply_operand(b, absorber.op, index, 1 / factor, 0)
        for op in readers[x]:
            _multiply_operand(b, op, 1, factor[absorber.sources], 1)
    context.assign_ids()
    return len(factors) == len(inputs)


def _find_absorber(x: Value, layers: set[Op]) -> _Absorber | None:
    """Find the op whose constants can divide each channel of `x`: a norm, a gated projection or that of the values."""
    if x.op is None or x.dims[2:] != (1, 1):
        return None
    channels = np.arange(x.length(1))
    match x:
        case Value(ops.LayerNorm(count=3), [_, _, _]):
            return _Absorber(x.op, channels)
        case Value(ops.Mul(), factors):
            projections = [z for z in factors if z.shape == x.shape]
        case Value(ops.CachedAttention(), [_, keys, values, _]):
            width, projections = keys.length(3), [values]
            channels = channels // (len(channels) // keys.length(2)) * width + channels % width
        case _:
            return None
    for z in projections:
        if z.op in layers and z.op and has_one_use(z) and not z.prim_as(ops.Conv).activation:
            return _Absorber(z.op, channels)
    return None


def _choose_factors(power: Array, readers: Sequence[Op], sources: Array) -> Array:
    """Return the factors that give a channel's activations and its weights the same size.

    The error of rounding either grows with the product of their two norms, which is then the least.
    """
    columns = np.zeros(len(power))
    for op in readers:
        squares = np.square(op.inputs[1].array().reshape(-1, len(power)))
        columns += (squares / (squares.sum(1, keepdims=True) + 1e-30)).sum(0)
    activations, weights = (
        np.bincount(sources, each) / each.mean() + 1e-6 for each in (power + 1e-30, columns + 1e-30)
    )
    factors = (activations / weights) ** 0.25
    return np.asarray(np.clip(factors / np.median(factors), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR))


def _multiply_operand(b: Builder, op: Op, index: int, factors: Array, axis: int) -> None:
    x = op.inputs[index]
    assert x.const
    along = Held(factors.astype(np.float32).reshape([-1 if at == axis else 1 for at in range(x.rank)]))
    op.inputs[index] = b.const(Mapped("smoothed", np.multiply, [x.const, along], np.float32), x.dtype)
