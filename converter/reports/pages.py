"""Fills the Jinja templates in `templates/`: self-contained HTML pages, and example programs."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jinja2

from onnx2mnn.errors import printable

_LOADER = jinja2.PackageLoader(__package__)
_PROGRAMS = jinja2.Environment(
    loader=_LOADER, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
)
_PAGES = _PROGRAMS.overlay(autoescape=True, finalize=lambda x: x if hasattr(x, "__html__") else printable(x))


def render_page(template: str, title: str, **values: object) -> bytes:
    """Fill a page. Every value is escaped and made printable, so names from a model stay text."""
    digest = base64.b64encode(hashlib.sha256(_PAGES.get_template("page.js").render().encode()).digest()).decode()
    return _PAGES.get_template(template).render(values, title=title, digest=digest).encode()


def render_program(template: str, filters: Mapping[str, Callable[..., Any]], values: Mapping[str, object]) -> str:
    """Fill a program. Nothing is escaped by itself, so the template must pass each name through one of `filters`."""
    _PROGRAMS.filters.update(filters)
    return _PROGRAMS.get_template(template).render(values)
