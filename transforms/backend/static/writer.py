"""Rewrites the ops of a net, one by one, into those of its static form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType, Layout, Usage
from onnx2mnn.schema.lazy import Array, Held
from onnx2mnn.schema.modules import SIZING_INPUTS, first_split
from onnx2mnn.schema.net import Blob, Net, Op, Region, TensorInfo, make_op
from onnx2mnn.schema.table import Table, changed
from onnx2mnn.transforms.backend.emit.constants import make_blob
from onnx2mnn.transforms.backend.static.boxes import Box, make_regions
from onnx2mnn.transforms.ir import Value, ops

T = TypeVar("T", bound=Table)
_MOST_REGIONS = 100_000
"""A region is three of the million tables that a file may hold."""
_WITHOUT_A_FORM = {
    **dict.fromkeys(("If", "While"), "it has control flow"),
    **dict.fromkeys(("NonMaxSuppressionV2", "Unique", "Where"), "a shape depends on data"),
}


class NotStatic(Exception):
    """The net has no static form. The message goes on from "because"."""

    def __init__(self, cause: str, node: str = "") -> None:
        super().__init__(cause)
        self.node = node


class TensorSpec(NamedTuple):
    """What a static file states about a tensor."""

    shape: tuple[int, ...]
    dtype: DataType
    packed: bool = False


StaticRule = Callable[["StaticWriter", Op], None]
RULES: dict[str, StaticRule] = {}


def rule(*op_types: str) -> Callable[[StaticRule], StaticRule]:
    """Register the function that writes the static form of these ops."""

    def register(function: StaticRule) -> StaticRule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def ports(op: Op) -> tuple[Sequence[int], int]:
    """Return the op's inputs and its first output."""
    return op.inputs or (), (op.outputs or ())[0]


def table_of(op: Op, kind: type[T]) -> T:
    assert isinstance(op.main, kind)
    return op.main


class StaticWriter:
    """Builds the static form of a net, in which tensors keep their numbers.

    A rearranged tensor is only noted as a box, and is copied once a kernel reads it.
    """

    def __init__(self, net: Net, indices: Mapping[Value, int]) -> None:
        self._net, self._names = net, list(net.tensors)
        self._values = {index: value for value, index in reversed(list(indices.items()))}
        self._ops: list[Op] = []
        self._pending: dict[int, Box] = {}
        self._regions: dict[int, list[Region]] = {}
        self._blobs: dict[int, Blob] = {}
        self._unpacked: dict[int, int] = {}
        self._node, self._region_count = "", 0
        self._anchor: int | None = None
        self.specs: dict[int, TensorSpec] = {}
        self._state: list[int] = []
        """The constants that an op writes, which keep their values from call to call."""

    def write_net(self) -> Net:
        net = self._net
        for op in net.ops:
            self._node = op.name
            try:
                if op.type not in RULES:
                    raise NotStatic(_WITHOUT_A_FORM.get(op.type, f"the op {op.type} has no static form"))
                self._state += [index for index in op.outputs or () if index in self._blobs]
                self.specs.update((index, self._infer_spec(op, index)) for index in op.outputs or ())
                RULES[op.type](self, op)
            except NotStatic as cause:
                cause.node = "" if op.type == "Input" else op.name
                raise
        named = {name: index for index, name in enumerate(net.tensors)}
        ops = self._prune([self.materialize(named[name]) for name in net.output_names])
        if cut := first_split(ops):
            raise NotStatic("a shape is known only at run time", cut.name)
        quants = {info.index: info.quant for info in net.tensor_infos}
        made = sorted({index for op in ops if op.type != "Input" for index in op.outputs or ()})
        infos = [self.describe(index) for index in made]
        for info in infos:
            info.regions, info.quant = self._regions.get(info.index, ()), quants.get(info.index)
        static = changed(net, ops=ops, tensors=self._names, tensor_count=len(self._names), tensor_infos=infos)
        static.usage = Usage.INFERENCE_STATIC
        return static

    def _prune(self, outputs: Sequence[int]) -> list[Op]:
        """Return the inputs and the ops that the outputs need.

        The Module API crashes if another tensor is described.
        """
        read, kept = set[int](), []
        outputs = [*outputs, *self._state]
        for op in reversed(self._ops):
            if op.type == "Input" and set(outputs).intersection(op.outputs or ()) - read:
                raise NotStatic(f"the input {op.name} is only passed on as an output, which a session cannot do")
            if op.type == "Input" or any(index in read or index in outputs for index in op.outputs or ()):
                read.update(op.inputs or ())
                kept.append(op)
        return kept[::-1]

    def describe(self, index: int) -> TensorInfo:
        shape, dtype, packed = self.specs[index]
        layout = Layout.NC4HW4 if packed else Layout.NCHW
        return TensorInfo(index=index, blob=Blob(dims=shape, dtype=dtype, layout=layout))

    def _infer_spec(self, op: Op, index: int) -> TensorSpec:
        """Infer the shape and type of an op's output.

        The ops that the emitter adds, around bytes and for names, have no value in the graph that says it.
        """
        table, inputs, value = op.main, [self.specs[at] for at in op.inputs or ()], self._values.get(index)
        if isinstance(table, params.Input):
            if (value is not None and value.shape is None) or -1 in (table.dims or ()):
                raise NotStatic(f"the input {op.name} has no fixed shape; give it one with --input-shape")
            spec = TensorSpec(tuple(table.dims or ()), table.dtype)
        elif isinstance(table, Blob):
            self._blobs[index] = table
            spec = TensorSpec(tuple(table.dims or ()), DataType.FLOAT if table.dtype == DataType.HALF else table.dtype)
        elif isinstance(table, params.Cast) or op.type == "Identity":
            spec = inputs[0]._replace(dtype=table.target) if isinstance(table, params.Cast) else inputs[0]
        elif op.type == "Shape":
            spec = TensorSpec((len(inputs[0].shape),), DataType.INT32)
        elif index in self._state:
            spec = self.specs[index]
        elif op.type == "GatherV2":
            (data, indices, _), (axis,) = inputs, self.read_constant(op, 2).ravel()
            spec = TensorSpec((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]), data.dtype)
        elif value is None or value.size is None or value.shape is None:
            raise NotStatic("a shape is known only at run time")
        else:
            wide = DataType.FLOAT if value.is_float else DataType.INT32
            dtype = DataType.INT8 if isinstance(value.prim, ops.Int8Result) else wide
            spec = TensorSpec(tuple(map(value.length, range(value.rank))), dtype, value.packed)
        if 0 in spec.shape and op.type != "Const":
            raise NotStatic("a tensor is empty")
        return spec

    def read_constant(self, op: Op, position: int) -> Array:
        """Read one of the op's inputs, which must be a constant."""
        blob = self._blobs.get((op.inputs or ())[position])
        fields = (blob.int32s, blob.float32s) if blob else ()
        data = next((field for field in fields if field is not None), None)
        if data is None:
            raise NotStatic("a shape or a position is known only at run time")
        return np.asarray(data)

    def add_tensor(self, spec: TensorSpec) -> int:
        """Add a tensor that the ordinary net does not have, and return its index."""
        index = len(self._names)
        self._names.append(f"~static{index}")
        self.specs[index] = spec
        return index

    def add(self, op_type: str, table: Table | None, inputs: Iterable[int], *outputs: int) -> int:
        """Write an op that has a kernel, and return its first output."""
        operands = [self.materialize(index) for index in inputs]
        if operands and all(index in self._blobs for index in operands):
            operands = self._tie_to_input(op_type, operands)
        op = make_op(op_type, table, operands, outputs, self._node)
        self._ops.append(op)
        return outputs[0]

    def _tie_to_input(self, op_type: str, constants: list[int]) -> list[int]:
        """Make constant operands depend on an input of the model, without changing their values.

        The Module API takes an op on constants alone for a constant, which in a static file it then never computes.
        """
        if self._anchor is None:
            inputs = [index for op in self._net.ops if op.type == "Input" for index in op.outputs or ()]
            if not inputs:
                raise NotStatic("it has no input")
            first = self.add_view(Box.whole(inputs[0], ()), inputs[0])
            table = params.Cast(target=DataType.INT32)
            self._anchor = self.add("Cast", table, [first], self.add_tensor(TensorSpec((), DataType.INT32)))
        if op_type.startswith("Random"):  # its shape must stay a constant, and it reads no second operand
            return [*constants, self._anchor]
        data = [index for position, index in enumerate(constants) if position not in SIZING_INPUTS.get(op_type, ())]
        least = min(data, key=lambda index: math.prod(self.specs[index].shape))
        copy = self.add("Select", None, [self._anchor, least, least], self.add_tensor(self.specs[least]))
        constants[constants.index(least)] = copy
        return constants

    def add_constant(self, data: Array, index: int) -> int:
        self._blobs[index] = make_blob(Held(data))
        return self.add("Const", self._blobs[index], [], index)

    def add_scalar(self, number: float, dtype: DataType = DataType.FLOAT) -> int:
        data = np.array(number, np.float32 if dtype == DataType.FLOAT else np.int32)
        return self.add_constant(data, self.add_tensor(TensorSpec((), dtype)))

    def find_box(self, index: int) -> Box:
        """Return where the elements of a tensor lie, within a tensor that is not packed."""
        found = self._pending.get(index) or self.find_contiguous(index)
        if not self.specs[found.origin].packed:
            return found
        if found.origin not in self._unpacked:
            spec = self.specs[found.origin]
            plain = self._unpacked[found.origin] = self.add_tensor(spec._replace(packed=False))
            self.fill(plain, [(Box.whole(found.origin, spec.shape), Box.whole(plain, spec.shape))])
        return found._replace(origin=self._unpacked[found.origin])

    def unpack(self, index: int) -> int:
        """Return the tensor, or a plain one with the same elements if it is packed."""
        if not self.specs[index].packed:
            return index
        box = self.find_box(index)
        return box.origin if box == Box.whole(box.origin, self.specs[box.origin].shape) else self.add_view(box, index)

    def find_contiguous(self, index: int) -> Box:
        """Return a tensor's elements as the whole of some written tensor, which may be packed or shaped otherwise."""
        found = self._pending.get(index)
        if found and found.is_contiguous and found.size == math.prod(self.specs[found.origin].shape):
            return found
        return Box.whole(self.materialize(index), self.specs[index].shape)

    def define_view(self, index: int, box: Box) -> int:
        """Define a tensor as `box`, which it is copied from only if it must be."""
        self._pending[index] = box
        return index

    def add_view(self, box: Box, like: int, packed: bool = False) -> int:
        """Add a tensor that is `box`, with the type of `like`."""
        return self.define_view(self.add_tensor(TensorSpec(box.shape, self.specs[like].dtype, packed)), box)

    def materialize(self, index: int) -> int:
        """Make sure that an op writes the tensor."""
        if box := self._pending.pop(index, None):
            self.fill(index, [(box, Box.whole(index, box.shape))])
        return index

    def fill(self, index: int, parts: Sequence[tuple[Box, Box]]) -> int:
        """Write a Raster of pairs of source and target. What they leave out is 0.

        A packed tensor is only ever copied whole, to or from a plain one: the runtime's other ways have faults.
        """
        spec, (first, _) = self.specs[index], parts[0]
        origin = self.specs[first.origin]
        is_whole = len(parts) == 1 and first.is_contiguous and first.size == math.prod(origin.shape)
        if spec.packed and not (is_whole and first.size == math.prod(spec.shape) and not origin.packed):
            plain = self.add_tensor(spec._replace(packed=False))
            self.fill(plain, [(source, target._replace(origin=plain)) for source, target in parts])
            parts = [(Box.whole(plain, spec.shape), Box.whole(index, spec.shape))]
        found = self._regions[index] = []
        for source, target in parts:
            for region in make_regions(source, target) if source.size else ():
                found.append(region)
                self._region_count += 1
                if self._region_count > _MOST_REGIONS:
                    raise NotStatic(f"its copies would have more than {_MOST_REGIONS:,} parts")
        self.add("Raster", None, [region.origin for region in found], index)
        for region, operand in zip(found, self._ops[-1].inputs or ()):
            region.origin = operand
        return index
