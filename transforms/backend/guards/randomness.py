"""Guards the runtime's own random ops, which `--random native` uses."""

from __future__ import annotations

from dataclasses import replace

from onnx2mnn.transforms.backend.compilation import compilation_of
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value, ops

_WARM_UP = 16
"""The first numbers of the unseeded stream are far from typical."""


@guard(ops.RandomStream, Quirk("random-restarts", "Every random op restarts one of two streams."), "first")
@shown_by("(float[4] x) => (y) { a = RandomUniformLike(x) b = RandomUniformLike(x) y = Equal(a, b) }", random="native")
def take_windows(b: Builder, y: Value) -> Value:
    """Give each op a window of its own. By default, files hash a counter instead.

    Each distribution has a stream to itself, since the normal numbers of a stream follow from its uniform ones.
    """
    prim, ends, (count,) = y.prim_as(ops.RandomStream), compilation_of(b).stream_ends, b.sizes(y.args[0])
    is_seeded = next(iter(ends), prim.distribution) == prim.distribution
    start = ends.get(prim.distribution, 0 if is_seeded else _WARM_UP) + prim.seed
    ends[prim.distribution] = end = start + count
    longer = replace(prim, seed=(prim.seed or 1) if is_seeded else 0, length=b.symbol(end))
    return b.take(apply_guarded(b, longer, b.vector([end]))[0], 0, start, count)
