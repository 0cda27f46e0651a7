"""What our self-contained HTML pages share. Names reach a page only through `escaped`."""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence

from onnx2mnn.errors import printable

_STYLE = """
:root { color-scheme: light dark; --pass: #1a7f37; --fail: #d1242f; --unverified: #b07800 }
:root { --line: #8884; --all: #2f7bd8 }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 72em; margin: 1.5em auto; padding: 0 1.5em }
h1 { font-size: 1.3em; margin: 0 0 .4em } h2 { font-size: 1.05em; margin: 1.3em 0 .4em }
td { white-space: nowrap } h1, h2, td.long, dd, p { overflow-wrap: anywhere; white-space: normal } p { margin: .4em 0 }
.pass { color: var(--pass) } .fail { color: var(--fail) } .unverified { color: var(--unverified) }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1.2em; margin: 0 }
dt { opacity: .65 } dd { margin: 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2em .9em .2em 0; border-bottom: 1px solid var(--line) }
th button { all: unset; cursor: pointer; white-space: nowrap } th button:focus-visible { outline: auto }
th[aria-sort=ascending] button::after { content: " \\25b2" }
th[aria-sort=descending] button::after { content: " \\25bc" }
tr.fail { background: #d1242f14 } tr:target { outline: 2px solid var(--all) }
svg { width: 100% } svg text { font-size: 12px; fill: currentColor } .grid { stroke: var(--line) }
polyline { fill: none; stroke: var(--all); stroke-width: 1.6 } .all { fill: var(--all) } .own { fill: #e08a1e }
#first line { stroke: var(--fail); stroke-dasharray: 4 3 }
#first circle { fill: none; stroke: var(--fail); stroke-width: 2 }
#first text { fill: var(--fail) }
"""
_SCRIPT = """
const number = text => text === "inf" ? Infinity : Number(text.replace(/%$/, ""));
const order = (a, b) => isNaN(number(a)) || isNaN(number(b)) ? a.localeCompare(b) : number(a) - number(b) || 0;
for (const head of document.querySelectorAll("th")) head.addEventListener("click", () => {
  const sign = head.getAttribute("aria-sort") === "descending" ? 1 : -1, body = head.closest("table").tBodies[0];
  for (const other of head.parentNode.cells) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const cell = row => row.cells[head.cellIndex].textContent;
  for (const row of [...body.rows].sort((a, b) => sign * order(cell(a), cell(b)))) body.append(row);
});
"""


def page(title: str, parts: Iterable[str]) -> str:
    """The whole page round its `parts`, which are HTML. It may load nothing, and run only its own script."""
    digest = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        '<meta http-equiv="Content-Security-Policy" '
        f"content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\">",
        f"<title>{escaped(title)}</title><style>{_STYLE}</style>",
    ]
    return "\n".join([*head, *parts, f"<script>{_SCRIPT}</script></html>\n"])


def escaped(value: object) -> str:
    return html.escape(printable(value))


def facts(pairs: Iterable[tuple[str, str]]) -> str:
    return "<dl>" + "".join(f"<dt>{escaped(name)}</dt><dd>{escaped(value)}</dd>" for name, value in pairs) + "</dl>"


def table(name: str, columns: Sequence[str], rows: Iterable[tuple[bool, Sequence[str]]]) -> str:
    head = "".join(f"<th><button>{escaped(column)}</button></th>" for column in columns)
    body = "\n".join(
        f'<tr id="{name}-{number}" class="{"fail" * bad}">' + "".join(map(_cell, cells)) + "</tr>"
        for number, (bad, cells) in enumerate(rows)
    )
    return f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _cell(content: str) -> str:
    """Only long cells may break anywhere: figures must stay whole."""
    return f'<td class="{"long" * (len(content) > 30)}">{escaped(content)}</td>'
