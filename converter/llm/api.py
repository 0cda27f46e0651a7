"""Defines `onnx2mnn.convert_llm`, which runs the usual pipeline with the engine's interface and writes a folder."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from onnx2mnn.converter.io.blas import limit_blas_threads
from onnx2mnn.converter.io.folders import check_folder, write_folder
from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.llm.calibration_text import make_own_prompts, read_prompts
from onnx2mnn.converter.llm.decoders import convert_decoder
from onnx2mnn.converter.llm.embedders import convert_embedder
from onnx2mnn.converter.llm.folder import EngineFolder, list_written_files
from onnx2mnn.converter.llm.job import OLDEST_RELEASE, Converted, FolderJob
from onnx2mnn.converter.llm.results import LlmConversion, LlmVerification
from onnx2mnn.converter.llm.sentence_modules import MODULES
from onnx2mnn.converter.llm.source import find_part, read_source
from onnx2mnn.converter.llm.vision import ENCODER, convert_vision
from onnx2mnn.converter.providers.loading import Provider, Providers
from onnx2mnn.converter.runners.real import require_engine
from onnx2mnn.option import need
from onnx2mnn.transforms.ir.context import Progress, ignore_progress
from onnx2mnn.transforms.ir.notes import Notes
from onnx2mnn.transforms.options import check_options
from onnx2mnn.transforms.target import Target


def convert_llm(
    source: StrPath,
    output: StrPath,
    *,
    weight_bits: int | None = None,
    weight_block: int | None = None,
    fast_math: bool = False,
    target_version: str | None = None,
    inputs: StrPath | None = None,
    calibrate: bool = True,
    providers: Sequence[Provider] = (),
    verify: bool = False,
) -> LlmConversion:
    """Convert the language model in the folder `source` to a folder that MNN's LLM engine loads.

    `weight_bits` is 8 or 4. The weights are rounded with error feedback on the text file `inputs`. Without one, 4-bit
    weights are rounded so on a built-in text, unless `calibrate` is false. With `verify`, the result's `verification`
    says how the real engine ran the folder. The other keywords are those of `convert`. Raises `RefusedError` if the
    engine cannot compute the model or its tokenizer. An earlier output stays whole on any failure.
    """
    need(isinstance(verify, bool) and isinstance(calibrate, bool), "verify and calibrate must be True or False")
    options: dict[str, Any] = {"weight_bits": weight_bits, "weight_block": weight_block, "fast_math": fast_math}
    options |= {"target_version": target_version, "calibrate": calibrate}
    done, check = write_llm(source, output, inputs, Providers(providers), verify, ignore_progress, **options)
    return dataclasses.replace(done, verification=check(ignore_progress)) if verify else done


@limit_blas_threads()
def write_llm(
    source: StrPath,
    output: StrPath,
    inputs: StrPath | None,
    providers: Providers,
    will_verify: bool,
    progress: Progress,
    calibrate: bool = True,
    **keywords: object,
) -> tuple[LlmConversion, Callable[[Progress], LlmVerification]]:
    """Write the folder. The function that comes back with the result verifies it."""
    bits = keywords["weight_bits"]
    need(bits is None or (type(bits) is int and bits in (4, 8)), "weight_bits must be 8 or 4")
    need(bits or inputs is None, "inputs are for rounding the weights, so they need weight_bits")
    options, folder, notes = check_options(keywords), as_path(output, "the output"), Notes()
    need(calibrate or inputs is None, "inputs are a text to calibrate on; leave them out, or let it calibrate")
    is_new_enough = Target.from_options(options).release >= OLDEST_RELEASE[:2]
    need(is_new_enough, "the oldest target_version for a language model is 3.6.0; upgrade the runtime")
    given = read_source(as_path(source, "the source"))
    check_folder(folder, list_written_files)
    for engine in ("mnn-llm", "onnxruntime") if will_verify else ():
        require_engine(engine)
    prompts = None if inputs is None else read_prompts(as_path(inputs, "inputs"), given, notes)
    prompts = prompts or (make_own_prompts(given) if calibrate and bits == 4 else None)
    with ExitStack() as stack:
        job, contents = FolderJob(given, options, providers, progress, notes, stack, prompts), EngineFolder()
        converted = _convert_by_kind(job, contents)
        files = contents.list_files(oldest := ".".join(map(str, job.target.release)))
        write_folder(folder, files, list_written_files, progress, job.assert_unchanged)
    paths = tuple(folder / name for name in sorted(files))
    sizes = sum(model.nbytes for model in job.models), sum(path.stat().st_size for path in paths)
    facts = {"kind": converted.kind, "oldest_runtime": oldest, "precision": contents.config["precision"]}
    done = LlmConversion(folder, paths, tuple(notes), converted.layers, *sizes, **facts)
    return done, functools.partial(converted.verify, folder)


def _convert_by_kind(job: FolderJob, folder: EngineFolder) -> Converted:
    if encoder := find_part(job.source, ENCODER):
        return convert_vision(job, folder, encoder)
    return (convert_embedder if (job.source.folder / MODULES).exists() else convert_decoder)(job, folder)
