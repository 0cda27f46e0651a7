"""Convert a case, run it on the real runtime, and say whether it is right."""

import functools
import re
import signal
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.load import load
from onnx2mnn.errors import RefusedError
from onnx2mnn.schema.writer import to_bytes
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.pipeline import Pipeline, compile_graph, prepare_graph
from onnx2mnn.transforms.target import Target
from tests.fuzz.evaluation import Evaluator
from tests.fuzz.rounding import Noise
from tests.fuzz.tensors import Invalid
from tests.harness.child import DIED, ChildFailed
from tests.harness.gpus import run_on_gpu
from tests.harness.onnx_runtime import try_onnxruntime
from tests.harness.runtime import run_on_runtime
from tests.support import tolerances_for

RIGHT = "right", "right by the reference"
FAILURES = "wrong", "unrunnable", "refused", "crash"
OUTCOMES = {
    "right": "the runtime gives ONNX Runtime's values",
    "right by the reference": "it gives the bundled kernels' values, where ONNX Runtime has a known gap",
    "rounding": "it differs by no more than rounding can explain",
    "unjudged": "ONNX Runtime does not run the graph, or it and the bundled kernels disagree",
    "fails loudly": "a file for the target gpu fails a call with an empty float vector, as it is meant to",
    "wrong": "the runtime gives other values or shapes",
    "unrunnable": "the runtime fails, crashes or hangs",
    "refused": "the converter refuses a valid model",
    "crash": "the converter raises another error, or does not end",
}
# Where ONNX Runtime refuses a valid model in these words, the bundled kernels stand in for it.
GAPS = {
    "is till opset 28": "It reads no opset after 28.",
    "Pad reflect": "It does not reflect twice.",
    "Batchwise recurrent": "Its recurrent operators do not take layout 1.",
}
FAR_POINTS = "Its weights cancel for a point that is far outside the image."
NOISY_RUNS = 12
CONVERSION_SECONDS = 30


class Verdict(NamedTuple):
    outcome: str
    detail: str = ""
    excuse: str = ""
    """Why ONNX Runtime was not the truth."""
    backend: str = ""
    """Where a file for the target gpu has failed."""


class Trial:
    """A case with its right answers, against which several conversions can be judged."""

    def __init__(self, case, backends=()):
        """With `backends`, which are "cpu" or sets of GPU kernels, the file is for the target gpu and runs on each."""
        self.case, self.model, self.backends = case, case.model(), backends

    def convert(self, disabled=(), fired=None):
        """The bytes of the file, with the guards of the quirks `disabled` switched off. `fired` counts rewrites."""
        pipeline = Pipeline(frozenset(disabled), fired=Counter() if fired is None else fired)
        with _time_limit(), load(self.model) as model:
            program = prepare_graph(
                model, options := Options(target="gpu" if self.backends else None), pipeline=pipeline
            )
            return to_bytes(compile_graph(program, Target.from_options(options), Plan(), pipeline).net)

    def judge(self, disabled=(), converted=None):
        """The first failure on any of the backends, or else the verdict on the last."""
        convert = functools.cache(lambda: converted or self.convert(disabled))
        for backend in self.backends or ["cpu"]:
            for mode in ("rearranged", "fp32") if backend == "cpu" else ("fp32",):
                if (verdict := self._judge_on(backend, mode, convert)).outcome in FAILURES:
                    return verdict._replace(backend=backend if self.backends else "")
        return verdict

    def _judge_on(self, backend, mode, convert):
        expected, excuse = self._truth
        if expected is None:
            return Verdict("unjudged", excuse)
        try:
            path = Path(_scratch_folder().name, "model.mnn")
            path.write_bytes(convert())
            if backend == "cpu":
                results = run_on_runtime(path, self.case.calls, mode, timeout=20, quiet=True)
            else:
                results = run_on_gpu(path, self.case.calls, backend, timeout=120, quiet=True)
        except RefusedError as refused:
            return Verdict("refused", f"{refused.problems[0].operator}: {refused.problems[0].cause}", excuse)
        except ChildFailed as failure:
            if self.backends and DIED not in str(failure) and any(map(_has_empty_vector, self.case.calls)):
                return Verdict("fails loudly")
            return Verdict("unrunnable", str(failure), excuse)
        except Exception as error:  # it must not end a long campaign
            return Verdict("crash", f"{type(error).__name__}: {error}", excuse)
        if _difference(results, expected):
            results = self._without_allowed_nans(results, expected)
        if not _difference(results, expected):
            return Verdict("right by the reference" if excuse else "right")
        if self._noise is None or not (detail := _difference(results, expected, self._noise)):
            return Verdict("rounding")
        if dispute := _difference(self._reference, expected, self._noise):
            return Verdict("unjudged", dispute)
        # ONNX Runtime rounds too, and its long sums drift, so the file must also be far from the bundled kernels.
        wrong = _difference(results, self._reference, self._noise)
        return Verdict("wrong", detail, excuse) if wrong else Verdict("rounding")

    def _without_allowed_nans(self, results, expected):
        """Put the expected value for each NaN in a sample in which a layer took a NaN or an infinity."""
        results = [dict(got) for got in results]
        for got, want, scope in zip(results, expected, self._scopes):
            for name, y in want.items():
                if (spoiled := scope[name].spoiled) is not None and got[name].shape == y.shape:
                    samples = spoiled.reshape(spoiled.shape + (1,) * (y.ndim - spoiled.ndim))
                    got[name] = np.where(samples & np.isnan(got[name]), y, got[name])
        return results

    @functools.cached_property
    def _truth(self):
        """The right outputs or None, and the reason if they do not come from ONNX Runtime."""
        answer = try_onnxruntime(self.model, self.case.calls)
        if isinstance(answer, str):
            excuse = next((why for sign, why in GAPS.items() if re.search(sign, answer)), "")
            return (self._reference, excuse) if excuse else (None, answer)
        samples = any(node.attributes.get("padding_mode") == "border" for node in self.case.graph.all_nodes())
        if samples and _difference(answer, self._reference):
            return self._reference, FAR_POINTS
        return answer, ""

    @functools.cached_property
    def _reference(self):
        return self._outputs(self._scopes)

    @functools.cached_property
    def _scopes(self):
        return Evaluator(self.case.types).run_case(self.case)

    def _outputs(self, scopes):
        return [{name: scope[name].data for name in self.case.graph.outputs} for scope in scopes]

    @functools.cached_property
    def _noise(self):
        """For each call and output, how far rounding moves each element. None if it even moves a shape or a branch."""
        spreads = [{name: np.zeros(y.shape) for name, y in call.items()} for call in self._reference]
        for run in range(NOISY_RUNS + 3):
            kind = {"finds_zeros": run == NOISY_RUNS + 2, "is_sharp": NOISY_RUNS <= run < NOISY_RUNS + 2}
            noise = Noise(self.case.graph, seed=run // 2, sign=(-1) ** run, **kind)
            try:
                noisy = self._outputs(Evaluator(self.case.types, noise).run_case(self.case))
            except Invalid:
                return None
            for spread, clean, moved in zip(spreads, self._reference, noisy):
                for name in clean:
                    if moved[name].shape != clean[name].shape:
                        return None
                    spread[name] = np.maximum(spread[name], _distance(moved[name], clean[name]))
        return spreads


def _has_empty_vector(call):
    return any(x.shape == (0,) and x.dtype.kind == "f" for x in call.values())


@contextmanager
def _time_limit():
    """Make a conversion that never ends a crash, since it would hide every later result."""

    def stop(*_):
        raise TimeoutError(f"the conversion took more than {CONVERSION_SECONDS} s of CPU time")

    before = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, CONVERSION_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@functools.cache
def _scratch_folder():
    return tempfile.TemporaryDirectory()


def _distance(a, b):
    """Elementwise: 0 between equal infinities and between NaNs, and infinite between one of those and anything else."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(invalid="ignore"):
        distance = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(distance), np.inf, distance))


def _difference(results, expected, noise=None):
    """The first difference beyond the tolerance of `assert_close`, plus ten times `noise`. Empty if there is none."""
    for call, (got, want) in enumerate(zip(results, expected)):
        for name, y in want.items():
            place = f"call {call}, {name}"
            if got[name].shape != y.shape or (got[name].dtype.kind == "f") != (y.dtype.kind == "f"):
                return f"{place}: {got[name].dtype}{list(got[name].shape)}, expected {y.dtype}{list(y.shape)}"
            if (got[name] == y).all():
                continue
            rtol, atol = tolerances_for(y)
            allowed = atol + rtol * np.where(np.isfinite(y), np.abs(y.astype(np.float64)), 0)
            if noise:  # a whole number that rounding moves at all may be anything
                moved = noise[call][name]
                allowed = allowed + (10 * moved if y.dtype.kind == "f" else np.where(moved > 0, np.inf, 0))
            if (wrong := _distance(got[name], y) > allowed).any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                return f"{place}: {wrong.sum()} of {y.size} differ; at {at} is {got[name][at]}, expected {y[at]}"
    return ""
