"""Represents sizes that are known only at run time, as polynomials over unknowns with known bounds.

Two sizes are equal only if that follows from the graph. The names that a model gives its dynamic dimensions prove
nothing: exporters reuse them, and no runtime enforces them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias

from onnx2mnn.limits import MAX_ELEMENTS

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
AtomKind = Literal["size", "entry", "floordiv", "min", "max", "broadcast"]

_MAX_TERMS = 12
_MAX_DEGREE = 12
_MAX_DEPTH = 12
_BEYOND_ANY_TYPE = 2**65
_serials = itertools.count()
_private_atoms: ContextVar[dict[object, Atom]] = ContextVar("private_atoms")


class Atom:
    """Stands for an unknown: a tensor's size, an entry of an integer tensor, or a function of other expressions."""

    __slots__ = ("depth", "derived", "high", "kind", "low", "operands", "origin", "serial")

    def __init__(self, kind: AtomKind, low: int, high: int, operands: tuple[Dim, ...] = ()) -> None:
        self.kind, self.low, self.high, self.operands = kind, low, high, operands
        self.serial = next(_serials)
        self.depth: int = 1 + max((atom.depth for atom in atoms_of(*operands)), default=0)
        self.derived: dict[object, Atom] = {}
        self.origin: tuple[Any, int] | None = None
        """For a size of a graph input: that input and the axis."""

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial


class Expr:
    """Holds a sum of integer multiples of products of atoms. It is never a plain number."""

    __slots__ = ("_hash", "high", "low", "terms")

    def __init__(self, terms: dict[tuple[Atom, ...], int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.low = self.high = 0
        for atoms, factor in terms.items():
            least = most = factor
            for atom in atoms:
                least, most = product_bounds((least, most), (atom.low, atom.high))
            self.low += least
            self.high += most

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __repr__(self) -> str:
        return "?"

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _collect([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _collect((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)


def product_bounds(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)


def _terms(dim: Dim) -> dict[tuple[Atom, ...], int]:
    return dim.terms if isinstance(dim, Expr) else {(): dim}


def _collect(terms: Iterable[tuple[tuple[Atom, ...], int]]) -> Dim:
    total: dict[tuple[Atom, ...], int] = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    total = {atoms: factor for atoms, factor in total.items() if factor}
    if not any(total):
        return total.get((), 0)
    expr = Expr(total)
    simple = len(total) <= _MAX_TERMS and max(map(len, total)) <= _MAX_DEGREE
    return expr if simple else unknown(max(expr.low, -_BEYOND_ANY_TYPE), min(expr.high, _BEYOND_ANY_TYPE), "entry")


def unknown(low: int = 0, high: int = MAX_ELEMENTS, kind: AtomKind = "size") -> Dim:
    """Make a size that is equal to no other."""
    return low if low == high else Expr({(Atom(kind, low, high),): 1})


def unknown_shape(rank: int) -> Shape:
    return tuple(unknown() for _ in range(rank))


def atoms_of(*dims: Dim) -> list[Atom]:
    return [atom for dim in dims if isinstance(dim, Expr) for atoms in dim.terms for atom in atoms]


def find_base_atoms(dim: Dim) -> set[Atom]:
    """Return the unknowns that `dim` is a product of, or that such a factor broadcasts."""
    operands = [operand for atom in atoms_of(dim) if atom.kind == "broadcast" for operand in atom.operands]
    return {atom for atom in atoms_of(dim) if atom.kind != "broadcast"}.union(*map(find_base_atoms, operands))


def find_factors(dim: Dim) -> set[Atom]:
    """Return the base atoms that every term of `dim` has, so that `dim` is 0 wherever one of them is."""
    terms = [find_base_atoms(Expr({atoms: 1})) if atoms else set() for atoms in _terms(dim)]
    return set.intersection(*terms) if terms else set()


def as_atom(dim: Dim) -> Atom | None:
    """Return the atom that `dim` is, or None if it is a number or a longer expression."""
    atoms = atoms_of(dim)
    return atoms[0] if len(atoms) == 1 and _terms(dim) == {(atoms[0],): 1} else None


def low(dim: Dim) -> int:
    return dim.low if isinstance(dim, Expr) else dim


def high(dim: Dim) -> int:
    return dim.high if isinstance(dim, Expr) else dim


def may_equal(dim: Dim, number: int) -> bool:
    """Return whether `number` lies within the bounds of `dim`."""
    return low(dim) <= number <= high(dim)


def is_size(dim: Dim) -> bool:
    """Return whether `dim` is computed from sizes alone, and from no tensor's values."""
    return all(atom.kind != "entry" and all(map(is_size, atom.operands)) for atom in atoms_of(dim))


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


@contextmanager
def private_atoms() -> Iterator[None]:
    """Forget the atoms that are derived in this block when it ends, so that the next block starts as this one did."""
    token = _private_atoms.set({})
    try:
        yield
    finally:
        _private_atoms.reset(token)


def _derive_atom(kind: AtomKind, least: int, most: int, *operands: Dim) -> Dim:
    """Return the atom for a function of some operands. The same function of the same operands is the same atom."""
    if least == most:
        return least
    known = min(atoms_of(*operands)).derived
    key = kind, operands if kind == "floordiv" else frozenset(operands)
    if key not in known:
        known = _private_atoms.get(known)
    if key not in known:
        atom = Atom(kind, least, most, operands)
        known[key] = atom if atom.depth <= _MAX_DEPTH else Atom("entry", least, most)
    return Expr({(known[key],): 1})


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """Return `a / b` if a single term `b` divides every term of `a`, or `a` is the sum `b` times a single term."""
    if b == 0:
        return None
    if len(_terms(b)) > 1:
        top, bottom = (_collect([max(_terms(dim).items(), key=lambda t: (len(t[0]), t[0]))]) for dim in (a, b))
        times = exact_quotient(top, bottom)
        return times if times is not None and times * b == a else None
    ((divisors, divisor),) = _terms(b).items()
    quotient = []
    for atoms, factor in _terms(a).items():
        rest = list(atoms)
        for atom in divisors:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % divisor:
            return None
        quotient.append((tuple(rest), factor // divisor))
    return _collect(quotient)


def floordiv(a: Dim, b: Dim) -> Dim:
    if b == 1:
        return a
    if isinstance(a, int) and isinstance(b, int) and b:
        return a // b
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, Expr) or b <= 0:
        reach = max(-low(a), high(a))
        return unknown(0 if min(low(a), low(b)) >= 0 else -reach, reach, "entry" if b == 0 else _kind_of(a, b))
    whole = _collect((atoms, n // b) for atoms, n in _terms(a).items() if not atoms or n % b == 0)
    rest = a - whole * b
    return whole + _derive_atom("floordiv", low(rest) // b, high(rest) // b, rest, b)


def _kind_of(*dims: Dim) -> AtomKind:
    return "size" if all(map(is_size, dims)) else "entry"


def at_most(a: Dim, b: Dim) -> bool:
    """Return whether `a <= b` is certain."""
    return high(a) <= low(b) or _is_not_positive(a - b, 3)


def _is_not_positive(dim: Dim, splits: int) -> bool:
    """Return whether `dim <= 0` is certain, splitting it into cases at up to `splits` minima and maxima.

    A minimum or a maximum is one of its operands, and lies on a known side of both.
    """
    if high(dim) <= 0 or low(dim) > 0 or not splits:
        return high(dim) <= 0
    for atoms, factor in sorted(_terms(dim).items(), reverse=True):
        if len(atoms) == 1 and atoms[0].kind in ("min", "max"):
            rest = dim - Expr({atoms: factor})
            cases = (_is_not_positive(rest + operand * factor, splits - 1) for operand in atoms[0].operands)
            return all(cases) if (atoms[0].kind == "max") == (factor > 0) else any(cases)
    return False


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    return _derive_atom("min", min(low(a), low(b)), min(high(a), high(b)), a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    return _derive_atom("max", max(low(a), low(b)), max(high(a), high(b)), a, b)


def broadcast(a: Dim, b: Dim) -> Dim | None:
    """Return the size that `a` and `b` broadcast to, or None if they cannot."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(b, Expr) else b if isinstance(a, Expr) else None
    parts = dict.fromkeys([*_split_broadcast(a), *_split_broadcast(b)])
    if len(parts) > _MAX_TERMS:
        return unknown()
    return _derive_atom("broadcast", max(0, min(a.low, b.low)), max(a.high, b.high), *parts)


def _split_broadcast(dim: Dim) -> tuple[Dim, ...]:
    atom = as_atom(dim)
    return atom.operands if atom and atom.kind == "broadcast" else (dim,)


def static(shape: Shape | None) -> tuple[int, ...] | None:
    """Return `shape` if all of its sizes are known, and None if not."""
    return shape if shape is not None and Expr not in map(type, shape) else None  # type: ignore[return-value]


def least_elements(shape: Shape) -> int:
    """Return the number of elements when every dynamic dimension is 1."""
    return math.prod([dim for dim in shape if isinstance(dim, int)])
