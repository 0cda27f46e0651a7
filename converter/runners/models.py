"""Runs the two sides of a verification, each on a real engine or on the bundled executor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from onnx2mnn import limits
from onnx2mnn.converter.io.child import ChildFailure
from onnx2mnn.converter.load import LoadedModel
from onnx2mnn.converter.load.cutting import cut_model
from onnx2mnn.converter.runners.bundled import BundledMnn, BundledOnnx, Kernels
from onnx2mnn.converter.runners.protocol import Feeds, Runner, RunSettings
from onnx2mnn.converter.runners.real import RealEngine
from onnx2mnn.errors import CannotVerifyError, printable
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.runtime_ref.onnx.executor import Draw
from onnx2mnn.schema.enums import Usage
from onnx2mnn.schema.file import ModelFile
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import metadata_of
from onnx2mnn.schema.naming import RESHAPED
from onnx2mnn.schema.net import Net, all_ops

_BATCH_BYTES = 256 << 20


class RunnableOnnx:
    """Runs the ONNX model, cut down to `outputs`. The bundled executor runs it until `use` gives it a real engine."""

    def __init__(self, model: LoadedModel, outputs: Sequence[str], kernels: Kernels | None) -> None:
        self.model, self.outputs, self.bundled = model, list(outputs), BundledOnnx(model, kernels)
        whole = self.outputs == [info.name for info in model.proto.graph.output]
        self.proto = model.proto if whole else cut_model(model.proto, outputs)
        self.bundled.load(self.proto, RunSettings())
        self.runner: Runner[Any] = self.bundled

    def as_file(self) -> str | bytes:
        """Return the model as ONNX Runtime takes it: its path, or else its bytes."""
        as_stored = self.model.path and self.proto is self.model.proto and not self.model.is_edited
        if not as_stored and self.model.nbytes > limits.MAX_FILE_BYTES:
            raise CannotVerifyError("ONNX Runtime cannot be handed a model of more than 2 GiB in memory")
        return str(self.model.path) if as_stored else self.model.whole(self.proto).SerializeToString()

    def use(self, runner: Runner[str | bytes]) -> None:
        try:
            runner.load(self.as_file(), RunSettings())
        except ChildFailure as failure:
            raise CannotVerifyError(printable(f"ONNX Runtime cannot load the model: {failure}")) from None
        self.runner = runner

    def run(self, feeds: Feeds, draw: Draw | None = None) -> dict[str, Any]:
        """Compute the outputs. Only the bundled executor can be given the values of random nodes, by `draw`."""
        try:
            return self.bundled.executor.run(feeds, draw=draw) if draw else self.runner.run(feeds, self.outputs)
        except ChildFailure as failure:
            raise CannotVerifyError(printable(f"ONNX Runtime cannot run the model: {failure}")) from None


def _restore_names(net: Net) -> set[str]:
    """Give the tensors that hold a value in another shape that value's name, in memory. Returns those names."""
    own = {*net.output_names, *(net.tensors[i] for op in net.ops if op.type == "Input" for i in op.outputs or ())}
    marked = {name: name.removeprefix(RESHAPED) for name in set(net.tensors) - own if name.startswith(RESHAPED)}
    restored = set(marked.values()).difference(net.tensors)
    net.tensors = [marked[name] if marked.get(name) in restored else name for name in net.tensors]
    return restored


class RunnableMnn:
    """Runs the .mnn file, on the bundled executor until `use` gives it a real engine.

    `RuntimeFault` means that the runtime fails on it.
    """

    def __init__(self, file: ModelFile, settings: RunSettings) -> None:
        self.file, self._settings, self.hung = file, settings, False
        with file.blamed():
            self.metadata = metadata_of(file.net)
        self.is_ours = self.metadata is not None
        self.is_fresh = bool(self.metadata and self.metadata.seed)
        """Whether the file says that it draws anew on every call."""
        self.options = self.metadata.options if self.metadata else {}
        """The options that the file was converted with. Another converter's file has none."""
        self.state = self.metadata.state if self.metadata else ()
        self.max_error: float | None = self.options.get("max_error")
        self.is_calibrated = bool(self.metadata and self.metadata.is_calibrated)
        self.reshaped = _restore_names(file.net) if self.is_ours else set()
        self.bundled = BundledMnn()
        self.bundled.load(file, settings)
        self.runner: Runner[Any] = self.bundled
        self.executor = self.bundled.executor
        self.all_ops = all_ops(file.net)
        self.producers = {file.net.tensors[index]: op for op in file.net.ops for index in op.outputs or ()}

    def use(self, runner: RealEngine) -> None:
        runner.require_backend(self._settings)
        runner.load(str(self.file.path), self._settings)
        self.runner = runner

    @property
    def is_real(self) -> bool:
        return self.runner is not self.bundled

    def run(self, feeds: Feeds, names: Sequence[str]) -> dict[str, Array]:
        stored = {name: RESHAPED + name if self.is_real and name in self.reshaped else name for name in names}
        fetch = list(stored.values())
        if self.is_real and self.file.net.usage == Usage.INFERENCE_STATIC:  # a module for a part of it would crash
            fetch += [name for name in self.file.net.output_names if name not in fetch]
        try:
            values = self.runner.run(self.executor.narrowed(feeds), fetch)
        except ChildFailure as failure:
            self.hung |= failure.hung
            raise RuntimeFault(f"the MNN runtime failed: {failure}") from None
        return {name: values[key] for name, key in stored.items()}

    def stream_values(
        self, feeds: Feeds, names: Sequence[str], sizes: Callable[[], Iterable[int]]
    ) -> Iterator[tuple[str, Array]]:
        """Yield each of `names`, with few in memory at a time: the runtime runs once per batch, going by `sizes()`."""
        if not self.is_real:
            wanted = set(names)
            for step in self.executor.steps(feeds, self._find_last_values(wanted)):  # it frees all other values
                yield from ((name, array) for name, array in step.outputs.items() if name in wanted)
            return
        batch: list[str] = []
        room = _BATCH_BYTES
        for name, size in zip(names, sizes()):
            if batch and size > room:
                yield from self._fetch(feeds, batch)
                batch, room = [], _BATCH_BYTES
            batch.append(name)
            room -= size
        yield from self._fetch(feeds, batch) if batch else ()

    def _find_last_values(self, wanted: set[str]) -> list[str]:
        """Return the fewest of `wanted` that must be asked for, so that all the others are computed on the way."""
        tensors, ends, passed = self.file.net.tensors, [], set[int]()
        for op in reversed(self.file.net.ops):
            found = [tensors[index] for index in op.outputs or () if tensors[index] in wanted]
            if not passed.isdisjoint(op.outputs or ()) or found:
                ends += found if passed.isdisjoint(op.outputs or ()) else []
                passed.update(op.inputs or ())
        return ends

    def _fetch(self, feeds: Feeds, names: Sequence[str]) -> Iterator[tuple[str, Array]]:
        """Yield each of `names`. If the runtime fails, close in on the first value that it cannot compute."""
        try:
            values = self.run(feeds, names)
        except RuntimeFault:
            if len(names) == 1 or self.hung:
                raise
            yield from self._fetch(feeds, names[: len(names) // 2])
            yield from self._fetch(feeds, names[len(names) // 2 :])
        else:
            yield from ((name, values.pop(name)) for name in list(values))

    def measure_losses(self, feeds: Feeds, names: Sequence[str]) -> list[HalfLoss]:
        """Return what half precision does to each op, in order.

        A constant counts against the op that first reads it.
        """
        found, overflowed, error = [], False, 0.0
        for step in self.executor.steps(feeds, names):
            overflowed, error = overflowed or step.overflowed, max(error, step.rounding_error)
            if step.op.type != "Const":
                found.append(HalfLoss(step.op.name or next(iter(step.outputs), ""), step.op.type, overflowed, error))
                overflowed, error = False, 0.0
        return found


class HalfLoss(NamedTuple):
    """Records what rounding to half precision did to one MNN op."""

    node: str
    op: str
    overflowed: bool
    error: float
