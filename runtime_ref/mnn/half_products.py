"""Simulates matrix products that sum in half precision, and Winograd convolution built on them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import BackendMath
from onnx2mnn.runtime_ref.mnn.linear import multiply_matrices
from onnx2mnn.runtime_ref.mnn.precision import HalfRounder, round_to_half
from onnx2mnn.schema.lazy import Array

_MOST_TERMS = 1 << 21
"""A product with more terms than this is summed term by term only in the rows and columns that may stall."""
_MOST_EXACT_SQUARES = 1 << 25
_ROUNDING = 2.1e-4
"""The root mean square of the relative error of one rounding."""
_STALLING = 400
"""A sum stalls when it is about 2,000 times a term. This many equal terms are the start of that."""
_LONG_SUM, _CACHED_VALUES, _FAR_FROM_SUBNORMAL = 256, 1 << 16, 1e-2
_SPLITTER = np.float32(2**13 + 1)
_POINTS = 0, 1, -1, 2, -2


def half_matmul(precision: HalfRounder, a: Array, b: Array) -> Array:
    """Compute `a @ b`, with every partial sum rounded to half precision.

    A large product gets the exact sums, plus seeded noise of the size of that rounding. A partial sum is on average a
    share of the whole sum, plus a random walk that the squares of the terms give the size of.
    """
    y, length = multiply_matrices(a, b), a.shape[-1]
    if y.size * length <= _MOST_TERMS:
        return _sum_by_terms(precision, a, b, y)
    squares, powers = _sum_squares_of_terms(a, b, y.size * length), y * y
    stalls = powers > _STALLING * squares if length >= _STALLING else np.zeros(1, bool)
    steps = length * max(np.count_nonzero(a) / a.size * np.count_nonzero(b) / b.size, 1 / length)
    squares *= 0.5
    powers += squares
    sizes, sums = np.sqrt(powers, out=powers), y
    if not sizes.max() <= precision.largest:
        sums = np.where(sizes > precision.largest, np.copysign(np.float32(1e9), y), y)
    noise, errors = _noise_table() * np.float32(_ROUNDING * math.sqrt(steps / 3)), sizes.reshape(-1)
    for start in range(0, errors.size, noise.size):
        errors[start : start + noise.size] *= noise[: errors.size - start]
    errors += sums.reshape(-1)
    result = errors.reshape(y.shape)
    if stalls.any():
        by_matrix = np.asarray(stalls.reshape(-1, *y.shape[-2:]).any(0))
        rows, columns = np.flatnonzero(by_matrix.any(1)), np.flatnonzero(by_matrix.any(0))
        block = ..., rows[:, None], columns
        result[block] = _sum_by_terms(precision, a[..., rows, :], b[..., columns], y[block])
    return precision.round(result)


def _sum_squares_of_terms(a: Array, b: Array, terms: int) -> Array:
    """Return the sum of the squares of each result's terms.

    For a huge product it is estimated as a factor for each row times one for each column, which spares a second one.
    """
    a, b = a * a, b * b
    if terms <= _MOST_EXACT_SQUARES:
        return multiply_matrices(a, b)
    mean_row, mean_column = a.mean(-2, keepdims=True), b.mean(-1, keepdims=True)
    mean = np.maximum(mean_row @ mean_column, np.finfo(np.float32).tiny)
    return np.asarray((a @ mean_column / mean) * (mean_row @ b))


def _sum_by_terms(precision: HalfRounder, a: Array, b: Array, y: Array) -> Array:
    """Compute `a @ b`, whose exact value is `y`, and round after each term."""
    length = a.shape[-1]
    total, reach = np.zeros(y.shape, np.float32), np.abs(a).max(initial=0) * np.abs(b).max(initial=0) * length
    narrow = round_to_half if reach < precision.largest else precision.round
    is_ordinary = length >= _LONG_SUM and np.abs(y).max(initial=0) > _FAR_FROM_SUBNORMAL
    if is_ordinary and (reach < precision.largest or multiply_matrices(abs(a), abs(b)).max() < precision.largest / 2):
        return _sum_in_blocks(*(np.broadcast_to(x, (*y.shape[:-2], *x.shape[-2:])) for x in (a, b)))
    for term in range(length):
        total = narrow(total + a[..., :, term, None] * b[..., term, None, :])
    return total


def _sum_in_blocks(a: Array, b: Array) -> Array:
    """Round each partial sum of `a @ b` by Veltkamp's splitting, which is fast but knows no overflow or subnormals.

    The operands have the same batch. The sums are taken in blocks that stay in the cache.
    """
    shape = *a.shape[:-1], b.shape[-1]
    if a.ndim > 2 and (math.prod(shape) > _CACHED_VALUES or len(a) == 1):
        return np.stack(list(map(_sum_in_blocks, a, b)))
    if math.prod(shape) > _CACHED_VALUES and len(a) > 1:
        return np.concatenate([_sum_in_blocks(part, b) for part in np.array_split(a, 2)])
    if a.ndim == 2 and shape[0] > shape[1]:  # NumPy is slow on short rows
        return _sum_in_blocks(b.T, a.T).T
    total, high = np.zeros((2, *shape), np.float32)
    columns, rows = np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :]
    multiply: Callable[..., Array] = np.dot if a.ndim == 2 else np.multiply  # BLAS is the faster
    for column, row in zip(np.ascontiguousarray(columns), np.ascontiguousarray(rows)):
        total += multiply(column, row, out=high)
        np.multiply(total, _SPLITTER, out=high)
        total -= high
        total += high
    return np.asarray(total)


def matmul_in_chunks(arithmetic: BackendMath, rows: int, a: Array, b: Array) -> Array:
    """Compute the product of a 1x1 convolution of so many `rows`, in chunks of terms that fit the cache."""
    length, run = a.shape[-1], 32768 // (min(rows, 24) + 16)
    run = run if length <= run else run // 8 * 8
    parts = (arithmetic.product(a[..., at : at + run], b[..., at : at + run, :]) for at in range(0, length, run))
    return functools.reduce(lambda total, part: arithmetic.round(total + part), parts)


@functools.cache
def _noise_table() -> Array:
    return np.random.default_rng(0).standard_normal(262_139, np.float32)


def choose_winograd_tile(outputs: int, inputs: int, kernel: int, height: int, width: int) -> int:
    """Return the side of the output tiles that the runtime's cost estimate picks, or 0 to convolve directly."""

    def cost(tile: int) -> float:
        side, tiles = tile + kernel - 1, math.ceil(height / tile) * math.ceil(width / tile)
        return 2 * tiles * (side**3 * inputs + side**2 * inputs * outputs + (side + tile) * tile * side * outputs)

    largest = max(math.isqrt(height * width), 2)
    tiles = [side - kernel + 1 for side in (4, 6) if 2 <= side - kernel + 1 <= largest]
    best = min(tiles, key=cost, default=0)
    return best if best and cost(best) <= 2 * height * width * inputs * outputs * kernel**2 else 0


@functools.cache
def _winograd_transforms(tile: int, kernel: int) -> tuple[Array, Array, Array]:
    """Return the matrices for the input, the weight and the output, from the Toom-Cook construction."""
    side = tile + kernel - 1
    points = np.array(_POINTS[: side - 1], np.float64)

    def values(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    factors = np.array([*(np.prod(point - points[points != point]) for point in points), 1])[:, None]
    source, weight = np.linalg.inv(values(side)).T * factors, values(kernel) / factors
    return source.astype(np.float32), weight.astype(np.float32), values(tile).T.astype(np.float32)


def convolve_winograd(arithmetic: BackendMath, x: Array, weight: Array, tile: int) -> Array:
    """Convolve a padded `x` by Winograd's method.

    The transform of the input is up to 100 times as large as the input.
    """
    outputs, channels, kernel, _ = weight.shape
    side, sizes = tile + kernel - 1, [size - kernel + 1 for size in x.shape[2:]]
    source, filters, target = _winograd_transforms(tile, kernel)

    def transform(matrix: Array, squares: Array, rounding: bool = True) -> Array:
        for _ in range(2):
            squares = np.tensordot(matrix, squares, (1, 1))
            squares = arithmetic.round(squares) if rounding else squares
        return squares

    x = np.pad(x, [(0, 0), (0, 0), *((0, -size % tile) for size in sizes)])
    patches = np.lib.stride_tricks.sliding_window_view(x, (side, side), (2, 3))[:, :, ::tile, ::tile]
    batch, _, rows, columns = patches.shape[:4]
    inputs = transform(source, patches.transpose(4, 5, 1, 0, 2, 3).reshape(side, side, channels, -1))
    weights = arithmetic.round(transform(filters, weight.transpose(2, 3, 0, 1), rounding=False))
    y = transform(target, arithmetic.product(weights, inputs)).reshape(tile, tile, outputs, batch, rows, columns)
    y = y.transpose(3, 2, 4, 0, 5, 1).reshape(batch, outputs, rows * tile, columns * tile)
    return np.ascontiguousarray(y[:, :, : sizes[0], : sizes[1]])
