"""Defines `onnx2mnn.convert_llm`, which runs the usual pipeline with the engine's interface and writes a folder."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from onnx2mnn.converter.io.blas import limit_blas_threads
from onnx2mnn.converter.io.folders import check_folder, write_folder
from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.llm.calibration_text import cut_into_prompts, read_token_ids
from onnx2mnn.converter.llm.folder import is_quantised, lay_out_files, list_written_files
from onnx2mnn.converter.llm.results import LlmConversion, LlmVerification
from onnx2mnn.converter.llm.source import read_source
from onnx2mnn.converter.llm.text_side import check_vocabulary, convert_text_side
from onnx2mnn.converter.llm.verification import ModelTraits, verify_folder
from onnx2mnn.converter.load import load
from onnx2mnn.converter.optimize.sequential import round_in_order
from onnx2mnn.converter.providers.loading import Provider, Providers
from onnx2mnn.converter.runners.real import require_engine
from onnx2mnn.errors import RefusedError
from onnx2mnn.option import need
from onnx2mnn.transforms.ir.context import Progress, ignore_progress
from onnx2mnn.transforms.ir.notes import Notes
from onnx2mnn.transforms.llm.engine_interface import EngineInterface
from onnx2mnn.transforms.options import check_options
from onnx2mnn.transforms.pipeline import Pipeline, compile_graph, prepare_graph
from onnx2mnn.transforms.target import Target


def convert_llm(
    source: StrPath,
    output: StrPath,
    *,
    weight_bits: int | None = None,
    weight_block: int | None = None,
    fast_math: bool = False,
    inputs: StrPath | None = None,
    providers: Sequence[Provider] = (),
    verify: bool = False,
) -> LlmConversion:
    """Convert the language model in the folder `source` to a folder that MNN's LLM engine loads.

    `weight_bits` is 8 or 4. `inputs` is a text file on which the weights are rounded with error feedback. With
    `verify`, the result's `verification` says how the real engine ran the folder. The other keywords are those of
    `convert`. Raises `RefusedError` if the engine cannot compute the model or its tokenizer. An earlier output stays
    whole on any failure.
    """
    need(isinstance(verify, bool), "verify must be True or False")
    options = {"weight_bits": weight_bits, "weight_block": weight_block, "fast_math": fast_math}
    done, check = write_llm(source, output, inputs, Providers(providers), verify, ignore_progress, **options)
    return dataclasses.replace(done, verification=check(ignore_progress)) if verify else done


@limit_blas_threads()
def write_llm(
    source: StrPath,
    output: StrPath,
    inputs: StrPath | None,
    providers: Providers,
    will_verify: bool,
    progress: Progress,
    **keywords: object,
) -> tuple[LlmConversion, Callable[[Progress], LlmVerification]]:
    """Write the folder. The function that comes back with the result verifies it."""
    bits = keywords["weight_bits"]
    need(bits is None or (type(bits) is int and bits in (4, 8)), "weight_bits must be 8 or 4")
    need(bits or inputs is None, "inputs are for rounding the weights, so they need weight_bits")
    options, folder, notes = check_options(keywords), as_path(output, "the output"), Notes()
    given = read_source(as_path(source, "the source"))
    check_folder(folder, list_written_files)
    for engine in ("mnn-llm", "onnxruntime") if will_verify else ():
        require_engine(engine)
    ids = None if inputs is None else read_token_ids(as_path(inputs, "inputs"), given, notes)
    progress("writing the tokenizer")
    text, problems = convert_text_side(given, notes)
    decoder, pipeline = EngineInterface(given.sizes), Pipeline(progress=progress)
    with load(given.model) as model:
        try:  # even with a fault in the tokenizer, since the user wants to hear of the model's own faults too
            program = prepare_graph(model, options, providers.registry, decoder, pipeline)
        except RefusedError as refused:
            raise RefusedError(model.name, [*refused.problems, *problems]) from None
        if text is None:
            raise RefusedError(model.name, problems)
        check_vocabulary(given, decoder.embedding.shape[0], notes)
        plan = decoder.plan
        if ids is not None:
            prompts = [decoder.make_prompt(piece) for piece in cut_into_prompts(ids, decoder.longest, notes)]
            plan = round_in_order(program, plan, prompts, notes, progress)
        compiled = compile_graph(program, Target.from_options(options), plan, pipeline)
        files = lay_out_files(decoder, text.tokenizer, text.template, given.generation, compiled)
        write_folder(folder, files, list_written_files, progress, model.assert_unchanged)
    paths = tuple(folder / name for name in sorted(files))
    notes.extend(note for note in compiled.notes if note.topic != "module-api")  # the engine is built on that API
    size = sum(path.stat().st_size for path in paths)
    traits = ModelTraits(text.prefix, is_quantised(compiled.net), decoder.in_halves, decoder.window, decoder.longest)
    done = LlmConversion(folder, paths, tuple(notes), decoder.layers, model.nbytes, size)
    return done, functools.partial(verify_folder, given, folder, traits)
