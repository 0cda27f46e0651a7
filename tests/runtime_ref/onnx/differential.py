"""Generates one-node models from a seed, and compares our executor with ONNX Runtime on them."""

import os
import random
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import defs, helper, numpy_helper

from onnx2mnn.runtime_ref.onnx import OnnxExecutor

EXAMPLES = int(os.environ.get("ONNX2MNN_EXAMPLES", "25"))  # for each generator
NEWEST_OPSET = 26  # that ONNX Runtime has kernels for

onnxruntime.set_default_logger_severity(4)


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(self.getrandbits(32))

    def pick(self, *options):
        return self.choice(options)

    def word(self, text):
        return self.choice(text.split())

    def flag(self):
        return self.randint(0, 1)

    def maybe(self, value):
        return value if self.flag() else None

    def sizes(self, count, low=1, high=4):
        return [self.randint(low, high) for _ in range(count)]

    def shape(self, low=1, high=4, empty=False):
        return self.sizes(self.randint(low, high), 0 if empty and self.random() < 0.2 else 1)

    def broadcastable(self, shape):
        return [self.pick(size, size, 1) for size in shape[self.randint(0, len(shape)) :]]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def axes(self, rank, least=1):
        return [axis - rank * self.flag() for axis in self.sample(range(rank), self.randint(least, rank))]

    def floats(self, *shape):
        return np.asarray(self.numpy.standard_normal(shape), np.float32)

    def between(self, low, high, *shape):
        return np.asarray(self.numpy.uniform(low, high, shape), np.float32)

    def integers(self, low, high, *shape, dtype=np.int64):
        return np.asarray(self.numpy.integers(low, high, shape), dtype)

    def codes(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)

    def tensor(self, shape, types="f4 f4 f8 f2 i4 i8 u1 i1"):
        dtype = np.dtype(self.choice(types.split()))
        if dtype.kind == "f":
            return (2 * self.floats(*shape))[...].astype(dtype)
        return self.integers(-9 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 10, *shape, dtype=dtype)

    def opset(self, op, least=7, most=NEWEST_OPSET):
        """Each version of an operator is as likely as any other."""
        versions = {defs.get_schema(op, v).since_version: v for v in range(most, least - 1, -1) if defs.has(op, v)}
        return self.choice(sorted(versions.values()))


class Case(NamedTuple):
    op: str
    opset: int
    inputs: list
    attributes: dict
    outputs: int
    atol: float


def case(op, opset, /, *inputs, outputs=1, atol=0.0, **attributes):
    """`op` may be domain::name. Lists become int64 tensors. What the opset takes as an attribute is passed as one."""
    arrays = [x if x is None else np.asarray(x, np.int64 if isinstance(x, list) else None) for x in inputs]
    attributes = {name: value for name, value in attributes.items() if value is not None}
    if defs.has(op, opset):
        schema = defs.get_schema(op, opset)
        newest = [x.name for x in defs.get_schema(op).inputs]
        for name, x in list(zip(newest, arrays))[schema.max_input :]:
            name = {"constant_value": "value", "K": "k"}.get(name, name)
            if x is not None:
                attributes[name] = x.item() if name == "k" else x.tolist()
        arrays = arrays[: schema.max_input]
        attributes = {name: value for name, value in attributes.items() if name in schema.attributes and value != []}
    while arrays and arrays[-1] is None:
        arrays.pop()
    return Case(op, opset, arrays, attributes, outputs, atol)


def build(example):
    """One input is fed and the others are initializers, which some of ONNX Runtime's kernels insist on."""
    domain, _, op = example.op.rpartition("::")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(example.inputs)]
    outputs = [f"y{i}" for i in range(example.outputs)]
    tensors = {name: x for name, x in zip(names, example.inputs) if name}
    fed = next(name for name, x in tensors.items() if x.dtype.kind != "V")  # 4-bit tensors cannot be fed
    first = tensors.pop(fed)
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, domain=domain, **example.attributes)],
        "g",
        [helper.make_tensor_value_info(fed, helper.np_dtype_to_tensor_dtype(first.dtype), None)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in tensors.items()],
    )
    opsets = {"": 17, domain: example.opset}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), {fed: first}


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # 8-bit products must not saturate on AVX2
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(got, want, atol=0.0):
    if isinstance(want, list):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same(*pair, atol)
        return
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    if want.dtype == object:
        assert got.tolist() == want.tolist()
        return
    error = 0 if want.dtype.kind != "f" else 1e-2 if want.itemsize == 2 else 1e-4
    np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), error, max(atol, error / 2))


def describe(example):
    inputs = [x if x is None else x.tolist() if x.size < 9 else f"{x.dtype}{x.shape}" for x in example.inputs]
    return f"{example.op}-{example.opset} {inputs} {example.attributes}"


def check_generator(generate):
    """ONNX Runtime lacks many types and combinations, but it has to run enough of the examples for a pass to count."""
    compared = 0
    for seed in range(EXAMPLES):
        example = generate(Dice(f"{generate.__name__} {seed}"))
        model, feeds = build(example)
        try:
            want = run_onnxruntime(model, feeds)
        except Exception:  # its error classes have no common base
            continue
        try:
            assert_same(list(OnnxExecutor(model).run(feeds).values()), want, example.atol)
        except Exception as error:
            error.add_note(f"seed {seed}: {describe(example)}")
            raise
        compared += 1
    assert compared >= EXAMPLES / 3


class Generators(list):
    def add(self, generate):
        self.append(generate)
        return generate
