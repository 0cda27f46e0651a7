"""Writes Jinja's filters and tests, and the methods of Python's values, for the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jinja2 import nodes

from onnx2mnn.converter.llm.chat.expressions import ExpressionWriter
from onnx2mnn.converter.llm.chat.helpers import quote_text

_TESTS = "defined", "undefined", "none", "boolean", "string", "true", "false"
_COMPARING_TESTS = {"equalto": "==", "eq": "==", "==": "==", "ne": "!=", "!=": "!=", "in": "in"}
_CASES = "lower", "upper", "capitalize"
_JSON_OPTIONS = "ensure_ascii", "indent", "separators", "sort_keys"


class FilterRewriter(ExpressionWriter):
    def write_filter(
        self, x: str, name: str, arguments: Sequence[nodes.Node] = (), named: Mapping[str, nodes.Node] = {}
    ) -> str:
        """Write a filter on the expression `x`."""
        match name, [*arguments, *named.values()], list(named):
            case "safe", [], _:
                return x
            case "string", [], _:
                return self.call_helper("str", x)
            case "list", [], _:
                return self.write_list(x)
            case "length" | "count", [], _:
                return self.compute("length", x)
            case "items", [], _:
                return f"(({(x := self.name(x))} | items) if {x} is defined else [])"
            case ("trim", [] | [_], []) | ("replace", [_, _], []) | ("lower" | "upper" | "capitalize", [], _):
                method = "strip" if name == "trim" else name
                return self.write_method(self.name(self.call_helper("str", x)), method, arguments)
            case "first" | "last", [], _:
                return self.compute("item", self.write_list(x), "0" if name == "first" else "0 - 1")
            case "reverse", [], _:
                return self.compute("slice", x, "none", "none", "0 - 1")
            case "default" | "d", [] | [_] | [_, nodes.Const(value=True)] as given, [] | ["boolean"]:
                x, otherwise = self.name(x), self.write(given[0]) if given else "''"
                return f"({x} if {x}{' is defined' * (len(given) < 2)} else {otherwise})"
            case "join", [] | [_], []:
                return self.call_helper("join", self.write_list(x), self.write(arguments[0]) if arguments else "''")
            case "select" | "reject" | "selectattr" | "rejectattr", _, []:
                return self._write_selection(x, name, arguments)
            case "map", [nodes.Const(value=str() as inner), *rest], []:
                return self.write_collected(self.write_list(x), lambda z: f"[{self.write_filter(z, inner, rest)}]")
            case "map", [nodes.Const(value=str() as path)], ["attribute"]:
                return self.write_collected(self.write_list(x), lambda z: f"[{self._write_path(z, path)}]")
            case "sort" | "dictsort", _, _ if not arguments and named.keys() <= {"attribute", "case_sensitive"}:
                return self._write_sorted(x, name, named)
            case "unique", [] | [nodes.Const(value=True)] as exact, [] | ["case_sensitive"]:
                return self.compute("unique", self.write_list(x), str(bool(exact)).lower())
            case "int", [], _:
                return self.compute("int", x)
            case "tojson", _, _ if len(arguments) <= 1 and named.keys() <= set(_JSON_OPTIONS):
                return self._write_json(x, {**dict(zip(_JSON_OPTIONS, arguments)), **named})
        return self.write_missing(f"the filter {name}")

    def _write_path(self, owner: str, path: str) -> str:
        for key in path.split("."):
            owner = self.write_lookup(owner, nodes.Const(int(key) if key.isdigit() else key))
        return owner

    def _write_sorted(self, x: str, name: str, named: Mapping[str, nodes.Node]) -> str:
        options = {key: node.value for key, node in named.items() if isinstance(node, nodes.Const)}
        if len(options) < len(named) or "," in (path := str(options.get("attribute", "0" * (name == "dictsort")))):
            return self.write_missing(f"the filter {name} with these options")

        def write_pair(item: str) -> str:
            key = self._write_path(item, path) if path else item
            return f"[[({key}{'' if options.get('case_sensitive') else ' | lower'}), {item}]]"

        items = self.write_filter(x, "items") if name == "dictsort" else self.write_list(x)
        return self.compute("sort", self.write_collected(items, write_pair))

    def _write_selection(self, items: str, name: str, arguments: Sequence[nodes.Node]) -> str:
        count = int(name.endswith("attr"))
        words = [str(x.value) for x in arguments[: count + 1] if isinstance(x, nodes.Const)]
        if len(words) < max(count, len(arguments[: count + 1])):
            return self.write_missing(f"this form of the filter {name}")

        def write_kept(item: str) -> str:
            x = self._write_path(item, words[0]) if count else item
            holds = self.write_test(x, words[count], arguments[count + 1 :]) if words[count:] else x
            return f"[{item}] if {'not ' * name.startswith('reject')}{holds} else []"

        return self.write_collected(self.write_list(items), write_kept)

    def _write_json(self, x: str, options: dict[str, nodes.Node]) -> str:
        try:
            given = {key: x.as_const() for key, x in options.items() if isinstance(x, nodes.Expr)}
            escapes, indent, marks, sorts = map(given.get, _JSON_OPTIONS)
            comma, colon = marks or (", " if indent is None else ",", ": ")
            texts = [" " * min(indent, 100) if isinstance(indent, int) else indent or "", "\n" * (indent is not None)]
        except (nodes.Impossible, TypeError, ValueError):
            return self.write_missing("the filter tojson with these options")
        text = self.call_helper("json", x, *map(quote_text, map(str, [*texts, comma, colon])), str(bool(sorts)).lower())
        return self.call_helper("require_ascii", text, "'JSON with escapes for non-ASCII text'") if escapes else text

    def write_comparison(self, left: str, sign: str, right: str, has_constant: bool) -> str:
        """Write a comparison. To the engine any two mappings of one size are equal."""
        if has_constant or sign not in ("==", "!=", "in", "not in"):
            return f"({left} {sign} {right})"
        found = self.call_helper("contains" if "in" in sign else "equals", left, right)
        return f"({found} {'==' if sign in ('!=', 'not in') else '!='} '')"

    def write_test(self, x: str, name: str, arguments: Sequence[nodes.Node]) -> str:
        match name, arguments:
            case _, [other] if name in _COMPARING_TESTS:
                has_constant = isinstance(other, nodes.Const)
                return self.write_comparison(x, _COMPARING_TESTS[name], self.write(other), has_constant)
            case "sameas", [nodes.Const(value=bool() | None as constant)]:
                return f"({x} is {str(constant).lower()})"
            case "mapping", []:  # to the engine, an undefined value is one
                return f"(({(x := self.name(x))} is mapping) and ({x} is defined))"
            case "iterable" | "sequence", []:
                return f"(({(x := self.name(x))} is {name}) or ({x} is mapping))"
            case "number", []:
                return f"(({(x := self.name(x))} is number) or ({x} is boolean))"
            case "integer" | "float", []:
                return f"(({(x := self.name(x))} is number) and ('.' {'not ' * (name == 'integer')}in ({x} | string)))"
        return f"({x} is {name})" if name in _TESTS else self.write_missing(f"the test {name}")

    def write_method(self, owner: str, method: str, arguments: Sequence[nodes.Node]) -> str:
        """Write a call of a method of the value that has the name `owner`."""
        match method, arguments:
            case "strip" | "lstrip" | "rstrip", []:
                for side in ("lstrip", "rstrip") if method == "strip" else [method]:
                    owner = self.call_helper(side, owner)
                return owner
            case "strip" | "lstrip" | "rstrip", [characters]:  # the engine strips by bytes
                checked = self.call_helper("require_ascii", self.write(characters), f"'this call of {method}'")
                return f"{owner}.{method}({checked})"
            case _, [] if method in _CASES:  # the engine changes the case of ASCII only
                checked = self.call_helper("require_ascii", owner, "'a change of case beyond ASCII'")
                return f"({checked} | {method})"
            case "items", []:
                return self.write_filter(owner, "items")
            case "keys", []:
                return self.write_list(owner)
            case "values", []:
                return self.write_collected(self.write_filter(owner, "items"), lambda pair: f"[{pair}[1]]")
            case "get", [key] | [key, _]:
                found = self.name(self.write_lookup(owner, key))
                return f"({found} if {found} is defined else {self.write(arguments[1]) if arguments[1:] else 'none'})"
            case "startswith" | "endswith", [nodes.Tuple(items=choices)] if choices:
                return f"({' or '.join(self.write_method(owner, method, [choice]) for choice in choices)})"
            case ("startswith" | "endswith" | "split", [_]) | ("replace", [_, _]):
                return f"{owner}.{method}({', '.join(map(self.write, arguments))})"
            case "split", [mark, nodes.Const(value=int() as most)]:
                return self.compute("split", owner, self.write(mark), str(most))
            case "join", [items]:
                return self.call_helper("join", self.write_list(self.write(items)), owner)
        return self.write_missing(f"this call of {method}")
