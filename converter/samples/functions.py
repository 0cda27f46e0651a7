"""Gets samples from the user's own code: a function that is named as `FILE.py:FUNCTION`, or a Python object."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from onnx2mnn.converter.load.faults import quote
from onnx2mnn.converter.providers.calls import describe_exception, find_source_file
from onnx2mnn.converter.samples.sources import SampleSource
from onnx2mnn.errors import UsageError, did_you_mean, printable
from onnx2mnn.option import need
from onnx2mnn.schema.lazy import Array


def label_source(source: SampleSource) -> str:
    return f"{source.path}:{source.item}" if source.path else f"inputs ({getattr(source.item, '__name__', 'given')})"


def call_sample_function(source: SampleSource) -> Iterator[dict[str, Array]]:
    """Call the function anew, and yield its samples. Arrays without names get those that `np.savez` would give."""
    label, count = label_source(source), 0
    with ExitStack() as stack:
        function = stack.enter_context(_load_function(source.path, source.item)) if source.path else source.item
        for count, sample in enumerate(_call(function, label, source.path), 1):
            if not isinstance(sample, Mapping):
                sample = {f"arr_{k}": x for k, x in enumerate(sample if isinstance(sample, tuple) else [sample])}
            # They are copied, because a function may fill one buffer again and again.
            yield {name: x.copy() for name, x in convert_to_arrays(f"{label}, sample {count}", sample).items()}
    need(count, f"{label} gave no sample; it must yield mappings from input names to arrays")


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
def _load_function(file: str, name: str) -> Iterator[object]:
    """Run a file from its source, as `python FILE` would but under another name, and give its function `name`."""
    module, folder = ModuleType(f"_onnx2mnn_samples_{os.urandom(6).hex()}"), os.path.dirname(os.path.realpath(file))
    module.__file__, known = os.path.abspath(file), set(sys.modules)
    sys.modules[module.__name__] = module
    sys.path.insert(0, folder)
    # A .pyc is trusted by the second of its source's last change, so it could hide an edit from a batch's cache.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with _blame_errors_on(file, file):
            exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))
        if not callable(function := vars(module).get(name)):
            hint = did_you_mean(name, [key for key, value in vars(module).items() if callable(value)])
            raise UsageError(printable(f"{file} has no function named {quote(name)}{hint}"))
        yield function
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        with suppress(ValueError):
            sys.path.remove(folder)
        # A batch's worker goes on to other files, whose neighbours may have the same names.
        for new in sys.modules.keys() - known:
            if new == module.__name__ or _is_neighbour(new, folder):
                del sys.modules[new]


def _is_neighbour(module: str, folder: str) -> bool:
    """Tell whether a module was imported from `folder` itself, and not from an environment that lies below it."""
    home = os.path.join(folder, module.partition(".")[0])
    file = str(getattr(sys.modules[module], "__dict__", {}).get("__file__"))
    return file == home + ".py" or (file.startswith(home + os.sep) and file.endswith(".py"))


@contextmanager
def _blame_errors_on(label: str, file: str | None) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UsageError(printable(f"{label} failed: {describe_exception(error, file)}")) from error
