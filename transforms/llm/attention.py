"""Finds each layer's attention, and proves that the engine's op computes it.

A layer's attention is all that depends on its cache, up to the product of weights and values. No spelling is matched:
those ops must be of kinds that can only move, scale and mask, and they are then run on chosen numbers, which shows
their scale and their window. Last, they must agree with the engine's definition on random numbers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.backend.reachability import walk_reachable
from onnx2mnn.transforms.ir import Op, Value, ops
from onnx2mnn.transforms.ir.evaluation import attend, causal_mask, operands_of
from onnx2mnn.transforms.llm.decoder import LENGTH_ERRORS, Decoder, Lengths, Unrecognised
from onnx2mnn.transforms.llm.rows import Rows, is_close

_MASKED_SCORE = -1e4
"""A score this low has no weight."""
_HARMLESS = (
    *(ops.MatMul, ops.Softmax, ops.Split, ops.Add, ops.Sub, ops.Mul, ops.Div),
    *(ops.Equal, ops.NotEqual, ops.ReduceMax),
)
_CAPPED = "it caps attention's scores with tanh, which the engine's attention cannot do"


@dataclass
class AttentionLayer:
    """One layer's attention. `key` and `value` are those of the new positions, and `output` is the weighted values."""

    query: Rows
    key: Rows
    value: Rows
    output: Rows
    width: int
    scale: float = 1.0
    window: int = 0
    """How many keys a query sees, its own included, or 0 for all."""


def find_layers(decoder: Decoder) -> tuple[list[AttentionLayer], list[Unrecognised]]:
    """Return the attention layers that are proved, in order, and what is wrong with each of the others."""
    finder, layers, faults = _AttentionFinder(decoder), [], []
    for count, product in enumerate(finder.products, 1):
        decoder.context.progress(f"checking attention {count} of {len(finder.products)}")
        try:
            layers.append(finder.recognize_layer(product))
        except Unrecognised as fault:
            faults.append(fault)
    if not faults and (decoder.logits in finder.caches_of or not layers):
        first = next((op.outputs[0] for op in decoder.live if op.outputs[0] in finder.caches_of), None)
        faults.append(Unrecognised("the cache is not used as the keys and values of softmax attention", first))
    return layers, faults


class _AttentionFinder:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.random = decoder, np.random.default_rng(0)
        self.caches_of: dict[Value, set[Value]] = {cache: {cache} for cache in decoder.caches}
        """For each value inside an attention, the caches that it depends on."""
        self.products: list[Op] = []
        self._taken: set[Value] = set()
        self._windows: dict[Hashable, int] = {}
        live = set(decoder.live)
        for op in decoder.graph.ops:
            cached = [self.caches_of[x] for x in operands_of(op) if x in self.caches_of]
            if len(cached) > 1 and isinstance(op.prim, ops.MatMul | ops.Attention):
                self.products += [op] * (op in live)
            elif cached and not isinstance(op.prim, ops.Shape):
                self.caches_of.update(dict.fromkeys(op.outputs, set().union(*cached)))

    def recognize_layer(self, product: Op) -> AttentionLayer:
        """Recognise and prove the attention that ends in `product`, or raise `Unrecognised`."""
        y, decoder = product.outputs[0], self.decoder
        inside = self._list_ops_from_caches(*product.inputs)
        for op in [*inside, product]:
            _check_kind(op)
        if isinstance(product.prim, ops.Attention):
            scores, (query, keys, values, *_) = None, product.inputs
        else:
            found = [op for op in inside if isinstance(op.prim, ops.MatMul)]
            if len(found) != 1 or found[0].inputs[0] in self.caches_of:
                raise Unrecognised("its weights do not come from one product of queries and keys", y)
            scores, (query, keys), values = found[0].outputs[0], found[0].inputs, product.inputs[1]
        key_cache, key = self._find_cache_and_rows(keys, y)
        value_cache, value = self._find_cache_and_rows(values, y)
        others = {x for op in [*inside, product] for x in op.inputs if x in decoder.from_text}
        if others - {query, key, value} - self.caches_of.keys() or len({query, key, value}) < 3:
            raise Unrecognised("its attention depends on the text otherwise than by queries, keys and values", y)
        if key_cache.dims != value_cache.dims:
            raise Unrecognised("its keys and values differ in size, and the engine's attention needs one size", y)
        width = key_cache.length(3)
        rows = functools.partial(Rows.of, decoder, width=width)
        layer = AttentionLayer(rows(query), rows(key), rows(value), rows(y), width)
        heads = key_cache.length(1) * width
        if {layer.key.length, layer.value.length} != {heads} or layer.query.length % heads:
            raise Unrecognised("its queries, keys and values do not fit the heads of its cache", y)
        trial = _AttentionTrial(decoder, layer, key_cache, value_cache)
        try:
            layer.window = self._find_window(product, scores)
            layer.scale = trial.measure_scale()
            self._prove(trial)
        except LENGTH_ERRORS as error:
            cause = f"its attention does not run at every length ({getattr(error, 'cause', error)})"
            raise Unrecognised(cause, y, "export it with dynamic lengths for the tokens and the cache") from error
        return layer

    def _list_ops_from_caches(self, *values: Value) -> list[Op]:
        """List the ops between the caches and `values`."""
        behind = walk_reachable(values, lambda x: operands_of(x.op) if x.op and x in self.caches_of else ())
        return sorted({x.op for x in behind if x.op and x in self.caches_of}, key=self.decoder.order.__getitem__)

    def _find_cache_and_rows(self, joined: Value, at: Value) -> tuple[Value, Value]:
        """Find the cache and the new rows that make all the keys, or all the values."""
        used = {x for op in self._list_ops_from_caches(joined) for x in op.inputs}
        new = [x for x in used if x in self.decoder.from_text and x not in self.caches_of]
        caches = self.caches_of.get(joined, set())
        if len(caches) != 1 or len(new) != 1 or caches <= self._taken:
            raise Unrecognised("its keys and values are not each a cache of its own, followed by new rows", at)
        self._taken |= caches
        return next(iter(caches)), new[0]

    def _find_window(self, product: Op, scores: Value | None) -> int:
        """Find the sliding window of the mask. Layers that mask by the same ops and operands are not tried again."""
        if scores is None:
            masking: Hashable = tuple(product.inputs[3:])
        else:
            path = self._list_ops_from_caches(product.inputs[0])
            masking = tuple(map(self.decoder.describe_apart_from_text, path))
        if masking not in self._windows:
            self._windows[masking] = self._measure_window(product, scores)
        return self._windows[masking]

    def _measure_window(self, product: Op, scores: Value | None) -> int:
        """Run the mask at many lengths, and return its window, or 0 if it is only causal. Refuse any other mask."""
        decoder = self.decoder

        def weights(at: Lengths) -> Array:
            """Compute the weights of equal scores, which show the mask alone and cost little at any length."""
            if scores is not None:
                given = {scores: np.zeros(decoder.shape_at(scores, at), np.float32)}
                return decoder.evaluate(product.inputs[:1], at, given)[0].reshape(-1, at.steps, sum(at))
            bias = sum(decoder.evaluate(product.inputs[3:], at), np.zeros((at.steps, sum(at)), np.float32))
            return ops.Softmax(axis=-1).fold(bias).reshape(-1, at.steps, sum(at))

        longest = decoder.longest
        seen = int(np.count_nonzero(weights(Lengths(1, longest - 1))[0]))
        pasts = {0, 1, 7, seen - 2, seen, 2 * seen - 1, longest // 3, longest - 5}
        calls = [Lengths(steps, past) for past in sorted(pasts) for steps in (1, 5)]
        for at in [*calls, Lengths(min(longest, 300), 0)]:
            if at.past >= 0 and sum(at) <= longest:
                got, sees = weights(at), causal_mask(*at, seen)
                if not np.allclose(got, sees / sees.sum(1, keepdims=True), rtol=1e-3, atol=1e-12):
                    raise Unrecognised(_explain_mask(got, sees), product.outputs[0])
        return seen if seen < longest else 0

    def _prove(self, trial: _AttentionTrial) -> None:
        """Check on random numbers that the model's ops give the engine's attention, and the engine's cache."""
        layer, decoder = trial.layer, self.decoder
        presents = [y for y in decoder.outputs.values() if self.caches_of.get(y) in [{c} for c in trial.caches]]
        for at, sharpness in (Lengths(5, 0), 2), (Lengths(1, 6), 2), (Lengths(4, 9), 20):
            q = self.random.standard_normal((layer.query.length // layer.width, at.steps, layer.width), np.float32)
            q *= sharpness / (layer.scale * math.sqrt(layer.width))
            k, v = self.random.standard_normal((2, layer.key.length // layer.width, sum(at), layer.width), np.float32)
            got, *kept = trial.run(q, k, v, presents)
            bias = np.where(causal_mask(*at, layer.window), 0, -np.inf)
            if not is_close(got, attend(q, k, v, bias, layer.scale)):
                raise Unrecognised("it does not give the values of causal softmax attention", layer.output.value)
            for cache, whole in zip(trial.caches, (k, v)):
                if not any(is_close(present, whole[None]) for present in kept):
                    cause = f"no output is the cache '{cache.name}' followed by the new rows, as the engine keeps it"
                    raise Unrecognised(cause, layer.output.value)


class _AttentionTrial:
    """Runs the model's own ops for one attention, on arrays [heads, positions, width]."""

    def __init__(self, decoder: Decoder, layer: AttentionLayer, *caches: Value) -> None:
        self.decoder, self.layer, self.caches = decoder, layer, caches

    def run(self, q: Array, k: Array, v: Array, also: list[Value]) -> list[Array]:
        layer, at = self.layer, Lengths(q.shape[1], k.shape[1] - q.shape[1])
        given = {cache: x[None, :, : at.past] for cache, x in zip(self.caches, (k, v))}
        for rows, x in (layer.query, q), (layer.key, k), (layer.value, v):
            given[rows.value] = rows.from_rows(x[:, -at.steps :].swapaxes(0, 1))
        output, *others = self.decoder.evaluate([layer.output.value, *also], at, given)
        return [layer.output.to_rows(output).reshape(at.steps, -1, layer.width).swapaxes(0, 1), *others]

    def measure_scale(self) -> float:
        """Measure the factor of the scores.

        Of two keys, 0 and 1, with themselves as values, a query `x` gets `sigmoid(scale * x)`.
        """
        layer, usual = self.layer, self.layer.width**-0.5
        q = np.zeros((layer.query.length // layer.width, 1, layer.width), np.float32)
        k = np.zeros((layer.key.length // layer.width, 2, layer.width), np.float32)
        k[:, 1], scale = 1, 1.0
        for _ in range(2):
            q[..., 0] = 1 / scale
            share = float(self.run(q, k, k, [])[0].flat[0])
            if not 0.5 < share < 1:
                raise Unrecognised("it does not give the values of causal softmax attention", layer.output.value)
            scale *= math.log(share / (1 - share))
        return usual if math.isclose(scale, usual, rel_tol=1e-5) else scale


def _check_kind(op: Op) -> None:
    """Refuse an op that a few trials might not tell from one that does nothing, such as a wide Clip."""
    y = op.outputs[0]
    match op.prim:
        case ops.Tanh():
            raise Unrecognised(_CAPPED, y)
        case ops.Attention(softcap=softcap, has_bias=has_bias):
            if softcap or len(op.inputs) > 3 + has_bias:
                raise Unrecognised(_CAPPED if softcap else "its attention has sinks, which are not converted", y)
            return
        case ops.Maximum() | ops.Clip() if y.bounds[0] <= _MASKED_SCORE and y.bounds[1] >= -_MASKED_SCORE:
            return
        case ops.Cast() if y.is_float == op.inputs[0].is_float:
            return
    if op.prim.moves is None and not isinstance(op.prim, _HARMLESS):
        raise Unrecognised(f"it applies {type(op.prim).__name__} inside attention, which the engine cannot do", y)


def _explain_mask(weights: Array, sees: Array) -> str:
    if (weights[:, ~causal_mask(len(sees), sees.shape[1] - len(sees))] > 0).any():
        return "its attention sees later tokens, and the engine's is causal"
    if not np.allclose(weights.sum(-1), 1, atol=1e-3):
        return "its attention has sinks, which are not converted"
    if not np.allclose(np.where(weights > 0, weights, weights.max(-1, keepdims=True)), weights.max(-1, keepdims=True)):
        return "it adds a bias to attention's scores, as ALiBi does, and the engine's attention takes none"
    return "its mask is neither causal nor a sliding window, which are all that the engine has"
