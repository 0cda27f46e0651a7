"""These kernels run If and While, the ops that have subgraphs."""

from __future__ import annotations

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import OpCall, Tensor, kernel
from onnx2mnn.runtime_ref.mnn.faults import NotSimulated, check_bytes, require
from onnx2mnn.runtime_ref.mnn.regions import run_region_loop
from onnx2mnn.runtime_ref.mnn.shapes import concatenate_bits
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Layout
from onnx2mnn.schema.lazy import Array


def _read_first_int32(array: Array) -> int:
    """Read a condition or a trip count as the runtime does: as an int32, whatever its type."""
    require(array.size and array.itemsize == 4, "it would read past a condition or a trip count")
    return int(array.view(np.int32).flat[0])


@kernel("If")
def branch(call: OpCall, condition: Array, *_: Array) -> list[Tensor]:
    table, taken = call.table(params.If), 0 if _read_first_int32(condition) > 0 else 1
    graph = [call.session.find_subgraph(name, call.node.graph) for name in (table.then_graph, table.else_graph)][taken]
    passed = {name: tensor for aliases, tensor in zip(table.input_aliases, call.inputs) for name in aliases.names}
    names = [graph.tensors[index] for index in graph.inputs]
    require(passed.keys() >= set(names), f"it does not feed every input of {graph.name}")
    results = call.session.run_subgraph(call.node, graph, [passed[name] for name in names])
    if not table.output_aliases:
        return results
    by_name = {graph.tensors[index]: result for index, result in zip(graph.outputs, results)}
    return [by_name[aliases.names[taken]] for aliases in table.output_aliases]


@kernel("While")
def loop(call: OpCall, *arrays: Array) -> list[Tensor]:
    if isinstance(call.op.main, params.RegionLoop):
        return run_region_loop(call, call.op.main)
    table = call.table(params.While)
    if table.cond_graph is not None:
        raise NotSimulated("a loop with a condition graph")
    body = call.session.find_subgraph(table.body_graph, call.node.graph)
    trips, (condition, *carried) = _read_first_int32(arrays[0]), call.inputs[1:]
    scans: list[list[Tensor]] = [[] for _ in range(call.output_count - len(carried))]
    iteration, going, scanned_bytes = 0, _read_first_int32(condition.data) > 0, 0
    while going and iteration < trips:
        number = Tensor(np.array(iteration, np.int32), Layout.NCHW)
        inputs = [number, condition, *carried]  # always the first condition
        flag, *results = call.session.run_subgraph(call.node, body, inputs)
        require(len(results) >= len(carried) + len(scans), f"{body.name} has too few outputs")
        for scan, result in zip(scans, results[len(carried) :]):
            scan.append(result)
            scanned_bytes += result.data.nbytes
        check_bytes(scanned_bytes)
        carried, going, iteration = results[: len(carried)], _read_first_int32(flag.data) > 0, iteration + 1
    for scan, index in zip(scans, body.outputs[1 + len(carried) :]):
        if index == body.inputs[0]:  # the runtime keeps the iteration number in one tensor, which it overwrites
            scan[:] = scan[-1:] * len(scan)
        elif any(row.half for row in scan):
            scan[:] = scan[:1] * len(scan)
    require(iteration or not scans, "a scan output of no iterations crashes the runtime")
    return carried + [Tensor(concatenate_bits([item.data[None] for item in scan], 0), scan[0].layout) for scan in scans]
