"""Declares, reads and writes the .mnn file format."""
