"""These kernels run Raster and the region loop, which work on strided boxes within flat tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import OpCall, Tensor, dtype_of, is_shuffled, kernel, read_ints
from onnx2mnn.runtime_ref.mnn.elementwise import apply_binary, apply_unary
from onnx2mnn.runtime_ref.mnn.faults import KernelFault, NotSimulated, check_shape, require
from onnx2mnn.runtime_ref.mnn.indexing import ACCUMULATORS
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Layout
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Attribute, Blob, Extra, Region

_TYPE_CODES = "iuf"
_REGION_INTS = 11


def _view_box(flat: Array, offset: int, strides: Sequence[int] | None, sizes: Sequence[int] | None) -> Array:
    """Return a strided view of `flat`. Strides count elements, and may be zero or negative."""
    shape = check_shape(sizes or ())
    if 0 in shape:
        return np.empty(shape, flat.dtype)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides or (), strict=True)]
    low, high = offset + sum(min(reach, 0) for reach in reaches), offset + sum(max(reach, 0) for reach in reaches)
    require(low >= 0 and high < flat.size, f"a region spans {low}..{high} of a tensor of {flat.size} values")
    return np.lib.stride_tricks.as_strided(flat[offset:], shape, [stride * flat.itemsize for stride in strides or ()])


def _read_int_list(attribute: Attribute) -> list[int]:
    return list(attribute.items.ints or ()) if attribute.items else []


@kernel("Raster")
def raster(call: OpCall, *arrays: Array) -> Tensor:
    if (info := call.node.described) and info.regions and info.blob:
        return _run_static_raster(info.blob, info.regions, arrays)
    attributes = {attribute.key: attribute for attribute in call.table(Extra).attributes}
    kind = _TYPE_CODES[attributes["code"].i] if "code" in attributes else arrays[0].dtype.kind
    width = attributes["bits"].i // 8 if "bits" in attributes else arrays[0].itemsize
    require(f"{kind}{width}" in ("f4", "i4", "i1", "u1"), "the runtime has no tensors of its output type")
    result = np.zeros(check_shape(_read_int_list(attributes["shape"])), f"{kind}{width}")
    regions = np.reshape(_read_int_list(attributes["region"]), (len(arrays), _REGION_INTS)).tolist()
    for array, region in zip(arrays, regions):
        source = _view_box(array.ravel().view(result.dtype), region[0], region[1:4], region[8:])
        _view_box(result.reshape(-1), region[4], region[5:8], region[8:])[...] = source
    return Tensor(result, Layout(attributes["format"].i) if "format" in attributes else call.inputs[0].layout)


def _run_static_raster(blob: Blob, regions: Sequence[Region], arrays: Sequence[Array]) -> Tensor:
    """Run the Raster of a static file, which has its regions in the description of the result."""
    result = np.zeros(check_shape(blob.dims or ()), dtype_of(blob.dtype))
    for array, region in zip(arrays, regions, strict=True):
        if not (region.source and region.target):
            raise KernelFault("a region has no source or no target")
        source = _view_box(array.ravel().view(result.dtype), region.source.offset, region.source.strides, region.size)
        _view_box(result.reshape(-1), region.target.offset, region.target.strides, region.size)[...] = source
    return Tensor(result, blob.layout)


def _multiply(command: params.RegionCommand, flats: dict[int, Array], moves: Sequence[int]) -> None:
    """Run a command that is a matrix product.

    Of the three sizes, the result lacks the second, and the operands the third and the first.
    """
    if len(command.views) != 3 or command.fuse >= 0:
        raise NotSimulated("a matrix product with a bias in a region loop")
    matrices = []
    for index, view, move, lacking in zip(command.indexes or (), command.views, moves, (1, 2, 0)):
        strides, sizes = (np.delete(list(x or ()), lacking).tolist() for x in (view.strides, command.size))
        matrices.append(_view_box(flats[index], view.offset + move, strides, sizes))
    matrices[0][...] = matrices[1] @ matrices[2]


def run_region_loop(call: OpCall, loop: params.RegionLoop) -> list[Tensor]:
    """Run the form of While that repeats commands on boxes, at offsets that move with each iteration."""
    require(not any(map(is_shuffled, call.inputs)), "it would read an NC4HW4 input as if it were NCHW")
    flats = {index: tensor.data.flatten() for index, tensor in zip(loop.inputs or (), call.inputs, strict=True)}
    outputs = []
    for index, info in zip(loop.outputs or (), loop.tensor_infos):
        if info.blob is None:
            raise KernelFault("an output has no shape")
        outputs.append(Tensor(np.zeros(check_shape(info.blob.dims or ()), dtype_of(info.blob.dtype)), info.blob.layout))
        flats[index] = outputs[-1].data.reshape(-1)
    if len(flats) < loop.tensor_count:
        raise NotSimulated("a region loop with temporary tensors")
    for command in loop.init_commands:
        if command.op:
            _execute(command, flats, [0] * len(command.views))
    call.session.count_iterations(max(loop.count, 0))
    for iteration in range(loop.count):
        for command in loop.commands:
            steps = zip(command.iter_indexes or (), command.steps or (), strict=True)
            moves = [step * (iteration if by < 0 else read_ints(flats[by][iteration, None])[0]) for by, step in steps]
            _execute(command, flats, moves)
    return outputs


def _execute(command: params.RegionCommand, flats: dict[int, Array], moves: Sequence[int]) -> None:
    table = command.op.main if command.op else None
    if isinstance(table, params.MatMul):
        _multiply(command, flats, moves)
        return
    target, *sources = (
        _view_box(flats[index], view.offset + move, view.strides, command.size)
        for index, view, move in zip(command.indexes or (), command.views, moves)
    )
    if isinstance(table, params.Binary):
        result = apply_binary(table.kind, *sources)
    else:
        result = apply_unary(table.kind, *sources) if isinstance(table, params.Unary) else sources[0]
    if command.fuse < 0:
        target[...] = result.view(target.dtype)
    elif command.fuse in ACCUMULATORS:
        target[...] = ACCUMULATORS[command.fuse](target, result)
