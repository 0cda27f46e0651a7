"""This kernel computes TfIdfVectorizer, on which `onnx.reference` fails if there are no `weights`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size
from onnx2mnn.runtime_ref.onnx.registry import kernel


@kernel("TfIdfVectorizer")
def tf_idf(
    x: Array,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    pool: Sequence[Any] = pool_int64s or pool_strings
    sections = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)]), 1)
    grams = [tuple(pool[i : i + n]) for n, (start, end) in sections for i in range(start, end, n)]
    columns = dict(zip(grams, ngram_indexes))
    shape = (*x.shape[:-1], max(ngram_indexes) + 1)
    check_size(shape, np.float32)
    counts = np.zeros(shape, np.float32)
    for row in np.ndindex(*x.shape[:-1]):
        tokens = x[row].tolist()
        for n in range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1):
            for step in range(1, min(max_skip_count + 1, len(tokens)) + 1 if n > 1 else 2):
                for gram in zip(*(tokens[k * step :] for k in range(n))):
                    if gram in columns:
                        counts[row][columns[gram]] += 1
    if mode == "TF":
        return counts
    factors = np.ones(shape[-1], np.float32)
    factors[list(ngram_indexes)] = weights or 1
    return (counts if mode == "TFIDF" else np.sign(counts)) * factors
