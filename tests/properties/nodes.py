"""One node, with operands that a function makes for several sizes. What differs between the runs is dynamic."""

import numpy as np
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests.properties.gaps import OPSET_29
from tests.support import assert_converts

SEEDS = st.integers(0, 2**32)
MICROSOFT = "com.microsoft"


class Chance:
    """Random choices and data. `size` changes from run to run if the model is dynamic; `pick` is for the model."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dynamic, self.empties = self.pick(False, True), self.pick(False, False, True)
        self._sizes = {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def size(self, name, low=None, high=5):
        low = int(not self.empties) if low is None else low
        return self._sizes.setdefault(name, self.between(low, high))

    def shape(self, rank, low=None, high=4):
        return [self.size(axis, low, high) for axis in range(rank)]

    def next_run(self):
        if self.dynamic:
            self._sizes = {name: size for name, size in self._sizes.items() if self.pick(False, False, True)}

    def floats(self, *shape):
        return np.asarray(self.rng.normal(size=shape), np.float32)

    def data(self, shape, dtype):
        """Few distinct values, so that there are ties and zeros."""
        values = self.rng.integers(-3, 4, shape)
        return np.asarray(values > 0 if dtype == "bool" else values / 2 if "float" in dtype else values).astype(dtype)

    def indices(self, shape, length, dtype="int64", negative=True):
        return np.asarray(self.rng.integers(-length * negative, max(length, 1), shape), dtype)


def assert_node_converts(chance, op_type, operands, outputs=1, *, opset=21, domain="", gaps=(), **attributes):
    """`operands()` gives the inputs of one run, with None for an absent one. Some become constants."""
    runs = []
    for _ in range(3 if chance.dynamic else 1):
        runs.append([None if x is None else np.asarray(x) for x in operands()])
        chance.next_run()
    names = ["" if x is None else f"x{i}" for i, x in enumerate(runs[0])]
    inputs, constants = [], []
    for name, *arrays in zip(names, *runs):
        if name and all(np.array_equal(x, arrays[0]) for x in arrays) and chance.pick(False, True):
            constants.append(numpy_helper.from_array(arrays[0], name))
        elif name:
            shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in arrays))]
            inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(arrays[0].dtype), shape))
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    infos = [helper.make_empty_tensor_value_info(name) for name in results if name]
    nodes = [node]
    if chance.pick(False, True):  # some kernels go wrong only when their result is not an output of the model
        constants.append(numpy_helper.from_array(np.int64([0]), "front"))
        operand, axes = (["front"], None) if opset >= 13 else ([], [0])
        nodes += [helper.make_node("Unsqueeze", [y.name, *operand], [y.name + "_moved"], axes=axes) for y in infos]
        infos = [helper.make_empty_tensor_value_info(info.name + "_moved") for info in infos]
    imports = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "g", inputs, infos, constants), opset_imports=imports, ir_version=10
    )
    feeds = [{info.name: run[names.index(info.name)] for info in inputs} for run in runs]
    assert_converts(model, *feeds, onnxruntime_gaps=[*gaps, OPSET_29] if opset == 29 else gaps)
