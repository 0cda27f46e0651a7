"""Renders a rewritten template as the engine does, so that it can be proved where MNN is not installed.

It knows the forms that `dialect` and `helpers.jinja` write. Texts are bytes, values are copied, a macro sees its
caller's names, and an operation on the wrong types gives an empty text.
"""

from __future__ import annotations

import functools
import json
import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import safe_range

from onnx2mnn.converter.llm.chat.conversations import Conversation, needs_parts, put_in_parts

_UNDEFINED = {b"__jinja_undefined__": True}
_TESTS: dict[str, Callable[[Any], bool]] = {
    "defined": lambda x: x != _UNDEFINED,
    "undefined": lambda x: x == _UNDEFINED,
    "none": lambda x: x is None,
    "boolean": lambda x: isinstance(x, bool),
    "string": lambda x: isinstance(x, bytes),
    "number": lambda x: type(x) in (int, float),
    "sequence": lambda x: isinstance(x, bytes | list),
    "iterable": lambda x: isinstance(x, bytes | list),
    "mapping": lambda x: isinstance(x, dict),
    "true": lambda x: x is True,
    "false": lambda x: x is False,
}
_ORDERS = {"lt": operator.lt, "gt": operator.gt, "lteq": operator.le, "gteq": operator.ge}


def render_like_engine(template: str, conversations: Iterable[Conversation]) -> list[str]:
    """Return the prompt for each conversation. The engine first tries whether the template wants content in parts."""
    body = _parse(template)

    def render(variables: Mapping[str, Any]) -> str:
        return _Renderer(variables).render(body).decode(errors="replace")

    in_parts = needs_parts(lambda messages: render({"messages": messages}))
    return [render((put_in_parts(each) if in_parts else each).variables) for each in conversations]


@functools.lru_cache(1)
def _parse(template: str) -> list[nodes.Node]:
    return jinja2.Environment().parse(template).body


def _encode(x: Any) -> Any:
    if isinstance(x, Mapping):
        return {_encode(key): _encode(item) for key, item in x.items()}
    return x.encode() if isinstance(x, str) else list(map(_encode, x)) if isinstance(x, list) else x


def _decode(x: Any) -> Any:
    if isinstance(x, dict):
        return {_decode(key): _decode(item) for key, item in x.items()}
    return x.decode() if isinstance(x, bytes) else list(map(_decode, x)) if isinstance(x, list) else x


def _is_true(x: Any) -> bool:
    return bool(x) and x != _UNDEFINED


def _are_equal(a: Any, z: Any) -> bool:
    if isinstance(a, dict | list):
        return type(a) is type(z) and len(a) == len(z) and (isinstance(a, dict) or all(map(_are_equal, a, z)))
    return bool(a == z) and isinstance(a, bool) == isinstance(z, bool)


def _compare(name: str, a: Any, z: Any) -> bool:
    if name in ("eq", "ne"):
        return _are_equal(a, z) == (name == "eq")
    if name in ("in", "notin"):
        found = isinstance(a, bytes) and isinstance(z, bytes | dict) and a in z
        return (found or (isinstance(z, list) and any(_are_equal(a, item) for item in z))) == (name == "in")
    return any(_TESTS[kind](a) and _TESTS[kind](z) for kind in ("number", "string")) and bool(_ORDERS[name](a, z))


def _add(a: Any, z: Any) -> Any:
    if isinstance(a, list) or isinstance(z, list):
        return [item for x in (a, z) for item in (x if isinstance(x, list) else [x])]
    return a + z if any(_TESTS[kind](a) and _TESTS[kind](z) for kind in ("number", "string")) else b""


def _get_item(owner: Any, key: Any) -> Any:
    if isinstance(owner, list) and (isinstance(key, slice) or (type(key) is int and -len(owner) <= key < len(owner))):
        return owner[key]
    return owner.get(key, b"") if isinstance(owner, dict) and isinstance(key, bytes) else b""


def _apply_filter(name: str, x: Any) -> Any:
    match name, x:
        case "tojson", _:  # its order of keys is another, but whole mappings are only ever compared
            return json.dumps(_decode(x), ensure_ascii=False, sort_keys=True).encode()
        case "string", _:
            return x if isinstance(x, bytes) else str(x).encode()
        case "length", _:
            return len(x) if isinstance(x, bytes | list | dict) else 0
        case "items", _:
            return list(map(list, x.items())) if isinstance(x, dict) else []
    return getattr(x, name)() if isinstance(x, bytes) else x


class _Renderer:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        functions = dict.fromkeys(["range", "namespace", "strftime_now"], b"<function>")
        self._names: ChainMap[str, Any] = ChainMap(
            {name: _encode(value) for name, value in variables.items()}, functions
        )
        self._macros: dict[str, nodes.Macro] = {}

    def render(self, statements: Iterable[nodes.Node], scope: dict[str, Any] | None = None) -> bytes:
        outer = self._names
        self._names = outer if scope is None else outer.new_child(scope)
        text = b"".join(map(self._run, statements))
        self._names = outer
        return text

    def _run(self, node: nodes.Node) -> bytes:
        match node:
            case nodes.Output(nodes=parts):
                return b"".join(x if isinstance(x, bytes) else b"?" * (x != _UNDEFINED) for x in map(self._get, parts))
            case nodes.If():
                taken = next((case for case in (node, *node.elif_) if _is_true(self._get(case.test))), None)
                return self.render(taken.body if taken else node.else_)
            case nodes.For():
                return self._run_loop(node)
            case nodes.Assign(target=nodes.Name(name=name), node=value):
                self._names[name] = self._get(value)
            case nodes.Assign(target=nodes.NSRef(name=name, attr=attribute), node=value):
                new, scope = self._get(value), next(scope for scope in self._names.maps if name in scope)
                scope[name] = {**scope[name], attribute.encode(): new}
            case nodes.Macro(name=name):
                self._macros[name] = node
        return b""

    def _run_loop(self, node: nodes.For) -> bytes:
        items = self._get(node.iter)
        items = (
            items if isinstance(items, list) else sorted(items) if _is_true(items) and _TESTS["mapping"](items) else []
        )
        names = [name.name for name in (node.target, *node.target.find_all(nodes.Name)) if isinstance(name, nodes.Name)]
        scopes = [dict(zip(names, item if len(names) > 1 else [item])) for item in items]
        if node.test:
            test = [nodes.If(node.test, [nodes.Output([nodes.Const("kept")])], [], [])]
            scopes = [scope for scope in scopes if self.render(test, scope)]
        for at, scope in enumerate(scopes):
            counts = {"index0": at, "index": at + 1, "length": len(scopes)}
            scope["loop"] = _encode({**counts, "first": at == 0, "last": at == len(scopes) - 1})
        return b"".join(self.render(node.body, scope) for scope in scopes)

    def _get(self, node: nodes.Node | None) -> Any:
        get = self._get
        match node:
            case nodes.Name(name=name):
                return self._names.get(name, _UNDEFINED)
            case nodes.Const(value=constant) | nodes.TemplateData(data=constant):
                return _encode(constant)
            case nodes.Getattr(node=owner, attr=name):
                return x.get(name.encode(), _UNDEFINED) if isinstance(x := get(owner), dict) else _UNDEFINED
            case nodes.Call():
                return self._call(node)
            case nodes.Test(node=operand, name=name):
                return _TESTS[name](get(operand))
            case nodes.CondExpr(test=test, expr1=then, expr2=otherwise):
                return get(then if _is_true(get(test)) else otherwise)
            case nodes.List(items=items):
                return list(map(get, items))
            case nodes.Dict(items=pairs):
                return {get(pair.key): get(pair.value) for pair in pairs}
            case nodes.Not(node=operand):
                return not _is_true(get(operand))
            case nodes.And(left=left, right=right) | nodes.Or(left=left, right=right):
                return (all if isinstance(node, nodes.And) else any)([_is_true(get(left)), _is_true(get(right))])
            case nodes.Add(left=left, right=right):
                return _add(get(left), get(right))
            case nodes.Sub(left=left, right=right):
                a, z = get(left), get(right)
                return a - z if _TESTS["number"](a) and _TESTS["number"](z) else b""
            case nodes.Concat(nodes=parts):
                return b"".join(_apply_filter("string", get(part)) for part in parts)
            case nodes.Compare(expr=left, ops=[nodes.Operand(op=name, expr=right)]):
                return _compare(name, get(left), get(right))
            case nodes.Getitem(node=owner, arg=key):
                return _get_item(get(owner), get(key))
            case nodes.Slice(start=start, stop=stop, step=step):
                return slice(get(start), get(stop), get(step))
            case nodes.Filter(node=operand, name=name):
                return _apply_filter(name, get(operand))
        return None

    def _call(self, node: nodes.Call) -> Any:
        arguments = list(map(self._get, node.args))
        match node.node:
            case nodes.Getattr(node=owner, attr=method):
                return getattr(x, method)(*arguments) if isinstance(x := self._get(owner), bytes) else b""
            case nodes.Name(name="range"):
                return list(safe_range(*arguments))
            case nodes.Name(name="namespace"):
                return {keyword.key.encode(): self._get(keyword.value) for keyword in node.kwargs}
            case nodes.Name(name="strftime_now"):
                return datetime.now().strftime(arguments[0].decode()).encode()
            case nodes.Name(name=name) if macro := self._macros.get(name):
                return self.render(macro.body, {x.name: value for x, value in zip(macro.args, arguments)})
        return b""
