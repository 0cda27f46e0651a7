"""Converts DFT and STFT to products with tables of roots of unity, which the runtime builds when it loads the model.

Phases are reduced in integers, so the error does not grow with the length.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, require
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32, INT64
from onnx2mnn.transforms.ir.ops import common_size

_LONGEST_DIRECT = 1024
_LONGEST_STORED = 4096
_PARTS_LIMIT = "the last size of the signal, 1 or 2, must be known"


class Complex(NamedTuple):
    re: Value
    im: Value | None
    """The imaginary part, or None if it is all zeros."""

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.re), None if self.im is None else function(self.im))

    def conjugate(self) -> Complex:
        return Complex(self.re, None if self.im is None else -self.im)

    def multiply(self, other: Complex, product: Callable[[Value, Value], Value] = Value.__mul__) -> Complex:
        if other.im is None:
            return self.map(lambda part: product(part, other.re))
        re, im = product(self.re, other.re), product(self.re, other.im)
        if self.im is None:
            return Complex(re, im)
        return Complex(re - product(self.im, other.im), im + product(self.im, other.re))


def _make_roots(b: Builder, powers: Value, n: Size) -> Complex:
    """Return exp(-2 pi i powers / n), for powers below n."""
    if isinstance(n, int) and n <= _LONGEST_STORED:
        # sin(pi) keeps its residue, as in other runtimes. Models take phases as atan(im / re), and rely on it where a
        # bin cancels exactly.
        table = np.exp(-2j * np.pi * np.arange(n) / n)
        roots = Complex(b.const(table.real, FLOAT32), b.const(table.imag, FLOAT32))
    else:
        b.needs_float32("the phases of a Fourier transform")
        angles = b.cast(b.iota(n), FLOAT32) / b.cast(n, FLOAT32) * (-2 * math.pi)
        roots = Complex(b.unary("cos", angles), b.unary("sin", angles))
    return roots.map(lambda part: b.gather(part, powers))


def _multiply_indices(b: Builder, rows: Size, columns: Size) -> Value:
    return b.unsqueeze(b.iota(rows), 1) * b.iota(columns)


def _transform_directly(b: Builder, z: Complex, n: Size, count: Size) -> Complex:
    return z.multiply(_make_roots(b, _multiply_indices(b, n, count) % b.greatest(n, 1), n), b.matmul)


def _split_in_two(b: Builder, z: Complex, p: Size, q: Size, step: Callable[..., Complex]) -> Complex:
    """Split a transform of length p * q into transforms of lengths p and q, by Cooley and Tukey's method."""
    rows = b.dim(z.re, 0)

    def swap_axes(z: Complex, m: Size, n: Size) -> Complex:
        return z.map(lambda x: b.reshape(b.transpose(b.reshape(x, [rows, m, n]), (0, 2, 1)), [rows * n, m]))

    z = step(b, swap_axes(z, p, q), p, p).map(lambda x: b.reshape(x, [rows, q, p]))
    z = step(b, swap_axes(z.multiply(_make_roots(b, _multiply_indices(b, q, p), p * q)), q, p), q, q)
    return swap_axes(z, p, q).map(lambda x: b.reshape(x, [rows, p * q]))


def _make_chirp(b: Builder, t: Value, n: Size) -> Complex:
    """Return exp(-pi i t^2 / n).

    The square may pass int32: it wraps, and so does an estimate of the multiple to take off.
    """
    period, wrapping = b.cast(b.greatest(2 * n, 1), INT32), b.cast(t, INT32)
    turns = b.cast(b.square(b.cast(t, FLOAT32)) / b.cast(period, FLOAT32), INT32)
    return _make_roots(b, (wrapping * wrapping - turns * period) % period, 2 * n)


def _convolve_chirp(b: Builder, z: Complex, n: Size, count: Size) -> Complex:
    """Transform any length by Bluestein's method: a circular convolution with a chirp, of a square length."""
    b.needs_float32("the phases of a Fourier transform")
    side = b.size(b.cast(b.sqrt(b.cast(2 * n, FLOAT32)), INT64) + 1)
    length, position = side * side, b.iota(side * side)

    def transform(z: Complex) -> Complex:
        return _split_in_two(b, z, side, side, _transform_directly)

    chirp = _make_chirp(b, b.minimum(position, length - position), n).map(lambda x: b.unsqueeze(x, 0))
    signal = transform(z.map(lambda x: _fit_rows(b, x, length)).multiply(chirp))
    spectrum = signal.multiply(transform(chirp.conjugate()))
    z = transform(spectrum.conjugate()).conjugate().multiply(chirp)
    return z.map(lambda x: b.take(x, 1, 0, count) / b.cast(length, FLOAT32))


def _transform(b: Builder, z: Complex, n: Size, count: Size) -> Complex:
    """Return the first `count` frequencies of each row of a matrix with `n` columns."""
    if dims.high(b.symbol(n)) <= _LONGEST_DIRECT:
        return _transform_directly(b, z, n, count)
    if isinstance(n, int) and (p := max(p for p in range(1, math.isqrt(n) + 1) if n % p == 0)) > 1:
        return _split_in_two(b, z, p, n // p, _transform).map(lambda x: b.take(x, 1, 0, count))
    return _convolve_chirp(b, z, n, count)


def _fit_rows(b: Builder, x: Value, length: Size) -> Value:
    """Cut the rows to `length`, or pad them with zeros."""
    x = b.pad(x, [(0, 0), (0, length - b.dim(x, 1))])
    return b.assume(x, shape=(x.dims[0], b.symbol(length)))


def _split_complex(b: Builder, x: Value) -> Complex:
    require(x.length(-1) in (1, 2), "the last axis must hold a real part, or a real and an imaginary one")
    return Complex(b.gather(x, 0, -1), b.gather(x, 1, -1) if x.length(-1) == 2 else None)


def _join_complex(b: Builder, z: Complex) -> Value:
    return b.stack([part for part in z if part is not None], -1)


def _read_length(b: Builder, operand: Size, role: str) -> Size:
    size = b.size(operand)
    require(isinstance(size, Value) or 0 < size < 2**31, f"{role} must be positive, and fit int32")
    return b.greatest(size, 1)


def _transform_rows(b: Builder, z: Complex, n: Size, inverse: bool, onesided: bool) -> Complex:
    if not inverse:
        return _transform(b, z.map(lambda x: _fit_rows(b, x, n)), n, n // 2 + 1 if onesided else n)
    if onesided:  # a frequency stands for its mirror image too, unless it is its own
        twice = b.iota(n) * 2
        weights = b.cast((twice <= n), z.re.dtype) + b.cast((twice > 0) & (twice < n), z.re.dtype)
        z = z.map(lambda x: _fit_rows(b, x, n) * weights)
    z = _transform_rows(b, z.conjugate(), n, False, False).conjugate().map(lambda x: x / b.cast(n, x.dtype))
    return Complex(z.re, None) if onesided else z


@rule("DFT", 17, limits=_PARTS_LIMIT)
def dft(
    b: Builder, x: Value, length: Value | None = None, axis: Value | None = None, *, inverse: int, onesided: int
) -> Value:
    z, sizes = _split_complex(b, x), b.dims(x)[:-1]
    require(sizes, "the signal has no axis to transform")
    at = -2 if axis is None else b.size(axis)
    at = x.axis(at) if isinstance(at, int) else 0 if len(sizes) == 1 else at % x.rank
    require(isinstance(at, Value) or at < len(sizes), "the last axis cannot be transformed")
    # The axis may be known only at run time, so it is picked out by arithmetic on the sizes.
    outer = b.count([b.size(b.where(i < at, size, 1)) for i, size in enumerate(sizes)])
    inner = b.count([b.size(b.where(i > at, size, 1)) for i, size in enumerate(sizes)])
    given = b.size(b.gather(b.vector(sizes), b.value(at)))
    n = _read_length(b, (2 * given - 2 if inverse and onesided else given) if length is None else length, "dft_length")
    z = z.map(lambda part: b.flatten(b.transpose(b.reshape(part, [outer, given, inner]), (0, 2, 1)), 2))
    y = _join_complex(b, _transform_rows(b, z, n, bool(inverse), bool(onesided)))
    _, count, parts = b.dims(y)
    y = b.transpose(b.reshape(y, [outer, inner, count, parts]), (0, 2, 1, 3))
    return b.reshape(y, [*(b.size(b.where(b.equal(at, i), count, size)) for i, size in enumerate(sizes)), parts])


@rule("STFT", 17, limits=_PARTS_LIMIT)
def stft(
    b: Builder, x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int
) -> Value:
    # PyTorch leaves the last axis out.
    x = b.unsqueeze(x, 2) if x.shape is not None and x.rank == 2 else b.with_rank(x, 3)
    batch, samples, _ = b.dims(x)
    if window is not None:
        window = b.with_rank(window, 1)
        common_size(window.dims[0], window.dims[0] if length is None else b.symbol(length))
    given = b.dim(window, 0) if window is not None else samples if length is None else length
    n = _read_length(b, given, "frame_length")
    hop = _read_length(b, step, "frame_step")
    frames = b.greatest((samples - n) // hop + 1, 0)
    positions = b.unsqueeze(b.iota(frames) * hop, 1) + b.iota(n)
    z = _split_complex(b, x).map(lambda part: b.flatten(b.gather(part, positions, 1), 2))
    z = z if window is None else z.multiply(Complex(window, None))
    y = _join_complex(b, _transform_rows(b, z, n, False, bool(onesided)))
    return b.reshape(y, [batch, frames, b.dim(y, 1), 2])
