"""The faulty part of a model as a model of its own, with its real inputs and the outputs that ONNX gives for them."""

from __future__ import annotations

from collections.abc import Container, Sequence
from pathlib import Path

from onnx2mnn.converter.io.output import write_file
from onnx2mnn.converter.verify.compare import is_numeric
from onnx2mnn.converter.verify.cutting import cut, described, embedded, reads
from onnx2mnn.converter.verify.diagnosis.tracing import Subject
from onnx2mnn.converter.verify.inputs.given import DataSet, write_data_set
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.version import VERSION


def write_reproducer(
    folder: Path, subject: Subject, value: str, shared: Container[str], sources: Sequence[Path]
) -> None:
    """Cut from the nearest values that both models have to `value`, so that what was fused stays together."""
    part = cut(subject.onnx.proto, [value], shared)
    made = {name for node in part.graph.node for name in node.output}
    read = dict.fromkeys(name for node in part.graph.node for name in reads(node))
    names = [name for name in read if name not in made and (name in shared or name in subject.feeds)]
    values = subject.onnx_values([*names, value])
    if not all(map(is_numeric, values.values())):
        raise CannotVerifyError("the nodes take or give something other than tensors of numbers")
    data = DataSet("test_data_set_0", {name: values[name] for name in names}, {value: values[value]})
    for ports, arrays in (part.graph.input, data.feeds), (part.graph.output, data.expected):
        del ports[:]
        ports.extend(described(arrays))
    part.producer_name, part.producer_version = "onnx2mnn", VERSION
    write_file(folder / "model.onnx", embedded(part, subject.onnx.model).SerializeToString(), sources)
    write_data_set(folder / data.name, data, sources)
