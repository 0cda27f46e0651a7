"""Lowers a whole ONNX model: its inputs, its outputs, and the graph between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Protocol

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

from onnx2mnn import onnx_library
from onnx2mnn.errors import Problem, RefusedError, UsageError, did_you_mean, printable
from onnx2mnn.limits import NEWEST_OPSET
from onnx2mnn.onnx_graphs import read_declared_dims
from onnx2mnn.schema.lazy import Lazy
from onnx2mnn.schema.metadata import Port
from onnx2mnn.transforms.frontend.context import LoweringContext
from onnx2mnn.transforms.frontend.defaults import find_optional_inputs
from onnx2mnn.transforms.frontend.interface import Interface
from onnx2mnn.transforms.frontend.lowering import FAILED, Bindings, Lowering
from onnx2mnn.transforms.frontend.registry import Registry
from onnx2mnn.transforms.ir import Builder, Origin, Refusal, Value, dims, dtypes
from onnx2mnn.transforms.ir.builder.scope import check_size
from onnx2mnn.transforms.ir.context import Progress
from onnx2mnn.transforms.ir.refusal import FIX_SHAPES
from onnx2mnn.transforms.options import Options

_KEEPS_DEFAULT = "an input that this file needs as a constant keeps its default, and cannot be fed"
_TENSORS_ONLY = "MNN takes and gives only tensors; export the model with tensors in its place"


class OnnxModel(Protocol):
    """Stands for an ONNX model that has been loaded and checked."""

    name: str
    proto: ModelProto

    def tensor(self, tensor: TensorProto) -> Lazy:
        """Return the contents of one of its tensors, without reading them."""


def lower_model(
    source: OnnxModel, registry: Registry, options: Options, interface: Interface, progress: Progress
) -> LoweringContext:
    """Build the graph of primitives, or raise `RefusedError` with every problem.

    If the model does not convert with its optional inputs, it is tried again with some or all of them as constants.
    """
    wanted = find_optional_inputs(source.proto) if interface.is_fed_by_an_app else set()
    floats = {item.name for item in source.proto.graph.initializer if item.data_type == TensorProto.FLOAT}
    choices = () if options.static else (wanted, wanted & floats)  # a static file cannot be cut at a tensor
    for optional in dict.fromkeys(map(frozenset, [*choices, ()])):
        context = LoweringContext(options, source.name, checks_calls=interface.is_fed_by_an_app, progress=progress)
        context.properties = {item.key: item.value for item in source.proto.metadata_props}
        for name in sorted(wanted - optional):
            context.note("inputs", _KEEPS_DEFAULT, name)
        if not (problems := _lower_graph(source, registry, context, interface, optional)):
            return context
    raise RefusedError(source.name, problems)


def _lower_graph(
    source: OnnxModel, registry: Registry, context: LoweringContext, interface: Interface, optional: Set[str]
) -> list[Problem]:
    graph, opsets = source.proto.graph, {item.domain: item.version for item in source.proto.opset_import}
    if (opset := opsets.get("", 0)) > NEWEST_OPSET:
        cause = f"the model uses opset {opset}, and the newest that this onnx2mnn has read is opset {NEWEST_OPSET}"
        return [Problem("opset", cause, "export it at an older opset, or upgrade onnx2mnn")]
    if cause := onnx_library.too_old_for(opsets):
        return [Problem("opset", cause, f"{onnx_library.UPGRADE}, or export at an older opset")]
    lowering = Lowering(context, registry, opsets, source.tensor)
    names: Bindings = {item.name: item for item in graph.initializer}
    declared = {item.name: item for item in graph.input if item.name not in names or item.name in optional}
    wanted = _choose_outputs(graph, context.options.outputs)
    context.port_names = {*(item.name for item in graph.input), *wanted}
    with Builder(context, context.graph) as b:
        bound = interface.bind_inputs(b, declared)
        for name, info in declared.items():
            try:
                default = lowering.resolve(b, names, name) if name in optional else None
                names[name] = bound[name] if name in bound else _add_input(b, info, default)
            except Refusal as refusal:
                names[name] = FAILED
                lowering.report(Refusal(refusal.reason, f"input '{name}': {refusal.cause}", refusal.remedy), Origin())
        lowering.walk(b, graph.node, names, wanted)
        for name in wanted:
            try:
                if names.get(name) is not FAILED:
                    b.graph.outputs.append(_check_output(lowering.resolve(b, names, name)))
            except Refusal as refusal:
                lowering.report(Refusal(refusal.reason, f"output '{name}': {refusal.cause}", refusal.remedy), Origin())
    described = {item.name: item for item in [*graph.input, *graph.output]}
    context.inputs = [describe_port(value.name or "", value, described) for value in b.graph.inputs]
    context.outputs = [describe_port(name, y, described) for name, y in zip(wanted, b.graph.outputs)]
    return [_adapt_remedy(problem, b.graph.inputs) for problem in lowering.problems]


def _adapt_remedy(problem: Problem, inputs: Sequence[Value]) -> Problem:
    """Replace the advice to fix the sizes, if the model's inputs have fixed sizes already."""
    if problem.remedy != FIX_SHAPES or any(dims.static(x.shape) is None for x in inputs):
        return problem
    remedy = "it follows from a tensor's values: export that tensor as a constant, or stop there with --outputs"
    return problem._replace(remedy=remedy)


def _choose_outputs(graph: GraphProto, chosen: Sequence[str] | None) -> list[str]:
    if chosen is None:
        return [item.name for item in graph.output]
    known = {name for node in graph.node for name in node.output} | {item.name for item in graph.input}
    known.update(item.name for item in graph.initializer)
    for name in chosen:
        if not name or name not in known:
            raise UsageError(printable(f"the model has no value named '{name}'{did_you_mean(name, known)}"))
    return list(dict.fromkeys(chosen))


def _add_input(b: Builder, info: ValueInfoProto, default: Value | None) -> Value:
    if not info.type.HasField("tensor_type"):
        kind = (info.type.WhichOneof("value") or "unknown").removesuffix("_type")
        raise Refusal("input-type", f"its type is {kind}", _TENSORS_ONLY)
    sizes = read_declared_dims(info)
    shape = None if sizes is None else tuple(size if isinstance(size, int) else dims.unknown() for size in sizes)
    dtype = dtypes.from_onnx(info.type.tensor_type.elem_type)
    value = b.input(dtype, shape, dtypes.interface_limits(dtype))
    value.name = info.name
    if default is not None:
        default.name = None if default.name == info.name else default.name
        b.context.defaults[value] = default
    check_size(value)
    return value


def _check_output(item: object) -> Value:
    if not isinstance(item, Value):
        raise Refusal("input-type", "it is a sequence or an optional", _TENSORS_ONLY)
    return item


def describe_port(name: str, value: Value, described: Mapping[str, ValueInfoProto] = {}) -> Port:
    """Describe an input or output, with the names that the model's declarations give its dynamic sizes."""
    shape: list[int | str | None] | None = None
    if value.shape is not None:
        labels = read_declared_dims(described[name]) if name in described else None
        labels = labels if labels and len(labels) == value.rank else [None] * value.rank
        shape = [
            dim if isinstance(dim, int) else label if isinstance(label, str) else None
            for dim, label in zip(value.shape, labels)
        ]
    return Port(name, dtypes.to_onnx(value.dtype), shape)
