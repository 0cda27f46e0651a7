"""Ranks the tensors of a model by how far their rounding to half precision moves the outputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from onnx2mnn.converter.optimize.probes import send_probe
from onnx2mnn.converter.optimize.stored_samples import measure_spreads
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.runtime_ref.mnn.call import OpCall, Tensor
from onnx2mnn.runtime_ref.mnn.faults import KernelFault, Unreproduced
from onnx2mnn.runtime_ref.mnn.tape import Listener
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.backend.half.ranges import SENTINEL

_MOST_VALUES = 1 << 16
"""How many of a tensor's errors are kept until its gradient comes."""
_UNPROBED = 1e-6
"""What a tensor's own squared error counts for. It ranks those that no probe reaches, as before a comparison."""


def score_tensors(executor: MnnExecutor, feeds: Feeds, outputs: Mapping[str, Array]) -> dict[tuple[str, int], float]:
    """Return the squared error that each op adds to the outputs in half precision, by the graph and its result's index.

    Each op runs once more, in half precision on exact operands, and a probe weighs the difference.
    """
    scores: dict[tuple[str, int], float] = defaultdict(float)

    def watch(call: OpCall, results: Sequence[Tensor]) -> Listener | None:
        key, step = (call.node.graph.name, call.node.outputs[0]), results[0].data.size // _MOST_VALUES | 1
        want = results[0].data.flat[::step]
        try:
            got = executor.run_alone_in_half(call)[0].data.flat[::step]
        except (KernelFault, Unreproduced):
            got = want + np.inf
        errors = np.where((got == want) | np.isnan(want) | ((want < -SENTINEL) & (got < -1e4)), 0, got - want)
        if not np.isfinite(errors).all():
            scores[key] = math.inf
            return None
        scores[key] += (
            _UNPROBED * _sum_squares(errors) / (_sum_squares(np.where(np.abs(want) < SENTINEL, want, 0)) or 1)
        )

        def listen(gradient: Array, _: object) -> None:
            scores[key] += step * _sum_squares(np.nan_to_num(gradient.flat[::step] * errors))

        return listen if errors.any() else None

    send_probe(executor, feeds, watch, measure_spreads([outputs]), seed=0)
    return scores


def _sum_squares(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())
