"""A progress bar, as text."""

_WIDTH = 24


def bar(done: int, total: int) -> str:
    filled = "#" * (_WIDTH * done // max(total, 1))
    return f"[{filled:-<{_WIDTH}}] {done}/{total}"
