"""Runs the samples to learn how to round each layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.optimize.bit_widths.float_model import FloatModel, WeightLayer
from onnx2mnn.converter.optimize.bit_widths.rounding import LayerQuantizer
from onnx2mnn.converter.optimize.bit_widths.samples import SampleSplit, StoredSample
from onnx2mnn.converter.optimize.calibration import NetTracer, TensorName, calibrate
from onnx2mnn.converter.optimize.job import SearchJob
from onnx2mnn.converter.optimize.observers import CentredHessian, Histogram, MinMax, Observer
from onnx2mnn.converter.optimize.spool import Spool
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.backend.quirk import BEFORE_3_6
from onnx2mnn.transforms.backend.storage.recipes import suits_half_scales
from onnx2mnn.transforms.ir.ops import Grid

_LONGEST_FILTER = 6144
"""A longer filter is rounded without GPTQ, since its Hessian would take too much memory."""
_MOMENTS_AT_ONCE = 1 << 27
"""How many numbers the Hessians of one pass over the samples may take."""


class DraftQuantizer(NamedTuple):
    """Holds a layer's quantizer before it has seen the tuning samples, and some of its inputs on those."""

    quantizer: LayerQuantizer
    inputs: Array | None


class LayerStatistics:
    """Gathers what quantizing each layer needs.

    After `gather`, `quantizers` has each layer that a sample reaches, and `work` its multiply-adds on the samples.
    """

    def __init__(self, job: SearchJob, model: FloatModel, samples: SampleSplit, spool: Spool) -> None:
        self._job, self._model, self._samples, self._spool = job, model, samples, spool
        self.quantizers: dict[WeightLayer, LayerQuantizer] = {}
        self.work: dict[WeightLayer, int] = {}

    def gather(self, on_draft: Callable[[DraftQuantizer], None] | None = None) -> None:
        """Observe the layers. `on_draft` is shown each of them, and changes nothing in how it is rounded in the end."""
        fitting, tuning, _ = self._samples
        grids = self._find_work_and_grids([*fitting, *tuning])
        for layers in _group_by_memory(list(self.work)):
            observers, hessians = _make_hessians(layers)
            for samples, is_keeping in (fitting, False), (tuning, True):
                for hessian in hessians.values():
                    hessian.is_keeping = is_keeping
                self._observe(samples, observers)
            if on_draft:
                for layer in layers:
                    on_draft(_make_draft(self._make_quantizer(layer, grids), hessians.get(layer)))
            for hessian in hessians.values():
                hessian.is_keeping = False
            self._observe(tuning, observers)
            spooled = {seen: self._spool.keep(seen.make_gptq()) for seen in dict.fromkeys(hessians.values())}
            for layer in layers:
                quantizer, seen = self._make_quantizer(layer, grids), hessians.get(layer)
                self.quantizers[layer] = quantizer._replace(mean=seen.mean(), gptq=spooled[seen]) if seen else quantizer

    def _make_quantizer(self, layer: WeightLayer, grids: dict[TensorName | None, Grid]) -> LayerQuantizer:
        takes_halves = layer.conv is not None and not BEFORE_3_6.includes(self._job.target)
        half_scales = takes_halves and suits_half_scales(float(np.abs(layer.values).max()))
        source, result = map(grids.get, layer.sites[0])
        in_and_out = (source, result) if layer.suits_int8 and source and result else None
        return LayerQuantizer(layer, half_scales, grids=in_and_out)

    def _find_work_and_grids(self, samples: Sequence[StoredSample]) -> dict[TensorName | None, Grid]:
        layers = self._model.layers
        in_int8 = [x for layer in layers if layer.suits_int8 and self._job.program.options.int8 for x in layer.sites[0]]
        ends = {place: MinMax() for place in [*in_int8, *(site.result for layer in layers for site in layer.sites)]}
        self._observe(samples, ends.items())
        for layer in layers:
            results = [ends[site.result] for site in layer.sites]
            if any(result.dtype is not None for result in results):
                self.work[layer] = sum(result.count for result in results) * layer.values.shape[1] if layer.conv else 0
        histograms = {x: Histogram(ends[x]) for x in in_int8 if 1e-30 < ends[x].high - ends[x].low < 1e30}
        self._observe(samples, histograms.items())
        return {place: histogram.choose_grid() for place, histogram in histograms.items()}

    def _observe(
        self, samples: Sequence[StoredSample], observers: Iterable[tuple[TensorName | None, Observer]]
    ) -> None:
        def read() -> Iterator[Feeds]:
            for number, sample in enumerate(samples, 1):
                self._job.progress(f"calibrating on sample {number} of {len(samples)}")
                yield sample.feeds()

        calibrate(NetTracer(self._model.net, read()), [(place, observer) for place, observer in observers if place])


def _make_draft(quantizer: LayerQuantizer, seen: CentredHessian | None) -> DraftQuantizer:
    if seen is None:
        return DraftQuantizer(quantizer, None)
    mean, gptq = seen.mean(), seen.make_gptq()
    inputs = np.concatenate(seen.kept) if seen.kept else None
    return DraftQuantizer(quantizer._replace(mean=mean, gptq=lambda: gptq), inputs)


def _has_hessian(layer: WeightLayer) -> bool:
    return layer.is_dense and layer.values.shape[1] <= _LONGEST_FILTER


def _group_by_memory(layers: Sequence[WeightLayer]) -> Iterator[list[WeightLayer]]:
    """Yield the layers in groups whose Hessians fit in memory together."""
    group, size = list[WeightLayer](), 0
    for layer in layers:
        own = layer.values.shape[1] ** 2 * _has_hessian(layer)
        if size + own > _MOMENTS_AT_ONCE:
            yield group
            group, size = [], 0
        group.append(layer)
        size += own
    yield group


def _make_hessians(
    layers: Sequence[WeightLayer],
) -> tuple[list[tuple[TensorName | None, Observer]], dict[WeightLayer, CentredHessian]]:
    """Return the observers by tensor, and by convolution. Queries, keys and values share one."""
    by_use: dict[tuple[tuple[TensorName | None, ...], str], CentredHessian] = {}
    by_layer = {}
    for layer in layers:
        if layer.conv and not layer.conv.transposed:
            use = tuple(site.source for site in layer.sites), repr((layer.conv, layer.shape[1:]))
            hessian = by_use.get(use) or CentredHessian(layer.conv, layer.shape, _has_hessian(layer))
            by_layer[layer] = by_use[use] = hessian
    return [(place, hessian) for (places, _), hessian in by_use.items() for place in places], by_layer
