"""The options of one model in a batch, whether they come from flags or from a manifest."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onnx2mnn.converter.io.paths import as_path
from onnx2mnn.converter.providers.loading import is_file_name
from onnx2mnn.converter.settings import options_from
from onnx2mnn.converter.verify.settings import Settings, settings_from
from onnx2mnn.errors import UsageError
from onnx2mnn.transforms.options import Options

DEFAULT_TIMEOUT = 1800
_FOR_VERIFYING = {
    "verify_shapes": "input_shapes",
    **{key: key for key in ("inputs", "input_ranges", "seed", "runs", "rtol", "atol", "rel_l2", "precision")},
    **{key: key for key in ("onnx_engine", "mnn_engine", "timeout")},
}
KEYS = (*Options._fields, "providers", "verify", *_FOR_VERIFYING)


class Choices(NamedTuple):
    options: Options
    providers: tuple[str, ...]
    verification: Settings | None
    timeout: float


def choices_from(given: Mapping[str, Any]) -> Choices:
    """TOML has no null, so `false` takes back a value that would be inherited."""
    kept: dict[str, Any] = {"timeout": DEFAULT_TIMEOUT} | {
        key: value for key, value in given.items() if value is not False
    }
    if kept.get("verify", True) is not True:
        raise UsageError("verify must be true or false")
    options = options_from({key: value for key, value in kept.items() if key in Options._fields})
    settings = settings_from({_FOR_VERIFYING[key]: value for key, value in kept.items() if key in _FOR_VERIFYING})
    return Choices(options, kept.get("providers", ()), settings if "verify" in kept else None, settings.timeout)


def anchored(given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """`given`, with its paths taken from `folder`."""
    result, providers = dict(given), given.get("providers", False)
    if given.get("inputs", False) is not False:
        result["inputs"] = path_from(folder, given["inputs"], "inputs")
    if providers is not False:
        if not isinstance(providers, list | tuple) or not all(isinstance(name, str) for name in providers):
            raise UsageError("providers must be a list of module names or paths")
        result["providers"] = tuple(
            str(path_from(folder, name, "a provider")) if is_file_name(name) else name for name in providers
        )
    return result


def path_from(folder: Path, text: object, what: str) -> Path:
    return Path(os.path.abspath(folder / as_path(text, what)))
