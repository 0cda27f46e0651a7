"""Gives a rewritten template the macros of `helpers.jinja` that it calls."""

from __future__ import annotations

import functools
import re
from importlib import resources

PRIVATE = "onnx2mnn_"
"""Starts every name of ours. Alone, it is a name that is never defined."""
STATE = f"{PRIVATE}state"
START = "\ufdd1"
"""Marks the start or the end of a text. Unicode sets it aside for such use."""

_NAME = re.compile(rf"{PRIVATE}\w+")


def quote_text(text: str) -> str:
    escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
    return "'" + "".join(escapes.get(c, c) for c in text) + "'"


def define_helpers(template: str) -> str:
    """Return the definitions of the helpers that a rewritten template needs."""
    helpers, needed, waiting = _read_helpers(), set[str](), _NAME.findall(template)
    while waiting:
        if (name := waiting.pop()) in helpers and name not in needed:
            needed.add(name)
            waiting += _NAME.findall(helpers[name])
    return "".join(text for name, text in helpers.items() if name in needed)


@functools.cache
def _read_helpers() -> dict[str, str]:
    source = resources.files(__package__).joinpath("helpers.jinja").read_text("utf-8")
    source = "".join(line.strip() for line in re.sub(r"\{#.*?#\}", "", source, flags=re.DOTALL).splitlines())
    macros = re.finditer(r"\{% macro (\w+).*?\{% endmacro %\}", re.sub(r"\b_", PRIVATE, source))
    constants = {PRIVATE + name: f"{{% set {PRIVATE}{name} = {value} %}}" for name, value in _write_constants().items()}
    return constants | {macro[1]: macro[0] for macro in macros}


def _write_constants() -> dict[str, str]:
    ascii_, spaces = list(map(chr, range(1, 0x80))), [c for c in map(chr, range(0x3001)) if c.isspace()]
    # For each byte that can start a character, the last character that starts with it.
    wide = [*range(0xBF, 0x800, 0x40), *range(0xFFF, 0x10000, 0x1000), *range(0x3FFFF, 0x110000, 0x40000)]
    samples = [*ascii_, *(chr(code) for code in wide if code != 0xDFFF), "\ud7ff", "\U0010ffff"]
    escaped = ["\\", *(c for c in (*spaces, "\u200b", "\u200d", "\ufeff") if c != " ")]
    return {
        "state": "namespace(value=none, fault='')",
        "START": quote_text(START),
        "ASCII": quote_text("".join(ascii_)),
        "ESCAPES": f"[{', '.join(_write_list([c, repr(c)[1:-1]]) for c in escaped)}]",
        "LEADING": quote_text("\xff"),
        "ENDINGS": quote_text("\xff\xdf\xcf"),  # without their first byte, these are the later bytes of the samples
        "SAMPLES": _write_list(samples),
        "NARROW_SPACES": quote_text("".join(c for c in spaces if c.isascii())),
        "WIDE_SPACES": _write_list([c for c in spaces if not c.isascii()]),
    }


def _write_list(texts: list[str]) -> str:
    return f"[{', '.join(map(quote_text, texts))}]"
