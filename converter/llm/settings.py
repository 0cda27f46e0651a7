"""Reads the JSON files beside a model. A value that is there is either understood or refused."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from onnx2mnn.errors import BadFileError, printable


class Settings(NamedTuple):
    """Holds an object of a JSON file. A key that is missing or null gives None, and a number may be quoted."""

    file: Path
    items: Mapping[str, Any]

    def section(self, name: str) -> Settings:
        value = self.items.get(name)
        if value is not None and not isinstance(value, dict):
            self.refuse(name, "an object")
        return Settings(self.file, value or {})

    def over(self, other: Settings) -> Settings:
        """Return these settings, with those of `other` where they have none."""
        given = {name: value for name, value in self.items.items() if value is not None}
        return Settings(self.file if given else other.file, {**other.items, **given})

    def number(self, name: str) -> float | None:
        return None if (value := self.items.get(name)) is None else self._parse_number(name, value)

    def numbers(self, name: str) -> list[float]:
        """Return a list of numbers, for which a single one may stand."""
        value = self.items.get(name)
        return [self._parse_number(name, x) for x in (value if isinstance(value, list) else [value]) if x is not None]

    def integer(self, name: str) -> int | None:
        return None if (value := self.number(name)) is None else self._require_whole(name, value)

    def integers(self, name: str) -> list[int]:
        return [self._require_whole(name, value) for value in self.numbers(name)]

    def size(self, *names: str) -> int | None:
        """Return the first of these settings that is positive. Configurations write 0 or -1 for no size."""
        return next((value for value in map(self.integer, names) if value and value > 0), None)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.items.get(name)
        word = str(default if value is None else value).strip().lower()
        if word not in ("true", "false", "1", "0", "1.0", "0.0"):
            self.refuse(name, "true or false")
        return word[0] in "t1"

    def text(self, name: str) -> str | None:
        value = self.items.get(name)
        if value is not None and not isinstance(value, str):
            self.refuse(name, "text")
        return value

    def refuse(self, name: str, wanted: str) -> NoReturn:
        found = json.dumps(self.items.get(name), ensure_ascii=False)[:60]
        raise BadFileError(printable(f"{self.file}: '{name}' is {found}, and must be {wanted}; correct the file"))

    def _parse_number(self, name: str, value: Any) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and math.isfinite(number := float(value)):
                return number
        self.refuse(name, "a number")

    def _require_whole(self, name: str, number: float) -> int:
        if not number.is_integer():
            self.refuse(name, "a whole number")
        return int(number)


def read_settings(path: Path) -> Settings:
    """Return the object in a file, or an empty one if there is no file."""
    document = read_json(path) if path.exists() else {}
    if not isinstance(document, dict):
        raise BadFileError(printable(f"{path} does not hold a JSON object; download it again"))
    return Settings(path, document)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise BadFileError(printable(f"{path} is not JSON ({error}); download it again")) from None


def read_text(path: Path) -> str:
    with explain_read_errors(path):
        return path.read_text("utf-8-sig")


@contextmanager
def explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise BadFileError(printable(f"{path} is not UTF-8 text; save it as UTF-8")) from None
    except OSError as error:
        raise BadFileError(printable(f"cannot read {path}: {error.strerror}")) from None
