"""One verification from start to end: run both sides on each data set, compare, and explain the first failure."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from onnx2mnn.converter.io.output import check_output
from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.load import LoadedModel, load
from onnx2mnn.converter.load.graphs import all_nodes
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.verify import draws
from onnx2mnn.converter.verify.child import Child
from onnx2mnn.converter.verify.compare import Comparison, Tolerance, compare, is_exact, is_numeric
from onnx2mnn.converter.verify.diagnosis.causes import Diagnosis
from onnx2mnn.converter.verify.diagnosis.reducing import write_reproducer
from onnx2mnn.converter.verify.diagnosis.tracing import Subject, trace_values
from onnx2mnn.converter.verify.inputs.given import DataSet, write_data_set, write_npz
from onnx2mnn.converter.verify.inputs.samples import Cases
from onnx2mnn.converter.verify.policy import FULL, PROBABILITIES, grade_of, softmax_outputs, tolerance_for
from onnx2mnn.converter.verify.report import Check, Divergence, Run, Verification
from onnx2mnn.converter.verify.settings import Settings
from onnx2mnn.converter.verify.sides import Kernels, MnnSide, OnnxSide, cpu_description, start_engine
from onnx2mnn.converter.verify.weights import altered_node
from onnx2mnn.errors import CannotVerifyError, UsageError, printable
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema.file import ModelFile, read_model
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import metadata_of
from onnx2mnn.schema.naming import node_label, operator_label, weights_of

Progress = Callable[[str], None]

_REDRAWS = 12  # so many that even one random bit shows
_MANY = 4096  # so many values that two draws are enough
_NUMPY_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13}  # the element types that ONNX Runtime's Python API can carry


def verify_model(
    source: StrPath | ModelProto,
    converted: StrPath,
    settings: Settings,
    providers: Providers | None = None,
    *,
    progress: Progress = lambda _: None,
) -> Verification:
    """`providers` add operators to the bundled ONNX executor. What cannot be verified is recorded, not raised."""
    converted = as_path(converted, "the converted model")
    _check_destinations(settings)
    with ExitStack() as stack:
        model = stack.enter_context(load(source))
        opsets = {item.domain: item.version for item in model.proto.opset_import}
        kernels = providers.kernels(opsets) if providers else None
        report = Verification(model.name, printable(converted), settings.precision, cpu=cpu_description())
        try:
            mnn_engine = "reference" if settings.precision == "fp16" else settings.mnn_engine
            children = []
            for engine, asked in ("onnxruntime", settings.onnx_engine), ("mnn", mnn_engine):
                child = start_engine(engine, asked, settings.timeout)
                children.append(child and stack.enter_context(closing(child)))
            file = read_model(converted)
            _Verifier(model, file, settings, kernels, report, progress).run(*children)
            if report.ok and tolerance_for(FULL, settings) is FULL.tolerance:  # a given tolerance is about the outputs
                progress("comparing the weights")
                _check_weights(model, file, providers, report)
        except CannotVerifyError as error:
            report.obstacle = str(error)
        model.assert_unchanged()
    return report


def _check_destinations(settings: Settings) -> None:
    """Now, so that a long run does not lose its verdict at the end."""
    for path in map(Path, filter(None, [settings.save_inputs, settings.reduce])):
        check_output(path if path.suffix == ".npz" else path / "test_data_set_0" / "input_0.pb")


def _check_weights(model: LoadedModel, file: ModelFile, providers: Providers | None, report: Verification) -> None:
    metadata, registry = metadata_of(file.net), providers.registry if providers else None
    name = metadata and altered_node(model, file.net, metadata, registry, report.tolerance)
    if name:
        problem = "the file holds other weights than the model, though the outputs do not show it on these inputs"
        report.checks.append(Check(report.runs[-1].name, name, "weights", "fail", problem))
        nodes = all_nodes(model.proto.graph.node)
        operator = next((operator_label(n.domain, n.op_type) for n in nodes if node_label(n) == name), "")
        report.first_divergence = Divergence("weights", name, operator, {}, "", (name,), (), 0, 0, 0, problem, "")


class _Verifier:
    def __init__(
        self,
        model: LoadedModel,
        file: ModelFile,
        settings: Settings,
        kernels: Kernels | None,
        report: Verification,
        progress: Progress,
    ) -> None:
        self.settings, self.report, self.progress, self.kernels = settings, report, progress, kernels or {}
        self.mnn = mnn = MnnSide(file, settings.precision, settings.seed)
        options = mnn.metadata.options if mnn.metadata else None
        self.onnx = OnnxSide(model, _outputs(model, mnn), kernels)
        graph = self.onnx.proto.graph
        self.draws = draws.draws_of(graph, mnn)
        self.is_random = bool(self.draws) or draws.has_random_nodes(graph)
        self.grade = grade_of(graph, file, options, settings.precision)
        self.probabilities = softmax_outputs(graph) if mnn.is_ours else set()
        self.cases = Cases(self.onnx, mnn, settings, report.notes)
        self.present = [name for name in self.onnx.outputs if name in mnn.executor.outputs]
        report.tolerance = tolerance_for(self.grade, settings)
        if self.grade.cause and report.tolerance is self.grade.tolerance:
            report.notes.append(f"the default tolerance allows for {self.grade.cause}")

    @property
    def sources(self) -> list[Path]:
        return [*self.onnx.model.files, self.mnn.file.path, weights_of(self.mnn.file.path), *self.cases.files]

    def run(self, onnx_child: Child | None, mnn_child: Child | None) -> None:
        report, dull, failure, first = self.report, None, None, None
        self.progress("loading the models")
        self._choose_engines(onnx_child, mnn_child)
        try:
            for number, (data, outputs) in enumerate(self.cases):
                self.progress(f"running {data.name}")
                report.runs.append(Run(data.name, {name: array.shape for name, array in data.feeds.items()}))
                self._save(number, data, wanted=number == 0)
                checks, drawn = self._check(data, outputs)
                report.checks += checks
                found = set(_dull(outputs))
                dull, first = found if dull is None else dull & found, first or (data, drawn, checks)
                if failure is None and any(check.status == "fail" for check in checks):
                    failure = data, drawn, checks
                    self._save(number, data, wanted=True)
                if self.mnn.hung:
                    break
        finally:
            report.engines = {"onnx": self.onnx.engine, "mnn": self.mnn.engine}
        for name, state in sorted(dull or ()):
            report.warnings.append(f"the output {name} is {state} on these inputs, so its agreement means little")
        if chosen := failure or first:
            self._explain(*chosen)
        self._defer_to_stored()
        if self.settings.reduce is not None and not report.reproducer:
            report.notes.append("no reproducer was written")

    def _choose_engines(self, onnx_child: Child | None, mnn_child: Child | None) -> None:
        notes, net = self.report.notes, self.mnn.file.net
        kinds = {op.type for ops in (net.ops, *(graph.ops for graph in net.subgraphs)) for op in ops}
        foreign = kinds & {"Extra", "Plugin"}
        if foreign and self.mnn.is_ours and self.settings.mnn_engine != "mnn":
            cause = f"the kernel of the file's {min(foreign)} op is in your app"
            raise CannotVerifyError(f"{cause}; if the installed MNN has it too, pass --mnn-engine mnn")
        if onnx_child and (reason := self._why_not_onnxruntime(onnx_child)):
            notes.append(f"the bundled ONNX executor ran, because {reason}")
        if mnn_child and (reason := self._why_not_mnn(mnn_child)):
            notes.append(f"the bundled MNN executor ran, because {reason}")
        if self.settings.precision == "fp16":
            notes.append("half precision is simulated, by rounding the weights and the result of every op")

    def _why_not_mnn(self, child: Child) -> str:
        if any(draw.graph for draw in self.draws):
            return "the runtime cannot hand out draws from a subgraph"
        try:
            child.version()
        except CannotVerifyError as error:
            if self.settings.mnn_engine:
                raise
            return str(error)
        self.mnn.child = child
        return ""

    def _why_not_onnxruntime(self, child: Child) -> str:
        graph = self.onnx.proto.graph
        if self.is_random:
            return "ONNX Runtime cannot be given the MNN side's random draws"
        if self.kernels and any((node.domain, node.op_type) in self.kernels for node in all_nodes(graph.node)):
            return "the model has operators from a provider"
        try:
            if not {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)} <= {0, *_NUMPY_TYPES}:
                raise CannotVerifyError("ONNX Runtime cannot exchange the model's element types with NumPy")
            self.onnx.use(child)
        except CannotVerifyError as error:
            if self.settings.onnx_engine:
                raise
            return str(error)
        return ""

    def _save(self, number: int, data: DataSet, wanted: bool) -> None:
        """A folder gets every run. An .npz holds one: the first that fails, or else the first."""
        if self.settings.save_inputs is None:
            return
        path = Path(self.settings.save_inputs)
        if path.suffix != ".npz":
            write_data_set(path / f"test_data_set_{number}", data._replace(expected={}), self.sources)
        elif wanted:
            write_npz(path, data.feeds, self.sources)

    def _check(self, data: DataSet, outputs: dict[str, Any]) -> tuple[list[Check], draws.Drawn]:
        missing = [name for name in self.onnx.outputs if name not in self.present]
        checks = [Check(data.name, name, "onnx", "fail", "the MNN model has no such output") for name in missing]
        try:
            if unfed := [info.name for info in self.mnn.executor.inputs if info.name not in data.feeds]:
                raise RuntimeFault(f"the MNN model takes the input {unfed[0]}, which the ONNX model does not have")
            got, drawn = draws.run_drawing(self.mnn, data.feeds, self.present, self.draws) if self.present else ({}, [])
        except RuntimeFault as fault:
            return [*checks, Check(data.name, "MNN run", "run", "fail", str(fault))], []
        if odd := [name for name in self.present if not is_numeric(outputs[name])]:
            raise CannotVerifyError(printable(f"the ONNX output {odd[0]} is not a tensor of real numbers"))
        feeds, replay = self.cases.for_onnx(data.feeds), draws.Replay(drawn)
        by_chance = functools.cache(lambda: self._outputs_of_chance(feeds, outputs))
        want = self.onnx.run(feeds, replay) if drawn else outputs
        for name in self.present:
            check = _as_check(data.name, name, "onnx", got[name], self._compare(name, got[name], want[name]))
            unshared = self.is_random and (replay.improvised or not drawn) and not replay.misshapen
            if unshared and got[name].shape == want[name].shape and name in by_chance():
                check = check._replace(status="unverified", problem="it depends on draws that the file does not name")
            checks.append(check)
            if name in data.expected:
                checks += self._check_stored(data, name, got[name], want[name], by_chance)
        checks += draws.check_draws(data.name, drawn, replay.misshapen)
        if dependent := draws.check_independence(data.name, drawn):
            if self.mnn.is_ours or by_chance():
                checks.append(dependent)
            else:
                self._warn(f"{dependent.name}: {dependent.problem}")
        return checks, drawn

    def _check_stored(
        self, data: DataSet, name: str, got: Array, want: Array, by_chance: Callable[[], set[str]]
    ) -> Iterator[Check]:
        stored = data.expected[name]
        if not is_numeric(stored):
            raise UsageError(printable(f"{data.name}: the stored output {name} is not a tensor of real numbers"))
        if data.flat and stored.size == want.size:
            stored = stored.reshape(want.shape).astype(np.int64 if is_exact(want.dtype) else want.dtype)
        comparison, theirs = self._compare(name, got, stored), self._compare(name, want, stored)
        if (comparison.problem or theirs.problem) and self.is_random and name in by_chance():
            self._warn(f"the stored output {name} was made with other random draws, and is not compared")
            return
        if theirs.problem and not self.is_random:
            self._warn(f"{data.name}: the ONNX side itself misses the stored output {name}: {theirs.problem}")
        yield _as_check(data.name, name, "stored", got, comparison)

    def _outputs_of_chance(self, feeds: dict[str, Array], outputs: dict[str, Any]) -> set[str]:
        """The outputs that change with the draws. Noise that is scaled by zero, or a statistic of it, does not."""
        found: set[str] = set()
        for seed in range(1, _REDRAWS + 1):
            again = self.onnx.run(feeds, draws.Replay([], seed))
            found.update(name for name in self.present if self._compare(name, again[name], outputs[name]).problem)
            if all(name in found or (seed > 1 and again[name].size > _MANY) for name in self.present):
                break
        return found

    def tolerance_for(self, name: str, dtype: np.dtype[Any]) -> Tolerance:
        tolerance = tolerance_for(self.grade, self.settings, dtype)
        return PROBABILITIES if name in self.probabilities and tolerance is FULL.tolerance else tolerance

    def _compare(self, name: str, got: Array, want: Array) -> Comparison:
        return compare(got, want, self.tolerance_for(name, want.dtype))

    def _explain(self, data: DataSet, drawn: draws.Drawn, checks: Collection[Check]) -> None:
        """Fill in the first divergence and the table of nodes. Trouble in doing so leaves the verdict as it is."""
        report, failed = self.report, [check for check in checks if check.status == "fail"]
        failing = [check.name for check in failed if check.against != "draws" and check.name in self.present]
        crashed = any(check.against == "run" for check in failed)
        if self.mnn.hung or any(info.name not in data.feeds for info in self.mnn.executor.inputs):
            return
        subject = Subject(self.onnx, self.mnn, data.feeds, drawn)
        try:
            if self.settings.precision == "fp16" and not crashed:
                report.losses = self.mnn.losses(data.feeds, self.present)
            if not (failing or crashed or self.settings.all_nodes):
                return
            trace = trace_values(subject, self.tolerance_for, self.progress)
            report.nodes = trace.rows
            diagnosis = Diagnosis(trace, self.mnn, failing, self.grade.rounding)
            found = diagnosis.divergence(data.name, report.losses, subject.found_among)
            if found and found.kind == "elusive" and all(check.against == "stored" for check in failed):
                return  # the two models agree, and a warning already says that the stored outputs are the odd ones out
            report.first_divergence = found
            if not failed and (row := diagnosis.hidden_fault()):
                self._warn(f"{row.node} is off by {row.own_error:.1e}, which the outputs do not show on these inputs")
            if found and self.settings.reduce is not None:
                folder = Path(self.settings.reduce)
                write_reproducer(folder, subject, found.value, trace.shared, self.sources)
                report.reproducer = str(folder)
        except CannotVerifyError as error:
            self._warn(f"the values inside the model could not be examined: {error}")

    def _defer_to_stored(self) -> None:
        """Where only rounding parts the two sides, neither is the truth. Stored outputs, if given, then decide."""
        report, found = self.report, self.report.first_divergence
        if found is None or found.kind != "drift":
            return
        matched = {c.name for c in report.checks if (c.run, c.against, c.status) == (found.run, "stored", "pass")}
        failed = [check for check in report.checks if check.status == "fail"]
        if failed and all((c.run, c.against) == (found.run, "onnx") and c.name in matched for c in failed):
            report.checks = [check for check in report.checks if check not in failed]
            report.first_divergence = None
            for check in failed:
                cause = f"rounding alone parts it from the ONNX side: {check.problem}"
                self._warn(f"{check.run}: {check.name} matches the stored output, though {cause}")

    def _warn(self, text: str) -> None:
        if text not in self.report.warnings:
            self.report.warnings.append(text)


def _outputs(model: LoadedModel, mnn: MnnSide) -> list[str]:
    """The outputs that the file must have: the model's, or those that the conversion was told to keep."""
    graph = model.proto.graph
    if mnn.metadata and mnn.metadata.options.get("outputs"):
        known = {name for node in graph.node for name in node.output}
        known.update(item.name for items in (graph.input, graph.initializer) for item in items)
        if (kept := [port.name for port in mnn.metadata.outputs]) and known.issuperset(kept):
            return kept
    return list(dict.fromkeys(info.name for info in graph.output))


def _as_check(run: str, name: str, against: Any, got: Array, c: Comparison) -> Check:
    status: Any = "fail" if c.problem else "pass"
    return Check(run, name, against, status, c.problem, got.shape, c.max_abs, c.max_rel, c.cosine, c.rel_l2)


def _dull(outputs: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, array in outputs.items():
        if is_numeric(array):
            if not array.size:
                yield name, "empty"
            elif (array != array).all():
                yield name, "all NaN"
            elif array.size > 1 and (array == array.flat[0]).all():
                yield name, "constant"
