"""Takes the cosines and sines of a rotary embedding from two small tables, by integer position.

Half precision holds no odd position past 2,048, and an angle of that size only to the nearest radian. So the model's
own way of computing them cannot stay. A position is `size * q + r`, each part has a table, and the angles add up.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from onnx2mnn.schema.lazy import Array, Held
from onnx2mnn.transforms.ir import Builder, Value, dtypes
from onnx2mnn.transforms.llm.decoder import Lengths

Measure = Callable[[Lengths], Array]
"""Returns the model's `cos + i * sin` in one call, as [positions, pairs]."""

_CHUNK = 1024
_BEYOND, _FEWEST_POSITIONS = 4, 1 << 16
"""The tables go this many times past the model's context, and at least so far, since the engine does not stop there."""
_ANGLE_ROUNDING = 2.0**-21
"""The relative error of an angle that the model computes in float32."""


@dataclass(frozen=True)
class _Regime:
    """Gives each pair at position `p` the factor `amplitude * exp(i * p * frequency)`."""

    amplitudes: Array
    frequencies: Array

    def turn(self, positions: Array) -> Array:
        return np.asarray(np.exp(1j * np.outer(positions, self.frequencies)))


@dataclass(frozen=True)
class Angles:
    """The angles of a rotary embedding. Under LongRoPE, a second regime holds once a text is longer than `switch`."""

    regimes: list[_Regime]
    switch: int
    longest: int

    @functools.cached_property
    def _tables(self) -> list[Held]:
        """The cosines and sines of the coarse part of a position, and those of the fine part, for each regime."""
        steps = np.arange(self._size)
        coarse = np.concatenate([regime.turn(steps * self._size) for regime in self.regimes])
        fine = np.concatenate([regime.turn(steps) * regime.amplitudes for regime in self.regimes])
        return [Held(part.astype(np.float32)) for table in (coarse, fine) for part in (table.real, table.imag)]

    @property
    def _size(self) -> int:
        return 1 << math.ceil(math.log2(max(_BEYOND * self.longest, _FEWEST_POSITIONS)) / 2)

    def build_tables(self, b: Builder, positions: Value) -> list[Value]:
        """Build cos and sin, as [positions, pairs]."""
        size = self._size
        flat = b.assume(b.flatten(positions), bounds=(0, size * size - 1))
        coarse, fine = flat // size, flat % size
        if len(self.regimes) > 1:
            total = b.gather(flat, 0) + b.cast(b.dim(flat, 0), dtypes.INT32)
            offset = b.cast(total > self.switch, dtypes.INT32) * size
            coarse, fine = coarse + offset, fine + offset
        lookups = zip(self._tables, (coarse, coarse, fine, fine))
        cos_q, sin_q, cos_r, sin_r = (b.gather(b.const(table), rows) for table, rows in lookups)
        return [cos_q * cos_r - sin_q * sin_r, sin_q * cos_r + cos_q * sin_r]


def fit_angles(measure: Measure, longest: int, rounding: float) -> Angles | None:
    """Find the frequencies, and prove them at every position. Return None if the model's factors follow no such law.

    `rounding` is the relative error of the type that the model holds its factors in.
    """
    with np.errstate(all="ignore"):
        angles = Angles([_fit_regime(measure, 0, longest)], longest, longest)
        if _matches_model(angles, measure, rounding):
            return angles
        switch = _find_switch(measure, longest)
        if not 2 <= switch <= longest - 2:
            return None
        angles = Angles([_fit_regime(measure, 0, switch), _fit_regime(measure, switch, longest)], switch, longest)
        return angles if _matches_model(angles, measure, rounding) else None


def _fit_regime(measure: Measure, start: int, stop: int) -> _Regime:
    """Fit the positions of a range. Each estimate of a frequency counts the whole turns for one from further away."""

    def at(position: int) -> Array:
        return np.asarray(measure(Lengths(1, position))[0], np.complex128)

    first, span = at(start), stop - 1 - start
    frequencies = np.zeros(len(first))
    for distance in sorted({min(4**power, span) for power in range(span.bit_length())}):
        frequencies += np.angle(at(start + distance) / first * np.exp(-1j * frequencies * distance)) / distance
    amplitudes = np.copysign(np.abs(first), (first * np.exp(-1j * frequencies * start)).real)
    frequencies += np.angle(at(stop - 1) / amplitudes * np.exp(-1j * frequencies * (stop - 1))) / (stop - 1)
    return _Regime(amplitudes, frequencies)


def _cut_into_calls(longest: int) -> Iterator[Lengths]:
    """Yield calls that cover every position but 0. Each starts with the last position of the one before."""
    return (Lengths(min(_CHUNK + 1, longest - past), past) for past in range(1, longest - 1, _CHUNK))


def _find_switch(measure: Measure, longest: int) -> int:
    """Return the greatest length up to which a position's factors do not depend on how many positions follow it."""
    for steps, past in _cut_into_calls(longest):
        alone = measure(Lengths(1, past))[0]

        def differs(count: int, past: int = past, alone: Array = alone) -> bool:
            return not np.allclose(measure(Lengths(count, past))[0], alone, atol=1e-6)

        if differs(steps):
            return past + bisect.bisect_left(range(1, steps), True, key=differs)
    return longest


def _matches_model(angles: Angles, measure: Measure, rounding: float) -> bool:
    whole_prompts = [Lengths(2, 0), *[Lengths(angles.switch + 1, 0)] * (len(angles.regimes) - 1)]
    for at in *whole_prompts, *_cut_into_calls(angles.longest):
        regime, positions = angles.regimes[sum(at) > angles.switch], np.arange(at.past, sum(at))
        allowed = rounding + _ANGLE_ROUNDING * np.outer(positions, np.abs(regime.frequencies))
        if not (np.abs(measure(at) / regime.amplitudes - regime.turn(positions)) <= allowed).all():
            return False
    return True
