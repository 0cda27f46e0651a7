"""Builds .mnn files op by op, and runs them on the bundled executor and on the real runtime."""

import platform
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from onnx2mnn.runtime_ref.mnn import MnnExecutor, RuntimeFault
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType, Layout, Source
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.net import Blob, Net, Op, QuantInfo, Subgraph, TensorInfo
from onnx2mnn.schema.writer import to_bytes
from tests.harness.child import ChildFailed
from tests.harness.runtime import run_on_runtime

x86_only = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the executor models the x86-64 Linux wheel here"
)

STORAGE = {
    "float32": (DataType.FLOAT, "float32s"),
    "int32": (DataType.INT32, "int32s"),
    "int8": (DataType.INT8, "int8s"),
    "uint8": (DataType.UINT8, "uint8s"),
}


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def narrow(value):
    array = np.asarray(value)
    return array.astype({"float64": "float32", "int64": "int32"}.get(array.dtype.name, array.dtype))


class Graph:
    """Tensors are names. As an op's argument, an array becomes an input, and a list or a number a constant."""

    def __init__(self, name=""):
        self.name, self.tensors, self.ops, self.feeds = name, [], [], {}
        self.subgraphs, self.infos, self.weight_file = [], [], b""

    def op(self, kind, table, *arguments, outputs=1, layout=Layout.NCHW):
        inputs = [self.tensors.index(self.tensor(argument)) for argument in arguments]
        indices = list(range(len(self.tensors), len(self.tensors) + outputs))
        names = [f"{self.name}{kind}{index}" for index in indices]
        self.tensors += names
        self.ops.append(Op(type=kind, main=table, name=names[0], inputs=inputs, outputs=indices, default_layout=layout))
        return names[0] if outputs == 1 else names

    def tensor(self, value):
        if isinstance(value, str):
            return value
        return self.input(value) if isinstance(value, np.ndarray | np.generic) else self.const(value)

    def input(self, value):
        array = narrow(value)
        name = self.op("Input", params.Input(dims=array.shape, dtype=STORAGE[array.dtype.name][0], layout=Layout.NCHW))
        self.feeds[name] = array
        return name

    def const(self, value, layout=Layout.NCHW):
        array = narrow(value)
        dtype, field = STORAGE[array.dtype.name]
        return self.op("Const", Blob(dims=array.shape, dtype=dtype, layout=layout, **{field: array.reshape(-1)}))

    def convert(self, x, layout=Layout.NC4HW4):
        return self.op("ConvertTensor", params.ConvertLayout(target=layout), x)

    def binary(self, kind, a, b):
        return self.op("BinaryOp", params.Binary(kind=kind), a, b)

    def unary(self, kind, x):
        return self.op("UnaryOp", params.Unary(kind=kind), x)

    def quantised(self, x, scale, zero=0.0):
        grid = QuantInfo(scale=scale, zero=zero, dtype=DataType.INT8)
        self.infos.append(TensorInfo(index=self.tensors.index(x), quant=grid))
        return x

    def external(self, *parts):
        """Append arrays to the weights file, at an unaligned offset. Gives the `external` field for them."""
        self.weight_file += b"\0"
        offset = len(self.weight_file)
        self.weight_file += b"".join(part.tobytes() for part in parts)
        return [offset, *(part.nbytes for part in parts)]

    def include(self, graph, *outputs):
        inputs, outputs = ([graph.tensors.index(name) for name in names] for names in (graph.feeds, outputs))
        self.subgraphs.append(
            Subgraph(name=graph.name, inputs=inputs, outputs=outputs, tensors=graph.tensors, ops=graph.ops)
        )

    def to_bytes(self, outputs):
        return to_bytes(
            Net(
                ops=self.ops,
                tensors=self.tensors,
                output_names=outputs,
                source=Source.ONNX,
                subgraphs=self.subgraphs,
                tensor_infos=self.infos,
            )
        )

    @contextmanager
    def saved(self, outputs):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.mnn")
            path.write_bytes(self.to_bytes(outputs))
            if self.weight_file:
                Path(folder, "model.mnn.weight").write_bytes(self.weight_file)
            yield path

    def executor(self, *outputs, **options):
        with self.saved(outputs) as path:
            return MnnExecutor(read_model(path), **options)

    def run(self, *outputs, **options):
        with self.saved(outputs) as path:
            results = MnnExecutor(read_model(path), **options).run(self.feeds)
        return [results[name] for name in outputs]

    def run_real(self, *outputs, calls=1):
        """The outputs of the last of `calls` runs, or None if the runtime fails or crashes."""
        with self.saved(outputs) as path:
            try:
                results = run_on_runtime(path, [self.feeds] * calls)[-1]
            except ChildFailed:
                return None
        return [results[name] for name in outputs]

    def check(self, *outputs, rtol=1e-4, atol=1e-5):
        """Assert that both engines give the same outputs, and return them."""
        if any(getattr(op.main, "target", None) is Layout.NC4HW4 for op in self.ops):  # only NCHW can be read back
            outputs = [self.convert(name, Layout.NCHW) for name in outputs]
        ours, real = self.run(*outputs), self.run_real(*outputs)
        assert real is not None, "the real runtime fails"
        for got, want in zip(ours, real, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)
            else:
                np.testing.assert_array_equal(got, want)
        return ours

    def check_fault(self, output, cause):
        with pytest.raises(RuntimeFault, match=cause):
            self.run(output)


def one_op(kind, table, *arguments, outputs=1, packed=False):
    graph = Graph()
    first = [graph.convert(arguments[0])] if packed else arguments[:1]
    names = graph.op(kind, table, *first, *arguments[1:], outputs=outputs)
    return graph, [names] if outputs == 1 else names


def check(kind, table, *arguments, outputs=1, packed=False, **tolerances):
    """Compare the engines on one op, and return its output, or its outputs."""
    graph, names = one_op(kind, table, *arguments, outputs=outputs, packed=packed)
    results = graph.check(*names, **tolerances)
    return results[0] if outputs == 1 else results


def check_fault(cause, kind, table, *arguments, **options):
    graph, names = one_op(kind, table, *arguments, **options)
    graph.check_fault(names[0], f"{kind} op .*{cause}")
