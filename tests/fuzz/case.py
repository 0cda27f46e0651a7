"""A generated model with its calls, and its form as ONNX text and as a test."""

import json
from typing import NamedTuple

import numpy as np

from tests.support import model_of

TYPE_NAMES = {"float32": "float", "float64": "double"}


class Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict

    @property
    def bodies(self):
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}


class Graph(NamedTuple):
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    def all_nodes(self):
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def names_read(self):
        """The names that it, or a graph inside it, reads or returns."""
        names = set(self.outputs)
        for node in self.nodes:
            names.update(node.inputs, *(body.names_read() for body in node.bodies.values()))
        return names

    def pruned(self):
        """The graph without the nodes that no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                bodies = {name: body.pruned() for name, body in node.bodies.items()}
                kept.append(node._replace(attributes=node.attributes | bodies) if bodies else node)
                needed.update(node.inputs, *(body.names_read() for body in bodies.values()))
        return self._replace(nodes=tuple(reversed(kept)))


class Case(NamedTuple):
    """Every name in it is defined once, whatever the depth of its graph."""

    graph: Graph
    types: dict[str, tuple[np.dtype, tuple[int | None, ...]]]
    """The declared types and shapes, with None for a dynamic size. Other values are left to inference."""
    constants: dict[str, np.ndarray]
    calls: list[dict[str, np.ndarray]]
    """The feeds of each call on the one loaded module."""
    opset: int = 21

    def pruned(self):
        graph = self.graph.pruned()
        read = graph.names_read()
        inputs = tuple(name for name in graph.inputs if name in read)
        return self._replace(
            graph=graph._replace(inputs=inputs),
            constants={name: data for name, data in self.constants.items() if name in read},
            calls=[{name: feeds[name] for name in inputs} for feeds in self.calls],
        )

    def model(self):
        return model_of(self.text(), self.opset, self.constants)

    def text(self):
        return self._graph_text(self.graph, "    ")

    def as_test(self, name, excuse=""):
        """The source of a test that needs `assert_converts` and NumPy as `np`."""
        lines = [f"def test_{name}():", f'    text = """{self.text()}"""', "    runs = ["]
        lines += [f"        {_dict_source(feeds)}," for feeds in self.calls]
        options = f", weights={_dict_source(self.constants)}" * bool(self.constants)
        options += f", opset={self.opset}" * (self.opset != 21) + f", onnxruntime_fails={excuse!r}" * bool(excuse)
        return "\n".join([*lines, "    ]", f"    assert_converts(text, *runs{options})"])

    def _graph_text(self, graph, indent):
        inputs, outputs = (", ".join(map(self._declaration, names)) for names in (graph.inputs, graph.outputs))
        lines = [f"{indent}    {self._node_text(node, indent + '    ')}" for node in graph.nodes]
        return "\n".join([f"g ({inputs}) => ({outputs}) {{", *lines, f"{indent}}}"])

    def _declaration(self, name):
        if name not in self.types:
            return name
        dtype, sizes = self.types[name]
        shape = f"[{','.join('?' if size is None else str(size) for size in sizes)}]" if sizes else ""
        return f"{TYPE_NAMES.get(dtype.name, dtype.name)}{shape} {name}"

    def _node_text(self, node, indent):
        attributes = ", ".join(
            f"{name} = {self._graph_text(value, indent) if isinstance(value, Graph) else json.dumps(value)}"
            for name, value in node.attributes.items()
        )
        inputs = ", ".join(name or '""' for name in node.inputs)
        return f"{', '.join(node.outputs)} = {node.op} {f'<{attributes}> ' * bool(attributes)}({inputs})"


def _dict_source(arrays):
    return "{" + ", ".join(f'"{name}": {_array_source(array)}' for name, array in arrays.items()) + "}"


def _array_source(array):
    if not array.size or (array.size > 8 and array.tobytes() == array.flat[0].tobytes() * array.size):
        filling = _numbers(array.flat[0]) if array.size else 0
        return f"np.full({array.shape}, {filling}, np.{array.dtype})"
    return f"np.{array.dtype}({_numbers(array)})"


def _numbers(array):
    if array.ndim:
        return f"[{', '.join(map(_numbers, array))}]"
    return str(array).replace("inf", "np.inf").replace("nan", "np.nan")
