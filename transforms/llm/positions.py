"""Takes positions and lengths from the engine's inputs, where the model counts them from its mask or its cache.

The model's own way is right too, but makes shapes depend on values, so that the runtime plans anew for every token.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import Builder, Value, ops
from onnx2mnn.transforms.ir.evaluation import operands_of
from onnx2mnn.transforms.llm.decoder import LENGTH_ERRORS, Decoder, Lengths

Build = Callable[[Builder], Value]
_Guess = tuple[Callable[[Lengths], Array], Build]
"""What a value may hold in any call, and how to build that."""


def simplify_counts(decoder: Decoder) -> dict[Value, Build]:
    """Find simpler ways to build the integers that are the positions plus a constant, or follow from their number."""
    counted = {decoder.past_length, *decoder.shapes}
    for op in decoder.live:
        if not counted.isdisjoint(operands_of(op)):
            counted.update(op.outputs)
    values = [op.outputs[0] for op in decoder.live if len(op.outputs) == 1]
    values = [y for y in values if y in counted and y not in decoder.from_text and y.dtype.kind == "i"]
    longest = decoder.longest
    try:
        pairs = zip(values, *(decoder.evaluate(values, Lengths(steps, 0)) for steps in (2, 3)))
        guesses = {y: guess for y, two, three in pairs if (guess := _guess_formula(decoder, y, two, three))}
        for steps, past in (1, 0), (1, 9), (3, longest // 2), (1, longest - 1), (5, longest - 5), (longest, 0):
            found = zip(guesses.items(), decoder.evaluate(list(guesses), at := Lengths(steps, past)))
            guesses = {y: guess for (y, guess), array in found if np.array_equal(array, guess[0](at))}
    except LENGTH_ERRORS:
        return {}
    return {y: build for y, (_, build) in guesses.items()}


def _guess_formula(decoder: Decoder, y: Value, two: Array, three: Array) -> _Guess | None:
    """Guess a formula for `y` from what it holds for prompts of two and of three tokens."""
    if two.shape == three.shape and two.ndim <= 1 and 0 < two.size <= 8:
        slope, base = three - two, 3 * two - 2 * three
        return lambda at: slope * at.steps + base, functools.partial(_build_sizes, decoder, y, slope, base)
    if (two.size, three.size) == (2, 3):
        offset, shape = int(two.flat[0]), [-1 if size > 1 else 1 for size in two.shape]
        build = functools.partial(_build_positions, decoder, y, offset, shape)
        return lambda at: np.arange(at.past, sum(at)).reshape(shape) + offset, build
    return None


def _build_sizes(decoder: Decoder, y: Value, slope: Array, base: Array, b: Builder) -> Value:
    steps = b.dim(decoder.positions, 1)
    sizes = [steps * int(times) + int(plus) if times else int(plus) for times, plus in zip(slope.flat, base.flat)]
    return b.cast(b.vector(sizes) if slope.ndim else b.value(sizes[0]), y.dtype)


def _build_positions(decoder: Decoder, y: Value, offset: int, shape: list[int], b: Builder) -> Value:
    steps = b.dim(decoder.positions, 1)
    return b.reshape(b.cast(decoder.positions, y.dtype) + offset, [steps if size < 0 else 1 for size in shape])


def gather_from_whole_table(b: Builder, y: Value) -> Value | None:
    """Look up in a whole table of positions, where the model first cuts it to the length so far."""
    match y:
        case Value(ops.Gather(), [Value(ops.Slice(), [table, start, _, along, _]), indices, axis]):
            if table.const and start.scalar == 0 and along.scalar == axis.scalar and indices.bounds[0] >= 0:
                return b.gather(table, indices, axis.scalar)
    return None
