"""These kernels compute matrix products and other linear algebra."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.runtime_ref.mnn.arithmetic import sigmoid, softmax
from onnx2mnn.runtime_ref.mnn.call import BackendMath, OpCall, kernel, read_int
from onnx2mnn.runtime_ref.mnn.faults import NotSimulated, Unreproduced, check_shape, require
from onnx2mnn.schema import params
from onnx2mnn.schema.lazy import Array

_ZERO_PIVOT = 1e-6


def _prepare_for_blas(x: Array) -> Array:
    """Copy a matrix that BLAS cannot take.

    NumPy uses plain loops for one that is unaligned or has no contiguous axis.
    """
    usable = x.flags.aligned and x.itemsize in x.strides[-2:] and min(x.strides[-2:]) > 0
    return x if usable else x.copy()


def multiply_matrices(a: Array, b: Array) -> Array:
    """Compute `a @ b` for operands of rank 2 or more."""
    shape = check_shape((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))
    if b.ndim == 2 and a.size:
        a = a.reshape(-1, a.shape[-1])  # one large product is faster than many small ones
    return np.asarray(_prepare_for_blas(a) @ _prepare_for_blas(b)).reshape(shape)


FLOAT32 = BackendMath(False, np.asarray, multiply_matrices, sigmoid)


@kernel("MatMul", "BatchMatMul", accepts="plain", floats=True)
def matmul(call: OpCall, a: Array, b: Array, bias: Array | None = None) -> Array:
    table = call.table(params.MatMul) if call.op.type == "MatMul" else call.table(params.BatchMatMul)
    require(b.dtype == np.float32, f"it would read a {b.dtype} input as float32")
    require(a.ndim and b.ndim and a.ndim + b.ndim > 2, "it needs at least one matrix, and no scalar")
    left = a[None] if a.ndim == 1 else a.swapaxes(-1, -2) if table.transpose_a else a
    right = b[:, None] if b.ndim == 1 else b.swapaxes(-1, -2) if table.transpose_b else b
    y = call.arithmetic.product(left, right)
    if y.size:
        _check_earlier_calls(call, left, right, y)
    if bias is not None and left.shape[-1]:
        require(bias.size >= y.shape[-1] and bias.dtype == np.float32, "it would read past its bias")
        y += bias.reshape(-1)[: y.shape[-1]]
    return y[..., 0, :] if a.ndim == 1 else y[..., 0] if b.ndim == 1 else y


def _check_earlier_calls(call: OpCall, left: Array, right: Array, y: Array) -> None:
    """Raise if earlier calls may spoil this one: the runtime plans a product once, and later only changes its sizes."""
    history, has_vector = call.history, min(tensor.data.ndim for tensor in call.inputs[:2]) < 2
    if not left.shape[-1]:
        history.update(emptied=True, paired=False)
    elif y.ndim == 2:
        if history.get("emptied") and not has_vector and y.any():
            raise Unreproduced("matmul-stays-zero", "an earlier call had nothing to sum, so it may still give zeros")
    else:
        counts, total = {math.prod(x.shape[:-2]) for x in (left, right)} - {1}, math.prod(y.shape[:-2])
        history["paired"] = len(counts) < 2 or history.get("paired", False)
        if history["paired"] and counts - {total}:
            raise Unreproduced("matmul-batch-pairing", "it pairs its batches in order, and does not broadcast them")


@kernel("Attention", accepts="plain", floats=True)
def attention(call: OpCall, query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    """Compute fused attention, which is causal without a mask or with a scalar zero for one."""
    (batch, length, heads, width), keys = query.shape, key.shape[1]
    if call.table(params.Attention).kv_cache or batch != 1:
        raise NotSimulated("attention with a cache or a batch")
    if mask is None or (not mask.ndim and mask < 1e-6):
        check_shape((length, keys))
        mask = np.triu(np.full((length, keys), -np.inf, np.float32), keys - length + 1)
    if mask.size != length * keys or mask.dtype != np.float32:
        raise NotSimulated("an attention mask that is not one float for each query and key")
    key, value = (x[0].transpose(1, 0, 2).repeat(heads // key.shape[2], 0) for x in (key, value))
    scores = multiply_matrices(query[0].transpose(1, 0, 2), key.swapaxes(1, 2)) / math.sqrt(width)
    scores = scores + mask.reshape(length, keys)
    return multiply_matrices(softmax(scores, 2), value).transpose(1, 0, 2).reshape(1, length, heads * width)


@kernel("Det", accepts="plain", floats=True)
def determinant(call: OpCall, x: Array) -> Array:
    """Compute determinants by Gaussian elimination.

    It swaps rows only for a pivot near zero, and forgets the swap's sign.
    """
    size = x.shape[-1]
    require(x.shape[-2] == size, "its matrices are not square")
    work = x.reshape(-1, size, size).copy()
    each, result, singular = np.arange(len(work)), np.ones(len(work), np.float32), np.zeros(len(work), bool)
    for column in range(size):
        usable = ~(np.abs(work[:, column:, column]) < _ZERO_PIVOT)
        singular |= ~usable.any(1)
        rows = column + usable.argmax(1)
        pivots = work[each, rows]
        work[each, rows] = work[:, column]
        result *= pivots[:, column]
        work[:, column + 1 :] -= work[:, column + 1 :, column, None] / pivots[:, None, column, None] * pivots[:, None]
    return np.where(singular, 0, result).reshape(x.shape[:-2])


@kernel("Stft", accepts="plain", floats=True)
def stft(call: OpCall, signal: Array, hop: Array, window: Array) -> Array:
    if signal.ndim > 2 and signal.shape[2] != 1:
        raise NotSimulated("a complex signal")
    require(read_int(hop) > 0, "its hop is not positive")
    windows = np.lib.stride_tricks.sliding_window_view(signal.reshape(signal.shape[:2]), len(window), 1)
    frames = windows[:, :: read_int(hop)]
    check_shape((*frames.shape, 2))
    spectrum = (np.fft.rfft if call.table(params.Stft).one_sided else np.fft.fft)(frames * window)
    return np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
