"""Rewrites of the graph of primitives."""
