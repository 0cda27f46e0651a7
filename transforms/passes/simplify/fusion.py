"""Folding the ops around a convolution or a normalisation into it."""

from __future__ import annotations

import numpy as np

from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.linear import Conv
from onnx2mnn.transforms.ir.rewriting import credit, rewrite, sole


def per_channel(b: Builder, const: Value, x: Value, axis: int = 1) -> Value | None:
    """`const` as a vector, if it is finite and, broadcast against `x`, varies only along `axis`."""
    if const.const is None or x.shape is None or const.rank > x.rank or not isinstance(count := x.shape[axis], int):
        return None
    sizes = (1,) * (x.rank - const.rank) + const.dims
    if const.size not in (1, count) or sizes[axis] != const.size or not np.isfinite(const.array()).all():
        return None
    return b.const(np.broadcast_to(const.array().ravel(), count), x.dtype)


def _open(conv: Value) -> bool:
    """Whether an affine map of the result can go into the weights."""
    return conv.kind == "conv" and not conv.prim.activation and _stored(conv) and sole(conv)


def _stored(conv: Value) -> bool:
    return all(x.const for x in conv.args[1:])


def _again(b: Builder, conv: Value, *operands: Value, **changes: object) -> Value:
    credit(b, conv)
    return b.apply(conv.prim.replace(**changes), *operands, *conv.args[len(operands) :])


def _scaled(b: Builder, conv: Value, factors: Value, outputs: bool) -> Value | None:
    """The weight, with each output channel or each input channel multiplied by its factor."""
    weight, prim = conv.args[1], conv.prim
    scaled: Value | None
    if factors.bounds[0] == factors.bounds[1]:
        scaled = weight * b.const(factors.array()[0], weight.dtype)
    elif outputs != prim.transposed or (prim.group, 1) == weight.dims[:2]:
        scaled = weight * b.along(factors, 0, 4)
    else:
        scaled = weight * b.along(factors, 1, 4) if prim.group == 1 else None
    return scaled if scaled is not None and scaled.const else None


@rewrite("matmul")
def one_hot_as_lookup(b: Builder, y: Value) -> Value | None:
    """A one-hot row picks a row of the table, and a row without a 1 gives zeros."""
    match y.args:
        case [Value("cast", [Value("equal", [ids, classes])]), table] if (
            table.const and classes.const and table.rank == 2
        ):
            count = table.length(0)
            plain = not (ids.is_float or y.prim.transpose_a or y.prim.transpose_b) and (table.size or 0) <= 1 << 18
            listed = plain and classes.dims[-1:] == (count,) and classes.ints() == list(range(count))
            if listed and ids.shape is not None and ids.shape == (*y.dims[:-1], 1):
                ids = b.cast(b.squeeze(ids, -1), INT64)
                rows = b.assume(b.where((ids >= 0) & (ids < count), ids, count), bounds=(0, count))
                return b.gather(b.const(np.pad(table.array(), [(0, 1), (0, 0)]), table.dtype), rows)
    return None


@rewrite("matmul")
def dense_as_convolution(b: Builder, y: Value) -> Value | None:
    """The runtime packs a convolution's weight once, and a MatMul's on every call."""
    x, weight = y.args
    if not weight.const or not weight.size or x.shape is None or any(size != 1 for size in weight.dims[:-2]):
        return None
    matrix = b.reshape(weight, b.dims(weight)[-2:])
    kernel = b.unsqueeze(matrix if y.prim.transpose_b else b.transpose(matrix, [1, 0]), 2, 3)
    if not kernel.const:
        return None
    x = b.move_axis(x, -1, -2) if y.prim.transpose_a else x
    outputs, inputs = kernel.length(0), kernel.length(1)
    rows = b.apply(Conv(), b.reshape(x, [-1, inputs, 1, 1]), kernel, b.const(np.zeros(outputs, np.float32)))
    return b.reshape(rows, [*[1] * (y.rank - x.rank), *b.dims(x)[:-1], outputs])


@rewrite("add", "mul")
def affine_after_convolution(b: Builder, y: Value) -> Value | None:
    conv, const = y.args
    if not _open(conv) or (vector := per_channel(b, const, conv)) is None:
        return None
    x, weight, bias = conv.args
    if y.kind == "add":
        return _again(b, conv, x, weight, bias + vector) if (bias + vector).const else None
    scaled = _scaled(b, conv, vector, outputs=True)
    return None if scaled is None else _again(b, conv, x, scaled, bias * vector)


@rewrite("relu", "clip")
def activation_after_convolution(b: Builder, y: Value) -> Value | None:
    (conv,) = y.args
    name = "relu" if y.kind == "relu" else "relu6"
    plain = not y.prim.slope if y.kind == "relu" else (y.prim.low, y.prim.high) == (0, 6)
    return _again(b, conv, activation=name) if plain and _open(conv) else None


@rewrite("conv")
def pad_before_convolution(b: Builder, y: Value) -> Value | None:
    match y.args[0]:
        case Value("pad", [x, pads]) as padded if padded.prim.mode == "constant" and pads.const and sole(padded):
            *outer, top, bottom, left, right = pads.ints()
            total = tuple(own + more for own, more in zip(y.prim.pads, (top, left, bottom, right)))
            reach = [(y.args[1].length(2 + axis) - 1) * y.prim.dilations[axis] for axis in (0, 1, 0, 1)]
            if not any(outer) and not y.prim.transposed and all(pad <= most for pad, most in zip(total, reach)):
                return _again(b, y, x, pads=total)
    return None


@rewrite("conv")
def scale_before_convolution(b: Builder, y: Value) -> Value | None:
    match y.args[0]:
        case Value("mul", [x, const]) as product if sole(product) and _stored(y) and x.shape == product.shape:
            vector = per_channel(b, const, x)
            scaled = None if vector is None else _scaled(b, y, vector, outputs=False)
            return None if scaled is None else _again(b, y, x, scaled)
    return None


@rewrite("conv")
def shift_before_convolution(b: Builder, y: Value) -> Value | None:
    """Only without padding, which is not shifted. A large shift stays, since the sum would then cancel."""
    match y.args:
        case [Value("add", [x, const]) as total, weight, bias] if sole(total) and _stored(y) and x.shape == total.shape:
            simple = y.prim.group == 1 and not y.prim.transposed and not any(y.prim.pads)
            vector = per_channel(b, const, x) if simple and (weight.size or 0) <= 1 << 18 else None
            if vector is not None and max(map(abs, vector.bounds)) <= 4:
                shift = np.einsum("oihw,i->o", weight.array(), vector.array())
                return _again(b, y, x, weight, b.const(bias.array() + shift, bias.dtype))
    return None


@rewrite("add", "mul")
def affine_after_normalisation(b: Builder, y: Value) -> Value | None:
    norm, const = y.args
    if norm.kind != "layernorm" or not const.const or not sole(norm) or norm.shape is None or norm.shape != y.shape:
        return None
    x, *affine = norm.args
    shape = dims.static(norm.shape[-norm.prim.count :])
    if shape is None or any(size != 1 for size in const.dims[: -len(shape)]) or np.prod(shape) > 1 << 16:
        return None
    vector = np.broadcast_to(const.array().reshape(const.const.shape[-len(shape) :]), shape).ravel()
    gamma, beta = (part.array() for part in affine) if affine else (np.ones_like(vector), np.zeros_like(vector))
    gamma, beta = (gamma * vector, beta * vector) if y.kind == "mul" else (gamma, beta + vector)
    credit(b, norm)
    return b.apply(norm.prim, x, b.const(gamma, y.dtype), b.const(beta, y.dtype)) if np.isfinite(vector).all() else None
