"""Names what a search has done for half precision by the model's nodes, so that it can be saved, edited and replayed.

A plan's own ids and indices change with the widths of the weights, and from one release to the next.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from onnx2mnn.converter.optimize.job import SearchJob
from onnx2mnn.errors import printable
from onnx2mnn.option import need
from onnx2mnn.schema.net import Net, graphs_of
from onnx2mnn.transforms.backend.plan import Pin, Plan


class ScaledValue(NamedTuple):
    """A value that is divided by two to the `exponent`. `value` numbers the floats that the node computes."""

    node: str
    value: int
    exponent: int


class Float32Node(NamedTuple):
    """A node that runs in float32. With neither list, all of it does.

    The lists number the results of the runtime's ops that the node has become. Those in `stored` are pinned behind a
    Cast; see `Pin`.
    """

    node: str
    results: Sequence[int] = ()
    stored: Sequence[int] = ()


class Repairs(NamedTuple):
    steps_recurrent: bool = False
    scaled: Sequence[ScaledValue] = ()
    float32: Sequence[Float32Node] = ()


def describe_repairs(job: SearchJob, plan: Plan) -> Repairs:
    """Return the plan's decisions for half precision, by node."""
    values = _list_values(job, plan) if plan.exponents else {}
    scaled = [
        ScaledValue(node, at, plan.exponents[id_])
        for node, ids in values.items()
        for at, id_ in enumerate(ids)
        if id_ in plan.exponents
    ]
    rows = []
    for node, tensors in _list_tensors(job.compile(plan, "pin").net).items() if plan.pins else ():
        numbers = ([at for at, x in enumerate(tensors) if Pin(*x, cast) in plan.pins] for cast in (False, True))
        rows.append(Float32Node(node, *numbers))
    return Repairs(plan.steps_recurrent, scaled, [row for row in rows if row.results or row.stored])


def apply_scaling(job: SearchJob, plan: Plan, repairs: Repairs) -> Plan:
    """Return `plan` with all of the repairs but the pins, which need the net that this plan compiles to."""
    plan = plan._replace(steps_recurrent=repairs.steps_recurrent)
    values = _list_values(job, plan) if repairs.scaled else {}
    rows = [row for row in repairs.scaled if row.value < len(values.get(row.node, ()))]
    _note_unmatched(job, [row.node for row in repairs.scaled if row not in rows], len(repairs.scaled))
    return plan._replace(exponents={values[row.node][row.value]: row.exponent for row in rows})


def find_pins(job: SearchJob, net: Net, repairs: Repairs, possible: Collection[Pin]) -> frozenset[Pin]:
    """Return those of the `possible` pins that the repairs name. If a node's numbers do not fit, it is pinned whole."""
    tensors, pins, unmatched = _list_tensors(net), set[Pin](), []
    for node, *numbers in repairs.float32:
        own = {(at, cast): Pin(*x, cast) for at, x in enumerate(tensors.get(node, ())) for cast in (False, True)}
        own = {key: pin for key, pin in own.items() if pin in possible}
        named = {(at, cast) for cast, listed in zip((False, True), numbers) for at in listed}
        pins.update(own[key] for key in (named if named and named <= own.keys() else own))
        unmatched += [] if own else [node]
    _note_unmatched(job, unmatched, len(repairs.float32))
    return frozenset(pins)


def _note_unmatched(job: SearchJob, nodes: Sequence[str], total: int) -> None:
    for node in nodes:
        need(len(nodes) < total, f"the plan names the node {node}, and the samples run no floats of such a node")
        job.notes.add("half-precision", "the plan names this node, but the samples run no such floats of it", node)


def _list_values(job: SearchJob, plan: Plan) -> Mapping[str, list[int]]:
    """Return the ids of each node's floats, as rescaling finds them."""
    values = defaultdict[str, list[int]](list)
    for op in job.compile(plan, "rescale").graph.walk():
        values[printable(op.origin.node)] += [y.id for y in op.outputs if y.is_float]
    return values


def _list_tensors(net: Net) -> Mapping[str, list[tuple[str, int]]]:
    """Return the results of each node's ops. A constant counts to the node that first reads it."""
    tensors = defaultdict(list)
    for name, graph in graphs_of(net).items():
        readers = {index: op.name for op in reversed(graph.ops) for index in op.inputs or ()}
        for op in graph.ops:
            for index in op.outputs or ():
                tensors[printable(op.name or readers.get(index, ""))].append((name, index))
    return tensors
