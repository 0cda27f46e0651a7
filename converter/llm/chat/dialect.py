"""Rewrites a parsed template in the part of Jinja that the engine gets right.

The engine reports nothing. It has no `%` and no `True`, its `or` gives a truth value and not an operand, it passes over
a filter or a tag that it does not know, and a missing key gives it an empty string. So only known forms are written.
Any other becomes a call of the macro `MISSING`, which names it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from jinja2 import nodes

PRIVATE = "onnx2mnn_"
MISSING = f"{PRIVATE}missing"
START = "\ufdd1"
"""Marks the start or the end of a text, which the engine cannot slice. Unicode sets it aside for such use."""

_FUNCTIONS = "range", "namespace", "strftime_now", "raise_exception"
_FILTERS = "string", "length", "items", "tojson", "lower", "upper", "capitalize"
_METHODS = {"startswith": 1, "endswith": 1, "split": 1, "strip": 1, "lstrip": 1, "rstrip": 1, "replace": 2}
_TESTS = "defined", "undefined", "none", "boolean", "string", "number", "true", "false"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "gt": ">", "lteq": "<=", "gteq": ">=", "in": "in", "notin": "not in"}
_COMPARING_TESTS = {"equalto": "==", "eq": "==", "==": "==", "ne": "!=", "!=": "!=", "in": "in"}
_LOOP = "index", "index0", "first", "last", "length"
_SPACES = [c for c in map(chr, range(0x3001)) if c.isspace()]


def quote_text(text: str) -> str:
    escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
    return "'" + "".join(escapes.get(c, c) for c in text) + "'"


def _write_strip_macro(side: str) -> str:
    """Return a macro that strips all of Python's white space from one side. The engine strips by bytes."""
    narrow = quote_text("".join(c for c in _SPACES if c.isascii()))
    wide = ", ".join(quote_text(c) for c in _SPACES if not c.isascii())
    test, marked = ("startswith", "'{0}' ~ {1}") if side == "lstrip" else ("endswith", "{1} ~ '{0}'")
    text, space = (marked.format(START, name) for name in ("rest.text", "space"))
    return (
        f"{{% macro {PRIVATE}{side}(text) %}}{{% set rest = namespace(text=text.{side}({narrow}), more=false) %}}"
        f"{{% for space in [{wide}] if rest.text.{test}(space) %}}{{% set marked = {text} %}}"
        f"{{% set rest.text = marked.replace({space}, '') %}}{{% set rest.more = true %}}"
        f"{{% endfor %}}{{{{ {PRIVATE}{side}(rest.text) if rest.more else rest.text }}}}{{% endmacro %}}"
    )


class TemplateRewriter:
    """Rewrites one template for the engine. The result is in `text`."""

    def __init__(self, template: nodes.Template) -> None:
        self.missing: list[str] = []
        """The forms that have no equivalent."""
        self._macros = {macro.name: macro for macro in template.find_all(nodes.Macro)}
        self._helpers: dict[str, str] = {}
        self._before: list[str] = []
        """The statements that the expression being written needs before it."""
        self._numbers = itertools.count()
        body = self._write_block(template.body)
        self.text = "".join(self._helpers.values()) + body

    def _write_block(self, statements: Iterable[nodes.Node]) -> str:
        outer, parts = self._before, []
        for statement in statements:
            for piece in statement.nodes if isinstance(statement, nodes.Output) else [statement]:
                self._before = before = list[str]()
                text = self._write_statement(piece)
                parts += [*before, text]
        self._before = outer
        return "".join(parts)

    def _write_statement(self, node: nodes.Node) -> str:
        match node:
            case nodes.Expr():
                return f"{{{{ {self._write(node)} }}}}"
            case nodes.If(test=test, body=body, elif_=chain, else_=otherwise):
                rest = [nodes.If(chain[0].test, chain[0].body, chain[1:], otherwise)] if chain else otherwise
                ending = f"{{% else %}}{self._write_block(rest)}" if rest else ""
                return f"{{% if {self._write_truth(test)} %}}{self._write_block(body)}{ending}{{% endif %}}"
            case nodes.For(target=target, iter=items, body=body, else_=[], test=test, recursive=False):
                names = ", ".join(name.name for name in [target, *target.find_all(nodes.Name)] if hasattr(name, "name"))
                head, count = f"{names} in {self._write(items)}", len(self._before)
                head += "" if test is None else f" if {self._write_truth(test)}"
                if len(self._before) == count:
                    return f"{{% for {head} %}}{self._write_block(body)}{{% endfor %}}"
                del self._before[count:]
            case nodes.Assign(target=nodes.Name() | nodes.NSRef() as target, node=value):
                return f"{{% set {_write_target(target)} = {self._write(value)} %}}"
            case nodes.AssignBlock(target=nodes.Name() | nodes.NSRef() as target, filter=None, body=body):
                name = self._make_name()
                macro = f"{{% macro {name}() %}}{self._write_block(body)}{{% endmacro %}}"
                return f"{macro}{{% set {_write_target(target)} = {name}() %}}"
            case nodes.Macro(name=name, args=names, body=body):
                parameters = ", ".join(x.name for x in names)
                return f"{{% macro {name}({parameters}) %}}{self._write_block(body)}{{% endmacro %}}"
        return f"{{{{ {self._write_missing(f'this form of the tag {type(node).__name__.lower()}')} }}}}"

    def _write_truth(self, node: nodes.Node) -> str:
        if isinstance(node, nodes.And | nodes.Or):
            return f"({self._write_truth(node.left)} {node.operator} {self._write_truth(node.right)})"
        return self._write(node)

    def _write(self, node: nodes.Node) -> str:
        """Write an expression, in a form that needs no brackets around it."""
        value = self._write
        match node:
            case nodes.TemplateData(data=text) | nodes.Const(value=str() as text):
                return quote_text(text)
            case nodes.Const(value=int() | None as constant):
                return str(constant).lower()
            case nodes.Name(name=name):
                return name
            case nodes.List(items=items) | nodes.Tuple(items=items):
                return f"[{', '.join(map(value, items))}]"
            case nodes.Dict(items=pairs):
                return f"({{{', '.join(f'{value(pair.key)}: {value(pair.value)}' for pair in pairs)} }})"
            case nodes.Not(node=operand):
                return f"(not {self._write_truth(operand)})"
            case nodes.Neg(node=operand):
                return f"(0 - {value(operand)})"
            case nodes.Add(left=left, right=right) | nodes.Sub(left=left, right=right):
                return f"({value(left)} {node.operator} {value(right)})"
            case nodes.Mod(left=left, right=nodes.Const(value=int() as divisor)) if divisor > 0:
                number = self._write_named(left)
                return f"({number} - range(0, {number} + 1, {divisor})[0 - 1])"
            case nodes.And(left=left, right=right) | nodes.Or(left=left, right=right):
                first, second = self._write_named(left), value(right)
                then, otherwise = (first, second) if isinstance(node, nodes.Or) else (second, first)
                return f"({then} if {first} else {otherwise})"
            case nodes.Concat(nodes=parts):
                return f"({' ~ '.join(self._write_or_empty(part) for part in parts)})"
            case nodes.Compare(expr=left, ops=[nodes.Operand(op=comparison, expr=right)]):
                return f"({value(left)} {_COMPARISONS[comparison]} {value(right)})"
            case nodes.CondExpr(test=test, expr1=then, expr2=otherwise):
                return f"({value(then)} if {self._write_truth(test)} else {value(otherwise) if otherwise else PRIVATE})"
            case nodes.Getattr(node=nodes.Name(name="loop"), attr=name) if name not in _LOOP:
                counted = {"revindex": "(loop.length - loop.index0)", "revindex0": "(loop.length - loop.index)"}
                return counted.get(name) or self._write_missing(f"loop.{name}")
            case nodes.Getattr(node=owner, attr=name):
                return f"{self._write_named(owner)}.{name}"
            case nodes.Getitem(node=owner, arg=nodes.Slice(start=start, stop=stop, step=step)):
                return f"{self._write_named(owner)}[{':'.join(value(x) if x else '' for x in (start, stop, step))}]"
            case nodes.Getitem(node=owner, arg=key):
                return self._write_lookup(self._write_named(owner), key)
            case nodes.Call(dyn_args=None, dyn_kwargs=None):
                return self._write_call(node)
            case nodes.Filter(node=nodes.Node() as operand, dyn_args=None, dyn_kwargs=None):
                return self._write_filter(node, operand)
            case nodes.Test(node=operand, name=name, args=arguments):
                return self._write_test(value(operand), name, arguments)
        return self._write_missing(f"the operator {getattr(node, 'operator', type(node).__name__)}")

    def _write_named(self, node: nodes.Node) -> str:
        """Write an expression that starts with a name, since the engine lets `.` and `[` follow no other."""
        text = self._write(node)
        if text[0].isidentifier() and not isinstance(node, nodes.Const):
            return text
        self._before.append(f"{{% set {(name := self._make_name())} = {text} %}}")
        return name

    def _make_name(self) -> str:
        return f"{PRIVATE}{next(self._numbers)}"

    def _write_or_empty(self, node: nodes.Node) -> str:
        """Write an expression that gives an empty text where the value is undefined."""
        text = self._write(node)
        return text if isinstance(node, nodes.Const) else f"({text} if {text} is defined else '')"

    def _write_lookup(self, owner: str, key: nodes.Node) -> str:
        match key:
            case nodes.Const(value=str() as name) if name.isascii() and name.isidentifier():
                return f"{owner}.{name}"
        return f"{owner}[{self._write(key)}]"

    def _write_arguments(self, positional: Sequence[nodes.Node], keywords: Sequence[Any] = ()) -> str:
        return ", ".join([*map(self._write, positional), *(f"{x.key}={self._write(x.value)}" for x in keywords)])

    def _write_call(self, node: nodes.Call) -> str:
        match node.node, node.args:
            case nodes.Name(name=name), _ if name in self._macros:  # the engine drops a macro's defaults
                macro, given = self._macros[name], {keyword.key for keyword in node.kwargs}
                defaults = zip(reversed(macro.args[len(node.args) :]), reversed(macro.defaults))
                rest = [nodes.Keyword(x.name, default) for x, default in defaults if x.name not in given]
                return f"{name}({self._write_arguments(node.args, [*node.kwargs, *rest])})"
            case nodes.Name(name=name), _ if name in _FUNCTIONS:
                return f"{name}({self._write_arguments(node.args, node.kwargs)})"
            case nodes.Getattr(node=owner, attr="strip" | "lstrip" | "rstrip" as method), []:
                return self._write_strip(self._write(owner), method)
            case nodes.Getattr(node=owner, attr="items" | "lower" | "upper" | "capitalize" as method), []:
                return f"({self._write(owner)} | {method})"
            case nodes.Getattr(node=owner, attr="get"), [key, *default]:
                held, otherwise = self._write_named(owner), self._write_arguments(default) or "none"
                return f"({self._write_lookup(held, key)} if {self._write(key)} in {held} else {otherwise})"
            case nodes.Getattr(node=owner, attr=method), given if (
                _METHODS.get(method) == len(given) and not node.kwargs
            ):
                return f"{self._write_named(owner)}.{method}({self._write_arguments(given)})"
        callee = getattr(node.node, "attr", None) or getattr(node.node, "name", "a value")
        return self._write_missing(f"this call of {callee}")

    def _write_strip(self, text: str, method: str) -> str:
        for side in ("lstrip", "rstrip") if method == "strip" else [method]:
            self._helpers[side] = _write_strip_macro(side)
            text = f"{PRIVATE}{side}({text})"
        return text

    def _write_filter(self, node: nodes.Filter, operand: nodes.Node) -> str:
        name, item = "length" if node.name == "count" else node.name, f"{PRIVATE}item"
        match name, node.args, [keyword.key for keyword in node.kwargs]:
            case "safe" | "list", [], []:
                return self._write(operand)
            case "trim", [], []:
                return self._write_strip(f"({self._write_or_empty(operand)} | string)", "strip")
            case "first" | "last", [], []:
                return f"{self._write_named(operand)}[{'0' if name == 'first' else '0 - 1'}]"
            case "replace", [_, _], []:
                return f"{self._write_named(operand)}.replace({self._write_arguments(node.args)})"
            case "default" | "d", [otherwise] | [otherwise, nodes.Const(value=True)], []:
                held = self._write_named(operand)
                return f"({held} if {held}{' is defined' * (len(node.args) == 1)} else {self._write(otherwise)})"
            case "selectattr" | "rejectattr", [nodes.Const() as key, *test], [] if all(
                isinstance(x, nodes.Const) for x in test[:1]
            ):
                entry = self._write_lookup(item, key)
                holds = self._write_test(entry, test[0].as_const(), test[1:]) if test else entry
                return self._write_sum(operand, "[]", f"[{item}] if {'not ' * (name == 'rejectattr')}{holds} else []")
            case "join", [] | [_], []:
                between = self._write_arguments(node.args) or "''"
                return self._write_sum(operand, "''", f"('' if loop.first else {between}) ~ {item}")
            case "tojson", [], ["indent"]:
                return f"({self._write(operand)} | tojson({self._write_arguments([], node.kwargs)}))"
            case _, [], [] if name in _FILTERS:
                return f"({self._write(operand)} | {name})"
        return self._write_missing(f"the filter {name}")

    def _write_sum(self, items: nodes.Node, start: str, term: str) -> str:
        """Write a loop that adds up a `term` for each item, and return the name of the sum."""
        name = self._make_name()
        self._before.append(
            f"{{% set {name} = namespace(sum={start}) %}}{{% for {PRIVATE}item in {self._write(items)} %}}"
            f"{{% set {name}.sum = {name}.sum + ({term}) %}}{{% endfor %}}"
        )
        return f"{name}.sum"

    def _write_test(self, operand: str, name: str, arguments: Sequence[nodes.Node]) -> str:
        if name in _COMPARING_TESTS and len(arguments) == 1:
            return f"({operand} {_COMPARING_TESTS[name]} {self._write_arguments(arguments)})"
        if name == "mapping":  # to the engine, an undefined value is one
            return f"({operand} is mapping and {operand} is defined)"
        if name in ("iterable", "sequence"):
            return f"({operand} is {name} or {operand} is mapping)"
        return f"({operand} is {name})" if name in _TESTS else self._write_missing(f"the test {name}")

    def _write_missing(self, form: str) -> str:
        self.missing.append(form)
        self._helpers[MISSING] = f"{{% macro {MISSING}(form) %}}[MNN cannot render {{{{ form }}}}]{{% endmacro %}}"
        return f"{MISSING}({quote_text(form)})"


def _write_target(target: nodes.Name | nodes.NSRef) -> str:
    return target.name if isinstance(target, nodes.Name) else f"{target.name}.{target.attr}"
