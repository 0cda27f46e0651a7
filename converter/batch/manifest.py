"""Reads a TOML manifest: `[defaults]`, and a `[[models]]` table for each file, folder or pattern."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from onnx2mnn.converter.batch.choices import KEYS, ModelOptions, parse_model_options, resolve_path, resolve_paths
from onnx2mnn.converter.batch.patterns import expand_pattern, is_pattern
from onnx2mnn.converter.io.paths import as_path
from onnx2mnn.converter.io.toml_files import locate_errors, read_toml
from onnx2mnn.errors import UsageError, did_you_mean
from onnx2mnn.option import need

FORMAT_VERSION = 1


class Entry(NamedTuple):
    """Names a model, or a folder of them, with its options."""

    path: Path
    choices: ModelOptions
    target: str | None = None


def read_manifest(path: Path, flags: Mapping[str, Any]) -> list[Entry]:
    """Return the models and folders that a manifest lists, each with its options.

    A model's own options win over `flags`, and those over the manifest's defaults. An entry that names a path wins over
    a pattern that matches it, and a later pattern over an earlier one.
    """
    folder = Path(os.path.abspath(path)).parent
    with locate_errors(str(path)):
        top = read_toml(path, "list folders, or split it")
        version = top.get("format", FORMAT_VERSION)
        need(type(version) is int, f"format must be an integer, without quotes: format = {FORMAT_VERSION}")
        if version != FORMAT_VERSION:
            raise UsageError(f"this onnx2mnn reads only format = {FORMAT_VERSION}; for a later one, upgrade it")
        if misplaced := [key for key in top if key in KEYS]:
            raise UsageError(f"the key '{misplaced[0]}' belongs under [defaults] or [[models]]")
        _check_keys(top, ("format", "defaults", "models"))
        with locate_errors("[defaults]"):
            defaults = resolve_paths(_check_keys(top.get("defaults", {}), KEYS), folder)
        models = top.get("models")
        if not isinstance(models, list) or not models:
            raise UsageError("it needs a [[models]] table, with two brackets, for each model or folder")
        named, matched = list[Entry](), dict[Path, Entry]()
        for number, table in enumerate(models, 1):
            entries, by_pattern = _read_entries(number, table, folder, {**defaults, **flags})
            if by_pattern:
                matched |= {entry.path: entry for entry in entries}
            else:
                named += entries
        paths = {entry.path for entry in named}
        return [*named, *(entry for entry in matched.values() if entry.path not in paths)]


def _read_entries(number: int, table: Any, folder: Path, inherited: Mapping[str, Any]) -> tuple[list[Entry], bool]:
    """Return the entries that one table stands for, and whether its path is a pattern."""
    named = isinstance(table, dict) and isinstance(table.get("path"), str)
    with locate_errors(f"model {number} ({table['path']})" if named else f"model {number}"):
        own = dict(_check_keys(table, ("path", "output", *KEYS)))
        need("path" in own, "it has no path")
        given, target = as_path(own.pop("path"), "path"), _parse_target(own.pop("output", None))
        if is_pattern(given, folder):
            need(not target, "a pattern cannot have one output")
            choices = parse_model_options({**inherited, **resolve_paths(own, folder)})
            return [Entry(path, choices) for path in expand_pattern(given, folder, [".onnx"])], True
        path = resolve_path(folder, given, "path")
        need(os.path.lexists(path), f"{path} does not exist; paths start from the manifest's folder")
        need(not (target and os.path.isdir(path)), "a folder of models cannot have one output")
        return [Entry(path, parse_model_options({**inherited, **resolve_paths(own, folder)}), target)], False


def _parse_target(text: object) -> str | None:
    if text is None:
        return None
    path = PureWindowsPath(text if isinstance(text, str) else "")  # it knows the separators of every system
    if path.anchor or ".." in path.parts or path.suffix != ".mnn" or not str(path).isprintable():
        raise UsageError("output must be a path that ends in .mnn, inside the output folder")
    return str(PurePosixPath(*path.parts))


def _check_keys(table: Any, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError("it must be a table")
    for key in table:
        if key not in known:
            hint = did_you_mean(key[:100].lower(), known) or f"; the keys are {', '.join(known)}"
            raise UsageError(f"there is no key '{key}'{hint}")
    return table
