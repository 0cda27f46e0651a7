"""Single-node models for the operators on images, with each operand constant or computed, static or dynamic."""

import numpy as np
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tests.support import assert_converts

flags = st.booleans()


def one_of(*choices):
    return st.sampled_from(choices)


def ints(count, low, high):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


def noise(*shape, scale=1.0):
    return (np.random.default_rng([7, *shape]).standard_normal(shape) * scale).astype(np.float32)


def check(draw, op, opset, runs, outputs=1, gaps=(), **attributes):
    """`runs` holds the operands of each run of one loaded model. Only what they all share can be constant or static."""
    runs = runs if draw(flags) else runs[:1]
    inputs, constants, names = [], [], []
    for index, arrays in enumerate(zip(*runs)):
        first, name = arrays[0], f"x{index}"
        names.append("" if first is None else name)
        if first is None:
            continue
        if index and all(np.array_equal(first, other) for other in arrays) and draw(one_of(True, True, False)):
            constants.append(numpy_helper.from_array(first, name))
            continue
        loose = first.ndim > 1 and draw(one_of(False, False, True))
        sizes = zip(*(array.shape for array in arrays))
        shape = [None if len(set(size)) > 1 or (loose and draw(flags)) else size[0] for size in sizes]
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(first.dtype), shape))
    results = [helper.make_tensor_value_info(f"y{index}", TensorProto.UNDEFINED, None) for index in range(outputs)]
    for result in results:
        result.ClearField("type")
    given = {name: value for name, value in attributes.items() if value is not None}
    graph = helper.make_graph(
        [helper.make_node(op, names, [y.name for y in results], **given)], "g", inputs, results, constants
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    feeds = [{info.name: run[int(info.name[1:])] for info in inputs} for run in runs]
    assert_converts(model, *feeds, onnxruntime_gaps=gaps)
