"""The way of a model: load, lower, simplify, lay out, write. `check` is the same way without the last step."""

from __future__ import annotations

import gc
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from onnx import ModelProto

from onnx2mnn import limits
from onnx2mnn.converter.budget.files import BudgetFiles
from onnx2mnn.converter.io.blas import one_blas_thread
from onnx2mnn.converter.io.output import check_output, recover, write_file, write_output
from onnx2mnn.converter.io.paths import StrPath, as_output_file, as_path
from onnx2mnn.converter.load import LoadedModel, load
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.results import CheckResult, Conversion
from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.errors import Problem, RefusedError, UsageError
from onnx2mnn.onnx_graphs import all_graphs
from onnx2mnn.option import need
from onnx2mnn.schema.external import WeightFile
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.naming import seed_name, weights_of
from onnx2mnn.schema.net import Net, working_op_count
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.emit import emit
from onnx2mnn.transforms.backend.fallbacks import note_fallbacks
from onnx2mnn.transforms.frontend.interface import lower_model
from onnx2mnn.transforms.frontend.registry import Registry, builtin_registry
from onnx2mnn.transforms.ir.context import Context
from onnx2mnn.transforms.options import Options, options_from
from onnx2mnn.transforms.pipeline import Pipeline

if TYPE_CHECKING:
    from onnx2mnn.converter.budget.plan_file import Plan

Source: TypeAlias = StrPath | ModelProto
Chunk: TypeAlias = bytes | memoryview
Samples: TypeAlias = Callable[[], Iterable[dict[str, Array]]]
Build: TypeAlias = Callable[[Context, Pipeline | None], Net]


class _Layout(NamedTuple):
    """A conversion that is ready to be written: everything but the weights' bytes."""

    net: Net
    encoded: Encoded
    weights: WeightFile | None

    def chunks(self) -> Iterator[Chunk]:
        """The model's bytes. They hold the checksum of external weights, so those must be written first."""
        yield from (Encoded(self.net) if self.weights else self.encoded).chunks()


def check_model(source: Source, options: Options, registry: Registry | None = None) -> CheckResult:
    context = Context(options)
    with load(source) as model:
        try:
            _laid_out(model, _finished(_builder(model, registry), context, None, None), context)
        except RefusedError as refused:
            return CheckResult(refused.problems, ())
    return CheckResult((), tuple(context.notes))


@one_blas_thread()
def convert_model(
    source: Source,
    output: StrPath | None,
    options: Options,
    providers: Providers | None = None,
    progress: Callable[[str], None] | None = None,
    pipeline: Pipeline | None = None,
    samples: SampleSettings | None = None,
    files: BudgetFiles = BudgetFiles(),  # noqa: B008
) -> Conversion:
    path = _output_path(source, output)
    recover(path)
    replayed, options = _replayed(files, options)
    has_samples = samples is not None and samples.inputs is not None
    need(has_samples or not options.is_calibrated, "max_error, int8 and plan round the weights on samples; give inputs")
    context = Context(options, progress)
    with load(source) as model:
        sources = [*model.files, *(providers.files() if providers else ())]
        outputs = _checked_outputs(path, files, sources)
        read = _sample_reader(model, samples, outputs, context) if samples and has_samples else None
        build = _builder(model, providers.registry if providers else None)
        finish, beside = partial(_finished, build, context, read), {}
        if read and options.is_calibrated:
            from onnx2mnn.converter.budget.shrinking import shrunk

            net, text, page = shrunk(build, finish, read(), context, replayed, model.name if files.html else None)
            beside = {Path(file): data for file, data in [(files.save_plan, text.encode()), (files.html, page)] if file}
        else:
            net = finish(pipeline)
        layout = _laid_out(model, net, context)
        if read and not options.uses_samples:
            deque(read(), maxlen=0)  # a sample that does not fit is found before an earlier output is replaced
        chunks = _counted(layout.chunks(), layout.encoded.size, "the model", context)
        weights = (
            _counted(layout.weights.chunks(), layout.weights.size, "the weights", context) if layout.weights else None
        )
        write_output(path, chunks, weights=weights, sources=model.files, before_commit=model.assert_unchanged)
        for file, data in beside.items():
            write_file(file, data)
        nodes = sum(len(graph.node) for graph in all_graphs(model.proto.graph))
        written = (path, weights_of(path)) if layout.weights else (path,)
        size = sum(file.stat().st_size for file in written)
        return Conversion(written, tuple(context.notes), nodes, model.nbytes, working_op_count(layout.net), size)


def _replayed(files: BudgetFiles, options: Options) -> tuple[Plan | None, Options]:
    """The plan to replay, and the options with the budget that it was made for."""
    if files.plan is None:
        need(options.is_calibrated or not any(files), "save_plan and html show a search; give max_error or int8")
        return None, options
    from onnx2mnn.converter.budget.plan_file import read_plan

    plan = read_plan(as_path(files.plan, "the plan"))
    agrees = options.max_error in (None, plan.max_error) and options.int8 <= plan.int8
    need(agrees, "the plan was made with another max_error or int8; leave those out, or search again without it")
    return plan, options_from(options._asdict() | {"max_error": plan.max_error, "int8": plan.int8})


def _checked_outputs(path: Path, files: BudgetFiles, sources: Sequence[Path]) -> list[Path]:
    """Every file that the conversion writes. A plan may be saved over the one that is replayed."""
    outputs = [path, *(as_output_file(file) for file in (files.save_plan, files.html) if file is not None)]
    for output in outputs:
        is_plan = files.save_plan is not None and output == Path(files.save_plan)
        check_output(output, [*sources, *([Path(files.plan)] if files.plan and not is_plan else [])])
    distinct = {os.path.realpath(output) for output in [*outputs, weights_of(path)]}
    need(len(distinct) > len(outputs), "the model, the plan and the page each need a path of their own")
    return outputs


def _sample_reader(model: LoadedModel, settings: SampleSettings, written: Sequence[Path], context: Context) -> Samples:
    from onnx2mnn.converter.samples.loader import SampleLoader, input_specs, optional_specs

    graph, options = model.proto.graph, context.options
    specs, outputs = input_specs(graph, options.input_shapes), [info.name for info in graph.output]
    seed = seed_name({*outputs, *(options.outputs or ()), *(info.name for info in graph.input)})
    takes_seed = options.random != "native"
    optional = optional_specs(graph, [seed] * takes_seed)
    samples = SampleLoader(settings, specs, [*outputs, *(options.outputs or ())], optional)
    files = list(samples.listing.files())
    for path in written:
        check_output(path, files)

    def read() -> Iterator[dict[str, Array]]:
        for sample in samples:
            context.progress(f"{samples.progress} reading {sample.name}")
            yield {seed: np.zeros(1, np.int32), **sample.feeds} if takes_seed else sample.feeds

    return read


def _counted(chunks: Iterable[Chunk], size: int, what: str, context: Context) -> Iterator[Chunk]:
    done = 0
    for chunk in chunks:
        context.progress(f"writing {what}: {done / max(size, 1):.0%}")
        done += len(chunk)
        yield chunk


def _output_path(source: Source, output: StrPath | None) -> Path:
    if output is not None:
        return as_output_file(output)
    if isinstance(source, ModelProto):
        raise UsageError("a model that is given in memory needs an output path")
    return Path(os.path.splitext(as_path(source, "the model"))[0] + ".mnn")


def build_net(model: LoadedModel, context: Context, registry: Registry | None, pipeline: Pipeline | None = None) -> Net:
    """The tables of the converted model, with its weights still unread."""
    pipeline = pipeline or Pipeline()
    pipeline.prepare(context)
    interface, problems = lower_model(model.proto, model.tensor, registry or builtin_registry(), context)
    if problems := problems or pipeline.run(context):
        raise RefusedError(model.name, problems)
    if _is_language_model([port.name for port in interface.inputs]):
        context.note("llm", "this decoder copies its cache for every token; `onnx2mnn llm` writes a faster form of it")
    net = emit(context, *interface, {item.key: item.value for item in model.proto.metadata_props})
    if context.options.target == "gpu":
        note_fallbacks(net, context)
    if context.options.static:
        from onnx2mnn.transforms.backend.static import as_static

        return as_static(net, context)
    return net


def _is_language_model(inputs: list[str]) -> bool:
    """Whether these are the inputs of a decoder with a cache, and without an encoder."""
    cached = any(name.startswith("past") for name in inputs)
    return "input_ids" in inputs and cached and not any("encoder" in name for name in inputs)


def _builder(model: LoadedModel, registry: Registry | None) -> Build:
    return collector_paused()(lambda context, pipeline: build_net(model, context, registry, pipeline))


def _finished(build: Build, context: Context, samples: Samples | None, pipeline: Pipeline | None) -> Net:
    net = build(context, pipeline)
    if context.options.target == "arm-fp16":
        from onnx2mnn.converter.half.repair import repaired

        net = repaired(net, context, lambda inner: build(inner, pipeline), samples)
    return net


def _laid_out(model: LoadedModel, net: Net, context: Context) -> _Layout:
    with collector_paused():
        weights = WeightFile(net) if context.options.external_weights else None
        encoded = Encoded(net)
        if weights is None and encoded.size > limits.MAX_FILE_BYTES:
            context.note("weights", "it is over 2 GiB, so its weights are in a .weight file; keep the two together")
            weights, encoded = WeightFile(net), Encoded(net)
    if encoded.size > limits.MAX_FILE_BYTES or encoded.table_count > limits.MAX_TABLES:
        cause = "the file would be too large for the runtime to load"
        raise RefusedError(model.name, [Problem("limit", cause, "split the model with --outputs")])
    return _Layout(net, encoded, weights)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cycle collector, which would scan the growing graph again and again and find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
