"""The repair of a model for `--target arm-fp16`: measure, rescale, pin, and say what was done."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from onnx2mnn import limits
from onnx2mnn.converter.half.search import fewest_pins, units_of
from onnx2mnn.converter.half.trials import DEEP_LIMIT, Case, Feeds, Trials
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema import metadata
from onnx2mnn.schema.net import Net
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.half.pins import Pin, Tensors, graphs_of, with_pins
from onnx2mnn.transforms.backend.half.ranges import HEADROOM, pins_by_bounds
from onnx2mnn.transforms.backend.half.rescaling import WINOGRAD_GAIN, Scaling, exponent_for
from onnx2mnn.transforms.ir import Context, Primitive, Value
from onnx2mnn.transforms.ir.ops import Recurrent

Samples = Callable[[], Iterable[Feeds]]
"""Reads the samples anew at each call."""

_MARGIN = 0.7
"""The share of the tolerance that the simulation may use. The device rounds in another order."""
_LAST_MARGIN = 0.9
"""The same, for a model that no pins bring within `_MARGIN`."""
_BEYOND_HELP = 10
"""If the best pins leave this many times the tolerance, the file gets none."""
_RECURRENT = frozenset[type[Primitive]](Recurrent.__subclasses__())


def repaired(net: Net, context: Context, build: Callable[[Context], Net], samples: Samples | None) -> Net:
    """`net`, which `build` has made in `context`, with what it needs to hold in half precision."""
    if samples is None:
        return _by_bounds(net, context, "it had no samples; give some with --inputs")
    if Encoded(net).size > limits.MAX_FILE_BYTES:
        return _by_bounds(net, context, "it is too large to simulate")
    try:
        return _by_samples(net, context, build, samples)
    except (RuntimeFault, CannotVerifyError) as error:
        context.needs_float32(f"a part that cannot be simulated ({error})", "")
        return _by_bounds(net, context, "the samples could not be run")


def _by_bounds(net: Net, context: Context, why: str) -> Net:
    pins = pins_by_bounds(context, net, graphs_of(net))
    context.note("half-precision", f"only bounds say what fits half precision, because {why}")
    _note_pins(context, net, pins)
    return with_pins(net, pins)


def _by_samples(net: Net, context: Context, build: Callable[[Context], Net], samples: Samples) -> Net:
    def built(withheld: frozenset[type[Primitive]], peaks: Mapping[int, float]) -> tuple[Net, Trials, Case | None]:
        context.restart()
        context.withheld, context.state[Scaling] = withheld, Scaling(peaks)
        trials = Trials(net := build(context))
        return net, trials, _worst_case(trials, frozenset(), samples, HEADROOM, _MARGIN, context)

    trials, withheld = Trials(net), frozenset[type[Primitive]]()
    failing = _worst_case(trials, frozenset(), samples, HEADROOM, _MARGIN, context)
    is_recurrent = any(isinstance(op.prim, Recurrent) for op in context.graph.walk())
    if failing and is_recurrent and (fused := _best_error(trials, failing)) > _LAST_MARGIN:
        net, trials, failing = built(withheld := _RECURRENT, {})
        if failing and _best_error(trials, failing) >= fused:
            net, trials, failing = built(withheld := frozenset(), {})
    if failing and (peaks := _large_values(trials, context)):
        net, trials, failing = built(withheld, peaks)
    if withheld:
        context.note("half-precision", "its recurrent layers run step by step, since their kernels cannot be pinned")
    _note_scaling(context, context.shared(Scaling))
    pins = _for_unreached_graphs(net, trials, context)
    pins |= _pins(trials, failing, samples, context) if failing else set()
    _note_pins(context, net, pins)
    if not any(note.topic == "fp32-only" for note in context.notes):
        measure = f", to a relative L2 error of {DEEP_LIMIT}" * trials.is_deep
        context.note("half-precision", f"on the samples it holds in simulated half precision{measure}")
        metadata.amend(net, precision="fp16")
    return with_pins(net, pins)


def _for_unreached_graphs(net: Net, trials: Trials, context: Context) -> set[Pin]:
    """The samples speak for the graphs that they run. The others go by bounds, and keep their notes."""
    unreached = {name: graph for name, graph in graphs_of(net).items() if name not in trials.reached}
    pins = pins_by_bounds(context, net, unreached)
    ops = [op for graph in unreached.values() for op in graph.ops if op.type not in ("Const", "Input")]
    context.withdraw("fp32-only", keeping={op.name for op in ops})
    for op in ops:
        context.note("half-precision", "no sample runs this subgraph, so only bounds say what fits in it", op.name)
    return pins


def _every_pin(trials: Trials) -> frozenset[Pin]:
    return frozenset(pin for unit in units_of(trials.net, trials.peaks) for pin in unit)


def _best_error(trials: Trials, case: Case) -> float:
    return trials.error(_every_pin(trials), [case], 1)


def _worst_case(
    trials: Trials, pins: Collection[Pin], samples: Samples, headroom: float, limit: float, context: Context
) -> Case | None:
    """The sample with the largest error, if that is beyond `limit`. No other is kept in memory."""
    worst = None
    for number, feeds in enumerate(samples(), 1):
        context.progress(f"simulating half precision on sample {number}")
        case = trials.case(feeds)
        if (error := trials.error(pins, [case], headroom)) > limit:
            worst, limit = case, error
    return worst


def _pins(trials: Trials, failing: Case, samples: Samples, context: Context) -> frozenset[Pin]:
    """Search on the worst sample, and again with each sample that the result then fails on."""
    units, everything, cases = units_of(trials.net, trials.peaks), _every_pin(trials), [failing]
    while True:

        @functools.cache
        def error(pins: frozenset[Pin], headroom: float) -> float:
            context.progress(f"searching for the ops that need float32: trial {error.cache_info().misses}")
            return trials.error(pins, cases, headroom)

        headroom = HEADROOM if error(everything, HEADROOM) <= max(_MARGIN, error(everything, 1)) else 1
        best = error(everything, headroom)
        limit = _MARGIN if best <= _MARGIN else _LAST_MARGIN if best <= _LAST_MARGIN else 1.25 * best
        if best > _BEYOND_HELP:
            pins = frozenset[Pin]()
            break
        pins = fewest_pins(units, functools.partial(error, headroom=headroom), limit)
        if not (another := _worst_case(trials, pins, samples, headroom, limit, context)):
            break
        cases.append(another)
    if best > _LAST_MARGIN:
        _warn(trials, everything, max(cases, key=lambda case: _best_error(trials, case)), best, context)
    return pins


def _warn(trials: Trials, pins: Collection[Pin], case: Case, best: float, context: Context) -> None:
    """Name the node that spoils the result even with every pin."""
    op = trials.blamed(pins, case)
    what = "an infinity, or a value that does not fit" if math.isinf(best) else "rounding that reaches the outputs"
    context.needs_float32(f"{what}, in an op that cannot be pinned to float32", op.name if op else "")


def _large_values(trials: Trials, context: Context) -> dict[int, float]:
    """The peaks of the values that may need scaling, by their numbers."""
    places = {
        value: (graph, index)
        for graph, indices in reversed(list(context.shared(Tensors).indices.items()))
        for value, index in indices.items()
    }
    peaks = {}
    for number, value in enumerate(context.shared(Scaling).values):
        peak = trials.peaks.get(places.get(_written(value, places), ("", -1)), 0)
        if math.isinf(peak) or exponent_for(peak * WINOGRAD_GAIN):
            peaks[number] = peak
    return peaks


def _written(value: Value, tensors: Collection[Value]) -> Value:
    """What later passes have put in the place of `value`, or the value that it is only another view of."""
    while value not in tensors and (value.replacement is not None or value.prim.moves):
        value = value.args[0] if value.replacement is None else value.replacement
    return value


def _note_scaling(context: Context, scaling: Scaling) -> None:
    count, most = len(scaling.exponents), 2 ** max(scaling.exponents.values(), default=0)
    for value in (scaling.values[number] for number in scaling.exponents):
        text = f"scaled {_counted(count, 'value')} down exactly, by up to {most:,}, to fit half precision"
        context.note("half-precision", text, value.op.origin.node if value.op else value.name or "")


def _note_pins(context: Context, net: Net, pins: Collection[Pin]) -> None:
    places = {(pin.graph, pin.tensor) for pin in pins}
    nodes: Sequence[str] = [
        op.name
        for name, graph in graphs_of(net).items()
        for op in graph.ops
        if any((name, index) in places for index in op.outputs or ())
    ]
    total = sum(len(graph.ops) for graph in graphs_of(net).values())
    for node in nodes:
        context.note("half-precision", f"pinned {len(nodes):,} of {_counted(total, 'op')} to float32", node)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
