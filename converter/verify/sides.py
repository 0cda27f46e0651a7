"""The two sides of a verification, each run by a real engine or by the bundled executor."""

from __future__ import annotations

import importlib
import importlib.util
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from onnx2mnn import limits
from onnx2mnn.converter.load import LoadedModel
from onnx2mnn.converter.verify.child import Child, EngineFailure
from onnx2mnn.converter.verify.cutting import cut, embedded
from onnx2mnn.converter.verify.report import Engine, Loss
from onnx2mnn.errors import CannotVerifyError, printable
from onnx2mnn.runtime_ref.mnn import MnnExecutor, RuntimeFault
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from onnx2mnn.runtime_ref.onnx.executor import Draw
from onnx2mnn.runtime_ref.onnx.registry import Kernel
from onnx2mnn.schema.file import ModelFile
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import metadata_of
from onnx2mnn.schema.naming import RESHAPED
from onnx2mnn.schema.net import Net
from onnx2mnn.version import VERSION

Feeds = dict[str, Array]
Kernels = Mapping[tuple[str, str], Kernel]

REFERENCE = Engine("reference", VERSION)
_PACKAGES = {"onnxruntime": "onnxruntime", "mnn": "MNN"}
_FEATURES = {"AVX": "AVX", "AVX2": "AVX2", "AVX512F": "AVX-512", "NEON": "NEON", "ASIMDHP": "NEON-FP16"}
_BATCH_BYTES = 256 << 20


def cpu_description() -> str:
    """The architecture, and those of its features by which the runtime picks kernels."""
    present = getattr(importlib.import_module("numpy._core._multiarray_umath"), "__cpu_features__", {})
    return " ".join([platform.machine(), *(label for name, label in _FEATURES.items() if present.get(name))])


def start_engine(engine: str, asked: str | None, timeout: float) -> Child | None:
    """The real `engine`, unless the bundled one was asked for or, with neither asked for, it is not installed."""
    if asked == "reference":
        return None
    if importlib.util.find_spec(_PACKAGES[engine]):
        return Child(engine, timeout)
    if asked:
        raise CannotVerifyError(f'{_PACKAGES[engine]} is not installed; get it with: pip install "onnx2mnn[engines]"')
    return None


class OnnxSide:
    """Computes `outputs`: on ONNX Runtime while `child` is set, and otherwise on the bundled executor."""

    def __init__(self, model: LoadedModel, outputs: Sequence[str], kernels: Kernels | None) -> None:
        self.model, self.outputs, self._kernels = model, list(outputs), kernels
        self.child: Child | None = None
        whole = self.outputs == [info.name for info in model.proto.graph.output]
        self.proto = model.proto if whole else cut(model.proto, outputs)
        self._executor: OnnxExecutor | None = None

    @property
    def executor(self) -> OnnxExecutor:
        self._executor = self._executor or self.executor_for(self.proto)
        return self._executor

    def executor_for(self, proto: Any) -> OnnxExecutor:
        return OnnxExecutor(proto, read=lambda tensor: self.model.tensor(tensor).read(), kernels=self._kernels)

    @property
    def engine(self) -> Engine:
        return Engine("onnxruntime", self.child.version()) if self.child else REFERENCE

    def use(self, child: Child) -> None:
        as_stored = self.model.path and self.proto is self.model.proto
        if not as_stored and self.model.nbytes > limits.MAX_FILE_BYTES:
            raise CannotVerifyError("ONNX Runtime cannot be handed a model of more than 2 GiB in memory")
        try:
            child.call(
                "load", str(self.model.path) if as_stored else embedded(self.proto, self.model).SerializeToString()
            )
        except EngineFailure as failure:
            raise CannotVerifyError(printable(f"ONNX Runtime cannot load the model: {failure}")) from None
        self.child = child

    def run(self, feeds: Feeds, draw: Draw | None = None) -> dict[str, Any]:
        if self.child is None:
            return self.executor.run(feeds, draw=draw)
        try:
            return dict(zip(self.outputs, self.child.call("run", feeds, self.outputs)))
        except EngineFailure as failure:
            raise CannotVerifyError(printable(f"ONNX Runtime cannot run the model: {failure}")) from None


def _restore_names(net: Net) -> set[str]:
    """Give the tensors that hold a value in another shape that value's name, in memory. Returns those names."""
    own = {*net.output_names, *(net.tensors[i] for op in net.ops if op.type == "Input" for i in op.outputs or ())}
    marked = {name: name.removeprefix(RESHAPED) for name in set(net.tensors) - own if name.startswith(RESHAPED)}
    restored = set(marked.values()).difference(net.tensors)
    net.tensors = [marked[name] if marked.get(name) in restored else name for name in net.tensors]
    return restored


class MnnSide:
    """Runs the file: on the real runtime while `child` is set. `RuntimeFault` means that the runtime fails on it."""

    def __init__(self, file: ModelFile, precision: Literal["fp32", "fp16"], seed: int) -> None:
        self.file = file
        self.child: Child | None = None
        self.hung = False
        with file.blamed():
            self.metadata = metadata_of(file.net)
        self.is_ours = self.metadata is not None
        self.reshaped = _restore_names(file.net) if self.is_ours else set()
        self.executor = MnnExecutor(file, precision=precision, seed=seed)
        self.producers = {file.net.tensors[index]: op for op in file.net.ops for index in op.outputs or ()}

    @property
    def engine(self) -> Engine:
        return Engine("mnn", self.child.version()) if self.child else REFERENCE

    def run(self, feeds: Feeds, names: Sequence[str]) -> dict[str, Array]:
        if self.child is None:
            return self.executor.run(feeds, names)
        names = list(dict.fromkeys(names))
        stored = [RESHAPED + name if name in self.reshaped else name for name in names]
        try:
            return dict(zip(names, self.child.call("run", str(self.file.path), self.executor.narrowed(feeds), stored)))
        except EngineFailure as failure:
            self.hung |= failure.hung
            self.child.stop()  # its heap may be corrupt
            raise RuntimeFault(f"the MNN runtime failed: {failure}") from None

    def values(
        self, feeds: Feeds, names: Sequence[str], sizes: Callable[[], Iterable[int]]
    ) -> Iterator[tuple[str, Array]]:
        """Each of `names`, with few in memory at a time: the runtime runs once per batch, going by `sizes()`."""
        if self.child is None:
            wanted = set(names)
            for step in self.executor.steps(feeds, self._ends(wanted)):  # it frees all other values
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

    def _ends(self, wanted: set[str]) -> list[str]:
        """The fewest of `wanted` on whose way all the others are computed."""
        tensors, ends, passed = self.file.net.tensors, [], set[int]()
        for op in reversed(self.file.net.ops):
            found = [tensors[index] for index in op.outputs or () if tensors[index] in wanted]
            if not passed.isdisjoint(op.outputs or ()) or found:
                ends += found if passed.isdisjoint(op.outputs or ()) else []
                passed.update(op.inputs or ())
        return ends

    def _fetch(self, feeds: Feeds, names: Sequence[str]) -> Iterator[tuple[str, Array]]:
        """If the runtime fails, close in on the first value that it cannot compute."""
        try:
            values = self.run(feeds, names)
        except RuntimeFault:
            if len(names) == 1 or self.hung:
                raise
            yield from self._fetch(feeds, names[: len(names) // 2])
            yield from self._fetch(feeds, names[len(names) // 2 :])
        else:
            yield from ((name, values.pop(name)) for name in list(values))

    def losses(self, feeds: Feeds, names: Sequence[str]) -> list[Loss]:
        """What half precision does to each op, in order. A constant counts against the op that first reads it."""
        found, overflowed, error = [], False, 0.0
        for step in self.executor.steps(feeds, names):
            overflowed, error = overflowed or step.overflowed, max(error, step.rounding_error)
            if step.op.type != "Const":
                found.append(Loss(step.op.name or next(iter(step.outputs), ""), step.op.type, overflowed, error))
                overflowed, error = False, 0.0
        return found
