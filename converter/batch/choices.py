"""Parses the options of one model in a batch, whether they come from flags or from a manifest."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onnx2mnn.converter.io.paths import as_path
from onnx2mnn.converter.providers.loading import is_file_name
from onnx2mnn.converter.runners.settings import split_command
from onnx2mnn.converter.samples.settings import (
    FOR_IMAGES,
    FOR_SAMPLES,
    SampleSettings,
    build_in_image_keywords,
    parse_sample_settings,
)
from onnx2mnn.converter.verify.settings import Settings, check_settings
from onnx2mnn.errors import UsageError
from onnx2mnn.option import fields_of, need
from onnx2mnn.transforms.options import Options, check_options

DEFAULT_TIMEOUT = 1800
_FOR_VERIFYING = {name: name for name, option in fields_of(Settings).items() if option.reach != "command"}
_FOR_VERIFYING["verify_shapes"] = _FOR_VERIFYING.pop("input_shapes")  # that key is the conversion's
KEYS = (*Options._fields, "plan", "providers", "verify", *_FOR_VERIFYING)


class ModelOptions(NamedTuple):
    options: Options
    providers: tuple[str, ...]
    verification: Settings | None
    timeout: float
    samples: SampleSettings | None
    plan: Path | None


def parse_model_options(given: Mapping[str, Any]) -> ModelOptions:
    """Check one model's options, and sort them by what they are for.

    TOML has no null, so `false` takes back a value that would be inherited.
    """
    kept: dict[str, Any] = {"timeout": DEFAULT_TIMEOUT} | {key: x for key, x in given.items() if x is not False}
    kept = build_in_image_keywords(kept)
    need(kept.get("verify", True) is True, "verify must be true or false")
    if "inputs" not in kept:  # [defaults] may describe images for those models that have some
        parse_sample_settings({"inputs": ".", **{key: kept.pop(key) for key in FOR_IMAGES if key in kept}})
    options = check_options({key: value for key, value in kept.items() if key in Options._fields})
    settings = check_settings({_FOR_VERIFYING[key]: value for key, value in kept.items() if key in _FOR_VERIFYING})
    samples = parse_sample_settings({key: kept[key] for key in FOR_SAMPLES if key in kept})
    plan, verification = kept.get("plan"), settings if "verify" in kept else None
    used = samples if (options.uses_samples or plan) and samples.inputs is not None else None
    return ModelOptions(options, kept.get("providers", ()), verification, settings.timeout, used, plan)


def resolve_paths(given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the `given` options, with each path in them taken relative to `folder`."""
    result, providers = dict(given), given.get("providers", False)
    if (inputs := given.get("inputs", False)) is not False:
        listed = inputs if isinstance(inputs, list) and inputs else [inputs]
        paths = [resolve_path(folder, x, "inputs") for x in listed]
        result["inputs"] = paths if len(paths) > 1 else paths[0]
    if (plan := given.get("plan", False)) is not False:
        result["plan"] = resolve_path(folder, plan, "plan")
    if (command := given.get("mnn_python", False)) is not False:
        program, *arguments = split_command(command, folder) or [""]
        result["mnn_python"] = [str(folder / program) if os.path.dirname(program) else program, *arguments]
    if providers is not False:
        if not isinstance(providers, list | tuple) or not all(isinstance(name, str) for name in providers):
            raise UsageError("providers must be a list of module names or paths")
        result["providers"] = tuple(
            str(resolve_path(folder, name, "a provider")) if is_file_name(name) else name for name in providers
        )
    return result


def resolve_path(folder: Path, text: object, what: str) -> Path:
    return Path(os.path.abspath(folder / as_path(text, what)))
