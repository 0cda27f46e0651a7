"""Rewrites a parsed template in the part of Jinja that the engine gets right.

The engine reports nothing. It has no `%` and no `True`, its `or` gives a truth value and not an operand, it passes over
a filter or a tag that it does not know, and a missing key gives it an empty string. So only known forms are written,
and helpers make up for the rest. Any other form becomes a call of the helper `missing`, which spoils the prompt.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jinja2 import nodes

from onnx2mnn.converter.llm.chat.filters import FilterRewriter
from onnx2mnn.converter.llm.chat.helpers import PRIVATE, quote_text

_FUNCTIONS = "range", "namespace", "strftime_now"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "gt": ">", "lteq": "<=", "gteq": ">=", "in": "in", "notin": "not in"}
_LOOP = {name: f"loop.{name}" for name in ("index", "index0", "first", "last", "length")}
_LOOP |= {"revindex": "(loop.length - loop.index0)", "revindex0": "(loop.length - loop.index)"}
_JUMPS = nodes.Break, nodes.Continue


class TemplateRewriter(FilterRewriter):
    """Rewrites one template for the engine. The result is in `text`."""

    def __init__(self, template: nodes.Template) -> None:
        super().__init__()
        self._macros = {macro.name: macro for macro in template.find_all(nodes.Macro)}
        self._loops: list[tuple[str, str]] = []
        """For each loop being written: the names of its items, and of the namespace that says whether it has jumped."""
        self.text = self._write_block(template.body)

    def _write_block(self, statements: Sequence[nodes.Node]) -> str:
        parts = []
        for at, statement in enumerate(statements):
            for piece in statement.nodes if isinstance(statement, nodes.Output) else [statement]:
                with self.collect_statements() as before:
                    text = self._write_statement(piece)
                parts += [*before, text]
            if self._loops and _may_jump([statement]):
                rest = self._write_block(statements[at + 1 :])
                return f"{''.join(parts)}{{% if not {self._loops[-1][1]}.skips %}}{rest}{{% endif %}}"
        return "".join(parts)

    def _write_statement(self, node: nodes.Node) -> str:
        match node:
            case nodes.Expr():
                return f"{{{{ {self.write_text(node)} }}}}"
            case nodes.If(test=test, body=body, elif_=chain, else_=otherwise):
                rest = [nodes.If(chain[0].test, chain[0].body, chain[1:], otherwise)] if chain else otherwise
                ending = f"{{% else %}}{self._write_block(rest)}" if rest else ""
                return f"{{% if {self.write(test)} %}}{self._write_block(body)}{ending}{{% endif %}}"
            case nodes.For(recursive=False):
                return self._write_loop(node)
            case nodes.Break() | nodes.Continue() if self._loops:
                flags = ["skips", *["stops"] * isinstance(node, nodes.Break)]
                return "".join(f"{{% set {self._loops[-1][1]}.{flag} = true %}}" for flag in flags)
            case nodes.Assign(target=target, node=value):
                return self._write_assignment(target, self.write(value))
            case nodes.AssignBlock(target=target, filter=None, body=body):
                macro = f"{{% macro {(name := self.make_name())}() %}}{self._write_block(body)}{{% endmacro %}}"
                return macro + self._write_assignment(target, f"{name}()")
            case nodes.Macro(name=name, args=names, body=body):
                parameters = ", ".join(x.name for x in names)
                return f"{{% macro {name}({parameters}) %}}{self._write_block(body)}{{% endmacro %}}"
        return f"{{{{ {self.write_missing(f'this form of the tag {type(node).__name__.lower()}')} }}}}"

    def _write_assignment(self, target: nodes.Node, value: str) -> str:
        match target:
            case nodes.Name(name=name):
                return f"{{% set {name} = {value} %}}"
            case nodes.NSRef(name=name, attr=attribute):
                return f"{{% set {name}.{attribute} = {value} %}}"
        whole = self.make_name()
        parts = (self._write_assignment(part, f"{whole}[{at}]") for at, part in enumerate(target.iter_child_nodes()))
        return f"{{% set {whole} = {value} %}}{''.join(parts)}"

    def _write_loop(self, node: nodes.For) -> str:
        items = self.write_list(self.write(node.iter))
        if test := node.test:

            def write_kept(item: str) -> str:
                self.add_statement(self._write_assignment(node.target, item))
                return f"[{item}] if {self.write(test)} else []"

            items = self.write_collected(items, write_kept)
        item, jumps = self.make_name(), self.make_name()
        self._loops.append((items, jumps))
        body = self._write_assignment(node.target, item) + self._write_block(node.body)
        self._loops.pop()
        if _may_jump(node.body):
            self.add_statement(f"{{% set {jumps} = namespace(skips=false, stops=false) %}}")
            body = f"{{% set {jumps}.skips = false %}}{{% if not {jumps}.stops %}}{body}{{% endif %}}"
        otherwise = f"{{% if not {items} %}}{self._write_block(node.else_)}{{% endif %}}" if node.else_ else ""
        return f"{{% for {item} in {items} %}}{body}{{% endfor %}}{otherwise}"

    def write(self, node: nodes.Node) -> str:
        write = self.write
        match node:
            case nodes.TemplateData(data=text) | nodes.Const(value=str() as text):
                return quote_text(text)
            case nodes.Const(value=int() | None as constant):  # the engine's parser hangs on a float
                return str(constant).lower()
            case nodes.Name(name=name):
                return name
            case nodes.List(items=items) | nodes.Tuple(items=items):
                return f"[{', '.join(map(write, items))}]"
            case nodes.Dict(items=pairs):
                return f"({{{', '.join(f'{write(pair.key)}: {write(pair.value)}' for pair in pairs)} }})"
            case nodes.Not(node=operand):
                return f"(not {write(operand)})"
            case nodes.Neg(node=operand):
                return f"(0 - {write(operand)})"
            case nodes.Add(left=left, right=right):
                return self.compute("add", write(left), write(right))
            case nodes.Sub(left=left, right=right):
                return f"({write(left)} - {write(right)})"
            case nodes.Mul(left=nodes.Const(value=str()) as left, right=right):
                return self.call_helper("repeat", write(left), write(right))
            case nodes.Mod(left=left, right=nodes.Const(value=int() as divisor)) if divisor > 0:
                number = self.name(write(left))
                return f"({number} - range(0, {number} + 1, {divisor})[0 - 1])"
            case nodes.And(left=left, right=right):
                return f"({self._write_if(first := self.name(write(left)), right)} if {first} else {first})"
            case nodes.Or(left=left, right=right):
                first = self.name(write(left))
                return f"({first} if {first} else {self._write_if(f'not {first}', right)})"
            case nodes.Concat(nodes=parts):
                return f"({' ~ '.join(map(self.write_text, parts))})"
            case nodes.Compare(expr=left, ops=[nodes.Operand(op=comparison, expr=right)]):
                has_constant = isinstance(left, nodes.Const) or isinstance(right, nodes.Const)
                return self.write_comparison(write(left), _COMPARISONS[comparison], write(right), has_constant)
            case nodes.CondExpr(test=test, expr1=then, expr2=otherwise):
                holds = self.name(write(test))
                second = self._write_if(f"not {holds}", otherwise) if otherwise else PRIVATE
                return f"({self._write_if(holds, then)} if {holds} else {second})"
            case nodes.Getattr(node=nodes.Name(name="loop"), attr=name):
                return self._write_loop_attribute(name)
            case nodes.Getattr(node=owner, attr=name):
                return f"{self.name(write(owner))}.{name}"
            case nodes.Getitem(node=owner, arg=nodes.Slice(start=start, stop=stop, step=step)):
                return self.compute("slice", write(owner), *(write(x) if x else "none" for x in (start, stop, step)))
            case nodes.Getitem(node=owner, arg=key):
                return self.write_lookup(write(owner), key)
            case nodes.Call(dyn_args=None, dyn_kwargs=None):
                return self._write_call(node)
            case nodes.Filter(node=nodes.Node() as operand, dyn_args=None, dyn_kwargs=None):
                return self.write_filter(
                    write(operand), node.name, node.args, {str(x.key): x.value for x in node.kwargs}
                )
            case nodes.Test(node=operand, name=name, args=arguments):
                return self.write_test(write(operand), name, arguments)
        return self.write_missing(f"the operator {getattr(node, 'operator', type(node).__name__)}")

    def _write_if(self, condition: str, node: nodes.Node) -> str:
        """Write an expression that is needed only under a condition, and run its statements only then."""
        with self.collect_statements() as before:
            text = self.write(node)
        if before:
            self.add_statement(f"{{% if {condition} %}}{''.join(before)}{{% endif %}}")
        return text

    def _write_loop_attribute(self, name: str) -> str:
        if name in ("previtem", "nextitem") and self._loops:
            edge, index = ("first", "loop.index0 - 1") if name == "previtem" else ("last", "loop.index")
            return f"({PRIVATE} if loop.{edge} else {self._loops[-1][0]}[{index}])"
        return _LOOP.get(name) or self.write_missing(f"loop.{name}")

    def _write_call(self, node: nodes.Call) -> str:
        positional = map(self.write, node.args)
        match node.node:
            case nodes.Name(name=name) if macro := self._macros.get(name):
                # The engine drops a macro's defaults, and gives a missing argument the caller's value of that name.
                given = dict(zip(reversed([x.name for x in macro.args]), reversed(macro.defaults)))
                given |= {keyword.key: keyword.value for keyword in node.kwargs}
                rest = (self.write(given[x.name]) if x.name in given else PRIVATE for x in macro.args[len(node.args) :])
                return f"{name}({', '.join([*positional, *rest])})"
            case nodes.Name(name="raise_exception"):
                reason = self.write_text(node.args[0]) if node.args else "''"
                return self.call_helper("missing", f"('what the template rejects: ' ~ {reason})")
            case nodes.Name(name=name) if name in _FUNCTIONS:
                return f"{name}({', '.join([*positional, *(f'{x.key}={self.write(x.value)}' for x in node.kwargs)])})"
            case nodes.Getattr(node=owner, attr=method) if not node.kwargs:
                return self.write_method(self.name(self.write(owner)), method, node.args)
        return self.write_missing(f"this call of {getattr(node.node, 'attr', getattr(node.node, 'name', 'a value'))}")


def _may_jump(statements: Iterable[nodes.Node]) -> bool:
    """Tell whether one of the statements may break or continue the loop around them."""
    return any(
        isinstance(x, _JUMPS) or (isinstance(x, nodes.If) and _may_jump([*x.body, *x.elif_, *x.else_]))
        for x in statements
    )
