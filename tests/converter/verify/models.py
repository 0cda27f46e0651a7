"""Small models, and ways to damage what they convert to."""

import numpy as np
import onnx

import onnx2mnn
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.writer import to_bytes
from tests.support import model_of

BUNDLED = {"onnx_engine": "reference", "mnn_engine": "reference"}
REAL = {"onnx_engine": "onnxruntime", "mnn_engine": "mnn"}


def converted(folder, text, weights=None, opset=21, **options):
    """The paths of the saved model and of its conversion."""
    onnx.save(model_of(text, opset, weights), folder / "model.onnx")
    return folder / "model.onnx", onnx2mnn.convert(folder / "model.onnx", **options).path


def stack(layers=12, width=16):
    """The text and weights of a network whose layers are named layer0, layer1 and so on."""
    rng, body, weights = np.random.default_rng(0), "", {}
    for i in range(layers):
        weights[f"w{i}"] = (rng.standard_normal((width, width, 3, 3)) * np.sqrt(2 / 9 / width)).astype(np.float32)
        weights[f"b{i}"] = np.full(width, 0.1, np.float32)
        body += f"[layer{i}] c{i} = Conv <pads = [1, 1, 1, 1]> (x{i}, w{i}, b{i}) [relu{i}] x{i + 1} = Relu (c{i})\n"
    return f"g (float[n,{width},6,6] x0) => (float[n,{width},6,6] x{layers}) {{ {body} }}", weights


def rewrite(path, change):
    """Apply `change` to the net in a .mnn file."""
    net = read_model(path).net
    change(net)
    path.write_bytes(to_bytes(net))


def op_named(net, name, op_type):
    return next(op for op in net.ops if op.name == name and op.type == op_type)


def alter_weight(path, name, by=1.0):
    def change(net):
        table = op_named(net, name, "Convolution").main
        table.weight = np.array(table.weight)
        table.weight[4] += by

    rewrite(path, change)


def as_foreign(net, rename=()):
    """Make a net look like another converter's: no metadata, no node names, and none of the names in `rename`."""
    net.extra_info = None
    net.tensors = [f"t{index}" if name in rename else name for index, name in enumerate(net.tensors)]
    for op in net.ops:
        op.name = net.tensors[op.outputs[0]]
