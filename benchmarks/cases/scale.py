"""Write judge cases that show how a converter's time and memory grow with nodes and with weights.

Together they take 4.2 GB of disk, and writing inline_1gb takes 4 GB of memory. Judge them with --jobs 1.
"""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.harness.folders import write_case, write_data


class Builder:
    """Collects the nodes and initializers of a graph from the input "x" to the output "y"."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.rng = np.random.default_rng(0)

    def op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def constant(self, value: object, dtype: type = np.int64) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def weight(self, value: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(value.astype(np.float32), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, dtype=np.float32)

    def model(self, shape: Sequence[int | str]) -> onnx.ModelProto:
        self.nodes[-1].output[0] = "y"
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
        graph = helper.make_graph(self.nodes, "scale", [x], [y])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
        model.graph.initializer.extend(self.weights)  # last, because make_model copies the graph
        return model


def transformer(folder: Path, nodes: int, width: int = 32, heads: int = 4) -> None:
    """Build encoder layers as PyTorch exports them: spelled-out LayerNorm and GELU, shapes computed at run time."""
    b = Builder()
    op, number = b.op, partial(b.constant, dtype=np.float32)

    def norm(x: str) -> str:
        centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
        variance = op("ReduceMean", op("Pow", centred, number(2)), axes=[-1])
        x = op("Div", centred, op("Sqrt", op("Add", variance, number(1e-5))))
        return op("Add", op("Mul", x, b.weight(1 + 0.1 * b.normal(width))), b.weight(0.1 * b.normal(width)))

    def linear(x: str, rows: int = width, columns: int = width, gain: float = 1.0) -> str:
        x = op("MatMul", x, b.weight(b.normal(rows, columns) * gain / rows**0.5))
        return op("Add", b.weight(0.1 * gain * b.normal(columns)), x)

    def reshape(x: str, *tail: int) -> str:
        lead = [op("Gather", op("Shape", x), b.constant(axis), axis=0) for axis in (0, 1)]
        lead = [op("Unsqueeze", size, b.constant([0])) for size in lead]
        return op("Reshape", x, op("Concat", *lead, b.constant(tail), axis=0))

    def split_heads(x: str, perm: list[int]) -> str:
        return op("Transpose", reshape(linear(x), heads, width // heads), perm=perm)

    x = "x"
    while len(b.nodes) < nodes:
        h = norm(x)
        q, k, v = (split_heads(h, perm) for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
        scores = op("Softmax", op("Div", op("MatMul", q, k), number((width // heads) ** 0.5)), axis=-1)
        h = reshape(op("Transpose", op("MatMul", scores, v), perm=[0, 2, 1, 3]), width)
        x = op("Add", x, linear(h, gain=0.1))
        h = linear(norm(x), columns=2 * width)
        h = op("Mul", op("Mul", h, op("Add", op("Erf", op("Div", h, number(2**0.5))), number(1))), number(0.5))
        x = op("Add", x, linear(h, rows=2 * width, gain=0.1))
    feeds = [{"x": b.normal(*lead, width)} for lead in ((1, 8), (2, 5))]
    write_case(folder, b.model(["batch", "tokens", width]), feeds)


def chain(folder: Path, nodes: int) -> None:
    """Build one straight line of nodes. The values are small whole numbers, so no rounding error builds up."""
    b = Builder()
    steps = [b.weight(np.round(3 * b.normal(4, 4))) for _ in range(7)]
    start = np.round(10 * b.normal(4, 4))
    x, value = "x", start
    for n in range(nodes):
        if n % 3 == 0:
            x, value = b.op("Transpose", x, perm=[1, 0]), value.T
        elif n % 3 == 1:
            x, value = b.op("Add", x, steps[n % 7]), value + numpy_helper.to_array(b.weights[n % 7])
        else:
            x, value = b.op("Neg", x), -value
    onnx.save(b.model([4, 4]), folder / "model.onnx")
    write_data(folder, [({"x": start}, {"y": value})])


def matmuls(folder: Path, layers: int, width: int, external: bool = False) -> None:
    """Build MatMul and Relu layers, each scaled to an output of size 1.

    External weights are written as they are made.
    """
    b = Builder()
    start = b.normal(2, width)
    x, value = "x", start.astype(np.float64)
    for n in range(layers):
        weight = b.normal(width, width)
        weight /= np.sqrt(np.mean(np.maximum(value @ weight, 0) ** 2))
        value = np.maximum(value @ weight, 0)
        x = b.op("Relu", b.op("MatMul", x, b.weight(weight)))
        if external:
            with open(folder / "model.onnx_data", "ab") as data:
                data.write(weight.data)
            stub = TensorProto(name=b.weights[-1].name, dims=weight.shape, data_type=TensorProto.FLOAT)
            stub.data_location = TensorProto.EXTERNAL
            for key, text in ("location", "model.onnx_data"), ("offset", n * weight.nbytes), ("length", weight.nbytes):
                stub.external_data.add(key=key, value=str(text))
            b.weights[-1] = stub
    onnx.save(b.model([2, width]), folder / "model.onnx")
    write_data(folder, [({"x": start}, {"y": value.astype(np.float32)})])


CASES: dict[str, Callable[[Path], None]] = {
    "transformer_2k": partial(transformer, nodes=2_000),
    "transformer_20k": partial(transformer, nodes=20_000),
    "chain_50k": partial(chain, nodes=50_000),
    "inline_100mb": partial(matmuls, layers=24, width=1024),
    "inline_1gb": partial(matmuls, layers=60, width=2048),
    "external_3gb": partial(matmuls, layers=180, width=2048, external=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(CASES)} (default: all)")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    for name in options.names or CASES:
        shutil.rmtree(options.out / name, ignore_errors=True)
        (options.out / name).mkdir(parents=True)
        CASES[name](options.out / name)
        print(options.out / name, flush=True)
