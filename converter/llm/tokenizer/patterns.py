"""Rewrites a tokenizer's regular expression into one that the engine matches alike.

The engine's own matcher knows few Unicode classes, and misplaces some characters in those: it takes U+0001 for a
letter, and U+2028 for no space. But it hands a pattern that holds other characters than ASCII to `std::wregex`. So
every class is written out as ranges, and the `tokenizers` library itself says which characters those are.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

import numpy as np
from tokenizers import Regex
from tokenizers.normalizers import Replace

from onnx2mnn.converter.llm.unsupported import NoEquivalent
from onnx2mnn.schema.lazy import Array

_SURROGATES = range(0xD800, 0xE000)
_FOLDED_TO_ASCII = 0x2200
"""No character from here on is another case of one in ASCII."""
_ESCAPE = r"\\(?:[pPx]\{[^}]*\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[sSdDwWhHrntfv]|[^a-zA-Z0-9])"
_PIECE = re.compile(
    rf"(?P<atom>(?:\[\^?\]?(?:\[[^\]]*\]|\\.|[^\]\\\[])*\]|{_ESCAPE}|[^\\()|?*+{{\[^$]))"
    r"|(?P<group>\((?:\?(?:i?:|[!=]))?(?!\?))|(?P<count>[?*+][?+]?|\{\d+(?:,\d*)?\}(?![?+]))|[)|$]",
    re.DOTALL,
)


def translate(pattern: str) -> str:
    """Translate a pattern from Oniguruma's syntax to that of ECMAScript."""
    parts, ignoring_case, at, atom = list[str](), [False], 0, ""
    while at < len(pattern):
        piece = _PIECE.match(pattern, at)
        possessive = piece is not None and piece["count"] in ("?+", "*+", "++")
        if piece is None or (possessive and not atom):
            raise NoEquivalent(f"the regular expression at '{pattern[at : at + 12]}'")
        text, at = piece[0], piece.end()
        if piece["atom"]:
            text = _translate_atom(text, ignoring_case[-1])
        elif piece["group"]:
            ignoring_case.append(ignoring_case[-1] or text == "(?i:")
            text = text if text in ("(?!", "(?=") else "(?:"
        elif possessive:
            parts.pop()
            text = f"(?:{atom}|(?!{atom}))" if text == "?+" else f"{atom}{text[0]}(?!{atom})"
        elif text == ")":
            ignoring_case.pop()
        elif text == "$":
            text = r"(?![^\n])"
        parts.append(text)
        atom = text if piece["atom"] else ""
    if re.fullmatch("".join(parts), ""):
        raise NoEquivalent("a regular expression that matches an empty text")
    return "".join(parts)


def _translate_atom(atom: str, ignoring_case: bool) -> str:
    plain = len(atom) == 1 and atom != "."
    if not ignoring_case:
        return escape(atom) if plain else write_class(_find_matched(atom))
    return write_class(_find_matched(f"(?i:{atom})", _FOLDED_TO_ASCII if plain and atom.isascii() else None))


def is_one_character(pattern: str) -> bool:
    piece = _PIECE.fullmatch(pattern)
    return piece is not None and piece["atom"] is not None


def force_wide_matcher(pattern: str) -> str:
    """Add a non-ASCII character that matches nothing, so that the engine hands the pattern to `std::wregex`."""
    return pattern if not pattern.isascii() else f"(?:{pattern})\uffff{{0}}"


def escape(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)


def write_class(ranges: Iterable[range]) -> str:
    """Return a pattern that matches one character of these ranges.

    Where `wchar_t` has 16 bits, the ranges past those stay valid and match nothing.
    """
    planes: list[list[str]] = [[], []]
    for run in ranges:
        for base in range(run.start & ~0xFFFF, run.stop, 0x10000):
            first, last = max(run.start, base), min(run.stop - 1, base + 0xFFFF)
            planes[base > 0].append("-".join(escape(chr(code)) for code in sorted({first, last})))
    basic, others = map("".join, planes)
    return f"(?:[{basic}]|(?![\\x00-\uffff])[{others}])" if others else f"[{basic}]"


@functools.cache
def _find_matched(atom: str, count: int | None = None) -> list[range]:
    """Return what a pattern for one character matches, among the first `count` of `list_characters`."""
    text = list_characters()[:count]
    return find_missing(Replace(Regex(f"(?:{atom})+"), "").normalize_str(text), len(text))


def find_missing(rest: str, count: int | None = None) -> list[range]:
    """Return the code points that are among the first `count` of `list_characters` but not in `rest`."""
    codes = _list_code_points()
    gone = np.isin(codes[:count], np.frombuffer(rest.encode("utf-32-le"), "<u4"), invert=True)
    edges = np.append(codes, 0x110000)[np.flatnonzero(np.diff(gone, prepend=False, append=False))].tolist()
    runs = []
    for start, stop in zip(edges[::2], edges[1::2]):
        runs += [range(start, min(stop, _SURROGATES.start)), range(max(start, _SURROGATES.stop), stop)]
    return [run for run in runs if run]


@functools.cache
def list_characters() -> str:
    """Return every character in order, with only one for each long stretch that is unassigned or private."""
    return _list_code_points().tobytes().decode("utf-32-le")


def _list_code_points() -> Array:
    stretches = (0, _SURROGATES.start), (_SURROGATES.stop, 0x34001), (0xE0000, 0xE0201), (0xF0000, 0xF0001)
    ends = [0xFFFFE, 0x100000, 0x10FFFE]
    return np.concatenate([*(np.arange(*stretch) for stretch in stretches), ends]).astype("<u4")
