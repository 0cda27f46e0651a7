"""Converts a decoder, which writes text."""

from __future__ import annotations

import functools

from onnx2mnn.converter.accuracy.criteria import LOGITS_ERROR_IN_HALVES
from onnx2mnn.converter.llm.folder import EngineFolder, choose_runtime_settings, is_quantised
from onnx2mnn.converter.llm.job import Converted, FolderJob
from onnx2mnn.converter.llm.sampling import choose_sampler
from onnx2mnn.converter.llm.text_side import check_vocabulary, convert_text_side
from onnx2mnn.converter.llm.verification.decoders import ModelTraits, verify_decoder
from onnx2mnn.schema.lazy import Lazy
from onnx2mnn.transforms.llm.engine_interface import EngineInterface
from onnx2mnn.transforms.llm.packing import pack_residual_stream


def convert_decoder(job: FolderJob, folder: EngineFolder) -> Converted:
    """Fill the folder with a model that reads only text."""
    traits = add_decoder(job, folder)
    return Converted("decoder", traits.layers, functools.partial(verify_decoder, job.source, job.providers, traits))


def add_decoder(job: FolderJob, folder: EngineFolder, table: Lazy | None = None) -> ModelTraits:
    """Add a decoder and its tokenizer. `table` has the embeddings of one that also reads those of pictures."""
    source, sampler = job.source, choose_sampler(job.source.generation)
    job.progress("writing the tokenizer")
    text, problems = convert_text_side(source, job.notes)
    decoder = EngineInterface(source.sizes, table)
    program = job.prepare(source.model, decoder, problems)
    assert text
    check_vocabulary(source, decoder.embedding.table.shape[0], job.notes)
    pack_residual_stream(program)
    plan, is_smoothed = job.calibrate(program, decoder.plan, decoder.make_prompt, decoder.longest)
    *near, far = job.make_short_prompts(decoder.longest)
    samples = [*map(decoder.make_prompt, near), decoder.make_prompt(far, decoder.longest - len(far))]
    compiled = job.compile(program, plan, samples, LOGITS_ERROR_IN_HALVES)
    folder.config |= choose_runtime_settings(
        compiled, is_smoothed and table is None
    )  # no picture was among the samples
    folder.config |= {"max_all_tokens": decoder.longest, **sampler}
    folder.add_model(compiled, decoder.embedding, job.notes)
    folder.model |= {"layer_nums": decoder.layers, "attention_mask": "float"}
    folder.model |= {"attention_type": "mix", "sliding_window": decoder.window} if decoder.window else {}
    folder.add_text_side(text.tokenizer, text.template)
    quantised = is_quantised(compiled.net)
    return ModelTraits(text.prefix, quantised, decoder.in_halves, decoder.window, decoder.longest, decoder.layers)
