"""Runs the samples once, to learn the float32 model's outputs and how to round each layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnx2mnn.converter.load.stored import hash_chunks
from onnx2mnn.converter.optimize.bit_widths.float_model import FloatModel, WeightLayer
from onnx2mnn.converter.optimize.bit_widths.rounding import LayerQuantizer
from onnx2mnn.converter.optimize.calibration import NetTracer, TensorName, calibrate
from onnx2mnn.converter.optimize.job import SearchJob, SpooledSample, format_step
from onnx2mnn.converter.optimize.observers import CentredHessian, Histogram, Observer, ValueCount
from onnx2mnn.converter.optimize.spool import Spool
from onnx2mnn.converter.optimize.stored_samples import StoredSample, describe_left_out, measures_nothing, note_left_out
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.option import need
from onnx2mnn.transforms.backend.quirk import BEFORE_3_6
from onnx2mnn.transforms.backend.storage.recipes import suits_half_scales
from onnx2mnn.transforms.ir.ops import Grid

ENOUGH = 32
_LONGEST_FILTER = 6144
"""A longer filter is rounded without GPTQ, since its Hessian would take too much memory."""
_MOMENTS_AT_ONCE = 1 << 27
"""How many numbers the Hessians of one pass over the samples may take."""


class LayerStatistics:
    """Holds the samples of a search, and what quantizing each layer needs.

    Every fourth sample is `held_out`, and the others are for `fitting`. `quantizers` has each layer that those reach,
    and `work` its multiply-adds on them.
    """

    def __init__(self, job: SearchJob, model: FloatModel, samples: Sequence[SpooledSample]) -> None:
        self._job, self._model, self._spool = job, model, Spool()
        self.fitting, self.held_out = list[StoredSample](), list[StoredSample]()
        self.quantizers: dict[WeightLayer, LayerQuantizer] = {}
        self.work: dict[WeightLayer, int] = {}
        self.first_to_reach: dict[str, StoredSample] = {}
        """For each graph that has layers, the first sample for fitting that runs it."""
        counts = {site.result: ValueCount() for layer in model.layers for site in layer.sites}
        in_int8 = [layer for layer in model.layers if layer.suits_int8 and job.program.options.int8]
        histograms = {place: Histogram() for layer in in_int8 for place in layer.sites[0] if place}
        grids: dict[TensorName, Grid | None] = {}
        for number, layers in enumerate(_group_by_memory(model.layers)):
            observers, hessians = _make_hessians(layers)
            if number:
                calibrate(NetTracer(model.net, self._read_again()), observers)
            else:
                self._take_samples(samples, [*observers, *counts.items(), *histograms.items()])
                grids = {place: histogram.choose_grid() for place, histogram in histograms.items()}
            for layer in layers:
                if count := sum(counts[site.result].count for site in layer.sites):
                    self.work[layer] = count * layer.values.shape[1] if layer.conv else 0
                    self.quantizers[layer] = self._make_quantizer(layer, grids)
            self._add_gptq({layer: seen for layer, seen in hessians.items() if layer in self.work})

    def _take_samples(self, samples: Sequence[SpooledSample], observers: Sequence[tuple[TensorName, Observer]]) -> None:
        """Run each sample, and show the observers those that are for fitting. A repeated one would not be unseen."""
        seen, left_out, tracer = set[bytes](), list[str](), NetTracer(self._model.net)
        for number, (name, read) in enumerate(samples):
            self._job.progress(format_step("calibrating", number, len(samples)))
            if (digest := _hash_feeds(feeds := read())) in seen:
                continue
            seen.add(digest)
            is_held_out = (len(self.fitting) + len(self.held_out)) % 4 == 3
            outputs, recording = tracer.record(feeds, () if is_held_out else {place for place, _ in observers})
            if measures_nothing(outputs):
                left_out.append(name)
                continue
            calibrate(recording, observers)
            (self.held_out if is_held_out else self.fitting).append(
                sample := StoredSample(read, self._spool.keep(outputs))
            )
            for (graph, _), _ in recording.tensors:
                self.first_to_reach.setdefault(graph, sample)
        few = f"{len(self.fitting)} different samples are too few to fit the weights and to test them"
        remedy = f"give {ENOUGH} or more, each on its own and not as one batch"
        need(self.held_out or not left_out, f"{describe_left_out(left_out)}, which leaves too few; give others")
        need(self.held_out, f"{few}; {remedy}")
        note_left_out(self._job.notes, left_out)

    def _read_again(self) -> Iterator[Feeds]:
        for number, sample in enumerate(self.fitting):
            self._job.progress(format_step("calibrating more layers", number, len(self.fitting)))
            yield sample.feeds()

    def _make_quantizer(self, layer: WeightLayer, grids: Mapping[TensorName, Grid | None]) -> LayerQuantizer:
        takes_halves = layer.is_table if layer.conv is None else not BEFORE_3_6.includes(self._job.target)
        half_scales = takes_halves and suits_half_scales(float(np.abs(layer.values).max()))
        source, result = (place and grids.get(place) for place in layer.sites[0])
        in_and_out = (source, result) if layer.suits_int8 and source and result else None
        return LayerQuantizer(layer, half_scales, grids=in_and_out)

    def _add_gptq(self, hessians: Mapping[WeightLayer, CentredHessian]) -> None:
        spooled, distinct = {}, dict.fromkeys(hessians.values())
        for number, seen in enumerate(distinct):
            self._job.progress(format_step("factoring the layers' Hessians", number, len(distinct)))
            spooled[seen] = self._spool.keep(seen.make_gptq())
        for layer, seen in hessians.items():
            self.quantizers[layer] = self.quantizers[layer]._replace(mean=seen.mean(), gptq=spooled[seen])


def _hash_feeds(feeds: Feeds) -> bytes:
    return hash_chunks(repr((name, array.shape)).encode() + array.tobytes() for name, array in sorted(feeds.items()))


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
) -> tuple[list[tuple[TensorName, Observer]], dict[WeightLayer, CentredHessian]]:
    """Return the observers by tensor, and by convolution. Queries, keys and values share one."""
    by_use: dict[tuple[tuple[TensorName | None, ...], str], CentredHessian] = {}
    by_layer = {}
    for layer in layers:
        if layer.conv and not layer.conv.transposed:
            use = tuple(site.source for site in layer.sites), repr((layer.conv, layer.shape[1:]))
            hessian = by_use.get(use) or CentredHessian(layer.conv, layer.shape, _has_hessian(layer))
            by_layer[layer] = by_use[use] = hessian
    return [(place, hessian) for (places, _), hessian in by_use.items() for place in places if place], by_layer
