"""Encodes the engine's normalisers and pre-tokenizers, and spells Hugging Face's as sequences of those."""

from __future__ import annotations

import functools
import itertools
import json
import re
import struct
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from onnx2mnn.converter.llm.tokenizer import patterns
from onnx2mnn.converter.llm.unsupported import NoEquivalent

Component = dict[str, Any]
"""A part of `tokenizer.json`."""

START = b"\xff"
"""Stands for the start of the text between two normalisers. No UTF-8 has it."""
UNICODE_FORMS = "NFC", "NFKC", "NFD", "NFKD"
_LONGEST_STRING = 0xFFFF
_HALVINGS = 20
"""Each replacement halves a run of spaces, so this many shorten a run of a million to one."""
_BLANKED = re.compile(
    r"[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff\ufff0-\ufff8]"
)
"""The characters that the engine's table turns into a space, whatever it says of them."""
_UNASSIGNED = 0xDFF00
"""The first of some code points that no text has, which stand in for those characters."""


def encode_string(text: str | bytes) -> bytes:
    data = text.encode() if isinstance(text, str) else text
    if len(data) > _LONGEST_STRING:
        raise NoEquivalent(f"a token or a pattern of {len(data):,} bytes", "is longer than the engine can read")
    return struct.pack("<H", len(data)) + data


def prepend(text: str | bytes) -> bytes:
    return b"\2" + encode_string(text)


def replace(old: str | bytes, new: str | bytes) -> bytes:
    return b"\3" + encode_string(old) + encode_string(new)


def ensure_prefix(prefix: str, between: Sequence[bytes] = ()) -> list[bytes]:
    """Return normalisers that put `prefix` before a text that lacks it, unless those `between` remove `START`."""
    return [prepend(START), *between, replace(START + prefix.encode(), prefix), replace(START, prefix)]


def split(pattern: str, *, removed: bool = False, invert: bool = False) -> bytes:
    """Cut out each match of a pattern in the engine's syntax, as a piece of its own unless it is `removed`."""
    return b"\4" + encode_string(patterns.force_wide_matcher(pattern)) + bytes([invert, removed])


def mark_pieces(marker: str) -> bytes:
    """Put `marker` in front of each piece. The pieces must hold no spaces."""
    return b"\3" + encode_string(marker) + b"\1"


def encode_sequence(tag: int, steps: Sequence[bytes]) -> bytes:
    return struct.pack("<BI", tag, len(steps)) + b"".join(steps) if steps else b"\0"


def flatten(component: Component | None) -> list[Component]:
    """Return the components of a Sequence, at any depth."""
    if component is None or component["type"] != "Sequence":
        return [component] if component else []
    (parts,) = (value for value in component.values() if isinstance(value, list))
    return [inner for part in parts for inner in flatten(part)]


def convert_normalizer(part: Component) -> list[bytes]:
    match part:
        case {"type": "Prepend", "prepend": text}:
            return [prepend(text)]
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return [replace(old, new)]
        case {"type": kind} if kind in (*UNICODE_FORMS, "Lowercase"):
            return [replace(old, new) for old, new in _list_replacements(kind)]
        case {"type": "BertNormalizer" | "Precompiled" | "StripAccents" | "Nmt"}:
            return _map_characters(_load_normalizer(part))
        case {"type": "Replace", "pattern": {"Regex": " {2,}" | " +"}, "content": " "}:
            return [replace("  ", " ")] * _HALVINGS
    raise NoEquivalent(f"the normalizer {part['type']}{' with a regular expression' * ('pattern' in part)}")


def _load_normalizer(part: Component) -> Callable[[str], str]:
    document = json.loads(Tokenizer(models.BPE()).to_str()) | {"normalizer": part}
    normalise: Callable[[str], str] = Tokenizer.from_str(json.dumps(document)).normalizer.normalize_str
    return normalise


def _map_characters(normalise: Callable[[str], str]) -> list[bytes]:
    """Return normalisers that do what the library's does to each character, and to each pair that it composes."""
    characters = patterns.list_characters()
    table = {c: new for c in characters if (new := normalise(c)) != c or _BLANKED.match(c)}
    spellings = ("".join(chr(int(code, 16)) for code in text.split()) for text in _list_decompositions(characters))
    pairs = [pair for pair in ("\r\n", *spellings) if normalise(pair) != "".join(table.get(c, c) for c in pair)]
    before = [replace(pair, normalise(pair)) for pair in pairs]
    if table.get("\ue000") == table.get("\U000f0000") == "":  # the private planes, as characters of U+E000 to U+EFFF
        before += [replace(chr(code).encode()[:2], b"\xee") for code in range(0xF0000, 0x110000, 0x1000)]
    for code, c in enumerate([c for c in table if _BLANKED.match(c) and table[c] != " "], _UNASSIGNED):
        before.append(replace(c, chr(code)))
        table[chr(code)] = table.pop(c)
    entries = (struct.pack("<I", ord(c)) + encode_string(table[c]) for c in sorted(table))
    return [*before, struct.pack("<BI", 6, len(table)) + b"".join(entries)]


def _list_decompositions(characters: str) -> Iterator[str]:
    """Yield the code points of each pair that Unicode composes, as its database writes them."""
    return (text for text in map(unicodedata.decomposition, characters) if " " in text and "<" not in text)


@functools.cache
def _list_replacements(kind: str) -> list[tuple[str, str]]:
    """Return each character that changes alone, and then each pair that composes, after those of its parts."""
    normalise = getattr(normalizers, kind)().normalize_str

    def changed(texts: Sequence[str]) -> Iterator[tuple[str, str]]:
        return (pair for pair in zip(texts, normalise("\0".join(texts)).split("\0"), strict=True) if len({*pair}) > 1)

    characters = patterns.list_characters()[1:]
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


def convert_pre_tokenizer(part: Component) -> list[bytes]:
    """Return the pre-tokenizers for one of Hugging Face's. A prefix is for the caller to add."""
    match part:
        case {"type": "ByteLevel", "use_regex": uses_pattern}:
            return [*([split(patterns.translate(_WORDS))] if uses_pattern else []), b"\1\0"]
        case {"type": "Metaspace", "replacement": space, "split": splits}:
            return [_convert_split(patterns.escape(space), True, "MergedWithNext")] if splits else []
        case {"type": "WhitespaceSplit"}:
            return [split(patterns.translate(r"\s"), removed=True)]
        case {"type": "Whitespace"}:
            spaces = convert_pre_tokenizer({"type": "WhitespaceSplit"})
            return [*spaces, _convert_split(patterns.write_class(_find_word_characters()), True, "Contiguous")]
        case {"type": "BertPreTokenizer"}:
            parts = {"type": "WhitespaceSplit"}, {"type": "Punctuation", "behavior": "Isolated"}
            return [step for each in parts for step in convert_pre_tokenizer(each)]
        case {"type": "Digits", "individual_digits": apart}:
            return [_convert_split(patterns.translate(r"\p{N}"), True, "Isolated" if apart else "Contiguous")]
        case {"type": "Punctuation", "behavior": behaviour}:
            rest = "".join(
                text for text, _ in pre_tokenizers.Punctuation("removed").pre_tokenize_str(patterns.list_characters())
            )
            return [_convert_split(patterns.write_class(patterns.find_missing(rest)), True, behaviour)]
        case {"type": "Split", "pattern": {"String": text}, "behavior": behaviour, "invert": invert} if text:
            return [_convert_split(patterns.escape(text), len(text) == 1, behaviour, invert)]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behaviour, "invert": invert}:
            return [_convert_split(patterns.translate(pattern), patterns.is_one_character(pattern), behaviour, invert)]
    raise NoEquivalent(f"the pre-tokenizer {part['type']}")


def _find_word_characters() -> list[range]:
    """Return the characters that the pre-tokenizer Whitespace keeps together with a letter."""
    characters = patterns.list_characters()
    pieces = pre_tokenizers.Whitespace().pre_tokenize_str(" ".join(f"a{c}" for c in characters))
    joined = {text[1] for text, _ in pieces if len(text) == 2}
    return patterns.find_missing("".join(c for c in characters if c not in joined))


def _convert_split(pattern: str, one_character: bool, behaviour: str, invert: bool = False) -> bytes:
    """Spell any behaviour of a Split by isolating or removing matches, since the engine merges runs otherwise."""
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
    raise NoEquivalent(f"the pre-tokenizer Split, as {behaviour} with this pattern,")
