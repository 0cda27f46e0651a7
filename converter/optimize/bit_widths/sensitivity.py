"""Estimates the squared error that each layer's rounding adds to the outputs, for all layers in one backward pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnx2mnn.converter.optimize.bit_widths.float_model import FloatModel, WeightLayer
from onnx2mnn.converter.optimize.bit_widths.rounding import LayerQuantizer
from onnx2mnn.converter.optimize.job import format_step
from onnx2mnn.converter.optimize.observers import unfold
from onnx2mnn.converter.optimize.probes import send_probe
from onnx2mnn.converter.optimize.stored_samples import StoredSample, measure_spreads
from onnx2mnn.converter.runners.in_memory import make_executor
from onnx2mnn.runtime_ref.mnn.call import OpCall, Tensor
from onnx2mnn.runtime_ref.mnn.pullbacks import Gradients
from onnx2mnn.runtime_ref.mnn.tape import Listener
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.backend.plan import WeightFormat
from onnx2mnn.transforms.ir.context import Progress
from onnx2mnn.transforms.ir.ops import Grid

REFERENCE = WeightFormat(8)
"""The format whose effect is estimated. Those of the others follow from the layer's own errors."""
_ROWS, _KEPT_POSITIONS = 16, 64


class LayerSensitivity:
    """Gathers, from the probes that reach one layer, the squared error at the outputs.

    `weights` is that of the reference format, and `activations` that of the int8 grids. `inputs` has some of the
    layer's windows, on which formats can be compared.
    """

    def __init__(self, quantizer: LayerQuantizer) -> None:
        self._quantizer, self._random = quantizer, np.random.default_rng(0)
        errors = quantizer.sample_errors([REFERENCE])[0]
        self._errors = np.ascontiguousarray(errors[:: max(len(errors) // _ROWS, 1)].T, np.float32)
        self._powers = np.einsum("ij,ij->i", quantizer.layer.values, quantizer.layer.values, dtype=np.float64)
        self.weights = self.activations = 0.0
        self.inputs: list[Array] = []

    def watch(self, call: OpCall, y: Array) -> Listener:
        layer, mean, grids = self._quantizer.layer, self._quantizer.mean, self._quantizer.grids
        x, conv = call.inputs[0].data if call.inputs else y, layer.conv

        def listen(gradient: Array, passed: Gradients) -> None:
            if conv is None:
                self._add_effects(gradient.reshape(layer.values.shape) @ self._errors)
            elif mean is not None:  # which a transposed convolution lacks, so that it is measured by a whole run
                windows = unfold(conv, x, layer.shape[2:])
                self.inputs.append(windows[self._random.permutation(len(windows))[:_KEPT_POSITIONS]])
                self.activations += (
                    sum(map(_measure_effect, (gradient, passed[0]), (y, x), grids[::-1])) if grids and passed else 0
                )
                if conv.activation:
                    gradient = gradient * ((y > 0) & (y < (6 if conv.activation == "relu6" else np.inf)))
                filters, windows = (
                    gradient.swapaxes(0, 1).reshape(conv.group, -1, len(windows)),
                    (windows - mean).swapaxes(0, 1),
                )
                self._add_effects(
                    filters @ (windows @ self._errors) if conv.group == 1 else filters @ windows @ self._errors
                )

        return listen

    def _add_effects(self, effects: Array) -> None:
        """Add the effect of each typical error in each row. The rows' errors are independent, so their squares add."""
        squares = np.square(effects.reshape(len(self._powers), -1), dtype=np.float64).mean(1)
        self.weights += float(squares @ self._powers)


def _measure_effect(gradient: Array, x: Array, grid: Grid) -> float:
    """Return the squared effect of rounding an image to a grid. Within a channel, the errors may be much alike."""
    scale = np.float32(grid.scale)
    errors = np.clip(np.rint(x / scale), -128 - grid.zero, 127 - grid.zero) * scale - x
    return float(np.square(np.einsum("nchw,nchw->c", gradient, errors), dtype=np.float64).sum())


def probe_layers(
    model: FloatModel,
    quantizers: Mapping[WeightLayer, LayerQuantizer],
    samples: Sequence[StoredSample],
    progress: Progress,
) -> dict[WeightLayer, LayerSensitivity]:
    """Send a probe back through each sample's run, and return what each layer has gathered."""
    found = {layer: LayerSensitivity(quantizer) for layer, quantizer in quantizers.items()}
    by_tensor = {site.result: found[layer] for layer in found for site in layer.sites}
    has_grids = any(quantizer.grids for quantizer in quantizers.values())

    def watch(call: OpCall, results: Sequence[Tensor]) -> Listener | None:
        graph = call.node.graph
        if sensitivity := by_tensor.get((graph.name, graph.tensors[call.node.outputs[0]])):
            return sensitivity.watch(call, results[0].data)
        return (lambda *_: None) if has_grids and call.op.type == "Input" else None  # the first grid needs a gradient

    executor, norms = make_executor(model.net), measure_spreads(sample.outputs() for sample in samples)
    for number, sample in enumerate(samples):
        progress(format_step("probing the layers", number, len(samples)))
        send_probe(executor, sample.feeds(), watch, norms, number)
    return found
