"""Defines `onnx2mnn.InferenceSession`, which runs a converted file behind ONNX Runtime's interface.

An app imports it, so it imports neither onnx nor the compiler.
"""

from __future__ import annotations

import os
import secrets
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.converter.apps.tensors import NodeArg, TensorPort
from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.runners.servers.mnn_runtime import Mnn, make_config, to_variable
from onnx2mnn.errors import BadFileError, RunError, UsageError, did_you_mean, printable
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import KEY, metadata_of, properties_of
from onnx2mnn.schema.net import external_places

CPU_PROVIDER = "CPUExecutionProvider"
_GPU_PROVIDERS = {
    "metal": "MetalExecutionProvider",
    "opencl": "OpenCLExecutionProvider",
    "vulkan": "VulkanExecutionProvider",
}


class ModelMetadata(NamedTuple):
    """Holds what ONNX Runtime's class of that name does. Of the model's own, a file keeps `custom_metadata_map`."""

    custom_metadata_map: dict[str, str]
    producer_name: str = "onnx2mnn"
    graph_name: str = ""
    graph_description: str = ""
    description: str = ""
    domain: str = ""
    version: int = 0


class InferenceSession:
    """Runs a .mnn file on the MNN runtime, in the file's precision and on its backend. Threads may share it.

    It takes and gives the ONNX model's own types. Of `sess_options` it reads `intra_op_num_threads`, which is 1 unless
    it is set. ONNX Runtime's other arguments are taken and have no effect.
    """

    def __init__(
        self,
        path_or_bytes: StrPath | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **_others: Any,
    ) -> None:
        try:
            import MNN
        except ImportError as error:
            raise UsageError(f"a session needs MNN ({error}); get it with: pip install MNN") from None
        self._options, self._lock = sess_options, threading.Lock()
        self._path = (
            self._store(path_or_bytes) if isinstance(path_or_bytes, bytes) else as_path(path_or_bytes, "the model")
        )
        self._read_interface()
        gpus = ["metal"] if sys.platform == "darwin" else ["opencl", "vulkan"]
        wanted = gpus if self._metadata.options.get("target") == "gpu" else []
        self._backend = next((name for name in wanted if Mnn().has_backend(name)), "cpu")
        threads = max(getattr(sess_options, "intra_op_num_threads", 1), 1)
        self._runtime = MNN.nn.create_runtime_manager((make_config(self._backend, self._metadata.precision, threads),))
        self._path = self._path.absolute()
        _check_code_page(self._path)
        self._modules: dict[tuple[str, ...], Any] = {}
        self._variables: dict[str, Any] = {}
        self._state: dict[str, Any] = {}
        self._load_module(self._required)

    def _store(self, data: bytes) -> Path:
        """Write a model to a private file, since MNN's Python package loads nothing else."""
        self._folder = tempfile.TemporaryDirectory(prefix="onnx2mnn-")
        (path := Path(self._folder.name, "model.mnn")).write_bytes(data)
        return path

    def _read_interface(self) -> None:
        file = read_model(self._path)
        with file.blamed():
            if not (metadata := metadata_of(file.net)):
                raise BadFileError("it does not describe its ONNX types; convert the model with onnx2mnn")
            self._metadata = metadata
            self._properties = {key: text for key, text in properties_of(file.net).items() if key != KEY}
            self._inputs = {port.name: TensorPort(port) for port in metadata.inputs}
            self._inputs |= {port.name: TensorPort(port, is_optional=True) for port in metadata.optional}
            self._outputs = {port.name: TensorPort(port) for port in metadata.outputs}
        if external_places(file.net):
            file.external(0, 0)  # which says so if the file is missing
        self._seed, self._carried = metadata.seed_input, {item.input: item for item in metadata.state}
        self._all = [self._outputs[port.name] for port in metadata.outputs]
        self._required = (*(port.name for port in metadata.inputs), *filter(None, [metadata.seed]))
        self._optional = [port.name for port in metadata.optional if port.name not in self._required]

    def get_inputs(self) -> list[NodeArg]:
        """Return the model's inputs. Those that are state may be left out of a call."""
        return [self._inputs[port.name].description for port in self._metadata.inputs if port.name != self._seed]

    def get_outputs(self) -> list[NodeArg]:
        return [port.description for port in self._all]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have a default."""
        return [self._inputs[name].description for name in self._optional]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(dict(self._properties))

    def get_providers(self) -> list[str]:
        """Return the backends in use: a GPU's, if the file is for one and this MNN has it, and then the CPU."""
        return [CPU_PROVIDER] if self._backend == "cpu" else [_GPU_PROVIDERS[self._backend], CPU_PROVIDER]

    def get_session_options(self) -> Any:
        return self._options

    def reset_state(self) -> None:
        """Make the next call start a new sequence, from zeros or from an empty state."""
        with self._lock:
            self._state = {}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Array]:
        """Compute the outputs with these names, or all of them.

        State that `input_feed` leaves out is the last call's. Raises `UsageError` for an input that is missing or does
        not fit, and `RunError` if the model is not valid for the inputs. The state then stays as it was.
        """
        wanted = [_find_port(self._outputs, name, "output") for name in output_names] if output_names else self._all
        arrays = {name: _find_port(self._inputs, name, "input").to_runtime(x) for name, x in input_feed.items()}
        if self._seed and self._seed not in arrays:
            arrays[self._seed] = np.array([secrets.randbits(31)], np.int32)
        with self._lock:
            results = self._forward(arrays)
            outputs = [port.from_runtime(results[port.name]) for port in wanted]
            if self._carried:
                self._state = {name: results[item.output] for name, item in self._carried.items()}
        return outputs

    def _forward(self, arrays: dict[str, Array]) -> dict[str, Any]:
        """Run the module for these inputs. A module must be told of the optional ones when it is loaded."""
        names = (*self._required, *filter(arrays.__contains__, self._optional)) if self._optional else self._required
        if len(arrays) < len(names):
            self._start_state(arrays)
        variables = self._state | {name: to_variable(x, self._variables.get(name)) for name, x in arrays.items()}
        if not self._carried:  # a branch may hand on an input as it is, and the next call must not write over it
            self._variables = variables
        results = self._load_module(names).forward([variables[name] for name in names])
        if len(results) != len(self._outputs):
            del self._modules[names]  # it may be half resized
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
            advice = "; reset_state() starts a new sequence" * bool(self._state)
            raise RunError(printable(f"{self._path.name} does not run on {shapes}; MNN has printed why{advice}"))
        return dict(zip(self._outputs, results))

    def _start_state(self, arrays: dict[str, Array]) -> None:
        """Add zeros to a call's inputs for the state that has no value yet. Any other missing input is an error."""
        absent = [name for name in self._required if name not in arrays and name not in self._state]
        if missing := [name for name in absent if name not in self._carried]:
            raise UsageError(printable(f"the input '{missing[0]}' is missing"))
        for name in absent:
            shape = self._carried[name].find_start_shape({key: array.shape for key, array in arrays.items()})
            arrays[name] = self._inputs[name].to_runtime(np.zeros(shape, self._inputs[name].dtype))

    def _load_module(self, names: tuple[str, ...]) -> Any:
        if names not in self._modules:
            import MNN

            try:
                self._modules[names] = MNN.nn.load_module_from_file(
                    os.fspath(self._path), list(names), list(self._outputs), runtime_manager=self._runtime
                )
            except Exception:  # MNN raises no other class
                needed = self._metadata.options.get("target_version") or "3.6"
                raise BadFileError(
                    printable(f"MNN {MNN.version()} cannot load {self._path}, which is for MNN {needed}")
                ) from None
        return self._modules[names]


def _find_port(ports: Mapping[str, TensorPort], name: str, kind: str) -> TensorPort:
    if name not in ports:
        hint = did_you_mean(str(name), ports) or f"; it has {', '.join(list(ports)[:20])}"
        raise UsageError(printable(f"the model has no {kind} named '{name}'{hint}"))
    return ports[name]


def _check_code_page(path: Path) -> None:
    """Refuse a path that Windows' code page cannot spell, since MNN would open a look-alike."""
    try:
        str(path).encode("mbcs" if sys.platform == "win32" else "utf-8")
    except UnicodeEncodeError:
        raise UsageError(printable(f"MNN cannot open the path {path}; give the model one in ASCII")) from None
