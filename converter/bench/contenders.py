"""Runs each file of a benchmark on a real engine, in a process of its own."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from onnx import GraphProto, helper

from onnx2mnn import onnx_library
from onnx2mnn.converter.bench.charging import Command, name_loops, sum_by_node, sum_by_op_type
from onnx2mnn.converter.bench.report import Benchmark
from onnx2mnn.converter.bench.settings import BenchSettings
from onnx2mnn.converter.io.child import ChildFailure
from onnx2mnn.converter.load import load
from onnx2mnn.converter.runners.device import DeviceEngine
from onnx2mnn.converter.runners.protocol import Feeds, RunSettings
from onnx2mnn.converter.runners.real import RealEngine, start_engine
from onnx2mnn.converter.runners.servers.machine import describe_cpu
from onnx2mnn.converter.samples.loader import list_input_specs
from onnx2mnn.converter.samples.sizes import InputSpec
from onnx2mnn.errors import CannotVerifyError, printable
from onnx2mnn.option import need
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.schema.file import ModelFile, read_model
from onnx2mnn.schema.metadata import Port, metadata_of
from onnx2mnn.schema.naming import weights_of
from onnx2mnn.schema.net import external_places
from onnx2mnn.transforms.target import Target

_WORTH_EXTERNAL_BYTES = 16 << 20
_NO_NODES = "there is no time by node, since"
_NO_SESSION = f"{_NO_NODES} only MNN's Session API reports it, and that cannot run"


class Contender:
    """Holds one file that is being timed. `seconds` has the time of each call after the first, and `busy` their sum."""

    runner: RealEngine
    specs: Sequence[InputSpec]
    outputs: Sequence[str]
    seeds: Sequence[str] = ()
    """The input that `--random seed-input` adds, which a sample may leave out."""
    optional: Sequence[InputSpec] = ()
    """The inputs that the file can do without."""

    def __init__(self, path: Path, settings: BenchSettings) -> None:
        self.path, self.settings = path, settings
        self._run_settings = RunSettings(Target(precision=settings.precision), 0, settings.threads, settings.backend)
        self.seconds: list[float] = []
        self.busy = 0.0
        self.graph = GraphProto()
        """What shows which values the inputs may have. It is empty for a .mnn file."""

    @property
    def cpu(self) -> str:
        return self.runner.cpu if isinstance(self.runner, DeviceEngine) else describe_cpu()

    def select_feeds(self, sample: Feeds) -> Feeds:
        return {spec.name: sample[spec.name].astype(spec.dtype, copy=False) for spec in self.specs}

    def start(self, sample: Feeds) -> None:
        """Load the model in a fresh process, and call it once. Raises `ChildFailure` if it fails on the sample."""
        self._feeds = self.select_feeds(sample)
        self.runner.load(str(self.path), self._run_settings)
        self._idle_bytes = self.runner.call("peak_memory")
        self._load_seconds, self._first_seconds = self.runner.call("time_first_call", self._feeds, self.outputs)

    def call_for(self, seconds: float) -> None:
        """Call the model for that long, and at least once."""
        taken = self.runner.call("time_calls", seconds)
        self.seconds += taken
        self.busy += sum(taken)

    def make_result(self, baseline: Contender) -> Benchmark:
        low, median, high = (1000 * np.percentile(self.seconds, [10, 50, 90])).tolist()
        return Benchmark(
            model=str(self.path),
            engine=self.runner.engine,
            cpu=self.cpu,
            threads=self.settings.threads,
            precision=self.settings.precision,
            backend=self.settings.backend,
            input_shapes={name: list(array.shape) for name, array in self._feeds.items()},
            load_ms=1000 * self._load_seconds,
            first_call_ms=1000 * self._first_seconds,
            latency_ms=median,
            p10_ms=low,
            p90_ms=high,
            calls=len(self.seconds),
            ratio=float(np.median(self.seconds) / np.median(baseline.seconds)),
            peak_memory_bytes=self.runner.call("peak_memory"),
            idle_memory_bytes=self._idle_bytes,
        )

    def explain(self, result: Benchmark) -> None:
        """Add to `result` where the time goes."""
        raise NotImplementedError


class OnnxContender(Contender):
    """Times an ONNX model on ONNX Runtime, with all its optimisations.

    It always runs here, and in the model's own types.
    """

    def __init__(self, path: Path, settings: BenchSettings, stack: ExitStack) -> None:
        super().__init__(path, settings._replace(precision="fp32", backend="cpu"))
        cause = f"{path} would run on this machine, and not on that of --mnn-python"
        need(not settings.mnn_python, f"{cause}; give only .mnn files")
        self.graph = stack.enter_context(load(path)).proto.graph
        self.specs, self.outputs = list_input_specs(self.graph), [info.name for info in self.graph.output]
        self.runner = stack.enter_context(closing(start_engine("onnxruntime", settings.timeout)))

    def explain(self, result: Benchmark) -> None:
        result.notes.append(f"{_NO_NODES} it ran on ONNX Runtime; convert it to see where MNN's time goes")


class MnnContender(Contender):
    """Times a .mnn file from any converter, through the Module API."""

    def __init__(self, path: Path, settings: BenchSettings, stack: ExitStack) -> None:
        super().__init__(path, settings)
        self._file = file = read_model(path)
        with file.blamed():
            self._metadata, self._executor = metadata_of(file.net), MnnExecutor(file)
        _require_weights(file)
        declared = (*self._metadata.inputs, *self._metadata.optional) if self._metadata else ()
        ports = {port.name: port for port in declared}
        self.specs = [_make_input_spec(*info, ports.get(info.name)) for info in self._executor.inputs]
        self.optional = [_make_input_spec(*info, ports.get(info.name)) for info in self._executor.optional_inputs]
        self.outputs = self._executor.outputs
        if self._metadata and self._metadata.options.get("random") == "seed-input":
            self.seeds = [spec.name for spec in self.specs if spec.name == "seed"]
        command = settings.mnn_python
        runner = DeviceEngine(command, settings.timeout) if command else start_engine("mnn", settings.timeout)
        self.runner = stack.enter_context(closing(runner))
        self.runner.require_backend(self._run_settings)
        if settings.precision == "fp16" and settings.backend == "cpu" and not self.runner.call("has_half_precision"):
            remedy = "leave out --precision, or time it on an ARM board with --mnn-python"
            raise CannotVerifyError(printable(f"MNN has no half precision on this CPU ({self.cpu}); {remedy}"))

    def select_feeds(self, sample: Feeds) -> Feeds:
        return self._executor.narrowed(sample)

    def explain(self, result: Benchmark) -> None:
        commands = name_loops(self._time_commands(result.notes), self._file.net)
        result.op_types, result.nodes = sum_by_op_type(commands), sum_by_node(commands, self._file.net)
        if commands and not self._metadata:
            result.notes.append("another converter wrote it, so the nodes have the names that it gave its ops")
        if self._file.nbytes >= _WORTH_EXTERNAL_BYTES and not weights_of(self.path).exists():
            cost = (
                f"the runtime keeps all {self._file.nbytes >> 20:,} MiB of the file beside its own copy of the weights"
            )
            result.notes.append(f"{cost}; convert with --external-weights to load sooner and in less memory")

    def _time_commands(self, notes: list[str]) -> list[Command]:
        if self.settings.backend != "cpu":
            notes.append(f"{_NO_NODES} a GPU queues its kernels, and the runtime reports only when each was queued")
            return []
        if self._file.net.subgraphs:
            notes.append(f"{_NO_SESSION} control flow")
            return []
        try:
            rows = self.runner.call("time_commands", self._feeds, self.settings.seconds / 2)
        except ChildFailure:
            notes.append(f"{_NO_SESSION} this file; a shape that depends on data is the usual cause")
            return []
        return [Command(name, kind, 1000 * seconds) for name, kind, seconds in rows]


def _require_weights(file: ModelFile) -> None:
    """Refuse a `.weight` file that is missing or short, in place of which the runtime would read zeros."""
    for place in external_places(file.net):
        file.external(sum(place), 0)


def _make_input_spec(name: str, sizes: Sequence[int], dtype: np.dtype[np.generic], port: Port | None) -> InputSpec:
    """Describe an input of a .mnn file.

    Our metadata adds its ONNX type and its dimensions' names, which guide the generator.
    """
    dims = [size if size >= 0 else None for size in sizes]
    if port is None or port.onnx_type not in helper.get_all_tensor_dtypes():
        is_batch = len(dims) > 1 and dims[0] == 1  # MNN's converter writes a dynamic batch as 1
        return InputSpec(name, dtype, [None, *dims[1:]] if is_batch else dims)
    named = port.shape
    if dims:
        labels = named if named and len(named) == len(dims) else dims
        named = [label if size is None else size for size, label in zip(dims, labels)]
    return InputSpec(name, onnx_library.numpy_type(port.onnx_type), named)
