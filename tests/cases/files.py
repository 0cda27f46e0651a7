"""Write the unusual and the damaged files that users end up with.

OUT/ordinary holds cases for benchmarks/judge.py: each must convert and match.
OUT/bad holds cases for refusals.py: model.onnx, and expect.json with "says" (the error message must
have a word that begins with one of these) and "guard" (the file is hostile rather than damaged).
Both folders are replaced. One case holds an absolute path, so write them again rather than move them.
"""

from __future__ import annotations

import argparse
import gzip
import hashlib
import io
import json
import pickle
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper
from onnx.helper import make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array, to_array

from tests.harness.folders import Tensors, record, write_case

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


def build(
    nodes: Sequence[NodeProto],
    x: Sequence[int],
    y: Sequence[int],
    weights: Sequence[TensorProto] = (),
    element: int = FLOAT,
    domain: str = "",
) -> ModelProto:
    """A model from the input "x" to the output "y", given their shapes."""
    ends = [make_tensor_value_info("x", element, x)], [make_tensor_value_info("y", element, y)]
    opsets = [make_opsetid("", 14), *([make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(helper.make_graph(nodes, "net", *ends, weights), opset_imports=opsets, ir_version=8)


def small_net(dtype: type = np.float32) -> ModelProto:
    """A tiny classifier for images of any size. Half of its weights are zero, for the sparse case."""
    rng = np.random.default_rng(0)
    shapes = {"conv.weight": (8, 3, 3, 3), "conv.bias": (8,), "fc.weight": (8, 40), "fc.bias": (40,)}
    values = {name: np.where(rng.random(s) < 0.5, rng.normal(0, 0.5, s), 0).astype(dtype) for name, s in shapes.items()}
    weights = [from_array(value, name) for name, value in {**values, "shape": np.array([-1, 8], np.int64)}.items()]
    nodes = [
        make_node("Conv", ["x", "conv.weight", "conv.bias"], ["a"], "conv", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
        make_node("Relu", ["a"], ["b"], "relu"),
        make_node("GlobalAveragePool", ["b"], ["c"], "pool"),
        make_node("Reshape", ["c", "shape"], ["d"], "flatten"),
        make_node("MatMul", ["d", "fc.weight"], ["e"], "fc"),
        make_node("Add", ["e", "fc.bias"], ["y"], "bias"),
    ]
    return build(nodes, [1, 3, 6, 6], [1, 40], weights, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def feed(shape: Sequence[int] = (1, 3, 6, 6), dtype: type = np.float32, name: str = "x") -> Tensors:
    return {name: np.random.default_rng(1).normal(size=shape).astype(dtype)}


def point_at(tensor: TensorProto, **entries: object) -> bytes:
    """Make `tensor` external, and return the bytes that it held."""
    data = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return data


def move_weights(model: ModelProto, folder: Path, location: str, align: int = 1, order: int = 1) -> None:
    """Move the float weights to the file `location`, in `order` (1 or -1), each padded to `align` bytes."""
    data = b""
    for tensor in [tensor for tensor in model.graph.initializer if tensor.data_type == FLOAT][::order]:
        data += point_at(tensor, location=location, offset=len(data), length=len(tensor.raw_data))
        data += b"\xff" * (-len(data) % align)
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    (folder / location).write_bytes(data)


def write_ordinary(out: Path) -> None:
    @contextmanager
    def case(name: str, *feeds: Tensors, twin: bool = False) -> Iterator[tuple[ModelProto, Path]]:
        """Yield the small net to alter. With `twin`, the expected outputs are those of the unaltered one."""
        model, folder = small_net(), out / name
        write_case(folder, model, [feed()])
        yield model, folder
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        if not twin:
            record(folder, feeds or [feed()])

    with case("external_one_file") as (model, folder):
        move_weights(model, folder, "model.onnx.data")
    with case("external_file_per_tensor") as (model, folder):
        for tensor in model.graph.initializer[:4]:
            (folder / tensor.name).write_bytes(point_at(tensor, location=tensor.name))
    with case("external_subfolder") as (model, folder):
        move_weights(model, folder, "weights/part.bin")
    with case("external_offsets") as (model, folder):
        move_weights(model, folder, "weights.bin", align=4096, order=-1)
    with case("models--hf--cache/snapshots/hf_cache") as (model, folder):
        move_weights(model, folder, "model.onnx_data")
    (folder / "../../blobs").mkdir()
    for file in folder / "model.onnx", folder / "model.onnx_data":
        blob = Path("../../blobs", hashlib.sha256(file.read_bytes()).hexdigest())
        file.rename(folder / blob)
        with suppress(OSError):
            file.symlink_to(blob)
        if not file.is_symlink():  # the cache then holds copies, as it does on Windows
            shutil.copyfile(folder / blob, file)

    with case("typed_data") as (model, _):
        for tensor in model.graph.initializer:
            tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, to_array(tensor).ravel()))
    with case("constant_nodes") as (model, _):
        while model.graph.initializer:
            tensor = model.graph.initializer.pop()
            model.graph.node.insert(0, make_node("Constant", [], [tensor.name], value=tensor))
    with case("sparse_initializers") as (model, _):
        for at, find in (2, np.flatnonzero), (0, np.argwhere):  # both ways to spell the indices
            tensor = model.graph.initializer.pop(at)
            dense = to_array(tensor)
            parts = from_array(dense[dense != 0], tensor.name), from_array(find(dense).astype(np.int64))
            model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dense.shape))

    with case("unsorted_nodes") as (model, _):
        model.graph.node.sort(key=lambda node: node.name)
    with case("unnamed_nodes") as (model, _):
        for node in model.graph.node:
            node.ClearField("name")
    with case("duplicate_node_names", twin=True) as (model, _):
        for node in model.graph.node:
            node.name = "layer"
    with case("no_value_info") as (model, _):
        model.graph.output[0].type.tensor_type.ClearField("shape")
    with case("stale_value_info", twin=True) as (model, _):  # left from before the input and classes were changed
        stale = {"a": [4, 8, 9, 9], "b": [4, 8, 9, 9], "d": [4, 8], "e": [4, 10], "removed": [4, 10]}
        model.graph.value_info.extend(make_tensor_value_info(name, FLOAT, shape) for name, shape in stale.items())

    with case("domain_ai_onnx") as (model, _):
        for item in *model.graph.node, *model.opset_import:
            item.domain = "ai.onnx"
    with case("unused_opset_imports") as (model, _):
        model.opset_import.insert(0, make_opsetid("ai.onnx.ml", 3))
        model.opset_import.extend([make_opsetid("com.microsoft", 1), make_opsetid("com.example", 1)])
    with case("ir_version_3") as (model, _):
        model.ir_version, model.opset_import[0].version = 3, 8
        for tensor in model.graph.initializer:
            model.graph.input.insert(0, make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    with case("local_functions") as (model, _):  # nested, called twice, with an attribute and a clashing name
        model.opset_import.append(make_opsetid("local", 1))
        leaky = make_node("LeakyRelu", ["x"], ["y"])
        leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
        twice = [make_node("Leaky", ["x"], ["a"], domain="local", slope=0.5)]
        twice.append(make_node("Leaky", ["a"], ["y"], domain="local", slope=0.3))
        for name, body, takes in ("Leaky", [leaky], ["slope"]), ("Block", twice, []):
            model.functions.append(helper.make_function("local", name, ["x"], ["y"], body, model.opset_import, takes))
        model.graph.node[1].CopyFrom(make_node("Block", ["a"], ["b"], domain="local"))

    for name, (n, h, w) in {"dim_param": "nhw", "dims_unset": [None] * 3, "dims_minus_one": [-1] * 3}.items():
        with case(name, feed(), feed((2, 3, 5, 9))) as (model, _):
            model.graph.input[0].CopyFrom(make_tensor_value_info("x", FLOAT, [n, 3, h, w]))
            model.graph.output[0].CopyFrom(make_tensor_value_info("y", FLOAT, [n, 40]))
    with case("folder with spaces 模型 é") as (model, folder):
        move_weights(model, folder, "权重 file.bin")
    prefix = "输入 é/layer:0 "
    with case("tensor_names", feed(name=prefix + "x")) as (model, _):
        for item in *model.graph.input, *model.graph.output, *model.graph.initializer, *model.graph.node:
            item.name = prefix + item.name
        for node in model.graph.node:
            for names in node.input, node.output:
                names[:] = [prefix + name for name in names]

    write_case(out / "float16", small_net(np.float16), [feed(dtype=np.float16)])
    model = small_net(np.float64)  # ONNX Runtime has no float64 Conv, so keep only the layers after it
    model = build(model.graph.node[3:], [2, 8], [2, 40], model.graph.initializer[2:], TensorProto.DOUBLE)
    model.graph.node[0].input[0] = "x"
    write_case(out / "float64", model, [feed((2, 8), np.float64)])


def other_formats() -> Iterator[tuple[str, bytes, list[str]]]:
    """Files that are no ONNX model at all. The message must say what they are."""
    import MNN.expr as F
    import onnxruntime

    good = small_net().SerializeToString()
    yield "empty", b"", ["empty", "0 bytes"]
    yield "truncated", good[: len(good) // 2], ["truncat", "incomplete", "cut off", "cut short"]
    digest = hashlib.sha256(good).hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(good)}\n"
    yield "lfs_pointer", pointer.encode(), ["lfs"]
    page = b"<!DOCTYPE html>\n<html><head><title>404</title></head><body>Entry not found</body></html>\n"
    yield "html_page", page, ["html", "web page"]
    yield "gzip", gzip.compress(good, mtime=0), ["gzip", "gunzip", "compressed"]

    checkpoint = io.BytesIO()
    with zipfile.ZipFile(checkpoint, "w") as archive:
        for name, data in {"data.pkl": pickle.dumps({}, 2), "data/0": bytes(64), "version": b"3\n"}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    yield "pytorch_checkpoint", checkpoint.getvalue(), ["pytorch", "torch"]
    header = json.dumps({"w": {"dtype": "F32", "shape": [16], "data_offsets": [0, 64]}}).encode().ljust(64)
    yield "safetensors", struct.pack("<Q", len(header)) + header + bytes(64), ["safetensors"]
    # Root offset, identifier, a vtable with one field, and the Model table with version 3.
    yield "tflite", struct.pack("<I4s4HiI", 16, b"TFL3", 6, 8, 4, 0, 8, 3), ["tflite", "tensorflow lite", "litert"]

    with tempfile.TemporaryDirectory() as scratch:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.optimized_model_filepath = str(Path(scratch, "net.ort"))
        onnxruntime.InferenceSession(good, options, providers=["CPUExecutionProvider"])
        yield "ort", Path(scratch, "net.ort").read_bytes(), ["ort", "onnx runtime", "onnxruntime"]
        F.save([F.relu(F.placeholder([1, 4], F.NCHW))], str(Path(scratch, "net.mnn")))
        yield "mnn", Path(scratch, "net.mnn").read_bytes(), ["already", "is an mnn", "like an mnn"]


def nested_ifs(depth: int) -> bytes:
    """A model with `depth` nested If nodes, joined as bytes because protobuf will not build it."""

    def field(number: int, payload: bytes) -> bytes:
        head, size = [number << 3 | 2], len(payload)
        while size > 127:
            head.append(size & 127 | 128)
            size >>= 7
        return bytes([*head, size]) + payload

    def branch(output: str, *nodes: NodeProto) -> onnx.GraphProto:
        return helper.make_graph(nodes, output, [], [make_tensor_value_info(output, FLOAT, [2])])

    model = build([], [2], [2])
    model.graph.input.append(make_tensor_value_info("flag", TensorProto.BOOL, []))
    then = onnx.AttributeProto(name="then_branch", type=onnx.AttributeProto.GRAPH).SerializeToString()
    graph = branch("leaf", make_node("Neg", ["x"], ["leaf"])).SerializeToString()
    for level in reversed(range(depth)):
        outer = branch(f"y{level}") if level else model.graph
        otherwise = branch(f"e{level}", make_node("Abs", ["x"], [f"e{level}"]))
        node = make_node("If", ["flag"], [outer.output[0].name], else_branch=otherwise).SerializeToString()
        graph = field(1, node + field(5, then + field(6, graph))) + outer.SerializeToString()
    model.ClearField("graph")
    return model.SerializeToString() + field(7, graph)


def write_bad(out: Path) -> None:
    def write(name: str, model: ModelProto | bytes, says: Sequence[str], guard: bool = False) -> None:
        (out / name).mkdir(parents=True, exist_ok=True)
        (out / name / "model.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        (out / name / "expect.json").write_text(json.dumps({"says": says, "guard": guard}) + "\n")

    @contextmanager
    def case(name: str, *says: str, guard: bool = False) -> Iterator[tuple[ModelProto, Path]]:
        model = small_net()
        yield model, out / name
        write(name, model, says, guard)

    for name, data, says in other_formats():
        write(name, data, says)

    with case("external_missing", "weights.bin") as (model, folder):
        move_weights(model, folder, "weights.bin")
        (folder / "weights.bin").unlink()
    with case("external_too_short", "short", "truncat", "incomplete", "too small", "past the end") as (model, folder):
        move_weights(model, folder, "weights.bin")
        (folder / "weights.bin").write_bytes((folder / "weights.bin").read_bytes()[:1000])
    with case("raw_data_length", "fc.weight") as (model, _):
        model.graph.initializer[2].raw_data = bytes(100)
    with case("cycle", "cycl", "circular", "depends on itself") as (model, _):
        model.graph.node[1].CopyFrom(make_node("Add", ["a", "c"], ["b"]))
    with case("undefined_input", "ghost") as (model, _):
        model.graph.node[5].input[1] = "ghost"
    with case("two_producers", "twice", "two nodes", "more than on", "multiple", "duplicate") as (model, _):
        model.graph.node.insert(2, make_node("Neg", ["a"], ["b"]))
    with case("unknown_op", "frobnicate") as (model, _):
        model.graph.node[1].op_type = "Frobnicate"
    with case("custom_domain", "com.example") as (model, _):  # a standard name, but not the standard operator
        model.graph.node[1].domain = "com.example"
        model.opset_import.append(make_opsetid("com.example", 1))
    with case("future_opset", "opset") as (model, _):
        model.opset_import[0].version = 99

    def apply(op_type: str, value: np.ndarray, x: Sequence[int], y: Sequence[int], **attributes: object) -> ModelProto:
        weight = from_array(value, "w")
        return build([make_node(op_type, ["x", "w"], ["y"], **attributes)], x, y, [weight], weight.data_type)

    write("string_tensors", apply("Concat", np.array(["cat", "dog"], object), [1], [3], axis=0), ["string"])
    hashed = apply("Mul", np.array([2**40 + 1, 3], np.int64), [2], [2])
    write("int64_needs_64_bits", hashed, ["int64", "int32", "64-bit", "64 bit", "32-bit", "32 bit"])
    write("rank_10", apply("Add", np.float32([1, 2]), [2] * 10, [2] * 10), ["rank", "dimensions", "dims", "axes"])

    outside = out.resolve() / "neighbour.bin"  # a valid weight file, so only the guard can refuse these two
    for name, location in {"external_dotdot": "../neighbour.bin", "external_absolute": outside}.items():
        with case(name, "outside", "leaves", "escape", "absolute", guard=True) as (model, _):
            outside.write_bytes(point_at(model.graph.initializer[2], location=location))
    with case("dims_overflow", "fc.weight", guard=True) as (model, _):
        model.graph.initializer[2].dims[:] = [2**61 + 8, 40]  # wraps around to the true count, 320
    with case("dims_negative", "fc.weight", guard=True) as (model, _):
        model.graph.initializer[2].dims[:] = [-8, -40]

    size = [100_000, 100_000]  # more elements than MNN can index, so leaving it unfolded is no way out
    nodes = [make_node("ConstantOfShape", ["size"], ["a"], value=from_array(np.float32([1])))]
    nodes.append(make_node("Add", ["x", "a"], ["y"]))
    fill = build(nodes, [1], size, [from_array(np.array(size, np.int64), "size")])
    write("fold_40gb", fill, ["too large", "too big", "too many", "elements", "exceeds"], guard=True)
    write("nested_200_deep", nested_ifs(200), ["nest", "deep", "depth"], guard=True)
    call = make_node("Again", ["x"], ["y"], domain="local")
    model = build([call], [2], [2], domain="local")
    model.functions.append(helper.make_function("local", "Again", ["x"], ["y"], [call], model.opset_import))
    write("recursive_function", model, ["recursive", "itself", "cycl"], guard=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    root = parser.parse_args().out
    for group, write_group in ("ordinary", write_ordinary), ("bad", write_bad):
        shutil.rmtree(root / group, ignore_errors=True)
        write_group(root / group)
        print(f"{len(list((root / group).rglob('model.onnx')))} cases in {root / group}")
