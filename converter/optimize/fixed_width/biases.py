"""Lets the bias of each convolution take up the error that its rounded weight makes at the layer's mean input.

That is most of the error behind an activation such as Relu. In a model of images the means depend more on the weights
than on the input, so that generated inputs will do.
"""

from __future__ import annotations

import numpy as np

from onnx2mnn.converter.optimize.bit_widths.float_model import FloatModel, WeightLayer
from onnx2mnn.converter.optimize.calibration import Recording, calibrate
from onnx2mnn.converter.optimize.job import SearchJob
from onnx2mnn.converter.optimize.observers import InputMean, measure_bias_shift
from onnx2mnn.schema.lazy import Held
from onnx2mnn.transforms.backend.plan import Plan, Substitute, WeightFormat
from onnx2mnn.transforms.backend.storage.weights import fit_kernel, saves_space


class BiasCorrector:
    """Observes the mean inputs of a model's convolutions, and then rounds their weights."""

    def __init__(self, job: SearchJob, model: FloatModel, plan: Plan) -> None:
        self._plan, chosen = plan, job.compile(plan, "substitute-weights").plan
        self._forms = {layer: chosen.format_of(layer.node) for layer in model.layers}
        self._means = {
            layer: InputMean(layer.conv, layer.shape)
            for layer, form in self._forms.items()
            if layer.conv and not layer.conv.transposed and form.code_bits and len(layer.sites) == 1
        }
        self.sources = {source for layer in self._means if (source := layer.sites[0].source)}

    def observe(self, recording: Recording) -> None:
        calibrate(recording, [(x, mean) for layer, mean in self._means.items() if (x := layer.sites[0].source)])

    def make_plan(self) -> Plan:
        """Return the plan with a substitute for each weight whose bias is corrected."""
        rounded = {layer: _round_layer(layer, self._forms[layer], mean) for layer, mean in self._means.items()}
        return self._plan._replace(substitutes={use: new for x, new in rounded.items() if new for use in x.uses})


def _round_layer(layer: WeightLayer, form: WeightFormat, observed: InputMean) -> Substitute | None:
    """Round a weight to the very codes that compiling would choose, and find the shift of its bias."""
    if not np.any(mean := observed.estimate()):
        return None
    nearest = fit_kernel(form, Held(layer.values.reshape(layer.shape)), (layer.shape[2], layer.shape[3]), layer.limits)
    if nearest is None or not saves_space(nearest):
        return None
    stored = nearest.with_fields(*(Held(field.read()) for field in (nearest.codes, nearest.scale, nearest.zero)))
    return Substitute(stored.reshape(layer.shape), measure_bias_shift(layer.values - stored.read(), mean))
