"""How an option is declared: as a field of a NamedTuple, with an `Option` in its annotation.

The field's name is the keyword, the manifest's key and, with dashes, the flag. Its type gives the flag's form and the
check of its values. This module is not public.
"""

import math
import operator
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, Union, cast, get_args, get_origin

from onnx2mnn import limits
from onnx2mnn.errors import UsageError, did_you_mean, printable

T = TypeVar("T")
Shapes: TypeAlias = Mapping[str, Sequence[int]]


class Option(NamedTuple):
    """What a field's name, type and default do not say."""

    help: str
    metavar: str | None = None
    must_be: tuple[str, Callable[[Any], object]] | None = None
    """The values that it takes, in words and as a test. By default, any of its type."""
    normalise: Callable[[Any], Any] | None = None
    """Gives equal requests one form, so that they give equal files and cache keys. It may raise `UsageError`."""
    flag: str | None = None
    """The flag, if the name does not give it."""
    reach: Literal["everywhere", "manifest", "command"] = "everywhere"
    """Only "everywhere" gives a variable, and a flag in other commands. "command" also gives no key in a manifest."""
    repeated: bool = False
    """Whether the flag may be given several times. Its value is then a list."""
    type: Any = None
    """`fields_of` fills this in from the annotation. It leaves out None, and any union with a path is `os.PathLike`."""
    default: Any = None
    """`fields_of` fills this in too."""


@cache
def fields_of(declaration: Any) -> dict[str, Option]:
    """The options that a NamedTuple declares, with those of any field that is itself such a NamedTuple.

    Its module must not postpone annotations.
    """
    fields: dict[str, Option] = {}
    for name, annotation in declaration.__annotations__.items():
        fields |= fields_of(annotation) if _is_group(annotation) else {}
        for option in getattr(annotation, "__metadata__", ()):
            hint = annotation.__origin__
            types = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
            kind = os.PathLike if os.PathLike[str] in types else next(t for t in types if t is not NoneType)
            fields[name] = option._replace(type=kind, default=declaration._field_defaults[name])
    return fields


def parse_options(declaration: type[T], given: Mapping[str, Any]) -> T:
    """Build `declaration` from keywords, each of which is checked and normalised."""
    fields, values = fields_of(cast(Hashable, declaration)), {}
    if unknown := [name for name in given if name not in fields]:
        raise UsageError(printable(f"there is no option '{unknown[0]}'{did_you_mean(unknown[0], fields)}"))
    for name, option in fields.items():
        value = given.get(name, option.default)
        if value is not None or option.default is not None:
            value = _finite(value) if option.type is float else value
            words, holds = option.must_be or _values_of(option.type)
            need(holds(value), f"{name} must be {words}")
        values[name] = option.normalise(value) if option.normalise else value
    return from_keywords(declaration, values)


def from_keywords(declaration: type[T], keywords: Mapping[str, Any]) -> T:
    """Build `declaration` from those of the keywords that it has, without checking them."""
    kinds = declaration.__annotations__
    groups = {name: from_keywords(kind, keywords) for name, kind in kinds.items() if _is_group(kind)}
    return declaration(**{name: keywords[name] for name in kinds if name in keywords} | groups)


def to_keywords(options: Any) -> dict[str, Any]:
    """The reverse of `from_keywords`."""
    keywords: dict[str, Any] = {}
    for name, value in options._asdict().items():
        keywords |= to_keywords(value) if _is_group(type(value)) else {name: value}
    return keywords


def _is_group(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "_field_defaults")


def _values_of(kind: Any) -> tuple[str, Callable[[Any], object]]:
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind))), lambda value: value in get_args(kind)
    return {
        bool: ("true or false", lambda value: isinstance(value, bool)),
        int: ("an integer", lambda value: type(value) is int),
        float: ("a number, 0 or more", lambda value: value >= 0),
        str: ("text", lambda value: isinstance(value, str)),
    }.get(kind, ("", lambda value: True))


def _finite(value: Any) -> float:
    """A plain float, or NaN for anything that is not a finite number."""
    with suppress(OverflowError):
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
    return math.nan


def shapes_from(shapes: Any) -> dict[str, list[int]] | None:
    """Shapes by input name. A size of -1 leaves that axis as the model has it."""
    try:
        sizes = {str(name): [operator.index(size) for size in shape] for name, shape in dict(shapes or {}).items()}
    except (TypeError, ValueError):
        raise UsageError("input_shapes must map input names to lists of integers") from None
    for name, shape in sizes.items():
        fits = all(-1 <= size <= limits.MAX_ELEMENTS for size in shape)
        need(fits, f"that is not a shape for input '{name}': a size is from 0 to {limits.MAX_ELEMENTS}, or -1")
    return dict(sorted(sizes.items())) or None


def need(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(printable(message))
