"""Declares the options of a benchmark, and checks them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from onnx2mnn.converter.runners.settings import DEFAULT_TIMEOUT, BackendOption, MnnPython, Timeout
from onnx2mnn.converter.samples.settings import RunOptions, SampleSettings, check_sample_settings
from onnx2mnn.option import Option, need, parse_options

_THREADS = "an integer from 1 to 1024", lambda n: type(n) is int and 1 <= n <= 1024
_SECONDS = "a number from 0 to 3600", lambda x: 0 <= x <= 3600
_PRECISION = Option("fp16 is a phone's arithmetic, and needs such a CPU, or a GPU.")


class BenchSettings(NamedTuple):
    """Declares the keywords of `onnx2mnn.bench`, which are also the flags of `onnx2mnn bench`."""

    threads: Annotated[int, Option("The threads of each engine. By default 1.", "N", _THREADS, reach="command")] = 1
    seconds: Annotated[
        float, Option("How long to call each model for. By default 2.", "SECONDS", _SECONDS, reach="command")
    ] = 2
    precision: Annotated[Literal["fp32", "fp16"], _PRECISION] = "fp32"
    samples: SampleSettings = SampleSettings()
    timeout: Timeout = DEFAULT_TIMEOUT
    mnn_python: MnnPython = None
    backend: BackendOption = "cpu"


class BenchOptions(RunOptions, total=False):
    """Lists the keywords of `bench`, for type checkers."""

    threads: int
    seconds: float


def parse_bench_settings(given: Mapping[str, Any]) -> BenchSettings:
    need("runs" not in given, "there is no option 'runs'")
    settings = parse_options(BenchSettings, given)
    check_sample_settings(settings.samples)
    return settings
