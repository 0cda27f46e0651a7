"""Scripts that reproduce the figures in the docs. Run them from the checkout, as `python -m benchmarks.NAME`."""
