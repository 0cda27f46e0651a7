"""Describes one fault of the runtime, and the targets that have it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal, NamedTuple

from onnx2mnn.transforms.target import CPU, GPUS, Backend, Precision, Release, Target


class Effect(Enum):
    """What a quirk does to a model. A crash counts as a wrong value, and a kernel that cannot be used as missing."""

    WRONG_VALUE = "wrong value"
    ROUNDING = "rounding"
    MISSING_KERNEL = "missing kernel"
    SLOWNESS = "slowness"


class Affected(NamedTuple):
    """The runtimes that have a quirk. `label` names them in the table of quirks."""

    label: str
    backends: frozenset[Backend] = frozenset(Backend)
    precision: Precision | None = None
    """The only precision in which they have it, if they do not have it in both."""
    since: Release = (0,)
    before: Release = (1000,)
    in_fast_math_builds: bool = False
    """Whether they have it only if they were built with fast math, as the runtime for iOS is."""
    mode: Literal["low-memory", "rearranged"] | None = None
    """Set if they have it only where the app asks for `Memory_Low`, or for a module's `rearrange`."""

    def includes(self, target: Target) -> bool:
        in_precision = self.precision in (None, target.precision) or target.is_gpu
        return in_precision and self.since <= target.release < self.before and bool(self.backends & target.backends)


ALL_TARGETS = Affected("all")
FAST_MATH_BUILDS = Affected("iOS, and before 3.2", in_fast_math_builds=True)
LOW_MEMORY = Affected("low-memory mode", mode="low-memory")
REARRANGED = Affected("modules with `rearrange`", mode="rearranged")
BEFORE_3_6 = Affected("before 3.6", before=(3, 6))
ARM_FP16 = Affected("arm-fp16", CPU, "fp16")
IN_HALF = Affected("arm-fp16 and gpu", precision="fp16")
ON_CPU = Affected("cpu", CPU)
ON_GPUS = Affected("gpu", GPUS)
GPUS_IN_HALF = Affected("gpu: in half precision", GPUS, "fp16")
OPENCL = Affected("gpu: OpenCL", frozenset({Backend.OPENCL_BUFFERS, Backend.OPENCL_IMAGES}))
OPENCL_IN_HALF = Affected("gpu: OpenCL in half precision", OPENCL.backends, "fp16")
VULKAN = Affected("gpu: Vulkan", frozenset({Backend.VULKAN_BUFFERS, Backend.VULKAN_IMAGES}))


def on_backends(*backends: Backend) -> Affected:
    return Affected(f"gpu: {', '.join(backend.value for backend in backends)}", frozenset(backends))


def on_backends_in_low_memory(*backends: Backend) -> Affected:
    affected = on_backends(*backends)
    return affected._replace(label=f"{affected.label}, in low-memory mode", mode="low-memory")


OPENCL_IMAGES = on_backends(Backend.OPENCL_IMAGES)
VULKAN_BUFFERS, VULKAN_IMAGES = on_backends(Backend.VULKAN_BUFFERS), on_backends(Backend.VULKAN_IMAGES)


class Quirk(NamedTuple):
    """One fault of the runtime."""

    name: str
    fault: str
    """One sentence."""
    effect: Effect = Effect.WRONG_VALUE
    shown_by: str = ""
    """For a wrong value: a smallest model that shows it, in ONNX's text syntax."""
    at: Sequence[Mapping[str, Any]] = ({},)
    """The calls that show it, in order. Each gives the inputs and named sizes that must not be left to chance."""
    options: Mapping[str, Any] = {}
    """The options of the conversion that shows it."""
    on: Affected = ALL_TARGETS
    way_round: str = ""
    """What is done about it, unless the docstring of a guard says that."""
    always_guarded: bool = False
    """Whether the way round costs so little that every target gets it."""
    is_erratic: bool = False
    """Whether it may not show, since it depends on the driver or on what memory held before."""

    @staticmethod
    def missing_on_gpus(name: str, fault: str, way_round: str = "") -> Quirk:
        """Describe a kernel that some GPU backend lacks."""
        return Quirk(name, fault, Effect.MISSING_KERNEL, on=ON_GPUS, way_round=way_round)

    @staticmethod
    def slowness(name: str, fault: str, on: Affected = ALL_TARGETS, way_round: str = "") -> Quirk:
        """Describe a kernel that is right but slow."""
        return Quirk(name, fault, Effect.SLOWNESS, on=on, way_round=way_round)

    def is_guarded_for(self, target: Target) -> bool:
        return (self.always_guarded or self.on.includes(target)) and self.name not in target.ignored
