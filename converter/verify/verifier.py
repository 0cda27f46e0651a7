"""One verification from start to end: run both models on each sample, measure, judge, and explain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Unpack

from onnx2mnn.converter.io.output import check_output
from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.load import load
from onnx2mnn.converter.pipeline import Source
from onnx2mnn.converter.providers.loading import Provider, Providers
from onnx2mnn.converter.verify.diagnosis.explaining import explain
from onnx2mnn.converter.verify.inputs.given import Sample, write_data_set, write_npz
from onnx2mnn.converter.verify.measuring import measure, uninformative
from onnx2mnn.converter.verify.policy import FULL, tolerance_for
from onnx2mnn.converter.verify.report import Run, Verification
from onnx2mnn.converter.verify.runners.real import RealEngine, start_engine
from onnx2mnn.converter.verify.running import ModelPair
from onnx2mnn.converter.verify.settings import Settings, VerifyOptions, settings_from
from onnx2mnn.converter.verify.sides import cpu_description
from onnx2mnn.converter.verify.weights import check_weights
from onnx2mnn.errors import CannotVerifyError, printable
from onnx2mnn.schema.file import read_model

Progress = Callable[[str], None]


def verify_model(
    source: Source,
    converted: StrPath,
    settings: Settings,
    providers: Providers | None = None,
    *,
    progress: Progress = lambda _: None,
) -> Verification:
    """Verify the file `converted` against its ONNX `source`. What cannot be verified is recorded, not raised."""
    converted = as_path(converted, "the converted model")
    _check_destinations(settings)
    with ExitStack() as stack:
        model = stack.enter_context(load(source))
        opsets = {item.domain: item.version for item in model.proto.opset_import}
        kernels = providers.kernels(opsets) if providers else None
        report = Verification(model.name, printable(converted), settings.precision, cpu=cpu_description())
        try:
            engines, mnn_engine = [], "reference" if settings.precision == "fp16" else settings.mnn_engine
            for engine, asked in ("onnxruntime", settings.onnx_engine), ("mnn", mnn_engine):
                runner = start_engine(engine, asked, settings.timeout)
                engines.append(runner and stack.enter_context(closing(runner)))
            file = read_model(converted)
            _verify(ModelPair(model, file, settings, kernels, report), engines, progress)
            if report.ok and tolerance_for(FULL, settings) is FULL.tolerance:  # a given tolerance is about the outputs
                progress("comparing the weights")
                check_weights(model, file, providers, report)
        except CannotVerifyError as error:
            report.obstacle = str(error)
        model.assert_unchanged()
    report.warnings = list(dict.fromkeys(report.warnings))
    return report


def _check_destinations(settings: Settings) -> None:
    """Refuse an output that cannot be written now, so that a long run does not lose its verdict at the end."""
    for path in map(Path, filter(None, [settings.save_inputs, settings.reduce])):
        check_output(path if path.suffix == ".npz" else path / "test_data_set_0" / "input_0.pb")


def _verify(pair: ModelPair, engines: list[RealEngine | None], progress: Progress) -> None:
    report, settings, useless, failure, first = pair.report, pair.settings, None, None, None
    report.tolerance = tolerance_for(pair.accuracy, settings)
    if pair.accuracy.cause and report.tolerance is pair.accuracy.tolerance:
        report.notes.append(f"the default tolerance allows for {pair.accuracy.cause}")
    progress("loading the models")
    pair.choose_engines(*engines)
    try:
        for number, (data, outputs) in enumerate(pair.samples):
            progress(f"running {data.name}")
            report.runs.append(Run(data.name, {name: array.shape for name, array in data.feeds.items()}))
            _save(pair, number, data, wanted=number == 0)
            checks, drawn = measure(pair, data, outputs)
            report.checks += checks
            found = set(uninformative(outputs))
            useless, first = found if useless is None else useless & found, first or (data, drawn, checks)
            if failure is None and any(check.status == "fail" for check in checks):
                failure = data, drawn, checks
                _save(pair, number, data, wanted=True)
            if pair.mnn.hung:
                break
    finally:
        report.engines = {"onnx": pair.onnx.runner.engine, "mnn": pair.mnn.runner.engine}
    for name, state in sorted(useless or ()):
        report.warnings.append(f"the output {name} is {state} on these inputs, so its agreement means little")
    if chosen := failure or first:
        explain(pair, *chosen, progress)
    _defer_to_stored(report)
    if settings.reduce is not None and not report.reproducer:
        report.notes.append("no reproducer was written")


def _save(pair: ModelPair, number: int, data: Sample, wanted: bool) -> None:
    """Keep the inputs for `save_inputs`. A folder gets every run, and an .npz the last that is `wanted`."""
    if pair.settings.save_inputs is None:
        return
    path = Path(pair.settings.save_inputs)
    if path.suffix != ".npz":
        write_data_set(path / f"test_data_set_{number}", data._replace(expected={}), pair.sources)
    elif wanted:
        write_npz(path, data.feeds, pair.sources)


def _defer_to_stored(report: Verification) -> None:
    """Let stored outputs decide where only rounding parts the two sides, since neither is then the truth."""
    found = report.first_divergence
    if found is None or found.kind != "drift":
        return
    matched = {c.name for c in report.checks if (c.run, c.against, c.status) == (found.run, "stored", "pass")}
    failed = [check for check in report.checks if check.status == "fail"]
    if failed and all((c.run, c.against) == (found.run, "onnx") and c.name in matched for c in failed):
        report.checks = [check for check in report.checks if check not in failed]
        report.first_divergence = None
        for check in failed:
            cause = f"rounding alone parts it from the ONNX side: {check.problem}"
            report.warnings.append(f"{check.run}: {check.name} matches the stored output, though {cause}")


def verify(
    model: Source, converted: StrPath, *, providers: Sequence[Provider] = (), **options: Unpack[VerifyOptions]
) -> Verification:
    """Run `model`, a path or an `onnx.ModelProto`, and the .mnn file `converted` on the same inputs, and compare.

    Look at the result's `ok`: outputs that differ raise nothing, and nor does a model that cannot be run. A damaged
    file raises `BadFileError`, and options or inputs that do not fit raise `UsageError`.
    """
    return verify_model(model, converted, settings_from(options), Providers(providers))
