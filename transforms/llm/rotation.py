"""Finds the rotary embedding of a layer's queries and keys, so that the engine's RoPE op can apply it.

The model's own ops are run on unit vectors, which shows the pairs that they turn. Applied to one such vector, they also
give the cosines and sines, so any scaling of the frequencies carries over unread. A rotation that the op cannot do is
no fault: it stays in the graph as the model spells it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import Builder, Op, Value, attribute_to, ops
from onnx2mnn.transforms.ir.builder.shaping import source_of_view
from onnx2mnn.transforms.ir.evaluation import rotate
from onnx2mnn.transforms.llm.angles import Angles, fit_angles
from onnx2mnn.transforms.llm.attention import AttentionLayer
from onnx2mnn.transforms.llm.decoder import LENGTH_ERRORS, Decoder, Lengths, Unrecognised
from onnx2mnn.transforms.llm.rows import Rows, follow_replacement, is_close

_STEPS = 8
_LONGEST_SPELLING = 64
_ROUNDING, _ROUNDING_IN_HALVES = 1e-5, 2.0**-7


@dataclass
class _RotaryOps:
    """The linear ops that take `source` to `result`, with factors that depend on the positions."""

    source: Rows
    result: Rows
    path: list[Op]
    width: int

    def run(self, heads: Array, past: int) -> Array:
        """Run the ops on a source [positions, heads or 1, width], and return the result in the same form."""
        heads = np.broadcast_to(heads, (len(heads), self.source.length // self.width, self.width))
        given = {self.source.value: self.source.from_rows(heads)}
        (result,) = self.source.decoder.evaluate([self.result.value], Lengths(len(heads), past), given)
        return self.result.to_rows(result).reshape(heads.shape)


@dataclass
class Rotation:
    """A layer's rotary embedding, in the terms of the engine's op.

    A head's entries in `order` are the firsts of the `pairs`, the seconds, and the rest. They end up at `places`.

    The queries are also multiplied by `factor`.
    """

    query: _RotaryOps
    key: _RotaryOps
    order: list[int]
    places: list[int]
    pairs: int
    factor: float = 1.0
    angles: Angles | None = None
    """The law of the cosines and sines. Without one, the model's own ops compute them at run time."""

    @property
    def probe(self) -> Array:
        """The head that turns into the cosines and the sines."""
        return np.isin(np.arange(len(self.order)), self.order[: self.pairs]).astype(np.float32)

    def measure(self, at: Lengths) -> Array:
        """Return the model's `cos + i * sin` in one call, as [positions, pairs]."""
        turned = self.key.run(np.tile(self.probe, (at.steps, 1, 1)), at.past)[:, 0, self.places]
        return np.asarray(turned[:, : self.pairs] + 1j * turned[:, self.pairs : 2 * self.pairs])

    def build_tables(self, b: Builder) -> list[Value]:
        """Build cos and sin. Layers that turn alike build equal ops, and the builder keeps one of each."""
        halves = self.angles.build_tables(b, self.key.source.decoder.positions) if self.angles else self._turn_probe(b)
        return [b.concat([half, half], 1) for half in halves]

    def _turn_probe(self, b: Builder) -> list[Value]:
        source, width = self.key.source, self.key.width
        rows = b.const(np.tile(self.probe, (1, source.length // width)))
        probes = source.write(b, b.expand(rows, [b.dim(source.decoder.positions, 1), 1]))
        copies = {follow_replacement(source.value): probes}
        for op in self.key.path:
            results = b.apply_all(op.prim, *(copies.get(x, x) for x in op.inputs))
            copies.update(zip(map(follow_replacement, op.outputs), results))
        turned = self.key.result.read(b, copies[follow_replacement(self.key.result.value)])
        return [_take_columns(b, turned, self.places[at : at + self.pairs]) for at in (0, self.pairs)]

    def build_rows(self, b: Builder, turn: _RotaryOps) -> Value:
        """Build the rows of the queries or keys before they turn, with each head in `order`."""
        rows = turn.source.read(b)
        columns = [start + at for start in range(0, rows.length(1), turn.width) for at in self.order]
        return _take_columns(b, rows, columns)


def find_rotations(decoder: Decoder, layers: Sequence[AttentionLayer]) -> list[Rotation | None]:
    """Find each layer's rotation. The angles are fitted once for all layers that turn by the same ops and factors."""
    rotations, fitted = [_find_rotation(decoder, layer) for layer in layers], dict[Hashable, Angles | None]()
    for rotation in filter(None, rotations):
        spelling = *rotation.order, *map(decoder.describe_apart_from_text, rotation.key.path)
        if spelling not in fitted:
            rounding = _ROUNDING_IN_HALVES if rotation.key.result.value.dtype.itemsize == 2 else _ROUNDING
            fitted[spelling] = fit_angles(rotation.measure, decoder.longest, rounding)
        rotation.angles = fitted[spelling]
    return rotations


def _find_rotation(decoder: Decoder, layer: AttentionLayer) -> Rotation | None:
    try:
        query, key = (_find_rotary_ops(decoder, rows, layer.width) for rows in (layer.query, layer.key))
        rotation = _find_pairs(query, key) if query and key else None
        return rotation if rotation and _matches_model(rotation) else None
    except (Unrecognised, *LENGTH_ERRORS):
        return None


def _find_rotary_ops(decoder: Decoder, result: Rows, width: int) -> _RotaryOps | None:
    """Go back from `result` through linear ops, past the factors that depend on positions, to where all paths meet."""
    frontier, path, turned = {result.value}, list[Op](), False
    while not (turned and len(frontier) == 1):
        op = max((x.op for x in frontier if x.op), key=decoder.order.__getitem__, default=None)
        if op is None or len(path) > _LONGEST_SPELLING:
            return None
        text = [x for x in op.inputs if x in decoder.from_text]
        if not _is_linear(op, text):
            return None
        turned |= any(x.is_float and not x.const and x not in text for x in op.inputs)
        frontier = frontier.difference(op.outputs).union(text)
        path.insert(0, op)
    source = Rows.of(decoder, frontier.pop(), width)
    return _RotaryOps(source, result, path, width) if source.length == result.length else None


def _is_linear(op: Op, text: list[Value]) -> bool:
    if not all(x.is_float for x in (*text, *op.outputs)):
        return False
    if isinstance(op.prim, ops.Mul | ops.Div | ops.Rotary):
        return len(text) == 1 and (text[0] is op.inputs[0] or isinstance(op.prim, ops.Mul))
    moving = op.prim.moves is not None or isinstance(op.prim, ops.Add | ops.Sub | ops.Neg | ops.Split | ops.Cast)
    return moving and len(text) == sum(x.is_float for x in op.inputs)


def _find_pairs(query: _RotaryOps, key: _RotaryOps) -> Rotation | None:
    """Find the entries of a head that rotate together, which are those that reach the same two places.

    It tries the last positions, where even slow angles are not 0.
    """
    units, far = np.eye(key.width, dtype=np.float32)[:, None], key.source.decoder.longest - _STEPS
    reached = np.concatenate([key.run(units[at : at + _STEPS], far)[:, 0] for at in range(0, key.width, _STEPS)]) != 0
    groups: dict[tuple[int, ...], list[int]] = {}
    for entry, row in enumerate(reached):
        groups.setdefault(tuple(np.flatnonzero(row).tolist()), []).append(entry)
    pairs = [(entries, places) for places, entries in groups.items() if len(entries) == len(places) == 2]
    rest = [(entries[0], places[0]) for places, entries in groups.items() if len(entries) == len(places) == 1]
    moves = [*((entries[side], places[side]) for side in (0, 1) for entries, places in pairs), *rest]
    order, places = [entry for entry, _ in moves], [place for _, place in moves]
    if not pairs or sorted(places) != list(range(key.width)):
        return None
    rotation = Rotation(query, key, order, places, len(pairs))
    turned = [turn.run(rotation.probe[None, None], 1)[0, 0].astype(np.float64) for turn in (query, key)]
    rotation.factor = float(np.linalg.norm(turned[0]) / np.linalg.norm(turned[1]))
    return rotation


def _matches_model(rotation: Rotation) -> bool:
    """Return whether the engine's op, with the tables that the probe gives, agrees with the model on random heads."""
    random, key = np.random.default_rng(0), rotation.key
    for past in 0, key.source.decoder.longest // 2, key.source.decoder.longest - _STEPS:
        tables = rotation.measure(Lengths(_STEPS, past))[:, None]
        for turn, factor in (rotation.query, rotation.factor), (key, 1):
            heads = random.standard_normal((_STEPS, turn.source.length // turn.width, turn.width), np.float32)
            fused = rotate(heads[..., rotation.order], tables.real, tables.imag)
            if not is_close(turn.run(heads, past)[..., rotation.places], fused * factor, 1e-5):
                return False
    return True


def _take_columns(b: Builder, x: Value, chosen: list[int]) -> Value:
    """Take some columns of a matrix. Those of a projection are taken from its weights, which is free at run time."""
    if chosen == list(range(chosen[0], chosen[0] + len(chosen))):
        return b.take(x, 1, chosen[0], len(chosen))
    source = source_of_view(x)
    if source.dims[-1:] == x.dims[-1:]:
        match source:
            case Value(ops.Add(), [product, bias]) if bias.const and bias.dims == x.dims[1:]:
                return _take_columns(b, b.reshape_like(product, x), chosen) + b.gather(bias, chosen)
            case Value(ops.MatMul(transpose_b=flipped) as prim, [rows, weight]) if weight.const and weight.rank == 2:
                outer = b.context.origin
                attribute_to(b, source)
                product = b.apply(prim, rows, b.gather(weight, chosen, 0 if flipped else 1))
                b.context.origin = outer
                return b.reshape(product, [b.dim(x, 0), len(chosen)])
    return b.gather(x, chosen, 1)
