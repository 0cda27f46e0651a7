"""Records one run of a model, so that a gradient can be sent backwards through it.

One backward pass tells how much an error at each op would move the outputs, which would otherwise take a run for each.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import OpCall, Tensor
from onnx2mnn.runtime_ref.mnn.pullbacks import Gradients, Pullback, make_pullback
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.modules import runs_subgraphs

Listener: TypeAlias = Callable[[Array, Gradients], None]
"""Is shown the gradient at an op's first result, and what the op passes on to each of its operands."""
Watch: TypeAlias = Callable[[OpCall, Sequence[Tensor]], Listener | None]
"""Is shown each op as it runs, and returns a listener for those whose gradients it wants."""


class _Entry(NamedTuple):
    operands: list[int | None]
    results: range
    pullback: Pullback | None
    listener: Listener | None


class Tape:
    """Give `record` to `MnnExecutor.trace`. It numbers the float arrays that depend on a watched op.

    Arrays are known by their identity, so gradients follow them into and out of subgraphs.
    """

    def __init__(self, watch: Watch, random: np.random.Generator) -> None:
        self._watch, self._random, self._entries, self._count = watch, random, list[_Entry](), 0
        self._numbers: dict[int, tuple[weakref.ref[Array], int]] = {}

    def record(self, call: OpCall, results: Sequence[Tensor]) -> None:
        if runs_subgraphs(call.op) or not (results and _is_float_array(results[0].data)):
            return
        with np.errstate(all="ignore"):
            operands, listener = [self._find(x.data) for x in call.inputs], self._watch(call, results)
            is_live = [number is not None for number in operands]
            if not (listener or any(is_live)):
                return
            pullback = make_pullback(call, results, is_live, self._random) if any(is_live) else None
        numbers = range(self._count, self._count + len(results))
        self._count = numbers.stop
        self._numbers |= {
            id(y.data): (weakref.ref(y.data), n) for y, n in zip(results, numbers) if _is_float_array(y.data)
        }
        self._entries.append(_Entry(operands, numbers, pullback, listener))

    def send_back(self, seeds: Sequence[tuple[Array, Array]]) -> None:
        """Send gradients back from arrays that the run gave, each paired with its gradient. This empties the tape."""
        waiting: dict[int | None, Array] = {}
        _accumulate(waiting, [self._find(y) for y, _ in seeds], dict(enumerate(seed for _, seed in seeds)))
        while self._entries:
            operands, numbers, pullback, listener = self._entries.pop()
            arrived = {at: waiting.pop(number) for at, number in enumerate(numbers) if number in waiting}
            if arrived:
                with np.errstate(all="ignore"):
                    passed = pullback(arrived) if pullback else {}
                    if listener and 0 in arrived:
                        listener(arrived[0], passed)
                    _accumulate(waiting, operands, passed)

    def _find(self, array: object) -> int | None:
        reference, number = self._numbers.get(id(array), (None, None))
        return number if reference and reference() is array else None


def _is_float_array(data: object) -> bool:
    return isinstance(data, np.ndarray) and data.dtype == np.float32 and data.size > 0


def _accumulate(
    waiting: dict[int | None, Array], numbers: Sequence[int | None], gradients: Mapping[int, Array]
) -> None:
    for at, gradient in gradients.items():
        if (number := numbers[at]) is not None:
            waiting[number] = waiting[number] + gradient if number in waiting else gradient
