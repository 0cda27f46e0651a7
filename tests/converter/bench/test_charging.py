"""Which node pays for each of the runtime's commands."""

from onnx2mnn.converter.bench.charging import UNNAMED, Command, name_loops, sum_by_node, sum_by_op_type
from onnx2mnn.schema.net import Net, Op


def net_of(*ops, outputs=()):
    """Each op is (name, type, the numbers of the ops that it reads), and follows one input."""
    listed = [("x", "Input", []), *ops]
    made = [Op(name=name, type=kind, inputs=inputs, outputs=[at]) for at, (name, kind, inputs) in enumerate(listed)]
    return Net(ops=made, tensors=[f"t{at}" for at in range(len(made))], output_names=list(outputs))


def charged(net, *commands):
    return {row.node: (row.ms, row.copy_ms) for row in sum_by_node([Command(*command) for command in commands], net)}


def test_a_merged_copy_goes_to_the_op_that_rearranges():
    net = net_of(("turn", "Permute", [0]), ("flat", "Reshape", [1]), ("c", "ConvertTensor", [2]), ("c", "Conv", [3]))
    assert charged(net, ("c_raster_0", "Raster", 2), ("c", "Conv", 5)) == {"turn": (2, 2), "c": (5, 0)}


def test_unpacking_goes_to_the_node_whose_layout_it_undoes():
    net = net_of(("c", "Conv", [0]), ("c", "ConvertTensor", [1]), ("norm", "LayerNorm", [2]))
    commands = ("c", "Conv", 5), ("norm_raster_0", "Raster", 2), ("norm", "LayerNorm", 1)
    assert charged(net, *commands) == {"c": (7, 2), "norm": (1, 0)}


def test_two_copies_go_to_their_causes_in_order_and_three_are_shared():
    net = net_of(("q", "Permute", [0]), ("k", "StridedSlice", [0]), ("m", "MatMul", [1, 2]))
    copies = [("m_raster_0", "Raster", 1), ("m_raster_1", "Raster", 3)]
    assert charged(net, *copies) == {"q": (1, 1), "k": (3, 3)}
    assert charged(net, *copies, ("m_raster_2", "Raster", 2)) == {"q": (3, 3), "k": (3, 3)}


def test_a_view_that_needs_no_copy_and_a_stack_of_sizes_pay_nothing():
    sizes = ("size", "Shape", [0]), ("stack", "Pack", [1])
    net = net_of(*sizes, ("view", "Reshape", [0, 2]), ("turn", "Permute", [0]), ("sum", "BinaryOp", [3, 4, 2]))
    assert charged(net, ("sum_raster_0", "Raster", 4)) == {"turn": (4, 4)}


def test_an_output_is_copied_at_its_own_op():
    net = net_of(("join", "Concat", [0, 0]), ("last", "Reshape", [1]), outputs=["t2"])
    assert charged(net, ("last_raster_0", "Raster", 4)) == {"join": (4, 4)}


def test_names_that_look_like_the_runtimes_and_missing_ones():
    net = net_of(("a_raster_1", "UnaryOp", [0]), ("", "UnaryOp", [1]))
    commands = ("a_raster_1", "UnaryOp", 1), ("_raster_7", "UnaryOp", 2)
    assert charged(net, *commands) == {"a_raster_1": (1, 0), UNNAMED: (2, 0)}


def test_a_loop_is_counted_as_the_op_that_it_stands_for():
    net = net_of(("m", "MatMul", [0, 0]), ("other", "Reduction", [1]))
    commands = [Command("m_raster_1", "While", 1), Command("m", "MatMul", 2), Command("other_raster_0", "While", 4)]
    assert sum_by_op_type(name_loops(commands, net)) == [("While", 4, 1), ("MatMul", 3, 2)]
