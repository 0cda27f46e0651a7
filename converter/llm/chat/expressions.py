"""Defines the means by which a template's expressions are written for the engine."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jinja2 import nodes

from onnx2mnn.converter.llm.chat.helpers import PRIVATE, STATE, quote_text


class ExpressionWriter(ABC):
    """Writes expressions as text. Where the engine has no expression for a form, statements before it compute it."""

    def __init__(self) -> None:
        self.missing: list[str] = []
        """The forms that have no equivalent."""
        self._before: list[str] = []
        self._numbers = itertools.count()

    @abstractmethod
    def write(self, node: nodes.Node) -> str:
        """Write an expression, in a form that needs no brackets around it."""

    @contextmanager
    def collect_statements(self) -> Iterator[list[str]]:
        """Collect the statements that the expressions which are written in the block need before them."""
        outer, self._before = self._before, []
        yield self._before
        self._before = outer

    def add_statement(self, text: str) -> None:
        self._before.append(text)

    def make_name(self) -> str:
        return f"{PRIVATE}{next(self._numbers)}"

    def name(self, text: str) -> str:
        """Return a name for an expression. It is then computed once, and the engine lets `.` and `[` follow it."""
        if all(part.isidentifier() for part in text.split(".")) and text not in ("true", "false", "none"):
            return text
        self.add_statement(f"{{% set {(name := self.make_name())} = {text} %}}")
        return name

    def call_helper(self, helper: str, *arguments: str) -> str:
        """Write a call of a macro of `helpers.jinja` that gives text."""
        return f"{PRIVATE}{helper}({', '.join(arguments)})"

    def compute(self, helper: str, *arguments: str) -> str:
        """Call a macro of `helpers.jinja` that leaves a value, and return a name for that."""
        call, name = self.call_helper(helper, *arguments), self.make_name()
        self.add_statement(f"{{% set {name} = {call} %}}{{% set {name} = {STATE}.value %}}")
        return name

    def write_missing(self, form: str) -> str:
        self.missing.append(form)
        return self.call_helper("missing", quote_text(form))

    def write_text(self, node: nodes.Node) -> str:
        """Write an expression that gives what Jinja prints for a value."""
        is_text = isinstance(node, nodes.TemplateData | nodes.Concat) or isinstance(getattr(node, "value", None), str)
        return self.write(node) if is_text else self.call_helper("str", self.write(node))

    def write_list(self, items: str) -> str:
        """Return a name for the list of what a loop over `items` sees."""
        return self.compute("list", items)

    def write_collected(self, items: str, write_part: Callable[[str], str]) -> str:
        """Join the lists that `write_part` gives for each item of a list, and return a name for the whole."""
        whole, item = self.make_name(), self.make_name()
        with self.collect_statements() as before:
            part = write_part(item)
        self.add_statement(
            f"{{% set {whole} = namespace(items=[]) %}}{{% for {item} in {items} %}}{''.join(before)}"
            f"{{% set {whole}.items = {whole}.items + ({part}) %}}{{% endfor %}}"
        )
        return f"{whole}.items"

    def write_lookup(self, owner: str, key: nodes.Node) -> str:
        match key:
            case nodes.Const(value=str() as name) if name.isascii() and name.isidentifier() and name != "length":
                return f"{self.name(owner)}.{name}"
        return self.compute("item", owner, self.write(key))
