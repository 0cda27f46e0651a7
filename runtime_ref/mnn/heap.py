"""A binary heap that breaks ties as GNU libstdc++'s does, which decides the order of equal scores on Linux."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence


class Heap:
    """Positions in `keys`, with that of the largest key on top."""

    def __init__(self, keys: Sequence[float], positions: Iterable[int] = ()) -> None:
        self.keys, self.items = keys, list(positions)
        for parent in reversed(range(len(self.items) // 2)):
            self._refill(parent, self.items[parent])

    def push(self, position: int) -> None:
        self.items.append(position)
        self._lift(len(self.items) - 1, 0, position)

    def offer(self, position: int) -> None:
        """Replace the top, if this key is smaller."""
        if self.keys[position] < self.keys[self.items[0]]:
            self._refill(0, position)

    def drain(self) -> Iterator[int]:
        while self.items:
            top, last = self.items[0], self.items.pop()
            if self.items:
                self._refill(0, last)
            yield top

    def _refill(self, start: int, position: int) -> None:
        """Sink the hole at `start` to a leaf, preferring the right child, and lift `position` from there."""
        items, hole = self.items, start
        while (child := 2 * hole + 1) < len(items):
            if child + 1 < len(items) and not self.keys[items[child + 1]] < self.keys[items[child]]:
                child += 1
            items[hole], hole = items[child], child
        self._lift(hole, start, position)

    def _lift(self, hole: int, top: int, position: int) -> None:
        items = self.items
        while hole > top and self.keys[items[parent := (hole - 1) // 2]] < self.keys[position]:
            items[hole], hole = items[parent], parent
        items[hole] = position
