"""Makes the chat template for the engine, and proves it against the model's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from jinja2 import nodes

from onnx2mnn.converter.llm.chat.conversations import FEATURES, PLAIN, Conversation, Feature
from onnx2mnn.converter.llm.chat.dialect import TemplateRewriter
from onnx2mnn.converter.llm.chat.helpers import PRIVATE, START, STATE, define_helpers, quote_text
from onnx2mnn.converter.llm.chat.reference import ChatTemplate, Rejected, parse_template
from onnx2mnn.converter.llm.chat.simulation import render_like_engine
from onnx2mnn.converter.llm.unsupported import NoEquivalent

CANNOT_RENDER = "[MNN cannot render "
"""Starts the notice that a rewritten template gives in place of a prompt that would be wrong."""


class Prefix(NamedTuple):
    """Holds the `text` of the tokens that the engine puts before every prompt, and what a template writes `instead`."""

    text: str
    instead: str

    def remove_from(self, prompt: str) -> str:
        return self.instead + prompt[len(self.text) :] if self.text and prompt.startswith(self.text) else prompt


def convert_template(template: str, tokens: Mapping[str, str], prefix: Prefix, note: Callable[[str], None]) -> str:
    """Rewrite a chat template for the engine.

    Raises `NoEquivalent` if the engine would render a conversation of users and assistants otherwise. A prompt with
    anything else that it would render otherwise, such as tools, becomes a line that says so.
    """
    try:
        own, rewriter = ChatTemplate(template, tokens), TemplateRewriter(parse_template(template))
        plain = [*PLAIN, *(chat._replace(context={"add_generation_prompt": False}) for chat in PLAIN)]
        prompts = []
        for conversation in plain:
            with suppress(Rejected):
                prompts.append(own.render(conversation))
    except Exception as error:  # a template can raise whatever Python can
        raise NoEquivalent("the chat template", f"does not run ({type(error).__name__}: {error})") from None
    if not prompts:
        raise NoEquivalent("the chat template", "takes no plain conversation of a user and an assistant")
    body = _write_defaults(template, tokens) + rewriter.text
    text = _finish(body, prefix)
    if fault := _find_fault(own, text, plain, prefix):
        raise NoEquivalent("the chat template", fault)
    wrong = [each for each in FEATURES if _find_fault(own, text, each.conversations, prefix)]
    not_taken = [each for each in FEATURES if all(own.try_render(chat) is None for chat in each.conversations)]
    if wrong or not_taken:
        text = _finish("".join(map(_write_guard, wrong + not_taken)) + body, prefix)
        if fault := _find_fault(own, text, plain, prefix):
            raise NoEquivalent("the chat template", fault)
    if not prompts[0].startswith(prefix.text):
        note(f"the engine puts '{prefix.text}' before every prompt, as the tokenizer does; the chat template does not")
    for form in [feature.name for feature in wrong] or rewriter.missing[:1]:
        note(f"a prompt for which the chat template needs {form} becomes '{CANNOT_RENDER}{form}]'")
    return text


def _write_defaults(template: str, tokens: Mapping[str, str]) -> str:
    """Set the names that Hugging Face gives a template, and the engine does not."""
    defaults = {"tools": "none", "documents": "none", "add_generation_prompt": "false"}
    defaults |= {name: quote_text(text) for name, text in tokens.items()}
    used = {name.name for name in parse_template(template).find_all(nodes.Name)}
    settings = ((name, value) for name, value in defaults.items() if name in used)
    return "".join(f"{{% if not {name} %}}{{% set {name} = {value} %}}{{% endif %}}" for name, value in settings)


def _write_guard(feature: Feature) -> str:
    call = f"{{{{ {PRIVATE}missing({quote_text(feature.name)}) }}}}"
    return f"{{% for message in messages %}}{{% if {feature.test} %}}{call}{{% endif %}}{{% endfor %}}"


def _finish(body: str, prefix: Prefix) -> str:
    """Wrap a template so that it gives only a notice after a fault, and leaves out the tokens that start every text.

    Hugging Face adds no tokens to a rendered chat. The engine does, so the template must leave those out.
    """
    start, old, new = map(quote_text, (START, START + prefix.text, prefix.instead))
    whole, notice = f"{PRIVATE}whole", f"({quote_text(CANNOT_RENDER)} ~ {STATE}.fault ~ ']')"
    prompt = f"{whole}.replace({old}, {new if prefix.text else start}).replace({start}, '')"
    text = (
        f"{{% macro {PRIVATE}chat() %}}{body}{{% endmacro %}}{{% set {whole} = {start} ~ {PRIVATE}chat() %}}"
        f"{{{{ {notice} if {STATE}.fault else {prompt} }}}}"
    )
    return define_helpers(text) + text


def _find_fault(own: ChatTemplate, text: str, conversations: Sequence[Conversation], prefix: Prefix) -> str:
    """Say how the engine would render the first of the conversations that it gets wrong, if there is one."""
    wanted = [(each, prompt) for each in conversations if (prompt := own.try_render(each)) is not None]
    try:
        results = render_like_engine(text, (each for each, _ in wanted))
    except Exception as error:  # the engine would crash or hang where its simulation raises
        return f"cannot be rewritten for the engine ({error})"
    for got, (_, prompt) in zip(results, wanted):
        if got.startswith(CANNOT_RENDER):
            return f"needs {got.removeprefix(CANNOT_RENDER)[:-1]}, which the engine lacks"
        if got != prefix.remove_from(prompt):
            return f"would give {got!r} in the engine, in place of {prefix.remove_from(prompt)!r}"
    return ""


def find_end_of_turn(template: str, tokens: Mapping[str, str]) -> str:
    """Return what the template writes after an assistant's last words."""
    answered = PLAIN[-1]._replace(context={"add_generation_prompt": False})
    before, _, after = (ChatTemplate(template, tokens).try_render(answered) or "").rpartition(
        answered.messages[-1]["content"]
    )
    return after.strip() if before else ""
