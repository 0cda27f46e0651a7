"""Converts a vision-language model, whose export has an image encoder, a table of embeddings and a decoder."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

from tokenizers import Tokenizer

from onnx2mnn.converter.accuracy.criteria import LOGITS_ERROR_IN_HALVES
from onnx2mnn.converter.llm.chat.conversations import PLAIN
from onnx2mnn.converter.llm.chat.helpers import quote_text
from onnx2mnn.converter.llm.decoders import add_decoder
from onnx2mnn.converter.llm.folder import EngineFolder, choose_runtime_settings
from onnx2mnn.converter.llm.image_processor import read_image_processor
from onnx2mnn.converter.llm.job import Converted, FolderJob
from onnx2mnn.converter.llm.source import ModelFolder, find_part
from onnx2mnn.converter.llm.verification.vision import VisionParts, verify_vision
from onnx2mnn.errors import BadFileError, RefusedError, printable
from onnx2mnn.schema.lazy import Lazy
from onnx2mnn.transforms.frontend.model import lower_model
from onnx2mnn.transforms.llm.storage import choose_formats
from onnx2mnn.transforms.llm.vision_interfaces import ImageEncoderInterface, TableInterface

ENCODER, _TABLE = "vision_encoder", "embed_tokens"


def convert_vision(job: FolderJob, folder: EngineFolder, encoder_file: Path) -> Converted:
    """Fill the folder with a model that reads pictures and text."""
    source, processor = job.source, read_image_processor(job.source)
    if (table_file := find_part(source, _TABLE)) is None:
        raise BadFileError(
            printable(f"{source.model.parent} has no {_TABLE}.onnx; copy it from the model's repository")
        )
    job.source = source = _move_prefix_into_template(source)
    table = _find_table(job, table_file)
    encoder = ImageEncoderInterface(processor.size, table.shape[1])
    program = job.prepare(encoder_file, encoder)
    traits = add_decoder(job, folder, table)
    plan = choose_formats(program)
    plan = plan._replace(weights=plan.weights._replace(bits=max(plan.weights.bits, 8)))
    sample = {encoder.pixels: processor.normalize(processor.draw_picture())}
    compiled = job.compile(program, plan, [sample], LOGITS_ERROR_IN_HALVES)
    folder.add_graph("visual.mnn", compiled.net)
    # With "memory": "low", the encoder's activations would be rounded to 8 bits, which costs more than its weights do.
    folder.config["mllm"] = choose_runtime_settings(compiled, is_smoothed=True) | {"memory": "normal"}
    folder.model |= processor.describe_to_engine()
    parts = VisionParts(encoder_file, table_file, processor)
    return Converted("vision", traits.layers, functools.partial(verify_vision, source, job.providers, traits, parts))


def _find_table(job: FolderJob, path: Path) -> Lazy:
    model, interface = job.open(path), TableInterface(job.source.sizes)
    try:
        interface.rebind(lower_model(model, job.providers.registry, job.options, interface, job.progress))
    except RefusedError as refused:
        raise RefusedError(model.name, refused.problems) from None
    return interface.table


def _move_prefix_into_template(source: ModelFolder) -> ModelFolder:
    """Let the template write the tokens that start a text. The engine would add them after each picture too."""
    tokenizer, template = Tokenizer.from_str(source.tokenizer.to_str()), source.try_template()
    prefix = "".join(tokenizer.encode("").tokens)
    tokenizer.post_processor = None
    is_written = template is None or (template.try_render(PLAIN[0]) or "").startswith(prefix)
    text = source.template if is_written else f"{{{{ {quote_text(prefix)} }}}}{source.template}"
    return dataclasses.replace(source, tokenizer=tokenizer, template=text)
