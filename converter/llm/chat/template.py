"""Makes the chat template for the engine, and checks it against the model's own on plain conversations."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from onnx2mnn.converter.llm.chat import reference
from onnx2mnn.converter.llm.chat.dialect import MISSING, PRIVATE, START, TemplateRewriter, quote_text
from onnx2mnn.converter.llm.unsupported import NoEquivalent


class Prefix(NamedTuple):
    """Holds the `text` of the tokens that the engine puts before every prompt, and what a template writes `instead`."""

    text: str
    instead: str

    def remove_from(self, prompt: str) -> str:
        return self.instead + prompt[len(self.text) :] if self.text and prompt.startswith(self.text) else prompt


def convert_template(template: str, tokens: Mapping[str, str], prefix: Prefix, note: Callable[[str], None]) -> str:
    """Rewrite a chat template for the engine.

    Raises `NoEquivalent` if the engine would render a conversation of users and assistants otherwise.
    """
    try:
        tree = reference.parse_template(template)
        expected = {prompting: list(reference.render_chats(template, tokens, prompting)) for prompting in (True, False)}
        rewriter = TemplateRewriter(tree)
    except Exception as error:  # a template can raise whatever Python can
        raise NoEquivalent("the chat template", f"does not run ({type(error).__name__}: {error})") from None
    if not expected[True]:
        raise NoEquivalent("the chat template", "takes no plain conversation of a user and an assistant")
    used = {name.name for name in tree.find_all(nodes.Name)}
    defaults = {"tools": "none", "documents": "none", "add_generation_prompt": "false"}
    defaults |= {name: quote_text(text) for name, text in tokens.items()}
    text = "".join(
        f"{{% if {name} is not defined or not {name} %}}{{% set {name} = {value} %}}{{% endif %}}"
        for name, value in defaults.items()
        if name in used
    )
    text += _strip_prefix(rewriter.text, prefix) if prefix.text else rewriter.text
    compiled = _compile_like_engine(text)
    for prompting, renderings in expected.items():
        for chat, wanted in renderings:
            _compare(compiled, {"messages": chat, "add_generation_prompt": prompting}, prefix.remove_from(wanted))
    if not expected[True][0][1].startswith(prefix.text):
        note(f"the engine puts '{prefix.text}' before every prompt, as the tokenizer does; the chat template does not")
    if rewriter.missing:
        note(f"outside plain conversations, the chat template needs {rewriter.missing[0]}, which the engine lacks")
    return text


def _strip_prefix(body: str, prefix: Prefix) -> str:
    """Wrap a template so that it leaves out the tokens that start every text.

    Hugging Face adds no tokens to a rendered chat. The engine does, so the template must leave those out.
    """
    start, old, new = map(quote_text, (START, START + prefix.text, prefix.instead))
    whole = f"{PRIVATE}whole"
    return (
        f"{{% macro {PRIVATE}chat() %}}{body}{{% endmacro %}}{{% set {whole} = {start} ~ {PRIVATE}chat() %}}"
        f"{{{{ {whole}.replace({old}, {new}).replace({start}, '') }}}}"
    )


def _compare(compiled: jinja2.Template, variables: dict[str, Any], wanted: str) -> None:
    try:
        got = compiled.render(variables)
    except NoEquivalent:
        raise
    except Exception as error:
        raise NoEquivalent("the chat template", f"cannot be rewritten for the engine ({error})") from None
    if got != wanted:
        raise NoEquivalent("the chat template", f"would give {got!r} in the engine, in place of {wanted!r}")


def _make_missing_error(form: str) -> NoEquivalent:
    return NoEquivalent("the chat template", f"needs {form}, which the engine lacks")


class _Strict(ImmutableSandboxedEnvironment):
    """Stops where the engine goes wrong on values of some types, which only rendering shows."""

    def getattr(self, owner: Any, attribute: str) -> Any:
        return self.undefined() if isinstance(owner, jinja2.Undefined) else super().getattr(owner, attribute)

    def getitem(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, str):
            raise _make_missing_error("an index or a slice of a text")
        found = "" if isinstance(owner, jinja2.Undefined) else super().getitem(owner, key)
        return "" if isinstance(found, jinja2.Undefined) else found

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        name = getattr(function, "name" if isinstance(function, Macro) else "__name__", "")
        if name == MISSING:
            raise _make_missing_error(arguments[0])
        strips = name in ("strip", "lstrip", "rstrip")
        takes_text = strips or name in ("startswith", "endswith")
        if (takes_text and not isinstance(arguments[0], str)) or (strips and not arguments[0].isascii()):
            raise _make_missing_error(f"this call of {name}")
        return "" if isinstance(function, jinja2.Undefined) else super().call(context, function, *arguments, **keywords)


class _SlicesAsCalls(NodeTransformer):
    """Turns each slice into a call, since Jinja would slice without asking the environment."""

    def visit_Slice(self, node: nodes.Slice) -> nodes.Call:
        bounds = [self.visit(bound) if bound else nodes.Const(None) for bound in (node.start, node.stop, node.step)]
        return nodes.Call(nodes.Name(f"{PRIVATE}slice", "load"), bounds, [], None, None)


def _check_printable(value: object) -> object:
    if not isinstance(value, str | jinja2.Undefined) and type(value) is not int:
        raise _make_missing_error(f"to print a value of type {type(value).__name__} as Python does")
    return value


def _make_byte_filter(name: str) -> Callable[[Any], Any]:
    """Return a Jinja filter as the engine has it.

    The engine counts a text's bytes, and changes the case of ASCII only.
    """
    usual: Callable[[Any], Any] = jinja2.filters.FILTERS[name]
    if name == "length":
        return lambda value: len(value.encode() if isinstance(value, str) else value)
    return lambda value: getattr(value.encode(), name)().decode() if isinstance(value, str) else usual(value)


def _compile_like_engine(text: str) -> jinja2.Template:
    environment = reference.make_environment(_Strict)
    environment.finalize = _check_printable
    environment.globals[f"{PRIVATE}slice"] = slice
    environment.filters.update({name: _make_byte_filter(name) for name in ("length", "lower", "upper", "capitalize")})
    return environment.from_string(_SlicesAsCalls().visit(environment.parse(text)).set_environment(environment))


def find_end_of_turn(template: str, tokens: Mapping[str, str]) -> str:
    """Return what the template writes after an assistant's last words."""
    texts = (text for chat, text in reference.render_chats(template, tokens, False) if chat is reference.CHATS[-1])
    before, _, after = next(texts, "").rpartition(reference.CHATS[-1][-1]["content"])
    return after.strip() if before else ""
