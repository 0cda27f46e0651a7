"""Holds what runs inside an app under `record` and `run`. It needs only NumPy, and Python 3.8."""
