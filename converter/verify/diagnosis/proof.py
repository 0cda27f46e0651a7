"""Proves that a miss is only rounding: a near tie, Winograd's kernels, or a model that amplifies any noise.

Every proof starts from the same fact: given the MNN side's own operands, each node is right to within rounding.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np
from onnx import NodeProto

from onnx2mnn.converter.accuracy.compare import (
    TensorComparison,
    Tolerance,
    compare,
    compare_quickly,
    find_value_range,
    is_exact,
    is_numeric,
)
from onnx2mnn.converter.accuracy.criteria import FULL, HALF, Accuracy
from onnx2mnn.converter.load.cutting import cut_model, find_needed_nodes
from onnx2mnn.converter.verify.diagnosis.noise import Movement, compute_distances, run_with_noise
from onnx2mnn.converter.verify.diagnosis.operators import NodeRoles
from onnx2mnn.converter.verify.diagnosis.ties import TieFollower
from onnx2mnn.converter.verify.diagnosis.tracing import NodeComparer, PairedRun, StopTracing, ToleranceFor, trace_values
from onnx2mnn.converter.verify.expectations import propagate_accuracies
from onnx2mnn.converter.verify.report import Excuse
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.onnx_graphs import all_nodes
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.naming import node_label
from onnx2mnn.schema.params import Conv

_WINOGRAD = 2e-3  # of a result's largest value: twice the worst that has been measured
_AGREEING = 50  # times a node's rounding: what may have built up in the operands of a near tie
_GROWTH = 10  # times its operands' error: a node that makes so much of it has magnified it
_MOST_FROM_WINOGRAD = _GROWTH * _WINOGRAD  # as a relative L2 error; any more has been magnified, by whatever node
_EXTREME, _MOST_LOSS = 10, 0.9  # on a probe, rounded weights may add so many times their usual error, up to so much


class Miss(NamedTuple):
    """Holds an output of the file, and the value that it should have had."""

    name: str
    got: Array
    want: Array


class Proof(NamedTuple):
    excuse: Excuse
    node: str = ""
    """Where it starts, if at one node."""


class Prover:
    """Proves misses of one run. `rounding` is the most that a sound node adds to the error."""

    def __init__(self, run: PairedRun, tolerance_for: ToleranceFor, rounding: float) -> None:
        self._run, self._tolerance_for, self._rounding = run, tolerance_for, rounding

    def prove(self, misses: Collection[Miss]) -> list[Proof | None]:
        """Return a proof for each miss, or None where there is none."""
        walk = self.walk_if_sound({miss.name for miss in misses})
        if walk is None or (walk.winograd and not self._passes_without_winograd(misses)):
            return [None] * len(misses)
        noise = _OutputNoise(self._run, [miss.name for miss in misses], self._rounding)
        return [self._prove(miss, walk, noise) for miss in misses]

    def walk_if_sound(self, outputs: Collection[str], op_accuracies: Sequence[Accuracy] = ()) -> _ProofWalk | None:
        """Compare the values that `outputs` are computed from. None if a node adds more than rounding.

        With `op_accuracies`, a node may also add what its own rounded weights can do to extreme operands.
        """
        run, nodes = self._run, self._run.onnx.proto.graph.node
        compared = {name for position in find_needed_nodes(nodes, outputs) for name in nodes[position].output}
        if not run.mnn.is_ours:
            compared &= trace_values(run, self._tolerance_for).shared.keys()
        ignored = {name for node in nodes for name in node.output} - compared
        walk = _ProofWalk(run, self._tolerance_for, ignored, self._rounding)
        walk.coarse = propagate_accuracies(run.mnn.file.net, op_accuracies, walk.trace.shared)
        walk.run()
        return walk if walk.is_sound and not walk.trace.fault and walk.outputs.keys() >= set(outputs) else None

    def _prove(self, miss: Miss, walk: _ProofWalk, noise: _OutputNoise) -> Proof | None:
        traced, settled, origin = walk.outputs[miss.name]
        if (tie := origin.tie) and self._agree(miss.name, miss.got, settled):
            clean = noise.clean[miss.name]  # the expected value may come from another engine, with ties of its own
            if self._agree(miss.name, clean, miss.want) or noise.covers(miss.name, clean, miss.want):
                return Proof("winograd", origin.winograd) if origin.has_wide_tie else Proof("near-tie", tie)
        if origin.winograd and not origin.magnified and self._is_like_the_traced_miss(miss, traced):
            return Proof("winograd", origin.winograd)
        if noise.covers(miss.name, miss.got, miss.want):
            return Proof("near-tie", tie) if is_exact(miss.want.dtype) else Proof("chaos")
        return None

    def _passes_without_winograd(self, misses: Collection[Miss]) -> bool:
        """Run the file on the bundled executor, whose convolutions are direct: a wrong weight misses there too."""
        direct = copy.copy(self._run.mnn)
        direct.runner = direct.bundled
        try:
            got = direct.run(self._run.feeds, [miss.name for miss in misses])
        except (RuntimeFault, CannotVerifyError):
            return False
        again = [miss._replace(got=got[miss.name]) for miss in misses]
        left = [miss for miss in again if not self._agree(*miss)]
        return not left or all(Prover(self._run._replace(mnn=direct), self._tolerance_for, self._rounding).prove(left))

    def _is_like_the_traced_miss(self, miss: Miss, traced: Array) -> bool:
        """Tell whether the walk saw this miss.

        It loads a new module, which may pick other tiles and so round otherwise.
        """
        if is_exact(traced.dtype):  # only a tie changes an integer
            return False
        if self._agree(miss.name, miss.got, traced):
            return True
        apart, seen = (compare(traced, other, Tolerance()) for other in (miss.got, miss.want))
        return apart.error <= 2 * seen.error < math.inf

    def _agree(self, name: str, got: Array, want: Array) -> bool:
        return not compare(got, want, self._tolerance_for(name, want.dtype)).problem


class _OutputNoise:
    """Measures how far noise moves some outputs. It makes no more runs than a question needs."""

    def __init__(self, run: PairedRun, names: list[str], rounding: float) -> None:
        self._run, self._names, self._rounding = run, list(dict.fromkeys(names)), rounding
        self._runs = run_with_noise(run, cut_model(run.onnx.proto, self._names), run.feeds, rounding)

    @functools.cached_property
    def clean(self) -> dict[str, Any]:
        return self._run.compute_onnx_values(self._names)

    @functools.cached_property
    def _movements(self) -> dict[str, Movement]:
        return {name: Movement(value) for name, value in self.clean.items()}

    def covers(self, name: str, a: Array, b: Array) -> bool:
        self._run.progress("running the ONNX model with noise")
        while not self._movements[name].covers(a, b, 10 * self._rounding):
            if (noisy := next(self._runs, None)) is None:
                return False
            for other, value in noisy.items():
                self._movements[other].add(value)
        return True


class _ErrorHistory(NamedTuple):
    """Records what lies between a value and the nearest compared ones."""

    error: float = 0.0
    """The largest error among those."""
    step: bool = False
    """Whether a node on the way has a result that can jump."""
    convolution: str = ""
    """A convolution on the way, with no magnifier after it."""
    magnifier: bool = False
    """Whether a division, a root or the like is on the way."""
    tie: str = ""
    """The first near tie anywhere before the value."""
    winograd: str = ""
    """The first convolution anywhere before the value that has rounded coarsely."""
    magnified: bool = False
    """Whether a node anywhere before the value has made more than rounding of an error, which still lasts."""
    has_wide_tie: bool = False
    """Whether a tie before the value had operands that Winograd's error had parted too far for a near tie."""


class _ProofWalk(NodeComparer):
    """Compares node by node, stops at one that adds more than rounding, and has the ONNX side follow near ties.

    Since both sides then decide every tie alike, the next one's operands must agree again, and so must the outputs.
    Only the decisions are followed: an error that is passed on or magnified beside them stays.
    """

    def __init__(self, run: PairedRun, tolerance_for: ToleranceFor, ignored: Container[str], rounding: float) -> None:
        super().__init__(run, tolerance_for, ignored)
        self.is_sound, self.winograd = True, ""
        self.outputs: dict[str, tuple[Array, Array, _ErrorHistory]] = {}
        """The MNN side's value, the ONNX side's with the same ties, and what lies before them."""
        self.coarse: Mapping[str, Accuracy] = {}
        self._paired, self._rounding, self._roles = run, rounding, NodeRoles(self.trace.nodes, run.feeds)
        self._origins: dict[str, _ErrorHistory] = {}
        self._followed: dict[str, Array] = {}
        self._has_winograd = run.mnn.is_real and any(_winograd_fits(op.main) for op in run.mnn.all_ops)
        self._keep_operands_of_spans()

    def _keep_operands_of_spans(self) -> None:
        """Keep each value until the next compared ones, so that the nodes between them can be run again."""
        until: dict[str, int] = {}
        self._expiring: dict[int, list[str]] = {}
        for position in reversed(range(len(self._reads))):
            unshared = [name for name in self.trace.nodes[position].output if name not in self.trace.shared]
            end = max([position, *(until.get(name, 0) for name in unshared)])
            until.update((name, max(until.get(name, 0), end)) for name in self._reads[position])
        for name in self.trace.shared.keys() & until.keys():
            self._expiring.setdefault(until[name], []).append(name)
        self._kept: dict[str, Any] = dict(self._feeds)
        self._settled: dict[str, Any] = dict(self._feeds)

    def _observe(self, node: NodeProto, inputs: list[Any], outputs: list[Any]) -> list[Any] | None:
        position, inside = self._position, list(all_nodes([node]))
        before = [self._origins[name] for name in self._reads[position] if name in self._origins]
        jumps = len(inside) > 1 or any(is_numeric(x) and not is_exact(x.dtype) for x in inputs)
        magnifies = any(map(self._roles.can_magnify, inside))
        convolutions = [node_label(n) for n in inside if n.op_type in ("Conv", "FusedConv")]
        origin = _ErrorHistory(
            max((other.error for other in before), default=0.0),
            any(other.step for other in before) or (jumps and any(map(self._roles.is_step, inside))),
            "" if magnifies else _find_first([*convolutions, *(other.convolution for other in before)]),
            magnifies or any(other.magnifier for other in before),
            _find_first(other.tie for other in before),
            _find_first(other.winograd for other in before),
            any(other.magnified for other in before),
            any(other.has_wide_tie for other in before),
        )
        self._origins.update(dict.fromkeys(node.output, _ErrorHistory() if node.op_type == "Shape" else origin))
        super()._observe(node, inputs, outputs)
        for name in self._expiring.get(position, ()):
            self._kept.pop(name, None)
            self._settled.pop(name, None)
        followed, self._followed = self._followed, {}
        return [followed.get(name, value) for name, value in zip(node.output, outputs)] if followed else None

    def _compare(self, got: Array, want: Array, tolerance: Tolerance, inner: bool) -> TensorComparison:
        return (inner and compare_quickly(got, want)) or super()._compare(got, want, tolerance, inner)

    def _record(self, position: int, name: str, got: Array, want: Array, own: Array) -> Array:
        taken = super()._record(position, name, got, want, own)
        row, origin = self.trace.rows[-1], self._origins[name]
        rounding = max(self._rounding, HALF.rounding) if name in self.trace.halves else self._rounding
        allowed = 0 if is_exact(want.dtype) else rounding
        if name in self.trace.undefined:
            self._reject()
        is_inner_tie = False
        if row.own_error > allowed and not self._is_within_its_weights(name, taken, own):
            if self._has_winograd and origin.convolution and allowed and row.own_error <= _WINOGRAD:
                self.winograd = self.winograd or origin.convolution
                origin = origin._replace(winograd=origin.winograd or origin.convolution)
            elif not self._noise_covers(name, taken if name not in self.trace.misshapen else got, own, rounding):
                self._reject()
            else:
                is_inner_tie = origin.step
                if name in self.trace.misshapen:
                    taken = got.astype(own.dtype)
                    self._replaced.add(name)
        settled = self._settle(origin, rounding, taken, want, own if is_inner_tie else None)
        self._kept[name], self._settled[name] = taken, settled
        if name in self._onnx.outputs:
            self.outputs[name] = got, settled, self._origins[name]
        return taken

    def _settle(
        self, origin: _ErrorHistory, rounding: float, taken: Array, want: Array, unflipped: Array | None
    ) -> Array:
        """Return the ONNX side's value of the last row with its ties followed, and note what error is left in it.

        `unflipped` is given if a tie lies inside the span: it is what the span makes of the MNN side's operands.
        """
        row = self.trace.rows[-1]
        name, allowed = row.value, 0 if is_exact(want.dtype) else rounding
        settled, tie, error = want, "", row.error
        agreeing = max(_AGREEING * rounding, 2 * _WINOGRAD if origin.winograd else 0)
        is_wide = origin.error > agreeing  # as after a Sigmoid, which keeps an error but shrinks the largest value
        if origin.step and error > allowed and not origin.magnified and (origin.winograd or not is_wide):
            if origin.error:
                settled, tie = self._follow_ties(name, want, 2 * origin.error if is_wide else agreeing)
            if unflipped is not None:
                settled, tie = _apply_flips(settled, taken, unflipped, allowed), tie or self._find_first_step(name)
        if tie:
            self._followed[name] = settled
            error = self._compare(taken, settled, Tolerance(), True).error
        grew = origin.magnifier and error > _GROWTH * (origin.error + min(row.own_error, _WINOGRAD))
        if origin.winograd and error > _MOST_FROM_WINOGRAD:
            rel_l2 = super()._compare(taken, settled, Tolerance(), True).rel_l2
            grew = grew or error == math.inf or rel_l2 is None or rel_l2 > _MOST_FROM_WINOGRAD
        self._origins[name] = _ErrorHistory(
            error,
            tie=origin.tie or tie,
            winograd=origin.winograd,
            magnified=(grew or origin.magnified) and error > _GROWTH * rounding,
            has_wide_tie=origin.has_wide_tie or (is_wide and bool(tie)),
        )
        return settled

    def _reject(self) -> NoReturn:
        self.is_sound = False
        raise StopTracing

    def _follow_ties(self, name: str, want: Array, agreeing: float) -> tuple[Array, str]:
        """Return the ONNX side's value with the decisions that the MNN side's operands give, and the first of those."""
        follower = TieFollower(self._paired, self._roles, agreeing)
        with suppress(CannotVerifyError):
            settled = follower.follow(cut_model(self._onnx.proto, [name], self._kept), self._settled, self._kept)[name]
            if follower.met_exact_tie and self._rounding <= FULL.rounding:  # 16-bit floats have few digits by chance
                self._reject()
            if follower.first:
                return settled, follower.first
        return want, ""

    def _find_first_step(self, name: str) -> str:
        span = all_nodes(self.trace.nodes[at] for at in find_needed_nodes(self.trace.nodes, [name], self._kept))
        return _find_first(node_label(node) for node in span if self._roles.is_step(node))

    def _is_within_its_weights(self, name: str, got: Array, own: Array) -> bool:
        if (accuracy := self.coarse.get(name, FULL)) is FULL or name in self.trace.misshapen:
            return False
        limit = min(_EXTREME * accuracy.rounding, _MOST_LOSS) if accuracy.rounding < math.inf else math.inf
        return not compare(got.astype(np.float32), own.astype(np.float32), Tolerance(rel_l2=limit)).problem

    def _noise_covers(self, name: str, got: Array, own: Array, rounding: float) -> bool:
        """Tell whether rounding inside the nodes that compute `name` accounts for their error, as a tie does."""
        movement = Movement(own)
        part = cut_model(self._onnx.proto, [name], self._kept)
        for noisy in run_with_noise(self._paired, part, self._kept, rounding):
            movement.add(noisy[name])
            if movement.covers(got, own, rounding):
                return True
        return False


def _apply_flips(settled: Array, got: Array, own: Array, rounding: float) -> Array:
    """Return `settled`, with the elements in which `got` differs from `own` by more than a share of `rounding`."""
    if not settled.shape == got.shape == own.shape:
        return got
    return np.where(compute_distances(got, own) > rounding * find_value_range(own).peak, got, settled)


def _find_first(labels: Iterable[str]) -> str:
    return next(filter(None, labels), "")


def _winograd_fits(table: object) -> bool:
    """Tell whether the runtime may pick Winograd for an op: a square convolution with no stride or dilation."""
    if not isinstance(table, Conv) or (g := table.geometry) is None:
        return False
    return g.kernel_x == g.kernel_y > 1 and g.stride_x == g.stride_y == g.dilate_x == g.dilate_y == 1
