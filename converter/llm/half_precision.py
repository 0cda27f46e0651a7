"""Makes a language model fit half precision, and checks that it holds there.

The model runs on a few short samples, a layer at a time: in float32, which shows the values that must be scaled down,
and then with every tensor and weight rounded to float16.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath

import numpy as np

from onnx2mnn.converter.accuracy.metrics import measure_logits
from onnx2mnn.converter.optimize.calibration import GraphTracer
from onnx2mnn.converter.optimize.job import SearchJob
from onnx2mnn.converter.optimize.observers import MinMax
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.half.ranges import HEADROOM, LARGEST
from onnx2mnn.transforms.backend.half.rescaling import choose_exponents
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.ir import Graph, Refusal, Value, has_one_use, ops
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May
from onnx2mnn.transforms.llm.decoder import LENGTH_ERRORS

Samples = Sequence[Mapping[Value, Array]]

_MARGIN = 0.5
"""The share of the allowed error that the simulation may use. A device also rounds inside its kernels."""


def fit_half_precision(job: SearchJob, plan: Plan, samples: Samples, most_error: float) -> Plan:
    """Return `plan` with the scaling that half precision needs, and with whether the model then holds in it."""
    try:
        job.progress("finding the ranges of the values")
        compiled = job.compile(plan, "rescale")
        wanted, peaks = _run(compiled, samples, lambda _, array: array)
        if exponents := choose_exponents(compiled.graph.nested(), peaks):
            plan = plan._replace(exponents=_scale_in_weights(compiled.graph, exponents))
            compiled = job.compile(plan, "choose-engine-kernels")
        job.progress("simulating half precision")
        got, peaks = _run(compiled, samples, _round_to_half)
    except LENGTH_ERRORS as error:
        cause = error.cause if isinstance(error, Refusal) else "it does not run on every sample"
        return _advise_float32(job, plan, f"it cannot be simulated ({cause})")
    for x, peak in peaks.items():
        if not peak * HEADROOM <= LARGEST and not may(x) & May.MASKED:
            return _advise_float32(job, plan, "a value is too large for it", x.op.origin.node if x.op else "")
    if not (worst := measure_logits(got, wanted)[0]) <= _MARGIN * most_error:
        return _advise_float32(job, plan, f"its results are off by {worst:.2g} there")
    if compiled.float32_nodes:
        return _advise_float32(job, plan, "a node goes wrong there", min(compiled.float32_nodes))
    return plan._replace(holds_in_half=True)


def _scale_in_weights(graph: Graph, exponents: dict[int, int]) -> dict[int, int]:
    """Scale each projection that is added to a scaled residual as that is, which spares a product for every token."""
    for op in graph.ops:
        power = max(exponents.get(x.id, 0) for x in (*op.inputs, *op.outputs))
        for x in op.inputs if power and isinstance(op.prim, ops.Add) else ():
            if isinstance(x.prim, ops.Conv) and not x.prim.activation and has_one_use(x):
                exponents[x.id] = power
    return exponents


def _advise_float32(job: SearchJob, plan: Plan, cause: str, node: str = "") -> Plan:
    text = f'{PurePath(job.program.name).name} gets "precision": "high" and not half precision, because {cause}'
    job.notes.add("half-precision", text, node)
    return plan


def _round_to_half(x: Value, array: Array) -> Array:
    """Round as the runtime does, which clamps a constant and lets a result overflow."""
    return (array.clip(-LARGEST, LARGEST) if x.const else array).astype(np.float16).astype(np.float32)


def _run(
    compiled: Compilation, samples: Samples, rounding: Callable[[Value, Array], Array]
) -> tuple[Array, dict[Value, float]]:
    """Return the rows of the output for all samples, and the largest magnitude of each computed value."""
    ranges = defaultdict[Value, MinMax](MinMax)

    def store(x: Value, array: Array) -> Array:
        if not x.is_float:
            return array
        if x.const is None:
            ranges[x].update(array)
        with np.errstate(over="ignore"):
            return rounding(x, array)

    copies, graph = compiled.copied_inputs, compiled.graph
    feeds = [{copies[x]: array for x, array in sample.items()} for sample in samples]
    tracer = GraphTracer(graph, feeds, graph.outputs, store)
    tracer.advance_to(None)
    rows = [(y := sample[graph.outputs[0]]).reshape(-1, y.shape[-1]) for sample in tracer.samples]
    return np.concatenate(rows), {x: found.peak for x, found in ranges.items()}
