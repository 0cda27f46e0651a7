"""The .mnn file format."""
