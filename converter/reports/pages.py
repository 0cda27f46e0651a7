"""Fills the Jinja templates in `templates/`: self-contained HTML pages, and example programs."""

from __future__ import annotations

import base64
import hashlib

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


def render_program(template: str, **values: object) -> str:
    """Fill a program. Nothing is escaped, so the caller must give names as literals or as safe comments."""
    return _PROGRAMS.get_template(template).render(values)
