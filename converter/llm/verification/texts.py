"""Checks the engine's tokens and prompts against the `tokenizers` library and Jinja."""

from __future__ import annotations

from collections.abc import Iterator

from tokenizers import Tokenizer

from onnx2mnn.converter.llm.chat.conversations import FEATURES, PLAIN
from onnx2mnn.converter.llm.chat.reference import ChatTemplate
from onnx2mnn.converter.llm.chat.template import CANNOT_RENDER, Prefix
from onnx2mnn.converter.llm.source import ModelFolder
from onnx2mnn.converter.llm.verification import probes
from onnx2mnn.converter.runners.real import RealEngine


def find_text_failures(engine: RealEngine, source: ModelFolder, prefix: Prefix) -> Iterator[str]:
    tokenizer = source.tokenizer
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()][:32]
    texts = [*probes.TEXTS, probes.PROSE, *(f"{token}a {token} b{token}{token}\n" for token in added)]
    for text, got in zip(texts, engine.call("encode", texts)):
        if got != (ids := tokenizer.encode(text).ids):
            yield f"the tokens of {text[:60]!r} are {got[:20]}, and should be {ids[:20]}"
    ids = tokenizer.encode(probes.PROSE, add_special_tokens=False).ids
    got, wanted = "".join(engine.call("decode", ids)), tokenizer.decode(ids, skip_special_tokens=False)
    if tokenizer.decoder and got.lstrip(" ") != wanted.lstrip(" "):
        yield f"a text is decoded as {got[:60]!r}, and should be {wanted[:60]!r}"
    if template := source.try_template():
        yield from _find_prompt_failures(engine, tokenizer, template, prefix)


def _find_prompt_failures(
    engine: RealEngine, tokenizer: Tokenizer, template: ChatTemplate, prefix: Prefix
) -> Iterator[str]:
    for conversation in *PLAIN, *(each for feature in FEATURES for each in feature.conversations):
        if (prompt := template.try_render(conversation)) is None:
            continue
        got = engine.call("prompt", conversation.messages, conversation.context)
        if got.startswith(CANNOT_RENDER) and conversation not in PLAIN:
            continue
        if got != prefix.remove_from(prompt):
            yield f"the chat template gives {got!r}, and should give {prefix.remove_from(prompt)!r}"
        elif prompt.startswith(prefix.text) and engine.call("encode", [got]) != [
            tokenizer.encode(prompt, add_special_tokens=False).ids
        ]:
            yield f"the tokens of the prompt {prompt!r} differ"
