"""Rewrites that make a graph smaller or cheaper on any runtime."""
