"""The runtime that a file is written for, and the kind of thing that can be wrong with one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, Literal, NamedTuple

from onnx2mnn.transforms.ir import Primitive
from onnx2mnn.transforms.options import Options, release_of


class Effect(Enum):
    """What a quirk does to a model. A crash counts as a wrong value, and a kernel that cannot be used as missing."""

    WRONG_VALUE = "wrong value"
    ROUNDING = "rounding"
    MISSING_KERNEL = "missing kernel"
    SLOWNESS = "slowness"


class Target(NamedTuple):
    release: tuple[int, ...] = (3, 6, 1)
    device: Literal["cpu", "gpu"] = "cpu"
    precision: Literal["fp32", "fp16"] = "fp32"
    ignored: frozenset[str] = frozenset()
    """The quirks that it is taken not to have, which is how a guard is switched off."""

    @staticmethod
    def from_options(options: Options) -> Target:
        target = Target(
            device="gpu" if options.target == "gpu" else "cpu",
            precision="fp16" if options.target == "arm-fp16" else "fp32",
        )
        return target._replace(release=release_of(options.target_version)) if options.target_version else target

    def has(self, quirk: Quirk) -> bool:
        return quirk.on(self) and quirk.name not in self.ignored

    def avoids(self, quirk: Quirk) -> bool:
        """Whether a way round that costs nothing is taken. It is, whether or not the target has the quirk."""
        return quirk.name not in self.ignored


def every_target(target: Target) -> bool:
    """all"""
    return True


def fast_math_builds(target: Target) -> bool:
    """iOS, and before 3.2"""
    return True  # any file may end up on iOS


def misreads_gru_bias(target: Target) -> bool:
    """before 3.4"""
    return True  # the way round costs nothing


def only_3_4(target: Target) -> bool:
    """3.4"""
    return True  # the way round costs one copy


def before_3_6(target: Target) -> bool:
    """before 3.6"""
    return target.release < (3, 6)


def arm_fp16(target: Target) -> bool:
    """arm-fp16"""
    return target.precision == "fp16"


def cpu(target: Target) -> bool:
    """cpu"""
    return target.device == "cpu"


def gpu(target: Target) -> bool:
    """gpu"""
    return target.device == "gpu"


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
    on: Callable[[Target], bool] = every_target
    """Whether a target has it. The function's docstring names those targets."""
    way_round: str = ""
    """What is done about it, unless the docstring of a guard says that."""
    withholds: type[Primitive] | None = None
    """A primitive that rules are not offered where the target has the quirk."""
