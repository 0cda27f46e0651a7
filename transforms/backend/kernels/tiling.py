"""Runs several ops on one tile of a large tensor at a time, so that it stays in the processor's cache."""

from __future__ import annotations

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard
from onnx2mnn.transforms.backend.kernels.blocking import ALIGNMENT
from onnx2mnn.transforms.backend.kernels.gelu import suits_half_kernel
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.ir import Builder, Value, attribute_to, dims, has_one_use
from onnx2mnn.transforms.ir.analysis import is_from_image_op
from onnx2mnn.transforms.ir.ops import Gelu, MatMul, Softmax

_TILE = 1 << 18
"""The elements in one tile of a tensor that several ops pass over."""
_LARGEST_UNTILED = 1 << 21
_QUERIES = 384
"""The rows of one tile of attention. Each tile packs the keys and values anew, which fewer rows would not pay for."""
_MOST_TILES = 64


def _split_length(length: int, step: int) -> list[int]:
    return [min(step, length - start) for start in range(0, length, step)]


@guard(
    Gelu,
    Quirk.slowness("gelu-leaves-cache", "Each of the fifteen ops of our GELU passes over the whole tensor.", on=ON_CPU),
)
def tile_gelu(b: Builder, y: Value) -> Value | None:
    """Take a few channels at a time, where the tensor is known to be over 8 MiB."""
    (x,) = y.args
    if b.options.fast_math or suits_half_kernel(b, y):
        return None
    if x.size is None or x.size <= _LARGEST_UNTILED or not is_from_image_op(x):
        return None
    channels = x.length(1)
    step = max(channels // min(x.size // _TILE, _MOST_TILES) // ALIGNMENT, 1) * ALIGNMENT
    if step >= channels:
        return None
    return b.concat([apply_guarded(b, y.prim, part)[0] for part in b.split(x, 1, _split_length(channels, step))], 1)


@guard(
    MatMul,
    Quirk.slowness(
        "scores-leave-cache",
        "Attention that is spelled out stores the scores of all heads and queries, twice.",
        on=ON_CPU,
    ),
)
def attend_by_tiles(b: Builder, y: Value) -> Value | None:
    """Take one head and a run of queries at a time, where there is no mask and the scores are known to be large."""
    match y.args:
        case [Value(Softmax(axis=3), [Value(MatMul() as first, [q, k]) as scores]) as weights, v] if (
            has_one_use(scores, weights) and not first.transpose_a and not y.prim_as(MatMul).transpose_a
        ):
            shape = dims.static(scores.shape)
        case _:
            return None
    if shape is None or len(shape) != 4:
        return None
    if not all(x.shape and x.rank == 4 and x.dims[:2] == shape[:2] for x in (q, k, v)):
        return None
    batch, heads, rows, columns = shape
    runs = _split_length(rows, _QUERIES)
    large = rows * columns > _TILE and batch * heads * rows * columns > _LARGEST_UNTILED
    if not large or not 1 < heads * len(runs) <= _MOST_TILES or k.const or v.const:
        return None
    origin, results = b.context.origin, []
    for queries, keys, values in zip(*(b.split(x, 1, [1] * heads) for x in (q, k, v))):
        tiles: list[Value] = []
        for run in b.split(queries, 2, runs):
            attribute_to(b, scores)
            tile = b.apply(first, run, keys)
            attribute_to(b, weights)
            tile = b.apply(weights.prim, tile)
            b.context.origin = origin
            tiles += apply_guarded(b, y.prim, tile, values)
        results.append(b.concat(tiles, 2))
    return b.concat(results, 1)
