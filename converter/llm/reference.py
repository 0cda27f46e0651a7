"""Runs a decoder on ONNX Runtime as the engine would, to get the logits that a folder must give."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from onnx2mnn import onnx_library
from onnx2mnn.converter.io.child import ChildFailure
from onnx2mnn.converter.llm.source import ModelFolder
from onnx2mnn.converter.load import load
from onnx2mnn.converter.load.graphs import list_required_inputs
from onnx2mnn.converter.runners.protocol import RunSettings
from onnx2mnn.converter.runners.real import start_engine
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.onnx_graphs import read_declared_dims
from onnx2mnn.schema.lazy import Array

CALL_SECONDS = 3600


def compute_reference_logits(source: ModelFolder, sequences: list[list[list[int]]]) -> Array:
    with load(source.model) as model:
        graph, sizes = model.proto.graph, source.sizes
        inputs = {
            info.name: (onnx_library.numpy_type(info.type.tensor_type.elem_type), read_declared_dims(info) or [])
            for info in list_required_inputs(graph)
        }
        outputs = [info.name for info in graph.output]
    usual = 1, sizes.cache_heads or 1, 0, sizes.head_width or 1
    empty = {
        name: np.zeros([own if isinstance(own, int) else size for own, size in zip(shape, usual)], dtype)
        for name, (dtype, shape) in inputs.items()
        if len(shape) == 4
    }
    presents, rows = _match_cache_outputs(list(empty), outputs), []
    with closing(start_engine("onnxruntime", CALL_SECONDS)) as runtime:
        try:
            runtime.load(str(source.model), RunSettings())
            for calls in sequences:
                cache, seen = empty, 0
                for ids in calls:
                    feeds = {
                        name: _make_feed(name, ids, seen, len(shape)).astype(dtype)
                        for name, (dtype, shape) in inputs.items()
                    }
                    logits, *kept = runtime.run(feeds | cache, ["logits", *presents]).values()
                    rows.append(logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32))
                    cache, seen = dict(zip(empty, kept)), seen + len(ids)
        except ChildFailure as failure:
            raise CannotVerifyError(f"ONNX Runtime cannot run {source.model}: {failure}") from None
    return np.stack(rows)


def _match_cache_outputs(caches: list[str], outputs: list[str]) -> list[str]:
    """Return the output that goes back into each cache: by Hugging Face's names, or else in order."""
    named = [name.replace("past_key_values", "present").replace("past", "present") for name in caches]
    return named if set(named) <= set(outputs) else [name for name in outputs if name != "logits"][: len(caches)]


def _make_feed(name: str, ids: list[int], seen: int, rank: int) -> Array:
    positions = np.arange(seen, seen + len(ids))
    known = {"input_ids": [ids], "attention_mask": [[1] * (seen + len(ids))], "position_ids": [positions]}
    return np.array({**known, "cache_position": positions}.get(name, np.full([1] * rank, name == "use_cache_branch")))
