"""Whole conversions of damaged models, and conversions that are killed. ONNX2MNN_FUZZ_RUNS sets the fuzzer's count."""

import os
import random
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, numpy_helper

import onnx2mnn
from onnx2mnn.schema.file import read_model
from onnx2mnn.transforms.frontend.registry import builtin_registry
from tests.cases import field
from tests.support import model_of

RUNS = int(os.environ.get("ONNX2MNN_FUZZ_RUNS", 1000))
FIRST = int(os.environ.get("ONNX2MNN_FUZZ_SEED", 0))
NUMBERS = [0, 1, -1, 2, 3, -2, 7, 100, -100, 65536, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
OPERATORS = sorted({rule.op_type for rule in builtin_registry().rules if not rule.domain})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("field")
    for name, definition in field.CASES.items():
        field.write(folder / name, *definition)
    return [onnx.load(path) for path in sorted(folder.glob("*/model.onnx"))]


def damage_attribute(rng, node):
    attribute = rng.choice(node.attribute)
    if attribute.type == AttributeProto.GRAPH:
        damage(rng, attribute.g)
    elif attribute.ints and rng.random() < 0.7:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(NUMBERS)
    elif attribute.ints:
        attribute.ints[:] = [*attribute.ints, 1][: rng.randrange(len(attribute.ints) + 2)]
    elif rng.random() < 0.8:
        attribute.i, attribute.f, attribute.s = rng.choice(NUMBERS), rng.choice([0, -1, np.nan, 1e30]), b"other"
    else:
        node.attribute.remove(attribute)


def damage_constant(rng, tensor):
    array = numpy_helper.to_array(tensor).copy()
    if array.size and rng.random() < 0.5:
        array.flat[rng.randrange(array.size)] = np.int64(rng.choice(NUMBERS)).astype(array.dtype)
    else:
        flat = array.ravel()
        array = rng.choice([flat, flat[:0], flat[:1], array[None], array.T, array.astype("i8"), array.astype("f4")])
    tensor.CopyFrom(numpy_helper.from_array(np.array(array), tensor.name))


def damage(rng, graph):
    """One change that leaves a well-formed file, so that it reaches the rules and the passes."""
    node, kind = rng.choice(graph.node), rng.randrange(7)
    names = [item.name for item in (*graph.input, *graph.initializer)] + [name for n in graph.node for name in n.output]
    if kind < 2 and node.attribute:
        damage_attribute(rng, node)
    elif kind < 4 and graph.initializer:
        damage_constant(rng, rng.choice(graph.initializer))
    elif kind == 4 and graph.input:
        dims = rng.choice(graph.input).type.tensor_type.shape.dim
        if dims and rng.random() < 0.3:
            del dims[rng.randrange(len(dims))]
        else:
            (rng.choice(dims) if dims and rng.random() < 0.8 else dims.add()).dim_value = rng.choice(NUMBERS)
    elif kind == 5 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(["", *names])
    else:
        node.op_type = rng.choice(OPERATORS)
        del node.attribute[:]


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_a_damaged_model_converts_or_is_refused(models, tmp_path):
    bugs, converted = [], 0
    for seed in range(FIRST, FIRST + RUNS):
        rng, model = random.Random(seed), onnx.ModelProto()
        model.CopyFrom(rng.choice(models))
        for _ in range(rng.choice([1, 1, 2])):
            damage(rng, model.graph)
        try:
            read_model(onnx2mnn.convert(model, tmp_path / "model.mnn").path)
            converted += 1
        except (onnx2mnn.BadFileError, onnx2mnn.RefusedError):
            pass
        except Exception as error:
            bugs.append(f"seed {seed}: {error!r}")
    assert not bugs, "\n".join(bugs)
    assert converted > RUNS // 20


def files_below(folder):
    return {name for _, _, names in os.walk(folder) for name in names}


def test_a_killed_conversion_leaves_the_old_file_or_the_whole_new_one(tmp_path):
    """Half of the kills are timed from the moment when the new file is begun, so that many land in its writing."""
    source, output = tmp_path / "model.onnx", tmp_path / "out" / "model.mnn"
    onnx.save(model_of("g (float[1,2048] x) => (y) { y = MatMul(x, w) }", weights={"w": (2048, 2048)}), source)
    command = [sys.executable, "-m", "onnx2mnn", "convert", str(source), "-o", str(output)]
    start = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    duration, new, rng, interrupted = time.monotonic() - start, output.read_bytes(), random.Random(0), 0
    for kill in range(50):
        output.write_bytes(b"old")
        left = files_below(output.parent)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while kill % 2 and process.poll() is None and files_below(output.parent) <= left:
                time.sleep(0.001)
            time.sleep(rng.random() * duration / (12 if kill % 2 else 1))
            process.kill()
        assert output.read_bytes() in (b"old", new)
        interrupted += len(list(output.parent.iterdir())) > 1
    subprocess.run(command, check=True, capture_output=True)
    assert interrupted and list(output.parent.iterdir()) == [output]
