"""Converts the operators that run subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx2mnn.transforms.frontend.lib.containers import Form, Item, as_tensor, assemble, disassemble
from onnx2mnn.transforms.frontend.lib.iteration import iterate
from onnx2mnn.transforms.frontend.lowering import NodeInfo, Subgraph
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Value, dims, dtypes, require
from onnx2mnn.transforms.ir.iteration import LoopResults


@rule("If")
def if_(b: Builder, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph, node: NodeInfo) -> list[Item]:
    if (known := b.decide(condition)) is not None:
        return (then_branch if known else else_branch)(b)
    with b.subgraph() as then:
        if_true = node.lowering.build_if_valid(lambda: then_branch(then))
    with b.subgraph() as otherwise:
        if_false = node.lowering.build_if_valid(lambda: else_branch(otherwise))
    if if_true is None or if_false is None:  # exporters guard a Squeeze with an If, even where its axis is never 1
        b.check(~condition if if_false is None else condition, "the branch that is taken is not valid for the shapes")
        return (then_branch if if_false is None else else_branch)(b)
    require(len(if_true) == len(if_false), "the branches give different numbers of results")
    forms = [Form.of(x).join(Form.of(z)) for x, z in zip(if_true, if_false)]
    for branch, items in ((then, if_true), (otherwise, if_false)):
        with branch:
            branch.graph.outputs = disassemble(branch, forms, items)
    return assemble(forms, b.choose(condition, then.graph, otherwise.graph))


@rule("Loop")
def loop(
    b: Builder, trips: Value | None = None, condition: Value | None = None, *initial: Item, body: Subgraph
) -> list[Item]:
    """Convert Loop. As in ONNX Runtime, the body's condition ends the loop even if the node has none."""
    require(len(body.proto.input) >= 2 and body.proto.output, "the body must take and give a condition")
    require(all(item is not None for item in initial), "a carried value is missing")
    shapes = [[1] * len(info.type.tensor_type.shape.dim) for info in body.proto.input[:2]]

    def step(b: Builder, iteration: Value, carried: list[Item]) -> tuple[Value, list[Item], list[Item]]:
        again, *results = body(b, b.reshape(iteration, shapes[0]), b.reshape(b.const(True), shapes[1]), *carried)
        return as_tensor(again), results[: len(carried)], results[len(carried) :]

    count = None if trips is None else b.size(trips)
    runs = b.const(True) if count is None else b.value(count) > 0
    runs = runs if condition is None else runs & condition
    finals, stacks = _build_if_valid(b, runs, body, 1, initial, lambda: iterate(b, count, condition, initial, step))
    return [*finals, *stacks]


def _build_if_valid(
    b: Builder, runs: Value, body: Subgraph, skipped: int, carried: Sequence[Any], build: Callable[[], LoopResults]
) -> LoopResults:
    """Return the loop that `build` makes, or if its body is not valid, the results of a loop that does not run.

    Such a body does no harm until a call runs it.

    The stacks of such a loop are as the body declares its outputs, after `skipped` others and the carried ones.
    """
    if runs.bounds[0]:
        return build()
    rows = [info.type.tensor_type for info in body.proto.output[skipped + len(carried) :]]
    declared = [[max(dim.dim_value, 0) for dim in row.shape.dim] for row in rows]
    if (outcome := body.lowering.build_if_valid(build)) is not None:
        return outcome[0], [_shape_empty_stack(b, stack, sizes) for stack, sizes in zip(outcome[1], declared)]
    if not all(row.elem_type for row in rows):
        return build()
    b.check(runs, "the body of the loop is not valid for the shapes")
    empty = [b.fill([0, *sizes], 0, dtypes.from_onnx(row.elem_type)) for sizes, row in zip(declared, rows)]
    return list(carried), empty


def _shape_empty_stack(b: Builder, stack: Value, declared: Sequence[int]) -> Value:
    """Give a stack with no rows the sizes that the body declares. They are not trusted if it has rows."""
    if stack.shape is None or stack.rank != 1 + len(declared):
        return stack
    guessed = [bool(size) and dims.low(own) < 1 for size, own in zip(declared, stack.shape[1:])]
    if not any(guessed):
        return stack
    count, *sizes = b.dims(stack)
    sizes = [b.where(count > 0, own, size) if guess else own for own, size, guess in zip(sizes, declared, guessed)]
    return b.reshape(stack, [count, *sizes])


def _read_per_operand(given: Sequence[int] | None, count: int, name: str) -> Sequence[int]:
    require(not given or len(given) == count, f"{name} must have {count} entries")
    return given or [0] * count


@rule("Scan", 9)
def scan(
    b: Builder,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> list[Value]:
    states, inputs = _split_operands(operands, num_scan_inputs)
    axes = _read_per_operand(scan_input_axes, len(inputs), "scan_input_axes")
    backwards = _read_per_operand(scan_input_directions, len(inputs), "scan_input_directions")
    lengths = [b.dim(x, axis) for x, axis in zip(inputs, axes)]
    require(len({n for n in lengths if isinstance(n, int)}) <= 1, "the scanned inputs differ in length")
    trips = next((n for n in lengths if isinstance(n, int)), lengths[0])
    inputs = [b.flip(x, axis) if back else x for x, axis, back in zip(inputs, axes, backwards)]

    def step(b: Builder, iteration: Value, carried: list[Value]) -> tuple[None, list[Any], list[Any]]:
        results = body(b, *carried, *(b.gather(x, iteration, axis) for x, axis in zip(inputs, axes)))
        return None, results[: len(carried)], results[len(carried) :]

    runs = b.value(trips) > 0
    finals, stacks = _build_if_valid(b, runs, body, 0, states, lambda: iterate(b, trips, None, states, step))
    reverse = _read_per_operand(scan_output_directions, len(stacks), "scan_output_directions")
    stacks = [b.flip(y, 0) if back else y for y, back in zip(stacks, reverse)]
    targets = _read_per_operand(scan_output_axes, len(stacks), "scan_output_axes")
    return [*finals, *(b.move_axis(y, 0, axis) if axis else y for y, axis in zip(stacks, targets))]


def _split_operands(operands: Sequence[Value], scanned: int) -> tuple[list[Value], list[Value]]:
    require(0 < scanned <= len(operands), "num_scan_inputs must be between 1 and the number of inputs")
    return [as_tensor(x) for x in operands[:-scanned]], [as_tensor(x) for x in operands[-scanned:]]


@rule("Scan", 8, 8)
def scan_batches(
    b: Builder,
    lengths: Value | None = None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: list[int] | None,
) -> list[Value]:
    """Convert Scan of opset 8, where every operand has a batch axis first, and the scanned ones the sequence next.

    Short results are padded with 0.
    """
    states, inputs = _split_operands(operands, num_scan_inputs)
    longest = b.dim(inputs[0], 1)

    def step(b: Builder, entry: Value, _: list[Value]) -> tuple[None, list[Value], list[Value]]:
        own = [b.gather(x, entry) for x in operands]
        count = longest if lengths is None else b.greatest(b.size(b.gather(lengths, entry)), 0)
        own[len(states) :] = [b.take(x, 0, 0, count) for x in own[len(states) :]]
        results = scan(b, *own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        padded = [b.pad(y, [(0, longest - count), *[(0, 0)] * (y.rank - 1)]) for y in results[len(states) :]]
        return None, [], [*results[: len(states)], *padded]

    return iterate(b, b.dim(inputs[0], 0), None, [], step)[1]
