"""Holds the real engines, as `io/wire.py` serves them in a child process.

These files import nothing of ours but each other, so that they start fast and run wherever NumPy and the engine do.
"""
