"""These kernels compute the operators of ai.onnx.ml that prepare features."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size
from onnx2mnn.runtime_ref.onnx.registry import ML, kernel, since


def _tile_features(x: Array, values: Sequence[float], dtype: Any) -> Array:
    """Repeat `values` over the elements of `x`."""
    return np.resize(np.array(values, dtype), x.shape)


@kernel("Scaler", domain=ML)
def scaler(x: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    return ((x - _tile_features(x, offset, np.float32)) * _tile_features(x, scale, np.float32)).astype(np.float32)


@kernel("Imputer", domain=ML)
def imputer(x: Array, **attributes: Any) -> Array:
    kind = "float" if x.dtype.kind == "f" else "int64"
    replaced = attributes[f"replaced_value_{kind}"]
    missing = np.isnan(x) if math.isnan(replaced) else x == replaced
    return np.where(missing, _tile_features(x, attributes[f"imputed_value_{kind}s"], x.dtype), x)


@kernel("Normalizer", domain=ML)
def normalizer(x: Array, *, norm: str) -> Array:
    x = x.astype(np.float32)
    size = x.max(-1) if norm == "MAX" else np.linalg.norm(x, {"L1": 1, "L2": 2}[norm], -1)
    return x / np.where(size == 0, np.float32(1), size)[..., None]


@kernel("Binarizer", domain=ML)
def binarizer(x: Array, *, threshold: float) -> Array:
    return (x > threshold).astype(x.dtype)


@kernel("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Array, indices: Array) -> Array:
    check_size((*x.shape[:-1], indices.size), x.dtype)
    return np.atleast_2d(x.take(indices.ravel(), -1))


@kernel("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int]) -> Array:
    count = len(np.atleast_2d(inputs[0]))
    check_size((count, sum(inputdimensions)), np.float32)
    parts = [np.zeros((count, width), np.float32) for width in inputdimensions]
    for part, x in zip(parts, map(np.atleast_2d, inputs), strict=True):
        rows = x.reshape(count, math.prod(x.shape[1:]))[:, : part.shape[1]]
        part[:, : rows.shape[1]] = rows
    return np.hstack(parts)


@kernel("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Array, *, zeros: int, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = ()
) -> Array:
    categories: Sequence[Any] = cats_int64s or cats_strings
    check_size((x.size, len(categories)), np.float32)
    places = {category: at for at, category in enumerate(categories)}
    found = np.array([places.get(item, -1) for item in (np.trunc(x) if x.dtype.kind == "f" else x).ravel().tolist()])
    if not zeros and (found < 0).any():
        raise ValueError("a category is unknown, and zeros=0")
    return (found.reshape(*x.shape, 1) == np.arange(len(categories))).astype(np.float32)


def _read_list(attributes: dict[str, Any], name: str) -> Array:
    for kind, dtype in ("tensor", None), ("floats", np.float32), ("int64s", np.int64), ("strings", object):
        if f"{name}_{kind}" in attributes:
            return np.array(attributes[f"{name}_{kind}"], dtype).ravel()
    raise ValueError(f"it has no {name}")


def _encode_labels(matches_nan: bool, x: Array, **attributes: Any) -> Array:
    keys, values = _read_list(attributes, "keys"), _read_list(attributes, "values")
    kind = {"f": "float", "O": "string"}.get(values.dtype.kind, "int64")
    default = np.ravel(attributes.get("default_tensor", attributes[f"default_{kind}"]))[0]
    table = {key if key == key else None: value for key, value in zip(keys[::-1].tolist(), values[::-1].tolist())}
    found = [table.get(None if matches_nan and item != item else item, default) for item in x.ravel().tolist()]
    return np.array(found, values.dtype).reshape(x.shape)


kernel("LabelEncoder", domain=ML, opsets=range(2, 4))(functools.partial(_encode_labels, False))
kernel("LabelEncoder", domain=ML, opsets=since(4))(functools.partial(_encode_labels, True))
