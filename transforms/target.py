"""Describes the runtime that a file is written for, or that a runner runs it on."""

from __future__ import annotations

from enum import Enum
from typing import Literal, NamedTuple, TypeAlias

from onnx2mnn.transforms.options import Options, parse_release

Precision: TypeAlias = Literal["fp32", "fp16"]
Release: TypeAlias = tuple[int, ...]
BackendName: TypeAlias = Literal["cpu", "opencl", "opencl-buffers", "opencl-images", "vulkan", "metal"]
"""How a user names the backend that is to run a file."""


class Backend(Enum):
    """One of the runtime's sets of kernels. The value is the name that users see."""

    CPU = "CPU"
    OPENCL_BUFFERS = "OpenCL (buffers)"
    OPENCL_IMAGES = "OpenCL (images)"
    METAL = "Metal"
    VULKAN_BUFFERS = "Vulkan (buffers)"
    VULKAN_IMAGES = "Vulkan (images)"


CPU = frozenset({Backend.CPU})
GPUS = frozenset(Backend) - CPU


class Target(NamedTuple):
    """The runtimes that a file must be right on: each of the `backends`, in this precision, from this release on."""

    backends: frozenset[Backend] = CPU
    precision: Precision = "fp32"
    release: Release = (3, 6, 1)
    static: bool = False
    """Whether the runtime is the smallest build, which needs the static form of a file."""
    ignored: frozenset[str] = frozenset()
    """The quirks, passes and rewrites that a developer or a test has switched off."""

    @staticmethod
    def from_options(options: Options) -> Target:
        backends = GPUS if options.target == "gpu" else CPU
        target = Target(backends, "fp16" if options.target == "arm-fp16" else "fp32", static=options.static)
        return target._replace(release=parse_release(options.target_version)) if options.target_version else target

    @property
    def is_half(self) -> bool:
        return self.precision == "fp16"

    @property
    def is_gpu(self) -> bool:
        return bool(self.backends & GPUS)

    @property
    def may_be_half(self) -> bool:
        """Whether the file must be right in half precision, in which a GPU computes unless the app says otherwise."""
        return self.is_half or self.is_gpu
