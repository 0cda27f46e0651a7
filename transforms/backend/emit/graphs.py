"""Turning graphs of primitives into lists of MNN ops over numbered tensors."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.schema import net, params
from onnx2mnn.schema.enums import DataType, Layout
from onnx2mnn.schema.metadata import Draw
from onnx2mnn.schema.table import Table
from onnx2mnn.transforms.backend.emit.constants import blob_of
from onnx2mnn.transforms.ir import dims, dtypes
from onnx2mnn.transforms.ir.graph import Graph, Op, Value
from onnx2mnn.transforms.ir.ops.control import If, Loop
from onnx2mnn.transforms.ir.ops.draws import Drawn
from onnx2mnn.transforms.ir.ops.elementwise import runtime_type
from onnx2mnn.transforms.ir.ops.quantized import Int8Result

_BYTE_TYPES = {dtypes.INT8: DataType.INT8, dtypes.UINT8: DataType.UINT8}


class GraphEmitter:
    """Inside a graph every tensor is float32 or int32. Bytes appear only in inputs, outputs and large constants."""

    def __init__(self, name: str = "", outer: GraphEmitter | None = None, old_runtime: bool = False) -> None:
        self.name = name
        self.old_runtime: bool = outer.old_runtime if outer else old_runtime
        self.subgraphs: list[net.Subgraph] = outer.subgraphs if outer else []
        self.draws: list[Draw] = outer.draws if outer else []
        self.ops: list[net.Op] = []
        self.tensors: list[str] = []
        self.tensor_infos: list[net.TensorInfo] = []
        self.index: dict[Value, int] = {}
        self._bytes: dict[Value, int] = {}
        self._taken: set[str] = set()
        self._ports: dict[Value, str] = {}

    def main(self, graph: Graph, output_names: Sequence[str]) -> None:
        inputs = [value.name or "" for value in graph.inputs]
        self._taken.update(inputs, output_names)
        for value, name in zip(graph.outputs, output_names):
            if value.dtype not in _BYTE_TYPES:
                self._ports.setdefault(_stored(value), name)
        for value, name in zip(graph.inputs, inputs):
            self._input(value, name, _BYTE_TYPES.get(value.dtype))
        self._body(graph)
        written = set(self.tensors)
        for value, name in zip(graph.outputs, output_names):
            if name not in written:
                written.add(name)
                narrow = _BYTE_TYPES.get(value.dtype)
                op_type, table = ("Cast", params.Cast(target=narrow)) if narrow else ("Identity", None)
                self._add(op_type, table, [self._wide(value)], [name], value.op.origin.node if value.op else "")

    def _subgraph(self, graph: Graph, captures: Sequence[Value], returns_captures: bool) -> net.Subgraph:
        inner = GraphEmitter(f"g{len(self.subgraphs)}.{len(self.ops)}{self.name}", self)
        inputs = [inner._input(value, inner._name(None)) for value in [*graph.inputs, *captures]]
        inner.index.update({_stored(value): inner.index[value] for value in captures})
        if returns_captures and _may_return(graph, graph.inputs[0]):
            # The runtime overwrites the iteration's tensor in place, so only a copy may leave the body.
            (inner.index[graph.inputs[0]],) = inner._add("Identity", None, inputs[:1], [inner._name(None)])
        inner._body(graph)
        outputs = [inner._wide(value) for value in graph.outputs]
        if self.old_runtime:  # it loses a subgraph's output that another op also reads
            outputs = [inner._add("Identity", None, [index], [inner._name(None)])[0] for index in outputs]
        if returns_captures:
            carried = len(graph.inputs) - 1
            outputs[carried:carried] = inputs[len(graph.inputs) :]
        table = net.Subgraph(name=inner.name, inputs=inputs, outputs=outputs, tensors=inner.tensors, ops=inner.ops)
        self.subgraphs.append(table)
        return table

    def _input(self, value: Value, name: str, narrow: DataType | None = None) -> int:
        sizes = [size if isinstance(size, int) else -1 for size in value.shape or ()]
        table = params.Input(dims=sizes, dtype=narrow or runtime_type(value.dtype), layout=Layout.NCHW)
        (index,) = self._add("Input", table, [], [name], name)
        (self._bytes if narrow else self.index)[value] = index
        return index

    def _body(self, graph: Graph) -> None:
        for op in graph.ops:
            if isinstance(op.prim, If):
                self._if(op, op.prim)
            elif isinstance(op.prim, Loop):
                self._loop(op, op.prim)
            elif _stored(op.outputs[0]) is op.outputs[0]:
                self._op(op)
            elif _stored(op.outputs[0]).name is None:
                self._rename(op.outputs[0])

    def _rename(self, alias: Value) -> None:
        """An unnamed tensor takes the name of a value that is only another view of it."""
        source = _stored(alias)
        index = self.index.get(source)
        if index is None or source.kind in ("input", "drawn") or source in self._ports or self.name:
            return
        if alias.name and alias.name not in self._taken and self.tensors[index].startswith("~"):
            self.tensors[index] = self._name(alias.name)

    def _op(self, op: Op) -> None:
        op_type, table, operands = op.prim.emit(op)
        operands = op.inputs if operands is None else operands
        narrow = self._narrow(operands[0]) if op.prim.reads_bytes else None
        inputs = [narrow if i == 0 and narrow is not None else self._wide(x) for i, x in enumerate(operands)]
        if narrow is not None and op.prim.moves:
            (self._bytes[op.outputs[0]],) = self._add(op_type, table, inputs, [self._name(None)], op.origin.node)
            return
        if op_type in ("Squeeze", "Unsqueeze") and _may_shrink_to_one(operands[0]):
            inputs = self._viewed(operands[0], inputs[0], op.origin.node)
        outputs = self._results(op, op_type, table, inputs, op.outputs)
        if isinstance(op.prim, Int8Result):
            self.tensor_infos.append(net.TensorInfo(index=outputs[0], quant=op.prim.grid.info))
        if isinstance(prim := op.prim, Drawn):
            tensor = self.tensors[outputs[0]]
            self.draws.append(Draw(tensor, self.name, op.origin.node, prim.output, prim.distribution, prim.a, prim.b))

    def _viewed(self, value: Value, index: int, node: str) -> list[int]:
        """The tensor, reshaped to its own shape, which the runtime merges into the next copy.

        When sizes change, a Squeeze or an Unsqueeze of a stored tensor keeps its old strides, and a copy that reads it
        then loses the element if only one is left. That of a view is worked out anew.
        """
        sizes = self._add("Shape", None, [index], [self._name(None)], node) if value.shape is None else []
        table = params.Reshape(dims=None if sizes else [0] * value.rank, layout=Layout.NCHW)
        return self._add("Reshape", table, [index, *sizes], [self._name(None)], node)

    def _if(self, op: Op, prim: If) -> None:
        aliases: dict[Value, list[str]] = {}
        names = []
        for graph in prim.graphs:
            captures = graph.captures()
            table = self._subgraph(graph, captures, False)
            names.append(table.name)
            for value, index in zip(captures, table.inputs or ()):
                aliases.setdefault(value, []).append(table.tensors[index])
        lists = [params.Names(names=group) for group in [[], *aliases.values()]]
        main = params.If(then_graph=names[0], else_graph=names[1], input_aliases=lists)
        self._results(op, "If", main, [self._wide(value) for value in [*op.inputs, *aliases]], op.outputs)

    def _loop(self, op: Op, prim: Loop) -> None:
        """A captured value is one more carried value, which the body returns unchanged."""
        captures, carried = prim.body.captures(), len(op.inputs) - 2
        main = params.While(body_graph=self._subgraph(prim.body, captures, True).name)
        outputs = [*op.outputs[:carried], *(Value(x.dtype, x.shape) for x in captures), *op.outputs[carried:]]
        self._results(op, "While", main, [self._wide(value) for value in [*op.inputs, *captures]], outputs)

    def _results(
        self, op: Op, op_type: str, table: Table | None, inputs: list[int], values: Sequence[Value]
    ) -> list[int]:
        outputs = self._add(op_type, table, inputs, [self._name_of(value) for value in values], op.origin.node)
        self.index.update(zip(values, outputs))
        return outputs

    def _narrow(self, value: Value) -> int | None:
        value = _stored(value)
        if value.const and value not in self.index and value not in self._bytes:
            blob = blob_of(value.const)
            narrow = blob.dtype in _BYTE_TYPES.values()
            (index,) = self._add("Const", blob, [], [self._name(None) if narrow else self._name_of(value)])
            (self._bytes if narrow else self.index)[value] = index
        return self._bytes.get(value)

    def _wide(self, value: Value) -> int:
        """The tensor that holds `value` as float32 or int32. Constants and casts from bytes are added on first use."""
        if value in self.index:
            return self.index[value]
        value = _stored(value)
        narrow = self._narrow(value)
        if value not in self.index:
            assert narrow is not None
            table, node = params.Cast(target=DataType.INT32), value.op.origin.node if value.op else ""
            (self.index[value],) = self._add("Cast", table, [narrow], [self._name_of(value)], node)
        return self.index[value]

    def _name_of(self, value: Value) -> str:
        return self._ports.get(value) or self._name(value.name)

    def _name(self, wanted: str | None) -> str:
        """`wanted` if it is free. A made-up name is unique in the file, as an If's aliases need."""
        name = wanted or f"~{len(self.tensors)}{self.name}"
        while name in self._taken:
            name = f"~{len(self.tensors)}{self.name}" if name == wanted else name + "~"
        self._taken.add(name)
        return name

    def _add(self, op_type: str, table: Table | None, inputs: list[int], names: list[str], node: str = "") -> list[int]:
        outputs = list(range(len(self.tensors), len(self.tensors) + len(names)))
        self.tensors += names
        op = net.Op(type=op_type, main=table, inputs=inputs, outputs=outputs, name=node, default_layout=Layout.NCHW)
        self.ops.append(op)
        return outputs


def _may_shrink_to_one(value: Value) -> bool:
    return value.size is None and all(dims.low(size) <= 1 for size in value.shape or ())


def _may_return(graph: Graph, value: Value) -> bool:
    """Whether an output may be the very tensor of `value`. A subgraph passes on what it is given without a copy."""
    return value in map(_stored, graph.outputs) or any(op.prim.graphs for op in graph.ops)


def _stored(value: Value) -> Value:
    """The value whose tensor holds `value`: assumptions, and casts that leave the bits alone, have no op."""
    while value.kind == "assume" or (value.kind == "cast" and value.is_float == value.args[0].is_float):
        value = value.args[0]
    return value
