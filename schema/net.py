"""These tables frame a model: they are the net, its subgraphs, ops, constants and free-form attributes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onnx2mnn.schema.enums import DataType, Layout, Source, Usage
from onnx2mnn.schema.table import (
    ByteData,
    FloatData,
    IntData,
    Ints,
    LongData,
    Longs,
    OpName,
    Table,
    UByteData,
    Unused,
)


class Blob(Table, tag=7):
    dims: Ints = None
    layout: Layout = Layout.NCHW
    dtype: DataType = DataType.FLOAT
    uint8s: UByteData = None
    int8s: ByteData = None
    int32s: IntData = None
    int64s: LongData = None
    float32s: FloatData = None
    strings: Sequence[str] = ()
    external: Longs = None


class ListValue(Table):
    strings: Sequence[str] = ()
    ints: Ints = None
    floats: FloatData = None


class Attribute(Table):
    s: str | None = None
    i: int = 0
    b: bool = False
    key: str = ""
    dtype: DataType = DataType.INVALID
    f: float = 0.0
    tensor: Blob | None = None
    items: ListValue | None = None


class Plugin(Table, tag=30):
    type: str = ""
    attributes: Sequence[Attribute] = ()


class Extra(Table, tag=78):
    type: str = ""
    engine: str = ""
    info: ByteData = None
    attributes: Sequence[Attribute] = ()
    vector: bool = False


class Op(Table):
    inputs: Ints = None
    main: Table | None = None
    name: str = ""
    outputs: Ints = None
    type: OpName = "AbsVal"
    default_layout: Layout = Layout.NHWC


def make_op(kind: str, main: Table | None, inputs: Sequence[int], outputs: Sequence[int], name: str = "") -> Op:
    """Make an op in the layout that all of ours have."""
    return Op(type=kind, main=main, inputs=inputs, outputs=outputs, name=name, default_layout=Layout.NCHW)


class QuantInfo(Table):
    scale: float = 0.0
    zero: float = 0.0
    min: float = -128.0
    max: float = 127.0
    dtype: DataType = DataType.INVALID


class View(Table):
    offset: int = 0
    strides: Ints = None


class Region(Table):
    """Describes a box that a Raster of a static file copies from the tensor `origin`."""

    source: View | None = None
    target: View | None = None
    size: Ints = None
    origin: int = 0


class TensorInfo(Table):
    blob: Blob | None = None
    index: int = 0
    name: str = ""
    regions: Sequence[Region] = ()
    quant: QuantInfo | None = None


def is_pin(info: TensorInfo) -> bool:
    """Return whether the entry gives no int8 grid, and only keeps its tensor's op off the half-precision backend."""
    return info.quant is not None and info.quant.dtype == DataType.FLOAT


class Subgraph(Table):
    name: str = ""
    inputs: Ints = None
    outputs: Ints = None
    tensors: Sequence[str] = ()
    ops: Sequence[Op] = ()
    tensor_infos: Sequence[TensorInfo] = ()


class ExtraInfo(Table):
    buffer: ByteData = None
    name: str = ""
    version: str = ""


class Net(Table):
    biz_code: str = ""
    tensor_infos: Sequence[TensorInfo] = ()
    extra_info: ExtraInfo | None = None
    ops: Sequence[Op] = ()
    output_names: Sequence[str] = ()
    _forward_type: Unused = None
    source: Source = Source.CAFFE
    tensors: Sequence[str] = ()
    tensor_count: int = 0
    usage: Usage = Usage.INFERENCE
    subgraphs: Sequence[Subgraph] = ()


def all_ops(net: Net) -> list[Op]:
    """Return the ops of the main graph, and then those of each subgraph."""
    return [*net.ops, *(op for graph in net.subgraphs for op in graph.ops)]


def state_tensors(ops: Sequence[Op]) -> set[int]:
    """Return the constants that an op also writes.

    They keep their values from call to call, as the counter of calls must.
    """
    writes = Counter(index for op in ops for index in op.outputs or ())
    return {index for index, count in writes.items() if count > 1}


def working_op_count(net: Net) -> int:
    """Count the ops that compute something, which inputs and constants do not."""
    return sum(op.type not in ("Const", "Input") for op in all_ops(net))


def is_external(external: Sequence[int] | None) -> bool:
    """Return whether a table's `external` field, an offset and sizes, points into the `.weight` file."""
    return len(external or ()) > 1


def external_places(net: Net) -> list[Sequence[int]]:
    """Return the offset and the sizes of what each op keeps in the `.weight` file."""
    return [place for op in all_ops(net) if is_external(place := getattr(op.main, "external", ()))]


def name_of(graph: Net | Subgraph) -> str:
    return graph.name if isinstance(graph, Subgraph) else ""


def graphs_of(net: Net) -> dict[str, Net | Subgraph]:
    return {"": net, **{graph.name: graph for graph in net.subgraphs}}


def unread_tensors(net: Net) -> list[str]:
    """Return the names of the tensors that no op reads, which are the outputs of a net that lists none."""
    written = {index for op in net.ops for index in op.outputs or ()}
    return [net.tensors[index] for index in sorted(written.difference(*(op.inputs or () for op in net.ops)))]
