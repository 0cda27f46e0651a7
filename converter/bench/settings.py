"""The options of a benchmark, and their checks."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from onnx2mnn.converter.io.paths import StrPath
from onnx2mnn.converter.verify.settings import FOR_SAMPLES, Ranges, SampleOptions, Settings, settings_from
from onnx2mnn.option import Option, Shapes, checked

SHARED = (*FOR_SAMPLES, "input_shapes", "input_ranges", "seed", "timeout", "mnn_python")
"""The options of `verify` that mean the same here."""

_THREADS = "an integer from 1 to 1024", lambda n: type(n) is int and 1 <= n <= 1024
_SECONDS = "a number from 0 to 3600", lambda x: 0 <= x <= 3600


class Timing(NamedTuple):
    """The options that only `bench` has."""

    threads: Annotated[int, Option("The threads of each engine. By default 1.", "N", _THREADS, reach="command")] = 1
    seconds: Annotated[
        float, Option("How long to call each model for. By default 2.", "SECONDS", _SECONDS, reach="command")
    ] = 2
    precision: Annotated[Literal["fp32", "fp16"], Option("fp16 is a phone's arithmetic, and needs such a CPU.")] = (
        "fp32"
    )


class BenchOptions(SampleOptions, total=False):
    """The keywords of `bench`, for type checkers."""

    threads: int
    seconds: float
    precision: Literal["fp32", "fp16"]
    input_shapes: Shapes | None
    input_ranges: Ranges | None
    seed: int
    timeout: float
    mnn_python: str | Sequence[StrPath] | None


def bench_settings(given: Mapping[str, Any]) -> tuple[Timing, Settings]:
    timing = Timing(**checked(Timing, {name: value for name, value in given.items() if name not in SHARED}))
    return timing, settings_from({name: value for name, value in given.items() if name in SHARED})
