"""Runs one verification: runs both models on each sample, measures, judges and explains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Unpack

from onnx2mnn.converter.accuracy.criteria import FULL
from onnx2mnn.converter.interface.editing import edit_inputs
from onnx2mnn.converter.io.output import check_output
from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.load import load
from onnx2mnn.converter.load.model import ModelSource
from onnx2mnn.converter.providers.loading import Provider, Providers
from onnx2mnn.converter.runners.device import DeviceEngine
from onnx2mnn.converter.runners.real import EnginePool, RealEngine
from onnx2mnn.converter.runners.servers.machine import describe_cpu
from onnx2mnn.converter.samples.given import Sample, write_data_set, write_npz
from onnx2mnn.converter.verify.cases import ReferenceRun
from onnx2mnn.converter.verify.coverage import find_undefined_node
from onnx2mnn.converter.verify.diagnosis.excusing import excuse_misses
from onnx2mnn.converter.verify.diagnosis.explaining import explain
from onnx2mnn.converter.verify.diagnosis.tracing import PairedRun
from onnx2mnn.converter.verify.draws import Replay
from onnx2mnn.converter.verify.policy import choose_tolerance, has_user_tolerance, is_looser
from onnx2mnn.converter.verify.report import Run, Verification
from onnx2mnn.converter.verify.running import ModelPair
from onnx2mnn.converter.verify.sequences import SequenceMeter
from onnx2mnn.converter.verify.settings import Settings, VerifyOptions, check_settings
from onnx2mnn.converter.verify.totals import RunTotals
from onnx2mnn.converter.verify.weights import check_weights
from onnx2mnn.errors import CannotVerifyError, printable
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.metadata import metadata_of

Progress = Callable[[str], None]


def verify_model(
    source: ModelSource,
    converted: StrPath,
    settings: Settings,
    providers: Providers | None = None,
    *,
    progress: Progress = lambda _: None,
    pool: EnginePool | None = None,
) -> Verification:
    """Verify the file `converted` against its ONNX `source`. What cannot be verified is recorded, not raised.

    With a `pool`, the real engines come from there and stay running.
    """
    converted = as_path(converted, "the converted model")
    _check_destinations(settings)
    with ExitStack() as stack:
        model = stack.enter_context(load(source))
        opsets = {item.domain: item.version for item in model.proto.opset_import}
        kernels = providers.make_kernels(opsets) if providers else None
        report = Verification(
            model.name, printable(converted), settings.precision, cpu=describe_cpu(), strict=settings.strict
        )
        try:
            pool, engines = pool or stack.enter_context(closing(EnginePool())), list[RealEngine | None]()
            mnn_engine = settings.mnn_engine or ("reference" if settings.precision == "fp16" else None)
            for engine, asked in ("onnxruntime", settings.onnx_engine), ("mnn", mnn_engine):
                if engine == "mnn" and settings.mnn_python:
                    engines.append(stack.enter_context(closing(DeviceEngine(settings.mnn_python, settings.timeout))))
                    report.cpu = ""
                else:
                    engines.append(pool.take(engine, asked, settings.timeout))
            file = read_model(converted)
            with file.blamed():
                options = block.options if (block := metadata_of(file.net)) else {}
            edit_inputs(model, options.get("input_shapes"), options.get("image_inputs"))
            _verify(ModelPair(model, file, settings, kernels, report), engines, progress)
            if report.runs and report.status != "fail":
                progress("comparing the weights")
                tolerance = choose_tolerance(FULL, settings) if is_looser(settings, FULL.tolerance) else FULL.tolerance
                check_weights(model, file, providers, report, tolerance)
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
    report, settings, totals = pair.report, pair.settings, RunTotals(pair)
    report.tolerance = choose_tolerance(pair.accuracy, settings)
    if pair.accuracy.cause and not has_user_tolerance(settings):
        report.notes.append(f"the default tolerance allows for {pair.accuracy.cause}")
    if pair.mnn.max_error and settings.samples.inputs is not None and not settings.limits:
        report.lossy_bound = f"the file's budget of {pair.mnn.max_error:g}"
    elif pair.accuracy.agreement:
        bound = None if settings.limits else report.tolerance.rel_l2
        report.lossy_bound = f"a relative L2 error of {bound:g}" if bound else "their limits"
    if pair.criterion:
        report.notes.append(f"as the file records, an output may have a relative error of {pair.criterion.max_error}")
    if pair.mnn.max_error and settings.samples.inputs is None:
        report.unexercised.append(f"the budget of {pair.mnn.max_error:g}, which is for real samples; give --inputs")
    if given := pair.samples.given:
        report.preparation = given.preparation  # which grows as the samples are read
    progress("loading the models")
    pair.choose_engines(*engines)
    try:
        failed, meter = False, SequenceMeter(pair)
        for case in pair.samples:
            progress(f"{given.progress + ' ' if given else ''}running {case.sample.name}")
            failed |= _verify_sample(pair, case, meter, totals, failed, progress)
            if pair.mnn.hung:
                break
    finally:
        report.engines = {"onnx": pair.onnx.runner.engine, "mnn": pair.mnn.runner.engine}
    totals.finish()
    if settings.reduce is not None and not report.reproducer:
        report.notes.append("no reproducer was written")


def _verify_sample(
    pair: ModelPair, case: ReferenceRun, meter: SequenceMeter, totals: RunTotals, has_failed: bool, progress: Progress
) -> bool:
    """Measure, judge and explain one sample, and return whether it fails. None of its arrays is kept."""
    report, data, number = pair.report, case.sample, len(pair.report.runs)
    report.runs.append(Run(data.name, {name: array.shape for name, array in data.feeds.items()}))
    _save_inputs(pair, number, data, wanted=number == 0)
    measured, has_built_up = meter.measure(case)
    is_generated = pair.settings.samples.inputs is None
    suspect = number and is_generated and any(check.status == "fail" for check in measured.checks)
    if suspect and (node := find_undefined_node(pair.onnx, data.feeds, Replay(measured.drawn))):
        report.runs.pop()
        report.notes.append(f"{data.name} is left out: its generated values lead to NaN or an overflow at {node}")
        return False
    checks, run = totals.add(data, measured), PairedRun(pair.onnx, pair.mnn, data.feeds, measured.drawn, progress)
    if not (has_failed or has_built_up):  # a proof is slow, and after a failure it could not change the verdict
        checks = excuse_misses(pair, run, measured._replace(checks=checks), case.is_probe)
    report.checks += checks
    fails = any(check.status == "fail" for check in checks)
    if fails and not has_failed:
        _save_inputs(pair, number, data, wanted=True)
    if (fails and not (has_failed or has_built_up)) or number == 0:
        explain(pair, run, data, checks)
    return fails


def _save_inputs(pair: ModelPair, number: int, data: Sample, wanted: bool) -> None:
    """Keep the inputs for `save_inputs`. A folder gets every run, and an .npz the last that is `wanted`."""
    if pair.settings.save_inputs is None:
        return
    path = Path(pair.settings.save_inputs)
    if path.suffix != ".npz":
        write_data_set(path / f"test_data_set_{number}", data._replace(expected={}), pair.sources)
    elif wanted:
        write_npz(path, data.feeds, pair.sources)


def verify(
    model: ModelSource, converted: StrPath, *, providers: Sequence[Provider] = (), **options: Unpack[VerifyOptions]
) -> Verification:
    """Run `model`, a path or an `onnx.ModelProto`, and the .mnn file `converted` on the same inputs, and compare.

    Look at the result's `ok`: outputs that differ raise nothing, and nor does a model that cannot be run. A damaged
    file raises `BadFileError`, and options or inputs that do not fit raise `UsageError`.
    """
    return verify_model(model, converted, check_settings(options), Providers(providers))
