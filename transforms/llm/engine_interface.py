"""Gives a decoder the inputs, the outputs and the attention that MNN's LLM engine expects."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import ValueInfoProto

from onnx2mnn.errors import RefusedError
from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.frontend.interface import Interface
from onnx2mnn.transforms.frontend.model import describe_port
from onnx2mnn.transforms.ir import Builder, Context, Value
from onnx2mnn.transforms.llm.attention import AttentionLayer, find_layers
from onnx2mnn.transforms.llm.decoder import ConfiguredSizes, Decoder, Unrecognised
from onnx2mnn.transforms.llm.ends import find_embedding, find_head
from onnx2mnn.transforms.llm.rebuilding import EngineInputs, rebuild
from onnx2mnn.transforms.llm.recurrence import find_recurrent_layers
from onnx2mnn.transforms.llm.storage import StoredEmbedding, choose_formats, store_embedding

_LOGITS_OF_A_SAMPLE = 8


class EngineInterface(Interface):
    """Recognises the parts of a decoder and rebuilds it. Its attributes then say what was found."""

    is_fed_by_an_app = False

    embedding: StoredEmbedding
    layers: int
    window: int
    longest: int
    in_halves: bool
    """Whether the ONNX model computes in 16-bit floats."""
    inputs: EngineInputs
    plan: Plan
    """How the options have the weights stored."""

    def __init__(self, sizes: ConfiguredSizes, table: Lazy | None = None) -> None:
        """`table` has the embeddings of a decoder that takes those in place of token ids."""
        self._sizes, self._table = sizes, table

    def bind_inputs(self, b: Builder, declared: Mapping[str, ValueInfoProto]) -> Mapping[str, Value]:
        self._decoder = Decoder(b.context, self._sizes, table=self._table)
        return self._decoder.bind_inputs(b, declared)

    def rebind(self, context: Context) -> None:
        decoder = self._decoder
        decoder.analyze("logits")
        (layers, faults), (recurrent, more_faults) = find_layers(decoder), find_recurrent_layers(decoder)
        if faults or more_faults:
            raise RefusedError(context.name, [fault.problem for fault in faults + more_faults])
        self.layers, self.longest = len(layers) + len(recurrent), decoder.longest
        self.window = _find_common_window(layers)
        self.in_halves = any(layer.query.value.dtype.itemsize == 2 for layer in layers)
        embedding, head = find_embedding(decoder), find_head(decoder)
        self.embedding = store_embedding(embedding.table, context, head.weight if head else None)
        self.inputs = rebuild(decoder, embedding, layers, recurrent, head, self.embedding.tied)
        context.inputs = [describe_port(name, value) for name, value in self.inputs._asdict().items()]
        context.outputs, context.properties = [describe_port("logits", context.graph.outputs[0])], {}
        self.plan = choose_formats(context, head.product.origin.node if head else None)

    def make_prompt(self, tokens: Array, start: int = 0) -> dict[Value, Array]:
        """Return the graph's inputs for a prompt of these token ids from position `start`, with an empty cache."""
        mask_shape = [size if isinstance(size, int) else 1 for size in self.inputs.attention_mask.dims]
        return {
            self.inputs.input_ids: self.embedding.look_up(tokens),
            self.inputs.position_ids: np.arange(start, start + len(tokens), dtype=np.int32)[None],
            self.inputs.logits_index: np.array([-_LOGITS_OF_A_SAMPLE], np.int32),
            self.inputs.attention_mask: np.zeros(mask_shape, np.float32),
        }


def _find_common_window(layers: list[AttentionLayer]) -> int:
    windowed = [layer for layer in layers if layer.window]
    for layer in windowed:
        if layer.window != windowed[0].window:
            cause = f"its window is {layer.window} and another's is {windowed[0].window}, and the engine has only one"
            raise Unrecognised(cause, layer.output.value)
    return windowed[0].window if windowed else 0
