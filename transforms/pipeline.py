"""Runs a model through the compiler, whose passes are listed here in their order.

`prepare_graph` lowers and simplifies a model, once. `compile_graph` makes a file's tables from that, as often as a
search wants.
"""

from __future__ import annotations

import gc
import importlib
import itertools
import os
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from onnx2mnn.errors import InternalError, Onnx2MnnError, Problem, RefusedError, printable
from onnx2mnn.transforms.backend import guards, layout, module_api
from onnx2mnn.transforms.backend.alarms.exact_layers import make_layers_exact
from onnx2mnn.transforms.backend.alarms.raising import raise_alarms
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.emit import emit
from onnx2mnn.transforms.backend.fallbacks import note_fallbacks
from onnx2mnn.transforms.backend.guarding import Guard, Stage
from onnx2mnn.transforms.backend.guards.recurrent import run_in_steps
from onnx2mnn.transforms.backend.half import rescaling, risks
from onnx2mnn.transforms.backend.half.pinning import pin_slow_kernels, pin_to_float32
from onnx2mnn.transforms.backend.half.subgraphs import guard_subgraphs
from onnx2mnn.transforms.backend.kernels import (
    blocking,
    composites,
    denormals,
    engine,
    extremes,
    folding,
    framing,
    fused,
    gelu,
    gpu_layers,
    hard_swish,
    int8,
    interleaving,
    lookups,
    lstm_tables,
    masked_rows,
    merging,
    products,
    resizing,
    rounding,
    snake,
    startup,
    tiling,
    toom_cook,
    upsampling,
    winograd,
)
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.backend.residency import keep_on_one_side
from onnx2mnn.transforms.backend.shared_layers import share_layers
from onnx2mnn.transforms.backend.storage import sparing, substitution, weights
from onnx2mnn.transforms.backend.wide.widening import carry_wide_numbers
from onnx2mnn.transforms.frontend.interface import Interface
from onnx2mnn.transforms.frontend.model import OnnxModel, lower_model
from onnx2mnn.transforms.frontend.registry import Registry, builtin_registry
from onnx2mnn.transforms.ir import Context, Graph, Program, Refusal, dims, ops
from onnx2mnn.transforms.ir.checker import check_graph
from onnx2mnn.transforms.ir.context import Progress, ignore_progress
from onnx2mnn.transforms.ir.copying import copy_program
from onnx2mnn.transforms.ir.facts import infer_facts
from onnx2mnn.transforms.ir.rewriting import Rewrite, Sweep, prune, rewrites_in
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.passes.simplify import activations, algebra, attention, channels, fusion, norms, sinking, views
from onnx2mnn.transforms.target import Target


class Pass(NamedTuple):
    """One step of the compiler: a sweep of `rewrites`, or else a `function`, which may return reasons to refuse."""

    name: str
    rewrites: Sequence[Rewrite] = ()
    function: Callable[[Compilation], list[Problem] | None] | None = None
    only_if: Callable[[Graph], bool] | None = None
    """A quick test that spares most graphs the pass."""
    continues_lowering: bool = False
    """Whether the ops that it builds count as if the rules had built them. See `Sweep`."""


_GUARD_MODULES = [module.name for module in pkgutil.iter_modules(guards.__path__, f"{guards.__name__}.")]
_GUARDS = [item for item in rewrites_in(*map(importlib.import_module, _GUARD_MODULES)) if isinstance(item, Guard)]


def _list_guards(*stages: Stage) -> list[Rewrite]:
    """List the guards of these stages, one stage after the other."""
    return [item for stage in stages for item in _GUARDS if item.stage == stage]


def _infer_facts(context: Context) -> None:
    """Infer the facts of all values. Unused ops are dropped first, since they say nothing about their operands."""
    prune(context.graph)
    infer_facts(context.graph)


def _assign_ids(context: Context) -> None:
    prune(context.graph)
    context.assign_ids()


def _step_recurrent_layers(context: Compilation) -> None:
    if context.plan.steps_recurrent:
        context.note("half-precision", "its recurrent layers run step by step, since their kernels cannot be pinned")
        stepping = Rewrite("steps", ops.Recurrent, run_in_steps)
        Sweep([stepping, products.convolve_by_constant_matrix, *rewrites_in(fusion, views)], Counter())(context)


def _make_static(context: Compilation) -> None:
    if context.target.static:
        from onnx2mnn.transforms.backend.static import make_static  # few conversions need its many rules

        make_static(context)


SIMPLIFYING = (
    Pass("spell-out", [*_list_guards("first"), *rewrites_in(resizing)], continues_lowering=True),
    Pass("carry-wide-numbers", function=carry_wide_numbers),
    Pass("legalize", [*_list_guards("early"), *rewrites_in(composites)], continues_lowering=True),
    Pass("infer-facts", function=_infer_facts),
    Pass(
        "recognize",
        [*rewrites_in(activations, norms, algebra, views), products.multiply_by_reciprocal, *rewrites_in(masked_rows)],
    ),
    Pass("channels-first", rewrites_in(channels, views), only_if=channels.has_channels_last),
    Pass("fuse", [*rewrites_in(attention, fusion, sinking, views, interleaving), products.convolve_by_constant_matrix]),
    Pass("make-layers-exact", function=make_layers_exact),
    Pass("assign-ids", function=_assign_ids),
)
COMPILING = (
    Pass("infer-facts-for-forms", function=_infer_facts, only_if=winograd.has_candidates),
    Pass("share-out-weights", function=toom_cook.share_out_weights),
    Pass(
        "choose-kernels",
        [
            *rewrites_in(lookups, merging, tiling, upsampling, framing, folding, toom_cook, extremes, startup),
            *rewrites_in(gpu_layers, gelu, fused, int8),
            products.read_transposed,
        ],
    ),
    Pass("assign-ids-for-weights", function=_assign_ids),
    Pass("spare-small-kernels", function=sparing.spare_smallest_kernels),
    Pass("substitute-weights", function=substitution.substitute_weights),
    Pass("step-recurrent-layers", function=_step_recurrent_layers),
    Pass("assign-ids-for-scaling", function=_assign_ids),
    Pass("rescale", function=rescaling.rescale),
    Pass("choose-engine-kernels", function=engine.choose_engine_kernels, only_if=engine.is_for_engine),
    Pass("infer-facts-for-kernels", function=_infer_facts, only_if=winograd.has_candidates),
    Pass("store-weights", rewrites_in(rounding, winograd, blocking, weights, denormals)),
    Pass("infer-facts-again", function=_infer_facts),
    Pass("note-half-precision", function=risks.note_half_precision_risks),
    Pass("raise-alarms", function=raise_alarms),
    Pass("store-constants", function=weights.shrink_constants),
    Pass("find-need-for-modules", function=module_api.find_need_for_modules),
    Pass("guard-late", [*_list_guards("late"), *rewrites_in(snake)]),
    Pass("guard", [*_list_guards("early", "last"), composites.spell_stride]),
    Pass("prune-guarded", function=lambda context: prune(context.graph)),
    Pass("note-module-api", function=module_api.note_module_api),
    Pass("lay-out", function=lambda context: layout.lay_out(context.graph)),
    Pass("guard-copies", [*_list_guards("laid-out"), *rewrites_in(hard_swish, lstm_tables)]),
    Pass("emit", function=emit),
    Pass("guard-subgraphs", function=guard_subgraphs),
    Pass("keep-on-one-side", function=keep_on_one_side),
    Pass("note-fallbacks", function=note_fallbacks),
    Pass("pin-slow-kernels", function=pin_slow_kernels),
    Pass("pin", function=pin_to_float32),
    Pass("share-layers", function=share_layers),
    Pass("make-static", function=_make_static),
)
PASSES = SIMPLIFYING + COMPILING


@dataclass
class Pipeline:
    """Runs passes. The fields are for developers; `python -m onnx2mnn.converter.cli.passes` has a flag for each."""

    disabled: frozenset[str] = frozenset()
    """The passes, rewrites and quirks to leave out."""
    check: bool = field(default_factory=lambda: bool(os.environ.get("ONNX2MNN_CHECK_IR")))
    """Whether the graph is checked after every pass."""
    after: Callable[[str, Graph], None] | None = None
    """Is shown the graph after `lower`, and after every pass."""
    fired: Counter[str] = field(default_factory=Counter)
    progress: Progress = ignore_progress

    def run(self, passes: Iterable[Pass], context: Compilation) -> None:
        context.target = context.target._replace(ignored=context.target.ignored | self.disabled)
        with _blaming_the_node(context):
            for step in passes:
                if step.name not in context.target.ignored and (problems := self._run_pass(step, context)):
                    raise RefusedError(context.name, problems)
                self.inspect(step.name, context.graph)

    def _run_pass(self, step: Pass, context: Compilation) -> list[Problem] | None:
        if step.only_if and not step.only_if(context.graph):
            return None
        if step.function:
            return step.function(context)
        rewrites = [item for item in step.rewrites if _is_enabled(item, context.target)]
        if rewrites:
            Sweep(rewrites, self.fired, step.continues_lowering)(context)
        return None

    def inspect(self, name: str, graph: Graph) -> None:
        """Show the graph to `after` and check it, if either was asked for. `name` is the pass that has just run."""
        if self.after:
            self.after(name, graph)
        if self.check:
            try:
                check_graph(graph)
            except (AssertionError, Refusal) as fault:
                raise InternalError(printable(f"the graph is malformed after the pass {name}: {fault}")) from fault


def _is_enabled(item: Rewrite, target: Target) -> bool:
    return item.quirk.is_guarded_for(target) if isinstance(item, Guard) else item.name not in target.ignored


@contextmanager
def _blaming_the_node(context: Context) -> Iterator[None]:
    """Report a refusal or a bug of ours with the node that was being worked on."""
    try:
        yield
    except Refusal as refusal:
        problem = Problem(refusal.reason, refusal.cause, refusal.remedy, *context.origin)
        raise RefusedError(context.name, [problem]) from None
    except (Onnx2MnnError, MemoryError, OSError):
        raise
    except Exception as error:
        raise context.origin.bug(error) from error


@contextmanager
def pause_collector() -> Iterator[None]:
    """Pause the cycle collector, which would scan the growing graph again and again and find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@pause_collector()
def prepare_graph(
    source: OnnxModel,
    options: Options,
    registry: Registry | None = None,
    interface: Interface | None = None,
    pipeline: Pipeline | None = None,
    target: Target | None = None,
) -> Compilation:
    """Lower a model, give it its interface and simplify it. Raises `RefusedError` with every problem."""
    interface, pipeline = interface or Interface(), pipeline or Pipeline()
    lowered = lower_model(source, registry or builtin_registry(), options, interface, pipeline.progress)
    with _blaming_the_node(lowered):
        interface.rebind(lowered)
    pipeline.inspect("lower", lowered.graph)
    parts = {item.name: getattr(lowered, item.name) for item in fields(Context)}
    context = Compilation(**parts, target=target or Target.from_options(options))
    pipeline.run(SIMPLIFYING, context)
    return context


@pause_collector()
def compile_graph(
    program: Program, target: Target, plan: Plan, pipeline: Pipeline | None = None, stop_before: str = ""
) -> Compilation:
    """Make the tables of a file, whose weights are still unread. It changes none of its arguments.

    A search that needs the graph or the net as some pass finds it names that pass in `stop_before`.
    """
    pipeline = pipeline or Pipeline()
    context = Compilation(program.options, progress=pipeline.progress, target=target, plan=plan)
    copy_program(program, context)
    with dims.private_atoms():
        pipeline.run(itertools.takewhile(lambda step: step.name != stop_before, COMPILING), context)
    return context
