"""Checks a vision-language model's folder on a prompt with a picture, against its three ONNX files."""

from __future__ import annotations

import struct
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.llm.image_processor import ImageProcessor
from onnx2mnn.converter.llm.results import LlmVerification
from onnx2mnn.converter.llm.source import ModelFolder
from onnx2mnn.converter.llm.verification import probes
from onnx2mnn.converter.llm.verification.decoders import ModelTraits, judge_logits
from onnx2mnn.converter.llm.verification.engine import check_on_engine
from onnx2mnn.converter.llm.verification.reference import OnnxReference
from onnx2mnn.converter.llm.verification.texts import find_text_failures
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.runners.real import RealEngine
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.context import Progress
from onnx2mnn.transforms.llm.vision_interfaces import MASK, PIXELS

_BEFORE, _AFTER, _STEPS = "Look at this picture.", "What does it show?\n", 63


class VisionParts(NamedTuple):
    """Holds what comes before the decoder: the files of the image encoder and of the embeddings, and the processor."""

    encoder: Path
    table: Path
    processor: ImageProcessor


def verify_vision(
    source: ModelFolder, providers: Providers, traits: ModelTraits, parts: VisionParts, folder: Path, progress: Progress
) -> LlmVerification:
    progress("running the ONNX model")
    processor, picture = parts.processor, parts.processor.draw_picture()
    features = _encode_picture(parts, providers, picture)
    before, after, rest = (source.tokenizer.encode(text).ids for text in (_BEFORE, _AFTER, probes.PROSE))
    prompt = [*before, processor.around, processor.whole, *[processor.pad] * len(features), processor.around, *after]
    calls = [prompt, *([token] for token in rest[:_STEPS] if token != processor.pad)]
    ids = np.concatenate(calls)[None]
    with OnnxReference(parts.table, providers) as table:
        embeddings = table.run({"input_ids": ids}, table.outputs[:1])[0].copy()
    embeddings[ids == processor.pad] = features
    with OnnxReference(source.model, providers) as decoder:
        wanted = np.stack(list(decoder.decode(source.sizes, calls, embeddings)))

    def check(engine: RealEngine) -> LlmVerification:
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "picture.png")).write_bytes(_encode_png(picture))
            (got,) = engine.call("encode", [f"{_BEFORE}<img>{path}</img>{_AFTER}"])
        if got != prompt:
            return LlmVerification(("the tokens of a prompt with a picture differ",), traits.quantised)
        logits = engine.call("logits", calls)
        return judge_logits(logits, wanted, traits, list(find_text_failures(engine, source, traits.prefix)))

    progress("running the engine")
    return check_on_engine(folder, check, traits.quantised)


def _encode_picture(parts: VisionParts, providers: Providers, picture: Array) -> Array:
    """Return the embeddings that stand for a picture, as [tokens, hidden size]."""
    with OnnxReference(parts.encoder, providers) as encoder:
        pixels = parts.processor.normalize(picture)
        pixels = pixels[None] if len(encoder.inputs[PIXELS][1]) == 5 else pixels
        (features,) = encoder.run({PIXELS: pixels, MASK: np.ones_like(pixels[..., 0, :, :])}, encoder.outputs[:1])
    return features.reshape(-1, features.shape[-1])


def _encode_png(picture: Array) -> bytes:
    """Encode RGB bytes without Pillow, which is an optional dependency."""
    header = struct.pack(">IIBBBBB", picture.shape[1], picture.shape[0], 8, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in picture)), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
