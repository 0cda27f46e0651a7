"""From the finished graph to the tables of a .mnn file."""

from __future__ import annotations

from collections.abc import Mapping

from onnx2mnn.schema import metadata
from onnx2mnn.schema.enums import Source
from onnx2mnn.schema.net import Net
from onnx2mnn.transforms.backend.emit.graphs import GraphEmitter
from onnx2mnn.transforms.backend.half.pins import Tensors
from onnx2mnn.transforms.backend.half.rescaling import Scaling
from onnx2mnn.transforms.backend.half.subgraphs import guard_subgraphs
from onnx2mnn.transforms.backend.target import Target
from onnx2mnn.transforms.ir import Context, dtypes
from onnx2mnn.transforms.ir.ops import CallCounter
from onnx2mnn.version import VERSION

RUNTIME_VERSION = "3.6.1"


def emit(
    context: Context, inputs: list[metadata.Port], outputs: list[metadata.Port], properties: Mapping[str, str]
) -> Net:
    """`properties` are the model's own metadata, which the file keeps."""
    options, names = context.options, [port.name for port in outputs]
    emitter = GraphEmitter(context.shared(Target))
    emitter.main(context.graph, names, context.defaults)
    changed = {name: value for name, value in options._asdict().items() if value != options._field_defaults[name]}
    seeds = [op.prim.port for op in context.graph.ops if isinstance(op.prim, CallCounter)]
    defaulted = {x.name for x in context.defaults}
    optional = [port for port in inputs if port.name in defaulted]
    optional += [metadata.Port(name, dtypes.to_onnx(dtypes.INT32), [1]) for name in seeds]
    required = [port for port in inputs if port.name not in defaulted]
    block = metadata.Metadata(VERSION, changed, required, outputs, emitter.draws, context.shared(Scaling).exponents)
    block = block._replace(optional=tuple(optional), seed="".join(seeds))
    net = Net(
        biz_code=options.biz_code or "MNN",
        extra_info=metadata.pack(block, properties, options.target_version or RUNTIME_VERSION),
        ops=emitter.ops,
        output_names=names,
        source=Source.ONNX,
        tensors=emitter.tensors,
        tensor_count=len(emitter.tensors),
        tensor_infos=emitter.tensor_infos,
        subgraphs=emitter.subgraphs,
    )
    context.state[Tensors] = Tensors(emitter.indices)
    guard_subgraphs(context, net)
    return net
