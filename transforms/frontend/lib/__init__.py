"""Holds what several modules of rules share."""
