"""Gives an embedding model the inputs and the output that MNN's LLM engine expects.

The engine feeds the embeddings of a whole text and does no more, so the graph cuts a long text short, and pools.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto

from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.frontend.interface import Interface
from onnx2mnn.transforms.frontend.model import describe_port
from onnx2mnn.transforms.ir import Builder, Context, Graph, Op, Primitive, Value, dims, dtypes, ops
from onnx2mnn.transforms.ir.rewriting import Rewrite, Sweep, prune
from onnx2mnn.transforms.llm.decoder import ConfiguredSizes, Decoder, Unrecognised
from onnx2mnn.transforms.llm.ends import find_embedding
from onnx2mnn.transforms.llm.pooling import Pooling
from onnx2mnn.transforms.llm.positions import Build
from onnx2mnn.transforms.llm.rebuilding import check_inputs
from onnx2mnn.transforms.llm.rows import follow_replacement
from onnx2mnn.transforms.llm.storage import StoredEmbedding, choose_formats, store_embedding

STATES, VECTOR = ("last_hidden_state", "token_embeddings"), "sentence_embedding"
"""The names that exporters give the states of the tokens, and the pooled vector."""


class Truncation(NamedTuple):
    """A text keeps at most `longest` tokens, among which are its last `suffix` ones, such as BERT's separator."""

    longest: int
    suffix: int


class EmbedderInterface(Interface):
    """Rebuilds a model that reads a text whole. Its attributes then say what was found."""

    is_fed_by_an_app = False

    embedding: StoredEmbedding
    plan: Plan
    """How the options have the weights stored."""

    def __init__(self, sizes: ConfiguredSizes, pooling: Pooling, truncation: Truncation) -> None:
        self._sizes, self._pooling, self._truncation = sizes, pooling, truncation

    def bind_inputs(self, b: Builder, declared: Mapping[str, ValueInfoProto]) -> Mapping[str, Value]:
        self._model = Decoder(b.context, self._sizes, has_past=False)
        return self._model.bind_inputs(b, declared)

    def rebind(self, context: Context) -> None:
        model, graph = self._model, context.graph
        model.analyze(*STATES if self._pooling.modes else [VECTOR])
        tests = [op for op in model.live if _tests_for_a_token(op, model.ids)]
        found = find_embedding(model, tests)
        self.embedding = store_embedding(found.table, context)
        rows = self._add_engine_inputs(found.rows.length)
        builds: dict[Value, Build] = {found.rows.value: lambda b: found.rows.write(b, rows)}
        builds |= {op.outputs[0]: functools.partial(_build_test, op, rows, found.table) for op in tests}
        graph.outputs = [model.logits]
        replace = Rewrite("engine", Primitive, lambda b, y: builds.pop(y)(b) if y in builds else None)
        Sweep([replace], Counter(), continues_lowering=True)(context)
        with Builder(context, graph) as b:
            states = b.cast(follow_replacement(model.logits), dtypes.FLOAT32)
            graph.outputs = [self._pooling.build(b, b.reshape(states, [-1, states.length(-1)]))]
        prune(graph)
        check_inputs(graph)
        context.inputs = [describe_port(x.name or "", x) for x in graph.inputs]
        context.outputs, context.properties = [describe_port("sentence_embeddings", graph.outputs[0])], {}
        self._inputs, self.plan = list(graph.inputs), choose_formats(context)

    def make_prompt(self, tokens: Array) -> dict[Value, Array]:
        """Return the graph's inputs for a text of these token ids."""
        embeddings, _, positions = self._inputs
        return {embeddings: self.embedding.look_up(tokens), positions: np.arange(len(tokens), dtype=np.int32)[None]}

    def _add_engine_inputs(self, hidden_size: int) -> Value:
        """Put the engine's inputs and the truncation before the model's ops. Return the embeddings that are kept."""
        model, head, (longest, suffix) = self._model, Graph(), self._truncation
        with Builder(model.context, head) as b:
            embeddings = b.input(dtypes.FLOAT32, (dims.unknown(1), 1, hidden_size))
            b.input(dtypes.FLOAT32, (1, 1, dims.unknown(1), dims.unknown(1)))
            positions = b.input(dtypes.INT32, (1, embeddings.dims[0]), model.positions.bounds)
            given = b.dim(embeddings, 0)
            kept = b.least(given, longest)
            places = b.iota(kept)
            places = b.where(places < kept - suffix, places, places + (given - kept)) if suffix else places
            rows = b.assume(
                b.gather(b.reshape(embeddings, [given, hidden_size]), places), shape=(model.steps, hidden_size)
            )
            model.positions.replacement = b.assume(b.take(positions, 1, 0, kept), shape=model.positions.shape)
        for x, name in zip(head.inputs, ("input_ids", "attention_mask", "position_ids")):
            x.name = name
        steps = dims.as_atom(model.steps)
        assert steps
        steps.origin, model.positions = None, model.positions.replacement  # it is no longer the size of an input
        model.graph.inputs, model.graph.ops = head.inputs, [*head.ops, *model.graph.ops]
        return rows


def _tests_for_a_token(op: Op, ids: Value) -> bool:
    """Tell whether the op compares the ids with one, as RoBERTa does to count the tokens that are not padding."""
    return isinstance(op.prim, ops.Equal | ops.NotEqual) and op.inputs[0] is ids and op.inputs[1].scalar is not None


def _build_test(op: Op, rows: Value, table: Lazy, b: Builder) -> Value:
    """Tell a token by its embedding, which is nearer to its own row of the table than half way to any other."""
    token = int(op.inputs[1].scalar)
    row = table.part(0, token, token + 1) if 0 <= token < table.shape[0] else np.full(1, np.nan)
    gaps = np.sort(np.concatenate([np.abs(rest - row).max(1) for rest in table.windows()]))
    if not gaps[1] > np.abs(row).max() / 32:
        raise Unrecognised(f"it tests for the token {token}, which has no embedding of its own", op.outputs[0])
    distance = b.unsqueeze(b.reduce("max", b.abs(rows - b.const(row)), 1), 0)
    return distance < float(gaps[1] / 2) if isinstance(op.prim, ops.Equal) else distance > float(gaps[1] / 2)
