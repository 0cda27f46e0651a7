"""Converts the operators on text and encoded images.

The runtime has no strings, so only n-grams of integers convert.
"""

from __future__ import annotations

import itertools

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.frontend.registry import refusing_rule, rule
from onnx2mnn.transforms.ir import Builder, Refusal, Value, require, require_supported
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32_MAX, INT64

_NO_STRINGS = "MNN has no string tensors", "handle text in your app, and export the model from the token ids on"
_NO_DECODER = "MNN has no op that decodes image files", "decode the image in your app, and feed the model its pixels"


TABLE = [
    refusing_rule(rule, "StringConcat", *_NO_STRINGS, first=20),
    refusing_rule(rule, "StringNormalizer", *_NO_STRINGS, first=10),
    refusing_rule(rule, "StringSplit", *_NO_STRINGS, first=20),
    refusing_rule(rule, "RegexFullMatch", *_NO_STRINGS, first=20),
    refusing_rule(rule, "ImageDecoder", *_NO_DECODER, first=20),
]


def _count_grams(b: Builder, tokens: Value, grams: Array, skips: int) -> Value:
    """Count how often each of `grams` [G, n] occurs in each row of `tokens`, as [G, rows]."""
    length, n = b.dim(tokens, 1), grams.shape[1]
    strides = b.unsqueeze(b.iota(1 if n == 1 else b.least(min(skips + 1, INT32_MAX), length)) + 1, 1)
    found = b.flatten(b.iota(length) + strides * (n - 1) < length)
    for k in range(n):
        positions = b.flatten(b.minimum(b.iota(length) + strides * k, b.greatest(length - 1, 0)))
        found = found & b.equal(b.gather(tokens, positions, 1), b.const(grams[:, k, None, None]))
    return b.reduce("sum", b.cast(found, FLOAT32), 2)


@rule("TfIdfVectorizer", 9, limits="integers only")
def tf_idf(
    b: Builder,
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int] | None,
    pool_strings: list[str] | None,
    weights: list[float] | None,
) -> Value:
    if pool_strings:
        raise Refusal("input-type", *_NO_STRINGS)
    require_supported("mode", mode, ("TF", "IDF", "TFIDF"))
    require(x.rank in (1, 2) and max_skip_count >= 0, "it takes rank 1 or 2, and no negative max_skip_count")
    require(ngram_indexes and min(ngram_indexes) >= 0, "ngram_indexes must list positions")
    pool, columns, width = np.array(pool_int64s or [], np.int64), iter(ngram_indexes), max(ngram_indexes) + 1
    tokens = b.cast(b.flatten(x, x.rank - 1), INT64)
    counts = b.fill([width, b.dim(tokens, 0)], 0.0)
    for n, (start, stop) in enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1):
        own = np.fromiter(itertools.islice(columns, min(max(stop - start, 0), len(pool)) // n), np.int64)
        require(0 <= start <= stop <= len(pool) and len(own) * n == stop - start, "ngram_counts does not fit the pool")
        if len(own) and min_gram_length <= n <= max_gram_length:
            found = _count_grams(b, tokens, pool[start:stop].reshape(-1, n), max_skip_count)
            counts = b.scatter_rows(counts, b.const(own), found, "add")
    y = b.reshape(b.transpose(counts, (1, 0)), [*b.dims(x)[:-1], width])
    y = b.minimum(y, 1) if mode == "IDF" else y
    if mode == "TF" or not weights:
        return y
    require(len(weights) == len(ngram_indexes), "there must be a weight for each n-gram")
    by_output = dict(zip(ngram_indexes, weights))
    if [by_output[column] for column in ngram_indexes] != weights:
        raise Refusal("attribute", "n-grams of different weights share an output", "give each its own output")
    zeros = b.fill([width, 1], 0.0)
    return y * b.flatten(b.scatter_rows(zeros, b.const(ngram_indexes), b.unsqueeze(b.const(weights), 1)))
