"""Converts the operators of ai.onnx.ml that prepare features, and those that need strings or maps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.frontend.lib.ml import Floats, Integers, Strings, ml_rule
from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import refusing_rule
from onnx2mnn.transforms.frontend.rules.gathering import gather
from onnx2mnn.transforms.ir import Builder, Refusal, Value, dims, require, unsupported
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64
from onnx2mnn.transforms.ir.offsets import assume_inside

_NO_STRINGS = "MNN has no string tensors"
_NO_MAPS = "MNN has no maps"
_USE_CODES = "turn the categories into integers in your app, and train and export the model on those"
_USE_TENSOR = "build the vector of features in your app, and export the model without this step"


TABLE = [
    refusing_rule(ml_rule, "CategoryMapper", _NO_STRINGS, _USE_CODES),
    refusing_rule(ml_rule, "LabelEncoder", _NO_STRINGS, _USE_CODES, last=1),
    refusing_rule(ml_rule, "CastMap", _NO_MAPS, _USE_TENSOR),
    refusing_rule(ml_rule, "DictVectorizer", _NO_MAPS, _USE_TENSOR),
]


@ml_rule("ZipMap", limits=f"refused: {_NO_MAPS}")
def zip_map(b: Builder, x: Value, *, node: NodeInfo, **labels: Any) -> Value:
    raise Refusal(
        "input-type",
        f"it gives a map from label to score, and {_NO_MAPS}",
        "export with options={'zipmap': False} in skl2onnx or zipmap=False in onnxmltools, or take its input "
        f"'{node.proto.input[0]}' with --outputs",
    )


def _apply_per_feature(b: Builder, x: Value, apply: Callable[..., Value], *lists: Sequence[float]) -> Value:
    """Return `apply(x, *constants)`, where each of `lists` has one number, or one for each feature."""
    count = max(map(len, lists))
    require(all(len(items) in (1, count) for items in lists), "its lists differ in length")
    constants = [b.const(items if len(items) > 1 else items[0], x.dtype) for items in lists]
    if count == 1:
        return apply(x, *constants)
    if x.shape is not None:
        fits = [dims.may_equal(size, count) for size in (*x.shape[1:2], *x.shape[-1:])]
        require(any(fits), f"it has values for {count} features, which the input does not have")
        if x.rank <= 2 or x.shape[-1] == count:
            return apply(x, *constants)
    return b.reshape_like(apply(b.reshape(x, [-1, count]), *constants), x)


@ml_rule("Scaler")
def scaler(b: Builder, x: Value, *, offset: Floats, scale: Floats) -> Value:
    return _apply_per_feature(b, b.cast(x, FLOAT32), lambda x, shift, by: (x - shift) * by, offset or [0], scale or [1])


@ml_rule("Imputer")
def imputer(
    b: Builder,
    x: Value,
    *,
    imputed_value_floats: Floats,
    imputed_value_int64s: Integers,
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Value:
    values = imputed_value_floats if x.is_float else imputed_value_int64s
    replaced = replaced_value_float if x.is_float else replaced_value_int64
    require(values, "it has no imputed values of its input's type")

    def impute(x: Value, filling: Value) -> Value:
        return b.where(b.not_equal(x, x) if math.isnan(replaced) else b.equal(x, replaced), filling, x)

    return _apply_per_feature(b, x, impute, values or ())


@ml_rule("Normalizer")
def normalizer(b: Builder, x: Value, *, norm: str) -> Value:
    x = b.cast(x, FLOAT32)
    if norm == "MAX":
        size = b.reduce("max", x, -1, keep=True)
    elif norm == "L1":
        size = b.reduce("sum", b.abs(x), -1, keep=True)
    elif norm == "L2":
        size = b.sqrt(b.reduce("sum", b.square(x), -1, keep=True))
    else:
        raise unsupported("norm", norm)
    return x / b.where(b.not_equal(size, 0), size, 1)


@ml_rule("Binarizer")
def binarizer(b: Builder, x: Value, *, threshold: float) -> Value:
    return b.cast(b.cast(x, FLOAT32) > threshold, x.dtype)


@ml_rule("ArrayFeatureExtractor")
def array_feature_extractor(b: Builder, x: Value, indices: Value) -> Value:
    picked = gather(b, x, b.flatten(indices), axis=-1)
    return b.unsqueeze(picked, 0) if x.rank == 1 else picked


@ml_rule("FeatureVectorizer")
def feature_vectorizer(b: Builder, *inputs: Value, inputdimensions: Integers) -> Value:
    """Join the inputs, each of which is cut, or padded with zeros, to its width."""
    widths = inputdimensions or ()
    require(len(widths) == len(inputs) and min(widths) >= 0, "inputdimensions must have a width for each input")
    parts = [b.flatten(b.cast(x, FLOAT32), int(x.rank > 1)) for x in inputs]
    return b.concat([b.pad(x, [(0, 0), (0, width - b.dim(x, 1))]) for x, width in zip(parts, widths)], 1)


@ml_rule("OneHotEncoder", limits="no strings")
def one_hot_encoder(b: Builder, x: Value, *, cats_int64s: Integers, cats_strings: Strings, zeros: int) -> Value:
    """Encode categories as one-hot rows. An unknown category gives zeros. With `zeros=0` it is an invalid input."""
    if cats_strings:
        raise Refusal("input-type", _NO_STRINGS, _USE_CODES)
    require(cats_int64s, "it has no categories")
    x, last = b.unsqueeze(x, -1), {category: at for at, category in enumerate(cats_int64s or ())}
    hot = b.equal(b.cast(x, INT64), b.const(cats_int64s, INT64))
    hot = hot & b.const([last[category] == at for at, category in enumerate(cats_int64s or ())])
    return b.cast(hot & b.equal(x, x) if x.is_float else hot, FLOAT32)


def _read_entries(b: Builder, attributes: dict[str, Any], name: str) -> Value:
    """Read LabelEncoder's keys or values, from whichever attribute holds them."""
    if attributes.get(f"{name}_strings"):
        raise Refusal("input-type", _NO_STRINGS, _USE_CODES)
    given = [attributes[key] for kind in ("tensor", "int64s", "floats") if (key := f"{name}_{kind}") in attributes]
    require(len(given) == 1, f"it must have one list of {name}")
    return b.flatten(given[0] if isinstance(given[0], Value) else b.const(given[0]))


def _bisect(b: Builder, keys: Array, x: Value) -> Value:
    """Return the position of the last of the sorted `keys` that is at most `x`, or else 0."""
    at = b.const(0)
    for bit in reversed(range((len(keys) - 1).bit_length())):
        further = b.minimum(at + (1 << bit), len(keys) - 1)
        at = b.where(b.gather(b.const(keys, x.dtype), further) <= x, further, at)
    return assume_inside(b, at, len(keys))


@ml_rule("LabelEncoder", 2, limits="no strings")
def label_encoder(b: Builder, x: Value, *, node: NodeInfo, **attributes: Any) -> Value:
    """Look each element up among the keys.

    The first of equal keys counts. From opset 4 on, a key of NaN matches NaN.
    """
    given, table = _read_entries(b, attributes, "keys"), _read_entries(b, attributes, "values")
    require(given.size == table.size and given.is_float == x.is_float, "its keys do not fit its values or its input")
    default = attributes.get("default_tensor", attributes["default_float" if table.is_float else "default_int64"])
    result = b.expand_like(b.reshape(b.cast(default, table.dtype), []), x)
    keys, values = given.array(), table.array()
    if node.opset >= 4 and np.isnan(keys).any():
        result = b.where(b.not_equal(x, x), b.const(values[np.isnan(keys)][0], table.dtype), result)
    possible = ~np.isnan(keys) if x.is_float else (keys >= x.bounds[0]) & (keys <= x.bounds[1])
    keys, first = np.unique(keys[possible], return_index=True)
    if not len(keys):
        return result
    if x.is_float and not np.diff(keys.astype(np.float32)).all():
        raise Refusal("limit", "two of its keys are equal in float32", _USE_CODES)
    at = _bisect(b, keys, x)
    found = b.equal(b.gather(b.const(keys, x.dtype), at), x)
    return b.where(found, b.gather(b.const(values[possible][first], table.dtype), at), result)
