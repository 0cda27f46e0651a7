"""Holds the conversations that a chat template is proved on."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Messages = list[dict[str, Any]]


class Conversation(NamedTuple):
    messages: Messages
    context: Mapping[str, Any] = {}
    """What an app gives the template besides, as `jinja.context` in the engine's settings."""

    @property
    def variables(self) -> dict[str, Any]:
        return {"messages": self.messages, "add_generation_prompt": True, **self.context}


class Feature(NamedTuple):
    """Holds the conversations that show one thing beyond plain text. `test` says whether a `message` has it."""

    name: str
    test: str
    conversations: list[Conversation]


def put_in_parts(conversation: Conversation) -> Conversation:
    """Give each message its text as a list of typed parts."""

    def rewrite(message: dict[str, Any]) -> dict[str, Any]:
        text = message.get("content")
        return message | {"content": [{"type": "text", "text": text}]} if text and isinstance(text, str) else message

    return conversation._replace(messages=list(map(rewrite, conversation.messages)))


def needs_parts(render: Callable[[Messages], str]) -> bool:
    """Tell whether a template drops a message's text unless it comes in parts, as the engine then gives it."""
    probe = _make_chat(f"user:{(text := '<probe>')}")
    return text not in render(probe.messages) and text in render(put_in_parts(probe).messages)


def _make_chat(*turns: str) -> Conversation:
    return Conversation([dict(zip(("role", "content"), turn.split(":", 1))) for turn in turns])


PLAIN = [
    _make_chat("user:What is a ferry?"),
    _make_chat("system:Answer briefly.", "user:What is a ferry?"),
    _make_chat("user:Hello", "assistant:Good day.", "user:And then?"),
    _make_chat(
        "system: Be kind.\n", "user:\u3000 Grüße, 世界\u00a0\n", "assistant:\n'Sí' \\ \"ja\" ", "user:{{ 1 }}\t"
    ),
    _make_chat("user:One", "assistant:<think>\nHm.\n</think>\n\nTwo", "user:Three", "assistant:Four", "user:Five"),
    _make_chat("user:One", "assistant:Two"),
]

_PARAMETERS = {
    "type": "object",
    "properties": {
        "to": {"type": "string", "description": 'The port\'s name, such as "Århus".'},
        "Class": {"description": "Where to sit.", "type": "string", "enum": ["deck", "cabin"], "default": "deck"},
        "ages": {"type": "array", "description": "One for each traveller.", "items": {"type": "integer"}},
        "car": {"type": "object", "description": "A vehicle.", "properties": {"metres": {"type": "number"}}},
    },
    "required": ["to"],
}
_TOOLS = [
    {"type": "function", "function": {"name": "book", "description": "Book a ferry.", "parameters": _PARAMETERS}},
    {
        "type": "function",
        "function": {
            "name": "now",
            "description": "Tell the time.",
            "parameters": {"type": "object", "properties": {}},
        },
    },
]
_ARGUMENTS = {"to": 'St John\'s "é"', "ages": [40, 7], "car": {"metres": 4.5, "big": False}, "pet": None, "now": True}


def _make_calls(content: str | None, *arguments: object) -> Conversation:
    """Return a conversation in which the assistant calls a tool with each of the arguments, and reads the results."""
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "book", "arguments": each}}
        for number, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "name": "book", "content": '{"seat": 7}'} for call in calls]
    asking = {"role": "assistant", **({} if content is None else {"content": content}), "tool_calls": calls}
    return Conversation([*PLAIN[0].messages, asking, *results], {"tools": _TOOLS})


_CALLS = [
    _make_calls("", _ARGUMENTS),
    _make_calls("Yes.", {"to": "Hull"}, {}),
    _make_calls(None, json.dumps(_ARGUMENTS)),
]
_AFTER_CALL = _CALLS[0]._replace(messages=_CALLS[0].messages + _make_chat("assistant:Done.", "user:Thanks").messages)
_TWO_PARTS = [{"type": "text", "text": "One. "}, {"type": "text", "text": "Two."}]
_REASONED = [*PLAIN[0].messages, {"role": "assistant", "reasoning_content": "Hm.", "content": "A boat."}]

FEATURES = [
    Feature(
        "content in parts",
        "message.content and (message.content is not string)",
        [*map(put_in_parts, PLAIN[1:4]), Conversation([{"role": "user", "content": _TWO_PARTS}])],
    ),
    Feature(
        "reasoning_content",
        "message.reasoning_content",
        [Conversation(_REASONED + PLAIN[0].messages[:n]) for n in (0, 1)],
    ),
    Feature("a list of tools", "tools", [chat._replace(context={"tools": _TOOLS}) for chat in PLAIN[:3]]),
    Feature("a tool call", "message.tool_calls or (message.role == 'tool')", [*_CALLS, _AFTER_CALL]),
    Feature(
        "enable_thinking",
        "enable_thinking is defined",
        [chat._replace(context={"enable_thinking": on}) for on in (True, False) for chat in (PLAIN[1], PLAIN[4])],
    ),
]
