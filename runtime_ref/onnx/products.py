"""These kernels compute matrix products, all through BLAS."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size
from onnx2mnn.runtime_ref.onnx.registry import kernel


def choose_exact_type(a: Array, b: Array, terms: int) -> type:
    """Return the fastest type that holds every partial sum of `terms` products of these integers.

    BLAS has only floats.
    """
    bound = terms * math.prod(max(int(x.max(initial=0)), -int(x.min(initial=0))) for x in (a, b))
    return np.float32 if bound <= 2**24 else np.float64 if bound <= 2**53 else np.int64


@kernel("MatMul", widen=True)
def matmul(a: Array, b: Array) -> Array:
    columns = b.shape[-1:] if b.ndim > 1 else ()
    check_size((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns), a.dtype)
    if a.dtype.kind in "iu":
        dtype = choose_exact_type(a, b, a.shape[-1])
        return _multiply(a.astype(dtype), b.astype(dtype)).astype(np.int64).astype(a.dtype)
    return _multiply(a, b)


def _multiply(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2 and a.size:  # one large product is faster than a batch
        return _multiply(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[-1])
    a, b = (x if x.flags.forc else np.ascontiguousarray(x) for x in (a, b))  # other strides may miss BLAS
    return a @ b


@kernel("Gemm", widen=True)
def gemm(
    a: Array, b: Array, c: Array | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Array:
    y = matmul(a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        y = y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype, copy=False)


@kernel("GroupedMatMul", widen=True)
def grouped_matmul(x: Array, weights: Array, groups: Array, bias: Array | None = None, *, transB: int) -> Array:
    shape = (*groups.shape, weights.shape[1 if transB else 2])
    check_size(shape, x.dtype)
    y = np.empty(shape, x.dtype)
    for group in np.unique(groups):
        rows, columns = np.nonzero(groups == group)
        y[rows, columns] = gemm(x[rows], weights[group], None if bias is None else bias[group], transB=transB)
    return y


@kernel("Einsum", widen=True)
def einsum(*operands: Array, equation: str) -> Array:
    equation = equation.replace(" ", "")
    terms, arrow, result = equation.partition("->")
    sizes: dict[str, int] = {}
    batches = []
    for term, x in zip(terms.split(","), operands, strict=True):
        head, _, tail = term.partition("...")
        batches.append(x.shape[len(head) : x.ndim - len(tail)])
        for letter, size in (*zip(head, x.shape), *zip(tail[::-1], x.shape[::-1])):
            sizes[letter] = max(size, sizes.get(letter, 0))
    kept = [size for letter, size in sizes.items() if (letter in result if arrow else terms.count(letter) == 1)]
    check_size((*np.broadcast_shapes(*batches), *kept), operands[0].dtype)
    summed = arrow and "..." in terms and "..." not in result  # ONNX sums over these axes, and NumPy refuses to
    y = np.einsum(f"{terms}->...{result}" if summed else equation, *operands, optimize=True)
    return (y.sum(tuple(range(y.ndim - len(result)))) if summed else y).astype(operands[0].dtype, copy=False)
