"""Loads the user's samples, for `verify`, `convert` and a batch."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import GraphProto
from tqdm import tqdm

from onnx2mnn.converter.load.graphs import list_required_inputs
from onnx2mnn.converter.reports.text import format_first_names
from onnx2mnn.converter.samples.arrays import read_arrays
from onnx2mnn.converter.samples.functions import call_sample_function, convert_to_arrays, label_source
from onnx2mnn.converter.samples.generated import read_input_spec
from onnx2mnn.converter.samples.given import DataReader, Sample
from onnx2mnn.converter.samples.images import OWN_SIZE, read_image
from onnx2mnn.converter.samples.matching import name_arrays
from onnx2mnn.converter.samples.missing import fill_missing, find_neutral_value
from onnx2mnn.converter.samples.settings import FOR_IMAGES, SampleSettings
from onnx2mnn.converter.samples.sizes import InputSpec
from onnx2mnn.converter.samples.sounds import read_sound
from onnx2mnn.converter.samples.sources import Listing, SampleSource
from onnx2mnn.errors import UsageError, printable
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import State

_ONE_ARRAY = ("array", "image", "sound")


def list_input_specs(graph: GraphProto) -> list[InputSpec]:
    """Return the inputs that a model needs."""
    return [read_input_spec(info) for info in list_required_inputs(graph)]


def list_optional_specs(graph: GraphProto, seeds: Sequence[str] = ()) -> list[InputSpec]:
    """Return the inputs that a sample may leave out: those with a default value, and the converted file's seeds."""
    weights = {tensor.name for tensor in graph.initializer}
    defaulted = [read_input_spec(info) for info in graph.input if info.name in weights]
    return [*(InputSpec(name, np.dtype(np.int32), [1]) for name in seeds), *defaulted]


class SampleLoader:
    """Yields the samples that `settings.inputs` names, fitted to a model's inputs.

    Each iteration reads them again, in the same order and one at a time. A sample may leave out the `optional`
    inputs, and those that are `state`. `preparation` says what has been done to the files so far.
    """

    def __init__(
        self,
        settings: SampleSettings,
        specs: Sequence[InputSpec],
        outputs: Sequence[str],
        optional: Sequence[InputSpec] = (),
        state: Sequence[State] = (),
    ) -> None:
        carried = {item.input for item in state}
        self._settings, self._specs = settings, {spec.name: spec for spec in specs if spec.name not in carried}
        self._reader = DataReader([*specs, *optional], list(self._specs), outputs)
        self.listing = listing = Listing(settings.inputs)
        self._groups = self._group_sources(listing.sources)
        kinds = {source.kind for source in listing.sources}
        self.total = None if "function" in kinds else len(self._groups)
        self.preparation: list[str] = []
        self._done, self._spent = 0, set[int]()
        if strays := listing.strays:
            self.preparation.append(f"not read as samples: {format_first_names(list(map(listing.name_of, strays)))}")
        if "image" not in kinds and (unused := [name for name in FOR_IMAGES if getattr(settings, name)]):
            self.preparation.append(f"not used, since no sample is an image file: {', '.join(unused)}")

    def __iter__(self) -> Iterator[Sample]:
        self._done = 0
        for group in self._groups:
            for sample in self._read(group):
                yield sample
                self._done += 1

    @property
    def progress(self) -> str:
        """How far the iteration has come: a bar, or a count where a function's samples leave the total unknown."""
        form = "[{n} done]" if self.total is None else "[{bar:24}] {n}/{total}"
        return tqdm.format_meter(self._done, self.total or 0, 0, ascii="-#", bar_format=form)

    @property
    def advice(self) -> str:
        """The end of a message about a sample that the model fails on."""
        unsized = any(OWN_SIZE in line for line in self.preparation)
        return "; if the model takes only some sizes of image, give one with --image-size" * unsized

    def _group_sources(self, sources: Sequence[SampleSource]) -> list[list[SampleSource]]:
        """Return the sources of each sample.

        Files in one folder that are named after different inputs make one together.
        """
        groups, by_folder = list[list[SampleSource]](), dict[str, list[SampleSource]]()
        for source in sources:
            if len(self._specs) > 1 and source.kind in _ONE_ARRAY and (name := self._find_named_input(source)):
                group = by_folder.setdefault(os.path.dirname(source.path), [])
                if name in map(self._find_named_input, group):
                    raise UsageError(printable(f"{source.path} is a second file for input '{name}'; remove one"))
                groups += [] if group else [group]
                group.append(source)
            else:
                groups.append([source])
        return groups

    def _find_named_input(self, source: SampleSource) -> str | None:
        """Return the input that the file is named after."""
        stem = Path(source.path).stem
        names = [stem] if stem in self._specs else [name for name in self._specs if name.casefold() == stem.casefold()]
        return names[0] if len(names) == 1 else None

    def _find_input(self, source: SampleSource) -> str | None:
        """Return the input that a file of one array is for: the only one that cannot be filled in, or its namesake."""
        needed = [name for name in self._specs if len(self._specs) == 1 or find_neutral_value(name) is None]
        is_clear = len(needed) == 1 and (len(self._specs) == 1 or source.kind in ("image", "sound"))
        return self._find_named_input(source) or (needed[0] if is_clear else None)

    def _read(self, group: Sequence[SampleSource]) -> Iterator[Sample]:
        source, reader = group[0], self._reader
        path, name = Path(source.path), self.listing.name_of(source.path) if source.path else ""
        if source.kind == "feeds":
            yield self._make_sample(f"run {self._done + 1}", "inputs", convert_to_arrays("inputs", source.item))
        elif source.kind == "function":
            yield from self._call_function(source, name)
        elif source.kind in ("zoo", "testdir"):
            yield (reader.read_zoo if source.kind == "zoo" else reader.read_testdir)(path)._replace(name=name)
        elif len(group) == 1:
            yield self._make_sample(name, path, self._read_arrays(source))
        else:
            feeds = {key: array for part in group for key, array in self._read_arrays(part).items()}
            yield self._make_sample(" + ".join(self.listing.name_of(part.path) for part in group), path.parent, feeds)

    def _call_function(self, source: SampleSource, file: str) -> Iterator[Sample]:
        if isinstance(source.item, Iterator):
            if id(source.item) in self._spent:
                raise UsageError("these inputs are read more than once; give the function, not the iterator it returns")
            self._spent.add(id(source.item))
        for number, arrays in enumerate(call_sample_function(source), 1):
            name = printable(f"{file}:{source.item} #{number}") if file else f"run {self._done + 1}"
            yield self._make_sample(name, f"{label_source(source)}, sample {number}", arrays)

    def _make_sample(self, name: str, where: object, arrays: Mapping[str, Array]) -> Sample:
        specs = list(self._specs.values())
        feeds = self._reader.cast_arrays(where, name_arrays(where, arrays, specs))
        for missing, array in fill_missing(feeds, specs).items():
            feeds[missing] = array
            self._note(f"{missing} is not in every sample, and is then filled with {find_neutral_value(missing)}")
        return Sample(name, self._reader.cast_sample(where, feeds), {})

    def _note(self, line: str) -> None:
        if printable(line) not in self.preparation:
            self.preparation.append(printable(line))

    def _read_arrays(self, source: SampleSource) -> dict[str, Array]:
        path, name = Path(source.path), self._find_input(source)
        if source.kind in ("array", "arrays"):
            return read_arrays(path, name or "arr_0", lambda *header: self._reader.admit(path, *header))
        if name is None:
            inputs = ", ".join(list(self._specs)[:20]) or "none"
            remedy = "put a file for each in one folder, named after its input, or give a function as FILE.py:FUNCTION"
            raise UsageError(printable(f"{path} can fill one input, and the model's inputs are {inputs}; {remedy}"))
        spec = self._specs[name]
        array, steps = read_image(path, spec, self._settings) if source.kind == "image" else read_sound(path, spec)
        self._note(f"{source.kind}s for {name}: {', '.join(steps)}")
        return self._reader.cast_arrays(path, {name: array})
