"""Finds whether a file lies as near to ONNX Runtime's results as those lie to each other, for a quantised model.

Each activation of such a model may round to the next level, so ONNX Runtime's optimised result differs from its plain
one by far more than any tolerance for floats. Neither is more right than the other.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx2mnn.converter.io.child import ChildFailure
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.converter.verify.diagnosis.proof import Miss
from onnx2mnn.converter.verify.running import ModelPair
from onnx2mnn.onnx_graphs import all_nodes

_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_SCATTER = 1.5
"""Two distances between results that round by chance may differ by this factor."""
_WIDEST = 0.5
"""A spread beyond this share of an output would excuse anything."""


def find_within_spread(pair: ModelPair, feeds: Feeds, misses: Sequence[Miss]) -> list[bool]:
    """Tell for each miss whether the file's value lies within the spread of ONNX Runtime's two results."""
    is_quantised = any(node.op_type in _QUANTISERS for node in all_nodes(pair.onnx.proto.graph.node))
    if not (is_quantised and pair.onnxruntime) or pair.is_random:
        return [False] * len(misses)
    names, feeds = list(dict.fromkeys(miss.name for miss in misses)), pair.samples.select_onnx_feeds(feeds)
    try:
        optimised = dict(zip(names, pair.onnxruntime.call("run_optimised", pair.onnx.as_file(), feeds, names)))
    except ChildFailure:
        return [False] * len(misses)
    found = []
    for name, got, plain in misses:
        if plain.dtype.kind != "f" or not got.shape == plain.shape == optimised[name].shape:
            found.append(False)
            continue
        ends = [np.asarray(end, np.float64) for end in (plain, optimised[name])]
        spread, nearest = np.linalg.norm(ends[0] - ends[1]), min(np.linalg.norm(got - end) for end in ends)
        found.append(bool(nearest <= _SCATTER * spread and 0 < spread <= _WIDEST * np.linalg.norm(ends[0])))
    return found
