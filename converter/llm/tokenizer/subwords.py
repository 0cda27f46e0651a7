"""Writes the tokenizers that cut words without merges: WordPiece and Unigram."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

from onnx2mnn.converter.llm.tokenizer import patterns, steps
from onnx2mnn.converter.llm.tokenizer.steps import Component, encode_string
from onnx2mnn.converter.llm.unsupported import NoEquivalent

_TOO_LONG = "\ufdd2"
"""Marks a word that is to be unknown. Unicode sets it aside for such use, so no vocabulary has it."""
_UNKNOWN_PENALTY = 10
"""How far below the least score the library puts that of an unknown character."""


def encode_tables(document: Component, note: Callable[[str], None]) -> list[bytes]:
    """Return the normalisers, the pre-tokenizers and the model of a `tokenizer.json`."""
    model = document["model"]
    normalising = [step for part in steps.flatten(document["normalizer"]) for step in steps.convert_normalizer(part)]
    splitting, has_spaces = list[bytes](), True
    for part in steps.flatten(document["pre_tokenizer"]):
        if part["type"] == "Metaspace":
            if has_spaces and splitting:
                raise NoEquivalent("the pre-tokenizer Metaspace, after one that keeps spaces,")
            normalising += [steps.replace(" ", part["replacement"])] * has_spaces
            splitting += _add_prefix(part)
        elif part["type"] == "ByteLevel":
            raise NoEquivalent(f"the model {model['type']}, on bytes,")
        splitting += steps.convert_pre_tokenizer(part)
        has_spaces &= part["type"] not in ("WhitespaceSplit", "Whitespace", "BertPreTokenizer", "Metaspace")
    if model["type"] == "Unigram":
        note("where Unigram's cuts of a repeated character tie, as in '00000', the engine orders the tokens otherwise")
        table = _encode_unigram(model)
    else:  # the engine's own limit counts bytes
        longer = rf"{_TOO_LONG}(?![\s\S]{{{model['max_input_chars_per_word'] + 1}}})"
        splitting += [steps.mark_pieces(_TOO_LONG), steps.split(longer, removed=True)]
        table = _encode_word_piece(model)
    return [steps.encode_sequence(4, normalising), steps.encode_sequence(6, splitting), table]


def _add_prefix(metaspace: Component) -> list[bytes]:
    """Return the pre-tokenizers that start each piece with what stands for a space, unless it starts so already."""
    space, scheme = metaspace["replacement"], metaspace["prepend_scheme"]
    if scheme == "first":
        raise NoEquivalent("the pre-tokenizer Metaspace, with prepend_scheme 'first' and this model,")
    escaped = patterns.escape(space)
    return [steps.mark_pieces(space), steps.split(f"^{escaped}(?={escaped})", removed=True)] * (scheme == "always")


def _encode_word_piece(model: Component) -> bytes:
    ids: dict[str, int] = model["vocab"]
    if model["unk_token"] not in ids:
        raise NoEquivalent("the model WordPiece, without its unknown token,")
    texts = {token: text for text, token in ids.items()}
    settings = [encode_string(model["unk_token"]), encode_string(model["continuing_subword_prefix"])]
    entries = _encode_entries([texts.get(token, "") for token in range(max(texts) + 1)], lambda _: b"")
    most_bytes = struct.pack("<I", 4 * model["max_input_chars_per_word"])
    return b"".join([struct.pack("<BI", 1, len(entries)), *settings, most_bytes, *entries])


def _encode_unigram(model: Component) -> bytes:
    (texts, scores), unknown = map(list, zip(*model["vocab"])), model["unk_id"]
    if unknown is None or model["byte_fallback"] or len(set(texts)) < len(texts):
        raise NoEquivalent("the model Unigram, with byte_fallback, a repeated token or no unknown token,")
    scores[unknown] = min(scores) - _UNKNOWN_PENALTY
    entries = _encode_entries(texts, lambda token: struct.pack("<d", scores[token]))
    return b"".join([struct.pack("<BIIB", 2, len(entries), unknown, 0), *entries])


def _encode_entries(texts: Sequence[str], encode_more: Callable[[int], bytes]) -> list[bytes]:
    """Encode each token with its id, in the order of their bytes, by which the engine searches."""
    ordered = sorted((text.encode(), token) for token, text in enumerate(texts))
    return [encode_string(text) + struct.pack("<I", token) + encode_more(token) for text, token in ordered]
