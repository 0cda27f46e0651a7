"""Runs the ONNX model as the engine would, to get the values that a folder must give."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from onnx2mnn import onnx_library
from onnx2mnn.converter.io.child import ChildFailure
from onnx2mnn.converter.load import load
from onnx2mnn.converter.load.graphs import list_required_inputs
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.runners.bundled import BundledOnnx
from onnx2mnn.converter.runners.protocol import RunSettings
from onnx2mnn.converter.runners.real import RealEngine, start_engine
from onnx2mnn.onnx_graphs import read_declared_dims
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.llm.decoder import ConfiguredSizes

CALL_SECONDS = 3600


def _match_cache_outputs(caches: list[str], outputs: list[str]) -> list[str]:
    """Return the output that goes back into each cache: by Hugging Face's names, or else in order."""
    named = [name.replace("past_key_values", "present").replace("past", "present") for name in caches]
    return named if set(named) <= set(outputs) else [name for name in outputs if name != "logits"][: len(caches)]


class OnnxReference(ExitStack):
    """Runs an ONNX file on ONNX Runtime, or on the bundled executor where that has no kernel for it on a CPU."""

    def __init__(self, path: Path, providers: Providers) -> None:
        super().__init__()
        self._providers, self._model, self._path = providers, self.enter_context(load(path)), path
        self.inputs = {
            info.name: (onnx_library.numpy_type(info.type.tensor_type.elem_type), read_declared_dims(info) or [])
            for info in list_required_inputs(self._model.proto.graph)
        }
        self.outputs = [info.name for info in self._model.proto.graph.output]
        self._runner: RealEngine | BundledOnnx | None = None

    def run(self, feeds: Mapping[str, Array], fetch: Sequence[str]) -> list[Array]:
        feeds = {name: feeds[name].astype(dtype, copy=False) for name, (dtype, _) in self.inputs.items()}
        try:
            if self._runner is None:
                self._runner = runtime = self.enter_context(closing(start_engine("onnxruntime", CALL_SECONDS)))
                runtime.load(str(self._path), RunSettings())
            return list(self._runner.run(feeds, fetch).values())
        except ChildFailure:
            opsets = {item.domain: item.version for item in self._model.proto.opset_import}
            self._runner = bundled = BundledOnnx(self._model, self._providers.make_kernels(opsets))
            bundled.load(self._model.proto, RunSettings())
            return list(bundled.run(feeds, fetch).values())

    def decode(
        self, sizes: ConfiguredSizes, calls: Sequence[Sequence[int]], embeddings: Array | None = None
    ) -> Iterator[Array]:
        """Yield the last row of logits after each call of one text. `embeddings` are those of all its tokens."""
        cache, seen = self.make_empty_cache(sizes), 0
        presents = _match_cache_outputs(list(cache), self.outputs)
        for ids in calls:
            feeds = {} if embeddings is None else {"inputs_embeds": embeddings[:, seen : seen + len(ids)]}
            logits, *kept = self.run(self.make_feeds(ids, seen) | feeds | cache, ["logits", *presents])
            yield logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32)
            cache, seen = dict(zip(cache, kept)), seen + len(ids)

    def make_empty_cache(self, sizes: ConfiguredSizes) -> dict[str, Array]:
        """Return caches of no positions, and states of zeros."""
        usual = 1, sizes.cache_heads or 1, 0, sizes.head_width or 1
        return {
            name: np.zeros([own if isinstance(own, int) else size for own, size in zip(shape, usual)], dtype)
            for name, (dtype, shape) in self.inputs.items()
            if len(shape) in (3, 4) and np.dtype(dtype).kind not in "iub" and name != "inputs_embeds"
        }

    def make_feeds(self, ids: Sequence[int], seen: int = 0) -> dict[str, Array]:
        """Return the inputs for some tokens, after `seen` others. Those of no known meaning are zeros."""
        positions = np.arange(seen, seen + len(ids))
        feeds = {
            name: np.full([1] * len(shape), name == "use_cache_branch") for name, (_, shape) in self.inputs.items()
        }
        axes = self.inputs["position_ids"][1][:-2] if "position_ids" in self.inputs else []
        feeds |= {
            "position_ids": np.tile(positions, [*(n if isinstance(n, int) else 1 for n in axes), 1, 1]),
            "cache_position": positions,
        }
        feeds |= {"input_ids": np.array([ids]), "token_type_ids": np.zeros((1, len(ids)))}
        return feeds | {"attention_mask": np.ones((1, seen + len(ids)))}
