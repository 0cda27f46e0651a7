"""Builders of the case folders that the tests run. The large ones are in `benchmarks/cases/`."""
