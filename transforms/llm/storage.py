"""Decides how the weights and the embeddings of a model for the engine are stored."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx2mnn.schema import encode
from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.schema.params import CodedWeights
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.backend.plan import EXACT, Plan, WeightFormat
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.backend.storage.weights import fit_table
from onnx2mnn.transforms.ir import Context, ops
from onnx2mnn.transforms.llm.ends import are_equal

BLOCK = 64
"""How many weights share a scale, where that divides a layer's inputs."""


class StoredEmbedding(NamedTuple):
    """The table of embeddings, as [vocabulary, hidden size], and how it is stored."""

    table: Lazy
    codes: Quantized | None
    tied: CodedWeights | None
    """The weights of the head, if they are those same codes."""

    def look_up(self, tokens: Array) -> Array:
        """Return the embeddings of some tokens as the engine feeds them: [positions, 1, hidden size]."""
        rows = {token: self.table.part(0, token, token + 1).copy() for token in set(tokens.tolist())}
        return np.stack([rows[token] for token in tokens.tolist()])


def store_embedding(table: Lazy, context: Context, head: Lazy | None = None) -> StoredEmbedding:
    codes = _quantize_embedding(table, context)
    is_tied = codes and head and are_equal(table, head)
    return StoredEmbedding(table, codes, encode.coded_integers(codes, from_middle=True) if codes and is_tied else None)


def _quantize_embedding(table: Lazy, context: Context) -> Quantized | None:
    """Return the embedding's own codes if the engine can read them, or else 8-bit ones if weights are quantised."""
    if (codes := recipes.as_codes(table)) and codes.bits in (4, 8):
        codes = codes.in_rows()
        if codes.tile[1] % 16 == 0:
            return codes
    return fit_table(WeightFormat(8, BLOCK, half_scales=True), table) if context.options.weight_bits else None


def choose_formats(context: Context, head: str | None = None) -> Plan:
    """Plan the width that was asked for in projections, and 8 bits in the head. Tables of positions and codes stay."""
    if not (bits := context.options.weight_bits):
        return Plan()
    wanted = WeightFormat(bits, context.options.weight_block or BLOCK, block_shrinks=True, half_scales=True)
    by_node = {} if head is None else {head: wanted._replace(bits=8, block=BLOCK)}
    for op in context.graph.walk():
        codes = next(filter(None, (recipes.as_codes(x.const) for x in op.inputs if x.const and x.is_float)), None)
        if codes or isinstance(op.prim, ops.Gather):
            by_node.setdefault(op.origin.node, EXACT)
        if codes and isinstance(op.prim, ops.MatMul):
            by_node[op.origin.node] = EXACT
            context.note("weights", "weights that are quantised already keep their codes", op.origin.node)
    return Plan(weights=wanted, weights_by_node=by_node)
