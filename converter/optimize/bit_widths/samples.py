"""Splits the samples of a search by what each may be used for, and measures a model's error on them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx2mnn.converter.accuracy.relative_error import RelativeError
from onnx2mnn.converter.load.stored import hash_chunks
from onnx2mnn.converter.optimize.spool import Spool
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.option import need
from onnx2mnn.runtime_ref.mnn import MnnExecutor, RuntimeFault
from onnx2mnn.schema.lazy import Array

ENOUGH = 32
_MOST_FOR_TUNING = 12
_DEVIATIONS = 2
"""The standard errors by which the measured error must lie within the budget, so that it holds on other inputs."""


class StoredSample(NamedTuple):
    """Reads a sample's inputs, and the outputs of the float32 model for them."""

    feeds: Callable[[], Feeds]
    outputs: Callable[[], Mapping[str, Array]]


class SampleSplit(NamedTuple):
    fitting: Sequence[StoredSample]
    tuning: Sequence[StoredSample]
    """These show what each layer loses on inputs that it was not fitted to. Afterwards they join the fitting."""
    held_out: Sequence[StoredSample]
    """These only measure whole files."""

    @property
    def total(self) -> int:
        return sum(map(len, self))


class MeasuredError(NamedTuple):
    """Holds the error of the worst output, and a bound that other inputs of the same kind are likely to keep."""

    error: float
    bound: float
    output: str = ""


def split_samples(feeds: Iterable[Feeds], exact: MnnExecutor, spool: Spool) -> SampleSplit:
    """Split the samples into those for fitting, for tuning and for testing.

    Every fourth sample is held out. A repeated one counts once, since it would not be unseen.
    """
    fitting, tuning, held_out, seen = list[StoredSample](), list[StoredSample](), list[StoredSample](), set[bytes]()
    for given in feeds:
        if (digest := _hash_feeds(given)) not in seen:
            turn = len(seen) % 4
            role = held_out if turn == 3 else tuning if turn == 1 and len(tuning) < _MOST_FOR_TUNING else fitting
            role.append(StoredSample(spool.keep(given), spool.keep(exact.run(given))))
            seen.add(digest)
    remedy = f"give {ENOUGH} or more, each on its own and not as one batch"
    need(held_out, f"{len(seen)} different samples are too few to fit the weights and to test them; {remedy}")
    return SampleSplit(fitting, tuning, held_out)


def _hash_feeds(feeds: Feeds) -> bytes:
    return hash_chunks(repr((name, array.shape)).encode() + array.tobytes() for name, array in sorted(feeds.items()))


def measure_error(executor: MnnExecutor, samples: Sequence[StoredSample]) -> MeasuredError:
    """Run a model on the samples, and return the error of its worst output.

    A run that fails, as one does if a size comes out wrong, has an infinite error.
    """
    errors: dict[str, RelativeError] = defaultdict(RelativeError)
    for sample in samples:
        try:
            results = executor.run(sample.feeds())
        except (RuntimeFault, CannotVerifyError):
            return MeasuredError(math.inf, math.inf)
        for name, want in sample.outputs().items():
            errors[name].add(results[name], want)
    worst = max(errors, key=lambda name: errors[name].value())
    return MeasuredError(errors[worst].value(), max(error.value(_DEVIATIONS) for error in errors.values()), worst)
