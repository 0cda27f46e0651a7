"""This package declares, reads and writes the .mnn file format."""
