"""Defines the classes that take the place of ONNX Runtime's session in an app.

They only pass messages. A server in onnx2mnn's own Python, one for each process of the app, does the work.
"""

from __future__ import annotations

import json
import os
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from .bindings import Binding, WatchedBinding, to_array

_FOLDER = os.environ.get("ONNX2MNN_APP", "")
"""The private folder that the command shares with the app. It is read now, in case the app changes its environment."""
_NO_LIMIT = 1e6  # seconds


class Onnx2MnnError(RuntimeError):
    """A model has no converted file, or the file does not run on these inputs."""


class _Server:
    """Calls this process's server, which starts with the first call and ends with the process."""

    def __init__(self, wire: Any) -> None:
        with open(os.path.join(_FOLDER, "settings.json"), encoding="utf-8") as file:
            self.settings = json.load(file)
        self._wire = wire
        self._started: list[Any] = []  # a forked child must not close or flush its parent's pipes
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def _start(self) -> None:
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        environment, pipe = {**inherited, **self.settings["environment"]}, subprocess.PIPE
        self._process = subprocess.Popen(self.settings["command"], stdin=pipe, stdout=pipe, env=environment)
        self._started.append(self._process)

    def call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            try:
                if self._process is None:
                    self._start()
                self._wire.send(self._process.stdin, [method, arguments, _NO_LIMIT])
                is_done, answer = self._wire.receive(self._process.stdout)
            except BaseException as error:  # after Ctrl-C too, since half a message would confuse the next call
                process, self._process = self._process, None
                if process:
                    process.kill()
                if not isinstance(error, (OSError, ValueError)):
                    raise
                is_done, answer = False, f"the process that serves the models has crashed, or cannot start ({error})"
        if not is_done:
            raise Onnx2MnnError(answer)
        return answer


def _report_problem(error: Exception) -> None:
    """Leave a line for the command to show at the end. The app may swallow the error, or never see it."""
    with suppress(OSError), open(os.path.join(_FOLDER, "problems.jsonl"), "a", encoding="utf-8") as file:
        file.write(json.dumps(str(error)) + "\n")


def _locate(model: Any) -> bytes | str:
    return bytes(model) if isinstance(model, (bytes, bytearray)) else os.path.abspath(os.fspath(model))


def _to_arrays(feeds: Any) -> dict[str, Any]:
    return {name: to_array(value) for name, value in feeds.items() if value is not None}


def make_class(original: Any, wire: Any) -> Any:
    """Return the class that stands for `original` under the running command."""
    server = _Server(wire)
    made = (_make_recorder if server.settings["records"] else _make_stand_in)(original, server)
    made.__name__ = made.__qualname__ = original.__name__
    made.__module__ = original.__module__
    return made


def _make_recorder(original: Any, server: _Server) -> Any:
    class Recorder(original):  # type: ignore[misc]
        """Runs on ONNX Runtime, and shows the server each call that succeeds. No fault of ours reaches the app."""

        def __init__(self, path_or_bytes: Any, *arguments: Any, **keywords: Any) -> None:
            super().__init__(path_or_bytes, *arguments, **keywords)
            self._recorded_as = None
            try:
                self._recorded_as = server.call("open", _locate(path_or_bytes), self.get_modelmeta().graph_name)
            except Exception as error:
                _report_problem(error)

        def _call_and_record(self, call: Callable[[], Any], read: Callable[[], dict[str, Any]]) -> Any:
            """Make a call, whose inputs are read first since a bound output may replace one."""
            feeds = self._attempt(read)
            outputs = call()
            self._attempt(lambda: server.call("add", self._recorded_as, feeds))
            return outputs

        def _attempt(self, step: Callable[[], Any]) -> Any:
            try:
                return step() if self._recorded_as else None
            except Exception as error:
                self._recorded_as = None
                _report_problem(error)

        def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            call = partial(super().run, output_names, input_feed, run_options)
            return self._call_and_record(call, lambda: _to_arrays(input_feed))

        def run_with_ort_values(self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
            call = partial(super().run_with_ort_values, output_names, input_dict_ort_values, run_options)
            return self._call_and_record(call, lambda: _to_arrays(input_dict_ort_values))

        def io_binding(self) -> WatchedBinding:
            return WatchedBinding(super().io_binding())

        def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> Any:
            call = partial(super().run_with_iobinding, getattr(iobinding, "real", iobinding), run_options)
            return self._call_and_record(call, lambda: iobinding.noted.read_inputs())

    return Recorder


def _make_stand_in(original: Any, server: _Server) -> Any:
    class StandIn:
        """Runs the model's converted file. With --compare ONNX Runtime runs too, but the app never gets its results."""

        def __init__(self, path_or_bytes: Any, sess_options: Any = None, *arguments: Any, **keywords: Any) -> None:
            model, self._sess_options = _locate(path_or_bytes), sess_options
            self._model_path = None if isinstance(model, bytes) else model  # Optimum reads it
            try:
                self._facts = server.call("open", model, getattr(sess_options, "intra_op_num_threads", 0))
            except Onnx2MnnError as error:
                _report_problem(error)
                raise
            self._twin = (
                original(path_or_bytes, sess_options, *arguments, **keywords) if server.settings["compares"] else None
            )

        def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            expected = self._twin.run(output_names, input_feed, run_options) if self._twin else None
            return server.call("run", self._facts["key"], list(output_names or ()), _to_arrays(input_feed), expected)

        def run_with_ort_values(self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
            from onnxruntime import OrtValue

            outputs = self.run(output_names, _to_arrays(input_dict_ort_values), run_options)
            return [OrtValue.ortvalue_from_numpy(array) for array in outputs]

        def io_binding(self) -> Binding:
            return Binding()

        def run_with_iobinding(self, iobinding: Binding, run_options: Any = None) -> None:
            iobinding.run(self)

        def _list_ports(self, kind: str) -> list[Any]:
            return [SimpleNamespace(**port) for port in self._facts[kind]]

        def get_inputs(self) -> list[Any]:
            return self._list_ports("inputs")

        def get_outputs(self) -> list[Any]:
            return self._list_ports("outputs")

        def get_overridable_initializers(self) -> list[Any]:
            return self._list_ports("optional")

        def get_modelmeta(self) -> Any:
            return SimpleNamespace(**self._facts["metadata"])

        def get_providers(self) -> list[str]:
            return list(self._facts["providers"])

        def get_provider_options(self) -> dict[str, Any]:
            return {name: {} for name in self._facts["providers"]}

        def get_session_options(self) -> Any:
            from onnxruntime import SessionOptions

            return self._sess_options or SessionOptions()

        def set_providers(self, *_: Any, **__: Any) -> None:
            """Do nothing, since the file decides where it runs."""

        enable_fallback = disable_fallback = set_providers

        def __getattr__(self, name: str) -> Any:
            advice = "; under `onnx2mnn run`, call run() instead" if hasattr(original, name) else ""
            raise AttributeError(f"a session on MNN has no attribute {name!r}{advice}")

    return StandIn
