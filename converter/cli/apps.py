"""Holds what the commands that run an app share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.errors import printable

if TYPE_CHECKING:
    from onnx2mnn.converter.apps.launching import AppRun

app_command: Callable[[Any], Any] = click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")


def finish_app(run: AppRun) -> int:
    """Show what went wrong on our side, and return the app's status. It is 1 if only our side has failed."""
    from onnx2mnn.converter.apps.launching import NO_SESSIONS

    problems = run.problems or ([] if run.events else [NO_SESSIONS])
    for problem in problems:
        echo(printable(f"error: {problem}"), err=True)
    return run.status or int(bool(problems))
