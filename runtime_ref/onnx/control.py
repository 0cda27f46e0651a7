"""These kernels run the operators that have subgraphs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx2mnn import limits
from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size, numpy_type
from onnx2mnn.runtime_ref.onnx.registry import before, kernel, since

if TYPE_CHECKING:
    from onnx2mnn.runtime_ref.onnx.executor import BodyGraph


@kernel("If")
def if_(condition: Array, *, then_branch: BodyGraph, else_branch: BodyGraph) -> tuple[Any, ...]:
    return tuple(then_branch() if condition.item() else else_branch())


class _ScanOutputs:
    """Collects the scan outputs of a body, which are its outputs from `first` on."""

    def __init__(self, body: BodyGraph, first: int) -> None:
        self._declared: Sequence[Any] = body.outputs[first:]
        self._rows: list[list[Array]] = [[] for _ in self._declared]

    def add(self, values: list[Array]) -> None:
        for rows, value in zip(self._rows, values, strict=True):
            check_size((len(rows) + 1, value.size), value.dtype)
            rows.append(value)

    def stack(self) -> list[Array]:
        return [np.stack(rows) if rows else _make_empty(declared) for rows, declared in zip(self._rows, self._declared)]


def _make_empty(declared: Any) -> Array:
    """Return a scan output of no iterations, whose shape only the body's declaration can tell."""
    tensor = declared.type.tensor_type
    return np.zeros((0, *(max(dim.dim_value, 0) for dim in tensor.shape.dim)), numpy_type(tensor.elem_type or 1))


@kernel("Loop")
def loop(trips: Array | None = None, condition: Array | None = None, *initial: Any, body: BodyGraph) -> tuple[Any, ...]:
    # The body's condition ends the loop even if the node has none, as in ONNX Runtime.
    condition = np.array(True) if condition is None else condition
    state, rows = list(initial), _ScanOutputs(body, 1 + len(initial))
    counter_shape, flag_shape = ([1] * len(info.type.tensor_type.shape.dim) for info in body.declared_inputs[:2])
    for iteration in itertools.count() if trips is None else range(trips.item()):
        if not condition.item():
            break
        if iteration == limits.MAX_LOOP_ITERATIONS:
            raise ValueError(f"it has not ended after {limits.MAX_LOOP_ITERATIONS} iterations")
        condition, *outputs = body(np.full(counter_shape, iteration, np.int64), np.full(flag_shape, True), *state)
        state = outputs[: len(initial)]
        rows.add(outputs[len(initial) :])
    return (*state, *rows.stack())


@kernel("Scan", opsets=since(9))
def scan(
    *operands: Array,
    body: BodyGraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    carried, zeros = len(operands) - num_scan_inputs, itertools.repeat(0)
    state, rows = list(operands[:carried]), _ScanOutputs(body, carried)
    inputs = zip(operands[carried:], scan_input_axes or zeros, scan_input_directions or zeros)
    for items in zip(*(np.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, axis, back in inputs), strict=True):
        outputs = body(*state, *map(np.asarray, items))
        state = outputs[:carried]
        rows.add(outputs[carried:])
    results = zip(rows.stack(), scan_output_axes or zeros, scan_output_directions or zeros)
    return (*state, *(np.moveaxis(y[:: -1 if back else 1], 0, axis) for y, axis, back in results))


@kernel("Scan", opsets=before(9))
def scan_batches(
    lengths: Array | None, *operands: Array, body: BodyGraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[Array, ...]:
    carried = len(operands) - num_scan_inputs
    batch, longest = operands[carried].shape[:2]
    results = []
    for i in range(batch):
        length = longest if lengths is None else int(lengths[i])
        entry = [x[i, ...] for x in operands[:carried]] + [x[i, :length] for x in operands[carried:]]
        outputs = scan(*entry, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        padded = [np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in outputs[carried:]]
        results.append([*outputs[:carried], *padded])
    return tuple(np.stack(column) for column in zip(*results))


@kernel("SequenceMap")
def sequence_map(sequence: list[Array], *others: Any, body: BodyGraph) -> tuple[list[Array], ...]:
    results = [body(item, *(x[i] if isinstance(x, list) else x for x in others)) for i, item in enumerate(sequence)]
    return tuple([outputs[k] for outputs in results] for k in range(len(body.outputs)))
