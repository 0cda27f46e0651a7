"""Plants one fault in one node of an ONNX model, in several ways."""

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

FAMILIES = [
    family.split()
    for family in (
        "Add Sub Mul Div Max Min",
        "Relu LeakyRelu Elu Sigmoid Tanh Softplus Abs Neg Erf Sin Cos Exp HardSigmoid HardSwish Softsign",
        "Sqrt Reciprocal Log Abs",
        "Floor Ceil Round",
        "Greater GreaterOrEqual Less LessOrEqual Equal",
        "And Or Xor",
        "ReduceMean ReduceMax ReduceMin ReduceL2 ReduceL1",
        "GlobalAveragePool GlobalMaxPool",
        "AveragePool MaxPool",
        "ArgMax ArgMin",
        "Softmax LogSoftmax",
    )
]
ORDERED = [
    "Sub",
    "Div",
    "Pow",
    "Mod",
    "MatMul",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "Concat",
    "Where",
    "PRelu",
]
WORDS = [
    *(["nearest", "linear"], ["constant", "reflect", "edge"], ["DCR", "CRD"], ["forward", "reverse"], ["none", "tanh"]),
    ["half_pixel", "asymmetric", "align_corners"],
    ["floor", "ceil", "round_prefer_floor"],
    ["SAME_UPPER", "SAME_LOWER"],
]
LARGEST_CONSTANT = 8


class FaultSite:
    """A node, the graph that it is in, and the constants that it can see. Each method returns whether it applied."""

    def __init__(self, node, graph, constants, rng):
        self.node, self.graph, self.constants, self.rng = node, graph, constants, rng

    def op(self):
        family = next((family for family in FAMILIES if self.node.op_type in family), None)
        if family is None or self.node.domain:
            return False
        self.node.op_type = self._choose_other(family, self.node.op_type)
        if family is FAMILIES[1]:
            del self.node.attribute[:]
        return True

    def attribute(self):
        kinds = (AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING)
        found = [a for a in self.node.attribute if a.type in kinds and a.name not in ("axis", "axes", "to")]
        if not found:
            return False
        attribute = found[self.rng.integers(len(found))]
        if attribute.type == AttributeProto.FLOAT:
            attribute.f = attribute.f * (100 if attribute.name == "epsilon" else 1.25) or 0.25
        elif attribute.type == AttributeProto.INT:
            attribute.i = 1 - attribute.i if attribute.i in (0, 1) else attribute.i + 1
        elif attribute.type == AttributeProto.INTS:
            return self._change_list(attribute)
        elif words := next((words for words in WORDS if attribute.s.decode() in words), None):
            attribute.s = self._choose_other(words, attribute.s.decode()).encode()
        else:
            return False
        return True

    def axis(self):
        for attribute in self.node.attribute:
            if attribute.name == "axis":
                attribute.i += int(self.rng.choice([-1, 1]))
                return True
            if attribute.name == "axes" and attribute.ints:
                attribute.ints[0] += int(self.rng.choice([-1, 1]))
                return True
        position = 3 if self.node.op_type == "Slice" else 1
        takes_axes = self.node.op_type.startswith("Reduce") or self.node.op_type in ("Slice", "CumSum", "Unsqueeze")
        return takes_axes and self._change_operand(lambda at, x: at == position, self._nudge)

    def constant(self):
        return self._change_operand(lambda at, x: 0 < x.size <= LARGEST_CONSTANT, self._nudge)

    def weight(self):
        return self._change_operand(lambda at, x: x.size > LARGEST_CONSTANT and x.dtype.kind == "f", self._damage)

    def swap(self):
        operands = self.node.input
        if self.node.op_type not in ORDERED or len(operands) < 2 or operands[-1] == operands[-2]:
            return False
        operands[-1], operands[-2] = operands[-2], operands[-1]
        return True

    def drop(self):
        computed = [name for name in self.node.input if name and name not in self.constants]
        if len(self.node.output) != 1 or not computed or self.node.op_type == "Identity":
            return False
        self.node.CopyFrom(helper.make_node("Identity", computed[:1], self.node.output[:], self.node.name))
        return True

    def _choose_other(self, words, word):
        return str(self.rng.choice([other for other in words if other != word]))

    def _change_list(self, attribute):
        values = attribute.ints
        if len(values) < 2:
            return False
        first, second = map(int, self.rng.choice(len(values), 2, replace=False))
        if attribute.name == "perm":
            values[first], values[second] = values[second], values[first]
        elif attribute.name == "pads" and values[first]:  # shift the window, and keep the size
            values[first] -= 1
            values[(first + len(values) // 2) % len(values)] += 1
        else:
            values[first] += 1 if values[first] < 2**31 else -1
        return True

    def _change_operand(self, fits, change):
        """Give the node a changed copy of a constant, so that its other readers keep theirs."""
        tensors = {at: self.constants[name] for at, name in enumerate(self.node.input) if name in self.constants}
        found = [(at, x) for at, tensor in tensors.items() if fits(at, x := numpy_helper.to_array(tensor))]
        if not found:
            return False
        at, array = found[self.rng.integers(len(found))]
        self.node.input[at] = "planted"
        with np.errstate(all="ignore"):
            self.graph.initializer.append(numpy_helper.from_array(change(array.copy()), "planted"))
        return True

    def _nudge(self, array):
        flat, at = array.reshape(-1), self.rng.integers(array.size)
        if array.dtype.kind == "b":
            flat[at] = not flat[at]
        elif array.dtype.kind in "iu":
            flat[at : at + 1] += np.array(self.rng.choice([-1, 1])).astype(array.dtype)
        else:
            flat[at] = flat[at] * 1.25 or 0.25
        return array

    def _damage(self, array):
        """Change one weight by the size of the largest, or the sign of one row."""
        if self.rng.random() < 0.5:
            array.reshape(-1)[self.rng.integers(array.size)] += np.abs(array).max() or 1
        else:
            array[self.rng.integers(len(array))] *= -1
        return array


KINDS = ("op", "attribute", "axis", "constant", "weight", "swap", "drop")


def list_sites(graph, rng, constants=None, outermost=None):
    """Yield each node as a `FaultSite`, with the name of the node of the main graph that it is or lies in."""
    constants = (constants or {}) | {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            constants.update((node.output[0], a.t) for a in node.attribute if a.name == "value")
            continue
        yield FaultSite(node, graph, constants, rng), outermost or node.name
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from list_sites(attribute.g, rng, constants, outermost or node.name)
