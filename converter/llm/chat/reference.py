"""Renders a chat template as Hugging Face does."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnx2mnn.converter.llm.chat.conversations import Conversation, needs_parts, put_in_parts

_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Rejected(Exception):
    """The template has called `raise_exception`, as many do for a role that they do not know."""


def _reject(message: str) -> NoReturn:
    raise Rejected(message)


def _to_json(value: object, ensure_ascii: bool = False, **settings: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **settings)


def _make_environment() -> jinja2.Environment:
    made = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    made.filters["tojson"] = _to_json
    made.globals.update(raise_exception=_reject, strftime_now=lambda form: datetime.now().strftime(form))
    return made


def parse_template(template: str) -> jinja2.nodes.Template:
    """Parse a chat template.

    A `generation` block only marks text for training, so it becomes a block that is always rendered.
    """
    plain = _GENERATION.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", template)
    return _make_environment().parse(plain)


class ChatTemplate:
    """Holds a model's own template, with its special `tokens` by name."""

    def __init__(self, text: str, tokens: Mapping[str, str]) -> None:
        self._compiled, self._tokens = _make_environment().from_string(parse_template(text)), tokens
        self.needs_parts = needs_parts(lambda messages: self._try(Conversation(messages)) or "")
        """Whether it takes a message's text only as a list of typed parts, as templates for pictures do."""

    def render(self, conversation: Conversation) -> str:
        """Return the prompt. Raises `Rejected`, or whatever else the template does."""
        return self._render(put_in_parts(conversation) if self.needs_parts else conversation)

    def try_render(self, conversation: Conversation) -> str | None:
        """Return the prompt, or None if the template does not take this conversation."""
        return self._try(put_in_parts(conversation) if self.needs_parts else conversation)

    def _try(self, conversation: Conversation) -> str | None:
        with suppress(Exception):  # a template can raise whatever Python can
            return self._render(conversation)
        return None

    def _render(self, conversation: Conversation) -> str:
        return self._compiled.render({**self._tokens, "tools": None, "documents": None, **conversation.variables})
