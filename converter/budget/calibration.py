"""Running the samples to learn how to round each layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from onnx2mnn.converter.budget.float_model import FloatModel, Layer, Place
from onnx2mnn.converter.budget.rounding import Rounder
from onnx2mnn.converter.budget.samples import Sample, Samples
from onnx2mnn.converter.budget.spool import Spool
from onnx2mnn.converter.budget.statistics import Inputs, Range, Watcher, in_passes, watch
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.backend.storage.recipes import suits_half_scales
from onnx2mnn.transforms.backend.target import Target, before_3_6
from onnx2mnn.transforms.ir import Context
from onnx2mnn.transforms.ir.ops import Grid

T = TypeVar("T")


class Draft(NamedTuple):
    """A layer's rounding before it has seen the tuning samples, and some of its inputs on those."""

    rounder: Rounder
    inputs: Array | None


class Calibration:
    """After `run`, `rounders` has each layer that a sample reaches, and `work` its multiply-adds on the samples."""

    def __init__(self, model: FloatModel, samples: Samples, spool: Spool, context: Context) -> None:
        self._model, self._samples, self._spool, self._context = model, samples, spool, context
        self.rounders: dict[Layer, Rounder] = {}
        self.work: dict[Layer, int] = {}

    def run(self, on_draft: Callable[[Draft], None] | None = None) -> None:
        """`on_draft` is shown each layer, and changes nothing in how it is rounded in the end."""
        fitting, tuning, _ = self._samples
        grids = self._sizes_and_grids([*fitting, *tuning])
        for layers in in_passes(list(self.work)):
            shared, inputs = _shared_inputs(layers)
            self._watch(fitting, [(place, seen.add) for place, seen in shared])
            self._watch(tuning, [(place, seen.keep) for place, seen in shared])
            for layer in layers if on_draft else ():
                seen, rounder = inputs.get(layer), self._rounder(layer, grids)
                if seen:
                    rounder = rounder._replace(mean=seen.mean(), feedback=partial(_itself, seen.feedback()))
                assert on_draft
                on_draft(Draft(rounder, np.concatenate(seen.kept) if seen and seen.kept else None))
            self._watch(tuning, [(place, seen.add) for place, seen in shared])
            feedbacks = {seen: self._spool.keep(seen.feedback()) for seen in dict.fromkeys(inputs.values())}
            for layer in layers:
                rounder, seen = self._rounder(layer, grids), inputs.get(layer)
                self.rounders[layer] = rounder._replace(mean=seen.mean(), feedback=feedbacks[seen]) if seen else rounder

    def _rounder(self, layer: Layer, grids: dict[Place | None, Grid]) -> Rounder:
        is_new = not before_3_6(Target.from_options(self._context.options))
        half_scales = bool(layer.conv) and is_new and suits_half_scales(float(np.abs(layer.values).max()))
        source, result = grids.get(layer.sites[0].source), grids.get(layer.sites[0].result)
        return Rounder(layer, half_scales, grids=(source, result) if layer.suits_int8 and source and result else None)

    def _sizes_and_grids(self, samples: Sequence[Sample]) -> dict[Place | None, Grid]:
        layers, work = list(self._model.layers.values()), defaultdict[Layer, int](int)

        def count(layer: Layer, result: Array) -> None:
            work[layer] += result.size * layer.values.shape[1] if layer.conv else 0

        sites = [layer.sites[0] for layer in layers if layer.suits_int8 and self._context.options.int8]
        ranges = {place: Range() for site in sites for place in (site.source, site.result)}
        counters = [(site.result, partial(count, layer)) for layer in layers for site in layer.sites]
        self._watch(samples, [*counters, *((place, seen.widen) for place, seen in ranges.items())])
        self._watch(samples, [(place, seen.count) for place, seen in ranges.items()])
        self.work = {layer: work[layer] for layer in layers if layer in work}
        return {place: seen.grid() for place, seen in ranges.items() if seen.is_usable}

    def _watch(self, samples: Sequence[Sample], watchers: Sequence[tuple[Place | None, Watcher]]) -> None:
        def counted() -> Iterator[Sample]:
            for number, sample in enumerate(samples, 1):
                self._context.progress(f"calibrating on sample {number} of {len(samples)}")
                yield sample

        if watchers:
            watch(self._model, counted(), watchers)


def _itself(item: T) -> T:
    return item


def _shared_inputs(layers: Sequence[Layer]) -> tuple[list[tuple[Place | None, Inputs]], dict[Layer, Inputs]]:
    """The tensors to watch, and the statistics of each convolution. Queries, keys and values share theirs."""
    by_use: dict[tuple[tuple[Place | None, ...], str], Inputs] = {}
    by_layer = {}
    for layer in layers:
        if layer.conv and not layer.conv.transposed:
            use = tuple(site.source for site in layer.sites), repr((layer.conv, layer.shape[1:]))
            by_layer[layer] = by_use[use] = by_use.get(use) or Inputs(layer)
    return [(place, seen) for (places, _), seen in by_use.items() for place in places], by_layer
