"""Chooses the one set of inputs that all the files of a benchmark are called with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnx2mnn.converter.bench.contenders import Contender, OnnxContender
from onnx2mnn.converter.bench.settings import BenchSettings
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.converter.samples.generated import InputGenerator, check_requests
from onnx2mnn.converter.samples.loader import SampleLoader
from onnx2mnn.converter.samples.matching import fits, format_dims
from onnx2mnn.converter.samples.sizes import InputSpec
from onnx2mnn.option import need


def propose_samples(contenders: Sequence[Contender], settings: BenchSettings) -> Iterator[Feeds]:
    """Yield the user's first sample, or else generated ones of ever other sizes, since a model may reject some."""
    best_first = sorted(contenders, key=lambda contender: not isinstance(contender, OnnxContender))
    specs = _merge_specs(best_first)
    if settings.samples.inputs is not None:
        outputs = list(dict.fromkeys(name for contender in best_first for name in contender.outputs))
        seeds = {name for contender in contenders for name in contender.seeds}
        optional = [*(spec for spec in specs if spec.name in seeds), *(x for c in contenders for x in c.optional)]
        loader = SampleLoader(settings.samples, [spec for spec in specs if spec.name not in seeds], outputs, optional)
        yield dict.fromkeys(seeds, np.array([settings.samples.seed], np.int32)) | next(iter(loader)).feeds
        return
    check_requests(settings.samples, specs)
    for _, feeds in InputGenerator(best_first[0].graph, specs, settings.samples).propose(0, None):
        yield feeds


def _merge_specs(contenders: Sequence[Contender]) -> list[InputSpec]:
    """Return every input of every file. A size that one file fixes holds for all."""
    specs: dict[str, InputSpec] = {}
    for contender in contenders:
        for spec in contender.specs:
            known = specs.setdefault(spec.name, spec)
            if spec.dims is None:
                continue
            cause = f"input '{spec.name}' is {format_dims(spec)} in {contender.path}, and {format_dims(known)}"
            sizes = [size if isinstance(size, int) else -1 for size in spec.dims]
            need(fits(known, sizes), f"{cause} in another file; time them one at a time")
            pairs = zip(spec.dims, known.dims or spec.dims)
            specs[spec.name] = known._replace(dims=[own if isinstance(own, int) else other for own, other in pairs])
    return list(specs.values())
