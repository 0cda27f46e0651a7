"""Gives MNN's LLM engine the two parts of a vision-language model that come before its decoder."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import ValueInfoProto

from onnx2mnn.onnx_graphs import read_declared_dims
from onnx2mnn.schema.lazy import Lazy
from onnx2mnn.transforms.frontend.interface import Interface
from onnx2mnn.transforms.frontend.model import describe_port
from onnx2mnn.transforms.ir import Builder, Context, Value, dims, dtypes
from onnx2mnn.transforms.llm.decoder import ConfiguredSizes, Decoder, Unrecognised
from onnx2mnn.transforms.llm.ends import find_embedding

OTHER_ENCODER = "convert its three files as plain graphs, with `onnx2mnn convert`"
PIXELS, MASK = "pixel_values", "pixel_attention_mask"


class TableInterface(Interface):
    """Finds the `table` of a model that only looks up the embeddings of tokens."""

    is_fed_by_an_app = False

    table: Lazy

    def __init__(self, sizes: ConfiguredSizes) -> None:
        self._sizes = sizes

    def bind_inputs(self, b: Builder, declared: Mapping[str, ValueInfoProto]) -> Mapping[str, Value]:
        self._model = Decoder(b.context, self._sizes, has_past=False)
        return self._model.bind_inputs(b, declared)

    def rebind(self, context: Context) -> None:
        self._model.analyze("inputs_embeds", *(port.name for port in context.outputs))
        self.table = find_embedding(self._model, is_whole=True).table


class ImageEncoderInterface(Interface):
    """Makes an encoder take whole square tiles [tiles, 3, size, size], and give [tiles, tokens, 1, hidden size]."""

    is_fed_by_an_app = False

    pixels: Value

    def __init__(self, size: int, hidden_size: int) -> None:
        self._size, self._hidden_size = size, hidden_size

    def bind_inputs(self, b: Builder, declared: Mapping[str, ValueInfoProto]) -> Mapping[str, Value]:
        shape = read_declared_dims(declared[PIXELS]) if PIXELS in declared else None
        if not shape or len(shape) not in (4, 5) or declared.keys() - {PIXELS, MASK}:
            cause = f"the image encoder takes {', '.join(declared)}, and only one that takes square tiles is converted"
            raise Unrecognised(cause, None, OTHER_ENCODER, "input-type")
        if any(isinstance(own, int) and own != size for own, size in zip(shape[-3:], (3, self._size, self._size))):
            cause = f"the image encoder takes {shape}, and its processor makes tiles of {self._size} pixels a side"
            raise Unrecognised(cause, None, "use the model's own preprocessor_config.json", "shape")
        count = shape[-4] if isinstance(shape[-4], int) else dims.unknown(1)
        self.pixels = b.input(dtypes.FLOAT32, (count, 3, self._size, self._size))
        self.pixels.name, outer = PIXELS, [*[1] * (len(shape) - 4), b.dim(self.pixels, 0)]
        types = {name: dtypes.from_onnx(info.type.tensor_type.elem_type) for name, info in declared.items()}
        bound = {PIXELS: b.cast(b.reshape(self.pixels, [*outer, 3, self._size, self._size]), types[PIXELS])}
        return bound | ({MASK: b.fill([*outer, self._size, self._size], 1, types[MASK])} if MASK in types else {})

    def rebind(self, context: Context) -> None:
        graph = context.graph
        with Builder(context, graph) as b:
            features = b.cast(graph.outputs[0], dtypes.FLOAT32)
            if features.shape and isinstance(size := features.shape[-1], int) and size != self._hidden_size:
                cause = f"the image encoder gives rows of {size}, and the decoder takes rows of {self._hidden_size}"
                raise Unrecognised(cause, features, "export the encoder together with its projection", "shape")
            graph.outputs = [b.reshape(features, [b.dim(self.pixels, 0), -1, 1, self._hidden_size])]
        context.outputs, context.properties = [describe_port("image_embeds", graph.outputs[0])], {}
