"""Ops that make values: constants, ranges, fills and random draws."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.decode import blob_array
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.metadata import Draw
from onnx2mnn.schema.net import Blob
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32, INT64
from onnx2mnn.transforms.reverse.builder import Builder
from onnx2mnn.transforms.reverse.graph import Value, inexpressible, static
from onnx2mnn.transforms.reverse.registry import Call, rule
from onnx2mnn.transforms.reverse.views import integer, replayed, scalar, vector
from onnx2mnn.transforms.reverse.walker import Tagged

_MOST_WIDENED = 4096
_PARAMETERS = {"RandomUniform": ("low", "high"), "RandomNormal": ("mean", "scale")}
_WINDOWING = ("Slice", "Reshape", "Squeeze", "Unsqueeze")


@rule("Const", "TrainableParam")
def constant(b: Builder, call: Call) -> Value:
    blob = call.table(Blob)
    array, call.layout = blob_array(blob, call.walker.file), blob.layout
    return b.const(array, INT64 if array.dtype == INT32 and array.size <= _MOST_WIDENED else None)


def filled(b: Builder, shape: Value, value: Value) -> Value:
    shape = vector(b, shape)
    if value.const is None:
        return b.op("Expand", scalar(b, value), shape, sizes=shape.listed())
    return b.op("ConstantOfShape", shape, value=value.const.reshape(-1)[:1], sizes=shape.listed())


@rule("Fill")
def fill(b: Builder, call: Call, shape: Value, value: Value) -> Value:
    call.layout = call.layouts[1]
    return filled(b, shape, value)


@rule("ZerosLike")
def zeros_like(b: Builder, call: Call, x: Value) -> Value:
    return filled(b, b.op("Shape", x), b.const(0, x.dtype))


@rule("EyeLike")
def eye_like(b: Builder, call: Call, x: Value, diagonal: Value | None = None) -> Value:
    ones = filled(b, b.op("Shape", x), b.const(1, b.number(x).dtype))
    k = diagonal and integer(b, diagonal)
    return b.op("Trilu", b.op("Trilu", ones, k, upper=1), k, upper=0)


@rule("Range")
def arange(b: Builder, call: Call, start: Value, limit: Value, delta: Value) -> Value:
    bounds = [b.number(x) for x in b.alike(start, limit, delta)]
    return b.op("Range", *(scalar(b, x) for x in bounds))


@rule("RandomUniform", "RandomNormal")
def random(b: Builder, call: Call, shape: Value) -> Value:
    table = call.table(params.Random)
    if table.dtype not in (DataType.FLOAT, DataType.DOUBLE):
        raise inexpressible("it draws integers")
    seed = float(table.seed or table.seed2) or None
    attributes: dict[str, Any] = dict(zip(_PARAMETERS[call.op.type], (table.low, table.high)), seed=seed)
    blank = filled(b, shape, b.const(0, FLOAT32))
    return b.op(f"{call.op.type}Like", blank, dtype=dtypes.to_onnx(FLOAT32), **attributes)


@rule("Identity")
def identity(b: Builder, call: Call, *values: Value) -> list[Tagged]:
    draw = call.walker.draws.get((call.scope.name, call.scope.source.tensors[(call.op.outputs or ())[0]]))
    drawn = _fresh if call.walker.seed else _drawn
    return list(map(Tagged, [drawn(b, values[0], draw)] if draw else values, call.layouts))


def _windows(window: Value) -> list[Value]:
    """`window`, and the values that it was cut from in turn."""
    chain = [window]
    while chain[-1].kind in _WINDOWING:
        chain.append(chain[-1].args[0])
    return chain


def _fresh(b: Builder, window: Value, draw: Draw) -> Value:
    """A node of its own, in place of the hash of a call's number."""
    kind = "RandomUniform" if draw.distribution == "uniform" else "RandomNormal"
    attributes: dict[str, Any] = dict(zip(_PARAMETERS[kind], (draw.a, draw.b)), dtype=dtypes.to_onnx(FLOAT32))
    if sizes := static(window.shape):
        return b.op(kind, shape=sizes, **attributes)
    chain = _windows(window)
    if (counters := _range_behind(chain[-1])) is not None:  # each counter gives two numbers
        window = replayed(b, chain, filled(b, b.op("Mul", b.op("Shape", counters), 2), b.const(0, FLOAT32)))
    return b.op(f"{kind}Like", window, **attributes)


def _range_behind(x: Value) -> Value | None:
    """The Range whose hash `x` is. Only the vectors on the way come from it."""
    while x.kind != "Range":
        vectors = [arg for arg in x.args if arg.shape is not None and arg.rank == 1 and static(arg.shape) is None]
        if not vectors:
            return None
        x = vectors[0]
    return x


def _drawn(b: Builder, window: Value, draw: Draw) -> Value:
    """A node of its own, in place of a window of the runtime's stream. Hashed noise stays the arithmetic that it is."""
    chain = _windows(window)
    stream = chain[-1]
    if not stream.kind.startswith("Random"):
        return window
    # Windows of one seed are independent, so nodes must not share it. The seed 1 stands for none.
    seed = stream.attributes.get("seed", 1)
    own = None if seed == 1 else float(zlib.crc32(f"{seed}{draw.tensor}".encode(errors="replace")) >> 8)
    attributes = {**stream.attributes, "seed": own}
    if sizes := static(window.shape):  # else a tensor of the right shape is made as the window was
        return b.op(stream.kind.removesuffix("Like"), shape=sizes, **attributes)
    return b.op(stream.kind, replayed(b, chain, stream.args[0]), **attributes)


@rule("LinSpace")
def linspace(b: Builder, call: Call, start: Value, stop: Value, count: Value) -> Value:
    start, stop, count = scalar(b, start), scalar(b, stop), integer(b, count)
    step = b.op("Div", b.op("Sub", stop, start), b.cast(b.op("Max", b.op("Sub", count, 1), 1), FLOAT32))
    steps = b.op("Range", np.array(0, np.int64), count, np.array(1, np.int64))
    return b.op("Add", b.op("Mul", b.cast(steps, FLOAT32), step), start)
