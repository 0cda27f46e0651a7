"""Write the ONNX standard's own operator tests, from the installed onnx package, as cases.

  OUT/live/    each test as published: every operand is a graph input
  OUT/frozen/  each test with more than one input, all but the first made constants, as exporters write weights

Left out are tests that no MNN model could be judged on: inputs or outputs that are not numeric tensors,
types below 8 bits or float8/bfloat16/complex, values past int32 or float32, training ops and random outputs.
"""

from __future__ import annotations

import collections
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from tests.harness.folders import write_data

PLAIN_TYPES = {np.dtype(code) for code in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]}
RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def as_array(value: object) -> np.ndarray | None:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, (np.ndarray, np.generic)) else None


def reason_to_skip(name: str, model: onnx.ModelProto, inputs: list, outputs: list) -> str | None:
    graph = model.graph
    if any(value is None for value in inputs + outputs):
        return "not tensors"
    if any(not value.type.HasField("tensor_type") for value in [*graph.input, *graph.output]):
        return "not tensors"
    if any(value.dtype not in PLAIN_TYPES for value in inputs + outputs):
        return "element type"
    if any("training" in opset.domain for opset in model.opset_import) or "training_dropout" in name:
        return "training"
    if any(node.op_type in RANDOM_OPS for node in graph.node):
        return "random"
    integers = [value.astype(np.float64) for value in outputs if value.dtype.kind in "iu" and value.size]
    if any(value.max() >= 2**31 or value.min() < -(2**31) for value in integers):
        return "past int32"
    if any(value.dtype.kind == "u" and value.size and value.max() >= 2**31 for value in inputs):
        return "past int32"
    if name == "test_log1p_near_negative_one_float64":  # as float32 the input is exactly -1
        return "past float32"
    return None


def frozen(model: onnx.ModelProto, inputs: list[np.ndarray]) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for info, value in list(zip(copy.graph.input, inputs))[1:]:
        copy.graph.initializer.append(numpy_helper.from_array(value, info.name))
    del copy.graph.input[1:]
    copy.ir_version = max(copy.ir_version, 4)
    return copy


def write(folder: Path, model: onnx.ModelProto, inputs: list, outputs: list) -> None:
    feeds = {info.name: value for info, value in zip(model.graph.input, inputs)}
    write_data(folder, [(feeds, {info.name: value for info, value in zip(model.graph.output, outputs)})])
    onnx.save(model, str(folder / "model.onnx"))


def main(out: Path) -> None:
    warnings.simplefilter("ignore")
    np.random.seed(0)
    tally: collections.Counter[str] = collections.Counter()
    for test in collect_testcases(None):
        inputs, outputs = ([as_array(value) for value in side] for side in test.data_sets[0])
        if reason := reason_to_skip(test.name, test.model, inputs, outputs):
            tally[f"left out ({reason})"] += 1
            continue
        write(out / "live" / test.name, test.model, inputs, outputs)
        tally["live"] += 1
        if len(inputs) > 1:
            write(out / "frozen" / test.name, frozen(test.model, inputs), inputs, outputs)
            tally["frozen"] += 1
    print(f"onnx {onnx.__version__}:", dict(tally))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} OUT\n\n{__doc__}")
    main(Path(sys.argv[1]))
