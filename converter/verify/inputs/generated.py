"""Inputs that are valid for a model, made from a seed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from onnx2mnn import limits
from onnx2mnn.converter.load.graphs import declared_dims
from onnx2mnn.converter.verify.compare import is_exact
from onnx2mnn.converter.verify.inputs.sizes import InputSpec, Sizes, shapes_for, tries
from onnx2mnn.converter.verify.inputs.uses import Use, Uses
from onnx2mnn.errors import CannotVerifyError, printable
from onnx2mnn.schema.lazy import Array


def spec_of(info: ValueInfoProto) -> InputSpec:
    tensor = info.type.tensor_type
    try:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    except KeyError:
        dtype = np.dtype(object)
    if dtype.kind in "Oc":
        raise CannotVerifyError(printable(f"the input '{info.name}' is not a tensor of real numbers, as MNN needs"))
    return InputSpec(info.name, dtype, declared_dims(info))


class InputGenerator:
    """Generates inputs. `shapes` and `ranges`, both ends included, are what the user fixed, by input name."""

    def __init__(
        self,
        graph: GraphProto,
        specs: Sequence[InputSpec],
        shapes: Mapping[str, Sequence[int]],
        ranges: Mapping[str, tuple[float, float]],
        seed: int,
    ) -> None:
        self._specs, self._shapes, self._ranges, self._seed = specs, shapes, ranges, seed
        self._uses = Uses(graph)

    @property
    def is_dynamic(self) -> bool:
        small, large = (shapes_for(self._specs, Sizes(*[n] * len(Sizes._fields)), self._shapes)[1] for n in (1, 2))
        return small != large

    def candidates(self, run: int, first: Sizes | None) -> Iterator[tuple[Sizes, dict[str, Array]]]:
        """Inputs of ever other shapes for one run. `first` has the sizes that the model took in the first run."""
        tried = []
        for wanted in tries(run, first):
            sizes, shapes = shapes_for(self._specs, wanted, self._shapes)
            if shapes not in tried:
                tried.append(shapes)
                rng = np.random.default_rng([self._seed, run])
                yield sizes, {s.name: self._array(s, shape, sizes, rng) for s, shape in zip(self._specs, shapes)}

    def _array(self, spec: InputSpec, shape: list[int], sizes: Sizes, rng: np.random.Generator) -> Array:
        if math.prod(filter(None, shape)) * 8 > limits.MAX_DATA_SET_BYTES:
            raise CannotVerifyError(printable(f"the input '{spec.name}' of shape {shape} is too large to generate"))
        use, exact = self._uses.of(spec.name), is_exact(spec.dtype)
        if spec.name not in self._ranges and exact and re.search(r"position|^pos(_|$)", spec.name.lower()) and shape:
            start = sizes.past if any("past" in other.name for other in self._specs) else 0
            return np.broadcast_to((start + np.arange(shape[-1])) % (use.rows or 2**31), shape).astype(spec.dtype)
        low, high = self._ranges.get(spec.name) or _range(spec, use, sizes)
        if exact:
            return np.asarray(rng.integers(math.ceil(low), math.floor(high), shape, endpoint=True)).astype(spec.dtype)
        return np.asarray(rng.uniform(low, high, shape)).astype(spec.dtype)


def _range(spec: InputSpec, use: Use, sizes: Sizes) -> tuple[float, float]:
    name, exact = spec.name.lower(), is_exact(spec.dtype)
    if (fixed := _fixed_value(name, exact, use, sizes)) is not None:
        return fixed, fixed
    if spec.dtype.kind == "b":
        return 0, 1
    if not exact:
        positive = "positive" in use.roles or re.search(r"scale|speed|temperature|sigma|(^|_)(std|var|rate)", name)
        return (0, use.rows - 1) if use.rows else (0.5, 1) if positive else (-1, 1)
    bits = min(int(re.sub(r"\D", "", spec.dtype.name)), 32)  # the runtime has no wider integers
    least, most = (0, 2**bits - 1) if spec.dtype.name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    if use.rows:
        return 0, min(use.rows - 1, most)
    if "positive" in use.roles:
        return 1, min(3, most)
    if spec.dtype.itemsize == 1:
        return least, most
    return 0, 255 if re.search(r"byte|pixel|image", name) else 9 if re.search(r"input_ids|tokens", name) else 1


def _fixed_value(name: str, exact: bool, use: Use, sizes: Sizes) -> float | None:
    """The value of an input that has only one sensible value."""
    if "mask" in name or "ones" in use.roles:
        return 1
    if re.fullmatch(r"sr|sampl(e|ing)_?rate", name):
        return 16000
    if name == "use_cache_branch":
        return sizes.past > 0
    if exact and not use.rows and ("lengths" in use.roles or re.search(r"len(s|gths?)?(_|$)", name)):
        named = {"seqlens_k": sizes.total - 1, "total": sizes.total, "past": sizes.past}
        return next((size for word, size in named.items() if word in name), sizes.length)
    return None
