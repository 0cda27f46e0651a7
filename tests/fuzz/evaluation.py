"""Evaluate a case in NumPy, to see that it stays inside the promise and how much rounding can move its outputs.

The kernels are those of the bundled ONNX executor. They steer the generator, and are not the truth.
"""

import numpy as np

from tests.fuzz import promise
from tests.fuzz.rounding import is_exact
from tests.fuzz.tensors import DETERMINED, DOUBLE, FLOAT, HALF, compute, require, tensor_of

MOST_TRIPS = 8


class Evaluator:
    """Runs nodes on a dict of tensors. With a `Noise`, it adds rounding errors to all that is not exact.

    It raises `Invalid` for what is outside the promise. A noisy run is not held to the promise.
    """

    def __init__(self, types, noise=None):
        self.types, self.noise = types, noise

    def run_case(self, case):
        """All values of the main graph, for each call."""
        constants = {name: constant_of(data) for name, data in case.constants.items()}
        scopes = [constants | {name: tensor_of(x, "input") for name, x in feeds.items()} for feeds in case.calls]
        with np.errstate(all="ignore"):
            for scope in scopes:
                for name in case.graph.inputs:
                    promise.check_input(scope[name])
                outputs = self.run_graph(case.graph, scope)
                require(self.noise or all(map(promise.may_be_output, outputs)))
        return scopes

    def run_graph(self, graph, scope):
        for node in graph.nodes:
            scope.update(zip(node.outputs, self.run_node(node, scope)))
        return [scope[name] for name in graph.outputs]

    def run_node(self, node, scope):
        inputs = [scope[name] if name else None for name in node.inputs]
        if node.op in ("If", "Loop"):
            return self._run_control(node, scope, inputs)
        given = [x for x in inputs if x is not None]
        if not self.noise:
            promise.check_operands(node, given)
        outputs = [tensor_of(y) for y in compute(node, [x and x.data for x in inputs])]
        if not self.noise:
            declared = self.types.get(node.inputs[0])
            promise.check_results(node, given, outputs, static=bool(declared) and None not in declared[1])
        exact = outputs[0].data.dtype.kind != "f" or is_exact(node, given, outputs[0])
        if self.noise and outputs[0].data.dtype == FLOAT and self.noise.rounds_weights(node, given):
            exact = False
        if not exact and self.noise and _rounds(node, given):
            outputs = [tensor_of(y) for y in self.noise.results_of(node, inputs)]
        return [promise.with_history(node, given, y._replace(exact=exact or y.data.dtype.kind != "f")) for y in outputs]

    def _run_control(self, node, scope, inputs):
        """The converter must allow for every branch and trip, so some facts come from all that a body could read."""
        if node.op == "If":
            require(inputs[0].data.size == 1)
            results = self._run_body(node.attributes["then_branch" if inputs[0].data else "else_branch"], scope)
        else:
            results = self._loop(node.attributes["body"], scope, *inputs)
        bodies = node.bodies.values()
        read = set(node.inputs).union(*(body.names_read() for body in bodies))
        hashed = any(scope[name].hashed for name in read if name in scope)
        hashed |= any(inner.op in ("BitShift", "ReduceProd") for body in bodies for inner in body.all_nodes())
        return [carried(y)._replace(hashed=hashed or y.hashed) for y in results]

    def _run_body(self, body, scope, *arguments):
        arguments = [carried(x) for x in arguments]
        results = self.run_graph(body, scope | dict(zip(body.inputs, arguments, strict=True)))
        for name, value in zip((*body.inputs, *body.outputs), (*arguments, *results)):
            if name in self.types:
                dtype, sizes = self.types[name]
                require(value.data.dtype == dtype and value.data.ndim == len(sizes))
                require(all(size in (None, actual) for size, actual in zip(sizes, value.data.shape)))
        return results

    def _loop(self, body, scope, trips, going, *state):
        rows, going = [], going or tensor_of(np.array(True))
        while (trips is None or len(rows) < trips.data) and going.data:
            require(len(rows) < MOST_TRIPS)
            going, *results = self._run_body(body, scope, tensor_of(np.array(len(rows))), going, *state)
            require(going.data.size == 1)
            state = results[: len(state)]
            rows.append(results[len(state) :])
        stacked = []
        for index, name in enumerate(body.outputs[1 + len(state) :]):
            parts = [row[index] for row in rows]
            if parts:
                require(len({part.data.shape for part in parts}) == 1)
                stacked.append(_stacked(parts))
            else:  # ONNX gives such an output a shape only through the body's declaration
                require(name in self.types and None not in self.types[name][1])
                stacked.append(tensor_of(np.zeros((0, *self.types[name][1]), self.types[name][0])))
        return [*state, *stacked]


def constant_of(data):
    """A double is exact only if a pair of floats holds it with room to spare."""
    x = tensor_of(data, "constant")
    return x._replace(exact=not (np.frexp(data)[0] * 2**40 % 1).any()) if data.dtype == DOUBLE else x


def carried(x):
    """A tensor as it enters or leaves a subgraph, where another branch or trip may have given it another history."""
    spoiled = None if x.spoiled is None else np.array(True)
    return x._replace(source="node", layered=True, batched=False, bounded=False, spoiled=spoiled)


def _stacked(parts):
    return tensor_of(np.stack([part.data for part in parts]))._replace(
        exact=all(part.exact for part in parts),
        origin=parts[0].origin,
        overflowed=any(part.overflowed for part in parts),
        hashed=any(part.hashed for part in parts),
        spoiled=next((part.spoiled for part in parts if part.spoiled is not None), None),
    )


def _rounds(node, inputs):
    """Whether the node itself has an error, and does not only pass on that of its operands."""
    dtype = inputs[0].data.dtype
    if node.op == "Cast":
        return dtype not in (FLOAT, HALF)
    return node.op not in DETERMINED or "reduction" in node.attributes or (node.op == "Mod" and dtype != FLOAT)
