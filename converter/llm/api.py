"""`onnx2mnn.convert_llm`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.io.blas import one_blas_thread
from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.llm.chat.template import Prefix, end_of_turn, engine_template
from onnx2mnn.converter.llm.folder import folder_files, is_quantised
from onnx2mnn.converter.llm.output import check_folder, write_folder
from onnx2mnn.converter.llm.results import LlmConversion, LlmVerification
from onnx2mnn.converter.llm.source import Source, read_source, read_text
from onnx2mnn.converter.llm.tokenizer.writer import EngineTokenizer
from onnx2mnn.converter.llm.unsupported import Unsupported
from onnx2mnn.converter.llm.verification import Traits, require_engines, verify_folder
from onnx2mnn.converter.load import load
from onnx2mnn.converter.pipeline import collector_paused
from onnx2mnn.errors import BadFileError, Problem, RefusedError, UsageError, printable
from onnx2mnn.option import need
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import Context
from onnx2mnn.transforms.llm.engine_graph import Refused, engine_graph
from onnx2mnn.transforms.options import options_from

Progress = Callable[[str], None]

_FEWEST_TOKENS, _ENOUGH_TOKENS = 16, 1000
_MOST_CHARACTERS = 1 << 20
_OWN_TOKENIZER = "use `onnx2mnn convert`, and tokenize in your app"
_OWN_TEMPLATE = "put a simpler template in chat_template.jinja, or an empty one to write the prompts in your app"


def convert_llm(
    source: StrPath,
    output: StrPath,
    *,
    weight_bits: int | None = None,
    inputs: StrPath | None = None,
    verify: bool = False,
) -> LlmConversion:
    """Convert the language model in the folder `source` to a folder that MNN's LLM engine loads.

    `weight_bits` is 8 or 4. `inputs` is a text file on which the weights are rounded with error feedback. With
    `verify`, the result's `verification` says how the real engine ran the folder. Raises `RefusedError` if the engine
    cannot compute the model or its tokenizer. An earlier output stays whole on any failure.
    """
    need(isinstance(verify, bool), "verify must be True or False")
    done, check = write_llm(source, output, weight_bits, inputs, verify)
    return dataclasses.replace(done, verification=check(lambda text: None)) if verify else done


@one_blas_thread()
def write_llm(
    source: StrPath,
    output: StrPath,
    weight_bits: int | None,
    inputs: StrPath | None,
    will_verify: bool,
    progress: Progress | None = None,
) -> tuple[LlmConversion, Callable[[Progress], LlmVerification]]:
    """Write the folder. The function that comes back with the result verifies it."""
    need(weight_bits is None or (type(weight_bits) is int and weight_bits in (4, 8)), "weight_bits must be 8 or 4")
    need(weight_bits or inputs is None, "inputs are for rounding the weights, so they need weight_bits")
    context, folder = Context(options_from({"weight_bits": weight_bits}), progress), as_path(output, "the output")
    given = read_source(as_path(source, "the source"))
    check_folder(folder)
    if will_verify:
        require_engines()
    ids = None if inputs is None else _calibration_ids(as_path(inputs, "inputs"), given, context)
    text, problems = _text_side(given, context)
    with load(given.model) as model:
        try:
            with collector_paused():  # with a fault in the tokenizer, only the model's own faults are still wanted
                graph = engine_graph(model.proto, model.tensor, given.sizes, context, ids if text else None)
        except Refused as refused:
            raise RefusedError(model.name, [*refused.problems, *problems]) from None
        if text is None:
            raise RefusedError(model.name, problems)
        _check_vocabulary(given, graph.embedding.shape[0], context)
        files = folder_files(graph, text.tokenizer, text.template, given.generation, context)
        write_folder(folder, files, context.progress, model.assert_unchanged)
    paths = tuple(folder / name for name in sorted(files))
    notes = tuple(note for note in context.notes if note.topic != "module-api")  # the engine is built on that API
    done = LlmConversion(folder, paths, notes, graph.layers, model.nbytes, sum(path.stat().st_size for path in paths))
    traits = Traits(text.prefix, is_quantised(graph), graph.in_halves, graph.window, graph.longest)
    return done, functools.partial(verify_folder, given, folder, traits)


class _TextSide(NamedTuple):
    tokenizer: bytes
    template: str | None
    prefix: Prefix


def _text_side(source: Source, context: Context) -> tuple[_TextSide | None, list[Problem]]:
    context.progress("writing the tokenizer")
    note, library, stops = functools.partial(context.note, "llm"), source.tokenizer, source.stop_ids
    try:
        tokenizer = EngineTokenizer(library, min(source.sizes.vocabulary or 0, 1 << 22), note)
    except Unsupported as fault:
        return None, [Problem("attribute", f"tokenizer.json: {fault}", _OWN_TOKENIZER)]
    prefix = Prefix("".join(library.id_to_token(token) or "" for token in tokenizer.prefix), tokenizer.after_prefix)
    template = None
    if source.template and source.template.strip():
        try:
            template = engine_template(source.template, source.special_tokens, prefix, note)
        except Unsupported as fault:
            return None, [Problem("attribute", str(fault), _OWN_TEMPLATE)]
        ending, added = end_of_turn(source.template, source.special_tokens), library.get_added_tokens_decoder()
        stops += [
            i for i, token in added.items() if token.special and ending.startswith(token.content) and i not in stops
        ]
    if not stops:
        note("no file names a token that ends a text, so the engine will write until its limit")
    return _TextSide(tokenizer.encoded(stops), template, prefix), []


def _calibration_ids(path: Path, source: Source, context: Context) -> Array:
    text = read_text(path)
    if "\0" in text:
        raise BadFileError(
            printable(f"{path} is not UTF-8 text; give a file of text like that which the model will see")
        )
    ids = np.array(source.tokenizer.encode(text[:_MOST_CHARACTERS]).ids)
    if len(ids) < _FEWEST_TOKENS:
        raise UsageError(printable(f"{path} has {len(ids)} tokens; give a text of {_ENOUGH_TOKENS:,} or more"))
    if len(ids) < _ENOUGH_TOKENS:
        context.note("inputs", f"the text has only {len(ids)} tokens; {_ENOUGH_TOKENS:,} or more give a better model")
    return ids


def _check_vocabulary(source: Source, rows: int, context: Context) -> None:
    """The engine would read past the embeddings for a token that has none."""
    beyond = sorted((token, text) for text, token in source.tokenizer.get_vocab().items() if token >= rows)
    added = source.tokenizer.get_added_tokens_decoder()
    if any(token not in added for token, _ in beyond):
        cause = f"tokenizer.json has ids up to {beyond[-1][0]}, and the model has embeddings for {rows} tokens"
        raise RefusedError(printable(source.model), [Problem("invalid", cause, "use the model's own tokenizer")])
    if beyond:
        context.note("llm", f"the model has no embedding for the added token '{beyond[0][1]}'; keep it out of prompts")
