"""A fuzzer of compositions: random graphs are converted, run on the real runtime, and compared with ONNX Runtime.

`python -m tests.fuzz --help` says how to run it. `growing.py` and the `steps_*.py` modules make a graph from a seed,
`evaluation.py` runs it by the rules of `promise.py`, which keep it inside `docs/limits.md`, `rounding.py` says how far
a right result may be off, `judging.py` gives the verdict, and `shrinking.py` makes a failure small.
"""
