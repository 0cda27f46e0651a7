"""Small random networks, in which fusions, reshapings and packed layouts meet in every order."""

import numpy as np
from hypothesis import given
from onnx import TensorProto, helper, numpy_helper

from tests.properties.nodes import SEEDS, Chance
from tests.support import assert_converts


class Network:
    """Grows a graph of [N, C, ...] values. Each step takes a value and its channel count, and returns the same."""

    def __init__(self, chance, rank):
        self.c, self.rank, self.nodes, self.weights, self.values = chance, rank, [], [], []

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else self.const(x) for x in inputs]
        results = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def const(self, data):
        array = np.float32(data) if isinstance(data, float) else np.asarray(data)
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def factor(self, channels):
        ones = [1] * (self.rank - 2)
        shape = self.c.pick([], [1], [1, 1, *ones], [channels, *ones], [1, channels, *ones])
        return np.asarray(self.c.rng.uniform(0.5, 1.5, shape) * self.c.pick(1, -1), np.float32)

    def convolution(self, x, channels):
        c = self.c
        group, kernel, transposed = c.pick(1, 1, channels), c.pick(1, 3), c.pick(False, False, True)
        outputs = channels if group > 1 else c.pick(channels, 1, 5, 17)
        shape = [channels, outputs // group] if transposed else [outputs, channels // group]
        weight = c.floats(*shape, *[kernel] * (self.rank - 2))
        weight /= np.float32(np.sqrt(weight.size / outputs))
        pads = [kernel // 2] * 2 * (self.rank - 2)
        if not transposed and c.pick(False, True):
            x, pads = self.op("Pad", x, np.int64([0, 0, *pads[::2]] * 2), c.pick(0.0, 0.0, 1.0)), [0] * len(pads)
        bias = c.pick([], [c.floats(outputs)])
        return self.op("ConvTranspose" if transposed else "Conv", x, weight, *bias, group=group, pads=pads), outputs

    def channels_last(self, x, channels):
        y = self.op("Transpose", x, perm=[0, *range(2, self.rank), 1])
        for _ in range(self.c.between(0, 2)):
            if channels > 4 and self.c.pick(False, True):
                y = self.op("LayerNormalization", y, self.c.floats(channels), epsilon=0.1)
            else:
                weight = self.c.floats(channels, self.c.pick(channels, 6)) / np.float32(np.sqrt(channels))
                y, channels = self.op("MatMul", y, weight), weight.shape[1]
            y = self.op(self.c.pick("Add", "Mul"), y, self.c.floats(*self.c.pick([channels], [])))
            y = self.c.pick(lambda v: v, lambda v: self.activation(v, 0)[0])(y)
        return self.op("Transpose", y, perm=[0, self.rank - 1, *range(1, self.rank - 1)]), channels

    def affine(self, x, channels):
        op = self.c.pick("Add", "Sub", "Mul", "Mul", "Div", "PRelu", "Max")
        operands = [x, self.factor(channels)]
        return self.op(op, *operands[:: 1 if op in ("Div", "PRelu") else self.c.pick(1, -1)]), channels

    def batch_norm(self, x, channels):
        statistics = [self.c.floats(channels) for _ in range(3)]
        return self.op("BatchNormalization", x, *statistics, np.abs(self.c.floats(channels)) + 1), channels

    def activation(self, x, channels):
        name = self.c.pick("Relu", "Relu", "Clip", "LeakyRelu", "Tanh", "HardSwish", "HardSigmoid", "Gelu", "Silu")
        if name == "Silu":
            return self.op("Mul", x, self.op("Sigmoid", x)), channels
        return self.op(name, x, *([0.0, self.c.pick(6.0, 1.0)] if name == "Clip" else [])), channels

    def residual(self, x, channels):
        other = self.c.pick(*(name for name, count in self.values if count in (1, channels)))
        return self.op(self.c.pick("Add", "Add", "Sub", "Max"), *[x, other][:: self.c.pick(1, -1)]), channels

    def gate(self, x, channels):
        axes = self.c.pick(list(range(2, self.rank)), [1], [self.rank - 1], list(range(self.rank)))
        pooled = self.op(self.c.pick("ReduceMean", "ReduceMax"), x, np.int64(axes))
        return self.op("Mul", *[x, self.op("Sigmoid", pooled)][:: self.c.pick(1, -1)]), channels

    def join(self, x, channels):
        other, more = self.c.pick(*self.values)
        return self.op("Concat", x, other, axis=1), channels + more

    def part(self, x, channels):
        if channels == 1:
            return self.op("Softmax", x, axis=-1), 1
        sizes = [first := self.c.between(1, channels - 1), channels - first]
        which = self.c.pick(0, 1)
        return self.op("Split", x, np.int64(sizes), outputs=2, axis=1)[which], sizes[which]

    def pool(self, x, channels):
        window = {"kernel_shape": [3] * (self.rank - 2), "pads": [1] * 2 * (self.rank - 2)}
        return self.op(self.c.pick("MaxPool", "AveragePool"), x, **window), channels

    def flattened(self, x, channels):
        flat = self.activation(self.op("Reshape", x, np.int64([0, self.c.pick(channels, 1), -1])), 0)[0]
        return self.op("Reshape", flat, self.op("Shape", x)), channels

    def select(self, x, channels):
        return self.op("Where", self.op("Greater", x, 0.0), x, self.op("Mul", x, self.factor(channels))), channels


STEPS = [
    *["convolution", "affine", "activation"] * 3,
    *("channels_last", "batch_norm", "residual", "residual", "gate", "join", "part", "pool", "flattened", "select"),
]


@given(SEEDS)
def test_networks(seed):
    c = Chance(seed)
    net, channels = Network(c, c.pick(3, 4, 4)), c.pick(1, 3, 8, 20)
    net.values.append(("x", channels))
    for _ in range(c.between(2, 9)):
        source = c.pick(net.values[-1], net.values[-1], net.values[-1], c.pick(*net.values))
        net.values.append(getattr(net, c.pick(*STEPS))(*source))
    runs = []
    for _ in range(3 if c.dynamic else 1):
        batch, *area = c.shape(net.rank - 1, 1, 5)
        runs.append({"x": c.floats(min(batch, 2), channels, *area)})
        c.next_run()
    shape = [None if c.dynamic and axis != 1 else size for axis, size in enumerate(runs[0]["x"].shape)]
    outputs = dict.fromkeys([net.values[-1][0], c.pick(net.values[-1], c.pick(*net.values[1:]))[0]])
    graph = helper.make_graph(
        net.nodes,
        "g",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        net.weights,
    )
    assert_converts(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), *runs)
