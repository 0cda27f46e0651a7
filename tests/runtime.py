"""The real runtime, for tests."""

from benchmarks.runtime import *  # noqa: F403
