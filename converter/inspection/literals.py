"""Puts names from a model into programs: as literals, as comments or as identifiers, and always in ASCII."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from onnx2mnn.errors import printable

_RESERVED = """abstract alignas alignof and asm assert auto bitand bitor bool boolean break byte case catch char
    class compl concept const consteval constexpr constinit continue decltype default delete do double else enum
    errno explicit export extends extern false final finally float for friend goto i386 if implements import
    inline instanceof int interface linux long mutable namespace native new noexcept not null nullptr operator or
    package private protected public register requires return short signed sizeof static stderr stdin stdout
    strictfp struct super switch synchronized template this throw throws transient true try typedef typeid
    typename union unix unsigned using virtual void volatile while xor"""
"""The keywords of C++ and Java, and the macros in lower case that compilers define."""


def make_identifiers(names: Iterable[str]) -> Iterator[str]:
    """Yield a distinct identifier in camel case for each name."""
    taken = set(_RESERVED.split())
    for name in names:
        stem = join_words(name)
        stem = stem[0].lower() + stem[1:] if stem[:1].isalpha() else f"tensor{stem}"
        numbered = (f"{stem}Value{number if number > 1 else ''}" for number in itertools.count(1))
        taken.add(identifier := next(word for word in itertools.chain([stem], numbered) if word not in taken))
        yield identifier


def join_words(text: str) -> str:
    """Join the ASCII words of a text, each with a capital."""
    words = (word.lower() if word.isupper() else word for word in re.findall(r"[A-Za-z0-9]+", text[:100]))
    return "".join(word[0].upper() + word[1:] for word in words)


def escape_comment(text: str) -> str:
    """Escape text for a comment of one line. Words of ours must follow, or a backslash would continue it in C++."""
    return printable(text).encode("ascii", "backslashreplace").decode()


def _format_cpp_string(text: str) -> str:
    """Return a C++ string literal. An octal escape, unlike a hexadecimal one, cannot swallow the next character."""
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], text.encode(errors="surrogateescape"))
    return f'"{escaped.decode()}"'


FILTERS: dict[str, Callable[..., Any]] = {
    "printable": printable,
    "python": ascii,
    "cpp": _format_cpp_string,
    "cpp_list": lambda texts: "{" + ", ".join(map(_format_cpp_string, texts)) + "}",
    "java": json.dumps,
    "comment": lambda text, mark: f"  {mark} {escape_comment(text)}" if text else "",
    "java_comment": lambda text: text.replace("\\", "\\\\"),  # Java reads a \\u even in a comment
}
"""The filters through which every name reaches a template."""
