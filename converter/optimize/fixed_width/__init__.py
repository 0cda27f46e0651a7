"""Serves `--weight-bits` and `--fp16`: corrects what their rounding does on average, and measures the rest."""
