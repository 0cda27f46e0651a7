"""Builds a text's vector from the states of its tokens, as the modules of sentence-transformers do."""

from __future__ import annotations

from typing import NamedTuple

from onnx2mnn.transforms.ir import Builder, Value, dtypes

MODES = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
"""The ways of pooling, in the order in which the results of several are joined."""


class Pooling(NamedTuple):
    """Says how states become a vector. With no `modes`, the model has an output that is the vector already."""

    modes: tuple[str, ...]
    normalizes: bool = False
    size: int | None = None
    """How many of the vector's entries are kept."""

    def build(self, b: Builder, states: Value) -> Value:
        """Return [1, size] for states [positions, hidden size]."""
        y = b.concat([_pool(b, states, mode) for mode in self.modes], 1) if self.modes else states
        if self.normalizes:  # as a norm, whose kernel sums in float32 on every device
            y = b.layer_norm(y, 1, 1e-24 / y.length(1), rms=True) * y.length(1) ** -0.5
        return b.take(y, 1, 0, min(self.size or y.length(1), y.length(1)))


def _pool(b: Builder, states: Value, mode: str) -> Value:
    count = b.dim(states, 0)
    if mode in ("cls", "lasttoken"):
        return b.take(states, 0, 0 if mode == "cls" else count - 1, 1)
    if mode == "max":
        return b.reduce("max", states, 0, keep=True)
    length = b.cast(count, dtypes.FLOAT32)
    if mode == "weightedmean":
        states *= b.unsqueeze(b.cast(b.iota(count) + 1, dtypes.FLOAT32), 1) * (2 / (length + 1))
    mean = b.reduce("mean", states, 0, keep=True)
    return mean * b.sqrt(length) if mode == "mean_sqrt_len_tokens" else mean
