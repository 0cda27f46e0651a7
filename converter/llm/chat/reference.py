"""Renders a chat template as Hugging Face does, and holds the conversations that templates are tried on."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

Chat = list[dict[str, str]]

_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def _make_chat(*turns: str) -> Chat:
    return [dict(zip(("role", "content"), turn.split(":", 1))) for turn in turns]


CHATS = (
    _make_chat("user:What is a ferry?"),
    _make_chat("system:Answer briefly.", "user:What is a ferry?"),
    _make_chat("user:Hello", "assistant:Good day.", "user:And then?"),
    _make_chat(
        "system: Be kind.\n", "user:\u3000 Grüße, 世界\u00a0\n", "assistant:\n'Sí' \\ \"ja\" ", "user:{{ 1 }}\t"
    ),
    _make_chat("user:One", "assistant:<think>\nHm.\n</think>\n\nTwo", "user:Three", "assistant:Four", "user:Five"),
    _make_chat("user:One", "assistant:Two"),
)


class Rejected(Exception):
    """The template has called `raise_exception`, as many do for a role that they do not know."""


def _reject(message: str) -> NoReturn:
    raise Rejected(message)


def _to_json(value: object, ensure_ascii: bool = False, **settings: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **settings)


def make_environment(kind: type[ImmutableSandboxedEnvironment] = ImmutableSandboxedEnvironment) -> jinja2.Environment:
    made = kind(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    made.filters["tojson"] = _to_json
    made.globals.update(raise_exception=_reject, strftime_now=lambda form: datetime.now().strftime(form))
    return made


def parse_template(template: str) -> jinja2.nodes.Template:
    """Parse a chat template.

    A `generation` block only marks text for training, so it becomes a block that is always rendered.
    """
    plain = _GENERATION.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", template)
    return make_environment().parse(plain)


def render_chats(template: str, tokens: Mapping[str, str], prompting: bool = True) -> Iterator[tuple[Chat, str]]:
    """Yield each of `CHATS` that the template takes, with its text. `prompting` asks for the start of an answer."""
    compiled = make_environment().from_string(parse_template(template))
    for chat in CHATS:
        with suppress(Rejected):
            text = compiled.render(tokens, messages=chat, tools=None, documents=None, add_generation_prompt=prompting)
            yield chat, text
