"""Guards for loops, and for the other places where the Module API splits a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx2mnn.transforms.backend.compilation import may_run_on_gpu
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import VULKAN_IMAGES, Quirk, on_backends
from onnx2mnn.transforms.ir import Builder, Primitive, Value
from onnx2mnn.transforms.ir.ops import Loop, OnCpu
from onnx2mnn.transforms.target import Backend


@guard(Loop, Quirk("loop-nothing-to-stack", "A `While` that stacks its results crashes if it does not run."), "early")
@shown_by(
    """(int64 n, float[2] x) => (y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool go, float[2] row) { go = Identity(c) row = Neg(x) }> }""",
    {"n": 0},
)
def branch_around_loop(b: Builder, y: Value) -> Sequence[Value] | None:
    """Put a loop that may not run in a branch."""
    loop, (trips, start, *carried) = y.prim_as(Loop), y.args
    if len(loop.results) == len(carried):
        return None
    runs = (trips > 0) & start
    results = b.cond(runs, lambda b: apply_guarded(b, loop, *y.args), lambda b: b.without_trips(loop, carried))
    return [b.assume(value, shape=result.shape) for value, result in zip(results, loop.results)]


@guard(
    Loop,
    Quirk(
        "gpu-scan-repeats",
        "If the rows that a `While` stacks lie on the GPU, they are wrong from the second on.",
        on=on_backends(Backend.OPENCL_BUFFERS, Backend.OPENCL_IMAGES, Backend.VULKAN_BUFFERS),
    ),
)
@shown_by(
    """(int64 n) => (y) <float[2] k = {1, 2}> { y = Loop(n, "") <body = b (int64 i, bool c) => (bool g, float[2] row) {
        g = Identity(c) f = Cast<to=1>(i) row = Add(f, k) }> }""",
    {"n": 3},
)
def stack_rows_on_the_cpu(b: Builder, y: Value) -> Sequence[Value] | None:
    """Return each row through an op that only the CPU has. A float row is given two more axes for that."""
    loop, carried = y.prim_as(Loop), len(y.args) - 2
    rows = loop.body.outputs[1 + carried :]
    if all(isinstance(row.prim, OnCpu) for row in rows):
        return None
    results, is_widened = list(loop.results), [row.is_float and len(row.shape or ()) < 2 for row in rows]
    with Builder(b.context, loop.body, b) as inner:
        for at, (row, widens) in enumerate(zip(rows, is_widened), carried):
            loop.body.outputs[1 + at] = inner.apply(OnCpu(), inner.unsqueeze(row, 0, 1) if widens else row)
            if widens and (shape := results[at].shape):
                results[at] = results[at]._replace(shape=(shape[0], 1, 1, *shape[1:]))
    new = apply_guarded(b, replace(loop, results=tuple(results)), *y.args)
    return [*new[:carried], *(b.squeeze(x, 1, 2) if widens else x for x, widens in zip(new[carried:], is_widened))]


@guard(
    Primitive,
    Quirk(
        "gpu-stale-sizes",
        "If a result's sizes come from a tensor on the GPU, a later call may get earlier ones, or crash.",
        on=VULKAN_IMAGES,
        is_erratic=True,
    ),
)
@shown_by(
    """(float[2] x, int64[3] ends, int64[1] at) => (z, y) <int64[1] one = {1}, float[4] table = {1, 2, 3, 4}> {
        z = Neg(x) next = Add(at, one) end = Slice(ends, at, next) y = Slice(table, one, end) }""",
    {"ends": [2, 4, 3], "at": [1]},
    {"ends": [3, 1, 1], "at": [2]},
    {"ends": [2, 4, 3], "at": [0]},
)
def read_sizes_on_the_cpu(b: Builder, y: Value) -> None:
    """Pass such sizes through an op that only the CPU has."""
    for at in y.prim.shape_operands or ():
        x = y.args[at] if at < len(y.args) else None
        if x is not None and not (x.is_float or x.const or isinstance(x.prim, OnCpu)) and may_run_on_gpu(b, x):
            y.args[at] = b.apply(OnCpu(), x)
