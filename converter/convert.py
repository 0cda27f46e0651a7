"""Converts a model: loads it, lowers it once, chooses a plan, compiles and writes. `check` leaves out the last step."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from onnx import ModelProto

from onnx2mnn import limits
from onnx2mnn.converter.encoding import EncodedModel
from onnx2mnn.converter.interface.editing import edit_inputs
from onnx2mnn.converter.interface.state import check_state, find_state, suggest_state
from onnx2mnn.converter.io.blas import limit_blas_threads
from onnx2mnn.converter.io.output import recover, stage_files, write_output
from onnx2mnn.converter.io.paths import StrPath, as_output_file, as_path
from onnx2mnn.converter.load import LoadedModel, load
from onnx2mnn.converter.load.fingerprint import fingerprint_model
from onnx2mnn.converter.load.model import ModelSource
from onnx2mnn.converter.optimize.files import PlanPaths
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.results import CheckResult, Conversion
from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.errors import RefusedError
from onnx2mnn.onnx_graphs import all_graphs
from onnx2mnn.option import need
from onnx2mnn.schema import metadata
from onnx2mnn.schema.naming import weights_of
from onnx2mnn.schema.net import working_op_count
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.frontend.registry import Registry
from onnx2mnn.transforms.ir import Program
from onnx2mnn.transforms.ir.notes import Notes
from onnx2mnn.transforms.options import INT8_BUDGET, Options
from onnx2mnn.transforms.pipeline import Pipeline, compile_graph, prepare_graph
from onnx2mnn.transforms.target import Target

if TYPE_CHECKING:  # most conversions need no search, and start sooner without importing one
    from onnx2mnn.converter.optimize.plan_file import PlanFile
    from onnx2mnn.converter.samples.conversion import ConversionSamples


def check_model(source: ModelSource, options: Options, registry: Registry | None = None) -> CheckResult:
    with load(source) as model:
        try:
            edit_inputs(model, options.input_shapes, options.image_inputs)
            state = find_state(model.proto.graph, options)
            compiled, _ = _plan_and_compile(prepare_graph(model, options, registry), state, Pipeline(), PlanPaths())
            EncodedModel(compiled)
        except RefusedError as refused:
            return CheckResult(refused.problems, ())
    return CheckResult((), tuple(compiled.notes))


@limit_blas_threads()
def convert_model(
    source: ModelSource,
    output: StrPath | None,
    options: Options,
    providers: Providers | None = None,
    pipeline: Pipeline | None = None,
    samples: SampleSettings = SampleSettings(),  # noqa: B008
    files: PlanPaths = PlanPaths(),  # noqa: B008
) -> Conversion:
    path, pipeline = _choose_output_path(source, output), pipeline or Pipeline()
    recover(path)
    saved, options = _read_saved_plan(files, options)
    has_samples = samples.inputs is not None
    needs_samples = options.max_error or options.int8 or files.plan or files.save_plan
    need(has_samples or not needs_samples, "max_error, int8 and plans measure the model on samples; give inputs")
    with load(source) as model, ThreadPoolExecutor(1) as background:
        fingerprint = background.submit(fingerprint_model, _list_parts(source, model))
        edit_inputs(model, options.input_shapes, options.image_inputs)
        state = find_state(model.proto.graph, options)
        outputs, given = files.check_outputs(path, [*model.files, *(providers.files() if providers else ())]), None
        if has_samples or options.has_fixed_width:
            from onnx2mnn.converter.samples.conversion import ConversionSamples

            given = ConversionSamples(model.proto.graph, samples, options, outputs, state)
        program = prepare_graph(model, options, providers.registry if providers else None, pipeline=pipeline)
        compiled, beside = _plan_and_compile(program, state, pipeline, files, given, saved)
        metadata.amend(compiled.net, source=fingerprint.result(), state=tuple(state))
        encoded = EncodedModel(compiled)
        chunks, weights = encoded.iter_model_chunks(), encoded.iter_weight_chunks()
        with stage_files(beside):
            write_output(path, chunks, weights=weights, sources=model.files, before_commit=model.assert_unchanged)
        nodes = sum(len(graph.node) for graph in all_graphs(model.proto.graph))
        written = (path, weights_of(path)) if weights else (path,)
        size = sum(file.stat().st_size for file in written)
        return Conversion(written, tuple(compiled.notes), nodes, model.nbytes, working_op_count(compiled.net), size)


def _list_parts(source: ModelSource, model: LoadedModel) -> Sequence[Path | bytes]:
    """Return the files of a model or, for one in memory, the bytes that its file would have."""
    if not isinstance(source, ModelProto):
        return model.files
    return [source.SerializeToString()] if model.nbytes <= limits.MAX_FILE_BYTES else []


def _plan_and_compile(
    program: Program,
    state: Sequence[metadata.State],
    pipeline: Pipeline,
    files: PlanPaths,
    given: ConversionSamples | None = None,
    saved: PlanFile | None = None,
) -> tuple[Compilation, dict[Path, bytes]]:
    """Return the compiled model, and the contents of the files that a search saves beside it."""
    options, notes, beside = program.options, Notes(), {}
    check_state(state, program.inputs, program.outputs)
    target, plan = Target.from_options(options)._replace(ignored=pipeline.disabled), Plan.from_options(options)
    if target.is_half or (given and (target.is_gpu or options.is_calibrated or options.has_fixed_width)):
        from onnx2mnn.converter.optimize.job import SearchJob
        from onnx2mnn.converter.optimize.planning import choose_plan

        plan, toml, page = choose_plan(SearchJob(program, target, notes, pipeline.progress, state), given, saved, files)
        beside = {Path(file): data for file, data in [(files.save_plan, toml), (files.html, page)] if file}
    elif given:  # a sample that does not fit is found before an earlier output is replaced
        deque(given.read(pipeline.progress, Notes()), maxlen=0)
    compiled = compile_graph(program, target, plan, pipeline)
    if _is_language_model([port.name for port in program.inputs]):
        compiled.note("llm", "this decoder copies its cache for every token; `onnx2mnn llm` writes a faster form of it")
    elif not state and (flags := suggest_state(program.inputs, program.outputs)):
        compiled.note("state", f"if the app feeds outputs back, say so, and whole sequences are checked: {flags}")
    compiled.notes.extend(notes)
    return compiled, beside


def _read_saved_plan(files: PlanPaths, options: Options) -> tuple[PlanFile | None, Options]:
    """Return the plan to replay, if there is one, and the options with what it was made for."""
    plan = None
    if files.plan is not None:
        from onnx2mnn.converter.optimize.plan_file import read_plan

        plan = read_plan(as_path(files.plan, "the plan"))
        options = plan.complete(options)
    need(options.is_calibrated or not files.html, "html shows a search for widths; give max_error or int8")
    has_search = options.is_calibrated or options.target == "arm-fp16"
    need(has_search or not files.save_plan, "save_plan saves a search; give max_error, int8 or the target arm-fp16")
    if options.int8 and not (plan and plan.has_widths):
        options = options._replace(max_error=options.max_error or INT8_BUDGET)
    return plan, options


def _choose_output_path(source: ModelSource, output: StrPath | None) -> Path:
    if output is not None:
        return as_output_file(output)
    need(not isinstance(source, ModelProto), "a model that is given in memory needs an output path")
    return Path(os.path.splitext(as_path(source, "the model"))[0] + ".mnn")


def _is_language_model(inputs: list[str]) -> bool:
    """Tell whether these are the inputs of a decoder with a cache, and without an encoder."""
    cached = any(name.startswith("past") for name in inputs)
    return "input_ids" in inputs and cached and not any("encoder" in name for name in inputs)
