"""The passes between lowering and writing, as a list, and the means to watch them."""

from __future__ import annotations

import importlib
import os
import pkgutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx2mnn.errors import InternalError, Onnx2MnnError, Problem, printable
from onnx2mnn.transforms.backend import edges, guards, layout, module_api
from onnx2mnn.transforms.backend.alarms.exact_layers import make_layers_exact
from onnx2mnn.transforms.backend.alarms.raising import raise_alarms
from onnx2mnn.transforms.backend.guarding import Guard, Stage
from onnx2mnn.transforms.backend.half import rescaling
from onnx2mnn.transforms.backend.kernels import (
    blocking,
    composites,
    denormals,
    framing,
    fused,
    gelu,
    gpu_layers,
    hard_swish,
    int8,
    masked_rows,
    products,
    rounding,
    tiling,
    upsampling,
    winograd,
)
from onnx2mnn.transforms.backend.storage import feedback, substitution, weights
from onnx2mnn.transforms.backend.storage.plan import StoragePlan
from onnx2mnn.transforms.backend.target import Quirk, Target
from onnx2mnn.transforms.backend.wide.widening import carry_wide_numbers
from onnx2mnn.transforms.ir import Context, Graph, Refusal
from onnx2mnn.transforms.ir.checker import check_graph
from onnx2mnn.transforms.ir.facts import infer_facts
from onnx2mnn.transforms.ir.rewriting import Rewrite, Sweep, prune, rewrites_in
from onnx2mnn.transforms.passes.simplify import activations, algebra, attention, channels, fusion, norms, sinking, views


class Pass(NamedTuple):
    """A sweep of `rewrites` over the graph, or else `function`, which may find reasons to refuse the model."""

    name: str
    rewrites: Sequence[Rewrite] = ()
    function: Callable[[Context], list[Problem] | None] | None = None
    only_if: Callable[[Graph], bool] | None = None
    """A quick test that spares most graphs the pass."""


_GUARD_MODULES = [
    importlib.import_module(item.name) for item in pkgutil.iter_modules(guards.__path__, f"{guards.__name__}.")
]


def _guards(*stages: Stage) -> list[Rewrite]:
    return [
        item
        for stage in stages
        for item in rewrites_in(*_GUARD_MODULES)
        if isinstance(item, Guard) and item.stage == stage
    ]


def _infer_facts(context: Context) -> None:
    """An op that nothing uses can tell nothing about its operands, so those go first."""
    prune(context.graph)
    infer_facts(context.graph)


PASSES = (
    Pass("carry-wide-numbers", function=carry_wide_numbers),
    Pass("legalize", [*_guards("early"), *rewrites_in(composites)]),
    Pass("infer-facts", function=_infer_facts),
    Pass(
        "recognize",
        [*rewrites_in(activations, norms, algebra, views), products.multiply_instead, *rewrites_in(masked_rows)],
    ),
    Pass("channels-first", rewrites_in(channels, views), only_if=channels.has_channels_last),
    Pass("fuse", [*rewrites_in(attention, fusion, sinking, views), products.dense_as_convolution]),
    Pass("make-layers-exact", function=make_layers_exact),
    Pass("round-with-feedback", function=feedback.round_with_feedback),
    Pass("choose-kernels", rewrites_in(tiling, upsampling, framing, gpu_layers, gelu, fused, int8)),
    Pass("substitute-weights", function=substitution.substitute_weights),
    Pass("rescale", function=rescaling.rescale),
    Pass("infer-facts-for-kernels", function=_infer_facts, only_if=winograd.has_candidates),
    Pass("store-weights", rewrites_in(rounding, winograd, blocking, weights, denormals)),
    Pass("infer-facts-again", function=_infer_facts),
    Pass("note-half-precision", function=edges.note_half_precision_risks),
    Pass("raise-alarms", function=raise_alarms),
    Pass("store-constants", function=weights.small_constants),
    Pass("guard-late", _guards("late")),
    Pass("guard", [*_guards("early", "last"), composites.spell_stride]),
    Pass("prune-guarded", function=lambda context: prune(context.graph)),
    Pass("note-module-api", function=module_api.note_module_api),
    Pass("lay-out", function=lambda context: layout.lay_out(context.graph)),
    Pass("guard-copies", [*_guards("laid-out"), *rewrites_in(hard_swish)]),
)


@dataclass
class Pipeline:
    """Runs `PASSES`. The fields are for developers; `python -m onnx2mnn.converter.cli.passes` has a flag for each."""

    disabled: frozenset[str] = frozenset()
    """The passes, rewrites and quirks to leave out."""
    check: bool = field(default_factory=lambda: bool(os.environ.get("ONNX2MNN_CHECK_IR")))
    """Whether the graph is checked after every pass."""
    after: Callable[[str, Graph], None] | None = None
    """Is shown the graph after `lower`, and after every pass."""
    plan: StoragePlan | None = None
    """A storage plan in place of the one that the options give."""
    fired: Counter[str] = field(default_factory=Counter)

    def prepare(self, context: Context) -> None:
        """Tell `context` what it is converting for, before the model is lowered."""
        target = context.state[Target] = Target.from_options(context.options)._replace(ignored=self.disabled)
        context.state[StoragePlan] = self.plan or StoragePlan.from_options(context.options)
        quirks = [item for module in _GUARD_MODULES for item in vars(module).values() if isinstance(item, Quirk)]
        context.withheld |= frozenset(quirk.withholds for quirk in quirks if quirk.withholds and target.has(quirk))

    def run(self, context: Context) -> list[Problem]:
        """Make the lowered `context.graph` ready to be written, unless there are problems."""
        try:
            self._inspect("lower", context.graph)
            for step in PASSES:
                if step.name not in self.disabled and (problems := self._run(step, context)):
                    return problems
                self._inspect(step.name, context.graph)
        except Refusal as refusal:
            return [Problem(refusal.reason, refusal.cause, refusal.remedy, *context.origin)]
        except (Onnx2MnnError, MemoryError, OSError):
            raise
        except Exception as error:
            raise context.origin.bug(error) from error
        return []

    def _run(self, step: Pass, context: Context) -> list[Problem] | None:
        if step.only_if and not step.only_if(context.graph):
            return None
        if step.function:
            return step.function(context)
        target = context.shared(Target)
        rewrites = [
            item
            for item in step.rewrites
            if (target.has(item.quirk) if isinstance(item, Guard) else item.name not in self.disabled)
        ]
        if rewrites:
            Sweep(rewrites, self.fired, continues_lowering=step.name == "legalize")(context)
        return None

    def _inspect(self, name: str, graph: Graph) -> None:
        if self.after:
            self.after(name, graph)
        if self.check:
            try:
                check_graph(graph)
            except (AssertionError, Refusal) as fault:
                raise InternalError(printable(f"the graph is malformed after the pass {name}: {fault}")) from fault
