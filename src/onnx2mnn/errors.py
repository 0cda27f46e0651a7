"""The errors that callers see. Each knows the exit status that the command line gives for it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

Reason = Literal["unknown-operator", "opset", "input-type", "attribute", "not-constant", "shape", "limit", "invalid"]


def printable(text: object) -> str:
    """Spell out control characters, so that a name from a model cannot drive a terminal or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode("ascii") for c in str(text))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among `known`."""
    import difflib

    close = difflib.get_close_matches(name, sorted(known), 1)
    return f"; did you mean '{close[0]}'?" if close else ""


class Onnx2MnnError(Exception):
    """Base of every error that onnx2mnn raises on purpose."""

    exit_status = 1


class BadFileError(Onnx2MnnError):
    """An input is damaged, is of another format, or is past a limit."""


class OutputError(Onnx2MnnError):
    """The output could not be written. An earlier output is left whole."""


class UsageError(Onnx2MnnError):
    """The arguments make no sense, alone or for this model."""

    exit_status = 2


class ProviderError(UsageError):
    """A provider does not load, clashes with another, or has raised. Its own exception is the `__cause__`."""


class CannotVerifyError(Onnx2MnnError):
    """A model could not be run, so nothing is known about its values."""

    exit_status = 3


class RunError(Onnx2MnnError):
    """The runtime has failed a call of an `InferenceSession`, or the file has marked its outputs as not valid."""


class InternalError(Onnx2MnnError):
    """A bug in onnx2mnn. The original exception is its `__cause__`."""


class Problem(NamedTuple):
    """One reason why a model does not convert. `node` and `operator` are empty if no node is at fault."""

    reason: Reason
    cause: str
    remedy: str
    node: str = ""
    operator: str = ""
    opset: int | None = None


class RefusedError(Onnx2MnnError):
    """The model cannot be converted exactly. `problems` has every reason."""

    def __init__(self, model: str, problems: Iterable[Problem]) -> None:
        self.model, self.problems = model, tuple(problems)
        super().__init__(model, self.problems)

    def __str__(self) -> str:
        groups: dict[Problem, list[str]] = {}
        for problem in self.problems:
            groups.setdefault(problem._replace(node=""), []).append(problem.node)
        count = "1 problem keeps" if len(groups) == 1 else f"{len(groups)} problems keep"
        lines = [f"{count} {self.model} from converting"]
        for problem, nodes in groups.items():
            lines += [f"  {_place(problem, nodes)}{problem.cause}", f"    {problem.remedy}"]
        return "\n".join(map(printable, lines))


def describe(error: Exception) -> str:
    """What to tell the user about any exception."""
    if isinstance(error, Onnx2MnnError) and not isinstance(error, InternalError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; close other programs, or use a machine with more"
    if isinstance(error, OSError) and error.strerror:
        return printable(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    what = str(error) if isinstance(error, InternalError) else f"{type(error).__name__}: {error}"
    return printable(f"this is a bug in onnx2mnn: {what}; run again with --debug for the traceback")


def _place(problem: Problem, nodes: list[str]) -> str:
    if not problem.operator:
        return ""
    opset = "" if problem.opset is None else f" (opset {problem.opset})"
    which = "node" if len(nodes) == 1 else f"{len(nodes)} nodes, first"
    return f"{problem.operator}{opset}, {which} {nodes[0]}: "
