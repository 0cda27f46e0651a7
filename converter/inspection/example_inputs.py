"""Makes up inputs for the program of `inspect --example`: a shape and a value that the file takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn import limits
from onnx2mnn.converter.runners.models import RunnableMnn
from onnx2mnn.converter.runners.protocol import RunSettings
from onnx2mnn.converter.runners.real import start_preferred_engine
from onnx2mnn.converter.samples.generated import find_fixed_value
from onnx2mnn.converter.samples.sizes import InputSpec, choose_shapes, propose_sizes
from onnx2mnn.converter.samples.uses import InputUse
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.metadata import State

_SECONDS = 60


class FilledInput(NamedTuple):
    """Describes an input whose elements all have one value."""

    name: str
    dtype: str
    shape: list[int]
    value: int


def find_stored_type(name: str) -> str:
    """Return the type in which the runtime takes or gives values of this type."""
    return "float32" if "float" in name else name if name in ("int8", "uint8") else "int32"


def make_example_inputs(facts: Mapping[str, Any]) -> tuple[list[FilledInput], str]:
    """Return inputs for the file that `facts` describe, and why it does not run on them, or else "".

    A model may take only some sizes of its dynamic dimensions, and only some integers, so it is run to find them.
    """
    candidates = list(_propose_inputs(facts))
    if len(candidates) == 1:
        return candidates[0], ""
    failures = []
    with ExitStack() as stack:
        try:
            side = RunnableMnn(read_model(facts["model"]), RunSettings())
            if engine := start_preferred_engine("mnn", None, _SECONDS):
                side.use(stack.enter_context(closing(engine)))
            for inputs in candidates:
                if not (failure := _try_inputs(inputs, side, [port["name"] for port in facts["outputs"]])):
                    return inputs, ""
                failures.append(failure)
                if side.hung:
                    break
        except CannotVerifyError as error:
            failures.append(f"it could not be tried: {error}")
    return candidates[0], failures[0]


def _propose_inputs(facts: Mapping[str, Any]) -> Iterator[list[FilledInput]]:
    """Yield sets of inputs to try, the likeliest first.

    Ones suit masks, scales and divisors. Zeros come second, for the indices of a table with one row.
    """
    specs = [InputSpec(p["name"], np.dtype(find_stored_type(p["type"])), p["shape"]) for p in facts["inputs"]]
    seen, starts = [], {item["input"]: State(onnx_type=0, **item) for item in facts["state"]}
    for integer in 1, 0:
        for wanted in propose_sizes(0, None):
            sizes, shapes = choose_shapes(specs, wanted, {})
            inputs = []
            for spec, shape in zip(specs, shapes):
                exact = spec.dtype.kind != "f"
                only = find_fixed_value(spec.name.lower(), exact, InputUse(frozenset(), None, False), sizes)
                value = (integer if exact else 1) if only is None or spec.dtype.itemsize == 1 else int(only)
                inputs.append(FilledInput(spec.name, spec.dtype.name, shape, value))
            known = {x.name: x.shape for x in inputs}
            inputs = [
                x._replace(shape=starts[x.name].find_start_shape(known), value=0) if x.name in starts else x
                for x in inputs
            ]
            if inputs not in seen:
                seen.append(inputs)
                yield inputs


def _try_inputs(inputs: list[FilledInput], side: RunnableMnn, outputs: list[str]) -> str:
    """Run the file on these inputs, and return what went wrong, or "" if nothing did."""
    if sum(math.prod(x.shape) for x in inputs) * 4 > limits.MAX_DATA_SET_BYTES:
        return "it could not be tried: they are too large"
    try:
        results = side.run({x.name: np.full(x.shape, x.value, x.dtype) for x in inputs}, outputs)
    except RuntimeFault as fault:
        return str(fault)
    return "it gives NaN" if any(y.dtype.kind == "f" and np.isnan(y).any() for y in results.values()) else ""
