"""Lays out the files of a folder for MNN's LLM engine."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, field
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
from onnx2mnn.transforms.ir.notes import Notes
from onnx2mnn.transforms.llm.storage import StoredEmbedding
from onnx2mnn.version import VERSION

FORMAT_VERSION = 1
CONFIG, MODEL_CONFIG, TOKENIZER, MODEL = "config.json", "llm_config.json", "tokenizer.mtok", "llm.mnn"
OURS = "onnx2mnn"
"""The key of `MODEL_CONFIG` that says that we wrote the folder, and with which files."""

_PER_BLOCK = 2
"""The `dynamic_option` that gives activations a scale for each block of weights, and not one for a whole row."""


def list_written_files(folder: Path) -> list[str]:
    """Return the names of the files that an earlier conversion says that it wrote into `folder`."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return list(json.loads((folder / MODEL_CONFIG).read_text("utf-8-sig"))[OURS]["files"])
    return []


def is_quantised(net: Net) -> bool:
    tables = (op.main for op in net.ops if isinstance(op.main, Conv))
    return any(table.coded and table.coded.type == encode.DENSE for table in tables)


@dataclass
class EngineFolder:
    """Collects the files and the settings of a folder. Weights are read only as their chunks are."""

    config: dict[str, Any] = field(default_factory=dict)
    """The settings that a user may edit."""
    model: dict[str, Any] = field(default_factory=dict)
    """The settings that describe the model."""
    files: dict[str, Chunks] = field(default_factory=dict)

    def add_text_side(self, tokenizer: bytes, template: str | None) -> None:
        self.files[TOKENIZER] = [tokenizer]
        self.config |= {"tokenizer_file": TOKENIZER, "use_template": template is not None}
        self.model |= {"jinja": {"chat_template": template}} if template is not None else {}

    def add_graph(self, name: str, net: Net) -> WeightFile:
        weights = WeightFile(net)
        self.files |= {name: Encoded(net).chunks(), f"{name}.weight": weights.chunks()}
        return weights

    def add_model(self, compiled: Compilation, embedding: StoredEmbedding, notes: Notes) -> None:
        """Add the main graph, and the embeddings that the engine feeds it."""
        convolutions = [op for op in compiled.net.ops if isinstance(op.main, Conv) and op.main.coded is embedding.tied]
        weights = self.add_graph(MODEL, compiled.net)
        self.model["hidden_size"] = embedding.table.shape[1]
        place = head.external if embedding.tied and isinstance(head := convolutions[0].main, Conv) else None
        if codes := embedding.codes:
            place = place or weights.place_codes(encode.coded_integers(codes, from_middle=True))
        if codes and place:  # a tiny table has no place there
            scales, size = place[0] + place[1], codes.size * codes.bits // 8
            layout = [scales - size, scales, place[2], codes.bits, codes.tile[1], int(codes.half_scales)]
            self.model["tie_embeddings"] = layout
            return
        halves = _round_to_16_bits(embedding.table, notes)
        self.config["embedding_file"] = name = f"embeddings_{'fp16' if halves.dtype == np.float16 else 'bf16'}.bin"
        self.model |= {"tie_embeddings": [0, 0, 0, 16, 0]} if halves.dtype == np.float16 else {}
        self.files[name] = (np.ascontiguousarray(window).view(np.uint8).data for window in halves.windows())

    def list_files(self, oldest_runtime: str) -> dict[str, Chunks]:
        """Return the contents of each file, by name."""
        names = sorted([*self.files, CONFIG, MODEL_CONFIG])
        ours = {"format": FORMAT_VERSION, "version": VERSION, "oldest_runtime": oldest_runtime, "files": names}
        documents = {CONFIG: self.config, MODEL_CONFIG: {**self.model, OURS: ours}}
        texts = {name: json.dumps(document, indent=2, ensure_ascii=False) for name, document in documents.items()}
        return self.files | {name: [text.encode() + b"\n"] for name, text in texts.items()}


def choose_runtime_settings(compiled: Compilation, is_smoothed: bool = False) -> dict[str, Any]:
    """Return how the engine is to run a graph. `is_smoothed` says that no channel of a layer's input stands out."""
    precision = "low" if compiled.plan.holds_in_half else "high"  # a GPU takes "normal" for half precision
    settings: dict[str, Any] = {"backend_type": "cpu", "thread_num": 4, "precision": precision}
    if not is_quantised(compiled.net):
        return settings | {"memory": "normal"}
    return settings | {"memory": "low"} | ({} if is_smoothed else {"dynamic_option": _PER_BLOCK})


def _round_to_16_bits(table: Lazy, notes: Notes) -> Lazy:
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
        notes.add("precision", f"the embeddings are rounded to {dtype.name}, since the engine reads no float32 ones")
    return table.astype(dtype)
