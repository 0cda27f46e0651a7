"""Runs one benchmark: loads each file, calls them in turn, and finds where the time goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Unpack

from onnx2mnn.converter.bench.contenders import Contender, MnnContender, OnnxContender
from onnx2mnn.converter.bench.feeding import propose_samples
from onnx2mnn.converter.bench.report import Benchmark
from onnx2mnn.converter.bench.settings import BenchOptions, BenchSettings, parse_bench_settings
from onnx2mnn.converter.io.child import ChildFailure
from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.load.kinds import is_mnn
from onnx2mnn.errors import CannotVerifyError, printable
from onnx2mnn.schema.sniff import require_file

Progress = Callable[[str], None]

_TURN_SECONDS = 0.1
"""How long one model is called before the next has its turn, so that a change in the machine's load meets them all."""
_FEWEST_CALLS = 5


def bench(model: StrPath, *others: StrPath, **options: Unpack[BenchOptions]) -> Benchmark:
    """Time `model` on the real runtime, and find the time of each ONNX node. An .onnx file runs on ONNX Runtime.

    The `others` are called in turn with it, on the same inputs. Raises `CannotVerifyError` if an engine is not
    installed, or fails on a model.
    """
    return bench_models([model, *others], parse_bench_settings(options))


def bench_models(models: Sequence[StrPath], settings: BenchSettings, progress: Progress = lambda _: None) -> Benchmark:
    paths = [as_path(model, "the model") for model in models]
    for path in paths:
        require_file(path)
    with ExitStack() as stack:
        contenders = [(MnnContender if is_mnn(path) else OnnxContender)(path, settings, stack) for path in paths]
        _start(contenders, settings, progress)
        _take_turns(contenders, settings.seconds, progress)
        results = []
        for contender in contenders:
            progress(f"timing the nodes of {contender.path}")
            with _blame_failures_on(contender):
                results.append(contender.make_result(contenders[0]))
            contender.explain(results[-1])
    results[0].others = results[1:]
    return results[0]


def _start(contenders: Sequence[Contender], settings: BenchSettings, progress: Progress) -> None:
    """Load every model and call it once, on the first sample that all of them take."""
    for contender in contenders:
        progress(f"starting {contender.runner.engine.name}")  # and wait for it, so that it slows no other's loading
    failures = []
    for sample in propose_samples(contenders, settings):
        try:
            for contender in contenders:
                progress(f"loading {contender.path}")
                contender.start(sample)
            return
        except ChildFailure as failure:
            failures.append(f"{contender.path} does not run: {failure}")
            if failure.hung:
                break
            for started in contenders:
                started.runner.reset()
    advice = "; give real inputs with --inputs, or their sizes with --input-shape" * (settings.samples.inputs is None)
    raise CannotVerifyError(printable(failures[0] + advice))


def _take_turns(contenders: Sequence[Contender], seconds: float, progress: Progress) -> None:
    """Call the models in turn, back and forth, until each has run for `seconds`."""
    order = list(contenders)
    while any(len(each.seconds) < _FEWEST_CALLS or each.busy < seconds for each in order):
        progress(f"timing: {min(each.busy for each in order):.1f} of {seconds:g} s")
        turn = max(min(_TURN_SECONDS, seconds), *(each.seconds[-1] if each.seconds else 0 for each in order))
        for contender in order:
            with _blame_failures_on(contender):
                contender.call_for(turn)
        order.reverse()


@contextmanager
def _blame_failures_on(contender: Contender) -> Iterator[None]:
    try:
        yield
    except ChildFailure as failure:
        raise CannotVerifyError(printable(f"{contender.path} ran once, and then failed: {failure}")) from None
