"""These kernels compute Fourier transforms, and the windows and filters that go with them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size, numpy_type, wrap_axis
from onnx2mnn.runtime_ref.onnx.registry import kernel


def _to_signal(x: Array) -> Array:
    """Read a signal from a tensor whose last axis holds a real number, or the two parts of a complex one."""
    x = x.astype(np.float64)
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def _stack_parts(y: Array, like: Array) -> Array:
    return np.stack([y.real, y.imag] if y.dtype.kind == "c" else [y], -1).astype(like.dtype)


@kernel("DFT", widen=True)
def dft(x: Array, length: Array | None = None, axis: Array | None = None, *, inverse: int, onesided: int) -> Array:
    at = wrap_axis(x, -2 if axis is None else np.asarray(axis).item())
    count = None if length is None else length.item()
    check_size((*x.shape[:at], count or x.shape[at], *x.shape[at + 1 : -1]), np.complex128)
    if inverse:
        return _stack_parts((np.fft.irfft if onesided else np.fft.ifft)(_to_signal(x), count, at), x)
    y = np.fft.fft(_to_signal(x), count, at)
    return _stack_parts(y.take(range(y.shape[at] // 2 + 1), at) if onesided else y, x)


@kernel("STFT", widen=True)
def stft(x: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int) -> Array:
    count = length.item() if length is not None else x.shape[1] if window is None else len(window)
    frames = sliding_window_view(_to_signal(x if x.ndim == 3 else x[..., None]), count, 1)[:, :: step.item()]
    check_size(frames.shape, np.complex128)
    y = np.fft.fft(frames if window is None else frames * window)
    return _stack_parts(y[..., : count // 2 + 1] if onesided else y, x)


def _cosine_window(terms: Sequence[float], size: Array, *, periodic: int, output_datatype: int) -> Array:
    check_size([size.item()], np.float64)
    angle = 2 * np.pi * np.arange(size.item()) / (size.item() - (not periodic))
    return np.sum([term * np.cos(k * angle) for k, term in enumerate(terms)], 0).astype(numpy_type(output_datatype))


kernel("HannWindow")(functools.partial(_cosine_window, (0.5, -0.5)))
kernel("BlackmanWindow")(functools.partial(_cosine_window, (0.42, -0.5, 0.08)))


@kernel("HammingWindow")
def hamming_window(size: Array, *, alpha: float = 25 / 46, beta: float = 21 / 46, **attributes: int) -> Array:
    return _cosine_window((alpha, -beta), size, **attributes)


@kernel("MelWeightMatrix")
def mel_weight_matrix(
    bands: Array, length: Array, rate: Array, low: Array, high: Array, *, output_datatype: int
) -> Array:
    count, size = bands.item(), length.item()
    check_size((size // 2 + 1, count + 2), np.float64)
    first, last = (2595 * np.log10(1 + float(edge.item()) / 700) for edge in (low, high))
    hertz = 700 * (10 ** (np.linspace(first, last, count + 2, endpoint=False) / 2595) - 1)
    edges = np.floor((size + 1) * hertz / rate.item())
    left, centre, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(size // 2 + 1)[:, None]
    slopes = np.where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    return np.where(bins == centre, 1, np.maximum(slopes, 0)).astype(numpy_type(output_datatype))
