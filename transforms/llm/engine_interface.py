"""Gives a decoder the inputs, the outputs and the attention that MNN's LLM engine expects."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import ValueInfoProto

from onnx2mnn.errors import RefusedError
from onnx2mnn.schema import encode
from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.schema.params import CodedWeights
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.backend.plan import EXACT, Plan, WeightFormat
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.backend.storage.weights import fit_table
from onnx2mnn.transforms.frontend.interface import Interface
from onnx2mnn.transforms.frontend.model import describe_port
from onnx2mnn.transforms.ir import Builder, Context, Value, ops
from onnx2mnn.transforms.llm.attention import AttentionLayer, find_layers
from onnx2mnn.transforms.llm.decoder import ConfiguredSizes, Decoder, Unrecognised
from onnx2mnn.transforms.llm.ends import are_equal, find_embedding, find_head
from onnx2mnn.transforms.llm.positions import ignores_later_positions
from onnx2mnn.transforms.llm.rebuilding import EngineInputs, rebuild

BLOCK = 64
"""How many weights share a scale, where that divides a layer's inputs."""

_LONGEST_IN_CHUNKS = 8192
"""Up to this context, the scores of one chunk of a prompt take at most 50 MB on each thread."""


class EngineInterface(Interface):
    """Recognises the parts of a decoder and rebuilds it. Its attributes then say what was found."""

    is_fed_by_an_app = False

    embedding: Lazy
    """The table of embeddings, as [vocabulary, hidden size]."""
    embedding_codes: Quantized | None
    """How that table is stored, if it is quantised."""
    tied: CodedWeights | None
    """The weights of the head, if they are those same codes."""
    layers: int
    window: int
    longest: int
    in_halves: bool
    """Whether the ONNX model computes in 16-bit floats."""
    in_chunks: bool
    """Whether the engine is to feed prompts in chunks, so that it can do without its slower flash attention."""
    inputs: EngineInputs
    plan: Plan
    """How the options have the weights stored."""

    def __init__(self, sizes: ConfiguredSizes) -> None:
        self._sizes = sizes

    def bind_inputs(self, b: Builder, declared: Mapping[str, ValueInfoProto]) -> Mapping[str, Value]:
        self._decoder = Decoder(b.context, self._sizes)
        return self._decoder.bind_inputs(b, declared)

    def rebind(self, context: Context) -> None:
        decoder = self._decoder
        decoder.analyze()
        layers, faults = find_layers(decoder)
        if faults:
            raise RefusedError(context.name, [fault.problem for fault in faults])
        self.layers, self.window, self.longest = len(layers), _find_common_window(layers), decoder.longest
        self.in_halves = any(layer.query.value.dtype.itemsize == 2 for layer in layers)
        embedding, head = find_embedding(decoder), find_head(decoder)
        self.embedding = table = embedding.table
        self.embedding_codes = codes = _quantize_embedding(table, context)
        is_tied = codes and head and are_equal(table, head.weight)
        self.tied = encode.coded_integers(codes, from_middle=True) if codes and is_tied else None
        self.inputs = rebuild(decoder, embedding, layers, head, self.tied)
        context.inputs = [describe_port(name, value) for name, value in self.inputs._asdict().items()]
        context.outputs, context.properties = [describe_port("logits", context.graph.outputs[0])], {}
        may_chunk = bool(context.options.weight_bits) and self.longest <= _LONGEST_IN_CHUNKS
        self.in_chunks = may_chunk and ignores_later_positions(context.graph, self.inputs.position_ids, self.longest)
        self.plan = _choose_formats(context, head.product.origin.node if head else None)

    def make_prompt(self, tokens: Array) -> dict[Value, Array]:
        """Return the graph's inputs for a prompt of these token ids, with nothing in the cache."""
        rows = {token: self.embedding.part(0, token, token + 1).copy() for token in set(tokens.tolist())}
        mask_shape = [size if isinstance(size, int) else 1 for size in self.inputs.attention_mask.dims]
        return {
            self.inputs.input_ids: np.stack([rows[token] for token in tokens.tolist()]),
            self.inputs.position_ids: np.arange(len(tokens), dtype=np.int32)[None],
            self.inputs.attention_mask: np.zeros(mask_shape, np.float32),
        }


def _choose_formats(context: Context, head: str | None) -> Plan:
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


def _find_common_window(layers: list[AttentionLayer]) -> int:
    windowed = [layer for layer in layers if layer.window]
    for layer in windowed:
        if layer.window != windowed[0].window:
            cause = f"its window is {layer.window} and another's is {windowed[0].window}, and the engine has only one"
            raise Unrecognised(cause, layer.output.value)
    return windowed[0].window if windowed else 0


def _quantize_embedding(table: Lazy, context: Context) -> Quantized | None:
    """Return the embedding's own codes if the engine can read them, or else 8-bit ones if weights are quantised."""
    if (codes := recipes.as_codes(table)) and codes.bits in (4, 8):
        codes = codes.in_rows()
        if codes.tile[1] % 16 == 0:
            return codes
    return fit_table(WeightFormat(8, BLOCK, half_scales=True), table) if context.options.weight_bits else None
