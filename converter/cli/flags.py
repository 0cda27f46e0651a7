"""Makes the flags of the declared options, and others that several commands share."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from click.core import ParameterSource

from onnx2mnn.converter.accuracy.limits import Limits
from onnx2mnn.converter.io.paths import as_output_file
from onnx2mnn.converter.samples.settings import FOR_SAMPLES, InputRanges
from onnx2mnn.converter.verify.settings import Settings, check_settings
from onnx2mnn.errors import UsageError
from onnx2mnn.option import Option, Shapes, fields_of
from onnx2mnn.transforms.options import Options

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)  # our readers and writers say what is wrong with a file
COMPARING = [name for name, option in fields_of(Settings).items() if option.reach == "everywhere"]


def parse_output_file(_context: object, flag: click.Parameter, text: str | None) -> Path | None:
    return None if text is None else as_output_file(text, flag.opts[-1])


def flag(*names: str, **settings: Any) -> Callable[[F], F]:
    """Declare a `click.option` that also reads the environment variable ONNX2MNN_<FLAG>."""
    long = next(name for name in names if name.startswith("--")).partition("/")[0]
    return click.option(*names, envvar="ONNX2MNN_" + long[2:].upper().replace("-", "_"), **settings)


def stack_decorators(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Return one decorator that applies `decorators` as if they were stacked in this order."""
    return lambda command: reduce(lambda inner, decorator: decorator(inner), reversed(decorators), command)


def _parse_shape(text: str) -> list[int]:
    return [int(size) for size in text.replace("x", ",").split(",")] if text else []


def _parse_range(text: str) -> tuple[float, float]:
    low, comma, high = text.partition(",")
    return float(low), float(high if comma else low)


_BY_INPUT: dict[object, tuple[str, str, Callable[[str], object]]] = {
    Shapes: ("NAME=D1,D2,...", "NAME=1,3,224,224", _parse_shape),
    InputRanges: ("NAME=LOW,HIGH", "NAME=LOW,HIGH or NAME=VALUE", _parse_range),
}
"""For each type that maps inputs to values: the flag's metavar, its form in a message, and the parser of a value."""


def _parse_by_input(
    form: str, parse: Callable[[str], object], _context: object, _flag: object, texts: Sequence[str]
) -> dict[str, object] | None:
    values: dict[str, object] = {}
    for text in texts:
        name, _, value = text.rpartition("=")
        if name in values:
            raise click.BadParameter(f"{name!r} is given twice")
        try:
            values[name] = parse(value)
        except ValueError:
            name = ""
        if not name:
            raise click.BadParameter(f"{text!r} is not of the form {form}")
    return values or None


def _parse_limits(_context: object, _flag: object, texts: Sequence[str]) -> dict[str, dict[str, float]] | None:
    limits: dict[str, dict[str, float]] = {}
    for text in texts:
        output, _, limit = text.rpartition(":")
        metric, _, value = limit.lower().partition("=")
        try:
            limits.setdefault(output or "*", {})[metric.replace("-", "_")] = float(value)
        except ValueError:
            raise click.BadParameter(f"{text!r} is not of the form top1=0.99 or OUTPUT:top1=0.99") from None
    return limits or None


def _parse_names(_context: object, _flag: object, texts: Sequence[str]) -> list[str] | None:
    return [name for text in texts for name in text.split(",")] or None


def _parse_numbers(kind: type, _context: object, _flag: object, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [kind(word) for word in re.split(r"\s*[,xX]\s*|\s+", text.strip("[]() "))]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers with commas between them") from None


def _make_flag(name: str, option: Option) -> Callable[[Any], Any]:
    kind, form = option.type, dict[str, Any](help=option.help, metavar=option.metavar)
    if kind in _BY_INPUT:
        metavar, example, parse = _BY_INPUT[kind]
        form = {"help": f"{option.help} Repeat it for each input.", "metavar": metavar}
        form |= {"multiple": True, "callback": partial(_parse_by_input, example, parse)}
    elif kind in (Mapping[str, str], Mapping[str, Any]):
        form |= {"multiple": True, "callback": partial(_parse_by_input, option.metavar or "", str)}
    elif kind == Limits:
        form |= {"metavar": "[OUTPUT:]METRIC=VALUE", "multiple": True, "callback": _parse_limits}
    elif kind == Sequence[str]:
        form |= {"multiple": True, "callback": _parse_names}
    elif kind in (Sequence[int], Sequence[float]):
        form |= {"callback": partial(_parse_numbers, *get_args(kind))}
    elif option.repeated:
        form |= {"type": PATH, "multiple": True, "callback": lambda _context, _flag, paths: list(paths) or None}
    elif get_origin(kind) is Literal:
        form |= {"type": click.Choice(get_args(kind)), "default": option.default}
    else:
        form |= {"type": PATH if kind is os.PathLike else kind, "default": option.default, "is_flag": kind is bool}
    declare = flag if option.reach == "everywhere" else click.option
    return declare("--" + (option.flag or name.replace("_", "-")), name, **form)


def make_flags(declaration: Any, names: Iterable[str] | None = None) -> Callable[[F], F]:
    """Return a decorator that adds a flag for each option of `declaration`, or for those among `names`."""
    fields = fields_of(declaration)
    return stack_decorators(*(_make_flag(name, fields[name]) for name in names or fields))


provider_flag: Callable[[Any], Any] = flag(
    "--provider",
    "providers",
    multiple=True,
    type=click.Path(),  # so that the variable is split as PATH is
    metavar="MODULE_OR_FILE",
    help="Add the operators of this provider. Repeat it for each.",
)

conversion_flags: Callable[[Any], Any] = stack_decorators(make_flags(Options), provider_flag)
sample_flags: Callable[[Any], Any] = make_flags(Settings, FOR_SAMPLES)
verify_flags: Callable[[Any], Any] = stack_decorators(
    flag("--verify/--no-verify", help="Then run both models, and compare them."),
    make_flags(Settings, COMPARING),
)


def take_verification(options: dict[str, Any]) -> dict[str, Any] | None:
    """Take the values of `verify_flags` out of `options`, and check them before anything is written."""
    taken = {name: options.pop(name) for name in COMPARING}
    if options.pop("verify"):
        check_settings(taken)
        return taken
    for name in taken:
        if click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE:
            raise UsageError(f"--{fields_of(Settings)[name].flag or name.replace('_', '-')} needs --verify")
    return None
