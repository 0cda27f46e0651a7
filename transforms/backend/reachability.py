"""Searches a graph for what can be reached from given nodes."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def walk_reachable(starts: Iterable[T], successors: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield each of `starts`, and all that can be reached from them by `successors`, once and depth first."""
    seen, waiting = set[T](), list(starts)
    while waiting:
        if (item := waiting.pop()) not in seen:
            seen.add(item)
            yield item
            waiting += successors(item)
