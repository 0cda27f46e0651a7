"""Keeps NumPy's BLAS on one thread while a model converts.

BLAS splits a product by the number of its threads, which changes the order of the sums and so their last bits. Folded
constants and calibrated weights would then differ between `onnx2mnn.convert` and the command line, and between machines
with more or fewer cores.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

_lock = threading.Lock()
_limit = ExitStack()
_conversions = 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Keep BLAS on one thread during the block.

    The limit holds for the whole process, so the last of several concurrent conversions is the one to lift it.
    """
    global _conversions
    with _lock:
        if _conversions == 0:
            _limit.enter_context(threadpool_limits(1, "blas"))
        _conversions += 1
    try:
        yield
    finally:
        with _lock:
            _conversions -= 1
            if _conversions == 0:
                _limit.close()
