"""Finds the ops of a file that a GPU backend has no kernel for, and so leaves to the CPU.

The table covers the ops that we write. It is read from the creators in `source/backend/{opencl,metal,vulkan}` of MNN
3.6.1, and for OpenCL and Vulkan it is checked against the ops that they really declined.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.net import Blob, Net, Op, state_tensors
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.target import GPUS, Backend

CL_BUFFERS, CL_IMAGES, METAL, VK_BUFFERS, VK_IMAGES = BACKENDS = tuple(each for each in Backend if each in GPUS)
_OPENCL, _VULKAN = (CL_BUFFERS, CL_IMAGES), (VK_BUFFERS, VK_IMAGES)
_NOWHERE = """Where NonMaxSuppressionV2 RandomNormal RandomUniform RNNSequenceGRU ConvInt8 FloatToInt8 Int8ToFloat
    LEFT_SHIFT RIGHT_SHIFT MatrixBandPart TopKV2"""
_NOT_ON_VULKAN_IMAGES = """Cast Select ELU LayerNorm Range GREATER GREATER_EQUAL LESS LESS_EQUAL EQUAL NOT_EQUAL
    FLOORDIV FLOORMOD MOD"""
_LACKING: dict[str, Sequence[Backend]] = {
    **dict.fromkeys(_NOWHERE.split(), BACKENDS),
    **dict.fromkeys(_NOT_ON_VULKAN_IMAGES.split(), (VK_IMAGES,)),
    **dict.fromkeys(["BITWISE_AND", "BITWISE_OR", "BITWISE_XOR"], (*_OPENCL, *_VULKAN)),
    **dict.fromkeys(["ASIN", "ACOS"], _OPENCL),
    **dict.fromkeys(["CumSum", "ScatterNd"], _VULKAN),
    "GatherV2": (VK_IMAGES,),
    "ERF": (METAL, *_VULKAN),
    "ROIAlign": (*_OPENCL, *_VULKAN),
    "DeconvolutionDepthwise": (CL_BUFFERS,),
}
_WITH_COMPUTED_WEIGHTS = {"Convolution": (CL_IMAGES, METAL, VK_IMAGES), "ConvolutionDepthwise": (CL_BUFFERS,)}
_BYTES = DataType.INT8, DataType.UINT8


def find_fallbacks(net: Net) -> Iterator[tuple[Op, str, Sequence[Backend]]]:
    """Yield each op that falls back to the CPU, with a name for its kind and the backends that lack it."""
    for ops in net.ops, *(graph.ops for graph in net.subgraphs):
        producers = {index: op for op in ops for index in op.outputs or ()}
        for op in _find_varying_ops(ops):
            kind, lacking = _find_lacking_backends(op, producers)
            if lacking:
                yield op, kind, lacking


def note_fallbacks(context: Compilation) -> None:
    """Tell the user which ops fall back to the CPU, in one note for each set of backends, the largest first."""
    found: dict[Sequence[Backend], list[tuple[str, str]]] = {}
    for op, kind, lacking in find_fallbacks(context.net) if context.target.backends & GPUS else ():
        found.setdefault(lacking, []).append((kind, op.name))
    for lacking in sorted(found, key=len, reverse=True):
        kinds = ", ".join(sorted({kind for kind, _ in found[lacking]}))
        where = "every GPU backend" if lacking == BACKENDS else ", ".join(backend.value for backend in lacking)
        for _, node in found[lacking]:
            context.note("gpu", f"on {where}, these ops fall back to the CPU: {kinds}", node)


def _find_varying_ops(ops: Sequence[Op]) -> Iterator[Op]:
    """Yield the ops that run on every call. The CPU computes beforehand what follows from constants and shapes."""
    varying = state_tensors(ops)
    for op in ops:
        is_source = op.type in ("Input", "RandomNormal", "RandomUniform")
        if is_source or (op.type != "Shape" and not varying.isdisjoint(op.inputs or ())):
            varying.update(op.outputs or ())
            yield op


def _find_lacking_backends(op: Op, producers: dict[int, Op]) -> tuple[str, Sequence[Backend]]:
    """Return a name for the op's kind, and the backends that have no kernel for it."""
    table, inputs = op.main, op.inputs or ()
    kind = table.kind.name if isinstance(table, params.Binary | params.Unary) and op.type != "ScatterNd" else op.type
    lacking = _LACKING.get(kind, ())
    if inputs and _gives_bytes(producers[inputs[0]], producers):
        return f"{kind} of bytes", (*_OPENCL, *_VULKAN) if kind == "Cast" else _OPENCL
    if isinstance(table, params.Cast) and table.target in _BYTES:
        return "Cast to bytes", _VULKAN
    if isinstance(table, params.Binary | params.Unary | params.Reduction) and table.dtype == DataType.INT32:
        return (kind, lacking) if lacking else ("integer arithmetic", (VK_IMAGES,))
    if isinstance(table, params.Conv) and len(inputs) > 1:
        return f"{kind} with computed weights", _WITH_COMPUTED_WEIGHTS.get(kind, ())
    if kind == "Convolution" and isinstance(table, params.Conv) and table.geometry and table.geometry.group > 1:
        return "Convolution in groups", (CL_BUFFERS, METAL)
    return kind, lacking


def _gives_bytes(op: Op, producers: dict[int, Op]) -> bool:
    """Return whether the op's result is bytes, as only an input, a constant, or rows of one of those can be."""
    while op.type == "GatherV2" and op.inputs:
        op = producers[op.inputs[0]]
    return isinstance(op.main, params.Input | Blob) and op.main.dtype in _BYTES
