"""Flags that several commands share. Each can also be set by the environment variable ONNX2MNN_<FLAG>."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from onnx2mnn.converter.io.paths import as_output_file
from onnx2mnn.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)  # our readers and writers say what is wrong with a file
_COMPARISON = ("seed", "rtol", "atol", "rel_l2", "onnx_engine", "mnn_engine", "precision", "timeout")


def output_file(_context: object, flag: click.Parameter, text: str | None) -> Path | None:
    return None if text is None else as_output_file(text, flag.opts[-1])


def flag(*names: str, **settings: Any) -> Callable[[F], F]:
    """`click.option`, with its environment variable."""
    long = next(name for name in names if name.startswith("--")).partition("/")[0]
    return click.option(*names, envvar="ONNX2MNN_" + long[2:].upper().replace("-", "_"), **settings)


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def parse_shapes(_context: object, _flag: object, texts: Sequence[str]) -> dict[str, list[int]] | None:
    shapes: dict[str, list[int]] = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        if name in shapes:
            raise click.BadParameter(f"the input {name!r} is given twice")
        try:
            shapes[name] = [int(size) for size in sizes.replace("x", ",").split(",")] if sizes else []
        except ValueError:
            name = ""
        if not name:
            raise click.BadParameter(f"{text!r} is not of the form NAME=1,3,224,224")
    return shapes or None


def _parse_names(_context: object, _flag: object, texts: Sequence[str]) -> list[str] | None:
    return [name for text in texts for name in text.split(",")] or None


provider_flag: Callable[[Any], Any] = flag(
    "--provider",
    "providers",
    multiple=True,
    type=click.Path(),  # so that the variable is split as PATH is
    metavar="MODULE_OR_FILE",
    help="Add the operators of this provider. Repeat it for each.",
)

conversion_flags: Callable[[Any], Any] = together(
    flag(
        "--input-shape",
        "input_shapes",
        multiple=True,
        metavar="NAME=D1,D2,...",
        callback=parse_shapes,
        help="Fix an input's dynamic dimensions, and fold what follows. Repeat it for each input.",
    ),
    flag(
        "--outputs",
        multiple=True,
        metavar="A,B",
        callback=_parse_names,
        help="Keep only these outputs or intermediate values.",
    ),
    flag(
        "--random",
        type=click.Choice(["native", "seed-input"]),
        default="native",
        help="Random ops repeat their draws on every call (native, the default), or draw from a new input 'seed'.",
    ),
    flag("--fast-math", is_flag=True, help="Allow the runtime's coarser GELU, which is off by up to 5e-4."),
    flag("--fp16", is_flag=True, help="Store weights in half precision."),
    flag("--weight-bits", type=int, metavar="8|4", help="Store weights as integers of this many bits."),
    flag("--weight-block", type=int, metavar="N", help="Give every N weights their own scale, not every channel."),
    flag("--external-weights", is_flag=True, help="Put the weights in OUT.mnn.weight. Automatic past 2 GiB."),
    flag("--target-version", metavar="X.Y", help="Write a file for this older release of the runtime."),
    flag("--biz-code", metavar="TEXT", help="The label that the runtime reports as the model's bizCode."),
    provider_flag,
)

comparison_flags: Callable[[Any], Any] = together(
    flag("--seed", type=int, default=0, help="The seed of generated inputs and of random draws."),
    flag("--rtol", type=float, help="The relative tolerance. By default 1e-3, or more for fewer bits."),
    flag("--atol", type=float, help="The absolute tolerance. By default 2e-4 of an output's largest value, or more."),
    flag("--rel-l2", type=float, help="Judge each output by its relative L2 error alone, up to this limit."),
    flag(
        "--onnx-engine", type=click.Choice(["reference", "onnxruntime"]), help="By default the real one, if installed."
    ),
    flag("--mnn-engine", type=click.Choice(["reference", "mnn"]), help="By default the real one, if installed."),
    flag(
        "--precision", type=click.Choice(["fp32", "fp16"]), default="fp32", help="fp16 simulates a phone's arithmetic."
    ),
)

engine_timeout_flag: Callable[[Any], Any] = flag(
    "--timeout", type=float, default=300, metavar="SECONDS", help="How long one run on a real engine may take."
)

verify_flags: Callable[[Any], Any] = together(
    flag("--verify/--no-verify", help="Then run both models on generated inputs, and compare them."),
    comparison_flags,
    engine_timeout_flag,
)


def take_verification(options: dict[str, Any]) -> dict[str, Any] | None:
    """Take the values of `verify_flags` out of `options`, and check them before anything is written."""
    taken = {name: options.pop(name) for name in _COMPARISON}
    if options.pop("verify"):
        from onnx2mnn.converter.verify.settings import settings_from

        settings_from(taken)
        return taken
    for name in taken:
        if click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE:
            raise UsageError(f"--{name.replace('_', '-')} needs --verify")
    return None
