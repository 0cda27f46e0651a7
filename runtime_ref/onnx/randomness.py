"""These random kernels are fixed functions of what `draw` gives, so that two executors can get the same noise.

The `seed` attribute is for whoever supplies the draws.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, numpy_type
from onnx2mnn.runtime_ref.onnx.reductions import softmax
from onnx2mnn.runtime_ref.onnx.registry import before, kernel, since

NodeDraw = Callable[[str, Sequence[int], float, float], Array]


def _result_type(dtype: int | None, like: Array) -> Any:
    return numpy_type(dtype) if dtype else like.dtype


def _draw_tensor(
    draw: Callable[[Sequence[int]], Array], like: Array, *, shape: Sequence[int] = (), dtype: int = 0, seed: float = 0
) -> Array:
    """Draw a tensor of the shape of `like`, or of `shape` for the operators that have no input."""
    return draw(shape if like is None else like.shape).astype(_result_type(dtype, like))


@kernel("RandomUniform", "RandomUniformLike")
def random_uniform(like: Array = None, *, low: float, high: float, draw: NodeDraw, **attributes: Any) -> Array:
    return _draw_tensor(lambda shape: draw("uniform", shape, low, high), like, **attributes)


@kernel("RandomNormal", "RandomNormalLike")
def random_normal(like: Array = None, *, mean: float, scale: float, draw: NodeDraw, **attributes: Any) -> Array:
    return _draw_tensor(lambda shape: draw("normal", shape, mean, scale), like, **attributes)


@kernel("Bernoulli")
def bernoulli(p: Array, *, dtype: int = 0, seed: float = 0, draw: NodeDraw) -> Array:
    return (draw("uniform", p.shape, 0.0, 1.0) < p).astype(_result_type(dtype, p))


@kernel("Multinomial", widen=True)
def multinomial(logits: Array, *, dtype: int, sample_size: int, seed: float = 0, draw: NodeDraw) -> Array:
    u = draw("uniform", (len(logits), sample_size), 0.0, 1.0)
    counts = [np.searchsorted(edges, row, "right") for edges, row in zip(softmax(logits).cumsum(-1), u)]
    return np.minimum(np.reshape(counts, u.shape), logits.shape[1] - 1).astype(numpy_type(dtype))


@kernel("Dropout", opsets=since(12))
def dropout(
    x: Array, ratio: Array | None = None, training: Array | None = None, *, seed: int = 0, draw: NodeDraw
) -> tuple[Array, Array]:
    share = 0.5 if ratio is None else float(ratio.item())
    if training is None or not training.item() or share == 0:
        return x, np.ones(x.shape, bool)
    mask = draw("uniform", x.shape, 0.0, 1.0) >= share
    return (x * mask * np.float32(1 / (1 - share))).astype(x.dtype), mask


@kernel("Dropout", opsets=range(10, 12))
def inference_dropout(x: Array, *, ratio: float) -> tuple[Array, Array]:
    return x, np.ones(x.shape, bool)


@kernel("Dropout", opsets=before(10))
def inference_dropout_with_float_mask(x: Array, *, ratio: float) -> tuple[Array, Array]:
    return x, np.ones_like(x)
