"""Compares models with random nodes: the MNN side draws, and the ONNX side is given the same numbers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
from onnx import GraphProto, NodeProto

from onnx2mnn.converter.runners.models import RunnableMnn
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.converter.verify.report import RunCheck
from onnx2mnn.onnx_graphs import all_nodes
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import Draw
from onnx2mnn.schema.naming import node_label

Drawn = list[tuple[Draw, Array]]

_DISTRIBUTIONS: dict[str, tuple[Literal["uniform", "normal"], str, str]] = {
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), ("uniform", "low", "high")),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), ("normal", "mean", "scale")),
}
_LOG_ODDS = math.log(2e9)
_GRAIN = 5e-3  # what rounding the draws to half precision can add to the distance
_MOST_VALUES, _MOST_PAIRED_VALUES, _MOST_PAIRED_DRAWS = 200_000, 4096, 64


def has_random_nodes(graph: GraphProto) -> bool:
    return any(node.op_type in (*_DISTRIBUTIONS, "Bernoulli", "Multinomial") for node in all_nodes(graph.node))


def list_draws(graph: GraphProto, mnn: RunnableMnn) -> list[Draw]:
    """Return the file's draws, each with the distribution that the ONNX node asks for, whatever the file says.

    In another converter's file, they are the outputs of random nodes whose names survived.
    """
    if mnn.metadata is None:
        return [draw for draw in _read_onnx_draws(graph.node) if draw.tensor in mnn.producers]
    asked = {(draw.node, draw.output): draw for draw in _read_onnx_draws(all_nodes(graph.node))}
    return [
        asked.get((draw.node, draw.output), draw)._replace(tensor=draw.tensor, graph=draw.graph)
        for draw in mnn.metadata.draws
    ]


def _read_onnx_draws(nodes: Iterable[NodeProto]) -> Iterator[Draw]:
    for node in nodes:
        if node.op_type in _DISTRIBUTIONS and node.output:
            distribution, a, b = _DISTRIBUTIONS[node.op_type]
            name, given = node.output[0], {attribute.name: attribute.f for attribute in node.attribute}
            yield Draw(name, "", node_label(node), name, distribution, given.get(a, 0.0), given.get(b, 1.0))


def run_with_draws(
    mnn: RunnableMnn, feeds: Feeds, outputs: Sequence[str], draws: Sequence[Draw]
) -> tuple[dict[str, Array], Drawn]:
    """Run the file, and return its outputs and the values of each execution of each of `draws`."""
    if mnn.is_real:
        values = mnn.run(feeds, [*outputs, *(draw.tensor for draw in draws)])
        return values, [(draw, values[draw.tensor]) for draw in draws]
    places, drawn = {(draw.graph, draw.tensor): draw for draw in draws}, []

    def observe(graph: str, _op: object, tensor: str, array: Array) -> None:
        if draw := places.get((graph, tensor)):
            drawn.append((draw, array))

    return mnn.executor.run(feeds, outputs, observe=observe if draws else None), drawn


class Replay:
    """Hands `drawn` to the bundled ONNX executor. Where it has nothing, it draws from `seed`, and sets `improvised`."""

    def __init__(self, drawn: Drawn, seed: int = 0) -> None:
        self._waiting: dict[str, Drawn] = defaultdict(list)
        for draw, array in reversed(drawn):
            for name in {draw.output, draw.tensor}:  # in a model that came back from MNN, the tensor is a node's output
                self._waiting[name].append((draw, array))
        self._rng = np.random.default_rng(seed)
        self.improvised = False
        self.misshapen: dict[str, str] = {}

    def __call__(self, node: NodeProto, distribution: str, shape: tuple[int, ...], a: float, b: float) -> Array:
        if waiting := self._waiting[node.output[0]]:
            draw, array = waiting.pop()
            if draw.distribution != distribution or not np.allclose([draw.a, draw.b], [a, b], 1e-5, 0):
                made = f"{draw.distribution}({draw.a:g}, {draw.b:g})"
                self.misshapen[node.output[0]] = f"it drew from {made}, expected {distribution}({a:g}, {b:g})"
            if array.size == np.prod(shape):
                return array
            self.misshapen[node.output[0]] = f"it drew the shape {list(array.shape)}, expected {list(shape)}"
        self.improvised = True
        unit = self._rng.standard_normal(shape, np.float32) if distribution == "normal" else self._rng.random(shape)
        return np.asarray(a + unit * (b if distribution == "normal" else b - a), np.float32)


def check_draws(run: str, drawn: Drawn, misshapen: Mapping[str, str]) -> list[RunCheck]:
    samples: dict[Draw, list[Array]] = defaultdict(list)
    for draw, array in drawn:
        samples[draw].append(array)
    checks = []
    for draw, arrays in samples.items():
        problem = misshapen.get(draw.output) or check_distribution(draw, arrays)
        checks.append(RunCheck(run, draw.node, "draws", "fail" if problem else "pass", problem, arrays[0].shape))
    return checks


def check_independence(run: str, drawn: Drawn) -> RunCheck | None:
    """Return a failed check if some draws are not independent, and otherwise None."""
    if (pair := find_dependent_pair(drawn)) is None:
        return None
    other = "its own earlier draws" if pair[0] == pair[1] else f"those of {pair[0].node}"
    return RunCheck(run, pair[1].node, "draws", "fail", f"its draws are not independent of {other}")


def find_repeated(first: Drawn, second: Drawn) -> Draw | None:
    """Return a node that has drawn the same numbers in two calls."""
    for (draw, before), (other, after) in zip(first, second):
        if draw == other and _spread(draw) and before.size and np.array_equal(before, after):
            return draw
    return None


def check_distribution(draw: Draw, samples: Sequence[Array]) -> str:
    """Return what is wrong with one node's draws, by its bounds and a Kolmogorov-Smirnov test, or else ""."""
    values = np.concatenate([sample.reshape(-1) for sample in samples])
    if not values.size:
        return ""
    if not np.isfinite(values).all():
        return "its draws are not all finite"
    if draw.distribution == "uniform" or not _spread(draw):
        low, high = sorted((draw.a, draw.b if _spread(draw) else draw.a))
        slack = 1e-3 * max(abs(low), abs(high))
        if values.min() < low - slack or values.max() > high + slack:
            return f"its draws run from {values.min():.6g} to {values.max():.6g}, outside [{low:g}, {high:g}]"
    if not _spread(draw):
        return ""
    shares = np.sort(_apply_cdf(draw, values[:: -(-values.size // _MOST_VALUES)]))
    steps = np.arange(shares.size + 1) / shares.size
    distance = max((steps[1:] - shares).max(), (shares - steps[:-1]).max())
    if distance <= math.sqrt(_LOG_ODDS / 2 / shares.size) + _GRAIN:
        return ""
    found = f"mean {values.mean():.4g}, deviation {values.std():.4g}, Kolmogorov-Smirnov distance {distance:.2g}"
    return f"its {values.size:,} draws are not {draw.distribution}({draw.a:g}, {draw.b:g}): {found}"


def find_dependent_pair(samples: Sequence[tuple[Draw, Array]]) -> tuple[Draw, Draw] | None:
    """Return two executions of random nodes, perhaps of the same one, whose values are equal or correlated."""
    usable = [(draw, sample) for draw, sample in samples if _spread(draw)][:_MOST_PAIRED_DRAWS]
    centred = [(draw, _apply_cdf(draw, sample.reshape(-1)[:_MOST_PAIRED_VALUES]) - 0.5) for draw, sample in usable]
    for position, (second, y) in enumerate(centred):
        for first, x in centred[:position]:
            n = min(x.size, y.size)
            equal = n >= 3 and np.abs(x[:n] - y[:n]).max() < 1e-5
            if equal or (n and abs(12 * (x[:n] * y[:n]).mean()) > 7.5 / math.sqrt(n) and n >= 64):
                return first, second
    return None


def _spread(draw: Draw) -> float:
    return draw.b if draw.distribution == "normal" else draw.b - draw.a


def _apply_cdf(draw: Draw, values: Array) -> Array:
    """Return the distribution function of each value, which is uniform on [0, 1] if the draws are right."""
    standard = (values.astype(np.float64) - draw.a) / _spread(draw)
    if draw.distribution == "uniform":
        return standard
    return np.array([0.5 * math.erfc(-z / math.sqrt(2)) for z in standard.tolist()])
