"""Cuts a dense layer with a large weight into blocks of filters that stay in the processor's cache."""

from __future__ import annotations

from onnx2mnn.schema.lazy import Lazy, Sliced
from onnx2mnn.transforms.backend.compilation import compilation_of
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import Conv

_LARGEST_WHOLE = 1 << 22
"""The most weights that are left in one convolution. With fewer, blocks gain little on few rows and lose on many."""
_BLOCK = 5 << 17
"""The weights of one block. Smaller blocks gain no more, and each costs time whenever a size changes."""
_FEWEST_FILTERS = 128
"""Each block gathers its input anew, which needs this many filters to pay for it."""
_MOST_BLOCKS = 128
ALIGNMENT = 16
"""A packed tensor has up to this many channels side by side, so whole multiples are joined by plain copies."""


@guard(
    Conv,
    Quirk.slowness(
        "weights-leave-cache",
        "A convolution reads its whole weight again for every few positions, however large that is.",
        on=ON_CPU,
    ),
)
def convolve_by_blocks(b: Builder, y: Value) -> Value | None:
    """Cut a dense layer with over 16 MiB of float weights into blocks of filters, and join their results.

    It gains most on the few rows of a prompt. On images it measured no faster.
    """
    x, weight, bias = y.args
    data = weight.const
    if data is None or data.size <= _LARGEST_WHOLE or not bias.const or not is_dense(y) or _may_be_coded(b, data):
        return None
    filters = weight.length(0)
    count = min(-(-data.size // _BLOCK), filters // _FEWEST_FILTERS, _MOST_BLOCKS)
    if count < 2 or _is_tied(b, weight):
        return None
    step = -(-filters // (count * ALIGNMENT)) * ALIGNMENT
    blocks: list[Value] = []
    for start in range(0, filters, step):
        stop = min(start + step, filters)
        part = b.const(Sliced(data, 0, start, stop), weight.dtype)
        blocks += apply_guarded(b, y.prim, x, part, b.take(bias, 0, start, stop - start))
    return b.concat(blocks, 1)


def is_dense(y: Value) -> bool:
    """Return whether `y` is the result of a dense layer, which is a convolution of single pixels."""
    return isinstance(y.prim, Conv) and y.prim.is_standard and y.args[0].dims[2:] == y.args[1].dims[2:] == (1, 1)


def _may_be_coded(b: Builder, data: Lazy) -> bool:
    """Return whether the weight may be stored as integers, or with its factors apart, which a slice of it would hide.

    In low-memory mode, each block of integer weights would quantise the input again.
    """
    if compilation_of(b).plan.format_of(b.context.origin.node).code_bits or recipes.as_codes(data):
        return True
    return recipes.find_factors(data) is not None and recipes.is_narrow_in_model(data)


def _is_tied(b: Builder, weight: Value) -> bool:
    """Return whether an op uses the same numbers in another shape, as an embedding does.

    The file holds them only once.
    """
    assert weight.const
    size, key = weight.const.size, weight.const.reshape([weight.const.size]).key
    others = (x.const for x in b.context.constants.values() if x.uses and x is not weight)
    return any(data and data.size == size and data.reshape([size]).key == key for data in others)
