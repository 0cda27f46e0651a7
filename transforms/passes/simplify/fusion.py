"""Folds the ops around a convolution or a normalisation into it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx2mnn.transforms.ir import Builder, Value, attribute_to, dims, has_one_use, rewrite
from onnx2mnn.transforms.ir.analysis import as_channel_vector, is_power_of_two
from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.ir.facts import last_bit_matters, may
from onnx2mnn.transforms.ir.graph import May, Need
from onnx2mnn.transforms.ir.ops import Add, Cast, Clip, Conv, Equal, Gather, LayerNorm, MatMul, Mul, Pad, Relu


def _can_fold_affine(conv: Value) -> bool:
    """Return whether `conv` is a convolution whose weights can take in an affine map of its result."""
    is_linear = isinstance(conv.prim, Conv) and not conv.prim.activation
    return is_linear and _has_constant_weights(conv) and has_one_use(conv)


def _has_constant_weights(conv: Value) -> bool:
    return all(x.const for x in conv.args[1:])


def _rebuild(b: Builder, conv: Value, *operands: Value, prim: Conv | None = None) -> Value:
    """Build the convolution again, with other first operands or with other attributes."""
    attribute_to(b, conv)
    return b.apply(prim or conv.prim, *operands, *conv.args[len(operands) :])


def _is_edge_filter(conv: Value) -> bool:
    """Return whether `conv` is an edge filter on raw data.

    Its sum cancels any offset of the data, but not once its weights are rounded.
    """
    x, weight, _ = conv.args
    if May.FED not in may(x) or May.ROUNDED in may(conv) or (weight.size or 0) > 1 << 16:
        return False
    filters = weight.array().swapaxes(0, int(conv.prim_as(Conv).transposed))
    is_hand_made = np.abs(filters).max(initial=0) <= 16
    return bool(is_hand_made and (filters.any((1, 2, 3)) & (filters.sum((1, 2, 3)) == 0)).any())


def _scale_weight(b: Builder, conv: Value, factors: Value, outputs: bool) -> Value | None:
    """Return the weight with each output or each input channel multiplied by its factor, or None if it cannot be."""
    weight, prim = conv.args[1], conv.prim_as(Conv)
    scaled: Value | None
    if _is_edge_filter(conv) and not (np.abs(np.frexp(factors.array())[0]) == 0.5).all():
        return None
    if factors.bounds[0] == factors.bounds[1]:
        scaled = weight * b.const(factors.array()[0], weight.dtype)
    elif outputs != prim.transposed or (prim.group, 1) == weight.dims[:2]:
        scaled = weight * b.along(factors, 0, 4)
    else:
        scaled = weight * b.along(factors, 1, 4) if prim.group == 1 else None
    return scaled if scaled is not None and scaled.const else None


@rewrite(MatMul)
def one_hot_as_lookup(b: Builder, y: Value) -> Value | None:
    """Replace the product of one-hot rows and a table by a gather. A row without a 1 gives zeros."""
    match y.args:
        case [Value(Cast(), [Value(Equal(), [ids, classes])]), table] if (
            table.const and classes.const and table.rank == 2
        ):
            count = table.length(0)
            prim = y.prim_as(MatMul)
            plain = not (ids.is_float or prim.transpose_a or prim.transpose_b) and (table.size or 0) <= 1 << 18
            listed = plain and classes.dims[-1:] == (count,) and classes.ints() == list(range(count))
            if listed and ids.shape is not None and ids.shape == (*y.dims[:-1], 1):
                ids = b.cast(b.squeeze(ids, -1), INT64)
                rows = b.assume(b.where((ids >= 0) & (ids < count), ids, count), bounds=(0, count))
                return b.gather(b.const(np.pad(table.array(), [(0, 1), (0, 0)]), table.dtype), rows)
    return None


@rewrite((Add, Mul))
def affine_after_convolution(b: Builder, y: Value) -> Value | None:
    conv, const = y.args
    if not _can_fold_affine(conv) or (vector := as_channel_vector(b, const, conv)) is None:
        return None
    x, weight, bias = conv.args
    exact = bias.bounds == (0, 0) if isinstance(y.prim, Add) else is_power_of_two(const.scalar)
    if not exact and last_bit_matters(y, Need.EXACT):
        return None
    if isinstance(y.prim, Add):
        return _rebuild(b, conv, x, weight, bias + vector) if (bias + vector).const else None
    scaled = _scale_weight(b, conv, vector, outputs=True)
    return None if scaled is None else _rebuild(b, conv, x, scaled, bias * vector)


@rewrite((Relu, Clip))
def activation_after_convolution(b: Builder, y: Value) -> Value | None:
    match y:
        case Value(Relu(slope=0) | Clip(low=0, high=6), [Value(Conv() as prim) as conv]) if (
            _can_fold_affine(conv) and Need.NAN not in y.needs
        ):
            return _rebuild(b, conv, prim=replace(prim, activation="relu" if isinstance(y.prim, Relu) else "relu6"))
    return None


@rewrite(Conv)
def pad_before_convolution(b: Builder, y: Value) -> Value | None:
    prim = y.prim_as(Conv)
    match y.args[0]:
        case Value(Pad(mode="constant"), [x, pads]) as padded if pads.const and has_one_use(padded):
            *outer, top, bottom, left, right = pads.ints()
            total = prim.pads[0] + top, prim.pads[1] + left, prim.pads[2] + bottom, prim.pads[3] + right
            reach = [(y.args[1].length(2 + axis) - 1) * prim.dilations[axis] for axis in (0, 1, 0, 1)]
            folded, fits = replace(prim, pads=total), all(pad <= most for pad, most in zip(total, reach))
            if not any(outer) and not prim.transposed and fits and not folded.may_see_only_padding(x, y.args[1]):
                return _rebuild(b, y, x, prim=folded)
    return None


@rewrite(Conv)
def channel_order_before_convolution(b: Builder, y: Value) -> Value | None:
    """Fold a choice among the few channels of an image into the weights. A channel that is left out gets zeros."""
    prim = y.prim_as(Conv)
    match y.args[0]:
        case Value(Gather(), [x, picks, axis]) as chosen if picks.const and axis.scalar == 1 and has_one_use(chosen):
            is_image = x.shape is not None and len(x.shape) == 4 and x.shape[1] in (3, 4) and not may(x) & May.NAN
            is_image = is_image and len({at % x.length(1) for at in picks.ints()}) == picks.size
            if is_image and _has_constant_weights(y) and prim.is_standard:
                weight = y.args[1].array()
                spread = np.zeros((len(weight), x.length(1), *weight.shape[2:]), weight.dtype)
                spread[:, picks.ints()] = weight
                return _rebuild(b, y, x, b.const(spread, y.args[1].dtype))
    return None


@rewrite(Conv)
def scale_before_convolution(b: Builder, y: Value) -> Value | None:
    match y.args[0]:
        case Value(Mul(), [x, const]) as product if (
            has_one_use(product) and _has_constant_weights(y) and x.shape == product.shape
        ):
            exact = is_power_of_two(const.scalar) or not last_bit_matters(y, Need.EXACT)
            vector = as_channel_vector(b, const, x) if exact else None
            scaled = None if vector is None else _scale_weight(b, y, vector, outputs=False)
            return None if scaled is None else _rebuild(b, y, x, scaled)
    return None


@rewrite(Conv)
def shift_before_convolution(b: Builder, y: Value) -> Value | None:
    """Fold a constant that is added to a convolution's input into its bias.

    There must be no padding, which is not shifted. A shift that is large beside the input stays, since the sum
    would then cancel.
    """
    match y.args:
        case [Value(Add(), [x, const]) as total, weight, bias] if (
            has_one_use(total) and _has_constant_weights(y) and x.shape == total.shape
        ):
            prim = y.prim_as(Conv)
            simple = prim.is_standard and not (any(prim.pads) or last_bit_matters(y, Need.EXACT))
            vector = as_channel_vector(b, const, x) if simple and (weight.size or 0) <= 1 << 18 else None
            if vector is not None and max(map(abs, vector.bounds)) <= (255 if x.bounds == (0, 255) else 4):
                shift = np.einsum("oihw,i->o", weight.array(), vector.array())
                return _rebuild(b, y, x, weight, b.const(bias.array() + shift, bias.dtype))
    return None


@rewrite((Add, Mul))
def affine_after_normalisation(b: Builder, y: Value) -> Value | None:
    norm, const = y.args
    if not (isinstance(norm.prim, LayerNorm) and const.const and has_one_use(norm)):
        return None
    if norm.shape is None or norm.shape != y.shape:
        return None
    x, *affine = norm.args
    shape = dims.static(norm.shape[-norm.prim.count :])
    if shape is None or any(size != 1 for size in const.dims[: -len(shape)]) or np.prod(shape) > 1 << 16:
        return None
    vector = np.broadcast_to(const.array().reshape(const.const.shape[-len(shape) :]), shape).ravel()
    gamma, beta = (part.array() for part in affine) if affine else (np.ones_like(vector), np.zeros_like(vector))
    gamma, beta = (gamma * vector, beta * vector) if isinstance(y.prim, Mul) else (gamma, beta + vector)
    attribute_to(b, norm)
    return b.apply(norm.prim, x, b.const(gamma, y.dtype), b.const(beta, y.dtype)) if np.isfinite(vector).all() else None
