"""The way of a decoder: lower, recognise, rebuild, and then the passes that every model goes through."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from onnx2mnn.errors import Problem
from onnx2mnn.schema import encode
from onnx2mnn.schema.fitting import fitted
from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.schema.metadata import Port
from onnx2mnn.schema.net import Net
from onnx2mnn.schema.params import CodedWeights
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.backend.emit import emit
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.backend.storage.feedback import Calibration
from onnx2mnn.transforms.backend.storage.plan import StoragePlan, WeightFormat
from onnx2mnn.transforms.frontend.registry import builtin_registry
from onnx2mnn.transforms.ir import Context, Refusal, Value, dtypes, ops
from onnx2mnn.transforms.llm.attention import Layer, find_layers
from onnx2mnn.transforms.llm.decoder import AS_PLAIN_GRAPH, Decoder, Sizes, Unrecognised
from onnx2mnn.transforms.llm.ends import are_equal, find_embedding, find_head
from onnx2mnn.transforms.llm.positions import ignores_later_positions
from onnx2mnn.transforms.llm.rebuilding import EngineInputs, rebuild
from onnx2mnn.transforms.pipeline import Pipeline

BLOCK = 64
"""How many weights share a scale, where that divides a layer's inputs."""

_SAMPLE_TOKENS, _MOST_SAMPLES = 512, 16
_LONGEST_IN_CHUNKS = 8192
"""Up to this context, the scores of one chunk of a prompt take at most 50 MB on each thread."""


class EngineGraph(NamedTuple):
    net: Net
    embedding: Lazy
    """[vocabulary, hidden size]."""
    embedding_codes: Quantized | None
    """How it is stored, if it is quantised."""
    tied: CodedWeights | None
    """The weights of the head, if they are those same codes."""
    layers: int
    window: int
    longest: int
    in_halves: bool
    """Whether the ONNX model computes in 16-bit floats."""
    in_chunks: bool
    """Whether the engine is to feed prompts in chunks, so that it can do without its slower flash attention."""


class Refused(Exception):
    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(problems)
        self.problems = problems


def engine_graph(
    model: ModelProto, read: Callable[[TensorProto], Lazy], sizes: Sizes, context: Context, text: Array | None = None
) -> EngineGraph:
    """Convert a decoder, or raise `Refused`. `text` has the token ids to round the weights with error feedback on."""
    try:
        return _converted(model, read, Decoder(context, sizes), text)
    except Unrecognised as fault:
        raise Refused([fault.problem]) from None
    except Refusal as refusal:
        raise Refused([Problem(refusal.reason, refusal.cause, refusal.remedy, *context.origin)]) from None


def _converted(
    model: ModelProto, read: Callable[[TensorProto], Lazy], decoder: Decoder, text: Array | None
) -> EngineGraph:
    context, pipeline = decoder.context, Pipeline()
    pipeline.prepare(context)
    context.withheld |= {ops.Check}  # the engine makes every input itself
    if problems := decoder.lower(model, read, builtin_registry()):
        raise Refused(problems)
    layers, faults = find_layers(decoder)
    if faults:
        raise Refused([fault.problem for fault in faults])
    window, embedding, head = _window(layers), find_embedding(decoder), find_head(decoder)
    codes = _table_codes(embedding.table, context)
    tied = (
        encode.coded_integers(codes, from_middle=True)
        if codes and head and are_equal(embedding.table, head.weight)
        else None
    )
    inputs = rebuild(decoder, embedding, layers, head, tied)
    in_chunks = (
        bool(context.options.weight_bits)
        and decoder.longest <= _LONGEST_IN_CHUNKS
        and ignores_later_positions(context.graph, inputs.position_ids, decoder.longest)
    )
    if bits := context.options.weight_bits:
        wanted = WeightFormat(
            "nearest" if text is None else "feedback", bits, BLOCK, block_shrinks=True, half_scales=True
        )
        context.state[StoragePlan] = _plan(context, wanted, head.product.origin.node if head else None)
    if text is not None:
        context.state[Calibration] = _calibration(inputs, embedding.table, text, decoder.longest, context)
    if problems := pipeline.run(context):
        raise Refused(problems)
    ports = [_port(name, value) for name, value in inputs._asdict().items()]
    net = emit(context, ports, [_port("logits", context.graph.outputs[0])], {})
    in_halves = any(layer.query.value.dtype.itemsize == 2 for layer in layers)
    return EngineGraph(net, embedding.table, codes, tied, len(layers), window, decoder.longest, in_halves, in_chunks)


def _window(layers: list[Layer]) -> int:
    windowed = [layer for layer in layers if layer.window]
    for layer in windowed:
        if layer.window != windowed[0].window:
            cause = f"its window is {layer.window} and another's is {windowed[0].window}, and the engine has only one"
            raise Unrecognised(cause, layer.output.value, AS_PLAIN_GRAPH)
    return windowed[0].window if windowed else 0


def _table_codes(table: Lazy, context: Context) -> Quantized | None:
    """The embedding's own codes if the engine can read them, or else 8 bits if weights are to be quantised at all."""
    if (codes := recipes.as_codes(table)) and codes.bits in (4, 8):
        codes = codes.in_rows()
        if codes.tile[1] % 16 == 0:
            return codes
    if not context.options.weight_bits or not (magnitude := recipes.magnitude(table)) < 1e30:
        return None
    block = math.gcd(table.shape[1], BLOCK)
    return fitted(table, 8, block if block >= 16 else table.shape[1], recipes.suits_half_scales(magnitude))


def _plan(context: Context, wanted: WeightFormat, head: str | None) -> StoragePlan:
    """Projections get the `wanted` format, and the head 8 bits. Tables of positions, and codes, stay as they are."""
    by_node = {} if head is None else {head: wanted._replace(method="nearest", bits=8)}
    for op in context.graph.walk():
        codes = next(filter(None, (recipes.as_codes(x.const) for x in op.inputs if x.const and x.is_float)), None)
        if codes or isinstance(op.prim, ops.Gather):
            by_node.setdefault(op.origin.node, WeightFormat())
        if codes and isinstance(op.prim, ops.MatMul):
            by_node[op.origin.node] = WeightFormat()
            context.note("weights", "weights that are quantised already keep their codes", op.origin.node)
    return StoragePlan(wanted, weights_by_node=by_node)


def _calibration(inputs: EngineInputs, table: Lazy, ids: Array, longest: int, context: Context) -> Calibration:
    """The text in pieces, each a prompt of its own. Of a long text, pieces from all over it are taken."""
    length = min(_SAMPLE_TOKENS, longest)
    pieces = np.array_split(ids, -(-len(ids) // length))
    if len(pieces) > _MOST_SAMPLES:
        pieces = [pieces[index * len(pieces) // _MOST_SAMPLES] for index in range(_MOST_SAMPLES)]
        context.note("inputs", f"{sum(map(len, pieces)):,} of the text's {len(ids):,} tokens were used")
    rows = {token: table.part(0, token, token + 1).copy() for token in set(np.concatenate(pieces).tolist())}
    mask = np.zeros([size if isinstance(size, int) else 1 for size in inputs.attention_mask.dims], np.float32)
    samples = [
        {
            inputs.input_ids: np.stack([rows[token] for token in piece.tolist()]),
            inputs.position_ids: np.arange(len(piece), dtype=np.int32)[None],
            inputs.attention_mask: mask,
        }
        for piece in pieces
    ]
    return Calibration(samples)


def _port(name: str, value: Value) -> Port:
    return Port(name, dtypes.to_onnx(value.dtype), [size if isinstance(size, int) else None for size in value.dims])
