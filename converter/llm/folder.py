"""Lays out the files of a folder for MNN's LLM engine."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onnx2mnn.converter.io.folders import Chunks
from onnx2mnn.schema import encode
from onnx2mnn.schema.external import WeightFile
from onnx2mnn.schema.lazy import Lazy
from onnx2mnn.schema.net import Net
from onnx2mnn.schema.params import Conv
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.llm.engine_interface import EngineInterface
from onnx2mnn.version import VERSION

FORMAT_VERSION = 1
CONFIG, MODEL_CONFIG, TOKENIZER, MODEL = "config.json", "llm_config.json", "tokenizer.mtok", "llm.mnn"
OURS = "onnx2mnn"
"""The key of `MODEL_CONFIG` that says that we wrote the folder, and with which files."""

_PER_BLOCK = 2
"""The `dynamic_option` that gives activations a scale for each block of weights, and not one for a whole row."""
_IN_CHUNKS = {"attention_mode": 0, "chunk": 512}
"""Plain attention decodes faster than flash attention, but holds all the scores of a call, so calls are kept short."""


def list_written_files(folder: Path) -> list[str]:
    """Return the names of the files that an earlier conversion says that it wrote into `folder`."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return list(json.loads((folder / MODEL_CONFIG).read_text("utf-8-sig"))[OURS]["files"])
    return []


def is_quantised(net: Net) -> bool:
    tables = (op.main for op in net.ops if isinstance(op.main, Conv))
    return any(table.coded and table.coded.type == encode.DENSE for table in tables)


def lay_out_files(
    decoder: EngineInterface,
    tokenizer: bytes,
    template: str | None,
    generation: Mapping[str, Any],
    context: Compilation,
) -> dict[str, Chunks]:
    """Return the contents of each file, by name. Weights are read only as their chunks are."""
    head = next((op for op in context.net.ops if isinstance(op.main, Conv) and op.main.coded is decoder.tied), None)
    weights = WeightFile(context.net)
    config = {"tokenizer_file": TOKENIZER, "backend_type": "cpu", "thread_num": 4, "precision": "normal"}
    config |= {"memory": "low", "dynamic_option": _PER_BLOCK} if is_quantised(context.net) else {"memory": "normal"}
    config |= _IN_CHUNKS if decoder.in_chunks else {}
    config |= {"max_all_tokens": decoder.longest, "use_template": template is not None, **_choose_sampler(generation)}
    model: dict[str, Any] = {"hidden_size": decoder.embedding.shape[1], "layer_nums": decoder.layers}
    model |= {"attention_mask": "float"}
    model |= {"attention_type": "mix", "sliding_window": decoder.window} if decoder.window else {}
    model |= {"jinja": {"chat_template": template}} if template is not None else {}
    files: dict[str, Chunks] = {TOKENIZER: [tokenizer], MODEL: Encoded(context.net).chunks()}
    place = head.main.external if decoder.tied and head and isinstance(head.main, Conv) else None
    if codes := decoder.embedding_codes:
        place = place or weights.place_codes(encode.coded_integers(codes, from_middle=True))
    if codes and place:
        scales, size = place[0] + place[1], codes.size * codes.bits // 8
        model["tie_embeddings"] = [scales - size, scales, place[2], codes.bits, codes.tile[1], int(codes.half_scales)]
    else:
        halves = _round_to_16_bits(decoder.embedding, context)
        config["embedding_file"] = name = f"embeddings_{'fp16' if halves.dtype == np.float16 else 'bf16'}.bin"
        model |= {"tie_embeddings": [0, 0, 0, 16, 0]} if halves.dtype == np.float16 else {}
        files[name] = (np.ascontiguousarray(window).view(np.uint8).data for window in halves.windows())
    files[f"{MODEL}.weight"] = weights.chunks()
    model[OURS] = {"format": FORMAT_VERSION, "version": VERSION, "files": sorted([*files, CONFIG, MODEL_CONFIG])}
    for name, document in (MODEL_CONFIG, model), (CONFIG, config):
        files[name] = [json.dumps(document, indent=2, ensure_ascii=False).encode() + b"\n"]
    return files


def _round_to_16_bits(table: Lazy, context: Compilation) -> Lazy:
    """Round the embeddings to float16 or bfloat16.

    The engine reads no float32 embeddings. Of its two 16-bit types, this takes the one that loses less.
    """
    losses = {recipes.BFLOAT16: 0.0, np.dtype(np.float16): 0.0}
    with np.errstate(all="ignore"):
        for window in table.windows():
            for dtype in losses:
                error = np.square(window.astype(dtype).astype(np.float32) - window).sum(dtype=np.float64)
                losses[dtype] += float(error)
    dtype = min(losses, key=losses.__getitem__)
    if losses[dtype]:
        context.note("precision", f"the embeddings are rounded to {dtype.name}, since the engine reads no float32 ones")
    return table.astype(dtype)


def _choose_sampler(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Return the engine's sampler for a `generation_config.json`.

    The defaults are Hugging Face's, so it is greedy unless the file asks for sampling.
    """
    defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
    given = {name: generation[name] for name in defaults if type(generation.get(name)) in (int, float)}
    settings = defaults | given
    samplers = ["penalty"] * (settings["repetition_penalty"] != 1)
    if generation.get("do_sample") and settings["temperature"] > 0:
        limits = {"topK": settings["top_k"] > 0, "topP": settings["top_p"] < 1, "min_p": settings["min_p"] > 0}
        samplers += [*(name for name, applies in limits.items() if applies), "temperature"]
    elif samplers:
        samplers.append("greedy")
    else:
        return {"sampler_type": "greedy"}
    return {"sampler_type": "mixed", "mixed_samplers": samplers, **settings}
