"""Converts the operators that measure a tensor or change its shape."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.ranks import check_rank
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, require, require_supported
from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.ir.ops import Expand, Reshape, Squeeze


@rule("Identity")
def identity(b: Builder, x: object) -> object:
    return x


@rule("Shape")
def shape(b: Builder, x: Value, *, start: int = 0, end: int | None) -> Value:
    if x.shape is None:
        return b.slice(b.shape(x), 0, start, end)
    return b.vector([b.dim(x, axis) for axis in range(x.rank)[start:end]])


@rule("Size")
def size(b: Builder, x: Value) -> Value:
    return b.reduce("prod", b.shape(x)) if x.shape is None else b.value(b.count(b.dims(x)))


@rule("Reshape", 5)
def reshape(b: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    if shape.size is None:
        return b.apply(Reshape(shape=None, zero_copies=not allowzero), x, shape)
    sizes = b.sizes(shape)
    require(all(isinstance(n, Value) or n >= -1 for n in sizes), f"{sizes} is not a shape")
    symbols = [b.symbol(n) for n in sizes]
    is_plain = [isinstance(n, int) or _is_a_real_size(n, x.shape) for n in symbols]
    others = [n for n, plain in zip(symbols, is_plain) if not plain]
    if all(dims.is_size(n) and dims.low(n) >= 0 and x.shape is not None for n in others):
        for axis, n in enumerate(sizes if not allowzero else ()):
            if symbols[axis] == 0 or (not is_plain[axis] and dims.low(symbols[axis]) == 0 and axis < x.rank):
                sizes[axis] = b.size(n + b.dim(x, axis) * (1 - b.least(n, 1)))
        return b.reshape(x, sizes)
    # Any other entry may be 0 or -1, so it says nothing about the result.
    known = tuple(n if dims.low(n) > 0 else dims.unknown() for n in symbols)
    return b.apply(Reshape(shape=known, zero_copies=not allowzero), x, shape)


def _is_a_real_size(size: dims.Dim, shape: Sequence[dims.Dim] | None) -> bool:
    """Return whether a computed size is never -1, and is 0 only if a tensor of this shape is empty."""
    if not dims.is_size(size) or shape is None:
        return dims.is_size(size) and dims.low(size) > 0
    if dims.low(size) > 0 or dims.exact_quotient(dims.product(shape), size) is not None:
        return True
    is_product = dims.product(dims.Expr({(atom,): 1}) for atom in dims.atoms_of(size)) == size
    return is_product and dims.find_factors(dims.product(shape)) >= dims.find_base_atoms(size)


@rule("Flatten")
def flatten(b: Builder, x: Value, *, axis: int) -> Value:
    if x.shape is None:
        return b.reshape(x, b.count_around(x, axis))
    return b.flatten(x, axis if axis == x.rank else x.axis(axis))


@rule("Squeeze")
def squeeze(b: Builder, x: Value, axes: Value | None = None) -> Value:
    if axes is None or axes.size == 0:
        if x.shape is not None and all(dim == 1 or not dims.may_equal(dim, 1) for dim in x.shape):
            return b.squeeze(x, *(axis for axis, dim in enumerate(x.shape) if dim == 1))
        return b.apply(Squeeze(axes=(), shape=None), x)
    if axes.const:
        return b.squeeze(x, *axes.ints())
    rank = x.rank - len(b.sizes(axes))
    if rank == 0:
        return b.reshape(x, [])
    kept = ~mark_axes(b, axes, x.rank)
    places = b.cumsum(b.cast(kept, INT64), 0) - 1
    chosen = b.equal(b.unsqueeze(b.iota(rank), 1), places) & kept
    return _reshape_by_entries(b, x, b.reduce("sum", b.where(chosen, b.shape(x), 0), 1))


@rule("Unsqueeze")
def unsqueeze(b: Builder, x: Value, axes: Value) -> Value:
    if axes.const:
        return b.unsqueeze(x, *axes.ints())
    new = mark_axes(b, axes, x.rank + len(b.sizes(axes)))
    places = b.where(new, 0, b.cumsum(b.cast(~new, INT64), 0))
    return _reshape_by_entries(b, x, b.gather(b.vector([1, *b.dims(x)]), places))


def mark_axes(b: Builder, axes: Value, rank: int) -> Value:
    """Return, for each of `rank` axes, whether it is among `axes`, which are known only at run time."""
    return b.reduce("max", b.equal(b.unsqueeze(b.iota(rank), 1), b.wrap(b.flatten(axes), rank)), 1)


def _reshape_by_entries(b: Builder, x: Value, shape: Value) -> Value:
    return b.reshape(x, b.sizes(b.as_count(shape)))


@rule("Transpose")
def transpose(b: Builder, x: Value, *, perm: list[int] | None) -> Value:
    if perm is None:
        return b.transpose(x, range(x.rank)[::-1])
    return b.transpose(check_rank(b, x, len(perm)), perm)


@rule("Concat", 4)
def concat(b: Builder, *inputs: Value, axis: int) -> Value:
    return b.concat(inputs, axis)


@rule("Split", 2)
def split(
    b: Builder, x: Value, split: Value | None = None, *, axis: int, num_outputs: int | None, node: NodeInfo
) -> list[Value]:
    count = node.output_count
    if split is not None and split.size != 0:
        sizes = b.sizes(b.as_count(split), count)
    else:
        require(num_outputs in (None, count), "num_outputs differs from the number of outputs")
        length = b.dim(x, axis)
        each = (length + count - 1) // count
        sizes = [each] * (count - 1) + [length - each * (count - 1)]
    require(len(sizes) == count, "there must be one size for each output")
    return b.split(x, axis, sizes)


@rule("Expand", 8)
def expand(b: Builder, x: Value, shape: Value) -> Value:
    if shape.size is None:
        return b.apply(Expand(shape=None), x, shape)
    return b.expand(x, read_sizes(b, shape))


@rule("Tile", 6)
def tile(b: Builder, x: Value, repeats: Value) -> Value:
    return b.tile(x, read_sizes(b, repeats, None if x.shape is None else x.rank))


def read_sizes(b: Builder, vector: Value, length: int | None = None) -> list[Size]:
    """Return the entries of a vector that a valid model keeps from being negative."""
    sizes = b.sizes(vector, length)
    require(all(isinstance(n, Value) or n >= 0 for n in sizes), f"{sizes} has a negative size")
    return [n if isinstance(n, int) or dims.is_size(b.symbol(n)) else b.as_count(n) for n in sizes]


@rule("DepthToSpace")
def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, h, w = b.dims(b.with_rank(x, 4))
    k, c = blocksize, c // _check_block(blocksize, mode)
    if mode == "DCR":
        blocks = b.transpose(b.reshape(x, [n, k, k, c, h, w]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = b.transpose(b.reshape(x, [n, c, k, k, h, w]), [0, 1, 4, 2, 5, 3])
    return b.reshape(blocks, [n, c, h * k, w * k])


@rule("SpaceToDepth")
def space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, h, w = b.dims(b.with_rank(x, 4))
    k, area = blocksize, _check_block(blocksize, mode)
    blocks = b.reshape(x, [n, c, h // k, k, w // k, k])
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return b.reshape(b.transpose(blocks, order), [n, c * area, h // k, w // k])


def _check_block(blocksize: int, mode: str) -> int:
    """Check the attributes of DepthToSpace or SpaceToDepth, and return the area of a block."""
    require_supported("mode", mode, ("DCR", "CRD"))
    require(blocksize > 0, "blocksize must be positive")
    return blocksize * blocksize
