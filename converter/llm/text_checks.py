"""Checks the engine's tokens and prompts against the `tokenizers` library and Jinja."""

from __future__ import annotations

from collections.abc import Iterator

from onnx2mnn.converter.llm import probes
from onnx2mnn.converter.llm.chat import reference
from onnx2mnn.converter.llm.chat.template import Prefix
from onnx2mnn.converter.llm.source import ModelFolder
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
    for chat, prompt in reference.render_chats(source.template, source.special_tokens) if source.template else ():
        (got,) = engine.call("prompts", [chat])
        if got != prefix.remove_from(prompt):
            yield f"the chat template gives {got!r}, and should give {prefix.remove_from(prompt)!r}"
            continue
        ids = tokenizer.encode(prompt, add_special_tokens=False).ids
        if prompt.startswith(prefix.text) and engine.call("encode", [got]) != [ids]:
            yield f"the tokens of the prompt {prompt!r} differ"
