"""Converts Einsum to a chain of matrix products."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, require
from onnx2mnn.transforms.ir.ops import common_size

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_ELLIPSIS = "012345678"
"""The labels of the axes that an ellipsis stands for, aligned at the end."""
_TYPICAL_SIZE = 64
_SEARCHED = 8
"""How many operands are searched for the best pair."""


class Term(NamedTuple):
    """Holds an operand, and a label for each of its axes."""

    value: Value
    labels: str

    def size(self, label: str) -> dims.Dim:
        return self.value.dims[self.labels.index(label)]


@rule("Einsum", 12)
def einsum(b: Builder, *operands: Value, equation: str) -> Value:
    terms, output = _parse(b, equation, b.alike(*operands))
    terms = [_take_diagonals(b, term) for term in terms]
    while len(terms) > 1:
        pairs = itertools.combinations(range(min(len(terms), _SEARCHED)), 2)
        i, j = min(pairs, key=lambda pair: _estimate_size(terms, pair, output))
        kept = _find_kept_labels(terms, (i, j), output)
        terms[i] = _contract(b, terms[i], terms[j], kept)
        del terms[j]
    last = _sum_out(b, terms[0], output)
    return b.transpose(last.value, [last.labels.index(label) for label in output])


def _parse(b: Builder, equation: str, operands: Sequence[Value]) -> tuple[list[Term], str]:
    left, arrow, output = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    require(all(map(_TERM.fullmatch, [*texts, output])), "the equation is malformed")
    require(len(texts) == len(operands), f"the equation has {len(texts)} terms for {len(operands)} operands")
    terms = []
    for text, x in zip(texts, operands):
        if "..." in text:
            require(x.rank >= len(text) - 3, "a term has more labels than its operand has axes")
            text = text.replace("...", _ELLIPSIS[len(_ELLIPSIS) - (x.rank - len(text) + 3) :])
        terms.append(Term(b.with_rank(x, len(text)), text))
    counts = Counter("".join(term.labels for term in terms))
    if not arrow:
        output = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and label.isalpha()))
    output = output.replace("...", "".join(label for label in _ELLIPSIS if label in counts))
    require(len(set(output)) == len(output) and set(output) <= set(counts), "an output label is repeated or unknown")
    return terms, output


def _take_diagonals(b: Builder, term: Term) -> Term:
    for label in dict.fromkeys(term.labels):
        while term.labels.count(label) > 1:
            axes = [axis for axis, other in enumerate(term.labels) if other == label]
            rest = [axis for axis in range(len(term.labels)) if axis not in axes[:2]]
            common_size(*(term.value.dims[axis] for axis in axes))
            x = b.transpose(term.value, [*rest, *axes[:2]])
            *sizes, n, _ = b.dims(x)
            x = b.gather(b.reshape(x, [*sizes, n * n]), b.iota(n) * (n + 1), -1)
            term = Term(x, "".join(term.labels[axis] for axis in rest) + label)
    return term


def _find_kept_labels(terms: Sequence[Term], pair: tuple[int, int], output: str) -> set[str]:
    """Return the labels that the product of a pair must keep."""
    return set(output).union(*(term.labels for i, term in enumerate(terms) if i not in pair))


def _estimate_size(terms: Sequence[Term], pair: tuple[int, int], output: str) -> int:
    sizes = {label: terms[i].size(label) for i in pair for label in terms[i].labels}
    kept = _find_kept_labels(terms, pair, output) & sizes.keys()
    return dims.least_elements(tuple(n if isinstance(n := sizes[label], int) else _TYPICAL_SIZE for label in kept))


def _sum_out(b: Builder, term: Term, kept: Collection[str]) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return Term(b.reduce("sum", term.value, axes), "".join(label for label in term.labels if label in kept))


def _contract(b: Builder, x: Term, y: Term, kept: set[str]) -> Term:
    if x.value.const and not y.value.const:  # a weight goes second, where it can become a convolution
        x, y = y, x
    inner = "".join(n for n in x.labels if n in y.labels and n not in kept and 1 not in (x.size(n), y.size(n)))
    x, y = (_sum_out(b, term, kept | set(inner)) for term in (x, y))
    if not inner:
        labels = "".join(dict.fromkeys(x.labels + y.labels))
        return Term(_align(b, x, labels) * _align(b, y, labels), labels)
    x, y = _broadcast(b, x, y, inner), _broadcast(b, y, x, inner)
    batch = "".join(label for label in x.labels if label in y.labels and label in kept)
    rows, columns = ("".join(n for n in term.labels if n not in batch + inner) for term in (x, y))
    left, flip_left = _as_matrices(b, x, batch, rows, inner)
    right, flip_right = _as_matrices(b, y, batch, inner, columns)
    product = b.matmul(left, right, flip_left, flip_right)
    sizes = [*b.dims(product)[:-2], *_get_sizes(b, x, rows), *_get_sizes(b, y, columns)]
    return Term(b.reshape(product, sizes), batch + rows + columns)


def _get_sizes(b: Builder, term: Term, labels: str) -> list[Size]:
    return [b.dim(term.value, term.labels.index(label)) for label in labels]


def _align(b: Builder, term: Term, labels: str) -> Value:
    x = b.transpose(term.value, [term.labels.index(label) for label in labels if label in term.labels])
    return b.unsqueeze(x, *(axis for axis, label in enumerate(labels) if label not in term.labels))


def _broadcast(b: Builder, term: Term, other: Term, labels: str) -> Term:
    """Expand `term` to the sizes of `other` along `labels`, since a size that is known only at run time may be 1."""
    sizes = [_get_sizes(b, other, label)[0] if label in labels else 1 for label in term.labels]
    if all(isinstance(term.size(label), int) for label in labels):
        return term
    return Term(b.expand(term.value, sizes), term.labels)


def _as_matrices(b: Builder, term: Term, batch: str, rows: str, columns: str) -> tuple[Value, bool]:
    """Return the term as a stack of matrices, and whether they are transposed because that is how they lie already."""
    flipped = term.labels == batch + columns + rows != batch + rows + columns and not term.value.const
    rows, columns = (columns, rows) if flipped else (rows, columns)
    sizes = [*_get_sizes(b, term, batch), b.count(_get_sizes(b, term, rows)), b.count(_get_sizes(b, term, columns))]
    return b.reshape(_align(b, term, batch + rows + columns), sizes), flipped
