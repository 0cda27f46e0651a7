"""Charges the time of the runtime's commands to the ONNX nodes that cause them.

An op of our files is named after its node. The runtime turns each op into commands, and names those `<op>` or
`<op>_raster_<number>`. An op that only moves data gets no command: its result is copied, by a `Raster` command, when
another op needs it. That copy bears the name of the op that needs it, so its cause has to be found in the file.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from onnx2mnn.converter.bench.report import NodeTime, OpTime
from onnx2mnn.schema.net import Net

UNNAMED = "(unnamed)"
_COPY = "Raster"
_VIEW, _LAYOUT, _REARRANGEMENT = range(3)
_JOINS = ("Concat", "Pack")
_MOVES = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "ExpandDims", "Flatten", "Identity"), _VIEW),
    "ConvertTensor": _LAYOUT,
    **dict.fromkeys((*_JOINS, "Permute", "Transpose", "Slice", "SliceTf", "StridedSlice", "Unpack"), _REARRANGEMENT),
    **dict.fromkeys(("Padding", "Tile", "BroadcastTo", "DepthToSpace", "SpaceToDepth", "Crop"), _REARRANGEMENT),
}
"""The ops that only move data. Where several are merged into one copy, the one that ranks highest is its cause."""
_LOOP = "While"
_LOOPED = "MatMul", "BatchMatMul", "GatherV2", "Gather", "GatherND", "GatherElements", "ScatterNd", "LSTM", "BinaryOp"
"""The ops that the runtime may turn into a loop of simpler commands, the costliest first."""


class Command(NamedTuple):
    """Describes one step of a call, as the runtime reports it."""

    name: str
    type: str
    ms: float


class _Cause(NamedTuple):
    rank: int
    node: str


def name_loops(commands: Iterable[Command], net: Net) -> list[Command]:
    """Give each `While` command the type of the op that it stands for, so that a product is not taken for a loop."""
    types: dict[str, set[str]] = defaultdict(set)
    for op in net.ops:
        types[op.name or ""].add(op.type)

    def find_type(command: Command) -> str:
        return next((kind for kind in _LOOPED if kind in types[_find_owner(command.name, types)]), _LOOP)

    return [command._replace(type=find_type(command)) if command.type == _LOOP else command for command in commands]


def sum_by_op_type(commands: Iterable[Command]) -> list[OpTime]:
    """Add up the commands' times by op type, with the slowest type first."""
    times = defaultdict(list)
    for command in commands:
        times[command.type].append(command.ms)
    return sorted((OpTime(kind, sum(ms), len(ms)) for kind, ms in times.items()), key=lambda row: -row.ms)


def sum_by_node(commands: Sequence[Command], net: Net) -> list[NodeTime]:
    """Return a row for each node that takes time, in the order in which they run. The rows add up to the commands."""
    names, causes = {op.name for op in net.ops if op.name}, _find_causes_of_copies(net)
    owners = [_find_owner(command.name, names) for command in commands]
    copies = Counter(owner for owner, command in zip(owners, commands) if _is_copy(command))
    seen = Counter[str]()
    charged: dict[str, list[Command]] = defaultdict(list)
    for owner, command in zip(owners, commands):
        nodes = [owner]
        if _is_copy(command):
            nodes = _find_payers(causes[owner], seen[owner], copies[owner]) or nodes
            seen[owner] += 1
        for node in nodes:
            charged[node or UNNAMED].append(command._replace(ms=command.ms / len(nodes)))
    return [
        NodeTime(
            node,
            sum(command.ms for command in own),
            sum((command.ms for command in own if _is_copy(command)), 0.0),
            list(dict.fromkeys(command.type for command in own)),
        )
        for node, own in charged.items()
    ]


def _is_copy(command: Command) -> bool:
    return command.type.split(" ")[0] == _COPY  # the type of a quantised tensor follows


def _find_owner(command: str, names: Container[str]) -> str:
    return command if command in names else re.sub(r"_raster_\d+$", "", command)


def _find_payers(causes: Sequence[_Cause], number: int, count: int) -> list[str]:
    """Return the nodes that pay for one of the `count` copies that a node's ops ask for.

    The runtime may skip the copy of a view, and may add copies of its own. Where that leaves no match of one copy to
    one cause, the causes share them all.
    """
    certain = [cause for cause in causes if cause.rank > _VIEW]
    for candidates in causes, certain:
        if len(candidates) == count:
            return [candidates[number].node]
    return [cause.node for cause in certain]


def _find_causes_of_copies(net: Net) -> dict[str, list[_Cause]]:
    """Return, for each node, the causes of the copies that its ops ask for, in order. A tensor is copied only once."""
    causes: dict[str, list[_Cause]] = defaultdict(list)
    uncopied: dict[int, _Cause] = {}
    computed: set[int] = set()  # on every call, unlike constants and sizes
    results = set(net.output_names)
    for op in net.ops:
        inputs, outputs, name = list(op.inputs or ()), op.outputs or (), op.name or ""
        if op.type != "Input" and (op.type in ("Shape", "Size", "Rank") or computed.isdisjoint(inputs)):
            continue
        computed.update(outputs)
        if op.type in _MOVES:
            earlier = [uncopied[index] for index in (inputs if op.type in _JOINS else inputs[:1]) if index in uncopied]
            cause = max([_Cause(_MOVES[op.type], name), *earlier], key=lambda cause: cause.rank)
            uncopied.update(dict.fromkeys(outputs, cause))
            inputs = [index for index in outputs if net.tensors[index] in results]
        causes[name] += [uncopied.pop(index) for index in inputs if index in uncopied]
    return causes
