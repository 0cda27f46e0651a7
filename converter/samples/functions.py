"""Gets samples from the user's own code: a function that is named as `FILE.py:FUNCTION`, or a Python object."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from onnx2mnn.converter.io.child import Child, ChildFailure, make_server_command
from onnx2mnn.converter.load.faults import quote
from onnx2mnn.converter.providers.calls import describe_exception, find_source_file
from onnx2mnn.converter.samples.sources import SampleSource
from onnx2mnn.errors import UsageError, did_you_mean, printable
from onnx2mnn.option import need
from onnx2mnn.schema.lazy import Array

_PATIENCE = 7 * 24 * 3600
"""The seconds that one sample may take, which is no limit: a function may download its data first."""


def label_source(source: SampleSource) -> str:
    return f"{source.path}:{source.item}" if source.path else f"inputs ({getattr(source.item, '__name__', 'given')})"


def call_sample_function(source: SampleSource) -> Iterator[dict[str, Array]]:
    """Call the function anew, and yield its samples.

    One in a file runs in a child process, where neither its folder, its prints nor its imports can disturb us.
    """
    label = label_source(source)
    if not source.path:
        yield from _read_samples(source.item, label, "")
        return
    child = Child(make_server_command(Path(__file__), FunctionServer.__name__), own_group=True)
    try:
        child.start()
        answer = child.call("start", source.path, source.item, timeout=_PATIENCE)
        while isinstance(answer, dict):
            yield answer
            answer = child.call("take_next", timeout=_PATIENCE)
    except ChildFailure as failure:
        answer = f"{label} failed: {failure}"
    finally:
        child.stop()
    if answer:
        raise UsageError(printable(answer))


class FunctionServer:
    """Runs a file's sample function in the child. Each answer is a sample, the text of an error, or None at the end."""

    def start(self, file: str, name: str) -> dict[str, Array] | str | None:
        def read() -> Iterator[dict[str, Array]]:
            yield from _read_samples(_load_function(file, name), f"{file}:{name}", file)

        self._samples = read()
        return self.take_next()

    def take_next(self) -> dict[str, Array] | str | None:
        try:
            return next(self._samples, None)
        except UsageError as error:
            return str(error)


def _read_samples(function: object, label: str, file: str) -> Iterator[dict[str, Array]]:
    """Yield a function's samples. Arrays without names get those that `np.savez` would give."""
    count = 0
    for count, sample in enumerate(_call(function, label, file), 1):
        if not isinstance(sample, Mapping):
            sample = {f"arr_{k}": x for k, x in enumerate(sample if isinstance(sample, tuple) else [sample])}
        # They are copied, because a function may fill one buffer again and again.
        yield {name: x.copy() for name, x in convert_to_arrays(f"{label}, sample {count}", sample).items()}
    need(count, f"{label} gave no sample; it must yield mappings from input names to arrays")


def _load_function(file: str, name: str) -> object:
    """Run a file from its source, and return its function `name`.

    The module is named after the file, so that the workers which it spawns can import it.
    """
    stem = Path(file).stem
    module = ModuleType(stem if stem.isidentifier() and stem not in sys.modules else "_onnx2mnn_samples")
    module.__file__, sys.modules[module.__name__] = os.path.abspath(file), module
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    # A .pyc is trusted by the second of its source's last change, so it could hide an edit from a batch's cache.
    sys.dont_write_bytecode = True
    with _blame_errors_on(file, file):
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))
    if not callable(function := vars(module).get(name)):
        hint = did_you_mean(name, [key for key, value in vars(module).items() if callable(value)])
        raise UsageError(printable(f"{file} has no function named {quote(name)}{hint}"))
    return function


def convert_to_arrays(where: str, given: Mapping[Any, Any]) -> dict[str, Array]:
    arrays = {}
    for name, values in given.items():
        try:
            arrays[name] = np.asarray(values)
        except (RuntimeError, TypeError, ValueError) as error:
            cause = f"the values of {quote(str(name))} are not an array: {error}"
            raise UsageError(printable(f"{where}: {cause}")) from None
    return arrays


def _call(function: Any, label: str, file: str) -> Iterator[object]:
    with _blame_errors_on(label, file or find_source_file(function)):
        result = function() if callable(function) else function
        if result is not None:
            yield from [result] if isinstance(result, Mapping | np.ndarray) else result


@contextmanager
def _blame_errors_on(label: str, file: str | None) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UsageError(printable(f"{label} failed: {describe_exception(error, file)}")) from error
