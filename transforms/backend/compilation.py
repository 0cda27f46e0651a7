"""Holds what the passes of the back end share: the target, the plan, and what earlier passes have made."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx2mnn.limits import MAX_FILE_BYTES
from onnx2mnn.schema.net import Net
from onnx2mnn.transforms.backend.dependence import DataValues
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Context, Size, Value
from onnx2mnn.transforms.target import Target


@dataclass(eq=False)
class Compilation(Context):
    """A program that is being compiled to a file. Once every pass has run, `net` has the file's tables."""

    target: Target = field(default_factory=Target)
    plan: Plan = field(default_factory=Plan)
    uses_int8_kernels: bool = False
    spare_weights: int = 0
    """How many more weights may be added for the sake of faster forms."""
    outbid: set[Value] = field(default_factory=set)
    """The convolutions that get none of those, since others gain more by them."""
    stream_ends: dict[str, Size] = field(default_factory=dict)
    """How much of each of the runtime's streams of random numbers has been used, by its distribution."""
    needs_modules: bool = False
    """Whether the Module API will split the model, so that a size may reach the GPU as a tensor."""
    from_data: DataValues = field(default_factory=DataValues)
    net: Net = field(default_factory=Net)
    tensors: Mapping[str, Mapping[Value, int]] = field(default_factory=dict)
    """For each graph of the net by its name, the index of the tensor that holds each value."""

    @functools.cached_property
    def from_required_data(self) -> DataValues:
        """The values that depend on data in a call that feeds no optional input."""
        return DataValues(self.defaults)


def compilation_of(b: Builder) -> Compilation:
    """Return the context of a builder that a pass of the back end was given."""
    assert isinstance(b.context, Compilation)
    return b.context


def is_guarded(b: Builder, quirk: Quirk) -> bool:
    """Return whether the file that `b` builds must avoid the quirk."""
    return quirk.is_guarded_for(compilation_of(b).target)


def may_need_weight_file(b: Builder) -> bool:
    """Return whether the constants are so large that the file may outgrow one flatbuffer. It errs towards yes."""
    return sum(x.const.nbytes for x in b.context.constants.values() if x.const and x.uses) > MAX_FILE_BYTES // 2


def depends_on_data(b: Builder, y: Value) -> bool:
    """Return whether `y` follows from more than shapes. A subgraph is given even the sizes as tensors."""
    return bool(b.parent) or y in compilation_of(b).from_data


def may_run_on_gpu(b: Builder, y: Value) -> bool:
    """Return whether a GPU may compute `y`. It computes even a size, if that is needed only in a later module."""
    return compilation_of(b).needs_modules or depends_on_data(b, y)
