"""Make a failing case small, while it stays valid and fails in the same way."""

import numpy as np

from tests.fuzz.evaluation import Evaluator
from tests.fuzz.judging import Trial
from tests.fuzz.tensors import Invalid

MOST_TRIES = 400


def shrink(case, disabled=(), backends=()):
    """The smallest case found that fails as `case` does, with the guards of the quirks `disabled` switched off."""
    failure, tries, shrunk = _failure_of(case, disabled, backends), 0, True
    largest = max(x.data.size for x in Evaluator(case.types).run_case(case)[0].values())
    cost = 1 if largest < 10**4 else 8 if largest < 10**6 else 40  # a try on a huge tensor takes a second
    while shrunk:
        shrunk = False
        for kind in (_fewer_calls, _other_outputs, _cuts, _bypasses, _smaller_inputs, _fixed_sizes):
            position = 0
            while tries < MOST_TRIES and position < len(candidates := list(kind(case))):
                for candidate in candidates[position:]:
                    tries += cost
                    if _failure_of(candidate := candidate.pruned(), disabled, backends) == failure:
                        case, shrunk = candidate, True
                        break
                    position += 1
                    if tries >= MOST_TRIES:
                        break
    return case


def _failure_of(case, disabled, backends):
    try:
        Evaluator(case.types).run_case(case)
    except (Invalid, TypeError, LookupError):  # bypassing a node may change a type or a rank, or leave a name undefined
        return None
    if not case.graph.inputs:
        return None
    outcome, detail, *_ = Trial(case, backends).judge(disabled)
    return outcome, detail.partition(":")[0] if outcome == "refused" else ""


def _with_graph(case, **changes):
    return case._replace(graph=case.graph._replace(**changes))


def _fewer_calls(case):
    for index in range(len(case.calls) if len(case.calls) > 1 else 0):
        yield case._replace(calls=case.calls[:index] + case.calls[index + 1 :])


def _other_outputs(case):
    """Keep one output, drop one, or end the graph at an earlier value."""
    outputs = case.graph.outputs
    for node in case.graph.nodes:
        yield from (_with_graph(case, outputs=(name,)) for name in node.outputs if (name,) != outputs)
    for name in outputs if len(outputs) > 2 else ():
        yield _with_graph(case, outputs=tuple(other for other in outputs if other != name))


def _cuts(case):
    """Make a node's results constants, or else inputs, with the values that they had."""
    scopes = Evaluator(case.types).run_case(case)
    for node in reversed(case.graph.nodes):
        values = {name: [scope[name].data for scope in scopes] for name in node.outputs}
        if set(values) & set(case.graph.outputs) or any(arrays[0].size > 10**6 for arrays in values.values()):
            continue
        rest = _with_graph(case, nodes=tuple(other for other in case.graph.nodes if other is not node))
        if all(a.dtype == np.int64 and np.array_equal(a, arrays[0]) for arrays in values.values() for a in arrays):
            yield rest._replace(constants=case.constants | {name: arrays[0] for name, arrays in values.items()})
        calls = [feeds | {name: values[name][call] for name in values} for call, feeds in enumerate(case.calls)]
        types = {name: (arrays[0].dtype, (None,) * arrays[0].ndim) for name, arrays in values.items()}
        yield _with_graph(rest, inputs=(*case.graph.inputs, *values))._replace(calls=calls, types=case.types | types)


def _bypasses(case):
    """At any depth, let the readers of a node read its first operand instead."""

    def without(graph, node):
        def renamed(names):
            return tuple(node.inputs[0] if name == node.outputs[0] else name for name in names)

        nodes = []
        for other in graph.nodes:
            if other is node and node.outputs[0] in graph.outputs:
                nodes.append(node._replace(op="Identity", inputs=node.inputs[:1], attributes={}))
            elif other is not node:
                bodies = {name: without(body, node) for name, body in other.bodies.items()}
                nodes.append(other._replace(inputs=renamed(other.inputs), attributes=other.attributes | bodies))
        return graph._replace(nodes=tuple(nodes))

    for node in case.graph.all_nodes():
        if len(node.outputs) == 1 and node.op not in ("Identity", "Shape", "If", "Loop"):
            yield case._replace(graph=without(case.graph, node))


def _dims(case, name):
    return list(zip(*(feeds[name].shape for feeds in case.calls)))


def _smaller_inputs(case):
    """Shorten together all axes of the inputs that have the same sizes."""
    for sizes in sorted({sizes for name in case.graph.inputs for sizes in _dims(case, name)}, reverse=True):
        for most in sorted({1, max(sizes) // 2, max(sizes) - 1} & set(range(1, max(sizes)))):
            calls, types = [{} for _ in case.calls], dict(case.types)
            for name in case.graph.inputs:
                cut = [own == sizes for own in _dims(case, name)]
                for old, new in zip(case.calls, calls):
                    new[name] = np.array(old[name][tuple(slice(most if short else None) for short in cut)])
                dtype, declared = types[name]
                types[name] = dtype, tuple(most if short and size else size for short, size in zip(cut, declared))
            yield case._replace(calls=calls, types=types)


def _fixed_sizes(case):
    """Declare the sizes of an input that are the same in every call."""
    for name in case.graph.inputs:
        dtype, declared = case.types[name]
        fixed = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in _dims(case, name))
        if fixed != declared:
            yield case._replace(types=case.types | {name: (dtype, fixed)})
