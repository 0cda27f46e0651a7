"""Runs the command line. A command imports onnx and numpy only when it runs, so that `--help` is instant."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn, cast

import click

from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.errors import InternalError, Onnx2MnnError, OutputError, describe, did_you_mean, printable
from onnx2mnn.version import VERSION

_COMMANDS = ("convert", "verify", "check", "batch", "record", "run", "bench", "inspect", "ops", "to-onnx", "llm")
"""Each is the function of its name in the module of its name."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            hint = did_you_mean(cmd_name, _COMMANDS) or f"; the commands are {', '.join(_COMMANDS)}"
            raise click.UsageError(f"there is no command '{cmd_name}'{hint}", ctx)
        name = cmd_name.replace("-", "_")
        return cast(click.Command, getattr(importlib.import_module(f"{__name__}.{name}"), name))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="onnx2mnn", message="%(prog)s %(version)s")
def cli() -> None:
    """Convert ONNX models to MNN, and verify that they give the same values.

    Exit statuses: 0 done, 1 model refused or outputs differ, 2 wrong usage, 3 could not verify or time a model.
    With --debug, anywhere before a --, an error comes with its traceback.

    \b
    Example:
      onnx2mnn convert model.onnx --verify
      onnx2mnn -f ONNX --modelFile model.onnx --MNNModel model.mnn   (MNNConvert's flags: -f ONNX --help)
    """
    # Idle BLAS threads spin, which on a busy machine costs the bundled executors far more than they gain.
    if click.get_current_context().invoked_subcommand not in ("record", "run"):  # an app keeps its environment
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


class _Terminated(KeyboardInterrupt):
    """Stands for SIGTERM, and is raised so that temporary files are removed on the way out."""


def run_program() -> NoReturn:
    """Run the process's command line, and end the process."""
    _tune_garbage_collector()
    _open_closed_streams()
    sys.setswitchinterval(0.0002)  # the threads that read and write files would wait 5 ms for each chunk
    status = 1

    def leave() -> None:
        for stream in sys.stdout, sys.stderr:
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    if sys.argv[1:2] == ["convert"]:  # taking the modules apart would be a twentieth of its time
        atexit.register(leave)  # the handlers that are registered later run before it
    status = main()
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. No error leaves as a traceback unless `--debug` asks for it."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    own = words.index("--") if "--" in words else len(words)  # the rest may be an app's command
    debug = "--debug" in words[:own]
    try:
        with _raise_on_sigterm():
            status = _run([*(word for word in words[:own] if word != "--debug"), *words[own:]], debug)
        return status if isinstance(status, int) else 0
    except click.exceptions.NoArgsIsHelpError as error:
        echo(error.format_message(), err=True)
        return error.exit_code
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "onnx2mnn"
        return _fail(f"{printable(error.format_message())}\n  see '{where} --help'", error.exit_code)
    except (click.Abort, KeyboardInterrupt) as error:
        terminated = isinstance(error.__cause__ or error, _Terminated)
        return _fail("interrupted", 128 + (signal.SIGTERM if terminated else signal.SIGINT))
    except Exception as error:
        if debug:
            raise
        return _fail(describe(error), _choose_exit_status(error, words))


def _tune_garbage_collector() -> None:
    """Keep the garbage collector from scanning the imports and the graph, which is a quarter of a conversion's time."""
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)


def _open_closed_streams() -> None:
    """Give the null device to a standard stream that was closed, or the next file that we open would take its place."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)


def _run(words: list[str], debug: bool) -> object:
    """Dispatch a command line. One that starts with a flag, and not with a command, was written for MNNConvert."""
    if words and words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"):
        from onnx2mnn.converter.cli.mnnconvert import mnnconvert

        return mnnconvert(words)
    return cli.main(words, "onnx2mnn", standalone_mode=False, obj=debug)


def _choose_exit_status(error: Exception, words: Sequence[str]) -> int:
    """Return the exit status for an error.

    A verification that breaks down must not read as one that found a difference.
    """
    if isinstance(error, Onnx2MnnError) and not isinstance(error, InternalError | OutputError):
        return error.exit_status
    return 3 if "verify" in words[:1] else 1


def _fail(message: str, status: int) -> int:
    echo(f"error: {message}", err=True)
    return status


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    def terminate(*_: object) -> NoReturn:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
