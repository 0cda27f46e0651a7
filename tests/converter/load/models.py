"""Small models for the loader's tests, and ways to put them on disk."""

from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx2mnn.converter.load import load
from onnx2mnn.errors import BadFileError
from onnx2mnn.schema.net import Blob, Net, Op, Subgraph
from onnx2mnn.schema.params import If, Input, While


def parse(text, opset=17, ir_version=10):
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]> {text}')


def function(text, opset=17, header=""):
    return f'<domain: "local", {header} opset_import: ["": {opset}, "local": 1]> {text}\n'


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def holding(*tensors):
    """A model whose initializers are `tensors`. Arrays are named w0, w1, ..."""
    model = parse("g (float[2] x) => (float[2] y) { y = Relu (x) }")
    for index, tensor in enumerate(tensors):
        is_array = isinstance(tensor, np.ndarray)
        model.graph.initializer.append(numpy_helper.from_array(tensor, f"w{index}") if is_array else tensor)
    return model


def external(array, location="w.bin", name="w", **entries):
    tensor = TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def sparse(dense, name="w", find=np.flatnonzero):
    parts = numpy_helper.from_array(dense[dense != 0], name), numpy_helper.from_array(find(dense).astype(np.int64))
    return helper.make_sparse_tensor(*parts, dense.shape)


def save(folder, model, name="model.onnx"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    return folder / name


def field(number, payload):
    """A length-delimited protobuf field, for messages that protobuf itself will not build."""
    head, size = [number << 3 | 2], len(payload)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + payload


def weights_of(source):
    with load(source) as model:
        return [model.tensor(tensor).read() for tensor in model.proto.graph.initializer]


def assert_refused(source, words):
    with pytest.raises(BadFileError, match=words) as caught:
        load(source)
    message = str(caught.value)
    assert ("the model" if isinstance(source, onnx.ModelProto) else source.name) in message
    assert "; " in message and message.isprintable()


def link(path, target):
    with suppress(OSError):
        path.symlink_to(target)
    if not path.is_symlink():  # Wine reports success
        pytest.skip("this system does not let us make symbolic links")


def small_net():
    """An MNN model with a constant, and an If whose branch holds a While."""

    def given(name, index):
        return Op(type="Input", name=name, outputs=[index], main=Input(dims=[2]))

    def subgraph(name, *ops):
        return Subgraph(name=name, inputs=[0], outputs=[len(ops)], tensors=["a", "b"], ops=[given("a", 0), *ops])

    loop = Op(type="While", name="loop", inputs=[0], outputs=[1], main=While(body_graph="body"))
    ops = [
        given("x", 0),
        Op(type="Const", name="w", outputs=[1], main=Blob(dims=[80], float32s=noise(80))),
        Op(type="If", name="y", inputs=[0, 1], outputs=[2], main=If(then_graph="then", else_graph="body")),
    ]
    return Net(
        ops=ops, tensors=["x", "w", "y"], output_names=["y"], subgraphs=[subgraph("body"), subgraph("then", loop)]
    )
