"""Puts the engine's inputs and ops in place of the parts of a decoder that were recognised."""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from onnx2mnn.schema.params import CodedWeights
from onnx2mnn.transforms.ir import Builder, Graph, Primitive, Value, dims, dtypes, ops
from onnx2mnn.transforms.ir.evaluation import find_producers, operands_of
from onnx2mnn.transforms.ir.rewriting import Rewrite, Sweep, prune
from onnx2mnn.transforms.llm.attention import AttentionLayer
from onnx2mnn.transforms.llm.decoder import Decoder, Unrecognised
from onnx2mnn.transforms.llm.ends import Embedding, Head
from onnx2mnn.transforms.llm.positions import Build, gather_from_whole_table, simplify_counts
from onnx2mnn.transforms.llm.recurrence import RecurrentLayer
from onnx2mnn.transforms.llm.rotation import Rotation, find_rotations
from onnx2mnn.transforms.llm.rows import follow_replacement


class EngineInputs(NamedTuple):
    """The graph's inputs, by the engine's names. `input_ids` holds embeddings, in spite of its name."""

    input_ids: Value
    attention_mask: Value
    position_ids: Value
    logits_index: Value


def rebuild(
    decoder: Decoder,
    embedding: Embedding,
    layers: list[AttentionLayer],
    recurrent: list[RecurrentLayer],
    head: Head | None,
    coded: CodedWeights | None,
) -> EngineInputs:
    """Rewrite the decoder's graph for the engine. If `coded` is given, the head is stored exactly so."""
    lengths = dims.unknown(1), dims.unknown(1)
    inputs = EngineInputs(
        Value(dtypes.FLOAT32, (decoder.steps, 1, embedding.rows.length)),
        Value(dtypes.FLOAT32, (2, 1, 1, *lengths) if any(layer.window for layer in layers) else (1, 1, *lengths)),
        decoder.positions,
        Value(dtypes.INT32, (1,)),
    )
    builds: dict[Value, Build] = {
        **simplify_counts(decoder),
        **{layer.output.value: layer.build for layer in recurrent},
        embedding.rows.value: lambda b: embedding.rows.write(b, inputs.input_ids),
    }
    for layer, rotation in zip(layers, find_rotations(decoder, layers)):
        builds[layer.output.value] = functools.partial(_build_attention, layer, rotation, inputs.attention_mask)
    graph = decoder.graph
    graph.inputs, graph.outputs = list(inputs), [decoder.logits]

    def replace(b: Builder, y: Value) -> Value | None:
        return builds.pop(y)(b) if y in builds else gather_from_whole_table(b, y)

    Sweep([Rewrite("engine", Primitive, replace)], Counter(), continues_lowering=True)(decoder.context)
    with Builder(decoder.context, graph) as b:
        graph.outputs = [_build_logits(b, decoder, head, coded, inputs.logits_index)]
    prune(graph)
    check_inputs(graph)
    for name, value in inputs._asdict().items():
        value.name = name
    return inputs


def _build_attention(layer: AttentionLayer, rotation: Rotation | None, mask: Value, b: Builder) -> Value:
    """Build the engine's attention. It scales by 1 / sqrt(width), so the rest of the scale goes into the queries."""
    factor = layer.scale * math.sqrt(layer.width) * (rotation.factor if rotation else 1)
    q = rotation.build_rows(b, rotation.query) if rotation else layer.query.read(b)
    k = rotation.build_rows(b, rotation.key) if rotation else layer.key.read(b)
    q = q if math.isclose(factor, 1, rel_tol=1e-5) else q * factor
    if rotation:
        prim = ops.RotaryRows(width=layer.width, turned=2 * rotation.pairs)
        q, k = b.apply_all(prim, _as_images(b, q), _as_images(b, k), *rotation.build_tables(b))
    else:
        q, k = (b.reshape(x, [1, b.dim(x, 0), x.length(1) // layer.width, layer.width]) for x in (q, k))
    if mask.rank == 5:  # the causal mask, and then that of the window
        mask = b.take(mask, 0, int(layer.window > 0), 1)
    rows = b.apply(ops.CachedAttention(window=layer.window), q, k, _as_images(b, layer.value.read(b)), mask)
    return layer.output.write(b, rows)


def _as_images(b: Builder, rows: Value) -> Value:
    return b.reshape(rows, [b.dim(rows, 0), rows.length(1), 1, 1])


def _build_logits(b: Builder, decoder: Decoder, head: Head | None, coded: CodedWeights | None, index: Value) -> Value:
    """Build the logits from position `index` on. The head runs on those positions only."""
    logits = follow_replacement(decoder.logits)
    count, last = logits.length(-1), ops.LastRows(length=dims.unknown(1))
    bounds = index, *(b.const([number], dtypes.INT32) for number in (dtypes.INT32_MAX, 0, 1))
    b.context.origin = (head.product if head else logits.op or decoder.live[-1]).origin
    if head is None:
        return b.reshape(b.apply(last, b.reshape(logits, [-1, count]), *bounds), [1, -1, count])
    rows, weight = b.apply(last, head.rows.read(b), *bounds), b.const(head.weight, head.rows.value.dtype)
    if coded:
        images, bias = b.reshape(rows, [-1, rows.length(1), 1, 1]), b.const(np.zeros(count, np.float32))
        y = b.apply(ops.CodedConv(conv=ops.Conv(), coded=coded), images, b.unsqueeze(weight, 2, 3), bias)
    else:
        y = b.matmul(rows, weight, transpose_b=True)
    y = b.reshape(y, [1, -1, count])
    for op in head.after:
        b.context.origin = op.origin
        y = b.apply(op.prim, y, *(b.flatten(x) for x in op.inputs[1:]))
    return y


def check_inputs(graph: Graph) -> None:
    """Refuse a rebuilt graph that still reads one of the model's own inputs."""
    for op in find_producers(graph.outputs):
        for x in operands_of(op):
            if x.op is None and x.const is None and x not in graph.inputs:
                what = f"the cache '{x.name}'" if x.name else "the token ids"
                raise Unrecognised(f"it reads {what}, which the engine does not give", op.outputs[0])
