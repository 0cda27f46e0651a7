"""The engine's normalisers and pre-tokenizers as bytes, and Hugging Face's as sequences of those."""

from __future__ import annotations

import functools
import itertools
import struct
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import normalizers, pre_tokenizers

from onnx2mnn.converter.llm.tokenizer import patterns
from onnx2mnn.converter.llm.unsupported import Unsupported

Component = dict[str, Any]
"""A part of `tokenizer.json`."""

START = b"\xff"
"""Stands for the start of the text between two normalisers. No UTF-8 has it."""
UNICODE_FORMS = "NFC", "NFKC", "NFD", "NFKD"
_LONGEST_STRING = 0xFFFF


def string(text: str | bytes) -> bytes:
    data = text.encode() if isinstance(text, str) else text
    if len(data) > _LONGEST_STRING:
        raise Unsupported(f"a token or a pattern of {len(data):,} bytes", "is longer than the engine can read")
    return struct.pack("<H", len(data)) + data


def prepend(text: str | bytes) -> bytes:
    return b"\2" + string(text)


def replace(old: str | bytes, new: str | bytes) -> bytes:
    return b"\3" + string(old) + string(new)


def ensure_prefix(prefix: str, between: Sequence[bytes] = ()) -> list[bytes]:
    """Normalisers that put `prefix` in front of a text that lacks it, unless those `between` take `START` away."""
    return [prepend(START), *between, replace(START + prefix.encode(), prefix), replace(START, prefix)]


def split(pattern: str, *, removed: bool = False, invert: bool = False) -> bytes:
    """Cut out each match of a pattern in the engine's syntax, as a piece of its own unless it is `removed`."""
    return b"\4" + string(patterns.with_wide_matcher(pattern)) + bytes([invert, removed])


def mark_pieces(marker: str) -> bytes:
    """Put `marker` in front of each piece. The pieces must hold no spaces."""
    return b"\3" + string(marker) + b"\1"


def sequence(tag: int, steps: Sequence[bytes]) -> bytes:
    return struct.pack("<BI", tag, len(steps)) + b"".join(steps) if steps else b"\0"


def flattened(component: Component | None) -> list[Component]:
    """The components of a Sequence, at any depth."""
    if component is None or component["type"] != "Sequence":
        return [component] if component else []
    (parts,) = (value for value in component.values() if isinstance(value, list))
    return [inner for part in parts for inner in flattened(part)]


def normalising(part: Component) -> list[bytes]:
    match part:
        case {"type": "Prepend", "prepend": text}:
            return [prepend(text)]
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return [replace(old, new)]
        case {"type": kind} if kind in (*UNICODE_FORMS, "Lowercase"):
            return [replace(old, new) for old, new in _replacements(kind)]
    raise Unsupported(f"the normalizer {part['type']}{' with a regular expression' * ('pattern' in part)}")


@functools.cache
def _replacements(kind: str) -> list[tuple[str, str]]:
    """Each character that changes alone, and then each pair that composes, with a pair's parts composed before it."""
    normalise = getattr(normalizers, kind)().normalize_str

    def changed(texts: Sequence[str]) -> Iterator[tuple[str, str]]:
        return (pair for pair in zip(texts, normalise("\0".join(texts)).split("\0"), strict=True) if len({*pair}) > 1)

    characters = patterns.characters()[1:]
    singles = list(changed(characters))
    if kind not in ("NFC", "NFKC"):
        return singles
    spelled = {c: parts for c in characters if len(parts := unicodedata.normalize("NFD", c)) > 1}
    hangul = [unicodedata.normalize("NFC", parts[:-1]) + parts[-1] for c, parts in spelled.items() if _is_hangul(c)]
    others = {c: parts for c, parts in spelled.items() if not _is_hangul(c)}
    bases = sorted({*others, *(parts[0] for parts in others.values())} - {old for old, _ in singles})
    marks = sorted({mark for parts in others.values() for mark in parts[1:]})
    pairs = changed([*hangul, *map("".join, itertools.product(bases, marks))])
    composed = [(old, new) for old, new in pairs if len(new) == 1]
    return singles + sorted(composed, key=lambda pair: len(spelled.get(pair[1], "")))


def _is_hangul(character: str) -> bool:
    return "\uac00" <= character <= "\ud7a3"


_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
"""The pattern that ByteLevel has built in."""


def splitting(part: Component) -> list[bytes]:
    """The pre-tokenizers for one of Hugging Face's. A prefix is for the caller to add."""
    match part:
        case {"type": "ByteLevel", "use_regex": uses_pattern}:
            return [*([split(patterns.for_engine(_WORDS))] if uses_pattern else []), b"\1\0"]
        case {"type": "Metaspace", "replacement": space, "split": splits}:
            return [_split(patterns.literal(space), True, "MergedWithNext")] if splits else []
        case {"type": "Digits", "individual_digits": apart}:
            return [_split(patterns.for_engine(r"\p{N}"), True, "Isolated" if apart else "Contiguous")]
        case {"type": "Punctuation", "behavior": behaviour}:
            rest = "".join(
                text for text, _ in pre_tokenizers.Punctuation("removed").pre_tokenize_str(patterns.characters())
            )
            return [_split(patterns.one_of(patterns.missing_from(rest)), True, behaviour)]
        case {"type": "Split", "pattern": {"String": text}, "behavior": behaviour, "invert": invert} if text:
            return [_split(patterns.literal(text), len(text) == 1, behaviour, invert)]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behaviour, "invert": invert}:
            return [_split(patterns.for_engine(pattern), patterns.is_one_character(pattern), behaviour, invert)]
    raise Unsupported(f"the pre-tokenizer {part['type']}")


def _split(pattern: str, one_character: bool, behaviour: str, invert: bool = False) -> bytes:
    """Every behaviour by isolating or removing, since the engine merges runs of matches otherwise than the library."""
    other = rf"(?:(?!{pattern})[\s\S])"
    match behaviour:
        case "Isolated" | "Removed":
            return split(pattern, removed=behaviour == "Removed", invert=invert)
        case "Contiguous":
            return split(f"(?:{pattern})+")
        case "MergedWithNext" if one_character and not invert:
            return split(f"{pattern}{other}*")
        case "MergedWithPrevious" if one_character and not invert:
            return split(f"{other}*{pattern}|{other}+")
    raise Unsupported(f"the pre-tokenizer Split, as {behaviour} with this pattern,")
