"""Defines rules, and the registry that finds one by domain, operator and opset."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from onnx2mnn.errors import UsageError
from onnx2mnn.limits import NEWEST_OPSET
from onnx2mnn.schema.naming import operator_label
from onnx2mnn.transforms.ir import Builder, Refusal

F = TypeVar("F", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"
_RULES = "onnx2mnn.transforms.frontend.rules"


class Rule(NamedTuple):
    domain: str
    op_type: str
    opsets: range
    transform: Callable[..., Any]
    limits: str = ""
    source: str = "onnx2mnn"
    overridable: bool = False

    @property
    def label(self) -> str:
        return operator_label(self.domain, self.op_type)


def rule(
    op_type: str,
    first: int = 1,
    last: int | None = None,
    *,
    domain: str = "",
    limits: str = "",
    overridable: bool = False,
) -> Callable[[F], F]:
    """Make a function the rule of an operator from opset `first` to `last`, which defaults to the newest one read.

    The signature is the schema. After the builder, positional parameters are the node's inputs and keyword-only ones
    its attributes, with the standard's defaults, else the function's, else None. An attribute that has the name of a
    positional parameter arrives there as a constant, since the standard has turned many attributes into inputs. A
    keyword parameter `node` gets the `lowering.Node`. `limits` says, for `onnx2mnn ops`, what the rule refuses.
    An `overridable` rule gives way to any provider's: it is newer than providers that were written for its operator.
    """
    newest = (1 if domain else NEWEST_OPSET) if last is None else last

    def register(transform: F) -> F:
        claim = Rule(domain, op_type, range(first, max(first, newest) + 1), transform, limits, overridable=overridable)
        transform.__dict__.setdefault("rules", []).append(claim)
        return transform

    return register


def refusing_rule(claim: Callable[..., Any], op_type: str, cause: str, remedy: str, **opsets: int) -> object:
    """Return a rule that refuses every node of an operator. `claim` is `rule`, or its variant for a domain."""

    def refuse(b: Builder, *inputs: Any, **attributes: Any) -> None:
        raise Refusal("input-type", cause, remedy)

    return claim(op_type, limits=f"refused: {cause}", **opsets)(refuse)


def collect_rules(module: ModuleType) -> Iterator[Rule]:
    """Yield the rules of a module's own functions, and of those in its list `TABLE`."""
    own = [item for item in vars(module).values() if getattr(item, "__module__", None) == module.__name__]
    for item in [*own, *getattr(module, "TABLE", ())]:
        yield from getattr(item, "rules", ())


class Registry:
    """Holds a fixed set of rules. No two claim the same version of an operator."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = tuple(rules)
        self._by_name: dict[tuple[str, str], list[Rule]] = {}
        for new in self._rules:
            claims = self._by_name.setdefault((new.domain, new.op_type), [])
            for old in claims:
                if set(old.opsets) & set(new.opsets):
                    raise UsageError(f"{new.label} is claimed by both {old.source} and {new.source}")
            claims.append(new)

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self._rules

    def claims(self, domain: str, op_type: str) -> list[Rule]:
        return self._by_name.get((domain, op_type), [])


_COMMON = (
    *("arithmetic", "activations", "casting", "constants", "convolution", "gathering", "normalization", "pooling"),
    *("products", "reductions", "resizing", "shapes", "slicing", "transposed_convolution"),
)
_LESS_COMMON = "control", "recurrent", "sorting"


class _BuiltinRegistry(Registry):
    """Imports the built-in rules on demand.

    Most models use only the common modules, and importing the others would slow a small conversion.
    """

    def __init__(self) -> None:
        self._common = _load_rules(_COMMON)

    @property
    def rules(self) -> tuple[Rule, ...]:
        return _load_rules().rules

    def claims(self, domain: str, op_type: str) -> list[Rule]:
        found = self._common.claims(domain, op_type) or _load_rules(_LESS_COMMON).claims(domain, op_type)
        return found or _load_rules().claims(domain, op_type)


@functools.cache
def _load_rules(modules: tuple[str, ...] = ()) -> Registry:
    """Import some modules of rules, or else all of them, and return a registry of their rules."""
    names = modules or [module.name for module in pkgutil.iter_modules(importlib.import_module(_RULES).__path__)]
    imported = [importlib.import_module(f"{_RULES}.{name}") for name in sorted(names)]
    return Registry(claim for module in imported for claim in collect_rules(module))


builtin_registry: Callable[[], Registry] = functools.cache(_BuiltinRegistry)
