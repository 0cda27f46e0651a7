"""Rounds the layers of a model with GPTQ, in order, so that each sees what the rounded ones before it give.

The codes wait in a temporary file, so memory does not grow with the layers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx2mnn.converter.optimize.calibration import GraphTracer, calibrate
from onnx2mnn.converter.optimize.observers import Hessian
from onnx2mnn.converter.optimize.spool import Spool
from onnx2mnn.schema.lazy import Array, Held
from onnx2mnn.transforms.backend.plan import Plan, Substitute, WeightUse
from onnx2mnn.transforms.backend.storage import recipes, weights
from onnx2mnn.transforms.ir import Op, Program, Refusal, Value
from onnx2mnn.transforms.ir.context import Progress
from onnx2mnn.transforms.ir.notes import Notes
from onnx2mnn.transforms.ir.ops import Conv

_NOT_FINITE = "the samples give a layer inputs that are not finite, so it is rounded without feedback"


def round_in_order(
    program: Program, plan: Plan, samples: Sequence[Mapping[Value, Array]], notes: Notes, progress: Progress
) -> Plan:
    """Return `plan` with a substitute for each dense layer that has the plan's usual format."""
    layers = list_rounded_layers(program, plan)
    tracer, spool, substitutes, observed = (
        GraphTracer(program.graph, samples, [op.outputs[0] for op in layers]),
        Spool(),
        {},
        None,
    )
    for number, op in enumerate(layers, 1):
        progress(f"rounding layer {number} of {len(layers)} with error feedback")
        x, weight, _ = op.inputs
        assert isinstance(op.prim, Conv) and weight.const
        try:
            tracer.advance_to(op)
        except Refusal as refusal:
            cause = f"{refusal.cause}, so the layers after it are rounded without feedback"
            notes.add("weights", cause, tracer.next_op.origin.node)
            break
        if observed != (observed := (x, repr((op.prim, weight.dims[1:])))):  # queries, keys and values share theirs
            calibrate(tracer, [(x, hessian := Hessian(op.prim, weight.const.shape))])
            gptq = hessian.make_gptq()
        values = weight.const.read()
        if gptq is None:
            notes.add("weights", _NOT_FINITE, op.origin.node)
        elif (nearest := weights.fit_kernel(plan.weights, Held(values))) and weights.saves_space(nearest):
            codes = gptq.requantize(values.reshape(nearest.shape), nearest, spool.keep_array).reshape(values.shape)
            substitutes[WeightUse(weight.id, op.outputs[0].id)] = Substitute(codes)
            tracer.substitutes[op] = {weight: codes.read()}
    return plan._replace(substitutes=substitutes)


def list_rounded_layers(program: Program, plan: Plan) -> list[Op]:
    """List the dense layers whose float weights get the plan's usual format."""
    return [op for op in program.graph.ops if op.origin.node not in plan.weights_by_node and _is_float_layer(op)]


def _is_float_layer(op: Op) -> bool:
    """Tell whether the op is a dense convolution by constant float weights that are worth rounding."""
    if not isinstance(op.prim, Conv) or op.prim.transposed or op.prim.group > 1:
        return False
    _, weight, bias = op.inputs
    if weight.const is None or bias.const is None or weight.const.size < weights.SMALLEST_KERNEL:
        return False
    return weights.is_weight(op.origin, weight.const) and recipes.as_codes(weight.const) is None
