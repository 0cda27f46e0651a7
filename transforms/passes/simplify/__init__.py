"""Holds the rewrites that make a graph smaller or cheaper on any runtime."""
