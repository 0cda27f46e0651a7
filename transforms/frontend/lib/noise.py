"""Makes independent random numbers, from integer arithmetic or from the two fixed streams of `RandomStream`.

A draw hashes a counter, with a key that holds the number of the call or the app's seed. With `--random native` the key
is fixed, and the first few draws of the main graph take consecutive windows of a stream instead.
"""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from onnx2mnn.schema.naming import SEED, seed_name
from onnx2mnn.transforms.frontend.context import Distribution, get_lowering
from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.ir import Builder, Refusal, Size, Value, require
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32
from onnx2mnn.transforms.ir.ops import CallCounter, RandomDraw, RandomStream

DrawShape: TypeAlias = "Sequence[Size] | Value"
"""A size for each axis, or a vector of them if the rank is unknown."""
Words = tuple[Value, Value]

_MAX_WINDOWS = 4
"""A window costs as much as all those before it, so a model draws at most this many times what it uses."""
_SEED_OFFSETS = 4093
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS = 13
_KEY_PARITY = 0x1BD11BDA


def random_uniform(b: Builder, sizes: DrawShape, low: float, high: float, seed: float | None, node: NodeInfo) -> Value:
    """Draw float32 numbers, uniform on [low, high), independent of every other draw and of earlier loop iterations."""
    return _draw(b, "uniform", sizes, low, high, seed, node)


def random_normal(b: Builder, sizes: DrawShape, mean: float, scale: float, seed: float | None, node: NodeInfo) -> Value:
    """Draw float32 numbers from a normal distribution, as independent as those of `random_uniform`."""
    return _draw(b, "normal", sizes, mean, scale, seed, node)


def _draw(
    b: Builder, kind: Distribution, sizes: DrawShape, first: float, second: float, seed: float | None, node: NodeInfo
) -> Value:
    require(math.isfinite(first) and math.isfinite(second), "the distribution's parameters must be finite")
    context = get_lowering(b)
    context.draw_count += 1
    count, native = _count(b, sizes), b.options.random == "native"
    if native:
        b.note("random", "its random numbers repeat from call to call; without --random native they are fresh")
    proper = second > (first if kind == "uniform" else 0)
    if native and proper and b.parent is None and context.stream_windows[kind] < _MAX_WINDOWS:
        context.stream_windows[kind] += 1
        stream = RandomStream(distribution=kind, seed=_hash_seed(seed), a=first, b=second, length=b.symbol(count))
        numbers = b.apply(stream, b.vector([count]))
    else:
        key = b.const(0, INT32) if native else _ensure_seed(b), b.const(_hash_draw(context.draw_count, seed), INT32)
        numbers = b.take(_generate(b, kind, count, first, second, key), 0, 0, count)
    mark = RandomDraw(output=node.proto.output[0], distribution=kind, a=first, b=second)
    shaped = b.reshape_to(numbers, sizes) if isinstance(sizes, Value) else b.reshape(numbers, sizes)
    drawn = b.apply(mark, shaped)
    if not node.proto.op_type.startswith("Random"):  # named, so that a model that comes back to ONNX can be verified
        drawn.name = f"{mark.output}#draw{context.draw_count}"
    return drawn


def get_draw_shape(b: Builder, x: Value) -> DrawShape:
    return b.shape(x) if x.shape is None else b.dims(x)


def _count(b: Builder, sizes: DrawShape) -> Size:
    if isinstance(sizes, Value):
        return b.as_size(b.reduce("prod", sizes))
    require(all(isinstance(size, Value) or size >= 0 for size in sizes), "a size must not be negative")
    return b.count(sizes)


def _hash_seed(seed: float | None) -> int:
    """Return how far a seed moves a draw's window. There are only two streams, so it cannot choose one of its own."""
    if seed is None:
        return 0
    return 1 + (int(seed) if float(seed).is_integer() else zlib.crc32(struct.pack("<d", seed))) % _SEED_OFFSETS


def _hash_draw(serial: int, seed: float | None) -> int:
    return zlib.crc32(struct.pack("<Id", serial, math.inf if seed is None else seed)) - 2**31


def _ensure_seed(b: Builder) -> Value:
    """Return the tensor that holds the number of the call or the app's seed, and add it on first use."""
    context = get_lowering(b)
    if context.seed_input is None and b.options.random == "fresh":
        while b.parent:  # the runtime keeps state only in the main graph
            b = b.parent
        context.seed_input = b.apply(CallCounter(port=seed_name(context.port_names)))
    elif context.seed_input is None:
        if SEED in context.port_names:
            cause = f"--random seed-input adds an input named '{SEED}', and the model already uses that name"
            raise Refusal("attribute", cause, "rename the model's input or output, or leave the option out")
        context.seed_input = Value(INT32, (1,))
        context.seed_input.name = SEED
        context.graph.inputs.append(context.seed_input)
    return context.seed_input


def _generate(b: Builder, kind: Distribution, count: Size, first: float, second: float, key: Words) -> Value:
    """Generate at least `count` numbers by hashing counters, each of which gives two."""
    zero = b.const(0, INT32)
    innermost, *outer = [b.cast(iteration, INT32) for iteration in _list_iterations(b)] or [zero]
    for iteration in outer:
        key = threefry(key, (iteration, zero))
    words = threefry(key, (b.cast(b.iota((count + 1) // 2), INT32), innermost))
    if kind == "normal":  # Box and Muller's transform
        above_zero = _to_fraction(b, ~words[0], 1)
        radius = b.sqrt(b.log(b.where(above_zero > 0, above_zero, 2.0**-14)) * -2) * second
        angle = _to_fraction(b, words[1]) * math.tau
        return b.concat([radius * b.unary("cos", angle), radius * b.unary("sin", angle)], 0) + first
    shares = b.concat([_to_fraction(b, word) for word in words], 0)
    numbers = b.where(shares < 1, shares, 1 - 2.0**-11) * (second - first) + first
    return b.minimum(numbers, float(np.nextafter(np.float32(second), np.float32(first)))) if first < second else numbers


def _to_fraction(b: Builder, word: Value, more: int = 0) -> Value:
    """Return the low 24 bits of a word, plus `more`, over 2^24.

    Every step fits half precision. The result may round to 0 or to 1 there, and callers mend that.
    """
    upper, lower = b.cast((word >> 13) & 0x7FF, FLOAT32), b.cast((word & 0x1FFF) + more, FLOAT32)
    return (upper + lower * 2.0**-13) * 2.0**-11


def _list_iterations(b: Builder) -> list[Value]:
    """Return the iteration numbers of the loops around `b`, innermost first."""
    own = [] if b.iteration is None else [b.iteration]
    return own + (_list_iterations(b.parent) if b.parent else [])


def threefry(key: Words, counter: Words) -> Words:
    """Hash a counter by Threefry-2x32-13 (Salmon et al., 2011), which needs only sums, shifts and exclusive or."""
    keys = *key, key[0] ^ key[1] ^ _KEY_PARITY
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for done in range(1, _ROUNDS + 1):
        bits = _ROTATIONS[(done - 1) % len(_ROTATIONS)]
        x = x + y
        y = ((y << bits) | ((y >> (32 - bits)) & ((1 << bits) - 1))) ^ x
        if done % 4 == 0:
            turn = done // 4
            x, y = x + keys[turn % 3], y + (keys[(turn + 1) % 3] + turn)
    return x, y
