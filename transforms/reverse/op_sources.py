"""These rules convert the ops that make values: constants, ranges, fills and random draws."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_blob
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.metadata import Draw
from onnx2mnn.schema.net import Blob
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32, INT64
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxValue, inexpressible, static_sizes
from onnx2mnn.transforms.reverse.registry import Call, rule
from onnx2mnn.transforms.reverse.views import replay_views, to_int_scalar, to_int_vector, to_scalar
from onnx2mnn.transforms.reverse.walker import Tagged

_MOST_WIDENED = 4096
_PARAMETERS = {"RandomUniform": ("low", "high"), "RandomNormal": ("mean", "scale")}
_WINDOWING = ("Slice", "Reshape", "Squeeze", "Unsqueeze")


@rule("Const", "TrainableParam")
def constant(b: OnnxBuilder, call: Call) -> OnnxValue:
    blob = call.table(Blob)
    array, call.layout = decode_blob(blob, call.walker.file), blob.layout
    return b.const(array, INT64 if array.dtype == INT32 and array.size <= _MOST_WIDENED else None)


def fill_shape(b: OnnxBuilder, shape: OnnxValue, value: OnnxValue) -> OnnxValue:
    shape = to_int_vector(b, shape)
    if value.const is None:
        return b.op("Expand", to_scalar(b, value), shape, sizes=shape.known_entries())
    return b.op("ConstantOfShape", shape, value=value.const.reshape(-1)[:1], sizes=shape.known_entries())


@rule("Fill")
def fill(b: OnnxBuilder, call: Call, shape: OnnxValue, value: OnnxValue) -> OnnxValue:
    call.layout = call.layouts[1]
    return fill_shape(b, shape, value)


@rule("ZerosLike")
def zeros_like(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    return fill_shape(b, b.op("Shape", x), b.const(0, x.dtype))


@rule("EyeLike")
def eye_like(b: OnnxBuilder, call: Call, x: OnnxValue, diagonal: OnnxValue | None = None) -> OnnxValue:
    ones = fill_shape(b, b.op("Shape", x), b.const(1, b.to_number(x).dtype))
    k = diagonal and to_int_scalar(b, diagonal)
    return b.op("Trilu", b.op("Trilu", ones, k, upper=1), k, upper=0)


@rule("Range")
def arange(b: OnnxBuilder, call: Call, start: OnnxValue, limit: OnnxValue, delta: OnnxValue) -> OnnxValue:
    bounds = [b.to_number(x) for x in b.promote(start, limit, delta)]
    return b.op("Range", *(to_scalar(b, x) for x in bounds))


@rule("RandomUniform", "RandomNormal")
def random(b: OnnxBuilder, call: Call, shape: OnnxValue) -> OnnxValue:
    table = call.table(params.Random)
    if table.dtype not in (DataType.FLOAT, DataType.DOUBLE):
        raise inexpressible("it draws integers")
    seed = float(table.seed or table.seed2) or None
    attributes: dict[str, Any] = dict(zip(_PARAMETERS[call.op.type], (table.low, table.high)), seed=seed)
    blank = fill_shape(b, shape, b.const(0, FLOAT32))
    return b.op(f"{call.op.type}Like", blank, dtype=dtypes.to_onnx(FLOAT32), **attributes)


@rule("Identity")
def identity(b: OnnxBuilder, call: Call, *values: OnnxValue) -> list[Tagged]:
    draw = call.walker.draws.get((call.scope.name, call.scope.source.tensors[(call.op.outputs or ())[0]]))
    drawn = _replace_hashed_draw if call.walker.seed else _replace_stream_draw
    return list(map(Tagged, [drawn(b, values[0], draw)] if draw else values, call.layouts))


def _trace_window(window: OnnxValue) -> list[OnnxValue]:
    """Return `window`, and the values that it was cut from in turn."""
    chain = [window]
    while chain[-1].kind in _WINDOWING:
        chain.append(chain[-1].args[0])
    return chain


def _replace_hashed_draw(b: OnnxBuilder, window: OnnxValue, draw: Draw) -> OnnxValue:
    """Return a random node of ONNX's own, in place of the hash of a call's number."""
    kind = "RandomUniform" if draw.distribution == "uniform" else "RandomNormal"
    attributes: dict[str, Any] = dict(zip(_PARAMETERS[kind], (draw.a, draw.b)), dtype=dtypes.to_onnx(FLOAT32))
    if sizes := static_sizes(window.shape):
        return b.op(kind, shape=sizes, **attributes)
    chain = _trace_window(window)
    if (counters := _find_source_range(chain[-1])) is not None:  # each counter gives two numbers
        window = replay_views(b, chain, fill_shape(b, b.op("Mul", b.op("Shape", counters), 2), b.const(0, FLOAT32)))
    return b.op(f"{kind}Like", window, **attributes)


def _find_source_range(x: OnnxValue) -> OnnxValue | None:
    """Return the Range whose hash `x` is. Only the vectors on the way come from it."""
    while x.kind != "Range":
        vectors = [arg for arg in x.args if arg.shape is not None and arg.rank == 1 and static_sizes(arg.shape) is None]
        if not vectors:
            return None
        x = vectors[0]
    return x


def _replace_stream_draw(b: OnnxBuilder, window: OnnxValue, draw: Draw) -> OnnxValue:
    """Return a random node of ONNX's own, in place of a window of the runtime's stream.

    Hashed noise stays the arithmetic that it is.
    """
    chain = _trace_window(window)
    stream = chain[-1]
    if not stream.kind.startswith("Random"):
        return window
    # Windows of one seed are independent, so nodes must not share it. The seed 1 stands for none.
    seed = stream.attributes.get("seed", 1)
    own = None if seed == 1 else float(zlib.crc32(f"{seed}{draw.tensor}".encode(errors="replace")) >> 8)
    attributes = {**stream.attributes, "seed": own}
    if sizes := static_sizes(window.shape):  # else a tensor of the right shape is made as the window was
        return b.op(stream.kind.removesuffix("Like"), shape=sizes, **attributes)
    return b.op(stream.kind, replay_views(b, chain, stream.args[0]), **attributes)


@rule("LinSpace")
def linspace(b: OnnxBuilder, call: Call, start: OnnxValue, stop: OnnxValue, count: OnnxValue) -> OnnxValue:
    start, stop, count = to_scalar(b, start), to_scalar(b, stop), to_int_scalar(b, count)
    step = b.op("Div", b.op("Sub", stop, start), b.cast(b.op("Max", b.op("Sub", count, 1), 1), FLOAT32))
    steps = b.op("Range", np.array(0, np.int64), count, np.array(1, np.int64))
    return b.op("Add", b.op("Mul", b.cast(steps, FLOAT32), step), start)
