"""Holds what users call: loading, the pipeline, verification, batches and the command line."""
