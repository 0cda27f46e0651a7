"""Writes output safely, takes locks, checks paths and runs child processes."""
