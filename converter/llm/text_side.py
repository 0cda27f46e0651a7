"""Rewrites a model's tokenizer and chat template for the engine, and checks them against the model."""

from __future__ import annotations

import functools
from typing import NamedTuple

from onnx2mnn.converter.llm.chat.template import Prefix, convert_template, find_end_of_turn
from onnx2mnn.converter.llm.source import ModelFolder
from onnx2mnn.converter.llm.tokenizer.writer import EngineTokenizer
from onnx2mnn.converter.llm.unsupported import NoEquivalent
from onnx2mnn.errors import Problem, RefusedError, printable
from onnx2mnn.transforms.ir.notes import Notes

_OWN_TOKENIZER = "use `onnx2mnn convert`, and tokenize in your app"
_OWN_TEMPLATE = "put a simpler template in chat_template.jinja, or an empty one to write the prompts in your app"


class TextSide(NamedTuple):
    tokenizer: bytes
    template: str | None
    prefix: Prefix


def convert_text_side(source: ModelFolder, notes: Notes) -> tuple[TextSide | None, list[Problem]]:
    note, library, stops = functools.partial(notes.add, "llm"), source.tokenizer, source.stop_ids
    try:
        tokenizer = EngineTokenizer(library, min(source.sizes.vocabulary or 0, 1 << 22), note)
    except NoEquivalent as fault:
        return None, [describe_tokenizer_fault(fault)]
    prefix = Prefix("".join(library.id_to_token(token) or "" for token in tokenizer.prefix), tokenizer.after_prefix)
    template = None
    if source.template and source.template.strip():
        try:
            template = convert_template(source.template, source.special_tokens, prefix, note)
        except NoEquivalent as fault:
            return None, [Problem("attribute", str(fault), _OWN_TEMPLATE)]
        ending, added = find_end_of_turn(source.template, source.special_tokens), library.get_added_tokens_decoder()
        enders = (i for i, token in added.items() if token.special and ending.startswith(token.content))
        stops = list(dict.fromkeys([*stops, *enders]))
    if not stops:
        note("no file names a token that ends a text, so the engine will write until its limit")
    return TextSide(tokenizer.encode(stops), template, prefix), []


def describe_tokenizer_fault(fault: NoEquivalent) -> Problem:
    return Problem("attribute", f"tokenizer.json: {fault}", _OWN_TOKENIZER)


def check_vocabulary(source: ModelFolder, rows: int, notes: Notes) -> None:
    """Refuse a tokenizer that has ids for which the model has no embedding.

    The engine would read past the embeddings for a token that has none.
    """
    beyond = sorted((token, text) for text, token in source.tokenizer.get_vocab().items() if token >= rows)
    added = source.tokenizer.get_added_tokens_decoder()
    if any(token not in added for token, _ in beyond):
        cause = f"tokenizer.json has ids up to {beyond[-1][0]}, and the model has embeddings for {rows} tokens"
        raise RefusedError(printable(source.model), [Problem("invalid", cause, "use the model's own tokenizer")])
    if beyond:
        notes.add("llm", f"the model has no embedding for the added token '{beyond[0][1]}'; keep it out of prompts")
