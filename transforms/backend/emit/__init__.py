"""Turns the finished graph into the tables of a .mnn file."""

from __future__ import annotations

from onnx2mnn.schema import metadata
from onnx2mnn.schema.enums import Source
from onnx2mnn.schema.net import Net
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.emit.graphs import GraphEmitter
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.ops import CallCounter
from onnx2mnn.version import VERSION

RUNTIME_VERSION = "3.6.1"


def emit(context: Compilation) -> None:
    """Build `context.net` from the graph, with our metadata and the model's own."""
    options, inputs, outputs = context.options, context.inputs, context.outputs
    names = [port.name for port in outputs]
    emitter = GraphEmitter(context.target)
    emitter.emit_main(context.graph, names, context.defaults)
    changed = {name: value for name, value in options._asdict().items() if value != options._field_defaults[name]}
    seeds = [op.prim.port for op in context.graph.ops if isinstance(op.prim, CallCounter)]
    defaulted = {x.name for x in context.defaults}
    optional = [port for port in inputs if port.name in defaulted]
    optional += [metadata.Port(name, dtypes.to_onnx(dtypes.INT32), [1]) for name in seeds]
    required = [port for port in inputs if port.name not in defaulted]
    block = metadata.Metadata(VERSION, changed, required, outputs, emitter.draws, context.plan.exponents)
    block = block._replace(optional=tuple(optional), seed="".join(seeds))
    context.net = Net(
        biz_code=options.biz_code or "MNN",
        extra_info=metadata.pack(block, context.properties, options.target_version or RUNTIME_VERSION),
        ops=emitter.ops,
        output_names=names,
        source=Source.ONNX,
        tensors=emitter.tensors,
        tensor_count=len(emitter.tensors),
        tensor_infos=emitter.tensor_infos,
        subgraphs=emitter.subgraphs,
    )
    context.tensors = emitter.indices
