"""Turns graphs of primitives into lists of MNN ops over numbered tensors."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from onnx2mnn.schema import net, params
from onnx2mnn.schema.enums import DataType, Layout
from onnx2mnn.schema.lazy import Held
from onnx2mnn.schema.metadata import Draw
from onnx2mnn.schema.table import Table, changed
from onnx2mnn.transforms.backend.emit.constants import make_blob
from onnx2mnn.transforms.backend.emit.ops import add_cpu_copy, make_binary_table, runtime_type, translate_op
from onnx2mnn.transforms.backend.quirk import ARM_FP16, BEFORE_3_6, OPENCL, Quirk
from onnx2mnn.transforms.ir import Graph, Op, Value, dims, dtypes, ops
from onnx2mnn.transforms.ir.primitive import Input
from onnx2mnn.transforms.target import Target

_BYTE_TYPES = {dtypes.INT8: DataType.INT8, dtypes.UINT8: DataType.UINT8}

_STALE_STRIDES = Quirk(
    "squeeze-stale-strides",
    "When sizes change, a `Squeeze` or `Unsqueeze` keeps its old strides, and a copy of it loses a lone element.",
    shown_by="(float[N] x) => (y) <int64[1] a = {0}> { u = Unsqueeze(x, a) y = Concat<axis=0>(u, u) }",
    at=[{"N": 3}, {"N": 1}, {"N": 5}, {"N": 1}, {"N": 2}, {"N": 1}],
    way_round="Reshape its operand to its own shape first.",
)
_ITERATION_OVERWRITTEN = Quirk(
    "loop-overwrites-iteration",
    "`While` overwrites the iteration's number in place, and a GPU or a half-precision op keeps seeing 0.",
    shown_by="""(int64 n) => (y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool g, int64 r) { g = Identity(c) r = Identity(i) }> }""",
    at=[{"n": 3}],
    way_round="Read it through a shift by 0, which only the CPU has.",
)
_ROWS_REPEAT = Quirk(
    "half-scan-repeats",
    "If the rows that a `While` stacks lie in half precision, they all equal the first.",
    shown_by="""(int64 n, float[2] x) => (y) { last, y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v) =>
        (bool g, float[2] next, float[2] row) { g = Identity(c) next = Add(v, v) row = Neg(v) }> }""",
    at=[{"n": 3}],
    on=ARM_FP16,
    way_round="Return each through a `Cast`, for every target.",
    always_guarded=True,
)
_REPEATED_OUTPUT = Quirk(
    "subgraph-repeats-output",
    "A subgraph crashes if it returns one tensor twice.",
    shown_by="""(bool c, float[2] x) => (y, z) { y, z = If(c) <then_branch = t () => (p, q) { p = Neg(x) q = Abs(x) },
        else_branch = e () => (r, s) { r = Abs(x) s = Identity(r) }> }""",
    on=BEFORE_3_6,
    way_round="Return copies.",
)
_EMPTY_CONSTANT = Quirk(
    "gpu-empty-constant",
    "Loading a file crashes if it holds an empty constant.",
    shown_by="""(int64 n, float[2] x) => (y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool go, float[2] row) { go = Identity(c) row = Neg(x) }> }""",
    at=[{"n": 2}, {"n": 0}],
    on=OPENCL,
    way_round="Broadcast a scalar to that shape, for every target.",
    always_guarded=True,
)
_NO_BYTES = Quirk.missing_on_gpus(
    "gpu-no-bytes",
    "OpenCL has no op on a tensor of bytes.",
    way_round="Widen a table of bytes when the file is loaded, and not each row as it is gathered.",
)


class GraphEmitter:
    """Writes the ops and tensors of one graph.

    Inside a graph every tensor is float32 or int32. Bytes appear only in inputs, outputs and large constants.
    """

    def __init__(self, target: Target, name: str = "", outer: GraphEmitter | None = None) -> None:
        self.target, self.name = target, name
        self.subgraphs: list[net.Subgraph] = outer.subgraphs if outer else []
        self.draws: list[Draw] = outer.draws if outer else []
        self.ops: list[net.Op] = []
        self.tensors: list[str] = []
        self.tensor_infos: list[net.TensorInfo] = []
        self.index: dict[Value, int] = {}
        self.indices: dict[str, dict[Value, int]] = outer.indices if outer else {name: self.index}
        """`index`, for each graph of the model by its name."""
        self._bytes: dict[Value, int] = {}
        self._taken: set[str] = set()
        self._ports: dict[Value, str] = {}

    def emit_main(self, graph: Graph, output_names: Sequence[str], defaults: Mapping[Value, Value]) -> None:
        """Emit the model's main graph.

        An optional input is a copy of its default, since the Module API lets an app feed any tensor by its name.
        """
        inputs = [value.name or "" for value in graph.inputs]
        counters = [op.prim.port for op in graph.ops if isinstance(op.prim, ops.CallCounter)]
        self._taken.update(inputs, output_names, counters)
        for value, name in zip(graph.outputs, output_names):
            if value.dtype not in _BYTE_TYPES:
                self._ports.setdefault(_find_stored_value(value), name)
        for value, name in zip(graph.inputs, inputs):
            if value in defaults:
                (self.index[value],) = self._add("Identity", None, [self._find_tensor(defaults[value])], [name], name)
            else:
                self._emit_input(value, name, _BYTE_TYPES.get(value.dtype))
        self._emit_ops(graph)
        written = set(self.tensors)
        for value, name in zip(graph.outputs, output_names):
            if name not in written:
                written.add(name)
                narrow = _BYTE_TYPES.get(value.dtype)
                op_type, table = ("Cast", params.Cast(target=narrow)) if narrow else ("Identity", None)
                self._add(op_type, table, [self._find_tensor(value)], [name], _node_of(value))

    def _emit_subgraph(self, graph: Graph, captures: Sequence[Value], returns_captures: bool) -> net.Subgraph:
        """Emit a branch or, if it `returns_captures`, the body of a loop. Captured values become further inputs."""
        inner = GraphEmitter(self.target, f"g{len(self.subgraphs)}.{len(self.ops)}{self.name}", self)
        inputs = [inner._emit_input(value, inner._claim_name(None)) for value in [*graph.inputs, *captures]]
        inner.index.update({_find_stored_value(value): inner.index[value] for value in captures})
        if returns_captures and _is_used(graph, graph.inputs[0]) and _ITERATION_OVERWRITTEN.is_guarded_for(self.target):
            inner.index[graph.inputs[0]] = inner._emit_cpu_copy(inputs[0], graph.inputs[0])
        inner._emit_ops(graph)
        outputs = [inner._find_tensor(value) for value in graph.outputs]
        if _REPEATED_OUTPUT.is_guarded_for(self.target):
            outputs = [inner._add_unnamed("Identity", None, [index]) for index in outputs]
        if returns_captures:
            carried = len(graph.inputs) - 1
            for at, row in enumerate(graph.outputs[carried:], carried):
                if row.is_float and not isinstance(row.prim, ops.OnCpu) and _ROWS_REPEAT.is_guarded_for(self.target):
                    outputs[at] = inner._emit_copy(outputs[at], row)
            outputs[carried:carried] = inputs[len(graph.inputs) :]
        table = net.Subgraph(name=inner.name, inputs=inputs, outputs=outputs, tensors=inner.tensors, ops=inner.ops)
        self.subgraphs.append(table)
        self.indices[inner.name] = inner.index
        return table

    def _emit_copy(self, index: int, value: Value) -> int:
        """Emit a copy of a tensor that the float32 backend makes and stores, and return its index."""
        return self._add_unnamed("Cast", params.Cast(target=runtime_type(value.dtype)), [index], _node_of(value))

    def _emit_cpu_copy(self, index: int, value: Value) -> int:
        """Emit a copy of a tensor by an op that no GPU backend has, and return its index."""
        return add_cpu_copy(functools.partial(self._add_unnamed, node=_node_of(value)), index, value.is_float)

    def _emit_input(self, value: Value, name: str, narrow: DataType | None = None) -> int:
        sizes = [size if isinstance(size, int) else -1 for size in value.shape or ()]
        table = params.Input(dims=sizes, dtype=narrow or runtime_type(value.dtype), layout=Layout.NCHW)
        (index,) = self._add("Input", table, [], [name], name)
        (self._bytes if narrow else self.index)[value] = index
        return index

    def _emit_ops(self, graph: Graph) -> None:
        for op in graph.ops:
            if isinstance(op.prim, ops.If):
                self._emit_if(op, op.prim)
            elif isinstance(op.prim, ops.Loop):
                self._emit_loop(op, op.prim)
            elif isinstance(op.prim, ops.CallCounter):
                self._emit_call_counter(op, op.prim)
            elif isinstance(op.prim, ops.OnCpu):
                self.index[op.outputs[0]] = self._emit_cpu_copy(self._find_tensor(op.inputs[0]), op.outputs[0])
            elif _find_stored_value(op.outputs[0]) is op.outputs[0]:
                self._emit_op(op)
            elif _find_stored_value(op.outputs[0]).name is None:
                self._name_after_alias(op.outputs[0])

    def _emit_call_counter(self, op: Op, prim: ops.CallCounter) -> None:
        """Emit a counter of calls, as a constant that an op writes and that so keeps its value from call to call.

        The step is the constant's own shape, since the loader leaves the operand of a `Shape` on the float32 backend.
        """
        node, add = op.origin.node, make_binary_table(ops.Add, dtypes.INT32)
        blob = make_blob(Held(np.zeros(1, np.int32)))
        state, zero = (self._add_unnamed("Const", blob, []) for _ in range(2))
        step = self._add_unnamed("Shape", None, [state], node)
        (self.index[op.outputs[0]],) = count = self._add("BinaryOp", add, [state, step], [prim.port], node)
        self.ops.append(changed(self.ops[-1], inputs=[*count, zero], outputs=[state]))

    def _name_after_alias(self, alias: Value) -> None:
        """Give an unnamed tensor the name of a value that is only another view of it."""
        source = _find_stored_value(alias)
        index = self.index.get(source)
        if index is None or isinstance(source.prim, Input | ops.RandomDraw) or source in self._ports or self.name:
            return
        if alias.name and alias.name not in self._taken and self.tensors[index].startswith("~"):
            self.tensors[index] = self._claim_name(alias.name)

    def _emit_op(self, op: Op) -> None:
        op_type, table, operands = translate_op(op, self.target)
        operands = op.inputs if operands is None else operands
        gathers_bytes = isinstance(op.prim, ops.Gather) and not _NO_BYTES.is_guarded_for(self.target)
        narrow = self._find_bytes(operands[0]) if gathers_bytes or isinstance(op.prim, ops.Cast) else None
        inputs = [narrow if i == 0 and narrow is not None else self._find_tensor(x) for i, x in enumerate(operands)]
        if narrow is not None and op.prim.moves:
            self._bytes[op.outputs[0]] = self._add_unnamed(op_type, table, inputs, op.origin.node)
            return
        may_be_stale = isinstance(op.prim, ops.Squeeze | ops.Unsqueeze) and _may_shrink_to_one(operands[0])
        if may_be_stale and _STALE_STRIDES.is_guarded_for(self.target):
            inputs = [self._reshape_to_itself(operands[0], inputs[0], op.origin.node)]
        self._define(op, op_type, table, inputs, op.outputs)
        if isinstance(op.prim, ops.RowNorm):  # only this field makes the runtime read it as packed
            self.ops[-1].default_layout = Layout.NC4HW4
        if isinstance(op.prim, ops.Int8Result):
            scale, zero, low, high = op.prim.grid
            info = net.QuantInfo(scale=scale, zero=zero, min=low, max=high, dtype=DataType.INT8)
            self.tensor_infos.append(net.TensorInfo(index=self.index[op.outputs[0]], quant=info))
        if isinstance(prim := op.prim, ops.RandomDraw):
            tensor = self.tensors[self.index[op.outputs[0]]]
            self.draws.append(Draw(tensor, self.name, op.origin.node, prim.output, prim.distribution, prim.a, prim.b))

    def _reshape_to_itself(self, value: Value, index: int, node: str) -> int:
        """Reshape a tensor to its own shape. The runtime merges that into the next copy."""
        sizes = [self._add_unnamed("Shape", None, [index], node)] if value.shape is None else []
        table = params.Reshape(dims=None if sizes else [0] * value.rank, layout=Layout.NCHW)
        return self._add_unnamed("Reshape", table, [index, *sizes], node)

    def _emit_if(self, op: Op, prim: ops.If) -> None:
        aliases: dict[Value, list[str]] = {}
        names = []
        for graph in prim.graphs:
            captures = graph.captures()
            table = self._emit_subgraph(graph, captures, False)
            names.append(table.name)
            for value, index in zip(captures, table.inputs or ()):
                aliases.setdefault(value, []).append(table.tensors[index])
        lists = [params.Names(names=group) for group in [[], *aliases.values()]]
        main = params.If(then_graph=names[0], else_graph=names[1], input_aliases=lists)
        self._define(op, "If", main, [self._find_tensor(value) for value in [*op.inputs, *aliases]], op.outputs)

    def _emit_loop(self, op: Op, prim: ops.Loop) -> None:
        """Emit a `While`. Each captured value is one more carried value, which the body returns unchanged."""
        captures, carried = prim.body.captures(), len(op.inputs) - 2
        main = params.While(body_graph=self._emit_subgraph(prim.body, captures, True).name)
        outputs = [*op.outputs[:carried], *(Value(x.dtype, x.shape) for x in captures), *op.outputs[carried:]]
        self._define(op, "While", main, [self._find_tensor(value) for value in [*op.inputs, *captures]], outputs)

    def _define(self, op: Op, op_type: str, table: Table | None, inputs: list[int], values: Sequence[Value]) -> None:
        """Add an MNN op whose outputs hold `values`."""
        names = [self._name_value(value) for value in values]
        self.index.update(zip(values, self._add(op_type, table, inputs, names, op.origin.node)))

    def _find_bytes(self, value: Value) -> int | None:
        """Return the tensor that holds `value` as bytes, if there is one. A constant is added on first use."""
        value = _find_stored_value(value)
        if value.const and value.size == 0 and value not in self.index and _EMPTY_CONSTANT.is_guarded_for(self.target):
            parts = np.zeros((), np.float32 if value.is_float else np.int32), np.array(value.const.shape, np.int32)
            operands = [self._add_unnamed("Const", make_blob(Held(part)), []) for part in parts]
            (self.index[value],) = self._add("BroadcastTo", None, operands, [self._name_value(value)])
        elif value.const and value not in self.index and value not in self._bytes:
            blob = make_blob(value.const)
            narrow = blob.dtype in _BYTE_TYPES.values()
            (index,) = self._add("Const", blob, [], [self._claim_name(None) if narrow else self._name_value(value)])
            (self._bytes if narrow else self.index)[value] = index
        return self._bytes.get(value)

    def _find_tensor(self, value: Value) -> int:
        """Return the tensor that holds `value` as float32 or int32. Constants and casts are added on first use."""
        if value in self.index:
            return self.index[value]
        value = _find_stored_value(value)
        narrow = self._find_bytes(value)
        if value not in self.index:
            assert narrow is not None
            table = params.Cast(target=DataType.INT32)
            (self.index[value],) = self._add("Cast", table, [narrow], [self._name_value(value)], _node_of(value))
        return self.index[value]

    def _name_value(self, value: Value) -> str:
        return self._ports.get(value) or self._claim_name(value.name)

    def _claim_name(self, wanted: str | None) -> str:
        """Reserve `wanted` if it is free, and else a made-up name.

        That is unique in the file, as an If's aliases need.
        """
        name = wanted or f"~{len(self.tensors)}{self.name}"
        while name in self._taken:
            name = f"~{len(self.tensors)}{self.name}" if name == wanted else name + "~"
        self._taken.add(name)
        return name

    def _add_unnamed(self, op_type: str, table: Table | None, inputs: list[int], node: str = "") -> int:
        return self._add(op_type, table, inputs, [self._claim_name(None)], node)[0]

    def _add(self, op_type: str, table: Table | None, inputs: list[int], names: list[str], node: str = "") -> list[int]:
        outputs = list(range(len(self.tensors), len(self.tensors) + len(names)))
        self.tensors += names
        op = net.make_op(op_type, table, inputs, outputs, node)
        self.ops.append(op)
        return outputs


def _node_of(value: Value) -> str:
    return value.op.origin.node if value.op else ""


def _may_shrink_to_one(value: Value) -> bool:
    return value.size is None and all(dims.low(size) <= 1 for size in value.shape or ())


def _is_used(graph: Graph, value: Value) -> bool:
    return any(value in op.inputs for op in graph.walk()) or any(value in inner.outputs for inner in graph.nested())


def _find_stored_value(value: Value) -> Value:
    """Return the value whose tensor holds `value`. Assumptions, and casts that keep the bits, have no op."""
    while isinstance(value.prim, ops.Assume) or (
        isinstance(value.prim, ops.Cast) and value.is_float == value.args[0].is_float
    ):
        value = value.args[0]
    return value
