"""Loads, checks and calls the operators that users add."""
